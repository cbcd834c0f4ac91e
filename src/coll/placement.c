#include "coll/placement.h"

#include <stdlib.h>
#include <string.h>

#include "utils/basics.h"

/* A rank's kernels come on its caller's stream or on the library's. */
enum { QUEUES_PER_RANK = 2 };

static placement_team_info_t info_of(const tutti_team_info_t *infos, int rank)
{
    placement_team_info_t info;
    memcpy(&info, &infos[rank], sizeof(info));
    return info;
}

static bool on_same_gpu(const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    return a->known && b->known ? a->identity == b->identity : a->is_only && b->is_only;
}

/* An index means the same GPU only to processes that see the same ones. */
static bool are_peers(const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    return a->known && b->known && a->view == b->view && a->peers >> b->index & 1 &&
           b->peers >> a->index & 1;
}

static bool are_linked(const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    return are_peers(a, b) && a->nvlinks >> b->index & 1 && b->nvlinks >> a->index & 1;
}

bool placement_trusts(const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    return on_same_gpu(a, b) || are_linked(a, b);
}

static void judge_pair(const placement_team_info_t *one, const placement_team_info_t *other,
                       placement_info_t *info)
{
    const tutti_gpu_t *a = &one->gpu;
    const tutti_gpu_t *b = &other->gpu;
    bool same = on_same_gpu(a, b);
    info->reachable &= same || are_peers(a, b);
    info->trusted &= placement_trusts(a, b);
    info->full_nvlink &= same ? one->gpu_id != other->gpu_id : are_linked(a, b);
    info->has_slices |= !same && a->is_slice && b->is_slice;
    info->has_threads |= one->process == other->process;
    info->time_sliced |= same && one->process != other->process;
}

/* Each rank with those before it on its host. */
static bool judge_pairs(const tutti_group_t *group, const tutti_team_info_t *infos,
                        placement_info_t *info)
{
    /* A linked list of each host's ranks: `latest` has the head for each host, and `previous` the
     * link for each rank. Entries are ranks plus 1, so that 0 ends a list. */
    int *latest = calloc((size_t)group->job->size + (size_t)group->size, sizeof(int));
    if (!latest)
        return false;
    int *previous = latest + group->job->size;
    for (int rank = 0; rank < group->size; rank++) {
        placement_team_info_t own = info_of(infos, rank);
        int host = group->job->localities[group->world_ranks[rank]].host;
        int sharers = 1;
        int threads = 1;
        previous[rank] = latest[host];
        latest[host] = rank + 1;
        for (int other = previous[rank]; other > 0; other = previous[other - 1]) {
            placement_team_info_t theirs = info_of(infos, other - 1);
            judge_pair(&own, &theirs, info);
            bool is_shared = on_same_gpu(&own.gpu, &theirs.gpu);
            sharers += is_shared;
            threads += is_shared && own.process == theirs.process;
        }
        info->sharers = max_int(info->sharers, sharers);
        info->threads = max_int(info->threads, threads);
        info->lacks_queues |= threads > 1 && threads * QUEUES_PER_RANK > own.gpu.queues;
    }
    free(latest);
    return true;
}

static int compare_gpus(const void *left, const void *right)
{
    const placement_team_info_t *a = left;
    const placement_team_info_t *b = right;
    if (a->gpu.identity != b->gpu.identity)
        return a->gpu.identity < b->gpu.identity ? -1 : 1;
    return (a->gpu_id > b->gpu_id) - (a->gpu_id < b->gpu_id);
}

/* Containers on one machine are different hosts, and may still share a GPU. */
static bool judge_sharing(const tutti_group_t *group, const tutti_team_info_t *infos,
                          placement_info_t *info)
{
    placement_team_info_t *sorted = calloc((unsigned)group->size, sizeof(*sorted));
    if (!sorted)
        return false;
    for (int rank = 0; rank < group->size; rank++)
        sorted[rank] = info_of(infos, rank);
    qsort(sorted, (size_t)group->size, sizeof(*sorted), compare_gpus);
    for (const placement_team_info_t *own = sorted + 1; own < sorted + group->size; own++) {
        const placement_team_info_t *before = own - 1;
        info->separate &= compare_gpus(before, own) != 0;
        info->time_sliced |=
            on_same_gpu(&before->gpu, &own->gpu) && before->process != own->process;
    }
    free(sorted);
    return true;
}

bool placement_judge(const tutti_group_t *group, const tutti_team_info_t *infos,
                     placement_info_t *info)
{
    *info = (placement_info_t){.reachable = true,
                               .trusted = true,
                               .separate = true,
                               .full_nvlink = true,
                               .one_process = group->one_host};
    placement_team_info_t first = info_of(infos, 0);
    for (int rank = 0; rank < group->size; rank++) {
        placement_team_info_t own = info_of(infos, rank);
        info->separate &= own.gpu.known;
        info->one_process &= own.process == first.process && own.gpu_id == first.gpu_id;
    }
    return judge_pairs(group, infos, info) && judge_sharing(group, infos, info);
}

static int score_if(bool suits, int score)
{
    return suits ? score : PLACEMENT_IF_FORCED;
}

placement_scores_t placement_scores(const placement_info_t *info, const tutti_group_t *group)
{
    bool runs_side_by_side = info->separate || !(info->time_sliced || info->lacks_queues);
    bool has_kernels = group->one_host && info->reachable && runs_side_by_side;
    /* Over PCIe, GPUs that all write to each other at once fill the root complex. */
    bool beats_nccl = has_kernels && (group->size <= 2 || info->full_nvlink);
    /* Between hosts a plan keeps a kernel waiting for the host, which a shared GPU cannot afford.
     */
    bool must_not_spin = !group->one_host && info->time_sliced && !info->separate;
    /* A sub-team has no launchers, and there a leader beats the way through the host. */
    bool has_leader = !info->separate || (group->is_sub_team && info->full_nvlink);
    return (placement_scores_t){
        .staged = must_not_spin ? PLACEMENT_GOOD : PLACEMENT_LAST_RESORT,
        .leader = score_if(info->trusted && has_leader, PLACEMENT_GOOD),
        .nccl = score_if(info->separate && !info->has_slices, PLACEMENT_NCCL),
        .small_kernels = score_if(has_kernels, beats_nccl ? PLACEMENT_BEST : PLACEMENT_BETTER),
        .kernels = score_if(has_kernels, PLACEMENT_BETTER),
    };
}
