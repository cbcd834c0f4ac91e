#include "transport/match.h"

#include "utils/assertion.h"

/* Tags tend to be consecutive, and a run of this many gets consecutive buckets. A long queue is
 * then filled and emptied with few cache misses. */
enum { TAG_RUN = 256 };

/* ---- Queues by key ---- */

/* Never 0. */
ALWAYS_INLINE uint64_t hash_of(const match_key_t *key, match_scope_t scope)
{
    uint64_t hash = hash_mix(key->team_id, scope == MATCH_TEAM ? 0 : key->tag / TAG_RUN);
    if (scope == MATCH_SOURCE)
        hash = hash_mix(hash, (uint32_t)key->source);
    if (scope != MATCH_TEAM)
        hash += key->tag % TAG_RUN;
    return hash | (uint64_t)1 << 63;
}

ALWAYS_INLINE bool same_key(const match_key_t *a, const match_key_t *b, match_scope_t scope)
{
    return a->team_id == b->team_id && (scope == MATCH_TEAM || a->tag == b->tag) &&
           (scope != MATCH_SOURCE || a->source == b->source);
}

ALWAYS_INLINE match_entry_t *entry_of(match_link_t *link, match_scope_t scope)
{
    return CONTAINER_OF(link - scope, match_entry_t, links);
}

ALWAYS_INLINE match_entry_t *find_oldest(const hash_table_t *table, const match_key_t *key,
                                         match_scope_t scope)
{
    if (table->count == 0)
        return NULL;
    uint64_t hash = hash_of(key, scope);
    for (hash_link_t *link = hash_table_find(table, hash); link;
         link = hash_chain_find(link->next, hash)) {
        match_entry_t *entry = entry_of(CONTAINER_OF(link, match_link_t, in_table), scope);
        if (same_key(&entry->key, key, scope))
            return entry;
    }
    return NULL;
}

ALWAYS_INLINE void enqueue(hash_table_t *table, match_entry_t *entry, match_scope_t scope)
{
    match_link_t *link = &entry->links[scope];
    match_entry_t *oldest = find_oldest(table, &entry->key, scope);
    if (oldest) {
        link->in_table.key = 0;
        list_append(&oldest->links[scope].ring, &link->ring);
    } else {
        list_init(&link->ring);
        hash_table_add(table, &link->in_table, hash_of(&entry->key, scope));
    }
}

static void dequeue(hash_table_t *table, match_link_t *link)
{
    if (link->in_table.key) {
        hash_table_remove(table, &link->in_table);
        if (list_empty(&link->ring))
            return;
        match_link_t *next = LIST_FIRST(&link->ring, match_link_t, ring);
        ASSERT(next->in_table.key == 0);
        hash_table_add(table, &next->in_table, link->in_table.key);
    }
    list_remove(&link->ring);
}

/* ---- Posted receives ---- */

void match_add_receive(matcher_t *matcher, match_entry_t *receive, const match_key_t *key)
{
    receive->key = *key;
    receive->sequence = matcher->next_sequence++;
    matcher->wildcard_count += key->source == TUTTI_ANY_RANK;
    enqueue(&matcher->posted, receive, MATCH_SOURCE);
}

void match_remove_receive(matcher_t *matcher, match_entry_t *receive)
{
    matcher->wildcard_count -= receive->key.source == TUTTI_ANY_RANK;
    dequeue(&matcher->posted, &receive->links[MATCH_SOURCE]);
}

match_entry_t *match_find_receive(const matcher_t *matcher, const match_key_t *key)
{
    ASSERT(key->source != TUTTI_ANY_RANK);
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

void match_add_message(matcher_t *matcher, match_entry_t *message, const match_key_t *key)
{
    ASSERT(key->source != TUTTI_ANY_RANK);
    message->key = *key;
    enqueue(&matcher->unexpected[MATCH_SOURCE], message, MATCH_SOURCE);
    enqueue(&matcher->unexpected[MATCH_TAG], message, MATCH_TAG);
    enqueue(&matcher->unexpected[MATCH_TEAM], message, MATCH_TEAM);
}

void match_remove_message(matcher_t *matcher, match_entry_t *message)
{
    for (int scope = 0; scope < MATCH_SCOPES; scope++)
        dequeue(&matcher->unexpected[scope], &message->links[scope]);
}

match_entry_t *match_find_message(const matcher_t *matcher, const match_key_t *key)
{
    if (key->source == TUTTI_ANY_RANK)
        return find_oldest(&matcher->unexpected[MATCH_TAG], key, MATCH_TAG);
    return find_oldest(&matcher->unexpected[MATCH_SOURCE], key, MATCH_SOURCE);
}

match_entry_t *match_find_of_team(const matcher_t *matcher, uint64_t team_id)
{
    match_key_t key = {.team_id = team_id};
    return find_oldest(&matcher->unexpected[MATCH_TEAM], &key, MATCH_TEAM);
}

void match_destroy(matcher_t *matcher, void (*discard)(match_entry_t *message))
{
    hash_table_t *teams = &matcher->unexpected[MATCH_TEAM];
    for (size_t bucket = 0; bucket <= teams->mask; bucket++) {
        hash_link_t **first = teams->buckets ? &teams->buckets[bucket] : &teams->first;
        while (*first) {
            match_link_t *link = CONTAINER_OF(*first, match_link_t, in_table);
            dequeue(teams, link);
            discard(entry_of(link, MATCH_TEAM));
        }
    }
    hash_table_free(&matcher->posted);
    for (int scope = 0; scope < MATCH_SCOPES; scope++)
        hash_table_free(&matcher->unexpected[scope]);
}
