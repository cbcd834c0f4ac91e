#include "tools/perf/numerics.h"

#include "coll/reduction.h"

const char *order_name(tutti_order_t order)
{
    if (order == TUTTI_ORDER_TREE)
        return "tree";
    return order == TUTTI_ORDER_SERIAL ? "serial" : "any";
}

tutti_order_t order_of_setting(const char *text, tutti_collective_t collective)
{
    tutti_order_t order;
    return order_parse(text, &order) ? order_in(&collective_traits[collective], order)
                                     : TUTTI_ORDER_ANY;
}

const char *trial_obstacle_to_compression(const trial_t *trial)
{
    if (!(COMPRESSIBLE_COLLECTIVES & TUTTI_BIT(trial->collective)))
        return "is for allreduce, reduce, reduce_scatter(v) and fold";
    if (!type_is_compressible(trial->type))
        return "is for the types float32, bfloat16 and float16";
    if (!op_is_compressible(trial->op))
        return "is for the ops sum, avg and scaled_sum";
    return trial_order(trial) != TUTTI_ORDER_ANY ? "does not go with a reproducible order" : NULL;
}

void trial_take_settings(trial_t *trial)
{
    char text[32];
    setting_in_force("REPRODUCIBLE", text, sizeof(text));
    tutti_order_t order = order_of_setting(text, trial->collective);
    if (trial_order(trial) == TUTTI_ORDER_ANY && order != TUTTI_ORDER_ANY)
        trial->flags |= order == TUTTI_ORDER_TREE ? TUTTI_REPRODUCIBLE_TREE : TUTTI_REPRODUCIBLE;
    if (trial->compression || trial_obstacle_to_compression(trial))
        return;
    setting_in_force("COMPRESSION", text, sizeof(text));
    for (tutti_compression_t format = TUTTI_COMPRESS_NONE + 1; (int)format < COMPRESSION_COUNT;
         format++)
        if (text_equals_any_case(text, compression_name(format)))
            trial->compression = format;
}
