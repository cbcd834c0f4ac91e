/* The queues of newcomers, and their admission.
 *
 * A FACT_NEWCOMER has the newcomer's name for its subject. Its sponsor publishes it, and a later
 * version takes it out of the queue.
 *
 * Two teams may grow at once, and an agreement binds only its own. So a leader first *claims* its
 * newcomers and their world ranks from the whole job, and needs most of it to grant them. A rank
 * refuses if it knows of a rival for the newcomers, or has ever seen another grow claim those
 * ranks. Two majorities share a rank, so however long a leader is stopped, its ranks stay its own.
 */
#include <stdlib.h>
#include <string.h>

#include "core/control/protocol/agreement.h"

/* After this long, a grow whose leader has fallen silent no longer keeps others from its newcomers.
 */
#define HOLD_SECONDS 10.0

enum { QUEUED = 1, NO_LONGER_QUEUED };

/* The card follows. */
typedef struct {
    uint64_t queue;
    int64_t sponsor;
} newcomer_t;

static fact_key_t key_of(uint64_t name)
{
    return (fact_key_t){FACT_NEWCOMER, 0, name};
}

/* ---- The queues ---- */

void control_queue_newcomer(control_t *control, uint64_t queue, uint64_t name, const void *card,
                            size_t bytes)
{
    char *body = allocation_new(sizeof(newcomer_t) + bytes);
    if (!body)
        return;
    *(newcomer_t *)body = (newcomer_t){queue, control->rank};
    memcpy(body + sizeof(newcomer_t), card, bytes);
    facts_publish(control, &(fact_value_t){.key = key_of(name),
                                           .version = {{QUEUED}},
                                           .body = body,
                                           .body_bytes = sizeof(newcomer_t) + bytes});
    free(body);
}

void control_withdraw_newcomer(control_t *control, uint64_t name)
{
    facts_publish(control, &(fact_value_t){.key = key_of(name), .version = {{NO_LONGER_QUEUED}}});
}

static bool is_valid(const fact_value_t *value)
{
    return value->version.words[0] != QUEUED ||
           (value->body_bytes >= sizeof(newcomer_t) &&
            (uint64_t)((const newcomer_t *)value->body)->sponsor < MAX_RANKS);
}

/* Returns it if it is queued, and else NULL. */
static const newcomer_t *queued_in(const control_t *control, const fact_t *fact)
{
    const newcomer_t *newcomer = fact ? fact->value.body : NULL;
    return newcomer && fact->value.version.words[0] == QUEUED &&
                   rank_set_has(control->present, (int)newcomer->sponsor)
               ? newcomer
               : NULL;
}

/* A sponsor never forgets one that is queued, so this is an old copy that a stopped rank held. */
static void learn(control_t *control, const fact_t *fact)
{
    const newcomer_t *newcomer = queued_in(control, fact);
    if (newcomer && newcomer->sponsor == control->rank && fact->source)
        control_withdraw_newcomer(control, fact->value.key.subject);
}

static bool is_needed(const control_t *control, const fact_t *fact)
{
    return queued_in(control, fact) != NULL;
}

const fact_ops_t newcomer_facts = {.is_valid = is_valid, .learn = learn, .is_needed = is_needed};

/* ---- Claims ---- */

/* Whether it is a ballot or proposal of a grow of another team that may yet be decided. */
static bool is_rival(const control_t *control, const fact_t *fact, fact_kind_t kind, uint64_t team)
{
    return fact->value.key.kind == kind && fact->value.key.index == USE_GROW &&
           fact->value.key.subject != team && control->now < fact->changed_at + HOLD_SECONDS &&
           !is_decided(control, fact);
}

static void list_held_names(const control_t *control, uint64_t team, buffer_t *names)
{
    FOR_EACH_FACT (fact, control) {
        if (!is_rival(control, fact, FACT_PROPOSAL, team))
            continue;
        const resolution_t *resolution = fact->value.body;
        const newcomer_entry_t *entry = NULL;
        for (int i = 0; i < resolution->newcomer_count; i++) {
            entry = resolution_next_newcomer(resolution, entry);
            allocation_append(names, &entry->name, sizeof(entry->name));
        }
    }
}

static bool is_among(const buffer_t *names, uint64_t name)
{
    for (size_t i = 0; i < names->bytes / sizeof(name); i++)
        if (((const uint64_t *)names->data)[i] == name)
            return true;
    return false;
}

/* One attempt has one outcome, so its claims may overlap. */
static bool is_last_claimant(const control_t *control, uint64_t team, uint64_t attempt)
{
    return control->claimant.team == team && control->claimant.attempt == attempt;
}

static int first_free_rank(const control_t *control, uint64_t team, uint64_t attempt)
{
    return max_int(control->size, is_last_claimant(control, team, attempt)
                                      ? control->claimant.first_rank
                                      : control->next_rank);
}

void admission_reserve(control_t *control, const fact_t *fact, const resolution_t *resolution)
{
    if (resolution->newcomer_count == 0)
        return;
    if (!is_last_claimant(control, fact->value.key.subject, attempt_of(fact)))
        control->claimant =
            (claimant_t){fact->value.key.subject, attempt_of(fact), control->next_rank};
    control->next_rank =
        max_int(control->next_rank, resolution->first_newcomer + resolution->newcomer_count);
}

void admission_skip_ranks(control_t *control)
{
    control->claimant.first_rank = control->next_rank;
}

/* The log has them in the order of their arrival. */
bool admission_choose(const control_t *control, const agreement_t *grow, buffer_t *resolution)
{
    const tutti_group_t *group = &grow->watch->team->group;
    int first = first_free_rank(control, group->id, grow->outcome.attempt);
    int most = min_int(grow->motion.most, MAX_RANKS - first);
    buffer_t held = {0};
    buffer_t entries = {0};
    list_held_names(control, group->id, &held);
    int count = 0;
    FOR_EACH_FACT (fact, control) {
        const newcomer_t *newcomer =
            fact->value.key.kind == FACT_NEWCOMER ? queued_in(control, fact) : NULL;
        if (count >= most || !newcomer || newcomer->queue != grow->motion.queue ||
            is_among(&held, fact->value.key.subject))
            continue;
        resolution_add_newcomer(&entries, fact->value.key.subject, newcomer + 1,
                                fact->value.body_bytes - sizeof(*newcomer));
        count++;
    }
    bool are_enough = count > 0 && count >= grow->motion.least;
    if (are_enough) {
        resolution_write(resolution, group->world_ranks, group->size, grow->watch->members, first,
                         count);
        allocation_append(resolution, entries.data, entries.bytes);
    }
    bool is_whole = !entries.failed && !resolution->failed;
    buffer_free(&held);
    buffer_free(&entries);
    return are_enough && is_whole;
}

bool admission_grants(control_t *control, const fact_t *claim)
{
    uint64_t team = claim->value.key.subject;
    const resolution_t *resolution =
        (const resolution_t *)((const ballot_t *)claim->value.body + 1);
    bool grants = resolution->first_newcomer >= first_free_rank(control, team, attempt_of(claim));
    if (SAFEGUARD(RESERVED_RANKS))
        admission_reserve(control, claim, resolution);
    FOR_EACH_FACT (fact, control)
        grants &= !is_rival(control, fact, FACT_BALLOT, team) || phase_of(fact) != PHASE_CLAIM ||
                  !rank_set_has(control->present, ((const ballot_t *)fact->value.body)->leader);
    buffer_t held = {0};
    list_held_names(control, team, &held);
    const newcomer_entry_t *entry = NULL;
    for (int i = 0; i < resolution->newcomer_count; i++) {
        entry = resolution_next_newcomer(resolution, entry);
        grants &= queued_in(control, facts_find(control, key_of(entry->name))) &&
                  !is_among(&held, entry->name);
    }
    buffer_free(&held);
    return grants || !SAFEGUARD(CLAIMS);
}

/* ---- Admitting ---- */

/* Claims bind only the ranks that can be reached. If two grows on either side of a passing split
 * have given out one rank all the same, neither newcomer may keep it. */
void admission_learn(control_t *control, const fact_t *decision)
{
    const resolution_t *resolution = decision->value.body;
    int first = resolution->first_newcomer;
    int count = resolution->newcomer_count;
    if (count == 0)
        return;
    if (control->rank >= first && control->rank < first + count)
        control->elders = first;
    int *ranks = resolution_ranks(resolution);
    uint64_t *names = allocation_new((size_t)count * sizeof(*names));
    const newcomer_entry_t *entry = NULL;
    for (int i = 0; names && i < count; i++) {
        entry = resolution_next_newcomer(resolution, entry);
        names[i] = entry->name;
        control_withdraw_newcomer(control, entry->name);
        if (!cards_admit(control, first + i, entry->name, entry + 1, entry->card_bytes))
            detector_declare(control, ONE_RANK(first + i), LOSS_REFUSING);
    }
    if (ranks && names && !control->is_loading && !rank_set_has(control->admitted, first))
        control->port->admitted(control->arg,
                                &(admission_t){decision->value.key.subject, attempt_of(decision),
                                               resolution->size, ranks, count, names});
    rank_set_add(&control->admitted, RANK_RANGE(first, first + count));
    free(ranks);
    free(names);
}
