/* The schedules of allgather(v) and reduce_scatter(v) through leaders. A fragment is packed domain
 * by domain, so that a leader sends its domain's share in one piece. */
#include "team_lib/hier/blocks.h"

static size_t whole_length(const hier_task_t *task, const fragment_t *fragment)
{
    return length_between(task, fragment, 0, task->group->size);
}

/* Whether the caller's buffer can stand in for the packed fragment. */
static bool is_packed_already(const hier_task_t *task, const fragment_t *fragment)
{
    size_t at = 0;
    for (int position = 0; position < task->group->size;
         at += length_at(task, fragment, position++))
        if (length_at(task, fragment, position) && offset_at(task, fragment, position) != at)
            return false;
    return !task->spec.converts_input && at > 0;
}

static char *own_domain_in(const hier_task_t *task, const fragment_t *fragment, char *packed)
{
    size_t before = length_between(task, fragment, 0, task->layout->starts[task->layout->own]);
    return area_at(task, packed, before);
}

static tutti_buffer_t by_rank(const hier_task_t *task, fragment_t *fragment, char *packed)
{
    return share_by_rank(task, fragment, own_domain_in(task, fragment, packed));
}

/* The leaders' call, in place on the packed fragment. */
static tutti_status_t nest_across(hier_task_t *task, fragment_t *fragment, char *packed)
{
    const layout_t *layout = task->layout;
    if (layout->local > 0)
        return TUTTI_OK;
    for (int domain = 0; domain < layout->domains; domain++)
        fragment->counts[domain] = share_length(task, fragment, domain);
    tutti_buffer_t all = varying(packed, fragment->counts, fragment->offsets, layout->domains);
    tutti_buffer_t own =
        whole(own_domain_in(task, fragment, packed), fragment->counts[layout->own]);
    if (traits_of(task->args)->reduces)
        return schedule_nest(task, ACROSS, TUTTI_REDUCE_SCATTERV, all, own, 0);
    return schedule_nest(task, ACROSS, TUTTI_ALLGATHERV, own, all, 0);
}

/* ---- Allgather ---- */

static char *gathered(const hier_task_t *task, const fragment_t *fragment)
{
    return is_packed_already(task, fragment) ? task->args->dst.base : fragment->areas[0];
}

static tutti_status_t gather_at_leader(hier_task_t *task, fragment_t *fragment)
{
    return schedule_nest(task, WITHIN, task->args->dst.counts ? TUTTI_GATHERV : TUTTI_GATHER,
                         own_slice(task, fragment, &task->args->src),
                         by_rank(task, fragment, gathered(task, fragment)), 0);
}

static tutti_status_t gather_across(hier_task_t *task, fragment_t *fragment)
{
    return nest_across(task, fragment, gathered(task, fragment));
}

static tutti_status_t broadcast_from_leader(hier_task_t *task, fragment_t *fragment)
{
    tutti_buffer_t all = whole(gathered(task, fragment), whole_length(task, fragment));
    return schedule_nest(task, WITHIN, TUTTI_BROADCAST, all, all, 0);
}

static tutti_status_t unpack(hier_task_t *task, fragment_t *fragment)
{
    const char *from = fragment->areas[0];
    if (is_packed_already(task, fragment))
        return TUTTI_OK;
    for (int position = 0; position < task->group->size; position++) {
        size_t length = length_at(task, fragment, position);
        if (!length)
            continue;
        local_copy(task, task->args->dst.base + offset_at(task, fragment, position), from, length);
        from += length;
    }
    return TUTTI_OK;
}

const schedule_t allgather_schedule = {
    .cut = blocks_cut, .stages = {gather_at_leader, gather_across, broadcast_from_leader, unpack}};

/* ---- Reduce-scatter ----
 *
 * A call with src == dst needs no copy of its input: a result lands only on input of its own
 * fragment or an earlier one, which the first stage has read. */

static tutti_status_t reduce_to_leader(hier_task_t *task, fragment_t *fragment)
{
    const tutti_args_t *args = task->args;
    bool packs = !is_packed_already(task, fragment);
    char *to = fragment->areas[0];
    for (int position = 0; packs && position < task->group->size; position++) {
        size_t length = length_at(task, fragment, position);
        if (!length)
            continue;
        local_widen(task, to,
                    args->src.base + offset_at(task, fragment, position) * args->element_size,
                    length);
        to += length * task->spec.wire.size;
    }
    size_t length = whole_length(task, fragment);
    return schedule_nest(task, WITHIN, TUTTI_REDUCE,
                         whole(packs ? fragment->areas[0] : args->src.base, length),
                         whole(fragment->areas[0], length), 0);
}

static tutti_status_t reduce_across(hier_task_t *task, fragment_t *fragment)
{
    return nest_across(task, fragment, fragment->areas[0]);
}

static tutti_status_t scatter_from_leader(hier_task_t *task, fragment_t *fragment)
{
    size_t bytes = own_slice(task, fragment, &task->args->dst).count * task->spec.wire.size;
    return schedule_nest(task, WITHIN, task->args->src.counts ? TUTTI_SCATTERV : TUTTI_SCATTER,
                         by_rank(task, fragment, fragment->areas[0]),
                         whole(own_accumulators(task, fragment), bytes), 0);
}

static tutti_status_t finish(hier_task_t *task, fragment_t *fragment)
{
    tutti_buffer_t result = own_slice(task, fragment, &task->args->dst);
    local_finish(task, result.base, own_accumulators(task, fragment), result.count);
    return TUTTI_OK;
}

const schedule_t reduce_scatter_schedule = {
    .cut = blocks_cut, .stages = {reduce_to_leader, reduce_across, scatter_from_leader, finish}};
