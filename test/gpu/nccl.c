/* The nccl team library. Its ranks are mostly pretend hosts, which NCCL takes for real ones, so the
 * default selection is tested too. On one GPU each of its calls then takes milliseconds. */
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "gpu.h"

enum { BYTES = 100000 };

/* A communicator takes NCCL up to a second, so more ranks are left to the stand-in. */
#define OR_ON_STAND_IN(ranks) (ON_STAND_IN ? (ranks) : 0)
#define NCCL_TEST(title, ...) \
    TEST(title, .on = TCP, .joins_itself = true, .skip = needs_nccl, __VA_ARGS__)

static const char *needs_nccl(void)
{
    return !strstr(BUILD_TEAM_LIBS, "nccl") ? "this build has no nccl" : needs_gpu();
}

static const char *needs_stand_in_nccl(void)
{
    return needs_stand_in() ? needs_stand_in() : needs_nccl();
}

static const char *needs_nccl_for_threads(void)
{
    int (*get_version)(int *version) = NULL;
    int version = 0;
    void *library = needs_nccl() ? NULL : dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library && (*(void **)&get_version = dlsym(library, "ncclGetVersion")))
        get_version(&version);
    return needs_nccl() || version >= 23000 ? needs_nccl()
                                            : "ranks share a GPU only from NCCL 2.30";
}

static void join_with_nccl(const char *settings)
{
    if (me.rank == 0 || me.layout != THREADS) {
        setenv("NCCL_SOCKET_IFNAME", "lo", true);
        setenv("NCCL_IB_DISABLE", "1", true);
        setenv("NCCL_RAS_ENABLE", "0", true);
        setenv("NCCL_MAX_CTAS", "8", true);
        if (me.layout == THREADS) {
            setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", true);
            setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);
        } else {
            setenv("NCCL_HOSTID", text("host%d", me.rank), true);
        }
    }
    meet();
    use_gpu();
    OK(join(text("GPU_ID=%d\n%s", me.rank, settings), &me.world));
}

static tutti_status_t sum(tutti_team_t *team, void *buffer, const tutti_call_t *how)
{
    return tutti_allreduce(team, buffer, buffer, BYTES, TUTTI_UINT8, TUTTI_SUM, how);
}

/* Returns a buffer of ones. */
static void *use_team(tutti_team_t *team)
{
    void *buffer = filled_on_gpu(BYTES, 0);
    OK(sum(team, buffer, NULL));
    SAYS(last_algorithm(team), "nccl/auto");
    CUDA(cudaMemsetAsync(buffer, 1, BYTES, model_gpu.stream));
    synchronise();
    meet();
    return buffer;
}

static tutti_status_t pass(tutti_team_t *team, int from, int to, void *buffer,
                           const tutti_call_t *how)
{
    return me.rank == from ? tutti_send(team, buffer, BYTES, TUTTI_UINT8, to, 0, how)
                           : tutti_recv(team, buffer, BYTES, TUTTI_UINT8, from, 0, how);
}

static void destroy_world(void)
{
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
}

/* For the other rank to get to `announce`, which it cannot if it waits for this one. */
static void await_announcement(void)
{
    for (double start = clock_seconds(); !me.common->words[0]; nap(1e-3))
        AT_MOST(clock_seconds() - start, 20);
}

static void announce(void)
{
    me.common->words[0] = true;
}

static int count_keepers(void)
{
    int count = 0;
    DIR *threads = opendir("/proc/self/task");
    CHECK(threads != NULL);
    for (const struct dirent *thread; (thread = readdir(threads));) {
        char name[16] = "";
        FILE *file = fopen(text("/proc/self/task/%s/comm", thread->d_name), "re");
        count += file && fgets(name, sizeof(name), file) && strcmp(name, "tutti-nccl\n") == 0;
        if (file)
            fclose(file);
    }
    closedir(threads);
    return count;
}

static void expect_no_keepers(void)
{
    for (double start = clock_seconds(); count_keepers() > 0; nap(0.01))
        AT_MOST(clock_seconds() - start, 20);
}

/* ---- Results ---- */

static void try_on(const char *algorithm, spec_t spec)
{
    spec.on_gpu = true;
    spec.root = (int)(spec.seed % (uint64_t)me.size);
    spec.placement = (placement_t)(spec.seed % 3);
    spec.flags |= spec.seed % 2 ? TUTTI_ENQUEUE : 0;
    spec.unaligned = spec.seed % 5 == 4;
    OK(model_try(me.world, &spec));
    if (collective_traits[spec.collective].sizes_are_pairwise || !model_is_empty(&spec, me.size))
        SAYS(last_algorithm(me.world), algorithm);
}

static void try_every_collective(uint64_t seeds)
{
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        const collective_traits_t *traits = &collective_traits[collective];
        if (collective == TUTTI_BARRIER || traits->point_to_point)
            continue;
        for (uint64_t seed = 0; seed < seeds; seed++)
            try_on(traits->is_prefix ? "nccl/exchange" : "nccl/auto",
                   (spec_t){collective, TUTTI_FLOAT32, TUTTI_SUM, 7001, .seed = seed});
    }
}

static const tutti_collective_t reductions[] = {TUTTI_ALLREDUCE,      TUTTI_REDUCE,
                                                TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTERV,
                                                TUTTI_SCAN,           TUTTI_EXSCAN};

/* A count of 1024 gives every rank a whole slice, and one of 5 gives some none. */
static void try_exchanges(void)
{
    static const spec_t stricter[] = {
        {.type = TUTTI_BFLOAT16, TUTTI_AVG, 3001},
        {.type = TUTTI_FLOAT32, TUTTI_MAX, 1024},
        {.type = TUTTI_FLOAT32, TUTTI_SUM, 777, .flags = TUTTI_REPRODUCIBLE},
        {.type = TUTTI_FLOAT16, TUTTI_SCALED_SUM, 1024},
        {.type = TUTTI_FLOAT64, TUTTI_SCALED_SUM, 333},
        {.type = TUTTI_FLOAT8_E4M3, TUTTI_SUM, 5},
        {.type = TUTTI_INT16, TUTTI_LXOR, 100},
        {.type = TUTTI_INT64, TUTTI_AVG, 99},
    };
    for (size_t i = 0; i < COUNT_OF(stricter); i++)
        for (size_t j = 0; j < COUNT_OF(reductions); j++) {
            spec_t spec = stricter[i];
            spec.collective = reductions[j];
            spec.seed = i + j;
            try_on("nccl/exchange", spec);
        }
}

NCCL_TEST(nccl_keeps_every_collective_and_reduction_on_the_gpus, .ranks = {2, OR_ON_STAND_IN(3)})
{
    join_with_nccl("");
    try_every_collective(6);
    try_exchanges();
}

/* Eight-byte accumulators and scaled slices fill a round's scratch soonest. */
NCCL_TEST(nccl_exchanges_a_long_call_in_rounds, .ranks = {2})
{
    static const spec_t calls[] = {
        {TUTTI_ALLREDUCE, TUTTI_FLOAT64, TUTTI_SCALED_SUM, 2100001, .seed = 1},
        {TUTTI_REDUCE_SCATTER, TUTTI_FLOAT64, TUTTI_MIN, 2100001, .seed = 2},
        {TUTTI_SCAN, TUTTI_INT8, TUTTI_AVG, 2100001, .seed = 3},
    };
    join_with_nccl("");
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        try_on("nccl/exchange", calls[i]);
}

/* PCIe alone, bridged pairs, and no peer access, as with CUDA_VISIBLE_DEVICES set for each rank. */
TEST(nccl_takes_the_calls_of_a_host_without_full_nvlink, .ranks = {3}, .joins_itself = true,
     .skip = needs_stand_in_nccl, .seeds = 3)
{
    bool has_peer_access = me.seed < 2;
    setenv("STAND_IN_DEVICES", has_peer_access ? "aaaa" : "abcd", true);
    setenv("STAND_IN_NVLINKS", me.seed == 1 ? "aabb" : "----", true);
    CUDA(cudaSetDevice(me.rank));
    use_gpu();
    OK(join("", &me.world));
    void *buffer = use_team(me.world);
    try_on("nccl/auto", (spec_t){TUTTI_ALLTOALLV, TUTTI_INT32, .count = 1000, .seed = 1});
    try_on(has_peer_access ? "cuda/one_shot" : "nccl/exchange",
           (spec_t){TUTTI_REDUCE_SCATTER, TUTTI_BFLOAT16, TUTTI_AVG, 1000, .seed = 1});
    if (me.rank < 2) {
        OK(pass(me.world, 0, 1, buffer, NULL));
        SAYS(last_algorithm(me.world), "nccl/auto");
    }
    meet();
}

TEST(nccl_runs_between_threads_on_one_gpu, .ranks = {2}, .on = THREADS, .joins_itself = true,
     .skip = needs_nccl_for_threads)
{
    join_with_nccl("TUNE=nccl");
    try_every_collective(2);
    try_on("nccl/exchange", (spec_t){TUTTI_ALLREDUCE, TUTTI_BFLOAT16, TUTTI_AVG, 3001, .seed = 1});
    meet(); /* the other thread's cudaFree would wait for this one's next kernel */
    void *buffer = use_team(me.world);
    CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeThreadLocal));
    for (int call = 0; call < 7; call++)
        OK(sum(me.world, buffer, ENQUEUE()));
    cudaGraphExec_t graph = end_capture();
    CUDA(cudaGraphLaunch(graph, model_gpu.stream));
    synchronise();
    expect_bytes(buffer, BYTES, 1 << 7);
    meet();
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(nccl_connects_the_pairs_of_a_large_team_when_a_call_needs_them, .ranks = {9}, .on = THREADS,
     .joins_itself = true, .skip = needs_stand_in_nccl, .seeds = 2)
{
    join_with_nccl("TUNE=nccl");
    try_on("nccl/auto", (spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, 100, .seed = 0});
    if (me.seed == 0)
        try_on("nccl/auto", (spec_t){TUTTI_GATHERV, TUTTI_INT32, TUTTI_SUM, 1, .seed = 1});
    try_on("nccl/exchange", (spec_t){TUTTI_ALLREDUCE, TUTTI_BFLOAT16, TUTTI_AVG, 100, .seed = 1});
}

/* ---- Streams and messages ---- */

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
        OK(tutti_wait(requests[i]));
        OK(tutti_request_free(requests[i]));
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
    for (int i = 0; i < 2; i++) {
        OK(tutti_wait(requests[i]));
        OK(tutti_request_free(requests[i]));
    }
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

/* NCCL's ids and the signatures travel over a transport. */
NCCL_TEST(nccl_alone_cannot_serve_a_team_that_spans_hosts, .ranks = {2})
{
    use_gpu();
    FAILS(join("TEAM_LIBS=shm,cuda,nccl", &me.world), TUTTI_ERR_CONFIG, "no team library serves",
          "spans hosts");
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

/* ---- Graphs ---- */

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
    OK(tutti_wait(request));
    OK(tutti_request_free(request));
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

/* ---- Ends and failures ---- */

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
