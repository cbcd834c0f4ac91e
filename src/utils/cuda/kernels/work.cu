/* One template for every type and op. A thread reduces 16 bytes of all sources in one pass, and
 * stores the result to every output. It loads before it stores, so an output may be a source. */
#include "utils/cuda/kernels/work.h"

#include <cstring>

#include "utils/cuda/kernels/device.cuh"
#include "utils/cuda/kernels/formats.cuh"

namespace
{

constexpr int THREADS = 32 * WARPS_PER_BLOCK;
constexpr int VECTOR_BYTES = 16;
constexpr int PER_THREAD = CUDA_TILE_BYTES / THREADS / VECTOR_BYTES;

struct Arguments {
    const uint4 *table; /* or nullptr for `copy` */
    const volatile uint32_t *released;
    uint32_t table_bytes;
    tutti_op_t op;
    bool complex;
    uint4 copy[CUDA_INLINE_TABLE / VECTOR_BYTES];
};

struct WorkItem : cuda_work_item_t {
    __device__ unsigned char *buffer(int index) const
    {
        return reinterpret_cast<unsigned char *const *>(this + 1)[index];
    }
    __device__ double scale(int source) const
    {
        return reinterpret_cast<const double *>(this + 1)[source_count + output_count + source];
    }
    __device__ const WorkItem *next() const
    {
        return reinterpret_cast<const WorkItem *>(reinterpret_cast<const uint64_t *>(this + 1) +
                                                  source_count + output_count + scale_count);
    }
};

template <typename Stored> union Vector {
    uint4 bits;
    Stored lanes[VECTOR_BYTES / sizeof(Stored)];
};

/* ---- Vectors at the end of a buffer, and at odd addresses ---- */

__device__ bool has_whole_words(const void *address, size_t bytes)
{
    return bytes == VECTOR_BYTES && reinterpret_cast<uintptr_t>(address) % 4 == 0;
}

__device__ __noinline__ uint4 load_anywhere(const unsigned char *from, size_t bytes)
{
    const unsigned *words = reinterpret_cast<const unsigned *>(from);
    if (has_whole_words(from, bytes))
        return make_uint4(words[0], words[1], words[2], words[3]);
    Vector<unsigned char> vector = {};
#pragma unroll
    for (size_t i = 0; i < VECTOR_BYTES; i++)
        vector.lanes[i] = i < bytes ? from[i] : 0;
    return vector.bits;
}

__device__ __noinline__ void store_anywhere(unsigned char *to, uint4 bits, size_t bytes)
{
    if (has_whole_words(to, bytes)) {
        Vector<unsigned> vector = {bits};
#pragma unroll
        for (int i = 0; i < 4; i++)
            reinterpret_cast<unsigned *>(to)[i] = vector.lanes[i];
        return;
    }
    Vector<unsigned char> vector = {bits};
#pragma unroll
    for (size_t i = 0; i < VECTOR_BYTES; i++)
        if (i < bytes)
            to[i] = vector.lanes[i];
}

/* ---- Reducing ---- */

template <typename Format> struct Accumulator {
    static constexpr int LANES = VECTOR_BYTES / sizeof(typename Format::Stored);
    typename Format::Value sums[LANES];

    __device__ void add(uint4 bits, bool first, tutti_op_t op, double scale, bool complex)
    {
        Vector<typename Format::Stored> packed = {bits};
        typename Format::Value next[LANES];
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            next[lane] = Format::prepare(op, Format::decode(packed.lanes[lane]), scale);
            sums[lane] = first ? next[lane] : sums[lane];
        }
        if (!first)
            Format::template combine<LANES>(op, sums, next, complex);
    }

    __device__ uint4 finish(tutti_op_t op, int divisor)
    {
        Vector<typename Format::Stored> result;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            result.lanes[lane] =
                Format::encode(op == TUTTI_AVG ? Format::divide(sums[lane], divisor) : sums[lane]);
        return result.bits;
    }
};

template <typename Format>
__device__ __noinline__ void do_vector(const WorkItem &item, size_t at, tutti_op_t op, bool complex)
{
    size_t bytes = item.bytes - at < VECTOR_BYTES ? item.bytes - at : VECTOR_BYTES;
    bool whole = item.aligned && bytes == VECTOR_BYTES;
    Accumulator<Format> accumulator;
    uint4 bits = {};
#pragma unroll 1
    for (int source = 0; source < item.source_count; source++) {
        const unsigned char *from = item.buffer(source) + at;
        bits = whole ? *reinterpret_cast<const uint4 *>(from) : load_anywhere(from, bytes);
        if (item.divisor)
            accumulator.add(bits, source == 0, op, item.scale_count ? item.scale(source) : 1,
                            complex);
    }
    bits = item.divisor ? accumulator.finish(op, static_cast<int>(item.divisor)) : bits;
    for (int output = 0; output < item.output_count; output++) {
        unsigned char *to = item.buffer(item.source_count + output) + at;
        if (whole)
            *reinterpret_cast<uint4 *>(to) = bits;
        else
            store_anywhere(to, bits, bytes);
    }
}

__device__ uint4 *vector_of(const WorkItem &item, int buffer, size_t at, int index)
{
    return reinterpret_cast<uint4 *>(item.buffer(buffer) + at) + index * THREADS;
}

/* The usual work, a copy or a sum of aligned buffers, with several loads in flight at once. */
template <typename Format> __device__ void do_whole_tile(const WorkItem &item, size_t at)
{
    uint4 bits[PER_THREAD];
    int count = item.source_count;
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        bits[i] = *vector_of(item, 0, at, i);
    if (count > 1) {
        uint4 next[PER_THREAD];
        Accumulator<Format> sums[PER_THREAD];
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            next[i] = *vector_of(item, 1, at, i);
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            sums[i].add(bits[i], true, TUTTI_SUM, 1, false);
#pragma unroll 1
        for (int source = 2; source <= count; source++) {
#pragma unroll
            for (int i = 0; i < PER_THREAD; i++) {
                bits[i] = next[i];
                if (source < count)
                    next[i] = *vector_of(item, source, at, i);
            }
#pragma unroll
            for (int i = 0; i < PER_THREAD; i++)
                sums[i].add(bits[i], false, TUTTI_SUM, 1, false);
        }
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            bits[i] = sums[i].finish(TUTTI_SUM, 1);
    }
    for (int output = count; output < count + item.output_count; output++) {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            *vector_of(item, output, at, i) = bits[i];
    }
}

/* ---- A table ---- */

/* Returns false if the host released the call meanwhile. The protocol is at cuda_flags_t. */
__device__ bool peer_barrier(const cuda_table_t &table, int barrier,
                             const volatile uint32_t *released)
{
    constexpr unsigned POLLS_PER_LOOK = 4096; /* at `released`, which is across the bus */
    cuda_flags_t *const *flags = reinterpret_cast<cuda_flags_t *const *>(&table + 1);
    bool passed = true;
    __syncthreads();
    if (threadIdx.x < table.peers) {
        volatile uint64_t *theirs = &flags[threadIdx.x]->tokens[barrier][blockIdx.x][table.rank];
        volatile uint64_t *own = &flags[table.rank]->tokens[barrier][blockIdx.x][threadIdx.x];
        __threadfence_system();
        *theirs = table.token;
        for (unsigned polls = 1; passed && *own != table.token; polls++) {
            passed = polls % POLLS_PER_LOOK || !*released;
            pause();
        }
        __threadfence_system();
    }
    return __syncthreads_and(passed);
}

struct Fetch {
    uint4 *to;
    const uint4 *from;
    uint32_t bytes;
    const volatile uint32_t *released;
};

/* Reads across the bus take turns at over a microsecond each, so one block fetches the table for
 * all. The table of a released call may be half written, so its copy is emptied. */
__global__ void __launch_bounds__(THREADS) fetch_table(Fetch fetch)
{
    auto [to, from, bytes, released] = fetch;
    bool empties = threadIdx.x == THREADS - 1 && *released;
    for (uint32_t i = threadIdx.x; i * VECTOR_BYTES < bytes; i += THREADS)
        to[i] = __ldcv(&from[i]);
    if (__syncthreads_or(empties) && threadIdx.x == 0)
        *to = uint4{};
}

__device__ const cuda_table_t *find_table(const Arguments &arguments)
{
    __shared__ uint4 shared[CUDA_INLINE_TABLE / VECTOR_BYTES];
    if (arguments.table_bytes > CUDA_INLINE_TABLE)
        return reinterpret_cast<const cuda_table_t *>(arguments.table);
    if (threadIdx.x * VECTOR_BYTES < arguments.table_bytes)
        shared[threadIdx.x] =
            arguments.table ? arguments.table[threadIdx.x] : arguments.copy[threadIdx.x];
    __syncthreads();
    return reinterpret_cast<const cuda_table_t *>(shared);
}

template <typename Format>
__global__ void __launch_bounds__(THREADS, 2) do_work(const __grid_constant__ Arguments arguments)
{
    const cuda_table_t *table = find_table(arguments);
    if (table->peers && !peer_barrier(*table, 0, arguments.released))
        return;
    const WorkItem *item = reinterpret_cast<const WorkItem *>(
        reinterpret_cast<const uint64_t *>(table + 1) + table->peers);
    /* The tiles of all work items are dealt to the blocks as one sequence. */
    size_t tile = blockIdx.x;
    for (uint32_t left = table->item_count; left > 0; left--, item = item->next()) {
        size_t tiles = (item->bytes + CUDA_TILE_BYTES - 1) / CUDA_TILE_BYTES;
        size_t whole_tiles =
            item->aligned && (!item->divisor || (arguments.op == TUTTI_SUM && Format::COMMON))
                ? item->bytes / CUDA_TILE_BYTES
                : 0;
        for (; tile < tiles; tile += gridDim.x) {
            size_t at = tile * CUDA_TILE_BYTES + threadIdx.x * VECTOR_BYTES;
            if (tile < whole_tiles) {
                do_whole_tile<std::conditional_t<Format::COMMON, Format, Float<float>>>(*item, at);
                continue;
            }
            for (int i = 0; i < PER_THREAD && at < item->bytes; i++, at += THREADS * VECTOR_BYTES)
                do_vector<Format>(*item, at, arguments.op, arguments.complex);
        }
        tile -= tiles;
    }
    if (table->peers)
        peer_barrier(*table, 1, arguments.released);
}

/* ---- Launching ---- */

using Kernel = void (*)(Arguments);

template <typename Format> Kernel kernel_of(tutti_op_t)
{
    return do_work<Format>;
}

template <typename Whole, typename Unsigned, typename Wide> Kernel integer_kernel(tutti_op_t op)
{
    return op == TUTTI_AVG ? kernel_of<Mean<Whole, Wide>>(op)
                           : kernel_of<Integer<Whole, Unsigned>>(op);
}

Kernel kernel_for(tutti_type_t type, tutti_op_t op)
{
    /* In the order of tutti_type_t. */
    static Kernel (*const kernels[])(tutti_op_t) = {integer_kernel<int8_t, uint32_t, int32_t>,
                                                    integer_kernel<uint8_t, uint32_t, int32_t>,
                                                    integer_kernel<int16_t, uint32_t, int32_t>,
                                                    integer_kernel<uint16_t, uint32_t, int32_t>,
                                                    integer_kernel<int32_t, uint32_t, int64_t>,
                                                    integer_kernel<uint32_t, uint32_t, int64_t>,
                                                    integer_kernel<int64_t, uint64_t, __int128>,
                                                    integer_kernel<uint64_t, uint64_t, __int128>,
                                                    kernel_of<Float8E4M3>,
                                                    kernel_of<Float8E5M2>,
                                                    kernel_of<Float16>,
                                                    kernel_of<Bfloat16>,
                                                    kernel_of<Float<float>>,
                                                    kernel_of<Float<double>>,
                                                    kernel_of<Float<float>>,
                                                    kernel_of<Float<double>>,
                                                    kernel_of<Integer<uint8_t, uint32_t>>};
    return kernels[op ? type : TUTTI_FLOAT32](op);
}

tutti_op_t logical_op(tutti_op_t op)
{
    if (op == TUTTI_LXOR || op == TUTTI_BXOR)
        return TUTTI_LXOR;
    return op == TUTTI_SUM || op == TUTTI_MAX || op == TUTTI_LOR || op == TUTTI_BOR ? TUTTI_LOR
                                                                                    : TUTTI_LAND;
}

} // namespace

cudaError_t cuda_load_kernel(tutti_type_t type, tutti_op_t op)
{
    cudaFuncAttributes attributes;
    cudaError_t error = cudaFuncGetAttributes(&attributes, fetch_table);
    return error == cudaSuccess ? cudaFuncGetAttributes(&attributes, kernel_for(type, op)) : error;
}

cudaError_t cuda_launch_kernel(const cuda_launch_t *launch, cudaStream_t stream)
{
    Arguments arguments;
    arguments.table = static_cast<const uint4 *>(launch->device_table);
    arguments.released = launch->released;
    arguments.table_bytes = launch->final ? launch->table->bytes : launch->table_bytes;
    arguments.op = launch->type == TUTTI_BOOL ? logical_op(launch->op) : launch->op;
    arguments.complex = launch->type == TUTTI_COMPLEX64 || launch->type == TUTTI_COMPLEX128;
    if (launch->final && arguments.table_bytes <= CUDA_INLINE_TABLE) {
        memcpy(arguments.copy, launch->table, arguments.table_bytes);
        arguments.table = nullptr;
    } else {
        Fetch fetch = {static_cast<uint4 *>(launch->device_table),
                       reinterpret_cast<const uint4 *>(launch->table), arguments.table_bytes,
                       launch->released};
        cudaError_t error = ::launch(fetch_table, 1, THREADS, fetch, stream);
        if (error != cudaSuccess)
            return error;
    }
    return ::launch(kernel_for(launch->type, launch->op), launch->blocks, THREADS, arguments,
                    stream);
}
