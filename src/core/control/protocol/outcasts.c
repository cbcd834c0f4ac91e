/* An *outcast* is a rank that runs, and whose connect a peer rejects, because that peer takes it
 * for lost. The outcast then takes the peer for lost in turn, and says so in a FACT_REJECTIONS,
 * which has its own rank for the index.
 *
 * As a rule the peer is healthy, and the whole job is about to hear of the outcast's loss. So
 * others believe an outcast only if it is still present when that loss must have reached them: they
 * are then on its side of a split, and the peer on the other. */
#include <math.h>

#include "core/control/protocol/internal.h"

static fact_key_t key_of(int outcast)
{
    return (fact_key_t){FACT_REJECTIONS, (uint32_t)outcast, 0};
}

void outcasts_declare(control_t *control, int rejecting)
{
    facts_publish(control,
                  &(fact_value_t){.key = key_of(control->rank), .ranks = ONE_RANK(rejecting)});
}

static bool is_valid(const fact_value_t *value)
{
    return value->key.index < MAX_RANKS && value->key.subject == 0;
}

static bool is_needed(const control_t *control, const fact_t *fact)
{
    return rank_set_has(control->present, (int)fact->value.key.index);
}

/* An outcast knows its side already. */
static void judge(control_t *control, const fact_t *fact)
{
    bool must_wait = !facts_find(control, key_of(control->rank)) && SAFEGUARD(OUTCAST);
    double believed_at = fact->changed_at + control->silence_limit;
    if (!is_needed(control, fact))
        return;
    if (must_wait && control->now < believed_at)
        control->outcasts_due = min_double(control->outcasts_due, believed_at);
    else
        detector_lose(control, fact->value.ranks, LOSS_REJECTING);
}

void outcasts_tick(control_t *control)
{
    if (control->now < control->outcasts_due)
        return;
    control->outcasts_due = INFINITY;
    FOR_EACH_FACT (fact, control)
        if (fact->value.key.kind == FACT_REJECTIONS)
            judge(control, fact);
}

const fact_ops_t rejection_facts = {
    .unites = true, .is_valid = is_valid, .learn = judge, .is_needed = is_needed};
