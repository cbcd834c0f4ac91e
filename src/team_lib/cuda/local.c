/* The algorithms in which kernels read and write the buffers of a host's other ranks. The ranks
 * tell each other where their buffers are, and then either their leader launches for all, or each
 * rank launches a kernel that meets the others' through flags.
 *
 * A GPU runs one process's kernels at a time and takes 100 us or more to switch, so for ranks that
 * share one, a single kernel beats any division of the work. */
#include <string.h>

#include "team_lib/cuda/cuda.h"

/* For allgatherv, the rank's offsets follow. */
typedef struct {
    tutti_handle_t src, dst, flags;
    double scale;
    cudaEvent_t ready; /* between threads: the input is there after this */
    size_t offsets[];
} notice_t;

static int width_of(const run_t *run)
{
    return layout_width(&run->team->layout, run->team->layout.own);
}

static bool uses_flags(const run_t *run)
{
    return run->call->algorithm == CUDA_ONE_SHOT || run->call->algorithm == CUDA_TWO_SHOT;
}

static bool launches(const run_t *run)
{
    return uses_flags(run) || run->team->layout.local == 0;
}

/* ---- The run's memory: all notices, all replies, the buffers' arrays, and the pipeline's ---- */

static size_t notice_bytes(const run_t *run)
{
    return sizeof(notice_t) + (run->call->dst.counts ? (size_t)width_of(run) * sizeof(size_t) : 0);
}

static notice_t *notice_of(const run_t *run, int local)
{
    return (notice_t *)(run->memory + (size_t)local * notice_bytes(run));
}

enum { REPLIES, SRC, DST, FLAGS, SCALES, OFFSETS, SOURCES, OUTPUTS, ARRAYS };

static void *array_at(const run_t *run, int array)
{
    return (uint64_t *)notice_of(run, width_of(run)) + (size_t)array * (size_t)width_of(run);
}

/* ---- Preparing ---- */

static const char *choose_views(run_t *run)
{
    const tutti_args_t *call = run->call;
    bool is_root = run->group->rank == call->root;
    bool near = run->team->placement.one_process || (!uses_flags(run) && launches(run));
    bool own_dst = near || call->algorithm == CUDA_ONE_SHOT;
    if (call->collective == TUTTI_BROADCAST)
        *(is_root ? &run->dst : &run->src) = (view_t){0};
    bool overwritten =
        call->needs_input_copy ||
        (call->in_place && call->collective == TUTTI_ALLREDUCE && call->algorithm == CUDA_ONE_SHOT);
    run->src.staged = run->src.bytes && (overwritten || !view_share(&run->src, near));
    run->dst.staged = !view_share(&run->dst, own_dst);

    bool one_area = run->src.staged && call->collective <= TUTTI_REDUCE;
    size_t dst_at = run->src.staged && !one_area ? round_up(run->src.bytes, 256) : 0;
    const char *problem = run_reserve(
        run, SPACE_STAGING,
        max_size(run->src.staged * run->src.bytes, run->dst.staged * (dst_at + run->dst.bytes)));
    if (!problem && run->src.staged)
        run->src.base = run->spaces[SPACE_STAGING]->base;
    if (!problem && run->dst.staged)
        run->dst.base = run->spaces[SPACE_STAGING]->base + dst_at;
    if (!problem && ((run->src.staged && !view_share(&run->src, near)) ||
                     (run->dst.staged && !view_share(&run->dst, own_dst))))
        return "CUDA IPC is not available here; set TUTTI_TUNE=cuda/staged";
    return problem;
}

static const char *prepare(run_t *run)
{
    const tutti_args_t *call = run->call;
    size_t width = (size_t)width_of(run);
    size_t tasks = call->collective == TUTTI_ALLTOALL && !uses_flags(run) ? width * width : width;
    size_t table_size =
        table_bytes(call->collective <= TUTTI_REDUCE ? 1 : tasks,
                    call->collective <= TUTTI_REDUCE ? 4 * width : 2 * width * (width + 1));
    size_t array_bytes = 0;
    view_t flags = {0};

    run->lane.chains = true;
    const char *problem = choose_views(run);
    if (!problem && launches(run) && call->algorithm == CUDA_LEADERS)
        problem = pipeline_prepare(run, &table_size, &array_bytes);
    else
        run->lane.steps = launches(run);
    run->lane.steps += (unsigned)run->src.staged + run->dst.staged;
    run->lane.launch.table_bytes = (uint32_t)table_size;
    if (!problem && uses_flags(run) &&
        !(problem = run_reserve(run, SPACE_FLAGS, sizeof(cuda_flags_t)))) {
        flags = (view_t){run->spaces[SPACE_FLAGS]->base, .bytes = sizeof(cuda_flags_t)};
        problem = view_share(&flags, run->team->placement.one_process)
                      ? NULL
                      : "CUDA IPC is not available here";
        /* All ranks' blocks must fit on a GPU at once, in case they share it. */
        run->lane.launch.blocks =
            table_blocks(call->bytes, run->team->placement.separate
                                          ? CUDA_MAX_FLAG_BLOCKS
                                          : (unsigned)max_size(CUDA_MAX_FLAG_BLOCKS / width, 1));
    }
    if (problem || (problem = run_allocate(
                        run, width * (notice_bytes(run) + ARRAYS * sizeof(uint64_t)) + array_bytes,
                        3 * width)))
        return problem;

    notice_t *own = notice_of(run, run->team->layout.local);
    *own = (notice_t){run->src.handle, run->dst.handle, flags.handle, call->scale, NULL};
    if (call->dst.counts)
        memcpy(own->offsets, call->dst.offsets, width * sizeof(size_t));
    return NULL;
}

/* ---- Stages ---- */

static tutti_status_t make_sub_teams(run_t *run)
{
    cuda_team_t *team = run->team;
    return subgroups_make(&team->subgroups, &team->layout,
                          (bool[SUBGROUPS]){true, run->call->algorithm == CUDA_LEADERS &&
                                                      launches(run) &&
                                                      !run->group->job->has_direct});
}

static tutti_status_t tell_all(run_t *run, char *all, size_t bytes)
{
    tutti_args_t call = {TUTTI_ALLGATHER,
                         TUTTI_MEMORY_HOST,
                         TUTTI_UINT8,
                         .in_place = true,
                         .src = whole(all + (size_t)run->team->layout.local * bytes, bytes),
                         .dst = each(all, bytes),
                         .element_size = 1};
    return cuda_services->nested(run->team->subgroups.teams[WITHIN], run->call, &call,
                                 &run->now.requests[0]);
}

/* The event after all that this rank has launched, if its peers are to wait for that themselves. */
static tutti_status_t hand_over(run_t *run, cudaEvent_t *event)
{
    *event = NULL;
    if (run->lane.mode != LANE_EVENTS)
        return lane_idle(run);
    tutti_status_t status = lane_mark(run);
    *event = run->lane.mark;
    return status;
}

static const char *follow(run_t *run, cudaEvent_t event)
{
    cudaStream_t stream;
    const char *problem = event ? lane_stream(run, &stream) : NULL;
    return event && !problem ? cuda_problem(cudaStreamWaitEvent(stream, event, 0)) : problem;
}

/* Kernels with flags wait for each other's input themselves, so their gates may open early. */
static tutti_status_t publish(run_t *run)
{
    bool early = uses_flags(run) && run->lane.mode != LANE_HOST;
    tutti_status_t status =
        early ? TUTTI_OK : hand_over(run, &notice_of(run, run->team->layout.local)->ready);
    run->call->awaits_stream &= status != TUTTI_OK;
    return status == TUTTI_OK ? tell_all(run, run->memory, notice_bytes(run)) : status;
}

static buffers_t buffers_of(const run_t *run)
{
    return (buffers_t){width_of(run),         array_at(run, SRC),     array_at(run, DST),
                       array_at(run, SCALES), array_at(run, OFFSETS), array_at(run, SOURCES),
                       array_at(run, OUTPUTS)};
}

static tutti_status_t map_buffers(run_t *run)
{
    buffers_t all = buffers_of(run);
    char **flags = array_at(run, FLAGS);
    const char *problem = NULL;
    for (int local = 0; launches(run) && local < all.count && !problem; local++) {
        const notice_t *notice = notice_of(run, local);
        bool own = local == run->team->layout.local;
        all.scales[local] = notice->scale;
        all.dst_offsets[local] = notice->offsets;
        problem = run_map(run, &notice->src, &all.src[local]);
        if (!problem && (own || run->call->algorithm != CUDA_ONE_SHOT))
            problem = run_map(run, &notice->dst, &all.dst[local]);
        problem = problem ? problem : run_map(run, &notice->flags, &flags[local]);
        problem = problem || own ? problem : follow(run, notice->ready);
    }
    return run_fail(run, "reach a peer's buffer (the GPUs need peer access)", problem);
}

static void add_own_slice(cuda_table_t *table, const run_t *run, const buffers_t *all)
{
    const tutti_args_t *call = run->call;
    size_t slice = round_up(divide_up(call->bytes, (size_t)all->count), 256);
    size_t at = (size_t)run->group->rank * slice;
    for (int rank = 0; at < call->bytes && rank < all->count; rank++)
        all->outputs[rank] = all->dst[rank] + at;
    tasks_reduce(table, call, all, all->count, at, window_length(call->bytes, at, slice),
                 all->count, all->count);
}

static tutti_status_t launch(run_t *run)
{
    buffers_t all = buffers_of(run);
    int rank = run->group->rank;
    if (!launches(run))
        return TUTTI_OK;
    if (run->call->algorithm == CUDA_LEADERS)
        return pipeline_advance(run, &all, array_at(run, ARRAYS));
    cuda_table_t *table = lane_table(run);
    /* Flags are never cleared, so a token must differ from whatever their memory held before. */
    if (uses_flags(run))
        table_meet(table, rank, all.count, array_at(run, FLAGS),
                   hash_mix(run->group->id, run->team->meetings++));
    if (run->call->algorithm == CUDA_TWO_SHOT)
        add_own_slice(table, run, &all);
    else
        tasks_for_results(table, run->call, &all, uses_flags(run) ? rank : 0,
                          uses_flags(run) ? rank + 1 : all.count);
    return lane_step(run);
}

/* All answer the leader, so it learns if one has given up and may have changed its input. Threads
 * with flags make sure that all have launched, before one can block the process's launches. */
static tutti_status_t reply(run_t *run)
{
    cudaEvent_t *events = array_at(run, REPLIES);
    if (uses_flags(run) && !run->team->placement.one_process)
        return TUTTI_OK;
    tutti_status_t status =
        !uses_flags(run) && launches(run) ? hand_over(run, &events[0]) : TUTTI_OK;
    return status == TUTTI_OK ? tell_all(run, (char *)events, sizeof(cudaEvent_t)) : status;
}

static tutti_status_t follow_leader(run_t *run)
{
    cudaEvent_t done = *(cudaEvent_t *)array_at(run, REPLIES);
    if (!done)
        return TUTTI_OK;
    tutti_status_t status =
        launches(run) ? TUTTI_OK : run_fail(run, "wait for an event", follow(run, done));
    if (status == TUTTI_OK && !launches(run))
        status = lane_mark(run);
    /* The leader's event must stay as it is until all have used it. */
    tutti_args_t barrier = {TUTTI_BARRIER, TUTTI_MEMORY_HOST, TUTTI_UINT8, .element_size = 1};
    return status == TUTTI_OK ? cuda_services->nested(run->team->subgroups.teams[WITHIN], run->call,
                                                      &barrier, &run->now.requests[0])
                              : status;
}

static tutti_status_t finish(run_t *run)
{
    return lane_finish(run, uses_flags(run));
}

const schedule_t local_schedule = {prepare,
                                   {make_sub_teams, run_stage_in, publish, map_buffers, launch,
                                    reply, follow_leader, run_stage_out, finish}};
