#include "core/diagnostics/recorder.h"

#include <stdlib.h>
#include <string.h>

#include "core/context/error.h"
#include "utils/text.h"

tutti_status_t recorder_init(recorder_t *recorder, size_t capacity)
{
    recorder->first_tick = recorder->last_tick = recorder_ticks();
    recorder->first_seconds = clock_seconds();
    if (capacity &&
        !(recorder->records = aligned_alloc(sizeof(record_t), capacity * sizeof(record_t))))
        return error_no_memory();
    recorder->capacity = capacity;
    return TUTTI_OK;
}

void recorder_free(recorder_t *recorder)
{
    LIST_FOR_EACH (rank_map, &recorder->rank_maps, rank_map_t, link)
        rank_map_release(rank_map);
    for (size_t i = 0; recorder->stacks && i < recorder->capacity; i++)
        free(recorder->stacks[i]);
    free(recorder->stacks);
    free(recorder->records);
}

void recorder_keep_stack(recorder_t *recorder, uint64_t id, const char *text)
{
    size_t length = strnlen(text, 4 * KIB);
    if (!recorder->stacks &&
        !(recorder->stacks = calloc(recorder->capacity, sizeof(kept_stack_t *))))
        return;
    kept_stack_t **slot = &recorder->stacks[id % recorder->capacity];
    free(*slot);
    if ((*slot = calloc(1, sizeof(**slot) + length + 1)) != NULL) {
        (*slot)->id = id;
        memcpy((*slot)->text, text, length);
    }
}

const char *recorder_stack_of(const recorder_t *recorder, uint64_t id)
{
    const kept_stack_t *kept = recorder->stacks ? recorder->stacks[id % recorder->capacity] : NULL;
    return kept && kept->id == id ? kept->text : NULL;
}

rank_map_t *rank_map_new(uint64_t id, const int *ranks, int size, const char *name)
{
    rank_map_t *rank_map = calloc(1, sizeof(*rank_map) + (size_t)size * sizeof(int));
    if (!rank_map)
        return NULL;
    rank_map->id = id;
    rank_map->references = 1;
    rank_map->size = size;
    list_init(&rank_map->link);
    text_format(rank_map->name, sizeof(rank_map->name), "%s", name);
    memcpy(rank_map->ranks, ranks, (size_t)size * sizeof(int));
    return rank_map;
}

void rank_map_release(rank_map_t *rank_map)
{
    if (--rank_map->references == 0)
        free(rank_map);
}

void recorder_keep_rank_map(recorder_t *recorder, rank_map_t *rank_map)
{
    rank_map->references++;
    rank_map->last_record = recorder->count;
    list_append(&recorder->rank_maps, &rank_map->link);
    LIST_FOR_EACH (old, &recorder->rank_maps, rank_map_t, link) {
        if (recorder->count - old->last_record < recorder->capacity)
            break;
        list_remove(&old->link);
        rank_map_release(old);
    }
}

/* This races with the calls on purpose: a lock would cost every call, and the rank may be stuck
 * while holding it. Records that were overwritten meanwhile are left out. */
__attribute__((no_sanitize("thread"))) size_t recorder_snapshot(const recorder_t *recorder,
                                                                record_t *copy, uint64_t *first)
{
    uint64_t end = recorder->count;
    *first = end - min_size(end, recorder->capacity);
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
