/* The element types and ops: their names and sizes, and which pairs mean something. */
#ifndef UTILS_TYPES_H
#define UTILS_TYPES_H

#include <stdbool.h>

#include "tutti.h"

enum { TYPE_COUNT = TUTTI_BOOL + 1, OP_COUNT = TUTTI_WRAPPED_AVG - TUTTI_SUM + 1 };
enum { COMPRESSION_COUNT = TUTTI_COMPRESS_MXFP8 + 1 };

#define OP_BIT(op) (1U << ((op)-TUTTI_SUM))

typedef struct {
    const char *name;
    size_t size;
    unsigned ops; /* OP_BIT of each that has a meaning */
} type_info_t;

extern const type_info_t type_infos[TYPE_COUNT];

static inline bool type_is_integer(tutti_type_t type)
{
    return type <= TUTTI_UINT64;
}

/* That of a scale for the type. */
static inline tutti_type_t type_of_real_part(tutti_type_t type)
{
    if (type == TUTTI_COMPLEX64 || type == TUTTI_COMPLEX128)
        return type == TUTTI_COMPLEX64 ? TUTTI_FLOAT32 : TUTTI_FLOAT64;
    return type;
}

static inline bool op_divides(tutti_op_t op)
{
    return op == TUTTI_AVG || op == TUTTI_WRAPPED_AVG;
}

static inline bool type_is_compressible(tutti_type_t type)
{
    return type == TUTTI_FLOAT32 || type == TUTTI_BFLOAT16 || type == TUTTI_FLOAT16;
}

static inline bool op_is_compressible(tutti_op_t op)
{
    return op == TUTTI_SUM || op == TUTTI_AVG || op == TUTTI_SCALED_SUM;
}

const char *op_name(tutti_op_t op);
/* "none" for the default too. */
const char *compression_name(tutti_compression_t compression);

/* The size of an element of an accumulator that has lost nothing to rounding or overflow. */
size_t type_accumulator_size(tutti_type_t type, tutti_op_t op);

#endif
