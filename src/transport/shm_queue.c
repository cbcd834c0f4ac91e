#include "transport/shm_queue.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "utils/basics.h"

/* A rank's rings share this, within the two bounds for each. */
#define ALL_QUEUE_BYTES (4 * MIB)
#define LARGEST_RING (256 * KIB)
#define SMALLEST_RING (16 * KIB)
#define PAGE (64 * KIB) /* the largest that Linux uses */

enum { PACKETS_PER_RING = 4 };

/* A packet starts on a cache line with its length, which is stored last, with release order. The
 * writer has zeroed the length of the packet after it by then, so the reader never mistakes old
 * bytes for a packet. */
#define LENGTH_SKIP UINT64_MAX /* the next packet is at the start of the ring */

typedef struct {
    _Alignas(128) _Atomic uint64_t taken; /* by this rank from the peer's ring, in bytes */
    _Atomic bool writes;                  /* the peer has begun its ring to this rank */
} slot_t;

/* A rank's rings follow its mailbox. */
typedef struct {
    _Alignas(128) uint32_t withdrawals;
    uint32_t users;
    _Alignas(128) _Atomic int writer_count;
    slot_t slots[];
} mailbox_t;

typedef struct queue_peer {
    int world_rank;
    mailbox_t *mailbox;
    char *outgoing, *incoming; /* NULL until they are used */
    uint64_t written, known_taken, taken;
} peer_t;

static size_t mailbox_bytes(const shm_queue_t *queue)
{
    return round_up(sizeof(mailbox_t) + (size_t)queue->job->host_size * sizeof(slot_t), PAGE);
}

static char *ring_in(const shm_queue_t *queue, mailbox_t *mailbox, int reader)
{
    return (char *)mailbox + mailbox_bytes(queue) + (size_t)reader * queue->ring_bytes;
}

static peer_t *peer_of(const shm_queue_t *queue, int world_rank)
{
    return &queue->peers[queue->job->localities[world_rank].host_rank];
}

static _Atomic uint64_t *length_at(const shm_queue_t *queue, char *ring, uint64_t position)
{
    return (_Atomic uint64_t *)(ring + (position & (queue->ring_bytes - 1)));
}

static size_t footprint(size_t bytes)
{
    return (sizeof(uint64_t) + bytes + CACHE_LINE - 1) & -(size_t)CACHE_LINE;
}

static void wake(const shm_queue_t *queue, const peer_t *peer)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (UNLIKELY(__atomic_load_n(queue->job->sleepers, __ATOMIC_RELAXED)))
        queue->services->wake(queue->job, peer->world_rank);
}

/* ---- Writing ---- */

static bool begin_ring(shm_queue_t *queue, peer_t *peer)
{
    char *ring = ring_in(queue, queue->peers[queue->own].mailbox, (int)(peer - queue->peers));
    const char *problem = queue->memory->commit(ring, queue->ring_bytes,
                                                queue->job->localities[peer->world_rank].node);
    if (problem) {
        queue->services->log(queue->job, TUTTI_LOG_WARN,
                             "there is no shared memory for messages to rank %d: %s",
                             peer->world_rank, problem);
        queue->unreachable = peer->world_rank;
        return false;
    }
    peer->outgoing = ring;
    peer->mailbox->slots[queue->own].writes = true;
    peer->mailbox->writer_count++;
    return true;
}

static bool has_room(const shm_queue_t *queue, peer_t *peer, size_t bytes)
{
    if (peer->written + bytes - peer->known_taken > queue->ring_bytes)
        peer->known_taken =
            atomic_load_explicit(&peer->mailbox->slots[queue->own].taken, memory_order_acquire);
    return peer->written + bytes - peer->known_taken <= queue->ring_bytes;
}

static void advance(const shm_queue_t *queue, peer_t *peer, uint64_t length, size_t bytes)
{
    _Atomic uint64_t *own_length = length_at(queue, peer->outgoing, peer->written);
    atomic_store_explicit(length_at(queue, peer->outgoing, peer->written += bytes), 0,
                          memory_order_relaxed);
    atomic_store_explicit(own_length, length, memory_order_release);
}

static void *reserve(void *self, int world_rank, size_t bytes)
{
    shm_queue_t *queue = self;
    peer_t *peer = peer_of(queue, world_rank);
    if (!peer->outgoing && !begin_ring(queue, peer))
        return NULL;
    size_t to_end = queue->ring_bytes - (peer->written & (queue->ring_bytes - 1));
    size_t skipped = footprint(bytes) > to_end ? to_end : 0;
    if (!has_room(queue, peer, skipped + footprint(bytes) + CACHE_LINE))
        return NULL;
    if (skipped)
        advance(queue, peer, LENGTH_SKIP, skipped);
    return length_at(queue, peer->outgoing, peer->written) + 1;
}

static void commit(void *self, int world_rank, size_t bytes)
{
    peer_t *peer = peer_of(self, world_rank);
    advance(self, peer, bytes, footprint(bytes));
    wake(self, peer);
}

static uint32_t *withdrawals(void *self, int world_rank)
{
    return &peer_of(self, world_rank)->mailbox->withdrawals;
}

/* ---- Reading ---- */

static void find_new_writers(shm_queue_t *queue, const mailbox_t *own)
{
    for (int i = 0; i < queue->job->host_size; i++)
        if (!queue->peers[i].incoming && own->slots[i].writes) {
            queue->peers[i].incoming = ring_in(queue, queue->peers[i].mailbox, queue->own);
            queue->writers[queue->writer_count++] = i;
        }
}

/* One packet at a time: it usually completes a receive, whose owner should see that before the next
 * packet arrives unexpected and has to be copied aside. */
static bool take_packet(shm_queue_t *queue, mailbox_t *own, int writer)
{
    peer_t *peer = &queue->peers[writer];
    _Atomic uint64_t *at = length_at(queue, peer->incoming, peer->taken);
    uint64_t length = atomic_load_explicit(at, memory_order_acquire);
    if (length == 0 ||
        (length != LENGTH_SKIP && !p2p_deliver(queue->p2p, peer->world_rank, at + 1, length)))
        return false;
    peer->taken += length == LENGTH_SKIP
                       ? queue->ring_bytes - (peer->taken & (queue->ring_bytes - 1))
                       : footprint(length);
    atomic_store_explicit(&own->slots[writer].taken, peer->taken, memory_order_release);
    wake(queue, peer);
    return true;
}

bool queue_progress(shm_queue_t *queue)
{
    mailbox_t *own = queue->peers[queue->own].mailbox;
    if (atomic_load_explicit(&own->writer_count, memory_order_acquire) > queue->writer_count)
        find_new_writers(queue, own);
    bool progressed = false;
    for (int i = 0; i < queue->writer_count; i++)
        progressed |= take_packet(queue, own, queue->writers[i]);
    if (UNLIKELY(queue->unreachable >= 0))
        p2p_lose(queue->p2p, queue->unreachable);
    queue->unreachable = -1;
    return progressed;
}

/* ---- Setting up ---- */

const char *queue_open(shm_queue_t *queue, const tutti_services_t *services, const tutti_job_t *job)
{
    const tutti_memory_ops_t *memory = services->memory(TUTTI_MEMORY_HOST);
    size_t size = (size_t)job->host_size;
    *queue = (shm_queue_t){services,
                           job,
                           memory,
                           .ring_bytes = LARGEST_RING,
                           .own = job->localities[job->rank].host_rank,
                           .unreachable = -1};
    while (queue->ring_bytes > SMALLEST_RING && queue->ring_bytes * size > ALL_QUEUE_BYTES)
        queue->ring_bytes /= 2;
    queue->channel = (channel_t){queue,
                                 queue->ring_bytes / PACKETS_PER_RING - 2 * (size_t)CACHE_LINE,
                                 reserve,
                                 commit,
                                 .memory = memory,
                                 .withdrawals = withdrawals};
    queue->peers = calloc(size, sizeof(peer_t));
    queue->writers = calloc(size, sizeof(int));
    void *mailbox = NULL;
    const char *problem =
        queue->peers && queue->writers
            ? memory->reserve(mailbox_bytes(queue) + size * queue->ring_bytes, &mailbox)
            : "out of memory";
    if (!problem)
        problem = memory->commit(mailbox, mailbox_bytes(queue), -1);
    if (problem) {
        memory->release(mailbox, NULL);
        free(queue->peers);
        free(queue->writers);
        *queue = (shm_queue_t){0};
        return problem;
    }
    queue->peers[queue->own].mailbox = mailbox;
    queue->peers[queue->own].mailbox->users = 1;
    queue->peers[queue->own].mailbox->withdrawals = UINT32_MAX; /* the first one wraps it */
    tutti_handle_t handle;
    memory->share(mailbox, sizeof(mailbox_t), &handle);
    queue->address[0] = handle.owner;
    queue->address[1] = handle.offset;
    return NULL;
}

/* The ranks vote after this, so all have counted themselves in before any can close. */
bool queue_connect(shm_queue_t *queue, const char *addresses, size_t stride)
{
    const tutti_job_t *job = queue->job;
    for (int rank = 0; rank < job->size; rank++) {
        if (job->localities[rank].host != job->localities[job->rank].host)
            continue;
        peer_t *peer = peer_of(queue, rank);
        uint64_t address[2];
        memcpy(address, addresses + (size_t)rank * stride, sizeof(address));
        peer->world_rank = rank;
        void *mailbox;
        if (queue->memory->map(&(tutti_handle_t){.owner = address[0], .offset = address[1]},
                               &mailbox))
            return false;
        peer->mailbox = mailbox;
        __atomic_fetch_add(&peer->mailbox->users, rank != job->rank, __ATOMIC_RELAXED);
    }
    return true;
}

/* What this rank has sent stays in its rings until all peers have left too. */
void queue_close(shm_queue_t *queue)
{
    mailbox_t *own = queue->peers[queue->own].mailbox;
    for (int i = 0; i < queue->job->host_size; i++)
        if (queue->peers[i].mailbox)
            __atomic_fetch_sub(&queue->peers[i].mailbox->users, 1, __ATOMIC_RELEASE);
    queue->memory->release(own, &own->users);
    free(queue->peers);
    free(queue->writers);
}
