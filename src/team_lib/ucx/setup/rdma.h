/* This host's RDMA ports, as sysfs shows them. More of its functions are in worker.h. */
#ifndef TEAM_LIB_UCX_SETUP_RDMA_H
#define TEAM_LIB_UCX_SETUP_RDMA_H

#include "team_lib/ucx/worker.h"

/* Whether any is up, whichever the user has chosen. */
bool rdma_host_has_ports(void);

/* Adds the ports that are up, or this rank's nearest ones, to a list of UCX's devices. */
void rdma_add_ports(const tutti_job_t *job, char *list, size_t capacity);

/* Whether this rank may use a port whose transports cannot wake a sleeper. */
bool rdma_needs_polling(const tutti_job_t *job);

#endif
