#include "coll/subgroups.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "utils/assertion.h"
#include "utils/basics.h"

typedef enum { BY_HOST, BY_PACKAGE, BY_NODE, BY_CACHE, BY_GROUP } boundary_t;

static const char *const boundary_names[] = {"hosts", "packages", "NUMA nodes", "caches", "groups"};

/* Ranks that nothing tells apart make groups of about this many, and at most this many groups. */
enum { GROUP_RANKS = 8 };

/* The number of the host, package and so on that the rank is in, or -1 if it is in several. */
static int side_of(const tutti_group_t *group, int rank, boundary_t boundary)
{
    const tutti_locality_t *locality = &group->job->localities[group->world_ranks[rank]];
    switch (boundary) {
    case BY_HOST:
        return locality->host;
    case BY_PACKAGE:
        return locality->package;
    case BY_NODE:
        return locality->node;
    case BY_CACHE:
        return locality->cache;
    default: {
        int groups = min_int((int)divide_up((size_t)group->size, GROUP_RANKS), GROUP_RANKS);
        return (int)((int64_t)rank * groups / group->size);
    }
    }
}

/* The highest side, or -1 if the team does not cross the boundary. A rank that may run on either
 * side does not count, and if half of the ranks may, nor does the boundary. */
static int highest_side(const tutti_group_t *group, boundary_t boundary)
{
    int lowest = INT_MAX;
    int highest = -1;
    int unbound = 0;
    for (int rank = 0; rank < group->size; rank++) {
        int side = side_of(group, rank, boundary);
        unbound += side < 0;
        lowest = side < 0 ? lowest : min_int(lowest, side);
        highest = max_int(highest, side);
    }
    return lowest < highest && 2 * unbound < group->size ? highest : -1;
}

/* Sets each rank's side. One that may run on several joins the side with the fewest ranks, where it
 * is likeliest to have a core. `widths` is zeros, and is that again afterwards. */
static void choose_sides(const tutti_group_t *group, boundary_t boundary, int highest, int *widths,
                         int *sides)
{
    for (int rank = 0; rank < group->size; rank++)
        if ((sides[rank] = side_of(group, rank, boundary)) >= 0)
            widths[sides[rank]]++;
    for (int rank = 0; rank < group->size; rank++) {
        if (sides[rank] >= 0)
            continue;
        int narrowest = highest;
        for (int side = highest; side >= 0; side--)
            if (widths[side] > 0 && widths[side] <= widths[narrowest])
                narrowest = side;
        widths[sides[rank] = narrowest]++;
    }
    memset(widths, 0, ((size_t)highest + 1) * sizeof(*widths));
}

static void sort_ranks(layout_t *layout, const tutti_group_t *group, const int *sides, int *domains)
{
    /* A counting sort. `domains` has each side's domain plus one, so `starts` is used one entry
     * ahead: placing a domain's ranks moves that entry on from the domain's start to its end. */
    layout->domains = 0;
    for (int rank = 0; rank < group->size; rank++) {
        int *domain = &domains[sides[rank]];
        if (!*domain)
            *domain = ++layout->domains;
        layout->starts[*domain + 1]++;
    }
    for (int domain = 1; domain <= layout->domains; domain++)
        layout->starts[domain + 1] += layout->starts[domain];
    for (int rank = 0; rank < group->size; rank++)
        layout->members[layout->starts[domains[sides[rank]]]++] = rank;

    layout->rails = group->size;
    for (int domain = 0; domain < layout->domains; domain++) {
        int width = layout_width(layout, domain);
        layout->rails = min_int(layout->rails, width);
        layout->widest = width > layout->widest ? width : layout->widest;
    }
    layout_find(layout, group->rank, &layout->own, &layout->local);
}

bool layout_make(layout_t *layout, const tutti_group_t *group)
{
    boundary_t boundary = BY_HOST;
    boundary_t last = group->size > MAX_FLAT_RANKS ? BY_GROUP : BY_NODE;
    while (boundary < last && highest_side(group, boundary) < 0)
        boundary++;
    int highest = highest_side(group, boundary);
    if (highest < 0) {
        boundary = BY_HOST;
        highest = side_of(group, 0, BY_HOST);
    }
    int *domains = calloc((size_t)highest + 1 + (size_t)group->size, sizeof(int));
    int *starts = domains ? calloc(2 * (size_t)group->size + 2, sizeof(int)) : NULL;
    *layout = (layout_t){boundary_names[boundary], .starts = starts};
    if (starts) {
        layout->members = starts + group->size + 2;
        int *sides = domains + highest + 1;
        choose_sides(group, boundary, highest, domains, sides);
        sort_ranks(layout, group, sides, domains);
    }
    free(domains);
    return starts != NULL;
}

void layout_find(const layout_t *layout, int rank, int *domain, int *local)
{
    int position = 0;
    ASSERT(rank >= 0 && rank < layout->starts[layout->domains]);
    while (layout->members[position] != rank)
        position++;
    for (*domain = 0; layout->starts[*domain + 1] <= position;)
        ++*domain;
    *local = position - layout->starts[*domain];
}

/* ---- Sub-teams ---- */

tutti_status_t subgroups_settle(const tutti_services_t *services, tutti_request_t **request)
{
    if (!*request)
        return TUTTI_OK;
    tutti_status_t status = services->finish(*request);
    if (status != TUTTI_IN_PROGRESS)
        *request = NULL;
    return status;
}

static int sub_team_size(const subgroups_t *subgroups, const layout_t *layout, level_t level)
{
    if (level == FLAT)
        return subgroups->group->size;
    return level == WITHIN ? layout_width(layout, layout->own) : layout->domains;
}

/* The team's rank that is rank `index` of the sub-team. */
static int sub_team_member(const layout_t *layout, level_t level, int index)
{
    if (level == FLAT)
        return index;
    if (level == WITHIN)
        return layout->members[layout->starts[layout->own] + index];
    ASSERT(layout->local < layout->rails);
    return layout->members[layout->starts[index] + layout->local];
}

static tutti_status_t begin_sub_team(subgroups_t *subgroups, const layout_t *layout, level_t level)
{
    int size = sub_team_size(subgroups, layout, level);
    int *ranks = calloc((size_t)size, sizeof(int));
    if (!ranks)
        return subgroups->services->fail(subgroups->group, TUTTI_ERR_NO_MEMORY,
                                         "there is no memory for a sub-team");
    for (int i = 0; i < size; i++)
        ranks[i] = sub_team_member(layout, level, i);
    tutti_status_t status =
        subgroups->services->sub_team(subgroups->group, subgroups->barred[level], ranks, size,
                                      &subgroups->teams[level], &subgroups->creations[level]);
    free(ranks);
    return status;
}

static tutti_status_t make_sub_team(subgroups_t *subgroups, const layout_t *layout, level_t level)
{
    if (!subgroups->teams[level] && !subgroups->creations[level]) {
        tutti_status_t status = begin_sub_team(subgroups, layout, level);
        if (status != TUTTI_OK)
            return status;
    }
    return subgroups_settle(subgroups->services, &subgroups->creations[level]);
}

tutti_status_t subgroups_make(subgroups_t *subgroups, const layout_t *layout,
                              const bool needed[SUBGROUPS])
{
    tutti_status_t result = TUTTI_OK;
    for (level_t level = 0; level < SUBGROUPS; level++) {
        if (!needed[level])
            continue;
        tutti_status_t status = make_sub_team(subgroups, layout, level);
        if (status < 0)
            return status;
        if (status == TUTTI_IN_PROGRESS)
            result = status;
    }
    return result;
}

void subgroups_cancel(subgroups_t *subgroups)
{
    for (level_t level = 0; level < SUBGROUPS; level++) {
        subgroups_settle(subgroups->services, &subgroups->creations[level]);
        ASSERT(!subgroups->creations[level]);
    }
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
