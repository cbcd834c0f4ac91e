#include "core/job/introduction/acquaintances.h"

#include <stdlib.h>

#include "core/component/addresses.h"
#include "core/component/late_libs.h"
#include "core/progress/doorbell.h"
#include "memory/host/heap.h"

/* Start-up has added the founders to each other's libraries. */
static acquaintance_t first_entry(const context_t *context, int world_rank)
{
    const tutti_job_t *job = &context->job;
    if (world_rank >= job->founder_count)
        return (acquaintance_t){.stage = STRANGER};
    acquaintance_t founder = {.stage = peer_is_known(context, world_rank) ? READY : MET};
    for (int lib = 0; job->rank < job->founder_count && lib < context->lib_names.count; lib++)
        founder.added_to |= (uint16_t)(!context->libs[lib].is_deferred << lib);
    return founder;
}

bool acquaintances_cover(acquaintances_t *all)
{
    int size = all->context->job.size;
    if (size > all->capacity) {
        int capacity = max_int(size, 2 * all->capacity);
        acquaintance_t *larger = realloc(all->by_rank, (size_t)capacity * sizeof(*larger));
        if (!larger)
            return false;
        all->by_rank = larger;
        all->capacity = capacity;
    }
    for (; all->count < size; all->count++)
        all->by_rank[all->count] = first_entry(all->context, all->count);
    return true;
}

void acquaintances_free(acquaintances_t *all)
{
    free(all->by_rank);
}

/* ---- Placing a newcomer ---- */

static bool has_place(const acquaintances_t *all, int world_rank)
{
    return peer_is_known(all->context, world_rank) && all->by_rank[world_rank].stage != RELEASED;
}

static bool is_on_host_of(const acquaintances_t *all, int world_rank, const process_info_t *info)
{
    const process_info_t *theirs = peer_info(all->context, world_rank);
    return has_place(all, world_rank) && theirs->machine == info->machine &&
           theirs->host_id == info->host_id;
}

static int find_host(const acquaintances_t *all, int world_rank, const process_info_t *info)
{
    for (int other = 0; other < all->count; other++)
        if (is_on_host_of(all, other, info))
            return peer_locality(all->context, other)->host;
    return world_rank;
}

/* The lowest that no rank of the host has, or -1 for lack of memory. */
static int find_host_rank(const acquaintances_t *all, int host)
{
    bool *is_taken = calloc((size_t)all->count + 1, sizeof(bool));
    if (!is_taken)
        return -1;
    for (int other = 0; other < all->count; other++) {
        const tutti_locality_t *locality = peer_locality(all->context, other);
        if (has_place(all, other) && locality->host == host)
            is_taken[min_int(locality->host_rank, all->count)] = true;
    }
    int host_rank = 0;
    while (is_taken[host_rank])
        host_rank++;
    free(is_taken);
    return host_rank;
}

tutti_status_t acquaintances_enter(acquaintances_t *all, int world_rank, const process_info_t *info)
{
    context_t *context = all->context;
    int host = find_host(all, world_rank, info);
    int host_rank = find_host_rank(all, host);
    tutti_status_t status =
        host_rank < 0 ? error_no_memory() : peers_fill(context, world_rank, info, PEER_PRESENT);
    if (status == TUTTI_OK)
        peers_place(context, world_rank, host, host_rank);
    return status;
}

/* ---- Releasing ---- */

/* A rank that the job has gone on without may be only stopped, and write to shared memory later. */
static bool may_release(const acquaintances_t *all, int world_rank)
{
    const context_t *context = all->context;
    const acquaintance_t *one = &all->by_rank[world_rank];
    const peer_t *peer = peer_of(context, world_rank);
    if (one->stage == STRANGER || one->stage == RELEASED || one->is_in_team ||
        peer->state == PEER_PRESENT)
        return false;
    return !peer->heap || doorbell_is_abandoned(peer->name);
}

static void release(acquaintances_t *all, int world_rank)
{
    context_t *context = all->context;
    if (!late_libs_remove_peer(context, world_rank))
        return;
    peer_t *peer = peer_of(context, world_rank);
    if (peer->heap)
        heap_detach(peer->heap);
    lock_take(&context->watch);
    peer->heap = 0;
    for (int lib = 0; lib < context->lib_names.count; lib++)
        address_drop(context, lib, world_rank);
    peers_forget(context, world_rank);
    lock_release(&context->watch);
    all->by_rank[world_rank].stage = RELEASED;
}

/* The table of teams changes only under both locks. */
void acquaintances_release_gone(acquaintances_t *all)
{
    const context_t *context = all->context;
    FOR_EACH_TEAM (team, context)
        for (int rank = 0; rank < team->group.size; rank++)
            all->by_rank[team->group.world_ranks[rank]].is_in_team = true;
    for (int world_rank = 0; world_rank < all->count; world_rank++) {
        if (world_rank != context->job.rank && may_release(all, world_rank))
            release(all, world_rank);
        all->by_rank[world_rank].is_in_team = false;
    }
}
