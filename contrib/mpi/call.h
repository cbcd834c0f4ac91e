/* A collective call as the program made it, what each collective is, and its form in Tutti. */
#ifndef MPI_CALL_H
#define MPI_CALL_H

#include "layer.h"

typedef enum {
    BARRIER,
    BCAST,
    ALLREDUCE,
    REDUCE,
    SCAN,
    EXSCAN,
    REDUCE_SCATTER_BLOCK,
    REDUCE_SCATTER,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV, /* MPI_Alltoallw too */
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV
} collective_t;

typedef enum { BLOCKING, NON_BLOCKING, PERSISTENT } form_t;

typedef struct {
    const void *base;
    MPI_Count count;
    MPI_Datatype type;
    const void *counts, *displacements;
    const MPI_Datatype *types; /* with these, displacements are in bytes */
} buffer_t;

typedef struct {
    const char *function;
    collective_t collective;
    form_t form;
    bool is_large; /* the arrays hold 64-bit numbers, and not ints */
    buffer_t send, recv;
    MPI_Op op;
    int root;
    MPI_Comm comm;
    MPI_Request *request;
} call_t;

static inline MPI_Count call_number(const call_t *call, const void *array, int index)
{
    return call->is_large ? ((const MPI_Count *)array)[index] : ((const int *)array)[index];
}

/* ---- Traits ---- */

typedef enum {
    SHAPE_NONE,
    SHAPE_ONE,     /* `count` elements */
    SHAPE_BLOCKS,  /* `count` for each rank */
    SHAPE_VARYING, /* counts[r] for rank r */
    SHAPE_OWN      /* counts[this rank] */
} shape_t;

typedef enum { BY_ALL, BY_ROOT, BY_OTHERS, BY_ALL_BUT_FIRST } users_t;

typedef struct {
    shape_t send, recv;
    users_t senders, receivers;
    bool reduces;
    bool sizes_are_pairwise; /* only sender and receiver know a block's size */
} traits_t;

static const traits_t collective_traits[] = {
    [BARRIER] = {SHAPE_NONE, SHAPE_NONE, BY_ALL, BY_ALL, .reduces = false},
    [BCAST] = {SHAPE_ONE, SHAPE_ONE, BY_ROOT, BY_OTHERS, .reduces = false},
    [ALLREDUCE] = {SHAPE_ONE, SHAPE_ONE, BY_ALL, BY_ALL, .reduces = true},
    [REDUCE] = {SHAPE_ONE, SHAPE_ONE, BY_ALL, BY_ROOT, .reduces = true},
    [SCAN] = {SHAPE_ONE, SHAPE_ONE, BY_ALL, BY_ALL, .reduces = true},
    [EXSCAN] = {SHAPE_ONE, SHAPE_ONE, BY_ALL, BY_ALL_BUT_FIRST, .reduces = true},
    [REDUCE_SCATTER_BLOCK] = {SHAPE_BLOCKS, SHAPE_ONE, BY_ALL, BY_ALL, .reduces = true},
    [REDUCE_SCATTER] = {SHAPE_VARYING, SHAPE_OWN, BY_ALL, BY_ALL, .reduces = true},
    [ALLGATHER] = {SHAPE_ONE, SHAPE_BLOCKS, BY_ALL, BY_ALL, .reduces = false},
    [ALLGATHERV] = {SHAPE_ONE, SHAPE_VARYING, BY_ALL, BY_ALL, .reduces = false},
    [ALLTOALL] = {SHAPE_BLOCKS, SHAPE_BLOCKS, BY_ALL, BY_ALL, .reduces = false},
    [ALLTOALLV] = {SHAPE_VARYING, SHAPE_VARYING, BY_ALL, BY_ALL, .sizes_are_pairwise = true},
    [GATHER] = {SHAPE_ONE, SHAPE_BLOCKS, BY_ALL, BY_ROOT, .reduces = false},
    [GATHERV] = {SHAPE_ONE, SHAPE_VARYING, BY_ALL, BY_ROOT, .sizes_are_pairwise = true},
    [SCATTER] = {SHAPE_BLOCKS, SHAPE_ONE, BY_ROOT, BY_ALL, .reduces = false},
    [SCATTERV] = {SHAPE_VARYING, SHAPE_ONE, BY_ROOT, BY_ALL, .sizes_are_pairwise = true},
};

ALWAYS_INLINE bool is_rooted(const traits_t *traits)
{
    return traits->senders == BY_ROOT || traits->receivers == BY_ROOT;
}

ALWAYS_INLINE bool has_shape(const traits_t *traits, shape_t shape)
{
    return traits->send == shape || traits->recv == shape;
}

ALWAYS_INLINE bool is_among(users_t users, int rank, int root)
{
    if (users == BY_ALL_BUT_FIRST)
        return rank > 0;
    return users == BY_ALL || (rank == root) == (users == BY_ROOT);
}

/* ---- In Tutti ---- */

/* Packed data, in elements for a reduction and else in bytes. */
typedef struct {
    char *base;
    size_t count; /* of one block, unless there are `counts` */
    size_t *counts, *offsets;
} view_t;

typedef struct {
    collective_t collective;
    view_t src, dst; /* zeros where this rank has no use for one */
    tutti_type_t type;
    tutti_op_t op;
    int root;
} transfer_t;

ALWAYS_INLINE tutti_status_t transfer_post(tutti_team_t *team, transfer_t transfer,
                                           const tutti_call_t *how)
{
    view_t src = transfer.src;
    view_t dst = transfer.dst;
    size_t count = src.count > dst.count ? src.count : dst.count;
    tutti_type_t type = transfer.type;
    tutti_op_t op = transfer.op;
    int root = transfer.root;
    switch (transfer.collective) {
    case BARRIER:
        return tutti_barrier(team, how);
    case BCAST:
        return tutti_broadcast(team, src.base ? src.base : dst.base, count, type, root, how);
    case ALLREDUCE:
        return tutti_allreduce(team, src.base, dst.base, count, type, op, how);
    case REDUCE:
        return tutti_reduce(team, src.base, dst.base, count, type, op, root, how);
    case SCAN:
        return tutti_scan(team, src.base, dst.base, count, type, op, how);
    case EXSCAN:
        return tutti_exscan(team, src.base, dst.base, count, type, op, how);
    case REDUCE_SCATTER_BLOCK:
        return tutti_reduce_scatter(team, src.base, dst.base, count, type, op, how);
    case REDUCE_SCATTER:
        return tutti_reduce_scatterv(team, src.base, dst.base, src.counts, type, op, how);
    case ALLGATHER:
        return tutti_allgather(team, src.base, dst.base, count, type, how);
    case ALLGATHERV:
        return tutti_allgatherv(team, src.base, dst.base, dst.counts, dst.offsets, type, how);
    case ALLTOALL:
        return tutti_alltoall(team, src.base, dst.base, count, type, how);
    case ALLTOALLV:
        return tutti_alltoallv(team, src.base, src.counts, src.offsets, dst.base, dst.counts,
                               dst.offsets, type, how);
    case GATHER:
        return tutti_gather(team, src.base, dst.base, count, type, root, how);
    case GATHERV:
        return tutti_gatherv(team, src.base, count, dst.base, dst.counts, dst.offsets, type, root,
                             how);
    case SCATTER:
        return tutti_scatter(team, src.base, dst.base, count, type, root, how);
    case SCATTERV:
        return tutti_scatterv(team, src.base, src.counts, src.offsets, dst.base, count, type, root,
                              how);
    }
    __builtin_unreachable();
}

#endif
