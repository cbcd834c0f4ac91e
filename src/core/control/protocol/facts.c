#include "core/control/protocol/facts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/protocol/internal.h"

/* Facts that nothing needs yet, such as the failure of a team that this rank has still to make. */
#define BUDGET_BYTES (64 * KIB)
/* Beyond this, a stopped peer is no longer owed departures. Its calls then time out instead. */
#define HARD_BUDGET_BYTES (16 * MIB)
/* A fact that was forgotten while copies were on their way would be spread again. */
#define LINGER_SECONDS 2.0
#define LAZY_SECONDS 0.05
/* By then nobody reads the answers to a wave any more. */
#define ANSWERS_SECONDS 60.0

enum { SWEPT_PER_TICK = 64 };

/* The ranges and the body follow. */
typedef struct {
    fact_key_t key;
    fact_version_t version;
    double age;
    uint32_t range_count, body_bytes;
} fact_head_t;

void facts_init(facts_t *facts, const fact_ops_t *const *kinds)
{
    *facts = (facts_t){.kinds = kinds, .lazy_due = INFINITY};
    list_init(&facts->log);
    list_init(&facts->sweep_order);
    for (int kind = 0; kind < FACT_KINDS; kind++)
        list_init(&facts->unlearnt[kind]);
}

static size_t bytes_of(const fact_t *fact)
{
    return sizeof(*fact) + rank_set_bytes(fact->value.ranks) + fact->value.body_bytes;
}

static void forget(facts_t *facts, fact_t *fact)
{
    facts->bytes -= bytes_of(fact);
    hash_table_remove(&facts->by_key, &fact->key_link);
    list_remove(&fact->log_link);
    list_remove(&fact->sweep_link);
    list_remove(&fact->unlearnt_link);
    wave_free(fact->wave);
    rank_set_free(&fact->value.ranks);
    free((void *)fact->value.body);
    free(fact);
}

void facts_free(facts_t *facts)
{
    LIST_FOR_EACH (fact, &facts->log, fact_t, log_link)
        forget(facts, fact);
    hash_table_free(&facts->by_key);
}

int fact_version_compare(fact_version_t a, fact_version_t b)
{
    for (size_t i = 0; i < COUNT_OF(a.words); i++)
        if (a.words[i] != b.words[i])
            return a.words[i] > b.words[i] ? 1 : -1;
    return 0;
}

static uint64_t hash_of(fact_key_t key)
{
    return hash_mix((uint64_t)key.kind << 32 | key.index, key.subject);
}

fact_t *facts_find(const control_t *control, fact_key_t key)
{
    for (hash_link_t *link = hash_table_find(&control->facts.by_key, hash_of(key)); link;
         link = hash_chain_find(link->next, link->key)) {
        fact_t *fact = CONTAINER_OF(link, fact_t, key_link);
        if (memcmp(&fact->value.key, &key, sizeof(key)) == 0)
            return fact;
    }
    return NULL;
}

/* ---- Changes ---- */

static fact_t *add(facts_t *facts, fact_key_t key)
{
    fact_t *fact = allocation_new(sizeof(*fact));
    if (!fact)
        return NULL;
    fact->value.key = key;
    hash_table_add(&facts->by_key, &fact->key_link, hash_of(key));
    list_init(&fact->log_link);
    list_init(&fact->unlearnt_link);
    list_append(&facts->sweep_order, &fact->sweep_link);
    facts->added++;
    return fact;
}

static void note_change(control_t *control, fact_t *fact)
{
    facts_t *facts = &control->facts;
    const fact_ops_t *ops = facts->kinds[fact->value.key.kind];
    fact->changed_at = control->now;
    fact->serial = ++facts->serial;
    if (ops->is_lazy && ops->is_lazy(&fact->value))
        facts->lazy_due = min_double(facts->lazy_due, control->now + LAZY_SECONDS);
    else
        facts->urgent_serial = fact->serial;
    if (ops->is_vote)
        facts->vote_serial = fact->serial;
    list_remove(&fact->log_link);
    list_append(&facts->log, &fact->log_link);
    if (list_empty(&fact->unlearnt_link))
        list_append(&facts->unlearnt[fact->value.key.kind], &fact->unlearnt_link);
}

/* The value may be a view of the fact's own ranks or body. */
fact_t *facts_merge(control_t *control, const fact_value_t *value, uint64_t source)
{
    facts_t *facts = &control->facts;
    fact_t *fact = facts_find(control, value->key);
    int order = fact ? fact_version_compare(value->version, fact->value.version) : 1;
    bool unites = fact && facts->kinds[value->key.kind]->unites;
    if (order <= 0 && (!unites || rank_set_covers(fact->value.ranks, value->ranks)))
        return NULL;

    bool is_verbatim = !unites || (order >= 0 && rank_set_covers(value->ranks, fact->value.ranks));
    fact_value_t merged = order > 0 ? *value : fact->value;
    void *body = merged.body_bytes ? allocation_new(merged.body_bytes) : NULL;
    if (merged.body_bytes && !body)
        return NULL;
    if (fact)
        facts->bytes -= bytes_of(fact);
    else if (!(fact = add(facts, value->key))) {
        free(body);
        return NULL;
    }
    merged.body = body ? memcpy(body, merged.body, merged.body_bytes) : NULL;
    merged.age = source || control->is_loading ? value->age : 0;
    merged.ranks = rank_set_copy(value->ranks);
    if (unites)
        rank_set_add(&merged.ranks, fact->value.ranks);
    rank_set_free(&fact->value.ranks);
    free((void *)fact->value.body);
    fact->value = merged;
    fact->source = is_verbatim ? source : 0;
    facts->bytes += bytes_of(fact);
    note_change(control, fact);
    return fact;
}

bool facts_learn_changes(control_t *control)
{
    facts_t *facts = &control->facts;
    bool has_learnt = false;
    for (int kind = 0; kind < FACT_KINDS; kind++) {
        if (list_empty(&facts->unlearnt[kind]))
            continue;
        fact_t *fact = LIST_FIRST(&facts->unlearnt[kind], fact_t, unlearnt_link);
        list_remove(&fact->unlearnt_link);
        if (facts->kinds[kind]->learn)
            facts->kinds[kind]->learn(control, fact);
        has_learnt = true;
        kind = -1; /* learning may have published one of an earlier kind */
    }
    return has_learnt;
}

/* ---- Forgetting ---- */

static bool is_unwanted(const control_t *control, const fact_t *fact)
{
    const fact_ops_t *ops = control->facts.kinds[fact->value.key.kind];
    return control->facts.bytes > BUDGET_BYTES &&
           !(ops->is_needed && ops->is_needed(control, fact));
}

bool fact_is_spent(const control_t *control, const fact_t *fact)
{
    return fact_to_send(control, fact).age > LINGER_SECONDS && is_unwanted(control, fact) &&
           SAFEGUARD(AGES);
}

static bool may_forget(const control_t *control, const fact_t *fact, uint64_t sent_serial)
{
    const facts_t *facts = &control->facts;
    bool is_dispensable =
        fact->value.key.kind == FACT_DEPARTURES && facts->bytes > HARD_BUDGET_BYTES;
    return SAFEGUARD(FORGETTING) && (fact->serial <= sent_serial || is_dispensable) &&
           control->now > fact->changed_at + LINGER_SECONDS && is_unwanted(control, fact);
}

void facts_sweep(control_t *control, uint64_t sent_serial)
{
    facts_t *facts = &control->facts;
    size_t visits = min_size(SWEPT_PER_TICK + 2 * facts->added, facts->by_key.count);
    facts->added = 0;
    while (visits > 0 && !list_empty(&facts->sweep_order)) {
        fact_t *fact = LIST_FIRST(&facts->sweep_order, fact_t, sweep_link);
        if (may_forget(control, fact, sent_serial)) {
            forget(facts, fact);
            continue;
        }
        if (fact->wave && control->now > fact->changed_at + ANSWERS_SECONDS)
            tally_clear(&fact->wave->answers);
        list_remove(&fact->sweep_link);
        list_append(&facts->sweep_order, &fact->sweep_link);
        visits--;
    }
}

/* ---- On the wire ---- */

fact_value_t fact_to_send(const control_t *control, const fact_t *fact)
{
    fact_value_t value = fact->value;
    value.age += control->now - fact->changed_at;
    return value;
}

void fact_write(const fact_value_t *value, buffer_t *out)
{
    fact_head_t head = {value->key, value->version, value->age, (uint32_t)value->ranks.count,
                        (uint32_t)value->body_bytes};
    allocation_append(out, &head, sizeof(head));
    allocation_append(out, value->ranks.ranges, rank_set_bytes(value->ranks));
    allocation_append(out, value->body, value->body_bytes);
}

bool fact_read(const control_t *control, const char *data, size_t bytes, fact_value_t *value)
{
    const fact_head_t *head = (const fact_head_t *)data;
    if (bytes < sizeof(*head) || head->key.kind >= FACT_KINDS)
        return false;
    size_t body_at = sizeof(*head) + head->range_count * sizeof(rank_range_t);
    if (bytes != body_at + round_up(head->body_bytes, 8))
        return false;
    *value = (fact_value_t){head->key,
                            head->version,
                            (rank_set_t){(rank_range_t *)(head + 1), (int)head->range_count},
                            data + body_at,
                            head->body_bytes,
                            head->age};
    const fact_ops_t *ops = control->facts.kinds[head->key.kind];
    return rank_set_is_valid(value->ranks, MAX_RANKS) && value->body_bytes >= ops->min_body_bytes &&
           (!ops->is_valid || ops->is_valid(value));
}
