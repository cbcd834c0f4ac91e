#include "transport/shm_queue.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "utils/basics.h"

/* A rank's rings share this, within the two bounds for each. */
#define ALL_RINGS_BYTES (4 * MIB)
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

typedef struct ring_peer {
    int world_rank;
    mailbox_t *mailbox;
    char *outgoing, *incoming; /* NULL until they are used */
    uint64_t written, known_taken, taken;
} peer_t;

static size_t mailbox_bytes(const rings_t *rings)
{
    return round_up(sizeof(mailbox_t) + (size_t)rings->job->host_size * sizeof(slot_t), PAGE);
}

static char *ring_in(const rings_t *rings, mailbox_t *mailbox, int reader)
{
    return (char *)mailbox + mailbox_bytes(rings) + (size_t)reader * rings->ring_bytes;
}

static peer_t *peer_of(const rings_t *rings, int world_rank)
{
    return &rings->peers[rings->job->places[world_rank].host_rank];
}

static _Atomic uint64_t *length_at(const rings_t *rings, char *ring, uint64_t position)
{
    return (_Atomic uint64_t *)(ring + (position & (rings->ring_bytes - 1)));
}

static size_t footprint(size_t bytes)
{
    return (sizeof(uint64_t) + bytes + CACHE_LINE - 1) & -(size_t)CACHE_LINE;
}

static void wake(const rings_t *rings, const peer_t *peer)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (UNLIKELY(__atomic_load_n(rings->job->sleepers, __ATOMIC_RELAXED)))
        rings->services->wake(rings->job, peer->world_rank);
}

/* ---- Writing ---- */

static bool begin_ring(rings_t *rings, peer_t *peer)
{
    char *ring = ring_in(rings, rings->peers[rings->own].mailbox, (int)(peer - rings->peers));
    const char *problem =
        rings->memory->commit(ring, rings->ring_bytes, rings->job->places[peer->world_rank].node);
    if (problem) {
        rings->services->log(rings->job, TUTTI_LOG_WARN,
                             "there is no shared memory for messages to rank %d: %s",
                             peer->world_rank, problem);
        rings->unreachable = peer->world_rank;
        return false;
    }
    peer->outgoing = ring;
    peer->mailbox->slots[rings->own].writes = true;
    peer->mailbox->writer_count++;
    return true;
}

static bool has_room(const rings_t *rings, peer_t *peer, size_t bytes)
{
    if (peer->written + bytes - peer->known_taken > rings->ring_bytes)
        peer->known_taken =
            atomic_load_explicit(&peer->mailbox->slots[rings->own].taken, memory_order_acquire);
    return peer->written + bytes - peer->known_taken <= rings->ring_bytes;
}

static void advance(const rings_t *rings, peer_t *peer, uint64_t length, size_t bytes)
{
    _Atomic uint64_t *own_length = length_at(rings, peer->outgoing, peer->written);
    atomic_store_explicit(length_at(rings, peer->outgoing, peer->written += bytes), 0,
                          memory_order_relaxed);
    atomic_store_explicit(own_length, length, memory_order_release);
}

static void *reserve(void *self, int world_rank, size_t bytes)
{
    rings_t *rings = self;
    peer_t *peer = peer_of(rings, world_rank);
    if (!peer->outgoing && !begin_ring(rings, peer))
        return NULL;
    size_t to_end = rings->ring_bytes - (peer->written & (rings->ring_bytes - 1));
    size_t skipped = footprint(bytes) > to_end ? to_end : 0;
    if (!has_room(rings, peer, skipped + footprint(bytes) + CACHE_LINE))
        return NULL;
    if (skipped)
        advance(rings, peer, LENGTH_SKIP, skipped);
    return length_at(rings, peer->outgoing, peer->written) + 1;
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

static void find_new_writers(rings_t *rings, const mailbox_t *own)
{
    for (int i = 0; i < rings->job->host_size; i++)
        if (!rings->peers[i].incoming && own->slots[i].writes) {
            rings->peers[i].incoming = ring_in(rings, rings->peers[i].mailbox, rings->own);
            rings->writers[rings->writer_count++] = i;
        }
}

/* One packet at a time: it usually completes a receive, whose owner should see that before the next
 * packet arrives unexpected and has to be copied aside. */
static bool take_packet(rings_t *rings, mailbox_t *own, int writer)
{
    peer_t *peer = &rings->peers[writer];
    _Atomic uint64_t *at = length_at(rings, peer->incoming, peer->taken);
    uint64_t length = atomic_load_explicit(at, memory_order_acquire);
    if (length == 0 || (length != LENGTH_SKIP &&
                        !messenger_deliver(rings->messenger, peer->world_rank, at + 1, length)))
        return false;
    peer->taken += length == LENGTH_SKIP
                       ? rings->ring_bytes - (peer->taken & (rings->ring_bytes - 1))
                       : footprint(length);
    atomic_store_explicit(&own->slots[writer].taken, peer->taken, memory_order_release);
    wake(rings, peer);
    return true;
}

bool rings_progress(rings_t *rings)
{
    mailbox_t *own = rings->peers[rings->own].mailbox;
    if (atomic_load_explicit(&own->writer_count, memory_order_acquire) > rings->writer_count)
        find_new_writers(rings, own);
    bool moved = false;
    for (int i = 0; i < rings->writer_count; i++)
        moved |= take_packet(rings, own, rings->writers[i]);
    if (UNLIKELY(rings->unreachable >= 0))
        messenger_lose(rings->messenger, rings->unreachable);
    rings->unreachable = -1;
    return moved;
}

/* ---- Setting up ---- */

const char *rings_open(rings_t *rings, const tutti_services_t *services, const tutti_job_t *job)
{
    const tutti_memory_ops_t *memory = services->memory(TUTTI_MEMORY_HOST);
    size_t size = (size_t)job->host_size;
    *rings = (rings_t){services,
                       job,
                       memory,
                       .ring_bytes = LARGEST_RING,
                       .own = job->places[job->rank].host_rank,
                       .unreachable = -1};
    while (rings->ring_bytes > SMALLEST_RING && rings->ring_bytes * size > ALL_RINGS_BYTES)
        rings->ring_bytes /= 2;
    rings->wire = (wire_t){rings,
                           rings->ring_bytes / PACKETS_PER_RING - 2 * (size_t)CACHE_LINE,
                           reserve,
                           commit,
                           .memory = memory,
                           .withdrawals = withdrawals};
    rings->peers = calloc(size, sizeof(peer_t));
    rings->writers = calloc(size, sizeof(int));
    void *mailbox = NULL;
    const char *problem =
        rings->peers && rings->writers
            ? memory->reserve(mailbox_bytes(rings) + size * rings->ring_bytes, &mailbox)
            : "out of memory";
    if (!problem)
        problem = memory->commit(mailbox, mailbox_bytes(rings), -1);
    if (problem) {
        memory->release(mailbox, NULL);
        free(rings->peers);
        free(rings->writers);
        *rings = (rings_t){0};
        return problem;
    }
    rings->peers[rings->own].mailbox = mailbox;
    rings->peers[rings->own].mailbox->users = 1;
    rings->peers[rings->own].mailbox->withdrawals = UINT32_MAX; /* the first one wraps it */
    tutti_handle_t handle;
    memory->share(mailbox, sizeof(mailbox_t), &handle);
    rings->address[0] = handle.owner;
    rings->address[1] = handle.offset;
    return NULL;
}

/* The ranks vote after this, so all have counted themselves in before any can close. */
bool rings_connect(rings_t *rings, const char *addresses, size_t stride)
{
    const tutti_job_t *job = rings->job;
    for (int rank = 0; rank < job->size; rank++) {
        if (job->places[rank].host != job->places[job->rank].host)
            continue;
        peer_t *peer = peer_of(rings, rank);
        uint64_t address[2];
        memcpy(address, addresses + (size_t)rank * stride, sizeof(address));
        peer->world_rank = rank;
        void *mailbox;
        if (rings->memory->map(&(tutti_handle_t){.owner = address[0], .offset = address[1]},
                               &mailbox))
            return false;
        peer->mailbox = mailbox;
        __atomic_fetch_add(&peer->mailbox->users, rank != job->rank, __ATOMIC_RELAXED);
    }
    return true;
}

/* What this rank has sent stays in its rings until all peers have left too. */
void rings_close(rings_t *rings)
{
    mailbox_t *own = rings->peers[rings->own].mailbox;
    for (int i = 0; i < rings->job->host_size; i++)
        if (rings->peers[i].mailbox)
            __atomic_fetch_sub(&rings->peers[i].mailbox->users, 1, __ATOMIC_RELEASE);
    rings->memory->release(own, &own->users);
    free(rings->peers);
    free(rings->writers);
}
