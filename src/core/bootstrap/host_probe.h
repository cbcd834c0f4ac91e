/* Finds the ranks that share memory, by sharing it. */
#ifndef CORE_BOOTSTRAP_HOST_PROBE_H
#define CORE_BOOTSTRAP_HOST_PROBE_H

#include "core/bootstrap/exchange.h"

/* Collective. Enters each rank's host in the peer table, and attaches the heaps of this host. */
tutti_status_t host_probe_run(bootstrap_t *boot);

/* Takes over the descriptor of a handshake of PURPOSE_SHARE_MEMORY, which is -1 if it failed. */
void host_probe_connected(bootstrap_t *boot, int rank, int fd);

#endif
