/* This host's RDMA ports, as sysfs shows them. */
#ifndef TEAM_LIB_UCX_SETUP_RDMA_H
#define TEAM_LIB_UCX_SETUP_RDMA_H

#include "team_lib/ucx/worker.h"

/* Whether any port is up, even one that the user has ruled out. */
bool rdma_host_has_ports(void);
/* Whether this rank may use a port that is up. */
bool rdma_has_allowed_ports(const tutti_job_t *job);
/* Whether the ports can reach CUDA memory. */
bool rdma_has_gpudirect(void);

/* Adds the ports that are up, or this rank's nearest ones, to a list of UCX's devices. */
void rdma_add_ports(const tutti_job_t *job, char *list, size_t capacity);

/* Whether this rank may use a port whose transports cannot wake a sleeper. */
bool rdma_needs_polling(const tutti_job_t *job);
/* Warns if this rank may use a port, but the carriers, such as "tcp/eth0", are all TCP. */
void rdma_check_carriers(const tutti_job_t *job, const char *carriers);

#endif
