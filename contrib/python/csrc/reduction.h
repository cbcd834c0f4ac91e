/* A call's op: a built-in one by its name, or a Python function that Tutti applies. */
#ifndef PYTHON_REDUCTION_H
#define PYTHON_REDUCTION_H

#include "arguments.h"
#include "array.h"

#pragma GCC visibility push(hidden)

/* The Python function of a call with TUTTI_CUSTOM.
 *
 * A function that raises leaves wrong bytes, which a peer may be about to read. So the reducer
 * aborts the team, and a barrier follows each such call: this rank never joins that barrier, and
 * thus no peer's call ends well. To the library the operands are bytes, so between the two comes an
 * empty call by which it compares the ranks' types. */
typedef struct {
    PyObject *apply; /* takes two operands as bytes and returns the result so; NULL if built in */
    PyObject *exception;
    tutti_team_t *team;
    tutti_reducer_t table;
    int type;             /* of the array's elements */
    size_t type_checksum; /* above 0 */
} reducer_t;

bool reduction_open(void);

/* The op of a tutti.Op or of an interned name, and else TUTTI_CUSTOM. It sets no exception. */
tutti_op_t reduction_recall_op(const PyObject *op);

/* For a call that was given an op or a scale, or whose elements are opaque. It sets *op, and what
 * goes with it in *how and *reducer. */
bool reduction_read(const arguments_t *arguments, const array_t *array, tutti_op_t *op,
                    tutti_call_t *how, reducer_t *reducer);

/* No GIL: posts that empty call. */
tutti_status_t reduction_compare_types(tutti_team_t *team, const reducer_t *reducer,
                                       const tutti_call_t *how);

/* Takes the exception that is set. The reducer keeps only its first, and an interruption goes to
 * the main thread. */
void reduction_fail(reducer_t *reducer);

#pragma GCC visibility pop
#endif
