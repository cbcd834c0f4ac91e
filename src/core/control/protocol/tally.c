#include "core/control/protocol/tally.h"

#include <stdlib.h>
#include <string.h>

#include "core/control/protocol/allocation.h"

int tally_search(const tally_t *tally, const void *prefix, size_t bytes)
{
    int low = 0;
    for (int high = tally->count; low < high;) {
        int middle = (low + high) / 2;
        if (memcmp(tally->entries[middle]->answer, prefix, bytes) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const tally_t *tally, int index, const void *answer)
{
    return index < tally->count &&
           memcmp(tally->entries[index]->answer, answer, tally->answer_bytes) == 0;
}

static bool make_room(tally_t *tally)
{
    if (tally->count < tally->capacity)
        return true;
    int capacity = max_int(2 * tally->capacity, 4);
    tally_entry_t **entries = allocation_new((size_t)capacity * sizeof(tally_entry_t *));
    if (!entries)
        return false;
    for (int i = 0; i < tally->count; i++)
        entries[i] = tally->entries[i];
    free(tally->entries);
    tally->entries = entries;
    tally->capacity = capacity;
    return true;
}

void tally_add(tally_t *tally, const void *answer, rank_set_t ranks)
{
    if (!ranks.count)
        return;
    int index = tally_search(tally, answer, tally->answer_bytes);
    if (!is_at(tally, index, answer)) {
        tally_entry_t *entry =
            make_room(tally) ? allocation_new(sizeof(*entry) + tally->answer_bytes) : NULL;
        if (!entry)
            return;
        memcpy(entry->answer, answer, tally->answer_bytes);
        memmove(tally->entries + index + 1, tally->entries + index,
                (size_t)(tally->count++ - index) * sizeof(tally_entry_t *));
        tally->entries[index] = entry;
    }
    rank_set_add(&tally->entries[index]->ranks, ranks);
}

rank_set_t tally_ranks(const tally_t *tally, const void *answer)
{
    int index = tally_search(tally, answer, tally->answer_bytes);
    return is_at(tally, index, answer) ? tally->entries[index]->ranks : (rank_set_t){0};
}

void tally_clear(tally_t *tally)
{
    for (int i = 0; i < tally->count; i++) {
        rank_set_free(&tally->entries[i]->ranks);
        free(tally->entries[i]);
    }
    free(tally->entries);
    *tally = (tally_t){.answer_bytes = tally->answer_bytes};
}

/* An entry travels as its answer, the number of its ranges, and those. */
void tally_write(const tally_t *tally, buffer_t *out)
{
    for (int i = 0; i < tally->count; i++) {
        rank_set_t ranks = tally->entries[i]->ranks;
        allocation_append(out, tally->entries[i]->answer, tally->answer_bytes);
        allocation_append(out, &(uint64_t){(uint64_t)ranks.count}, sizeof(uint64_t));
        allocation_append(out, ranks.ranges, rank_set_bytes(ranks));
    }
}

void tally_read(tally_t *tally, const char *data, size_t bytes, int end)
{
    size_t head_bytes = tally->answer_bytes + sizeof(uint64_t);
    while (bytes >= head_bytes) {
        uint64_t count = *(const uint64_t *)(data + tally->answer_bytes);
        rank_set_t ranks = {(rank_range_t *)(data + head_bytes), (int)count};
        if (count > (bytes - head_bytes) / sizeof(rank_range_t) || !rank_set_is_valid(ranks, end))
            return;
        tally_add(tally, data, ranks);
        data += head_bytes + rank_set_bytes(ranks);
        bytes -= head_bytes + rank_set_bytes(ranks);
    }
}
