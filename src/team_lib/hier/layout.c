/* Sorts a team's ranks into domains. */
#include <stdlib.h>

#include "team_lib/hier/hier.h"
#include "utils/basics.h"

typedef enum { BY_HOST, BY_PACKAGE, BY_NODE, BOUNDARIES } boundary_t;

static const char *const boundary_names[] = {"hosts", "packages", "NUMA nodes"};

static int side_of(const tutti_group_t *group, int rank, boundary_t boundary)
{
    const tutti_place_t *place = &group->job->places[group->world_ranks[rank]];
    return boundary == BY_HOST      ? place->host
           : boundary == BY_PACKAGE ? place->package
                                    : place->node;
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

    layout->lanes = group->size;
    for (int domain = 0; domain < layout->domains; domain++) {
        int width = layout_width(layout, domain);
        layout->lanes = min_int(layout->lanes, width);
        layout->widest = width > layout->widest ? width : layout->widest;
    }
    layout_find(layout, group->rank, &layout->own, &layout->local);
}

bool layout_make(layout_t *layout, const tutti_group_t *group)
{
    *layout = (layout_t){.domains = 1};
    for (boundary_t boundary = 0; boundary < BOUNDARIES; boundary++) {
        int highest = sides_crossed(group, boundary);
        if (highest < 0)
            continue;
        int *domains = calloc((size_t)highest + 1, sizeof(int));
        layout->starts = calloc(2 * (size_t)group->size + 2, sizeof(int));
        bool made = domains && layout->starts;
        if (made) {
            layout->members = layout->starts + group->size + 2;
            sort_ranks(layout, group, boundary, domains);
            layout->boundary = boundary_names[boundary];
        }
        free(domains);
        return made;
    }
    return true;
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
