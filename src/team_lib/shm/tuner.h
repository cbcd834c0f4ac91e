/* Chooses how large data passes from rank to rank, by timing the ways as they are used.
 *
 * Which way is fastest depends on the processor, and on whether writer and reader share a cache.
 * For virtual cores that changes within seconds. So the tuner keeps sampling the way in use, and
 * now and then tries a rival for a few fragments. A rival is due once the bytes since its last
 * trial would repay another: seldom if it was far slower, and soon if it was close or if the way in
 * use has become slower since. No way changes a bit of any result. */
#ifndef TEAM_LIB_SHM_TUNER_H
#define TEAM_LIB_SHM_TUNER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    WAY_CACHED,      /* into staging with ordinary stores, and out again */
    WAY_STREAMING,   /* the same with non-temporal stores, which go to memory */
    WAY_SINGLE_COPY, /* by the kernel, from the writer's buffer to the reader's */
    WAYS
} way_t;

/* For calls of one collective and similar size. All zeros is a new one. */
typedef struct {
    way_t best;
    way_t current;     /* the best, or a rival on trial */
    float costs[WAYS]; /* seconds for each byte, when last measured; 0 until then */
    float least;       /* of the samples of the current way so far */
    int samples;
    uint64_t moved; /* bytes, which is the tuner's clock */
    uint64_t measured_at[WAYS];
    uint64_t trial_bytes[WAYS]; /* of each one's last trial */
    uint64_t sampled_at;
    double used_at; /* in seconds */
} tuner_t;

/* Before a call, while the best way is not the cached one. That one gains most from cores that have
 * moved together, so after a pause it is tried at once. */
void tuner_resume(tuner_t *tuner, double now);

/* Counts bytes that go the current way, through a ring of that size. Returns whether they should be
 * timed as a sample. */
bool tuner_count(tuner_t *tuner, size_t bytes, size_t ring_bytes);

/* A sample of the current way, or IMPOSSIBLE_COST if the call cannot go that way. */
#define IMPOSSIBLE_COST 1e9F
void tuner_learn(tuner_t *tuner, float cost);

#endif
