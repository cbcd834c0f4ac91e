#include "core/diagnostics/recorder.h"

#include <stdlib.h>
#include <string.h>

typedef struct kept_text {
    uint64_t id;
    char text[];
} kept_text_t;

tutti_status_t recorder_create(context_t *context, size_t capacity)
{
    ASSERT(!context->recorder);
    recorder_t *recorder = calloc(1, sizeof(*recorder));
    record_t *records =
        capacity ? aligned_alloc(sizeof(record_t), capacity * sizeof(record_t)) : NULL;
    if (!recorder || (capacity && !records)) {
        free(recorder);
        free(records);
        return error_no_memory();
    }
    recorder->records = records;
    recorder->capacity = capacity;
    recorder->first_tick = recorder->last_tick = recorder_ticks();
    recorder->first_seconds = clock_seconds();
    list_init(&recorder->rank_maps);
    context->recorder = recorder;
    return TUTTI_OK;
}

void recorder_destroy(context_t *context)
{
    recorder_t *recorder = context->recorder;
    if (!recorder)
        return;
    LIST_FOR_EACH (rank_map, &recorder->rank_maps, rank_map_t, link)
        rank_map_release(rank_map);
    for (int kind = 0; kind < RECORD_TEXTS; kind++) {
        for (size_t i = 0; recorder->texts[kind] && i < recorder->capacity; i++)
            free(recorder->texts[kind][i]);
        free(recorder->texts[kind]);
    }
    free(recorder->records);
    free(recorder);
    context->recorder = NULL;
}

bool recorder_add_observer(recorder_t *recorder, tutti_observer_t *observer, void *arg, int limit)
{
    ASSERT(limit <= (int)COUNT_OF(recorder->observers));
    if (recorder->observer_count >= limit)
        return false;
    recorder->observers[recorder->observer_count].function = observer;
    recorder->observers[recorder->observer_count].arg = arg;
    recorder->observer_count++;
    recorder->audience |= AUDIENCE_OBSERVERS;
    return true;
}

bool recorder_remove_observer(recorder_t *recorder, tutti_observer_t *observer, void *arg)
{
    for (int i = 0; i < recorder->observer_count; i++)
        if (recorder->observers[i].function == observer && recorder->observers[i].arg == arg) {
            if (--recorder->observer_count == 0)
                recorder->audience &= ~(unsigned)AUDIENCE_OBSERVERS;
            memmove(&recorder->observers[i], &recorder->observers[i + 1],
                    (size_t)(recorder->observer_count - i) * sizeof(recorder->observers[0]));
            return true;
        }
    return false;
}

void recorder_keep_text(recorder_t *recorder, record_text_t kind, uint64_t id, const char *text)
{
    ASSERT(recorder->capacity > 0);
    size_t length = strnlen(text, 4 * KIB);
    if (!recorder->texts[kind] &&
        !(recorder->texts[kind] = calloc(recorder->capacity, sizeof(kept_text_t *))))
        return;
    kept_text_t **slot = &recorder->texts[kind][id % recorder->capacity];
    free(*slot);
    if ((*slot = calloc(1, sizeof(**slot) + length + 1)) != NULL) {
        (*slot)->id = id;
        memcpy((*slot)->text, text, length);
    }
}

const char *recorder_text_of(const recorder_t *recorder, record_text_t kind, uint64_t id)
{
    const kept_text_t *kept =
        recorder->texts[kind] ? recorder->texts[kind][id % recorder->capacity] : NULL;
    return kept && kept->id == id ? kept->text : NULL;
}

void recorder_keep_rank_map(recorder_t *recorder, rank_map_t *rank_map)
{
    ASSERT(list_empty(&rank_map->link));
    recorder->rank_map_count++;
    rank_map->references++;
    rank_map->last_record = recorder->count;
    list_append(&recorder->rank_maps, &rank_map->link);
    LIST_FOR_EACH (old, &recorder->rank_maps, rank_map_t, link) {
        if (recorder->count - old->last_record < recorder->capacity)
            break;
        recorder->rank_map_count--;
        list_remove(&old->link);
        rank_map_release(old);
    }
}

/* This races with the calls on purpose: a lock would cost every call, and the rank may be stuck
 * while holding it. Records that were overwritten meanwhile are left out. */
__attribute__((no_sanitize("thread"))) size_t
recorder_snapshot(const recorder_t *recorder, size_t most, record_t *copy, uint64_t *first)
{
    uint64_t end = recorder->count;
    *first = end - min_size(end, min_size(most, recorder->capacity));
    for (uint64_t id = *first; id < end; id++) {
        const volatile uint64_t *from =
            (const volatile uint64_t *)&recorder->records[id % recorder->capacity];
        for (size_t word = 0; word < sizeof(record_t) / sizeof(uint64_t); word++) {
            uint64_t value = from[word];
            memcpy((char *)&copy[id - *first] + word * sizeof(value), &value, sizeof(value));
        }
    }
    uint64_t now = recorder->count;
    size_t spoiled = now > end && now + 1 > *first + recorder->capacity
                         ? min_size(now + 1 - recorder->capacity, end) - *first
                         : 0;
    *first += spoiled;
    if (spoiled)
        memmove(copy, copy + spoiled, (end - *first) * sizeof(record_t));
    return end - *first;
}

double recorder_ns_per_tick(const recorder_t *recorder)
{
    return (clock_seconds() - recorder->first_seconds) * 1e9 /
           max_double((double)(recorder_ticks() - recorder->first_tick), 1);
}
