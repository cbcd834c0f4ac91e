/* A barrier in ceil(log_k n) rounds: after each, a rank knows of k times as many arrivals. */
#include "plan/algorithms.h"

void dissemination_barrier(plan_t *plan)
{
    for (int stride = 1; stride < plan->size; stride *= plan->radix) {
        plan_next_round(plan);
        for (int i = 1; i < plan->radix && i * stride < plan->size; i++) {
            plan_receive(plan, plan->rank - i * stride, scratch(i - 1, 0), 1);
            plan_send(plan, plan->rank + i * stride, input(0), 1);
        }
    }
}
