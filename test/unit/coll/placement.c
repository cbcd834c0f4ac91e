/* Which library takes CUDA memory, on made-up machines. */
#include "coll/placement.h"

#include <string.h>

#include "unit.h"

enum { GPUS = 8 };

/* Rank r is on host r / per_host and GPU gpus[r]; `peers` has each GPU's mask. -1 is none yet. */
static const char *winner(int size, int per_host, const int *gpus, const uint32_t *peers)
{
    tutti_locality_t localities[2 * GPUS] = {{0}};
    int ranks[2 * GPUS];
    tutti_team_info_t infos[2 * GPUS];
    for (int rank = 0; rank < size; rank++) {
        int gpu = gpus[rank % per_host];
        placement_team_info_t info = {.gpu.is_only = !peers, .process = (uint64_t)rank};
        if (gpu >= 0)
            info.gpu = (tutti_gpu_t){(uint64_t)(100 + gpu + (peers ? GPUS * (rank / per_host) : 0)),
                                     7,
                                     peers ? peers[gpu] : 0,
                                     (uint8_t)gpu,
                                     true,
                                     !peers,
                                     true};
        memcpy(&infos[rank], &info, sizeof(info));
        localities[rank].host = rank / per_host * per_host;
        ranks[rank] = rank;
    }
    tutti_job_t job = {.size = size, .localities = localities};
    tutti_group_t group = {&job, .size = size, .world_ranks = ranks, .one_host = size == per_host};
    placement_info_t info;
    assert_true(placement_judge(&group, infos, &info));
    placement_scores_t scores = placement_scores(&info, size == per_host);
    if (scores.flags > scores.nccl && scores.flags > scores.leader)
        return "flags";
    if (scores.nccl > scores.leader && scores.nccl > scores.staged)
        return "nccl";
    return scores.leader > scores.staged ? "leader" : "staged";
}

UNIT(the_placement_of_the_ranks_decides_who_takes_cuda_memory)
{
    const int own[] = {0, 1, 2, 3, 4, 5, 6, 7};
    const uint32_t switched[] = {0xfe, 0xfd, 0xfb, 0xf7, 0xef, 0xdf, 0xbf, 0x7f};
    /* A DGX-1: two cliques of four, and a link from each GPU to its counterpart. */
    const uint32_t cube[] = {0x1e, 0x2d, 0x4b, 0x87, 0xe1, 0xd2, 0xb4, 0x78};
    const uint32_t none[GPUS] = {0};
    assert_string_equal(winner(8, 8, own, switched), "flags");
    assert_string_equal(winner(8, 8, own, cube), "nccl");
    assert_string_equal(winner(4, 4, own, cube), "flags");
    assert_string_equal(winner(2, 2, own, none), "nccl");
    assert_string_equal(winner(16, 8, own, switched), "nccl");
    assert_string_equal(winner(4, 4, (int[]){0, 0, 0, 0}, none), "leader");
    assert_string_equal(winner(4, 4, (int[]){0, 0, 1, 1}, switched), "leader");
    assert_string_equal(winner(4, 4, (int[]){0, 0, 1, 1}, none), "staged");
    assert_string_equal(winner(2, 1, own, NULL), "leader"); /* two containers with one GPU */
    assert_string_equal(winner(2, 2, (int[]){-1, 0}, NULL), "leader");
    assert_string_equal(winner(2, 2, (int[]){-1, 0}, switched), "staged");
}
