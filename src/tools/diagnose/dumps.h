/* Dumps as they were read, sorted into jobs; docs/formats.md describes the fields. */
#ifndef TOOLS_DIAGNOSE_DUMPS_H
#define TOOLS_DIAGNOSE_DUMPS_H

#include "tools/tool.h"

/* Ranks here are always ranks of the world. */

typedef struct {
    const char *id, *name, *description, *status, *error;
    int64_t posted, completed; /* -1 if the team was gone */
    const char *agreeing_in;   /* empty unless an agree, shrink or grow waits */
    int64_t agreeing_for_ns;
    int size;
    int *ranks;
} dumped_team_t;

typedef struct {
    const struct dump *dump;
    const dumped_team_t *team;
    const char *collective, *call, *type, *label, *stack, *state;
    int64_t id, sequence; /* the sequence is 0 for a send or receive */
    int64_t src_bytes, dst_bytes, posted_ns, ended_ns;
    int peer, tag;
} entry_t;

/* Where a rank's program was when a dump was written. The main thread's lines come first. */
typedef struct {
    int rank, pid;
    const char *host, *text;
} present_stack_t;

typedef struct dump {
    struct dump *next;
    buffer_t text; /* which the strings point into */
    const char *job_id, *context, *host, *reason;
    int rank, size, pid;
    int64_t time_ns;
    bool whole;
    /* Its own, and that of a rank on another host. Either text may be empty. */
    present_stack_t stack, held_up_by;
    size_t team_count, entry_count;
    dumped_team_t *teams; /* by id */
    entry_t *entries;     /* oldest first */
} dump_t;

typedef struct job {
    struct job *next;
    const dump_t *latest;
    int size;
    const dump_t **dumps; /* by rank; NULL where there is none */
} job_t;

typedef struct {
    dump_t *dumps;
    job_t *jobs;    /* the latest first */
    buffer_t notes; /* on files that could not be used in full; each ends in a zero byte */
} archive_t;

/* A dump, or a folder of dumps and of such folders. */
void archive_read(archive_t *archive, const char *path);
void archive_note(archive_t *archive, const char *format, ...) PRINTF_LIKE(2, 3);
/* After the last archive_read. */
void archive_sort(archive_t *archive);
void archive_free(archive_t *archive);

/* NULL if there is no dump, or it does not know the team. */
const dumped_team_t *dump_team(const dump_t *dump, const char *id);

#endif
