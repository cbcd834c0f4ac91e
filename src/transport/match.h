/* Matches messages with receives, at a cost that does not depend on how many of either wait.
 *
 * A message matches a receive with the same team and tag whose source is the message's or
 * TUTTI_ANY_RANK. Among several matches the oldest wins, so a sender's messages keep their order.
 * The entries live inside the caller's structs, and adding one never fails. */
#ifndef TRANSPORT_MATCH_H
#define TRANSPORT_MATCH_H

#include "tutti.h"
#include "utils/hash_table.h"
#include "utils/list.h"

typedef struct {
    uint64_t team_id, tag;
    int source;
} match_key_t;

/* How much of a key the entries of one queue share. */
typedef enum { MATCH_SOURCE, MATCH_TAG, MATCH_TEAM, MATCH_SCOPES } match_scope_t;

/* A queue is a ring of entries in the order of their arrival. Its oldest is in a hash table. */
typedef struct {
    hash_link_t in_table; /* has the key 0 unless this is the oldest */
    list_t ring;
} match_link_t;

typedef struct {
    match_key_t key;
    uint64_t sequence;                /* of a receive: lower is older */
    match_link_t links[MATCH_SCOPES]; /* a receive uses only the first */
} match_entry_t;

/* All zeros is an empty one. */
typedef struct {
    hash_table_t posted, unexpected[MATCH_SCOPES];
    size_t wildcard_count; /* of the posted receives */
    uint64_t next_sequence;
} matcher_t;

void match_add_receive(matcher_t *matcher, match_entry_t *receive, const match_key_t *key);
void match_remove_receive(matcher_t *matcher, match_entry_t *receive);
/* The oldest receive for a message with that key, or NULL. */
match_entry_t *match_find_receive(const matcher_t *matcher, const match_key_t *key);

void match_add_message(matcher_t *matcher, match_entry_t *message, const match_key_t *key);
void match_remove_message(matcher_t *matcher, match_entry_t *message);
/* The oldest message for a receive with that key, or NULL. */
match_entry_t *match_find_message(const matcher_t *matcher, const match_key_t *key);
/* The oldest message of that team, or NULL. */
match_entry_t *match_find_of_team(const matcher_t *matcher, uint64_t team_id);

/* Hands each message that is left to `discard`, and frees the tables. */
void match_destroy(matcher_t *matcher, void (*discard)(match_entry_t *message));

#endif
