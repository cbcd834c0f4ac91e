/* The ranks of a job on one machine do not listen beyond loopback. Each begins to once a newcomer
 * from another machine is admitted, and says so on its card. */
#ifndef CORE_JOB_INTRODUCTION_LISTENING_H
#define CORE_JOB_INTRODUCTION_LISTENING_H

#include "core/control/monitor.h"

typedef struct {
    context_t *context;
    monitor_service_t service;
    int first_unseen; /* no newcomer below it is on another machine */
    int fd;           /* a listener that the overlay is yet to get, or -1 */
    bool has_warned;
} listening_t;

bool listens_for_other_machines(const process_info_t *info);

/* The service has yet to be added. */
void listening_open(listening_t *listening, context_t *context);
/* It changes overlay->own. The monitor accepts on the listener from its next turn. */
tutti_status_t listening_begin(listening_t *listening);
void listening_close(listening_t *listening);

#endif
