/* Decides when an enqueued collective of the stream table may put its gates on the caller's stream.
 * A gate is a point at which the stream waits for the host. Gates that come too early would hold up
 * work that has to end before they can open. */
#ifndef CORE_REQUEST_GATES_H
#define CORE_REQUEST_GATES_H

#include "core/request/request.h"

/* Whether a call that is about to be posted has to wait before it may put up its gates. */
bool gates_are_early(const tutti_request_t *request, bool in_batch);

/* The two waits of such a call. Both release the lock while they wait, and run callbacks. The first
 * comes before the call is posted, and what it waits for has a deadline of its own. */
tutti_status_t gates_await_posting(const tutti_request_t *request, bool in_batch, bool is_captured);
/* The second comes after the call is posted, so that the monitor compares it with the peers' calls
 * meanwhile. It is not for a call that is captured or in a batch. */
void gates_await_connection(tutti_request_t *request);

#endif
