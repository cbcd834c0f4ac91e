/* What the parts of the point-to-point layer share: p2p.c, send.c and receive.c.
 *
 * No step looks at an operation that cannot go on. A peer with queued or draining operations is
 *   ready    if it may have something to do now;
 *   polled   if its channel was full, and does not say when it has room again;
 *   parked   on neither list, until the channel calls p2p_packet_left.
 * Peers take turns, and so do the operations of a peer and the receives that read in place. */
#ifndef TRANSPORT_INTERNAL_H
#define TRANSPORT_INTERNAL_H

#include "transport/in_place.h"
#include "transport/loopback.h"
#include "transport/peers.h"
#include "transport/remote.h"

enum { FORGOTTEN_SLOTS = 1024 };

/* A step counts each packet or read as at least this much, and so handles at most 64. */
#define MIN_CHARGE (P2P_STEP_BYTES / 64)

/* An EAGER or RTS packet that waits for its receive. */
typedef struct {
    match_entry_t entry;
    packet_header_t header;
    size_t payload_bytes;
    char payload[];
} unexpected_t;

struct p2p {
    peer_table_t peers;
    loopback_t loopback;
    list_t ready, polled;
    list_t reading; /* operations */
    size_t copied;  /* in this step */
    operation_pool_t operations;
    matcher_t matcher;
    /* Teams whose messages are dropped. This is a cache: what it misses is held until the end. */
    uint64_t forgotten[FORGOTTEN_SLOTS];
};

/* For an operation that has a peer, which every one has but a posted wildcard receive. */
static inline peer_t *peer_of(const p2p_t *p2p, const operation_t *op)
{
    return p2p->peers.by_rank[op->transfer->peer];
}

static inline void p2p_make_ready(p2p_t *p2p, peer_t *peer)
{
    list_remove(&peer->link);
    list_append(&p2p->ready, &peer->link);
}

static inline uint32_t credit_for(size_t eager_bytes)
{
    return (uint32_t)(sizeof(unexpected_t) + eager_bytes);
}

/* Whether the sender has to confirm that it still held the bytes when they had been read. */
static inline bool is_confirmed(descriptor_kind_t descriptor)
{
    return descriptor == DESCRIPTOR_EXPOSED || descriptor == DESCRIPTOR_DEVICE;
}

/* ---- Starting and ending operations ---- */

/* NULL if the transfer has failed for lack of memory. */
ALWAYS_INLINE operation_t *p2p_start(p2p_t *p2p, tutti_transfer_t *transfer, bool is_send)
{
    bool has_peer = transfer->peer == TUTTI_ANY_RANK || peer_table_get(&p2p->peers, transfer->peer);
    operation_t *op = has_peer ? operation_new(&p2p->operations, transfer, is_send) : NULL;
    transfer->state = op;
    transfer->paused = false;
    transfer->status = op ? TUTTI_IN_PROGRESS : TUTTI_ERR_NO_MEMORY;
    if (!op)
        tutti_wake(transfer->waker);
    return op;
}

ALWAYS_INLINE void p2p_end_quietly(p2p_t *p2p, operation_t *op, tutti_status_t status)
{
    if (UNLIKELY(op->exposure))
        remote_conceal(peer_of(p2p, op)->channel, op);
    if (UNLIKELY(status == TUTTI_ERR_PEER_LOST))
        op->transfer->problem = peer_of(p2p, op)->problem;
    operation_end(&p2p->operations, op, status);
}

static inline void p2p_end(p2p_t *p2p, operation_t *op, tutti_status_t status)
{
    tutti_waker_t *waker = op->transfer->waker;
    p2p_end_quietly(p2p, op, status);
    tutti_wake(waker);
}

/* ---- send.c ---- */

void p2p_send(void *p2p, tutti_transfer_t *transfer);
/* PACKET_EAGER stands for a send's first packet, which may yet turn out to be an RTS. */
void p2p_enqueue(p2p_t *p2p, peer_t *peer, operation_t *op, packet_kind_t kind);
/* Gives a peer its turn, and puts it on the list where it then belongs. */
bool p2p_serve_peer(p2p_t *p2p, peer_t *peer);
/* For an operation that its owner has just started or resumed. Its packet goes ahead of the long
 * messages in the queue, unless that would overtake an earlier send. */
void p2p_send_promptly(p2p_t *p2p, operation_t *op);

/* ---- receive.c ---- */

void p2p_receive(void *p2p, tutti_transfer_t *transfer);
void p2p_forget(void *p2p, uint64_t team_id);
/* Gives an operation that is READING its turn. */
void p2p_read_fragment(p2p_t *p2p, operation_t *op);
void p2p_free_unexpected(match_entry_t *entry);

#endif
