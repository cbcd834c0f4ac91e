/* Waiting for a request. All with context->lock, which is released in between. */
#ifndef CORE_REQUEST_WAIT_H
#define CORE_REQUEST_WAIT_H

#include "core/request/request.h"

/* `until` and `on_cancel` are as for progress_wait. The job's other calls get a turn even if this
 * request has ended. */
void request_wait(tutti_request_t *request, double until, void (*on_cancel)(void *request));
/* Waits until the request has ended, but not for its on_done. */
void request_wait_for_task(tutti_request_t *request);
/* Tells stall queries that a thread is blocked until the request has ended, or that it no longer
 * is. */
void request_note_blocked(const tutti_request_t *request, bool is_blocked);

/* No lock: whether the caller's pointer may be followed. If not, the thread's error says why. */
tutti_status_t request_check_handle(const tutti_request_t *request);

#endif
