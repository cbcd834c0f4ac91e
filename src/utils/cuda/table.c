#include "utils/cuda/table.h"

#include <string.h>

#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/types.h"

enum { VECTOR_BYTES = 16 };

size_t table_bytes(size_t items, size_t words)
{
    return round_up(sizeof(cuda_table_t) + items * sizeof(cuda_work_item_t) +
                        words * sizeof(uint64_t),
                    VECTOR_BYTES);
}

static void append(table_builder_t *builder, const void *data, size_t bytes)
{
    cuda_table_t *table = builder->table;
    ASSERT(table->bytes + bytes <= builder->capacity);
    memcpy((char *)table + table->bytes, data, bytes);
    table->bytes += (uint32_t)bytes;
}

table_builder_t table_begin(void *memory, size_t capacity)
{
    table_builder_t builder = {memory, capacity};
    ASSERT(capacity >= sizeof(cuda_table_t));
    *builder.table = (cuda_table_t){.bytes = sizeof(cuda_table_t)};
    return builder;
}

/* Completes the work item, and adds it. */
static void add_item(table_builder_t *builder, cuda_work_item_t item, const void *const *sources,
                     const void *scales, void *const *outputs)
{
    if (item.bytes == 0 || item.source_count == 0 || item.output_count == 0)
        return;
    ASSERT(item.divisor != 0 || item.source_count == 1);
    ASSERT(builder->table->item_count == 0 ||
           cuda_is_unusual(&item) == cuda_is_unusual((cuda_work_item_t *)(builder->table + 1)));
    uintptr_t addresses = 0;
    for (uint32_t i = 0; i < item.source_count; i++)
        addresses |= (uintptr_t)sources[i];
    for (uint32_t i = 0; i < item.output_count; i++)
        addresses |= (uintptr_t)outputs[i];
    item.aligned = addresses % VECTOR_BYTES == 0;
    append(builder, &item, sizeof(item));
    append(builder, sources, item.source_count * sizeof(void *));
    append(builder, outputs, item.output_count * sizeof(void *));
    if (item.scales)
        append(builder, scales, item.source_count * sizeof(uint64_t));
    builder->table->item_count++;
}

bool tree_differs(tutti_type_t type, tutti_op_t op, int source_count)
{
    bool rounds = !type_is_integer(type) && type != TUTTI_BOOL;
    return rounds && op != TUTTI_MIN && op != TUTTI_MAX && source_count > 3;
}

size_t table_bytes_for(const tutti_local_reduce_t *reduce)
{
    size_t per_source = reduce->op == TUTTI_SCALED_SUM ? 2 : 1;
    return table_bytes(1, per_source * (size_t)reduce->source_count + (size_t)reduce->output_count);
}

void table_add(table_builder_t *builder, const tutti_local_reduce_t *reduce)
{
    size_t size = type_infos[reduce->type].size;
    bool widens = reduce->compression || type_accumulator_size(reduce->type, reduce->op) != size;
    bool divides = op_divides(reduce->op) && !reduce->to_accumulators;
    bool scales = reduce->op == TUTTI_SCALED_SUM && !reduce->from_accumulators;
    cuda_work_item_t item = {.bytes = reduce->count * size,
                             .source_count = (uint32_t)reduce->source_count,
                             .output_count = (uint32_t)reduce->output_count,
                             .divisor = divides ? max_int(reduce->divisor, 1) : 1,
                             .compression = (uint8_t)reduce->compression,
                             .wide_sources = widens && reduce->from_accumulators,
                             .wide_outputs = widens && reduce->to_accumulators};
    item.as_tree = reduce->as_tree && tree_differs(reduce->type, reduce->op, reduce->source_count);
    ASSERT(!item.compression || (item.output_count == 1 && !item.as_tree));
    ASSERT(!item.compression || item.wide_sources || (item.wide_outputs && item.source_count == 1));
    if (scales && reduce->device_scale) {
        ASSERT(reduce->source_count == 1);
        item.scales = CUDA_SCALE_ADDRESSES;
        add_item(builder, item, reduce->sources, &reduce->device_scale, reduce->outputs);
        return;
    }
    item.scales = scales ? CUDA_SCALES : CUDA_NO_SCALES;
    add_item(builder, item, reduce->sources, reduce->scales, reduce->outputs);
}

void table_copy_to_each(table_builder_t *builder, void *const *outputs, int output_count,
                        const void *from, size_t bytes)
{
    cuda_work_item_t item = {
        .bytes = bytes, .source_count = 1, .output_count = (uint32_t)output_count};
    add_item(builder, item, &from, NULL, outputs);
}

void table_copy(table_builder_t *builder, void *to, const void *from, size_t bytes)
{
    if (to != from)
        table_copy_to_each(builder, &to, 1, from, bytes);
}

size_t table_take_items(table_builder_t *builder, const cuda_table_t *from, size_t at)
{
    while (at < from->bytes) {
        cuda_work_item_t item;
        memcpy(&item, (const char *)from + at, sizeof(item));
        size_t words = (size_t)item.source_count * (item.scales ? 2 : 1) + item.output_count;
        size_t bytes = sizeof(item) + words * sizeof(uint64_t);
        if (builder->table->item_count > 0 && builder->table->bytes + bytes > builder->capacity)
            break;
        append(builder, (const char *)from + at, bytes);
        builder->table->item_count++;
        at += bytes;
    }
    return at;
}

unsigned table_blocks(size_t bytes, unsigned max_blocks)
{
    return (unsigned)min_size(max_size(divide_up(bytes, CUDA_TILE_BYTES), 1), max_blocks);
}
