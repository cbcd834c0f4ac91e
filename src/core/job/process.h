/* How a rank leaves its job, and what concerns the whole process: fork and exit. */
#ifndef CORE_JOB_PROCESS_H
#define CORE_JOB_PROCESS_H

#include "core/context/context.h"

/* Delivers what this rank has sent, and tells the other ranks that it leaves. It expects
 * context->lock, and releases that in between. */
void job_leave(context_t *context);

/* Without the lock. While a context is enrolled, it survives a fork and leaves its job at exit. */
void process_enrol(context_t *context);
void process_withdraw(context_t *context);

#endif
