/* The team libraries of a job. All with context->lock. */
#ifndef CORE_COMPONENT_JOB_LIBS_H
#define CORE_COMPONENT_JOB_LIBS_H

#include "core/bootstrap/bootstrap.h"

/* What must be the same on all ranks. It is constant, and needs no lock. */
enum { EQUAL_SETTINGS = 6 };
typedef struct {
    const char *names[EQUAL_SETTINGS], *texts[EQUAL_SETTINGS];
} equal_settings_t;

equal_settings_t job_libs_equal_settings(const context_t *context);

/* Collective: the ranks agree on their settings and libraries, open those, and agree on the link.
 */
tutti_status_t job_libs_open(context_t *context, bootstrap_t *boot);
/* Tells `tutti top` how a library that has connected moves data. */
void job_libs_show_route(context_t *context, int index);
/* Whether all that this rank has sent has arrived. */
bool job_libs_delivered(const context_t *context);
/* A world rank that holds that up, or -1. */
int job_libs_awaited_peer(const context_t *context);
void job_libs_close(context_t *context);

#endif
