/* The arithmetic of reductions, one element at a time, sharing no code with the library. */
#ifndef TEST_SUPPORT_REFERENCE_H
#define TEST_SUPPORT_REFERENCE_H

#include <stdbool.h>

#include "tutti_team_lib.h"
#include "utils/types.h"

static inline bool is_builtin_for(tutti_type_t type, tutti_op_t op)
{
    return op != TUTTI_CUSTOM && type_infos[type].ops & OP_BIT(op);
}

bool reference_is_float(tutti_type_t type);
/* For a float type, or one part of a complex one. Encoding rounds to nearest even. */
double reference_decode(tutti_type_t type, const void *from);
void reference_encode(tutti_type_t type, double value, void *to);

/* out = ((sources[0] op sources[1]) op ...), or their balanced tree, for `count` elements. */
void reference_reduce_as(bool as_tree, tutti_type_t type, tutti_op_t op, const void *const *sources,
                         const tutti_scale_t *scales, int source_count, size_t count, void *out);

static inline void reference_reduce(tutti_type_t type, tutti_op_t op, const void *const *sources,
                                    const tutti_scale_t *scales, int source_count, size_t count,
                                    void *out)
{
    reference_reduce_as(false, type, op, sources, scales, source_count, count, out);
}

/* Replaces the values by what they are after compression. */
void reference_quantise(tutti_compression_t format, float *values, size_t count);

typedef struct {
    tutti_compression_t format;
    const char *hosts; /* a character for each source */
    bool quantises_total;
} reference_compression_t;

/* The formula of docs/api.md. */
void reference_compressed_sum(const reference_compression_t *how, tutti_type_t type, tutti_op_t op,
                              const void *const *sources, const tutti_scale_t *scales, size_t count,
                              void *out);

/* The index of the first element that differs, or `count`. All NaNs are alike, and unless `strict`
 * so are the two zeros. */
size_t reference_compare(tutti_type_t type, const void *a, const void *b, size_t count,
                         bool strict);

#endif
