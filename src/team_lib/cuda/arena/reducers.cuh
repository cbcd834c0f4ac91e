/* A reducer makes one vector of a result: `add` gets the sources in rank order. Each has kernels of
 * its own, so only the sums and averages that training and serving use are written out. */
#ifndef TEAM_LIB_CUDA_ARENA_REDUCERS_CUH
#define TEAM_LIB_CUDA_ARENA_REDUCERS_CUH

#include "team_lib/cuda/arena/tiles.cuh"

/* How a word of 32 bits holds floats. */
struct OneFloat32 {
    static constexpr int FLOATS = 1;
    static __device__ void add(float *sums, unsigned word)
    {
        sums[0] += __uint_as_float(word);
    }
    static __device__ unsigned pack(const float *sums)
    {
        return __float_as_uint(sums[0]);
    }
};

struct TwoBfloat16 {
    static constexpr int FLOATS = 2;
    static __device__ void add(float *sums, unsigned word)
    {
        sums[0] += __uint_as_float(word << 16);
        sums[1] += __uint_as_float(word & 0xffff0000);
    }
    static __device__ unsigned pack(const float *sums)
    {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(sums[0], sums[1]);
        return pair.x | static_cast<unsigned>(pair.y) << 16;
    }
};

struct TwoFloat16 {
    static constexpr int FLOATS = 2;
    static __device__ void add(float *sums, unsigned word)
    {
        sums[0] += Float16::decode(static_cast<uint16_t>(word));
        sums[1] += Float16::decode(static_cast<uint16_t>(word >> 16));
    }
    static __device__ unsigned pack(const float *sums)
    {
        __half2_raw pair = __floats2half2_rn(sums[0], sums[1]);
        return pair.x | static_cast<unsigned>(pair.y) << 16;
    }
};

template <typename Word> struct FloatSum {
    static constexpr int VECTORS = 2, VECTORS_OF_A_PAIR = 4;
    static constexpr bool NEEDS_SCALES = false, SETTLES = false;
    static constexpr int FLOATS = 4 * Word::FLOATS;
    float sums[FLOATS];

    /* Adding to -0 changes no value, not even +0. */
    __device__ FloatSum()
    {
#pragma unroll
        for (float &sum : sums)
            sum = -0.0F;
    }

    __device__ void add(const Arithmetic &, int, uint4 bits)
    {
        Word::add(sums, bits.x);
        Word::add(sums + Word::FLOATS, bits.y);
        Word::add(sums + 2 * Word::FLOATS, bits.z);
        Word::add(sums + 3 * Word::FLOATS, bits.w);
    }

    __device__ void add(const FloatSum &other)
    {
#pragma unroll
        for (int i = 0; i < FLOATS; i++)
            sums[i] += other.sums[i];
    }

    __device__ uint4 finish(const Arithmetic &arithmetic)
    {
        if (arithmetic.op == TUTTI_AVG)
            Float<float>::divide_lanes<FLOATS>(sums, arithmetic.sources);
        return make_uint4(Word::pack(sums), Word::pack(sums + Word::FLOATS),
                          Word::pack(sums + 2 * Word::FLOATS), Word::pack(sums + 3 * Word::FLOATS));
    }
};

/* The same in the tree order. The tree of fewer sources is that of sixteen whose last are -0, so
 * every level has registers of its own. */
template <typename Word> struct FloatTree {
    static constexpr int VECTORS = 2, VECTORS_OF_A_PAIR = 0; /* a pair takes the serial kernels */
    static constexpr bool NEEDS_SCALES = false, SETTLES = true;
    static_assert(ARENA_MAX_RANKS <= 16, "it has two halves of two fours of two pairs");
    FloatSum<Word> lower_half, half, lower_pair, upper_pair;

    /* After four sources, or the last. Calling it at once frees the pairs' registers for loads. */
    __device__ void settle()
    {
        lower_pair.add(upper_pair);
        half.add(lower_pair);
        lower_pair = upper_pair = {};
    }

    __device__ void add(const Arithmetic &arithmetic, int source, uint4 bits)
    {
        if ((source & 3) == 0) {
            settle();
            if (source == 8) {
                lower_half = half;
                half = {};
            }
        }
        if (source & 2)
            upper_pair.add(arithmetic, source, bits);
        else
            lower_pair.add(arithmetic, source, bits);
    }

    __device__ uint4 finish(const Arithmetic &arithmetic)
    {
        settle();
        lower_half.add(half);
        return lower_half.finish(arithmetic);
    }
};

/* Every type and op, chosen anew for each vector. */
struct AnyReduction {
    static constexpr int VECTORS = 2, VECTORS_OF_A_PAIR = 2;
    static constexpr bool NEEDS_SCALES = true, SETTLES = false;
    uint4 room[4] = {}; /* an accumulator is at most four times as wide as its input */

    template <typename Format> __device__ Accumulator<Format> &accumulator(Format)
    {
        static_assert(sizeof(Accumulator<Format>) <= sizeof(room), "it lies in the room");
        return *reinterpret_cast<Accumulator<Format> *>(room);
    }

    __device__ __noinline__ void add(const Arithmetic &arithmetic, int source, uint4 bits)
    {
        with_format(arithmetic.type, arithmetic.op, [&](auto format) {
            accumulator(format).add(bits, source == 0, arithmetic.op, arithmetic.scales[source],
                                    is_complex(arithmetic.type));
        });
    }

    __device__ __noinline__ uint4 finish(const Arithmetic &arithmetic)
    {
        uint4 result = {};
        with_format(arithmetic.type, arithmetic.op, [&](auto format) {
            result = accumulator(format).finish(arithmetic.op, arithmetic.sources);
        });
        return result;
    }
};

/* Every op of floats in the tree order. */
struct AnyTree {
    static constexpr int VECTORS = 2, VECTORS_OF_A_PAIR = 0, LEVELS = 4;
    static constexpr bool NEEDS_SCALES = true, SETTLES = false;
    static_assert(ARENA_MAX_RANKS <= 1 << LEVELS, "each level has a subtree");
    uint4 room[LEVELS][4];

    /* In the end, the first is the whole tree. */
    template <typename Format> __device__ Accumulator<Format> *subtrees(Format)
    {
        static_assert(LEVELS * sizeof(Accumulator<Format>) <= sizeof(room), "they lie in the room");
        return reinterpret_cast<Accumulator<Format> *>(room);
    }

    __device__ __noinline__ void add(const Arithmetic &arithmetic, int source, uint4 bits)
    {
        bool complex = is_complex(arithmetic.type);
        bool is_last = source + 1 == arithmetic.sources;
        with_float_format(arithmetic.type, [&](auto format) {
            Accumulator<decltype(format)> sum;
            sum.add(bits, true, arithmetic.op, arithmetic.scales[source], complex);
            add_to_tree(subtrees(format), sum, source, is_last, arithmetic.op, complex);
            if (is_last)
                *subtrees(format) = sum;
        });
    }

    __device__ __noinline__ uint4 finish(const Arithmetic &arithmetic)
    {
        uint4 result = {};
        with_float_format(arithmetic.type, [&](auto format) {
            result = subtrees(format)->finish(arithmetic.op, arithmetic.sources);
        });
        return result;
    }
};

/* For the calls that only move data. With one source, it copies that to many outputs. */
struct NoReduction {
    static constexpr int VECTORS = LOADS_IN_FLIGHT, VECTORS_OF_A_PAIR = LOADS_IN_FLIGHT;
    static constexpr bool NEEDS_SCALES = false, SETTLES = false;
    uint4 kept = {};

    __device__ void add(const Arithmetic &, int, uint4 bits)
    {
        kept = bits;
    }
    __device__ uint4 finish(const Arithmetic &)
    {
        return kept;
    }
};

template <typename Reducer> constexpr bool ONLY_MOVES = std::is_same<Reducer, NoReduction>::value;

#endif
