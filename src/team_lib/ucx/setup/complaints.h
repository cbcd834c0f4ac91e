/* Takes UCX's warnings and errors into Tutti's log, and tells which of them have a remedy. */
#ifndef TEAM_LIB_UCX_SETUP_COMPLAINTS_H
#define TEAM_LIB_UCX_SETUP_COMPLAINTS_H

#include "team_lib/ucx/worker.h"

/* UCX logs to standard output; this sends its lines through Tutti's log instead. */
void complaints_capture_log(void);

extern _Thread_local const tutti_job_t *complaints_job __attribute__((visibility("hidden")));

/* Lines that UCX logs in this thread belong to this job from now on; NULL ends that. */
static inline void complaints_log_for(const tutti_job_t *job)
{
    complaints_job = job;
}

/* The last warning or error that UCX has logged in this thread, or "". */
const char *complaints_last(void);
/* What the user could do if UCX has lately run into a limit, or "". */
const char *complaints_advice(void);

/* Between these two, this thread opens a worker, and UCX's warnings are about the user's settings.
 */
void complaints_begin_start_up(void);
void complaints_end_start_up(void);

/* Whether UCX found its port taken since start-up began. */
bool complaints_port_was_taken(void);

/* For a lack that UCX does not get over, and that no transfer may be told of. */
void complaints_note_lack_of_descriptors(void);
void complaints_note_lack_of_memory(void);

/* The latest such lack, if there has been one since this gave *seen its value; else NULL. */
const char *complaints_take_fatal_lack(unsigned *seen);

#endif
