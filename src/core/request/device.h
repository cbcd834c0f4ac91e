/* Calls on CUDA memory: posting them with their streams, and the calls that graphs have captured.
 * All with context->lock. */
#ifndef CORE_REQUEST_DEVICE_H
#define CORE_REQUEST_DEVICE_H

#include "core/request/request.h"

/* Runs what the stream table has prepared. */
extern const engine_t device_engine;

static inline bool request_uses_device(const tutti_request_t *request)
{
    return request->call.memory == TUTTI_MEMORY_CUDA || request->call.enqueued;
}

/* Posts admitted requests of any kind, all or none. It releases the lock in between. `outcome`
 * gets the error of an enqueued call that has no other way to report it, if that is known already.
 */
tutti_status_t device_post(tutti_request_t *const *requests, size_t count, tutti_status_t *outcome);
/* From request_end. */
void device_end(tutti_request_t *request, tutti_status_t status);
/* Only the caller's thread may launch on its stream, which can be the per-thread default one. */
bool device_is_left_to_caller(const tutti_request_t *request);
/* Whether an earlier send or receive that it must not overtake still waits for its stream. */
bool device_holds_back(const tutti_request_t *request);

/* capture.c. A captured call is a copy of the request that is posted again at each replay. */
/* Only this one comes without the lock. */
tutti_status_t capture_copy(const tutti_request_t *request, tutti_request_t **copy);
void capture_keep(tutti_request_t *copy);
/* Returns whether a replay has begun. */
bool captures_poll(context_t *context);
/* Once the team has failed or is being destroyed: its graphs run through from now on. */
void captures_drop(tutti_team_t *team);

#endif
