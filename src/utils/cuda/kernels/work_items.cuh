/* What the blocks of a kernel do with a table of work items. A thread reduces 16 bytes of all
 * sources in one pass, and stores the result to every output. It loads before it stores, so an
 * output may be a source. */
#ifndef UTILS_CUDA_KERNELS_WORK_ITEMS_CUH
#define UTILS_CUDA_KERNELS_WORK_ITEMS_CUH

#include "utils/cuda/kernels/compression.cuh"
#include "utils/cuda/kernels/device.cuh"
#include "utils/cuda/kernels/vectors.cuh"
#include "utils/cuda/kernels/work.h"

namespace
{

constexpr int THREADS = 32 * WARPS_PER_BLOCK;
constexpr int PER_THREAD = CUDA_TILE_BYTES / THREADS / VECTOR_BYTES;
constexpr int MAX_LANES = 8;           /* sixteen do not fit in the registers */
constexpr int TREE_LEVELS = 20;        /* a job has at most 2^20 ranks */
constexpr uint32_t MAX_FAST_TREE = 16; /* sources */

struct WorkItem : cuda_work_item_t {
    __device__ unsigned char *buffer(uint32_t index) const
    {
        return reinterpret_cast<unsigned char *const *>(this + 1)[index];
    }
    template <typename Format> __device__ tutti_scale_t scale(uint32_t source) const
    {
        if (scales == CUDA_SCALE_ADDRESSES)
            return load_scale(Format{}, buffer(buffer_count() + source));
        const auto *words = reinterpret_cast<const tutti_scale_t *>(this + 1) + buffer_count();
        return scales == CUDA_SCALES ? words[source] : tutti_scale_t{};
    }
    __device__ const WorkItem *next() const
    {
        return reinterpret_cast<const WorkItem *>(reinterpret_cast<const uint64_t *>(this + 1) +
                                                  buffer_count() + (scales ? source_count : 0));
    }
    __device__ uint32_t buffer_count() const
    {
        return source_count + output_count;
    }
};

/* ---- Any work ---- */

__device__ uint4 load(const WorkItem &item, uint32_t source, size_t at, unsigned bytes)
{
    const unsigned char *from = item.buffer(source) + at;
    return item.aligned && bytes == VECTOR_BYTES ? *reinterpret_cast<const uint4 *>(from)
                                                 : load_anywhere(from, bytes);
}

__device__ void store(const WorkItem &item, uint4 bits, size_t at, unsigned bytes)
{
    for (uint32_t output = item.source_count; output < item.buffer_count(); output++) {
        unsigned char *to = item.buffer(output) + at;
        if (item.aligned && bytes == VECTOR_BYTES)
            *reinterpret_cast<uint4 *>(to) = bits;
        else
            store_anywhere(to, bits, bytes);
    }
}

/* Calls work(at, bytes) for each of this thread's steps through the tile that begins at `start`. */
template <typename Work>
__device__ void each_step(const WorkItem &item, size_t start, unsigned step, Work work)
{
    unsigned end = item.bytes - start < CUDA_TILE_BYTES ? item.bytes - start : CUDA_TILE_BYTES;
#pragma unroll 1
    for (unsigned at = threadIdx.x * step; at < end; at += THREADS * step)
        work(start + at, end - at < step ? end - at : step);
}

__device__ void copy_tile(const WorkItem &item, size_t start)
{
    each_step(item, start, VECTOR_BYTES,
              [&](size_t at, unsigned bytes) { store(item, load(item, 0, at, bytes), at, bytes); });
}

/* A step is as many elements as make one vector of accumulators, or as the registers hold. */
template <typename Format, bool AsTree>
__device__ void reduce_tile(const WorkItem &item, size_t start, tutti_op_t op, bool complex)
{
    using Stored = typename Format::Stored;
    using Wide = typename Format::Accumulated;
    constexpr int LANES = sizeof(Wide) == 1 ? MAX_LANES : VECTOR_BYTES / sizeof(Wide);
    constexpr size_t WIDTH = sizeof(Wide) / sizeof(Stored);
    bool wide_sources = WIDTH > 1 && item.wide_sources;
    bool wide_outputs = WIDTH > 1 && item.wide_outputs;
    if (op == TUTTI_SCALED_SUM && !item.scales)
        op = TUTTI_SUM; /* of accumulators, which are scaled already */
    each_step(item, start, LANES * sizeof(Stored), [&](size_t at, unsigned bytes) {
        Accumulator<Format, LANES> accumulator;
        Subtrees<Accumulator<Format, LANES>, AsTree ? TREE_LEVELS : 1> subtrees;
        unsigned width = wide_sources ? WIDTH : 1;
#pragma unroll 1
        for (uint32_t source = 0; source < item.source_count; source++) {
            uint4 bits = load(item, source, at * width, bytes * width);
            bool first = AsTree || source == 0;
            if (wide_sources)
                accumulator.add_accumulators(bits, first, op);
            else
                accumulator.add(bits, first, op, item.scale<Format>(source), complex);
            if constexpr (AsTree)
                add_to_tree(subtrees.sums, accumulator, source, source + 1 == item.source_count, op,
                            complex);
        }
        width = wide_outputs ? WIDTH : 1;
        uint4 result =
            wide_outputs ? accumulator.accumulators() : accumulator.finish(op, item.divisor);
        store(item, result, at * width, bytes * width);
    });
}

/* ---- The usual work: a copy, sum or average of a whole tile of aligned buffers, with several
 * loads in flight at once ---- */

__device__ uint4 *vector_of(const WorkItem &item, uint32_t buffer, size_t at, int index)
{
    return reinterpret_cast<uint4 *>(item.buffer(buffer) + at) + index * THREADS;
}

template <typename Format> __device__ uint4 finish_sum(Accumulator<Format> &sum, int divisor)
{
    if constexpr (std::is_floating_point_v<typename Format::Value>) {
        if (divisor > 1)
            Format::template divide_lanes<Accumulator<Format>::LANES>(sum.sums, divisor);
    }
    return sum.finish(TUTTI_SUM, 1);
}

template <typename Format>
__device__ void sum_vectors(const WorkItem &item, size_t at, int divisor, uint4 *bits)
{
    uint32_t count = item.source_count;
    uint4 next[PER_THREAD] = {};
    Accumulator<Format> sums[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        if (count > 1)
            next[i] = *vector_of(item, 1, at, i);
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        sums[i].add(bits[i], true, TUTTI_SUM, {}, false);
#pragma unroll 1
    for (uint32_t source = 2; source <= count; source++) {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++) {
            bits[i] = next[i];
            if (source < count)
                next[i] = *vector_of(item, source, at, i);
        }
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            sums[i].add(bits[i], false, TUTTI_SUM, {}, false);
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        bits[i] = finish_sum(sums[i], divisor);
}

template <typename Format>
__device__ void do_whole_tile(const WorkItem &item, size_t start, int divisor)
{
    size_t at = start + threadIdx.x * VECTOR_BYTES;
    uint4 bits[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        bits[i] = *vector_of(item, 0, at, i);
    if (item.source_count > 1 || divisor > 1)
        sum_vectors<Format>(item, at, divisor, bits);
#pragma unroll 1
    for (uint32_t output = item.source_count; output < item.buffer_count(); output++) {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            *vector_of(item, output, at, i) = bits[i];
    }
}

__device__ bool is_whole_tile(const WorkItem &item, size_t start)
{
    bool is_wide = item.wide_sources || item.wide_outputs;
    return item.aligned && !is_wide && item.bytes - start >= CUDA_TILE_BYTES;
}

/* ---- The tree order ---- */

/* The subtree of up to four sources from `first`, whose loads are in flight together. */
template <typename Format>
__device__ Accumulator<Format> sum_four(const WorkItem &item, uint32_t first, size_t at, int index)
{
    uint32_t count = item.source_count - first;
    uint4 bits[4];
    Accumulator<Format> pairs[2];
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        bits[i] = *vector_of(item, first + min(i, count - 1), at, index);
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        if (i % 2 == 0 || i < count)
            pairs[i / 2].add(bits[i], i % 2 == 0, TUTTI_SUM, {}, false);
    if (count > 2)
        pairs[0].add_values(pairs[1].sums, false, TUTTI_SUM, false);
    return pairs[0];
}

/* The subtree of up to `Sources` from `first`, with all its levels in registers. */
template <typename Format, uint32_t Sources>
__device__ Accumulator<Format> sum_subtree(const WorkItem &item, uint32_t first, size_t at,
                                           int index)
{
    if constexpr (Sources == 4) {
        return sum_four<Format>(item, first, at, index);
    } else {
        constexpr uint32_t HALF = Sources / 2;
        Accumulator<Format> sum = sum_subtree<Format, HALF>(item, first, at, index);
        if (first + HALF < item.source_count)
            sum.add_values(sum_subtree<Format, HALF>(item, first + HALF, at, index).sums, false,
                           TUTTI_SUM, false);
        return sum;
    }
}

template <typename Format>
__device__ void sum_whole_tile_as_tree(const WorkItem &item, size_t start, int divisor)
{
    size_t at = start + threadIdx.x * VECTOR_BYTES;
#pragma unroll 1
    for (int i = 0; i < PER_THREAD; i++) {
        Accumulator<Format> sum = sum_subtree<Format, MAX_FAST_TREE>(item, 0, at, i);
        uint4 bits = finish_sum(sum, divisor);
#pragma unroll 1
        for (uint32_t output = item.source_count; output < item.buffer_count(); output++)
            *vector_of(item, output, at, i) = bits;
    }
}

template <typename Format>
__device__ void do_tile_as_tree(const WorkItem &item, size_t start, tutti_op_t op, bool complex)
{
    if constexpr (Format::COMMON) {
        if (is_whole_tile(item, start) && item.source_count <= MAX_FAST_TREE &&
            (op == TUTTI_SUM || op == TUTTI_AVG))
            return sum_whole_tile_as_tree<Format>(item, start, item.divisor);
    }
    reduce_tile<Format, true>(item, start, op, complex);
}

/* ---- Compressed accumulators ---- */

/* The share of the input from element `at`, which may lie beyond its end. */
template <typename Format> __device__ Share load_share(const WorkItem &item, size_t at, int length)
{
    using Stored = typename Format::Stored;
    constexpr int LANES = VECTOR_BYTES / sizeof(Stored);
    float scale = item.scales ? static_cast<float>(item.scale<Format>(0).real) : 1;
    Vector<Stored> vectors[SHARE / LANES] = {};
    Share share;
#pragma unroll
    for (int first = 0; first < SHARE; first += LANES)
        if (first < length)
            vectors[first / LANES].bits = load(item, 0, (at + first) * sizeof(Stored),
                                               min(length - first, LANES) * sizeof(Stored));
#pragma unroll
    for (int i = 0; i < SHARE; i++)
        share.values[i] =
            i < length ? Format::decode(vectors[i / LANES].lanes[i % LANES]) * scale : 0;
    return share;
}

template <typename Format>
__device__ void store_share(const WorkItem &item, Share share, size_t at, int length)
{
    using Stored = typename Format::Stored;
    constexpr int LANES = VECTOR_BYTES / sizeof(Stored);
#pragma unroll
    for (int first = 0; first < SHARE; first += LANES) {
        Accumulator<Format> sum;
        sum.add_values(share.values + first, true, TUTTI_SUM, false);
        if (first < length)
            store(item, finish_sum(sum, item.divisor), (at + first) * sizeof(Stored),
                  min(length - first, LANES) * sizeof(Stored));
    }
}

/* The threads of a warp take every step together, since they compare their magnitudes. */
template <typename Format> __device__ void do_compressed_tile(const WorkItem &item, size_t start)
{
    constexpr unsigned SIZE = sizeof(typename Format::Stored);
    size_t count = item.bytes / SIZE;
    size_t end = min(count, (start + CUDA_TILE_BYTES) / SIZE);
    const CompressedRun run = {static_cast<tutti_compression_t>(item.compression), count,
                               item.aligned};
#pragma unroll 1
    for (size_t at = start / SIZE + threadIdx.x * SHARE; at - threadIdx.x % warpSize * SHARE < end;
         at += THREADS * SHARE) {
        int length = at < count ? static_cast<int>(min(count - at, size_t{SHARE})) : 0;
        Share share = item.wide_sources ? run.decode(item.buffer(0), at)
                                        : load_share<Format>(item, at, length);
#pragma unroll 1
        for (uint32_t source = 1; source < item.source_count; source++)
            Format::template combine<SHARE>(TUTTI_SUM, share.values,
                                            run.decode(item.buffer(source), at).values, false);
        if (item.wide_outputs)
            run.encode(item.buffer(item.source_count), at, share);
        else
            store_share<Format>(item, share, at, length);
    }
}

/* ---- A table ---- */

__device__ void do_tile(const WorkItem &item, size_t start, tutti_type_t type, tutti_op_t op)
{
    bool is_whole = is_whole_tile(item, start);
    if (!item.divisor)
        return is_whole ? do_whole_tile<Float<float>>(item, start, 1) : copy_tile(item, start);
    with_format(type, op, [&](auto format) {
        using Format = decltype(format);
        if constexpr (Format::COMMON) {
            if (is_whole && (op == TUTTI_SUM || op == TUTTI_AVG))
                return do_whole_tile<Format>(item, start, op == TUTTI_AVG ? item.divisor : 1);
        }
        reduce_tile<Format, false>(item, start, op, is_complex(type));
    });
}

__device__ void do_unusual_tile(const WorkItem &item, size_t start, tutti_type_t type,
                                tutti_op_t op)
{
    with_float_format(type, [&](auto format) {
        using Format = decltype(format);
        if constexpr (Format::COMMON && std::is_same_v<typename Format::Value, float>) {
            if (item.compression)
                return do_compressed_tile<Format>(item, start);
        }
        do_tile_as_tree<Format>(item, start, op, is_complex(type));
    });
}

/* The tiles of all work items are dealt to the blocks as one sequence. */
template <typename Work> __device__ void each_tile(const cuda_table_t *table, Work work)
{
    const WorkItem *item = reinterpret_cast<const WorkItem *>(table + 1);
    size_t tile = blockIdx.x;
    for (uint32_t left = table->item_count; left > 0; left--, item = item->next()) {
        size_t tiles = (item->bytes + CUDA_TILE_BYTES - 1) / CUDA_TILE_BYTES;
        for (; tile < tiles; tile += gridDim.x)
            work(*item, tile * CUDA_TILE_BYTES);
        tile -= tiles;
    }
}

/* Choosing for each tile instead would spill registers, which costs the usual work up to a sixth.
 */
__device__ void do_table(const cuda_table_t *table, tutti_type_t type, tutti_op_t op)
{
    op = op_on_lanes(type, op);
    if (table->item_count > 0 &&
        cuda_is_unusual(reinterpret_cast<const cuda_work_item_t *>(table + 1)))
        each_tile(table, [&](const WorkItem &item, size_t start) {
            do_unusual_tile(item, start, type, op);
        });
    else
        each_tile(table,
                  [&](const WorkItem &item, size_t start) { do_tile(item, start, type, op); });
}

} // namespace

#endif
