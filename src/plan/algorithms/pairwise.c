/* Alltoall with each block sent once, to as many peers at a time as the radix says. Ranks start at
 * different peers, so no receiver gets everything at once. */
#include "plan/algorithms.h"

void pairwise_alltoall(plan_t *plan)
{
    int rank = plan->rank;
    for (int distance = 1; distance < plan->size; distance++) {
        if ((distance - 1) % plan->radix == 0)
            plan_next_round(plan);
        plan_receive(plan, rank - distance, output(rank - distance), 1);
        plan_send(plan, rank + distance, input(rank + distance), 1);
    }
    plan_copy(plan, output(rank), input(rank), 1);
}
