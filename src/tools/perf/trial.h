/* One collective at one size: its buffers, its timing and the check of its result. */
#ifndef TOOLS_PERF_TRIAL_H
#define TOOLS_PERF_TRIAL_H

#include "tools/tool.h"
#include "utils/types.h"

typedef struct {
    tutti_team_t *team;
    tutti_collective_t collective; /* TUTTI_SEND: each rank sends to the next, round a ring */
    tutti_type_t type;
    tutti_op_t op;
    int root;
    unsigned flags; /* TUTTI_ENQUEUE only for a race */
    tutti_compression_t compression;
    tutti_memory_t memory;
    bool shared, in_place;
    int iterations; /* 0: as many as fit in `seconds` */
    double seconds;
} trial_t;

/* The error of a result against the exact one, over all ranks. Both figures are infinite if an
 * element is not finite. */
typedef struct {
    double rms;     /* the errors' root mean square, over that of the exact values */
    double largest; /* the largest error, over the largest exact magnitude */
} accuracy_t;

typedef struct {
    size_t bytes, count;
    double median, slow; /* the 50th and 99th percentile of a call's seconds, on the slowest rank */
    size_t wrong;        /* elements, on all ranks together */
    tutti_traffic_t traffic; /* of one call over the network, on the rank with the most of each */
    char algorithm[64];
    bool was_compressed;
    accuracy_t accuracy; /* only if the trial asks for a compression */
} outcome_t;

/* Collective. `bytes` is the size of the larger buffer, and is rounded down to whole elements. */
outcome_t trial_run(const trial_t *trial, size_t bytes);

/* Collective. Times the call on each of the teams in turn, which have the ranks of the trial's, for
 * some rounds: seconds[round * count + team]. Returns how much of its time went into first calls on
 * CUDA memory, in which a team sets its GPUs up. */
double trial_race(const trial_t *trial, size_t bytes, tutti_team_t *const *teams, int count,
                  int rounds, double *seconds);

/* What turns bytes per second into the figure that is comparable between team sizes. */
double trial_bus_factor(const trial_t *trial);

/* Ends the command if there is a problem, and else waits for the executor. */
void trial_synchronise(const tutti_executor_ops_t *executor, const char *problem);

void sort_doubles(double *values, size_t count);

/* tutti perf fold: the local reduction, or encoding and decoding, beside a plain copy. */
int reduce_bench(const trial_t *trial, size_t bytes, bool json);
/* tutti perf --links. */
int links_bench(tutti_team_t *team, bool json);

/* The scale that every rank gives in a scaled sum. */
static inline tutti_scale_t trial_scale(tutti_type_t type)
{
    return type_is_integer(type) ? (tutti_scale_t){.whole = 3} : (tutti_scale_t){.real = 0.5};
}

#endif
