/* Enqueued calls and graphs, and that no failure leaves a stream waiting. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "gpu.h"
#include "tutti_inspect.h"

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
        hold_stream();
    for (int i = 0; i < 3; i++)
        OK(enqueue_sum(buffer, BYTES));
    CHECK(cudaStreamQuery(model_gpu.stream) == cudaErrorNotReady);
    meet();
    release_streams();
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

/* PyTorch's profiler keeps every call of the runtime. Rank 0 waits for its stream, and its peer. */
TEST(waiting_does_not_poll_the_runtime, .ranks = {2}, .on = SHM | TCP, .joins_itself = true,
     .skip = needs_stand_in, .seeds = 3)
{
    const _Atomic uint64_t *polls = driver_function("stand_in_runtime_polls");
    join_by_seed("");
    void *buffer = filled_on_gpu(BYTES, 1);
    OK(enqueue_sum(buffer, BYTES));
    synchronise();
    for (int enqueues = 0; enqueues < 2; enqueues++) {
        uint64_t before = *polls;
        for (int i = 0; i <= me.rank; i++)
            delay_stream(model_gpu.stream);
        OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM,
                           enqueues ? ENQUEUE() : TUTTI_CALL(.stream = model_gpu.stream)));
        synchronise();
        AT_MOST(*polls - before, 30);
    }
    expect_bytes(buffer, BYTES, 8);
}

/* The input is staged, so the library's stream does the waiting. A kernel that is left there
 * must not read the buffer. */
TEST(a_blocking_call_follows_its_stream_and_times_out_behind_it, .ranks = {2}, .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    const tutti_call_t *how = TUTTI_CALL(.stream = stream);
    void *buffer = allocate_on_gpu(BYTES, false);
    for (int value = 1; value <= 2; value++) {
        delay_stream(stream);
        CUDA(cudaMemsetAsync(buffer, value, BYTES, stream));
        OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM, how));
        expect_bytes(buffer, BYTES, 2 * value);
    }
    OK(tutti_team_set(me.world, "TIMEOUT", "300ms"));
    meet();
    CUDA(cudaLaunchHostFunc(stream, await_release, (void *)&me.common->words[me.rank]));
    FAILS(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM, how),
          TUTTI_ERR_TIMEOUT, "allreduce");
    meet();
    CUDA(cudaFreeAsync(buffer, use_gpu()));
    synchronise();
    me.common->words[me.rank] = true;
    CUDA(cudaDeviceSynchronize());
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
    meet();
    CUDA(cudaDeviceSynchronize());
    for (int i = 0; i < STREAMS; i++)
        expect_bytes(buffers[i], BYTES, (i + 1) << ROUNDS);
}

TEST(calls_of_one_team_may_change_between_gpus, .ranks = {2}, .joins_itself = true,
     .skip = needs_stand_in, .seeds = 2)
{
    setenv("STAND_IN_DEVICES", "aa", true);
    use_gpu();
    OK(join(me.seed ? "TUNE=cuda/staged" : "", &me.world));
    for (int call = 0; call < 8; call++) {
        CUDA(cudaSetDevice(call % 2));
        cudaStream_t stream = use_gpu();
        void *buffer = filled_on_gpu(BYTES, 1);
        OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM,
                           TUTTI_CALL(.flags = call < 4 ? TUTTI_ENQUEUE : 0, .stream = stream)));
        synchronise();
        expect_bytes(buffer, BYTES, 2);
    }
}

/* Each rank receives first, which without the batch would wait for ever. */
TEST(a_batch_of_messages_cannot_deadlock_on_a_stream, .ranks = {1, 3}, .on = SHM | TCP,
     .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    void *from = allocate_on_gpu(BYTES, me.rank % 2);
    void *to = filled_on_gpu(BYTES, 0);
    tutti_request_t *requests[2];
    prepare_ring(me.world, from, to, BYTES, requests);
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

/* Whether a process's streams share a hardware queue is up to the driver, so a send that needs a
 * kernel may get through too. */
TEST(with_one_hardware_queue_a_receive_before_a_send_ends_or_is_blamed, .ranks = {2},
     .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    bool is_staged = me.seed;
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", true);
    cudaStream_t for_receive = use_gpu();
    void *to = filled_on_gpu(BYTES, 0);
    use_gpu();
    void *from = allocate_on_gpu(BYTES, !is_staged);
    CUDA(cudaMemsetAsync(from, me.rank + 1, BYTES, model_gpu.stream));
    synchronise();
    OK(join(NULL, &me.world));
    /* The first calls load and allocate, which could wait for the device. */
    for (int sender = 0; sender < 2; sender++) {
        OK(sender == me.rank
               ? tutti_send(me.world, from, BYTES, TUTTI_UINT8, !me.rank, 0, ENQUEUE())
               : tutti_recv(me.world, to, BYTES, TUTTI_UINT8, sender, 0, ENQUEUE()));
        synchronise();
    }
    CUDA(cudaMemsetAsync(to, 0, BYTES, model_gpu.stream));
    synchronise();
    OK(tutti_team_set(me.world, "TIMEOUT", is_staged ? "1s" : "20s"));
    meet();
    OK(tutti_recv(me.world, to, BYTES, TUTTI_UINT8, !me.rank, 0,
                  TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = for_receive)));
    OK(tutti_send(me.world, from, BYTES, TUTTI_UINT8, !me.rank, 0, ENQUEUE()));
    CUDA(cudaDeviceSynchronize());
    if (is_staged && tutti_team_status(me.world) != TUTTI_OK)
        FAILS(tutti_team_status(me.world), TUTTI_ERR_TIMEOUT, "CUDA_DEVICE_MAX_CONNECTIONS=1");
    else
        expect_bytes(to, BYTES, 2 - me.rank);
}

/* ---- Graphs ---- */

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
    prepare_ring(me.world, input, passed, BYTES, requests);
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

/* Rank 1 does nothing until rank 0 has its graph. */
TEST(capturing_never_waits_for_a_peer, .ranks = {2}, .hosts = {"001"}, .on = SHM | TCP,
     .joins_itself = true, .skip = needs_gpu, .seeds = 3)
{
    join_by_seed("TIMEOUT=20s");
    void *buffer = filled_on_gpu(BYTES, 1);
    OK(enqueue_sum(buffer, BYTES));
    synchronise();
    if (me.rank == 1)
        await_release((void *)&me.common->words[0]);
    CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeGlobal));
    OK(enqueue_sum(buffer, BYTES));
    OK(tutti_barrier(me.world, ENQUEUE()));
    if (me.rank == 0)
        me.common->words[0] = true;
    cudaGraphExec_t graph = end_capture();
    CUDA(cudaGraphLaunch(graph, model_gpu.stream));
    synchronise();
    expect_bytes(buffer, BYTES, me.size * me.size);
    CUDA(cudaGraphExecDestroy(graph));
}

/* A stream comes to them all at once, and there are more than the library has mailboxes. */
TEST(the_sends_of_a_captured_batch_keep_their_order, .ranks = {2}, .skip = needs_gpu)
{
    enum { MESSAGES = 100, EACH = 256 };
    tutti_request_t *requests[MESSAGES];
    cudaStream_t stream = use_gpu();
    char *buffer = filled_on_gpu((size_t)MESSAGES * EACH, 0);
    for (size_t i = 0; i < MESSAGES; i++) {
        const tutti_call_t *how = TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &requests[i]);
        OK(me.rank == 0 ? tutti_send(me.world, buffer + i * EACH, EACH, TUTTI_UINT8, 1, 0, how)
                        : tutti_recv(me.world, buffer + i * EACH, EACH, TUTTI_UINT8, 0, 0, how));
    }
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(tutti_start(requests, MESSAGES, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    for (int replay = 0; replay < 3; replay++) {
        for (size_t i = 0; i < MESSAGES && me.rank == 0; i++)
            CUDA(cudaMemsetAsync(buffer + i * EACH, (int)i + replay, EACH, stream));
        CUDA(cudaGraphLaunch(graph, stream));
        synchronise();
        for (size_t i = 0; i < MESSAGES; i++)
            expect_bytes(buffer + i * EACH, EACH, (int)i + replay);
    }
    for (size_t i = 0; i < MESSAGES; i++)
        OK(tutti_request_free(requests[i]));
    CUDA(cudaGraphExecDestroy(graph));
}

/* Stands between the core and the stream table's `replayed`. */
static struct {
    tutti_replay_t (*replayed)(void *state);
    void *_Atomic watched; /* the first call that was replayed */
    atomic_bool is_found;  /* the core has seen its latest replay */
    atomic_int detours;    /* looks at other calls while that replay was waiting to be found */
} spy;

static tutti_replay_t count_detours(void *state)
{
    tutti_replay_t replay = spy.replayed(state);
    if (!spy.watched && replay == TUTTI_GRAPH_WAITS)
        spy.watched = state;
    if (state == spy.watched && replay == TUTTI_GRAPH_WAITS)
        spy.is_found = true;
    if (spy.watched && state != spy.watched && !spy.is_found)
        spy.detours += spy.replayed(spy.watched) == TUTTI_GRAPH_WAITS;
    return replay;
}

static void install_spy(void)
{
    Dl_info module;
    CHECK(dladdr(tutti_inspect_executor(TUTTI_MEMORY_CUDA), &module));
    const tutti_team_lib_t *library =
        dlsym(dlopen(module.dli_fname, RTLD_NOW | RTLD_NOLOAD), "tutti_team_lib");
    CHECK(library != NULL);
    char *entry = (char *)&library->streams->replayed;
    size_t page = (size_t)getpagesize();
    CHECK(mprotect(entry - (uintptr_t)entry % page, page, PROT_READ | PROT_WRITE) == 0);
    spy.replayed = library->streams->replayed;
    memcpy(entry, &(__typeof__(spy.replayed)){count_detours}, sizeof(spy.replayed));
}

/* A stream may be held up between its arrival and its ticket, so only most replays count. */
TEST(a_replay_does_not_depend_on_the_other_captured_calls, .ranks = {2}, .skip = needs_gpu)
{
    enum { OTHERS = 1000, REPLAYS = 20, FEW = 10 };
    cudaStream_t stream = use_gpu();
    void *buffer = filled_on_gpu(BYTES, 0);
    cudaGraph_t others;
    install_spy();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < OTHERS; i++)
        OK(enqueue_sum(buffer, BYTES));
    CUDA(cudaStreamEndCapture(stream, &others));
    cudaGraphExec_t graph = capture_sum(buffer);
    int direct = 0;
    for (int replay = 0; replay < REPLAYS; replay++) {
        spy.detours = 0;
        spy.is_found = false;
        CUDA(cudaGraphLaunch(graph, stream));
        synchronise();
        direct += spy.detours <= FEW;
    }
    CHECK(spy.watched != NULL);
    CHECK(direct > REPLAYS / 2);
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    CUDA(cudaGraphExecDestroy(graph));
    CUDA(cudaGraphDestroy(others));
}

typedef struct {
    cudaStream_t stream;
    void *buffer;
    pthread_barrier_t turn;
    cudaError_t outcome;
} capturer_t;

static void *capture_globally(void *arg)
{
    capturer_t *capturer = arg;
    cudaGraph_t graph;
    CUDA(cudaStreamBeginCapture(capturer->stream, cudaStreamCaptureModeGlobal));
    CUDA(cudaMemsetAsync(capturer->buffer, 0, BYTES, capturer->stream));
    pthread_barrier_wait(&capturer->turn);
    pthread_barrier_wait(&capturer->turn);
    capturer->outcome = cudaStreamEndCapture(capturer->stream, &graph);
    return NULL;
}

/* These are the team's first calls, so they allocate, map and load as well as wait. */
TEST(another_threads_global_capture_holds_while_calls_run, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu, .seeds = 3)
{
    join_by_seed("");
    capturer_t capturer = {model_gpu.stream, filled_on_gpu(BYTES, 0), .outcome = cudaErrorUnknown};
    cudaStream_t stream = use_gpu();
    void *buffer = allocate_on_gpu(BYTES, false);
    pthread_t thread;
    tutti_request_t *request;
    delay_stream(stream);
    CUDA(cudaMemsetAsync(buffer, me.rank, BYTES, stream));
    CHECK(pthread_barrier_init(&capturer.turn, NULL, 2) == 0);
    CHECK(pthread_create(&thread, NULL, capture_globally, &capturer) == 0);
    pthread_barrier_wait(&capturer.turn);

    OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.stream = stream)));
    OK(tutti_allreduce(me.world, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = stream, .request = &request)));
    finish(request);
    const tutti_call_t *how = TUTTI_CALL(.stream = stream);
    OK(me.rank ? tutti_send(me.world, buffer, BYTES, TUTTI_UINT8, 0, 1, how)
               : tutti_recv(me.world, buffer, BYTES, TUTTI_UINT8, 1, 1, how));

    pthread_barrier_wait(&capturer.turn);
    CHECK(pthread_join(thread, NULL) == 0);
    CUDA(capturer.outcome);
    expect_bytes(buffer, BYTES, 2);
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
    meet();
    OK(tutti_team_set(me.world, "TIMEOUT", "1s"));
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
        hold_stream();
    OK(enqueue_sum(buffer, BYTES));
    meet();
    if (me.rank == 1)
        OK(tutti_team_abort(me.world, "enough"));
    expect_release(TUTTI_ERR_ABORTED, "enough");
    release_streams();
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
