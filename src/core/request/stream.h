/* Calls on CUDA memory or with TUTTI_ENQUEUE, which are ordered with the work of a stream. They
 * have the life cycle of any call, with two more steps around their posting: the stream table
 * prepares them before it, and puts them on the stream after it. Unless it says otherwise, every
 * function here expects context->lock. */
#ifndef CORE_REQUEST_STREAM_H
#define CORE_REQUEST_STREAM_H

#include "core/request/request.h"
#include "utils/thread.h"

/* ---- stream_task.c ---- */

/* They run what the stream table has prepared. */
extern const tutti_task_ops_t stream_task_ops;

/* For a call whose score entry is set: hands it to a launcher or the stream table, if one is to run
 * it. */
tutti_status_t stream_bind(tutti_request_t *request);
/* With or without the lock. *state is for the stream table's `enqueue`, and NULL if it has no part.
 */
tutti_status_t stream_prepare(tutti_request_t *request, void **state);
/* For one with stream_task_ops, whether it has started or not. */
void stream_end(tutti_request_t *request, tutti_status_t status);

bool stream_has_unsent_before(const tutti_request_t *request);

/* For a user's message that is being posted. */
static inline void stream_note_message(tutti_request_t *request)
{
    team_calls_t *calls = request->team->calls;
    if (UNLIKELY(request->on_stream || !list_empty(&calls->unsent)))
        list_append(&calls->unsent, &request->queue_link);
}

/* Whether it must not be advanced just now. Only the caller's thread may launch on its stream,
 * which can be the per-thread default one. And a message must not overtake one that waits for a
 * stream. */
static inline bool stream_holds_back(const tutti_request_t *request)
{
    const tutti_task_t *task = &request->task;
    if (task->enqueued && task->launches_late && request->caller != thread_serial())
        return true;
    return request->kind == REQUEST_MESSAGE && request->state < STATE_RUNNING &&
           !list_empty(&request->queue_link) && stream_has_unsent_before(request);
}

/* ---- stream_post.c ---- */

/* Posts admitted requests of any kind, all or none, of which some are on_stream. It releases the
 * lock in between. `outcome` gets the error of an enqueued call that has no other way to report it,
 * if that is known already. */
tutti_status_t stream_post(tutti_request_t *const *requests, size_t count, tutti_status_t *outcome);

#endif
