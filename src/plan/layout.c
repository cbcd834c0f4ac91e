#include "plan/layout.h"

#include "utils/assertion.h"

/* A fragment, times half the radix, stays within this. Its scratch is a small multiple of it. */
#define FRAGMENT_BYTES (4 * MIB)

enum { MIN_SLICE_BYTES = 16 };

size_t layout_slice_bytes(const tutti_link_t *link, int blocks, int radix)
{
    size_t share = FRAGMENT_BYTES / (size_t)blocks / (size_t)(radix > 2 ? radix / 2 : 1);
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
    layout->copies_input = spec.converts_input || args->needs_input_copy;
    layout->private_output =
        traits->reduces && traits->to_root && plan->rank != plan->root && plan->blocks > 1;
    /* A transport cuts host memory by itself. Other memory has to fit into bounce buffers. */
    layout->unfragmented = traits->sizes_are_pairwise && args->memory == TUTTI_MEMORY_HOST;

    size_t longest = max_size(args->src.count, args->dst.count);
    if (traits->is_vector)
        longest = divide_up(longest, (size_t)plan->blocks);
    size_t max_bytes = layout_slice_bytes(&transport->link, plan->blocks, plan->radix);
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

span_t layout_user_span(const layout_t *layout, const tutti_buffer_t *buffer, size_t fragment,
                        int block)
{
    const tutti_args_t *args = layout->args;
    size_t slice = layout->fragments.slice;
    size_t start = fragment * slice;
    size_t count;
    if (traits_of(args)->is_vector) {
        /* A fragment is a stretch of the vector, and is divided into blocks in its turn. */
        size_t blocks = (size_t)layout->plan->blocks;
        size_t length = window_length(args->src.count, start * blocks, slice * blocks);
        size_t each = blocks == 1 ? length : divide_up(length, blocks);
        count = window_length(length, (size_t)block * each, each);
        start = start * blocks + (size_t)block * each;
    } else {
        count = window_length(tutti_block_count(buffer, block), start, slice);
        start += tutti_block_offset(buffer, block);
    }
    if (count == 0 || !buffer->base)
        return (span_t){NULL, count};
    return (span_t){buffer->base + start * args->element_size, count};
}

span_t layout_locate(const layout_t *layout, const fragment_t *fragment, const place_t *place,
                     int i)
{
    const tutti_args_t *args = layout->args;
    int block = place->block + i;
    if (block >= layout->plan->blocks)
        block -= layout->plan->blocks;
    ASSERT(block < layout->plan->blocks);
    /* A block of the scratch is as long as that of whichever buffer has one for each rank. */
    bool like_dst =
        place->buffer == PLAN_OUTPUT || (place->buffer == PLAN_SCRATCH && args->dst.per_rank);
    span_t span =
        layout_user_span(layout, like_dst ? &args->dst : &args->src, fragment->index, block);
    if (span.count == 0)
        return span;
    size_t slice = layout->fragments.slice;
    if (place->buffer == PLAN_SCRATCH) {
        ASSERT(place->slot + i < layout->plan->slots);
        span.address = fragment->scratch + (size_t)(place->slot + i) * slice * layout->wire_size;
    } else if (place->buffer == PLAN_OUTPUT && layout->private_output) {
        span.address = fragment->private_output + (size_t)block * slice * args->element_size;
    } else if (place->buffer == PLAN_INPUT && layout->copies_input) {
        size_t offset =
            input_copy_keeps_offsets(layout) ? args->src.offsets[block] : (size_t)block * slice;
        span.address = fragment->input_copy + offset * layout->wire_size;
    }
    return span;
}

char *layout_spare_slot(const layout_t *layout, const fragment_t *fragment)
{
    ASSERT(layout->args->op == TUTTI_CUSTOM);
    return fragment->scratch +
           (size_t)layout->plan->slots * layout->fragments.slice * layout->wire_size;
}
