/* Declares the functions of algorithms.def, and the phases that they share. */
#ifndef PLAN_ALGORITHMS_H
#define PLAN_ALGORITHMS_H

#include "plan/plan.h"
#include "utils/basics.h"

#define ALGORITHM(name, build, order, has_radix, purpose, collectives) void build(plan_t *plan);
#include "plan/algorithms.def"
#undef ALGORITHM

/* An allgather that follows a reduce-scatter or a scatter finds its own block in the output. */
static inline place_t own_block(const plan_t *plan)
{
    return collective_traits[plan->collective].is_vector ? output(plan->rank) : input(plan->rank);
}

static inline void keep_own_block(plan_t *plan)
{
    if (own_block(plan).buffer == PLAN_INPUT)
        plan_copy(plan, output(plan->rank), input(plan->rank), 1);
}

#endif
