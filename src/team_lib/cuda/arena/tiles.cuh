/* Copies and reductions by the working warps. A warp takes a tile at a time, with eight loads of
 * each thread in flight. Thread i of every warp holds operand i, so the tables need no memory and
 * no barrier. */
#ifndef TEAM_LIB_CUDA_ARENA_TILES_CUH
#define TEAM_LIB_CUDA_ARENA_TILES_CUH

#include "team_lib/cuda/arena/block.cuh"
#include "utils/cuda/kernels/vectors.cuh"

constexpr int LOADS_IN_FLIGHT = 8;

static_assert(ARENA_WARP_BYTES == WARP * VECTOR_BYTES, "each thread of a warp moves one vector");

/* The warps that share a piece of work. */
struct Warps {
    unsigned index, count;
};

__device__ inline Warps warps_of_block()
{
    return {static_cast<unsigned>(warp_in_block()), WARPS_PER_BLOCK};
}

/* Neighbouring tiles go to different blocks, so that little work still reaches all of them. */
__device__ inline Warps warps_of_grid()
{
    return {warp_in_block() * gridDim.x + blockIdx.x, WARPS_PER_BLOCK * gridDim.x};
}

template <typename Value> __device__ inline Value held_by(int thread, Value value)
{
    return (Value)__shfl_sync(ALL_THREADS, (unsigned long long)value, thread);
}

__device__ inline bool is_aligned(const void *address)
{
    return reinterpret_cast<uintptr_t>(address) % VECTOR_BYTES == 0;
}

/* The part of a buffer of `bytes` in the vector at `at`. */
__device__ inline size_t vector_length(size_t bytes, size_t at)
{
    return bytes - at < VECTOR_BYTES ? bytes - at : VECTOR_BYTES;
}

__device__ inline uint4 load_vector(const char *buffer, size_t bytes, size_t at)
{
    if (is_aligned(buffer) && at + VECTOR_BYTES <= bytes)
        return load_volatile(reinterpret_cast<const uint4 *>(buffer + at));
    return load_anywhere(reinterpret_cast<const unsigned char *>(buffer + at),
                         vector_length(bytes, at));
}

__device__ inline void store_vector(char *buffer, size_t bytes, size_t at, uint4 bits)
{
    if (is_aligned(buffer) && at + VECTOR_BYTES <= bytes)
        __stcg(reinterpret_cast<uint4 *>(buffer + at), bits);
    else
        store_anywhere(reinterpret_cast<unsigned char *>(buffer + at), bits,
                       vector_length(bytes, at));
}

/* ---- Copies ---- */

/* The caller's buffers are touched once, and should not push the arenas out of the cache. */
enum class Streaming { SOURCE, DESTINATION, NEITHER };

/* A load under a condition would wait for the one before it. So a thread beyond the end loads the
 * last vector, and stores nothing. */
__device__ inline const uint4 *vector_within(const char *tile, int length, int index)
{
    int at = index * ARENA_WARP_BYTES + thread_in_warp() * VECTOR_BYTES;
    return reinterpret_cast<const uint4 *>(tile + min(at, length - VECTOR_BYTES));
}

template <Streaming Which, int Vectors>
__device__ inline void store_tile(char *tile, int length, const uint4 *bits)
{
    uint4 *to = reinterpret_cast<uint4 *>(tile) + thread_in_warp();
#pragma unroll
    for (int i = 0; i < Vectors; i++) {
        if (i * ARENA_WARP_BYTES + thread_in_warp() * VECTOR_BYTES >= length)
            continue;
        if (Which == Streaming::DESTINATION)
            __stcs(to + i * WARP, bits[i]);
        else
            __stcg(to + i * WARP, bits[i]);
    }
}

template <Streaming Which> __device__ inline void copy_tile(char *to, const char *from, int length)
{
    uint4 bits[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; i++)
        bits[i] = Which == Streaming::SOURCE ? __ldcs(vector_within(from, length, i))
                                             : load_volatile(vector_within(from, length, i));
    store_tile<Which, LOADS_IN_FLIGHT>(to, length, bits);
}

/* Each thread gives one copy, which may be empty. They are begun in the order of the threads, and
 * their tiles are dealt to the warps as one sequence. */
template <Streaming Which>
__device__ __noinline__ void copy_each(char *own_to, const char *own_from, size_t own_bytes,
                                       Warps warps)
{
    constexpr size_t TILE = LOADS_IN_FLIGHT * ARENA_WARP_BYTES;
    size_t at = warps.index * TILE;
    for (unsigned left = __ballot_sync(ALL_THREADS, own_bytes > 0 && own_to != own_from); left;
         left &= left - 1) {
        int copy = __ffs(left) - 1;
        char *to = held_by(copy, own_to);
        const char *from = held_by(copy, own_from);
        size_t bytes = held_by(copy, own_bytes);
        size_t whole = is_aligned(to) && is_aligned(from) ? bytes / VECTOR_BYTES * VECTOR_BYTES : 0;
        for (; at < whole; at += warps.count * TILE)
            copy_tile<Which>(to + at, from + at, whole - at < TILE ? whole - at : TILE);
        at -= (whole + TILE - 1) / TILE * TILE;
        for (size_t rest = whole + (warps.index * WARP + thread_in_warp()) * VECTOR_BYTES;
             rest < bytes; rest += warps.count * ARENA_WARP_BYTES)
            store_vector(to, bytes, rest, load_vector(from, bytes, rest));
    }
}

/* ---- Reductions. Thread i gives source i, and an output that may be null. ---- */

struct Arithmetic {
    tutti_type_t type;
    tutti_op_t op;
    int sources;
    const tutti_scale_t *scales; /* of each source */
};

template <typename Reducer, int Vectors>
__device__ inline void reduce_whole_vectors(const Arithmetic &arithmetic, const char *own_from,
                                            char *own_to, size_t bytes, Warps warps)
{
    constexpr int SOURCES = LOADS_IN_FLIGHT / Vectors;
    constexpr size_t TILE = Vectors * ARENA_WARP_BYTES;
    unsigned outputs = __ballot_sync(ALL_THREADS, own_to != nullptr);
    int sources = arithmetic.sources;
    for (size_t tile = warps.index * TILE; tile < bytes; tile += warps.count * TILE) {
        int length = static_cast<int>(min(bytes - tile, TILE));
        Reducer sums[Vectors];
#pragma unroll 1
        for (int first = 0; first < sources; first += SOURCES) {
            uint4 bits[SOURCES][Vectors];
#pragma unroll
            for (int s = 0; s < SOURCES; s++) {
                const char *from = held_by(min(first + s, sources - 1), own_from) + tile;
#pragma unroll
                for (int v = 0; v < Vectors; v++)
                    bits[s][v] = load_volatile(vector_within(from, length, v));
            }
#pragma unroll
            for (int s = 0; s < SOURCES; s++)
#pragma unroll
                for (int v = 0; v < Vectors; v++)
                    if (first + s < sources)
                        sums[v].add(arithmetic, first + s, bits[s][v]);
            if constexpr (SOURCES == 4) {
#pragma unroll
                for (int v = 0; v < Vectors; v++)
                    sums[v].end_four(arithmetic, first);
            }
        }
        uint4 results[Vectors];
#pragma unroll
        for (int v = 0; v < Vectors; v++)
            results[v] = sums[v].finish(arithmetic);
#pragma unroll 1
        for (unsigned left = outputs; left; left &= left - 1)
            store_tile<Streaming::NEITHER, Vectors>(held_by(__ffs(left) - 1, own_to) + tile, length,
                                                    results);
    }
}

template <typename Reducer>
__device__ __noinline__ void reduce_rest(Arithmetic arithmetic, const char *own_from, char *own_to,
                                         size_t first, size_t bytes, Warps warps)
{
    unsigned outputs = __ballot_sync(ALL_THREADS, own_to != nullptr);
    for (size_t tile = first + warps.index * ARENA_WARP_BYTES; tile < bytes;
         tile += warps.count * ARENA_WARP_BYTES) {
        size_t at = tile + thread_in_warp() * VECTOR_BYTES;
        Reducer sum;
#pragma unroll 1
        for (int source = 0; source < arithmetic.sources; source++) {
            const char *from = held_by(source, own_from);
            sum.add(arithmetic, source, at < bytes ? load_vector(from, bytes, at) : uint4{});
            if (source % 4 == 3 || source + 1 == arithmetic.sources)
                sum.end_four(arithmetic, source & ~3);
        }
        uint4 result = sum.finish(arithmetic);
#pragma unroll 1
        for (unsigned left = outputs; left; left &= left - 1) {
            char *to = held_by(__ffs(left) - 1, own_to);
            if (at < bytes)
                store_vector(to, bytes, at, result);
        }
    }
}

template <typename Reducer>
__device__ __noinline__ void reduce_each(Arithmetic arithmetic, const char *from, char *to,
                                         size_t bytes, Warps warps)
{
    bool is_whole =
        __all_sync(ALL_THREADS,
                   is_aligned(to) && (thread_in_warp() >= arithmetic.sources || is_aligned(from)));
    size_t whole = is_whole ? bytes / VECTOR_BYTES * VECTOR_BYTES : 0;
    if constexpr (Reducer::VECTORS_OF_A_PAIR == 0)
        reduce_whole_vectors<Reducer, Reducer::VECTORS>(arithmetic, from, to, whole, warps);
    else if (arithmetic.sources == 2) /* then no accumulator outlives its vector */
        reduce_whole_vectors<Reducer, Reducer::VECTORS_OF_A_PAIR>(
            {arithmetic.type, arithmetic.op, 2, arithmetic.scales}, from, to, whole, warps);
    else
        reduce_whole_vectors<Reducer, Reducer::VECTORS>(arithmetic, from, to, whole, warps);
    if (whole < bytes)
        reduce_rest<Reducer>(arithmetic, from, to, whole, bytes, warps);
}

#endif
