#include "transport/loopback.h"

#include <stdlib.h>

static void *reserve(void *self, int rank, size_t bytes)
{
    loopback_t *loopback = self;
    (void)rank, (void)bytes;
    return loopback->held_bytes ? NULL : loopback->packet;
}

static void commit(void *self, int rank, size_t bytes)
{
    loopback_t *loopback = self;
    loopback->held_bytes =
        loopback->deliver(loopback->p2p, rank, loopback->packet, bytes) ? 0 : bytes;
}

static uint32_t *withdrawals(void *self, int rank)
{
    const channel_t *near = ((loopback_t *)self)->near;
    return near->withdrawals(near->self, rank);
}

bool loopback_open(loopback_t *loopback)
{
    const channel_t *near = loopback->near;
    loopback->channel = (channel_t){.self = loopback,
                                    .payload_bytes = near->payload_bytes,
                                    .reserve = reserve,
                                    .commit = commit,
                                    .memory = near->memory,
                                    .withdrawals = near->memory ? withdrawals : NULL};
    loopback->packet = malloc(P2P_HEADER_BYTES + near->payload_bytes);
    return loopback->packet != NULL;
}

bool loopback_retry(loopback_t *loopback)
{
    commit(loopback, loopback->rank, loopback->held_bytes);
    return loopback->held_bytes == 0;
}

void loopback_close(loopback_t *loopback)
{
    free(loopback->packet);
}
