/* Cards: what a rank tells all others of itself after start-up, as in MPICH's "business cards". A
 * FACT_CARD has the rank for its index, and for its version a count and the name under which a
 * newcomer was admitted. A newcomer's first card is how the job learns that it is present. */
#include "core/control/protocol/internal.h"

static const fact_t *find(const control_t *control, int rank)
{
    return facts_find(control, (fact_key_t){FACT_CARD, (uint32_t)rank, 0});
}

static void publish(control_t *control, int rank, fact_version_t version, const void *card,
                    size_t bytes)
{
    facts_publish(control, &(fact_value_t){.key = {FACT_CARD, (uint32_t)rank, 0},
                                           .version = version,
                                           .body = card,
                                           .body_bytes = bytes});
}

void control_publish_card(control_t *control, const void *card, size_t bytes)
{
    const fact_t *last = find(control, control->rank);
    fact_version_t version = last ? last->value.version : (fact_version_t){{0}};
    version.words[0]++;
    publish(control, control->rank, version, card, bytes);
}

bool cards_admit(control_t *control, int rank, uint64_t name, const void *card, size_t bytes)
{
    const fact_t *known = find(control, rank);
    if (known)
        return known->value.version.words[1] == name;
    if (!detector_is_absent(control, rank))
        publish(control, rank, (fact_version_t){{0, name}}, card, bytes);
    return true;
}

const void *control_card_of(const control_t *control, int rank, size_t *bytes)
{
    const fact_t *fact = find(control, rank);
    *bytes = fact ? fact->value.body_bytes : 0;
    return fact ? fact->value.body : NULL;
}

static bool is_valid(const fact_value_t *value)
{
    return value->key.index < MAX_RANKS && value->key.subject == 0;
}

static void learn(control_t *control, const fact_t *fact)
{
    int rank = (int)fact->value.key.index;
    control->size = max_int(control->size, rank + 1);
    if (!rank_set_has(control->present, rank) && !detector_is_absent(control, rank)) {
        rank_set_add(&control->present, ONE_RANK(rank));
        control->ring_has_changed = true;
        control->port->peer_changed(control->arg, rank, PEER_PRESENT);
    }
    control->port->card_changed(control->arg, rank);
}

static bool is_needed(const control_t *control, const fact_t *fact)
{
    return rank_set_has(control->present, (int)fact->value.key.index);
}

const fact_ops_t card_facts = {.is_valid = is_valid, .learn = learn, .is_needed = is_needed};
