/* The flight recorder: a ring of the last calls, and the teams that they were made on. */
#ifndef CORE_DIAGNOSTICS_RECORDER_H
#define CORE_DIAGNOSTICS_RECORDER_H

#include <stdatomic.h>

#include "tutti_team_lib.h"
#include "utils/list.h"

enum { RECORD_LABEL_BYTES = 48, RANK_MAP_NAME_BYTES = 128, MAX_OBSERVERS = 8 };

/* A team's name and members. It outlives the team for as long as a record may refer to it. */
typedef struct {
    list_t link;
    uint64_t id;
    uint64_t last_record; /* once the team is gone */
    tutti_status_t status;
    int references; /* under context->lock */
    int size;
    char name[RANK_MAP_NAME_BYTES], description[RANK_MAP_NAME_BYTES];
    int ranks[];
} rank_map_t;

typedef enum { RECORD_POSTED, RECORD_ENQUEUED, RECORD_STARTED, RECORD_ENDED } record_state_t;

/* Two cache lines, of which a call without a label writes little more than one. */
typedef struct {
    uint64_t team, sequence; /* a send's or receive's peer and tag take the sequence's place */
    tutti_signature_t signature;
    uint64_t posted, ended; /* in ticks */
    const char *algorithm;
    uint32_t start_delay; /* in units of 1024 ticks */
    uint8_t state, type, lib;
    int8_t status;
    uint64_t src_bytes, dst_bytes;
    char label[RECORD_LABEL_BYTES];
} record_t;

typedef struct {
    uint64_t id;
    char text[];
} kept_stack_t;

typedef struct {
    record_t *records;
    kept_stack_t **stacks; /* beside the records, once a call has had one; under context->watch */
    size_t capacity;
    size_t next;            /* `count` modulo the capacity */
    _Atomic uint64_t count; /* of all calls so far; also their source of ids */
    list_t rank_maps;       /* of teams that are gone, oldest first; under context->watch */
    uint64_t first_tick, last_tick;
    double first_seconds;
    struct {
        tutti_observer_t *function;
        void *arg;
    } observers[MAX_OBSERVERS + 1]; /* one more for the trace */
    int observer_count;
} recorder_t;

tutti_status_t recorder_init(recorder_t *recorder, size_t capacity);
void recorder_free(recorder_t *recorder);

/* Both with context->watch. Without memory the stack is left out. */
void recorder_keep_stack(recorder_t *recorder, uint64_t id, const char *text);
const char *recorder_stack_of(const recorder_t *recorder, uint64_t id);

rank_map_t *rank_map_new(uint64_t id, const int *ranks, int size, const char *name);
void rank_map_release(rank_map_t *rank_map);
/* For a team that is gone; with both of the context's locks. */
void recorder_keep_rank_map(recorder_t *recorder, rank_map_t *rank_map);

/* Copies the records, oldest first, while calls may go on. Returns their number, and the id of the
 * first. */
size_t recorder_snapshot(const recorder_t *recorder, record_t *copy, uint64_t *first);

/* The processor's own counter, which is several times cheaper to read than the clock. */
static inline uint64_t recorder_ticks(void)
{
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return (uint64_t)(clock_seconds() * 1e9);
#endif
}

#endif
