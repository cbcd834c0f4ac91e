/* Reads the files of dumps, and sorts them into jobs. */
#ifndef TOOLS_DIAGNOSE_ARCHIVE_H
#define TOOLS_DIAGNOSE_ARCHIVE_H

#include "tools/diagnose/findings.h"

typedef struct {
    dump_t *dumps;
    job_t *jobs;    /* the latest first */
    buffer_t notes; /* on files that could not be used in full; each ends in a zero byte */
} archive_t;

/* A dump, or a folder of dumps and of such folders. */
void archive_read(archive_t *archive, const char *path);
/* Whether a file of that name is read if it lies in such a folder. */
bool archive_is_name_of_dump(const char *path);
void archive_note(archive_t *archive, const char *format, ...) PRINTF_LIKE(2, 3);
/* After the last archive_read: sorts the dumps into jobs, and gives each job its findings. */
void archive_examine(archive_t *archive);
void archive_free(archive_t *archive);

/* The first note follows NULL, and NULL follows the last. */
const char *archive_next_note(const archive_t *archive, const char *note);

#endif
