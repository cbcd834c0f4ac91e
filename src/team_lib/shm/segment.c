/* The life of a control segment's regions, and the slow paths of its steps.
 *
 * A region is live while its owner has the team, then retired, and freed once every rank of the
 * team is detached from it. For that it has a membership word for each rank:
 *
 *   invited -> attached    by the rank, when it connects the team
 *   attached -> detached   by the rank, when it closes the team; or by the owner of a retired
 *                          region, if the rank has died or left the job
 *   invited -> detached    by the owner, when it retires the region. No call runs on a team until
 *                          all ranks have connected it, so this one's creation has failed.
 *
 * Each move is a compare-and-swap, and whoever detaches a rank then counts `users` down, as its
 * last access. The values of `invited` and `attached` come from the team's id, so a rank that comes
 * too late changes nothing, whatever the memory is used for by then.
 *
 * An owner looks at a few retired regions at a time, in turn, so nothing costs more for there being
 * many. It keeps one that is free for its next team: getting a region's pages from the kernel and
 * giving them back takes several times as long as the rest of making a team of two. */
#include "team_lib/shm/segment.h"

#include <stdlib.h>
#include <string.h>

/* Each team retires one region and looks at twice this many, so the list does not grow. */
enum { REGIONS_PER_SWEEP = 2 };

/* All that the owner needs of a team after closing it. */
typedef struct retired_region {
    list_t link;
    region_t *region;
    _Atomic uint64_t *members;
    uint64_t attached;
    size_t bytes;
    int node;
    bool is_reusable;
    int size;
    int world_ranks[];
} retired_region_t;

static const tutti_memory_ops_t *memory_of(const segment_owner_t *owner)
{
    return owner->services->memory(TUTTI_MEMORY_HOST);
}

/* Once this rank has left the job, peers free their regions without waiting for it, and it no
 * longer learns who else is gone. */
static bool has_left(const segment_owner_t *owner)
{
    return owner->services->gone(owner->job, owner->job->rank);
}

/* ---- Membership ---- */

enum { DETACHED = 0 };

static uint64_t invited_value(const segment_t *segment)
{
    return hash_mix(0, segment->group->id) << 2 | 1;
}

static uint64_t attached_value(const segment_t *segment)
{
    return invited_value(segment) + 1;
}

static size_t members_offset(int fifo_count)
{
    return sizeof(region_t) + (size_t)fifo_count * FIFO_CELLS * sizeof(cell_t);
}

static _Atomic uint64_t *members_of(const segment_t *segment, region_t *region)
{
    return (_Atomic uint64_t *)((char *)region + members_offset(segment->fifo_count));
}

static bool is_attached(const segment_t *segment, region_t *region)
{
    return region && members_of(segment, region)[segment->rank] == attached_value(segment);
}

static bool attach(const segment_t *segment, region_t *region)
{
    uint64_t expected = invited_value(segment);
    return atomic_compare_exchange_strong(&members_of(segment, region)[segment->rank], &expected,
                                          attached_value(segment));
}

/* Does nothing unless the member is in the state `from`. */
static void detach(region_t *region, _Atomic uint64_t *member, uint64_t from)
{
    if (atomic_compare_exchange_strong(member, &from, DETACHED))
        __atomic_fetch_sub(&region->users, 1, __ATOMIC_RELEASE);
}

/* ---- Retired regions ---- */

static bool has_users(const region_t *region)
{
    return __atomic_load_n(&region->users, __ATOMIC_ACQUIRE) != 0;
}

static void free_region(const segment_owner_t *owner, retired_region_t *retired)
{
    if (retired)
        memory_of(owner)->release(retired->region, NULL);
    free(retired);
}

static void replace_spare(segment_owner_t *owner, retired_region_t *spare)
{
    free_region(owner, owner->spare);
    owner->spare = spare;
}

/* Lets go of the region, or else puts it at the end of the list. */
static void reclaim(segment_owner_t *owner, retired_region_t *retired)
{
    if (has_users(retired->region) && !has_left(owner))
        for (int rank = 0; rank < retired->size; rank++)
            if (owner->services->gone(owner->job, retired->world_ranks[rank]))
                detach(retired->region, &retired->members[rank], retired->attached);
    if (has_users(retired->region)) {
        list_append(&owner->retired, &retired->link);
        owner->retired_count++;
        return;
    }
    if (retired->is_reusable)
        replace_spare(owner, retired);
    else
        free_region(owner, retired);
}

void segment_owner_open(segment_owner_t *owner, const tutti_services_t *services,
                        const tutti_job_t *job)
{
    *owner = (segment_owner_t){.services = services, .job = job};
    list_init(&owner->retired);
    owner->process = copy_name_process(&owner->stamp);
}

void segment_owner_sweep(segment_owner_t *owner, size_t max_regions)
{
    for (size_t left = min_size(max_regions, owner->retired_count); left > 0; left--) {
        retired_region_t *oldest = LIST_FIRST(&owner->retired, retired_region_t, link);
        list_remove(&oldest->link);
        owner->retired_count--;
        reclaim(owner, oldest);
    }
}

/* The heap outlives the job, and frees what is left when the last peers have detached. */
void segment_owner_close(segment_owner_t *owner)
{
    segment_owner_sweep(owner, SIZE_MAX);
    replace_spare(owner, NULL);
    LIST_FOR_EACH (retired, &owner->retired, retired_region_t, link) {
        memory_of(owner)->release(retired->region, &retired->region->users);
        free(retired);
    }
}

/* ---- Opening and closing ---- */

/* The NUMA node of most of the other ranks, if there is such a majority; else any of theirs. */
static int readers_node(const tutti_group_t *group)
{
    int node = -1;
    for (int rank = 0, lead = 0; rank < group->size; rank++) {
        if (rank == group->rank)
            continue;
        int theirs = group->job->localities[group->world_ranks[rank]].node;
        node = lead == 0 ? theirs : node;
        lead += theirs == node ? 1 : -1;
    }
    return node;
}

static bool take_spare(segment_t *segment, size_t bytes, int node)
{
    retired_region_t *spare = segment->owner->spare;
    if (!spare || spare->bytes != bytes || spare->node != node)
        return false;
    segment->own = segment->regions[segment->rank] = memset(spare->region, 0, sizeof(region_t));
    segment->owner->spare = NULL;
    free(spare);
    return true;
}

static const char *allocate_region(segment_t *segment, size_t bytes)
{
    const tutti_memory_ops_t *memory = memory_of(segment->owner);
    int node = segment->retired->node = readers_node(segment->group);
    segment->retired->bytes = bytes;
    if (take_spare(segment, bytes, node))
        return NULL;
    replace_spare(segment->owner, NULL);
    void *region;
    const char *problem = memory->reserve(bytes, &region);
    if (problem)
        return problem;
    problem = memory->commit(region, bytes, node);
    if (problem)
        memory->release(region, NULL);
    else
        segment->own = segment->regions[segment->rank] = region;
    return problem;
}

static void initialise_region(segment_t *segment)
{
    region_t *region = segment->own;
    region->users = (uint32_t)segment->size;
    region->process = segment->owner->process;
    for (int rank = 0; rank < segment->size; rank++)
        atomic_init(&members_of(segment, region)[rank],
                    rank == segment->rank ? attached_value(segment) : invited_value(segment));
    for (size_t slot = 0; slot < (size_t)segment->fifo_count; slot++) {
        segment->fifos[slot] =
            (fifo_t){.step = NEAR_WRAP_64, .released_by_all = NEAR_WRAP_64, .slot = slot};
        atomic_init(&region->released[slot], NEAR_WRAP_64);
        for (int cell = 0; cell < FIFO_CELLS; cell++)
            atomic_init(&region->cells[slot][cell].ticket, NEAR_WRAP_64 - 1);
    }
}

const char *segment_open(segment_t *segment, segment_owner_t *owner, const tutti_group_t *group,
                         int fifo_count, size_t staging_bytes, tutti_team_info_t *info)
{
    ASSERT(fifo_count <= TUTTI_MAX_SLOTS);
    segment_owner_sweep(owner, REGIONS_PER_SWEEP);
    size_t size = (size_t)group->size;
    *info = (tutti_team_info_t){{[INFO_HAS_REGION] = false}};
    *segment = (segment_t){
        .rank = group->rank,
        .size = group->size,
        .regions = calloc(size, sizeof(region_t *)),
        .sleepers = group->job->sleepers,
        .staging_offset = round_up(members_offset(fifo_count) + size * sizeof(uint64_t), 4 * KIB),
        .fifo_count = fifo_count,
        .owner = owner,
        .group = group,
        .retired = malloc(sizeof(retired_region_t) + size * sizeof(int))};
    const char *problem = "out of memory";
    if (segment->regions && segment->retired)
        problem = allocate_region(segment, segment->staging_offset + staging_bytes);
    if (problem) {
        free(segment->regions);
        free(segment->retired);
        return problem;
    }
    initialise_region(segment);
    tutti_handle_t handle;
    memory_of(owner)->share(segment->own, sizeof(region_t), &handle);
    *info = (tutti_team_info_t){
        {[INFO_HAS_REGION] = true, [INFO_HEAP] = handle.owner, [INFO_OFFSET] = handle.offset}};
    return NULL;
}

bool segment_is_complete(const segment_t *segment, const tutti_team_info_t *infos)
{
    for (int rank = 0; rank < segment->size; rank++)
        if (!infos[rank].words[INFO_HAS_REGION])
            return false;
    return true;
}

tutti_status_t segment_attach(segment_t *segment, const tutti_team_info_t *infos)
{
    for (int rank = 0; rank < segment->size; rank++) {
        ASSERT(infos[rank].words[INFO_HAS_REGION]);
        if (segment->regions[rank])
            continue;
        tutti_handle_t handle = {.owner = infos[rank].words[INFO_HEAP],
                                 .offset = infos[rank].words[INFO_OFFSET]};
        void *region;
        const char *problem = memory_of(segment->owner)->map(&handle, &region);
        if (problem)
            return segment->owner->services->fail(segment->group, TUTTI_ERR_NO_MEMORY, "%s",
                                                  problem);
        if (!attach(segment, region))
            return TUTTI_IN_PROGRESS;
        segment->regions[rank] = region;
    }
    return TUTTI_OK;
}

bool segment_sees_peers(const segment_t *segment)
{
    return !has_left(segment->owner);
}

void segment_close(segment_t *segment)
{
    segment_owner_sweep(segment->owner, REGIONS_PER_SWEEP);
    retired_region_t *retired = segment->retired;
    retired->region = segment->own;
    retired->members = members_of(segment, segment->own);
    retired->attached = attached_value(segment);
    retired->size = segment->size;
    retired->is_reusable = !segment->shares_users;
    bool may_touch_peers = segment_sees_peers(segment);
    for (int rank = 0; rank < segment->size; rank++) {
        region_t *region = segment->regions[rank];
        if (region == segment->own || (region && may_touch_peers))
            detach(region, &members_of(segment, region)[segment->rank], retired->attached);
        detach(segment->own, &retired->members[rank], invited_value(segment));
        retired->world_ranks[rank] = segment->group->world_ranks[rank];
    }
    reclaim(segment->owner, retired);
    free(segment->regions);
}

/* ---- Slow paths ---- */

static uint64_t counter_of(const segment_t *segment, const fifo_t *fifo, int rank)
{
    uint64_t released =
        atomic_load_explicit(&segment->regions[rank]->released[fifo->slot], memory_order_acquire);
    ASSERT(!step_before(released, fifo->released_by_all) ||
           !is_attached(segment, segment->regions[rank]));
    segment->owner->counters_read++;
    return released;
}

/* Sets *bound to the least counter of those ranks, unless that is before `wanted`. It begins where
 * it last gave up, so a rank that waits reads one counter again and again, and not all. */
static bool read_counters(const segment_t *segment, fifo_t *fifo, ranks_t ranks, uint64_t wanted,
                          uint64_t *bound)
{
    int index = (fifo->laggard + segment->size - ranks.first) % segment->size;
    uint64_t least = fifo->step + FIFO_CELLS;
    for (int left = ranks.count; left > 0; left--, index++) {
        index = index < ranks.count ? index : 0;
        int rank = ranks_at(ranks, index, segment->size);
        uint64_t released = counter_of(segment, fifo, rank);
        if (step_before(released, wanted)) {
            fifo->laggard = rank;
            return false;
        }
        if (step_before(released, least))
            least = released;
    }
    *bound = least;
    return true;
}

static bool poll_some(const segment_t *segment, fifo_t *fifo, ranks_t readers, uint64_t step)
{
    if (readers.first == fifo->polled.first && readers.count == fifo->polled.count &&
        !step_before(fifo->released_by_polled, step))
        return true;
    if (!read_counters(segment, fifo, readers, step, &fifo->released_by_polled))
        return false;
    fifo->polled = readers;
    return true;
}

/* Calls take the slots in turn, so the next ones will ask about the other FIFOs. Reading those
 * counters now, while they are in the cache, saves a miss for each. */
bool segment_poll_releases(segment_t *segment, fifo_t *fifo, ranks_t readers, uint64_t step)
{
    ranks_t all = {0, segment->size};
    if (readers.count < segment->size && segment->size > 2)
        return poll_some(segment, fifo, readers, step);
    if (!read_counters(segment, fifo, all, step, &fifo->released_by_all))
        return false;
    for (fifo_t *other = segment->fifos; other < segment->fifos + segment->fifo_count; other++)
        if (other != fifo && other->released_by_all != other->step)
            read_counters(segment, other, all, other->released_by_all + 1, &other->released_by_all);
    return true;
}

void segment_fail(segment_t *segment)
{
    if ((segment->rank == 0 || segment_sees_peers(segment)) &&
        is_attached(segment, segment->regions[0]))
        segment->regions[0]->failed = true;
    atomic_thread_fence(memory_order_seq_cst);
}
