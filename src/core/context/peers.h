/* The peer table: one entry for each rank of the world, this one included.
 *
 * The table only grows. An entry never moves, and an array that has been job.localities stays as it
 * is until peers_free, so looking a rank up needs no lock. Once there is a monitor, changing the
 * table needs both of the context's locks; job.size and the host counts can be read with either. */
#ifndef CORE_CONTEXT_PEERS_H
#define CORE_CONTEXT_PEERS_H

#include <sched.h>

#include "core/context/context.h"
#include "utils/socket.h"

enum { PROCESS_ADDRESSES = 6 };

/* What a rank tells all others about itself when it joins. */
typedef struct {
    uint64_t name;    /* random; names its local sockets */
    uint64_t kernel;  /* equal for ranks that may compete for cores */
    uint64_t machine; /* equal for ranks that may reach each other's local sockets */
    uint64_t host_id; /* a hash of TUTTI_HOST_ID and the user */
    int32_t pid;
    uint16_t port; /* 0 if the rank listens only locally */
    uint16_t address_count;
    bool has_several_interfaces; /* that it may use, beside loopback */
    bool has_named_interfaces;   /* in NET_DEVICES */
    ip_t addresses[PROCESS_ADDRESSES];
    char host_name[64];
    cpu_set_t cores;
} process_info_t;

/* control/detector.c describes how a peer gets from one state to another. */
typedef enum {
    PEER_PRESENT,
    PEER_LEFT,     /* it sent a leave message */
    PEER_VANISHED, /* its process is gone, and may have left in order with the message lost */
    PEER_DEAD,     /* its process is gone without a leave message */
    PEER_CUT_OFF   /* it cannot be reached, and may live on beyond a split network */
} peer_state_t;

typedef struct {
    process_info_t info;
    uint64_t heap; /* the id under which its heap is attached here, or 0 */
    int host_size; /* in the entry of a host's lowest rank */

    /* The monitor's, under context->watch. The state may be read without. */
    _Atomic peer_state_t state;
    uint64_t newest_serial, seen_serials; /* bit i: broadcast newest_serial - i has arrived */
    bool link_broke;                      /* a link to it ended without a leave message */
    double suspect_since;                 /* when a connect to it first failed, or 0 */
    struct progress_report *report;       /* its latest, or NULL */
} peer_t;

typedef struct {
    int package, node, cache; /* as in tutti_locality_t */
} binding_t;

/* Appends ranks, each present, unbound and alone on a host, and updates context->job. After an
 * error nothing has changed. */
tutti_status_t peers_append(context_t *context, const process_info_t *infos, int count);
/* These two complete the entries of the last peers_append, before the locks are released. `host` is
 * the lowest rank that the rank shares memory with; a host's ranks are set in rising order. */
void peers_set_host(context_t *context, int world_rank, int host);
void peers_set_binding(context_t *context, int world_rank, binding_t binding);

/* 0 until start-up has learnt who the ranks are, and job.size from then on. */
int peers_count(const context_t *context);
peer_t *peer_of(const context_t *context, int world_rank);
const tutti_locality_t *peer_locality(const context_t *context, int world_rank);

typedef struct {
    char text[112];
} rank_name_t;

/* "rank 3 (host node7, pid 4242)", or "rank 3" for one that has no entry. */
rank_name_t peer_name(const context_t *context, int world_rank);

/* Both are harmless without a table. */
void peers_detach_heaps(context_t *context);
void peers_free(context_t *context);

#endif
