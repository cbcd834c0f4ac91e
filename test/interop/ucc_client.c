/* Calls that UCC's interface offers and Open MPI 5 does not make. It starts under `tutti run`. */
#include "ucc_client.h"

int main(void)
{
    begin(UCC_THREAD_SINGLE);
    EXPECT(tutti_size(world) == 2);
    ucc_team_h team = make_team(&(ucc_team_params_t){
        UCC_TEAM_PARAM_FIELD_EP_MAP, .ep_map = {UCC_EP_MAP_STRIDED, 2, .strided = {1, -1}}});
    int rank = 1 - tutti_rank(world);
    int data[4];
    ucc_coll_req_h request;

    /* Refusals come from init, before the team's first call as after it. */
    ucc_coll_args_t refused[] = {
        {.coll_type = UCC_COLL_TYPE_FANIN},
        {UCC_COLL_ARGS_FIELD_ACTIVE_SET, .coll_type = UCC_COLL_TYPE_BCAST},
        {0, UCC_COLL_TYPE_ALLREDUCE, .dst.info.datatype = UCC_DT_FLOAT32, .op = UCC_OP_BAND},
        {0, UCC_COLL_TYPE_ALLREDUCE, .dst.info.datatype = UCC_DT_INT128, .op = UCC_OP_SUM}};
    for (size_t i = 0; i < sizeof(refused) / sizeof(refused[0]); i++)
        EXPECT(ucc_collective_init(&refused[i], &request, team) == UCC_ERR_NOT_SUPPORTED);

    ucc_coll_args_t call = {
        UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLGATHERV,
        .dst.info_v = {data, (ucc_count_t[]){1, 2}, (ucc_aint_t[]){3, 0}, UCC_DT_INT32},
        .flags = UCC_COLL_ARGS_FLAG_IN_PLACE | UCC_COLL_ARGS_FLAG_PERSISTENT |
                 UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT};
    EXPECT(ucc_collective_init(&call, &request, team) == UCC_OK);
    for (int round = 0; round < 30; round += 10) {
        data[0] = data[1] = data[2] = data[3] = round + rank;
        EXPECT(run(request) == UCC_OK);
        EXPECT(data[0] == round + 1 && data[1] == round + 1 && data[2] == round + rank &&
               data[3] == round);
    }
    EXPECT(ucc_collective_finalize(request) == UCC_OK);

    for (int varies = 0; varies < 2; varies++) {
        call.coll_type = varies ? UCC_COLL_TYPE_REDUCE_SCATTERV : UCC_COLL_TYPE_REDUCE_SCATTER;
        call.dst.info_v =
            (ucc_coll_buffer_info_v_t){data, (ucc_count_t[]){2, 2}, .datatype = UCC_DT_INT32};
        if (!varies)
            call.dst.info = (ucc_coll_buffer_info_t){data, 4, .datatype = UCC_DT_INT32};
        for (int i = 0; i < 4; i++)
            data[i] = i + rank;
        EXPECT(ucc_collective_init(&call, &request, team) == UCC_OK && run(request) == UCC_OK);
        EXPECT(data[2 * rank] == 4 * rank + 1 && ucc_collective_finalize(request) == UCC_OK);
    }

    call = (ucc_coll_args_t){call.mask, UCC_COLL_TYPE_ALLREDUCE,
                             .dst.info = {data, 1 + (ucc_count_t)rank, .datatype = UCC_DT_FLOAT32},
                             .op = UCC_OP_BAND, .flags = UCC_COLL_ARGS_FLAG_IN_PLACE};
    EXPECT(ucc_collective_init(&call, &request, team) == UCC_ERR_NOT_SUPPORTED);
    EXPECT(ucc_team_get_attr(team, NULL) == UCC_ERR_NOT_SUPPORTED);
    call.op = UCC_OP_SUM;
    EXPECT(ucc_collective_init(&call, &request, team) == UCC_OK);
    EXPECT(tutti_barrier(world, NULL) == TUTTI_OK && run(request) == UCC_ERR_INVALID_PARAM);
    EXPECT(ucc_collective_finalize(request) == UCC_OK && ucc_team_destroy(team) == UCC_OK);
    return ucc_context_destroy(context);
}
