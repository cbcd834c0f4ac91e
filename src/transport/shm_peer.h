/* What a rank keeps for each peer of its shared-memory queue, and what the queue's files share:
 * shm_queue.c has the mailbox and its peers, shm_writer.c the packets to a peer, and shm_reader.c
 * those from one. shm_queue.h describes the protocol. */
#ifndef TRANSPORT_SHM_PEER_H
#define TRANSPORT_SHM_PEER_H

#include <stdatomic.h>

#include "transport/shm_queue.h"
#include "utils/assertion.h"
#include "utils/basics.h"

/* In place of a length: the next packet is at the start of the ring. */
#define LENGTH_SKIP UINT64_MAX

/* A lease is the ring's offset in its writer's heap, with the ring's class and a serial number in
 * the bits that the alignment to pages leaves. */
enum { LEASE_ALIGNMENT = 4096, LEASE_CLASSES = 4 };

_Static_assert((int)RING_CLASSES <= LEASE_CLASSES, "a lease holds its ring's class");

/* What a mailbox has for one peer. */
typedef struct {
    _Atomic uint64_t taken;      /* by the owner from the peer's rings, in bytes */
    _Atomic uint64_t lease;      /* of the ring that the peer writes to the owner, or 0 */
    _Atomic uint64_t attachment; /* the mailbox's stamp while the peer is a user, else 0 */
    _Atomic uint64_t holder;     /* the peer's world rank plus 1, or 0 */
} mailbox_entry_t;

/* The entries follow the flags, on other cache lines. */
typedef struct {
    _Alignas(128) uint32_t users; /* first, so that the rings can be released with it */
    uint32_t withdrawals;
    _Atomic uint64_t stamp;
    _Alignas(128) _Atomic uint64_t flags[];
} mailbox_t;

/* One direction of a pair. */
typedef struct {
    char *ring; /* or NULL */
    size_t ring_bytes;
    uint64_t position;      /* bytes written or taken */
    mailbox_entry_t *entry; /* the writer's, in the reader's mailbox; NULL until it is found */
} direction_t;

typedef struct queue_peer {
    int world_rank;
    mailbox_t *mailbox; /* NULL if no peer has this index */
    queue_address_t address;

    direction_t out;
    _Atomic uint64_t *flags; /* the word of its mailbox that has this rank's flag */
    uint64_t flag;
    uint64_t known_taken;
    ring_t *lent;
    size_t max_packet; /* a longer one has to look for another ring first */
    unsigned leases;

    direction_t in;
    uint64_t lease; /* which `in` stands for */

    bool is_lost;        /* no more packets go to it */
    bool unreachable;    /* and the point-to-point layer does not know yet */
    const char *problem; /* a cause that lies with this rank, or NULL */
} peer_t;

/* ---- Mailboxes ---- */

static inline size_t entries_offset(size_t capacity)
{
    return round_up(sizeof(mailbox_t) + divide_up(capacity, 64) * sizeof(uint64_t),
                    _Alignof(mailbox_t));
}

static inline mailbox_entry_t *entries_of(const peer_t *peer)
{
    return (mailbox_entry_t *)((char *)peer->mailbox + entries_offset(peer->address.capacity));
}

static inline uint64_t flag_of(int index)
{
    return (uint64_t)1 << (unsigned)index % 64;
}

static inline mailbox_t *own_mailbox(const shm_queue_t *queue)
{
    return queue->peers[queue->own].mailbox;
}

/* False if the peer has taken this rank for gone, and freed the memory. */
static inline bool has_mailbox(const peer_t *peer)
{
    return atomic_load_explicit(&peer->mailbox->stamp, memory_order_relaxed) == peer->address.stamp;
}

/* Finds this rank's entry in the peer's mailbox. Between founders it has the rank's own index. */
static inline bool find_entry(const shm_queue_t *queue, peer_t *peer)
{
    mailbox_entry_t *entries = entries_of(peer);
    uint64_t holder = (uint64_t)queue->job->rank + 1;
    for (unsigned tried = 0; !peer->out.entry && tried < peer->address.capacity; tried++) {
        unsigned index = ((unsigned)queue->own + tried) % peer->address.capacity;
        if (atomic_load_explicit(&entries[index].holder, memory_order_acquire) != holder ||
            !has_mailbox(peer))
            continue;
        peer->out.entry = &entries[index];
        peer->flags = &peer->mailbox->flags[index / 64];
        peer->flag = flag_of((int)index);
    }
    return peer->out.entry != NULL;
}

/* ---- Peers ---- */

static inline peer_t *peer_of(const shm_queue_t *queue, int world_rank)
{
    int index = queue->job->localities[world_rank].host_rank;
    ASSERT(index < queue->size && queue->peers[index].world_rank == world_rank);
    return &queue->peers[index];
}

/* Once this rank has left the job, every peer seems gone. */
static inline bool is_gone(const shm_queue_t *queue, const peer_t *peer)
{
    return queue->services->gone(queue->job, peer->world_rank) &&
           !queue->services->gone(queue->job, queue->job->rank);
}

/* After a full fence. */
static inline void wake(const shm_queue_t *queue, const peer_t *peer)
{
    if (UNLIKELY(__atomic_load_n(queue->job->sleepers, __ATOMIC_RELAXED)))
        queue->services->wake(queue->job, peer->world_rank);
}

static inline void lose(shm_queue_t *queue, peer_t *peer, const char *problem)
{
    if (problem && !peer->problem) {
        peer->problem = problem;
        queue->services->log(queue->job, TUTTI_LOG_WARN,
                             "there is no shared memory for messages with rank %d: %s",
                             peer->world_rank, problem);
    }
    peer->max_packet = 0;
    peer->is_lost = peer->unreachable = queue->has_unreachable = true;
}

/* ---- Rings ---- */

static inline size_t ring_bytes_of(const shm_queue_t *queue, ring_class_t size_class)
{
    return queue->rings.lists[size_class].ring_bytes;
}

static inline _Atomic uint64_t *next_length(const direction_t *direction)
{
    return (_Atomic uint64_t *)(direction->ring +
                                (direction->position & (direction->ring_bytes - 1)));
}

static inline size_t bytes_to_end(const direction_t *direction)
{
    return direction->ring_bytes - (direction->position & (direction->ring_bytes - 1));
}

static inline size_t footprint(size_t bytes)
{
    return (sizeof(uint64_t) + bytes + CACHE_LINE - 1) & -(size_t)CACHE_LINE;
}

/* ---- shm_writer.c ---- */

/* Sets up the queue's `rings` and `channel`. */
void queue_writer_open(shm_queue_t *queue);
/* Takes back the ring that the peer has, if any, whether or not the peer has emptied it. */
void queue_writer_return_ring(shm_queue_t *queue, peer_t *peer);

/* ---- shm_reader.c ---- */

/* `writer` is the peer's index. */
void queue_reader_stop_polling(shm_queue_t *queue, int writer);

#endif
