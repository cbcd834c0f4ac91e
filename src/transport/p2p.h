/* Turns a channel, which carries packets in order, into a transport: matching, flow control and
 * cancellation, written once for shared memory and the network.
 *
 * A message that fits one packet and the sender's credit goes at once. Any other is offered first,
 * and moves when its receive is posted: read in place if the receiver can map it, else in packets.
 * The channel never holds a caller's buffer and every packet is taken off it on arrival, so a
 * transfer can be cancelled at any moment and one channel cannot block another. */
#ifndef TRANSPORT_P2P_H
#define TRANSPORT_P2P_H

#include "tutti_team_lib.h"

enum { P2P_HEADER_BYTES = 56 };

typedef struct {
    void *self;
    size_t payload_bytes; /* the most that a packet carries after its header */
    /* Room for a packet, aligned to 8 bytes, or NULL for now. `commit` sends it. */
    void *(*reserve)(void *self, int peer, size_t bytes);
    void (*commit)(void *self, int peer, size_t bytes);
    /* Committed packets that still need this rank's help. NULL if there never are any. */
    unsigned (*in_flight)(void *self, int peer);
    /* Both set if peers can read shared buffers in place. Each rank, this one too, has a counter
     * that all can see, which it raises when it takes back a buffer that it had offered. */
    const tutti_memory_ops_t *memory;
    uint32_t *(*withdrawals)(void *self, int rank);
} channel_t;

typedef struct p2p p2p_t;

/* `near` leads to the ranks of this host and `far` to the others; both must stay in place. Fills in
 * the transport's functions and `self`. NULL if there is no memory. */
p2p_t *p2p_create(const channel_t *near, const channel_t *far, const tutti_job_t *job,
                  tutti_transport_t *transport);
void p2p_destroy(p2p_t *p2p);

/* The channel hands over each packet here. False if it must do so again later, for lack of memory.
 */
bool p2p_deliver(p2p_t *p2p, int peer, const void *packet, size_t bytes);

/* Sends what is waiting for room on the channel. Returns whether anything happened. */
bool p2p_progress(p2p_t *p2p);

/* Whether no transfer is in progress. */
bool p2p_is_idle(const p2p_t *p2p);

/* Ends the transfers that need this peer, and later ones, with TUTTI_ERR_PEER_LOST. */
void p2p_lose(p2p_t *p2p, int peer);

#endif
