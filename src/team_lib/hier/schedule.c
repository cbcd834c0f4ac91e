/* What all schedules use: cutting a call into fragments, finding its root, and asking for nested
 * calls. */
#include "team_lib/hier/hier.h"

void schedule_cut(hier_task_t *task, size_t length, size_t copies)
{
    task->fragments = fragments_cut(&task->spec, length, HIERARCHY_FRAGMENT_BYTES / copies, 1);
    task->area_bytes =
        round_up(task->fragments.slice, task->spec.granule) * copies * task->spec.wire.size;
}

root_t schedule_root(const hier_task_t *task)
{
    root_t root;
    layout_find(task->layout, task->args->root, &root.domain, &root.local);
    root.is_indirect = root.domain == task->layout->own && root.local > 0;
    return root;
}

/* A rank that does not use a buffer still states its size, unless only the root knows that. */
static tutti_buffer_t unused(const tutti_buffer_t *buffer)
{
    return (tutti_buffer_t){.count = buffer->counts ? 0 : buffer->count,
                            .per_rank = buffer->per_rank};
}

tutti_status_t schedule_nest(hier_task_t *task, level_t level, tutti_collective_t collective,
                             tutti_buffer_t src, tutti_buffer_t dst, int root)
{
    const collective_traits_t *traits = &collective_traits[collective];
    int rank = level == WITHIN ? task->layout->local : task->layout->own;
    tutti_args_t *nested = &task->nested;
    ASSERT((level == WITHIN || level == ACROSS) && !task->nested_team);

    *nested =
        (tutti_args_t){.collective = collective,
                       .memory = task->args->memory,
                       .type = TUTTI_UINT8,
                       .root = root,
                       .src = collective_uses(traits->src_users, rank, root) ? src : unused(&src),
                       .dst = collective_uses(traits->dst_users, rank, root) ? dst : unused(&dst),
                       .element_size = 1};
    if (traits->reduces) {
        nested->type = task->spec.wire.type;
        nested->element_size = task->spec.wire.size;
        /* A barrier has no op, and any will do for its empty reduce. */
        nested->op = task->spec.wire_op ? task->spec.wire_op : TUTTI_SUM;
        nested->reducer = nested->op == TUTTI_CUSTOM ? local_reducer(task) : NULL;
        nested->order = task->spec.order;
        /* In a fixed order, a compressed sum has the same bits on any memory and at any count. */
        if (task->spec.compression && level == WITHIN)
            nested->order = TUTTI_ORDER_SERIAL;
        nested->compression = level == ACROSS ? task->spec.compression : 0;
    }
    nested->in_place = nested->src.base && nested->dst.base &&
                       src.base + tutti_block_offset(&src, rank) * nested->element_size ==
                           dst.base + tutti_block_offset(&dst, rank) * nested->element_size;
    task->nested_team =
        ((hier_team_t *)task->base->team)->subgroups.teams[level == ACROSS ? task->across : level];
    ASSERT(task->nested_team);
    return TUTTI_OK;
}
