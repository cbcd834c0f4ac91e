/* For compressed sums between ranks that are each alone on a host. No partial sum travels: a rank
 * adds all inputs of a block in rank order, so a value is quantised once as an input, and once more
 * only if its result is passed on. Two ranks need not pass any on, and send no more without. */
#include "plan/algorithms.h"

static void exchange_inputs(plan_t *plan)
{
    int peer = 1 - plan->rank;
    bool to_root = collective_traits[plan->collective].to_root;
    bool reduces = !to_root || plan->rank == plan->root;
    place_t operands[2] = {scratch(0, 0), scratch(0, 0)};
    operands[plan->rank] = input(0);
    plan_next_round(plan);
    plan_send(plan, peer, input(0), !to_root || peer == plan->root);
    plan_receive(plan, peer, operands[peer], reduces);
    plan_reduce(plan, output(0), operands[0], operands[1], reduces);
}

void compressed_reduction(plan_t *plan)
{
    const collective_traits_t *traits = &collective_traits[plan->collective];
    if (!traits->is_vector)
        direct_reduce_scatter(plan);
    else if (plan->size == 2)
        exchange_inputs(plan);
    else if (traits->to_root)
        direct_reduce(plan);
    else
        direct_allreduce(plan);
}
