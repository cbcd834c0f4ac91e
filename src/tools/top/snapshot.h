/* What `tutti top` shows of a job: the figures between two surveys of it, and their three forms. */
#ifndef TOOLS_TOP_SNAPSHOT_H
#define TOOLS_TOP_SNAPSHOT_H

#include "tools/json.h"
#include "tools/tool.h"

/* A figure that is not known is NAN. Texts are UTF-8, and belong to the later survey. */

typedef struct {
    const char *id, *name, *description, *status;
    int size, first_rank; /* the second is the world rank of its rank 0 */
    double calls_per_second, bytes_per_second, latency;
} team_figures_t;

/* The oldest call in progress, or else the last one. */
typedef struct {
    const char *text; /* NULL if there is none */
    const char *team, *label;
    int64_t sequence; /* 0 for a message */
    bool has_ended;
    double seconds; /* since it was posted, or has ended */
} call_figures_t;

typedef struct {
    int rank, pid;
    const char *host, *state, *transport;
    double delays, waits; /* shares of the time: it kept others waiting, and waited for others */
    call_figures_t call;
} rank_figures_t;

typedef struct {
    const char *job_id, *context;
    double seconds;
    team_figures_t *teams; /* the busiest first */
    rank_figures_t *ranks; /* the one that delays the others most first */
    size_t team_count, rank_count;
    bool has_straggler; /* that one does so for long enough to count */
    bool lacks_teams;   /* some rank has more than it reports */
} snapshot_t;

/* ---- figures.c ---- */

snapshot_t snapshot_between(const json_t *earlier, const json_t *later);
void snapshot_free(snapshot_t *snapshot);

/* ---- frame.c ---- */

/* Turns lines of text into what draws them on a terminal of that size. */
void frame_fit(buffer_t *text, size_t height, size_t width);

/* ---- table.c, json_output.c and prometheus.c ---- */

/* It leaves out rows so as to fit in `lines`. */
void table_write(buffer_t *out, const snapshot_t *job, size_t lines);
/* `notes` are texts that each end in a zero byte. */
void json_write_snapshots(buffer_t *out, const snapshot_t *jobs, size_t count,
                          const buffer_t *notes);
void prometheus_write(buffer_t *out, const snapshot_t *jobs, size_t count);

#endif
