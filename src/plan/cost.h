/* The latency/bandwidth model: what a plan costs on a link, read off the plan itself. */
#ifndef PLAN_COST_H
#define PLAN_COST_H

#include "plan/plan.h"

/* Reducing or copying one source from the second-level cache, at about 25 GB/s. */
#define COST_PER_LOCAL_BYTE 0.04e-9

/* The `path` figures add up the busiest rank of each round, which is what one fragment takes. The
 * `peak` figures are the totals of the busiest rank, which set the pace of a full pipeline. A rank
 * sends and receives at once, so the larger of the two counts. */
typedef struct {
    int blocks, radix;
    bool unfragmented;
    int rounds; /* that have a message */
    double path_messages, path_blocks, path_reduced;
    double peak_messages, peak_blocks, peak_reduced;
    tutti_collective_t collective;
    int depth;
} cost_t;

/* The same on every rank: it looks at the plans of a fixed sample of ranks, with root 0. False for
 * lack of memory. */
bool cost_measure(const plan_algorithm_t *algorithm, tutti_collective_t collective, int size,
                  int radix, cost_t *cost);

/* `bytes` is the size of the call's larger buffer. */
double cost_seconds(const cost_t *cost, const tutti_link_t *link, size_t bytes);

/* Every plan of a collective, at each radix that is worth trying. */
typedef struct {
    const plan_algorithm_t *algorithm;
    cost_t cost;
} cost_entry_t;

typedef struct {
    tutti_collective_t collective;
    int size, count;
    cost_entry_t entries[24];
} cost_menu_t;

/* Its time does not grow with the team: for a large one, the counts of plans that have a step for
 * each rank are extrapolated. False for lack of memory. */
bool cost_menu_fill(cost_menu_t *menu, tutti_collective_t collective, int size);
/* The same with no plan that is only for a reproducible order or a compression. */
bool cost_menu_fill_usual(cost_menu_t *menu, tutti_collective_t collective, int size);
/* Whether the entry keeps that order, and is meant for such calls. */
bool cost_is_contender(const cost_menu_t *menu, const cost_entry_t *entry, tutti_order_t order);
/* NULL if none keeps that order. */
const cost_entry_t *cost_cheapest(const cost_menu_t *menu, tutti_order_t order,
                                  const tutti_link_t *link, size_t bytes);

/* A score table is worked out at each power of two in this range. Such a step stands for the sizes
 * from 0.75 to 1.5 times it, and the first and last for all beyond them. */
#define COST_FIRST_STEP ((size_t)8)
#define COST_LAST_STEP ((size_t)1 << 32)

static inline size_t cost_step_start(size_t step)
{
    return step == COST_FIRST_STEP ? 0 : step / 4 * 3;
}

size_t cost_step_of(size_t bytes);

/* Whether each of its equal blocks goes from one rank to one other. */
static inline bool cost_has_private_blocks(tutti_collective_t collective)
{
    return collective == TUTTI_ALLTOALL || collective == TUTTI_GATHER ||
           collective == TUTTI_SCATTER;
}

/* The plan that a score table has for a call of that size. */
const cost_entry_t *cost_choose(const cost_menu_t *menu, tutti_order_t order,
                                const tutti_link_t *link, size_t bytes);

/* The link within a host, and the one that `tutti plan` takes for a network unless it is told. */
extern const tutti_link_t cost_shared_memory, cost_network;

#endif
