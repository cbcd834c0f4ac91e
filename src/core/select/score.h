/* A team's score table: the libraries' candidates, changed by the user's rules, best first. */
#ifndef CORE_SELECT_SCORE_H
#define CORE_SELECT_SCORE_H

#include "coll/traits.h"
#include "core/select/tune.h"

typedef struct {
    tutti_candidate_t candidate;
    int score;  /* after the rules; the candidate's own breaks ties */
    short rule; /* the last that changed it, from 1; or 0 */
    unsigned char lib;
    bool is_plan; /* the algorithm is one of plan_algorithms, run over the library's transport */
    unsigned char radix;
    unsigned char small_slots; /* as in tutti_team_lib_t */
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

/* Equal for finished tables that choose alike. */
uint64_t score_hash(const score_table_t *table);

static inline int score_section(tutti_collective_t collective, tutti_memory_t memory)
{
    return 2 * (int)collective + (memory == TUTTI_MEMORY_CUDA);
}

/* The best entry that can run the call, or NULL. With `needs_slots`, only those count that can run
 * several calls at once. */
ALWAYS_INLINE const score_entry_t *score_select(const score_table_t *table,
                                                const tutti_args_t *args, bool needs_slots)
{
    /* Each pair of a pairwise call settles its own transfer, whatever its memory. */
    bool on_device = args->memory == TUTTI_MEMORY_CUDA && !traits_of(args)->sizes_are_pairwise;
    int section =
        score_section(args->collective, on_device ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST);
    const score_entry_t *end = table->entries + table->starts[section + 1];
    for (const score_entry_t *entry = table->entries + table->starts[section]; entry < end;
         entry++) {
        const tutti_candidate_t *candidate = &entry->candidate;
        if (args->bytes >= candidate->first_byte && args->bytes <= candidate->last_byte &&
            candidate->order >= args->order && (candidate->custom || args->op != TUTTI_CUSTOM) &&
            (!candidate->accepts || candidate->accepts(args)) &&
            (!needs_slots || entry->small_slots))
            return entry;
    }
    return NULL;
}

#endif
