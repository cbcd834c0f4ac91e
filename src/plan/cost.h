/* The latency/bandwidth model: what a plan costs on a link, read off the plan itself. */
#ifndef PLAN_COST_H
#define PLAN_COST_H

#include "plan/plan.h"

/* The `path` figures add up the busiest rank of each round, which is what one fragment takes. The
 * `peak` figures are the totals of the busiest rank, which set the pace of a full pipeline. A rank
 * sends and receives at once, so the larger of the two counts. */
typedef struct {
    int blocks, radix;
    bool unfragmented;
    int rounds; /* that have a message */
    double path_messages, path_blocks, path_reduced;
    double peak_messages, peak_blocks, peak_reduced;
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
    tutti_order_t order; /* that it keeps on a team of this size */
    cost_t cost;
} cost_entry_t;

typedef struct {
    int count;
    cost_entry_t entries[24];
} cost_menu_t;

/* Its time does not grow with the team: for a large one, the counts of plans that have a step for
 * each rank are extrapolated. False for lack of memory. */
bool cost_menu_fill(cost_menu_t *menu, tutti_collective_t collective, int size);
/* NULL if none keeps that order. */
const cost_entry_t *cost_cheapest(const cost_menu_t *menu, tutti_order_t order,
                                  const tutti_link_t *link, size_t bytes);

/* The links that the built-in transports declare. */
extern const tutti_link_t cost_shared_memory, cost_network;

#endif
