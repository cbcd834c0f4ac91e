/* The line at the end, which says who served the calls. */
#ifndef NCCL_REPORT_H
#define NCCL_REPORT_H

#include "settings.h"

/* A communicator is about to be made from a unique id. Rank 0 of the largest one reports. */
void report_note_communicator(const settings_t *settings, int rank, int size);
/* Given the name of Tutti's team library, or NULL for a copy of the drop-in's own. */
void report_count_call(const char *library);

#endif
