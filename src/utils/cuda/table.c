#include "utils/cuda/table.h"

#include <string.h>

#include "utils/assertion.h"
#include "utils/basics.h"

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

void table_add_barriers(table_builder_t *builder, int rank, int peers, void *const *flags,
                        uint64_t token)
{
    cuda_table_t *table = builder->table;
    ASSERT(table->bytes == sizeof(*table));
    ASSERT(rank < peers && peers <= CUDA_MAX_FLAG_RANKS);
    table->rank = (uint32_t)rank;
    table->peers = (uint32_t)peers;
    table->token = token;
    append(builder, flags, (size_t)peers * sizeof(void *));
}

void table_reduce(table_builder_t *builder, size_t bytes, int divisor, const void *const *sources,
                  const double *scales, int source_count, void *const *outputs, int output_count)
{
    if (bytes == 0 || source_count == 0 || output_count == 0)
        return;
    ASSERT(divisor != 0 || source_count == 1);
    uintptr_t addresses = 0;
    for (int i = 0; i < source_count; i++)
        addresses |= (uintptr_t)sources[i];
    for (int i = 0; i < output_count; i++)
        addresses |= (uintptr_t)outputs[i];
    cuda_work_item_t item = {.bytes = bytes,
                             .source_count = (uint16_t)source_count,
                             .output_count = (uint16_t)output_count,
                             .scale_count = (uint16_t)(scales ? source_count : 0),
                             .aligned = addresses % VECTOR_BYTES == 0,
                             .divisor = divisor};
    append(builder, &item, sizeof(item));
    append(builder, sources, (size_t)source_count * sizeof(void *));
    append(builder, outputs, (size_t)output_count * sizeof(void *));
    if (scales)
        append(builder, scales, (size_t)source_count * sizeof(double));
    builder->table->item_count++;
}

void table_copy(table_builder_t *builder, void *to, const void *from, size_t bytes)
{
    if (to != from)
        table_reduce(builder, bytes, 0, &from, NULL, 1, &to, 1);
}

unsigned table_blocks(size_t bytes, unsigned max_blocks)
{
    return (unsigned)min_size(max_size(divide_up(bytes, CUDA_TILE_BYTES), 1), max_blocks);
}
