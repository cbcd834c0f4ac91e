/* Memory for the control plane. A machine that has lost a fact or a vote for lack of memory cannot
 * be trusted, so a failure is not handled where it happens. It is noted, the result is empty, and
 * control_advance takes the rank out of the job before anything more is sent. */
#ifndef CORE_CONTROL_PROTOCOL_ALLOCATION_H
#define CORE_CONTROL_PROTOCOL_ALLOCATION_H

#include "utils/buffer.h"

/* Zeroed, or NULL. */
void *allocation_new(size_t bytes);
/* Appends the bytes, and zeros up to a multiple of 8. */
void allocation_append(buffer_t *buffer, const void *data, size_t bytes);
/* Whether one of this thread's has failed since it last asked. */
bool allocation_take_failure(void);

#endif
