/* The reduction spec: in which types a call's elements are read, carried, combined and written. It
 * is where the arithmetic rules of docs/api.md become sizes that an algorithm can work with. */
#ifndef COLL_REDUCTION_H
#define COLL_REDUCTION_H

#include "tutti_team_lib.h"

/* An element that no tutti_type_t describes is TUTTI_UINT8 with a size of its own. */
typedef struct {
    tutti_type_t type;
    size_t size;
} element_t;

/* For a call that does not reduce, all four elements are bytes. */
typedef struct {
    element_t input, output;
    element_t accumulator; /* wide enough to lose nothing to rounding or overflow */
    element_t wire;        /* what travels between ranks: the accumulator, or the input's type */
    /* What combines two wire elements. Scaling comes before, and an average's division after.
     * TUTTI_CUSTOM stands for the call's reducer, or for the sum of 128-bit integers. */
    tutti_op_t wire_op;
    bool wire_is_accumulator; /* so reduce with from_accumulators and to_accumulators */
    bool converts_input;      /* input must be widened or scaled to become wire elements */
    tutti_order_t order;
    size_t granule; /* a fragment holds a whole number of runs of this many elements */
} reduction_spec_t;

/* With `may_round`, 16-bit sums travel as 16 bits unless the call asks for the serial order. */
reduction_spec_t reduction_resolve(const tutti_args_t *args, bool may_round);

#endif
