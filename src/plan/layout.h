/* The layout of one call under one plan: how the call is cut into fragments, and at which address
 * each block of a fragment lies. Nothing here reads or writes the memory at those addresses.
 *
 * A fragment is one slice of every block. Input and output blocks lie in the caller's buffers,
 * unless the fragment has a private copy of them in its scratch memory. */
#ifndef PLAN_LAYOUT_H
#define PLAN_LAYOUT_H

#include "coll/fragments.h"
#include "plan/plan.h"

typedef struct {
    const tutti_args_t *args;
    const plan_t *plan;
    fragments_t fragments;
    size_t wire_size; /* of an element of the scratch, and of the input as the plan sees it */
    bool wire_is_accumulator;
    bool copies_input;   /* to widen or scale it, or to save it from being overwritten */
    bool private_output; /* the rank has no output, but passes finished results on */
    bool unfragmented;   /* the one fragment holds whole blocks, however long they are */
} layout_t;

/* A fragment's own memory, of the call's memory type. */
typedef struct {
    size_t index;
    char *scratch, *input_copy, *private_output;
} fragment_t;

typedef struct {
    size_t scratch, input_copy, private_output;
} fragment_bytes_t;

/* The address means nothing if there are no elements. */
typedef struct {
    char *address;
    size_t count;
} span_t;

/* The most bytes of one block in one fragment. It depends only on what all ranks know alike. */
size_t layout_slice_bytes(const tutti_link_t *link, int blocks, int radix);

void layout_init(layout_t *layout, const tutti_args_t *args, const plan_t *plan,
                 const tutti_transport_t *transport);
fragment_bytes_t layout_fragment_bytes(const layout_t *layout);

/* The fragment's slice of a block of one of the caller's buffers. */
span_t layout_user_span(const layout_t *layout, const tutti_buffer_t *buffer, size_t fragment,
                        int block);
/* The fragment's slice of block `i` of the run that starts at `place`. */
span_t layout_locate(const layout_t *layout, const fragment_t *fragment, const place_t *place,
                     int i);
/* A scratch slot beyond the plan's own, which calls with a custom reducer have. */
char *layout_spare_slot(const layout_t *layout, const fragment_t *fragment);

static inline size_t layout_element_size(const layout_t *layout, plan_buffer_t buffer)
{
    return buffer == PLAN_OUTPUT ? layout->args->element_size : layout->wire_size;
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
