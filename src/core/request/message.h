/* Sends and receives as tasks, and what any task needs to use a transport. */
#ifndef CORE_REQUEST_MESSAGE_H
#define CORE_REQUEST_MESSAGE_H

#include "tutti_team_lib.h"

/* They send or receive the call's buffer over task->transport. */
extern const tutti_task_ops_t message_task_ops;
/* Starts to fetch the transport's state for such a task, which has been posted, into the cache. */
void message_prefetch(const tutti_task_t *task);

/* These three are the services `transfer_for`, `transfer_failed` and `mismatch`. */
tutti_transfer_t task_transfer_for(tutti_task_t *task, int rank);
tutti_status_t task_transfer_failed(tutti_task_t *task, const tutti_transfer_t *transfer);
tutti_status_t task_mismatch(const tutti_task_t *task, int rank, tutti_signature_t theirs);

#endif
