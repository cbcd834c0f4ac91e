/* Small calls in one step: every rank that has input publishes all of it, in its slot if it fits,
 * and takes what it needs from the others'. Up to 32 bytes, the only traffic is one cache line from
 * each of them. */
#include <string.h>

#include "team_lib/shm/shm.h"
#include "utils/reduce/reduce.h"

static bool is_from_root(const tutti_args_t *call)
{
    return call->collective == TUTTI_BROADCAST || call->collective == TUTTI_SCATTER;
}

static bool is_to_root(const tutti_args_t *call)
{
    return call->collective == TUTTI_REDUCE || call->collective == TUTTI_GATHER;
}

/* A writer leaves out the block that is for itself. */
static size_t published_bytes(const segment_t *segment, const tutti_args_t *call, size_t block)
{
    return call->src.per_rank ? block * ((size_t)segment->size - 1) : block;
}

/* Barrier and allreduce get code of their own, in which `plain` is a constant. */
ALWAYS_INLINE bool publish(shm_team_t *team, const tutti_args_t *call, bool plain)
{
    segment_t *segment = &team->segment;
    size_t block = call->src.count * call->element_size;
    size_t bytes = plain ? block : published_bytes(segment, call, block);
    bool in_slot = bytes <= SLOT_PAYLOAD;
    segment_slot_t *slot = in_slot || segment_released(segment, segment->step - SHM_AREAS + 1)
                               ? segment_claim(segment, segment->step)
                               : NULL;
    if (!slot)
        return false;
    char *to = in_slot ? slot->payload : shm_team_staging_of(segment, segment->rank, segment->step);
    size_t before = !plain && call->src.per_rank ? block * (size_t)segment->rank : bytes;
    if (before)
        memcpy(to, call->src.base, before);
    if (before < bytes)
        memcpy(to + before, call->src.base + before + block, bytes - before);
    slot->scale = call->scale;
    segment_publish(segment, slot, segment->step, team->task->signature);
    team->job->traffic.bytes += bytes;
    return true;
}

ALWAYS_INLINE void deliver(shm_team_t *team, const tutti_args_t *call, int first, int end)
{
    size_t block = call->src.count * call->element_size;
    void *output = call->dst.base;
    team->job->traffic.bytes += block * (size_t)(end - first);
    if (call->op) {
        reduce_on_host(&(tutti_local_reduce_t){call->type, call->op, .divisor = end,
                                               .source_count = end, .output_count = 1,
                                               .sources = team->sources, .outputs = &output,
                                               .scales = team->scales, .count = call->src.count});
        return;
    }
    for (int rank = first; rank < end; rank++) {
        char *to = call->dst.base + (call->dst.per_rank ? block * (size_t)rank : 0);
        if (to != team->sources[rank])
            memcpy(to, team->sources[rank], block);
    }
}

ALWAYS_INLINE tutti_status_t collect(shm_team_t *team, const tutti_args_t *call, bool plain)
{
    segment_t *segment = &team->segment;
    int own = segment->rank;
    bool from_root = !plain && is_from_root(call);
    int first = from_root ? call->root : 0;
    int end = from_root                                         ? first + 1
              : !plain && is_to_root(call) && own != call->root ? 0
                                                                : segment->size;
    size_t block = call->src.count * call->element_size;
    size_t stride = !plain && call->src.per_rank ? block : 0;
    bool in_slot = (plain ? block : published_bytes(segment, call, block)) <= SLOT_PAYLOAD;
    for (int rank = first + team->arrived; rank < end; rank++) {
        if (rank == own) {
            team->sources[rank] = stride ? call->src.base + stride * (size_t)own : call->src.base;
            team->scales[rank] = call->scale;
            continue;
        }
        const segment_slot_t *slot;
        tutti_status_t status = segment_read_for(segment, team->task, rank, segment->step, &slot);
        if (status != TUTTI_OK) {
            team->arrived = rank - first;
            return status;
        }
        team->sources[rank] =
            (in_slot ? slot->payload : shm_team_staging_of(segment, rank, segment->step)) +
            stride * (size_t)(own - (own > rank));
        team->scales[rank] = slot->scale;
        team->job->traffic.slots++;
    }
    if (block && end)
        deliver(team, call, first, end);
    if (end - first == segment->size)
        segment_assume_released(segment, segment->step);
    segment_release(segment);
    return TUTTI_OK;
}

ALWAYS_INLINE tutti_status_t advance(shm_team_t *team, const tutti_args_t *call, bool plain)
{
    if (!team->published && !(team->published = publish(team, call, plain)))
        return TUTTI_IN_PROGRESS;
    tutti_status_t status = collect(team, call, plain);
    segment_announce(&team->segment);
    return status;
}

tutti_status_t inline_test(shm_team_t *team, const tutti_args_t *call)
{
    bool plain = call->collective == TUTTI_BARRIER || call->collective == TUTTI_ALLREDUCE;
    return plain ? advance(team, call, true) : advance(team, call, false);
}

tutti_status_t inline_start(shm_team_t *team, const tutti_args_t *call)
{
    bool is_root = team->segment.rank == call->root;
    team->published = is_from_root(call) ? !is_root : is_to_root(call) && is_root;
    team->arrived = 0;
    return inline_test(team, call);
}
