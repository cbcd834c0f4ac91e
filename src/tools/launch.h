/* Starts the ranks of a job on this machine, and sees them to their end. */
#ifndef TOOLS_LAUNCH_H
#define TOOLS_LAUNCH_H

#include <stdbool.h>

enum { LAUNCH_MAX_RANKS = 4096, LAUNCH_MAX_REPLACEMENTS = 1000000 };

typedef struct {
    int ranks;        /* 0 starts none */
    int hosts;        /* that they pretend to be on, in runs of equal length */
    int replacements; /* how many may be started for ranks that fail */
    bool bind;
    double grace; /* from the first failure until the other ranks are told to end */
} launch_t;

#define LAUNCH_DEFAULTS          \
    {                            \
        .bind = true, .grace = 5 \
    }

/* Takes the option just read if it is 'n', the ranks, or 'H', the hosts. */
void launch_option(launch_t *launch, int option);

/* Returns, like fork, in every rank, which has its variables set and is bound to its cores. The
 * launcher itself exits when they are done, with the status of the first that failed and was not
 * replaced. */
void launch_ranks(const launch_t *launch);

#endif
