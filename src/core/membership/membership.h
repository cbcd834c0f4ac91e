/* Making and destroying teams. Unless its comment says otherwise, every function here expects
 * context->lock. */
#ifndef CORE_MEMBERSHIP_MEMBERSHIP_H
#define CORE_MEMBERSHIP_MEMBERSHIP_H

#include "core/bootstrap/bootstrap.h"
#include "core/control/monitor.h"
#include "core/team/team.h"

/* ---- lifetime.c ---- */

/* A team that can take calls, and has no libraries yet. It is a sub-team of `outer`, if that is
 * given. NULL for lack of memory. */
tutti_team_t *team_begin(context_t *context, tutti_team_t *outer, uint64_t id,
                         const int *world_ranks, int size, const char *name);
/* Ends the team's calls, closes its libraries and gives up its first reference. If another thread
 * is putting a call of the team on a stream, the lock is released while that finishes. */
void team_destroy(tutti_team_t *team);
/* At exit: ends all calls and tells the peers how far each team got. */
void teams_retire(context_t *context);

/* How often a team has been made from this one under that key before, or -1 for lack of memory. */
int64_t team_count_creation(tutti_team_t *parent, uint64_t key);

/* ---- world.c ---- */

/* Collective, and the last step of start-up. *world is set even after an error, if it was begun. */
tutti_status_t world_create(context_t *context, bootstrap_t *boot, tutti_team_t **world);

/* ---- creation.c ---- */

/* A newcomer's part in a grow, and the last step of its start-up. A team that has failed by a loss
 * or a timeout still counts as a success. *team is set even after an error, if it was begun. */
tutti_status_t grown_team_join(context_t *context, const admission_t *admission, uint64_t queue,
                               tutti_team_t **team);

/* ---- calls.c ---- */

/* For the service `sub_team`. An error is the thread's. */
tutti_status_t sub_team_create(tutti_team_t *parent, int barred_lib, const int *ranks, int size,
                               tutti_team_t **team, tutti_request_t **request);

/* ---- graph_team.c ---- */

/* Sets team->graph_team, without any message to the peers. An error is in the thread's last
 * error. */
tutti_status_t graph_team_create(tutti_team_t *team);

#endif
