#include "utils/cuda/table.h"

#include <string.h>

#include "utils/basics.h"

enum { VECTOR_BYTES = 16 };

size_t table_bytes(size_t tasks, size_t words)
{
    return round_up(sizeof(cuda_table_t) + tasks * sizeof(cuda_task_t) + words * sizeof(uint64_t),
                    VECTOR_BYTES);
}

static void append(cuda_table_t *table, const void *data, size_t bytes)
{
    memcpy((char *)table + table->bytes, data, bytes);
    table->bytes += (uint32_t)bytes;
}

void table_begin(cuda_table_t *table)
{
    *table = (cuda_table_t){.bytes = sizeof(*table)};
}

void table_meet(cuda_table_t *table, int rank, int peers, void *const *flags, uint64_t token)
{
    table->rank = (uint32_t)rank;
    table->peers = (uint32_t)peers;
    table->token = token;
    append(table, flags, (size_t)peers * sizeof(void *));
}

void table_reduce(cuda_table_t *table, size_t bytes, int divisor, const void *const *sources,
                  const double *scales, int source_count, void *const *outputs, int output_count)
{
    if (bytes == 0 || source_count == 0 || output_count == 0)
        return;
    uintptr_t addresses = 0;
    for (int i = 0; i < source_count + output_count; i++)
        addresses |= (uintptr_t)(i < source_count ? sources[i] : outputs[i - source_count]);
    cuda_task_t task = {bytes,
                        (uint16_t)source_count,
                        (uint16_t)output_count,
                        (uint16_t)(scales ? source_count : 0),
                        addresses % VECTOR_BYTES == 0,
                        divisor};
    append(table, &task, sizeof(task));
    append(table, sources, (size_t)source_count * sizeof(void *));
    append(table, outputs, (size_t)output_count * sizeof(void *));
    if (scales)
        append(table, scales, (size_t)source_count * sizeof(double));
    table->task_count++;
}

void table_copy(cuda_table_t *table, void *to, const void *from, size_t bytes)
{
    table_reduce(table, to == from ? 0 : bytes, 0, &from, NULL, 1, &to, 1);
}

unsigned table_blocks(size_t bytes, unsigned most)
{
    return (unsigned)min_size(max_size(divide_up(bytes, CUDA_TILE_BYTES), 1), most);
}
