/* The life of a rank's mailbox, and of its peers' entries there. */
#include "transport/shm_queue.h"

#include <inttypes.h>
#include <stdlib.h>

#include "transport/shm_peer.h"
#include "utils/reason.h"

/* ---- Peers ---- */

static void add_peer(shm_queue_t *queue, int world_rank, const queue_address_t *address,
                     mailbox_t *mailbox)
{
    int index = queue->job->localities[world_rank].host_rank;
    peer_t *peer = &queue->peers[index];
    ASSERT(!peer->mailbox);
    *peer = (peer_t){.world_rank = world_rank, .mailbox = mailbox, .address = *address};
    queue->size = max_int(queue->size, index + 1);
    queue->flag_words = (int)divide_up((size_t)queue->size, 64);
    mailbox_entry_t *entry = peer->in.entry = &entries_of(&queue->peers[queue->own])[index];
    entry->taken = entry->lease = 0;
    entry->attachment = queue->address.stamp;
    __atomic_fetch_add(&own_mailbox(queue)->users, 1, __ATOMIC_RELAXED);
    atomic_store_explicit(&entry->holder, (uint64_t)world_rank + 1, memory_order_release);
}

bool queue_add_peer(shm_queue_t *queue, int world_rank, const queue_address_t *address,
                    tutti_reason_t *reason)
{
    if (queue->job->localities[world_rank].host_rank >= (int)queue->address.capacity)
        return DECLINE(reason,
                       "its host has room for %" PRIu32
                       " ranks, among them lost ones whose teams are not destroyed yet",
                       queue->address.capacity);
    void *mailbox;
    const char *problem = queue->memory->map(
        &(tutti_handle_t){.owner = address->heap, .offset = address->offset}, &mailbox);
    if (problem)
        return DECLINE(reason, "it cannot map its peers' memory: %s", problem);
    add_peer(queue, world_rank, address, mailbox);
    atomic_thread_fence(memory_order_seq_cst);
    wake(queue, peer_of(queue, world_rank));
    return true;
}

/* Does nothing the second time, even if the memory has been put to another use by then. */
static void detach(mailbox_t *mailbox, mailbox_entry_t *user, uint64_t stamp)
{
    if (atomic_compare_exchange_strong(&user->attachment, &stamp, 0))
        __atomic_fetch_sub(&mailbox->users, 1, __ATOMIC_RELEASE);
}

static void detach_from(const shm_queue_t *queue, peer_t *peer)
{
    if (has_mailbox(peer) && find_entry(queue, peer))
        detach(peer->mailbox, peer->out.entry, peer->address.stamp);
}

void queue_remove_peer(shm_queue_t *queue, int world_rank)
{
    int index = queue->job->localities[world_rank].host_rank;
    peer_t *peer = index < queue->size ? &queue->peers[index] : NULL;
    if (!peer || !peer->mailbox || peer->world_rank != world_rank)
        return;
    queue_writer_return_ring(queue, peer);
    queue_reader_stop_polling(queue, index);
    detach_from(queue, peer);
    detach(own_mailbox(queue), peer->in.entry, queue->address.stamp);
    peer->in.entry->holder = 0;
    *peer = (peer_t){0};
}

void queue_detach_gone_peers(shm_queue_t *queue)
{
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++)
        if (peer->mailbox && is_gone(queue, peer))
            detach(own_mailbox(queue), peer->in.entry, queue->address.stamp);
}

/* ---- Opening and closing ---- */

static const char *make_mailbox(shm_queue_t *queue, size_t capacity)
{
    const tutti_memory_ops_t *memory = queue->memory;
    void *address;
    size_t bytes = entries_offset(capacity) + capacity * sizeof(mailbox_entry_t);
    const char *problem = memory->reserve(bytes, &address);
    if (problem)
        return problem;
    problem = memory->commit(address, bytes, -1);
    if (problem) {
        memory->release(address, NULL);
        return problem;
    }
    tutti_handle_t handle;
    memory->share(address, sizeof(mailbox_t), &handle);
    queue->address =
        (queue_address_t){.heap = handle.owner,
                          .offset = handle.offset,
                          .stamp = hash_mix(handle.owner, (uint64_t)(clock_seconds() * 1e9)) | 1,
                          .capacity = (uint32_t)capacity,
                          .usual_ring_bytes = (uint32_t)ring_bytes_of(queue, RING_USUAL)};
    mailbox_t *mailbox = address;
    mailbox->withdrawals = UINT32_MAX; /* the first one wraps it */
    mailbox->stamp = queue->address.stamp;
    add_peer(queue, queue->job->rank, &queue->address, mailbox);
    return NULL;
}

static void free_tables(shm_queue_t *queue)
{
    free(queue->peers);
    free(queue->writers);
    free(queue->polled);
}

const char *queue_open(shm_queue_t *queue, const tutti_services_t *services, const tutti_job_t *job)
{
    size_t capacity = (size_t)job->host_size + TUTTI_HOST_ROOM;
    *queue = (shm_queue_t){.services = services,
                           .job = job,
                           .memory = services->memory(TUTTI_MEMORY_HOST),
                           .own = job->localities[job->rank].host_rank,
                           .peers = calloc(capacity, sizeof(peer_t)),
                           .writers = calloc(capacity, sizeof(int)),
                           .polled = calloc(divide_up(capacity, 64), sizeof(uint64_t))};
    queue_writer_open(queue);
    const char *problem = queue->peers && queue->writers && queue->polled
                              ? make_mailbox(queue, capacity)
                              : "out of memory";
    if (problem) {
        free_tables(queue);
        *queue = (shm_queue_t){0};
    }
    return problem;
}

void queue_close(shm_queue_t *queue)
{
    uint64_t written = 0;
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++) {
        written += peer->out.position;
        if (peer->mailbox)
            detach_from(queue, peer);
    }
    queue->services->log(queue->job, TUTTI_LOG_DEBUG,
                         "the shm queue made %" PRIu64 " polls in %" PRIu64
                         " passes, and wrote %" PRIu64 " packets over %" PRIu64
                         " bytes, through %zu bytes of rings",
                         queue->counts.polls, queue->counts.passes, queue->counts.packets, written,
                         queue->rings.bytes);
    ring_pool_close(&queue->rings, &own_mailbox(queue)->users);
    queue->memory->release(own_mailbox(queue), &own_mailbox(queue)->users);
    free_tables(queue);
}
