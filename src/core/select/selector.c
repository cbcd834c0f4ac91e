#include "core/select/selector.h"

#include <stdlib.h>

/* Costing every plan takes longer than all the rest of making a team, so the entries are kept. */
enum { CACHED_TABLES = 8 };

typedef struct {
    int lib, team_size;
    score_table_t table;
} cached_table_t;

typedef struct selector {
    tune_rules_t rules;
    cached_table_t plans[CACHED_TABLES];
} selector_t;

tutti_status_t selector_create(context_t *context)
{
    if (!(context->selector = calloc(1, sizeof(selector_t))))
        return error_no_memory();
    return tune_parse(&context->settings.values[SETTING_TUNE], &context->lib_names,
                      &context->selector->rules);
}

void selector_destroy(context_t *context)
{
    selector_t *selector = context->selector;
    if (!selector)
        return;
    for (int i = 0; i < CACHED_TABLES; i++)
        score_free(&selector->plans[i].table);
    free(selector->rules.list);
    free(selector);
}

const tune_rules_t *selector_rules(const context_t *context)
{
    return &context->selector->rules;
}

void selector_add_plans(context_t *context, score_table_t *table, int lib, int team_size)
{
    cached_table_t *cached =
        &context->selector->plans[hash_mix((uint64_t)lib, (uint64_t)team_size) % CACHED_TABLES];
    if (cached->lib != lib || cached->team_size != team_size || cached->table.out_of_memory) {
        score_free(&cached->table);
        score_add_plans(&cached->table, context->libs[lib].transport, lib, team_size);
        cached->lib = lib;
        cached->team_size = team_size;
    }
    table->out_of_memory |= cached->table.out_of_memory;
    for (int i = 0; i < cached->table.count; i++) {
        score_entry_t entry = cached->table.entries[i];
        score_add(table, &entry);
        entry.candidate.memory = TUTTI_MEMORY_CUDA;
        if (context->job.device_runs_plans &&
            !collective_traits[entry.candidate.collective].sizes_are_pairwise)
            score_add(table, &entry);
    }
}
