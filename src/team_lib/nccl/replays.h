/* Tells which captured call of a communicator a replayed graph is waiting in.
 *
 * Each capture has a word of pinned memory. Its graph stores 1 there before its first call, and
 * n + 1 after its n-th, which costs one node for each call. The host takes each value out as it
 * reads it, and so tells a replay that is stuck from the next one that has got as far. */
#ifndef TEAM_LIB_NCCL_REPLAYS_H
#define TEAM_LIB_NCCL_REPLAYS_H

#include "team_lib/nccl/library.h"
#include "utils/list.h"
#include "utils/lock.h"

/* Any thread may use it. */
typedef struct {
    lock_t lock;
    list_t captures; /* whose graphs may still exist, the newest last */
    bool is_closed;
} replays_t;

void replays_init(replays_t *replays);

/* Before a call is captured on the stream. The caller stores the mark `after` behind the call. */
const char *replays_add_call(replays_t *replays, const tutti_task_t *task, cudaStream_t stream,
                             tutti_mark_t *after);

/* Replaces *wait if a replay has waited for longer, or wait->id is 0. */
void replays_find_longest_wait(replays_t *replays, tutti_device_wait_t *wait);

/* Succeeds once all the graphs are destroyed. Calls are refused from then on. */
bool replays_close(replays_t *replays);

#endif
