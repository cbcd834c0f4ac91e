#include "team_lib/shm/tuner.h"

#include "utils/basics.h"

/* A measurement is the least of so many samples, since interruptions only add time. */
enum { SAMPLES = 3 };

/* A sample takes a few cache misses, under 1% of the time for this many bytes. */
#define BYTES_PER_SAMPLE MIB

/* Trials are spaced so that those of one rival add about 1% to the time, within these bounds. */
#define BYTES_PER_WASTED_BYTE 100
#define MIN_BYTES_BETWEEN_TRIALS (2 * MIB)
#define MAX_BYTES_BETWEEN_TRIALS (1024 * MIB)
#define FIRST_TRIAL_AFTER (8 * MIB)

/* Virtual cores move mostly while they are idle, as they may be in a pause of this length. */
#define PAUSE_SECONDS 20e-3

/* A rival's trial ends early if it is this much slower. */
#define HOPELESS 1.25F

/* The other ways leave the data in no cache, or make the writer wait, which samples do not show. */
#define HANDICAP 1.1F

static float handicapped(const tuner_t *tuner, way_t way)
{
    return tuner->costs[way] * (way == WAY_CACHED ? 1 : HANDICAP);
}

static bool is_due(const tuner_t *tuner, way_t rival)
{
    if (tuner->moved < FIRST_TRIAL_AFTER)
        return false;
    double excess = tuner->costs[rival] / tuner->costs[tuner->best] - 1;
    double repaid_after = excess * (double)tuner->trial_bytes[rival] * BYTES_PER_WASTED_BYTE;
    /* The first trials meet pages that nobody has touched, so they count for less. */
    double longest = min_double(8 * (double)tuner->measured_at[rival], MAX_BYTES_BETWEEN_TRIALS);
    double pause = max_double(min_double(repaid_after, longest), MIN_BYTES_BETWEEN_TRIALS);
    return (double)(tuner->moved - tuner->measured_at[rival]) >= pause;
}

/* The rival that has been due for longest, or else the best. */
static way_t next_way(const tuner_t *tuner)
{
    way_t next = tuner->best;
    for (way_t way = 0; way < WAYS; way++)
        if (is_due(tuner, way) && tuner->measured_at[way] < tuner->measured_at[next])
            next = way;
    return next;
}

bool tuner_count(tuner_t *tuner, size_t bytes, size_t ring_bytes)
{
    uint64_t since_sample = tuner->moved - tuner->sampled_at;
    tuner->moved += bytes;
    if (tuner->current == tuner->best)
        return since_sample >= BYTES_PER_SAMPLE;
    /* For one lap, either kind of store pays up to twice as much for what the other has left. */
    return tuner->current == WAY_SINGLE_COPY || tuner->samples > 0 || since_sample >= ring_bytes;
}

void tuner_resume(tuner_t *tuner, double now)
{
    bool has_paused = now - tuner->used_at > PAUSE_SECONDS;
    tuner->used_at = now;
    if (!has_paused || tuner->current == WAY_CACHED)
        return;
    tuner->current = WAY_CACHED;
    tuner->samples = 0;
    tuner->sampled_at = tuner->measured_at[tuner->best] = tuner->moved;
}

void tuner_learn(tuner_t *tuner, float cost)
{
    tuner->sampled_at = tuner->moved;
    if (tuner->samples++ == 0 || cost < tuner->least)
        tuner->least = cost;
    way_t way = tuner->current;
    bool is_hopeless = way != tuner->best && tuner->samples > 1 &&
                       tuner->least > HOPELESS * tuner->costs[tuner->best];
    if (tuner->samples < SAMPLES && !is_hopeless)
        return;
    tuner->samples = 0;
    tuner->costs[way] = tuner->least;
    tuner->measured_at[way] = tuner->moved;
    /* A trial follows a measurement of the best at once, so the two see the same machine. */
    if (way == tuner->best) {
        tuner->current = next_way(tuner);
        return;
    }
    uint64_t trial_bytes = max_size(tuner->moved - tuner->measured_at[tuner->best], 1);
    tuner->trial_bytes[way] = tuner->trial_bytes[tuner->best] = trial_bytes;
    if (handicapped(tuner, way) < handicapped(tuner, tuner->best))
        tuner->best = way;
    tuner->current = tuner->best;
}
