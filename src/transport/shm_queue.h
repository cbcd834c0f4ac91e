/* The channel between the ranks of a host. Packets go through rings, and a ring has one writer and
 * one reader at a time, so a rank that is stopped or killed blocks nobody else. The cost of a pass
 * does not grow with the peers that a rank has once talked to.
 *
 * Layout
 *
 * Each rank has a mailbox in its shared heap, with an entry and a flag for each peer, and a pool of
 * rings that it writes (ring_pool.h). A packet starts on a cache line, with its length in a word of
 * its own. A length of 0 means that no packet is there yet, and a special length sends the reader
 * back to the start of the ring.
 *
 * A mailbox has room for newcomers. Its owner gives a peer an entry when it adds that peer, and
 * takes it back when it removes the peer. The peer looks for its rank there.
 *
 * States of an ordered pair
 *
 *   no entry     the reader has not added the writer yet, to which the channel seems full
 *   no ring      the lease in the reader's mailbox is 0
 *   leased       the lease names a ring of the writer's. Once that ring is empty, the writer may
 *                take it back for another reader, or exchange it for a larger one.
 *   unreachable  no ring could be allocated or mapped, so the peer counts as lost
 *
 * A pair has a usual ring, until a packet is too long for that. While no large ring is to be had,
 * or the reader has yet to empty the usual one, its packets are shorter.
 *
 * Flags
 *
 * A reader polls only the writers whose flags are up. A writer raises its flag after a packet, if
 * it finds it down. The reader lowers the flags of empty rings, but for the last few, so that a
 * pair which keeps talking only ever reads its flag.
 *
 * Invariants
 *
 * - The writer is never a whole ring ahead of the count of bytes taken, which the reader keeps in
 *   its own mailbox. This is the channel's only flow control. The count runs on through all leases.
 * - The word after the last packet is 0, so the reader never mistakes old bytes for a packet.
 * - A lease ends only when the reader has taken all its packets, or is gone. Each has at least one,
 *   and a serial number, so a reader that finds the lease unchanged has not missed another.
 * - A mailbox and its owner's rings outlive the job until every peer has detached, since peers may
 *   still have packets to read. The owner detaches the peers that are gone.
 * - A mailbox has a stamp that no other has. A rank that its peer wrongly took for gone finds the
 *   stamp changed, and leaves that memory alone.
 *
 * Memory ordering
 *
 * The writer stores the packet, then the 0 after it, and then the packet's length with release
 * order; the reader loads the length with acquire order. The reader stores its count with release
 * order when it is done with the packet, and the writer loads that with acquire order before it
 * reuses the space. Either store may be what the other rank sleeps on, so each is followed by the
 * full fence and the look at `sleepers` that tutti_job_t asks for. So are raising a flag and giving
 * out an entry, whose holder is stored last and with release order.
 *
 * The writer looks at its flag after that fence, and the reader at the ring after lowering the flag
 * and a full fence, so one of them sees the other's store.
 *
 * A lease is stored with release order, after the 0 at its first position, and loaded with acquire
 * order. It also works as a sequence lock: the writer clears it and issues a release fence before
 * the ring gets another's bytes, and the reader loads it again after a length that is not 0. */
#ifndef TRANSPORT_SHM_QUEUE_H
#define TRANSPORT_SHM_QUEUE_H

#include "transport/p2p.h"
#include "transport/ring_pool.h"

/* A pass polls at most so many rings that the last pass has found empty too. */
enum { QUEUE_IDLE_WRITERS = 8 };

/* What a peer needs to know of a queue. */
typedef struct {
    uint64_t heap, offset, stamp; /* of the mailbox */
    uint32_t capacity;            /* its entries */
    uint32_t usual_ring_bytes;
} queue_address_t;

typedef struct {
    const tutti_services_t *services;
    const tutti_job_t *job;
    const tutti_memory_ops_t *memory;
    channel_t channel;
    p2p_t *p2p; /* which the caller makes for `channel` */
    queue_address_t address;
    ring_pool_t rings;
    struct queue_peer *peers; /* by host_rank, like the entries of the mailbox */
    int size, own;            /* above every index that has been used, and this rank's */
    int *writers;             /* the peers that this rank polls; the latest to begin comes last */
    int writer_count;
    int flag_words;
    uint64_t *polled;     /* a bit for each of `writers` */
    bool has_unreachable; /* a peer that the point-to-point layer has yet to be told of */
    struct {
        uint64_t passes, polls, packets;
    } counts; /* for the debug log */
} shm_queue_t;

/* Returns NULL, or what went wrong. The queue must stay in place. */
const char *queue_open(shm_queue_t *queue, const tutti_services_t *services,
                       const tutti_job_t *job);
/* For another rank of this host, as a team library's functions of the same names. */
bool queue_add_peer(shm_queue_t *queue, int world_rank, const queue_address_t *address,
                    tutti_reason_t *reason);
void queue_remove_peer(shm_queue_t *queue, int world_rank);

/* Delivers at most one packet from each peer. Returns whether anything happened. */
bool queue_progress(shm_queue_t *queue);
/* For a library's `arm`: whether the queue or its point-to-point layer has work that no peer will
 * announce. */
bool queue_has_work(const shm_queue_t *queue);

/* For a library's `delivered`, the last moment at which the rank knows who is gone. */
void queue_detach_gone_peers(shm_queue_t *queue);
void queue_close(shm_queue_t *queue);

#endif
