/* Hands out ranges of offsets from one window of the heap's file, and merges free neighbours.
 *
 * Free ranges are kept in lists by size class, with a bitmap of the lists that are not empty (a
 * two-level segregated fit). Taking a range and giving one back therefore cost the same however
 * many there are. A request gets a range from the smallest class that is sure to fit it, so holes
 * are used before the untouched end of the window. */
#ifndef MEMORY_HOST_RANGES_H
#define MEMORY_HOST_RANGES_H

#include "utils/list.h"

/* Sizes are multiples of this. */
#define RANGE_GRANULE (4 * KIB)
/* A range of at least this size starts at a multiple of it. */
#define HUGE_PAGE (2 * MIB)

typedef struct {
    uint64_t offset, bytes;
    /* The rest is private. */
    list_t neighbours; /* all ranges of the window, by offset */
    list_t in_class;
    bool is_free;
} range_t;

typedef struct ranges ranges_t;

/* NULL if there is no memory. */
ranges_t *ranges_create(uint64_t offset, uint64_t bytes);
void ranges_destroy(ranges_t *ranges);

/* Returns 0, ENOSPC if no free range fits, or ENOMEM. */
int ranges_take(ranges_t *ranges, uint64_t bytes, range_t **taken);
void ranges_give_back(ranges_t *ranges, range_t *range);

#endif
