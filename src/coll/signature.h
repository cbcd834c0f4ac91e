/* A call in 128 bits, from which it can be described again.
 *
 *   what:   bytes (48) | collective (5) | type (5) | op (4) | reproducible (1) | CUDA (1)
 *   which:  sequence number (24) | root (20) | hash of the counts or of the reducer's traits (20)
 */
#ifndef COLL_SIGNATURE_H
#define COLL_SIGNATURE_H

#include "coll/traits.h"
#include "utils/basics.h"

#define MAX_CALL_BYTES (((size_t)1 << 48) - 1)

/* Codes after the collectives, for the core's own exchanges. */
enum { SIGNATURE_SPLIT = TUTTI_COLLECTIVE_COUNT, SIGNATURE_CREATE, SIGNATURE_CODES };

enum { SIGNATURE_FIELD = (1 << 20) - 1 };

/* Without the sequence number. */
ALWAYS_INLINE tutti_signature_t signature_of(const tutti_args_t *call, int code, int team_size)
{
    const collective_traits_t *info = &collective_traits[call->collective];
    uint64_t what = (uint64_t)call->bytes << 16 | (uint64_t)code << 11 |
                    (call->memory == TUTTI_MEMORY_CUDA && !info->sizes_are_pairwise);
    if (call->op)
        what |= (uint64_t)call->type << 6 | (uint64_t)(call->op - TUTTI_SUM) << 2 |
                (uint64_t)(call->order == TUTTI_ORDER_SERIAL) << 1;
    uint64_t hash = call->op == TUTTI_CUSTOM ? hash_mix(call->element_size, call->order) : 0;
    const size_t *counts = call->src.counts ? call->src.counts : call->dst.counts;
    for (int rank = 0; counts && !info->sizes_are_pairwise && rank < team_size; rank++)
        hash = hash_mix(hash, counts[rank]);
    return (tutti_signature_t){what, (info->rooted ? (uint64_t)call->root << 20 : 0) |
                                         (hash & SIGNATURE_FIELD)};
}

static inline tutti_signature_t signature_numbered(tutti_signature_t signature, uint64_t sequence)
{
    return (tutti_signature_t){signature.what,
                               (signature.which & (((uint64_t)1 << 40) - 1)) | sequence << 40};
}

static inline int signature_code(tutti_signature_t signature)
{
    return (int)(signature.what >> 11 & 31);
}

int signature_root(tutti_signature_t signature);
tutti_op_t signature_op(tutti_signature_t signature);
const char *signature_code_name(int code);

typedef struct {
    char text[160];
} call_text_t;

/* "allreduce(2560 x float32, sum)". */
call_text_t signature_describe(tutti_signature_t signature);

#endif
