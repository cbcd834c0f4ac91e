/* How a rank gets a descriptor from another rank of its host after start-up: that of its heap, or
 * of its doorbell's page. The borrower connects to the lender's local socket, and the lender's
 * monitor sends the descriptor, hangs up and knocks at the borrower's doorbell. So a lender keeps
 * no state, and its own threads may be doing anything.
 *
 * A loan is wanted, then connecting, then connected, and is wanted again after a connection that
 * brought nothing. It lapses with the team that asked for it. All with context->watch. */
#ifndef CORE_JOB_INTRODUCTION_LOANS_H
#define CORE_JOB_INTRODUCTION_LOANS_H

#include "core/control/monitor.h"

typedef enum { LOAN_HEAP, LOAN_DOORBELL } loan_kind_t;

typedef struct {
    context_t *context;
    monitor_service_t service;
    list_t list;
    int last_serial;
    int heap_fd; /* this rank's, or -1 */
    uint64_t heap_id;
} loans_t;

/* This one comes without the lock, and the service has yet to be added. */
void loans_open(loans_t *loans, context_t *context);
/* Once the monitor has stopped. */
void loans_close(loans_t *loans);

/* Poll it while it is in progress; this rank is woken when that is worth it. The descriptor is the
 * caller's, and `id` is that of a heap. */
tutti_status_t loans_borrow(loans_t *loans, uint64_t team_id, int lender, loan_kind_t kind, int *fd,
                            uint64_t *id);

#endif
