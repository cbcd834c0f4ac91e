/* The answers to a wave: each different answer, with the set of the ranks that gave it. Ranks
 * mostly answer alike, so a tally stays small as it is merged on its way up a tree. */
#ifndef CORE_CONTROL_PROTOCOL_TALLY_H
#define CORE_CONTROL_PROTOCOL_TALLY_H

#include "core/control/protocol/rank_set.h"
#include "utils/buffer.h"

typedef struct {
    rank_set_t ranks;
    uint64_t answer[];
} tally_entry_t;

/* With `answer_bytes`, a multiple of 8, and else zeros it is empty. Answers are compared as bytes,
 * and the entries are in that order. */
typedef struct {
    size_t answer_bytes;
    tally_entry_t **entries;
    int count, capacity;
} tally_t;

void tally_add(tally_t *tally, const void *answer, rank_set_t ranks);
/* The first entry whose answer does not come before those first bytes of one. */
int tally_search(const tally_t *tally, const void *prefix, size_t bytes);
/* A view of the ranks that gave that answer. */
rank_set_t tally_ranks(const tally_t *tally, const void *answer);
void tally_clear(tally_t *tally);

void tally_write(const tally_t *tally, buffer_t *out);
/* Adds what tally_write wrote, as far as it is well formed and of ranks below `end`. */
void tally_read(tally_t *tally, const char *data, size_t bytes, int end);

#endif
