/* Bruck's alltoall for small blocks of one size: ceil(log2 n) messages of about n / 2 blocks. A
 * block that has a distance d to go moves in the rounds of the bits that are set in d. */
#include "plan/algorithms.h"

/* Where the block of that distance is, after the rounds of the bits below `bit`. */
static place_t resting_place(const plan_t *plan, int distance, int bit)
{
    if (distance % bit == 0)
        return input(plan->rank + distance);
    return distance < bit ? output(plan->rank - distance) : scratch(distance, 0);
}

void bruck_alltoall(plan_t *plan)
{
    int size = plan->size;
    place_t outgoing = scratch(size, 0);
    place_t incoming = scratch(size + size / 2, 0);
    plan_next_round(plan);
    plan_copy(plan, output(plan->rank), input(plan->rank), 1);
    for (int bit = 1; bit < size; bit *= 2) {
        int count = 0;
        for (int distance = bit; distance < size; distance = (distance + 1) | bit)
            plan_copy(plan, place_after(outgoing, count++), resting_place(plan, distance, bit), 1);
        plan_next_round(plan);
        plan_send(plan, plan->rank + bit, outgoing, count);
        plan_receive(plan, plan->rank - bit, incoming, count);
        count = 0;
        for (int distance = bit; distance < size; distance = (distance + 1) | bit)
            plan_copy(plan, resting_place(plan, distance, 2 * bit), place_after(incoming, count++),
                      1);
    }
}
