/* How a rank gets a descriptor from another rank of its host after start-up: that of the other's
 * heap, or of its doorbell's page. The requester connects to the owner's local socket. The owner's
 * monitor sends the descriptor, hangs up, and signals the requester's doorbell. So an owner keeps
 * no state, and its own threads may be doing anything.
 *
 * A request is WANTED, then CONNECTING, then CONNECTED, and is WANTED again after a connection that
 * brought nothing. It is dropped when the team that made it fails or goes. All functions expect
 * context->watch. */
#ifndef CORE_JOB_INTRODUCTION_FD_REQUESTS_H
#define CORE_JOB_INTRODUCTION_FD_REQUESTS_H

#include "core/control/monitor.h"

typedef enum { FD_OF_HEAP, FD_OF_DOORBELL } fd_kind_t;

typedef struct {
    context_t *context;
    monitor_service_t service;
    list_t list;
    int last_serial;
    int heap_fd; /* this rank's, or -1 */
    uint64_t heap_id;
} fd_requests_t;

/* Unlike the others, this needs no lock. The caller has yet to add the service to the monitor. */
void fd_requests_open(fd_requests_t *all, context_t *context);
/* Once the monitor has stopped. */
void fd_requests_close(fd_requests_t *all);

/* Returns TUTTI_IN_PROGRESS until the descriptor has come; this rank is woken when it should call
 * again. The caller closes *fd. For a heap, *id is the heap's id. */
tutti_status_t fd_requests_get(fd_requests_t *all, uint64_t team_id, int owner, fd_kind_t kind,
                               int *fd, uint64_t *id);

#endif
