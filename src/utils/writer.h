/* A thread that does the I/O which could hang, as on NFS, so that nobody else has to. It starts
 * with the first job and runs them in order. Any thread may call these functions, with any lock;
 * the child of a fork must leave its parent's writers alone. */
#ifndef UTILS_WRITER_H
#define UTILS_WRITER_H

#include <stdbool.h>

#include "utils/list.h"

/* Nobody waits for a writer whose I/O has taken this long. */
#define WRITER_PATIENCE_SECONDS 2.0

typedef struct writer writer_t;

/* A job may outlive whoever gave it, so it must own all that it uses. */
typedef struct writer_job {
    list_t link;
    /* Work without I/O, which is waited for however long it takes. It may be NULL. */
    void (*prepare)(struct writer_job *job);
    void (*write)(struct writer_job *job);
    /* Called once, whether the job has run or not. */
    void (*release)(struct writer_job *job);
} writer_job_t;

/* At most `capacity` jobs wait their turn. NULL for lack of memory. */
writer_t *writer_create(const char *thread_name, int capacity);
/* Flushes it. If it hangs, its queued jobs are dropped and its thread cleans up after itself. */
void writer_destroy(writer_t *writer);

bool writer_has_room(writer_t *writer);
/* Takes the job over and never blocks. False if there was no room, and it has been released. */
bool writer_submit(writer_t *writer, writer_job_t *job);
/* Waits for the jobs given so far, for WRITER_PATIENCE_SECONDS of I/O at most. */
void writer_flush(writer_t *writer);

#endif
