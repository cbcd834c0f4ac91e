/* The executor table: copies, reductions and events, on a CUDA stream or a relay. */
#include <stdlib.h>

#include "memory/cuda/memory.h"
#include "memory/cuda/relay.h"
#include "utils/types.h"

/* For a relay, a side that is host memory must be pinned. */
static const char *copy(void *to, const void *from, size_t bytes, void *stream)
{
    relay_t *relay = relay_of_stream(stream);
    if (!relay)
        return cuda_problem(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    uint64_t room[CUDA_INLINE_TABLE / sizeof(uint64_t)];
    table_builder_t builder = table_begin(room, sizeof(room));
    table_copy(&builder, to, from, bytes);
    return relay_post(relay, TUTTI_UINT8, 0, builder.table);
}

static const char *submit(const tutti_local_reduce_t *work, const cuda_table_t *table, void *stream)
{
    relay_t *relay = relay_of_stream(stream);
    if (relay)
        return relay_post(relay, work->type, work->op, table);
    size_t bytes = work->count * type_infos[work->type].size;
    cuda_launch_t launch = {work->type, work->op, table_blocks(bytes, INT32_MAX), .table = table};
    return cuda_problem(cuda_launch_by_value(&launch, stream));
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
    const char *problem = submit(work, builder.table, stream);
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
    relay_t *relay = relay_of_stream(stream);
    if (relay)
        return relay_record(relay, event);
    cudaError_t error = cudaSuccess;
    if (!(*event = relay_unwrap(*event)))
        error = cudaEventCreateWithFlags((cudaEvent_t *)event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaEventRecord(*event, stream);
    return cuda_problem(error);
}

static const char *query(void *event, bool *reached)
{
    if (relay_owns_event(event)) {
        *reached = relay_query(event);
        return NULL;
    }
    return cuda_query_event(event, reached);
}

static void destroy_event(void *event)
{
    cudaEvent_t cuda_event = relay_unwrap(event);
    if (cuda_event)
        cudaEventDestroy(cuda_event);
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
