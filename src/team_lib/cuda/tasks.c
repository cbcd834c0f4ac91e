/* What each collective comes to, for a kernel that can reach every rank's buffers. */
#include "coll/traits.h"
#include "team_lib/cuda/cuda.h"

void tasks_reduce(cuda_table_t *table, const tutti_args_t *call, const buffers_t *all, int count,
                  size_t at, size_t bytes, int divisor, int output_count)
{
    for (int rank = 0; bytes && rank < count; rank++)
        all->sources[rank] = all->src[rank] + at;
    table_reduce(table, bytes, divisor, all->sources,
                 call->op == TUTTI_SCALED_SUM ? all->scales : NULL, count, all->outputs,
                 output_count);
}

static void add_reductions(cuda_table_t *table, const tutti_args_t *call, const buffers_t *all,
                           int first, int end)
{
    if (call->collective == TUTTI_ALLREDUCE) {
        for (int rank = first; rank < end; rank++)
            all->outputs[rank - first] = all->dst[rank];
        tasks_reduce(table, call, all, all->count, 0, call->bytes, all->count, end - first);
        return;
    }
    for (int rank = first; rank < end; rank++) {
        int count = collective_contributors(call->collective, rank, all->count);
        size_t bytes =
            all->dst[rank] ? tutti_block_count(&call->src, rank) * call->element_size : 0;
        all->outputs[0] = all->dst[rank];
        tasks_reduce(table, call, all, count,
                     tutti_block_offset(&call->src, rank) * call->element_size, bytes, count, 1);
    }
}

/* A block that goes to many ranks is read once. */
static void add_copies_from(cuda_table_t *table, const tutti_args_t *call, const buffers_t *all,
                            int writer, int first, int end)
{
    size_t bytes = tutti_block_count(&call->dst, writer);
    const void *from = all->src[writer];
    int count = 0;
    for (int rank = first; from && rank < end; rank++) {
        if (!all->dst[rank])
            continue;
        char *to = all->dst[rank] + (call->dst.counts ? all->dst_offsets[rank][writer]
                                                      : tutti_block_offset(&call->dst, writer));
        if (call->src.per_rank)
            table_copy(table, to, all->src[writer] + (size_t)rank * bytes, bytes);
        else if (to != from)
            all->outputs[count++] = to;
    }
    table_reduce(table, bytes, 0, &from, NULL, 1, all->outputs, count);
}

void tasks_for_results(cuda_table_t *table, const tutti_args_t *call, const buffers_t *all,
                       int first, int end)
{
    if (call->op)
        add_reductions(table, call, all, first, end);
    for (int writer = 0; !call->op && writer < all->count; writer++)
        add_copies_from(table, call, all, writer, first, end);
}
