/* The reduction spec: in which types a call's elements are read, carried, combined and written. It
 * is where the arithmetic rules of docs/api.md become sizes that an algorithm can work with. */
#ifndef COLL_REDUCTION_H
#define COLL_REDUCTION_H

#include "coll/traits.h"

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
    tutti_compression_t compression; /* 0, or what the wire elements become between hosts */
} reduction_spec_t;

enum { REPRODUCIBLE_FLAGS = TUTTI_REPRODUCIBLE | TUTTI_REPRODUCIBLE_TREE };

static inline bool order_is_reproducible(tutti_order_t order)
{
    return order == TUTTI_ORDER_SERIAL || order == TUTTI_ORDER_TREE;
}

/* Reads a value of the setting REPRODUCIBLE: yes, no or tree. */
bool order_parse(const char *text, tutti_order_t *order);

/* What a team's order comes to in that collective. A scan has no tree. */
static inline tutti_order_t order_in(const collective_traits_t *traits, tutti_order_t order)
{
    if (!traits->reduces)
        return TUTTI_ORDER_ANY;
    return traits->is_prefix && order == TUTTI_ORDER_TREE ? TUTTI_ORDER_SERIAL : order;
}

static inline bool candidate_keeps(const tutti_candidate_t *candidate, tutti_order_t order)
{
    return candidate->order >= order || (order == TUTTI_ORDER_TREE && candidate->keeps_tree);
}

/* With `may_round`, 16-bit sums travel as 16 bits unless the call asks for a reproducible order. */
reduction_spec_t reduction_resolve(const tutti_args_t *args, bool may_round);
/* For an algorithm that compresses. */
reduction_spec_t reduction_resolve_compressed(const tutti_args_t *args);

/* The smallest call that a team of that many hosts compresses. Each host gets a message from every
 * other, and below this, messages cost more than their bytes. A sub-team compresses all that it is
 * asked to, since those are fragments of a larger call. */
static inline size_t compression_first_byte(const tutti_group_t *group, int hosts)
{
    return group->is_sub_team ? 0 : (size_t)hosts << 14;
}

#endif
