/* Makes Tutti's team when a UCC team gets its first call, and holds calls back until it is there.
 *
 * Open MPI waits for a new team inside a function that no other thread may enter, and members make
 * their teams in different orders, so creation cannot wait for them. A collective can. */
#ifndef UCC_FIRST_USE_H
#define UCC_FIRST_USE_H

#include "call.h"

#pragma GCC visibility push(hidden)

/* Returns false if the team is connected by now. Otherwise the call is in flight, and is started
 * after those before it, or ends with the team's failure. */
bool first_use_hold(collective_t *collective);

#pragma GCC visibility pop

#endif
