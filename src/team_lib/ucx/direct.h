/* Moves CUDA memory between hosts without a stop in host memory, where UCX can. Each side has an
 * RMA request: the sender's is the source, and the receiver's the sink. The source's id reaches the
 * receiver in a handle, through the point-to-point layer.
 *
 * Active messages, each with both ids and the size in its header
 *
 *   GET   sink -> source  asks for the bytes
 *   DATA  source -> sink  the bytes, by UCX's rendezvous and so by RDMA
 *
 * States
 *
 *   source  WAITING -gets GET-> ASKED -`test` sends DATA-> MOVING -> DONE
 *   sink    sends GET, WAITING -gets DATA-> MOVING -> DONE
 *
 * An error leads to DONE from any state.
 *
 * Invariants
 *
 * - UCX has a request's memory only while that is MOVING, and cannot be made to let go of it.
 * - A message for a request that has been ended, or is not WAITING, is dropped. So a request that
 *   is ended in any state but MOVING gives its memory back at once.
 * - A request is freed when its owner has ended it and no operation of UCX refers to it. */
#ifndef TEAM_LIB_UCX_DIRECT_H
#define TEAM_LIB_UCX_DIRECT_H

#include "team_lib/ucx/worker.h"
#include "utils/hash_table.h"
#include "utils/list.h"

typedef struct {
    ucp_worker_h worker;
    ucp_ep_h (*endpoint)(void *arg, int rank); /* NULL if that rank cannot be reached */
    void *arg;
    tutti_direct_t table;
    list_t requests;
    hash_table_t by_id; /* those that have not been ended */
    uint64_t last_id;
} direct_t;

/* Whether the settings and the machine ask for it. The worker then needs active messages. */
bool direct_is_wanted(const tutti_job_t *job);

/* The first three fields are set. False if this UCX does not know CUDA memory. */
bool direct_open(direct_t *direct, ucp_context_h context);
/* After the worker is destroyed. */
void direct_close(direct_t *direct);

#endif
