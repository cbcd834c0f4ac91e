/* The model of a collective in two levels: within each domain (a host, package or NUMA node), and
 * across domains. It tells where that beats a flat plan, and what `tutti plan` prints for it. */
#ifndef PLAN_HIERARCHY_H
#define PLAN_HIERARCHY_H

#include "coll/spread.h"
#include "plan/cost.h"

typedef enum {
    HIERARCHY_LEADERS,    /* one rank of each domain talks to the other domains */
    HIERARCHY_SPLIT,      /* each rank does so for a part of the data */
    HIERARCHY_COMPRESSED, /* one of those two, with compressed sums between the hosts */
    HIERARCHY_NONE        /* a flat plan */
} hierarchy_algorithm_t;

/* The model chooses among the algorithms before this one. */
#define HIERARCHY_MODELLED HIERARCHY_COMPRESSED

/* By hierarchy_algorithm_t, and ending with a NULL name. */
extern const tutti_algorithm_t hierarchy_algorithms[];

static inline bool hierarchy_serves(hierarchy_algorithm_t algorithm, tutti_collective_t collective)
{
    return hierarchy_algorithms[algorithm].collectives & TUTTI_BIT(collective);
}

enum { HIERARCHY_PHASES = 3 };

/* What goes through the phases at a time. Between two hosts, 1 to 4 MiB were equally fast. */
#define HIERARCHY_FRAGMENT_BYTES ((size_t)2 << 20)
/* So many fragments cross between the domains at once. */
enum { HIERARCHY_CROSSING_FRAGMENTS = 2 };
/* The bytes in which alltoallv sends a block's size, and the block too if it fits. */
enum { ALLTOALLV_CELL = 128 };

/* All that the model knows of a team. */
typedef struct {
    int ranks, domains;
    int rails; /* the ranks of the smallest domain */
    bool one_host;
    tutti_link_t link; /* between domains */
} hierarchy_shape_t;

typedef struct {
    tutti_collective_t collective; /* TUTTI_COLLECTIVE_COUNT if there is no such phase */
    bool across;
    int ranks, sharers;
    double share; /* of the call's bytes */
    cost_menu_t menu;
} phase_t;

typedef struct {
    tutti_link_t link;
    bool spans_hosts;
    bool packs; /* each rank copies all of the call's data once more */
    phase_t phases[HIERARCHY_PHASES];
} hierarchy_t;

/* False for lack of memory. */
bool hierarchy_measure(hierarchy_t *hierarchy, const hierarchy_shape_t *shape,
                       tutti_collective_t collective, hierarchy_algorithm_t algorithm);

/* The link as a flat plan sees it, whose domains have that many ranks each. */
tutti_link_t hierarchy_flat_link(const tutti_link_t *link, int width);

/* The plan that a phase would run for one fragment of a call, with the fragment's size and time. */
const cost_entry_t *hierarchy_phase_cost(const hierarchy_t *hierarchy, const phase_t *phase,
                                         size_t call_bytes, size_t *bytes, double *seconds);
double hierarchy_fragments(const hierarchy_t *hierarchy, size_t call_bytes);
double hierarchy_seconds(const hierarchy_t *hierarchy, size_t call_bytes);

/* ---- Choosing ---- */

/* The flat plan for a call in a reproducible order. The ranks of a host share its link, but a plan
 * that keeps to neighbours loads that link only once for each run. */
const cost_entry_t *hierarchy_choose_in_order(const cost_menu_t *menu, tutti_order_t order,
                                              const tutti_link_t *link, spread_t spread,
                                              size_t bytes);

/* The ways to run one collective on one team. */
typedef struct {
    hierarchy_shape_t shape;
    tutti_collective_t collective;
    hierarchy_t ways[HIERARCHY_MODELLED];
    cost_menu_t flat;
} hierarchy_menu_t;

/* False for lack of memory. */
bool hierarchy_menu_fill(hierarchy_menu_t *menu, const hierarchy_shape_t *shape,
                         tutti_collective_t collective);
/* What the defaults choose for a call of that size. */
hierarchy_algorithm_t hierarchy_choose(const hierarchy_menu_t *menu, size_t bytes);

#endif
