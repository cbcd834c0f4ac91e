/* The compressed forms of a run of float32 accumulators. docs/api.md states what they round to.
 *
 * The run is padded with zeros to whole blocks. All codes come first, and then all scales:
 *
 *   format     code                         scale of a block whose largest magnitude is A
 *   bfloat16   the value, rounded to even   none
 *   int8       value / scale, likewise      a bfloat16: A / 127 rounded up, and never 0
 *   MXFP8      the same as an E4M3          a byte e for 2^(e - 127): A / 448 rounded up
 *
 * A block with a NaN or an infinity has a NaN for its scale, and any codes. A code times its scale
 * is exact in float32, unless it overflows. */
#ifndef UTILS_COMPRESSION_H
#define UTILS_COMPRESSION_H

#include "tutti.h"

enum { COMPRESSION_BLOCK = 32 };
enum { INT8_LARGEST_CODE = 127, INT8_NAN_SCALE = 0x7fc0, MXFP8_NAN_SCALE = 0xff };
/* The largest E4M3 value, 448, as a float32 has it. */
enum { E4M3_LARGEST_EXPONENT = 8, E4M3_LARGEST_MANTISSA = 0x600000 };

static inline size_t compressed_bytes(tutti_compression_t format, size_t count)
{
    size_t blocks = (count + COMPRESSION_BLOCK - 1) / COMPRESSION_BLOCK;
    if (format == TUTTI_COMPRESS_BFLOAT16)
        return blocks * COMPRESSION_BLOCK * 2;
    return blocks * (COMPRESSION_BLOCK + (format == TUTTI_COMPRESS_INT8 ? 2 : 1));
}

#endif
