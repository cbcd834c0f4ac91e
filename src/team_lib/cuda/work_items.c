/* What each collective comes to, for a kernel that can reach every rank's buffers. */
#include "team_lib/cuda/cuda.h"

static char *address_of(const tutti_args_t *args, const tutti_buffer_t *buffer, int block)
{
    return buffer->base + tutti_block_offset(buffer, block) * args->element_size;
}

/* Reduces that block of the inputs of the first `count` ranks into all->outputs. */
static void add_reduction(table_builder_t *table, const tutti_args_t *args, const buffers_t *all,
                          int count, int block, int output_count)
{
    const tutti_local_reduce_t reduce = {.type = args->type,
                                         .op = args->op,
                                         .divisor = count,
                                         .source_count = count,
                                         .output_count = output_count,
                                         .sources = all->sources,
                                         .outputs = all->outputs,
                                         .scales = all->scales,
                                         .count = tutti_block_count(&args->src, block),
                                         .as_tree = args->order == TUTTI_ORDER_TREE};
    if (reduce.count == 0)
        return;
    for (int rank = 0; rank < count; rank++)
        all->sources[rank] = address_of(args, &all->src[rank], block);
    table_add(table, &reduce);
}

static void add_reductions(table_builder_t *table, const tutti_args_t *args, const buffers_t *all)
{
    if (args->collective == TUTTI_ALLREDUCE) {
        for (int rank = 0; rank < all->count; rank++)
            all->outputs[rank] = all->dst[rank].base;
        add_reduction(table, args, all, all->count, 0, all->count);
        return;
    }
    for (int rank = 0; rank < all->count; rank++) {
        if (!all->dst[rank].base)
            continue;
        all->outputs[0] = all->dst[rank].base;
        add_reduction(table, args, all, collective_contributors(args->collective, rank, all->count),
                      rank, 1);
    }
}

/* A block that goes to many ranks is read once. */
static void add_copies_from(table_builder_t *table, const tutti_args_t *args, const buffers_t *all,
                            int writer)
{
    size_t bytes = tutti_block_count(&args->dst, writer);
    const void *from = all->src[writer].base;
    if (!from || bytes == 0)
        return;
    int count = 0;
    for (int rank = 0; rank < all->count; rank++) {
        if (!all->dst[rank].base)
            continue;
        char *to = address_of(args, &all->dst[rank], writer);
        if (args->src.per_rank)
            table_copy(table, to, address_of(args, &all->src[writer], rank), bytes);
        else if (to != from)
            all->outputs[count++] = to;
    }
    table_copy_to_each(table, all->outputs, count, from, bytes);
}

void work_add_results(table_builder_t *table, const tutti_args_t *args, const buffers_t *all)
{
    if (traits_of(args)->reduces) {
        add_reductions(table, args, all);
        return;
    }
    ASSERT(args->element_size == 1);
    for (int writer = 0; writer < all->count; writer++)
        add_copies_from(table, args, all, writer);
}
