#include "plan/layout.h"

/* A fragment's size, times half the radix, stays within this. A fragment's scratch is a small
 * multiple of its size. */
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

/* A deep plan's links stand idle while its first fragment comes through, so a call is cut into this
 * many fragments for each step of depth, as far as these sizes of message allow. */
enum { FRAGMENTS_PER_DEPTH = 2 };
#define MIN_DEEP_MESSAGE_BYTES (64 * KIB)
#define MAX_DEEP_MESSAGE_BYTES (256 * KIB)

size_t layout_deep_slice_bytes(size_t slice_bytes, int depth, int blocks, size_t block_bytes)
{
    if (depth == 0)
        return slice_bytes;
    size_t least = max_size(MIN_DEEP_MESSAGE_BYTES / (size_t)blocks, MIN_SLICE_BYTES);
    size_t most = max_size(MAX_DEEP_MESSAGE_BYTES / (size_t)blocks, MIN_SLICE_BYTES);
    return min_size(min_size(slice_bytes, most),
                    max_size(block_bytes / ((size_t)depth * FRAGMENTS_PER_DEPTH), least));
}

void layout_init(layout_t *layout, const tutti_args_t *args, const plan_t *plan,
                 const tutti_transport_t *transport)
{
    const collective_traits_t *traits = traits_of(args);
    reduction_spec_t spec = plan->compresses ? reduction_resolve_compressed(args)
                                             : reduction_resolve(args, transport->may_round);
    layout->args = args;
    layout->plan = plan;
    layout->wire_size = spec.wire.size;
    layout->wire_is_accumulator = spec.wire_is_accumulator;
    layout->is_vector = traits->is_vector;
    layout->compresses = plan->compresses;
    layout->copies_input = spec.converts_input || args->needs_input_copy || plan->compresses;
    bool lacks_output = traits->reduces && traits->to_root && plan->rank != plan->root;
    layout->private_output = plan->forwards_results && (lacks_output || plan->compresses);
    /* A transport cuts host memory by itself. Other memory has to fit into bounce buffers. */
    layout->unfragmented = traits->sizes_are_pairwise && args->memory == TUTTI_MEMORY_HOST;

    size_t longest = max_size(args->src.count, args->dst.count);
    if (traits->is_vector && plan->blocks > 1)
        longest = round_up(divide_up(longest, (size_t)plan->blocks), spec.granule);
    size_t max_bytes =
        layout_slice_bytes(&transport->link, plan->collective, plan->blocks, plan->radix);
    max_bytes =
        layout_deep_slice_bytes(max_bytes, plan->depth, plan->blocks, longest * spec.wire.size);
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

static size_t input_copy_bytes(const layout_t *layout)
{
    if (!input_copy_keeps_offsets(layout))
        return (size_t)layout->plan->blocks * layout_room(layout, PLAN_INPUT);
    const tutti_buffer_t *src = &layout->args->src;
    size_t extent = 0;
    for (int block = 0; block < layout->plan->blocks; block++)
        if (src->counts[block] > 0)
            extent = max_size(extent, src->offsets[block] + src->counts[block]);
    return extent * layout->wire_size;
}

fragment_bytes_t layout_fragment_bytes(const layout_t *layout)
{
    const plan_t *plan = layout->plan;
    size_t slots = (size_t)plan->slots + (layout->args->op == TUTTI_CUSTOM);
    fragment_bytes_t bytes = {.scratch = slots * layout_room(layout, PLAN_SCRATCH)};
    if (layout->copies_input)
        bytes.input_copy = input_copy_bytes(layout);
    if (layout->private_output)
        bytes.private_output = (size_t)plan->blocks * layout_room(layout, PLAN_OUTPUT);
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
        if (layout->compresses && blocks > 1)
            fragment->block_length = round_up(fragment->block_length, COMPRESSION_BLOCK);
    }
    block_view_t *views = fragment->views;
    views[PLAN_INPUT] = user_view(layout, fragment, &args->src, start);
    views[PLAN_OUTPUT] = user_view(layout, fragment, &args->dst, start);
    views[PLAN_SCRATCH] =
        (block_view_t){fragment->scratch, .stride = layout_room(layout, PLAN_SCRATCH)};
    if (layout->private_output) {
        fragment->original_output = views[PLAN_OUTPUT];
        views[PLAN_OUTPUT] =
            (block_view_t){fragment->private_output, .stride = layout_room(layout, PLAN_OUTPUT)};
    }
    if (!layout->copies_input)
        return;
    fragment->original_input = views[PLAN_INPUT];
    if (input_copy_keeps_offsets(layout))
        views[PLAN_INPUT].base = fragment->input_copy;
    else
        views[PLAN_INPUT] =
            (block_view_t){fragment->input_copy, .stride = layout_room(layout, PLAN_INPUT)};
}
