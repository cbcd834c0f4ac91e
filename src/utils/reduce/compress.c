/* The reductions whose accumulators are compressed, compiled once for each instruction set.
 *
 * They go through a run in tiles of as many blocks as a vector has lanes, so that one vector holds
 * all of a tile's scales. Other types than float32 pass through the plain kernels, tile by tile. */
#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/compression.h"
#include "utils/reduce/instruction_set.h"
#include "utils/reduce/vector.h"

enum {
    LANES = VECTOR_BYTES / sizeof(float),
    BLOCK_VECTORS = COMPRESSION_BLOCK / LANES,
    TILE = LANES * COMPRESSION_BLOCK
};

/* The processor's own prefetcher stops at each page. */
enum { PREFETCH_BYTES = 4096 };

/* A tile's part of a compressed run. */
typedef struct {
    char *codes, *scales;
    size_t blocks;
} packed_t;

VECTOR_INLINE packed_t packed_at(tutti_compression_t format, const void *run, size_t count,
                                 size_t at, size_t length)
{
    char *codes = (char *)run;
    size_t blocks = divide_up(length, COMPRESSION_BLOCK);
    if (format == TUTTI_COMPRESS_BFLOAT16)
        return (packed_t){codes + at * sizeof(uint16_t), NULL, blocks};
    size_t scale_size = format == TUTTI_COMPRESS_INT8 ? sizeof(uint16_t) : sizeof(uint8_t);
    char *scales = codes + round_up(count, COMPRESSION_BLOCK);
    return (packed_t){codes + at, scales + at / COMPRESSION_BLOCK * scale_size, blocks};
}

VECTOR_INLINE f32v vector_at(const char *floats, size_t index)
{
    return f32v_load(floats + index * sizeof(f32v), sizeof(f32v));
}

/* ---- Encoding ---- */

/* As integers these order like the floats, with infinity above the others and NaN above all. */
VECTOR_INLINE i32v magnitude_of(f32v values)
{
    return (i32v)((u32v)values & ~FLOAT_SIGN);
}

/* Lane i has the largest magnitude of block i. */
VECTOR_INLINE i32v largest_magnitudes(const char *tile)
{
    i32v largest[LANES];
#pragma GCC unroll 16
    for (size_t block = 0; block < LANES; block++) {
        largest[block] = magnitude_of(vector_at(tile, block * BLOCK_VECTORS));
#pragma GCC unroll 8
        for (size_t i = 1; i < BLOCK_VECTORS; i++)
            largest[block] = greater_lanes(
                largest[block], magnitude_of(vector_at(tile, block * BLOCK_VECTORS + i)));
    }
#pragma GCC unroll 4
    for (size_t pairs = LANES / 2; pairs > 0; pairs /= 2)
#pragma GCC unroll 8
        for (size_t i = 0; i < pairs; i++)
            largest[i] = greater_neighbours(largest[2 * i], largest[2 * i + 1]);
    return largest[0];
}

/* These two store the scales, and return what encode_vector needs of each. */
VECTOR_INLINE f32v choose_int8_scales(i32v largest, packed_t to)
{
    u32v quotient = (u32v)((f32v)largest / (float)INT8_LARGEST_CODE);
    i32v scales = greater_lanes((i32v)((quotient + 0xffff) >> 16), splat(1));
    scales = SELECT(largest >= FLOAT_INFINITY, splat(INT8_NAN_SCALE), scales);
    bits16v_store(to.scales, narrow16(scales), to.blocks * sizeof(uint16_t));
    return (f32v)(scales << 16);
}

VECTOR_INLINE f32v choose_mxfp8_scales(i32v largest, packed_t to)
{
    i32v exponents = (i32v)(((u32v)largest + (FLOAT_MANTISSA - E4M3_LARGEST_MANTISSA)) >> 23);
    i32v scales = greater_lanes(exponents - E4M3_LARGEST_EXPONENT, splat(0));
    f32v inverses = (f32v)((2 * FLOAT_BIAS - scales) << 23);
    scales = SELECT(largest >= FLOAT_INFINITY, splat(MXFP8_NAN_SCALE), scales);
    bits8v_store(to.scales, narrow8(scales), to.blocks);
    return inverses;
}

/* In a sum with an anchor, the last place is worth one step of the code: the adder does the
 * rounding. No value here is beyond the largest code, except in a block that is lost anyway. A
 * code is the low byte of its lane. */
VECTOR_INLINE i32v int8_codes(f32v quotients)
{
    return (i32v)(quotients + 0x1.8p23F);
}

VECTOR_INLINE i32v e4m3_codes(f32v quotients)
{
    const int dropped = 23 - E4M3_FORMAT.mantissa_bits;
    const i32v least_normal = (i32v)power_of_two(1 - E4M3_FORMAT.bias);
    u32v binade = (u32v)greater_lanes((i32v)quotients & FLOAT_INFINITY, least_normal);
    u32v anchor = binade + (dropped << 23);
    u32v steps = (u32v)((f32v)magnitude_of(quotients) + (f32v)anchor) - anchor;
    u32v code = steps + ((binade - (u32v)least_normal) >> dropped);
    return (i32v)(code | ((u32v)quotients >> 24 & 0x80));
}

VECTOR_INLINE void encode_vector(tutti_compression_t format, f32v values, float factor, char *codes,
                                 size_t index)
{
    if (format == TUTTI_COMPRESS_BFLOAT16) {
        /* Rounding would carry some of the caller's NaNs into a zero. */
        values = SELECT(magnitude_of(values) > FLOAT_INFINITY, (f32v)splat(FLOAT_NAN), values);
        bits16v_store(codes + index * sizeof(bits16v), bfloat16_encode(values), sizeof(bits16v));
        return;
    }
    i32v bytes =
        format == TUTTI_COMPRESS_INT8 ? int8_codes(values / factor) : e4m3_codes(values * factor);
    bits8v_store(codes + index * sizeof(bits8v), narrow8(bytes), sizeof(bits8v));
}

/* `tile` is a whole one, whatever the number of blocks. */
VECTOR_INLINE void encode_tile(tutti_compression_t format, const char *tile, packed_t to)
{
    f32v factors = {0};
    if (format == TUTTI_COMPRESS_INT8)
        factors = choose_int8_scales(largest_magnitudes(tile), to);
    else if (format == TUTTI_COMPRESS_MXFP8)
        factors = choose_mxfp8_scales(largest_magnitudes(tile), to);
    for (size_t block = 0; block < to.blocks; block++)
#pragma GCC unroll 8
        for (size_t i = 0; i < BLOCK_VECTORS; i++) {
            size_t index = block * BLOCK_VECTORS + i;
            __builtin_prefetch(tile + index * sizeof(f32v) + PREFETCH_BYTES);
            encode_vector(format, vector_at(tile, index), factors[block], to.codes, index);
        }
}

/* ---- Decoding ---- */

VECTOR_INLINE f32v decode_scales(tutti_compression_t format, packed_t from)
{
    if (format == TUTTI_COMPRESS_INT8)
        return bfloat16_decode(bits16v_load(from.scales, from.blocks * sizeof(uint16_t)));
    if (format == TUTTI_COMPRESS_BFLOAT16)
        return (f32v){0};
    i32v exponents = widen8(bits8v_load(from.scales, from.blocks));
    i32v scales = greater_lanes(exponents << 23, splat(1 << 22)); /* 2^-127 is a denormal */
    return (f32v)SELECT(exponents == MXFP8_NAN_SCALE, splat(FLOAT_NAN), scales);
}

/* In the upper bits of a float16, a finite E4M3 code stands for 1/256 of its value. */
VECTOR_INLINE f32v e4m3_values(bits8v codes)
{
    u32v bits = (u32v)widen8(codes);
    return float16_decode(narrow16((i32v)((bits + (bits & 0x80)) << 7))) * 256;
}

VECTOR_INLINE f32v decode_vector(tutti_compression_t format, const char *codes, size_t index,
                                 float scale)
{
    if (format == TUTTI_COMPRESS_BFLOAT16)
        return bfloat16_decode(bits16v_load(codes + index * sizeof(bits16v), sizeof(bits16v)));
    bits8v bytes = bits8v_load(codes + index * sizeof(bits8v), sizeof(bits8v));
    if (format == TUTTI_COMPRESS_MXFP8)
        return e4m3_values(bytes) * scale;
    return __builtin_convertvector((widen8(bytes) ^ 0x80) - 0x80, f32v) * scale;
}

VECTOR_INLINE void decode_tile(tutti_compression_t format, packed_t from, char *tile, bool adds)
{
    f32v scales = decode_scales(format, from);
    for (size_t block = 0; block < from.blocks; block++)
#pragma GCC unroll 8
        for (size_t i = 0; i < BLOCK_VECTORS; i++) {
            size_t index = block * BLOCK_VECTORS + i;
            f32v values = decode_vector(format, from.codes, index, scales[block]);
            f32v_store(tile + index * sizeof(f32v), adds ? vector_at(tile, index) + values : values,
                       sizeof(f32v));
        }
}

/* ---- A run ---- */

/* Between the call's elements and plain accumulators. */
static void convert(const tutti_local_reduce_t *reduce, const void *from, void *to, size_t count,
                    bool widens)
{
    tutti_local_reduce_t plain = *reduce;
    plain.from_accumulators = !widens;
    plain.to_accumulators = widens;
    plain.source_count = 1;
    plain.sources = &from;
    plain.outputs = &to;
    plain.count = count;
    REDUCE_SET.kernels[plain.type][plain.op - TUTTI_SUM](&plain);
}

VECTOR_INLINE void reduce_tile(tutti_compression_t format, const tutti_local_reduce_t *reduce,
                               size_t at, size_t length)
{
    _Alignas(VECTOR_BYTES) char room[TILE * sizeof(float)];
    size_t offset = at * type_infos[reduce->type].size;
    bool is_whole_float32 = reduce->type == TUTTI_FLOAT32 && length == TILE;
    char *tile = room;
    if (length < TILE)
        memset(room, 0, sizeof(room));

    if (reduce->from_accumulators) {
        if (is_whole_float32 && !reduce->to_accumulators && reduce->op != TUTTI_AVG)
            tile = (char *)reduce->outputs[0] + offset;
        decode_tile(format, packed_at(format, reduce->sources[0], reduce->count, at, length), tile,
                    false);
        for (int i = 1; i < reduce->source_count; i++)
            decode_tile(format, packed_at(format, reduce->sources[i], reduce->count, at, length),
                        tile, true);
    } else if (is_whole_float32 && reduce->op != TUTTI_SCALED_SUM) {
        tile = (char *)reduce->sources[0] + offset;
    } else {
        convert(reduce, (const char *)reduce->sources[0] + offset, room, length, true);
    }

    if (reduce->to_accumulators)
        encode_tile(format, tile, packed_at(format, reduce->outputs[0], reduce->count, at, length));
    else if (tile == room)
        convert(reduce, room, (char *)reduce->outputs[0] + offset, length, false);
}

VECTOR_INLINE void reduce_run(tutti_compression_t format, const tutti_local_reduce_t *reduce)
{
    size_t at = 0;
    for (; at + TILE <= reduce->count; at += TILE)
        reduce_tile(format, reduce, at, TILE);
    if (at < reduce->count)
        reduce_tile(format, reduce, at, reduce->count - at);
}

void REDUCE_COMPRESSED(const tutti_local_reduce_t *work)
{
    const tutti_local_reduce_t reduce = *work; /* a copy, which no store can alias */
    ASSERT(reduce.output_count == 1 && !reduce.as_tree);
    ASSERT(reduce.from_accumulators || (reduce.to_accumulators && reduce.source_count == 1));
    if (reduce.compression == TUTTI_COMPRESS_BFLOAT16)
        reduce_run(TUTTI_COMPRESS_BFLOAT16, &reduce);
    else if (reduce.compression == TUTTI_COMPRESS_INT8)
        reduce_run(TUTTI_COMPRESS_INT8, &reduce);
    else
        reduce_run(TUTTI_COMPRESS_MXFP8, &reduce);
}
