/* Threads for what may wait for other ranks while its caller must not. Work never waits for a free
 * one, and a thread that is left idle ends. */
#ifndef NCCL_WORKERS_H
#define NCCL_WORKERS_H

#include "drop_in.h"

typedef struct work work_t;
typedef ncclResult_t work_function_t(void *arg);

/* NULL, with the last error set, if there can be no thread for it. */
work_t *work_start(work_function_t *run, void *arg);
/* Returns the work's result, or ncclInProgress if it goes on for more than `seconds`, which may be
 * INFINITY. Its error becomes the caller's. Either way this ends the caller's hold on it. */
ncclResult_t work_await(work_t *work, double seconds);

/* Runs `run` on each of the items at once, on the first in this thread, and returns their
 * outcome. An item for which there is no thread is given to `give_up` instead. */
ncclResult_t work_on_each(work_function_t *run, void (*give_up)(void *item), void *items,
                          size_t item_bytes, size_t count);

/* A detached one, which takes none of the program's signals. */
ncclResult_t thread_start(const char *name, void *(*run)(void *arg), void *arg);

#endif
