/* A rank as a writer of the shared-memory queue: leasing a ring to each reader, and putting packets
 * into it. These are the functions of the queue's channel. */
#include "transport/shm_peer.h"

enum { PACKETS_PER_RING = 4 };

/* ---- Leasing rings ---- */

/* This leaves room for the header, the length and the 0 that follows. */
static size_t payload_of(const shm_queue_t *queue, ring_class_t size_class)
{
    return ring_bytes_of(queue, size_class) / PACKETS_PER_RING - 2 * (size_t)CACHE_LINE;
}

static bool has_taken_all(peer_t *peer)
{
    if (peer->known_taken != peer->out.position)
        peer->known_taken = atomic_load_explicit(&peer->out.entry->taken, memory_order_acquire);
    return peer->known_taken == peer->out.position;
}

static void end_lease(peer_t *peer)
{
    if (has_mailbox(peer))
        atomic_store_explicit(&peer->out.entry->lease, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    peer->lent = NULL;
    peer->out.ring = NULL;
    peer->max_packet = 0;
}

void queue_writer_return_ring(shm_queue_t *queue, peer_t *peer)
{
    if (!peer->lent)
        return;
    ring_pool_return(&queue->rings, peer->lent);
    end_lease(peer);
}

static void begin_lease(shm_queue_t *queue, peer_t *peer, ring_class_t size_class)
{
    ASSERT(!peer->lent && peer->known_taken == peer->out.position);
    ring_t *ring = peer->lent = ring_pool_lend(&queue->rings, size_class, peer);
    ASSERT(ring->offset > 0 && ring->offset % LEASE_ALIGNMENT == 0);
    peer->out.ring = ring->base;
    peer->out.ring_bytes = ring_bytes_of(queue, size_class);
    atomic_store_explicit(next_length(&peer->out), 0, memory_order_relaxed);
    uint64_t lease = ring->offset + (++peer->leases * LEASE_CLASSES + size_class) % LEASE_ALIGNMENT;
    atomic_store_explicit(&peer->out.entry->lease, lease, memory_order_release);
}

static bool take_back(void *self, void *reader)
{
    peer_t *peer = reader;
    if (!has_taken_all(peer)) {
        if (!is_gone(self, peer))
            return false;
        peer->is_lost = true;
    }
    end_lease(peer);
    return true;
}

static bool can_have(shm_queue_t *queue, const peer_t *peer, ring_class_t size_class)
{
    return (peer->lent && peer->lent->size_class == size_class) ||
           ring_pool_find_spare(&queue->rings, size_class,
                                queue->job->localities[peer->world_rank].node);
}

/* For a packet that the peer's ring does not hold. It never waits for a larger one: while the peer
 * has yet to empty its own, it keeps that. */
static ring_class_t choose_class(shm_queue_t *queue, peer_t *peer, size_t bytes)
{
    if (peer->lent && !has_taken_all(peer))
        return peer->lent->size_class;
    if (bytes > P2P_HEADER_BYTES + payload_of(queue, RING_USUAL) &&
        can_have(queue, peer, RING_LARGE))
        return RING_LARGE;
    return can_have(queue, peer, RING_USUAL) ? RING_USUAL : RING_SMALL;
}

/* The ring that this finds is still spare at the `reserve` that follows. */
static size_t fit(void *self, int world_rank, size_t payload_bytes)
{
    peer_t *peer = peer_of(self, world_rank);
    size_t bytes = P2P_HEADER_BYTES + payload_bytes;
    if (bytes <= peer->max_packet || peer->is_lost)
        return payload_bytes;
    return min_size(payload_bytes, payload_of(self, choose_class(self, peer, bytes)));
}

/* For a packet that `fit` has allowed. False if the peer is lost, or has not added this rank. */
static bool find_ring(shm_queue_t *queue, peer_t *peer, size_t bytes)
{
    if (peer->is_lost || !has_mailbox(peer)) {
        lose(queue, peer, NULL);
        return false;
    }
    if (!find_entry(queue, peer))
        return false;
    ring_class_t size_class = choose_class(queue, peer, bytes);
    if (!can_have(queue, peer, size_class)) {
        lose(queue, peer, queue->rings.problem);
        return false;
    }
    queue_writer_return_ring(queue, peer);
    begin_lease(queue, peer, size_class);
    peer->max_packet = P2P_HEADER_BYTES + payload_of(queue, size_class);
    ASSERT(bytes <= peer->max_packet);
    return true;
}

/* ---- Writing ---- */

static bool has_room(peer_t *peer, size_t bytes)
{
    const direction_t *out = &peer->out;
    if (out->position + bytes - peer->known_taken > out->ring_bytes)
        peer->known_taken = atomic_load_explicit(&out->entry->taken, memory_order_acquire);
    return out->position + bytes - peer->known_taken <= out->ring_bytes;
}

static void publish(peer_t *peer, uint64_t length, size_t bytes)
{
    _Atomic uint64_t *own_length = next_length(&peer->out);
    peer->out.position += bytes;
    ASSERT(peer->out.position - peer->known_taken < peer->out.ring_bytes);
    atomic_store_explicit(next_length(&peer->out), 0, memory_order_relaxed);
    atomic_store_explicit(own_length, length, memory_order_release);
}

static void *reserve(void *self, int world_rank, size_t bytes)
{
    shm_queue_t *queue = self;
    peer_t *peer = peer_of(queue, world_rank);
    ASSERT(bytes <= P2P_HEADER_BYTES + queue->channel.payload_bytes);
    if (UNLIKELY(bytes > peer->max_packet) && !find_ring(queue, peer, bytes))
        return NULL;
    size_t to_end = bytes_to_end(&peer->out);
    size_t skipped = footprint(bytes) > to_end ? to_end : 0;
    if (!has_room(peer, skipped + footprint(bytes) + CACHE_LINE))
        return NULL;
    if (skipped)
        publish(peer, LENGTH_SKIP, skipped);
    return next_length(&peer->out) + 1;
}

static void commit(void *self, int world_rank, size_t bytes)
{
    shm_queue_t *queue = self;
    peer_t *peer = peer_of(queue, world_rank);
    publish(peer, bytes, footprint(bytes));
    atomic_thread_fence(memory_order_seq_cst);
    if (UNLIKELY(!(atomic_load_explicit(peer->flags, memory_order_relaxed) & peer->flag)) &&
        has_mailbox(peer)) {
        atomic_fetch_or(peer->flags, peer->flag);
        atomic_thread_fence(memory_order_seq_cst);
    }
    wake(queue, peer);
    queue->counts.packets++;
}

static uint32_t *withdrawals(void *self, int world_rank)
{
    return &peer_of(self, world_rank)->mailbox->withdrawals;
}

void queue_writer_open(shm_queue_t *queue)
{
    queue->rings = (ring_pool_t){.memory = queue->memory, .take_back = take_back, .arg = queue};
    ring_pool_open(&queue->rings, queue->job->host_size);
    queue->channel = (channel_t){.self = queue,
                                 .payload_bytes = payload_of(queue, RING_LARGE),
                                 .sure_bytes = payload_of(queue, RING_SMALL),
                                 .fit = fit,
                                 .reserve = reserve,
                                 .commit = commit,
                                 .memory = queue->memory,
                                 .withdrawals = withdrawals};
}
