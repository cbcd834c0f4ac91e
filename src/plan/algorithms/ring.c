/* Blocks travel round a ring: n - 1 rounds of one block each, to and from the same two peers. */
#include "plan/algorithms.h"

void ring_reduce_scatter(plan_t *plan)
{
    int rank = plan->rank;
    place_t outgoing = input(rank - 1);
    for (int hop = 1; hop < plan->size; hop++) {
        int block = rank - hop - 1;
        place_t incoming = scratch(hop % 2, block);
        plan_next_round(plan);
        plan_send(plan, rank + 1, outgoing, 1);
        plan_receive(plan, rank - 1, incoming, 1);
        outgoing = hop == plan->size - 1 ? output(block) : incoming;
        plan_reduce(plan, outgoing, incoming, input(block), 1);
    }
}

void ring_allgather(plan_t *plan)
{
    int rank = plan->rank;
    for (int hop = 0; hop < plan->size - 1; hop++) {
        plan_next_round(plan);
        plan_send(plan, rank + 1, hop == 0 ? own_block(plan) : output(rank - hop), 1);
        plan_receive(plan, rank - 1, output(rank - hop - 1), 1);
    }
    keep_own_block(plan);
}
