#include "plan/hierarchy.h"

#include "utils/basics.h"

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)

const tutti_algorithm_t hierarchy_algorithms[] = {
    [HIERARCHY_LEADERS] = {"leaders", BIT(BARRIER) | BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) |
                                          BIT(ALLGATHER) | BIT(ALLGATHERV) | BIT(REDUCE_SCATTER) |
                                          BIT(REDUCE_SCATTERV) | BIT(ALLTOALL) | BIT(ALLTOALLV)},
    [HIERARCHY_SPLIT] = {"split", BIT(ALLREDUCE)},
    {0},
};

#define NONE TUTTI_COLLECTIVE_COUNT

/* Within, across, and within again. */
static const tutti_collective_t by_leaders[][HIERARCHY_PHASES] = {
    [TUTTI_BARRIER] = {TUTTI_REDUCE, TUTTI_BARRIER, TUTTI_BROADCAST},
    [TUTTI_BROADCAST] = {NONE, TUTTI_BROADCAST, TUTTI_BROADCAST},
    [TUTTI_ALLREDUCE] = {TUTTI_REDUCE, TUTTI_ALLREDUCE, TUTTI_BROADCAST},
    [TUTTI_REDUCE] = {TUTTI_REDUCE, TUTTI_REDUCE, NONE},
    [TUTTI_REDUCE_SCATTER] = {TUTTI_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_SCATTER},
    [TUTTI_REDUCE_SCATTERV] = {TUTTI_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_SCATTER},
    [TUTTI_ALLGATHER] = {TUTTI_GATHER, TUTTI_ALLGATHER, TUTTI_BROADCAST},
    [TUTTI_ALLGATHERV] = {TUTTI_GATHER, TUTTI_ALLGATHER, TUTTI_BROADCAST},
    [TUTTI_ALLTOALL] = {TUTTI_GATHER, TUTTI_ALLTOALL, TUTTI_SCATTER},
    [TUTTI_ALLTOALLV] = {TUTTI_GATHER, TUTTI_ALLTOALL, TUTTI_SCATTER},
};

static const tutti_collective_t by_slices[] = {TUTTI_REDUCE_SCATTER, TUTTI_ALLREDUCE,
                                               TUTTI_ALLGATHER};

bool hierarchy_measure(hierarchy_t *hierarchy, tutti_collective_t collective,
                       hierarchy_algorithm_t algorithm, int domains, int width)
{
    const tutti_collective_t *calls =
        algorithm == HIERARCHY_SPLIT ? by_slices : by_leaders[collective];
    bool measured = true;
    for (int i = 0; i < HIERARCHY_PHASES && measured; i++) {
        phase_t *phase = &hierarchy->phases[i];
        phase->collective = calls[i];
        phase->across = i == 1;
        phase->ranks = phase->across ? domains : width;
        phase->sharers = phase->across && algorithm == HIERARCHY_SPLIT ? width : 1;
        phase->share = 1.0 / phase->sharers;
        if (calls[1] == TUTTI_ALLTOALL)
            phase->share = width;
        else if (calls[i] == TUTTI_GATHER || calls[i] == TUTTI_SCATTER)
            phase->share = 1.0 / domains;
        measured = calls[i] == NONE || cost_menu_fill(&phase->menu, calls[i], phase->ranks);
    }
    return measured;
}

tutti_link_t hierarchy_shared_link(const crossing_t *crossing, int sharers)
{
    tutti_link_t link = crossing->link;
    double slowdown = max_double((double)sharers / crossing->capacity, 1);
    link.per_byte *= slowdown;
    link.per_message *= slowdown;
    return link;
}

double hierarchy_fragments(const hierarchy_t *hierarchy, size_t call_bytes)
{
    return max_double((double)call_bytes * max_double(hierarchy->phases[1].share, 1) /
                          HIERARCHY_FRAGMENT_BYTES,
                      1);
}

const cost_entry_t *hierarchy_phase_cost(const hierarchy_t *hierarchy, const phase_t *phase,
                                         size_t call_bytes, size_t *bytes, double *seconds)
{
    tutti_link_t link = phase->across ? hierarchy_shared_link(&hierarchy->crossing, phase->sharers)
                                      : cost_shared_memory;
    *bytes =
        (size_t)((double)call_bytes * phase->share / hierarchy_fragments(hierarchy, call_bytes));
    const cost_entry_t *best = cost_cheapest(&phase->menu, TUTTI_ORDER_ANY, &link, *bytes);
    *seconds = cost_seconds(&best->cost, &link, *bytes);
    return best;
}

/* The first fragment takes all phases in turn, and the slower level sets the pace of the others. */
double hierarchy_seconds(const hierarchy_t *hierarchy, size_t call_bytes)
{
    double levels[2] = {0};
    for (const phase_t *phase = hierarchy->phases; phase < hierarchy->phases + HIERARCHY_PHASES;
         phase++) {
        size_t bytes;
        double seconds = 0;
        if (phase->collective != NONE)
            hierarchy_phase_cost(hierarchy, phase, call_bytes, &bytes, &seconds);
        levels[phase->across] += seconds;
    }
    return levels[0] + levels[1] +
           (hierarchy_fragments(hierarchy, call_bytes) - 1) * max_double(levels[0], levels[1]);
}
