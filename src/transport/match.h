/* Matches messages with receives, at a cost that does not depend on how many of either wait.
 *
 * A message matches a receive with the same team and tag whose source is the message's or
 * TUTTI_ANY_RANK. Among several matches the oldest wins, so a sender's messages keep their order.
 * The entries live inside the caller's structs. */
#ifndef TRANSPORT_MATCH_H
#define TRANSPORT_MATCH_H

#include "tutti.h"
#include "utils/list.h"

typedef struct {
    uint64_t team_id, tag;
    int source;
} match_key_t;

/* How much of a key the entries of one queue share. */
typedef enum { MATCH_SOURCE, MATCH_TAG, MATCH_TEAM, MATCH_SCOPES } match_scope_t;

typedef struct {
    match_key_t key;
    uint64_t sequence; /* lower is older */
    /* If `is_queued`, then for each scope the entry is in the queue of those that share its key: a
     * ring, whose oldest entry has a slot in that scope's table. A receive uses only the first
     * scope. */
    bool is_queued;
    uint32_t slots[MATCH_SCOPES];
    list_t queues[MATCH_SCOPES];
    list_t by_age; /* beside the team's queue, which mostly has the same neighbours */
} match_entry_t;

/* A hash table with linear probing. A search reads only `marks`, a byte for each slot, until a mark
 * fits. Those stay in the cache when the entries no longer do, which a chain of links would not. */
typedef struct {
    match_entry_t **slots;
    uint8_t *marks;
    size_t size, count, tombstones;
    /* The latest write to `slots`, which is held back until the next one. */
    size_t latest_slot;
    match_entry_t *latest;
} match_table_t;

typedef struct {
    list_t receives, messages; /* oldest first */
    match_table_t posted, unexpected[MATCH_SCOPES];
    size_t wildcard_count; /* of the receives */
    uint64_t next_sequence;
} matcher_t;

void match_init(matcher_t *matcher);
/* Hands each message that is left to `discard`, and frees the tables. */
void match_destroy(matcher_t *matcher, void (*discard)(match_entry_t *message));

/* Adding returns false if there is no memory. */
bool match_add_receive(matcher_t *matcher, match_entry_t *receive, const match_key_t *key);
void match_remove_receive(matcher_t *matcher, match_entry_t *receive);
/* The oldest receive for a message with that key, or NULL. */
match_entry_t *match_find_receive(const matcher_t *matcher, const match_key_t *key);

bool match_add_message(matcher_t *matcher, match_entry_t *message, const match_key_t *key);
void match_remove_message(matcher_t *matcher, match_entry_t *message);
/* The oldest message for a receive with that key, or NULL. */
match_entry_t *match_find_message(const matcher_t *matcher, const match_key_t *key);
/* The oldest message of that team, or NULL. */
match_entry_t *match_find_of_team(const matcher_t *matcher, uint64_t team_id);

#endif
