#include "plan/cost.h"

#include <stdlib.h>

#include "plan/layout.h"
#include "utils/basics.h"

/* The model sees only the busiest rank, and not that forwarding a block, or waiting for a round's
 * slowest pair, takes the others' time. So a plan for private blocks may cost this much more if it
 * has fewer rounds. On two hosts of four ranks, that made a gather of 512 KiB twice as fast and an
 * alltoall of 16 MiB 1.2 times, where the model expected losses of 6% and 10%. */
#define FEWER_ROUNDS_ALLOWANCE 1.15

/* Round figures for two cores of one host, and for TCP between network namespaces. */
const tutti_link_t cost_shared_memory = {
    .latency = 0.2e-6, .per_message = 0.1e-6, .per_byte = 0.1e-9, .message_bytes = 64 * KIB};
const tutti_link_t cost_network = {
    .latency = 5e-6, .per_message = 5e-6, .per_byte = 0.3e-9, .message_bytes = 512 * KIB};

typedef struct {
    double messages, blocks, reduced;
} load_t;

typedef struct {
    load_t by_kind[3];
} tally_t;

static void count_step(tally_t *tally, const step_t *step)
{
    load_t *load = &tally->by_kind[step->kind];
    load->messages++;
    load->blocks += step->count;
    load->reduced += (double)step->count * step->source_count;
}

static void keep_busiest(load_t *busiest, const tally_t *tally)
{
    const load_t *sent = &tally->by_kind[STEP_SEND];
    const load_t *received = &tally->by_kind[STEP_RECEIVE];
    busiest->messages =
        max_double(busiest->messages, max_double(sent->messages, received->messages));
    busiest->blocks = max_double(busiest->blocks, max_double(sent->blocks, received->blocks));
    busiest->reduced = max_double(busiest->reduced, tally->by_kind[STEP_REDUCE].reduced);
}

static void count_plan(const plan_t *plan, load_t *rounds, load_t *peak)
{
    tally_t total = {0};
    tally_t round = {0};
    for (int i = 0; i < plan->step_count; i++) {
        const step_t *step = &plan->steps[i];
        count_step(&total, step);
        count_step(&round, step);
        if (i + 1 == plan->step_count || step[1].round != step->round) {
            keep_busiest(&rounds[step->round], &round);
            round = (tally_t){0};
        }
    }
    keep_busiest(peak, &total);
}

bool cost_measure(const plan_algorithm_t *algorithm, tutti_collective_t collective, int size,
                  int radix, cost_t *cost)
{
    /* The ends of a chain, and the root and an inner node of each kind of tree. */
    int highest_power = power_of_two_within(size);
    int samples[] = {0, 1, size - 1, highest_power - 1, highest_power / 2 - 1};
    plan_t plan = {collective, .size = size, .radix = radix};
    load_t *rounds = NULL;
    load_t peak = {0};
    bool measured = true;
    for (size_t i = 0; measured && i < COUNT_OF(samples); i++) {
        plan.rank = plan_wrap(samples[i], size);
        measured = plan_build(&plan, algorithm) &&
                   (rounds || (rounds = calloc((size_t)plan.rounds + 1, sizeof(*rounds))));
        if (measured)
            count_plan(&plan, rounds, &peak);
    }
    *cost = (cost_t){plan.blocks,
                     radix,
                     collective_traits[collective].sizes_are_pairwise,
                     .peak_messages = peak.messages,
                     .peak_blocks = peak.blocks,
                     .peak_reduced = peak.reduced,
                     .collective = collective,
                     .depth = plan.depth};
    for (int i = 0; measured && i < plan.rounds; i++) {
        /* A round that no sampled rank acts in is taken to be like the one before. */
        if (i > 0 && rounds[i].messages == 0 && rounds[i].reduced == 0)
            rounds[i] = rounds[i - 1];
        cost->rounds += rounds[i].messages > 0;
        cost->path_messages += rounds[i].messages;
        cost->path_blocks += rounds[i].blocks;
        cost->path_reduced += rounds[i].reduced;
    }
    free(rounds);
    plan_free(&plan);
    return measured;
}

double cost_seconds(const cost_t *cost, const tutti_link_t *link, size_t bytes)
{
    double block = (double)bytes / cost->blocks;
    size_t limit = layout_slice_bytes(link, cost->collective, cost->blocks, cost->radix);
    limit = layout_deep_slice_bytes(limit, cost->depth, cost->blocks, (size_t)block);
    double slice = cost->unfragmented ? block : min_double(block, (double)limit);
    double fragments = slice > 0 ? block / slice : 1;
    double first =
        cost->rounds * link->latency + cost->path_messages * link->per_message +
        slice * (cost->path_blocks * link->per_byte + cost->path_reduced * COST_PER_LOCAL_BYTE);
    double further =
        cost->peak_messages * link->per_message +
        slice * (cost->peak_blocks * link->per_byte + cost->peak_reduced * COST_PER_LOCAL_BYTE);
    return first + (fragments - 1) * further;
}

/* ---- Menus ---- */

enum { SAMPLES = 4, SMALLEST_SAMPLE = 32, LARGEST_SAMPLE = SMALLEST_SAMPLE << (SAMPLES - 1) };

/* The function a + b log n + c n + d n log n that has these values at the sampled sizes. */
static double extrapolate(double first, double second, double third, double fourth, int size)
{
    double bend = third - 2 * second + first;
    double d = (fourth - 2 * third + second) / 2 - bend;
    double c = bend - 4 * d;
    double b = second - first - c - 2 * d;
    double factor = (double)size / SMALLEST_SAMPLE;
    /* Doublings are counted and not taken from log2, whose last bit differs between C libraries. */
    int doublings = 32 - __builtin_clz((unsigned)(size - 1) / SMALLEST_SAMPLE);
    return first - c + b * doublings + (c + d * doublings) * factor;
}

static bool estimate(const plan_algorithm_t *algorithm, tutti_collective_t collective, int size,
                     int radix, cost_t *cost)
{
    cost_t at[SAMPLES];
    for (int i = 0; i < SAMPLES && size > LARGEST_SAMPLE; i++)
        if (!cost_measure(algorithm, collective, SMALLEST_SAMPLE << i, radix, &at[i]))
            return false;
    const cost_t *last = &at[SAMPLES - 1];
    bool grows = size > LARGEST_SAMPLE &&
                 (last->path_messages >= LARGEST_SAMPLE - 1 ||
                  (last->path_reduced >= LARGEST_SAMPLE && collective == TUTTI_ALLTOALL));
    if (!grows)
        return cost_measure(algorithm, collective, size, radix, cost);
#define GROWN(field) extrapolate(at[0].field, at[1].field, at[2].field, at[3].field, size)
    *cost = (cost_t){(int)GROWN(blocks),   radix,
                     last->unfragmented,   (int)GROWN(rounds),
                     GROWN(path_messages), GROWN(path_blocks),
                     GROWN(path_reduced),  GROWN(peak_messages),
                     GROWN(peak_blocks),   GROWN(peak_reduced),
                     collective,           (int)GROWN(depth)};
    /* All blocks take each link of a chain, so its path grows with the square of the team. */
    if (last->depth > 0) {
        double growth = (double)cost->rounds / last->rounds * cost->blocks / last->blocks;
        cost->path_blocks = last->path_blocks * growth;
        cost->path_reduced = last->path_reduced * growth;
    }
    return true;
}

static bool fill(cost_menu_t *menu, tutti_collective_t collective, int size, bool usual_only)
{
    enum { LARGEST_RADIX = 8 };
    menu->collective = collective;
    menu->size = size;
    menu->count = 0;
    for (const plan_algorithm_t *algorithm = plan_algorithms; algorithm->name; algorithm++) {
        if (!(algorithm->collectives & TUTTI_BIT(collective)) ||
            (usual_only && algorithm->purpose != PLAN_FOR_ALL))
            continue;
        for (int radix = 2; radix <= (algorithm->has_radix ? LARGEST_RADIX : 2) &&
                            menu->count < (int)COUNT_OF(menu->entries);
             radix *= 2) {
            cost_entry_t *entry = &menu->entries[menu->count++];
            entry->algorithm = algorithm;
            if (!estimate(algorithm, collective, size, radix, &entry->cost))
                return false;
        }
    }
    return true;
}

bool cost_menu_fill(cost_menu_t *menu, tutti_collective_t collective, int size)
{
    return fill(menu, collective, size, false);
}

bool cost_menu_fill_usual(cost_menu_t *menu, tutti_collective_t collective, int size)
{
    return fill(menu, collective, size, true);
}

bool cost_is_contender(const cost_menu_t *menu, const cost_entry_t *entry, tutti_order_t order)
{
    plan_purpose_t purpose = entry->algorithm->purpose;
    return (purpose == PLAN_FOR_ALL ||
            (purpose == PLAN_FOR_ORDER && order_is_reproducible(order))) &&
           plan_algorithm_keeps(entry->algorithm, order, menu->size, entry->cost.radix);
}

const cost_entry_t *cost_cheapest(const cost_menu_t *menu, tutti_order_t order,
                                  const tutti_link_t *link, size_t bytes)
{
    const cost_entry_t *best = NULL;
    double least = 0;
    for (const cost_entry_t *entry = menu->entries; entry < menu->entries + menu->count; entry++) {
        if (!cost_is_contender(menu, entry, order))
            continue;
        double seconds = cost_seconds(&entry->cost, link, bytes);
        if (!best || seconds < least) {
            best = entry;
            least = seconds;
        }
    }
    return best;
}

size_t cost_step_of(size_t bytes)
{
    size_t step = COST_FIRST_STEP;
    while (step < COST_LAST_STEP && bytes >= cost_step_start(2 * step))
        step *= 2;
    return step;
}

const cost_entry_t *cost_choose(const cost_menu_t *menu, tutti_order_t order,
                                const tutti_link_t *link, size_t bytes)
{
    /* Where only pairs know the sizes, a middling one has to do for all. */
    const cost_t *any = &menu->entries[0].cost;
    bytes = any->unfragmented ? 16 * KIB * (size_t)any->blocks : cost_step_of(bytes);
    const cost_entry_t *best = cost_cheapest(menu, order, link, bytes);
    if (!best || !cost_has_private_blocks(menu->collective))
        return best;
    double limit = cost_seconds(&best->cost, link, bytes) * FEWER_ROUNDS_ALLOWANCE;
    for (const cost_entry_t *entry = menu->entries; entry < menu->entries + menu->count; entry++)
        if (entry->cost.rounds < best->cost.rounds &&
            cost_seconds(&entry->cost, link, bytes) <= limit)
            best = entry;
    return best;
}
