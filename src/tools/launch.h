/* Starts the ranks of a job on this machine, and sees them to their end. */
#ifndef TOOLS_LAUNCH_H
#define TOOLS_LAUNCH_H

#include <stdbool.h>

enum { LAUNCH_MOST_RANKS = 4096 };

#define LAUNCH_GRACE_SECONDS 5.0

typedef struct {
    int ranks;
    bool bind;
    double grace; /* from the first failure until the other ranks are told to end */
} launch_t;

/* Returns, like fork, in every rank, which has its variables set and is bound to its cores. The
 * launcher itself exits when they are done, with the status of the first that failed. */
void launch_ranks(const launch_t *launch);

#endif
