/* The allocator of a window's offsets, against a map of its pages. */
#include <errno.h>

#include "memory/host/ranges.h"
#include "unit.h"

#define START (64 * MIB)
#define BYTES (64 * MIB)
enum { PAGES = BYTES / RANGE_GRANULE, HUGE_PAGES = HUGE_PAGE / RANGE_GRANULE, SLOTS = 200 };

static bool taken[PAGES];

static void mark(const range_t *range, bool is_taken)
{
    assert_true(range->offset >= START && range->offset + range->bytes <= START + BYTES);
    bool *first = &taken[(range->offset - START) / RANGE_GRANULE];
    size_t pages = range->bytes / RANGE_GRANULE;
    assert_null(memchr(first, is_taken, pages));
    memset(first, is_taken, pages);
}

static bool has_room(size_t pages)
{
    size_t run = 0;
    for (size_t page = 0; page < PAGES && run < pages; page++) {
        bool may_start = pages < HUGE_PAGES || page % HUGE_PAGES == 0;
        run = taken[page] || (run == 0 && !may_start) ? 0 : run + 1;
    }
    return run == pages;
}

UNIT(ranges_never_overlap_refuse_only_when_nearly_full_and_merge_again)
{
    ranges_t *ranges = ranges_create(START, BYTES);
    range_t *slots[SLOTS] = {0};
    size_t refusals = 0;
    for (unsigned round = 0; round < 20000; round++) {
        uint64_t random = hash_mix(4, round);
        range_t **slot = &slots[random % SLOTS];
        size_t pages = 1 + (random >> 16) % ((size_t)1 << (random >> 48) % 13);
        if (*slot) {
            mark(*slot, false);
            ranges_give_back(ranges, *slot);
            *slot = NULL;
        } else if (ranges_take(ranges, pages * RANGE_GRANULE, slot) == 0) {
            assert_int_equal((*slot)->bytes, pages * RANGE_GRANULE);
            assert_int_equal((*slot)->offset % (pages < HUGE_PAGES ? RANGE_GRANULE : HUGE_PAGE), 0);
            mark(*slot, true);
        } else {
            assert_false(has_room(pages + pages / 16)); /* the width of a size class */
            refusals++;
        }
    }
    assert_true(refusals > 0);
    for (int i = 0; i < SLOTS; i++)
        if (slots[i])
            ranges_give_back(ranges, slots[i]);
    assert_int_equal(ranges_take(ranges, BYTES, &slots[0]), 0);
    assert_int_equal(ranges_take(ranges, RANGE_GRANULE, &slots[1]), ENOSPC);
    ranges_destroy(ranges);
}

UNIT(ranges_fill_a_hole_of_the_right_size_before_they_take_new_space)
{
    const size_t sizes[] = {RANGE_GRANULE, 101 * RANGE_GRANULE, HUGE_PAGE, 5 * MIB + RANGE_GRANULE};
    ranges_t *ranges = ranges_create(START, BYTES);
    range_t *holes[COUNT_OF(sizes)];
    uint64_t offsets[COUNT_OF(sizes)];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        range_t *fence;
        assert_int_equal(ranges_take(ranges, sizes[i], &holes[i]), 0);
        assert_int_equal(ranges_take(ranges, sizes[i], &fence), 0);
        offsets[i] = holes[i]->offset;
    }
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        ranges_give_back(ranges, holes[i]);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_int_equal(ranges_take(ranges, sizes[i], &holes[i]), 0);
        assert_true(holes[i]->offset <= offsets[COUNT_OF(sizes) - 1]);
    }
    ranges_destroy(ranges);
}
