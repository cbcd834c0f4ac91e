/* Enqueued calls and graphs, and that no failure leaves a stream waiting. */
#include <signal.h>
#include <string.h>

#include "gpu.h"

enum { BYTES = 100000 };

/* The ways of running a call, by seed. */
static void join_by_seed(const char *more)
{
    static const char *const ways[] = {"", "TUNE=cuda/two_shot", "TUNE=cuda/staged"};
    use_gpu();
    OK(join(text("%s\n%s", ways[me.seed % 3], more), &me.world));
}

static tutti_status_t enqueue_sum(void *buffer, size_t bytes)
{
    return tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM, ENQUEUE());
}

static void wait_for_rank_0(void *arg)
{
    while (!*(_Atomic uint64_t *)arg)
        nap(1e-3);
}

/* Rank 1's stream stands still until rank 0 has enqueued all of its calls. */
TEST(enqueuing_never_waits_for_the_device, .ranks = {2}, .hosts = {"001"},
     .on = SHM | TCP | THREADS, .joins_itself = true, .skip = needs_gpu)
{
    join_by_seed("");
    void *buffer = filled_on_gpu(BYTES, 1);
    OK(enqueue_sum(buffer, BYTES));
    synchronise();
    meet();
    if (me.rank == 1)
        CUDA(cudaLaunchHostFunc(model_gpu.stream, wait_for_rank_0, (void *)&me.common->words[0]));
    for (int i = 0; i < 3; i++)
        OK(enqueue_sum(buffer, BYTES));
    CHECK(cudaStreamQuery(model_gpu.stream) == cudaErrorNotReady);
    meet();
    me.common->words[0] = true;
    synchronise();
    expect_bytes(buffer, BYTES, me.size * me.size * me.size * me.size);
}

TEST(a_call_advances_while_its_rank_is_stuck_in_cuda, .ranks = {2}, .on = SHM | TCP,
     .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    join_by_seed("");
    void *buffer = filled_on_gpu(BYTES, 1);
    void *spare = filled_on_gpu(BYTES, 0);
    meet();
    nap(me.rank * 0.3);
    OK(enqueue_sum(buffer, BYTES));
    CUDA(cudaFree(spare));
    synchronise();
    expect_bytes(buffer, BYTES, 2);
}

TEST(calls_from_different_streams_stay_right, .ranks = {2}, .on = SHM | THREADS,
     .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    enum { STREAMS = 4, ROUNDS = 3 };
    cudaStream_t streams[STREAMS];
    void *buffers[STREAMS];
    join_by_seed("");
    for (int i = 0; i < STREAMS; i++) {
        streams[i] = use_gpu();
        buffers[i] = allocate_on_gpu(BYTES, i % 2);
        CUDA(cudaMemsetAsync(buffers[i], i + 1, BYTES, streams[i]));
    }
    delay_stream(streams[me.rank]);
    for (int i = 0; i < ROUNDS * STREAMS; i++) {
        model_gpu.stream = streams[i % STREAMS];
        OK(enqueue_sum(buffers[i % STREAMS], BYTES));
    }
    CUDA(cudaDeviceSynchronize());
    for (int i = 0; i < STREAMS; i++)
        expect_bytes(buffers[i], BYTES, (i + 1) << ROUNDS);
}

/* Each rank receives first, which without the batch would wait for ever. */
static void prepare_ring(void *from, void *to, tutti_request_t **requests)
{
    OK(tutti_recv(me.world, to, BYTES, TUTTI_UINT8, (me.rank + me.size - 1) % me.size, 0,
                  TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &requests[0])));
    OK(tutti_send(me.world, from, BYTES, TUTTI_UINT8, (me.rank + 1) % me.size, 0,
                  TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &requests[1])));
}

TEST(a_batch_of_messages_cannot_deadlock_on_a_stream, .ranks = {1, 3}, .on = SHM | TCP,
     .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    void *from = allocate_on_gpu(BYTES, me.rank % 2);
    void *to = filled_on_gpu(BYTES, 0);
    tutti_request_t *requests[2];
    prepare_ring(from, to, requests);
    for (int round = 1; round <= 3; round++) {
        CUDA(cudaMemsetAsync(from, 10 * round + me.rank, BYTES, stream));
        OK(tutti_start(requests, 2, ENQUEUE()));
        synchronise();
        expect_bytes(to, BYTES, 10 * round + (me.rank + me.size - 1) % me.size);
        OK(tutti_wait(requests[0]));
        OK(tutti_wait(requests[1]));
    }
    OK(tutti_request_free(requests[0]));
    OK(tutti_request_free(requests[1]));
}

TEST(what_cannot_work_on_a_stream_is_refused_by_name, .ranks = {1}, .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    void *buffer = filled_on_gpu(BYTES, 0);
    char host[8];
    cudaGraph_t graph;
    FAILS(enqueue_sum(host, 8), TUTTI_ERR_ARGUMENT, "needs CUDA memory");
    FAILS(tutti_recv(me.world, buffer, 8, TUTTI_UINT8, TUTTI_ANY_RANK, 0, ENQUEUE()),
          TUTTI_ERR_UNSUPPORTED, "TUTTI_ANY_RANK");
    FAILS(model_try(me.world,
                    &(spec_t){TUTTI_ALLREDUCE, TUTTI_UINT8, TUTTI_CUSTOM, 5, .on_gpu = true}),
          TUTTI_ERR_UNSUPPORTED, "custom reducer");
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    FAILS(tutti_allreduce(me.world, buffer, buffer, 8, TUTTI_UINT8, TUTTI_SUM,
                          TUTTI_CALL(.stream = stream)),
          TUTTI_ERR_UNSUPPORTED, "captured", "TUTTI_ENQUEUE");
    CUDA(cudaStreamEndCapture(stream, &graph));
    OK(enqueue_sum(buffer, BYTES));
    synchronise();
}

/* ---- Graphs ---- */

static cudaGraphExec_t end_capture(void)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamEndCapture(model_gpu.stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaGraphUpload(executable, model_gpu.stream));
    synchronise();
    meet();
    return executable;
}

static cudaGraphExec_t capture_sum(void *buffer)
{
    CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeThreadLocal));
    OK(enqueue_sum(buffer, BYTES));
    return end_capture();
}

/* More replays than it takes the counters to wrap. */
TEST(a_graph_is_replayed_between_ordinary_calls, .ranks = {2}, .on = SHM | THREADS | TCP,
     .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    join_by_seed("");
    cudaStream_t stream = model_gpu.stream;
    void *input = allocate_on_gpu(BYTES, me.rank);
    void *passed = filled_on_gpu(BYTES, 0);
    void *other = filled_on_gpu(BYTES, 0);
    tutti_request_t *requests[2];
    prepare_ring(input, passed, requests);
    meet();
    CUDA(cudaStreamBeginCapture(stream, me.layout == THREADS ? cudaStreamCaptureModeThreadLocal
                                                             : cudaStreamCaptureModeGlobal));
    OK(tutti_start(requests, 2, ENQUEUE()));
    OK(enqueue_sum(input, BYTES));
    OK(tutti_barrier(me.world, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    OK(tutti_request_free(requests[0]));
    OK(tutti_request_free(requests[1]));
    for (int round = 0; round < 50; round++) {
        CUDA(cudaMemsetAsync(input, round + me.rank, BYTES, stream));
        CUDA(cudaMemsetAsync(other, round, BYTES, stream));
        CUDA(cudaGraphLaunch(graph, stream));
        model_sum(me.world);
        OK(enqueue_sum(other, BYTES));
        synchronise();
        expect_bytes(input, BYTES, 2 * round + 1);
        expect_bytes(passed, BYTES, round + !me.rank);
        expect_bytes(other, BYTES, 2 * round);
        meet();
    }
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(a_graph_may_outlive_its_team, .ranks = {2}, .joins_itself = true, .skip = needs_gpu,
     .seeds = 3)
{
    join_by_seed("");
    void *buffer = filled_on_gpu(BYTES, 1);
    cudaGraphExec_t graph = capture_sum(buffer);
    for (int replay = 0; replay < 3; replay++) {
        CUDA(cudaGraphLaunch(graph, model_gpu.stream));
        synchronise();
        meet();
        OK(tutti_team_destroy(me.world));
        me.world = NULL;
    }
    expect_bytes(buffer, BYTES, 2);
    CUDA(cudaGraphExecDestroy(graph));
}

/* ---- Failures ---- */

static void expect_release(tutti_status_t status, const char *words)
{
    synchronise();
    for (int tries = 0; tries < 100 && tutti_team_status(me.world) == TUTTI_OK; tries++)
        nap(1e-3); /* a graph's failure takes a moment to pass from the graph team to this one */
    FAILS(tutti_team_status(me.world), status, words);
}

TEST(a_stuck_replay_times_out, .ranks = {2}, .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    join_by_seed("");
    void *buffer = filled_on_gpu(BYTES, 1);
    OK(tutti_team_set(me.world, "TIMEOUT", "2s"));
    cudaGraphExec_t graph = capture_sum(buffer);
    for (int replay = 0; replay < 2 && me.rank == 0; replay++) {
        CUDA(cudaGraphLaunch(graph, model_gpu.stream));
        expect_release(TUTTI_ERR_TIMEOUT, "waiting for rank 1");
    }
    meet();
}

TEST(every_failure_releases_the_streams, .ranks = {3}, .joins_itself = true, .skip = needs_gpu,
     .seeds = 12)
{
    join_by_seed("");
    int kind = me.seed / 3;
    void *buffer = filled_on_gpu(BYTES, 1);
    OK(enqueue_sum(buffer, BYTES));
    synchronise();
    OK(tutti_team_set(me.world, "TIMEOUT", kind == 2 ? "300ms" : "20s"));
    meet();
    for (int i = 0; i < 3 && (me.rank != 1 || kind == 0); i++)
        if (enqueue_sum(buffer, BYTES - (size_t)me.rank * (kind == 0)) != TUTTI_OK)
            break;
    meet();
    if (me.rank == 1 && kind == 1)
        die(SIGKILL);
    if (me.rank == 1 && kind == 3)
        OK(tutti_team_abort(me.world, "enough"));
    const tutti_status_t statuses[] = {TUTTI_ERR_MISMATCH, TUTTI_ERR_PEER_LOST, TUTTI_ERR_TIMEOUT,
                                       TUTTI_ERR_ABORTED};
    const char *const words[] = {"different calls", "rank 1 (host", "waiting for rank 1", "enough"};
    if (me.rank != 1 || kind != 2)
        expect_release(statuses[kind], words[kind]);
    meet();
}

/* Here all ranks have launched, and the kernels are waiting for one whose stream is late. */
TEST(kernels_that_wait_for_flags_end_on_an_abort, .ranks = {2}, .on = THREADS, .joins_itself = true,
     .skip = needs_gpu)
{
    use_gpu();
    OK(join("TUNE=cuda/two_shot", &me.world));
    void *buffer = filled_on_gpu(BYTES, 1);
    OK(enqueue_sum(buffer, BYTES));
    synchronise();
    meet();
    if (me.rank == 1)
        CUDA(cudaLaunchHostFunc(model_gpu.stream, wait_for_rank_0, (void *)&me.common->words[0]));
    OK(enqueue_sum(buffer, BYTES));
    meet();
    if (me.rank == 1)
        OK(tutti_team_abort(me.world, "enough"));
    expect_release(TUTTI_ERR_ABORTED, "enough");
    me.common->words[0] = true;
}

TEST(the_recorder_tells_enqueued_started_and_completed_apart, .ranks = {2}, .skip = needs_gpu)
{
    use_gpu();
    void *buffer = filled_on_gpu(BYTES, 1);
    const char *path = text("%s/dump%d", me.folder, me.rank);
    OK(enqueue_sum(buffer, BYTES));
    synchronise();
    if (me.rank == 0) {
        OK(enqueue_sum(buffer, BYTES));
        OK(enqueue_sum(buffer, BYTES));
        nap(0.2);
        OK(tutti_dump(me.world, path));
        SAYS(read_text(path), "\"state\": \"completed\"", "\"state\": \"started\"",
             "\"state\": \"enqueued\"");
    }
    meet();
    for (int i = 0; i < 2 * me.rank; i++)
        OK(enqueue_sum(buffer, BYTES));
    synchronise();
    expect_bytes(buffer, BYTES, 8);
}
