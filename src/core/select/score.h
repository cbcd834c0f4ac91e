/* A team's score table: the libraries' offers, changed by the user's rules, best first. */
#ifndef CORE_SELECT_SCORE_H
#define CORE_SELECT_SCORE_H

#include "core/select/tune.h"

typedef struct {
    tutti_candidate_t candidate;
    int score;  /* after the rules; the offer's own breaks ties */
    short rule; /* the last that changed it, from 1; or 0 */
    unsigned char lib;
    bool is_plan; /* the algorithm is one of plan_algorithms, run over the library's transport */
    unsigned char radix;
    const char *name;
} score_entry_t;

enum { SCORE_SECTIONS = 2 * TUTTI_COLLECTIVE_COUNT };

typedef struct {
    score_entry_t *entries;
    int count, capacity;
    bool out_of_memory;
    int starts[SCORE_SECTIONS + 1]; /* of the entries of each collective and memory */
} score_table_t;

void score_add(score_table_t *table, const score_entry_t *entry);

/* Adds the entries of every plan on that link: each as a fallback at `transport->score`, and above
 * it where the cost model expects it to be the fastest. */
void score_add_plans(score_table_t *table, const tutti_transport_t *transport, int lib,
                     int team_size);

/* Applies the rules and sorts. False for lack of memory, now or earlier. */
bool score_finish(score_table_t *table, const tune_rules_t *rules, int team_size, int host_count);
void score_free(score_table_t *table);

static inline int score_section(tutti_collective_t collective, tutti_memory_t memory)
{
    return 2 * (int)collective + (memory == TUTTI_MEMORY_CUDA);
}

/* The best entry that can run the call, or NULL. */
static inline const score_entry_t *score_select(const score_table_t *table,
                                                const tutti_args_t *call)
{
    /* Each pair of a pairwise call settles its own transfer, whatever its memory. */
    int section = score_section(
        call->collective, call->collective >= TUTTI_ALLTOALLV ? TUTTI_MEMORY_HOST : call->memory);
    for (int i = table->starts[section]; i < table->starts[section + 1]; i++) {
        const tutti_candidate_t *candidate = &table->entries[i].candidate;
        if (call->bytes >= candidate->first_byte && call->bytes <= candidate->last_byte &&
            candidate->order >= call->order && (candidate->custom || call->op != TUTTI_CUSTOM) &&
            (!candidate->accepts || candidate->accepts(call)))
            return &table->entries[i];
    }
    return NULL;
}

#endif
