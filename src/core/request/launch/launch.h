/* Calls that a launcher runs; see tutti_launcher_t. Unless it says otherwise, every function here
 * expects context->lock.
 *
 * Such a call takes no slot, so nothing on the host holds an enqueued one up: its caller launches
 * it and returns. It joins a *queue*, which is launched and ends in the order of posting. A team
 * has one for its collectives, and one for the messages to or from each peer.
 *
 *   WAITING    for the connection and the call before it. Its input and the barriers before it
 *              are waited for here too, or by its stream if a caller would be kept waiting.
 *   DUE        it is enqueued, and its caller is to launch it, or to make it a blocking call
 *   LAUNCHING  its caller does that without the lock
 *   LAUNCHED   the first of a queue is polled for its completion, and for the peers' agreement
 *
 * A captured call goes the same way as a copy that has no completion. No request stands for a
 * replay, so the team is watched instead, for kernels that have found a mismatch or wait too long.
 */
#ifndef CORE_REQUEST_LAUNCH_LAUNCH_H
#define CORE_REQUEST_LAUNCH_LAUNCH_H

#include "core/request/request.h"

/* ---- task.c ---- */

extern const tutti_task_ops_t launch_task_ops;

static inline bool is_launch(const tutti_request_t *request)
{
    return request->ops == &launch_task_ops;
}

/* For a posted message that is enqueued: whether it waits for nothing but its pair's connection. */
bool launch_is_connecting(const tutti_request_t *request);
/* Whether the host has yet to launch the team's last collective, which is not enqueued. */
bool launch_is_owed(const tutti_team_t *team);
/* Has such calls launched at once, since an enqueued one is to follow. */
void launch_hurry(const tutti_team_t *team);

/* ---- bind.c ---- */

/* For a call that is bound to its score entry: binds it anew if a launcher is to run it, or is not
 * after all. A team's first collective that may need one begins to connect them. */
tutti_status_t launch_bind(tutti_request_t *request, bool is_captured);
/* No lock, and in the caller's thread: before each posting. */
tutti_status_t launch_prepare(tutti_request_t *request);

/* ---- streams.c ---- */

/* For a call that will not go on its caller's stream: makes its queue's, releasing the lock if that
 * is new. The caller must be one of the team's preparers. An error fails the team. */
void launch_make_stream(tutti_request_t *request);
/* For one that was prepared, once it has ended or is not posted after all. */
void launch_forget_input(tutti_request_t *request);

/* ---- enqueue.c: the caller's part. It releases the lock in between. ---- */

/* Until the launchers of the call's team are connected, it has failed, or a member has left. */
tutti_status_t launch_await_connection(const tutti_request_t *request);

/* Makes the copy that stands for a captured call, if a launcher is to run that. It may wait for
 * the connection. */
tutti_status_t launch_copy_for_graph(tutti_request_t *request, tutti_request_t **copy);

/* The end of a launch on the device: a mark that its kernel stores, or else an event. With neither,
 * there is nothing to wait for. */
typedef struct {
    tutti_mark_t mark;
    void *event;
} completion_t;

/* For a posted call that is enqueued: whether it is due or has ended, and the wait for that. */
bool launch_has_turn(tutti_request_t *request);
void launch_await_turn(tutti_request_t *request);
/* Launches a call whose turn has come. With `join`, the call goes on a stream of its own. False if
 * it has become a blocking call, for whose end the caller has to wait. The caller must be one of
 * the team's preparers. */
bool launch_enqueue(tutti_request_t *request, completion_t *join);
/* Makes the caller's stream wait for such a call on a stream of its own. Needs no lock. */
void launch_join(const tutti_request_t *request, const completion_t *join);

/* ---- team.c ---- */

/* Whether its first collective has yet to connect its launchers, and no member has left. */
bool launch_team_is_connecting(const tutti_team_t *team);
/* Makes the work on the device end: the team has failed. */
void launches_abort(tutti_team_t *team);
/* After its calls have ended, and before its libraries are closed. */
void launches_close(tutti_team_t *team);

/* ---- watch.c ---- */

/* Once in each pass of progress, if any team is watched. Returns whether anything happened. */
bool launches_poll(context_t *context);
/* A caller who has seen the stream end takes its calls for done, though their signatures may not
 * have been compared with the peers' yet. So before a team goes, this waits for that comparison,
 * provided that all its launches are done on the device. A NULL team stands for all teams. It
 * releases the lock in between. */
void launches_finish(context_t *context, tutti_team_t *team);
/* The same with a limit, for a team to which the caller holds a reference. False if time is up. */
bool launches_flush(tutti_team_t *team, double seconds);
/* Adds what the device knows to the reason why the call waits. */
void launch_explain(const tutti_request_t *request, char *text, size_t capacity);
/* The service `list_transfers`. */
int launch_list_transfers(const tutti_task_t *task, tutti_device_transfer_t *transfers);
/* The service `kernel_mismatch`. */
tutti_status_t launches_report_mismatch(const tutti_group_t *group, tutti_signature_t own, int rank,
                                        tutti_signature_t theirs);

#endif
