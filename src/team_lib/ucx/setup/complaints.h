/* Takes UCX's warnings and errors into Tutti's log, and tells which of them have a remedy. Most of
 * its functions are in worker.h. */
#ifndef TEAM_LIB_UCX_SETUP_COMPLAINTS_H
#define TEAM_LIB_UCX_SETUP_COMPLAINTS_H

#include "team_lib/ucx/worker.h"

/* Between these this thread opens a worker, and UCX's warnings are about the user's settings. */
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
