#include "core/context/peers.h"

#include <stdlib.h>
#include <string.h>

#include "memory/host/heap.h"
#include "utils/text.h"

/* Entries lie in blocks, each twice as large as the one before. */
enum { FIRST_BLOCK_ENTRIES = 16, MAX_BLOCKS = 28 };

typedef struct peers {
    _Atomic int size; /* stored with release, once the entries below it can be read */
    peer_t *blocks[MAX_BLOCKS];
    tutti_locality_t *_Atomic localities;
    int capacity;                              /* of `localities`; it at least doubles */
    tutti_locality_t *retired[MAX_BLOCKS + 4]; /* the arrays that it has outgrown */
    int retired_count;
    shared_table_t founders; /* their infos; those of later ranks are allocated one by one */
} peers_t;

static const process_info_t no_info;

static bool may_change(const context_t *context)
{
    return !context->monitor || (lock_is_held(&context->lock) && lock_is_held(&context->watch));
}

static int block_of(int world_rank)
{
    return 31 - __builtin_clz((unsigned)world_rank / FIRST_BLOCK_ENTRIES + 1);
}

static peer_t *entry_of(const peers_t *table, int world_rank)
{
    int block = block_of(world_rank);
    return &table->blocks[block][world_rank - FIRST_BLOCK_ENTRIES * ((1 << block) - 1)];
}

static tutti_locality_t *locality_to_change(const context_t *context, int world_rank)
{
    ASSERT(may_change(context) && peer_is_known(context, world_rank));
    return &context->peers->localities[world_rank];
}

/* ---- Growing ---- */

static bool reserve_entries(peers_t *table, int size)
{
    for (int block = 0; block <= block_of(size - 1); block++) {
        if (!table->blocks[block])
            table->blocks[block] = calloc((size_t)FIRST_BLOCK_ENTRIES << block, sizeof(peer_t));
        if (!table->blocks[block])
            return false;
    }
    return true;
}

static bool reserve_localities(peers_t *table, int size)
{
    if (size <= table->capacity)
        return true;
    int capacity = max_int(size, 2 * table->capacity);
    tutti_locality_t *larger = calloc((size_t)capacity, sizeof(*larger));
    if (!larger)
        return false;
    if (table->localities) {
        ASSERT(table->retired_count < (int)COUNT_OF(table->retired));
        memcpy(larger, table->localities, (size_t)table->size * sizeof(*larger));
        table->retired[table->retired_count++] = table->localities;
    }
    table->localities = larger;
    table->capacity = capacity;
    return true;
}

static bool reserve(context_t *context, int size)
{
    ASSERT(may_change(context) && size > 0 && size <= MAX_RANKS);
    if (!context->peers)
        context->peers = calloc(1, sizeof(peers_t));
    if (!context->peers || !reserve_entries(context->peers, size) ||
        !reserve_localities(context->peers, size))
        return false;
    context->job.localities = context->peers->localities;
    return true;
}

static void add_holes(context_t *context, int size)
{
    peers_t *table = context->peers;
    for (int rank = table->size; rank < size; rank++) {
        entry_of(table, rank)->state = PEER_VANISHED;
        table->localities[rank] =
            (tutti_locality_t){.host = rank, .package = -1, .node = -1, .cache = -1};
    }
    atomic_store_explicit(&table->size, size, memory_order_release);
    context->job.size = size;
}

tutti_status_t peers_extend(context_t *context, int size)
{
    if (size <= peers_count(context))
        return TUTTI_OK;
    if (!reserve(context, size))
        return error_no_memory();
    add_holes(context, size);
    return TUTTI_OK;
}

/* ---- Hosts ---- */

/* Counts a rank in the host that its locality names. */
static void enter_host(context_t *context, int world_rank)
{
    tutti_job_t *job = &context->job;
    const tutti_locality_t *localities = context->peers->localities;
    int host = localities[world_rank].host;
    if (peer_of(context, host)->hosted++ == 0)
        job->host_count++;
    if (world_rank == job->rank) {
        job->host_size = 0;
        for (int rank = 0; rank < peers_count(context); rank++)
            if (localities[rank].host == host)
                job->host_size = max_int(job->host_size, localities[rank].host_rank + 1);
    } else if (peer_is_known(context, job->rank) && localities[job->rank].host == host) {
        job->host_size = max_int(job->host_size, localities[world_rank].host_rank + 1);
    }
}

void peers_place(context_t *context, int world_rank, int host, int host_rank)
{
    tutti_locality_t *locality = locality_to_change(context, world_rank);
    ASSERT(host_rank >= 0);
    if (--peer_of(context, locality->host)->hosted == 0)
        context->job.host_count--;
    locality->host = host;
    locality->host_rank = host_rank;
    enter_host(context, world_rank);
}

void peers_set_host(context_t *context, int world_rank, int host)
{
    ASSERT(peer_locality(context, world_rank)->host == world_rank && host <= world_rank &&
           peer_locality(context, host)->host == host);
    if (host != world_rank)
        peers_place(context, world_rank, host, peer_of(context, host)->hosted);
}

void peers_set_binding(context_t *context, int world_rank, binding_t binding)
{
    tutti_locality_t *locality = locality_to_change(context, world_rank);
    locality->package = binding.package;
    locality->node = binding.node;
    locality->cache = binding.cache;
}

/* ---- Filling in ---- */

static process_info_t *copy_info(const process_info_t *info)
{
    process_info_t *copy = malloc(sizeof(*copy));
    if (copy) {
        *copy = *info;
        copy->host_name[sizeof(copy->host_name) - 1] = '\0';
    }
    return copy;
}

/* `info` has to last. */
static void fill(context_t *context, int world_rank, const process_info_t *info, peer_state_t state)
{
    peer_t *peer = peer_of(context, world_rank);
    tutti_locality_t *locality = &context->peers->localities[world_rank];
    locality->pid = info->pid;
    text_format(locality->host_name, sizeof(locality->host_name), "%.63s", info->host_name);
    peer->name = info->name;
    peer->machine = info->machine;
    peer->info = info;
    enter_host(context, world_rank);
    peer->state = state;
}

tutti_status_t peers_fill(context_t *context, int world_rank, const process_info_t *info,
                          peer_state_t state)
{
    ASSERT(may_change(context) && !peer_of(context, world_rank)->info);
    const process_info_t *copy = copy_info(info);
    if (!copy)
        return error_no_memory();
    fill(context, world_rank, copy, state);
    return TUTTI_OK;
}

tutti_status_t peers_add_founders(context_t *context, shared_table_t infos)
{
    ASSERT(peers_count(context) == 0);
    int count = (int)(infos.bytes / sizeof(process_info_t));
    if (!reserve(context, count)) {
        shared_table_free(&infos);
        return error_no_memory();
    }
    context->peers->founders = infos;
    add_holes(context, count);
    for (int rank = 0; rank < count; rank++)
        fill(context, rank, (const process_info_t *)infos.data + rank, PEER_PRESENT);
    return TUTTI_OK;
}

static void free_info(const peers_t *table, int world_rank, const process_info_t *replacement)
{
    peer_t *peer = entry_of(table, world_rank);
    const process_info_t *info = peer->info;
    peer->info = replacement;
    if (info != &no_info && (size_t)world_rank >= table->founders.bytes / sizeof(*info))
        free((void *)info);
}

void peers_forget(context_t *context, int world_rank)
{
    ASSERT(may_change(context) && world_rank != context->job.rank);
    if (peer_is_known(context, world_rank))
        free_info(context->peers, world_rank, &no_info);
}

/* ---- Looking up ---- */

int peers_count(const context_t *context)
{
    return context->peers ? atomic_load_explicit(&context->peers->size, memory_order_acquire) : 0;
}

peer_t *peer_of(const context_t *context, int world_rank)
{
    ASSERT(world_rank >= 0 && world_rank < peers_count(context));
    return entry_of(context->peers, world_rank);
}

bool peer_is_known(const context_t *context, int world_rank)
{
    return world_rank >= 0 && world_rank < peers_count(context) &&
           peer_of(context, world_rank)->info;
}

const process_info_t *peer_info(const context_t *context, int world_rank)
{
    const process_info_t *info = peer_of(context, world_rank)->info;
    return info ? info : &no_info;
}

const tutti_locality_t *peer_locality(const context_t *context, int world_rank)
{
    ASSERT(world_rank >= 0 && world_rank < peers_count(context));
    return &atomic_load_explicit(&context->peers->localities, memory_order_acquire)[world_rank];
}

rank_name_t peer_name(const context_t *context, int world_rank)
{
    rank_name_t name;
    text_format(name.text, sizeof(name.text), "rank %d", world_rank);
    if (peer_is_known(context, world_rank)) {
        const tutti_locality_t *locality = peer_locality(context, world_rank);
        text_append(name.text, sizeof(name.text), " (host %s, pid %d)", locality->host_name,
                    locality->pid);
    }
    return name;
}

/* ---- The end ---- */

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
    peers_t *table = context->peers;
    if (!table)
        return;
    for (int rank = 0; rank < table->size; rank++)
        free_info(table, rank, NULL);
    shared_table_free(&table->founders);
    for (int i = 0; i < MAX_BLOCKS; i++)
        free(table->blocks[i]);
    for (int i = 0; i < table->retired_count; i++)
        free(table->retired[i]);
    free(table->localities);
    free(table);
    context->peers = NULL;
    context->job.localities = NULL;
}
