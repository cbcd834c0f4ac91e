/* The library's candidates. Every algorithm is one at a low score, for tuning rules to choose, and
 * at a high score for the sizes at which the cost model expects it to beat the best flat plan. */
#include <math.h>
#include <stdlib.h>

#include "team_lib/hier/hier.h"

enum { SCORE_CAPABLE = 5, SCORE_OVER_NETWORK = 30, SCORE_OVER_SHM = 60, LARGEST_SIZE_BITS = 32 };

/* Within a host the rival is not a plan but shm's own paths, which take about half as long. */
#define SHM_ADVANTAGE 2.0
/* Packages are taken to be half as fast with each other as cores are, for four cores at once. */
enum { PACKAGE_SLOWDOWN = 2, PACKAGE_CAPACITY = 4 };

enum { MAX_CANDIDATES = 96 };

/* The candidates for one shape of team, which take longer to work out than all else in making it.
 */
typedef struct {
    int size, domains;
    bool one_host;
    int count;
    tutti_candidate_t list[MAX_CANDIDATES];
} candidates_t;

struct hier_candidates {
    candidates_t latest[2]; /* of a team across hosts, and of one within a host */
};

/* The costs of the ways to run one collective. */
typedef struct {
    hierarchy_t ways[2]; /* by algorithm */
    cost_menu_t flat;
} costs_t;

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
static int winner(const costs_t *costs, const candidates_t *candidates,
                  tutti_collective_t collective, size_t bytes)
{
    const crossing_t *crossing = &costs->ways[0].crossing;
    tutti_link_t link = hierarchy_shared_link(crossing, candidates->size / candidates->domains);
    /* Aggregating an alltoall saves messages and no bytes, so it stops paying once a block's bytes
     * cost more than its message. */
    if (collective == TUTTI_ALLTOALL &&
        (double)bytes / candidates->size * link.per_byte > link.per_message)
        return -1;
    double least = cost_seconds(&cost_cheapest(&costs->flat, TUTTI_ORDER_ANY, &link, bytes)->cost,
                                &link, bytes) /
                   (candidates->one_host ? SHM_ADVANTAGE : 1);
    /* In a large team, flat vector calls have every rank read every other's flags. */
    if (candidates->one_host && candidates->size > MAX_FLAT_RANKS &&
        collective_traits[collective].is_vector)
        least = INFINITY;
    int best = -1;
    for (hierarchy_algorithm_t algorithm = 0; algorithm <= HIERARCHY_SPLIT; algorithm++) {
        if (!serves(algorithm, collective))
            continue;
        double seconds = hierarchy_seconds(&costs->ways[algorithm], bytes);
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

/* The size by which to judge a call of `bytes`. Only alltoallv's cells pass through the levels. */
static size_t modelled_bytes(const candidates_t *candidates, tutti_collective_t collective,
                             size_t bytes)
{
    if (collective == TUTTI_ALLTOALLV)
        return ALLTOALLV_CELL * (size_t)candidates->size;
    return collective == TUTTI_BARRIER ? 0 : bytes;
}

static void add_winners(candidates_t *candidates, const costs_t *costs,
                        tutti_collective_t collective)
{
    int score = candidates->one_host ? SCORE_OVER_SHM : SCORE_OVER_NETWORK;
    tutti_candidate_t *open = NULL; /* the candidate whose range reaches this size */
    for (int bits = 3; bits <= LARGEST_SIZE_BITS; bits++) {
        size_t bytes = (size_t)1 << bits;
        int best =
            winner(costs, candidates, collective, modelled_bytes(candidates, collective, bytes));
        if (best == (open ? open->algorithm : -1))
            continue;
        size_t first_byte = bits == 3 ? 0 : bytes * 3 / 4;
        if (open)
            open->last_byte = first_byte - 1;
        open = NULL;
        if (best >= 0)
            open = add(candidates, collective, best, first_byte, score);
    }
}

static bool work_out(candidates_t *candidates, const tutti_group_t *group, const layout_t *layout)
{
    if (candidates->size == group->size && candidates->domains == layout->domains &&
        candidates->one_host == group->one_host)
        return true;
    *candidates = (candidates_t){group->size, layout->domains, .one_host = group->one_host};
    int width = (int)divide_up((size_t)group->size, (size_t)layout->domains);
    costs_t *costs = malloc(sizeof(*costs));
    bool measured = costs != NULL;
    for (tutti_collective_t collective = 0; measured && collective < TUTTI_COLLECTIVE_COUNT;
         collective++) {
        if (!serves(HIERARCHY_LEADERS, collective))
            continue;
        measured = cost_menu_fill(&costs->flat, collective, group->size);
        for (hierarchy_algorithm_t algorithm = 0;
             algorithm <= HIERARCHY_SPLIT && serves(algorithm, collective); algorithm++) {
            costs->ways[algorithm].crossing = crossing_of(group);
            measured &= hierarchy_measure(&costs->ways[algorithm], collective, algorithm,
                                          layout->domains, width);
            add(candidates, collective, (int)algorithm, 0, SCORE_CAPABLE);
        }
        if (measured)
            add_winners(candidates, costs, collective);
    }
    free(costs);
    candidates->size = measured ? candidates->size : 0;
    return measured;
}

/* A reducer is a function of the host, and so is the sum of 128-bit accumulators. */
static bool needs_no_reducer(const tutti_args_t *args)
{
    return reduction_resolve(args, false).wire_op != TUTTI_CUSTOM;
}

static void add_for_device(const tutti_group_t *group, tutti_candidate_t candidate)
{
    /* The host reads and writes the sizes in alltoallv's cells. */
    if (candidate.collective == TUTTI_ALLTOALLV)
        return;
    candidate.memory = TUTTI_MEMORY_CUDA;
    candidate.custom = false;
    candidate.accepts = collective_traits[candidate.collective].reduces ? needs_no_reducer : NULL;
    hier_services->add_candidate(group, &candidate);
}

hier_candidates_t *candidates_new(void)
{
    return calloc(1, sizeof(hier_candidates_t));
}

bool candidates_add(const hier_team_t *team)
{
    const tutti_group_t *group = team->group;
    candidates_t *candidates = &team->candidates->latest[group->one_host];
    if (!work_out(candidates, group, &team->layout))
        return false;
    for (int i = 0; i < candidates->count; i++) {
        hier_services->add_candidate(group, &candidates->list[i]);
        if (hier_services->executor(TUTTI_MEMORY_CUDA))
            add_for_device(group, candidates->list[i]);
    }
    return true;
}
