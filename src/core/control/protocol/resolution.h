/* A resolution is what an agreement proposes and decides: an ordered list of members, with the name
 * and the card of each newcomer at its end. It travels as the body of a fact. */
#ifndef CORE_CONTROL_PROTOCOL_RESOLUTION_H
#define CORE_CONTROL_PROTOCOL_RESOLUTION_H

#include "core/control/protocol/rank_set.h"
#include "utils/buffer.h"

/* The runs of consecutive ranks follow, and then the newcomers. */
typedef struct {
    int32_t size, run_count;
    int32_t first_newcomer, newcomer_count; /* their ranks are consecutive */
} resolution_t;

/* The card follows. */
typedef struct {
    uint64_t name, card_bytes;
} newcomer_entry_t;

/* Writes those of `ranks` that are in `chosen`, and then that many newcomers, each of which the
 * caller then adds. */
void resolution_write(buffer_t *out, const int *ranks, int count, rank_set_t chosen,
                      int first_newcomer, int newcomer_count);
void resolution_add_newcomer(buffer_t *out, uint64_t name, const void *card, size_t bytes);

bool resolution_is_valid(const void *data, size_t bytes, int end);

/* The caller frees these two. The first is NULL for lack of memory. */
int *resolution_ranks(const resolution_t *resolution);
rank_set_t resolution_set(const resolution_t *resolution);

/* With NULL, the first. */
const newcomer_entry_t *resolution_next_newcomer(const resolution_t *resolution,
                                                 const newcomer_entry_t *previous);

#endif
