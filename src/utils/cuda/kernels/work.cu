/* One kernel for every type and op: how it gets its tables, and how it is launched. */
#include "utils/cuda/kernels/work.h"

#include <cstring>

#include "utils/cuda/kernels/work_items.cuh"

namespace
{

static_assert(THREADS * VECTOR_BYTES >= CUDA_INLINE_TABLE, "a thread copies one vector of it");

struct TablePiece {
    uint4 vectors[CUDA_INLINE_TABLE / VECTOR_BYTES];
};

struct Arguments {
    uint4 *table; /* or nullptr for `copy` */
    const volatile uint32_t *released;
    uint32_t table_bytes;
    tutti_type_t type;
    tutti_op_t op;
    TablePiece copy;
};

/* ---- Fetching a table ---- */

/* Reads across the bus take turns at over a microsecond each, so one block fetches for all. */
__device__ void fetch(void *to, const void *from, size_t bytes)
{
    for (size_t i = threadIdx.x; i * VECTOR_BYTES < bytes; i += THREADS)
        static_cast<uint4 *>(to)[i] = __ldcv(static_cast<const uint4 *>(from) + i);
}

/* The table of a released call may be half written, so its copy is emptied. */
__global__ void __launch_bounds__(THREADS) fetch_table(cuda_launch_t call)
{
    const volatile uint32_t *released = call.released;
    bool empties = threadIdx.x == THREADS - 1 && *released;
    fetch(call.device_table, call.table, call.table_bytes);
    if (__syncthreads_or(empties) && threadIdx.x == 0)
        *static_cast<uint4 *>(call.device_table) = uint4{};
}

struct Store {
    uint4 *to;
    TablePiece piece;
};

__global__ void __launch_bounds__(THREADS) store_piece(const __grid_constant__ Store arguments)
{
    if (threadIdx.x * VECTOR_BYTES < sizeof(TablePiece))
        arguments.to[threadIdx.x] = arguments.piece.vectors[threadIdx.x];
}

/* A short table is read from shared memory, once share_table has put it there. */
__device__ cuda_table_t *find_table(const Arguments &arguments)
{
    __shared__ uint4 shared[CUDA_INLINE_TABLE / VECTOR_BYTES];
    return reinterpret_cast<cuda_table_t *>(
        arguments.table_bytes > CUDA_INLINE_TABLE ? arguments.table : shared);
}

__device__ void share_table(const Arguments &arguments)
{
    uint4 *shared = reinterpret_cast<uint4 *>(find_table(arguments));
    if (shared != arguments.table && threadIdx.x * VECTOR_BYTES < arguments.table_bytes)
        shared[threadIdx.x] =
            arguments.table ? arguments.table[threadIdx.x] : arguments.copy.vectors[threadIdx.x];
    __syncthreads();
}

/* ---- A relay ---- */

__device__ void await_count(const volatile unsigned long long *counter, uint64_t count)
{
    while (*counter < count)
        pause();
    __threadfence_system();
}

/* Block 0, once all blocks have finished `count` entries: reports that, and fetches the next. */
__device__ void fetch_entry(cuda_relay_table_t *relay, uint64_t count,
                            const volatile uint32_t *released)
{
    volatile cuda_ring_t *ring = relay->table.ring;
    uint64_t number = relay->first + count;
    bool gives_up = false;
    if (threadIdx.x == 0) {
        await_count(&relay->finished, count * gridDim.x);
        ring->done = number;
        for (bool is_posted = false; !is_posted && !gives_up; pause()) {
            is_posted = ring->posted > number;
            gives_up = *released;
        }
        __threadfence_system();
    }
    __syncthreads();
    const char *entries = reinterpret_cast<const char *>(relay->table.ring + 1);
    fetch(&relay->entry, entries + number % CUDA_RING_ENTRIES * relay->entry_bytes,
          relay->entry_bytes);
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    if (gives_up || relay->entry.ends) {
        relay->entry.ends = true;
        ring->has_ended = true;
    }
    __threadfence();
    atomicAdd(&relay->fetched, 1ULL);
}

/* Waits for the entry after those that the block has `taken`, and has finished. */
__device__ __noinline__ void await_entry(cuda_relay_table_t *relay, uint32_t &taken,
                                         const volatile uint32_t *released)
{
    __syncthreads();
    uint64_t count = taken;
    if (threadIdx.x == 0 && count > 0) {
        __threadfence_system();
        atomicAdd(&relay->finished, 1ULL);
    }
    if (blockIdx.x == 0)
        fetch_entry(relay, count, released);
    if (threadIdx.x == 0)
        await_count(&relay->fetched, count + 1);
    __syncthreads();
    if (threadIdx.x == 0)
        taken++;
}

/* One loop serves a relay and a plain table, so that nvcc compiles do_table once. */
__global__ void __launch_bounds__(THREADS, 2) do_work(const __grid_constant__ Arguments arguments)
{
    __shared__ uint32_t entries_taken; /* the work needs every register */
    if (threadIdx.x == 0)
        entries_taken = 0;
    share_table(arguments);
    do {
        const cuda_table_t *table = find_table(arguments);
        tutti_type_t type = arguments.type;
        tutti_op_t op = arguments.op;
        if (table->ring) {
            cuda_relay_table_t *relay = reinterpret_cast<cuda_relay_table_t *>(arguments.table);
            await_entry(relay, entries_taken, arguments.released);
            if (relay->entry.ends)
                return;
            table = &relay->entry.table;
            type = relay->entry.type;
            op = relay->entry.op;
        }
        do_table(table, type, op);
    } while (find_table(arguments)->ring);
}

/* ---- Launching ---- */

/* With the table's copy on the device, or without one if the table is to travel as an argument. */
cudaError_t launch_work(const cuda_launch_t &call, void *on_device, cudaStream_t stream)
{
    Arguments arguments;
    arguments.table = static_cast<uint4 *>(on_device);
    arguments.released = call.released;
    arguments.table_bytes = call.table_bytes;
    arguments.type = call.type;
    arguments.op = call.op;
    if (!on_device)
        memcpy(&arguments.copy, call.table, call.table_bytes);
    return launch(do_work, call.blocks, THREADS, arguments, stream);
}

cudaError_t store_in_pieces(char *to, const cuda_table_t *table, cudaStream_t stream)
{
    cudaError_t error = cudaSuccess;
    for (size_t at = 0; at < table->bytes && error == cudaSuccess; at += sizeof(TablePiece)) {
        Store arguments = {reinterpret_cast<uint4 *>(to + at), {}};
        size_t left = table->bytes - at;
        memcpy(&arguments.piece, reinterpret_cast<const char *>(table) + at,
               left < sizeof(TablePiece) ? left : sizeof(TablePiece));
        error = launch(store_piece, 1, THREADS, arguments, stream);
    }
    return error;
}

template <typename Kernel> cudaError_t load_kernel(Kernel kernel)
{
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(kernel));
}

} // namespace

cudaError_t cuda_load_kernel(void)
{
    cudaError_t error = load_kernel(do_work);
    if (error == cudaSuccess)
        error = load_kernel(fetch_table);
    return error == cudaSuccess ? load_kernel(store_piece) : error;
}

cudaError_t cuda_launch_kernel(const cuda_launch_t *given, cudaStream_t stream)
{
    cuda_launch_t call = *given;
    if (call.final)
        call.table_bytes = call.table->bytes;
    if (call.final && call.table_bytes <= CUDA_INLINE_TABLE)
        return launch_work(call, nullptr, stream);
    cudaError_t error = launch(fetch_table, 1, THREADS, call, stream);
    return error == cudaSuccess ? launch_work(call, call.device_table, stream) : error;
}

cudaError_t cuda_launch_by_value(const cuda_launch_t *given, cudaStream_t stream)
{
    cuda_launch_t call = *given;
    call.table_bytes = call.table->bytes;
    if (call.table_bytes <= CUDA_INLINE_TABLE)
        return launch_work(call, nullptr, stream);
    void *on_device;
    cudaError_t error = cudaMallocAsync(&on_device, call.table_bytes + sizeof(TablePiece), stream);
    if (error != cudaSuccess)
        return error;
    error = store_in_pieces(static_cast<char *>(on_device), call.table, stream);
    if (error == cudaSuccess)
        error = launch_work(call, on_device, stream);
    cudaError_t freed = cudaFreeAsync(on_device, stream);
    return error == cudaSuccess ? freed : error;
}
