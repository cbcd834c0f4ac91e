/* The environment variables of the drop-in itself. Tutti reads its own. */
#ifndef NCCL_SETTINGS_H
#define NCCL_SETTINGS_H

#include <limits.h>

#include "drop_in.h"

/* As in a config, from NCCL 2.17 on. */
enum { BLOCKING_UNSET = INT_MIN };

typedef struct {
    bool exits_on_failure; /* NCCL_TUTTI_ON_FAILURE */
    bool reports;          /* NCCL_TUTTI_REPORT */
    int blocking;          /* NCCL_COMM_BLOCKING: 0, 1, or BLOCKING_UNSET */
} settings_t;

/* Returns NULL, or what is wrong with one. The text is good until the thread's next call. */
const char *settings_read(settings_t *settings);

/* Whether NCCL_DEBUG asks for warnings. */
bool settings_print_errors(void);

#endif
