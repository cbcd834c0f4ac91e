/* UCX aborts the process when some of its allocations fail. So it runs only while some address
 * space is held in reserve, which is given up at the moment that an allocation would fail. */
#ifndef TEAM_LIB_UCX_SETUP_RESERVE_H
#define TEAM_LIB_UCX_SETUP_RESERVE_H

#include <stdatomic.h>
#include <stdbool.h>

#include "utils/basics.h"

/* TCP's pools grow by 4 MiB, and one round of progress may grow each. */
#define RESERVE_BYTES (16 * MIB)

extern void *_Atomic reserve_held __attribute__((visibility("hidden")));

/* For the rest of the process's life. */
void reserve_intercept(void);

bool reserve_regain(void);

/* Before UCX is given work. If this is false, the lack has been noted as fatal. */
static inline bool reserve_is_ready(void)
{
    return atomic_load_explicit(&reserve_held, memory_order_relaxed) || reserve_regain();
}

#endif
