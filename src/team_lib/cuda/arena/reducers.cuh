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

    __device__ uint4 finish(const Arithmetic &arithmetic)
    {
        if (arithmetic.op == TUTTI_AVG)
            Float<float>::divide_lanes<FLOATS>(sums, arithmetic.sources);
        return make_uint4(Word::pack(sums), Word::pack(sums + Word::FLOATS),
                          Word::pack(sums + 2 * Word::FLOATS), Word::pack(sums + 3 * Word::FLOATS));
    }
};

/* Every type and op, chosen anew for each vector. */
struct AnyReduction {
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

/* For the calls that only move data. With one source, it copies that to many outputs. */
struct NoReduction {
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
