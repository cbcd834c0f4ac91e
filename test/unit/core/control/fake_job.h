/* The control plane of a few ranks in one thread, with no data path. Every two ranks are linked by
 * a socket pair, and a monitor does nothing until it is served or ticked. */
#ifndef TEST_UNIT_CORE_CONTROL_FAKE_JOB_H
#define TEST_UNIT_CORE_CONTROL_FAKE_JOB_H

#include "core/control/internal.h"

enum { FAKE_MAX_RANKS = 4 };

typedef struct {
    int size;
    context_t *ranks[FAKE_MAX_RANKS]; /* NULL once killed */
} fake_job_t;

/* As at the end of start-up. Rank r is process 100 + r on host "node", and shares no memory.
 * With no settings the recorder is off, and so nothing is dumped. */
void fake_job_open(fake_job_t *job, int size, const char *settings);
void fake_job_close(fake_job_t *job);
/* Closes the rank's links without a leave message. */
void fake_job_kill(fake_job_t *job, int rank);
/* Serves all ranks until no message is on its way. */
void fake_job_settle(fake_job_t *job);

/* Returns whether anything arrived, or is still to be sent. */
bool fake_rank_serve(context_t *context);
/* Moves its clock on by a tick. */
void fake_rank_tick(context_t *context);

/* A team "t<id>" of the first `size` ranks, on one of them. */
team_state_t *fake_team_new(context_t *context, uint64_t id, int size);
void fake_team_destroy(team_state_t *team);
team_state_t *fake_team_find(context_t *context, uint64_t id);
/* Posts a broadcast of that many bytes, which stays in progress. */
void fake_team_post(team_state_t *team, size_t bytes);
/* Whether the team's calls have been told to look at it, since the last time this was asked of any
 * of the rank's teams. */
bool fake_team_changed(team_state_t *team);
void fake_job_add_peers(context_t *context, const process_info_t *infos, int count);

#endif
