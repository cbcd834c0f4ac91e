/* UCX has one thread for the process, which it starts with the first worker. It aborts the process
 * if it cannot, and it does not notice that the child of a fork lacks the thread. */
#ifndef TEAM_LIB_UCX_SETUP_ASYNC_THREAD_H
#define TEAM_LIB_UCX_SETUP_ASYNC_THREAD_H

#include "team_lib/ucx/worker.h"

/* Before a worker is opened: has a thread ready, which UCX gets when it asks for one. False, with
 * the reason, if UCX could not have its thread. */
bool async_thread_offer(tutti_reason_t *reason);
/* After that has succeeded, and the worker has been tried. */
void async_thread_end_offer(bool has_opened);
void async_thread_note_closed_worker(void);

/* Whether this is UCX's thread, and a worker of Tutti's was its cause. */
bool async_thread_is_this(void);

#endif
