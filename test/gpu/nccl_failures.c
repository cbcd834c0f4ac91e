/* How teams that use NCCL end, in order or by a failure. */
#include "nccl_ranks.h"

NCCL_TEST(nccl_delivers_a_broadcast_whose_root_has_destroyed_its_team_or_exited, .ranks = {2},
          .seeds = 2)
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    CUDA(cudaMemsetAsync(buffer, 7 - me.rank, BYTES, model_gpu.stream));
    if (me.rank == 1)
        for (int i = 0; i < 7; i++)
            delay_stream(model_gpu.stream);
    OK(tutti_broadcast(
        me.world, buffer, BYTES, TUTTI_UINT8, 0,
        TUTTI_CALL(.flags = me.rank ? TUTTI_ENQUEUE : 0, .stream = model_gpu.stream)));
    synchronise();
    if (me.rank == 0) {
        if (me.seed == 0)
            destroy_world();
        exit_with_teams();
    }
    OK(tutti_team_status(me.world));
    expect_bytes(buffer, BYTES, 7);
}

/* NCCL's abort and destroy wait for the receive, whose message is sent only afterwards. */
NCCL_TEST(nccl_teams_end_while_another_has_a_receive_enqueued, .ranks = {2})
{
    tutti_team_t *aborted;
    tutti_team_t *destroyed;
    join_with_nccl("");
    OK(tutti_team_split(me.world, 0, me.rank, &aborted, NULL));
    OK(tutti_team_split(me.world, 0, me.rank, &destroyed, NULL));
    void *buffer = use_team(aborted);
    void *message = use_team(destroyed);
    OK(pass(me.world, 1, 0, message, NULL));
    CUDA(cudaMemsetAsync(message, 5 * me.rank, BYTES, model_gpu.stream));
    synchronise();
    cudaStream_t for_message = model_gpu.stream;
    const tutti_call_t *enqueue = ENQUEUE();
    use_gpu();
    if (me.rank == 0) {
        OK(pass(me.world, 1, 0, message, enqueue));
        OK(sum(aborted, buffer, ENQUEUE()));
        OK(tutti_team_destroy(destroyed));
        OK(tutti_team_abort(aborted, "on purpose"));
        synchronise();
        OK(tutti_team_destroy(aborted));
        announce();
    } else {
        await_announcement();
        OK(pass(me.world, 1, 0, message, enqueue));
        OK(tutti_team_destroy(destroyed));
        OK(tutti_team_destroy(aborted));
    }
    CUDA(cudaStreamSynchronize(for_message));
    OK(tutti_team_status(me.world));
    expect_bytes(message, BYTES, 5);
    destroy_world();
    expect_no_keepers();
}

NCCL_TEST(nccl_fails_a_blocking_call_whose_signatures_differ, .ranks = {2})
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    /* NCCL itself sees nothing wrong with these. */
    FAILS(tutti_allreduce(me.world, buffer, buffer, 100, me.rank ? TUTTI_UINT32 : TUTTI_INT32,
                          TUTTI_SUM, NULL),
          TUTTI_ERR_MISMATCH, "100 x int32", "100 x uint32");
    CUDA(cudaDeviceSynchronize());
}

NCCL_TEST(nccl_lets_a_stream_go_on_when_a_peer_is_killed, .ranks = {2})
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    if (me.rank == 1) {
        await_announcement();
        die(SIGKILL);
    }
    OK(sum(me.world, buffer, ENQUEUE()));
    announce();
    synchronise();
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, name_of(1));
    AT_MOST(since_moment(), 10);
}

TEST(nccl_is_aborted_under_a_launch_that_waits_for_room, .ranks = {2}, .on = TCP,
     .joins_itself = true, .skip = needs_stand_in_nccl)
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    if (me.rank == 1) {
        nap(0.3);
        die(SIGKILL);
    }
    while (sum(me.world, buffer, ENQUEUE()) == TUTTI_OK)
        ;
    synchronise();
    FAILS(tutti_team_status(me.world), TUTTI_ERR_PEER_LOST, name_of(1));
}

/* Rank 2 never calls, so the others must not enter NCCL, which they could not leave. */
TEST(nccl_leaves_no_thread_behind_when_a_rank_never_connects, .ranks = {3}, .on = TCP,
     .joins_itself = true, .skip = needs_stand_in_nccl, .seeds = 2)
{
    join_with_nccl("");
    void *buffer = filled_on_gpu(BYTES, 0);
    OK(tutti_team_set(me.world, "TIMEOUT", "300ms"));
    if (me.rank < 2)
        CHECK((me.seed ? pass(me.world, 2, me.rank, buffer, NULL) : sum(me.world, buffer, NULL)) ==
              TUTTI_ERR_TIMEOUT);
    meet();
    expect_no_keepers();
}

TEST(nccl_that_cannot_start_on_one_rank_fails_the_team_on_all, .ranks = {2}, .on = TCP,
     .joins_itself = true, .skip = needs_stand_in_nccl)
{
    if (me.rank == 1)
        setenv("STAND_IN_NCCL_FAILS", "init", true);
    join_with_nccl("");
    FAILS(sum(me.world, filled_on_gpu(BYTES, 0), NULL),
          me.rank ? TUTTI_ERR_SYSTEM : TUTTI_ERR_ABORTED, name_of(1), "unhandled system error",
          "NCCL_DEBUG=WARN");
    mark_moment();
    destroy_world();
    AT_MOST(since_moment(), 5);
}

/* NCCL's ids and the signatures travel over a transport. */
NCCL_TEST(nccl_alone_cannot_serve_a_team_that_spans_hosts, .ranks = {2})
{
    use_gpu();
    FAILS(join("TEAM_LIBS=shm,cuda,nccl", &me.world), TUTTI_ERR_CONFIG, "no team library serves",
          "spans hosts");
}
