/* Vector collectives as two phases over n blocks, so that no rank moves much more than twice the
 * vector whatever n is. */
#include "plan/algorithms.h"

static void compose(plan_t *plan, void (*first)(plan_t *), void (*second)(plan_t *))
{
    plan->blocks = plan->size;
    first(plan);
    second(plan);
}

void ring_allreduce(plan_t *plan)
{
    compose(plan, ring_reduce_scatter, ring_allgather);
}

void circulant_allreduce(plan_t *plan)
{
    compose(plan, circulant_reduce_scatter, circulant_allgather);
}

void direct_allreduce(plan_t *plan)
{
    compose(plan, direct_reduce_scatter, direct_allgather);
}

void scatter_then_allgather(plan_t *plan)
{
    compose(plan, knomial_scatter, circulant_allgather);
}

void reduce_scatter_then_gather(plan_t *plan)
{
    compose(plan, circulant_reduce_scatter, knomial_gather);
}

void direct_reduce(plan_t *plan)
{
    compose(plan, direct_reduce_scatter, direct_gather);
}
