#include "plan/collective.h"

#include <strings.h>

const collective_info_t collective_infos[TUTTI_COLLECTIVE_COUNT] = {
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

int collective_by_name(const char *name)
{
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (strcasecmp(name, collective_infos[collective].name) == 0)
            return collective;
    return -1;
}
