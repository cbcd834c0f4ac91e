/* Opens UCX with the settings that Tutti needs. */
#ifndef TEAM_LIB_UCX_WORKER_H
#define TEAM_LIB_UCX_WORKER_H

#include <ucp/api/ucp.h>

#include "tutti_team_lib.h"
#include "utils/basics.h"

/* TCP segments are sized to carry this and the headers in one piece. At half
 * the size, allreduce between two hosts was 7% slower. */
#define UCX_PAYLOAD_BYTES (512 * KIB)

extern const tutti_services_t *ucx_services;

/* UCX logs to standard output; this sends its lines through Tutti's log instead. */
void worker_capture_log(void);

bool worker_open(const tutti_job_t *job, ucp_context_h *context, ucp_worker_h *worker,
                 tutti_reason_t *reason);

/* Lines that UCX logs in this thread belong to this job from now on; NULL ends that. */
void worker_log_for(const tutti_job_t *job);
/* The last warning or error that it logged in this thread, or "". */
const char *worker_last_complaint(void);

#endif
