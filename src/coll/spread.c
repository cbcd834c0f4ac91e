#include "coll/spread.h"

#include <stdlib.h>

spread_t spread_of(const tutti_group_t *group)
{
    if (group->one_host)
        return (spread_t){group->size, 1, 1};
    spread_t spread = {.ranks = group->size};
    bool *seen = calloc((size_t)group->job->size, sizeof(bool));
    for (int rank = 0, previous = -1; seen && rank < group->size; rank++) {
        int host = group->job->localities[group->world_ranks[rank]].host;
        spread.hosts += !seen[host];
        spread.runs += host != previous;
        seen[host] = true;
        previous = host;
    }
    free(seen);
    return spread;
}
