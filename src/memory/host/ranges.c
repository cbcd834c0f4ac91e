#include "memory/host/ranges.h"

#include <errno.h>
#include <stdlib.h>

#include "utils/assertion.h"

/* Each power of two has 16 classes, and sizes go up to 2^35 granules. */
enum { SUBCLASS_BITS = 4, CLASSES = 512 };

struct ranges {
    list_t all;
    uint64_t occupied[CLASSES / 64]; /* a bit for each class that has a range */
    list_t classes[CLASSES];         /* the range that was freed last comes first */
};

/* ---- Size classes ---- */

static unsigned class_of(uint64_t bytes)
{
    uint64_t granules = bytes / RANGE_GRANULE;
    unsigned shift = 63 - SUBCLASS_BITS - __builtin_clzll(granules | 1U << SUBCLASS_BITS);
    unsigned index = (shift << SUBCLASS_BITS) + (unsigned)(granules >> shift);
    ASSERT(index < CLASSES);
    return index;
}

/* The largest request that a free range can serve. A range is filed under this and not its size, so
 * that alignment never makes a search look at a second range of a class. */
static uint64_t capacity_of(const range_t *range)
{
    uint64_t padding = -range->offset % HUGE_PAGE;
    if (range->bytes >= padding + HUGE_PAGE)
        return range->bytes - padding;
    return min_size(range->bytes, HUGE_PAGE - RANGE_GRANULE);
}

static void add_to_class(ranges_t *ranges, range_t *range)
{
    unsigned index = class_of(capacity_of(range));
    range->is_free = true;
    list_append(ranges->classes[index].next, &range->in_class);
    ranges->occupied[index / 64] |= (uint64_t)1 << index % 64;
}

static void remove_from_class(ranges_t *ranges, range_t *range)
{
    ASSERT(range->is_free);
    unsigned index = class_of(capacity_of(range));
    range->is_free = false;
    list_remove(&range->in_class);
    if (list_empty(&ranges->classes[index]))
        ranges->occupied[index / 64] &= ~((uint64_t)1 << index % 64);
}

/* The first range of the lowest class from `index` on that has one, or NULL. */
static range_t *first_from(const ranges_t *ranges, unsigned index)
{
    for (; index < CLASSES; index = (index / 64 + 1) * 64) {
        uint64_t occupied = ranges->occupied[index / 64] >> index % 64;
        if (occupied)
            return LIST_FIRST(&ranges->classes[index + __builtin_ctzll(occupied)], range_t,
                              in_class);
    }
    return NULL;
}

/* A range of the request's own class may be too small. Any of a higher class fits. */
static range_t *find_fit(const ranges_t *ranges, uint64_t bytes)
{
    range_t *range = first_from(ranges, class_of(bytes));
    if (range && capacity_of(range) < bytes)
        return first_from(ranges, class_of(bytes) + 1);
    return range;
}

/* ---- Splitting and merging ---- */

/* Makes `rest` a free range, before `successor` in the window. */
static void add_rest(ranges_t *ranges, range_t *rest, uint64_t offset, uint64_t bytes,
                     list_t *successor)
{
    rest->offset = offset;
    rest->bytes = bytes;
    list_append(successor, &rest->neighbours);
    add_to_class(ranges, rest);
}

int ranges_take(ranges_t *ranges, uint64_t bytes, range_t **taken)
{
    ASSERT(bytes > 0 && bytes % RANGE_GRANULE == 0);
    range_t *range = find_fit(ranges, bytes);
    if (!range)
        return ENOSPC;
    uint64_t head_bytes = bytes >= HUGE_PAGE ? -range->offset % HUGE_PAGE : 0;
    ASSERT(head_bytes + bytes <= range->bytes);
    uint64_t tail_bytes = range->bytes - head_bytes - bytes;
    range_t *head = head_bytes ? malloc(sizeof(*head)) : NULL;
    range_t *tail = tail_bytes ? malloc(sizeof(*tail)) : NULL;
    if ((head_bytes && !head) || (tail_bytes && !tail)) {
        free(head);
        free(tail);
        return ENOMEM;
    }
    remove_from_class(ranges, range);
    if (head)
        add_rest(ranges, head, range->offset, head_bytes, &range->neighbours);
    range->offset += head_bytes;
    range->bytes = bytes;
    if (tail)
        add_rest(ranges, tail, range->offset + bytes, tail_bytes, range->neighbours.next);
    *taken = range;
    return 0;
}

static void merge_if_free(ranges_t *ranges, range_t *range, list_t *link)
{
    if (link == &ranges->all)
        return;
    range_t *neighbour = CONTAINER_OF(link, range_t, neighbours);
    if (!neighbour->is_free)
        return;
    ASSERT(neighbour->offset + neighbour->bytes == range->offset ||
           range->offset + range->bytes == neighbour->offset);
    remove_from_class(ranges, neighbour);
    range->offset = min_size(range->offset, neighbour->offset);
    range->bytes += neighbour->bytes;
    list_remove(&neighbour->neighbours);
    free(neighbour);
}

void ranges_give_back(ranges_t *ranges, range_t *range)
{
    ASSERT(!range->is_free);
    merge_if_free(ranges, range, range->neighbours.previous);
    merge_if_free(ranges, range, range->neighbours.next);
    add_to_class(ranges, range);
}

ranges_t *ranges_create(uint64_t offset, uint64_t bytes)
{
    ranges_t *ranges = calloc(1, sizeof(*ranges));
    range_t *whole = malloc(sizeof(*whole));
    if (!ranges || !whole) {
        free(ranges);
        free(whole);
        return NULL;
    }
    list_init(&ranges->all);
    for (unsigned index = 0; index < CLASSES; index++)
        list_init(&ranges->classes[index]);
    add_rest(ranges, whole, offset, bytes, &ranges->all);
    return ranges;
}

void ranges_destroy(ranges_t *ranges)
{
    LIST_FOR_EACH (range, &ranges->all, range_t, neighbours)
        free(range);
    free(ranges);
}
