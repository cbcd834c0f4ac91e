/* What each collective comes to, for a kernel that can reach every rank's buffers. */
#include "team_lib/cuda/cuda.h"

/* Reduces `bytes` at that place in the inputs of the first `count` ranks into all->outputs. */
static void add_reduction(table_builder_t *table, const tutti_args_t *args, const buffers_t *all,
                          int count, size_t at, size_t bytes, int output_count)
{
    if (bytes == 0)
        return;
    for (int rank = 0; rank < count; rank++)
        all->sources[rank] = all->src[rank] + at;
    table_reduce(table, bytes, count, all->sources,
                 args->op == TUTTI_SCALED_SUM ? all->scales : NULL, count, all->outputs,
                 output_count);
}

static void add_reductions(table_builder_t *table, const tutti_args_t *args, const buffers_t *all)
{
    if (args->collective == TUTTI_ALLREDUCE) {
        for (int rank = 0; rank < all->count; rank++)
            all->outputs[rank] = all->dst[rank];
        add_reduction(table, args, all, all->count, 0, args->bytes, all->count);
        return;
    }
    for (int rank = 0; rank < all->count; rank++) {
        if (!all->dst[rank])
            continue;
        int count = collective_contributors(args->collective, rank, all->count);
        size_t at = tutti_block_offset(&args->src, rank) * args->element_size;
        size_t bytes = tutti_block_count(&args->src, rank) * args->element_size;
        all->outputs[0] = all->dst[rank];
        add_reduction(table, args, all, count, at, bytes, 1);
    }
}

/* A block that goes to many ranks is read once. */
static void add_copies_from(table_builder_t *table, const tutti_args_t *args, const buffers_t *all,
                            int writer)
{
    size_t bytes = tutti_block_count(&args->dst, writer);
    const void *from = all->src[writer];
    if (!from)
        return;
    int count = 0;
    for (int rank = 0; rank < all->count; rank++) {
        if (!all->dst[rank])
            continue;
        char *to = all->dst[rank] + (args->dst.counts ? all->dst_offsets[rank][writer]
                                                      : tutti_block_offset(&args->dst, writer));
        if (args->src.per_rank)
            table_copy(table, to, all->src[writer] + (size_t)rank * bytes, bytes);
        else if (to != from)
            all->outputs[count++] = to;
    }
    table_reduce(table, bytes, 0, &from, NULL, 1, all->outputs, count);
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
