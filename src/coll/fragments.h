/* The fragmenter. Whatever pipelines a call cuts it here, so that every cut obeys the reduction
 * spec and comes out the same on all ranks. */
#ifndef COLL_FRAGMENTS_H
#define COLL_FRAGMENTS_H

#include "coll/reduction.h"
#include "utils/basics.h"

typedef struct {
    size_t count; /* at least 1 */
    size_t slice; /* elements of a block in each; the last may have fewer */
} fragments_t;

/* Cuts `length` elements into slices that take at most `max_bytes` on the wire, or one granule if
 * that is more. Where there are several, each takes a multiple of `alignment` bytes, which is 1 or
 * a multiple of the wire element's size. They are made as equal as that allows, because a short
 * last one would cost as many steps as a full one. */
static inline fragments_t fragments_cut(const reduction_spec_t *spec, size_t length,
                                        size_t max_bytes, size_t alignment)
{
    if (length * spec->wire.size <= max_bytes)
        return (fragments_t){1, length};
    size_t granule = round_up(max_size(alignment / spec->wire.size, 1), spec->granule);
    size_t longest = max_size(max_bytes / spec->wire.size / granule, 1) * granule;
    size_t slice =
        min_size(round_up(divide_up(length, divide_up(length, longest)), granule), length);
    return (fragments_t){divide_up(length, slice), slice};
}

/* For blocks of bytes whose lengths only sender and receiver know; `longest` is this rank's. All
 * slices of a block have `max_bytes` but its last, which has fewer, if need be none. So both ends
 * cut a block alike, and if they differ on its length, they differ on that of some slice. */
static inline fragments_t fragments_cut_pairwise(size_t longest, size_t max_bytes)
{
    return (fragments_t){longest / max_bytes + 1, min_size(longest, max_bytes)};
}

/* Whether a block of that length has a slice in this fragment of a pairwise cut. */
static inline bool fragments_reach(const fragments_t *fragments, size_t index, size_t length)
{
    return index * fragments->slice <= length;
}

#endif
