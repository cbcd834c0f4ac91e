/* Tutti's own kernels, between ranks that act as if each had a GPU. */
#include <pthread.h>

#include "kernels.h"
#include "team_lib/cuda/arena/protocol.h"

TEST(no_two_ranks_serve_one_peer_at_one_step, .ranks = {1})
{
    for (int size = 1; size <= ARENA_MAX_RANKS; size++)
        for (int step = 0; step < size; step++) {
            unsigned served = 0;
            for (int rank = 0; rank < size; rank++) {
                served |= 1U << arena_peer_at(rank, step, size);
                CHECK(arena_step_of(rank, arena_peer_at(rank, step, size), size) == step);
            }
            CHECK(served == (1U << size) - 1);
        }
}

/* ---- Results ---- */

/* The first calls on tutti_alloc buffers go through the arenas, and the later ones directly. */
static void repeat_call(const spec_t *spec, int times)
{
    model_t *model = model_new(me.world, spec);
    for (int round = 0; round < times; round++) {
        model_refill(model);
        meet();
        OK(model_call(model, NULL, NULL, NULL));
        synchronise();
        meet();
        model_check(model);
    }
    meet();
    model_free(model);
    SAYS(last_algorithm(me.world), "_shot");
}

/* Each seed has another mix of buffers, of which the last is all from tutti_alloc. */
TEST(large_calls_are_right_through_arenas_and_between_mapped_buffers, .ranks = {2, 3}, OWN_GPUS,
     .seeds = 3)
{
    static const spec_t reductions[] = {{.type = TUTTI_FLOAT32, .op = TUTTI_SUM},
                                        {.type = TUTTI_BFLOAT16, .op = TUTTI_AVG},
                                        {.type = TUTTI_FLOAT16, .op = TUTTI_SUM},
                                        {.type = TUTTI_FLOAT64, .op = TUTTI_SCALED_SUM}};
    static const supply_t supplies[] = {FROM_MALLOC, FROM_EITHER, FROM_TUTTI};
    join_with_own_gpu("LOG_LEVEL=debug");
    for (tutti_collective_t collective = TUTTI_BROADCAST; collective < TUTTI_SEND; collective++) {
        uint64_t seed = hash_mix((uint64_t)me.seed * 10 + (uint64_t)me.size, collective);
        spec_t spec = reductions[(collective + (unsigned)me.seed) % COUNT_OF(reductions)];
        spec.collective = collective;
        spec.count = (ON_STAND_IN ? 400 * KIB : 2200 * KIB) / type_infos[spec.type].size + 3;
        spec.root = (int)(seed % (uint64_t)me.size);
        spec.placement = (placement_t)(seed >> 8 & 1 ? APART : IN_PLACE + (seed >> 9 & 1));
        spec.supply = supplies[me.seed];
        spec.unaligned = (seed >> 16 & 3) == 0;
        spec.on_gpu = true;
        spec.flags = TUTTI_ENQUEUE | TUTTI_REPRODUCIBLE;
        for (spec.seed = seed;
             collective != TUTTI_ALLTOALLV && model_total_count(&spec, me.size) == 0;)
            spec.seed++;
        repeat_call(&spec, spec.supply == FROM_TUTTI ? 3 : 1);
    }
    bool has_mapped = strstr(own_stderr(), "maps a tutti_alloc buffer") != NULL;
    CHECK(me.seed == 1 || has_mapped == (me.seed == 2));
}

/* However slowly, since their kernels take turns on one GPU. */
TEST(processes_map_each_others_arenas_and_buffers, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu)
{
    join_with_own_gpu("LOG_LEVEL=debug");
    for (supply_t supply = FROM_MALLOC; supply <= FROM_TUTTI; supply++) {
        repeat_call(&(spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, LARGE_BYTES / 4,
                              .supply = supply, .on_gpu = true, .flags = TUTTI_ENQUEUE},
                    3);
        repeat_call(&(spec_t){TUTTI_ALLGATHER, TUTTI_INT8, 0, SMALL_BYTES, .on_gpu = true}, 1);
        repeat_call(&(spec_t){TUTTI_ALLTOALLV, TUTTI_INT8, 0, 300000, .on_gpu = true}, 1);
    }
    SAYS(own_stderr(), "maps a tutti_alloc buffer");
}

TEST(each_pair_of_a_launched_call_may_have_host_memory, .ranks = {3}, OWN_GPUS)
{
    const tutti_collective_t pairwise[] = {TUTTI_ALLTOALLV, TUTTI_GATHERV, TUTTI_SCATTERV};
    join_with_own_gpu("");
    for (uint64_t seed = 0; seed < 36; seed++) {
        spec_t spec = model_random(seed, me.size, 300 * KIB);
        bool mixes = seed % 2 == 0;
        bool differs = hash_mix(seed, (uint64_t)me.rank) % 2;
        spec.collective = pairwise[seed % COUNT_OF(pairwise)];
        spec.on_gpu = !mixes || differs;
        spec.flags = !mixes && differs ? TUTTI_ENQUEUE : 0;
        model_t *model = model_new(me.world, &spec);
        meet();
        OK(model_call(model, NULL, NULL, NULL));
        synchronise();
        meet();
        model_check(model);
        model_free(model);
        if (spec.flags)
            SAYS(last_algorithm(me.world), "cuda/one_shot");
    }
}

/* Every counter starts 40 below its wrap. The graph and the other calls run side by side. */
TEST(replays_and_launches_stay_right_across_the_wrap_of_the_counters, .ranks = {3}, OWN_GPUS)
{
    enum { ROUNDS = 45, BUFFERS = 3 };
    const size_t sizes[BUFFERS] = {SMALL_BYTES, 400 * KIB, 140 * KIB};
    join_with_own_gpu("");
    cudaStream_t streams[2] = {model_gpu.stream, use_gpu()};
    void *buffers[2][BUFFERS + 1];
    tutti_request_t *rings[2][2];
    cudaGraphExec_t graph = NULL;
    for (int way = 0; way < 2; way++) {
        for (int i = 0; i <= BUFFERS; i++)
            buffers[way][i] = filled_on_gpu(sizes[min_int(i, BUFFERS - 1)], 0);
        prepare_ring(me.world, buffers[way][2], buffers[way][3], sizes[2], rings[way]);
    }
    warm_up(buffers[0][0], buffers[0][0], SMALL_BYTES);
    for (int round = -1; round < ROUNDS; round++) {
        int way = round < 0;
        for (int i = 0; i < 2 * BUFFERS; i++)
            CUDA(cudaMemsetAsync(buffers[i % 2][i / 2], round + me.rank + i % 2, sizes[i / 2],
                                 streams[i % 2]));
        if (round < 0)
            begin_capture(streams[1]);
        else
            CUDA(cudaGraphLaunch(graph, streams[1]));
        OK(tutti_start(rings[way], 2, TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = streams[way])));
        for (int i = 0; i < 2; i++)
            OK(enqueue_byte_sum(me.world, buffers[way][i], buffers[way][i], sizes[i],
                                streams[way]));
        if (round < 0)
            graph = finish_capture(streams[1]);
        OK(tutti_wait(rings[way][0]));
        OK(tutti_wait(rings[way][1]));
        CUDA(cudaStreamSynchronize(streams[0]));
        CUDA(cudaStreamSynchronize(streams[1]));
        meet();
        for (int each = 0; each < 2 && round >= 0; each++) {
            expect_bytes(buffers[each][0], sizes[0], 3 * (round + each + 1));
            expect_bytes(buffers[each][1], sizes[1], 3 * (round + each + 1));
            expect_bytes(buffers[each][3], sizes[2], round + each + (me.rank + 2) % 3);
        }
        meet();
    }
    for (int i = 0; i < 4; i++)
        OK(tutti_request_free(rings[i / 2][i % 2]));
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(a_captured_call_is_one_kernel_node, .ranks = {2}, .on = THREADS, .joins_itself = true,
     .skip = needs_real_gpu)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(LARGE_BYTES, 1);
    warm_up(buffer, buffer, SMALL_BYTES);
    begin_capture(model_gpu.stream);
    OK(enqueue_byte_sum(me.world, buffer, buffer, LARGE_BYTES, model_gpu.stream));
    cudaGraph_t graph;
    CUDA(cudaStreamEndCapture(model_gpu.stream, &graph));
#if !ON_STAND_IN
    cudaGraphNode_t nodes[2];
    size_t count = COUNT_OF(nodes);
    enum cudaGraphNodeType type;
    CUDA(cudaGraphGetNodes(graph, nodes, &count));
    CUDA(cudaGraphNodeGetType(nodes[0], &type));
    CHECK(count == 1 && type == cudaGraphNodeTypeKernel);
#endif
    CUDA(cudaGraphDestroy(graph));
}

/* ---- Streams ---- */

TEST(calls_of_one_capture_keep_their_order_across_its_streams, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("");
    cudaStream_t side = model_gpu.stream;
    cudaStream_t origin = use_gpu();
    cudaEvent_t event;
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    void *result = filled_on_gpu(SMALL_BYTES, 0);
    CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    warm_up(buffer, result, SMALL_BYTES);
    begin_capture(origin);
    CUDA(cudaEventRecord(event, origin));
    CUDA(cudaStreamWaitEvent(side, event, 0));
    delay_stream(side);
    OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, side));
    OK(enqueue_byte_sum(me.world, buffer, result, SMALL_BYTES, origin));
    cudaGraphExec_t graph = finish_capture(origin);
    meet();
    CUDA(cudaGraphLaunch(graph, origin));
    synchronise();
    expect_bytes(result, SMALL_BYTES, 4);
}

typedef struct {
    tutti_team_t *team;
    void *buffer;
    bool is_late;
} thread_call_t;

static void *enqueue_and_exit(void *arg)
{
    const thread_call_t *thread_call = arg;
    CUDA(cudaSetDevice(0));
    if (thread_call->is_late)
        delay_stream(cudaStreamPerThread);
    OK(enqueue_byte_sum(thread_call->team, thread_call->buffer, thread_call->buffer, SMALL_BYTES,
                        cudaStreamPerThread));
    return NULL;
}

/* The second thread has the first one's pthread_t as a rule, but not its stream. */
TEST(calls_keep_their_order_on_the_streams_of_threads_that_have_exited, .ranks = {2},
     .joins_itself = true, .skip = needs_gpu)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, filled_on_gpu(SMALL_BYTES, 0), SMALL_BYTES);
    for (int call = 0; call < 2; call++) {
        pthread_t thread;
        thread_call_t thread_call = {me.world, buffer, .is_late = me.rank == 0 && call == 0};
        CHECK(pthread_create(&thread, NULL, enqueue_and_exit, &thread_call) == 0);
        CHECK(pthread_join(thread, NULL) == 0);
    }
    OK(tutti_barrier(me.world, NULL));
    expect_bytes(buffer, SMALL_BYTES, 4);
}

/* Kernels in one hardware queue overlap, as long as nothing between them waits. */
TEST(a_receive_on_one_stream_does_not_hold_up_a_send_on_another, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu, .seeds = 2)
{
    if (me.seed == 1 && !ON_STAND_IN)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", true);
    join_with_own_gpu("TIMEOUT=10s");
    cudaStream_t receiving = model_gpu.stream;
    cudaStream_t sending = use_gpu();
    void *from = filled_on_gpu(LARGE_BYTES / 8, me.rank + 1);
    void *to = filled_on_gpu(LARGE_BYTES / 8, 0);
    OK(tutti_recv(me.world, to, LARGE_BYTES / 8, TUTTI_UINT8, !me.rank, 0,
                  TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = receiving)));
    OK(tutti_send(me.world, from, LARGE_BYTES / 8, TUTTI_UINT8, !me.rank, 0,
                  TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = sending)));
    CUDA(cudaDeviceSynchronize());
    OK(tutti_team_status(me.world));
    SAYS(last_algorithm(me.world), "cuda/one_shot");
    expect_bytes(to, LARGE_BYTES / 8, !me.rank + 1);
}

/* The ends take every pairing of enqueued, not enqueued and host memory that is allowed. */
TEST(launched_messages_pair_up_in_order_with_any_kind_of_end, .ranks = {2}, OWN_GPUS)
{
    enum { ENQUEUED, POSTED, ON_HOST, BYTES = 70001, MESSAGES = 14 };
    static const int ends[][2] = {{ENQUEUED, ENQUEUED}, {ENQUEUED, POSTED}, {POSTED, ENQUEUED},
                                  {POSTED, ON_HOST},    {POSTED, POSTED},   {ON_HOST, POSTED},
                                  {ON_HOST, ON_HOST}};
    join_with_own_gpu("");
    char *device = filled_on_gpu((size_t)MESSAGES * BYTES, 0);
    char *host = must_malloc((size_t)MESSAGES * BYTES);
    tutti_request_t *requests[MESSAGES];
    char *buffers[MESSAGES];
    meet();
    for (int i = 0; i < MESSAGES; i++) {
        int end = ends[i % COUNT_OF(ends)][me.rank];
        buffers[i] = (end == ON_HOST ? host : device) + (size_t)i * BYTES;
        if (me.rank == 0 && end == ON_HOST)
            memset(buffers[i], i + 1, BYTES);
        else if (me.rank == 0)
            CUDA(cudaMemsetAsync(buffers[i], i + 1, BYTES, model_gpu.stream));
        const tutti_call_t *how = TUTTI_CALL(.request = &requests[i], .stream = model_gpu.stream,
                                             .flags = end == ENQUEUED ? TUTTI_ENQUEUE : 0);
        OK(me.rank ? tutti_recv(me.world, buffers[i], BYTES, TUTTI_UINT8, 0, 0, how)
                   : tutti_send(me.world, buffers[i], BYTES, TUTTI_UINT8, 1, 0, how));
    }
    for (int i = 0; i < MESSAGES; i++) {
        finish(requests[i]);
        expect_bytes(buffers[i], BYTES, i + 1);
    }
    free(host);
}

/* Rank 1 never needs a launcher, and so never connects one: NCCL's, or else the kernels'. */
TEST(a_teams_first_messages_may_meet_host_memory_or_any_rank, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu, .seeds = ON_STAND_IN ? 2 : 1)
{
    use_gpu();
    OK(join(text("GPU_ID=%d\nTIMEOUT=10s\n%s", me.rank, me.seed ? "TEAM_LIBS=^nccl" : ""),
            &me.world));
    char host[SMALL_BYTES];
    void *first = filled_on_gpu(SMALL_BYTES, me.rank ? 0 : 7);
    void *second = filled_on_gpu(SMALL_BYTES, 0);
    if (me.rank == 0) {
        OK(tutti_send(me.world, first, SMALL_BYTES, TUTTI_UINT8, 1, 0, NULL));
        OK(tutti_recv(me.world, second, SMALL_BYTES, TUTTI_UINT8, 1, 0, NULL));
        OK(tutti_send(me.world, second, SMALL_BYTES, TUTTI_UINT8, 1, 0, NULL));
    } else {
        OK(tutti_recv(me.world, host, SMALL_BYTES, TUTTI_UINT8, 0, 0, NULL));
        OK(tutti_send(me.world, host, SMALL_BYTES, TUTTI_UINT8, 0, 0, NULL));
        OK(tutti_recv(me.world, second, SMALL_BYTES, TUTTI_UINT8, TUTTI_ANY_RANK, 0, NULL));
    }
    expect_bytes(second, SMALL_BYTES, 7);
}

TEST(a_message_arrives_though_its_sender_has_seen_its_stream_end_and_left, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 0);
    warm_up(buffer, buffer, SMALL_BYTES);
    if (me.rank == 0) {
        CUDA(cudaMemsetAsync(buffer, 7, SMALL_BYTES, model_gpu.stream));
        OK(tutti_send(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, 1, 0, ENQUEUE()));
        synchronise();
        meet();
        return;
    }
    meet();
    nap(0.1);
    OK(tutti_recv(me.world, buffer, SMALL_BYTES, TUTTI_UINT8, 0, 0, NULL));
    expect_bytes(buffer, SMALL_BYTES, 7);
}

TEST(a_capture_in_global_mode_holds_while_another_rank_launches_and_waits, .ranks = {3}, OWN_GPUS)
{
    join_with_own_gpu("");
    tutti_team_t *pair;
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    OK(tutti_team_split(me.world, me.rank > 0 ? 0 : -1, me.rank, &pair, NULL));
    meet();
    if (me.rank == 0)
        CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeGlobal));
    meet();
    if (me.rank > 0) {
        CUDA(cudaMemsetAsync(buffer, 2, SMALL_BYTES, model_gpu.stream));
        delay_stream(model_gpu.stream);
        OK(tutti_allreduce(pair, buffer, buffer, SMALL_BYTES, TUTTI_UINT8, TUTTI_SUM,
                           TUTTI_CALL(.stream = model_gpu.stream)));
        OK(tutti_team_destroy(pair));
    }
    meet();
    if (me.rank == 0)
        CUDA(cudaGraphExecDestroy(finish_capture(model_gpu.stream)));
    meet();
    expect_bytes(buffer, SMALL_BYTES, me.rank > 0 ? 4 : 1);
}
