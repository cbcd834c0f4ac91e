/* The library's table, its candidates and its launcher. A team's state is its connections. */
#include <string.h>

#include "coll/placement.h"
#include "coll/traits.h"
#include "team_lib/nccl/algorithms.h"
#include "team_lib/nccl/connections.h"
#include "utils/reason.h"

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
#define ALL_COLLECTIVES (TUTTI_BIT(TUTTI_COLLECTIVE_COUNT) - 1)
#define SCANS (BIT(SCAN) | BIT(EXSCAN))
#define REDUCTIONS \
    (BIT(ALLREDUCE) | BIT(REDUCE) | BIT(REDUCE_SCATTER) | BIT(REDUCE_SCATTERV) | SCANS)

enum { NCCL_AUTO, NCCL_EXCHANGE };

static const tutti_algorithm_t algorithms[] = {
    [NCCL_AUTO] = {"auto", ALL_COLLECTIVES & ~SCANS},
    [NCCL_EXCHANGE] = {"exchange", REDUCTIONS},
    {0},
};

/* ---- The launcher ---- */

static tutti_status_t connect_with(void *team, const tutti_transport_t *transport, int device,
                                   int peer)
{
    connections_listen(team, transport, device);
    if (peer != TUTTI_ANY_RANK)
        return connections_need_pair(team, peer, false);
    /* In a job that connects lazily, `ready` asks for the team's communicator instead. */
    return connections_group(team)->job->connects_lazily ? TUTTI_OK
                                                         : connections_need_team(team, false);
}

static tutti_status_t ready(const tutti_task_t *task)
{
    const tutti_args_t *args = task->args;
    if (traits_of(args)->point_to_point)
        return connections_need_pair(task->team, args->root, task->captured);
    if (traits_of(args)->sizes_are_pairwise)
        return connections_need_transfers(task->team, task);
    return connections_need_team(task->team,
                                 task->algorithm == NCCL_EXCHANGE || auto_needs_all_pairs(args));
}

static const char *launch_algorithm(communicator_t *communicator, const tutti_task_t *task,
                                    const tutti_launch_t *launch)
{
    if (task->args->bytes == 0 && !traits_of(task->args)->sizes_are_pairwise)
        return communicator_barrier(communicator, launch->stream);
    if (task->algorithm == NCCL_EXCHANGE)
        return exchange_launch(communicator, task, launch);
    return auto_launch(communicator, task, launch);
}

static const char *launch_call(const tutti_task_t *task, const tutti_launch_t *launch)
{
    communicator_t *communicator = connections_find(task->team, task);
    if (!task->captured)
        return launch_algorithm(communicator, task, launch);
    capture_t *capture;
    const char *problem =
        replays_before_call(communicator_replays(communicator), task, launch->stream, &capture);
    if (!problem)
        problem = launch_algorithm(communicator, task, launch);
    return problem ? problem : replays_after_call(capture, launch->stream);
}

static tutti_status_t check(void *team)
{
    return connections_check(team);
}

/* NCCL does not say when a kernel has begun, so only replays are known to wait. */
static bool is_waiting(void *team, bool captured, tutti_device_wait_t *wait)
{
    return captured && connections_find_waiting_replay(team, wait);
}

static void abort_team(void *team, bool is_orderly)
{
    connections_end(team, is_orderly);
}

static const tutti_launcher_t launcher = {
    .algorithms = 1U << NCCL_AUTO | 1U << NCCL_EXCHANGE,
    .connect = connect_with,
    .ready = ready,
    .launch = launch_call,
    .check = check,
    .is_waiting = is_waiting,
    .abort = abort_team,
};

/* ---- The job and its teams ---- */

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    nccl_services = services;
    return accept_unless(services->queues() ? NULL : "it needs the cuda team library", reason);
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    (void)address;
    (void)reason;
    *state = (void *)job;
    return true;
}

static bool delivered(void *job)
{
    return communicators_are_done(job);
}

/* NCCL is large, and so is opened only for a rank that has chosen its GPU. */
static const char *why_not_serve(const tutti_group_t *group)
{
    if (!group->job->gpu.known)
        return "this thread has no current GPU";
    if (group->size == 1)
        return "the team has one rank";
    if (group->is_sub_team)
        return "it takes no nested calls";
    return nccl_open(group->job);
}

static bool team_open(void *job, const tutti_group_t *group, void **team, tutti_team_info_t *info,
                      tutti_reason_t *reason)
{
    placement_team_info_t own = placement_own(job, 0);
    memcpy(info, &own, sizeof(own));
    const char *problem = why_not_serve(group);
    if (!problem && !(*team = connections_new(group)))
        problem = "out of memory";
    return accept_unless(problem, reason);
}

static void add_candidates(const tutti_group_t *group, tutti_candidate_t candidate)
{
    candidate.memory = TUTTI_MEMORY_CUDA;
    candidate.last_byte = SIZE_MAX;
    for (; candidate.collective < TUTTI_COLLECTIVE_COUNT; candidate.collective++)
        if (algorithms[candidate.algorithm].collectives & TUTTI_BIT(candidate.collective))
            nccl_services->add_candidate(group, &candidate);
}

/* The exchange passes through scratch, and so yields to Tutti's own kernels at every size. */
static tutti_status_t team_connect(void *team, const tutti_team_info_t *infos)
{
    const tutti_group_t *group = connections_group(team);
    placement_info_t placement;
    if (!placement_judge(group, infos, &placement))
        return TUTTI_ERR_NO_MEMORY;
    int score = placement_scores(&placement, group).nccl;
    add_candidates(group, (tutti_candidate_t){.algorithm = NCCL_AUTO,
                                              .score = score,
                                              .order = TUTTI_ORDER_ANY,
                                              .accepts = auto_keeps_arithmetic});
    add_candidates(group, (tutti_candidate_t){.algorithm = NCCL_EXCHANGE,
                                              .score = min_int(score, PLACEMENT_GOOD),
                                              .order = TUTTI_ORDER_SERIAL,
                                              .keeps_tree = true});
    return TUTTI_OK;
}

static void team_close(void *team, bool declined)
{
    (void)declined;
    connections_free(team);
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "nccl",
    .summary = "CUDA memory, for ranks with a GPU each, over NCCL",
    .algorithms = algorithms,
    .launcher = &launcher,
    .load = load,
    .job_open = job_open,
    .delivered = delivered,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
};
