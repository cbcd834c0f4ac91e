/* The deadline of a call that waits: first a warning, and at its timeout a failure, both of which
 * say which ranks it waits for. Each call has one timer, set for the next moment at which its
 * deadline has something to do. All functions expect context->lock. */
#ifndef CORE_REQUEST_DEADLINE_H
#define CORE_REQUEST_DEADLINE_H

#include "core/request/request.h"

/* How long a call goes on after its peer is reported gone. The peer's last messages, or the reason
 * why it went, may arrive later than that report. */
#define GRACE_SECONDS 0.8

void deadline_arm(tutti_request_t *request);
/* For a message that has been dormant: its time counts from now. */
void deadline_restart(tutti_request_t *request);
/* For progress_hooks_t. */
void deadline_expire(wheel_timer_t *timer);

/* The call needs that world rank, which is gone (TUTTI_ERR_PEER_LOST) or has made other calls
 * before this one (TUTTI_ERR_MISMATCH). Unless the call ends within a moment, or the monitor or
 * another call finds the cause, the team fails. */
void deadline_blame(tutti_request_t *request, tutti_status_t status, int world_rank);
/* For a user's message, whose peer may have departed. */
void deadline_recheck(tutti_request_t *request);

#endif
