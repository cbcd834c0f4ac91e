/* The channel from a rank to itself. It delivers a packet as that is committed, and is full only
 * while it holds one that could not be delivered for lack of memory. */
#ifndef TRANSPORT_LOOPBACK_H
#define TRANSPORT_LOOPBACK_H

#include "transport/p2p.h"

typedef struct {
    channel_t channel;
    const channel_t *near;
    bool (*deliver)(p2p_t *p2p, int rank, const void *packet, size_t bytes);
    p2p_t *p2p;
    int rank;
    void *packet;
    size_t held_bytes; /* 0 unless `packet` waits to be delivered */
} loopback_t;

/* The four fields after `channel` are set. The channel gets the packet size of `near`, and its way
 * to read in place. False if there is no memory. */
bool loopback_open(loopback_t *loopback);
/* Returns whether the packet that was held has now been delivered. */
bool loopback_retry(loopback_t *loopback);
void loopback_close(loopback_t *loopback);

#endif
