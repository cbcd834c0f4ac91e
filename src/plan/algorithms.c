/* The table of algorithms. */
#include "plan/algorithms.h"

#include "utils/text.h"

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
#define ALGORITHM(name, build, order, has_radix, purpose, collectives) \
    {#name, collectives, build, TUTTI_ORDER_##order, has_radix, PLAN_FOR_##purpose},

const plan_algorithm_t plan_algorithms[] = {
#include "plan/algorithms.def"
    {0}};

void no_steps(plan_t *plan)
{
    (void)plan;
}

int plan_algorithm_by_name(const char *name, tutti_collective_t collective)
{
    for (int i = 0; plan_algorithms[i].name; i++)
        if (plan_algorithms[i].collectives & TUTTI_BIT(collective) &&
            text_equals_any_case(plan_algorithms[i].name, name))
            return i;
    return -1;
}

bool plan_algorithm_keeps(const plan_algorithm_t *algorithm, tutti_order_t order, int size,
                          int radix)
{
    if (order <= TUTTI_ORDER_RANKS)
        return algorithm->order >= order;
    /* Two values have only one bracketing, and both reproducible orders bracket three alike. */
    if (size <= 3)
        return algorithm->order >= (size == 3 ? TUTTI_ORDER_SERIAL : TUTTI_ORDER_RANKS);
    if (order == TUTTI_ORDER_TREE && algorithm->build == recursive_doubling_allreduce)
        return radix == 2 && (size & (size - 1)) == 0;
    return algorithm->order == order;
}
