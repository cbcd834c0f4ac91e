/* How a team's ranks lie on its hosts, as far as the choice of a plan depends on it. */
#ifndef COLL_SPREAD_H
#define COLL_SPREAD_H

#include "tutti_team_lib.h"

typedef struct {
    int ranks, hosts;
    int runs; /* stretches of consecutive ranks on one host */
} spread_t;

/* For lack of memory, `hosts` is 0. */
spread_t spread_of(const tutti_group_t *group);

#endif
