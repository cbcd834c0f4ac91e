/* Every reduction kernel, from one definition. The build compiles this file once for each
 * instruction set. Which lane an element falls in depends on its index and never on its address, so
 * that ranks with differently aligned buffers still compute the same bits. */
#include "utils/basics.h"
#include "utils/reduce/instruction_set.h"
#include "utils/reduce/vector.h"

/* GCC 14 does not see that the tree's stack is written before it is read. */
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names */

#define SAME(x) (x)
#define TRUTH(x) ((__typeof__(x))((x) != 0) & 1)
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))
#define LESSER(a, b) SELECT((a) < (b), a, b)
#define GREATER(a, b) SELECT((a) > (b), a, b)

/* A NaN wins. Equal values differ at most in the sign of zero, which AND and OR settle. */
#define DEFINE_FLOAT_ORDER(vector, bits)                     \
    VECTOR_INLINE vector vector##_min(vector a, vector b)    \
    {                                                        \
        bits least = (bits)SELECT((a < b) | (a != a), a, b); \
        return (vector)(least | ((a == b) & (bits)a));       \
    }                                                        \
    VECTOR_INLINE vector vector##_max(vector a, vector b)    \
    {                                                        \
        bits most = (bits)SELECT((a > b) | (a != a), a, b);  \
        return (vector)(most & ((a != b) | (bits)a));        \
    }

/* NOLINTBEGIN(misc-redundant-expression): `a != a` finds the NaNs */
DEFINE_FLOAT_ORDER(f32v, i32v)
DEFINE_FLOAT_ORDER(f64v, i64v)
/* NOLINTEND(misc-redundant-expression) */

#define DEFINE_COMPLEX_PRODUCT(vector)                                                 \
    VECTOR_INLINE vector vector##_complex_product(vector a, vector b)                  \
    {                                                                                  \
        vector real = a, imaginary = a, swapped = b, signs = b;                        \
        _Pragma("GCC unroll 16") for (size_t i = 0; i < sizeof(a) / sizeof(a[0]); i++) \
        {                                                                              \
            real[i] = a[i & ~(size_t)1];                                               \
            imaginary[i] = a[i | 1];                                                   \
            swapped[i] = b[i ^ 1];                                                     \
            signs[i] = i & 1 ? 1 : -1;                                                 \
        }                                                                              \
        return real * b + imaginary * swapped * signs;                                 \
    }

DEFINE_COMPLEX_PRODUCT(f32v)
DEFINE_COMPLEX_PRODUCT(f64v)

/* What an op does besides combining. With WIDE, accumulators are stored in the working type.
 * Without ROUNDS every bracketing gives the same bits, so a tree is reduced from left to right. */
enum { PLAIN = 0, WIDE = 1, DIVIDES = 2, SCALES = 4, SCALES_WHOLE = 8, ROUNDS = 16 };

/* Up to three sources have the same bracketing in both orders. */
enum { MIN_TREE_SOURCES = 4, MAX_TREE_LEVELS = 28 };

/* A source is often in another core's cache, and the processor's own prefetcher stops at each page.
 * But many sources keep the memory busy by themselves: with eight, prefetching costs a quarter. */
enum { UNROLL = 4, PREFETCH_BYTES = 2048, MAX_PREFETCHED_SOURCES = 4 };

VECTOR_INLINE void prefetch(const tutti_local_reduce_t *reduce, size_t at, size_t bytes)
{
    for (int source = 0; source < reduce->source_count; source++)
        _Pragma("GCC unroll 4") for (size_t line = 0; line < bytes; line += CACHE_LINE)
            __builtin_prefetch((const char *)reduce->sources[source] + at + line + PREFETCH_BYTES);
}

/* The kernel `name` reads vectors of type `stored`, turns them into `working` vectors with DECODE,
 * reduces those with COMBINE and writes them through ENCODE. An element has `parts` lanes.
 *
 * name_step reduces `width` vectors of `lanes` lanes from lane `at`. It loads all sources before it
 * stores, which is what lets an output be a source.
 *
 * name_tree takes the sources eight at a time, each with a load instruction of its own: in fours,
 * eight sources took up to a quarter longer. A stack has the subtrees that still lack a right
 * neighbour. Each eight complete one for each low bit that is set in their number, and the last
 * all. */
#define DEFINE_KERNEL(name, stored, working, parts, DECODE, COMBINE, ENCODE, traits)              \
    VECTOR_INLINE working name##_get(const tutti_local_reduce_t *reduce, int source, size_t at,   \
                                     size_t lanes)                                                \
    {                                                                                             \
        const char *from = reduce->sources[source];                                               \
        working value;                                                                            \
        stored bits;                                                                              \
        if ((traits)&WIDE && reduce->from_accumulators)                                           \
            return working##_load(from + at * sizeof(value[0]), lanes * sizeof(value[0]));        \
        bits = stored##_load(from + at * sizeof(bits[0]), lanes * sizeof(bits[0]));               \
        value = DECODE(bits);                                                                     \
        if ((traits)&SCALES_WHOLE)                                                                \
            return value * (__typeof__(value[0]))reduce->scales[source].whole;                    \
        return (traits)&SCALES ? value * (__typeof__(value[0]))reduce->scales[source].real        \
                               : value;                                                           \
    }                                                                                             \
    VECTOR_INLINE void name##_put(const tutti_local_reduce_t *reduce, char *to, working value,    \
                                  size_t at, size_t lanes)                                        \
    {                                                                                             \
        if ((traits)&WIDE && reduce->to_accumulators) {                                           \
            working##_store(to + at * sizeof(value[0]), value, lanes * sizeof(value[0]));         \
            return;                                                                               \
        }                                                                                         \
        stored bits = ENCODE(value);                                                              \
        stored##_store(to + at * sizeof(bits[0]), bits, lanes * sizeof(bits[0]));                 \
    }                                                                                             \
    VECTOR_INLINE void name##_serial(const tutti_local_reduce_t *reduce, int first, int count,    \
                                     working *sums, size_t at, int width, size_t lanes)           \
    {                                                                                             \
        _Pragma("GCC unroll 4") for (int i = 0; i < width; i++) sums[i] =                         \
            name##_get(reduce, first, at + i * lanes, lanes);                                     \
        for (int source = 1; source < count; source++) {                                          \
            _Pragma("GCC unroll 4") for (int i = 0; i < width; i++)                               \
            {                                                                                     \
                working next = name##_get(reduce, first + source, at + i * lanes, lanes);         \
                sums[i] = COMBINE(sums[i], next);                                                 \
            }                                                                                     \
        }                                                                                         \
    }                                                                                             \
    VECTOR_INLINE void name##_join(working *sums, const working *left, const working *right,      \
                                   int width)                                                     \
    {                                                                                             \
        _Pragma("GCC unroll 4") for (int i = 0; i < width; i++) sums[i] =                         \
            COMBINE(left[i], right[i]);                                                           \
    }                                                                                             \
    VECTOR_INLINE void name##_up_to_four(const tutti_local_reduce_t *reduce, int first,           \
                                         working *sums, size_t at, int width, size_t lanes)       \
    {                                                                                             \
        working right[UNROLL];                                                                    \
        if (reduce->source_count - first < 4) {                                                   \
            name##_serial(reduce, first, reduce->source_count - first, sums, at, width, lanes);   \
            return;                                                                               \
        }                                                                                         \
        name##_serial(reduce, first, 2, sums, at, width, lanes);                                  \
        name##_serial(reduce, first + 2, 2, right, at, width, lanes);                             \
        name##_join(sums, sums, right, width);                                                    \
    }                                                                                             \
    VECTOR_INLINE void name##_tree(const tutti_local_reduce_t *reduce, working *sums, size_t at,  \
                                   int width, size_t lanes)                                       \
    {                                                                                             \
        working stack[MAX_TREE_LEVELS][UNROLL];                                                   \
        for (int first = 0, depth = 0;; first += 8, depth++) {                                    \
            bool is_last = first + 8 >= reduce->source_count;                                     \
            working right[UNROLL];                                                                \
            name##_up_to_four(reduce, first, sums, at, width, lanes);                             \
            if (first + 4 < reduce->source_count) {                                               \
                name##_up_to_four(reduce, first + 4, right, at, width, lanes);                    \
                name##_join(sums, sums, right, width);                                            \
            }                                                                                     \
            for (int bits = first / 8; depth > 0 && (is_last || bits & 1); bits >>= 1)            \
                name##_join(sums, stack[--depth], sums, width);                                   \
            if (is_last)                                                                          \
                return;                                                                           \
            _Pragma("GCC unroll 4") for (int i = 0; i < width; i++) stack[depth][i] = sums[i];    \
        }                                                                                         \
    }                                                                                             \
    VECTOR_INLINE void name##_step(const tutti_local_reduce_t *reduce, bool as_tree, size_t at,   \
                                   int width, size_t lanes)                                       \
    {                                                                                             \
        working sums[UNROLL];                                                                     \
        if (as_tree)                                                                              \
            name##_tree(reduce, sums, at, width, lanes);                                          \
        else                                                                                      \
            name##_serial(reduce, 0, reduce->source_count, sums, at, width, lanes);               \
        if ((traits)&DIVIDES && !reduce->to_accumulators) {                                       \
            _Pragma("GCC unroll 4") for (int i = 0; i < width; i++) sums[i] /=                    \
                (__typeof__(sums[0][0]))reduce->divisor;                                          \
        }                                                                                         \
        for (int output = 0; output < reduce->output_count; output++) {                           \
            char *to = reduce->outputs[output];                                                   \
            _Pragma("GCC unroll 4") for (int i = 0; i < width; i++)                               \
                name##_put(reduce, to, sums[i], at + i * lanes, lanes);                           \
        }                                                                                         \
    }                                                                                             \
    VECTOR_INLINE void name##_run(const tutti_local_reduce_t *work, bool as_tree)                 \
    {                                                                                             \
        const tutti_local_reduce_t reduce = *work; /* a copy, which no store can alias */         \
        const size_t lanes = sizeof(working) / sizeof(((working){0})[0]);                         \
        size_t end = reduce.count * (parts);                                                      \
        bool prefetches = reduce.source_count <= MAX_PREFETCHED_SOURCES &&                        \
                          !((traits)&WIDE && reduce.from_accumulators);                           \
        size_t at = 0;                                                                            \
        for (; at + UNROLL * lanes <= end; at += UNROLL * lanes) {                                \
            if (prefetches)                                                                       \
                prefetch(&reduce, at *(sizeof(stored) / lanes), UNROLL * sizeof(stored));         \
            name##_step(&reduce, as_tree, at, UNROLL, lanes);                                     \
        }                                                                                         \
        for (; at < end; at += lanes)                                                             \
            name##_step(&reduce, as_tree, at, 1, end - at < lanes ? end - at : lanes);            \
    }                                                                                             \
    __attribute__((noinline)) static void name##_run_tree(const tutti_local_reduce_t *work)       \
    {                                                                                             \
        name##_run(work, true);                                                                   \
    }                                                                                             \
    static void name(const tutti_local_reduce_t *work)                                            \
    {                                                                                             \
        if ((traits)&ROUNDS && UNLIKELY(work->as_tree) && work->source_count >= MIN_TREE_SOURCES) \
            name##_run_tree(work);                                                                \
        else                                                                                      \
            name##_run(work, false);                                                              \
    }

/* Signed and unsigned integers of one width share these. */
#define DEFINE_WIDTH_KERNELS(v)                                                  \
    DEFINE_KERNEL(v##_sum, v, v, 1, SAME, ADD, SAME, PLAIN)                      \
    DEFINE_KERNEL(v##_prod, v, v, 1, SAME, MULTIPLY, SAME, PLAIN)                \
    DEFINE_KERNEL(v##_scaled_sum, v, v, 1, SAME, ADD, SAME, WIDE | SCALES_WHOLE) \
    DEFINE_KERNEL(v##_land, v, v, 1, TRUTH, AND, SAME, PLAIN)                    \
    DEFINE_KERNEL(v##_lor, v, v, 1, TRUTH, OR, SAME, PLAIN)                      \
    DEFINE_KERNEL(v##_lxor, v, v, 1, TRUTH, XOR, SAME, PLAIN)                    \
    DEFINE_KERNEL(v##_band, v, v, 1, SAME, AND, SAME, PLAIN)                     \
    DEFINE_KERNEL(v##_bor, v, v, 1, SAME, OR, SAME, PLAIN)                       \
    DEFINE_KERNEL(v##_bxor, v, v, 1, SAME, XOR, SAME, PLAIN)

#define DEFINE_ORDER_KERNELS(v)                                \
    DEFINE_KERNEL(v##_min, v, v, 1, SAME, LESSER, SAME, PLAIN) \
    DEFINE_KERNEL(v##_max, v, v, 1, SAME, GREATER, SAME, PLAIN)

/* A double holds the sum of 2^20 32-bit integers exactly, and their quotient closely enough that
 * cutting off its fraction is exact too. `via` is the 32-bit type that conversions pass through. */
#define DEFINE_SHORT_AVERAGE(v, element, via)                                     \
    DEFINE_VECTOR(v##_few, element, double)                                       \
    VECTOR_INLINE f64v v##_to_double(v##_few x)                                   \
    {                                                                             \
        return __builtin_convertvector(__builtin_convertvector(x, via), f64v);    \
    }                                                                             \
    VECTOR_INLINE v##_few v##_from_double(f64v x)                                 \
    {                                                                             \
        return __builtin_convertvector(__builtin_convertvector(x, via), v##_few); \
    }                                                                             \
    DEFINE_KERNEL(v##_avg, v##_few, f64v, 1, v##_to_double, ADD, v##_from_double, WIDE | DIVIDES)

/* No vector unit adds or divides 128-bit integers. */
#define DEFINE_LONG_AVERAGE(v, element)                                                        \
    static void v##_avg(const tutti_local_reduce_t *reduce)                                    \
    {                                                                                          \
        for (size_t i = 0; i < reduce->count; i++) {                                           \
            __int128 sum = 0;                                                                  \
            __int128 accumulator;                                                              \
            element value;                                                                     \
            for (int source = 0; source < reduce->source_count; source++) {                    \
                const char *from = reduce->sources[source];                                    \
                if (reduce->from_accumulators)                                                 \
                    memcpy(&accumulator, from + i * sizeof(accumulator), sizeof(accumulator)); \
                else                                                                           \
                    memcpy(&value, from + i * sizeof(value), sizeof(value));                   \
                sum += reduce->from_accumulators ? accumulator : value;                        \
            }                                                                                  \
            value = reduce->to_accumulators ? 0 : (element)(sum / reduce->divisor);            \
            for (int output = 0; output < reduce->output_count; output++) {                    \
                char *to = reduce->outputs[output];                                            \
                if (reduce->to_accumulators)                                                   \
                    memcpy(to + i * sizeof(sum), &sum, sizeof(sum));                           \
                else                                                                           \
                    memcpy(to + i * sizeof(value), &value, sizeof(value));                     \
            }                                                                                  \
        }                                                                                      \
    }

/* Its accumulators are a sum's. No vector unit divides integers, so that is a pass of its own. */
#define DEFINE_WRAPPED_AVERAGE(v, u, element)                                              \
    static void v##_wrapped_avg(const tutti_local_reduce_t *reduce)                        \
    {                                                                                      \
        u##_sum(reduce);                                                                   \
        for (size_t i = 0; !reduce->to_accumulators && i < reduce->count; i++) {           \
            element value;                                                                 \
            memcpy(&value, (char *)reduce->outputs[0] + i * sizeof(value), sizeof(value)); \
            value = (element)(value / reduce->divisor);                                    \
            for (int output = 0; output < reduce->output_count; output++)                  \
                memcpy((char *)reduce->outputs[output] + i * sizeof(value), &value,        \
                       sizeof(value));                                                     \
        }                                                                                  \
    }

#define DEFINE_SUM_KERNELS(name, stored, working, parts, DECODE, ENCODE, wide)              \
    DEFINE_KERNEL(name##_sum, stored, working, parts, DECODE, ADD, ENCODE, (wide) | ROUNDS) \
    DEFINE_KERNEL(name##_avg, stored, working, parts, DECODE, ADD, ENCODE,                  \
                  (wide) | DIVIDES | ROUNDS)                                                \
    DEFINE_KERNEL(name##_scaled_sum, stored, working, parts, DECODE, ADD, ENCODE,           \
                  WIDE | SCALES | ROUNDS)

#define DEFINE_FLOAT_KERNELS(name, stored, working, DECODE, ENCODE, wide)                     \
    DEFINE_SUM_KERNELS(name, stored, working, 1, DECODE, ENCODE, wide)                        \
    DEFINE_KERNEL(name##_prod, stored, working, 1, DECODE, MULTIPLY, ENCODE, (wide) | ROUNDS) \
    DEFINE_KERNEL(name##_min, stored, working, 1, DECODE, working##_min, ENCODE, PLAIN)       \
    DEFINE_KERNEL(name##_max, stored, working, 1, DECODE, working##_max, ENCODE, PLAIN)

#define DEFINE_COMPLEX_KERNELS(name, v)                  \
    DEFINE_SUM_KERNELS(name, v, v, 2, SAME, SAME, PLAIN) \
    DEFINE_KERNEL(name##_prod, v, v, 2, SAME, v##_complex_product, SAME, ROUNDS)

DEFINE_VECTOR(i32_per_double, int32_t, double)
DEFINE_VECTOR(u32_per_double, uint32_t, double)

DEFINE_WIDTH_KERNELS(u8v)
DEFINE_WIDTH_KERNELS(u16v)
DEFINE_WIDTH_KERNELS(u32v)
DEFINE_WIDTH_KERNELS(u64v)
DEFINE_ORDER_KERNELS(i8v)
DEFINE_ORDER_KERNELS(u8v)
DEFINE_ORDER_KERNELS(i16v)
DEFINE_ORDER_KERNELS(u16v)
DEFINE_ORDER_KERNELS(i32v)
DEFINE_ORDER_KERNELS(u32v)
DEFINE_ORDER_KERNELS(i64v)
DEFINE_ORDER_KERNELS(u64v)
DEFINE_SHORT_AVERAGE(i8v, int8_t, i32_per_double)
DEFINE_SHORT_AVERAGE(u8v, uint8_t, i32_per_double)
DEFINE_SHORT_AVERAGE(i16v, int16_t, i32_per_double)
DEFINE_SHORT_AVERAGE(u16v, uint16_t, i32_per_double)
DEFINE_SHORT_AVERAGE(i32v, int32_t, i32_per_double)
DEFINE_SHORT_AVERAGE(u32v, uint32_t, u32_per_double)
DEFINE_LONG_AVERAGE(i64v, int64_t)
DEFINE_LONG_AVERAGE(u64v, uint64_t)
DEFINE_WRAPPED_AVERAGE(i8v, u8v, int8_t)
DEFINE_WRAPPED_AVERAGE(u8v, u8v, uint8_t)
DEFINE_WRAPPED_AVERAGE(i16v, u16v, int16_t)
DEFINE_WRAPPED_AVERAGE(u16v, u16v, uint16_t)
DEFINE_WRAPPED_AVERAGE(i32v, u32v, int32_t)
DEFINE_WRAPPED_AVERAGE(u32v, u32v, uint32_t)
DEFINE_WRAPPED_AVERAGE(i64v, u64v, int64_t)
DEFINE_WRAPPED_AVERAGE(u64v, u64v, uint64_t)
DEFINE_FLOAT_KERNELS(e4m3, bits8v, f32v, e4m3_decode, e4m3_encode, WIDE)
DEFINE_FLOAT_KERNELS(e5m2, bits8v, f32v, e5m2_decode, e5m2_encode, WIDE)
DEFINE_FLOAT_KERNELS(float16, bits16v, f32v, float16_decode, float16_encode, WIDE)
DEFINE_FLOAT_KERNELS(bfloat16, bits16v, f32v, bfloat16_decode, bfloat16_encode, WIDE)
DEFINE_FLOAT_KERNELS(float32, f32v, f32v, SAME, SAME, PLAIN)
DEFINE_FLOAT_KERNELS(float64, f64v, f64v, SAME, SAME, PLAIN)
DEFINE_COMPLEX_KERNELS(complex64, f32v)
DEFINE_COMPLEX_KERNELS(complex128, f64v)

/* Rows list the kernels in the order of tutti_op_t. */
#define INTEGER_ROW(v, u)                                                                          \
    {                                                                                              \
        u##_sum, u##_prod, v##_min, v##_max, v##_avg, u##_scaled_sum, u##_land, u##_lor, u##_lxor, \
            u##_band, u##_bor, u##_bxor, NULL, v##_wrapped_avg                                     \
    }
#define FLOAT_ROW(f)                                                 \
    {                                                                \
        f##_sum, f##_prod, f##_min, f##_max, f##_avg, f##_scaled_sum \
    }
#define COMPLEX_ROW(c)                                         \
    {                                                          \
        c##_sum, c##_prod, NULL, NULL, c##_avg, c##_scaled_sum \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

const reduce_kernel_set_t REDUCE_SET = {
    REDUCE_SET_NAME,
    {
        [TUTTI_INT8] = INTEGER_ROW(i8v, u8v),
        [TUTTI_UINT8] = INTEGER_ROW(u8v, u8v),
        [TUTTI_INT16] = INTEGER_ROW(i16v, u16v),
        [TUTTI_UINT16] = INTEGER_ROW(u16v, u16v),
        [TUTTI_INT32] = INTEGER_ROW(i32v, u32v),
        [TUTTI_UINT32] = INTEGER_ROW(u32v, u32v),
        [TUTTI_INT64] = INTEGER_ROW(i64v, u64v),
        [TUTTI_UINT64] = INTEGER_ROW(u64v, u64v),
        [TUTTI_FLOAT8_E4M3] = FLOAT_ROW(e4m3),
        [TUTTI_FLOAT8_E5M2] = FLOAT_ROW(e5m2),
        [TUTTI_FLOAT16] = FLOAT_ROW(float16),
        [TUTTI_BFLOAT16] = FLOAT_ROW(bfloat16),
        [TUTTI_FLOAT32] = FLOAT_ROW(float32),
        [TUTTI_FLOAT64] = FLOAT_ROW(float64),
        [TUTTI_COMPLEX64] = COMPLEX_ROW(complex64),
        [TUTTI_COMPLEX128] = COMPLEX_ROW(complex128),
        [TUTTI_BOOL] = {u8v_lor, u8v_land, u8v_land, u8v_lor, NULL, NULL, u8v_land, u8v_lor,
                        u8v_lxor, u8v_land, u8v_lor, u8v_lxor},
    },
    REDUCE_COMPRESSED,
};
