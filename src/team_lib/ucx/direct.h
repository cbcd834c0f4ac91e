/* Moves CUDA memory between hosts without a stop in host memory, where UCX can. The receiver asks
 * for what the sender has lent, and the answer is a rendezvous, which UCX does by RDMA. */
#ifndef TEAM_LIB_UCX_DIRECT_H
#define TEAM_LIB_UCX_DIRECT_H

#include "team_lib/ucx/worker.h"
#include "utils/list.h"

typedef struct {
    ucp_worker_h worker;
    ucp_ep_h (*endpoint)(void *arg, int rank); /* NULL if that rank cannot be reached */
    void *arg;
    tutti_direct_t table;
    list_t rma_requests;
    uint64_t last_id;
} direct_t;

/* Whether the settings and the machine ask for it. The worker then needs active messages. */
bool direct_is_wanted(const tutti_job_t *job);

/* The first three fields are set. False if this UCX does not know CUDA memory. */
bool direct_open(direct_t *direct, ucp_context_h context);
/* After the worker is destroyed. */
void direct_close(direct_t *direct);

#endif
