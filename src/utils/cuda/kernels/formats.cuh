/* How each element type is stored, what it is accumulated in, and what the ops do to that. These
 * give the same bits as the host's kernels; the build turns fused multiply-add off. */
#ifndef UTILS_CUDA_KERNELS_FORMATS_CUH
#define UTILS_CUDA_KERNELS_FORMATS_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <type_traits>

#include "tutti_team_lib.h"

/* Applies `expression` of `x` and `y` to each lane, so that the op is chosen once for a vector. */
#define EACH_LANE(expression)                                  \
    _Pragma("unroll") for (int lane = 0; lane < Lanes; lane++) \
    {                                                          \
        Value x = sums[lane];                                  \
        Value y = next[lane];                                  \
        sums[lane] = (expression);                             \
    }                                                          \
    return

template <typename Real> struct FloatMath {
    using Value = Real;
    using Accumulated = Real;            /* how an accumulator is stored */
    static constexpr bool COMMON = true; /* its sums get the fastest path */

    /* A NaN wins, and -0 is less than +0. */
    static __device__ Value pick(Value x, Value y, bool least)
    {
        bool first = x == y ? signbit(x) == least : isnan(x) || (least ? x < y : x > y);
        return first ? x : y;
    }

    template <int Lanes>
    static __device__ void combine(tutti_op_t op, Value *sums, const Value *next, bool complex)
    {
        if (op == TUTTI_MIN || op == TUTTI_MAX) {
            EACH_LANE(pick(x, y, op == TUTTI_MIN));
        }
        if (op != TUTTI_PROD) {
            EACH_LANE(x + y);
        }
        if (!complex) {
            EACH_LANE(x * y);
        }
#pragma unroll
        for (int lane = 0; lane < Lanes; lane += 2) {
            Value real = sums[lane] * next[lane] - sums[lane + 1] * next[lane + 1];
            sums[lane + 1] = sums[lane] * next[lane + 1] + sums[lane + 1] * next[lane];
            sums[lane] = real;
        }
    }

    static __device__ Value prepare(tutti_op_t op, Value value, tutti_scale_t scale)
    {
        return op == TUTTI_SCALED_SUM ? value * static_cast<Value>(scale.real) : value;
    }

    static __device__ __noinline__ Value divide(Value sum, int divisor)
    {
        return sum / static_cast<Value>(divisor);
    }

    /* The same without calls, for the fastest path. Dividing by a power of two is multiplying. */
    template <int Lanes> static __device__ void divide_lanes(Value *sums, int divisor)
    {
        Value by = static_cast<Value>(divisor);
        Value inverse = 1 / by;
        if (divisor & (divisor - 1)) {
#pragma unroll
            for (int lane = 0; lane < Lanes; lane++)
                sums[lane] /= by;
            return;
        }
#pragma unroll
        for (int lane = 0; lane < Lanes; lane++)
            sums[lane] *= inverse;
    }
};

template <typename Real> struct Float : FloatMath<Real> {
    using Stored = Real;
    static __device__ Real decode(Real value)
    {
        return value;
    }
    static __device__ Real encode(Real value)
    {
        return value;
    }
};

struct Float16 : FloatMath<float> {
    using Stored = uint16_t;
    static __device__ float decode(Stored bits)
    {
        return __half2float(__ushort_as_half(bits));
    }
    static __device__ Stored encode(float value)
    {
        return __half_as_ushort(__float2half_rn(value));
    }
};

struct Bfloat16 : FloatMath<float> {
    using Stored = uint16_t;
    static __device__ float decode(Stored bits)
    {
        return __uint_as_float(static_cast<uint32_t>(bits) << 16);
    }
    static __device__ Stored encode(float value)
    {
        return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    }
};

/* `Infinity` is the code that an infinity becomes; finite values saturate at `Largest`. */
template <int Mantissa, int Bias, int Largest, int Infinity> struct Float8 : FloatMath<float> {
    using Stored = uint8_t;
    static constexpr bool COMMON = false;

    static __device__ float decode(Stored bits)
    {
        int code = bits & 0x7f;
        float value = __int_as_float((code << (23 - Mantissa)) + ((127 - Bias) << 23));
        if (code < 1 << Mantissa)
            value = code * __int_as_float((128 - Bias - Mantissa) << 23);
        if (code > Largest)
            value = __int_as_float(code > Infinity ? 0x7fc00000 : 0x7f800000);
        return bits & 0x80 ? -value : value;
    }

    static __device__ Stored encode(float value)
    {
        const int dropped = 23 - Mantissa;
        const float anchor = __int_as_float((128 - Bias + dropped) << 23);
        int rebiased = __float_as_int(fabsf(value)) - ((127 - Bias) << 23);
        int code = (rebiased + ((1 << (dropped - 1)) - 1) + (rebiased >> dropped & 1)) >> dropped;
        if (rebiased < 1 << 23)
            code = __float_as_int(fabsf(value) + anchor) - __float_as_int(anchor);
        code = isnan(value) ? 0x7f : isinf(value) ? Infinity : min(code, Largest);
        return code | (signbit(value) ? 0x80 : 0);
    }
};

using Float8E4M3 = Float8<3, 7, 0x7e, 0x7e>;
using Float8E5M2 = Float8<2, 15, 0x7b, 0x7c>;

/* Sums and products are taken in `Unsigned`, where they wrap. */
template <typename Whole, typename Unsigned> struct Integer {
    using Stored = Whole;
    using Value = Whole;
    using Accumulated = Whole;
    static constexpr bool COMMON = sizeof(Whole) >= 4;
    static __device__ Value decode(Stored value)
    {
        return value;
    }
    static __device__ Stored encode(Value value)
    {
        return value;
    }
    /* Only a wrapped average; an exact one uses Mean. */
    static __device__ __noinline__ Value divide(Value sum, int divisor)
    {
        return static_cast<Value>(sum / divisor);
    }

    static __device__ Value prepare(tutti_op_t op, Value value, tutti_scale_t scale)
    {
        if (op == TUTTI_SCALED_SUM)
            return static_cast<Unsigned>(value) * static_cast<Unsigned>(scale.whole);
        return op >= TUTTI_LAND && op <= TUTTI_LXOR ? value != 0 : value;
    }

    template <int Lanes>
    static __device__ void combine(tutti_op_t op, Value *sums, const Value *next, bool)
    {
        switch (op) {
        case TUTTI_SUM:
        case TUTTI_SCALED_SUM:
        case TUTTI_WRAPPED_AVG:
            EACH_LANE(static_cast<Unsigned>(x) + static_cast<Unsigned>(y));
        case TUTTI_PROD:
            EACH_LANE(static_cast<Unsigned>(x) * static_cast<Unsigned>(y));
        case TUTTI_MIN:
            EACH_LANE(x < y ? x : y);
        case TUTTI_MAX:
            EACH_LANE(x > y ? x : y);
        case TUTTI_LAND:
        case TUTTI_BAND:
            EACH_LANE(x & y);
        case TUTTI_LOR:
        case TUTTI_BOR:
            EACH_LANE(x | y);
        default:
            EACH_LANE(x ^ y);
        }
    }
};

/* An average of integers: `Wide` holds their sum exactly. */
template <typename Whole, typename Wide> struct Mean {
    using Stored = Whole;
    using Value = Wide;
    using Accumulated = std::conditional_t<sizeof(Whole) == 8, Wide, double>;
    static constexpr bool COMMON = false;
    static __device__ Value decode(Stored value)
    {
        return value;
    }
    static __device__ Stored encode(Value value)
    {
        return static_cast<Stored>(value);
    }
    static __device__ Value prepare(tutti_op_t, Value value, tutti_scale_t)
    {
        return value;
    }
    static __device__ __noinline__ Value divide(Value sum, int divisor)
    {
        return sum / divisor;
    }

    template <int Lanes>
    static __device__ void combine(tutti_op_t, Value *sums, const Value *next, bool)
    {
        EACH_LANE(x + y);
    }
};

#endif
