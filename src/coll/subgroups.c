#include "coll/subgroups.h"

#include <stdlib.h>

#include "utils/basics.h"

typedef enum { BY_HOST, BY_PACKAGE, BY_NODE, BY_CACHE, BY_GROUP } boundary_t;

static const char *const boundary_names[] = {"hosts", "packages", "NUMA nodes", "caches", "groups"};

/* Ranks that nothing tells apart make groups of about this many, and at most this many groups. */
enum { GROUP_RANKS = 8 };

static int side_of(const tutti_group_t *group, int rank, boundary_t boundary)
{
    const tutti_locality_t *place = &group->job->localities[group->world_ranks[rank]];
    if (boundary == BY_GROUP)
        return (int)((int64_t)rank *
                     min_int((int)divide_up((size_t)group->size, GROUP_RANKS), GROUP_RANKS) /
                     group->size);
    return boundary == BY_HOST      ? place->host
           : boundary == BY_PACKAGE ? place->package
           : boundary == BY_NODE    ? place->node
                                    : place->cache;
}

/* A rank that may run on either side erases a boundary. Returns the highest side, or -1. */
static int sides_crossed(const tutti_group_t *group, boundary_t boundary)
{
    int lowest = side_of(group, 0, boundary);
    int highest = lowest;
    for (int rank = 1; rank < group->size; rank++) {
        int side = side_of(group, rank, boundary);
        lowest = min_int(lowest, side);
        highest = side > highest ? side : highest;
    }
    return lowest >= 0 && lowest < highest ? highest : -1;
}

static void sort_ranks(layout_t *layout, const tutti_group_t *group, boundary_t boundary,
                       int *domains)
{
    /* `domains` has each side's domain plus one, and `starts` first counts and then fills. */
    layout->domains = 0;
    for (int rank = 0; rank < group->size; rank++) {
        int *domain = &domains[side_of(group, rank, boundary)];
        *domain = *domain ? *domain : ++layout->domains;
        layout->starts[*domain + 1]++;
    }
    for (int domain = 1; domain <= layout->domains; domain++)
        layout->starts[domain + 1] += layout->starts[domain];
    for (int rank = 0; rank < group->size; rank++)
        layout->members[layout->starts[domains[side_of(group, rank, boundary)]]++] = rank;

    layout->rails = group->size;
    for (int domain = 0; domain < layout->domains; domain++) {
        int width = layout_width(layout, domain);
        layout->rails = min_int(layout->rails, width);
        layout->widest = width > layout->widest ? width : layout->widest;
    }
    layout_find(layout, group->rank, &layout->own, &layout->local);
}

bool layout_make(layout_t *layout, const tutti_group_t *group, bool hosts_only)
{
    boundary_t boundary = BY_HOST;
    boundary_t last = hosts_only ? BY_HOST : group->size > MAX_FLAT_RANKS ? BY_GROUP : BY_NODE;
    while (boundary < last && sides_crossed(group, boundary) < 0)
        boundary++;
    int highest = sides_crossed(group, boundary);
    if (highest < 0)
        highest = side_of(group, 0, boundary = BY_HOST);
    int *domains = calloc((size_t)highest + 1, sizeof(int));
    int *starts = domains ? calloc(2 * (size_t)group->size + 2, sizeof(int)) : NULL;
    *layout = (layout_t){boundary_names[boundary], .starts = starts};
    if (starts) {
        layout->members = starts + group->size + 2;
        sort_ranks(layout, group, boundary, domains);
    }
    free(domains);
    return starts != NULL;
}

void layout_find(const layout_t *layout, int rank, int *domain, int *local)
{
    int position = 0;
    while (layout->members[position] != rank)
        position++;
    for (*domain = 0; layout->starts[*domain + 1] <= position;)
        ++*domain;
    *local = position - layout->starts[*domain];
}

/* ---- Sub-teams ---- */

tutti_status_t subgroups_settle(const tutti_services_t *services, tutti_request_t **request)
{
    tutti_status_t status = *request ? services->finish(*request) : TUTTI_OK;
    *request = status == TUTTI_IN_PROGRESS ? *request : NULL;
    return status;
}

static tutti_status_t begin_sub_team(subgroups_t *subgroups, const layout_t *layout, level_t level)
{
    int size = level == WITHIN   ? layout_width(layout, layout->own)
               : level == ACROSS ? layout->domains
                                 : subgroups->group->size;
    int *ranks = calloc((size_t)size, sizeof(int));
    if (!ranks)
        return subgroups->services->fail(subgroups->group, TUTTI_ERR_NO_MEMORY,
                                         "there is no memory for a sub-team");
    for (int i = 0; i < size; i++)
        ranks[i] = level == WITHIN   ? layout->members[layout->starts[layout->own] + i]
                   : level == ACROSS ? layout->members[layout->starts[i] + layout->local]
                                     : i;
    tutti_status_t status =
        subgroups->services->sub_team(subgroups->group, subgroups->barred[level], ranks, size,
                                      &subgroups->teams[level], &subgroups->creations[level]);
    free(ranks);
    return status;
}

tutti_status_t subgroups_make(subgroups_t *subgroups, const layout_t *layout,
                              const bool needed[SUBGROUPS])
{
    tutti_status_t result = TUTTI_OK;
    for (level_t level = 0; level < SUBGROUPS; level++) {
        tutti_status_t status =
            needed[level] && !subgroups->teams[level] && !subgroups->creations[level]
                ? begin_sub_team(subgroups, layout, level)
                : TUTTI_OK;
        if (status == TUTTI_OK)
            status = subgroups_settle(subgroups->services, &subgroups->creations[level]);
        if (status < 0)
            return status;
        result = status == TUTTI_OK ? result : status;
    }
    return result;
}

void subgroups_cancel(subgroups_t *subgroups)
{
    for (level_t level = 0; level < SUBGROUPS; level++)
        subgroups_settle(subgroups->services, &subgroups->creations[level]);
}

tutti_buffer_t varying(char *base, const size_t *counts, size_t *offsets, int blocks)
{
    tutti_buffer_t buffer = {NULL, 0, counts, offsets, true};
    size_t total = 0;
    for (int block = 0; block < blocks; total += counts[block++]) {
        offsets[block] = total;
        buffer.count = max_size(buffer.count, counts[block]);
    }
    buffer.base = total ? base : NULL;
    return buffer;
}
