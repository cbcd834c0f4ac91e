/* A team's tuners, and the samples that feed them.
 *
 * A sample is the time of one step at both its ends. The writer times its staging, and names one
 * reader in the descriptor. That one times its reading, and stores the figure in the writer's
 * region. Time spent waiting is left out, since it shows who was late and not which way is better.
 * The report's cache line comes from that reader, so the time to load it also gives their distance.
 * A team has one sample under way at a time, and no rank ever waits for one. */
#ifndef TEAM_LIB_SHM_WAYS_H
#define TEAM_LIB_SHM_WAYS_H

#include "team_lib/shm/segment.h"
#include "team_lib/shm/tuner.h"

typedef struct {
    tuner_t *tuners; /* by collective and size; made for the first large call */
    struct {
        tuner_t *tuner; /* NULL if none is under way */
        way_t way;
        float write_cost;
        bool ends_overlap;
    } sample;
    int far_votes; /* of the last few samples, less the votes against */
} ways_t;

void ways_close(ways_t *ways);

/* NULL for lack of memory. */
tuner_t *ways_tuner(ways_t *ways, const tutti_args_t *args);

/* Gives the sample that is under way to its tuner, once the reader has reported. */
void ways_collect(ways_t *ways, const segment_t *segment);

/* For the time that one cache line took to come from a reader. */
void ways_vote_on_distance(ways_t *ways, double miss_seconds);

/* Whether the readers have lately shared no cache with this rank. */
static inline bool ways_find_readers_far(const ways_t *ways)
{
    return ways->far_votes > 0;
}

/* Costs are seconds for each byte of one piece, for all the pieces that a rank writes or reads at
 * the step. The ends overlap if the writer and the reader have a core each and nothing else to do.
 */
static inline void ways_begin_sample(ways_t *ways, tuner_t *tuner, double write_cost,
                                     bool ends_overlap)
{
    ASSERT(!ways->sample.tuner);
    ways->sample.tuner = tuner;
    ways->sample.way = tuner->current;
    ways->sample.write_cost = (float)write_cost;
    ways->sample.ends_overlap = ends_overlap;
}

/* By the named reader, which has taken that long for pieces of that size. */
void ways_report(const segment_t *segment, int writer, double seconds, size_t piece_bytes);

#endif
