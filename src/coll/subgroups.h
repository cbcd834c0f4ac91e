/* A team cut into domains, and the sub-teams within and across them, for the libraries that build
 * on others. The cut is at the outermost boundary that the team crosses: hosts, else packages, else
 * NUMA nodes; and in a large team caches, else groups of neighbouring ranks. */
#ifndef COLL_SUBGROUPS_H
#define COLL_SUBGROUPS_H

#include "tutti_team_lib.h"

/* Up to this many ranks of a host may all read each other's flags. More than that combine through a
 * tree. */
enum { MAX_FLAT_RANKS = 16 };

/* Domains are numbered by their lowest rank. Rail i is made of each domain's i-th rank, so there
 * are as many as the smallest domain has ranks. Rail 0 holds the leaders. */
typedef struct {
    const char *boundary;
    int domains, rails, widest;
    int own, local; /* this rank's domain, and its index there */
    int *starts;    /* of each domain in `members`, and then the end; the one allocation */
    int *members;   /* the team's ranks, domain by domain */
} layout_t;

static inline int layout_width(const layout_t *layout, int domain)
{
    return layout->starts[domain + 1] - layout->starts[domain];
}

/* False for lack of memory. A team that crosses no boundary is one domain. */
bool layout_make(layout_t *layout, const tutti_group_t *group);
void layout_find(const layout_t *layout, int rank, int *domain, int *local);

/* This rank's domain, its rail, its rail again for calls that run beside those, and all ranks. Two
 * sub-teams of the same ranks pair up in the order in which they are begun, so whoever needs the
 * second must need the rail too. */
typedef enum { WITHIN, ACROSS, ACROSS_SECOND, FLAT, SUBGROUPS } level_t;

typedef struct {
    const tutti_services_t *services;
    const tutti_group_t *group;
    const char *barred[SUBGROUPS]; /* the library that each must do without, or NULL */
    tutti_team_t *teams[SUBGROUPS];
    tutti_request_t *creations[SUBGROUPS];
} subgroups_t;

/* Makes the sub-teams that are needed and not there yet. Call it until it is no longer in progress.
 * Several tasks may do so at once. Each waits only for the sub-teams that it needs, because other
 * ranks may hold back the call that needs another until this one has ended. */
tutti_status_t subgroups_make(subgroups_t *subgroups, const layout_t *layout,
                              const bool needed[SUBGROUPS]);
/* After the team has failed, from any number of its tasks. */
void subgroups_cancel(subgroups_t *subgroups);

/* Finishes a nested request, and sets it to NULL once it has ended. TUTTI_OK if there is none. */
tutti_status_t subgroups_settle(const tutti_services_t *services, tutti_request_t **request);

/* A nested call's buffers: one block, or one for each rank. */
static inline tutti_buffer_t whole(char *base, size_t count)
{
    return (tutti_buffer_t){.base = count ? base : NULL, .count = count};
}

static inline tutti_buffer_t each(char *base, size_t count)
{
    return (tutti_buffer_t){.base = count ? base : NULL, .count = count, .per_rank = true};
}

/* Blocks of these counts, one after the other. It fills in the offsets. */
tutti_buffer_t varying(char *base, const size_t *counts, size_t *offsets, int blocks);

#endif
