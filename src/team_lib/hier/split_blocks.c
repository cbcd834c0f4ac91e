/* The schedules of allgather(v) and reduce_scatter(v) in which every rail crosses between domains.
 *
 * Each domain's share of a fragment is cut into equal parts, one for each rail, so the rails carry
 * the same load however the ranks and the counts are spread. Area 0 has the fragment by rail, and
 * within a rail by domain. Area 1 has this domain's share.
 *
 * With equal domains and equal blocks, a rank's part is its own slice. The call that moves the
 * share between ranks and rails is then left out. */
#include "team_lib/hier/blocks.h"

static bool parts_are_slices(const hier_task_t *task)
{
    return !blocks_of(task)->counts && task->rails == task->layout->widest &&
           blocks_of(task)->count % task->spec.granule == 0;
}

/* Ranks beyond the last rail have an empty part. */
static size_t part_length(const hier_task_t *task, size_t share, int rail)
{
    size_t longest = schedule_rail_length(task, share);
    return window_length(share, (size_t)rail * longest, longest);
}

/* This rank's part of the share in area 1. */
static tutti_buffer_t own_part(const hier_task_t *task, const fragment_t *fragment)
{
    size_t share = share_length(task, fragment, task->layout->own);
    size_t start = min_size((size_t)task->layout->local * schedule_rail_length(task, share), share);
    return whole(area_at(task, fragment->areas[1], start),
                 part_length(task, share, task->layout->local));
}

/* Area 0 as a block for each rank of this domain. */
static tutti_buffer_t by_rail(const hier_task_t *task, fragment_t *fragment)
{
    int width = layout_width(task->layout, task->layout->own);
    for (int rail = 0; rail < width; rail++)
        fragment->counts[rail] = 0;
    for (int domain = 0; domain < task->layout->domains; domain++) {
        size_t share = share_length(task, fragment, domain);
        for (int rail = 0; rail < task->rails; rail++)
            fragment->counts[rail] += part_length(task, share, rail);
    }
    return varying(fragment->areas[0], fragment->counts, fragment->offsets, width);
}

static tutti_buffer_t own_rail(const hier_task_t *task, const tutti_buffer_t *rails)
{
    int rail = task->layout->local;
    return whole(area_at(task, rails->base, rails->offsets[rail]), rails->counts[rail]);
}

/* This rail's block of area 0, as a block for each domain. */
static tutti_buffer_t by_domain(const hier_task_t *task, fragment_t *fragment)
{
    tutti_buffer_t rails = by_rail(task, fragment);
    char *base = own_rail(task, &rails).base;
    for (int domain = 0; domain < task->layout->domains; domain++)
        fragment->counts[domain] =
            part_length(task, share_length(task, fragment, domain), task->layout->local);
    return varying(base, fragment->counts, fragment->offsets, task->layout->domains);
}

/* Moves `length` elements between area 0 and the caller's blocks. */
static void move_piece(hier_task_t *task, char *packed, size_t offset, size_t length)
{
    char *callers = blocks_of(task)->base + offset * task->args->element_size;
    if (traits_of(task->args)->reduces)
        local_widen(task, packed, callers, length);
    else
        local_copy(task, callers, packed, length);
}

/* Packs the input of a reduce-scatter, or unpacks the result of an allgather. */
static tutti_status_t move_fragment(hier_task_t *task, fragment_t *fragment)
{
    const int *starts = task->layout->starts;
    by_rail(task, fragment);
    size_t *cursors = fragment->offsets;
    for (int domain = 0; domain < task->layout->domains; domain++) {
        size_t longest = schedule_rail_length(task, share_length(task, fragment, domain));
        size_t in_share = 0;
        for (int position = starts[domain]; longest && position < starts[domain + 1]; position++) {
            size_t length = length_at(task, fragment, position);
            for (size_t done = 0; done < length;) {
                size_t *cursor = &cursors[in_share / longest];
                size_t piece = min_size(length - done, longest - in_share % longest);
                move_piece(task, area_at(task, fragment->areas[0], *cursor),
                           offset_at(task, fragment, position) + done, piece);
                size_t room = round_up(piece, task->spec.granule);
                local_clear(task, area_at(task, fragment->areas[0], *cursor + piece),
                            (room - piece) * task->spec.wire.size);
                *cursor += room;
                in_share += room;
                done += piece;
            }
        }
    }
    return TUTTI_OK;
}

/* ---- Allgather ---- */

static tutti_status_t gather_share(hier_task_t *task, fragment_t *fragment)
{
    if (parts_are_slices(task))
        return TUTTI_OK;
    return schedule_nest(task, WITHIN, task->args->collective,
                         own_slice(task, fragment, &task->args->src),
                         share_by_rank(task, fragment, fragment->areas[1]), 0);
}

static tutti_status_t gather_along_rail(hier_task_t *task, fragment_t *fragment)
{
    if (task->layout->local >= task->rails)
        return TUTTI_OK;
    tutti_buffer_t part = parts_are_slices(task) ? own_slice(task, fragment, &task->args->src)
                                                 : own_part(task, fragment);
    return schedule_nest(task, ACROSS, TUTTI_ALLGATHERV, part, by_domain(task, fragment), 0);
}

static tutti_status_t gather_rails(hier_task_t *task, fragment_t *fragment)
{
    tutti_buffer_t rails = by_rail(task, fragment);
    return schedule_nest(task, WITHIN, TUTTI_ALLGATHERV, own_rail(task, &rails), rails, 0);
}

const schedule_t split_allgather_schedule = {
    .cut = blocks_cut, .stages = {gather_share, gather_along_rail, gather_rails, move_fragment}};

/* ---- Reduce-scatter ----
 *
 * As in blocks.c, a result lands only on input that the first stage has read. */

static tutti_status_t reduce_to_rails(hier_task_t *task, fragment_t *fragment)
{
    move_fragment(task, fragment);
    tutti_buffer_t rails = by_rail(task, fragment);
    return schedule_nest(task, WITHIN, TUTTI_REDUCE_SCATTERV, rails, own_rail(task, &rails), 0);
}

static tutti_status_t reduce_along_rail(hier_task_t *task, fragment_t *fragment)
{
    if (task->layout->local >= task->rails)
        return TUTTI_OK;
    tutti_buffer_t part = own_part(task, fragment);
    if (parts_are_slices(task))
        part = whole(own_accumulators(task, fragment), part.count);
    return schedule_nest(task, ACROSS, TUTTI_REDUCE_SCATTERV, by_domain(task, fragment), part, 0);
}

static tutti_status_t gather_parts(hier_task_t *task, fragment_t *fragment)
{
    if (parts_are_slices(task))
        return TUTTI_OK;
    size_t share = share_length(task, fragment, task->layout->own);
    int width = layout_width(task->layout, task->layout->own);
    for (int rail = 0; rail < width; rail++)
        fragment->counts[rail] = part_length(task, share, rail) * task->spec.wire.size;
    tutti_buffer_t part = own_part(task, fragment);
    return schedule_nest(
        task, WITHIN, TUTTI_ALLGATHERV, whole(part.base, part.count * task->spec.wire.size),
        varying(fragment->areas[1], fragment->counts, fragment->offsets, width), 0);
}

static tutti_status_t finish(hier_task_t *task, fragment_t *fragment)
{
    int first = task->layout->starts[task->layout->own];
    size_t before = length_between(task, fragment, first, first + task->layout->local);
    const char *accumulators = parts_are_slices(task) ? own_accumulators(task, fragment)
                                                      : area_at(task, fragment->areas[1], before);
    tutti_buffer_t result = own_slice(task, fragment, &task->args->dst);
    local_finish(task, result.base, accumulators, result.count);
    return TUTTI_OK;
}

const schedule_t split_reduce_scatter_schedule = {
    .cut = blocks_cut, .stages = {reduce_to_rails, reduce_along_rail, gather_parts, finish}};
