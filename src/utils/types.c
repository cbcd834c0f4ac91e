#include "utils/types.h"

#define RING_OPS (OP_BIT(TUTTI_SUM) | OP_BIT(TUTTI_PROD))
#define ORDER_OPS (OP_BIT(TUTTI_MIN) | OP_BIT(TUTTI_MAX))
#define BIT_OPS                                                                         \
    (OP_BIT(TUTTI_LAND) | OP_BIT(TUTTI_LOR) | OP_BIT(TUTTI_LXOR) | OP_BIT(TUTTI_BAND) | \
     OP_BIT(TUTTI_BOR) | OP_BIT(TUTTI_BXOR))
#define BOOL_OPS (RING_OPS | ORDER_OPS | BIT_OPS)
#define COMPLEX_OPS (RING_OPS | OP_BIT(TUTTI_AVG) | OP_BIT(TUTTI_SCALED_SUM))
#define INTEGER_OPS (COMPLEX_OPS | ORDER_OPS | BIT_OPS | OP_BIT(TUTTI_WRAPPED_AVG))
#define FLOAT_OPS (COMPLEX_OPS | ORDER_OPS)

const type_info_t type_infos[TYPE_COUNT] = {
    [TUTTI_INT8] = {"int8", 1, INTEGER_OPS},
    [TUTTI_UINT8] = {"uint8", 1, INTEGER_OPS | OP_BIT(TUTTI_CUSTOM)},
    [TUTTI_INT16] = {"int16", 2, INTEGER_OPS},
    [TUTTI_UINT16] = {"uint16", 2, INTEGER_OPS},
    [TUTTI_INT32] = {"int32", 4, INTEGER_OPS},
    [TUTTI_UINT32] = {"uint32", 4, INTEGER_OPS},
    [TUTTI_INT64] = {"int64", 8, INTEGER_OPS},
    [TUTTI_UINT64] = {"uint64", 8, INTEGER_OPS},
    [TUTTI_FLOAT8_E4M3] = {"float8_e4m3", 1, FLOAT_OPS},
    [TUTTI_FLOAT8_E5M2] = {"float8_e5m2", 1, FLOAT_OPS},
    [TUTTI_FLOAT16] = {"float16", 2, FLOAT_OPS},
    [TUTTI_BFLOAT16] = {"bfloat16", 2, FLOAT_OPS},
    [TUTTI_FLOAT32] = {"float32", 4, FLOAT_OPS},
    [TUTTI_FLOAT64] = {"float64", 8, FLOAT_OPS},
    [TUTTI_COMPLEX64] = {"complex64", 8, COMPLEX_OPS},
    [TUTTI_COMPLEX128] = {"complex128", 16, COMPLEX_OPS},
    [TUTTI_BOOL] = {"bool", 1, BOOL_OPS},
};

const char *op_name(tutti_op_t op)
{
    static const char *const names[OP_COUNT] = {
        "sum", "prod", "min",  "max", "avg",  "scaled_sum", "land",
        "lor", "lxor", "band", "bor", "bxor", "custom",     "wrapped_avg"};
    return names[op - TUTTI_SUM];
}

const char *compression_name(tutti_compression_t compression)
{
    static const char *const names[COMPRESSION_COUNT] = {"none", "none", "bfloat16", "int8",
                                                         "mxfp8"};
    return names[compression];
}

size_t type_accumulator_size(tutti_type_t type, tutti_op_t op)
{
    if (op == TUTTI_AVG && type_is_integer(type))
        return type <= TUTTI_UINT32 ? sizeof(double) : sizeof(__int128);
    if (type >= TUTTI_FLOAT8_E4M3 && type <= TUTTI_BFLOAT16 && !(OP_BIT(op) & ORDER_OPS))
        return sizeof(float);
    return type_infos[type].size;
}
