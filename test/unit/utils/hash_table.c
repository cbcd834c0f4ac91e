#include "utils/hash_table.h"

#include "unit.h"

enum { ITEMS = 5000 };

static size_t count_with_key(const hash_table_t *table, uint64_t key)
{
    size_t count = 0;
    for (hash_link_t *link = hash_table_find(table, key); link;
         link = hash_chain_find(link->next, key))
        count++;
    return count;
}

UNIT(a_hash_table_finds_what_was_added_until_it_is_removed)
{
    static hash_link_t links[ITEMS];
    hash_table_t table = {0};
    assert_null(hash_table_find(&table, 0));
    for (size_t i = 0; i < ITEMS; i++) {
        hash_table_add(&table, &links[i], hash_mix(0, i));
        assert_ptr_equal(hash_table_find(&table, hash_mix(0, i / 2)), &links[i / 2]);
        assert_null(hash_table_find(&table, hash_mix(0, i + 1)));
    }
    for (size_t i = 0; i < ITEMS; i += 3)
        hash_table_remove(&table, &links[i]);
    for (size_t i = 0; i < ITEMS; i++)
        assert_ptr_equal(hash_table_find(&table, hash_mix(0, i)), i % 3 ? &links[i] : NULL);
    assert_int_equal(table.count, ITEMS - divide_up(ITEMS, 3));
    hash_table_free(&table);
    assert_null(hash_table_find(&table, hash_mix(0, 1)));
}

UNIT(items_of_a_hash_table_may_share_a_key_or_a_bucket)
{
    hash_link_t links[30];
    hash_table_t table = {0};
    for (size_t i = 0; i < COUNT_OF(links); i++)
        hash_table_add(&table, &links[i], (uint64_t)(i % 3) << 40);
    hash_table_remove(&table, &links[13]);
    assert_int_equal(count_with_key(&table, 0), 10);
    assert_int_equal(count_with_key(&table, (uint64_t)1 << 40), 9);
    assert_int_equal(count_with_key(&table, (uint64_t)3 << 40), 0);
    hash_table_free(&table);
}

UNIT(a_hash_table_has_no_buckets_for_a_few_items_and_short_chains_for_many)
{
    static hash_link_t links[ITEMS];
    hash_table_t table = {0};
    for (size_t i = 0; i < ITEMS; i++) {
        hash_table_add(&table, &links[i], hash_mix(1, i));
        assert_true(i >= 4 || !table.buckets);
    }
    for (size_t i = 0; i < ITEMS; i++) {
        int behind = 0;
        for (const hash_link_t *link = links[i].next; link; link = link->next)
            behind++;
        assert_in_range(behind, 0, 10);
    }
    hash_table_free(&table);
}
