#include "core/control/protocol/rank_set.h"

#include <stdlib.h>
#include <string.h>

#include "core/control/protocol/allocation.h"

bool rank_set_is_valid(rank_set_t set, int end)
{
    int32_t previous_end = -1;
    for (int i = 0; i < set.count; i++) {
        if (set.ranges[i].first <= previous_end || set.ranges[i].end <= set.ranges[i].first)
            return false;
        previous_end = set.ranges[i].end;
    }
    return previous_end <= end;
}

bool rank_set_has(rank_set_t set, int rank)
{
    int low = 0;
    for (int high = set.count; low < high;) {
        int middle = (low + high) / 2;
        if (set.ranges[middle].end <= rank)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set.count && set.ranges[low].first <= rank;
}

int rank_set_size(rank_set_t set)
{
    return rank_set_position(set, INT32_MAX);
}

int rank_set_position(rank_set_t set, int rank)
{
    int position = 0;
    for (int i = 0; i < set.count && set.ranges[i].first < rank; i++)
        position += min_int(set.ranges[i].end, rank) - set.ranges[i].first;
    return position;
}

int rank_set_at(rank_set_t set, int position)
{
    for (int i = 0; i < set.count; i++) {
        int length = set.ranges[i].end - set.ranges[i].first;
        if (position < length)
            return set.ranges[i].first + position;
        position -= length;
    }
    return -1;
}

int rank_set_overlap(rank_set_t a, rank_set_t b)
{
    int overlap = 0;
    for (int i = 0, j = 0; i < a.count && j < b.count;) {
        int end = min_int(a.ranges[i].end, b.ranges[j].end);
        overlap += max_int(end - max_int(a.ranges[i].first, b.ranges[j].first), 0);
        i += a.ranges[i].end == end;
        j += b.ranges[j].end == end;
    }
    return overlap;
}

/* ---- Making sets ---- */

/* The set has room for one more range, and none that begins later. */
static void append_range(rank_set_t *set, int first, int end)
{
    if (set->count && set->ranges[set->count - 1].end >= first)
        set->ranges[set->count - 1].end = max_int(set->ranges[set->count - 1].end, end);
    else
        set->ranges[set->count++] = (rank_range_t){first, end};
}

static int compare_ranges(const void *a, const void *b)
{
    return ((const rank_range_t *)a)->first - ((const rank_range_t *)b)->first;
}

rank_set_t rank_set_of(const int *ranks, int count)
{
    int runs = 0;
    for (int i = 0; i < count; i++)
        runs += i == 0 || ranks[i] != ranks[i - 1] + 1;
    rank_set_t set = {runs ? allocation_new((size_t)runs * sizeof(rank_range_t)) : NULL, 0};
    if (!set.ranges)
        return set;
    for (int i = 0, run = -1; i < count; i++) {
        if (i == 0 || ranks[i] != ranks[i - 1] + 1)
            set.ranges[++run].first = ranks[i];
        set.ranges[run].end = ranks[i] + 1;
    }
    qsort(set.ranges, (size_t)runs, sizeof(rank_range_t), compare_ranges);
    for (int run = 0; run < runs; run++)
        append_range(&set, set.ranges[run].first, set.ranges[run].end);
    return set;
}

rank_set_t rank_set_copy(rank_set_t set)
{
    rank_range_t *ranges = set.count ? allocation_new(rank_set_bytes(set)) : NULL;
    if (!ranges)
        return (rank_set_t){0};
    return (rank_set_t){memcpy(ranges, set.ranges, rank_set_bytes(set)), set.count};
}

/* The ranks at which a set begins or ends to hold, in order. */
static int edge_of(rank_set_t set, int edge)
{
    if (edge == 2 * set.count)
        return INT32_MAX;
    return edge % 2 ? set.ranges[edge / 2].end : set.ranges[edge / 2].first;
}

enum { IN_OWN = 1 << 1, IN_OTHER = 1 << 2, IN_BOTH = 1 << 3 };

/* `kept` says which ranks the result has. */
static void combine(rank_set_t *own, rank_set_t other, unsigned kept)
{
    rank_set_t result = {allocation_new(rank_set_bytes(*own) + rank_set_bytes(other)), 0};
    for (int i = 0, j = 0, first = 0; result.ranges && first < INT32_MAX;) {
        int end = min_int(edge_of(*own, i), edge_of(other, j));
        if (first < end && kept >> (i % 2 + 2 * (j % 2)) & 1)
            append_range(&result, first, end);
        first = end;
        i += edge_of(*own, i) == end;
        j += edge_of(other, j) == end;
    }
    free(own->ranges);
    *own = result;
}

void rank_set_add(rank_set_t *set, rank_set_t more)
{
    if (more.count)
        combine(set, more, IN_OWN | IN_OTHER | IN_BOTH);
}

void rank_set_remove(rank_set_t *set, rank_set_t unwanted)
{
    if (set->count && unwanted.count)
        combine(set, unwanted, IN_OWN);
}

void rank_set_keep(rank_set_t *set, rank_set_t wanted)
{
    if (set->count)
        combine(set, wanted, IN_BOTH);
}

void rank_set_free(rank_set_t *set)
{
    free(set->ranges);
    *set = (rank_set_t){0};
}
