/* Inputs that try a compression hard, for the host's kernels and the GPU's alike. */
#ifndef TEST_SUPPORT_AWKWARD_BLOCKS_H
#define TEST_SUPPORT_AWKWARD_BLOCKS_H

#include <math.h>
#include <string.h>

#include "reference.h"
#include "utils/basics.h"
#include "utils/compression.h"

/* Each block has a magnitude of its own, from denormal to beyond the type's range, and some have
 * zeros, an outlier, or bits at random. */
static inline void fill_blocks(char *to, tutti_type_t type, size_t count, uint64_t seed)
{
    size_t size = type_infos[type].size;
    int exponents = type == TUTTI_FLOAT16 ? 44 : 284;
    for (size_t i = 0; i < count; i++, to += size) {
        uint64_t block = hash_mix(count, i / COMPRESSION_BLOCK);
        uint64_t random = hash_mix(block + seed, i);
        int kind = (int)(block >> 32) & 7;
        int exponent = (int)(block % (uint64_t)exponents) - exponents * 6 / 11;
        double value =
            ldexp((double)(int64_t)random, exponent - 63 + (kind == 0 && i % 29 == 0 ? 20 : 0));
        reference_encode(type, kind == 1 ? 0 * value : value, to);
        if (kind == 2)
            memcpy(to, &random, size);
    }
}

enum { TIE_FLOATS = 1 << 16, TIE_ROUNDS = 18 };

/* The rounds' float32 patterns have every tie of every format, every limit of a scale, and NaNs
 * whose payload is in the bits that bfloat16 drops. The largest of a block is its last, or else a
 * fixed one. */
static inline void fill_ties(char *to, uint32_t round)
{
    static const uint32_t low_halves[] = {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff};
    static const float largest[] = {0, 127, 448};
    _Static_assert(TIE_ROUNDS == COUNT_OF(low_halves) * COUNT_OF(largest), "one for each pair");
    const float *fixed = &largest[round / COUNT_OF(low_halves)];
    for (uint32_t i = 0; i < TIE_FLOATS; i++) {
        uint32_t pattern = (i + round) << 16 | low_halves[round % COUNT_OF(low_halves)];
        bool is_fixed = *fixed != 0 && i % COMPRESSION_BLOCK == 7;
        memcpy(to + sizeof(float) * i, is_fixed ? (const void *)fixed : &pattern, sizeof(float));
    }
}

#endif
