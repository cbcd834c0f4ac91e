/* The library's table, and its candidates. Nothing here initialises CUDA. */
#include "team_lib/cuda/cuda.h"

#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
/* The collectives that move data, and whose sizes every rank knows. */
#define WITH_DATA                                                                        \
    (BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) | BIT(SCAN) | BIT(EXSCAN) |           \
     BIT(REDUCE_SCATTER) | BIT(ALLGATHER) | BIT(ALLTOALL) | BIT(GATHER) | BIT(SCATTER) | \
     BIT(REDUCE_SCATTERV) | BIT(ALLGATHERV))

static const tutti_algorithm_t algorithms[] = {
    [CUDA_LEADER] = {"leader", WITH_DATA},
    [CUDA_ONE_SHOT] = {"one_shot", WITH_DATA},
    [CUDA_TWO_SHOT] = {"two_shot", BIT(ALLREDUCE)},
    [CUDA_STAGED] = {"staged", WITH_DATA},
    {0},
};

static bool accept_unless(const char *problem, tutti_reason_t *reason)
{
    text_format(reason->text, sizeof(reason->text), "%s", problem ? problem : "");
    return !problem;
}

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    cuda_services = services;
    return accept_unless(cuda_memory_load(services->memory(TUTTI_MEMORY_HOST)), reason);
}

static void team_close(void *state, bool declined)
{
    cuda_team_t *team = state;
    (void)declined;
    for (scratch_t kind = 0; kind < SCRATCH_KINDS; kind++)
        pool_give(team->scratch[kind]);
    for (int priority = 0; priority < 2; priority++)
        if (team->streams[priority])
            cudaStreamDestroy(team->streams[priority]);
    if (team->last_enqueued.event)
        cudaEventDestroy(team->last_enqueued.event);
    free(team);
}

static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    (void)state;
    placement_team_info_t own = placement_own(group->job, cuda_process_id());
    memcpy(info, &own, sizeof(own));
    cuda_team_t *team = *result = calloc(1, sizeof(*team));
    if (!team)
        return accept_unless("out of memory", reason);
    team->group = group;
    team->subgroups = (subgroups_t){cuda_services, group, .barred = {[FLAT] = "cuda"}};
    return true;
}

static void add_candidate(const cuda_team_t *team, cuda_algorithm_t algorithm, size_t first_byte,
                          int score)
{
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (algorithms[algorithm].collectives & TUTTI_BIT(collective))
            cuda_services->add_candidate(team->group,
                                         &(tutti_candidate_t){collective, TUTTI_MEMORY_CUDA,
                                                              first_byte, SIZE_MAX, (int)algorithm,
                                                              score, .order = TUTTI_ORDER_SERIAL});
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    cuda_team_t *team = state;
    const tutti_group_t *group = team->group;
    if (!placement_judge(group, infos, &team->placement))
        return TUTTI_ERR_NO_MEMORY;
    placement_scores_t scores = placement_scores(&team->placement, group);
    add_candidate(team, CUDA_STAGED, 0, scores.staged);
    if (group->one_host)
        add_candidate(team, CUDA_LEADER, 0, scores.leader);
    return TUTTI_OK;
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    (void)job, (void)state, (void)address, (void)reason;
    cuda_note_job(1);
    return true;
}

static void job_close(void *state)
{
    (void)state;
    cuda_note_job(-1);
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "cuda",
    .summary = "CUDA memory: kernels within a host, and pinned memory between hosts",
    .algorithms = algorithms,
    .makes_sub_teams = true,
    .cuda_memory = &cuda_memory,
    .cuda_executor = &cuda_executor,
    .streams = &cuda_streams,
    .load = load,
    .job_open = job_open,
    .job_close = job_close,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_clone = cuda_team_clone,
    .team_close = team_close,
};
