/* The addresses that a call's buffers cover. */
#ifndef CORE_REQUEST_EXTENTS_H
#define CORE_REQUEST_EXTENTS_H

#include "tutti_team_lib.h"
#include "utils/basics.h"

typedef struct {
    uintptr_t start, end;
} extent_t;

static inline bool extents_overlap(extent_t a, extent_t b)
{
    return a.start < b.end && b.start < a.end && a.start < a.end && b.start < b.end;
}

/* Blocks of one size count as one extent, and a buffer that this rank does not use has none. */
static inline int extent_count(const tutti_buffer_t *buffer, int team_size)
{
    if (!buffer->base)
        return 0;
    return buffer->counts ? team_size : 1;
}

static inline extent_t extent_at(const tutti_buffer_t *buffer, size_t element_size, int team_size,
                                 int index)
{
    uintptr_t start = (uintptr_t)buffer->base;
    size_t count = buffer->count * (buffer->per_rank ? (size_t)team_size : 1);
    if (buffer->counts) {
        start += buffer->offsets[index] * element_size;
        count = buffer->counts[index];
    }
    return (extent_t){start, start + count * element_size};
}

/* The least extent that holds them all. */
static inline extent_t extent_hull(const tutti_buffer_t *buffer, size_t element_size, int team_size)
{
    extent_t hull = {UINTPTR_MAX, 0};
    for (int index = 0; index < extent_count(buffer, team_size); index++) {
        extent_t one = extent_at(buffer, element_size, team_size, index);
        if (one.start < one.end)
            hull = (extent_t){min_size(hull.start, one.start), max_size(hull.end, one.end)};
    }
    return hull;
}

#endif
