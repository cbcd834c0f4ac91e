/* A blocking NCCL communicator, and its keeper: the thread that makes every NCCL call that can wait
 * for peers or for the device. Nothing declared here waits for either.
 *
 * The keeper takes the communicator through the stages below, as far as it is asked to, and then
 * sleeps until communicator_end. Each communicator has its own keeper, since aborting one waits for
 * the kernels of all others, which end only when those are aborted too.
 *
 * NCCL cannot be interrupted while it initialises or connects a blocking communicator. So no rank
 * asks for a stage before it knows that the others will. If a peer dies even so, the keeper may be
 * left behind in NCCL, where it holds up nobody. */
#ifndef TEAM_LIB_NCCL_COMMUNICATOR_H
#define TEAM_LIB_NCCL_COMMUNICATOR_H

#include "team_lib/nccl/replays.h"

typedef enum {
    STAGE_NEW,
    STAGE_NAMED,  /* it has an id */
    STAGE_JOINED, /* all ranks have initialised it, and it takes NCCL's collectives */
    STAGE_PAIRED  /* it takes sends and receives between any two ranks too */
} stage_t;

typedef struct communicator communicator_t;

typedef struct {
    const tutti_job_t *job;
    int device, rank, size;
    bool is_one_way;        /* it carries only messages, from rank 0 to rank 1 */
    const ncclUniqueId *id; /* NULL on the rank that makes it */
} communicator_config_t;

/* ---- With the job's lock ---- */

const char *communicator_new(const communicator_config_t *config, communicator_t **result);
/* Asks for the stage, and returns whether it has been reached. */
bool communicator_reach(communicator_t *communicator, stage_t stage);
/* Short of STAGE_PAIRED: connects the pairs of these transfers, whose other ends do the same. It
 * frees the array. There must be no call until it is no longer connecting. */
void communicator_connect(communicator_t *communicator, tutti_device_transfer_t *transfers,
                          int count);
bool communicator_is_connecting(const communicator_t *communicator);
const ncclUniqueId *communicator_id(const communicator_t *communicator);
/* What has gone wrong in the keeper or in NCCL's own threads. NULL once it is ending. */
const char *communicator_problem(communicator_t *communicator);
/* Its kernels end soon. If it is orderly they have ended, and what they sent is still delivered. */
void communicator_end(communicator_t *communicator, bool is_orderly);
/* After communicator_end. */
void communicator_release(communicator_t *communicator);

/* Whether those of the job that have been ended have delivered, or have had a moment to abort. */
bool communicators_are_done(const tutti_job_t *job);

/* ---- From any thread, once it has the stage; they fail after communicator_end ---- */

/* Runs `call`, which makes one NCCL call or one group of them. */
const char *communicator_call(communicator_t *communicator,
                              ncclResult_t (*call)(ncclComm_t handle, const void *work),
                              const void *work);
/* The peers are the communicator's ranks. */
const char *communicator_transfer(communicator_t *communicator,
                                  const tutti_device_transfer_t *transfers, int count,
                                  cudaStream_t stream);
const char *communicator_barrier(communicator_t *communicator, cudaStream_t stream);
replays_t *communicator_replays(communicator_t *communicator);

#endif
