#include "memory/cuda/relay.h"

#include <stdlib.h>
#include <string.h>

#include "memory/cuda/pool.h"
#include "utils/assertion.h"
#include "utils/basics.h"

/* The low bits of a relay's stream and events. CUDA's own are aligned addresses, or 0, 1 or 2. */
enum { TAG = 3 };
/* Room for a dozen copies, and all fetched in one trip across the bus. */
enum { MIN_TABLE_BYTES = 496 };

typedef struct {
    list_t link;
    cuda_ring_entry_t entry; /* with its work items behind it */
} waiting_entry_t;

struct relay {
    atomic_int references; /* its creator's, and each event's */
    block_t *block;
    cuda_ring_t *ring;
    size_t table_capacity, entry_bytes;
    uint64_t count; /* of the entries in the ring and the backlog, and all before them */
    list_t backlog;
};

typedef struct {
    relay_t *relay;
    uint64_t count;
    void *cuda_event;
} relay_event_t;

static void *tagged(void *address)
{
    return (char *)address + TAG;
}

static void *untagged(const void *handle)
{
    return ((uintptr_t)handle & TAG) == TAG ? (char *)handle - TAG : NULL;
}

/* ---- Its life ---- */

const char *relay_create(size_t words, relay_t **result)
{
    relay_t *relay = malloc(sizeof(*relay));
    if (!relay)
        return "out of memory";
    size_t capacity = max_size(table_bytes(1, words), MIN_TABLE_BYTES);
    *relay = (relay_t){.references = 1,
                       .table_capacity = capacity,
                       .entry_bytes = offsetof(cuda_ring_entry_t, table) + capacity,
                       .count = 1};
    list_init(&relay->backlog);
    size_t bytes = sizeof(cuda_ring_t) + CUDA_RING_ENTRIES * relay->entry_bytes;
    const char *problem = pool_take(POOL_PINNED, bytes, POOL_ALLOCATE, &relay->block);
    if (problem) {
        free(relay);
        return problem;
    }
    relay->ring = (cuda_ring_t *)relay->block->base;
    /* As if a launch had ended at entry 0. */
    *relay->ring = (cuda_ring_t){.posted = relay->count, .has_ended = true};
    *result = relay;
    return NULL;
}

void relay_drop(relay_t *relay)
{
    if (!relay || --relay->references > 0)
        return;
    LIST_FOR_EACH (waiting, &relay->backlog, waiting_entry_t, link)
        free(waiting);
    relay->block->idle = (const _Atomic uint32_t *)&relay->ring->has_ended;
    pool_give(relay->block);
    free(relay);
}

void *relay_as_stream(relay_t *relay)
{
    return tagged(relay);
}

relay_t *relay_of_stream(void *stream)
{
    return untagged(stream);
}

/* ---- The ring ---- */

static uint64_t entries_done(const relay_t *relay)
{
    return __atomic_load_n(&relay->ring->done, __ATOMIC_ACQUIRE);
}

static bool has_ended(const relay_t *relay)
{
    return __atomic_load_n(&relay->ring->has_ended, __ATOMIC_ACQUIRE);
}

/* NULL if the ring is full. */
static cuda_ring_entry_t *free_entry(const relay_t *relay)
{
    uint64_t number = relay->ring->posted;
    if (number - entries_done(relay) == CUDA_RING_ENTRIES)
        return NULL;
    return (cuda_ring_entry_t *)((char *)(relay->ring + 1) +
                                 number % CUDA_RING_ENTRIES * relay->entry_bytes);
}

static void publish(const relay_t *relay)
{
    __atomic_store_n(&relay->ring->posted, relay->ring->posted + 1, __ATOMIC_RELEASE);
}

static void drain_backlog(relay_t *relay)
{
    LIST_FOR_EACH (waiting, &relay->backlog, waiting_entry_t, link) {
        cuda_ring_entry_t *entry = free_entry(relay);
        if (!entry)
            return;
        memcpy(entry, &waiting->entry, relay->entry_bytes);
        publish(relay);
        list_remove(&waiting->link);
        free(waiting);
    }
}

static bool has_done(relay_t *relay, uint64_t count)
{
    drain_backlog(relay);
    return entries_done(relay) >= count;
}

size_t relay_table_bytes(const relay_t *relay)
{
    return offsetof(cuda_relay_table_t, entry) + relay->entry_bytes;
}

void relay_begin(relay_t *relay, table_builder_t *builder)
{
    ASSERT(has_ended(relay) && entries_done(relay) + 1 == relay->count);
    ASSERT(builder->capacity >= relay_table_bytes(relay));
    relay->ring->has_ended = false;
    *(cuda_relay_table_t *)builder->table =
        (cuda_relay_table_t){.table = {(uint32_t)relay_table_bytes(relay), .ring = relay->ring},
                             .first = relay->count,
                             .entry_bytes = relay->entry_bytes};
}

bool relay_is_idle(relay_t *relay)
{
    return has_done(relay, relay->count);
}

/* A table that does not fit in an entry is cut between its work items. */
const char *relay_post(relay_t *relay, tutti_type_t type, tutti_op_t op, const cuda_table_t *table)
{
    drain_backlog(relay);
    for (size_t at = sizeof(*table); at < table->bytes; relay->count++) {
        cuda_ring_entry_t *entry = list_empty(&relay->backlog) ? free_entry(relay) : NULL;
        if (!entry) {
            waiting_entry_t *waiting =
                malloc(offsetof(waiting_entry_t, entry) + relay->entry_bytes);
            if (!waiting)
                return "out of memory";
            list_append(&relay->backlog, &waiting->link);
            entry = &waiting->entry;
        }
        *entry = (cuda_ring_entry_t){.type = type, .op = op};
        table_builder_t builder = table_begin(&entry->table, relay->table_capacity);
        at = table_take_items(&builder, table, at);
        if (list_empty(&relay->backlog))
            publish(relay);
    }
    return NULL;
}

void relay_end(relay_t *relay)
{
    ASSERT(entries_done(relay) == relay->count);
    *free_entry(relay) = (cuda_ring_entry_t){.ends = true};
    relay->count++;
    publish(relay);
}

/* ---- Events ---- */

bool relay_owns_event(const void *event)
{
    return untagged(event) != NULL;
}

const char *relay_record(relay_t *relay, void **handle)
{
    relay_event_t *event = untagged(*handle);
    if (!event) {
        if (!(event = malloc(sizeof(*event))))
            return "out of memory";
        *event = (relay_event_t){.cuda_event = *handle};
        *handle = tagged(event);
    }
    relay->references++;
    relay_drop(event->relay);
    event->relay = relay;
    event->count = relay->count;
    return NULL;
}

bool relay_query(void *handle)
{
    const relay_event_t *event = untagged(handle);
    return has_done(event->relay, event->count) || has_ended(event->relay);
}

void *relay_unwrap(void *handle)
{
    relay_event_t *event = untagged(handle);
    if (!event)
        return handle;
    void *cuda_event = event->cuda_event;
    relay_drop(event->relay);
    free(event);
    return cuda_event;
}
