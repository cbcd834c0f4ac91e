/* Tells whether a replayed graph is waiting in its calls on a communicator.
 *
 * Each capture has a word of pinned memory. Its graph stores BEGUN there before its first call, and
 * ENDED from a leaf node behind its last, so a call costs no node. Both nodes are kernels: a stream
 * memory operation can deadlock the graphs of threads on one GPU.
 * The host takes each value out as it reads it, and so tells a stuck replay from the next one. */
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

typedef struct capture capture_t;

/* Around each call that is captured on the stream. */
const char *replays_before_call(replays_t *replays, const tutti_task_t *task, cudaStream_t stream,
                                capture_t **capture);
const char *replays_after_call(capture_t *capture, cudaStream_t stream);

/* Replaces *wait if a replay has waited for longer, or wait->id is 0. It names the first of the
 * graph's calls. */
void replays_find_longest_wait(replays_t *replays, tutti_device_wait_t *wait);

/* Succeeds once all the graphs are destroyed. Calls are refused from then on. */
bool replays_close(replays_t *replays);

#endif
