#include "transport/shm_queue.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "utils/assertion.h"
#include "utils/basics.h"

/* A rank's rings share this, within the two bounds for each. */
#define ALL_RINGS_BYTES (4 * MIB)
#define MAX_RING_BYTES (256 * KIB)
#define MIN_RING_BYTES (16 * KIB)
#define MAX_PAGE_BYTES (64 * KIB) /* the largest that Linux uses */

enum { PACKETS_PER_RING = 4 };

/* In place of a length: the next packet is at the start of the ring. */
#define LENGTH_SKIP UINT64_MAX

/* What a mailbox has for one peer. */
typedef struct {
    _Alignas(128) _Atomic uint64_t taken; /* by the owner from the peer's ring, in bytes */
    _Atomic uint64_t attachment;          /* the mailbox's stamp while the peer is a user, else 0 */
    _Atomic bool writes;                  /* the peer has begun its ring to the owner */
} mailbox_entry_t;

/* A rank's rings follow its mailbox. */
typedef struct {
    _Alignas(128) uint32_t withdrawals;
    uint32_t users;
    _Atomic uint64_t stamp;
    _Alignas(128) _Atomic int writer_count;
    mailbox_entry_t entries[];
} mailbox_t;

typedef struct queue_peer {
    int world_rank;
    mailbox_t *mailbox;
    uint64_t stamp;                /* that its mailbox had when this rank attached */
    char *outgoing, *incoming;     /* NULL until they are used */
    uint64_t written, known_taken; /* bytes of the outgoing ring */
    uint64_t taken;                /* bytes of the incoming ring */
    bool unreachable;              /* and the point-to-point layer does not know yet */
} peer_t;

static size_t mailbox_bytes(const shm_queue_t *queue)
{
    return round_up(sizeof(mailbox_t) + (size_t)queue->size * sizeof(mailbox_entry_t),
                    MAX_PAGE_BYTES);
}

static mailbox_t *own_mailbox(const shm_queue_t *queue)
{
    return queue->peers[queue->own].mailbox;
}

/* False if the peer has taken this rank for gone, and freed the memory. */
static bool has_mailbox(const peer_t *peer)
{
    return atomic_load_explicit(&peer->mailbox->stamp, memory_order_relaxed) == peer->stamp;
}

static char *ring_in(const shm_queue_t *queue, mailbox_t *mailbox, int reader)
{
    return (char *)mailbox + mailbox_bytes(queue) + (size_t)reader * queue->ring_bytes;
}

static peer_t *peer_of(const shm_queue_t *queue, int world_rank)
{
    int index = queue->job->localities[world_rank].host_rank;
    ASSERT(index < queue->size && queue->peers[index].world_rank == world_rank);
    return &queue->peers[index];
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

static bool commit_ring(const shm_queue_t *queue, const peer_t *peer, char *ring)
{
    const char *problem = queue->memory->commit(ring, queue->ring_bytes,
                                                queue->job->localities[peer->world_rank].node);
    if (problem)
        queue->services->log(queue->job, TUTTI_LOG_WARN,
                             "there is no shared memory for messages to rank %d: %s",
                             peer->world_rank, problem);
    return !problem;
}

static bool begin_ring(shm_queue_t *queue, peer_t *peer)
{
    char *ring = ring_in(queue, own_mailbox(queue), (int)(peer - queue->peers));
    if (peer->unreachable || !has_mailbox(peer) || !commit_ring(queue, peer, ring)) {
        peer->unreachable = queue->has_unreachable = true;
        return false;
    }
    peer->outgoing = ring;
    peer->mailbox->entries[queue->own].writes = true;
    peer->mailbox->writer_count++;
    return true;
}

static bool has_room(const shm_queue_t *queue, peer_t *peer, size_t bytes)
{
    if (peer->written + bytes - peer->known_taken > queue->ring_bytes)
        peer->known_taken =
            atomic_load_explicit(&peer->mailbox->entries[queue->own].taken, memory_order_acquire);
    return peer->written + bytes - peer->known_taken <= queue->ring_bytes;
}

static void publish(const shm_queue_t *queue, peer_t *peer, uint64_t length, size_t bytes)
{
    _Atomic uint64_t *own_length = length_at(queue, peer->outgoing, peer->written);
    peer->written += bytes;
    ASSERT(peer->written - peer->known_taken < queue->ring_bytes);
    atomic_store_explicit(length_at(queue, peer->outgoing, peer->written), 0, memory_order_relaxed);
    atomic_store_explicit(own_length, length, memory_order_release);
}

static void *reserve(void *self, int world_rank, size_t bytes)
{
    shm_queue_t *queue = self;
    peer_t *peer = peer_of(queue, world_rank);
    ASSERT(bytes <= P2P_HEADER_BYTES + queue->channel.payload_bytes);
    if (!peer->outgoing && !begin_ring(queue, peer))
        return NULL;
    size_t to_end = queue->ring_bytes - (peer->written & (queue->ring_bytes - 1));
    size_t skipped = footprint(bytes) > to_end ? to_end : 0;
    if (!has_room(queue, peer, skipped + footprint(bytes) + CACHE_LINE))
        return NULL;
    if (skipped)
        publish(queue, peer, LENGTH_SKIP, skipped);
    return length_at(queue, peer->outgoing, peer->written) + 1;
}

static void commit(void *self, int world_rank, size_t bytes)
{
    peer_t *peer = peer_of(self, world_rank);
    publish(self, peer, bytes, footprint(bytes));
    wake(self, peer);
}

static uint32_t *withdrawals(void *self, int world_rank)
{
    return &peer_of(self, world_rank)->mailbox->withdrawals;
}

/* ---- Reading ---- */

static void find_new_writers(shm_queue_t *queue, const mailbox_t *own)
{
    for (int i = 0; i < queue->size; i++)
        if (!queue->peers[i].incoming && own->entries[i].writes) {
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
    if (length == 0 || !has_mailbox(peer))
        return false;
    if (length != LENGTH_SKIP && !p2p_deliver(queue->p2p, peer->world_rank, at + 1, length))
        return false;
    peer->taken += length == LENGTH_SKIP
                       ? queue->ring_bytes - (peer->taken & (queue->ring_bytes - 1))
                       : footprint(length);
    atomic_store_explicit(&own->entries[writer].taken, peer->taken, memory_order_release);
    wake(queue, peer);
    return true;
}

static void report_unreachable(shm_queue_t *queue)
{
    queue->has_unreachable = false;
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++)
        if (peer->unreachable) {
            peer->unreachable = !p2p_lose(queue->p2p, peer->world_rank);
            queue->has_unreachable |= peer->unreachable;
        }
}

bool queue_progress(shm_queue_t *queue)
{
    mailbox_t *own = own_mailbox(queue);
    if (atomic_load_explicit(&own->writer_count, memory_order_acquire) > queue->writer_count)
        find_new_writers(queue, own);
    bool progressed = queue->has_unreachable;
    if (UNLIKELY(queue->has_unreachable))
        report_unreachable(queue);
    for (int i = 0; i < queue->writer_count; i++)
        progressed |= take_packet(queue, own, queue->writers[i]);
    return progressed;
}

bool queue_has_work(const shm_queue_t *queue)
{
    return queue->has_unreachable || p2p_has_work(queue->p2p);
}

/* ---- Opening and closing ---- */

static const char *make_mailbox(shm_queue_t *queue)
{
    const tutti_memory_ops_t *memory = queue->memory;
    void *address;
    const char *problem =
        memory->reserve(mailbox_bytes(queue) + (size_t)queue->size * queue->ring_bytes, &address);
    if (problem)
        return problem;
    problem = memory->commit(address, mailbox_bytes(queue), -1);
    if (problem) {
        memory->release(address, NULL);
        return problem;
    }
    tutti_handle_t handle;
    memory->share(address, sizeof(mailbox_t), &handle);
    queue->address[0] = handle.owner;
    queue->address[1] = handle.offset;
    mailbox_t *mailbox = address;
    mailbox->withdrawals = UINT32_MAX; /* the first one wraps it */
    mailbox->stamp = hash_mix(handle.owner, (uint64_t)(clock_seconds() * 1e9)) | 1;
    queue->peers[queue->own].mailbox = mailbox;
    queue->peers[queue->own].world_rank = queue->job->rank;
    return NULL;
}

const char *queue_open(shm_queue_t *queue, const tutti_services_t *services, const tutti_job_t *job)
{
    size_t size = (size_t)job->host_size;
    size_t ring_bytes = MAX_RING_BYTES;
    while (ring_bytes > MIN_RING_BYTES && ring_bytes * size > ALL_RINGS_BYTES)
        ring_bytes /= 2;
    const tutti_memory_ops_t *memory = services->memory(TUTTI_MEMORY_HOST);
    *queue = (shm_queue_t){
        .services = services,
        .job = job,
        .memory = memory,
        .channel = {.self = queue,
                    .payload_bytes = ring_bytes / PACKETS_PER_RING - 2 * (size_t)CACHE_LINE,
                    .reserve = reserve,
                    .commit = commit,
                    .memory = memory,
                    .withdrawals = withdrawals},
        .ring_bytes = ring_bytes,
        .size = job->host_size,
        .own = job->localities[job->rank].host_rank,
        .peers = calloc(size, sizeof(peer_t)),
        .writers = calloc(size, sizeof(int))};
    const char *problem = queue->peers && queue->writers ? make_mailbox(queue) : "out of memory";
    if (problem) {
        free(queue->peers);
        free(queue->writers);
        *queue = (shm_queue_t){0};
    }
    return problem;
}

static void attach(const shm_queue_t *queue, peer_t *peer)
{
    peer->stamp = peer->mailbox->stamp;
    __atomic_fetch_add(&peer->mailbox->users, 1, __ATOMIC_RELAXED);
    peer->mailbox->entries[queue->own].attachment = peer->stamp;
}

/* Does nothing the second time, even if the memory has been put to another use by then. */
static void detach(mailbox_t *mailbox, int user, uint64_t stamp)
{
    if (atomic_compare_exchange_strong(&mailbox->entries[user].attachment, &stamp, 0))
        __atomic_fetch_sub(&mailbox->users, 1, __ATOMIC_RELEASE);
}

/* The ranks vote after this, so all have attached before any can close. */
bool queue_connect(shm_queue_t *queue, const char *addresses, size_t stride)
{
    const tutti_job_t *job = queue->job;
    for (int rank = 0; rank < job->size; rank++) {
        if (job->localities[rank].host != job->localities[job->rank].host)
            continue;
        uint64_t address[2];
        memcpy(address, addresses + (size_t)rank * stride, sizeof(address));
        void *mailbox;
        if (queue->memory->map(&(tutti_handle_t){.owner = address[0], .offset = address[1]},
                               &mailbox))
            return false;
        peer_t *peer = &queue->peers[job->localities[rank].host_rank];
        peer->world_rank = rank;
        peer->mailbox = mailbox;
        attach(queue, peer);
    }
    return true;
}

void queue_detach_gone_peers(shm_queue_t *queue)
{
    const tutti_job_t *job = queue->job;
    if (queue->services->gone(job, job->rank))
        return; /* this rank has left, and every peer now seems gone */
    mailbox_t *own = own_mailbox(queue);
    for (int i = 0; i < queue->size; i++)
        if (queue->peers[i].mailbox && queue->services->gone(job, queue->peers[i].world_rank))
            detach(own, i, own->stamp);
}

void queue_close(shm_queue_t *queue)
{
    for (peer_t *peer = queue->peers; peer < queue->peers + queue->size; peer++)
        if (peer->stamp)
            detach(peer->mailbox, queue->own, peer->stamp);
    queue->memory->release(own_mailbox(queue), &own_mailbox(queue)->users);
    free(queue->peers);
    free(queue->writers);
}
