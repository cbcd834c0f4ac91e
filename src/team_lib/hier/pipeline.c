/* Takes a call's fragments through the stages of its schedule, so that all levels work at once.
 *
 * The ordering rule. A nested call runs in its task's slot, and within one slot all ranks must post
 * a sub-team's calls in the same order. So the order never depends on what ends first: in step t,
 * stage s takes its turn on fragment t - s, for s = 0, 1, 2, 3. A turn
 *
 *   1. waits for the nested call of its fragment's previous stage,
 *   2. submits the stage's local work to the executor,
 *   3. waits for the executor and posts the stage's nested call, if the stage has one.
 *
 * A sub-team runs the calls of one slot one at a time. So even and odd fragments cross between the
 * domains on a sub-team each: stage 1 posts fragment f + 1 before stage 2 waits for fragment f, and
 * the network has work while either waits for a round trip.
 *
 * States, in the order in which a task has them:
 *
 *   MAKING_SUB_TEAMS   waits for the sub-teams that this call needs
 *   PREPARING          does the schedule's local work that must come before any result is written
 *   TAKING_TURNS       as above
 *   DRAINING           waits for the last local work, and for the schedule's messages
 *
 * Invariants:
 *
 * - Tasks share only their team's sub-teams, and none waits for a sub-team that it does not need.
 *   So no task waits for another, and ranks may start different slots in different orders.
 * - The last stage posts nothing. Fragment f has therefore left its pipeline slot, f % STAGES, when
 *   fragment f + STAGES enters it in the next step.
 * - A nested call is posted, and the task ends, only when the executor has done all of the task's
 *   work. In the other direction, a nested call that has ended has no work left on the stream.
 * - One round of progress takes at most one step, which is about one fragment's local work.
 * - A task sleeps only while it waits for a nested call, whose end wakes it. Nothing would wake it
 *   for a sub-team or an event, so it polls those. */
#include "team_lib/hier/hier.h"

static const schedule_t *const schedules[TUTTI_COLLECTIVE_COUNT] = {
    [TUTTI_BARRIER] = &barrier_schedule,
    [TUTTI_BROADCAST] = &broadcast_schedule,
    [TUTTI_ALLREDUCE] = &allreduce_schedule,
    [TUTTI_REDUCE] = &reduce_schedule,
    [TUTTI_ALLGATHER] = &allgather_schedule,
    [TUTTI_ALLGATHERV] = &allgather_schedule,
    [TUTTI_REDUCE_SCATTER] = &reduce_scatter_schedule,
    [TUTTI_REDUCE_SCATTERV] = &reduce_scatter_schedule,
    [TUTTI_GATHER] = &gather_schedule,
    [TUTTI_SCATTER] = &scatter_schedule,
    [TUTTI_ALLTOALL] = &alltoall_schedule,
    [TUTTI_ALLTOALLV] = &alltoallv_schedule,
};

static const level_t crossings[HIERARCHY_CROSSING_FRAGMENTS] = {ACROSS, ACROSS_SECOND};

static bool splits(const tutti_task_t *base)
{
    return base->algorithm != HIERARCHY_LEADERS &&
           hierarchy_serves(HIERARCHY_SPLIT, base->args->collective);
}

/* Allreduce has one schedule for any number of rails. Only the split one pads blocks to compress.
 */
static const schedule_t *schedule_for(const hier_task_t *task)
{
    const collective_traits_t *traits = traits_of(task->args);
    if (traits->is_vector || (task->rails == 1 && !task->spec.compression))
        return schedules[task->args->collective];
    return traits->reduces ? &split_reduce_scatter_schedule : &split_allgather_schedule;
}

static subgroups_t *subgroups_of(const hier_task_t *task)
{
    return &((hier_team_t *)task->base->team)->subgroups;
}

/* ---- Setting up ---- */

/* Returns NULL or what went wrong. */
static const char *lay_out_scratch(hier_task_t *task)
{
    size_t slots = min_size(task->fragments.count, STAGES);
    size_t blocks = max_size((size_t)task->layout->domains, (size_t)task->layout->widest);
    size_t array_bytes = blocks * sizeof(size_t);
    size_t area_bytes = round_up(task->area_bytes, CACHE_LINE);
    char *arrays;
    char *areas;
    const char *error =
        pool_host_scratch(task, 2 * slots * array_bytes + task->extra_bytes, &arrays);
    if (error)
        return error;
    error = pool_areas(task, 2 * slots * area_bytes, &areas);
    if (error)
        return error;

    for (size_t i = 0; i < slots; i++) {
        fragment_t *fragment = &task->slots[i];
        fragment->counts = (size_t *)(arrays + 2 * i * array_bytes);
        fragment->offsets = fragment->counts + blocks;
        fragment->areas[0] = areas ? areas + 2 * i * area_bytes : NULL;
        fragment->areas[1] = areas ? fragment->areas[0] + area_bytes : NULL;
    }
    task->extra = arrays + 2 * slots * array_bytes;
    return NULL;
}

static tutti_status_t take_resources(hier_task_t *task)
{
    const char *error = pool_bind(task);
    if (error)
        return hier_services->fail(task->group, TUTTI_ERR_SYSTEM,
                                   "hier cannot use the device of the call's buffers: %s", error);
    task->schedule->cut(task);
    error = lay_out_scratch(task);
    if (error)
        return hier_services->fail(task->group, TUTTI_ERR_NO_MEMORY,
                                   "hier has no memory for scratch space: %s", error);
    return TUTTI_OK;
}

tutti_status_t pipeline_init(tutti_task_t *base)
{
    hier_team_t *team = base->team;
    hier_task_t *task = pool_take(team->pool, base);
    if (!task)
        return hier_services->fail(team->group, TUTTI_ERR_NO_MEMORY,
                                   "hier has no memory for a call");
    task->base = base;
    task->args = base->args;
    task->group = team->group;
    task->layout = &team->layout;
    task->spec = base->algorithm == HIERARCHY_COMPRESSED
                     ? reduction_resolve_compressed(base->args)
                     : reduction_resolve(base->args, !team->group->one_host);
    task->rails = splits(base) ? team->layout.rails : 1;
    task->schedule = schedule_for(task);
    task->extra_bytes = 0;
    task->state = MAKING_SUB_TEAMS;
    task->cancelled = false;
    task->turn = 0;
    task->nested_team = NULL;
    task->message_count = 0;
    ASSERT(task->schedule &&
           (base->args->order == TUTTI_ORDER_ANY || base->args->order == TUTTI_ORDER_TREE));

    tutti_status_t status = take_resources(task);
    if (status != TUTTI_OK) {
        pool_put(task);
        return status;
    }
    base->state = task;
    return TUTTI_OK;
}

/* ---- Progress ---- */

static tutti_status_t await_nested(hier_task_t *task, tutti_request_t **request)
{
    tutti_status_t status = subgroups_settle(hier_services, request);
    task->base->sleeps = status == TUTTI_IN_PROGRESS;
    return status;
}

static tutti_status_t make_sub_teams(hier_task_t *task)
{
    /* A rail costs connections, so it is made only for an algorithm that uses it. */
    bool crosses = task->layout->local < task->rails;
    const bool needed[SUBGROUPS] = {[WITHIN] = true,
                                    [ACROSS] = crosses,
                                    [ACROSS_SECOND] = crosses && task->fragments.count > 1,
                                    [FLAT] = task->schedule->sends_messages};
    return subgroups_make(subgroups_of(task), task->layout, needed);
}

static tutti_status_t run_stage(hier_task_t *task, size_t stage, size_t number)
{
    fragment_t *fragment = &task->slots[number % STAGES];
    ASSERT(stage > 0 || !fragment->request);
    tutti_status_t status = await_nested(task, &fragment->request);
    if (status != TUTTI_OK || !task->schedule->stages[stage])
        return status;

    task->base->progressed = true;
    fragment->start = number * task->fragments.slice;
    task->across = crossings[number % COUNT_OF(crossings)];
    status = local_begin(task);
    if (status != TUTTI_OK)
        return status;
    status = task->schedule->stages[stage](task, fragment);
    ASSERT(status != TUTTI_IN_PROGRESS && (stage < STAGES - 1 || !task->nested_team));
    tutti_status_t submitted = local_end(task);
    return status == TUTTI_OK ? submitted : status;
}

static tutti_status_t post_nested(hier_task_t *task, fragment_t *fragment)
{
    tutti_status_t status = local_test(task);
    if (status != TUTTI_OK)
        return status;
    tutti_team_t *sub_team = task->nested_team;
    task->nested_team = NULL;
    task->base->progressed = true;
    ASSERT(!fragment->request);
    /* A rank without data in the nested call has no buffer that would tell its device. */
    status = local_begin(task);
    if (status != TUTTI_OK)
        return status;
    status = hier_services->nested(sub_team, task->base, &task->nested, &fragment->request);
    local_leave(&task->local);
    return status;
}

/* While the pipeline fills, the later stages have no fragment, and while it empties the earlier. */
static size_t turn_after(size_t turn, size_t fragments)
{
    size_t step = turn / STAGES;
    if (turn % STAGES < min_size(step, STAGES - 1))
        return turn + 1;
    step++;
    return step * STAGES + (step < fragments ? 0 : step - fragments + 1);
}

static tutti_status_t take_turns(hier_task_t *task)
{
    size_t fragments = task->fragments.count;
    size_t end = (fragments + STAGES - 1) * STAGES;
    for (int taken = 0; task->turn < end; task->turn = turn_after(task->turn, fragments)) {
        size_t stage = task->turn % STAGES;
        size_t number = task->turn / STAGES - stage;
        ASSERT(number < fragments);
        if (taken++ == STAGES) {
            task->base->progressed = true;
            return TUTTI_IN_PROGRESS;
        }
        /* A turn that had to wait for the executor has run its stage already. */
        tutti_status_t status = task->nested_team ? TUTTI_OK : run_stage(task, stage, number);
        if (status != TUTTI_OK)
            return status;
        if (task->nested_team)
            status = post_nested(task, &task->slots[number % STAGES]);
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

static tutti_status_t drain(hier_task_t *task)
{
    for (; task->message_count > 0; task->message_count--) {
        tutti_status_t status = await_nested(task, &task->messages[task->message_count - 1]);
        if (status != TUTTI_OK)
            return status;
    }
    return local_test(task);
}

tutti_status_t pipeline_progress(tutti_task_t *base)
{
    hier_task_t *task = base->state;
    if (task->state == MAKING_SUB_TEAMS) {
        tutti_status_t status = make_sub_teams(task);
        if (status != TUTTI_OK)
            return status;
        task->state = task->schedule->prepare ? PREPARING : TAKING_TURNS;
    }
    if (task->state == PREPARING) {
        tutti_status_t status = task->schedule->prepare(task);
        if (status != TUTTI_OK)
            return status;
        task->state = TAKING_TURNS;
    }
    if (task->state == TAKING_TURNS) {
        tutti_status_t status = take_turns(task);
        if (status != TUTTI_OK)
            return status;
        task->state = DRAINING;
    }
    return drain(task);
}

/* ---- The end ---- */

/* The team has failed, and its sub-teams with it, so one attempt to finish a request ends it. */
void pipeline_cancel(tutti_task_t *base)
{
    hier_task_t *task = base->state;
    subgroups_cancel(subgroups_of(task));
    for (int i = 0; i < STAGES; i++)
        subgroups_settle(hier_services, &task->slots[i].request);
    while (task->message_count > 0) {
        tutti_request_t **message = &task->messages[--task->message_count];
        subgroups_settle(hier_services, message);
        ASSERT(!*message);
    }
    local_drain(task);
    task->cancelled = true;
}

void pipeline_finalize(tutti_task_t *base)
{
    hier_task_t *task = base->state;
    for (int i = 0; i < STAGES; i++)
        ASSERT(!task->slots[i].request);
    ASSERT(task->message_count == 0 && (task->cancelled || !task->local.in_flight));
    if (task->cancelled && task->args->memory != TUTTI_MEMORY_HOST)
        pool_quarantine(task);
    else
        pool_put(task);
}
