/* A job's and a team's calls as a whole: setting the part up, and ending them all. Unless it says
 * otherwise, every function here expects context->lock. */
#ifndef CORE_REQUEST_REQUESTS_H
#define CORE_REQUEST_REQUESTS_H

#include "core/team/team.h"

/* Sets context->requests and context->progress. `make_graph_team` sets team->graph_team. */
tutti_status_t requests_create(context_t *context, const tutti_services_t *services,
                               tutti_status_t (*make_graph_team)(tutti_team_t *team));
/* Before the job's libraries are closed. */
void requests_close_job(context_t *context);
/* Needs no lock. */
void requests_destroy(context_t *context);

/* False for lack of memory. */
bool requests_open_team(tutti_team_t *team);
/* Open-ended messages do not count. */
bool requests_are_pending(const tutti_team_t *team);
/* For a team that has failed: ends its calls, and lets its graphs run through. */
void requests_end_all(tutti_team_t *team);
/* Follows requests_end_all. Returns once the team's libraries may be closed, and may release the
 * lock in between. */
void requests_close_team(tutti_team_t *team);
/* Runs the callbacks that are due; inside a callback, only this team's. It releases the lock in
 * between. */
void requests_await_callbacks(tutti_team_t *team);

/* Lets the calls end that a stream has finished since anyone last looked, before that team goes, or
 * with NULL all teams. It may release the lock in between. */
void requests_catch_up_with_streams(context_t *context, tutti_team_t *team);

#endif
