/* A call in 128 bits, from which it can be described again. It shares a cache line with a small
 * call's flag and data, and so cannot get longer; the spare bits are for what calls may gain.
 *
 *   what:   bytes (48) | collective (6) | type (5) | op (5)
 *   which:  sequence (20) | spare (5) | compression (3) | order (2) | memory (2) | detail (32)
 *
 * The detail is a checksum of the counts and of a reducer's traits. A rooted call has no counts
 * that all ranks know, and keeps its root in the upper 20 bits of the detail.
 *
 * On the wire, `which` is masked with a hash of all the team's earlier calls. Calls run side by
 * side, so without that the calls after a surplus one would pair up wrongly, and succeed. */
#ifndef COLL_SIGNATURE_H
#define COLL_SIGNATURE_H

#include "coll/traits.h"
#include "utils/basics.h"
#include "utils/types.h"

#define MAX_CALL_BYTES (((size_t)1 << 48) - 1)

/* Codes after the collectives, for the core's own exchanges. */
enum {
    SIGNATURE_SPLIT = TUTTI_COLLECTIVE_COUNT,
    SIGNATURE_CREATE,
    SIGNATURE_GROW,
    SIGNATURE_AGREE,
    SIGNATURE_SHRINK,
    SIGNATURE_CODES
};

/* The lowest bit of each field. */
enum { SIGNATURE_TYPE_AT = 5, SIGNATURE_CODE_AT = 10, SIGNATURE_BYTES_AT = 16 };
enum {
    SIGNATURE_ROOT_AT = 12,
    SIGNATURE_MEMORY_AT = 32,
    SIGNATURE_ORDER_AT = 34,
    SIGNATURE_COMPRESSION_AT = 36,
    SIGNATURE_SPARE_AT = 39,
    SIGNATURE_SEQUENCE_AT = 44
};

_Static_assert(OP_COUNT <= 1 << SIGNATURE_TYPE_AT &&
                   TYPE_COUNT <= 1 << (SIGNATURE_CODE_AT - SIGNATURE_TYPE_AT) &&
                   SIGNATURE_CODES <= 1 << (SIGNATURE_BYTES_AT - SIGNATURE_CODE_AT),
               "every op, type and collective has a code in the signature");

/* Without the sequence number. */
ALWAYS_INLINE tutti_signature_t signature_of(const tutti_args_t *args, int code, int team_size)
{
    const collective_traits_t *traits = traits_of(args);
    uint64_t what = (uint64_t)args->bytes << SIGNATURE_BYTES_AT | (uint64_t)code
                                                                      << SIGNATURE_CODE_AT;
    uint64_t which = 0;
    uint64_t checksum = 0;
    if (traits->reduces) {
        what |= (uint64_t)args->type << SIGNATURE_TYPE_AT | (uint64_t)(args->op - TUTTI_SUM);
        which = (uint64_t)args->order << SIGNATURE_ORDER_AT | (uint64_t)args->compression
                                                                  << SIGNATURE_COMPRESSION_AT;
        checksum = args->op == TUTTI_CUSTOM ? hash_mix(args->element_size, args->order) : 0;
    }
    if (!traits->sizes_are_pairwise)
        which |= (uint64_t)(args->memory == TUTTI_MEMORY_CUDA) << SIGNATURE_MEMORY_AT;
    if (traits->has_counts && !traits->sizes_are_pairwise) {
        const size_t *counts = args->src.counts ? args->src.counts : args->dst.counts;
        for (int rank = 0; counts && rank < team_size; rank++)
            checksum = hash_mix(checksum, counts[rank]);
    }
    if (traits->rooted)
        checksum = (uint64_t)args->root << SIGNATURE_ROOT_AT | checksum >> (64 - SIGNATURE_ROOT_AT);
    return (tutti_signature_t){what, which | (uint32_t)checksum};
}

/* A grow has `least` in place of the bytes, and `most` as the detail. */
static inline tutti_signature_t signature_of_grow(int least, int most)
{
    return (tutti_signature_t){(uint64_t)least << SIGNATURE_BYTES_AT | (uint64_t)SIGNATURE_GROW
                                                                           << SIGNATURE_CODE_AT,
                               (uint32_t)most};
}

/* For a signature that has no number yet. */
static inline tutti_signature_t signature_numbered(tutti_signature_t signature, uint64_t sequence)
{
    return (tutti_signature_t){signature.what, signature.which | sequence << SIGNATURE_SEQUENCE_AT};
}

/* Its own inverse. The product carries any difference in the hash into the sequence number. */
static inline tutti_signature_t signature_masked(tutti_signature_t signature, uint64_t history_hash)
{
    return (tutti_signature_t){signature.what,
                               signature.which ^ history_hash * 0x9e3779b97f4a7c15U};
}

static inline bool signature_same_number(tutti_signature_t a, tutti_signature_t b)
{
    return (a.which ^ b.which) >> SIGNATURE_SEQUENCE_AT == 0;
}

static inline int signature_code(tutti_signature_t signature)
{
    return (int)((uint16_t)signature.what >> SIGNATURE_CODE_AT);
}

int signature_root(tutti_signature_t signature);
tutti_op_t signature_op(tutti_signature_t signature);
const char *signature_code_name(int code);

typedef struct {
    char text[160];
} call_text_t;

/* "allreduce(2560 x float32, sum)". */
call_text_t signature_describe(tutti_signature_t signature);

/* ---- A send or receive in one word ----
 *
 * The word is never 0: is a send (1) | tag (31) | peer + 2 (32) */

/* `peer` is a world rank, or -1 for any. */
static inline uint64_t message_id(bool is_send, int peer, int tag)
{
    return (uint64_t)is_send << 63 | (uint64_t)tag << 32 | (uint32_t)(peer + 2);
}

static inline int message_peer(uint64_t id)
{
    return (int)((uint32_t)id - 2);
}

static inline int message_tag(uint64_t id)
{
    return (int)(id >> 32 & INT32_MAX);
}

/* "send(to rank 3, tag 7)". */
call_text_t message_describe(uint64_t id);

#endif
