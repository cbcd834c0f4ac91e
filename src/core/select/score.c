#include "core/select/score.h"

#include <stdlib.h>

#include "coll/placement.h"
#include "plan/hierarchy.h"
#include "utils/text.h"

enum { WINNER_BONUS = 9 };

void score_add(score_table_t *table, const score_entry_t *entry)
{
    score_entry_t copy = *entry; /* it may lie in the table */
    if (table->count == table->capacity) {
        score_entry_t *entries =
            realloc(table->entries, (size_t)(2 * table->capacity + 64) * sizeof(*entries));
        if (!entries) {
            table->out_of_memory = true;
            return;
        }
        table->entries = entries;
        table->capacity = 2 * table->capacity + 64;
    }
    table->entries[table->count++] = copy;
}

/* ---- Plans ---- */

static void set_orders(score_entry_t *entry, int team_size)
{
    const plan_algorithm_t *algorithm = &plan_algorithms[entry->candidate.algorithm];
    entry->candidate.order = TUTTI_ORDER_SERIAL;
    while (!plan_algorithm_keeps(algorithm, entry->candidate.order, team_size, entry->radix))
        entry->candidate.order--;
    entry->candidate.keeps_tree =
        plan_algorithm_keeps(algorithm, TUTTI_ORDER_TREE, team_size, entry->radix);
}

static score_entry_t entry_for(score_entry_t entry, const cost_menu_t *menu,
                               const cost_entry_t *plan)
{
    entry.name = plan->algorithm->name;
    entry.candidate.algorithm = (int)(plan->algorithm - plan_algorithms);
    entry.candidate.compresses = plan->algorithm->purpose == PLAN_FOR_COMPRESSION;
    entry.radix = (unsigned char)plan->cost.radix;
    set_orders(&entry, menu->size);
    return entry;
}

/* The winner of a looser order may keep a reproducible one too, and yet not be the best for it. */
static score_entry_t winner_for(score_entry_t entry, tutti_order_t order)
{
    if (order < TUTTI_ORDER_SERIAL && entry.candidate.order == TUTTI_ORDER_SERIAL)
        entry.candidate.order = TUTTI_ORDER_RANKS;
    entry.candidate.keeps_tree = order == TUTTI_ORDER_TREE;
    entry.candidate.score = entry.score += WINNER_BONUS - (int)order;
    return entry;
}

static void add_winners(score_table_t *table, const cost_menu_t *menu, const score_entry_t *base,
                        tutti_order_t order, const tutti_link_t *link, spread_t spread)
{
    const cost_entry_t *previous = NULL;
    for (size_t bytes = COST_FIRST_STEP; bytes <= COST_LAST_STEP && !table->out_of_memory;
         bytes *= 2) {
        const cost_entry_t *best = order_is_reproducible(order)
                                       ? hierarchy_choose_in_order(menu, order, link, spread, bytes)
                                       : cost_choose(menu, order, link, bytes);
        if (best == previous)
            continue;
        score_entry_t entry = winner_for(entry_for(*base, menu, best), order);
        if (previous) {
            entry.candidate.first_byte = cost_step_start(bytes);
            table->entries[table->count - 1].candidate.last_byte = entry.candidate.first_byte - 1;
        }
        score_add(table, &entry);
        previous = best;
    }
}

static void add_collective(score_table_t *table, const tutti_transport_t *transport,
                           score_entry_t base, spread_t spread)
{
    cost_menu_t menu;
    tutti_collective_t collective = base.candidate.collective;
    if (!cost_menu_fill(&menu, collective, spread.ranks)) {
        table->out_of_memory = true;
        return;
    }
    /* Ranks that share a host add their values exactly first, which takes the hierarchy. */
    bool may_compress = spread.hosts > 1 && spread.hosts == spread.ranks;
    for (const cost_entry_t *entry = menu.entries; entry < menu.entries + menu.count; entry++) {
        score_entry_t fallback = entry_for(base, &menu, entry);
        if (fallback.radix == 2 && (may_compress || !fallback.candidate.compresses))
            score_add(table, &fallback);
    }
    for (tutti_order_t order = TUTTI_ORDER_ANY;
         order <= order_in(&collective_traits[collective], TUTTI_ORDER_TREE); order++)
        add_winners(table, &menu, &base, order, &transport->link, spread);
}

void score_add_plans(score_table_t *table, const tutti_transport_t *transport, int lib,
                     spread_t spread)
{
    score_entry_t entry = {.candidate = {.memory = TUTTI_MEMORY_HOST,
                                         .last_byte = SIZE_MAX,
                                         .score = transport->score,
                                         .custom = true},
                           .score = transport->score,
                           .lib = (unsigned char)lib,
                           .is_plan = true,
                           .small_slots = TUTTI_SMALL_SLOTS};
    for (; entry.candidate.collective < TUTTI_COLLECTIVE_COUNT; entry.candidate.collective++)
        add_collective(table, transport, entry, spread);
}

/* ---- Rules ---- */

/* cuda/leaders stands for hier/leaders on CUDA memory, and for the plans where each host has one
 * rank, which leaves the hierarchy nothing to do. */
static bool names(const tune_rule_t *rule, const score_entry_t *entry, bool is_flat)
{
    bool same_name = text_equals_any_case(rule->algorithm, entry->name);
    if (rule->is_cuda_leaders)
        return entry->on_executor && (entry->is_plan ? is_flat : same_name);
    return rule->lib == entry->lib && (!*rule->algorithm || same_name);
}

static bool applies(const tune_rule_t *rule, const score_entry_t *entry, bool is_flat)
{
    return names(rule, entry, is_flat) &&
           rule->collectives & TUTTI_BIT(entry->candidate.collective) &&
           (!rule->memory || rule->memory == entry->candidate.memory) &&
           rule->bytes.first <= entry->candidate.last_byte &&
           rule->bytes.last >= entry->candidate.first_byte;
}

/* A rule for the network, such as ucx/ring, must not take calls from the GPU's own algorithms and
 * send them through the host unless it says `cuda`. It still chooses among plans and the hierarchy,
 * where the later rule wins. */
static bool is_held_down(const tune_rule_t *rule, const score_entry_t *entry)
{
    return entry->on_executor && !rule->memory && !rule->is_cuda_leaders &&
           rule->score >= PLACEMENT_GOOD;
}

/* What sticks out of the rule's range on either side becomes an entry of its own. */
static void apply(score_table_t *table, const tune_rule_t *rule, int number, int team_size,
                  bool is_flat)
{
    for (int i = 0, count = table->count; i < count; i++) {
        score_entry_t entry = table->entries[i];
        if (!applies(rule, &entry, is_flat) ||
            (entry.candidate.compresses && table->always_compresses))
            continue;
        score_entry_t below = entry;
        score_entry_t above = entry;
        below.candidate.last_byte = rule->bytes.first - 1;
        above.candidate.first_byte = rule->bytes.last + 1;
        if (entry.candidate.first_byte < rule->bytes.first)
            score_add(table, &below);
        if (entry.candidate.last_byte > rule->bytes.last)
            score_add(table, &above);
        entry.candidate.first_byte = max_size(entry.candidate.first_byte, rule->bytes.first);
        entry.candidate.last_byte = min_size(entry.candidate.last_byte, rule->bytes.last);
        entry.score = rule->score == TUNE_FIRST ? TUNE_FIRST + number : rule->score;
        if (is_held_down(rule, &entry))
            entry.score = PLACEMENT_GOOD - 1;
        entry.radix = rule->radix ? (unsigned char)rule->radix : entry.radix;
        if (entry.is_plan && rule->radix)
            set_orders(&entry, team_size);
        entry.rule = (short)number;
        table->entries[i] = entry;
    }
}

static int rule_held_down(const score_entry_t *entry)
{
    return entry->on_executor && entry->score == PLACEMENT_GOOD - 1 ? entry->rule : 0;
}

static int compare_entries(const void *left, const void *right)
{
    const score_entry_t *a = left;
    const score_entry_t *b = right;
    /* A total order, so that every C library sorts alike. */
    long differences[] = {score_section(a->candidate.collective, a->candidate.memory) -
                              score_section(b->candidate.collective, b->candidate.memory),
                          (long)b->score - a->score,
                          rule_held_down(b) - rule_held_down(a),
                          (long)b->candidate.score - a->candidate.score,
                          a->lib - b->lib,
                          a->is_plan - b->is_plan,
                          a->candidate.algorithm - b->candidate.algorithm,
                          a->radix - b->radix,
                          (a->candidate.first_byte > b->candidate.first_byte) -
                              (a->candidate.first_byte < b->candidate.first_byte),
                          (a->candidate.last_byte > b->candidate.last_byte) -
                              (a->candidate.last_byte < b->candidate.last_byte),
                          (long)a->candidate.order - (long)b->candidate.order,
                          a->candidate.keeps_tree - b->candidate.keeps_tree,
                          a->candidate.compresses - b->candidate.compresses};
    for (size_t i = 0; i < COUNT_OF(differences); i++)
        if (differences[i])
            return differences[i] < 0 ? -1 : 1;
    return 0;
}

/* The GPU compresses only where the host would, so that both give the same bits. */
static void compress_alike(score_table_t *table)
{
    unsigned on_host = 0;
    score_entry_t *end = table->entries + table->count;
    for (const score_entry_t *entry = table->entries; entry < end; entry++)
        if (entry->candidate.compresses && entry->candidate.memory == TUTTI_MEMORY_HOST &&
            entry->score > 0)
            on_host |= TUTTI_BIT(entry->candidate.collective);
    for (score_entry_t *entry = table->entries; entry < end; entry++)
        if (entry->candidate.compresses && !(on_host & TUTTI_BIT(entry->candidate.collective)))
            entry->score = 0;
}

bool score_finish(score_table_t *table, const tune_rules_t *rules, int team_size, int host_count)
{
    for (int i = 0; i < rules->count; i++) {
        const tune_rule_t *rule = &rules->list[i];
        if (range_holds(rule->ranks, (size_t)team_size) &&
            range_holds(rule->hosts, (size_t)host_count))
            apply(table, rule, i + 1, team_size, team_size == host_count);
    }
    if (table->count > 0)
        compress_alike(table);
    int kept = 0;
    for (int i = 0; i < table->count; i++)
        if (table->entries[i].score > 0)
            table->entries[kept++] = table->entries[i];
    table->count = kept;
    if (kept)
        qsort(table->entries, (size_t)kept, sizeof(score_entry_t), compare_entries);
    for (int section = 0, i = 0; section <= SCORE_SECTIONS; section++) {
        while (i < kept && score_section(table->entries[i].candidate.collective,
                                         table->entries[i].candidate.memory) < section)
            i++;
        table->starts[section] = i;
    }
    return !table->out_of_memory;
}

uint64_t score_hash(const score_table_t *table)
{
    uint64_t hash = 0;
    for (int i = 0; i < table->count; i++) {
        const score_entry_t *entry = &table->entries[i];
        const tutti_candidate_t *candidate = &entry->candidate;
        uint64_t calls = (uint64_t)score_section(candidate->collective, candidate->memory) << 8 |
                         candidate->compresses << 5 | candidate->keeps_tree << 4 |
                         candidate->order << 2 | candidate->custom << 1 |
                         (candidate->accepts != NULL);
        uint64_t choice = (uint64_t)candidate->algorithm << 32 | (uint64_t)entry->lib << 24 |
                          (uint64_t)entry->radix << 16 | (uint64_t)entry->small_slots << 8 |
                          entry->is_plan;
        hash = hash_mix(hash_mix(hash, candidate->first_byte), candidate->last_byte);
        hash = hash_mix(hash_mix(hash, calls), choice);
    }
    return hash;
}

void score_free(score_table_t *table)
{
    free(table->entries);
    *table = (score_table_t){0};
}
