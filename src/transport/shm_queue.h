/* The channel between the ranks of a host: a ring of packets for each ordered pair, with one writer
 * and one reader, so that a rank that is stopped or killed blocks nobody else. A ring lies in its
 * writer's heap, and is committed on its reader's NUMA node when it is first used. */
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
    int own;                  /* this rank's index among the host's */
    struct queue_peer *peers; /* by that index */
    int *writers;             /* the peers whose rings to this rank are in use */
    int writer_count;
    int unreachable; /* a rank whose ring could not be committed, or -1 */
} shm_queue_t;

/* Returns NULL, or what went wrong. */
const char *queue_open(shm_queue_t *queue, const tutti_services_t *services,
                       const tutti_job_t *job);
bool queue_connect(shm_queue_t *queue, const char *addresses, size_t stride);
bool queue_progress(shm_queue_t *queue);
void queue_close(shm_queue_t *queue);

#endif
