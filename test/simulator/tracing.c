#include "tracing.h"

#include "core/control/protocol/agreement.h"
#include "ledger.h"

static void trace_fact(int rank, const fact_t *fact)
{
    static const char *const PHASE_NAMES[] = {"prepare", "claim", "propose"};
    const fact_value_t *value = &fact->value;
    int asking = (int)value->version.words[2];
    team_t *team = team_find(value->key.subject);
    if (value->key.kind == FACT_QUERY)
        TRACE("rank %d sends a stall query, asking %d", rank, asking);
    if (value->key.kind == FACT_BALLOT && team)
        TRACE("rank %d leads %s: round %d, %s, asking %d", rank,
              attempt_name(team_attempt(team, value->key.index, attempt_of(fact))).text,
              (int)(value->version.words[1] / PHASES / MAX_RANKS), PHASE_NAMES[phase_of(fact)],
              asking);
}

void trace_facts(process_t *process)
{
    FOR_EACH_FACT (fact, process->control)
        if (fact->serial > process->traced_serial && !fact->source)
            trace_fact(process->rank, fact);
    process->traced_serial = process->control->facts.serial;
}
