/* The launcher of Tutti's own kernels: one launch for each call, and what the kernels report. */
#include <nvtx3/nvToolsExt.h>

#include "team_lib/cuda/arena/arena.h"
#include "team_lib/cuda/cuda.h"
#include "utils/cuda/graph.h"

/* In a header, for a buffer that no peer touches. */
enum { UNUSED_ADDRESS = 256 };

#define CONTEXT_CHECK_SECONDS 1.0

/* The team's full arena, as opposed to its starter. */
static arena_t *arena_of(void *team)
{
    return ((cuda_team_t *)team)->arena;
}

#define FOR_EACH_ARENA(arena, team) \
    for (arena_t *arena = arena_of(team); arena; (arena) = (arena)->starter) /* NOLINT */

/* Peer copies need the same access as the kernels, so after a failed test they yield to the host.
 */
static tutti_status_t connect_to(void *team, const tutti_transport_t *transport, int device,
                                 int peer)
{
    (void)transport;
    arena_t *arena = arena_of(team);
    if (arena->starter && peer == TUTTI_ANY_RANK)
        arena = arena->starter;
    tutti_status_t status = arena_connect(arena, device, peer);
    if (status == TUTTI_ERR_UNSUPPORTED)
        ((cuda_team_t *)team)->placement.reachable = false;
    return status;
}

/* A thread that frees memory waits for all kernels of its process, and so must not find one that
 * waits for it. So between threads, a call that need not return at once is launched only when all
 * have made it. */
static tutti_status_t ready(const tutti_task_t *task)
{
    arena_t *arena = arena_of(task->team);
    tutti_status_t status = arena_outgrow_starter(arena, task);
    if (status != TUTTI_OK || !arena->placement->has_threads || task->captured)
        return status;
    if (task->enqueued && is_stream_of_all_threads(arena->placement, task->stream))
        return TUTTI_ERR_UNSUPPORTED;
    if (traits_of(task->args)->sizes_are_pairwise)
        return TUTTI_OK;
    atomic_store_explicit(&arena_own_directory(arena)->ready, task->sequence, memory_order_relaxed);
    if (task->enqueued || task->is_followed)
        return TUTTI_OK;
    for (int rank = 0; rank < task->group->size; rank++)
        if (arena->directories[rank]->ready < task->sequence)
            return TUTTI_IN_PROGRESS;
    return TUTTI_OK;
}

/* ---- Launching ---- */

static arena_launch_t describe(const arena_t *arena, const tutti_task_t *task,
                               const tutti_launch_t *launch, arena_kind_t kind)
{
    return (arena_launch_t){.host = arena->host,
                            .mark = launch->mark,
                            .signature = task->signature,
                            .data_at = arena_data_at(arena, kind, task->captured),
                            .rank = task->group->rank,
                            .size = task->group->size,
                            .captured = task->captured,
                            .collective = task->args->collective};
}

/* Sets addresses[r] to where rank r finds that buffer of this rank's. */
static bool locate(arena_t *arena, const char *buffer, bool peers_use_it, uint64_t *addresses)
{
    if (buffer && peers_use_it && arena->group->size > 1)
        return arena_find_buffer(arena, buffer, addresses);
    for (int rank = 0; rank < arena->group->size; rank++)
        addresses[rank] = UNUSED_ADDRESS;
    if (buffer)
        addresses[arena->group->rank] = (uintptr_t)buffer;
    return true;
}

static bool find_addresses(arena_t *arena, const tutti_args_t *args, arena_collective_t *call)
{
    /* Without the arenas between them, a result could land on input that a peer has yet to read. */
    bool overwrites_input = args->needs_input_copy ||
                            (args->in_place && call->is_shared && call->shape == ARENA_ONE_SHOT);
    if (call->in_packets || overwrites_input)
        return false;
    uint64_t src[ARENA_MAX_RANKS] = {0};
    uint64_t dst[ARENA_MAX_RANKS] = {0};
    bool has_src = locate(arena, call->src, call->shape != ARENA_MOVE, src);
    bool has_dst = locate(arena, call->dst, call->shape != ARENA_ONE_SHOT, dst);
    for (int rank = 0; has_src && has_dst && rank < arena->group->size; rank++) {
        call->peers[rank].src = src[rank] + call->peers[rank].send_at;
        call->peers[rank].dst = dst[rank] + call->peers[rank].receive_at;
    }
    return has_src && has_dst;
}

static const char *launch_collective(arena_t *arena, const tutti_task_t *task,
                                     const tutti_launch_t *launch)
{
    arena_collective_t call = {.launch = describe(arena, task, launch, ARENA_COLLECTIVES),
                               .src = launch->src,
                               .dst = task->args->dst.base};
    unsigned lanes =
        arena_route(task->args, task->group, task->algorithm == CUDA_TWO_SHOT, arena->lanes, &call);
    for (int rank = 0; rank < task->group->size; rank++)
        call.peers[rank].arena = arena->arenas[rank];
    arena_map_buffers(arena);
    call.is_mapped = find_addresses(arena, task->args, &call);
    return cuda_problem(arena_launch_collective(&call, lanes, launch->stream));
}

static const char *launch_transfers(const arena_t *arena, const tutti_task_t *task,
                                    const tutti_launch_t *launch)
{
    arena_kind_t kind = traits_of(task->args)->point_to_point ? ARENA_MESSAGES : ARENA_BLOCKS;
    arena_transfers_t call = {.launch = describe(arena, task, launch, kind),
                              .kind = kind,
                              .fifo_lanes = arena_fifo_lanes(arena, kind)};
    size_t longest = 0;
    ASSERT(launch->transfer_count > 0 && launch->transfer_count <= (int)COUNT_OF(call.transfers));
    for (int i = 0; i < launch->transfer_count; i++) {
        call.transfers[i] = launch->transfers[i];
        call.arenas[call.transfers[i].peer] = arena->arenas[call.transfers[i].peer];
        longest = max_size(longest, call.transfers[i].bytes);
    }
    call.arenas[task->group->rank] = arena->arenas[task->group->rank];
    call.lanes = (unsigned)min_size(divide_up(longest, ARENA_FIFO_SLOT_BYTES), call.fifo_lanes);
    return cuda_problem(
        arena_launch_transfers(&call, (unsigned)launch->transfer_count, launch->stream));
}

/* The host never learns of a replay. Between threads, freeing memory in the middle of one could
 * keep one of them from launching its graph. */
static void release_for_threads(void *arena)
{
    cuda_note_busy(-1);
    arena_release(arena);
}

static const char *keep_for_graph(arena_t *arena, void *stream)
{
    cudaGraph_t graph = NULL;
    const char *problem = cuda_problem(cuda_capture_of(stream, NULL, &graph));
    if (problem)
        return problem;
    bool has_threads = arena->placement->has_threads;
    if (has_threads)
        cuda_note_busy(1);
    arena->references++;
    return cuda_problem(graph_tie(graph, has_threads ? release_for_threads : arena_release, arena));
}

static const char *launch(const tutti_task_t *task, const tutti_launch_t *launch)
{
    arena_t *arena = arena_for_call(arena_of(task->team), task);
    const char *problem = task->captured ? keep_for_graph(arena, launch->stream) : NULL;
    if (problem)
        return problem;
    nvtxRangePushA(cuda_range_name(task->args).text);
    problem = traits_of(task->args)->sizes_are_pairwise ? launch_transfers(arena, task, launch)
                                                        : launch_collective(arena, task, launch);
    nvtxRangePop();
    return problem;
}

/* ---- What the kernels report ---- */

/* After any kernel of the process has crashed, no other runs, and so none stores its mark. */
static const char *check_context(arena_t *arena)
{
    double now = clock_seconds();
    if (!arena->stream || now < arena->context_checked_at + CONTEXT_CHECK_SECONDS)
        return NULL;
    arena->context_checked_at = now;
    const char *problem = cuda_enter(arena->device);
    if (problem)
        return problem;
    cudaError_t error = cudaStreamQuery(arena->stream);
    cuda_leave();
    bool is_alive = error == cudaErrorNotReady || error == cudaErrorCudartUnloading;
    return is_alive || error == cudaSuccess ? NULL : cudaGetErrorString(error);
}

static tutti_status_t check_arena(arena_t *arena)
{
    const tutti_group_t *group = arena->group;
    arena_follow_peers(arena);
    if (arena->device >= 0)
        arena_serve(arena);
    const char *problem = check_context(arena);
    if (problem)
        return cuda_services->fail(group, TUTTI_ERR_SYSTEM, "the GPU has failed: %s", problem);
    const arena_mismatch_t *mismatch = arena->host ? &arena->host->mismatch : NULL;
    if (!mismatch || !__atomic_load_n(&mismatch->peer_plus_1, __ATOMIC_ACQUIRE))
        return TUTTI_OK;
    int peer = (int)mismatch->peer_plus_1 - 1;
    if (mismatch->bytes == 0)
        return cuda_services->kernel_mismatch(group, mismatch->own, peer, mismatch->theirs);
    return cuda_services->fail(group, TUTTI_ERR_MISMATCH,
                               "the sizes differ: rank %d sent %zu bytes, but rank %d expected %zu",
                               group->world_ranks[peer], (size_t)mismatch->peer_bytes,
                               group->job->rank, (size_t)mismatch->bytes);
}

static tutti_status_t check(void *team)
{
    FOR_EACH_ARENA (arena, team) {
        tutti_status_t status = check_arena(arena);
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* Of several waits the oldest, so that the same one is named for as long as it lasts. */
static bool find_wait(const arena_t *arena, bool captured, tutti_device_wait_t *wait)
{
    if (!arena->host)
        return false;
    const arena_wait_t *records = (const arena_wait_t *)arena->host->waits[captured];
    *wait = (tutti_device_wait_t){.id = 0};
    for (size_t i = 0; i < sizeof(arena->host->waits[0]) / sizeof(*records); i++) {
        uint64_t id = __atomic_load_n(&records[i].id, __ATOMIC_ACQUIRE);
        int peer = (int)(i % ARENA_MAX_RANKS);
        if (id && (!wait->id || id < wait->id))
            *wait =
                (tutti_device_wait_t){id, (tutti_collective_t)records[i].collective,
                                      records[i].signature, peer == arena->group->rank ? -1 : peer};
    }
    return wait->id != 0;
}

static bool is_waiting(void *team, bool captured, tutti_device_wait_t *wait)
{
    FOR_EACH_ARENA (arena, team)
        if (find_wait(arena, captured, wait))
            return true;
    return false;
}

static void abort_kernels(void *team, bool is_orderly)
{
    FOR_EACH_ARENA (arena, team) {
        arena->may_be_in_use = !is_orderly;
        if (arena->host)
            __atomic_store_n(&arena->host->aborted, true, __ATOMIC_RELEASE);
    }
}

const tutti_launcher_t arena_launcher = {
    .algorithms = 1U << CUDA_ONE_SHOT | 1U << CUDA_TWO_SHOT,
    .stores_marks = true,
    .finds_mismatches = true,
    .works_in_place = true,
    .connect = connect_to,
    .ready = ready,
    .launch = launch,
    .check = check,
    .is_waiting = is_waiting,
    .abort = abort_kernels,
};
