/* Copies that choose between ordinary and streaming (non-temporal) stores. */
#ifndef TEAM_LIB_SHM_COPY_H
#define TEAM_LIB_SHM_COPY_H

#include <stdbool.h>
#include <stddef.h>

/* What the trials of both kinds of store have shown so far. */
typedef struct {
    unsigned copies;
    int votes; /* for streaming stores, less those against */
} copy_tuner_t;

static inline bool copy_prefers_streaming(const copy_tuner_t *tuner)
{
    return tuner->votes > 0;
}

/* For data that another rank is about to read. `to` is on a cache line, unless the copy is tiny. */
void copy_to_staging(copy_tuner_t *tuner, char *to, const char *from, size_t bytes);

/* With streaming stores where there are any, which save reading the lines that they overwrite. */
void copy_past_caches(char *to, const char *from, size_t bytes);

#endif
