/* Vectors of the widest registers that this file is compiled for: loads and stores of part of one,
 * and conversions between float32 and the small float formats. */
#ifndef UTILS_REDUCE_VECTOR_H
#define UTILS_REDUCE_VECTOR_H

#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define VECTOR_INLINE static inline __attribute__((always_inline, unused))

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names */

/* A vector of `element`, as many as a register holds of `lane`, and its load and store. */
#define DEFINE_VECTOR(name, element, lane)                                           \
    typedef element name                                                             \
        __attribute__((vector_size(VECTOR_BYTES / sizeof(lane) * sizeof(element)))); \
    VECTOR_INLINE name name##_load(const char *from, size_t bytes)                   \
    {                                                                                \
        name value = {0};                                                            \
        load_bytes(&value, sizeof(value), from, bytes);                              \
        return value;                                                                \
    }                                                                                \
    VECTOR_INLINE void name##_store(char *to, name value, size_t bytes)              \
    {                                                                                \
        store_bytes(to, &value, sizeof(value), bytes);                               \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

VECTOR_INLINE void load_bytes(void *value, size_t size, const char *from, size_t bytes)
{
    if (bytes == size) {
        memcpy(value, from, size);
        return;
    }
#if defined(__AVX512BW__)
    __m512i part = _mm512_maskz_loadu_epi8(((uint64_t)1 << bytes) - 1, from);
    memcpy(value, &part, size);
#else
#if defined(__AVX2__)
    if (size == VECTOR_BYTES && bytes % sizeof(int) == 0) {
        __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32((int)bytes),
                                          _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
        __m256i part = _mm256_maskload_epi32((const int *)from, mask);
        memcpy(value, &part, size);
        return;
    }
#endif
    memcpy(value, from, bytes);
#endif
}

VECTOR_INLINE void store_bytes(char *to, const void *value, size_t size, size_t bytes)
{
    if (bytes == size) {
        memcpy(to, value, size);
        return;
    }
#if defined(__AVX512BW__)
    __m512i part = {0};
    memcpy(&part, value, size);
    _mm512_mask_storeu_epi8(to, ((uint64_t)1 << bytes) - 1, part);
#else
    memcpy(to, value, bytes);
#endif
}

DEFINE_VECTOR(i8v, int8_t, int8_t)
DEFINE_VECTOR(u8v, uint8_t, uint8_t)
DEFINE_VECTOR(i16v, int16_t, int16_t)
DEFINE_VECTOR(u16v, uint16_t, uint16_t)
DEFINE_VECTOR(i32v, int32_t, int32_t)
DEFINE_VECTOR(u32v, uint32_t, uint32_t)
DEFINE_VECTOR(i64v, int64_t, int64_t)
DEFINE_VECTOR(u64v, uint64_t, uint64_t)
DEFINE_VECTOR(f32v, float, float)
DEFINE_VECTOR(f64v, double, double)
/* The bits of as many small floats as widen to one f32v. */
DEFINE_VECTOR(bits8v, uint8_t, float)
DEFINE_VECTOR(bits16v, uint16_t, float)

/* Lane by lane, `mask ? a : b`, where the mask is the result of a comparison. */
#define SELECT(mask, a, b) \
    ((__typeof__(a))(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b))))

#define FLOAT_SIGN 0x80000000U
#define FLOAT_INFINITY 0x7f800000
#define FLOAT_NAN 0x7fc00000
#define FLOAT_MANTISSA 0x7fffff
#define FLOAT_BIAS 127

VECTOR_INLINE i32v greater_lanes(i32v a, i32v b)
{
#if defined(__AVX512BW__)
    return (i32v)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (i32v)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return SELECT(a > b, a, b);
#endif
}

/* The greater of lanes 0 and 1, of lanes 2 and 3, and so on: first those of `a`, then of `b`. */
VECTOR_INLINE i32v greater_neighbours(i32v a, i32v b)
{
#if defined(__AVX512BW__)
    const i32v even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return greater_lanes(
        (i32v)_mm512_permutex2var_epi32((__m512i)a, (__m512i)even, (__m512i)b),
        (i32v)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(even + 1), (__m512i)b));
#elif defined(__AVX2__)
    i32v in_halves =
        greater_lanes((i32v)_mm256_shuffle_ps((__m256)a, (__m256)b, _MM_SHUFFLE(2, 0, 2, 0)),
                      (i32v)_mm256_shuffle_ps((__m256)a, (__m256)b, _MM_SHUFFLE(3, 1, 3, 1)));
    return (i32v)_mm256_permute4x64_epi64((__m256i)in_halves, _MM_SHUFFLE(3, 1, 2, 0));
#else
    return greater_lanes((i32v){a[0], a[2], b[0], b[2]}, (i32v){a[1], a[3], b[1], b[3]});
#endif
}

/* The compilers split these four into halves unless told the instruction. */
VECTOR_INLINE i32v widen16(bits16v bits)
{
#if defined(__AVX512BW__)
    return (i32v)_mm512_cvtepu16_epi32((__m256i)bits);
#elif defined(__AVX2__)
    return (i32v)_mm256_cvtepu16_epi32((__m128i)bits);
#elif defined(__aarch64__)
    return (i32v)vmovl_u16((uint16x4_t)bits);
#else
    return __builtin_convertvector(bits, i32v);
#endif
}

VECTOR_INLINE i32v widen8(bits8v bits)
{
#if defined(__AVX512BW__)
    return (i32v)_mm512_cvtepu8_epi32((__m128i)bits);
#elif defined(__AVX2__)
    return (i32v)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bits));
#else
    return __builtin_convertvector(bits, i32v);
#endif
}

VECTOR_INLINE bits16v narrow16(i32v bits)
{
#if defined(__AVX512BW__)
    return (bits16v)_mm512_cvtepi32_epi16((__m512i)bits);
#elif defined(__AVX2__)
    __m256i in_halves = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi64x(0x0d0c090805040100));
    return (bits16v)_mm256_castsi256_si128(
        _mm256_permute4x64_epi64(in_halves, _MM_SHUFFLE(2, 0, 2, 0)));
#elif defined(__aarch64__)
    return (bits16v)vmovn_u32((uint32x4_t)bits);
#else
    return __builtin_convertvector(bits, bits16v);
#endif
}

VECTOR_INLINE bits8v narrow8(i32v bits)
{
#if defined(__AVX512BW__)
    return (bits8v)_mm512_cvtepi32_epi8((__m512i)bits);
#elif defined(__AVX2__)
    __m256i in_halves = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi32(0x0c080400));
    __m256i joined = _mm256_permutevar8x32_epi32(in_halves, _mm256_set1_epi64x((int64_t)4 << 32));
    return (bits8v)_mm_cvtsi128_si64(_mm256_castsi256_si128(joined));
#else
    return __builtin_convertvector(narrow16(bits), bits8v);
#endif
}

/* A float format below 32 bits. The codes are those of its positive values. */
typedef struct {
    int bits, mantissa_bits, bias;
    int largest;  /* finite */
    int infinity; /* the code that float32's infinity becomes */
    int overflow; /* the code that a finite value too large for the format becomes */
    int nan;
} small_float_t;

#define FLOAT16_FORMAT ((small_float_t){16, 10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7e00})
#define E5M2_FORMAT ((small_float_t){8, 2, 15, 0x7b, 0x7c, 0x7b, 0x7f})
#define E4M3_FORMAT ((small_float_t){8, 3, 7, 0x7e, 0x7e, 0x7e, 0x7f})

VECTOR_INLINE i32v splat(int value)
{
    return (i32v){0} + value;
}

VECTOR_INLINE f32v power_of_two(int exponent)
{
    return (f32v)splat((exponent + FLOAT_BIAS) << 23);
}

VECTOR_INLINE f32v small_float_decode(i32v bits, small_float_t format)
{
    i32v code = bits & ((1 << (format.bits - 1)) - 1);
    i32v value = (code << (23 - format.mantissa_bits)) + ((127 - format.bias) << 23);
    f32v denormal =
        __builtin_convertvector(code, f32v) * power_of_two(1 - format.bias - format.mantissa_bits);
    value = SELECT(code < (1 << format.mantissa_bits), (i32v)denormal, value);
    value = SELECT(code > format.largest, splat(FLOAT_INFINITY), value);
    value = SELECT(code > format.infinity, splat(FLOAT_NAN), value);
    return (f32v)((u32v)value | (u32v)(bits ^ code) << (32 - format.bits));
}

VECTOR_INLINE i32v small_float_encode(f32v value, small_float_t format)
{
    int dropped = 23 - format.mantissa_bits;
    i32v magnitude = (i32v)((u32v)value & ~FLOAT_SIGN);
    i32v rebiased = magnitude - ((127 - format.bias) << 23);
    i32v code = (rebiased + ((1 << (dropped - 1)) - 1) + (rebiased >> dropped & 1)) >> dropped;
    /* In a sum with this, the last place is worth one denormal step: the adder does the rounding.
     */
    f32v anchor = power_of_two(1 - format.bias + dropped);
    i32v denormal = (i32v)((f32v)magnitude + anchor) - (i32v)anchor;
    code = SELECT(rebiased < (1 << 23), denormal, code);
    code = SELECT(code > format.largest, splat(format.overflow), code);
    code = SELECT(magnitude == FLOAT_INFINITY, splat(format.infinity), code);
    code = SELECT(magnitude > FLOAT_INFINITY, splat(format.nan), code);
    return code | (i32v)(((u32v)value & FLOAT_SIGN) >> (32 - format.bits));
}

VECTOR_INLINE f32v float16_decode(bits16v bits)
{
#if defined(__AVX512BW__)
    return (f32v)_mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
    return (f32v)_mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
    return (f32v)vcvt_f32_f16((float16x4_t)bits);
#else
    return small_float_decode(widen16(bits), FLOAT16_FORMAT);
#endif
}

VECTOR_INLINE bits16v float16_encode(f32v value)
{
#if defined(__AVX512BW__)
    return (bits16v)_mm512_maskz_cvtps_ph(0xffff, (__m512)value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (bits16v)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (bits16v)vcvt_f16_f32((float32x4_t)value);
#else
    return narrow16(small_float_encode(value, FLOAT16_FORMAT));
#endif
}

VECTOR_INLINE f32v bfloat16_decode(bits16v bits)
{
    return (f32v)((u32v)widen16(bits) << 16);
}

/* Any NaN here came from a bfloat16 or from the processor, so its low half is zero and rounding
 * cannot carry it into another value. */
VECTOR_INLINE bits16v bfloat16_encode(f32v value)
{
    u32v bits = (u32v)value;
    return narrow16((i32v)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

VECTOR_INLINE f32v e4m3_decode(bits8v bits)
{
    return small_float_decode(widen8(bits), E4M3_FORMAT);
}

VECTOR_INLINE bits8v e4m3_encode(f32v value)
{
    return narrow8(small_float_encode(value, E4M3_FORMAT));
}

VECTOR_INLINE f32v e5m2_decode(bits8v bits)
{
    return small_float_decode(widen8(bits), E5M2_FORMAT);
}

VECTOR_INLINE bits8v e5m2_encode(f32v value)
{
    return narrow8(small_float_encode(value, E5M2_FORMAT));
}

#endif
