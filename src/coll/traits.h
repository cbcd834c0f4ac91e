/* What each collective is, as a table of named traits. No code relies on the order of the enum. */
#ifndef COLL_TRAITS_H
#define COLL_TRAITS_H

#include "tutti_team_lib.h"
#include "utils/basics.h"

typedef enum {
    SHAPE_NONE,
    SHAPE_ONE,     /* `count` elements */
    SHAPE_BLOCKS,  /* `count` for each rank */
    SHAPE_VARYING, /* counts[r] for rank r */
    SHAPE_OWN      /* counts[this rank], of the other buffer's counts */
} shape_t;

typedef enum { USED_BY_ALL, USED_BY_ROOT, USED_AFTER_FIRST } used_by_t;

typedef struct {
    const char *name;
    shape_t src, dst;
    used_by_t src_users, dst_users;
    bool reduces;
    bool rooted, from_root, to_root; /* a rooted call's data flows in one of the two ways */
    bool is_vector;                  /* its buffers are one vector, which may be cut anywhere */
    bool is_prefix;                  /* a rank's result is made of lower ranks' input alone */
    bool has_counts;                 /* it takes an array of counts */
    bool sizes_are_pairwise;         /* only sender and receiver know a block's size */
    bool point_to_point;             /* a send or receive, and so outside the team's order */
    /* With src == dst, each element's result depends on that element alone on every rank, so an
     * algorithm can work in place without a copy of the input. */
    bool in_place_is_free;
} collective_traits_t;

#define FROM_ROOT .rooted = true, .from_root = true
#define TO_ROOT .rooted = true, .to_root = true, .dst_users = USED_BY_ROOT
#define VECTOR SHAPE_ONE, SHAPE_ONE, .is_vector = true

#define COMPRESSIBLE_COLLECTIVES                                                              \
    (TUTTI_BIT(TUTTI_ALLREDUCE) | TUTTI_BIT(TUTTI_REDUCE) | TUTTI_BIT(TUTTI_REDUCE_SCATTER) | \
     TUTTI_BIT(TUTTI_REDUCE_SCATTERV))

/* In the header, so that the compiler can look up a constant collective. */
static const collective_traits_t collective_traits[TUTTI_COLLECTIVE_COUNT] = {
    [TUTTI_BARRIER] = {"barrier", SHAPE_NONE, SHAPE_NONE, .is_vector = true,
                       .in_place_is_free = true},
    [TUTTI_BROADCAST] = {"broadcast", VECTOR, FROM_ROOT, .in_place_is_free = true},
    [TUTTI_ALLREDUCE] = {"allreduce", VECTOR, .reduces = true, .in_place_is_free = true},
    [TUTTI_REDUCE] = {"reduce", VECTOR, TO_ROOT, .reduces = true, .in_place_is_free = true},
    [TUTTI_SCAN] = {"scan", VECTOR, .reduces = true, .is_prefix = true},
    [TUTTI_EXSCAN] = {"exscan", VECTOR, .dst_users = USED_AFTER_FIRST, .reduces = true,
                      .is_prefix = true},
    [TUTTI_REDUCE_SCATTER] = {"reduce_scatter", SHAPE_BLOCKS, SHAPE_ONE, .reduces = true},
    [TUTTI_ALLGATHER] = {"allgather", .src = SHAPE_ONE, .dst = SHAPE_BLOCKS},
    [TUTTI_ALLTOALL] = {"alltoall", .src = SHAPE_BLOCKS, .dst = SHAPE_BLOCKS},
    [TUTTI_GATHER] = {"gather", SHAPE_ONE, SHAPE_BLOCKS, TO_ROOT},
    [TUTTI_SCATTER] = {"scatter", SHAPE_BLOCKS, SHAPE_ONE, .src_users = USED_BY_ROOT, FROM_ROOT},
    [TUTTI_REDUCE_SCATTERV] = {"reduce_scatterv", SHAPE_VARYING, SHAPE_OWN, .reduces = true,
                               .has_counts = true},
    [TUTTI_ALLGATHERV] = {"allgatherv", SHAPE_OWN, SHAPE_VARYING, .has_counts = true},
    [TUTTI_ALLTOALLV] = {"alltoallv", SHAPE_VARYING, SHAPE_VARYING, .has_counts = true,
                         .sizes_are_pairwise = true},
    [TUTTI_GATHERV] = {"gatherv", SHAPE_ONE, SHAPE_VARYING, TO_ROOT, .has_counts = true,
                       .sizes_are_pairwise = true},
    [TUTTI_SCATTERV] = {"scatterv", SHAPE_VARYING, SHAPE_ONE, .src_users = USED_BY_ROOT, FROM_ROOT,
                        .has_counts = true, .sizes_are_pairwise = true},
    [TUTTI_SEND] = {"send", SHAPE_ONE, SHAPE_NONE, .sizes_are_pairwise = true,
                    .point_to_point = true},
    [TUTTI_RECV] = {"recv", SHAPE_NONE, SHAPE_ONE, .sizes_are_pairwise = true,
                    .point_to_point = true},
};

#undef FROM_ROOT
#undef TO_ROOT
#undef VECTOR

static inline const collective_traits_t *traits_of(const tutti_args_t *args)
{
    return &collective_traits[args->collective];
}

/* -1 if there is none of that name. */
int collective_by_name(const char *name);

static inline bool collective_uses(used_by_t users, int rank, int root)
{
    return users == USED_BY_ALL || (users == USED_BY_ROOT ? rank == root : rank > 0);
}

/* For a collective that moves blocks: whether one rank has any for the other. */
static inline bool collective_flows(const tutti_args_t *args, int from, int to)
{
    const collective_traits_t *traits = traits_of(args);
    return collective_uses(traits->src_users, from, args->root) &&
           collective_uses(traits->dst_users, to, args->root);
}

/* The elements from the buffer's base to the end of its furthest block. */
static inline size_t buffer_reach(const tutti_buffer_t *buffer, int size)
{
    if (!buffer->counts)
        return buffer->count * (buffer->per_rank ? (size_t)size : 1);
    size_t end = 0;
    for (int block = 0; block < size; block++)
        if (buffer->counts[block])
            end = max_size(end, buffer->offsets[block] + buffer->counts[block]);
    return end;
}

/* The number of ranks whose values end up in this rank's result. */
static inline int collective_contributors(tutti_collective_t collective, int rank, int size)
{
    if (collective_traits[collective].is_prefix)
        return rank + (collective == TUTTI_SCAN);
    return size;
}

#endif
