/* Turns the arguments of a collective, send or receive into those of the library's function. The
 * library cannot see how long an array is, so every size is checked here. */
#ifndef PYTHON_OPERANDS_H
#define PYTHON_OPERANDS_H

#include "array_numpy.h"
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
    bool dst_is_x;     /* there is no `out` */
    bool is_exclusive; /* rank 0 gets no result */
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

/* The same for the usual reduction, in a fifth of the instructions: a vector on every rank, good
 * NumPy arrays of a known dtype, a built-in op and no option. The caller's references keep the
 * arrays alive, and there is nothing to release. False, with no exception, for any other call. */
ALWAYS_INLINE bool operands_read_usual(operands_t *operands, PyObject **result, const form_t *form,
                                       const arguments_t *arguments)
{
    if (!form->reduces || form->is_exclusive || form->src != SHAPE_VECTOR ||
        form->dst_users != USED_BY_ALL || (arguments->given & ~(KEY(OUT) | KEY(OP))) != KEY(X))
        return false;
    *result = arguments->values[arguments_have(arguments, KEY_OUT) ? KEY_OUT : KEY_X];
    const ndarray_t *src = numpy_view(arguments->values[KEY_X], NUMPY_C_CONTIGUOUS);
    const ndarray_t *dst = numpy_view(*result, NUMPY_C_CONTIGUOUS | NUMPY_WRITEABLE);
    if (!src || !dst || src->dtype != dst->dtype)
        return false;
    int type = numpy_recall_type(src->dtype);
    operands->src = src->data;
    operands->dst = dst->data;
    operands->count = numpy_count(src);
    operands->type = (tutti_type_t)type;
    operands->op = arguments_have(arguments, KEY_OP)
                       ? reduction_recall_op(arguments->values[KEY_OP])
                       : TUTTI_SUM;
    return type != TYPE_OPAQUE && operands->op != TUTTI_CUSTOM &&
           operands->op != TUTTI_SCALED_SUM && (src == dst || numpy_count(dst) == operands->count);
}

void operands_free_blocks(operands_t *operands);

static inline void operands_release(operands_t *operands)
{
    if (UNLIKELY(operands->src_blocks.counts || operands->dst_blocks.counts))
        operands_free_blocks(operands);
}

#pragma GCC visibility pop
#endif
