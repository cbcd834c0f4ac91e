#include "transport/peers.h"

#include <stdlib.h>

#include "utils/assertion.h"

/* The credit that all peers together begin with, and the bounds on one peer's. */
#define UNEXPECTED_BYTES (32 * MIB)
#define MIN_CREDIT (16 * KIB)
#define MAX_CREDIT (4 * MIB)
/* What a rank may grant beyond that: the most for each of the 2 log n peers of a plan, at 65,536
 * ranks. A grant is for as many messages as a call's pipeline has in flight, twice over. */
#define GRANTED_BYTES (32 * MAX_CREDIT)
enum { GRANTED_MESSAGES = 8 };

static bool cover_job(peer_table_t *peers)
{
    peer_t **by_rank = realloc(peers->by_rank, (size_t)peers->job->size * sizeof(peer_t *));
    if (!by_rank)
        return false;
    peers->by_rank = by_rank;
    while (peers->capacity < peers->job->size)
        by_rank[peers->capacity++] = NULL;
    return true;
}

static const channel_t *channel_to(const peer_table_t *peers, int rank)
{
    const tutti_job_t *job = peers->job;
    if (rank == job->rank)
        return peers->self;
    return job->localities[rank].host == job->localities[job->rank].host ? peers->near : peers->far;
}

peer_t *peer_table_add(peer_table_t *peers, int rank)
{
    ASSERT(rank >= 0 && rank < peers->job->size && !peer_table_find(peers, rank));
    if (rank >= peers->capacity && !cover_job(peers))
        return NULL;
    peer_t *peer = malloc(sizeof(*peer));
    if (!peer)
        return NULL;
    /* Both ends must come to the same figure, whenever each first uses the other. */
    int job_size = max_int(peers->job->founder_count, max_int(rank, peers->job->rank) + 1);
    size_t share = UNEXPECTED_BYTES / (size_t)job_size;
    *peer = (peer_t){.channel = channel_to(peers, rank),
                     .rank = rank,
                     .credit = (uint32_t)min_size(max_size(share, MIN_CREDIT), MAX_CREDIT),
                     .spent = NEAR_WRAP_32,
                     .regained = NEAR_WRAP_32,
                     .refunded = NEAR_WRAP_32,
                     .packets = NEAR_WRAP_32};
    ASSERT(peer->channel);
    list_init(&peer->link);
    list_init(&peer->queue);
    list_init(&peer->draining);
    peers->by_rank[rank] = peer;
    return peer;
}

void peer_grant_credit(peer_table_t *peers, peer_t *peer, uint32_t charge)
{
    size_t has = peer->credit + peer->granted;
    size_t wanted = min_size(max_size(2 * has, (size_t)GRANTED_MESSAGES * charge), MAX_CREDIT);
    uint32_t grant = (uint32_t)min_size(wanted - has, GRANTED_BYTES - peers->granted);
    peers->granted += grant;
    peer->granted += grant;
    peer->refunded += grant;
}

void peer_table_remove(peer_table_t *peers, peer_t *peer)
{
    ASSERT(list_empty(&peer->queue) && list_empty(&peer->draining));
    list_remove(&peer->link);
    peers->granted -= peer->granted;
    peers->by_rank[peer->rank] = NULL;
    free(peer);
}

void peer_table_destroy(peer_table_t *peers)
{
    for (int rank = 0; rank < peers->capacity; rank++)
        free(peers->by_rank[rank]);
    free(peers->by_rank);
}
