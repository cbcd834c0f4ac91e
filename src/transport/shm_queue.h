/* The wire between the ranks of a host: a ring of packets for each ordered pair, with one writer
 * and one reader, so that a rank that is stopped or killed blocks nobody else. A ring lies in its
 * writer's heap, and is committed on its reader's NUMA node when it is first used. */
#ifndef TRANSPORT_SHM_QUEUE_H
#define TRANSPORT_SHM_QUEUE_H

#include "transport/p2p.h"

typedef struct {
    const tutti_services_t *services;
    const tutti_job_t *job;
    const tutti_memory_ops_t *memory;
    wire_t wire;
    messenger_t *messenger; /* which the caller makes for `wire` */
    uint64_t address[2];
    size_t ring_bytes;
    int own;                 /* this rank's index among the host's */
    struct ring_peer *peers; /* by that index */
    int *writers;            /* the peers whose rings to this rank are in use */
    int writer_count;
    int unreachable; /* a rank whose ring could not be committed, or -1 */
} rings_t;

/* Returns NULL, or what went wrong. */
const char *rings_open(rings_t *rings, const tutti_services_t *services, const tutti_job_t *job);
bool rings_connect(rings_t *rings, const char *addresses, size_t stride);
bool rings_progress(rings_t *rings);
void rings_close(rings_t *rings);

#endif
