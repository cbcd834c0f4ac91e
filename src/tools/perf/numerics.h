/* Which order and which compression a trial's call has, from its options or from the settings. */
#ifndef TOOLS_PERF_NUMERICS_H
#define TOOLS_PERF_NUMERICS_H

#include "coll/traits.h"
#include "tools/perf/trial.h"

/* "any", "serial" or "tree". */
const char *order_name(tutti_order_t order);
/* What a text of TUTTI_REPRODUCIBLE asks of that collective. */
tutti_order_t order_of_setting(const char *text, tutti_collective_t collective);

static inline bool trial_compresses(const trial_t *trial)
{
    return trial->compression > TUTTI_COMPRESS_NONE;
}

/* Gives the trial the order and the compression that the settings give its call, where it has none.
 */
void trial_take_settings(trial_t *trial);

/* What keeps the trial's call from being compressed, or NULL. */
const char *trial_obstacle_to_compression(const trial_t *trial);

static inline tutti_order_t trial_order(const trial_t *trial)
{
    if (!collective_traits[trial->collective].reduces)
        return TUTTI_ORDER_ANY;
    if (trial->flags & TUTTI_REPRODUCIBLE)
        return TUTTI_ORDER_SERIAL;
    return trial->flags & TUTTI_REPRODUCIBLE_TREE ? TUTTI_ORDER_TREE : TUTTI_ORDER_ANY;
}

static inline const char *outcome_format(const trial_t *trial, const outcome_t *outcome)
{
    return compression_name(outcome->was_compressed ? trial->compression : TUTTI_COMPRESS_NONE);
}

#endif
