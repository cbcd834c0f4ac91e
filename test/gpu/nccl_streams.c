/* Enqueued calls and messages over NCCL, and how their pairs connect. */
#include "nccl_ranks.h"

/* Each call is the first of its kind, for which NCCL would connect. */
NCCL_TEST(nccl_enqueues_at_once_while_a_peer_is_late, .ranks = {2})
{
    const size_t large = 2 * MIB;
    join_with_nccl("");
    void *small = filled_on_gpu(4, 0);
    void *summed = filled_on_gpu(large, 1);
    void *gathered = filled_on_gpu(2 * (size_t)BYTES, 0);
    void *swapped = filled_on_gpu(2 * (size_t)BYTES, 0);
    OK(tutti_allreduce(me.world, small, small, 4, TUTTI_UINT8, TUTTI_SUM, NULL));
    if (me.rank == 1)
        await_announcement();
    OK(tutti_allreduce(me.world, summed, summed, large, TUTTI_UINT8, TUTTI_SUM, ENQUEUE()));
    OK(tutti_allgather(me.world, summed, gathered, BYTES, TUTTI_UINT8, ENQUEUE()));
    OK(tutti_alltoall(me.world, gathered, swapped, BYTES, TUTTI_UINT8, ENQUEUE()));
    OK(tutti_allreduce(me.world, swapped, swapped, BYTES, TUTTI_INT16, TUTTI_SUM, ENQUEUE()));
    SAYS(last_algorithm(me.world), "nccl/exchange");
    if (me.rank == 0) {
        CHECK(cudaStreamQuery(model_gpu.stream) == cudaErrorNotReady);
        announce();
    }
    synchronise();
    expect_bytes(swapped, 2 * (size_t)BYTES, 4);
}

TEST(nccl_enqueues_the_first_alltoall_of_many_ranks_at_once, .ranks = {8}, .on = THREADS,
     .joins_itself = true, .skip = needs_stand_in_nccl)
{
    join_with_nccl("TUNE=nccl");
    void *ones = use_team(me.world);
    void *swapped = filled_on_gpu((size_t)me.size, 0);
    if (me.rank > 0)
        await_announcement();
    OK(tutti_alltoall(me.world, ones, swapped, 1, TUTTI_UINT8, ENQUEUE()));
    announce();
    synchronise();
    expect_bytes(swapped, (size_t)me.size, 1);
}

NCCL_TEST(nccl_follows_slow_work_on_the_per_thread_stream, .ranks = {2})
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    model_gpu.stream = cudaStreamPerThread;
    delay_stream(cudaStreamPerThread);
    CUDA(cudaMemsetAsync(buffer, 3, BYTES, cudaStreamPerThread));
    OK(sum(me.world, buffer, ENQUEUE()));
    synchronise();
    expect_bytes(buffer, BYTES, 6);
}

/* The core lets a later call's event answer for the earlier ones. Rank 0's stream stops before the
 * first call, so that the others end close together, and again before the last. */
TEST(nccl_ends_the_calls_that_a_stream_has_passed_and_no_others, .ranks = {2}, .on = TCP,
     .joins_itself = true, .skip = needs_stand_in_nccl)
{
    enum { CALLS = 12, LAST = CALLS - 1 };
    tutti_request_t *requests[CALLS];
    _Atomic uint64_t *releases = me.common->words;
    join_with_nccl("");
    void *buffer = use_team(me.world);
    for (int i = 0; i < CALLS; i++) {
        if (me.rank == 0 && (i == 0 || i == LAST))
            CUDA(cudaLaunchHostFunc(model_gpu.stream, await_release, (void *)&releases[i]));
        OK(tutti_allreduce(me.world, buffer, buffer, 8, TUTTI_UINT8, TUTTI_SUM,
                           TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = model_gpu.stream,
                                      .request = &requests[i])));
    }
    meet();
    for (int i = 0; i < CALLS; i++) {
        if (me.rank == 0 && (i == 0 || i == LAST)) {
            CHECK(tutti_wait_for(requests[i], 0.1) == TUTTI_IN_PROGRESS);
            releases[i] = true;
            nap(0.1);
        }
        finish(requests[i]);
    }
}

NCCL_TEST(nccl_lets_a_ring_begin_with_its_receives, .ranks = {2, OR_ON_STAND_IN(3)})
{
    join_with_nccl("");
    void *from = use_team(me.world);
    void *to = filled_on_gpu(BYTES, 0);
    int previous = (me.rank + me.size - 1) % me.size;
    cudaStream_t for_receive = model_gpu.stream;
    use_gpu();
    for (int round = 1; round <= 3; round++) {
        CUDA(cudaMemsetAsync(from, 10 * round + me.rank, BYTES, model_gpu.stream));
        OK(pass(me.world, previous, me.rank, to,
                TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = for_receive)));
        OK(pass(me.world, me.rank, (me.rank + 1) % me.size, from, ENQUEUE()));
        CUDA(cudaDeviceSynchronize());
        SAYS(last_algorithm(me.world), "nccl/auto");
        expect_bytes(to, BYTES, 10 * round + previous);
    }
}

static void pass_round_a_ring_in_one_batch(tutti_team_t *inward, tutti_team_t *outward)
{
    tutti_request_t *requests[2];
    int previous = (me.rank + me.size - 1) % me.size;
    void *from = filled_on_gpu(BYTES, 1 + me.rank);
    void *to = filled_on_gpu(BYTES, 0);
    tutti_call_t how = *TUTTI_CALL(.flags = TUTTI_PERSISTENT | TUTTI_ENQUEUE,
                                   .stream = model_gpu.stream, .request = &requests[0]);
    OK(pass(inward, previous, me.rank, to, &how));
    how.request = &requests[1];
    OK(pass(outward, me.rank, (me.rank + 1) % me.size, from, &how));
    OK(tutti_start(requests, 2, NULL));
    for (int i = 0; i < 2; i++)
        finish(requests[i]);
    SAYS(last_algorithm(outward), "nccl/auto");
    expect_bytes(to, BYTES, 1 + previous);
}

/* Rank 0 asks for a pair with rank 1 while its queue is held up until rank 1 has sent to rank 2. */
TEST(nccl_connects_no_pair_before_both_need_it_with_one_hardware_queue, .ranks = {3}, .on = TCP,
     .joins_itself = true, .skip = needs_stand_in_nccl)
{
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", true);
    join_with_nccl("TIMEOUT=20s");
    use_team(me.world);
    void *buffer = filled_on_gpu(BYTES, 1 + me.rank);
    if (me.rank != 1)
        OK(pass(me.world, 0, 2, buffer, NULL));
    meet();
    if (me.rank == 1)
        nap(0.3);
    for (int from = 1; from <= 3; from++)
        if (me.rank != (from + 2) % 3)
            OK(pass(me.world, from % 3, (from + 1) % 3, buffer, ENQUEUE()));
    synchronise();
    OK(tutti_team_status(me.world));
    expect_bytes(buffer, BYTES, 2);
}

/* The order in which the keepers launch is chance, hence the seeds. With an odd one, rank 0 has
 * enough queues. */
NCCL_TEST(nccl_connects_a_ring_of_pairs_with_one_hardware_queue,
          .ranks = {2, OR_ON_STAND_IN(3), OR_ON_STAND_IN(4)}, .seeds = ON_STAND_IN ? 12 : 1)
{
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", me.rank == 0 && me.seed % 2 ? "8" : "1", true);
    join_with_nccl("TIMEOUT=20s");
    pass_round_a_ring_in_one_batch(me.world, me.world);
}

/* Rank 2 could launch its receive from rank 1 at once. Rank 1 comes late, and has not used the
 * world before, so rank 0 gives its turn to the pair with rank 2. */
NCCL_TEST(with_one_hardware_queue_a_batch_connects_all_its_pairs_first, .ranks = {3})
{
    tutti_team_t *connected;
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", true);
    join_with_nccl("TIMEOUT=20s");
    OK(tutti_team_split(me.world, 0, me.rank, &connected, NULL));
    if (me.rank > 0)
        OK(pass(connected, 1, 2, filled_on_gpu(BYTES, 0), NULL));
    meet();
    if (me.rank == 1)
        nap(0.3);
    pass_round_a_ring_in_one_batch(me.rank == 2 ? connected : me.world,
                                   me.rank == 1 ? connected : me.world);
    OK(tutti_team_destroy(connected));
}

/* Both launchers' receives wait on the device, ahead of the sends. */
TEST(with_one_hardware_queue_a_launched_receive_before_a_send_is_blamed, .ranks = {2},
     .joins_itself = true, .skip = needs_stand_in_nccl, .seeds = 2)
{
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", true);
    join_with_nccl(me.seed ? "TUNE=send:cuda:cuda/one_shot" : "");
    void *from = filled_on_gpu(BYTES, 1);
    void *to = filled_on_gpu(BYTES, 0);
    const tutti_call_t *for_receive = ENQUEUE();
    use_gpu();
    OK(pass(me.world, 0, 1, to, NULL));
    OK(pass(me.world, 1, 0, to, NULL));
    SAYS(last_algorithm(me.world), me.seed ? "cuda/one_shot" : "nccl/auto");
    OK(tutti_team_set(me.world, "TIMEOUT", "500ms"));
    meet();
    OK(pass(me.world, !me.rank, me.rank, to, for_receive));
    OK(pass(me.world, me.rank, !me.rank, from, ENQUEUE()));
    CUDA(cudaDeviceSynchronize());
    FAILS(tutti_team_status(me.world), TUTTI_ERR_TIMEOUT, "CUDA_DEVICE_MAX_CONNECTIONS=1");
}
