/* The monitor: a thread for each context that sleeps on the overlay, apart from the data path. It
 * detects lost ranks, spreads failures, compares calls, answers stall queries and votes on shrinks,
 * whatever the rank's own threads are doing.
 *
 * Functions marked "watch" expect context->watch. The others must be called without it. */
#ifndef CORE_CONTROL_MONITOR_H
#define CORE_CONTROL_MONITOR_H

#include "core/context/team_state.h"

/* Until monitor_start, the overlay belongs to start-up, and broadcasts are only queued. */
tutti_status_t monitor_create(context_t *context);
tutti_status_t monitor_start(context_t *context);
/* Tells the other ranks that this one is leaving, closes the overlay and frees the monitor. */
void monitor_stop(context_t *context);
/* In the child of a fork: closes the descriptors. */
void monitor_abandon(context_t *context);

/* With either lock. */
bool monitor_is_gone(const context_t *context, int world_rank);
bool monitor_saw_failure(context_t *context);

/* ---- A team's life, in this order ---- */

/* False for lack of memory. */
bool monitor_prepare_team(team_state_t *team);
/* watch: starts watching a team that is in the table, and applies what arrived before it was. */
void monitor_catch_up(team_state_t *team);
/* watch: this rank will make no more calls on the team. */
void monitor_note_departure(team_state_t *team);
void monitor_free_team(team_state_t *team);

/* The world rank of that member if it has destroyed the team, left or died, else -1. For
 * TUTTI_ANY_RANK, one of the others if all have departed. */
int monitor_departed_peer(team_state_t *team, int rank);

/* Fails, on the other ranks, a team that this rank could not even begin. */
void monitor_spread_creation_failure(context_t *context, uint64_t team_id, tutti_status_t status,
                                     const char *text);

/* ---- Stall queries ---- */

/* Asks all ranks how far they are. monitor_explain returns false until they have answered or had
 * their time, and then says whom the collective `sequence`, or else the send or receive whose
 * message_id is `p2p_wait`, is waiting for. */
void monitor_ask(team_state_t *team, double now);
bool monitor_explain(team_state_t *team, uint64_t sequence, uint64_t p2p_wait, double asked_at,
                     char *text, size_t capacity);

/* ---- Shrinking ---- */

/* False for lack of memory. The result is TUTTI_IN_PROGRESS, an error that has been set, or the
 * members as ranks of the old team. */
bool monitor_shrink_join(team_state_t *team, unsigned attempt, const int *exclude, int count,
                         double timeout);
tutti_status_t monitor_shrink_result(team_state_t *team, unsigned attempt, int *ranks, int *count,
                                     bool *decided);

/* ---- Dumps on request ---- */

/* Each rank listens on a local socket whose name begins with this. It writes a dump for whoever of
 * the same user connects, and answers with the path. */
void monitor_dump_socket_prefix(const char *job_id, char *prefix, size_t capacity);

#endif
