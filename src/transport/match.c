/* Messages tend to come in the order of their receives, so a search first tries the oldest entry of
 * all, and only then a table. An entry that is added to an empty list stays the oldest until it is
 * removed, and so is put in no table. */
#include "transport/match.h"

#include <stdlib.h>

#include "utils/assertion.h"

/* A slot in use is marked with seven bits of its key's hash, and the top bit. */
enum { MARK_EMPTY, MARK_TOMBSTONE, MARK_USED = 0x80 };
enum { MIN_SLOTS = 16 };

#define NO_SLOT UINT32_MAX

/* ---- Keys ---- */

ALWAYS_INLINE uint64_t hash_of(const match_key_t *key, match_scope_t scope)
{
    uint64_t hash = hash_mix(key->team_id, scope == MATCH_TEAM ? 0 : key->tag);
    return hash_mix(hash, scope == MATCH_SOURCE ? (uint32_t)key->source : 0);
}

static uint8_t mark_of(uint64_t hash)
{
    return (uint8_t)(MARK_USED | hash >> 57);
}

ALWAYS_INLINE bool same_key(const match_key_t *a, const match_key_t *b, match_scope_t scope)
{
    return a->team_id == b->team_id && (scope == MATCH_TEAM || a->tag == b->tag) &&
           (scope != MATCH_SOURCE || a->source == b->source);
}

static bool matches(const match_key_t *receive, const match_key_t *message)
{
    return same_key(receive, message, MATCH_TAG) &&
           (receive->source == message->source || receive->source == TUTTI_ANY_RANK);
}

/* ---- Tables ---- */

static size_t wrap(const match_table_t *table, uint64_t slot)
{
    return slot & (table->size - 1);
}

static match_entry_t *entry_in(const match_table_t *table, size_t slot)
{
    return slot == table->latest_slot ? table->latest : table->slots[slot];
}

/* A store to a slot that is not in the cache stalls those after it. Fetching the slot now and
 * storing later saved 100 ns of 270 for a message, among 100,000 entries on an AMD EPYC. */
static void set_slot(match_table_t *table, size_t slot, match_entry_t *entry)
{
    table->slots[table->latest_slot] = table->latest;
    table->latest_slot = slot;
    table->latest = entry;
    __builtin_prefetch(&table->slots[slot], 1);
}

ALWAYS_INLINE match_entry_t *find_oldest(const match_table_t *table, const match_key_t *key,
                                         match_scope_t scope)
{
    if (table->count == 0)
        return NULL;
    uint64_t hash = hash_of(key, scope);
    for (size_t slot = wrap(table, hash); table->marks[slot] != MARK_EMPTY;
         slot = wrap(table, slot + 1))
        if (table->marks[slot] == mark_of(hash) &&
            same_key(&entry_in(table, slot)->key, key, scope))
            return entry_in(table, slot);
    return NULL;
}

ALWAYS_INLINE void insert(match_table_t *table, match_entry_t *entry, match_scope_t scope)
{
    ASSERT(table->count + table->tombstones + 1 < table->size);
    uint64_t hash = hash_of(&entry->key, scope);
    size_t slot = wrap(table, hash);
    while (table->marks[slot] & MARK_USED)
        slot = wrap(table, slot + 1);
    table->tombstones -= table->marks[slot] == MARK_TOMBSTONE;
    table->count++;
    table->marks[slot] = mark_of(hash);
    set_slot(table, slot, entry);
    entry->slots[scope] = (uint32_t)slot;
}

/* A tombstone is needed only where a search has to go on past it. */
static void vacate(match_table_t *table, size_t slot)
{
    table->count--;
    table->tombstones++;
    table->marks[slot] = MARK_TOMBSTONE;
    if (table->marks[wrap(table, slot + 1)] != MARK_EMPTY)
        return;
    for (; table->marks[slot] == MARK_TOMBSTONE; slot = wrap(table, slot - 1)) {
        table->marks[slot] = MARK_EMPTY;
        table->tombstones--;
    }
}

/* The new table is at most a quarter full, and lasts until it is half full. */
static bool rebuild(match_table_t *table, match_scope_t scope)
{
    match_table_t fresh = {.size = MIN_SLOTS};
    while (fresh.size < 4 * table->count)
        fresh.size *= 2;
    fresh.slots = calloc(fresh.size, sizeof(match_entry_t *) + sizeof(uint8_t));
    if (!fresh.slots)
        return false;
    fresh.marks = (uint8_t *)(fresh.slots + fresh.size);
    for (size_t slot = 0; slot < table->size; slot++)
        if (table->marks[slot] & MARK_USED)
            insert(&fresh, entry_in(table, slot), scope);
    free(table->slots);
    *table = fresh;
    return true;
}

/* For one more entry. */
static bool make_room(match_table_t *table, match_scope_t scope)
{
    return 2 * (table->count + table->tombstones) < table->size || rebuild(table, scope);
}

/* ---- Queues by key ---- */

ALWAYS_INLINE void enqueue(match_table_t *table, match_entry_t *entry, match_scope_t scope)
{
    match_entry_t *oldest = find_oldest(table, &entry->key, scope);
    if (oldest) {
        entry->slots[scope] = NO_SLOT;
        list_append(&oldest->queues[scope], &entry->queues[scope]);
    } else {
        list_init(&entry->queues[scope]);
        insert(table, entry, scope);
    }
}

ALWAYS_INLINE void dequeue(match_table_t *table, match_entry_t *entry, match_scope_t scope)
{
    list_t *queue = &entry->queues[scope];
    uint32_t slot = entry->slots[scope];
    ASSERT(slot == NO_SLOT || entry_in(table, slot) == entry);
    if (slot != NO_SLOT && list_empty(queue)) {
        vacate(table, slot);
    } else if (slot != NO_SLOT) {
        match_entry_t *next = CONTAINER_OF(queue->next - scope, match_entry_t, queues);
        next->slots[scope] = slot;
        set_slot(table, slot, next);
    }
    list_remove(queue);
}

/* ---- Posted receives ---- */

bool match_add_receive(matcher_t *matcher, match_entry_t *receive, const match_key_t *key)
{
    receive->key = *key;
    receive->is_queued = !list_empty(&matcher->receives);
    if (receive->is_queued) {
        if (!make_room(&matcher->posted, MATCH_SOURCE))
            return false;
        enqueue(&matcher->posted, receive, MATCH_SOURCE);
    }
    receive->sequence = matcher->next_sequence++;
    matcher->wildcard_count += key->source == TUTTI_ANY_RANK;
    list_append(&matcher->receives, &receive->by_age);
    return true;
}

void match_remove_receive(matcher_t *matcher, match_entry_t *receive)
{
    matcher->wildcard_count -= receive->key.source == TUTTI_ANY_RANK;
    list_remove(&receive->by_age);
    if (receive->is_queued)
        dequeue(&matcher->posted, receive, MATCH_SOURCE);
}

match_entry_t *match_find_receive(const matcher_t *matcher, const match_key_t *key)
{
    ASSERT(key->source != TUTTI_ANY_RANK);
    if (list_empty(&matcher->receives))
        return NULL;
    match_entry_t *oldest = LIST_FIRST(&matcher->receives, match_entry_t, by_age);
    if (matches(&oldest->key, key))
        return oldest;
    match_entry_t *named = find_oldest(&matcher->posted, key, MATCH_SOURCE);
    if (matcher->wildcard_count == 0)
        return named;
    match_key_t any = {key->team_id, key->tag, TUTTI_ANY_RANK};
    match_entry_t *wildcard = find_oldest(&matcher->posted, &any, MATCH_SOURCE);
    if (named && wildcard)
        return named->sequence < wildcard->sequence ? named : wildcard;
    return named ? named : wildcard;
}

/* ---- Unexpected messages ---- */

bool match_add_message(matcher_t *matcher, match_entry_t *message, const match_key_t *key)
{
    ASSERT(key->source != TUTTI_ANY_RANK);
    message->key = *key;
    message->is_queued = !list_empty(&matcher->messages);
    if (message->is_queued) {
        for (match_scope_t scope = 0; scope < MATCH_SCOPES; scope++)
            if (!make_room(&matcher->unexpected[scope], scope))
                return false;
        enqueue(&matcher->unexpected[MATCH_SOURCE], message, MATCH_SOURCE);
        enqueue(&matcher->unexpected[MATCH_TAG], message, MATCH_TAG);
        enqueue(&matcher->unexpected[MATCH_TEAM], message, MATCH_TEAM);
    }
    list_append(&matcher->messages, &message->by_age);
    return true;
}

void match_remove_message(matcher_t *matcher, match_entry_t *message)
{
    list_remove(&message->by_age);
    if (!message->is_queued)
        return;
    for (match_scope_t scope = 0; scope < MATCH_SCOPES; scope++)
        dequeue(&matcher->unexpected[scope], message, scope);
}

match_entry_t *match_find_message(const matcher_t *matcher, const match_key_t *key)
{
    if (list_empty(&matcher->messages))
        return NULL;
    match_entry_t *oldest = LIST_FIRST(&matcher->messages, match_entry_t, by_age);
    if (matches(key, &oldest->key))
        return oldest;
    if (key->source == TUTTI_ANY_RANK)
        return find_oldest(&matcher->unexpected[MATCH_TAG], key, MATCH_TAG);
    return find_oldest(&matcher->unexpected[MATCH_SOURCE], key, MATCH_SOURCE);
}

match_entry_t *match_find_of_team(const matcher_t *matcher, uint64_t team_id)
{
    if (list_empty(&matcher->messages))
        return NULL;
    match_entry_t *oldest = LIST_FIRST(&matcher->messages, match_entry_t, by_age);
    if (oldest->key.team_id == team_id)
        return oldest;
    match_key_t key = {.team_id = team_id};
    return find_oldest(&matcher->unexpected[MATCH_TEAM], &key, MATCH_TEAM);
}

/* ---- The matcher ---- */

void match_init(matcher_t *matcher)
{
    *matcher = (matcher_t){0};
    list_init(&matcher->receives);
    list_init(&matcher->messages);
}

void match_destroy(matcher_t *matcher, void (*discard)(match_entry_t *message))
{
    LIST_FOR_EACH (message, &matcher->messages, match_entry_t, by_age)
        discard(message);
    free(matcher->posted.slots);
    for (match_scope_t scope = 0; scope < MATCH_SCOPES; scope++)
        free(matcher->unexpected[scope].slots);
}
