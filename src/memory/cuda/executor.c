/* The executor table: copies, reductions and events on a CUDA stream. */
#include <stdlib.h>

#include "memory/cuda/memory.h"
#include "utils/cuda/table.h"
#include "utils/types.h"

static const char *copy(void *to, const void *from, size_t bytes, void *stream)
{
    return cuda_problem(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

static const char *reduce(const tutti_local_reduce_t *work, void *stream)
{
    uint64_t room[CUDA_INLINE_TABLE / sizeof(uint64_t)];
    size_t capacity = table_bytes_for(work);
    void *memory = capacity <= sizeof(room) ? room : malloc(capacity);
    if (!memory)
        return "out of memory";
    table_builder_t builder = table_begin(memory, capacity);
    table_add(&builder, work);
    size_t bytes = work->count * type_infos[work->type].size;
    cuda_launch_t launch = {work->type, work->op, table_blocks(bytes, INT32_MAX), .table = memory};
    const char *problem = cuda_problem(cuda_launch_by_value(&launch, stream));
    if (memory != room)
        free(memory);
    return problem;
}

static const char *load(void)
{
    return cuda_problem(cuda_load_kernel());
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
    .load = load,
};
