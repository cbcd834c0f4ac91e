/* The schedules of allgather(v) and reduce_scatter(v). A fragment is a slice of every rank's block,
 * packed domain by domain so that a leader sends its domain's share in one piece. */
#include "team_lib/hier/hier.h"

/* The buffer that has a block for each rank. */
static const tutti_buffer_t *blocks_of(const hier_task_t *task)
{
    return traits_of(task->args)->reduces ? &task->args->src : &task->args->dst;
}

static void cut(hier_task_t *task)
{
    schedule_cut(task, blocks_of(task)->count, (size_t)task->group->size);
}

/* A `position` is an index into the layout's members. */
static size_t length_at(const hier_task_t *task, const fragment_t *fragment, int position)
{
    return window_length(tutti_block_count(blocks_of(task), task->layout->members[position]),
                         fragment->start, task->fragments.slice);
}

static size_t offset_at(const hier_task_t *task, const fragment_t *fragment, int position)
{
    return tutti_block_offset(blocks_of(task), task->layout->members[position]) + fragment->start;
}

static size_t length_between(const hier_task_t *task, const fragment_t *fragment, int first,
                             int end)
{
    size_t length = 0;
    for (int position = first; position < end; position++)
        length += length_at(task, fragment, position);
    return length;
}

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
    return before ? packed + before * task->spec.wire.size : packed;
}

/* The slices of this domain's ranks, in bytes. */
static tutti_buffer_t by_rank(const hier_task_t *task, fragment_t *fragment, char *packed)
{
    int width = layout_width(task->layout, task->layout->own);
    for (int i = 0; i < width; i++)
        fragment->counts[i] =
            length_at(task, fragment, task->layout->starts[task->layout->own] + i) *
            task->spec.wire.size;
    packed = own_domain_in(task, fragment, packed);
    return blocks_of(task)->counts ? varying(packed, fragment->counts, fragment->offsets, width)
                                   : each(packed, fragment->counts[0]);
}

/* The leaders' call, in place on the packed fragment. */
static tutti_status_t nest_across(hier_task_t *task, fragment_t *fragment, char *packed)
{
    const layout_t *layout = task->layout;
    if (layout->local > 0)
        return TUTTI_OK;
    for (int domain = 0; domain < layout->domains; domain++)
        fragment->counts[domain] =
            length_between(task, fragment, layout->starts[domain], layout->starts[domain + 1]);
    tutti_buffer_t all = varying(packed, fragment->counts, fragment->offsets, layout->domains);
    tutti_buffer_t own =
        whole(own_domain_in(task, fragment, packed), fragment->counts[layout->own]);
    if (traits_of(task->args)->reduces)
        return schedule_nest(task, ACROSS, TUTTI_REDUCE_SCATTERV, all, own, 0);
    return schedule_nest(task, ACROSS, TUTTI_ALLGATHERV, own, all, 0);
}

/* This rank's slice of the buffer that holds only its own block. */
static tutti_buffer_t own_slice(const hier_task_t *task, const fragment_t *fragment,
                                const tutti_buffer_t *buffer)
{
    size_t length = window_length(buffer->count, fragment->start, task->fragments.slice);
    return whole(length ? buffer->base + fragment->start * task->args->element_size : NULL, length);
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
    .cut = cut, .stages = {gather_at_leader, gather_across, broadcast_from_leader, unpack}};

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

static char *own_accumulators(const hier_task_t *task, const fragment_t *fragment)
{
    return task->spec.converts_input ? fragment->areas[1]
                                     : own_slice(task, fragment, &task->args->dst).base;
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
    .cut = cut, .stages = {reduce_to_leader, reduce_across, scatter_from_leader, finish}};
