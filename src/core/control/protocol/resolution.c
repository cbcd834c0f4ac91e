#include "core/control/protocol/resolution.h"

#include <stdlib.h>

#include "core/control/protocol/allocation.h"

static const rank_range_t *runs_of(const resolution_t *resolution)
{
    return (const rank_range_t *)(resolution + 1);
}

static void add_run(buffer_t *out, resolution_t *head, rank_range_t run)
{
    if (run.first == run.end)
        return;
    allocation_append(out, &run, sizeof(run));
    head->size += run.end - run.first;
    head->run_count++;
}

void resolution_write(buffer_t *out, const int *ranks, int count, rank_set_t chosen,
                      int first_newcomer, int newcomer_count)
{
    resolution_t head = {.first_newcomer = first_newcomer, .newcomer_count = newcomer_count};
    size_t begun = out->bytes;
    allocation_append(out, &head, sizeof(head));
    rank_range_t run = {0};
    for (int i = 0; i < count; i++) {
        if (!rank_set_has(chosen, ranks[i]))
            continue;
        if (ranks[i] != run.end) {
            add_run(out, &head, run);
            run.first = ranks[i];
        }
        run.end = ranks[i] + 1;
    }
    add_run(out, &head, run);
    add_run(out, &head, (rank_range_t){first_newcomer, first_newcomer + newcomer_count});
    if (!out->failed)
        *(resolution_t *)(out->data + begun) = head;
}

void resolution_add_newcomer(buffer_t *out, uint64_t name, const void *card, size_t bytes)
{
    allocation_append(out, &(newcomer_entry_t){name, bytes}, sizeof(newcomer_entry_t));
    allocation_append(out, card, bytes);
}

const newcomer_entry_t *resolution_next_newcomer(const resolution_t *resolution,
                                                 const newcomer_entry_t *previous)
{
    if (!previous)
        return (const newcomer_entry_t *)(runs_of(resolution) + resolution->run_count);
    return (const newcomer_entry_t *)((const char *)(previous + 1) +
                                      round_up(previous->card_bytes, 8));
}

bool resolution_is_valid(const void *data, size_t bytes, int end)
{
    const resolution_t *resolution = data;
    if (bytes < sizeof(*resolution) || bytes % 8 || resolution->run_count < 0 ||
        (size_t)resolution->run_count > (bytes - sizeof(*resolution)) / sizeof(rank_range_t) ||
        resolution->size > end || resolution->first_newcomer < 0 ||
        resolution->newcomer_count < 0 || resolution->newcomer_count > resolution->size ||
        resolution->first_newcomer > end - resolution->newcomer_count)
        return false;
    int64_t size = 0;
    for (int i = 0; i < resolution->run_count; i++) {
        rank_range_t run = runs_of(resolution)[i];
        if (!rank_set_is_valid((rank_set_t){&run, 1}, end))
            return false;
        size += run.end - run.first;
    }
    const newcomer_entry_t *entry = NULL;
    for (int i = 0; i < resolution->newcomer_count; i++) {
        entry = resolution_next_newcomer(resolution, entry);
        size_t left = bytes - (size_t)((const char *)entry - (const char *)data);
        if (left < sizeof(*entry) || entry->card_bytes > left - sizeof(*entry))
            return false;
    }
    return size == resolution->size;
}

int *resolution_ranks(const resolution_t *resolution)
{
    int *ranks = allocation_new((size_t)resolution->size * sizeof(int));
    for (int i = 0, count = 0; ranks && i < resolution->run_count; i++)
        for (int rank = runs_of(resolution)[i].first; rank < runs_of(resolution)[i].end; rank++)
            ranks[count++] = rank;
    return ranks;
}

rank_set_t resolution_set(const resolution_t *resolution)
{
    int *ranks = resolution_ranks(resolution);
    rank_set_t set = rank_set_of(ranks, ranks ? resolution->size : 0);
    free(ranks);
    return set;
}
