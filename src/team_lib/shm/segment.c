#include "team_lib/shm/segment.h"

#include <stdlib.h>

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

const char *segment_open(segment_t *segment, const tutti_services_t *services,
                         const tutti_group_t *group, size_t staging_bytes, tutti_team_info_t *info)
{
    const tutti_memory_ops_t *memory = services->memory(TUTTI_MEMORY_HOST);
    *segment = (segment_t){.services = services,
                           .group = group,
                           .rank = group->rank,
                           .size = group->size,
                           .step = NEAR_WRAP_64,
                           .released_by_all = NEAR_WRAP_64};
    segment->pages = calloc((size_t)group->size, sizeof(segment_page_t *));
    if (!segment->pages)
        return "out of memory";
    void *page = NULL;
    const char *problem = memory->reserve(sizeof(segment_page_t) + staging_bytes, &page);
    if (!problem)
        problem = memory->commit(page, sizeof(segment_page_t) + staging_bytes, readers_node(group));
    if (problem) {
        memory->release(page, NULL);
        free(segment->pages);
        return problem;
    }
    segment->mine = segment->pages[group->rank] = page;
    segment->mine->users = (uint32_t)group->size;
    segment->mine->released = segment->step;
    for (int index = 0; index < SEGMENT_SLOTS; index++)
        segment->mine->slots[index].ticket = segment->step - 1;
    tutti_handle_t handle;
    memory->share(page, sizeof(segment_page_t), &handle);
    *info = (tutti_team_info_t){{handle.owner, handle.offset}};
    return NULL;
}

const char *segment_connect(segment_t *segment, const tutti_team_info_t *infos)
{
    const tutti_memory_ops_t *memory = segment->services->memory(TUTTI_MEMORY_HOST);
    for (int rank = 0; rank < segment->size; rank++) {
        tutti_handle_t handle = {.owner = infos[rank].words[0], .offset = infos[rank].words[1]};
        void *page;
        const char *problem = memory->map(&handle, &page);
        if (problem)
            return problem;
        segment->pages[rank] = page;
    }
    return NULL;
}

/* A late peer may still read this rank's slots, so the page outlives the team until all let go. */
void segment_close(segment_t *segment, bool declined)
{
    for (int rank = 0; rank < segment->size; rank++)
        if (segment->pages[rank])
            __atomic_fetch_sub(&segment->pages[rank]->users, 1, __ATOMIC_RELEASE);
    segment->services->memory(TUTTI_MEMORY_HOST)
        ->release(segment->mine, declined ? NULL : &segment->mine->users);
    free(segment->pages);
}

bool segment_poll_releases(segment_t *segment, uint64_t step)
{
    uint64_t least = segment->step;
    for (int rank = 0; rank < segment->size; rank++) {
        uint64_t released =
            atomic_load_explicit(&segment->pages[rank]->released, memory_order_acquire);
        if ((int64_t)(released - step) < 0)
            return false;
        if ((int64_t)(released - least) < 0)
            least = released;
    }
    segment->released_by_all = least;
    return true;
}

void segment_wake_sleepers(const segment_t *segment)
{
    for (int rank = 0; rank < segment->size; rank++)
        if (rank != segment->rank)
            segment->services->wake(segment->group->job, segment->group->world_ranks[rank]);
}
