/* The score entries of launchers. */
#include "coll/placement.h"
#include "core/select/score.h"

typedef struct {
    score_entry_t *first, *end;
} section_t;

static section_t section_of(const score_table_t *table, tutti_collective_t collective,
                            tutti_memory_t memory)
{
    int section = score_section(collective, memory);
    return (section_t){table->entries + table->starts[section],
                       table->entries + table->starts[section + 1]};
}

/* ---- Calls that have no other entries for CUDA memory ---- */

/* The best launcher's entry, unless it would have to be forced, or a rule forces one for the host.
 */
static const score_entry_t *find_chosen(const score_table_t *table, tutti_collective_t collective)
{
    section_t device = section_of(table, collective, TUTTI_MEMORY_CUDA);
    section_t host = section_of(table, collective, TUTTI_MEMORY_HOST);
    const score_entry_t *best = device.first;
    while (best < device.end && !best->is_launched)
        best++;
    if (best == device.end || best->score <= PLACEMENT_LAST_RESORT)
        return NULL;
    if (collective == TUTTI_BARRIER)
        return best;
    bool has_plan = false;
    for (const score_entry_t *entry = host.first; entry < host.end; entry++)
        has_plan |= entry->is_plan;
    return has_plan && !(host.first->rule && host.first->score > best->score) ? best : NULL;
}

/* A rank with host memory must send each peer one message, which is what the plans do. */
static void settle(score_table_t *table, tutti_collective_t collective, bool is_chosen)
{
    const collective_traits_t *traits = &collective_traits[collective];
    section_t device = section_of(table, collective, TUTTI_MEMORY_CUDA);
    section_t host = section_of(table, collective, TUTTI_MEMORY_HOST);
    for (score_entry_t *entry = device.first; entry < device.end; entry++)
        if (entry->is_launched && (!is_chosen || entry->score <= PLACEMENT_LAST_RESORT))
            entry->score = 0;
    if (!is_chosen || !traits->sizes_are_pairwise || traits->point_to_point)
        return;
    for (score_entry_t *entry = host.first; entry < host.end; entry++) {
        entry->pairs_with_launches = true;
        entry->score = entry->is_plan ? entry->score : 0;
    }
}

void score_settle_launchers(score_table_t *table)
{
    bool has_any = false;
    for (int i = 0; i < table->count; i++)
        has_any |= table->entries[i].is_launched;
    if (!has_any)
        return;
    const score_entry_t *send = find_chosen(table, TUTTI_SEND);
    const score_entry_t *receive = find_chosen(table, TUTTI_RECV);
    bool has_messages = send && receive && send->lib == receive->lib;
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        const collective_traits_t *traits = &collective_traits[collective];
        if (traits->point_to_point)
            settle(table, collective, has_messages);
        else if (traits->sizes_are_pairwise || collective == TUTTI_BARRIER)
            settle(table, collective, find_chosen(table, collective) != NULL);
    }
    score_finish(table, &(tune_rules_t){0}, 0, 0);
}

/* ---- Which launchers are needed ---- */

/* Whether there is a size at which no better entry takes all the calls that this one would. */
static bool is_ever_best(const score_entry_t *first, const score_entry_t *entry)
{
    const tutti_candidate_t *own = &entry->candidate;
    size_t bytes = own->first_byte;
    for (const score_entry_t *better = first; better < entry;) {
        const tutti_candidate_t *theirs = &better->candidate;
        if (theirs->accepts || theirs->compresses || theirs->order < own->order ||
            theirs->keeps_tree < own->keeps_tree || bytes < theirs->first_byte ||
            bytes > theirs->last_byte) {
            better++;
            continue;
        }
        if (theirs->last_byte >= own->last_byte)
            return false;
        bytes = theirs->last_byte + 1;
        better = first;
    }
    return true;
}

unsigned score_launchers(const score_table_t *table)
{
    unsigned libs = 0;
    if (table->count == 0)
        return libs;
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        section_t section = section_of(table, collective, TUTTI_MEMORY_CUDA);
        for (const score_entry_t *entry = section.first; entry < section.end; entry++)
            if (entry->is_launched && !score_is_withdrawn(entry) &&
                is_ever_best(section.first, entry))
                libs |= 1U << entry->lib;
    }
    return libs;
}

void score_withdraw_launcher(score_table_t *table, int lib)
{
    for (score_entry_t *entry = table->entries; entry < table->entries + table->count; entry++)
        if (entry->is_launched && entry->lib == lib) {
            entry->candidate.first_byte = SIZE_MAX;
            entry->candidate.last_byte = 0;
        }
}
