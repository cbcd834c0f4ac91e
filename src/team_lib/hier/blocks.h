/* Where a fragment of allgather(v) or reduce_scatter(v) lies. It is a slice of every rank's block.
 * A `position` is an index into the layout's members, and lengths count elements. */
#ifndef TEAM_LIB_HIER_BLOCKS_H
#define TEAM_LIB_HIER_BLOCKS_H

#include "team_lib/hier/hier.h"

/* The buffer that has a block for each rank. */
static inline const tutti_buffer_t *blocks_of(const hier_task_t *task)
{
    return traits_of(task->args)->reduces ? &task->args->src : &task->args->dst;
}

static inline void blocks_cut(hier_task_t *task)
{
    schedule_cut(task, blocks_of(task)->count, (size_t)task->group->size);
}

static inline size_t length_at(const hier_task_t *task, const fragment_t *fragment, int position)
{
    return window_length(tutti_block_count(blocks_of(task), task->layout->members[position]),
                         fragment->start, task->fragments.slice);
}

/* What the slice takes of an area, where zeros fill its last granule. */
static inline size_t room_at(const hier_task_t *task, const fragment_t *fragment, int position)
{
    return round_up(length_at(task, fragment, position), task->spec.granule);
}

static inline size_t offset_at(const hier_task_t *task, const fragment_t *fragment, int position)
{
    return tutti_block_offset(blocks_of(task), task->layout->members[position]) + fragment->start;
}

static inline size_t length_between(const hier_task_t *task, const fragment_t *fragment, int first,
                                    int end)
{
    size_t length = 0;
    for (int position = first; position < end; position++)
        length += room_at(task, fragment, position);
    return length;
}

/* A domain's share is the slices of its ranks, one after the other. */
static inline size_t share_length(const hier_task_t *task, const fragment_t *fragment, int domain)
{
    const int *starts = task->layout->starts;
    return length_between(task, fragment, starts[domain], starts[domain + 1]);
}

/* That many wire elements into an area, which is NULL in a call without data. */
static inline char *area_at(const hier_task_t *task, char *area, size_t elements)
{
    return elements ? area + elements * task->spec.wire.size : area;
}

/* This domain's share as a block for each of its ranks, in bytes. */
static inline tutti_buffer_t share_by_rank(const hier_task_t *task, fragment_t *fragment,
                                           char *share)
{
    int width = layout_width(task->layout, task->layout->own);
    for (int i = 0; i < width; i++)
        fragment->counts[i] =
            length_at(task, fragment, task->layout->starts[task->layout->own] + i) *
            task->spec.wire.size;
    return blocks_of(task)->counts ? varying(share, fragment->counts, fragment->offsets, width)
                                   : each(share, fragment->counts[0]);
}

/* This rank's slice of the buffer that holds only its own block. */
static inline tutti_buffer_t own_slice(const hier_task_t *task, const fragment_t *fragment,
                                       const tutti_buffer_t *buffer)
{
    size_t length = window_length(buffer->count, fragment->start, task->fragments.slice);
    return whole(length ? buffer->base + fragment->start * task->args->element_size : NULL, length);
}

/* Where the accumulators of this rank's result go, if they arrive by themselves. */
static inline char *own_accumulators(const hier_task_t *task, const fragment_t *fragment)
{
    return task->spec.converts_input ? fragment->areas[1]
                                     : own_slice(task, fragment, &task->args->dst).base;
}

#endif
