#include "core/select/score.h"

#include <stdlib.h>
#include <strings.h>

#include "plan/cost.h"

enum { LARGEST_SIZE_BITS = 32, WINNER_BONUS = 9 };

void score_add(score_table_t *table, const row_t *row)
{
    row_t copy = *row; /* it may lie in the table */
    if (table->count == table->capacity) {
        row_t *rows = realloc(table->rows, (size_t)(2 * table->capacity + 64) * sizeof(*rows));
        if (!rows) {
            table->out_of_memory = true;
            return;
        }
        table->rows = rows;
        table->capacity = 2 * table->capacity + 64;
    }
    table->rows[table->count++] = copy;
}

/* ---- Plans ---- */

static row_t row_for(row_t row, const cost_entry_t *entry)
{
    row.name = entry->algorithm->name;
    row.offer.algorithm = (int)(entry->algorithm - plan_algorithms);
    row.offer.order = entry->order;
    row.radix = (unsigned char)entry->cost.radix;
    return row;
}

/* Looks at each power of two, which stands for the sizes up to 1.5 times it. */
static void add_winners(score_table_t *table, const cost_menu_t *menu, const row_t *base,
                        tutti_order_t order, const tutti_link_t *link)
{
    const cost_t *any = &menu->entries[0].cost;
    const cost_entry_t *previous = NULL;
    for (int bits = 3; bits <= LARGEST_SIZE_BITS && !table->out_of_memory; bits++) {
        size_t bytes = (size_t)1 << bits;
        /* Where only pairs know the sizes, a middling one has to do for all. */
        const cost_entry_t *best = cost_cheapest(
            menu, order, link, any->unfragmented ? 16 * KIB * (size_t)any->blocks : bytes);
        if (best == previous)
            continue;
        row_t row = row_for(*base, best);
        row.offer.score = row.score += WINNER_BONUS - (int)order;
        if (previous) {
            row.offer.first_byte = bytes * 3 / 4;
            table->rows[table->count - 1].offer.last_byte = row.offer.first_byte - 1;
        }
        score_add(table, &row);
        previous = best;
    }
}

static void add_collective(score_table_t *table, const tutti_transport_t *transport, row_t base,
                           int team_size)
{
    cost_menu_t menu;
    tutti_collective_t collective = base.offer.collective;
    if (!cost_menu_fill(&menu, collective, team_size)) {
        table->out_of_memory = true;
        return;
    }
    for (const cost_entry_t *entry = menu.entries; entry < menu.entries + menu.count; entry++) {
        row_t fallback = row_for(base, entry);
        if (fallback.radix == 2)
            score_add(table, &fallback);
    }
    tutti_order_t strictest =
        collective_infos[collective].reduces ? TUTTI_ORDER_SERIAL : TUTTI_ORDER_ANY;
    for (tutti_order_t order = TUTTI_ORDER_ANY; order <= strictest; order++)
        add_winners(table, &menu, &base, order, &transport->link);
}

void score_add_plans(score_table_t *table, const tutti_transport_t *transport, int lib,
                     int team_size)
{
    row_t row = {.offer = {.memory = TUTTI_MEMORY_HOST,
                           .last_byte = SIZE_MAX,
                           .score = transport->score,
                           .custom = true},
                 .score = transport->score,
                 .lib = (unsigned char)lib,
                 .is_plan = true};
    for (; row.offer.collective < TUTTI_COLLECTIVE_COUNT; row.offer.collective++)
        add_collective(table, transport, row, team_size);
}

/* ---- Rules ---- */

static bool applies(const tune_rule_t *rule, const row_t *row)
{
    return rule->lib == row->lib && rule->collectives & TUTTI_BIT(row->offer.collective) &&
           (!rule->memory || rule->memory == row->offer.memory) &&
           (!*rule->algorithm || strcasecmp(rule->algorithm, row->name) == 0) &&
           rule->bytes.first <= row->offer.last_byte && rule->bytes.last >= row->offer.first_byte;
}

/* What sticks out of the rule's range on either side becomes a row of its own. */
static void apply(score_table_t *table, const tune_rule_t *rule, int number)
{
    for (int i = 0, count = table->count; i < count; i++) {
        row_t row = table->rows[i];
        if (!applies(rule, &row))
            continue;
        row_t below = row;
        row_t above = row;
        below.offer.last_byte = rule->bytes.first - 1;
        above.offer.first_byte = rule->bytes.last + 1;
        if (row.offer.first_byte < rule->bytes.first)
            score_add(table, &below);
        if (row.offer.last_byte > rule->bytes.last)
            score_add(table, &above);
        row.offer.first_byte = max_size(row.offer.first_byte, rule->bytes.first);
        row.offer.last_byte = min_size(row.offer.last_byte, rule->bytes.last);
        row.score = rule->score == TUNE_FIRST ? TUNE_FIRST + number : rule->score;
        row.radix = rule->radix ? (unsigned char)rule->radix : row.radix;
        row.rule = (short)number;
        table->rows[i] = row;
    }
}

static int compare_rows(const void *left, const void *right)
{
    const row_t *a = left;
    const row_t *b = right;
    /* A total order, so that every C library sorts alike. */
    long differences[] = {score_section(a->offer.collective, a->offer.memory) -
                              score_section(b->offer.collective, b->offer.memory),
                          (long)b->score - a->score,
                          (long)b->offer.score - a->offer.score,
                          a->lib - b->lib,
                          a->is_plan - b->is_plan,
                          a->offer.algorithm - b->offer.algorithm,
                          a->radix - b->radix,
                          (a->offer.first_byte > b->offer.first_byte) -
                              (a->offer.first_byte < b->offer.first_byte)};
    for (size_t i = 0; i < COUNT_OF(differences); i++)
        if (differences[i])
            return differences[i] < 0 ? -1 : 1;
    return 0;
}

bool score_finish(score_table_t *table, const tune_rules_t *rules, int team_size, int host_count)
{
    for (int i = 0; i < rules->count; i++) {
        const tune_rule_t *rule = &rules->list[i];
        if (range_holds(rule->ranks, (size_t)team_size) &&
            range_holds(rule->hosts, (size_t)host_count))
            apply(table, rule, i + 1);
    }
    int kept = 0;
    for (int i = 0; i < table->count; i++)
        if (table->rows[i].score > 0)
            table->rows[kept++] = table->rows[i];
    table->count = kept;
    if (kept)
        qsort(table->rows, (size_t)kept, sizeof(row_t), compare_rows);
    for (int section = 0, i = 0; section <= SCORE_SECTIONS; section++) {
        while (i < kept && score_section(table->rows[i].offer.collective,
                                         table->rows[i].offer.memory) < section)
            i++;
        table->starts[section] = i;
    }
    return !table->out_of_memory;
}

void score_free(score_table_t *table)
{
    free(table->rows);
    *table = (score_table_t){0};
}
