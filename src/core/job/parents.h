/* The option `parents`: ranks that have met find a team which they all have, and make their new
 * team from that one in place of starting a job. */
#ifndef CORE_JOB_PARENTS_H
#define CORE_JOB_PARENTS_H

#include "core/bootstrap/exchange.h"

tutti_status_t parents_check(const tutti_options_t *options);

/* A collective step after bootstrap_begin. If the ranks have a common parent, it releases
 * context->lock while it makes *team, and sets *options->parent. Else it leaves both alone. */
tutti_status_t parents_make_team(bootstrap_t *boot, const tutti_options_t *options,
                                 tutti_team_t **team);

#endif
