/* The ranks' addresses in each team library: the founders' from start-up, and copies of those that
 * come later. Changing them takes both of the context's locks, and reading either. */
#ifndef CORE_COMPONENT_ADDRESSES_H
#define CORE_COMPONENT_ADDRESSES_H

#include "core/context/context.h"

/* Its base is NULL if there is none. It may end in padding. */
struct iovec address_find(const context_t *context, int lib, int world_rank);

/* False for lack of memory. It replaces an earlier copy. */
bool address_keep(context_t *context, int lib, int world_rank, struct iovec address);
void address_drop(context_t *context, int lib, int world_rank);
/* All copies. */
void addresses_free(job_lib_t *lib);

#endif
