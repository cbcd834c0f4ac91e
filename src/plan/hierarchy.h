/* The model of a collective in two levels: within each domain (a host, package or NUMA node), and
 * across domains. It tells where that beats a flat plan, and what `tutti plan` prints for it. */
#ifndef PLAN_HIERARCHY_H
#define PLAN_HIERARCHY_H

#include "plan/cost.h"

typedef enum {
    HIERARCHY_LEADERS, /* one rank of each domain talks to the other domains */
    HIERARCHY_SPLIT    /* each rank does so for a slice of the vector */
} hierarchy_algorithm_t;

/* By hierarchy_algorithm_t, and ending with a NULL name. */
extern const tutti_algorithm_t hierarchy_algorithms[];

enum { HIERARCHY_PHASES = 3 };

/* What goes through the phases at a time. Between two hosts, 1 to 4 MiB were equally fast. */
#define HIERARCHY_FRAGMENT_BYTES ((size_t)2 << 20)

/* The link between domains. */
typedef struct {
    tutti_link_t link;
    int capacity; /* how many of a domain's ranks can use it at once at full speed */
} crossing_t;

typedef struct {
    tutti_collective_t collective; /* TUTTI_COLLECTIVE_COUNT if there is no such phase */
    bool across;
    int ranks, sharers;
    double share; /* of the call's bytes */
    cost_menu_t menu;
} phase_t;

typedef struct {
    crossing_t crossing;
    phase_t phases[HIERARCHY_PHASES];
} hierarchy_t;

/* For domains of `width` ranks each. False for lack of memory. */
bool hierarchy_measure(hierarchy_t *hierarchy, tutti_collective_t collective,
                       hierarchy_algorithm_t algorithm, int domains, int width);

/* The link as each of that many ranks of a domain sees it when they all use it. */
tutti_link_t hierarchy_shared_link(const crossing_t *crossing, int sharers);

/* The plan that a phase would run for one fragment of a call, with the fragment's size and time. */
const cost_entry_t *hierarchy_phase_cost(const hierarchy_t *hierarchy, const phase_t *phase,
                                         size_t call_bytes, size_t *bytes, double *seconds);
double hierarchy_fragments(const hierarchy_t *hierarchy, size_t call_bytes);
double hierarchy_seconds(const hierarchy_t *hierarchy, size_t call_bytes);

#endif
