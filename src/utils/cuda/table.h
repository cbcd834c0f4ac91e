/* Builds the tables of work items that the kernel works through. */
#ifndef UTILS_CUDA_TABLE_H
#define UTILS_CUDA_TABLE_H

#include "tutti_team_lib.h"
#include "utils/cuda/kernels/work.h"

typedef struct {
    cuda_table_t *table;
    size_t capacity; /* in bytes; every addition asserts that it fits */
} table_builder_t;

/* The capacity for that many work items with that many addresses and scales in all. */
size_t table_bytes(size_t items, size_t words);
size_t table_bytes_for(const tutti_local_reduce_t *reduce);

/* Starts an empty table in that memory. */
table_builder_t table_begin(void *memory, size_t capacity);

/* Whether the tree order can give other bits than the serial one, whose kernels are simpler. */
bool tree_differs(tutti_type_t type, tutti_op_t op, int source_count);

/* The kernel must be launched with its type and op. An empty work item is left out. */
void table_add(table_builder_t *builder, const tutti_local_reduce_t *reduce);
void table_copy_to_each(table_builder_t *builder, void *const *outputs, int output_count,
                        const void *from, size_t bytes);
void table_copy(table_builder_t *builder, void *to, const void *from, size_t bytes);
/* Adds another table's work items from byte `at` on: one, and as many more as fit. Returns where it
 * stopped. */
size_t table_take_items(table_builder_t *builder, const cuda_table_t *from, size_t at);

/* How many blocks to launch for that much work. */
unsigned table_blocks(size_t bytes, unsigned max_blocks);

#endif
