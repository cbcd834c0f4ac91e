/* Whole vectors are exchanged in groups that grow k times in each round: the fewest rounds, at the
 * price of (k - 1) log_k n vectors sent by each rank. Lower ranks always stay on the left. */
#include "plan/algorithms.h"

/* The most ranks that form full groups: a power of the radix times a number below it. That is more
 * than half of them, so each can stand in for at most one other, its right-hand neighbour. */
static int core_size(const plan_t *plan)
{
    int power = 1;
    while (power * plan->radix <= plan->size)
        power *= plan->radix;
    return plan->size / power * power;
}

static void exchange_in_group(plan_t *plan, int member, int stride, int width, place_t mine,
                              place_t result)
{
    int extras = plan->size - core_size(plan);
    int position = member / stride % width;
    for (int i = 1; i < width; i++) {
        int other = (position + i) % width;
        int peer = member + (other - position) * stride;
        peer += min_int(peer, extras);
        plan_receive(plan, peer, scratch(i, 0), 1);
        plan_send(plan, peer, mine, 1);
    }
    plan_reduce_into(plan, result, 1);
    for (int other = 0; other < width; other++)
        plan_reduce_source(
            plan, other == position ? mine : scratch(plan_wrap(other - position, width), 0));
}

void recursive_doubling_allreduce(plan_t *plan)
{
    int rank = plan->rank;
    int core = core_size(plan);
    int extras = plan->size - core;
    bool sits_out = rank < 2 * extras && rank % 2 == 1;
    bool stands_in = rank < 2 * extras && rank % 2 == 0;
    int member = rank - min_int(rank / 2, extras);
    place_t accumulator = stands_in ? scratch(0, 0) : input(0);

    if (extras) {
        plan_next_round(plan);
        plan_send(plan, rank - 1, input(0), sits_out);
        plan_receive(plan, rank + 1, accumulator, stands_in);
        plan_reduce(plan, accumulator, input(0), accumulator, stands_in);
    }
    for (int stride = 1; stride < core; stride *= plan->radix) {
        int width = min_int(plan->radix, core / stride);
        place_t result = stride * width == core ? output(0) : scratch(0, 0);
        plan_next_round(plan);
        if (!sits_out)
            exchange_in_group(plan, member, stride, width, accumulator, result);
        accumulator = result;
    }
    if (extras) {
        plan_next_round(plan);
        plan_send(plan, rank + 1, output(0), stands_in);
        plan_receive(plan, rank - 1, output(0), sits_out);
    }
}

/* After the round of distance d, `through` covers the 2d ranks that end with this one, and `before`
 * the same without this one. */
void recursive_doubling_scan(plan_t *plan)
{
    int rank = plan->rank;
    bool exclusive = plan->collective == TUTTI_EXSCAN;
    place_t through = input(0);
    place_t before = scratch(1, 0);
    for (int distance = 1; distance < plan->size; distance *= 2) {
        place_t incoming = distance == 1 ? before : scratch(2, 0);
        plan_next_round(plan);
        plan_send(plan, rank + distance, through, rank + distance < plan->size);
        if (rank < distance)
            continue;
        plan_receive(plan, rank - distance, incoming, 1);
        plan_reduce(plan, scratch(0, 0), incoming, through,
                    !exclusive || rank + 2 * distance < plan->size);
        plan_reduce(plan, before, incoming, before, exclusive && distance > 1);
        through = scratch(0, 0);
    }
    plan_copy(plan, output(0), exclusive ? before : through, !exclusive || rank > 0);
}
