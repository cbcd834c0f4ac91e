#include "core/select/selector.h"

#include <stdlib.h>
#include <string.h>

#include "coll/placement.h"

/* Costing every plan takes longer than all the rest of making a team, so the entries are kept. */
enum { CACHED_TABLES = 8 };

typedef struct {
    int lib;
    spread_t spread;
    score_table_t table;
} cached_table_t;

typedef struct selector {
    tune_rules_t rules;
    network_t network;
    cached_table_t plans[CACHED_TABLES];
} selector_t;

tutti_status_t selector_create(context_t *context)
{
    if (!(context->selector = calloc(1, sizeof(selector_t))))
        return error_no_memory();
    tutti_status_t status = network_init(&context->selector->network, &context->settings);
    if (status != TUTTI_OK)
        return status;
    return tune_parse(&context->settings.values[SETTING_TUNE], &context->lib_names,
                      &context->selector->rules);
}

void selector_forget_plans(context_t *context)
{
    for (int i = 0; i < CACHED_TABLES; i++) {
        score_free(&context->selector->plans[i].table);
        context->selector->plans[i].spread.ranks = 0;
    }
}

void selector_destroy(context_t *context)
{
    selector_t *selector = context->selector;
    if (!selector)
        return;
    selector_forget_plans(context);
    free(selector->rules.list);
    free(selector);
}

const tune_rules_t *selector_rules(const context_t *context)
{
    return &context->selector->rules;
}

network_t *selector_network(const context_t *context)
{
    return &context->selector->network;
}

void selector_add_plans(context_t *context, score_table_t *table, int lib, spread_t spread)
{
    uint64_t hash =
        hash_mix(hash_mix((uint64_t)lib, (uint64_t)spread.ranks), (uint64_t)spread.runs);
    cached_table_t *cached = &context->selector->plans[hash % CACHED_TABLES];
    if (cached->lib != lib || memcmp(&cached->spread, &spread, sizeof(spread)) != 0 ||
        cached->table.out_of_memory) {
        score_free(&cached->table);
        score_add_plans(&cached->table, context->libs[lib].transport, lib, spread);
        cached->lib = lib;
        cached->spread = spread;
    }
    table->out_of_memory |= cached->table.out_of_memory;
    for (int i = 0; i < cached->table.count; i++)
        score_add(table, &cached->table.entries[i]);
}

void selector_keep_small_calls_exact(score_table_t *table, const tutti_group_t *group, int hosts)
{
    size_t first_byte = compression_first_byte(group, hosts);
    for (int i = 0; i < table->count; i++) {
        tutti_candidate_t *candidate = &table->entries[i].candidate;
        if (candidate->compresses)
            candidate->first_byte = max_size(candidate->first_byte, first_byte);
    }
}

/* ---- CUDA memory ---- */

/* A barrier has no memory. Within a host, the stream table's own algorithms serve every call. Each
 * rank of a pairwise call may have either memory, and without a stream table only plans take both
 * alike. */
static bool suits(const score_entry_t *entry, const tutti_team_lib_t *device_lib,
                  const tutti_group_t *group)
{
    if (entry->on_executor)
        return device_lib && entry->candidate.collective != TUTTI_BARRIER &&
               !(device_lib->streams && group->one_host);
    return entry->is_plan || !device_lib || device_lib->streams ||
           !collective_traits[entry->candidate.collective].sizes_are_pairwise;
}

/* The stream table runs a team's calls one at a time. Over a network that reaches CUDA memory, its
 * own algorithm moves blocks without the host. */
static void rank_under_streams(score_entry_t *entry, const tutti_job_t *job)
{
    const collective_traits_t *traits = &collective_traits[entry->candidate.collective];
    bool goes_directly = job->has_direct && !traits->reduces && !traits->is_vector;
    entry->small_slots = 0;
    entry->score = min_int(max_int(entry->score, PLACEMENT_LAST_RESORT + 1), PLACEMENT_GOOD - 1);
    if (goes_directly)
        entry->score = PLACEMENT_IF_FORCED;
}

void selector_suit_device(score_table_t *table, const tutti_team_lib_t *device_lib,
                          const tutti_group_t *group)
{
    for (int i = 0, count = table->count; device_lib && i < count; i++) {
        score_entry_t plan = table->entries[i];
        plan.candidate.memory = TUTTI_MEMORY_CUDA;
        plan.on_executor = true;
        if (plan.is_plan && !collective_traits[plan.candidate.collective].sizes_are_pairwise &&
            suits(&plan, device_lib, group))
            score_add(table, &plan);
    }
    int kept = 0;
    for (int i = 0; i < table->count; i++) {
        score_entry_t entry = table->entries[i];
        if (!suits(&entry, device_lib, group))
            continue;
        if (entry.on_executor && device_lib && device_lib->streams)
            rank_under_streams(&entry, group->job);
        table->entries[kept++] = entry;
    }
    table->count = kept;
}
