#include "core/context/peers.h"

#include <stdlib.h>

#include "memory/host/heap.h"
#include "utils/text.h"

/* The table after one peers_append. It owns the entries that were added then. */
typedef struct generation {
    struct generation *previous;
    int first_added, size;
    peer_t **index;
    tutti_locality_t *localities;
    peer_t added[];
} generation_t;

typedef struct peers {
    generation_t *_Atomic newest; /* stored with release, once it is filled in */
} peers_t;

static generation_t *newest_of(const context_t *context)
{
    return context->peers ? atomic_load_explicit(&context->peers->newest, memory_order_acquire)
                          : NULL;
}

static bool may_change(const context_t *context)
{
    return !context->monitor || (lock_is_held(&context->lock) && lock_is_held(&context->watch));
}

static void generation_free(generation_t *generation)
{
    free(generation->index);
    free(generation->localities);
    free(generation);
}

/* A copy of `previous`, which may be NULL, with room for `count` more. */
static generation_t *generation_new(generation_t *previous, int count)
{
    generation_t *next = calloc(1, sizeof(*next) + (size_t)count * sizeof(peer_t));
    if (!next)
        return NULL;
    next->previous = previous;
    next->first_added = previous ? previous->size : 0;
    next->size = next->first_added + count;
    next->index = calloc((size_t)next->size, sizeof(peer_t *));
    next->localities = calloc((size_t)next->size, sizeof(tutti_locality_t));
    if (!next->index || !next->localities) {
        generation_free(next);
        return NULL;
    }
    for (int rank = 0; previous && rank < previous->size; rank++) {
        next->index[rank] = previous->index[rank];
        next->localities[rank] = previous->localities[rank];
    }
    return next;
}

static void update_own_host_size(context_t *context)
{
    context->job.host_size =
        peer_of(context, peer_locality(context, context->job.rank)->host)->host_size;
}

tutti_status_t peers_append(context_t *context, const process_info_t *infos, int count)
{
    ASSERT(may_change(context) && count > 0 && count <= MAX_RANKS - peers_count(context));
    if (!context->peers)
        context->peers = calloc(1, sizeof(peers_t));
    generation_t *next = context->peers ? generation_new(newest_of(context), count) : NULL;
    if (!next)
        return error_no_memory();
    for (int i = 0; i < count; i++) {
        int rank = next->first_added + i;
        peer_t *peer = next->index[rank] = &next->added[i];
        peer->info = infos[i];
        peer->info.host_name[sizeof(peer->info.host_name) - 1] = '\0';
        peer->host_size = 1;
        tutti_locality_t *locality = &next->localities[rank];
        *locality = (tutti_locality_t){
            .host = rank, .package = -1, .node = -1, .cache = -1, .pid = peer->info.pid};
        text_format(locality->host_name, sizeof(locality->host_name), "%s", peer->info.host_name);
    }
    atomic_store_explicit(&context->peers->newest, next, memory_order_release);
    context->job.size = next->size;
    context->job.localities = next->localities;
    context->job.host_count += count;
    update_own_host_size(context);
    return TUTTI_OK;
}

static tutti_locality_t *added_locality(const context_t *context, int world_rank)
{
    generation_t *table = newest_of(context);
    ASSERT(may_change(context) && world_rank >= table->first_added && world_rank < table->size);
    return &table->localities[world_rank];
}

void peers_set_host(context_t *context, int world_rank, int host)
{
    tutti_locality_t *locality = added_locality(context, world_rank);
    ASSERT(locality->host == world_rank && host <= world_rank &&
           peer_locality(context, host)->host == host);
    if (host == world_rank)
        return;
    locality->host = host;
    locality->host_rank = peer_of(context, host)->host_size++;
    context->job.host_count--;
    update_own_host_size(context);
}

void peers_set_binding(context_t *context, int world_rank, binding_t binding)
{
    tutti_locality_t *locality = added_locality(context, world_rank);
    locality->package = binding.package;
    locality->node = binding.node;
    locality->cache = binding.cache;
}

int peers_count(const context_t *context)
{
    const generation_t *table = newest_of(context);
    return table ? table->size : 0;
}

peer_t *peer_of(const context_t *context, int world_rank)
{
    ASSERT(world_rank >= 0 && world_rank < peers_count(context));
    return atomic_load_explicit(&context->peers->newest, memory_order_acquire)->index[world_rank];
}

const tutti_locality_t *peer_locality(const context_t *context, int world_rank)
{
    ASSERT(world_rank >= 0 && world_rank < peers_count(context));
    return &atomic_load_explicit(&context->peers->newest, memory_order_acquire)
                ->localities[world_rank];
}

rank_name_t peer_name(const context_t *context, int world_rank)
{
    rank_name_t name;
    text_format(name.text, sizeof(name.text), "rank %d", world_rank);
    if (world_rank >= 0 && world_rank < peers_count(context)) {
        const process_info_t *info = &peer_of(context, world_rank)->info;
        text_append(name.text, sizeof(name.text), " (host %s, pid %d)", info->host_name, info->pid);
    }
    return name;
}

void peers_detach_heaps(context_t *context)
{
    for (int rank = 0; rank < peers_count(context); rank++) {
        peer_t *peer = peer_of(context, rank);
        if (peer->heap)
            heap_detach(peer->heap);
        peer->heap = 0;
    }
}

void peers_free(context_t *context)
{
    for (generation_t *table = newest_of(context), *previous; table; table = previous) {
        previous = table->previous;
        generation_free(table);
    }
    free(context->peers);
    context->peers = NULL;
    context->job.localities = NULL;
}
