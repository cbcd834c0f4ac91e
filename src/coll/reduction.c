#include "coll/reduction.h"

#include "utils/compression.h"
#include "utils/text.h"
#include "utils/types.h"

bool order_parse(const char *text, tutti_order_t *order)
{
    bool yes;
    if (text_to_bool(text, &yes))
        *order = yes ? TUTTI_ORDER_SERIAL : TUTTI_ORDER_ANY;
    else if (text_equals_any_case(text, "tree"))
        *order = TUTTI_ORDER_TREE;
    else
        return false;
    return true;
}

static element_t accumulator_of(const tutti_args_t *args)
{
    size_t size = type_accumulator_size(args->type, args->op);
    if (size == args->element_size)
        return (element_t){args->type, size};
    if (size == sizeof(float))
        return (element_t){TUTTI_FLOAT32, size};
    return (element_t){size == sizeof(double) ? TUTTI_FLOAT64 : TUTTI_UINT8, size};
}

reduction_spec_t reduction_resolve(const tutti_args_t *args, bool may_round)
{
    element_t own = {args->op ? args->type : TUTTI_UINT8, args->element_size};
    reduction_spec_t spec = {.input = own,
                             .output = own,
                             .accumulator = own,
                             .wire = own,
                             .wire_op = args->op,
                             .order = args->order,
                             .granule = 1};
    if (!args->op || args->op == TUTTI_CUSTOM)
        return spec;
    spec.accumulator = accumulator_of(args);
    if (may_round && args->op == TUTTI_SUM && own.size == 2 && !order_is_reproducible(args->order))
        return spec;
    spec.wire = spec.accumulator;
    spec.wire_is_accumulator = true;
    spec.converts_input = spec.wire.size != own.size || args->op == TUTTI_SCALED_SUM;
    if (spec.wire.size != type_infos[spec.wire.type].size)
        spec.wire_op = TUTTI_CUSTOM;
    else if (op_divides(args->op) || args->op == TUTTI_SCALED_SUM)
        spec.wire_op = TUTTI_SUM;
    return spec;
}

reduction_spec_t reduction_resolve_compressed(const tutti_args_t *args)
{
    reduction_spec_t spec = reduction_resolve(args, false);
    spec.granule = COMPRESSION_BLOCK;
    spec.compression = args->compression;
    return spec;
}
