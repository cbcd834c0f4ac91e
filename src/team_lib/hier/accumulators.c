/* What travels between the levels of a reduction: accumulators, as wide as the arithmetic needs,
 * which nested calls only have to add up, multiply or compare. */
#include <string.h>

#include "coll/traits.h"
#include "team_lib/hier/hier.h"
#include "utils/types.h"

/* The exact sums behind an average of 64-bit integers have no type of their own. */
static void add_wide(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)arg;
    hier_services->executor(TUTTI_MEMORY_HOST)
        ->reduce(&(tutti_local_reduce_t){TUTTI_INT64, TUTTI_AVG, true, true, .source_count = 2,
                                         .output_count = 1,
                                         .sources = (const void *[]){left, right}, .outputs = &out,
                                         .count = count},
                 NULL);
}

void accumulators_choose(hier_team_t *team)
{
    static const tutti_reducer_t wide_sum = {add_wide, NULL, sizeof(__int128), true};
    const tutti_args_t *call = team->call;
    tutti_args_t *accumulator = &team->accumulator;
    *accumulator = (tutti_args_t){
        .type = call->type,
        .op = call->op == TUTTI_AVG || call->op == TUTTI_SCALED_SUM ? TUTTI_SUM : call->op,
        .element_size = call->element_size,
        .reducer = call->reducer};
    if (call->collective == TUTTI_BARRIER)
        *accumulator = (tutti_args_t){.type = TUTTI_UINT8, .op = TUTTI_SUM, .element_size = 1};

    bool may_round = !team->group->one_host && call->op == TUTTI_SUM && call->element_size == 2;
    if (call->op && call->op != TUTTI_CUSTOM && !may_round)
        accumulator->element_size = type_accumulator_size(call->type, call->op);
    team->widens = accumulator->element_size != call->element_size || call->op == TUTTI_SCALED_SUM;
    if (accumulator->element_size == call->element_size)
        return;
    accumulator->type = accumulator->element_size == sizeof(float) ? TUTTI_FLOAT32 : TUTTI_FLOAT64;
    if (accumulator->element_size == wide_sum.element_size)
        *accumulator = (tutti_args_t){.type = TUTTI_UINT8,
                                      .op = TUTTI_CUSTOM,
                                      .element_size = wide_sum.element_size,
                                      .reducer = &wide_sum};
}

static void convert(const hier_team_t *team, char *to, const char *from, size_t count,
                    bool finishes)
{
    const tutti_args_t *call = team->call;
    if (count && (team->widens || (finishes && call->op == TUTTI_AVG)))
        hier_services->executor(TUTTI_MEMORY_HOST)
            ->reduce(&(tutti_local_reduce_t){call->type, call->op, finishes, !finishes,
                                             team->group->size, 1, 1, (const void *[]){from},
                                             (void *[]){to}, &call->scale, count},
                     NULL);
    else if (count && to != from)
        memcpy(to, from, count * call->element_size);
}

void accumulators_widen(const hier_team_t *team, char *to, const char *from, size_t count)
{
    convert(team, to, from, count, false);
}

void accumulators_finish(const hier_team_t *team, char *to, const char *from, size_t count)
{
    convert(team, to, from, count, true);
}
