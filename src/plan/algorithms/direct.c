/* Every block goes straight to the rank that needs it, in one round of n - 1 messages. A rank
 * reduces all sources at once and in rank order, so these give the bits of the serial loop. */
#include "plan/algorithms.h"

void direct_reduce_scatter(plan_t *plan)
{
    int rank = plan->rank;
    plan_next_round(plan);
    for (int distance = 1; distance < plan->size; distance++) {
        plan_receive(plan, rank - distance, scratch(distance - 1, rank), 1);
        plan_send(plan, rank + distance, input(rank + distance), 1);
    }
    plan_reduce_into(plan, output(rank), 1);
    for (int source = 0; source < plan->size; source++) {
        int distance = plan_wrap(rank - source, plan->size);
        plan_reduce_source(plan, distance ? scratch(distance - 1, rank) : input(rank));
    }
}

void direct_allgather(plan_t *plan)
{
    int rank = plan->rank;
    plan_next_round(plan);
    for (int distance = 1; distance < plan->size; distance++) {
        plan_receive(plan, rank - distance, output(rank - distance), 1);
        plan_send(plan, rank + distance, own_block(plan), 1);
    }
    keep_own_block(plan);
}

void direct_gather(plan_t *plan)
{
    plan_next_round(plan);
    if (plan->rank != plan->root) {
        plan_send(plan, plan->root, own_block(plan), 1);
        return;
    }
    for (int peer = plan->root + 1; peer < plan->root + plan->size; peer++)
        plan_receive(plan, peer, output(peer), 1);
    keep_own_block(plan);
}

void direct_scatter(plan_t *plan)
{
    plan_next_round(plan);
    if (plan->rank != plan->root) {
        plan_receive(plan, plan->root, output(plan->rank), 1);
        return;
    }
    for (int peer = plan->root + 1; peer < plan->root + plan->size; peer++)
        plan_send(plan, peer, input(peer), 1);
    keep_own_block(plan);
}
