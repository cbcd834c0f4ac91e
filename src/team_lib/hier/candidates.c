/* Bids for the sizes at which the cost model expects two levels to beat the best flat plan. */
#include <math.h>
#include <stdlib.h>

#include "team_lib/hier/hier.h"
#include "utils/basics.h"

enum { SCORE_CAPABLE = 5, SCORE_OVER_NETWORK = 30, SCORE_OVER_SHM = 60, LARGEST_SIZE_BITS = 32 };

/* Within a host the rival is not a plan but shm's own paths, which take about half as long. */
#define SHM_ADVANTAGE 2.0
/* Packages are taken to be half as fast with each other as cores are, for four cores at once. */
enum { PACKAGE_SLOWDOWN = 2, PACKAGE_CAPACITY = 4 };

typedef struct {
    hierarchy_t ways[2]; /* by algorithm */
    cost_menu_t flat;
} contest_t;

static crossing_t crossing_of(const tutti_group_t *group)
{
    if (!group->one_host)
        return (crossing_t){cost_network, 1};
    crossing_t crossing = {cost_shared_memory, PACKAGE_CAPACITY};
    crossing.link.latency *= PACKAGE_SLOWDOWN;
    crossing.link.per_byte *= PACKAGE_SLOWDOWN;
    return crossing;
}

static bool serves(hierarchy_algorithm_t algorithm, tutti_collective_t collective)
{
    return hierarchy_algorithms[algorithm].collectives & TUTTI_BIT(collective);
}

/* The algorithm that wins, or -1 for the flat plan. */
static int winner(const contest_t *contest, const candidates_t *candidates,
                  tutti_collective_t collective, size_t bytes)
{
    const crossing_t *crossing = &contest->ways[0].crossing;
    tutti_link_t link = hierarchy_shared_link(crossing, candidates->size / candidates->domains);
    /* Aggregating an alltoall saves messages and no bytes, so it stops paying once a block's bytes
     * cost more than its message. */
    if (collective == TUTTI_ALLTOALL &&
        (double)bytes / candidates->size * link.per_byte > link.per_message)
        return -1;
    double least = cost_seconds(&cost_cheapest(&contest->flat, TUTTI_ORDER_ANY, &link, bytes)->cost,
                                &link, bytes) /
                   (candidates->one_host ? SHM_ADVANTAGE : 1);
    if (candidates->one_host && candidates->size > MAX_FLAT_RANKS && collective <= TUTTI_REDUCE)
        least = INFINITY;
    int best = -1;
    for (hierarchy_algorithm_t algorithm = 0; algorithm <= HIERARCHY_SPLIT; algorithm++) {
        if (!serves(algorithm, collective))
            continue;
        double seconds = hierarchy_seconds(&contest->ways[algorithm], bytes);
        best = seconds < least ? (int)algorithm : best;
        least = min_double(least, seconds);
    }
    return best;
}

static tutti_candidate_t *add(candidates_t *candidates, tutti_collective_t collective,
                              int algorithm, size_t first_byte, int score)
{
    if (candidates->count == MAX_CANDIDATES)
        return NULL;
    candidates->list[candidates->count] =
        (tutti_candidate_t){collective, TUTTI_MEMORY_HOST, first_byte,    SIZE_MAX, algorithm,
                            score,      TUTTI_ORDER_ANY,   .custom = true};
    return &candidates->list[candidates->count++];
}

static void add_winners(candidates_t *candidates, const contest_t *contest,
                        tutti_collective_t collective)
{
    tutti_candidate_t *open = NULL;
    for (int bits = 3; bits <= LARGEST_SIZE_BITS; bits++) {
        size_t bytes = (size_t)1 << bits;
        int best = winner(contest, candidates, collective,
                          collective == TUTTI_ALLTOALLV ? ALLTOALLV_CELL * (size_t)candidates->size
                          : collective == TUTTI_BARRIER ? 0
                                                        : bytes);
        if (best == (open ? open->algorithm : -1))
            continue;
        size_t first_byte = bits == 3 ? 0 : bytes * 3 / 4;
        if (open)
            open->last_byte = first_byte - 1;
        open = best < 0 ? NULL
                        : add(candidates, collective, best, first_byte,
                              candidates->one_host ? SCORE_OVER_SHM : SCORE_OVER_NETWORK);
    }
}

bool candidates_make(candidates_t *candidates, const tutti_group_t *group, const layout_t *layout)
{
    if (candidates->size == group->size && candidates->domains == layout->domains &&
        candidates->one_host == group->one_host)
        return true;
    *candidates = (candidates_t){group->size, layout->domains, .one_host = group->one_host};
    int width = (int)divide_up((size_t)group->size, (size_t)layout->domains);
    contest_t *contest = malloc(sizeof(*contest));
    bool measured = contest != NULL;
    for (tutti_collective_t collective = 0; measured && collective < TUTTI_SEND; collective++) {
        if (!serves(HIERARCHY_LEADERS, collective))
            continue;
        measured = cost_menu_fill(&contest->flat, collective, group->size);
        for (hierarchy_algorithm_t algorithm = 0;
             algorithm <= HIERARCHY_SPLIT && serves(algorithm, collective); algorithm++) {
            contest->ways[algorithm].crossing = crossing_of(group);
            measured &= hierarchy_measure(&contest->ways[algorithm], collective, algorithm,
                                          layout->domains, width);
            add(candidates, collective, (int)algorithm, 0, SCORE_CAPABLE);
        }
        if (measured)
            add_winners(candidates, contest, collective);
    }
    free(contest);
    candidates->size = measured ? candidates->size : 0;
    return measured;
}
