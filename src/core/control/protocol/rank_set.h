/* Sets of ranks, as rising ranges that neither overlap nor touch. Most sets are nearly all of a
 * team or a few ranks, so they stay small in a job of any size. They travel as they are. */
#ifndef CORE_CONTROL_PROTOCOL_RANK_SET_H
#define CORE_CONTROL_PROTOCOL_RANK_SET_H

#include <stdbool.h>

#include "utils/basics.h"

typedef struct {
    int32_t first, end;
} rank_range_t;

/* Zeros are the empty set. One that is passed by value is only read, and may be a view of a
 * message. */
typedef struct {
    rank_range_t *ranges;
    int count;
} rank_set_t;

/* A view, which lasts to the end of the block. */
#define RANK_RANGE(first, end) ((rank_set_t){&(rank_range_t){first, end}, 1})
#define ONE_RANK(rank) RANK_RANGE(rank, (rank) + 1)

/* NOLINTBEGIN(bugprone-macro-parentheses): `rank` declares a variable */
#define FOR_EACH_RANK(rank, set)                                      \
    for (int rank##_range = 0, rank = rank_set_first(set); rank >= 0; \
         rank = rank_set_step(set, &rank##_range, rank))
/* NOLINTEND(bugprone-macro-parentheses) */

/* -1 if it is empty. */
static inline int rank_set_first(rank_set_t set)
{
    return set.count ? set.ranges[0].first : -1;
}

static inline int rank_set_step(rank_set_t set, int *range, int rank)
{
    if (rank + 1 < set.ranges[*range].end)
        return rank + 1;
    return ++*range < set.count ? set.ranges[*range].first : -1;
}

/* Above its last rank. */
static inline int rank_set_end(rank_set_t set)
{
    return set.count ? set.ranges[set.count - 1].end : 0;
}

static inline size_t rank_set_bytes(rank_set_t set)
{
    return (size_t)set.count * sizeof(rank_range_t);
}

bool rank_set_is_valid(rank_set_t set, int end);
bool rank_set_has(rank_set_t set, int rank);
int rank_set_size(rank_set_t set);
/* How many of its ranks are below that one, and the reverse. */
int rank_set_position(rank_set_t set, int rank);
int rank_set_at(rank_set_t set, int position);
/* How many ranks are in both. */
int rank_set_overlap(rank_set_t a, rank_set_t b);

static inline bool rank_set_covers(rank_set_t set, rank_set_t part)
{
    return rank_set_overlap(set, part) == rank_set_size(part);
}

/* The caller frees these two. */
rank_set_t rank_set_of(const int *ranks, int count);
rank_set_t rank_set_copy(rank_set_t set);

void rank_set_add(rank_set_t *set, rank_set_t more);
void rank_set_remove(rank_set_t *set, rank_set_t unwanted);
void rank_set_keep(rank_set_t *set, rank_set_t wanted);
void rank_set_free(rank_set_t *set);

#endif
