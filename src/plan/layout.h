/* The layout of one call under one plan: how the call is cut into fragments, and at which address
 * each block of a fragment lies. Nothing here reads or writes the memory at those addresses.
 *
 * A fragment is one slice of every block. Input and output blocks lie in the caller's buffers,
 * unless the fragment has a private copy of them in its scratch memory. */
#ifndef PLAN_LAYOUT_H
#define PLAN_LAYOUT_H

#include "coll/fragments.h"
#include "plan/plan.h"
#include "utils/assertion.h"
#include "utils/compression.h"

/* The messages of a call of this size are bulk, as are those of one with several fragments. */
#define BULK_CALL_BYTES MIB

typedef struct {
    const tutti_args_t *args;
    const plan_t *plan;
    fragments_t fragments;
    size_t wire_size; /* of an element of the scratch, and of the input as the plan sees it */
    bool wire_is_accumulator;
    bool compresses; /* all that is not in the caller's buffers; `wire_size` is then a float32's */
    bool is_vector;
    bool copies_input;   /* to widen or scale it, or to save it from being overwritten */
    bool private_output; /* results pass through a rank without an output, or are compressed */
    bool unfragmented;   /* the one fragment holds whole blocks, however long they are */
} layout_t;

/* Where a fragment's slices of one buffer lie: block or scratch slot `i` is at base + i * stride,
 * or with `offsets`, at base + offsets[i] * stride. */
typedef struct {
    char *base;
    size_t stride;
    const size_t *offsets;
} block_view_t;

typedef struct {
    /* The fragment's own memory, of the call's memory type. The caller sets these. */
    char *scratch, *input_copy, *private_output;

    size_t index;
    /* Of a vector, a fragment is one stretch, which is divided into blocks in its turn. */
    size_t stretch_length, block_length;
    block_view_t views[PLAN_SCRATCH + 1]; /* by plan_buffer_t */
    block_view_t original_input;  /* the caller's; set only if the layout copies the input */
    block_view_t original_output; /* likewise, if the output is private */
} fragment_t;

typedef struct {
    size_t scratch, input_copy, private_output;
} fragment_bytes_t;

/* The most bytes of one block in one fragment. It depends only on what all ranks know alike. */
size_t layout_slice_bytes(const tutti_link_t *link, tutti_collective_t collective, int blocks,
                          int radix);
/* What becomes of that limit in a plan of some depth, whose blocks have `block_bytes`. */
size_t layout_deep_slice_bytes(size_t slice_bytes, int depth, int blocks, size_t block_bytes);

void layout_init(layout_t *layout, const tutti_args_t *args, const plan_t *plan,
                 const tutti_transport_t *transport);
fragment_bytes_t layout_fragment_bytes(const layout_t *layout);

/* Points `fragment` at the fragment of that index. */
void layout_select_fragment(const layout_t *layout, fragment_t *fragment, size_t index);

/* The number of block `i` of the run that starts at `place`. */
static inline int layout_block(const layout_t *layout, const place_t *place, int i)
{
    int block = place->block + i;
    return block < layout->plan->blocks ? block : block - layout->plan->blocks;
}

/* How many elements the fragment has of block `i` of the run that starts at `place`. */
static inline size_t layout_count(const layout_t *layout, const fragment_t *fragment,
                                  const place_t *place, int i)
{
    int block = layout_block(layout, place, i);
    if (layout->is_vector)
        return window_length(fragment->stretch_length, (size_t)block * fragment->block_length,
                             fragment->block_length);
    /* A block of the scratch is as long as that of whichever buffer has one for each rank. */
    const tutti_args_t *args = layout->args;
    bool like_dst =
        place->buffer == PLAN_OUTPUT || (place->buffer == PLAN_SCRATCH && args->dst.per_rank);
    size_t slice = layout->fragments.slice;
    return window_length(tutti_block_count(like_dst ? &args->dst : &args->src, block),
                         fragment->index * slice, slice);
}

static inline char *block_view_address(const block_view_t *view, int index)
{
    return view->base + (view->offsets ? view->offsets[index] : (size_t)index) * view->stride;
}

/* Where those elements are. There must be some. */
static inline char *layout_address(const layout_t *layout, const fragment_t *fragment,
                                   const place_t *place, int i)
{
    int index = place->buffer == PLAN_SCRATCH ? place->slot + i : layout_block(layout, place, i);
    ASSERT(index < (place->buffer == PLAN_SCRATCH ? layout->plan->slots : layout->plan->blocks));
    return block_view_address(&fragment->views[place->buffer], index);
}

/* A scratch slot beyond the plan's own, which calls with a custom reducer have. */
static inline char *layout_spare_slot(const layout_t *layout, const fragment_t *fragment)
{
    ASSERT(layout->args->op == TUTTI_CUSTOM);
    return block_view_address(&fragment->views[PLAN_SCRATCH], layout->plan->slots);
}

/* Whether that buffer, as the plan sees it, holds wire elements. */
static inline bool layout_is_wire(const layout_t *layout, plan_buffer_t buffer)
{
    return buffer != PLAN_OUTPUT || (layout->compresses && layout->private_output);
}

/* Of that many elements of one of its blocks. */
static inline size_t layout_bytes(const layout_t *layout, plan_buffer_t buffer, size_t count)
{
    if (!layout_is_wire(layout, buffer))
        return count * layout->args->element_size;
    return layout->compresses ? compressed_bytes(layout->args->compression, count)
                              : count * layout->wire_size;
}

/* The room for a slice in the fragment's own memory. Compressed ones are aligned for the GPU. */
static inline size_t layout_room(const layout_t *layout, plan_buffer_t buffer)
{
    size_t bytes = layout_bytes(layout, buffer, layout->fragments.slice);
    return layout->compresses ? round_up(bytes, CACHE_LINE) : bytes;
}

/* The whole length of the block that a step sends or receives, where sizes are pairwise. */
static inline size_t layout_pairwise_length(const layout_t *layout, const step_t *step)
{
    const tutti_args_t *args = layout->args;
    return tutti_block_count(step->kind == STEP_SEND ? &args->src : &args->dst, step->place.block);
}

/* Where sizes are pairwise, a block is absent from the fragments after its last one. */
static inline bool layout_has_transfer(const layout_t *layout, size_t fragment, const step_t *step)
{
    return fragment == 0 || !traits_of(layout->args)->sizes_are_pairwise ||
           fragments_reach(&layout->fragments, fragment, layout_pairwise_length(layout, step));
}

#endif
