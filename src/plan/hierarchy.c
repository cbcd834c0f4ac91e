#include "plan/hierarchy.h"

#include <math.h>

#include "coll/subgroups.h"
#include "utils/basics.h"

/* A whole host's calls run not as plans but on shm's own paths, which take about half as long. */
#define SHM_ADVANTAGE 2.0

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)

const tutti_algorithm_t hierarchy_algorithms[] = {
    [HIERARCHY_LEADERS] = {"leaders", BIT(BARRIER) | BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) |
                                          BIT(ALLGATHER) | BIT(ALLGATHERV) | BIT(REDUCE_SCATTER) |
                                          BIT(REDUCE_SCATTERV) | BIT(ALLTOALL) | BIT(ALLTOALLV) |
                                          BIT(GATHER) | BIT(SCATTER)},
    [HIERARCHY_SPLIT] = {"split", BIT(ALLREDUCE) | BIT(ALLGATHER) | BIT(ALLGATHERV) |
                                      BIT(REDUCE_SCATTER) | BIT(REDUCE_SCATTERV)},
    [HIERARCHY_COMPRESSED] = {"compressed", COMPRESSIBLE_COLLECTIVES},
    [HIERARCHY_NONE] = {0},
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
    [TUTTI_GATHER] = {TUTTI_GATHER, TUTTI_GATHER, NONE},
    [TUTTI_SCATTER] = {NONE, TUTTI_SCATTER, TUTTI_SCATTER},
    [TUTTI_ALLTOALL] = {TUTTI_GATHER, TUTTI_ALLTOALL, TUTTI_SCATTER},
    [TUTTI_ALLTOALLV] = {TUTTI_GATHER, TUTTI_ALLTOALL, TUTTI_SCATTER},
};

static const tutti_collective_t by_rails[][HIERARCHY_PHASES] = {
    [TUTTI_ALLREDUCE] = {TUTTI_REDUCE_SCATTER, TUTTI_ALLREDUCE, TUTTI_ALLGATHER},
    [TUTTI_REDUCE_SCATTER] = {TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTER, TUTTI_ALLGATHER},
    [TUTTI_REDUCE_SCATTERV] = {TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTER, TUTTI_ALLGATHER},
    [TUTTI_ALLGATHER] = {TUTTI_ALLGATHER, TUTTI_ALLGATHER, TUTTI_ALLGATHER},
    [TUTTI_ALLGATHERV] = {TUTTI_ALLGATHER, TUTTI_ALLGATHER, TUTTI_ALLGATHER},
};

static int width_of(const hierarchy_shape_t *shape)
{
    return (int)divide_up((size_t)shape->ranks, (size_t)shape->domains);
}

/* Whether the phase moves only the blocks of the domain's own ranks. */
static bool moves_own_blocks(const collective_traits_t *traits, int phase)
{
    bool ends_so = traits->reduces || traits->from_root;
    return !traits->is_vector && phase == (ends_so ? HIERARCHY_PHASES - 1 : 0);
}

bool hierarchy_measure(hierarchy_t *hierarchy, const hierarchy_shape_t *shape,
                       tutti_collective_t collective, hierarchy_algorithm_t algorithm)
{
    const collective_traits_t *traits = &collective_traits[collective];
    int rails = algorithm == HIERARCHY_SPLIT ? shape->rails : 1;
    const tutti_collective_t *calls = rails > 1 ? by_rails[collective] : by_leaders[collective];
    /* Each rank's own block is then what its rail carries. */
    bool is_even = rails * shape->domains == shape->ranks && !traits->has_counts;
    hierarchy->link = shape->link;
    hierarchy->spans_hosts = !shape->one_host;
    hierarchy->packs = !traits->is_vector;
    bool measured = true;
    for (int i = 0; i < HIERARCHY_PHASES && measured; i++) {
        phase_t *phase = &hierarchy->phases[i];
        phase->collective = rails > 1 && is_even && moves_own_blocks(traits, i) ? NONE : calls[i];
        phase->across = i == 1;
        phase->ranks = phase->across ? shape->domains : width_of(shape);
        phase->sharers = phase->across ? rails : 1;
        phase->share = 1.0 / phase->sharers;
        if (calls[1] == TUTTI_ALLTOALL)
            phase->share = width_of(shape);
        else if (moves_own_blocks(traits, i))
            phase->share = 1.0 / shape->domains;
        measured =
            phase->collective == NONE || cost_menu_fill_usual(&phase->menu, calls[i], phase->ranks);
    }
    return measured;
}

/* The link as each of that many ranks of a domain sees it when they all use it. */
static tutti_link_t shared_link(const tutti_link_t *link, int sharers)
{
    tutti_link_t shared = *link;
    double slowdown = max_double((double)sharers / max_int(link->capacity, 1), 1);
    shared.per_byte *= slowdown;
    shared.per_message *= slowdown;
    return shared;
}

tutti_link_t hierarchy_flat_link(const tutti_link_t *link, int width)
{
    tutti_link_t flat = shared_link(link, width);
    /* Neighbours' messages pass through shared memory, which a fast network outruns. */
    if (width > 1)
        flat.per_byte = max_double(flat.per_byte, cost_shared_memory.per_byte);
    return flat;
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
    tutti_link_t link =
        phase->across ? shared_link(&hierarchy->link, phase->sharers) : cost_shared_memory;
    *bytes =
        (size_t)((double)call_bytes * phase->share / hierarchy_fragments(hierarchy, call_bytes));
    const cost_entry_t *best = cost_cheapest(&phase->menu, TUTTI_ORDER_ANY, &link, *bytes);
    *seconds = cost_seconds(&best->cost, &link, *bytes);
    if (hierarchy->spans_hosts && !phase->across)
        *seconds /= SHM_ADVANTAGE;
    return best;
}

/* The first fragment takes all phases in turn, and the slower level sets the pace of the others.
 * The fragments that cross together share the link, and wait out its latency side by side. */
double hierarchy_seconds(const hierarchy_t *hierarchy, size_t call_bytes)
{
    double fragments = hierarchy_fragments(hierarchy, call_bytes);
    double within = hierarchy->packs ? (double)call_bytes / fragments * COST_PER_LOCAL_BYTE : 0;
    double across = 0;
    double waiting = 0;
    for (const phase_t *phase = hierarchy->phases; phase < hierarchy->phases + HIERARCHY_PHASES;
         phase++) {
        if (phase->collective == NONE)
            continue;
        size_t bytes;
        double seconds;
        const cost_entry_t *plan =
            hierarchy_phase_cost(hierarchy, phase, call_bytes, &bytes, &seconds);
        *(phase->across ? &across : &within) += seconds;
        if (phase->across)
            waiting = plan->cost.rounds * hierarchy->link.latency;
    }
    double crossing = max_double(across - waiting, across / HIERARCHY_CROSSING_FRAGMENTS);
    return within + across + (fragments - 1) * max_double(within, crossing);
}

/* ---- Choosing ---- */

/* A chain's way through the team crosses the network only between runs. */
static cost_t along_runs(cost_t cost, const tutti_link_t *link, spread_t spread)
{
    const tutti_link_t *within = &cost_shared_memory;
    double across = (double)(spread.runs - 1) / (spread.ranks - 1);
    cost.path_messages *=
        across + (1 - across) * min_double(within->per_message / link->per_message, 1);
    cost.path_blocks *= across + (1 - across) * min_double(within->per_byte / link->per_byte, 1);
    cost.rounds = (int)(cost.rounds * across + 0.5);
    return cost;
}

/* With scattered ranks, a chain crosses the network at nearly every hop. The model does not see
 * that much of what all pairs send stays within the hosts, and so expected a gain where a reduce
 * took 1.8 times as long. */
static bool is_scattered(spread_t spread)
{
    return spread.runs > spread.hosts && 2 * spread.runs > spread.ranks;
}

static double seconds_in_order(const cost_entry_t *entry, const tutti_link_t *link, spread_t spread,
                               size_t bytes)
{
    if (spread.hosts == 1)
        return cost_seconds(&entry->cost, link, bytes);
    int senders = entry->algorithm->purpose == PLAN_FOR_ORDER ? spread.runs : spread.ranks;
    tutti_link_t shared = shared_link(link, (int)divide_up((size_t)senders, (size_t)spread.hosts));
    cost_t cost = entry->cost.depth > 0 ? along_runs(entry->cost, &shared, spread) : entry->cost;
    return cost_seconds(&cost, &shared, bytes);
}

const cost_entry_t *hierarchy_choose_in_order(const cost_menu_t *menu, tutti_order_t order,
                                              const tutti_link_t *link, spread_t spread,
                                              size_t bytes)
{
    const cost_entry_t *best = NULL;
    double least = INFINITY;
    for (const cost_entry_t *entry = menu->entries; entry < menu->entries + menu->count; entry++) {
        if (!cost_is_contender(menu, entry, order) ||
            (entry->cost.depth > 0 && is_scattered(spread)))
            continue;
        double seconds = seconds_in_order(entry, link, spread, cost_step_of(bytes));
        if (!best || seconds < least) {
            best = entry;
            least = seconds;
        }
    }
    return best;
}

bool hierarchy_menu_fill(hierarchy_menu_t *menu, const hierarchy_shape_t *shape,
                         tutti_collective_t collective)
{
    menu->shape = *shape;
    menu->collective = collective;
    bool measured = cost_menu_fill_usual(&menu->flat, collective, shape->ranks);
    for (hierarchy_algorithm_t algorithm = 0; measured && algorithm < HIERARCHY_MODELLED;
         algorithm++)
        if (hierarchy_serves(algorithm, collective))
            measured = hierarchy_measure(&menu->ways[algorithm], shape, collective, algorithm);
    return measured;
}

/* The size by which to judge a call. Only alltoallv's cells pass through the levels. */
static size_t judged_bytes(const hierarchy_menu_t *menu, size_t bytes)
{
    if (menu->collective == TUTTI_ALLTOALLV)
        return ALLTOALLV_CELL * (size_t)menu->shape.ranks;
    return menu->collective == TUTTI_BARRIER ? 0 : cost_step_of(bytes);
}

static double flat_seconds(const hierarchy_menu_t *menu, const tutti_link_t *link, size_t bytes)
{
    const hierarchy_shape_t *shape = &menu->shape;
    /* In a large team, flat vector calls have every rank read every other's flags. */
    if (shape->one_host && shape->ranks > MAX_FLAT_RANKS &&
        collective_traits[menu->collective].is_vector)
        return INFINITY;
    const cost_entry_t *plan = cost_cheapest(&menu->flat, TUTTI_ORDER_ANY, link, bytes);
    return cost_seconds(&plan->cost, link, bytes) / (shape->one_host ? SHM_ADVANTAGE : 1);
}

hierarchy_algorithm_t hierarchy_choose(const hierarchy_menu_t *menu, size_t bytes)
{
    const hierarchy_shape_t *shape = &menu->shape;
    tutti_link_t link = hierarchy_flat_link(&shape->link, shape->ranks / shape->domains);
    bytes = judged_bytes(menu, bytes);
    /* Aggregating such blocks saves messages and no bytes, so it stops paying once a block's bytes
     * cost more than its message. */
    if (cost_has_private_blocks(menu->collective) &&
        (double)bytes / shape->ranks * link.per_byte > link.per_message)
        return HIERARCHY_NONE;
    double least = flat_seconds(menu, &link, bytes);
    hierarchy_algorithm_t best = HIERARCHY_NONE;
    for (hierarchy_algorithm_t algorithm = 0; algorithm < HIERARCHY_MODELLED; algorithm++) {
        if (!hierarchy_serves(algorithm, menu->collective))
            continue;
        double seconds = hierarchy_seconds(&menu->ways[algorithm], bytes);
        /* Further rails have to save more than a message each. Where the model saw a tie, small
         * calls between two hosts of two ranks took 1.6 times as long on both rails as on one. */
        if (algorithm == HIERARCHY_SPLIT)
            seconds += (shape->rails - 1) * shape->link.per_message;
        best = seconds < least ? algorithm : best;
        least = min_double(least, seconds);
    }
    return best;
}
