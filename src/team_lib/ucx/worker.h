/* Opens UCX on one rail, with the settings that Tutti needs. The parts of that are in setup/. */
#ifndef TEAM_LIB_UCX_WORKER_H
#define TEAM_LIB_UCX_WORKER_H

#include <ucp/api/ucp.h>

#include "tutti_team_lib.h"
#include "utils/basics.h"

/* TCP segments are sized to carry this and the headers in one piece. At half the size, allreduce
 * between two hosts was 7% slower. */
#define UCX_PAYLOAD_BYTES (512 * KIB)

extern const tutti_services_t *ucx_services;

/* A setting of UCP's, which yields to the user's. */
typedef struct {
    const char *key, *value;
} worker_setting_t;

typedef struct {
    int rail;                         /* of the job; the first also gets the RDMA ports */
    uint64_t features;                /* beside tags and wake-up */
    const worker_setting_t *settings; /* end with a NULL key; may be NULL */
    int event_fd;                     /* an epoll descriptor that is to announce its events */
} worker_wishes_t;

typedef struct {
    ucp_context_h context;
    ucp_worker_h ucp;
    bool has_settings; /* all that were wished for: this UCX knows them, and the user agrees */
    bool can_sleep;    /* it has events, and so can be armed */
} worker_t;

/* How many of the job's rails get a worker: those before the first that the user rules out, and
 * only one beside RDMA ports. */
int worker_count_rails(const tutti_job_t *job);

bool worker_open(worker_t *worker, const tutti_job_t *job, const worker_wishes_t *wishes,
                 tutti_reason_t *reason);
void worker_close(worker_t *worker);

#endif
