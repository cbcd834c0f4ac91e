/* What differs between the collectives, as one table. */
#ifndef COLL_TRAITS_H
#define COLL_TRAITS_H

#include "tutti_team_lib.h"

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
    bool rooted, reduces;
    bool pairwise; /* only sender and receiver know a block's size */
    bool point_to_point;
} collective_traits_t;

/* Here, so that the compiler can look up a constant collective. */
static const collective_traits_t collective_traits[TUTTI_COLLECTIVE_COUNT] = {
    [TUTTI_BARRIER] = {"barrier", .src = SHAPE_NONE, .dst = SHAPE_NONE},
    [TUTTI_BROADCAST] = {"broadcast", SHAPE_ONE, SHAPE_ONE, .rooted = true},
    [TUTTI_ALLREDUCE] = {"allreduce", SHAPE_ONE, SHAPE_ONE, .reduces = true},
    [TUTTI_REDUCE] = {"reduce", SHAPE_ONE, SHAPE_ONE, .dst_users = USED_BY_ROOT, .rooted = true,
                      .reduces = true},
    [TUTTI_SCAN] = {"scan", SHAPE_ONE, SHAPE_ONE, .reduces = true},
    [TUTTI_EXSCAN] = {"exscan", SHAPE_ONE, SHAPE_ONE, .dst_users = USED_AFTER_FIRST,
                      .reduces = true},
    [TUTTI_REDUCE_SCATTER] = {"reduce_scatter", SHAPE_BLOCKS, SHAPE_ONE, .reduces = true},
    [TUTTI_ALLGATHER] = {"allgather", .src = SHAPE_ONE, .dst = SHAPE_BLOCKS},
    [TUTTI_ALLTOALL] = {"alltoall", .src = SHAPE_BLOCKS, .dst = SHAPE_BLOCKS},
    [TUTTI_GATHER] = {"gather", SHAPE_ONE, SHAPE_BLOCKS, .dst_users = USED_BY_ROOT, .rooted = true},
    [TUTTI_SCATTER] = {"scatter", SHAPE_BLOCKS, SHAPE_ONE, .src_users = USED_BY_ROOT,
                       .rooted = true},
    [TUTTI_REDUCE_SCATTERV] = {"reduce_scatterv", SHAPE_VARYING, SHAPE_OWN, .reduces = true},
    [TUTTI_ALLGATHERV] = {"allgatherv", .src = SHAPE_OWN, .dst = SHAPE_VARYING},
    [TUTTI_ALLTOALLV] = {"alltoallv", SHAPE_VARYING, SHAPE_VARYING, .pairwise = true},
    [TUTTI_GATHERV] = {"gatherv", SHAPE_ONE, SHAPE_VARYING, .dst_users = USED_BY_ROOT,
                       .rooted = true, .pairwise = true},
    [TUTTI_SCATTERV] = {"scatterv", SHAPE_VARYING, SHAPE_ONE, .src_users = USED_BY_ROOT,
                        .rooted = true, .pairwise = true},
    [TUTTI_SEND] = {"send", SHAPE_ONE, SHAPE_NONE, .pairwise = true, .point_to_point = true},
    [TUTTI_RECV] = {"recv", SHAPE_NONE, SHAPE_ONE, .pairwise = true, .point_to_point = true},
};

/* -1 if there is none of that name. */
int collective_by_name(const char *name);

/* Whether its buffers are one vector, which an algorithm may cut as it likes. */
static inline bool collective_is_vector(tutti_collective_t collective)
{
    return collective <= TUTTI_EXSCAN;
}

static inline bool collective_uses(used_by_t users, int rank, int root)
{
    return users == USED_BY_ALL || (users == USED_BY_ROOT ? rank == root : rank > 0);
}

/* The number of ranks whose values end up in this rank's result. */
static inline int collective_contributors(tutti_collective_t collective, int rank, int size)
{
    if (collective == TUTTI_SCAN || collective == TUTTI_EXSCAN)
        return rank + (collective == TUTTI_SCAN);
    return size;
}

#endif
