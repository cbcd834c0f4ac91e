#include "team_lib/shm/ways.h"

#include <stdlib.h>

/* The sizes of a class lie within a factor of four, and the last class has all from 64 MiB. */
enum { SIZE_CLASSES = 7 };
#define SECOND_CLASS_FROM (64 * KIB)

/* A line from another core was measured at up to 40 ns under a shared cache, and at 100 to 160
 * between dies. */
#define FAR_SECONDS 70e-9
enum { MAX_VOTES = 2 };

/* In a region's `report`, besides a cost. */
#define NOT_YET 0.0F
#define NOTHING_READ (-1.0F)

void ways_close(ways_t *ways)
{
    free(ways->tuners);
}

tuner_t *ways_tuner(ways_t *ways, const tutti_args_t *args)
{
    if (!ways->tuners)
        ways->tuners = calloc((size_t)TUTTI_COLLECTIVE_COUNT * SIZE_CLASSES, sizeof(tuner_t));
    if (!ways->tuners)
        return NULL;
    size_t size_class = 0;
    for (size_t from = SECOND_CLASS_FROM; args->bytes >= from && size_class < SIZE_CLASSES - 1;
         from *= 4)
        size_class++;
    tuner_t *tuner = &ways->tuners[(size_t)args->collective * SIZE_CLASSES + size_class];
    if (tuner->best != WAY_CACHED)
        tuner_resume(tuner, clock_seconds());
    return tuner;
}

void ways_vote_on_distance(ways_t *ways, double miss_seconds)
{
    int vote = miss_seconds > FAR_SECONDS ? 1 : -1;
    if (ways->far_votes * vote < MAX_VOTES)
        ways->far_votes += vote;
}

void ways_collect(ways_t *ways, const segment_t *segment)
{
    if (!ways->sample.tuner)
        return;
    double before = clock_seconds();
    float read_cost = atomic_load_explicit(&segment->own->report, memory_order_relaxed);
    double after = clock_seconds();
    if (read_cost == NOT_YET)
        return;
    double clock_time = clock_seconds() - after;
    ways_vote_on_distance(ways, after - before - clock_time);
    atomic_store_explicit(&segment->own->report, NOT_YET, memory_order_relaxed);
    float write_cost = ways->sample.write_cost;
    if (read_cost != NOTHING_READ && ways->sample.way == ways->sample.tuner->current)
        tuner_learn(ways->sample.tuner, ways->sample.ends_overlap
                                            ? (float)max_double(write_cost, read_cost)
                                            : write_cost + read_cost);
    ways->sample.tuner = NULL;
}

void ways_report(const segment_t *segment, int writer, double seconds, size_t piece_bytes)
{
    bool has_cost = piece_bytes > 0 && seconds > 0;
    atomic_store_explicit(&segment->regions[writer]->report,
                          has_cost ? (float)(seconds / (double)piece_bytes) : NOTHING_READ,
                          memory_order_relaxed);
}
