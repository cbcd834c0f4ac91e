/* The schedules of gather and scatter, in which a leader carries its domain's blocks in one
 * message.
 *
 * A fragment is a slice of every rank's block. The root and its leader have all of it in area 0,
 * domain by domain, and any other leader has its domain's share at the same place. A root that is
 * not a leader hands the fragment over to its leader, or gets it from there. */
#include "team_lib/hier/hier.h"

static bool gathers(const hier_task_t *task)
{
    return traits_of(task->args)->to_root;
}

static bool is_root(const hier_task_t *task)
{
    return task->group->rank == task->args->root;
}

/* The buffer that holds this rank's own block. */
static const tutti_buffer_t *own_block(const hier_task_t *task)
{
    return gathers(task) ? &task->args->src : &task->args->dst;
}

static void cut(hier_task_t *task)
{
    schedule_cut(task, own_block(task)->count, (size_t)task->group->size);
    if (task->layout->local > 0 && !is_root(task))
        task->area_bytes = 0;
}

static size_t slice_bytes(const hier_task_t *task, const fragment_t *fragment)
{
    return window_length(own_block(task)->count, fragment->start, task->fragments.slice);
}

static tutti_buffer_t own_slice(const hier_task_t *task, const fragment_t *fragment)
{
    size_t bytes = slice_bytes(task, fragment);
    /* A scatter in place leaves the root's input alone, which may be read-only. */
    if (!gathers(task) && is_root(task) && task->args->in_place)
        return whole(fragment->areas[1], bytes);
    return whole(bytes ? own_block(task)->base + fragment->start : NULL, bytes);
}

/* NULL on a rank that has none. */
static char *own_share(const hier_task_t *task, const fragment_t *fragment)
{
    size_t before = (size_t)task->layout->starts[task->layout->own];
    return task->area_bytes ? fragment->areas[0] + before * slice_bytes(task, fragment) : NULL;
}

/* The call of the task's own direction, between a block for each rank and this rank's block. */
static tutti_status_t nest(hier_task_t *task, level_t level, tutti_buffer_t all, tutti_buffer_t own,
                           int root)
{
    if (gathers(task))
        return schedule_nest(task, level, all.counts ? TUTTI_GATHERV : TUTTI_GATHER, own, all,
                             root);
    return schedule_nest(task, level, all.counts ? TUTTI_SCATTERV : TUTTI_SCATTER, all, own, root);
}

/* ---- The stages, from the ranks to the root ---- */

static tutti_status_t between_ranks_and_leader(hier_task_t *task, fragment_t *fragment)
{
    return nest(task, WITHIN, each(own_share(task, fragment), slice_bytes(task, fragment)),
                own_slice(task, fragment), 0);
}

static tutti_status_t between_leaders(hier_task_t *task, fragment_t *fragment)
{
    const layout_t *layout = task->layout;
    if (layout->local > 0)
        return TUTTI_OK;
    for (int domain = 0; domain < layout->domains; domain++)
        fragment->counts[domain] =
            (size_t)layout_width(layout, domain) * slice_bytes(task, fragment);
    tutti_buffer_t all =
        layout->rails == layout->widest
            ? each(fragment->areas[0], fragment->counts[0])
            : varying(fragment->areas[0], fragment->counts, fragment->offsets, layout->domains);
    return nest(task, ACROSS, all, whole(own_share(task, fragment), fragment->counts[layout->own]),
                schedule_root(task).domain);
}

static tutti_status_t between_leader_and_root(hier_task_t *task, fragment_t *fragment)
{
    root_t root = schedule_root(task);
    if (!root.is_indirect)
        return TUTTI_OK;
    int width = layout_width(task->layout, task->layout->own);
    for (int local = 0; local < width; local++)
        fragment->counts[local] = 0;
    fragment->counts[0] = (size_t)task->group->size * slice_bytes(task, fragment);
    return nest(task, WITHIN,
                varying(fragment->areas[0], fragment->counts, fragment->offsets, width),
                whole(fragment->areas[0], fragment->counts[task->layout->local]), root.local);
}

static tutti_status_t between_area_and_blocks(hier_task_t *task, fragment_t *fragment)
{
    const tutti_buffer_t *blocks = gathers(task) ? &task->args->dst : &task->args->src;
    size_t bytes = slice_bytes(task, fragment);
    for (int position = 0; bytes && is_root(task) && position < task->group->size; position++) {
        char *packed = fragment->areas[0] + (size_t)position * bytes;
        char *slice = blocks->base + tutti_block_offset(blocks, task->layout->members[position]) +
                      fragment->start;
        local_copy(task, gathers(task) ? slice : packed, gathers(task) ? packed : slice, bytes);
    }
    return TUTTI_OK;
}

const schedule_t gather_schedule = {.cut = cut,
                                    .stages = {between_ranks_and_leader, between_leaders,
                                               between_leader_and_root, between_area_and_blocks}};

static tutti_status_t pack_for_leader(hier_task_t *task, fragment_t *fragment)
{
    between_area_and_blocks(task, fragment);
    return between_leader_and_root(task, fragment);
}

const schedule_t scatter_schedule = {
    .cut = cut, .stages = {pack_for_leader, between_leaders, between_ranks_and_leader}};
