/* The channel between the ranks of a host: a ring of packets for each ordered pair. A ring has one
 * writer and one reader, so a rank that is stopped or killed blocks nobody else.
 *
 * Layout
 *
 * Each rank has a mailbox in its shared heap, followed by the rings that it writes. A packet starts
 * on a cache line, with its length in a word of its own. A length of 0 means that no packet is
 * there yet, and a special length sends the reader back to the start of the ring.
 *
 * States of a ring
 *
 *   unused       only its addresses are reserved, and the reader does not poll it
 *   in use       the writer has committed it on the reader's NUMA node, and said so in the reader's
 *                mailbox
 *   unreachable  it could not be committed, so the reader counts as lost
 *
 * Invariants
 *
 * - The writer is never a whole ring ahead of the count of bytes taken, which the reader keeps in
 *   its own mailbox. This is the channel's only flow control.
 * - The word after the last packet is 0, so the reader never mistakes old bytes for a packet.
 * - A mailbox and its rings outlive their owner's job until every peer has detached, since peers
 *   may still have packets to read. The owner detaches the peers that are gone.
 * - A mailbox has a stamp that no other has. A rank that its peer wrongly took for gone finds the
 *   stamp changed, and leaves that memory alone.
 *
 * Memory ordering
 *
 * The writer stores the packet, then the 0 after it, and then the packet's length with release
 * order; the reader loads the length with acquire order. The reader stores its count with release
 * order when it is done with the packet, and the writer loads that with acquire order before it
 * reuses the space. Either store may be what the other rank sleeps on, so each is followed by the
 * full fence and the look at `sleepers` that tutti_job_t asks for. */
#ifndef TRANSPORT_SHM_QUEUE_H
#define TRANSPORT_SHM_QUEUE_H

#include "transport/p2p.h"

typedef struct {
    const tutti_services_t *services;
    const tutti_job_t *job;
    const tutti_memory_ops_t *memory;
    channel_t channel;
    p2p_t *p2p; /* which the caller makes for `channel` */
    uint64_t address[2];
    size_t ring_bytes;
    int size, own; /* the host's ranks when the queue was opened, and this one's index among them */
    struct queue_peer *peers; /* by that index */
    int *writers;             /* the peers whose rings to this rank are in use */
    int writer_count;
    bool has_unreachable; /* a peer that the point-to-point layer has yet to be told of */
} shm_queue_t;

/* Returns NULL, or what went wrong. */
const char *queue_open(shm_queue_t *queue, const tutti_services_t *services,
                       const tutti_job_t *job);
/* Rank r's `address` lies at addresses + r * stride. */
bool queue_connect(shm_queue_t *queue, const char *addresses, size_t stride);

/* Delivers at most one packet from each peer. Returns whether anything happened. */
bool queue_progress(shm_queue_t *queue);
/* For a library's `arm`: whether the queue or its point-to-point layer has work that no peer will
 * announce. */
bool queue_has_work(const shm_queue_t *queue);

/* For a library's `delivered`, the last moment at which the rank knows who is gone. */
void queue_detach_gone_peers(shm_queue_t *queue);
void queue_close(shm_queue_t *queue);

#endif
