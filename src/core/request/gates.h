/* When an enqueued collective of the stream table may put its gates on the caller's stream. Put
 * there too early, they would hold up work that has to end before they can open. */
#ifndef CORE_REQUEST_GATES_H
#define CORE_REQUEST_GATES_H

#include "core/request/request.h"

/* For any call that is about to be posted. */
bool gates_are_early(const tutti_request_t *request, bool in_batch);

/* The waits of such a call. They release the lock in between, and run callbacks. This one comes
 * before it is posted, and what it waits for has a deadline of its own. */
tutti_status_t gates_await_posting(const tutti_request_t *request, bool in_batch, bool is_captured);
/* This one comes after, so that the monitor compares the call with the peers' meanwhile. It is not
 * for a call that is captured or in a batch. */
void gates_await_connection(tutti_request_t *request);

#endif
