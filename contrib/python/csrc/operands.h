/* Turns the arguments of a collective, send or receive into those of the library's function. The
 * library cannot see how long an array is, so every size is checked here. */
#ifndef PYTHON_OPERANDS_H
#define PYTHON_OPERANDS_H

#include "call.h"

#pragma GCC visibility push(hidden)

/* How much an array holds, in terms of the call's count. */
typedef enum {
    SHAPE_NONE,
    SHAPE_VECTOR,  /* the count */
    SHAPE_BLOCKS,  /* the count for each rank */
    SHAPE_VARYING, /* a block for each rank, as a list of counts and perhaps of offsets says */
    SHAPE_OWN      /* this rank's entry in the other array's list */
} shape_t;

typedef enum { USED_BY_ALL, USED_BY_ROOT, USED_BY_OTHERS } users_t;

typedef struct {
    signature_t signature;
    shape_t src, dst;
    users_t src_users, dst_users;
    bool reduces;
    bool is_message;
    bool dst_is_x; /* there is no `out` */
} form_t;

typedef struct {
    size_t *counts, *offsets;
} blocks_t;

/* The counts are in the library's elements, which are bytes unless the call reduces. */
typedef struct {
    void *src, *dst;
    size_t count;
    blocks_t src_blocks, dst_blocks;
    tutti_type_t type;
    tutti_op_t op;
    int root; /* or the peer */
    int tag;
} operands_t;

/* Acquires the call's arrays too. Release the operands after a failure as well. */
bool operands_read(operands_t *operands, call_t *call, const form_t *form,
                   const arguments_t *arguments);

void operands_free_blocks(operands_t *operands);

static inline void operands_release(operands_t *operands)
{
    if (UNLIKELY(operands->src_blocks.counts || operands->dst_blocks.counts))
        operands_free_blocks(operands);
}

#pragma GCC visibility pop
#endif
