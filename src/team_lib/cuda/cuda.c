/* The library's table, and its candidates. Nothing here initialises CUDA. */
#include "team_lib/cuda/cuda.h"

#include <stdlib.h>
#include <string.h>

#include "team_lib/cuda/arena/arena.h"
#include "utils/reason.h"

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
/* The collectives that move data, and whose sizes every rank knows. */
#define WITH_DATA                                                                        \
    (BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) | BIT(SCAN) | BIT(EXSCAN) |           \
     BIT(REDUCE_SCATTER) | BIT(ALLGATHER) | BIT(ALLTOALL) | BIT(GATHER) | BIT(SCATTER) | \
     BIT(REDUCE_SCATTERV) | BIT(ALLGATHERV))

static const tutti_algorithm_t algorithms[] = {
    [CUDA_LEADER] = {"leader", WITH_DATA},
    [CUDA_ONE_SHOT] = {"one_shot", TUTTI_BIT(TUTTI_COLLECTIVE_COUNT) - 1},
    [CUDA_TWO_SHOT] = {"two_shot", BIT(ALLREDUCE)},
    [CUDA_STAGED] = {"staged", WITH_DATA},
    [CUDA_COMPRESSED] = {"compressed", COMPRESSIBLE_COLLECTIVES},
    {0},
};

/* A rank's own kernels take the calls up to here from NCCL. Beyond it the links are the limit, and
 * an NVLink switch that reduces moves fewer bytes over them. `tutti tune` measures the line. */
#define MAX_MIDDLE_BYTES (4 * MIB)
/* An allreduce takes two shots once one would have each rank send more than this. */
#define MAX_ONE_SHOT_BYTES (256 * KIB)

typedef struct {
    placement_team_info_t placement;
    arena_team_info_t arena;
} team_info_t;

_Static_assert(sizeof(team_info_t) <= sizeof(tutti_team_info_t), "it is the library's team info");

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    cuda_services = services;
    return accept_unless(cuda_memory_load(services->memory(TUTTI_MEMORY_HOST)), reason);
}

static void team_close(void *state, bool declined)
{
    cuda_team_t *team = state;
    arena_close(team->arena, !declined);
    for (scratch_t kind = 0; kind < SCRATCH_KINDS; kind++)
        pool_give(team->scratch[kind]);
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        for (int priority = 0; priority < 2; priority++) {
            if (team->streams[device][priority] && !cuda_enter(device)) {
                cudaStreamDestroy(team->streams[device][priority]);
                cuda_leave();
            }
        }
    }
    if (team->last_enqueued.event && !cuda_enter(team->last_enqueued.device)) {
        cuda_executor.destroy_event(team->last_enqueued.event);
        cuda_leave();
    }
    free(team);
}

static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    (void)state;
    cuda_team_t *team = *result = calloc(1, sizeof(*team));
    if (!team)
        return accept_unless("out of memory", reason);
    team_info_t own = {.placement = placement_own(group->job, cuda_process_id())};
    team->group = group;
    team->subgroups = (subgroups_t){cuda_services, group, .barred = {[FLAT] = "cuda"}};
    team->arena = arena_new(group, &own.arena);
    memcpy(info, &own, sizeof(own));
    return true;
}

static void add_candidates(const cuda_team_t *team, cuda_algorithm_t algorithm,
                           unsigned collectives, size_t first_byte, size_t last_byte, int score)
{
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (collectives & TUTTI_BIT(collective))
            cuda_services->add_candidate(
                team->group, &(tutti_candidate_t){collective, TUTTI_MEMORY_CUDA, first_byte,
                                                  last_byte, (int)algorithm, score,
                                                  .order = TUTTI_ORDER_SERIAL, .keeps_tree = true,
                                                  .compresses = algorithm == CUDA_COMPRESSED});
}

/* Where two scores are equal, one_shot wins. */
static void add_kernels(const cuda_team_t *team, const placement_scores_t *scores)
{
    unsigned collectives = algorithms[CUDA_ONE_SHOT].collectives;
    size_t two_shots_from = MAX_ONE_SHOT_BYTES / (size_t)max_int(team->group->size - 1, 1) + 1;
    if (!arena_has_room_for_blocks(team->arena))
        collectives &= ~(BIT(ALLTOALLV) | BIT(GATHERV) | BIT(SCATTERV));
    add_candidates(team, CUDA_ONE_SHOT, collectives, 0, SIZE_MAX, scores->kernels);
    add_candidates(team, CUDA_TWO_SHOT, BIT(ALLREDUCE), 0, SIZE_MAX, scores->kernels);
    if (scores->kernels == PLACEMENT_IF_FORCED)
        return;
    add_candidates(team, CUDA_TWO_SHOT, BIT(ALLREDUCE), two_shots_from, SIZE_MAX,
                   scores->kernels + 1);
    if (scores->small_kernels == scores->kernels)
        return;
    add_candidates(team, CUDA_ONE_SHOT, WITH_DATA | BIT(BARRIER), 0, MAX_MIDDLE_BYTES,
                   scores->small_kernels);
    add_candidates(team, CUDA_TWO_SHOT, BIT(ALLREDUCE), two_shots_from, MAX_MIDDLE_BYTES,
                   scores->small_kernels + 1);
}

/* All ranks keep their arenas, or none does. */
static const char *attach_arena(cuda_team_t *team, const tutti_team_info_t *infos)
{
    arena_team_info_t arenas[ARENA_MAX_RANKS];
    bool is_usable = team->arena && team->placement.reachable;
    for (int rank = 0; is_usable && rank < team->group->size; rank++) {
        team_info_t info;
        memcpy(&info, &infos[rank], sizeof(info));
        arenas[rank] = info.arena;
        is_usable = info.arena.owner != 0;
    }
    if (is_usable)
        return arena_attach(team->arena, arenas, &team->placement);
    arena_close(team->arena, false);
    team->arena = NULL;
    return NULL;
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    cuda_team_t *team = state;
    const tutti_group_t *group = team->group;
    if (!placement_judge(group, infos, &team->placement))
        return TUTTI_ERR_NO_MEMORY;
    const char *problem = attach_arena(team, infos);
    if (problem)
        return cuda_services->fail(group, TUTTI_ERR_SYSTEM, "%s", problem);
    placement_scores_t scores = placement_scores(&team->placement, group);
    add_candidates(team, CUDA_STAGED, WITH_DATA, 0, SIZE_MAX, scores.staged);
    if (group->one_host)
        add_candidates(team, CUDA_LEADER, WITH_DATA, 0, SIZE_MAX, scores.leader);
    else
        add_candidates(team, CUDA_COMPRESSED, COMPRESSIBLE_COLLECTIVES, 0, SIZE_MAX, scores.staged);
    if (team->arena)
        add_kernels(team, &scores);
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
    .queues = &cuda_queues,
    .launcher = &arena_launcher,
    .load = load,
    .job_open = job_open,
    .job_close = job_close,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_clone = cuda_team_clone,
    .team_close = team_close,
};
