/* When and where a run's kernels are launched; see lane_mode_t. */
#include <pthread.h>
#include <string.h>

#include "team_lib/cuda/cuda.h"

enum { MAX_BLOCKS = 1 << 30, MAX_DEVICES = 64 };

static cuda_table_t *table_at(const lane_t *lane, unsigned step)
{
    return (cuda_table_t *)((char *)(lane->ticket + 1) +
                            (size_t)(step % LANE_TABLES) * lane->launch.table_bytes);
}

static const char *record(lane_t *lane, cudaStream_t stream)
{
    lane->marked = true;
    return cuda_memory.mark(stream, (void **)&lane->mark);
}

const char *lane_open(run_t *run)
{
    lane_t *lane = &run->lane;
    cuda_launch_t *launch = &lane->launch;
    const char *problem = pool_take(
        POOL_PINNED, sizeof(ticket_t) + (size_t)LANE_TABLES * launch->table_bytes, &lane->block);
    if (problem)
        return problem;
    lane->ticket = memset(lane->block->base, 0, sizeof(ticket_t));
    if ((problem = pool_accompany(lane->block, run->device)) != NULL)
        return problem;
    launch->device_table = lane->block->companion->base;
    launch->type = run->call->type;
    launch->op = run->call->host_algorithm ? 0 : run->call->op;
    launch->final = lane->mode != LANE_GATED;
    launch->released = (const uint32_t *)&lane->ticket->released;
    if (!launch->blocks)
        launch->blocks = table_blocks(
            max_size(run->call->bytes, run->src.bytes + run->dst.bytes * !run->call->bytes),
            MAX_BLOCKS);
    problem = lane->steps ? cuda_problem(cuda_load_tasks(launch->type, launch->op)) : NULL;
    /* Making a stream can wait for a peer's kernel, which may by then be waiting for this rank's.
     */
    if (!problem && lane->mode == LANE_HOST && lane->steps)
        problem = lane_stream(run, &(cudaStream_t){NULL});
    if (!problem && lane->mode == LANE_HOST && cudaStreamQuery(lane->stream) != cudaSuccess)
        problem = record(lane, lane->stream);
    return problem;
}

/* ---- The caller's stream ---- */

/* A team's collectives share its flags and staging, so those on different streams take turns. */
static const char *join_chain(run_t *run)
{
    cuda_team_t *team = run->team;
    unsigned long long capture = 0;
    if (run->lane.captured)
        cuda_capture_of(run->lane.stream, &capture, NULL);
    bool follows = team->chain && team->chained != run->lane.stream && team->capture == capture;
    team->chained = run->lane.stream;
    team->capture = capture;
    return follows ? cuda_problem(cudaStreamWaitEvent(run->lane.stream, team->chain, 0)) : NULL;
}

static const char *extend_chain(run_t *run)
{
    return cuda_memory.mark(run->lane.stream, (void **)&run->team->chain);
}

static CUstreamBatchMemOpParams store(_Atomic uint32_t *word, uint32_t value)
{
    return (CUstreamBatchMemOpParams){
        .writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, (uintptr_t)word, .value = value}};
}

static CUstreamBatchMemOpParams gate(const lane_t *lane, uint32_t number)
{
    return (CUstreamBatchMemOpParams){
        .waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_64, (uintptr_t)&lane->ticket->opened,
                      .value64 = number, .flags = CU_STREAM_WAIT_VALUE_GEQ}};
}

static const char *enqueue_steps(const lane_t *lane)
{
    const char *problem = NULL;
    for (unsigned step = 0; step < lane->steps && !problem; step++) {
        cuda_launch_t launch = lane->launch;
        launch.table = table_at(lane, step);
        problem = cuda_memory_operations(
            lane->stream,
            (CUstreamBatchMemOpParams[]){store(&lane->ticket->arrived, step + 1),
                                         gate(lane, step + 1)},
            2);
        problem = problem ? problem : cuda_problem(cuda_launch_tasks(&launch, lane->stream));
    }
    return problem;
}

/* A graph leaves its ticket as it found it. `arrived` goes first, so the host never takes the old
 * value for the start of the next replay. */
static const char *enqueue_last_gate(const lane_t *lane, bool arrives, bool waits)
{
    ticket_t *ticket = lane->ticket;
    CUstreamBatchMemOpParams all[] = {
        store(&ticket->arrived, lane->steps + 1), gate(lane, lane->steps + 1),
        lane->captured ? store(&ticket->arrived, 0) : store(&ticket->idle, true),
        store(&ticket->opened, 0)};
    return cuda_memory_operations(lane->stream, all + !arrives,
                                  arrives + (waits ? 2U + lane->captured : 0));
}

/* A send begins in the first pass and ends in the last, so that it holds up nothing in its batch.
 */
const char *lane_enqueue(run_t *run, int pass)
{
    lane_t *lane = &run->lane;
    bool begins = pass == (lane->sends ? 0 : 1);
    bool ends = pass == (lane->sends ? 2 : 1);
    if (!begins && !ends)
        return NULL;
    lane->block->idle = &lane->ticket->idle;
    const char *problem = lane->chains ? join_chain(run) : NULL;
    if (!problem && begins)
        problem = enqueue_steps(lane);
    if (!problem)
        problem = enqueue_last_gate(lane, begins, ends);
    return !problem && lane->chains ? extend_chain(run) : problem;
}

/* ---- The host's side ---- */

static bool has_arrived(const lane_t *lane, unsigned gate_number)
{

    return atomic_load_explicit(&lane->ticket->arrived, memory_order_acquire) >= gate_number;
}

static tutti_status_t reach_mark(run_t *run)
{
    bool reached = true;
    const char *problem = run->lane.marked ? cuda_memory.reached(run->lane.mark, &reached) : NULL;
    run->lane.marked = !reached;
    return problem || reached ? run_fail(run, "run the stream's work", problem) : TUTTI_IN_PROGRESS;
}

tutti_status_t lane_idle(run_t *run)
{
    const lane_t *lane = &run->lane;
    if (lane->mode == LANE_GATED)
        return has_arrived(lane, lane->taken + 1) ? TUTTI_OK : TUTTI_IN_PROGRESS;
    if (lane->mode == LANE_EVENTS)
        return TUTTI_OK;
    return lane->chains && run->team->draining ? TUTTI_IN_PROGRESS : reach_mark(run);
}

cuda_table_t *lane_table(run_t *run)
{
    cuda_table_t *table = table_at(&run->lane, run->lane.taken);
    table_begin(table);
    return table;
}

static const char *make_stream(cudaStream_t *stream, bool high_priority)
{
    int normal = 0;
    int high = 0;
    if (*stream)
        return NULL;
    cudaDeviceGetStreamPriorityRange(&normal, &high);
    return cuda_problem(
        cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, high_priority ? high : normal));
}

/* Kernels that meet their peers need a stream for each rank. Plain copies can share one. */
const char *lane_stream(run_t *run, cudaStream_t *stream)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static cudaStream_t for_copies[MAX_DEVICES][2];
    cuda_team_t *team = run->team;
    *stream = run->lane.stream;
    if (run->lane.mode == LANE_EVENTS)
        return run->lane.taken == 0 ? join_chain(run) : NULL;
    if (run->lane.chains && team->device != run->device) {
        for (int priority = 0; priority < 2; priority++)
            if (team->streams[priority])
                cudaStreamDestroy(team->streams[priority]);
        memset(team->streams, 0, sizeof(team->streams));
        team->device = run->device;
    }
    cudaStream_t *kept =
        &(run->lane.chains ? team->streams : for_copies[run->device])[run->call->high_priority];
    pthread_mutex_lock(&lock);
    const char *problem = make_stream(kept, run->call->high_priority);
    *stream = *kept;
    pthread_mutex_unlock(&lock);
    return problem;
}

tutti_status_t lane_mark(run_t *run)
{
    cudaStream_t stream;
    const char *problem = lane_stream(run, &stream);
    return run_fail(run, "record an event", problem ? problem : record(&run->lane, stream));
}

tutti_status_t lane_step(run_t *run)
{
    lane_t *lane = &run->lane;
    if (lane->mode == LANE_GATED) {
        atomic_store_explicit(&lane->ticket->opened, ++lane->taken, memory_order_release);
        return TUTTI_OK;
    }
    cudaStream_t stream;
    const char *problem = lane_stream(run, &stream);
    lane->launch.table = table_at(lane, lane->taken++);
    if (!problem && !lane->launch.table->task_count && !lane->launch.table->peers)
        return TUTTI_OK;
    lane->launched = true;
    problem = problem ? problem : cuda_problem(cuda_launch_tasks(&lane->launch, stream));
    return problem ? run_fail(run, "launch its kernel", problem) : lane_mark(run);
}

tutti_status_t lane_finish(run_t *run, bool early)
{
    lane_t *lane = &run->lane;
    if (!run->now.drains &&
        (lane->mode == LANE_EVENTS || (lane->mode == LANE_GATED && early && !lane->captured))) {
        tutti_status_t status = lane->mode == LANE_EVENTS ? lane_mark(run) : TUTTI_OK;
        if (status == TUTTI_OK && lane->mode == LANE_EVENTS)
            status = run_fail(run, "record an event", extend_chain(run));
        if (status != TUTTI_OK)
            return status;
        lane->ticket->opened = lane->steps + 1;
        run->now.drains = run->call->launched = true;
        run->team->draining++;
    }
    tutti_status_t status = lane->mode == LANE_GATED ? lane_idle(run) : reach_mark(run);
    if (status == TUTTI_OK && !run->now.drains)
        atomic_store_explicit(&lane->ticket->opened, lane->steps + 1, memory_order_release);
    return status;
}

bool lane_replayed(const lane_t *lane)
{
    return atomic_load_explicit(&lane->ticket->opened, memory_order_acquire) == 0 &&
           atomic_load_explicit(&lane->ticket->arrived, memory_order_acquire) == 1;
}

void lane_release(lane_t *lane)
{
    lane->ticket->released = true;
}

void lane_close(lane_t *lane)
{
    /* A kernel of a failed run may not have looked at its ticket yet, so that is never used again.
     */
    if (lane->block && lane->ticket->released && lane->launched)
        lane->block->idle = &lane->ticket->idle;
    if (lane->mark)
        cudaEventDestroy(lane->mark);
    pool_give(lane->block);
}
