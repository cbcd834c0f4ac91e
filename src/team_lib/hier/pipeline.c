/* Takes a call's fragments through the stages of its schedule, so that all levels work at once.
 *
 * Every rank must post a sub-team's calls in one order. So the turns are fixed: in step t, stage s
 * takes fragment t - s. A turn waits only for its own fragment's previous stage. */
#include <stdlib.h>

#include "coll/traits.h"
#include "team_lib/hier/hier.h"
#include "utils/basics.h"

static const schedule_t *const schedules[TUTTI_COLLECTIVE_COUNT] = {
    [TUTTI_BARRIER] = &barrier_schedule,
    [TUTTI_BROADCAST] = &broadcast_schedule,
    [TUTTI_ALLREDUCE] = &allreduce_schedule,
    [TUTTI_REDUCE] = &reduce_schedule,
    [TUTTI_ALLGATHER] = &allgather_schedule,
    [TUTTI_ALLGATHERV] = &allgather_schedule,
    [TUTTI_REDUCE_SCATTER] = &reduce_scatter_schedule,
    [TUTTI_REDUCE_SCATTERV] = &reduce_scatter_schedule,
    [TUTTI_ALLTOALL] = &alltoall_schedule,
    [TUTTI_ALLTOALLV] = &alltoall_schedule,
};

static tutti_status_t run_out_of_memory(const hier_team_t *team)
{
    return hier_services->fail(team->group, TUTTI_ERR_NO_MEMORY,
                               "hier has no memory for scratch space");
}

static tutti_status_t settle(tutti_request_t **request)
{
    return subgroups_settle(hier_services, request);
}

/* ---- For the stages ---- */

void pipeline_cut(hier_team_t *team, size_t length, size_t copies)
{
    size_t element_size = team->accumulator.element_size;
    team->fragments = max_size(
        divide_up(length, max_size(HIERARCHY_FRAGMENT_BYTES / copies / element_size, 1)), 1);
    team->slice = divide_up(length, team->fragments);
    team->area_bytes = team->slice * copies * element_size;
}

tutti_status_t pipeline_post(hier_team_t *team, fragment_t *fragment, level_t level,
                             tutti_collective_t collective, tutti_buffer_t src, tutti_buffer_t dst,
                             int root)
{
    const collective_traits_t *info = &collective_traits[collective];
    int rank = level == WITHIN ? team->layout.local : team->layout.own;
    tutti_args_t call =
        info->reduces ? team->accumulator : (tutti_args_t){.type = TUTTI_UINT8, .element_size = 1};
    call.collective = collective;
    call.memory = TUTTI_MEMORY_HOST;
    call.root = root;
    call.src =
        collective_uses(info->src_users, rank, root)
            ? src
            : (tutti_buffer_t){.count = src.counts ? 0 : src.count, .per_rank = src.per_rank};
    call.dst =
        collective_uses(info->dst_users, rank, root)
            ? dst
            : (tutti_buffer_t){.count = dst.counts ? 0 : dst.count, .per_rank = dst.per_rank};
    call.in_place = call.src.base && call.dst.base &&
                    src.base + tutti_block_offset(&src, rank) * call.element_size ==
                        dst.base + tutti_block_offset(&dst, rank) * call.element_size;
    return hier_services->nested(team->subgroups.teams[level], team->task, &call,
                                 &fragment->request);
}

/* ---- Scratch ---- */

void scratch_free(scratch_t *scratch)
{
    if (scratch->shared)
        hier_services->memory(TUTTI_MEMORY_HOST)->release(scratch->base, NULL);
    else
        free(scratch->base);
    *scratch = (scratch_t){0};
}

static void swap_with_spare(hier_team_t *team)
{
    scratch_t held = team->scratch;
    team->scratch = team->job->spare;
    team->job->spare = held;
}

/* Shared if possible, so that the domain's other ranks read it in place. */
static bool take_scratch(hier_team_t *team, size_t bytes)
{
    if (team->job->spare.bytes >= bytes) {
        swap_with_spare(team);
        return true;
    }
    void *base;
    bool shared = !hier_services->memory(TUTTI_MEMORY_HOST)->allocate(bytes, &base);
    base = shared ? base : aligned_alloc(CACHE_LINE, bytes);
    team->scratch = (scratch_t){base, base ? bytes : 0, shared};
    return base != NULL;
}

static bool open_slots(hier_team_t *team)
{
    size_t blocks = (size_t)(team->layout.domains > team->layout.widest ? team->layout.domains
                                                                        : team->layout.widest);
    size_t array_bytes = round_up(2 * blocks * sizeof(size_t), CACHE_LINE);
    size_t area_bytes = round_up(team->area_bytes, CACHE_LINE);
    size_t slots = min_size(team->fragments, STAGES);
    if (!take_scratch(team, slots * (array_bytes + 2 * area_bytes)))
        return false;
    for (size_t i = 0; i < slots; i++) {
        char *base = team->scratch.base + i * (array_bytes + 2 * area_bytes);
        team->slots[i] = (fragment_t){0,
                                      {base + array_bytes, base + array_bytes + area_bytes},
                                      (size_t *)base,
                                      (size_t *)base + blocks,
                                      NULL};
    }
    return true;
}

static void tidy_up(hier_team_t *team)
{
    if (team->scratch.bytes > team->job->spare.bytes)
        swap_with_spare(team);
    scratch_free(&team->scratch);
    free(team->messages);
    free(team->saved_input);
    team->messages = NULL;
    team->saved_input = NULL;
    team->message_count = 0;
}

/* ---- A call ---- */

static tutti_status_t begin(hier_team_t *team)
{
    /* Only rails that are used cost connections. */
    int rails = team->task->algorithm == HIERARCHY_SPLIT ? team->layout.rails : 1;
    tutti_status_t status =
        subgroups_make(&team->subgroups, &team->layout,
                       (bool[SUBGROUPS]){true, team->layout.local < rails,
                                         team->call->collective == TUTTI_ALLTOALLV});
    if (status != TUTTI_OK)
        return status;
    team->running = true;
    accumulators_choose(team);
    team->schedule->cut(team);
    if (!open_slots(team))
        return run_out_of_memory(team);
    return team->call->collective == TUTTI_ALLTOALLV ? alltoallv_post_large(team) : TUTTI_OK;
}

/* At most one step, so that the core gets to advance the nested calls. The last stage of a schedule
 * posts nothing, which leaves its slot free for the next step. */
static tutti_status_t take_turns(hier_team_t *team)
{
    for (int taken = 0; team->turn < (team->fragments + STAGES - 1) * STAGES; team->turn++) {
        size_t stage = team->turn % STAGES;
        size_t number = team->turn / STAGES - stage;
        if (number >= team->fragments)
            continue;
        fragment_t *fragment = &team->slots[number % STAGES];
        tutti_status_t status = taken++ == STAGES ? TUTTI_IN_PROGRESS : settle(&fragment->request);
        fragment->start = number * team->slice;
        if (status == TUTTI_OK && team->schedule->stages[stage])
            status = team->schedule->stages[stage](team, fragment);
        if (status != TUTTI_OK)
            return status;
        team->task->progressed = true;
    }
    return TUTTI_OK;
}

tutti_status_t pipeline_test(tutti_task_t *task)
{
    hier_team_t *team = task->team;
    tutti_status_t status = team->running ? TUTTI_OK : begin(team);
    if (status == TUTTI_OK)
        status = take_turns(team);
    while (status == TUTTI_OK && team->message_count > 0 &&
           (status = settle(&team->messages[team->message_count - 1])) == TUTTI_OK)
        team->message_count--;
    if (status == TUTTI_OK)
        tidy_up(team);
    return status;
}

tutti_status_t pipeline_start(tutti_task_t *task)
{
    hier_team_t *team = task->team;
    team->task = task;
    team->call = task->args;
    team->schedule = schedules[task->args->collective];
    team->turn = 0;
    team->running = false;
    return pipeline_test(task);
}

/* The team has failed, so finishing a nested call ends it. */
void pipeline_cancel(tutti_task_t *task)
{
    hier_team_t *team = task->team;
    subgroups_cancel(&team->subgroups);
    for (int i = 0; i < STAGES; i++)
        settle(&team->slots[i].request);
    for (int i = 0; i < team->message_count; i++)
        settle(&team->messages[i]);
    tidy_up(team);
}
