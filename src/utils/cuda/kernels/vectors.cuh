/* What a thread of any of the kernels works on: up to 16 bytes of a buffer, their reduction, and
 * the choice of the format that does it. */
#ifndef UTILS_CUDA_KERNELS_VECTORS_CUH
#define UTILS_CUDA_KERNELS_VECTORS_CUH

#include "utils/cuda/kernels/formats.cuh"

constexpr int VECTOR_BYTES = 16;

template <typename Lane> union Vector {
    uint4 bits;
    Lane lanes[VECTOR_BYTES / sizeof(Lane)];
};

/* ---- Short vectors, and vectors at odd addresses ---- */

static inline __device__ bool has_whole_words(const void *address, unsigned bytes)
{
    return (reinterpret_cast<uintptr_t>(address) | bytes) % sizeof(unsigned) == 0;
}

/* What is beyond `bytes` is zero. */
template <typename Lane> __device__ uint4 load_lanes(const unsigned char *from, unsigned bytes)
{
    Vector<Lane> vector;
#pragma unroll
    for (unsigned i = 0; i < VECTOR_BYTES / sizeof(Lane); i++)
        vector.lanes[i] = i * sizeof(Lane) < bytes ? reinterpret_cast<const Lane *>(from)[i] : 0;
    return vector.bits;
}

template <typename Lane> __device__ void store_lanes(unsigned char *to, uint4 bits, unsigned bytes)
{
    Vector<Lane> vector = {bits};
#pragma unroll
    for (unsigned i = 0; i < VECTOR_BYTES / sizeof(Lane); i++)
        if (i * sizeof(Lane) < bytes)
            reinterpret_cast<Lane *>(to)[i] = vector.lanes[i];
}

static __device__ __noinline__ uint4 load_anywhere(const unsigned char *from, unsigned bytes)
{
    return has_whole_words(from, bytes) ? load_lanes<unsigned>(from, bytes)
                                        : load_lanes<unsigned char>(from, bytes);
}

static __device__ __noinline__ void store_anywhere(unsigned char *to, uint4 bits, unsigned bytes)
{
    if (has_whole_words(to, bytes))
        store_lanes<unsigned>(to, bits, bytes);
    else
        store_lanes<unsigned char>(to, bits, bytes);
}

/* ---- Reducing ---- */

/* The reduction of the first `Lanes` elements of several vectors. */
template <typename Format, int Lanes = VECTOR_BYTES / sizeof(typename Format::Stored)>
struct Accumulator {
    using Value = typename Format::Value;
    static constexpr int LANES = Lanes;
    Value sums[LANES] = {}; /* or they would hold registers all through the kernel */

    __device__ void add_values(const Value *next, bool first, tutti_op_t op, bool complex)
    {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] = first ? next[lane] : sums[lane];
        if (!first)
            Format::template combine<LANES>(op, sums, next, complex);
    }

    __device__ void add(uint4 bits, bool first, tutti_op_t op, tutti_scale_t scale, bool complex)
    {
        Vector<typename Format::Stored> packed = {bits};
        Value next[LANES];
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            next[lane] = Format::prepare(op, Format::decode(packed.lanes[lane]), scale);
        add_values(next, first, op, complex);
    }

    /* These two need lanes that are few enough for one vector of accumulators. */
    __device__ void add_accumulators(uint4 bits, bool first, tutti_op_t op)
    {
        Vector<typename Format::Accumulated> packed = {bits};
        Value next[LANES];
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            next[lane] = static_cast<Value>(packed.lanes[lane]);
        add_values(next, first, op, false);
    }

    __device__ uint4 accumulators()
    {
        Vector<typename Format::Accumulated> result = {};
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            result.lanes[lane] = static_cast<typename Format::Accumulated>(sums[lane]);
        return result.bits;
    }

    __device__ uint4 finish(tutti_op_t op, int divisor)
    {
        Vector<typename Format::Stored> result = {};
        bool divides = op == TUTTI_AVG || op == TUTTI_WRAPPED_AVG;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            result.lanes[lane] =
                Format::encode(divides ? Format::divide(sums[lane], divisor) : sums[lane]);
        return result.bits;
    }
};

/* Takes the next leaf of a balanced tree, and with the last makes `sum` the result. `subtrees` are
 * those that still lack a right neighbour: one for each bit that is set in the leaf's number. */
template <typename Sum>
__device__ void add_to_tree(Sum *subtrees, Sum &sum, unsigned leaf, bool is_last, tutti_op_t op,
                            bool complex)
{
    int depth = __popc(leaf);
#pragma unroll 1
    for (; depth > 0 && (is_last || leaf & 1); leaf >>= 1) {
        Sum left = subtrees[--depth];
        left.add_values(sum.sums, false, op, complex);
        sum = left;
    }
    if (!is_last)
        subtrees[depth] = sum;
}

/* Room for those, which is not initialised. A GPU keeps it in memory, and not in registers. */
template <typename Sum, int Levels> union Subtrees {
    Sum sums[Levels];
    __device__ Subtrees()
    {
    }
};

/* ---- From a type and an op to a format ---- */

/* Booleans are reduced as bytes, by a logical op. */
static inline __host__ __device__ tutti_op_t op_on_lanes(tutti_type_t type, tutti_op_t op)
{
    if (type != TUTTI_BOOL)
        return op;
    if (op == TUTTI_LXOR || op == TUTTI_BXOR)
        return TUTTI_LXOR;
    return op == TUTTI_SUM || op == TUTTI_MAX || op == TUTTI_LOR || op == TUTTI_BOR ? TUTTI_LOR
                                                                                    : TUTTI_LAND;
}

static inline __host__ __device__ bool is_complex(tutti_type_t type)
{
    return type == TUTTI_COMPLEX64 || type == TUTTI_COMPLEX128;
}

template <typename Whole, typename Unsigned, typename Wide, typename Visitor>
__device__ void with_integers(tutti_op_t op, Visitor visit)
{
    if (op == TUTTI_AVG)
        visit(Mean<Whole, Wide>{});
    else
        visit(Integer<Whole, Unsigned>{});
}

template <typename Visitor> __device__ void with_float_format(tutti_type_t type, Visitor visit)
{
    switch (type) {
    case TUTTI_FLOAT8_E4M3:
        return visit(Float8E4M3{});
    case TUTTI_FLOAT8_E5M2:
        return visit(Float8E5M2{});
    case TUTTI_FLOAT16:
        return visit(Float16{});
    case TUTTI_BFLOAT16:
        return visit(Bfloat16{});
    case TUTTI_FLOAT64:
    case TUTTI_COMPLEX128:
        return visit(Float<double>{});
    default:
        return visit(Float<float>{});
    }
}

/* Calls visit(Format{}). */
template <typename Visitor>
__device__ void with_format(tutti_type_t type, tutti_op_t op, Visitor visit)
{
    switch (type) {
    case TUTTI_INT8:
        return with_integers<int8_t, uint32_t, int32_t>(op, visit);
    case TUTTI_UINT8:
    case TUTTI_BOOL:
        return with_integers<uint8_t, uint32_t, int32_t>(op, visit);
    case TUTTI_INT16:
        return with_integers<int16_t, uint32_t, int32_t>(op, visit);
    case TUTTI_UINT16:
        return with_integers<uint16_t, uint32_t, int32_t>(op, visit);
    case TUTTI_INT32:
        return with_integers<int32_t, uint32_t, int64_t>(op, visit);
    case TUTTI_UINT32:
        return with_integers<uint32_t, uint32_t, int64_t>(op, visit);
    case TUTTI_INT64:
        return with_integers<int64_t, uint64_t, __int128>(op, visit);
    case TUTTI_UINT64:
        return with_integers<uint64_t, uint64_t, __int128>(op, visit);
    default:
        return with_float_format(type, visit);
    }
}

/* The scale that an element on the device holds. */
template <typename Format> __device__ tutti_scale_t load_scale(Format, const void *element)
{
    auto value = Format::decode(*static_cast<const typename Format::Stored *>(element));
    tutti_scale_t scale;
    if constexpr (std::is_floating_point<decltype(value)>::value)
        scale.real = value;
    else
        scale.whole = static_cast<uint64_t>(value);
    return scale;
}

#endif
