/* The compressed runs of utils/compression.h, with the same bits as the host's kernels give. A
 * thread has a *share* of a block, and its neighbours in the warp have the rest. */
#ifndef UTILS_CUDA_KERNELS_COMPRESSION_CUH
#define UTILS_CUDA_KERNELS_COMPRESSION_CUH

#include "utils/compression.h"
#include "utils/cuda/kernels/vectors.cuh"

constexpr int SHARE = 8;

struct Share {
    float values[SHARE];
};

/* ---- The formats with scales. Magnitudes are a float's bits, which order like the floats, with
 * infinity above the others and NaN above all. ---- */

constexpr unsigned INFINITE_MAGNITUDE = 0x7f800000;

struct Int8Blocks {
    static constexpr int SCALE_BYTES = 2;

    static __device__ unsigned scale_for(unsigned largest)
    {
        unsigned quotient = __float_as_uint(__uint_as_float(largest) / INT8_LARGEST_CODE);
        return largest >= INFINITE_MAGNITUDE ? unsigned{INT8_NAN_SCALE}
                                             : max((quotient + 0xffff) >> 16, 1U);
    }
    /* In a sum with the anchor, the last place is worth 1: the adder does the rounding. */
    static __device__ uint8_t encode(float value, unsigned scale)
    {
        return static_cast<uint8_t>(__float_as_uint(value / Bfloat16::decode(scale) + 0x1.8p23F));
    }
    static __device__ float decode(uint8_t code, unsigned scale)
    {
        return static_cast<int8_t>(code) * Bfloat16::decode(scale);
    }
};

struct Mxfp8Blocks {
    static constexpr int SCALE_BYTES = 1;

    static __device__ unsigned scale_for(unsigned largest)
    {
        int exponent = static_cast<int>((largest + (0x7fffff - E4M3_LARGEST_MANTISSA)) >> 23);
        return largest >= INFINITE_MAGNITUDE ? int{MXFP8_NAN_SCALE}
                                             : max(exponent - E4M3_LARGEST_EXPONENT, 0);
    }
    static __device__ uint8_t encode(float value, unsigned scale)
    {
        return Float8E4M3::encode(value * __uint_as_float((2 * 127 - scale) << 23));
    }
    static __device__ float decode(uint8_t code, unsigned scale)
    {
        unsigned power = max(scale << 23, 1U << 22); /* 2^-127 is a denormal */
        return Float8E4M3::decode(code) *
               __uint_as_float(scale == MXFP8_NAN_SCALE ? 0x7fc00000 : power);
    }
};

/* For a whole warp. */
static inline __device__ unsigned largest_of_block(const Share &share)
{
    unsigned largest = 0;
#pragma unroll
    for (float value : share.values)
        largest = max(largest, __float_as_uint(value) & 0x7fffffff);
#pragma unroll
    for (int distance = 1; distance < COMPRESSION_BLOCK / SHARE; distance *= 2)
        largest = max(largest, __shfl_sync(~0U, largest, threadIdx.x % warpSize ^ distance));
    return largest;
}

/* ---- A run. `at` is a share's first element; beyond the last block, shares are zeros. ---- */

struct CompressedRun {
    tutti_compression_t format;
    size_t count;
    bool aligned; /* to a vector */

    __device__ size_t padded_count() const
    {
        return (count + COMPRESSION_BLOCK - 1) / COMPRESSION_BLOCK * COMPRESSION_BLOCK;
    }

    template <typename Blocks> __device__ size_t place_of_scale(size_t at) const
    {
        return padded_count() + at / COMPRESSION_BLOCK * Blocks::SCALE_BYTES;
    }

    template <typename Blocks> __device__ Share decode_blocks(const uint8_t *run, size_t at) const
    {
        Vector<uint8_t> codes = {};
        if (aligned) {
            uint2 words = *reinterpret_cast<const uint2 *>(run + at);
            codes.bits = make_uint4(words.x, words.y, 0, 0);
        } else {
            codes.bits = load_anywhere(run + at, SHARE);
        }
        unsigned scale = 0;
#pragma unroll
        for (int i = 0; i < Blocks::SCALE_BYTES; i++)
            scale |= unsigned{run[place_of_scale<Blocks>(at) + i]} << 8 * i;
        Share share;
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            share.values[i] = Blocks::decode(codes.lanes[i], scale);
        return share;
    }

    template <typename Blocks>
    __device__ void encode_blocks(uint8_t *run, size_t at, const Share &share) const
    {
        unsigned scale = Blocks::scale_for(largest_of_block(share));
        if (at >= padded_count())
            return;
        Vector<uint8_t> codes = {};
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            codes.lanes[i] = Blocks::encode(share.values[i], scale);
        if (aligned)
            *reinterpret_cast<uint2 *>(run + at) = make_uint2(codes.bits.x, codes.bits.y);
        else
            store_anywhere(run + at, codes.bits, SHARE);
#pragma unroll
        for (int i = 0; i < Blocks::SCALE_BYTES; i++)
            if (at % COMPRESSION_BLOCK == 0)
                run[place_of_scale<Blocks>(at) + i] = static_cast<uint8_t>(scale >> 8 * i);
    }

    __device__ Share decode(const uint8_t *run, size_t at) const
    {
        Share share = {};
        if (at >= padded_count())
            return share;
        if (format == TUTTI_COMPRESS_INT8)
            return decode_blocks<Int8Blocks>(run, at);
        if (format == TUTTI_COMPRESS_MXFP8)
            return decode_blocks<Mxfp8Blocks>(run, at);
        const uint8_t *from = run + at * sizeof(uint16_t);
        Vector<uint16_t> codes = {aligned ? *reinterpret_cast<const uint4 *>(from)
                                          : load_anywhere(from, VECTOR_BYTES)};
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            share.values[i] = Bfloat16::decode(codes.lanes[i]);
        return share;
    }

    /* For a whole warp. */
    __device__ void encode(uint8_t *run, size_t at, const Share &share) const
    {
        if (format == TUTTI_COMPRESS_INT8)
            return encode_blocks<Int8Blocks>(run, at, share);
        if (format == TUTTI_COMPRESS_MXFP8)
            return encode_blocks<Mxfp8Blocks>(run, at, share);
        if (at >= padded_count())
            return;
        uint8_t *to = run + at * sizeof(uint16_t);
        Vector<uint16_t> codes;
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            codes.lanes[i] = Bfloat16::encode(share.values[i]);
        if (aligned)
            *reinterpret_cast<uint4 *>(to) = codes.bits;
        else
            store_anywhere(to, codes.bits, VECTOR_BYTES);
    }
};

#endif
