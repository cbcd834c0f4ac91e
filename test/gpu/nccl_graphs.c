/* Captured calls over NCCL. */
#include <pthread.h>

#include "nccl_ranks.h"

static void begin_capture(void)
{
    CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeGlobal));
}

static void replay(cudaGraphExec_t graph)
{
    CUDA(cudaGraphLaunch(graph, model_gpu.stream));
}

/* The two ranks run the captured message and the other one in opposite orders. */
NCCL_TEST(nccl_takes_captured_calls_and_pairs_captured_messages_apart, .ranks = {2})
{
    join_with_nccl("");
    void *summed = use_team(me.world);
    void *captured = filled_on_gpu(BYTES, 0);
    void *plain = filled_on_gpu(BYTES, 0);
    cudaStream_t other = model_gpu.stream;
    use_gpu();
    begin_capture();
    OK(sum(me.world, summed, ENQUEUE()));
    SAYS(last_algorithm(me.world), "nccl/auto");
    OK(tutti_barrier(me.world, ENQUEUE()));
    OK(tutti_allreduce(me.world, NULL, NULL, 0, TUTTI_BFLOAT16, TUTTI_AVG, ENQUEUE()));
    OK(tutti_allreduce(me.world, summed, summed, BYTES / 2, TUTTI_BFLOAT16, TUTTI_AVG, ENQUEUE()));
    SAYS(last_algorithm(me.world), "nccl/exchange");
    cudaGraphExec_t collectives = end_capture();
    begin_capture();
    OK(pass(me.world, 0, 1, captured, ENQUEUE()));
    SAYS(last_algorithm(me.world), "nccl/auto");
    cudaGraphExec_t message = end_capture();
    for (int round = 1; round <= 3; round++) {
        CUDA(cudaMemsetAsync(summed, round + me.rank, BYTES, model_gpu.stream));
        CUDA(cudaMemsetAsync(captured, me.rank ? 0 : round, BYTES, model_gpu.stream));
        CUDA(cudaMemsetAsync(plain, me.rank ? 0 : 10 + round, BYTES, other));
        replay(collectives);
        CUDA(cudaDeviceSynchronize());
        if (me.rank == 0)
            replay(message);
        nap(0.02);
        OK(pass(me.world, 0, 1, plain, TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = other)));
        nap(0.02);
        if (me.rank == 1)
            replay(message);
        CUDA(cudaDeviceSynchronize());
        expect_bytes(summed, BYTES, 2 * round + 1);
        expect_bytes(captured, BYTES, round);
        expect_bytes(plain, BYTES, 10 + round);
    }
    CUDA(cudaGraphExecDestroy(collectives));
    CUDA(cudaGraphExecDestroy(message));
}

typedef struct {
    tutti_team_t *team;
    cudaStream_t stream;
    void *buffer;
} caller_t;

static void *sum_behind_slow_work(void *arg)
{
    const caller_t *caller = arg;
    tutti_request_t *request;
    CUDA(cudaSetDevice(0));
    delay_stream(caller->stream);
    OK(sum(caller->team, caller->buffer, TUTTI_CALL(.stream = caller->stream)));
    delay_stream(caller->stream);
    OK(sum(caller->team, caller->buffer,
           TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = caller->stream, .request = &request)));
    finish(request);
    return NULL;
}

/* These calls end by events, which must be asked without harm to the capture. */
NCCL_TEST(nccl_leaves_another_threads_global_capture_whole, .ranks = {2})
{
    join_with_nccl("");
    caller_t caller = {me.world, model_gpu.stream, use_team(me.world)};
    pthread_t thread;
    use_gpu();
    void *other = filled_on_gpu(BYTES, 0);
    begin_capture();
    CUDA(cudaMemsetAsync(other, 1, BYTES, model_gpu.stream));
    CHECK(pthread_create(&thread, NULL, sum_behind_slow_work, &caller) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    CUDA(cudaGraphExecDestroy(end_capture()));
    expect_bytes(caller.buffer, BYTES, 4);
}

/* CUDA removes no edge from a graph that allocates, as the exchange does, or the caller. */
NCCL_TEST(nccl_takes_captured_calls_after_one_that_allocates, .ranks = {2})
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    begin_capture();
    OK(sum(me.world, buffer, ENQUEUE()));
    for (int call = 0; call < 3; call++) {
        OK(tutti_allreduce(me.world, buffer, buffer, BYTES / 2, TUTTI_INT16, TUTTI_SUM, ENQUEUE()));
        SAYS(last_algorithm(me.world), "nccl/exchange");
    }
    OK(sum(me.world, buffer, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    replay(graph);
    synchronise();
    OK(tutti_team_status(me.world));
    expect_bytes(buffer, BYTES, 1 << 5);
    CUDA(cudaGraphExecDestroy(graph));
}

/* Rank 0 spends nearly all of the first part in one call, but never in the same replay of it. */
NCCL_TEST(nccl_times_out_a_stuck_replay_and_no_other, .ranks = {2})
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    OK(tutti_team_set(me.world, "TIMEOUT", "1s"));
    begin_capture();
    OK(sum(me.world, buffer, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    for (int round = 0; round < 7; round++) {
        if (me.rank == 1)
            delay_stream(model_gpu.stream);
        replay(graph);
    }
    synchronise();
    OK(tutti_team_status(me.world));
    expect_bytes(buffer, BYTES, 1 << 7);
    for (int round = 0; me.rank == 0 && round < 2; round++) {
        replay(graph);
        synchronise();
        FAILS(tutti_team_status(me.world), TUTTI_ERR_TIMEOUT,
              "allreduce(100000 x uint8, sum, CUDA memory) in a graph");
    }
    meet();
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(nccl_times_out_a_replay_that_is_stuck_in_a_later_call, .ranks = {2}, .on = TCP,
     .joins_itself = true, .skip = needs_stand_in_nccl)
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    OK(tutti_team_set(me.world, "TIMEOUT", "300ms"));
    begin_capture();
    OK(sum(me.world, buffer, ENQUEUE()));
    for (int i = 0; me.rank == 1 && i < 5; i++)
        delay_stream(model_gpu.stream);
    OK(sum(me.world, buffer, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    replay(graph);
    synchronise();
    CHECK(tutti_team_status(me.world) == TUTTI_ERR_TIMEOUT);
    CUDA(cudaGraphExecDestroy(graph));
}

NCCL_TEST(nccl_ends_the_replay_of_a_graph_that_outlives_its_team, .ranks = {2})
{
    join_with_nccl("");
    void *buffer = use_team(me.world);
    begin_capture();
    OK(sum(me.world, buffer, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    replay(graph);
    synchronise();
    expect_bytes(buffer, BYTES, 2);
    meet();
    destroy_world();
    for (int round = 0; me.rank == 0 && round < 2; round++) {
        replay(graph);
        synchronise();
    }
    meet();
    CUDA(cudaGraphExecDestroy(graph));
    expect_no_keepers();
}
