/* For tutti tune: measures the link between a job's first two hosts. */
#ifndef TOOLS_TUNE_LINK_H
#define TOOLS_TUNE_LINK_H

#include "tools/tool.h"

/* Collective, and the same on all ranks. It replaces the figures of the link that have no bit in
 * `kept`, in about that many seconds if the link allows. */
void tune_link(tutti_team_t *world, double seconds, unsigned kept, tutti_link_t *link);

#endif
