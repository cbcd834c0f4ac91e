#include "plan/layout.h"

/* A fragment, times half the radix, stays within this. Its scratch is a small multiple of it. */
#define FRAGMENT_BYTES (4 * MIB)

enum { MIN_SLICE_BYTES = 16 };

/* An alltoall's radix takes no scratch, and its messages are single slices. So the radix does not
 * cut those below this. */
#define ALLTOALL_SLICE_BYTES (16 * KIB)

size_t layout_slice_bytes(const tutti_link_t *link, tutti_collective_t collective, int blocks,
                          int radix)
{
    size_t of_block = FRAGMENT_BYTES / (size_t)blocks;
    size_t share = of_block / (size_t)(radix > 2 ? radix / 2 : 1);
    if (collective == TUTTI_ALLTOALL)
        share = max_size(share, min_size(of_block, ALLTOALL_SLICE_BYTES));
    return max_size(min_size(link->message_bytes, share / CACHE_LINE * CACHE_LINE),
                    MIN_SLICE_BYTES);
}

void layout_init(layout_t *layout, const tutti_args_t *args, const plan_t *plan,
                 const tutti_transport_t *transport)
{
    const collective_traits_t *traits = traits_of(args);
    reduction_spec_t spec = reduction_resolve(args, transport->may_round);
    layout->args = args;
    layout->plan = plan;
    layout->wire_size = spec.wire.size;
    layout->wire_is_accumulator = spec.wire_is_accumulator;
    layout->is_vector = traits->is_vector;
    layout->copies_input = spec.converts_input || args->needs_input_copy;
    layout->private_output =
        traits->reduces && traits->to_root && plan->rank != plan->root && plan->blocks > 1;
    /* A transport cuts host memory by itself. Other memory has to fit into bounce buffers. */
    layout->unfragmented = traits->sizes_are_pairwise && args->memory == TUTTI_MEMORY_HOST;

    size_t longest = max_size(args->src.count, args->dst.count);
    if (traits->is_vector && plan->blocks > 1)
        longest = divide_up(longest, (size_t)plan->blocks);
    size_t max_bytes =
        layout_slice_bytes(&transport->link, plan->collective, plan->blocks, plan->radix);
    if (layout->unfragmented)
        layout->fragments = (fragments_t){.count = 1, .slice = longest};
    else if (traits->sizes_are_pairwise)
        layout->fragments = fragments_cut_pairwise(longest, max_bytes);
    else
        layout->fragments = fragments_cut(&spec, longest, max_bytes, 1);
}

/* Whole blocks may differ greatly in length, so their copy is laid out like the original. */
static bool input_copy_keeps_offsets(const layout_t *layout)
{
    return layout->unfragmented && layout->args->src.offsets;
}

static size_t input_copy_length(const layout_t *layout)
{
    if (!input_copy_keeps_offsets(layout))
        return (size_t)layout->plan->blocks * layout->fragments.slice;
    const tutti_buffer_t *src = &layout->args->src;
    size_t extent = 0;
    for (int block = 0; block < layout->plan->blocks; block++)
        if (src->counts[block] > 0)
            extent = max_size(extent, src->offsets[block] + src->counts[block]);
    return extent;
}

fragment_bytes_t layout_fragment_bytes(const layout_t *layout)
{
    const plan_t *plan = layout->plan;
    size_t slice = layout->fragments.slice;
    size_t slots = (size_t)plan->slots + (layout->args->op == TUTTI_CUSTOM);
    fragment_bytes_t bytes = {.scratch = slots * slice * layout->wire_size};
    if (layout->copies_input)
        bytes.input_copy = input_copy_length(layout) * layout->wire_size;
    if (layout->private_output)
        bytes.private_output = (size_t)plan->blocks * slice * layout->args->element_size;
    return bytes;
}

/* Of one of the caller's buffers, whose blocks the fragment enters at element `start`. */
static block_view_t user_view(const layout_t *layout, const fragment_t *fragment,
                              const tutti_buffer_t *buffer, size_t start)
{
    size_t element_size = layout->args->element_size;
    block_view_t view = {.offsets = buffer->offsets};
    if (buffer->base)
        view.base = buffer->base + start * element_size;
    if (layout->is_vector)
        view.stride = fragment->block_length * element_size;
    else if (buffer->offsets)
        view.stride = element_size;
    else if (buffer->per_rank)
        view.stride = buffer->count * element_size;
    return view;
}

void layout_select_fragment(const layout_t *layout, fragment_t *fragment, size_t index)
{
    const tutti_args_t *args = layout->args;
    size_t slice = layout->fragments.slice;
    size_t start = index * slice;
    ASSERT(index < layout->fragments.count);
    fragment->index = index;
    if (layout->is_vector) {
        size_t blocks = (size_t)layout->plan->blocks;
        start *= blocks;
        fragment->stretch_length = window_length(args->src.count, start, slice * blocks);
        fragment->block_length =
            blocks == 1 ? fragment->stretch_length : divide_up(fragment->stretch_length, blocks);
    }
    block_view_t *views = fragment->views;
    views[PLAN_INPUT] = user_view(layout, fragment, &args->src, start);
    views[PLAN_OUTPUT] = user_view(layout, fragment, &args->dst, start);
    views[PLAN_SCRATCH] = (block_view_t){fragment->scratch, .stride = slice * layout->wire_size};
    if (layout->private_output)
        views[PLAN_OUTPUT] =
            (block_view_t){fragment->private_output, .stride = slice * args->element_size};
    if (!layout->copies_input)
        return;
    fragment->original_input = views[PLAN_INPUT];
    if (input_copy_keeps_offsets(layout))
        views[PLAN_INPUT].base = fragment->input_copy;
    else
        views[PLAN_INPUT] =
            (block_view_t){fragment->input_copy, .stride = slice * layout->wire_size};
}
