/* A call in 128 bits, from which it can be described again.
 *
 *   what:   bytes (48) | collective (5) | type (5) | op (4) | reproducible (1) | CUDA (1)
 *   which:  sequence number (24) | root (20) | hash of the counts or of the reducer's traits (20)
 */
#ifndef CORE_SIGNATURE_H
#define CORE_SIGNATURE_H

#include "tutti_team_lib.h"

#define MOST_CALL_BYTES (((size_t)1 << 48) - 1)

/* Codes after the collectives, for the core's own exchanges. */
enum { SIGNATURE_SPLIT = TUTTI_COLLECTIVE_COUNT, SIGNATURE_CREATE, SIGNATURE_CODES };

/* Without the sequence number. */
tutti_signature_t signature_of(const tutti_descriptor_t *call, int code, int team_size);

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
