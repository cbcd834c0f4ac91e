/* Tutti's own kernels end on every failure, and none ends well after a peer has given up. */
#include "kernels.h"

/* The team must have failed by the time that the stream goes on. */
static void expect_failure(tutti_status_t status, const char *words, const char *more)
{
    synchronise();
    FAILS(tutti_team_status(me.world), status, words, more);
    meet();
}

/* Packets against packets, against rounds, and another op; enqueued, and then in a graph. */
TEST(kernels_find_a_mismatch, .ranks = {3}, OWN_GPUS, .seeds = 6)
{
    const size_t sizes[] = {SMALL_BYTES + 1, LARGE_BYTES, SMALL_BYTES};
    bool captures = me.seed >= 3;
    bool differs = me.rank == 2;
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(LARGE_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    if (captures)
        begin_capture(model_gpu.stream);
    tutti_status_t status = tutti_allreduce(
        me.world, buffer, buffer, differs ? sizes[me.seed % 3] : SMALL_BYTES, TUTTI_UINT8,
        differs && me.seed % 3 == 2 ? TUTTI_MAX : TUTTI_SUM, ENQUEUE());
    CHECK(status == TUTTI_OK || status == TUTTI_ERR_MISMATCH);
    if (captures) {
        cudaGraphExec_t graph = finish_capture(model_gpu.stream);
        meet();
        CUDA(cudaGraphLaunch(graph, model_gpu.stream));
    }
    expect_failure(TUTTI_ERR_MISMATCH, captures ? "replayed different calls" : "different calls",
                   "allreduce(1000 x uint8, sum, CUDA memory)");
}

TEST(a_message_of_another_size_is_a_mismatch_in_a_graph_too, .ranks = {2}, OWN_GPUS, .seeds = 2)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    if (me.seed)
        begin_capture(model_gpu.stream);
    tutti_status_t status = me.rank
                                ? tutti_recv(me.world, buffer, 999, TUTTI_UINT8, 0, 0, ENQUEUE())
                                : tutti_send(me.world, buffer, 998, TUTTI_UINT8, 1, 0, ENQUEUE());
    CHECK(status == TUTTI_OK || status == TUTTI_ERR_MISMATCH);
    if (me.seed) {
        cudaGraphExec_t graph = finish_capture(model_gpu.stream);
        meet();
        CUDA(cudaGraphLaunch(graph, model_gpu.stream));
    }
    if (me.rank == 1)
        expect_failure(TUTTI_ERR_MISMATCH, "sent 998 bytes", "expected 999");
    else
        meet();
}

TEST(an_enqueued_message_refuses_a_peer_with_host_memory, .ranks = {2}, OWN_GPUS, .seeds = 2)
{
    join_with_own_gpu("");
    char host[SMALL_BYTES] = {0};
    void *device = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(device, device, SMALL_BYTES);
    bool enqueues = me.rank == me.seed;
    tutti_request_t *request;
    const tutti_call_t *how = TUTTI_CALL(.request = &request, .stream = model_gpu.stream,
                                         .flags = enqueues ? TUTTI_ENQUEUE : 0);
    void *buffer = enqueues ? device : host;
    OK(me.rank ? tutti_recv(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, 0, 0, how)
               : tutti_send(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, 1, 0, how));
    tutti_status_t status = tutti_wait(request);
    if (enqueues)
        FAILS(status, TUTTI_ERR_MISMATCH, "needs CUDA memory at both ends");
    OK(tutti_request_free(request));
    synchronise();
    meet();
}

TEST(an_enqueued_send_refuses_a_receive_from_any_rank, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    tutti_request_t *request;
    const tutti_call_t *how = TUTTI_CALL(.request = &request, .stream = model_gpu.stream,
                                         .flags = me.rank == 0 ? TUTTI_ENQUEUE : 0);
    OK(me.rank ? tutti_recv(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, TUTTI_ANY_RANK, 0, how)
               : tutti_send(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, 1, 0, how));
    FAILS(tutti_wait(request), TUTTI_ERR_MISMATCH, "receives from any rank");
    OK(tutti_request_free(request));
    synchronise();
    meet();
}

/* The late rank's kernel finds a good header, and would read and write the other's buffers. */
TEST(a_rank_that_has_given_up_has_its_buffers_to_itself, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("");
    void *src = shared_on_gpu(LARGE_BYTES, 1);
    void *dst = shared_on_gpu(LARGE_BYTES, 0);
    warm_up(src, dst, LARGE_BYTES);
    if (me.rank == 1)
        hold_stream();
    tutti_request_t *request;
    OK(tutti_allreduce(
        me.world, src, dst, LARGE_BYTES, TUTTI_UINT8, TUTTI_SUM,
        TUTTI_CALL(.request = &request, .flags = TUTTI_ENQUEUE, .stream = model_gpu.stream)));
    meet();
    if (me.rank == 0) {
        OK(tutti_team_abort(me.world, "enough"));
        CUDA(cudaMemsetAsync(src, 50, LARGE_BYTES, model_gpu.stream));
        CUDA(cudaMemsetAsync(dst, 60, LARGE_BYTES, model_gpu.stream));
        synchronise();
        release_streams();
    }
    FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "enough");
    OK(tutti_request_free(request));
    expect_failure(TUTTI_ERR_ABORTED, "enough", NULL);
    expect_bytes(dst, LARGE_BYTES, me.rank == 0 ? 60 : 2);
}

/* Rank 1 has launched like the others, and its stream never comes to the call. */
TEST(a_timeout_names_the_rank_whose_stream_is_held_up, .ranks = {3}, OWN_GPUS)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    if (me.rank == 1)
        hold_stream();
    OK(tutti_team_set(me.world, "TIMEOUT", me.rank == 0 ? "300ms" : "20s"));
    OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream));
    if (me.rank == 0) {
        synchronise();
        release_streams();
    }
    expect_failure(TUTTI_ERR_TIMEOUT, "kernel is waiting for that of", name_of(1));
}

/* Rank 1 has posted both calls, like rank 0, but hangs in the first. */
TEST(a_launched_call_does_not_count_as_finished, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    if (me.rank == 1)
        hold_stream();
    /* The root's kernel ends once it has sent, and needs nothing of rank 1's. */
    OK(tutti_scatterv(me.world, buffer, (size_t[]){0, 8}, NULL, me.rank ? buffer : NULL,
                      8 * (size_t)me.rank, TUTTI_UINT8, 0, ENQUEUE()));
    tutti_status_t status = tutti_barrier(me.world, TUTTI_CALL(.timeout = me.rank ? 20 : 0.3));
    FAILS(status, TUTTI_ERR_TIMEOUT, "waiting for rank 1", "is waiting in scatterv");
    meet(); /* rank 0 has entered the barrier, so until rank 1 hears of the failure it could pass */
    release_streams();
    synchronise();
}

static tutti_status_t pass_forward(void *buffer)
{
    return me.rank == 0 ? tutti_send(me.world, buffer, 8, TUTTI_UINT8, 1, 0, ENQUEUE())
                        : tutti_recv(me.world, buffer, 8, TUTTI_UINT8, 0, 0, ENQUEUE());
}

TEST(a_flush_waits_only_for_calls_that_are_done_on_the_device, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    OK(pass_forward(buffer));
    synchronise();
    meet();
    if (me.rank == 0) {
        OK(pass_forward(buffer));
        synchronise();
        CHECK(tutti_team_flush(me.world, 0.05) == TUTTI_IN_PROGRESS);
        OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream));
        OK(tutti_team_flush(me.world, 100));
    }
    meet();
    if (me.rank == 1) {
        OK(pass_forward(buffer));
        OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream));
    }
    synchronise();
    OK(tutti_team_flush(me.world, 100));
}

TEST(a_replay_that_waits_ends_on_each_failure, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu, .seeds = 3)
{
    const tutti_status_t statuses[] = {TUTTI_ERR_ABORTED, TUTTI_ERR_PEER_LOST, TUTTI_ERR_PEER_LOST};
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    begin_capture(model_gpu.stream);
    OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream));
    cudaGraphExec_t graph = finish_capture(model_gpu.stream);
    for (int replay = 0; replay < 3 && me.rank == 0; replay++)
        CUDA(cudaGraphLaunch(graph, model_gpu.stream));
    meet();
    if (me.rank == 1 && me.seed == 0)
        OK(tutti_team_abort(me.world, "enough"));
    if (me.rank == 1 && me.seed == 1)
        die(SIGKILL);
    if (me.rank == 0)
        expect_failure(statuses[me.seed], me.seed == 0 ? "enough" : name_of(1), NULL);
}

/* ---- Machines ---- */

/* Enqueued, blocking, and captured, each as the team's first call. The capture races with the
 * connecting, hence the other seeds. */
TEST(a_team_whose_arenas_cannot_be_set_up_goes_on_without_them, .ranks = {2}, .joins_itself = true,
     .skip = needs_stand_in, .seeds = 20)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    size_t spare;
    meet();
    CUDA(cudaMemGetInfo(&spare, &(size_t){0}));
    meet();
    if (me.rank == 0)
        allocate_on_gpu(spare - 16 * MIB, true);
    meet();
    if (me.seed >= 2)
        begin_capture(model_gpu.stream);
    for (int call = 0; call < 2; call++) {
        OK(tutti_allreduce(me.world, buffer, buffer, SMALL_BYTES, TUTTI_UINT8, TUTTI_SUM,
                           me.seed == 1 ? NULL : ENQUEUE()));
        CHECK(me.seed >= 2 || strcmp(last_algorithm(me.world), "cuda/staged") == 0);
    }
    if (me.seed >= 2)
        CUDA(cudaGraphLaunch(finish_capture(model_gpu.stream), model_gpu.stream));
    synchronise();
    expect_bytes(buffer, SMALL_BYTES, 4);
    SAYS(own_stderr(), "own kernels cannot be set up", "out of memory");
}

static void pass_from_0_to_1(int tag, const tutti_call_t *how)
{
    void *buffer = filled_on_gpu(SMALL_BYTES, me.rank ? 0 : 7);
    OK(me.rank ? tutti_recv(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, 0, tag, how)
               : tutti_send(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, 1, tag, how));
    synchronise();
    expect_bytes(buffer, SMALL_BYTES, 7);
}

/* What that rank maps of another GPU is not that memory. */
static void join_with_bad_access(int rank, const char *devices, const char *nvlinks,
                                 const char *settings)
{
    setenv("STAND_IN_DEVICES", devices, true);
    setenv("STAND_IN_NVLINKS", nvlinks, true);
    if (me.rank == rank)
        setenv("STAND_IN_BAD_PEERS", "1", true);
    CUDA(cudaSetDevice(me.rank % (int)strlen(devices)));
    use_gpu();
    OK(join(settings, &me.world));
}

/* Either kind of collective as the first call, enqueued or not, and with NCCL or without. */
TEST(no_call_uses_a_peer_access_that_has_failed_its_test, .ranks = {3}, .joins_itself = true,
     .skip = needs_stand_in, .seeds = 8)
{
    const tutti_collective_t collectives[] = {TUTTI_ALLREDUCE, TUTTI_ALLTOALLV};
    unsigned flags = me.seed & 2 ? TUTTI_ENQUEUE : 0;
    join_with_bad_access(1, "aaa", "aaa", me.seed & 4 ? "TEAM_LIBS=^nccl" : "");
    for (int call = 0; call < 2; call++)
        OK(model_try(me.world, &(spec_t){collectives[(me.seed + call) % 2], TUTTI_INT32, TUTTI_SUM,
                                         1000, .on_gpu = true, .flags = flags}));
    for (int tag = 0; tag < 2 && me.rank < 2; tag++)
        pass_from_0_to_1(tag, TUTTI_CALL(.flags = flags, .stream = model_gpu.stream));
}

/* Nothing tests the pair before a team's first collective, and nothing ever does between hosts. */
TEST(no_message_relies_on_untested_peer_access_over_pcie, .ranks = {2}, .hosts = {"001"},
     .on = SHM | TCP, .joins_itself = true, .skip = needs_stand_in, .seeds = 2)
{
    join_with_bad_access(1, "aaa", "---", "");
    if (me.rank < 2)
        pass_from_0_to_1(1, me.seed ? ENQUEUE() : NULL);
    meet();
}

/* Two processes share each GPU, so no kernel can test the pair. */
TEST(no_leader_relies_on_untested_peer_access_over_pcie, .ranks = {4}, .joins_itself = true,
     .skip = needs_stand_in)
{
    join_with_bad_access(0, "aa", "--", "");
    OK(model_try(me.world,
                 &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, 1000, .on_gpu = true}));
}

TEST(a_buffer_on_another_gpu_than_the_teams_is_refused, .ranks = {1}, .joins_itself = true,
     .skip = needs_stand_in)
{
    setenv("STAND_IN_DEVICES", "aa", true);
    join_with_own_gpu("");
    void *first = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(first, first, SMALL_BYTES);
    CUDA(cudaSetDevice(1));
    void *second = allocate_on_gpu(SMALL_BYTES, true);
    FAILS(tutti_allreduce(me.world, second, second, 8, TUTTI_UINT8, TUTTI_SUM, NULL),
          TUTTI_ERR_ARGUMENT, "on GPU 1", "on GPU 0");
    OK(tutti_allreduce(me.world, first, first, 8, TUTTI_UINT8, TUTTI_SUM, NULL));
}
