/* A reducer makes one vector of a result: `add` gets the sources in rank order. Each has kernels of
 * its own, so only the sums and averages that training and serving use are written out. */
#ifndef TEAM_LIB_CUDA_ARENA_REDUCERS_CUH
#define TEAM_LIB_CUDA_ARENA_REDUCERS_CUH

#include "team_lib/cuda/arena/tiles.cuh"

/* For the reducers that have no use for `end_four`, which follows every fourth source and the last
 * if loads are in flight for four. */
struct OneByOne {
    __device__ void end_four(const Arithmetic &, int)
    {
    }
};

/* How a word of 32 bits holds floats. */
struct OneFloat32 {
    static constexpr int FLOATS = 1;
    static constexpr unsigned MINUS_ZERO = 0x80000000;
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
    static constexpr unsigned MINUS_ZERO = 0x80008000;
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
    static constexpr unsigned MINUS_ZERO = 0x80008000;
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

template <typename Word> struct FloatSum : OneByOne {
    static constexpr int VECTORS = 2, VECTORS_OF_A_PAIR = 4;
    static constexpr bool NEEDS_SCALES = false;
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

/* The same in the tree order, four sources at a time. The tree of fewer sources is that of `Leaves`
 * whose last are -0, so its levels can stay in registers. */
template <typename Word, int Leaves> struct FloatTree {
    static constexpr int VECTORS = LOADS_IN_FLIGHT / 4;
    static constexpr int VECTORS_OF_A_PAIR = 0; /* two sources take the serial kernels */
    static constexpr bool NEEDS_SCALES = false;
    static_assert(Leaves == 8 || Leaves == 16, "it has one or two eights of two fours");
    FloatSum<Word> first_eight, eight;
    uint4 four[4];

    __device__ FloatTree()
    {
        clear_four();
    }

    __device__ void clear_four()
    {
#pragma unroll
        for (uint4 &bits : four)
            bits =
                make_uint4(Word::MINUS_ZERO, Word::MINUS_ZERO, Word::MINUS_ZERO, Word::MINUS_ZERO);
    }

    __device__ void add(const Arithmetic &, int source, uint4 bits)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            four[i] = i == (source & 3) ? uint4{bits} : uint4{four[i]};
    }

    __device__ void end_four(const Arithmetic &arithmetic, int first)
    {
        FloatSum<Word> pairs[2];
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i / 2].add(arithmetic, first + i, four[i]);
        clear_four();
        if (Leaves > 8 && first == 8) {
            first_eight = eight;
            eight = {};
        }
        pairs[0].add(pairs[1]);
        eight.add(pairs[0]);
    }

    __device__ uint4 finish(const Arithmetic &arithmetic)
    {
        first_eight.add(eight);
        return first_eight.finish(arithmetic);
    }
};

/* Every type and op, chosen anew for each vector. */
struct AnyReduction : OneByOne {
    static constexpr int VECTORS = 2, VECTORS_OF_A_PAIR = 2;
    static constexpr bool NEEDS_SCALES = true;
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
struct AnyTree : OneByOne {
    static constexpr int VECTORS = 2, VECTORS_OF_A_PAIR = 0, LEVELS = 4;
    static constexpr bool NEEDS_SCALES = true;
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
struct NoReduction : OneByOne {
    static constexpr int VECTORS = LOADS_IN_FLIGHT, VECTORS_OF_A_PAIR = LOADS_IN_FLIGHT;
    static constexpr bool NEEDS_SCALES = false;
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
