#include "utils/hash_table.h"

#include <stdlib.h>

#include "utils/assertion.h"

enum { FIRST_BUCKETS = 16, ITEMS_WITHOUT_BUCKETS = 4 };

static hash_link_t **bucket_of(hash_table_t *table, uint64_t key)
{
    return table->buckets ? &table->buckets[key & table->mask] : &table->first;
}

static void push(hash_link_t **bucket, hash_link_t *link)
{
    link->next = *bucket;
    *bucket = link;
}

static void grow(hash_table_t *table)
{
    size_t size = table->buckets ? 2 * (table->mask + 1) : FIRST_BUCKETS;
    hash_link_t **buckets = calloc(size, sizeof(hash_link_t *));
    if (!buckets)
        return;
    for (size_t old = 0; old <= table->mask; old++)
        for (hash_link_t *link = *bucket_of(table, old), *next; link; link = next) {
            next = link->next;
            push(&buckets[link->key & (size - 1)], link);
        }
    free(table->buckets);
    *table = (hash_table_t){.buckets = buckets, .mask = size - 1, .count = table->count};
}

void hash_table_add(hash_table_t *table, hash_link_t *link, uint64_t key)
{
    if (table->count >= max_size(table->mask + 1, ITEMS_WITHOUT_BUCKETS))
        grow(table);
    link->key = key;
    push(bucket_of(table, key), link);
    table->count++;
}

void hash_table_remove(hash_table_t *table, hash_link_t *link)
{
    hash_link_t **at = bucket_of(table, link->key);
    for (; *at != link; at = &(*at)->next)
        ASSERT(*at);
    *at = link->next;
    table->count--;
}

void hash_table_free(hash_table_t *table)
{
    free(table->buckets);
    *table = (hash_table_t){0};
}
