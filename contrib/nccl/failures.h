/* How the program hears that a communicator has failed, and what happens if it does not ask.
 *
 * A failure lets the streams go on, so a call that was in flight leaves bad data behind, and so
 * does each replay of a graph. The program has *heard* of it once a function has returned the
 * failure, or once it has given the communicator up. If it has not after a moment, a watchdog ends
 * the process. */
#ifndef NCCL_FAILURES_H
#define NCCL_FAILURES_H

#include "communicator.h"
#include "settings.h"

/* Before a communicator is made. The settings of the last time count. */
ncclResult_t failures_prepare(const settings_t *settings);
/* Once the process has joined a job: looks for bad data at exit, before Tutti leaves it. */
void failures_watch_exit(void);

/* Neither takes a lock, so Tutti's callbacks may call them. */
void failure_note_bad_data(ncclComm_t comm);
void failure_note_graph(ncclComm_t comm);

/* For a user of the communicator: what Tutti has just returned for a call on its team. */
ncclResult_t failure_from_tutti(const char *function, ncclComm_t comm, tutti_status_t status);
/* For a user of the communicator, whose group has an error. Unless that group runs in the
 * background, it is about to return the error, and so the program has heard of this. */
void failure_abort(ncclComm_t comm, const char *reason);
/* Keeps this thread's error for ncclCommGetAsyncError, since no caller is waiting for it. */
void failure_keep(ncclComm_t comm, ncclResult_t result);
/* Before more runs in the background: an error that has left the team usable, and that the program
 * has heard of, is over. */
void failure_drop_refusal(ncclComm_t comm);

/* Once its calls have ended: returns the failure if they have left bad data. */
ncclResult_t failure_of_calls(ncclComm_t comm);
/* The same before it is destroyed, after which nobody could ask. It may end the process. */
void failure_settle(ncclComm_t comm);
/* The program is giving up the calls in flight. Earlier ones may still end the process. */
void failure_expect(ncclComm_t comm);

#endif
