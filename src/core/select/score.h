/* A team's score table: the libraries' candidates, changed by the user's rules, best first. */
#ifndef CORE_SELECT_SCORE_H
#define CORE_SELECT_SCORE_H

#include "coll/reduction.h"
#include "coll/spread.h"
#include "coll/traits.h"
#include "core/select/tune.h"

typedef struct {
    tutti_candidate_t candidate;
    int score;  /* after the rules; the candidate's own breaks ties */
    short rule; /* the last that changed it, from 1; or 0 */
    unsigned char lib;
    bool is_plan; /* the algorithm is one of plan_algorithms, run over the library's transport */
    bool is_launched;         /* by the library's launcher */
    bool pairs_with_launches; /* it is for host memory, and peers with CUDA memory use a launcher */
    bool on_executor;         /* it runs on CUDA memory through the executor; see tutti_task_t */
    unsigned char radix;
    unsigned char small_slots; /* as in tutti_team_lib_t */
    const char *name;
} score_entry_t;

enum { SCORE_SECTIONS = 2 * TUTTI_COLLECTIVE_COUNT };

typedef struct {
    score_entry_t *entries;
    int count, capacity;
    bool out_of_memory;
    /* A sub-team's calls are fragments. Rules have decided whether the whole call is compressed. */
    bool always_compresses;
    int starts[SCORE_SECTIONS + 1]; /* of the entries of each collective and memory */
} score_table_t;

void score_add(score_table_t *table, const score_entry_t *entry);

/* Adds the entries of every plan on that link: each as a fallback at `transport->score`, and above
 * it where the cost model expects it to be the fastest. */
void score_add_plans(score_table_t *table, const tutti_transport_t *transport, int lib,
                     spread_t spread);

/* Applies the rules and sorts. False for lack of memory, now or earlier. */
bool score_finish(score_table_t *table, const tune_rules_t *rules, int team_size, int host_count);
void score_free(score_table_t *table);

/* Equal for finished tables that choose alike. */
uint64_t score_hash(const score_table_t *table);

static inline int score_section(tutti_collective_t collective, tutti_memory_t memory)
{
    return 2 * (int)collective + (memory == TUTTI_MEMORY_CUDA);
}

/* ---- launchers.c ---- */

/* For a finished table, which it finishes again. A call without data, or whose sizes only pairs
 * know, keeps a launcher's entry only if that is meant to be chosen. */
void score_settle_launchers(score_table_t *table);
/* A bit for each library whose launcher some call would choose. */
unsigned score_launchers(const score_table_t *table);
/* Makes that launcher's entries fit no call. They stay in the table, since calls point to them. */
void score_withdraw_launcher(score_table_t *table, int lib);

static inline bool score_is_withdrawn(const score_entry_t *entry)
{
    return entry->candidate.first_byte > entry->candidate.last_byte;
}

/* ---- Choosing ---- */

ALWAYS_INLINE const score_entry_t *score_search(const score_table_t *table,
                                                const tutti_args_t *args, tutti_memory_t memory,
                                                bool needs_slots, bool compresses)
{
    int section = score_section(args->collective, memory);
    const score_entry_t *end = table->entries + table->starts[section + 1];
    for (const score_entry_t *entry = table->entries + table->starts[section]; entry < end;
         entry++) {
        const tutti_candidate_t *candidate = &entry->candidate;
        if (args->bytes >= candidate->first_byte && args->bytes <= candidate->last_byte &&
            candidate->compresses == compresses && candidate_keeps(candidate, args->order) &&
            (candidate->custom || args->op != TUTTI_CUSTOM) &&
            (!candidate->accepts || candidate->accepts(args)) &&
            (!needs_slots || entry->small_slots))
            return entry;
    }
    return NULL;
}

/* The best entry that can run the call, or NULL. With `needs_slots`, only those count that can run
 * several calls at once. */
ALWAYS_INLINE const score_entry_t *score_select(const score_table_t *table,
                                                const tutti_args_t *args, bool needs_slots)
{
    if (UNLIKELY(args->compression)) {
        /* Without one, as within a host or for a small call, the result is exact. */
        const score_entry_t *entry = score_search(table, args, args->memory, needs_slots, true);
        if (entry)
            return entry;
    }
    if (UNLIKELY(args->memory == TUTTI_MEMORY_CUDA)) {
        const collective_traits_t *traits = traits_of(args);
        /* A launcher matches a pair's messages in order, as the host does those of one tag. */
        bool is_ordered =
            !traits->point_to_point || (args->tag == 0 && args->root != TUTTI_ANY_RANK);
        const score_entry_t *entry =
            is_ordered ? score_search(table, args, TUTTI_MEMORY_CUDA, needs_slots, false) : NULL;
        /* Else each pair settles its own transfer, whatever its memory. */
        if (entry || !traits->sizes_are_pairwise)
            return entry;
    }
    return score_search(table, args, TUTTI_MEMORY_HOST, needs_slots, false);
}

#endif
