/* The executor table: copies, reductions and events on a CUDA stream. */
#include "memory/cuda/memory.h"
#include "utils/cuda/table.h"
#include "utils/types.h"

static const char *copy(void *to, const void *from, size_t bytes, void *stream)
{
    return cuda_problem(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

/* The table travels as the kernel's argument, which limits its size. */
static const char *reduce(const tutti_local_reduce_t *work, void *stream)
{
    uint64_t room[CUDA_INLINE_TABLE / sizeof(uint64_t)];
    if (work->from_accumulators || work->to_accumulators)
        return "the CUDA executor cannot read or write accumulators";
    if (table_bytes(1, 2 * (size_t)work->source_count + (size_t)work->output_count) > sizeof(room))
        return "there are too many inputs and outputs for one CUDA reduction";
    size_t bytes = work->count * type_infos[work->type].size;
    table_builder_t builder = table_begin(room, sizeof(room));
    table_reduce(&builder, bytes, work->divisor ? work->divisor : 1, work->sources,
                 work->op == TUTTI_SCALED_SUM ? work->scales : NULL, work->source_count,
                 work->outputs, work->output_count);
    cuda_launch_t launch = {.type = work->type,
                            .op = work->op,
                            .blocks = table_blocks(bytes, INT32_MAX),
                            .table = builder.table,
                            .final = true};
    return cuda_problem(cuda_launch_kernel(&launch, stream));
}

static const char *record(void *stream, void **event)
{
    cudaError_t error = cudaSuccess;
    if (!*event)
        error = cudaEventCreateWithFlags((cudaEvent_t *)event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaEventRecord(*event, stream);
    return cuda_problem(error);
}

static const char *query(void *event, bool *reached)
{
    cudaError_t error = cudaEventQuery(event);
    *reached = error == cudaSuccess;
    return error == cudaErrorNotReady ? NULL : cuda_problem(error);
}

static void destroy_event(void *event)
{
    if (event)
        cudaEventDestroy(event);
}

static const char *enter(const void *address, int *device)
{
    if (*device < 0)
        *device = cuda_device_of(address);
    return cuda_enter(*device);
}

const tutti_executor_ops_t cuda_executor = {
    .copy = copy,
    .reduce = reduce,
    .record = record,
    .query = query,
    .destroy_event = destroy_event,
    .enter = enter,
    .leave = cuda_leave,
};
