/* The flight recorder: a ring of the last calls, and the teams that they were made on. */
#ifndef CORE_DIAGNOSTICS_RECORDER_H
#define CORE_DIAGNOSTICS_RECORDER_H

#include "core/context/team_state.h"

enum { RECORD_LABEL_BYTES = 48, MAX_OBSERVERS = 8 };

typedef enum { RECORD_POSTED, RECORD_ENQUEUED, RECORD_STARTED, RECORD_ENDED } record_state_t;

/* The texts that few calls have, and that are kept beside their records. */
typedef enum { RECORD_STACK, RECORD_LONG_LABEL, RECORD_TEXTS } record_text_t;

/* Who is shown each stage of a call, beside the recorder. */
enum { AUDIENCE_OBSERVERS = 1, AUDIENCE_METER = 2 };

/* Two cache lines, of which a call without a label writes little more than one. */
typedef struct {
    uint64_t team, sequence; /* a send or receive has its message_id for a sequence */
    tutti_signature_t signature;
    uint64_t posted, ended; /* in ticks */
    const char *algorithm;
    uint32_t start_delay; /* in units of 1024 ticks */
    uint8_t state;        /* a record_state_t */
    uint8_t type, lib;
    int8_t status;
    uint64_t src_bytes, dst_bytes;
    char label[RECORD_LABEL_BYTES]; /* without a zero, the start of a RECORD_LONG_LABEL */
} record_t;

/* Under context->lock, except where it says otherwise. */
typedef struct recorder {
    record_t *records;
    size_t capacity;
    size_t next;               /* `count` modulo the capacity */
    _Atomic uint64_t count;    /* of all calls so far; also their source of ids */
    _Atomic unsigned audience; /* the monitor changes the meter's bit without the lock */
    list_t rank_maps;          /* of teams that are gone, oldest first; under context->watch */
    size_t rank_map_count;
    uint64_t first_tick, last_tick;
    double first_seconds;
    struct {
        tutti_observer_t *function;
        void *arg;
    } observers[MAX_OBSERVERS + 1]; /* one more for the trace */
    int observer_count;
    /* Each array is made when a call first has such a text. Under context->watch. */
    struct kept_text **texts[RECORD_TEXTS];
    /* The meter's, written under context->watch. */
    _Atomic uint64_t metered_since; /* in ticks */
    double metered_until;
    _Atomic uint64_t metered_calls; /* that ended well, on any team; written under context->lock */
} recorder_t;

/* Sets context->recorder. With a capacity of 0 it only counts calls and holds observers. */
tutti_status_t recorder_create(context_t *context, size_t capacity);
/* Harmless if there is none. */
void recorder_destroy(context_t *context);

/* False if there are `limit` observers already. */
bool recorder_add_observer(recorder_t *recorder, tutti_observer_t *observer, void *arg, int limit);
/* False if there is no such observer. */
bool recorder_remove_observer(recorder_t *recorder, tutti_observer_t *observer, void *arg);

/* Both with context->watch. Without memory the text is left out, and then NULL. */
void recorder_keep_text(recorder_t *recorder, record_text_t kind, uint64_t id, const char *text);
const char *recorder_text_of(const recorder_t *recorder, record_text_t kind, uint64_t id);

/* For a team that is gone; with both of the context's locks. */
void recorder_keep_rank_map(recorder_t *recorder, rank_map_t *rank_map);

/* Copies the last records, `most` at most and oldest first, while calls may go on. Returns their
 * number, and the id of the first. */
size_t recorder_snapshot(const recorder_t *recorder, size_t most, record_t *copy, uint64_t *first);

double recorder_ns_per_tick(const recorder_t *recorder);

static inline unsigned recorder_audience(const recorder_t *recorder)
{
    return atomic_load_explicit(&recorder->audience, memory_order_relaxed);
}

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
