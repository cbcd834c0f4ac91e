/* Träff's reduce-scatter and allgather on a circulant graph (2024). A rank is responsible for a run
 * of blocks that starts with its own, and the run halves, rounding up, in each round: for any n
 * that is ceil(log2 n) rounds and n - 1 blocks sent. */
#include "plan/algorithms.h"

void circulant_reduce_scatter(plan_t *plan)
{
    int rank = plan->rank;
    place_t run = input(rank);
    place_t accumulators = scratch(0, rank);
    place_t incoming = scratch((plan->size + 1) / 2, rank);
    for (int length = plan->size; length > 1;) {
        int kept = (length + 1) / 2;
        int exchanged = length - kept;
        plan_next_round(plan);
        plan_send(plan, rank + kept, place_after(run, kept), exchanged);
        plan_receive(plan, rank - kept, incoming, exchanged);
        plan_reduce(plan, kept == 1 ? output(rank) : accumulators, incoming, run, exchanged);
        if (run.buffer == PLAN_INPUT)
            plan_copy(plan, place_after(accumulators, exchanged), place_after(run, exchanged),
                      kept - exchanged);
        run = accumulators;
        length = kept;
    }
}

void circulant_allgather(plan_t *plan)
{
    int rank = plan->rank;
    int lengths[32] = {plan->size};
    int rounds = 0;
    for (; lengths[rounds] > 1; rounds++)
        lengths[rounds + 1] = (lengths[rounds] + 1) / 2;
    /* The root of a broadcast has every block, and its buffer may be read-only. */
    int complete = plan->collective == TUTTI_BROADCAST ? plan->root : -1;
    for (int round = rounds; round > 0; round--) {
        int held = lengths[round];
        int exchanged = lengths[round - 1] - held;
        plan_next_round(plan);
        if (plan_wrap(rank - held, plan->size) != complete)
            plan_send(plan, rank - held, held == 1 ? own_block(plan) : output(rank), exchanged);
        if (rank != complete)
            plan_receive(plan, rank + held, output(rank + held), exchanged);
        if (held == 1)
            keep_own_block(plan);
    }
}
