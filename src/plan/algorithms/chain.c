/* The vector passes from rank to rank: n - 1 rounds, but each rank sends it only once, and the
 * runner's fragments keep all links busy together. */
#include "plan/algorithms.h"

/* Moves to the round of the link that leaves this position in the chain. */
static void go_to_link(plan_t *plan, int position)
{
    plan->rounds = position + 1;
}

void chain_broadcast(plan_t *plan)
{
    int position = plan_wrap(plan->rank - plan->root, plan->size);
    go_to_link(plan, position - 1);
    plan_receive(plan, plan->rank - 1, output(0), position > 0);
    go_to_link(plan, position);
    plan_send(plan, plan->rank + 1, output(0), position < plan->size - 1);
    go_to_link(plan, plan->size - 2);
}

void chain_reduce(plan_t *plan)
{
    int position = plan_wrap(plan->rank - plan->root - 1, plan->size);
    bool last = plan->rank == plan->root;
    go_to_link(plan, position - 1);
    plan_receive(plan, plan->rank - 1, scratch(0, 0), position > 0);
    plan_reduce(plan, last ? output(0) : scratch(0, 0), scratch(0, 0), input(0), position > 0);
    go_to_link(plan, position);
    plan_send(plan, plan->rank + 1, position > 0 ? scratch(0, 0) : input(0), !last);
    go_to_link(plan, plan->size - 2);
}

void chain_scan(plan_t *plan)
{
    int rank = plan->rank;
    bool last = rank == plan->size - 1;
    place_t before = scratch(0, 0);
    place_t through = rank > 0 ? scratch(1, 0) : input(0);
    go_to_link(plan, rank - 1);
    plan_receive(plan, rank - 1, before, rank > 0);
    plan_reduce(plan, through, before, input(0),
                rank > 0 && (!last || plan->collective == TUTTI_SCAN));
    go_to_link(plan, min_int(rank, plan->size - 2));
    plan_send(plan, rank + 1, through, !last);
    if (plan->collective == TUTTI_SCAN)
        plan_copy(plan, output(0), through, 1);
    else
        plan_copy(plan, output(0), before, rank > 0);
    go_to_link(plan, plan->size - 2);
}
