/* Opens team libraries without start-up's collectives: all of them on a newcomer, and on any rank
 * those that a job on one host has deferred. All with context->lock and without context->watch. */
#ifndef CORE_COMPONENT_LATE_LIBS_H
#define CORE_COMPONENT_LATE_LIBS_H

#include "core/context/context.h"

/* The errors of these four name the library and its reason. */
tutti_status_t late_lib_load(const context_t *context, int lib);
/* Also keeps this rank's own address. */
tutti_status_t late_lib_open(context_t *context, int lib);
/* Once the rank's address is kept. */
tutti_status_t late_lib_add_peer(context_t *context, int lib, int world_rank);
/* After the first team's ranks have been added. Its transport gets the job's link. */
tutti_status_t late_lib_connect(context_t *context, int lib);

/* False if a library wants to be asked again later. */
bool late_libs_remove_peer(context_t *context, int world_rank);

#endif
