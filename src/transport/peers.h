/* What the point-to-point layer keeps for each rank that it talks to. A peer is made on first use
 * and never moves, so the job may gain ranks. */
#ifndef TRANSPORT_PEERS_H
#define TRANSPORT_PEERS_H

#include "transport/p2p.h"
#include "utils/list.h"

typedef struct {
    list_t link;            /* in the layer's list of ready or of polled peers */
    list_t queue, draining; /* its operations in those two states, oldest first */
    const channel_t *channel;
    int rank;
    bool lost;
    const char *problem; /* during p2p_fail_transfers */
    size_t unannounced;  /* queued sends that have sent no packet yet, which no send may overtake */
    uint32_t credit;     /* that each end begins with */
    uint32_t granted;    /* beyond that, by this rank */
    /* Running totals: of credit as a sender and as a receiver, and of the packets committed. */
    uint32_t spent, regained, refunded, packets;
} peer_t;

/* The first four fields are set, and the rest are zero. */
typedef struct {
    const tutti_job_t *job;
    const channel_t *self, *near, *far;
    peer_t **by_rank;
    int capacity;
    size_t granted; /* to all peers */
} peer_table_t;

/* NULL if that rank has not been used. */
static inline peer_t *peer_table_find(const peer_table_t *peers, int rank)
{
    return rank < peers->capacity ? peers->by_rank[rank] : NULL;
}

peer_t *peer_table_add(peer_table_t *peers, int rank);

/* NULL if there is no memory. */
static inline peer_t *peer_table_get(peer_table_t *peers, int rank)
{
    peer_t *peer = peer_table_find(peers, rank);
    return UNLIKELY(!peer) ? peer_table_add(peers, rank) : peer;
}

/* The peer lacked the credit for a message with that charge. */
void peer_grant_credit(peer_table_t *peers, peer_t *peer, uint32_t charge);

/* It must have no operations. */
void peer_table_remove(peer_table_t *peers, peer_t *peer);
void peer_table_destroy(peer_table_t *peers);

#endif
