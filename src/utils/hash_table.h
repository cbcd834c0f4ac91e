/* A hash table whose links live inside its items, keyed by 64 well-mixed bits. It grows with its
 * items, and adding never fails: without memory for more buckets, the chains only get longer. A
 * table of all zeros is empty. Several items may have one key, and come back in no particular
 * order. */
#ifndef UTILS_HASH_TABLE_H
#define UTILS_HASH_TABLE_H

#include "utils/basics.h"

typedef struct hash_link {
    struct hash_link *next;
    uint64_t key;
} hash_link_t;

typedef struct {
    hash_link_t **buckets; /* NULL while `first` is the only one */
    hash_link_t *first;
    size_t mask, count;
} hash_table_t;

void hash_table_add(hash_table_t *table, hash_link_t *link, uint64_t key);
/* The link must be in the table. */
void hash_table_remove(hash_table_t *table, hash_link_t *link);
/* Frees the buckets, and no item. */
void hash_table_free(hash_table_t *table);

/* The first link with that key from `link` on along its chain, or NULL. */
static inline hash_link_t *hash_chain_find(hash_link_t *link, uint64_t key)
{
    while (link && link->key != key)
        link = link->next;
    return link;
}

static inline hash_link_t *hash_table_find(const hash_table_t *table, uint64_t key)
{
    return hash_chain_find(table->buckets ? table->buckets[key & table->mask] : table->first, key);
}

#endif
