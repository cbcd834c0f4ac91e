/* Matching, against a search of all entries in the order of their arrival. */
#include "transport/match.h"
#include "unit.h"

enum { ENTRIES = 300, ROUNDS = 30000, MANY = 100000 };

typedef struct {
    match_entry_t entry;
    match_key_t key;
    enum { UNUSED, RECEIVE, MESSAGE } kind;
    unsigned arrival;
} item_t;

static item_t items[ENTRIES];
static size_t discarded;

static void count_discard(match_entry_t *message)
{
    (void)message;
    discarded++;
}

static match_entry_t *oldest_match(unsigned kind, const match_key_t *key, bool any_tag)
{
    item_t *oldest = NULL;
    for (item_t *item = items; item < items + ENTRIES; item++) {
        bool sources_match = item->key.source == key->source || key->source == TUTTI_ANY_RANK ||
                             item->key.source == TUTTI_ANY_RANK;
        if (item->kind == kind && item->key.team_id == key->team_id && sources_match &&
            (any_tag || item->key.tag == key->tag) && (!oldest || item->arrival < oldest->arrival))
            oldest = item;
    }
    return oldest ? &oldest->entry : NULL;
}

UNIT(match_finds_the_oldest_entry_whatever_was_added_and_removed)
{
    const uint64_t tags[] = {0, 1, 256, INT32_MAX, (uint64_t)1 << 32, (uint64_t)1 << 63 | 1};
    matcher_t matcher;
    match_init(&matcher);
    size_t messages = 0;
    for (unsigned round = 0; round < ROUNDS; round++) {
        uint64_t random = hash_mix(1, round);
        match_key_t named = {random % 3, tags[(random >> 8) % COUNT_OF(tags)],
                             (int)(random >> 16 & 3)};
        match_key_t wildcard = {named.team_id, named.tag, TUTTI_ANY_RANK};
        assert_ptr_equal(match_find_receive(&matcher, &named),
                         oldest_match(RECEIVE, &named, false));
        assert_ptr_equal(match_find_message(&matcher, &named),
                         oldest_match(MESSAGE, &named, false));
        assert_ptr_equal(match_find_message(&matcher, &wildcard),
                         oldest_match(MESSAGE, &wildcard, false));
        assert_ptr_equal(match_find_of_team(&matcher, named.team_id),
                         oldest_match(MESSAGE, &wildcard, true));

        /* The test starts with few entries, so that the matcher is often empty. */
        item_t *item = &items[(random >> 24) % (round < ROUNDS / 4 ? 6 : ENTRIES)];
        if (item->kind == RECEIVE) {
            match_remove_receive(&matcher, &item->entry);
            item->kind = UNUSED;
        } else if (item->kind == MESSAGE) {
            match_remove_message(&matcher, &item->entry);
            item->kind = UNUSED;
            messages--;
        } else if (random >> 63) {
            *item = (item_t){.key = named, .kind = MESSAGE, .arrival = round};
            match_add_message(&matcher, &item->entry, &item->key);
            messages++;
        } else {
            *item = (item_t){.key = random >> 61 ? named : wildcard, RECEIVE, round};
            match_add_receive(&matcher, &item->entry, &item->key);
        }
    }
    discarded = 0;
    match_destroy(&matcher, count_discard);
    assert_int_equal(discarded, messages);
}

/* The slots that a search for an absent key passes, on average. */
static double mean_search_length(const match_table_t *table)
{
    size_t passed = 0;
    size_t run = 0;
    for (size_t slot = 0; slot < table->size; slot++) {
        run = table->marks[slot] ? run + 1 : 0;
        passed += run;
    }
    return (double)passed / (double)table->size;
}

UNIT(match_searches_stay_short_among_100000_entries_of_any_pattern)
{
    const match_key_t strides[] = {{0, 0, 0},         {0, 1, 0}, {0, 256, 0}, {0, 1 << 14, 0},
                                   {0, 1UL << 32, 0}, {1, 0, 0}, {0, 0, 1},   {1, 1, 1}};
    match_entry_t *entries = calloc(MANY, sizeof(*entries));
    for (const match_key_t *stride = strides; stride < strides + COUNT_OF(strides); stride++) {
        matcher_t matcher;
        match_init(&matcher);
        for (int i = 0; i < MANY; i++)
            match_add_message(&matcher, &entries[i],
                              &(match_key_t){stride->team_id * (uint64_t)i,
                                             stride->tag * (uint64_t)i, stride->source * i});
        for (int scope = 0; scope < MATCH_SCOPES; scope++)
            assert_true(mean_search_length(&matcher.unexpected[scope]) < 2);
        match_destroy(&matcher, count_discard);
    }
    free(entries);
}
