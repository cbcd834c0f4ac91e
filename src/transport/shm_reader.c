/* A rank as a reader of the shared-memory queue: polling the rings of the peers that have lately
 * written, and handing their packets to the point-to-point layer. */
#include <string.h>

#include "transport/shm_peer.h"

/* ---- One writer's ring ---- */

static void follow_lease(shm_queue_t *queue, peer_t *peer, uint64_t lease)
{
    void *ring = NULL;
    tutti_handle_t handle = {.owner = peer->address.heap,
                             .offset = lease - lease % LEASE_ALIGNMENT};
    const char *problem = lease ? queue->memory->map(&handle, &ring) : NULL;
    if (problem)
        lose(queue, peer, problem);
    peer->lease = lease;
    peer->in.ring = problem ? NULL : ring;
    ring_class_t size_class = lease % LEASE_CLASSES;
    peer->in.ring_bytes = size_class == RING_USUAL ? peer->address.usual_ring_bytes
                                                   : ring_bytes_of(queue, size_class);
}

/* The length of the peer's next packet, or 0. */
static inline uint64_t poll_ring(shm_queue_t *queue, peer_t *peer)
{
    _Atomic uint64_t *current = &peer->in.entry->lease;
    for (;;) {
        uint64_t lease = atomic_load_explicit(current, memory_order_acquire);
        if (UNLIKELY(lease != peer->lease))
            follow_lease(queue, peer, lease);
        uint64_t length =
            peer->in.ring ? atomic_load_explicit(next_length(&peer->in), memory_order_acquire) : 0;
        if (length == 0 || !has_mailbox(peer))
            return 0;
        if (atomic_load_explicit(current, memory_order_relaxed) == lease)
            return length;
    }
}

/* One packet at a time: it usually completes a receive, whose owner should see that before the next
 * packet arrives unexpected and has to be copied aside. */
static bool take_packet(shm_queue_t *queue, peer_t *peer)
{
    uint64_t length = poll_ring(queue, peer);
    if (length == 0)
        return false;
    if (length != LENGTH_SKIP &&
        !p2p_deliver(queue->p2p, peer->world_rank, next_length(&peer->in) + 1, length))
        return false;
    peer->in.position += length == LENGTH_SKIP ? bytes_to_end(&peer->in) : footprint(length);
    atomic_store_explicit(&peer->in.entry->taken, peer->in.position, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    wake(queue, peer);
    return true;
}

/* ---- Which writers are polled ---- */

/* A flag that belongs to no peer was raised by a peer that has since been removed, from this
 * mailbox or from an earlier one at the same address. */
static void add_writers(shm_queue_t *queue, int word, uint64_t flags)
{
    for (; flags; flags &= flags - 1) {
        int writer = word * 64 + __builtin_ctzll(flags);
        if (writer >= queue->size || !queue->peers[writer].mailbox) {
            atomic_fetch_and(&own_mailbox(queue)->flags[word], ~flag_of(writer));
            continue;
        }
        ASSERT(queue->writer_count < queue->size);
        queue->polled[word] |= flag_of(writer);
        queue->writers[queue->writer_count++] = writer;
    }
}

/* False if the writer has to be polled on, since a packet has come that may have found the flag up.
 */
static bool lower_flag(shm_queue_t *queue, int writer)
{
    _Atomic uint64_t *flags = &own_mailbox(queue)->flags[writer / 64];
    atomic_fetch_and(flags, ~flag_of(writer));
    atomic_thread_fence(memory_order_seq_cst);
    if (poll_ring(queue, &queue->peers[writer])) {
        atomic_fetch_or(flags, flag_of(writer));
        return false;
    }
    queue->polled[writer / 64] &= ~flag_of(writer);
    return true;
}

/* Polls the first `count` writers, and drops those that have nothing. */
static bool poll_and_drop(shm_queue_t *queue, int count)
{
    bool progressed = false;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        int writer = queue->writers[i];
        peer_t *peer = &queue->peers[writer];
        bool is_idle = !poll_ring(queue, peer) && lower_flag(queue, writer);
        if (is_idle)
            continue;
        progressed |= take_packet(queue, peer);
        queue->writers[kept++] = writer;
    }
    memmove(queue->writers + kept, queue->writers + count, QUEUE_IDLE_WRITERS * sizeof(int));
    queue->writer_count = kept + QUEUE_IDLE_WRITERS;
    return progressed;
}

void queue_reader_stop_polling(shm_queue_t *queue, int writer)
{
    atomic_fetch_and(&own_mailbox(queue)->flags[writer / 64], ~flag_of(writer));
    queue->polled[writer / 64] &= ~flag_of(writer);
    int kept = 0;
    for (int i = 0; i < queue->writer_count; i++)
        if (queue->writers[i] != writer)
            queue->writers[kept++] = queue->writers[i];
    queue->writer_count = kept;
}

/* ---- Progress ---- */

static void report_unreachable(shm_queue_t *queue)
{
    queue->has_unreachable = false;
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++)
        if (peer->unreachable) {
            if (peer->problem)
                p2p_fail_transfers(queue->p2p, peer->world_rank, peer->problem);
            peer->unreachable = !p2p_lose(queue->p2p, peer->world_rank);
            queue->has_unreachable |= peer->unreachable;
        }
}

bool queue_progress(shm_queue_t *queue)
{
    mailbox_t *own = own_mailbox(queue);
    for (int word = 0; word < queue->flag_words; word++) {
        uint64_t raised =
            atomic_load_explicit(&own->flags[word], memory_order_acquire) & ~queue->polled[word];
        if (UNLIKELY(raised))
            add_writers(queue, word, raised);
    }
    queue->counts.passes++;
    queue->counts.polls += (uint64_t)queue->writer_count;
    bool progressed = false;
    int first = 0;
    if (UNLIKELY(queue->writer_count > QUEUE_IDLE_WRITERS)) {
        progressed = poll_and_drop(queue, queue->writer_count - QUEUE_IDLE_WRITERS);
        first = queue->writer_count - QUEUE_IDLE_WRITERS;
    }
    for (int i = first; i < queue->writer_count; i++)
        progressed |= take_packet(queue, &queue->peers[queue->writers[i]]);
    if (UNLIKELY(queue->has_unreachable)) {
        report_unreachable(queue);
        return true;
    }
    return progressed;
}

bool queue_has_work(const shm_queue_t *queue)
{
    return queue->has_unreachable || p2p_has_work(queue->p2p);
}
