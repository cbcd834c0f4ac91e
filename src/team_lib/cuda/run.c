/* The life of a run, and what all schedules share. */
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"
#include "team_lib/cuda/cuda.h"
#include "utils/text.h"

atomic_int cuda_live_runs;

tutti_status_t run_fail(const run_t *run, const char *doing, const char *problem)
{
    return problem ? cuda_services->fail(run->group, TUTTI_ERR_SYSTEM, "CUDA failed to %s: %s",
                                         doing, problem)
                   : TUTTI_OK;
}

/* ---- Memory ---- */

const char *run_reserve(run_t *run, space_t space, size_t bytes)
{
    /* CUDA calls of the network's own could wait behind a gate, which waits for the network. */
    bool pinned =
        space == SPACE_PINNED || (bytes && space == SPACE_NETWORK && run->lane.mode == LANE_GATED &&
                                  run->call->transport->direct->calls_cuda);
    int device = pinned ? POOL_PINNED : run->device;
    if (bytes == 0 || run->call->host_algorithm)
        return bytes ? pool_take(device, bytes, &run->spaces[space]) : NULL;
    block_t **kept = &run->team->spaces[space];
    if (*kept && ((*kept)->bytes < bytes || (*kept)->device != device)) {
        pool_give(*kept);
        *kept = NULL;
    }
    const char *problem = *kept ? NULL : pool_take(device, bytes, kept);
    run->spaces[space] = problem ? NULL : pool_share(*kept);
    return problem;
}

const char *run_allocate(run_t *run, size_t bytes, size_t mappings)
{
    size_t own = round_up(bytes, sizeof(void *));
    run->memory = calloc(own + (mappings + 1) * sizeof(void *), 1);
    run->mapped = run->memory ? (void **)(run->memory + own) : NULL;
    return run->memory ? NULL : "out of memory";
}

/* Mapping another process's memory turns peer access on; a thread's needs it done here. */
const char *run_map(run_t *run, const tutti_handle_t *handle, char **address)
{
    *address = NULL;
    const char *problem =
        handle->owner ? cuda_map(handle, &run->mapped[run->now.mapped_count]) : NULL;
    if (problem || !handle->owner)
        return problem;
    *address = run->mapped[run->now.mapped_count++];
    int device = handle->owner == cuda_process_id() ? cuda_device_of(*address) : run->device;
    cudaError_t error = device == run->device ? cudaSuccess : cudaDeviceEnablePeerAccess(device, 0);
    return error == cudaErrorPeerAccessAlreadyEnabled ? NULL : cuda_problem(error);
}

size_t run_extent(const run_t *run, const tutti_buffer_t *buffer)
{
    size_t end =
        buffer->counts ? 0 : buffer->count * (buffer->per_rank ? (size_t)run->group->size : 1);
    for (int block = 0; buffer->counts && block < run->group->size; block++)
        end = max_size(end,
                       buffer->counts[block] ? buffer->offsets[block] + buffer->counts[block] : 0);
    return buffer->base ? end * run->call->element_size : 0;
}

bool view_share(view_t *view, bool within_process)
{
    view->handle = (tutti_handle_t){0};
    if (view->bytes == 0)
        return true;
    if (!within_process)
        return cuda_share(view->base, view->bytes, &view->handle);
    view->handle = (tutti_handle_t){.owner = cuda_process_id(), .base = (uintptr_t)view->base};
    return true;
}

tutti_status_t run_copy_blocks(run_t *run, const tutti_buffer_t *buffer, char *to, const char *from)
{
    tutti_status_t status = lane_idle(run);
    if (status != TUTTI_OK)
        return status;
    cuda_table_t *table = lane_table(run);
    size_t unit = run->call->element_size;
    if (!buffer->counts)
        table_copy(table, to, from, run_extent(run, buffer));
    for (int block = 0; buffer->counts && block < run->group->size; block++)
        table_copy(table, to + buffer->offsets[block] * unit, from + buffer->offsets[block] * unit,
                   buffer->counts[block] * unit);
    return lane_step(run);
}

tutti_status_t run_stage_in(run_t *run)
{
    return run->src.staged
               ? run_copy_blocks(run, &run->call->src, run->src.base, run->call->src.base)
               : TUTTI_OK;
}

tutti_status_t run_stage_out(run_t *run)
{
    return run->dst.staged
               ? run_copy_blocks(run, &run->call->dst, run->call->dst.base, run->dst.base)
               : TUTTI_OK;
}

/* ---- For the core ---- */

static void drop(run_t *run)
{
    if (--run->references > 0)
        return;
    lane_close(&run->lane);
    for (space_t space = 0; space < SPACES; space++)
        pool_give(run->spaces[space]);
    free(run->fallback);
    free(run->memory);
    free(run);
    cuda_live_runs--;
}

bool run_is_near(const run_t *run, int rank)
{
    const tutti_job_t *job = run->group->job;
    return rank != TUTTI_ANY_RANK &&
           job->localities[run->group->world_ranks[rank]].host == job->localities[job->rank].host;
}

static const schedule_t *schedule_for(const run_t *run)
{
    const tutti_args_t *call = run->call;
    const collective_traits_t *info = &collective_traits[call->collective];
    if (!call->host_algorithm && call->algorithm != CUDA_STAGED)
        return &local_schedule;
    bool able =
        call->transport && call->transport->resume && run->team && run->team->placement.reachable;
    bool direct = able && call->transport->direct && call->root != TUTTI_ANY_RANK;
    if (!call->host_algorithm)
        return direct && !call->op && call->collective != TUTTI_BROADCAST ? &pairs_schedule
                                                                          : &staged_schedule;
    bool near = info->point_to_point ? run_is_near(run, call->root) : run->group->one_host;
    return info->sizes_are_pairwise && able && (near || direct) ? &pairs_schedule
                                                                : &host_staged_schedule;
}

static void begin_range(run_t *run)
{
    char name[48];
    text_format(name, sizeof(name), "tutti:%s", collective_traits[run->call->collective].name);
    run->range = nvtxRangeStartA(name);
}

static const char *set_up(run_t *run)
{
    tutti_args_t *call = run->call;
    bool threads =
        run->team && run->team->placement.one_process && call->enqueued && !call->captured;
    bool in_turn = threads && run->schedule == &local_schedule;
    /* Gates on one GPU could block each other, and events cannot span the host's part. */
    bool waits = threads && run->schedule == &staged_schedule && !run->team->placement.separate;
    run->lane =
        (lane_t){!call->enqueued || waits ? LANE_HOST
                 : in_turn                ? LANE_EVENTS
                                          : LANE_GATED,
                 call->captured, .sends = call->collective == TUTTI_SEND, .stream = call->stream};
    run->src = (view_t){call->src.base, .bytes = run_extent(run, &call->src)};
    run->dst = (view_t){call->dst.base, .bytes = run_extent(run, &call->dst)};
    call->launches_late = in_turn || waits;

    /* Allocating is no part of a graph, and would otherwise end its capture. */
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cuda_trim_mappings(false);
    const char *problem = run->schedule->prepare(run);
    problem = problem ? problem : lane_open(run);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return problem;
}

static const char *prepare(const tutti_group_t *group, void *team, tutti_args_t *call, void **state)
{
    run_t *run = calloc(1, sizeof(*run));
    if (!run)
        return "out of memory";
    const void *buffer = call->dst.base ? call->dst.base : call->src.base;
    *run = (run_t){2, group, team, call,
                   .device = buffer ? cuda_device_of(buffer) : cuda_current_device()};
    run->device = run->device < 0 ? 0 : run->device;
    run->schedule = schedule_for(run);
    cuda_live_runs++;
    const char *problem = cuda_enter(run->device);
    if (!problem) {
        problem = set_up(run);
        cuda_leave();
    }
    *state = problem ? NULL : run;
    if (problem) {
        run->references = 1;
        drop(run);
    }
    return problem;
}

static void on_graph_destroyed(void *state)
{
    run_t *run = state;
    run->orphaned = true;
    run->lane.ticket->idle = true;
    drop(run); /* a callback may not call CUDA, and closing a gated lane does not */
}

static const char *tie_to_graph(run_t *run)
{
    cudaGraph_t graph = NULL;
    cudaUserObject_t tie;
    const char *problem = cuda_problem(cuda_capture_of(run->lane.stream, NULL, &graph));
    problem = problem || graph ? problem : "an earlier CUDA call has ended its capture";
    if (!problem && !(problem = cuda_problem(cudaUserObjectCreate(
                          &tie, run, on_graph_destroyed, 1, cudaUserObjectNoDestructorSync)))) {
        run->references++;
        problem = cuda_problem(cudaGraphRetainUserObject(graph, tie, 1, cudaGraphUserObjectMove));
    }
    return problem;
}

static const char *enqueue(void *state, int pass)
{
    run_t *run = state;
    const char *problem = NULL;
    if (run->lane.mode == LANE_GATED && pass != TUTTI_NO_PASS &&
        !(problem = cuda_enter(run->device))) {
        problem = pass == 0 && run->lane.captured ? tie_to_graph(run) : NULL;
        problem = problem ? problem : lane_enqueue(run, pass);
        cuda_leave();
    }
    if (pass == TUTTI_PASSES - 1 || pass == TUTTI_NO_PASS)
        drop(run);
    return problem;
}

static tutti_status_t test(void *state)
{
    run_t *run = state;
    tutti_status_t status = run_fail(run, "use the buffer's device", cuda_enter(run->device));
    if (status != TUTTI_OK)
        return status;
    if (!run->range)
        begin_range(run);
    for (stage_t *stage;
         status == TUTTI_OK && (stage = run->schedule->stages[run->now.stage]) != NULL;) {
        status = run->now.turn ? TUTTI_OK : subgroups_settle(cuda_services, &run->now.requests[0]);
        status = status == TUTTI_OK ? stage(run) : status;
        run->now.stage += status == TUTTI_OK;
        run->call->progressed |= status == TUTTI_OK;
    }
    cuda_leave();
    return status;
}

static void finish(void *state, tutti_status_t status)
{
    run_t *run = state;
    const tutti_args_t *call = run->call;
    if (status != TUTTI_OK) {
        lane_release(&run->lane);
        if (run->team && !call->host_algorithm)
            subgroups_cancel(&run->team->subgroups);
        for (int i = 0; i < PIPELINE_SLOTS; i++)
            subgroups_settle(cuda_services, &run->now.requests[i]);
        exchange_end(run);
    }
    while (run->now.mapped_count > 0)
        cuda_unmap(run->mapped[--run->now.mapped_count]);
    if (run->now.drains)
        run->team->draining--;
    nvtxRangeEnd(run->range);
    run->range = run->lane.taken = 0;
    memset(&run->now, 0, sizeof(run->now));
}

static void forget(void *state)
{
    drop(state);
}

static tutti_replay_t replayed(void *state)
{
    run_t *run = state;
    return run->orphaned               ? TUTTI_GRAPH_GONE
           : lane_replayed(&run->lane) ? TUTTI_GRAPH_WAITS
                                       : TUTTI_GRAPH_IDLE;
}

static bool is_capturing(void *stream)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return cuda_current_device() >= 0 && stream &&
           cudaStreamIsCapturing(stream, &status) == cudaSuccess &&
           status != cudaStreamCaptureStatusNone;
}

const tutti_stream_ops_t cuda_streams = {is_capturing, prepare, enqueue, test,
                                         finish,       forget,  replayed};
