/* Writes the tables that the kernel works through. */
#ifndef UTILS_CUDA_TABLE_H
#define UTILS_CUDA_TABLE_H

#include "utils/cuda/kernels/tasks.h"

/* Room for that many tasks with that many addresses and scales in all, flags included. */
size_t table_bytes(size_t tasks, size_t words);

void table_begin(cuda_table_t *table);
/* Before any task: the kernel meets those of these ranks. */
void table_meet(cuda_table_t *table, int rank, int peers, void *const *flags, uint64_t token);

/* A divisor of 0 makes it a copy. `scales` may be NULL. An empty task is left out. */
void table_reduce(cuda_table_t *table, size_t bytes, int divisor, const void *const *sources,
                  const double *scales, int source_count, void *const *outputs, int output_count);
void table_copy(cuda_table_t *table, void *to, const void *from, size_t bytes);

/* How many blocks to launch for that much work. */
unsigned table_blocks(size_t bytes, unsigned most);

#endif
