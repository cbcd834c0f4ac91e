/* The table of algorithms. */
#include "plan/algorithms.h"

#include "utils/text.h"

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
#define ALGORITHM(name, build, order, has_radix, collectives) \
    {#name, collectives, build, TUTTI_ORDER_##order, has_radix},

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
