/* The schedules of the collectives whose data is one vector. */
#include "team_lib/hier/hier.h"

/* Whether every domain must add up its own ranks before anything crosses. */
static bool needs_whole_domains(const hier_task_t *task)
{
    return task->spec.order == TUTTI_ORDER_TREE || task->spec.compression;
}

/* Areas hold accumulators that are not of the caller's type, and the total in a reduce. */
static void cut(hier_task_t *task)
{
    bool holds_total =
        traits_of(task->args)->to_root && (task->layout->local == 0 || needs_whole_domains(task));
    schedule_cut(task, task->args->src.count, 1);
    if (!task->spec.converts_input && !holds_total)
        task->area_bytes = 0;
}

static size_t length_of(const hier_task_t *task, const fragment_t *fragment)
{
    return window_length(task->args->src.count, fragment->start, task->fragments.slice);
}

static char *part_of(const hier_task_t *task, const tutti_buffer_t *buffer,
                     const fragment_t *fragment)
{
    return buffer->base ? buffer->base + fragment->start * task->args->element_size : NULL;
}

/* This rank's contribution as accumulators, once the first stage has widened it. */
static tutti_buffer_t contribution(const hier_task_t *task, const fragment_t *fragment)
{
    return whole(task->spec.converts_input ? fragment->areas[0]
                                           : part_of(task, &task->args->src, fragment),
                 length_of(task, fragment));
}

static void widen(hier_task_t *task, const fragment_t *fragment)
{
    if (task->spec.converts_input)
        local_widen(task, fragment->areas[0], part_of(task, &task->args->src, fragment),
                    length_of(task, fragment));
}

/* ---- Allreduce: each rail takes a slice of the fragment across ---- */

/* Ranks beyond the last rail get an empty slice. */
static size_t rail_start(const hier_task_t *task, const fragment_t *fragment, int rail)
{
    size_t length = length_of(task, fragment);
    return min_size((size_t)rail * schedule_rail_length(task, length), length);
}

/* This rank's slice of the result, whose elements count as `unit` each. */
static tutti_buffer_t own_result(const hier_task_t *task, const fragment_t *fragment, size_t unit)
{
    size_t start = rail_start(task, fragment, task->layout->local);
    size_t count = rail_start(task, fragment, task->layout->local + 1) - start;
    return whole(
        count ? part_of(task, &task->args->dst, fragment) + start * task->args->element_size : NULL,
        count * unit);
}

static tutti_buffer_t own_accumulators(const hier_task_t *task, const fragment_t *fragment)
{
    tutti_buffer_t result = own_result(task, fragment, 1);
    return task->spec.converts_input ? whole(fragment->areas[1], result.count) : result;
}

static tutti_buffer_t rail_slices(const hier_task_t *task, fragment_t *fragment, char *base,
                                  size_t unit)
{
    int width = layout_width(task->layout, task->layout->own);
    for (int rail = 0; rail < width; rail++)
        fragment->counts[rail] =
            (rail_start(task, fragment, rail + 1) - rail_start(task, fragment, rail)) * unit;
    return varying(base, fragment->counts, fragment->offsets, width);
}

static tutti_status_t reduce_to_rails(hier_task_t *task, fragment_t *fragment)
{
    widen(task, fragment);
    tutti_buffer_t input = contribution(task, fragment);
    tutti_buffer_t output = own_accumulators(task, fragment);
    if (task->rails == 1)
        return schedule_nest(task, WITHIN, TUTTI_REDUCE, input, whole(output.base, input.count), 0);
    return schedule_nest(task, WITHIN, TUTTI_REDUCE_SCATTERV,
                         rail_slices(task, fragment, input.base, 1), output, 0);
}

static tutti_status_t reduce_along_rail(hier_task_t *task, fragment_t *fragment)
{
    if (task->layout->local >= task->rails)
        return TUTTI_OK;
    tutti_buffer_t slice = own_accumulators(task, fragment);
    return schedule_nest(task, ACROSS, TUTTI_ALLREDUCE, slice, slice, 0);
}

static tutti_status_t spread_results(hier_task_t *task, fragment_t *fragment)
{
    size_t element_size = task->args->element_size;
    tutti_buffer_t accumulators = own_accumulators(task, fragment);
    tutti_buffer_t own = own_result(task, fragment, element_size);
    tutti_buffer_t all =
        whole(part_of(task, &task->args->dst, fragment), length_of(task, fragment) * element_size);
    local_finish(task, own.base, accumulators.base, accumulators.count);
    if (task->rails == 1)
        return schedule_nest(task, WITHIN, TUTTI_BROADCAST, all, all, 0);
    return schedule_nest(task, WITHIN, TUTTI_ALLGATHERV, own,
                         rail_slices(task, fragment, all.base, element_size), 0);
}

const schedule_t allreduce_schedule = {
    .cut = cut, .stages = {reduce_to_rails, reduce_along_rail, spread_results}};

/* ---- Rooted calls ----
 *
 * A root that is not a leader reaches its leader through the call within its domain. In that
 * domain, that call therefore comes first in a broadcast and last in a reduce. A reduce that needs
 * whole domains has it twice, and the second time it only brings the total. */

static tutti_status_t broadcast_if(hier_task_t *task, fragment_t *fragment, bool takes_part,
                                   level_t level, int root)
{
    if (!takes_part)
        return TUTTI_OK;
    tutti_buffer_t part =
        whole(part_of(task, &task->args->dst, fragment), length_of(task, fragment));
    return schedule_nest(task, level, TUTTI_BROADCAST, part, part, root);
}

static tutti_status_t broadcast_from_root(hier_task_t *task, fragment_t *fragment)
{
    root_t root = schedule_root(task);
    return broadcast_if(task, fragment, root.is_indirect, WITHIN, root.local);
}

static tutti_status_t broadcast_across(hier_task_t *task, fragment_t *fragment)
{
    return broadcast_if(task, fragment, task->layout->local == 0, ACROSS,
                        schedule_root(task).domain);
}

static tutti_status_t broadcast_from_leader(hier_task_t *task, fragment_t *fragment)
{
    return broadcast_if(task, fragment, !schedule_root(task).is_indirect, WITHIN, 0);
}

const schedule_t broadcast_schedule = {
    .cut = cut, .stages = {broadcast_from_root, broadcast_across, broadcast_from_leader}};

/* Where the accumulators of a reduce gather on this rank. */
static tutti_buffer_t running_total(const hier_task_t *task, const fragment_t *fragment)
{
    bool in_result = task->group->rank == task->args->root && !task->spec.converts_input;
    return whole(in_result ? part_of(task, &task->args->dst, fragment) : fragment->areas[1],
                 length_of(task, fragment));
}

static tutti_status_t reduce_to_leader(hier_task_t *task, fragment_t *fragment)
{
    widen(task, fragment);
    if (schedule_root(task).is_indirect && !needs_whole_domains(task))
        return TUTTI_OK;
    return schedule_nest(task, WITHIN, TUTTI_REDUCE, contribution(task, fragment),
                         running_total(task, fragment), 0);
}

static tutti_status_t reduce_across(hier_task_t *task, fragment_t *fragment)
{
    if (task->layout->local > 0)
        return TUTTI_OK;
    root_t root = schedule_root(task);
    tutti_buffer_t total = running_total(task, fragment);
    tutti_buffer_t input =
        root.is_indirect && !needs_whole_domains(task) ? contribution(task, fragment) : total;
    return schedule_nest(task, ACROSS, TUTTI_REDUCE, input, total, root.domain);
}

static tutti_status_t reduce_to_root(hier_task_t *task, fragment_t *fragment)
{
    root_t root = schedule_root(task);
    if (!root.is_indirect)
        return TUTTI_OK;
    tutti_buffer_t total = running_total(task, fragment);
    if (needs_whole_domains(task)) {
        total.count *= task->spec.wire.size;
        return schedule_nest(task, WITHIN, TUTTI_BROADCAST, total, total, 0);
    }
    tutti_buffer_t input = task->layout->local == 0 ? total : contribution(task, fragment);
    return schedule_nest(task, WITHIN, TUTTI_REDUCE, input, total, root.local);
}

static tutti_status_t finish_on_root(hier_task_t *task, fragment_t *fragment)
{
    if (task->group->rank == task->args->root)
        local_finish(task, part_of(task, &task->args->dst, fragment),
                     running_total(task, fragment).base, length_of(task, fragment));
    return TUTTI_OK;
}

const schedule_t reduce_schedule = {
    .cut = cut, .stages = {reduce_to_leader, reduce_across, reduce_to_root, finish_on_root}};

/* ---- Barrier: an empty reduce and broadcast carry the arrivals and the release ---- */

static tutti_status_t gather_at_leader(hier_task_t *task, fragment_t *fragment)
{
    (void)fragment;
    return schedule_nest(task, WITHIN, TUTTI_REDUCE, whole(NULL, 0), whole(NULL, 0), 0);
}

static tutti_status_t meet_across(hier_task_t *task, fragment_t *fragment)
{
    (void)fragment;
    if (task->layout->local > 0)
        return TUTTI_OK;
    return schedule_nest(task, ACROSS, TUTTI_BARRIER, whole(NULL, 0), whole(NULL, 0), 0);
}

const schedule_t barrier_schedule = {
    .cut = cut, .stages = {gather_at_leader, meet_across, broadcast_from_leader}};
