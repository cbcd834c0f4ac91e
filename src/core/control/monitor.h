/* The monitor: a thread for each context that sleeps on the control connections, apart from the
 * data path. It notices lost ranks, spreads failures, compares calls, answers "where are you?", and
 * votes on shrinks, whatever the rank's own threads are doing.
 *
 * Functions marked "watch" expect context->watch; the others take it if they need it. */
#ifndef CORE_CONTROL_MONITOR_H
#define CORE_CONTROL_MONITOR_H

#include "coll/signature.h"
#include "core/team/team.h"

tutti_status_t monitor_create(context_t *context);
/* Takes over the overlay. */
tutti_status_t monitor_start(context_t *context);
/* Tells the other ranks that this one is leaving, and frees the monitor. */
void monitor_stop(context_t *context);
/* In the child of a fork. */
void monitor_abandon(context_t *context);

bool monitor_is_gone(const context_t *context, int world_rank);
bool monitor_saw_failure(context_t *context);
/* Ends the sleep of this rank's waiting threads. */
void monitor_wake_rank(context_t *context);

bool monitor_prepare_team(tutti_team_t *team);
void monitor_free_team(tutti_team_t *team);
/* watch: applies to a new team what was heard before it existed. */
void monitor_catch_up(tutti_team_t *team);
/* watch: this rank will make no more calls on the team. */
void monitor_note_departure(tutti_team_t *team);
/* The world rank of that member if it has destroyed the team or left, else -1. For TUTTI_ANY_RANK,
 * one of the others if all have. */
int monitor_departed_peer(tutti_team_t *team, int rank);

/* watch. */
void monitor_spread_failure(tutti_team_t *team, tutti_status_t status, const char *text);
/* For a team that this rank could not even begin. */
void monitor_spread_creation_failure(context_t *context, uint64_t team_id, const char *text);

/* Asks all ranks where they are. monitor_explain returns false until they have answered or had
 * their time, and then says whom the collective `sequence`, or else `p2p_wait`, is waiting for. */
void monitor_ask(tutti_team_t *team, double now);
bool monitor_explain(tutti_team_t *team, uint64_t sequence, uint64_t p2p_wait, double asked_at,
                     char *text, size_t capacity);
call_text_t p2p_describe(uint64_t p2p_wait);

/* False for lack of memory. The result is TUTTI_IN_PROGRESS, an error that has been set, or the
 * members as ranks of the old team. */
bool monitor_shrink_join(tutti_team_t *team, unsigned attempt, const int *exclude, int count,
                         double timeout);
tutti_status_t monitor_shrink_result(tutti_team_t *team, unsigned attempt, int *ranks, int *count,
                                     bool *decided);

/* The local socket of this name, followed by something of the rank's own, writes a dump for whoever
 * of the same user connects, and answers with its path. */
void monitor_dump_socket_prefix(const char *job_id, char *prefix, size_t capacity);

#endif
