#include "coll/placement.h"

#include <stdlib.h>
#include <string.h>

static placement_team_info_t info_of(const tutti_team_info_t *infos, int rank)
{
    placement_team_info_t info;
    memcpy(&info, &infos[rank], sizeof(info));
    return info;
}

static void judge_pair(const tutti_gpu_t *a, const tutti_gpu_t *b, placement_info_t *info)
{
    bool known = a->known && b->known;
    bool same = known ? a->identity == b->identity : a->is_only && b->is_only;
    /* An index means the same GPU only to processes that see the same ones. */
    bool peers =
        known && a->view == b->view && a->peers >> b->index & 1 && b->peers >> a->index & 1;
    info->reachable &= same || peers;
}

static int compare_identities(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(uint64_t));
}

/* Containers on one machine are different hosts, and may still share a GPU. */
static bool judge_sharing(const tutti_group_t *group, const tutti_team_info_t *infos,
                          placement_info_t *info)
{
    uint64_t *identities = calloc((unsigned)group->size, sizeof(uint64_t));
    if (!identities)
        return false;
    for (int rank = 0; rank < group->size; rank++)
        identities[rank] = info_of(infos, rank).gpu.identity;
    qsort(identities, (size_t)group->size, sizeof(uint64_t), compare_identities);
    for (int i = 1; i < group->size; i++)
        info->separate &= identities[i - 1] != identities[i];
    free(identities);
    return true;
}

bool placement_judge(const tutti_group_t *group, const tutti_team_info_t *infos,
                     placement_info_t *info)
{
    /* A linked list of each host's ranks: `latest` has the head for each host, and `previous` the
     * link for each rank. Entries are ranks plus 1, so that 0 ends a list. */
    int *latest = calloc((size_t)group->job->size + (size_t)group->size, sizeof(int));
    if (!latest)
        return false;
    int *previous = latest + group->job->size;
    *info = (placement_info_t){true, true, true, group->one_host};
    for (int rank = 0; rank < group->size; rank++) {
        placement_team_info_t own = info_of(infos, rank);
        int host = group->job->localities[group->world_ranks[rank]].host;
        info->separate &= own.gpu.known;
        info->has_nvlink &= own.gpu.has_nvlink;
        info->one_process &= own.process == info_of(infos, 0).process;
        previous[rank] = latest[host];
        latest[host] = rank + 1;
        for (int other = previous[rank]; other > 0; other = previous[other - 1]) {
            placement_team_info_t theirs = info_of(infos, other - 1);
            judge_pair(&own.gpu, &theirs.gpu, info);
        }
    }
    free(latest);
    return judge_sharing(group, infos, info);
}

placement_scores_t placement_scores(const placement_info_t *info, bool one_host)
{
    enum { IF_FORCED = 1, THROUGH_HOST = 10, GOOD = 40, BETTER = 50, BEST = 60 };
    bool own_kernels = one_host && info->separate && info->reachable;
    return (placement_scores_t){
        .staged = THROUGH_HOST,
        .leader = info->reachable ? GOOD : IF_FORCED,
        .flags = own_kernels ? BEST : IF_FORCED,
        .nccl = info->separate ? BETTER : IF_FORCED,
    };
}
