/* Which library takes CUDA memory, on made-up machines. */
#include "coll/placement.h"

#include <string.h>

#include "unit.h"

enum { GPUS = 8 };

/* Rank r is on host r / per_host and GPU gpus[r % per_host], where -1 is none yet. */
typedef struct {
    int size, per_host;
    const int *gpus;
    const uint32_t *peers;   /* each GPU's mask, or NULL for a machine with one GPU */
    const uint32_t *nvlinks; /* NULL for none */
    bool threads, gpu_ids, sees_only_its_own, without_nccl, slices;
    uint8_t queues;
} machine_t;

static placement_team_info_t info_of(const machine_t *machine, int rank)
{
    int gpu = machine->gpus[rank % machine->per_host];
    int first_of_host = machine->peers ? GPUS * (rank / machine->per_host) : 0;
    placement_team_info_t info = {.process = machine->threads ? 1 : (uint64_t)rank,
                                  .gpu_id = machine->gpu_ids ? (uint64_t)rank + 1 : 0};
    if (gpu >= 0)
        info.gpu = (tutti_gpu_t){.identity = (uint64_t)(100 + first_of_host + gpu),
                                 .view = machine->sees_only_its_own ? (uint32_t)gpu : 77,
                                 .peers = machine->peers ? machine->peers[gpu] : 0,
                                 .nvlinks = machine->nvlinks ? machine->nvlinks[gpu] : 0,
                                 .index = (uint8_t)gpu,
                                 .known = true,
                                 .is_slice = machine->slices};
    info.gpu.is_only = !machine->peers;
    info.gpu.queues = machine->queues ? machine->queues : 8;
    return info;
}

static const char *winner(const placement_scores_t *scores, int kernels, bool one_host)
{
    enum { PLANS = 10 };
    const struct {
        const char *name;
        int score;
    } candidates[] = {{"staged", scores->staged},
                      {"plans", one_host ? 0 : PLANS},
                      {"leader", one_host ? scores->leader : 0},
                      {"nccl", scores->nccl},
                      {"kernels", kernels}};
    size_t best = 0;
    for (size_t i = 1; i < sizeof(candidates) / sizeof(*candidates); i++)
        best = candidates[i].score > candidates[best].score ? i : best;
    return candidates[best].name;
}

static placement_info_t judge(machine_t machine, placement_scores_t *scores)
{
    tutti_locality_t localities[2 * GPUS] = {{0}};
    int ranks[2 * GPUS];
    tutti_team_info_t infos[2 * GPUS];
    for (int rank = 0; rank < machine.size; rank++) {
        placement_team_info_t info = info_of(&machine, rank);
        memcpy(&infos[rank], &info, sizeof(info));
        localities[rank].host = rank / machine.per_host * machine.per_host;
        ranks[rank] = rank;
    }
    tutti_job_t job = {.size = machine.size, .localities = localities};
    tutti_group_t group = {&job, .size = machine.size, .world_ranks = ranks,
                           .one_host = machine.size == machine.per_host};
    placement_info_t info;
    assert_true(placement_judge(&group, infos, &info));
    *scores = placement_scores(&info, &group);
    return info;
}

static void expect(const char *small, const char *large, machine_t machine)
{
    placement_scores_t scores;
    judge(machine, &scores);
    if (machine.without_nccl)
        scores.nccl = 0;
    bool one_host = machine.size == machine.per_host;
    assert_string_equal(winner(&scores, scores.small_kernels, one_host), small);
    assert_string_equal(winner(&scores, scores.kernels, one_host), large);
}

static const int own[] = {0, 1, 2, 3, 4, 5, 6, 7};
static const int shared[GPUS] = {0};
static const uint32_t all[] = {0xfe, 0xfd, 0xfb, 0xf7, 0xef, 0xdf, 0xbf, 0x7f};
static const uint32_t none[GPUS] = {0};

UNIT(own_kernels_take_small_calls_on_two_gpus_or_full_nvlink)
{
    /* A DGX-1: two cliques of four, and a link from each GPU to its counterpart. */
    const uint32_t cube[] = {0x1e, 0x2d, 0x4b, 0x87, 0xe1, 0xd2, 0xb4, 0x78};
    expect("kernels", "nccl", (machine_t){8, 8, own, all, .nvlinks = all});
    expect("kernels", "nccl", (machine_t){4, 4, own, cube, .nvlinks = cube});
    expect("kernels", "nccl", (machine_t){2, 2, own, .peers = all});
    expect("nccl", "nccl", (machine_t){8, 8, own, cube, .nvlinks = cube});
    expect("kernels", "kernels", (machine_t){8, 8, own, all, all, .without_nccl = true});
}

UNIT(nccl_takes_pcie_bridged_pairs_hidden_gpus_and_several_hosts)
{
    const uint32_t bridges[] = {0x2, 0x1, 0x8, 0x4};
    expect("nccl", "nccl", (machine_t){4, 4, own, .peers = all});
    expect("nccl", "nccl", (machine_t){4, 4, own, all, .nvlinks = bridges});
    expect("nccl", "nccl", (machine_t){2, 2, own, .peers = none});
    expect("nccl", "nccl", (machine_t){2, 2, own, all, all, .sees_only_its_own = true});
    expect("nccl", "nccl", (machine_t){16, 8, own, all, .nvlinks = all});
}

UNIT(without_nccl_what_peers_can_map_decides)
{
    expect("kernels", "kernels", (machine_t){4, 4, own, all, .without_nccl = true});
    expect("staged", "staged", (machine_t){2, 2, own, none, .without_nccl = true});
    expect("plans", "plans", (machine_t){16, 8, own, all, all, .without_nccl = true});
}

UNIT(nccl_takes_mig_slices_only_if_each_has_a_host)
{
    expect("staged", "staged", (machine_t){2, 2, own, none, .slices = true});
    expect("plans", "plans", (machine_t){4, 2, own, none, .slices = true});
    expect("nccl", "nccl", (machine_t){2, 1, own, none, .slices = true});
    expect("leader", "leader", (machine_t){2, 2, shared, none, .slices = true});
}

UNIT(processes_that_share_a_gpu_never_spin)
{
    expect("leader", "leader", (machine_t){4, 4, shared, .peers = none});
    expect("leader", "leader", (machine_t){4, 4, (int[]){0, 0, 1, 1}, all, .nvlinks = all});
    expect("staged", "staged", (machine_t){4, 4, (int[]){0, 0, 1, 1}, .peers = all});
    expect("staged", "staged", (machine_t){4, 4, (int[]){0, 0, 1, 1}, .peers = none});
    expect("staged", "staged", (machine_t){2, 1, .gpus = own}); /* two containers with one GPU */
    expect("leader", "leader", (machine_t){2, 2, .gpus = (int[]){-1, 0}});
    expect("staged", "staged", (machine_t){2, 2, (int[]){-1, 0}, .peers = all});
}

UNIT(threads_on_one_gpu_run_kernels_side_by_side_if_it_has_the_queues)
{
    expect("kernels", "kernels", (machine_t){4, 4, shared, .threads = true});
    expect("leader", "leader", (machine_t){8, 8, shared, .threads = true});
    expect("kernels", "kernels", (machine_t){8, 8, shared, .threads = true, .queues = 32});
}

UNIT(only_threads_on_the_same_gpu_share_its_queues)
{
    placement_scores_t scores;
    const int pairs[] = {0, 0, 1, 1};
    assert_int_equal(judge((machine_t){4, 4, shared, .threads = true}, &scores).threads, 4);
    assert_int_equal(judge((machine_t){4, 4, pairs, all, .threads = true}, &scores).threads, 2);
    assert_int_equal(judge((machine_t){4, 4, own, all, .threads = true}, &scores).threads, 1);
    assert_int_equal(judge((machine_t){4, 4, shared, .threads = false}, &scores).threads, 1);
}

UNIT(gpu_ids_make_one_gpu_count_as_several)
{
    expect("kernels", "nccl", (machine_t){8, 8, shared, .threads = true, .gpu_ids = true});
    expect("kernels", "nccl", (machine_t){3, 3, shared, .gpu_ids = true});
}
