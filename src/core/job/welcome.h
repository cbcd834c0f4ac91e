/* What a newcomer is told of the job below its teams, in two parts.
 *
 *   terms         before it is queued: the settings that must be equal, and the team libraries
 *   description   once it is admitted: the agreed links, the rails, and the present founders
 *
 * A sponsor writes both parts from its monitor's thread, with context->watch. A newcomer reads them
 * with context->lock, and learns of earlier newcomers from their cards. */
#ifndef CORE_JOB_WELCOME_H
#define CORE_JOB_WELCOME_H

#include "core/context/context.h"
#include "utils/buffer.h"

void welcome_write_terms(const context_t *context, buffer_t *out);
void welcome_write_description(const context_t *context, buffer_t *out);

/* It needs the settings, and overlay->own and ->interfaces from process_info_init, but no rank.
 * TUTTI_ERR_CONFIG names the setting or library in which this process differs from the job. It
 * loads the modules, and listens on the network if it has to, so overlay->own is this rank's first
 * card only afterwards. */
tutti_status_t welcome_accept_terms(context_t *context, const void *terms, size_t bytes);

/* It needs job.rank, overlay->key, and a monitor that has loaded its sponsor's facts and is not
 * started. It stands for topology_discover, doorbell_open and job_libs_open, and publishes this
 * rank's full card. The job is closed as usual after an error of either function. */
tutti_status_t welcome_adopt(context_t *context, const void *description, size_t bytes);

#endif
