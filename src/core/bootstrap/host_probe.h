/* Finds the ranks that share memory, by sharing it. */
#ifndef CORE_BOOTSTRAP_HOST_PROBE_H
#define CORE_BOOTSTRAP_HOST_PROBE_H

#include "core/bootstrap/exchange.h"

/* Collective. Enters each rank's host in the peer table, and attaches the heaps of this host. */
tutti_status_t host_probe_run(bootstrap_t *boot);

/* These take over the descriptor of a handshake: an accepted one of PURPOSE_SHARE_MEMORY, and one
 * that this rank began with that purpose or PURPOSE_PROBE_HOST, which is -1 if it failed. */
void host_probe_on_accept(bootstrap_t *boot, int fd);
void host_probe_on_connect(bootstrap_t *boot, int fd, int error);

#endif
