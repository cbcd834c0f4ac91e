/* Enqueuing and capturing wait for no peer, so one thread can drive several ranks. */
#include "kernels.h"
#include "nccl_ranks.h"

enum { DEFAULT_QUEUES = 8, MAX_DRIVEN = DEFAULT_QUEUES };

static void join_with_queues(int queues, const char *settings)
{
    if (me.rank == 0 || me.layout != THREADS)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", text("%d", queues), true);
    meet();
    use_gpu();
    OK(join(settings, &me.world));
}

/* ---- One thread for all ranks ---- */

typedef struct {
    tutti_team_t *team;
    cudaStream_t stream;
    void *sum, *passed, *swapped;
    size_t bytes;
    tutti_request_t *ring[2];
} driven_t;

static void enqueue_for(driven_t *rank)
{
    const tutti_call_t *how = TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = rank->stream);
    OK(tutti_start(rank->ring, 2, how));
    OK(enqueue_byte_sum(rank->team, rank->sum, rank->sum, rank->bytes, rank->stream));
    OK(tutti_alltoall(rank->team, rank->sum, rank->swapped, SMALL_BYTES, TUTTI_UINT8, how));
    OK(tutti_barrier(rank->team, how));
}

static void drive_all(driven_t *ranks)
{
    cudaGraphExec_t graphs[MAX_DRIVEN] = {0};
    for (int i = 0; i < me.size; i++) {
        begin_capture(ranks[i].stream);
        enqueue_for(&ranks[i]);
        graphs[i] = finish_capture(ranks[i].stream);
    }
    for (int i = 0; i < me.size; i++) {
        enqueue_for(&ranks[i]);
        CUDA(cudaGraphLaunch(graphs[i], ranks[i].stream));
    }
    for (int i = 0; i < me.size; i++) {
        CUDA(cudaStreamSynchronize(ranks[i].stream));
        CUDA(cudaGraphExecDestroy(graphs[i]));
    }
}

/* The team has run one allreduce when rank 0's thread takes over. All else is new to it. */
static void let_one_thread_drive(const char *algorithm, size_t bytes)
{
    static driven_t ranks[MAX_DRIVEN];
    size_t swapped_bytes = (size_t)me.size * SMALL_BYTES;
    driven_t *own = &ranks[me.rank];
    *own = (driven_t){me.world,
                      model_gpu.stream,
                      .sum = filled_on_gpu(bytes, 1),
                      .passed = filled_on_gpu(bytes, 0),
                      .swapped = filled_on_gpu(swapped_bytes, 0),
                      .bytes = bytes};
    prepare_ring(me.world, own->sum, own->passed, bytes, own->ring);
    meet();
    OK(tutti_allreduce(me.world, own->sum, own->passed, SMALL_BYTES, TUTTI_UINT8, TUTTI_SUM, NULL));
    SAYS(last_algorithm(me.world), algorithm);
    meet();
    if (me.rank == 0)
        drive_all(ranks);
    meet();
    OK(tutti_team_status(me.world));
    expect_bytes(own->passed, bytes, me.size);
    expect_bytes(own->sum, bytes, me.size * me.size);
    expect_bytes(own->swapped, swapped_bytes, me.size * me.size);
    finish(own->ring[0]);
    finish(own->ring[1]);
}

/* Without GPU_ID too, since threads are what can do this. */
TEST(one_thread_drives_all_ranks_on_own_kernels, .ranks = {3}, OWN_GPUS, .seeds = 2)
{
    use_gpu();
    OK(join(text("GPU_ID=%d\nTEAM_LIBS=^nccl", me.seed ? me.rank : 0), &me.world));
    let_one_thread_drive("cuda/one_shot", LARGE_BYTES);
}

/* As many as there are hardware queues. */
TEST(one_thread_drives_all_ranks_through_gates, .ranks = {5, MAX_DRIVEN}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    join_with_queues(DEFAULT_QUEUES, me.seed ? "TUNE=cuda/staged" : "");
    let_one_thread_drive(me.seed ? "cuda/staged" : "cuda/leader", LARGE_BYTES);
}

TEST(one_thread_drives_all_ranks_on_nccl, .ranks = {2, OR_ON_STAND_IN(3)}, .on = THREADS,
     .joins_itself = true, .skip = needs_nccl_for_threads)
{
    join_with_nccl("TUNE=nccl");
    let_one_thread_drive("nccl/auto", BYTES);
}

/* ---- Where streams cannot wait for each other ---- */

static void sum_in_rounds(cudaStream_t stream)
{
    void *buffer = filled_on_gpu(SMALL_BYTES, 0);
    meet();
    for (int round = 1; round <= 3; round++) {
        CUDA(cudaMemsetAsync(buffer, round, SMALL_BYTES, stream));
        OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, stream));
        CUDA(cudaStreamSynchronize(stream));
        expect_bytes(buffer, SMALL_BYTES, me.size * round);
    }
}

TEST(threads_may_all_enqueue_on_the_default_stream, .ranks = {3, 5}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu)
{
    join_with_queues(DEFAULT_QUEUES, "");
    sum_in_rounds(NULL);
    SAYS(last_algorithm(me.world), me.size == 3 ? "cuda/one_shot" : "cuda/leader");
}

TEST(threads_may_outnumber_the_hardware_queues, .ranks = {3}, .on = THREADS, .joins_itself = true,
     .skip = needs_gpu, .seeds = 2)
{
    join_with_queues(me.seed ? 2 : 1, "");
    sum_in_rounds(model_gpu.stream);
    SAYS(last_algorithm(me.world), "cuda/leader");
}

TEST(a_thread_that_waits_on_the_default_stream_is_told_why, .ranks = {2}, .on = THREADS,
     .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    use_gpu();
    OK(join(me.seed ? "TUNE=cuda/leader" : "", &me.world));
    void *buffer = filled_on_gpu(SMALL_BYTES, 0);
    warm_up(buffer, buffer, SMALL_BYTES);
    if (me.rank == 0)
        FAILS(tutti_allreduce(me.world, buffer, buffer, SMALL_BYTES, TUTTI_UINT8, TUTTI_SUM,
                              TUTTI_CALL(.flags = TUTTI_ENQUEUE, .timeout = 0.3)),
              TUTTI_ERR_TIMEOUT, "threads on one GPU", "default stream");
    meet();
}

/* ---- Making streams, and connecting ---- */

/* The last call needs new streams, while a gate waits for rank 1. */
TEST(a_stream_that_is_slow_to_make_keeps_no_gate_shut, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu, .seeds = 2)
{
    setenv("STAND_IN_STREAMS_WAIT", "1", true);
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    if (me.seed)
        warm_up(buffer, filled_on_gpu(SMALL_BYTES, 0), SMALL_BYTES);
    OK(tutti_team_set(me.world, "CUDA_STREAM_PRIORITY", "normal"));
    if (me.rank == 1)
        nap(0.2);
    OK(tutti_barrier(me.world, ENQUEUE()));
    OK(tutti_allreduce(me.world, buffer, buffer, SMALL_BYTES, TUTTI_UINT8, TUTTI_SUM, NULL));
    expect_bytes(buffer, SMALL_BYTES, 2);
}

TEST(a_send_to_host_memory_makes_its_stream_without_keeping_a_gate_shut, .ranks = {2},
     .joins_itself = true, .skip = needs_gpu)
{
    setenv("STAND_IN_STREAMS_WAIT", "1", true);
    use_gpu();
    OK(join("TEAM_LIBS=^nccl", &me.world));
    char on_host = 0;
    void *buffer = filled_on_gpu(1, 7);
    tutti_request_t *request;
    if (me.rank == 0) {
        OK(tutti_barrier(me.world, ENQUEUE()));
        OK(tutti_send(me.world, buffer, 1, TUTTI_UINT8, 1, 0, TUTTI_CALL(.request = &request)));
    } else {
        OK(tutti_recv(me.world, &on_host, 1, TUTTI_UINT8, 0, 0, TUTTI_CALL(.request = &request)));
        nap(0.2);
        OK(tutti_barrier(me.world, ENQUEUE()));
    }
    finish(request);
    synchronise();
    CHECK(on_host == 7 * me.rank);
}

/* Rank 1 sends only when rank 0 has made all its calls. */
TEST(later_calls_on_a_team_make_no_stream, .ranks = {2}, .on = TCP, .joins_itself = true,
     .skip = needs_nccl)
{
    setenv("STAND_IN_STREAMS_WAIT", "1", true);
    join_with_nccl("");
    void *ones = use_team(me.world);
    void *received = filled_on_gpu(BYTES, 0);
    tutti_request_t *request;
    OK(pass(me.world, 1, 0, ones, ENQUEUE()));
    synchronise();
    if (me.rank == 1)
        await_announcement();
    OK(pass(me.world, 1, 0, ones, ENQUEUE()));
    OK(pass(me.world, 1, 0, me.rank ? ones : received,
            TUTTI_CALL(.stream = model_gpu.stream, .request = &request)));
    OK(tutti_barrier(me.world, ENQUEUE()));
    announce();
    finish(request);
    synchronise();
    expect_bytes(received, BYTES, me.rank == 0);
}

TEST(a_batch_sends_before_the_teams_first_collective_has_connected, .ranks = {2}, OWN_GPUS)
{
    join_with_own_gpu("TUNE=allreduce:cuda:cuda/staged");
    void *message = filled_on_gpu(SMALL_BYTES, me.rank + 5);
    void *sum = filled_on_gpu(SMALL_BYTES, 1);
    meet();
    if (me.rank == 0) {
        tutti_request_t *batch[2];
        OK(tutti_send(me.world, message, SMALL_BYTES, TUTTI_UINT8, 1, 0,
                      TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &batch[0])));
        OK(tutti_allreduce(me.world, sum, sum, SMALL_BYTES, TUTTI_UINT8, TUTTI_SUM,
                           TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &batch[1])));
        OK(tutti_start(batch, 2, ENQUEUE()));
        finish(batch[0]);
        finish(batch[1]);
    } else {
        OK(tutti_recv(me.world, message, SMALL_BYTES, TUTTI_UINT8, 0, 0, NULL));
        OK(enqueue_byte_sum(me.world, sum, sum, SMALL_BYTES, model_gpu.stream));
    }
    synchronise();
    meet();
    expect_bytes(message, SMALL_BYTES, 5);
    expect_bytes(sum, SMALL_BYTES, 2);
}

/* An even seed takes gates for allreduce, and an odd one own kernels. */
static void *join_with_gates_or_kernels(void)
{
    join_with_own_gpu(me.seed % 2 ? "" : "TUNE=allreduce:cuda:cuda/staged");
    void *buffer = filled_on_gpu(SMALL_BYTES, me.rank + 1);
    meet();
    return buffer;
}

TEST(a_first_call_that_waits_to_connect_is_compared_with_the_peers, .ranks = {2}, OWN_GPUS,
     .seeds = 2)
{
    void *buffer = join_with_gates_or_kernels();
    if (me.rank == 0)
        FAILS(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream),
              TUTTI_ERR_MISMATCH, "allreduce", "barrier");
    else
        FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_MISMATCH, "allreduce", "barrier");
    synchronise();
}

/* From seed 2 on, the call is captured. */
TEST(a_first_call_stops_waiting_to_connect_with_a_rank_that_has_left, .ranks = {2}, OWN_GPUS,
     .seeds = 4)
{
    void *buffer = join_with_gates_or_kernels();
    bool is_captured = me.seed >= 2;
    if (me.rank == 1) {
        destroy_world();
        return;
    }
    if (is_captured)
        begin_capture(model_gpu.stream);
    tutti_status_t status =
        enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream);
    if (is_captured) {
        cudaGraphExec_t graph = finish_capture(model_gpu.stream);
        CUDA(cudaGraphLaunch(graph, model_gpu.stream));
        CUDA(cudaGraphExecDestroy(graph));
    }
    synchronise();
    FAILS(status == TUTTI_OK ? tutti_team_status(me.world) : status, TUTTI_ERR_PEER_LOST, "rank 1");
}

/* ---- Behind the rank's other calls ---- */

/* Returns a buffer of ones. */
static void *join_and_warm_up(void)
{
    join_with_own_gpu("");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, filled_on_gpu(SMALL_BYTES, 0), SMALL_BYTES);
    return buffer;
}

/* Rank 1's stream stands still before the barrier. */
static void *enqueue_behind_a_barrier_on_another_stream(void)
{
    void *buffer = join_and_warm_up();
    cudaStream_t for_sum = model_gpu.stream;
    use_gpu();
    meet();
    if (me.rank == 1)
        hold_stream();
    OK(tutti_barrier(me.world, ENQUEUE()));
    for (int i = 0; i < 2; i++)
        OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, for_sum));
    meet();
    nap(0.1);
    CHECK(cudaStreamQuery(for_sum) == cudaErrorNotReady);
    meet();
    model_gpu.stream = for_sum;
    return buffer;
}

TEST(a_launch_waits_on_the_device_for_a_barrier_on_another_stream, .ranks = {2}, OWN_GPUS)
{
    void *buffer = enqueue_behind_a_barrier_on_another_stream();
    release_streams();
    synchronise();
    expect_bytes(buffer, SMALL_BYTES, 4);
}

TEST(an_abort_releases_a_launch_that_waits_for_a_barrier, .ranks = {2}, OWN_GPUS)
{
    enqueue_behind_a_barrier_on_another_stream();
    if (me.rank == 0)
        tutti_team_abort(me.world, "enough");
    synchronise();
    FAILS(tutti_team_status(me.world), TUTTI_ERR_ABORTED, "enough");
    meet();
    release_streams();
}

static void request_byte_sum(void *buffer, tutti_request_t **request)
{
    OK(tutti_allreduce(me.world, buffer, buffer, SMALL_BYTES, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.stream = model_gpu.stream, .request = request)));
}

/* Rank 0 makes all its calls before rank 1 makes any, and before its own input is written. */
TEST(enqueuing_waits_for_no_earlier_request, .ranks = {2}, OWN_GPUS, .seeds = 2)
{
    void *buffer = join_and_warm_up();
    tutti_request_t *requests[2];
    int count = 0;
    if (me.rank == 0)
        hold_stream();
    else
        await_announcement();
    CUDA(cudaMemsetAsync(buffer, 3, SMALL_BYTES, model_gpu.stream));
    if (me.seed)
        OK(tutti_barrier(me.world, TUTTI_CALL(.request = &requests[count++])));
    request_byte_sum(buffer, &requests[count++]);
    OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream));
    release_streams();
    synchronise();
    expect_bytes(buffer, SMALL_BYTES, 12);
    for (int i = 0; i < count; i++)
        finish(requests[i]);
}

TEST(enqueuing_waits_for_no_request_behind_many_enqueued_calls, .ranks = {2}, OWN_GPUS)
{
    void *ones = join_and_warm_up();
    void *sum = filled_on_gpu(SMALL_BYTES, 0);
    tutti_request_t *request;
    meet();
    if (me.rank == 1)
        await_announcement();
    for (int i = 0; i < 20; i++)
        OK(enqueue_byte_sum(me.world, ones, sum, SMALL_BYTES, model_gpu.stream));
    request_byte_sum(sum, &request);
    OK(enqueue_byte_sum(me.world, sum, sum, SMALL_BYTES, model_gpu.stream));
    announce();
    synchronise();
    finish(request);
    expect_bytes(sum, SMALL_BYTES, 8);
}

/* Without a spare queue, the request's kernel would come to stand behind a gate. */
TEST(gates_leave_a_hardware_queue_to_an_earlier_request, .ranks = {2}, .on = THREADS | SHM,
     .joins_itself = true, .skip = needs_gpu, .seeds = 2)
{
    join_with_queues(me.layout == THREADS ? me.size : 1,
                     me.seed ? "TUNE=cuda/staged" : "TUNE=cuda/leader");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    tutti_request_t *request;
    warm_up(buffer, filled_on_gpu(SMALL_BYTES, 0), SMALL_BYTES);
    if (me.rank == 1)
        nap(0.1);
    request_byte_sum(buffer, &request);
    OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream));
    synchronise();
    finish(request);
    expect_bytes(buffer, SMALL_BYTES, 4);
}

TEST(gates_leave_the_only_queue_to_an_earlier_request_on_nccl, .ranks = {2}, .on = TCP,
     .joins_itself = true, .skip = needs_nccl)
{
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", true);
    join_with_nccl("");
    void *buffer = use_team(me.world);
    tutti_request_t *request;
    hold_stream();
    request_byte_sum(buffer, &request);
    OK(tutti_barrier(me.world, ENQUEUE()));
    meet();
    release_streams();
    synchronise();
    finish(request);
    expect_bytes(buffer, SMALL_BYTES, 2);
}

typedef struct {
    rank_t *rank;
    tutti_request_t *requests[2];
} aborted_t;

/* The first request advances as its team fails, and so ends after the second. */
static void release_and_abort(tutti_status_t status, void *arg)
{
    const aborted_t *aborted = arg;
    OK(status);
    aborted->rank->common->words[0] = true;
    nap(0.05);
    tutti_team_abort(aborted->rank->world, "enough");
    tutti_wait(aborted->requests[0]);
}

TEST(an_abort_ends_the_wait_for_a_hardware_queue, .ranks = {2}, .joins_itself = true,
     .skip = needs_gpu)
{
    join_with_queues(1, "TUNE=cuda/staged");
    void *buffer = filled_on_gpu(SMALL_BYTES, 1);
    warm_up(buffer, filled_on_gpu(SMALL_BYTES, 0), SMALL_BYTES);
    aborted_t aborted = {.rank = &me};
    char word = 0;
    if (me.rank == 1) {
        meet();
        nap(0.1);
        OK(tutti_send(me.world, &word, 1, TUTTI_UINT8, 0, 0, NULL));
        meet();
        return;
    }
    OK(tutti_recv(me.world, &word, 1, TUTTI_UINT8, 1, 0,
                  TUTTI_CALL(.on_done = release_and_abort, .on_done_arg = &aborted)));
    hold_stream();
    for (int i = 0; i < 2; i++)
        request_byte_sum(buffer, &aborted.requests[i]);
    meet();
    FAILS(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream),
          TUTTI_ERR_ABORTED, "enough");
    meet();
    synchronise();
    for (int i = 0; i < 2; i++) {
        FAILS(tutti_wait(aborted.requests[i]), TUTTI_ERR_ABORTED, "enough");
        OK(tutti_request_free(aborted.requests[i]));
    }
}

TEST(a_launch_passes_a_call_on_host_memory_but_a_barrier_waits_for_it, .ranks = {2}, OWN_GPUS)
{
    void *buffer = join_and_warm_up();
    char on_host = 1;
    tutti_request_t *requests[2];
    if (me.rank == 1) {
        meet();
        hold_stream();
    }
    OK(tutti_allreduce(me.world, &on_host, &on_host, 1, TUTTI_UINT8, TUTTI_SUM,
                       TUTTI_CALL(.request = &requests[0])));
    OK(enqueue_byte_sum(me.world, buffer, buffer, SMALL_BYTES, model_gpu.stream));
    OK(tutti_barrier(me.world, TUTTI_CALL(.request = &requests[1])));
    if (me.rank == 0)
        meet();
    OK(tutti_wait(requests[0]));
    CHECK(tutti_wait_for(requests[1], 0.05) == TUTTI_IN_PROGRESS);
    meet();
    release_streams();
    OK(tutti_wait(requests[1]));
    expect_bytes(buffer, SMALL_BYTES, 2);
    OK(tutti_request_free(requests[0]));
    OK(tutti_request_free(requests[1]));
}
