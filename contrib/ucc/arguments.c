#include "arguments.h"

#include <stdlib.h>

enum { NO_TYPE = -1, FEW_RANKS = 32 };

static const uint64_t reductions = UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE |
                                   UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV;

/* By UCC's number. Types that Tutti cannot reduce can still be moved. */
static const struct {
    int type;
    size_t size;
} types[] = {{TUTTI_INT8, 1},        {TUTTI_INT16, 2},    {TUTTI_INT32, 4},   {TUTTI_INT64, 8},
             {NO_TYPE, 16},          {TUTTI_UINT8, 1},    {TUTTI_UINT16, 2},  {TUTTI_UINT32, 4},
             {TUTTI_UINT64, 8},      {NO_TYPE, 16},       {TUTTI_FLOAT16, 2}, {TUTTI_FLOAT32, 4},
             {TUTTI_FLOAT64, 8},     {TUTTI_BFLOAT16, 2}, {NO_TYPE, 16},      {TUTTI_COMPLEX64, 8},
             {TUTTI_COMPLEX128, 16}, {NO_TYPE, 32}};

static const tutti_op_t ops[UCC_OP_LAST] = {
    [UCC_OP_SUM] = TUTTI_SUM,   [UCC_OP_PROD] = TUTTI_PROD, [UCC_OP_MAX] = TUTTI_MAX,
    [UCC_OP_MIN] = TUTTI_MIN,   [UCC_OP_LAND] = TUTTI_LAND, [UCC_OP_LOR] = TUTTI_LOR,
    [UCC_OP_LXOR] = TUTTI_LXOR, [UCC_OP_BAND] = TUTTI_BAND, [UCC_OP_BOR] = TUTTI_BOR,
    [UCC_OP_BXOR] = TUTTI_BXOR, [UCC_OP_AVG] = TUTTI_AVG};

typedef struct {
    tutti_team_t *team;
    const ucc_coll_args_t *given;
    const tutti_call_t *how;
    size_t rank, size;
    int root;
    bool in_place, is_root;
    size_t *room; /* for the arrays */
} call_t;

/* In bytes, since ranks may describe the same ones by different types. */
typedef struct {
    char *base;
    size_t bytes; /* of one block */
    size_t *counts, *offsets;
} buffer_t;

/* Every type is a predefined one, since ucc_dt_create_generic is not supported. */
static size_t index_of(ucc_datatype_t type)
{
    return (type >> UCC_DATATYPE_SHIFT) % (sizeof(types) / sizeof(types[0]));
}

static buffer_t plain(const ucc_coll_buffer_info_t *info, size_t blocks)
{
    return (buffer_t){info->buffer,
                      .bytes = info->count / blocks * types[index_of(info->datatype)].size};
}

static int64_t element(const void *array, size_t index, bool wide)
{
    return wide ? ((const int64_t *)array)[index] : ((const int32_t *)array)[index];
}

/* MPI allows displacements below zero, so the buffer starts at its lowest block. */
static buffer_t varying(call_t *call, const ucc_coll_buffer_info_v_t *info, size_t unit,
                        bool packed)
{
    buffer_t buffer = {info->buffer, 0, call->room, call->room + call->size};
    call->room += 2 * call->size;
    uint64_t flags = call->given->flags;
    int64_t lowest = 0;
    for (size_t rank = 0, end = 0; rank < call->size; end += buffer.counts[rank++]) {
        buffer.counts[rank] =
            unit * (size_t)element(info->counts, rank, flags & UCC_COLL_ARGS_FLAG_COUNT_64BIT);
        int64_t at = packed
                         ? (int64_t)end
                         : (int64_t)unit * element(info->displacements, rank,
                                                   flags & UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT);
        buffer.offsets[rank] = buffer.counts[rank] ? (size_t)at : 0;
        lowest = buffer.counts[rank] && at < lowest ? at : lowest;
    }
    for (size_t rank = 0; lowest && rank < call->size; rank++)
        buffer.offsets[rank] -= (size_t)lowest;
    buffer.base += lowest;
    return buffer;
}

static buffer_t blocks(call_t *call, const ucc_coll_buffer_info_v_t *info)
{
    return varying(call, info, types[index_of(info->datatype)].size, false);
}

static buffer_t own_block(const call_t *call, buffer_t all)
{
    return all.counts
               ? (buffer_t){all.base + all.offsets[call->rank], .bytes = all.counts[call->rank]}
               : (buffer_t){all.base + call->rank * all.bytes, .bytes = all.bytes};
}

static size_t reduced_type(const ucc_coll_args_t *given, bool is_root)
{
    if (given->coll_type == UCC_COLL_TYPE_REDUCE_SCATTERV)
        return index_of(given->dst.info_v.datatype);
    bool only_sends = given->coll_type == UCC_COLL_TYPE_REDUCE && !is_root;
    return index_of(only_sends ? given->src.info.datatype : given->dst.info.datatype);
}

unsigned kind_of(const ucc_coll_args_t *arguments, int rank)
{
    unsigned kind = arguments->coll_type << 12 |
                    !!(arguments->mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET) << 11 | 1 << 10;
    if (arguments->coll_type & reductions)
        kind |= (unsigned)reduced_type(arguments, arguments->root == (uint64_t)rank) << 5 |
                (arguments->op & 31);
    return kind;
}

static tutti_status_t reduce(call_t *call)
{
    const ucc_coll_args_t *given = call->given;
    const ucc_coll_buffer_info_t *dst = &given->dst.info;
    bool only_sends = given->coll_type == UCC_COLL_TYPE_REDUCE && !call->is_root;
    size_t index = reduced_type(given, call->is_root);
    if (types[index].type == NO_TYPE || given->op >= UCC_OP_LAST || !ops[given->op])
        return TUTTI_ERR_UNSUPPORTED;
    tutti_type_t type = (tutti_type_t)types[index].type;
    tutti_op_t op = ops[given->op];
    char *src = call->in_place && !only_sends ? dst->buffer : given->src.info.buffer;
    if (given->coll_type == UCC_COLL_TYPE_ALLREDUCE)
        return tutti_allreduce(call->team, src, dst->buffer, dst->count, type, op, call->how);
    if (given->coll_type == UCC_COLL_TYPE_REDUCE)
        return tutti_reduce(call->team, src, only_sends ? NULL : dst->buffer,
                            only_sends ? given->src.info.count : dst->count, type, op, call->root,
                            call->how);
    if (given->coll_type == UCC_COLL_TYPE_REDUCE_SCATTER)
        return tutti_reduce_scatter(
            call->team, src,
            call->in_place ? own_block(call, plain(dst, call->size)).base : dst->buffer,
            dst->count / (call->in_place ? call->size : 1), type, op, call->how);
    buffer_t parts = varying(call, &given->dst.info_v, 1, true);
    return tutti_reduce_scatterv(call->team, src,
                                 parts.base +
                                     call->in_place * parts.offsets[call->rank] * types[index].size,
                                 parts.counts, type, op, call->how);
}

static tutti_status_t gather(call_t *call, bool to_all, bool varies)
{
    const ucc_coll_args_t *given = call->given;
    bool receives = to_all || call->is_root;
    buffer_t dst = !receives ? (buffer_t){0}
                   : varies  ? blocks(call, &given->dst.info_v)
                             : plain(&given->dst.info, call->size);
    buffer_t src = receives && call->in_place ? own_block(call, dst) : plain(&given->src.info, 1);
    if (to_all && varies)
        return tutti_allgatherv(call->team, src.base, dst.base, dst.counts, dst.offsets,
                                TUTTI_UINT8, call->how);
    if (to_all)
        return tutti_allgather(call->team, src.base, dst.base, dst.bytes, TUTTI_UINT8, call->how);
    if (varies)
        return tutti_gatherv(call->team, src.base, src.bytes, dst.base, dst.counts, dst.offsets,
                             TUTTI_UINT8, call->root, call->how);
    return tutti_gather(call->team, src.base, dst.base, receives ? dst.bytes : src.bytes,
                        TUTTI_UINT8, call->root, call->how);
}

static tutti_status_t scatter(call_t *call, bool varies)
{
    const ucc_coll_args_t *given = call->given;
    buffer_t src = !call->is_root ? (buffer_t){0}
                   : varies       ? blocks(call, &given->src.info_v)
                                  : plain(&given->src.info, call->size);
    buffer_t dst =
        call->is_root && call->in_place ? own_block(call, src) : plain(&given->dst.info, 1);
    if (varies)
        return tutti_scatterv(call->team, src.base, src.counts, src.offsets, dst.base, dst.bytes,
                              TUTTI_UINT8, call->root, call->how);
    return tutti_scatter(call->team, src.base, dst.base, call->is_root ? src.bytes : dst.bytes,
                         TUTTI_UINT8, call->root, call->how);
}

static tutti_status_t alltoall(call_t *call, bool varies)
{
    const ucc_coll_args_t *given = call->given;
    buffer_t dst = varies ? blocks(call, &given->dst.info_v) : plain(&given->dst.info, call->size);
    buffer_t src = call->in_place ? dst
                   : varies       ? blocks(call, &given->src.info_v)
                                  : plain(&given->src.info, call->size);
    if (varies)
        return tutti_alltoallv(call->team, src.base, src.counts, src.offsets, dst.base, dst.counts,
                               dst.offsets, TUTTI_UINT8, call->how);
    return tutti_alltoall(call->team, src.base, dst.base, dst.bytes, TUTTI_UINT8, call->how);
}

static tutti_status_t dispatch(call_t *call)
{
    const ucc_coll_args_t *given = call->given;
    ucc_coll_type_t kind = given->coll_type;
    switch (kind) {
    case UCC_COLL_TYPE_BARRIER:
        return tutti_barrier(call->team, call->how);
    case UCC_COLL_TYPE_BCAST:
        return tutti_broadcast(call->team, given->src.info.buffer, plain(&given->src.info, 1).bytes,
                               TUTTI_UINT8, call->root, call->how);
    case UCC_COLL_TYPE_ALLREDUCE:
    case UCC_COLL_TYPE_REDUCE:
    case UCC_COLL_TYPE_REDUCE_SCATTER:
    case UCC_COLL_TYPE_REDUCE_SCATTERV:
        return reduce(call);
    case UCC_COLL_TYPE_ALLGATHER:
    case UCC_COLL_TYPE_ALLGATHERV:
        return gather(call, true, kind == UCC_COLL_TYPE_ALLGATHERV);
    case UCC_COLL_TYPE_GATHER:
    case UCC_COLL_TYPE_GATHERV:
        return gather(call, false, kind == UCC_COLL_TYPE_GATHERV);
    case UCC_COLL_TYPE_SCATTER:
    case UCC_COLL_TYPE_SCATTERV:
        return scatter(call, kind == UCC_COLL_TYPE_SCATTERV);
    case UCC_COLL_TYPE_ALLTOALL:
    case UCC_COLL_TYPE_ALLTOALLV:
        return alltoall(call, kind == UCC_COLL_TYPE_ALLTOALLV);
    default:
        return TUTTI_ERR_UNSUPPORTED;
    }
}

tutti_status_t make_call(tutti_team_t *team, const ucc_coll_args_t *arguments,
                         const tutti_call_t *how)
{
    static const uint64_t with_arrays = UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_ALLTOALLV |
                                        UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_REDUCE_SCATTERV |
                                        UCC_COLL_TYPE_SCATTERV;
    if (arguments->mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET)
        return TUTTI_ERR_UNSUPPORTED;
    size_t few[4 * FEW_RANKS];
    size_t size = (size_t)tutti_size(team);
    size_t rank = (size_t)tutti_rank(team);
    size_t *room = size > FEW_RANKS && arguments->coll_type & with_arrays
                       ? calloc(4 * size, sizeof(size_t))
                       : few;
    call_t call = {.team = team,
                   .given = arguments,
                   .how = how,
                   .rank = rank,
                   .size = size,
                   .root = arguments->root < size ? (int)arguments->root : -1,
                   .in_place = arguments->flags & UCC_COLL_ARGS_FLAG_IN_PLACE,
                   .is_root = arguments->root == rank,
                   .room = room};
    tutti_status_t status = room ? dispatch(&call) : TUTTI_ERR_NO_MEMORY;
    if (room != few)
        free(room);
    return status;
}

/* Tutti says which ops suit which types: it checks a persistent call, which is never started. */
tutti_status_t check_kind(tutti_team_t *world, const ucc_coll_args_t *arguments, int rank)
{
    uint64_t kind = arguments->coll_type;
    if (arguments->mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET || !(kind & SERVED_COLLECTIVES) ||
        kind & (kind - 1))
        return TUTTI_ERR_UNSUPPORTED;
    if (!(kind & reductions))
        return TUTTI_OK;
    size_t index = reduced_type(arguments, arguments->root == (uint64_t)rank);
    ucc_coll_args_t empty = {.coll_type = UCC_COLL_TYPE_ALLREDUCE,
                             .dst.info.datatype = UCC_PREDEFINED_DT(index),
                             .op = arguments->op};
    tutti_request_t *request = NULL;
    tutti_status_t status =
        make_call(world, &empty, TUTTI_CALL(.request = &request, .flags = TUTTI_PERSISTENT));
    tutti_request_free(request);
    /* A failure of the world is not this team's, whose members may all be well. */
    return status == TUTTI_ERR_UNSUPPORTED ? status : TUTTI_OK;
}
