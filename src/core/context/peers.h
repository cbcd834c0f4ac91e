/* The peer table: one entry for each rank that the job has had, this one included. An entry may be
 * a hole, of which nothing is known yet: it is PEER_VANISHED, and has a host of its own that does
 * not count in job.host_count.
 *
 * The table only grows. An entry never moves, and an array that has been job.localities can be read
 * until peers_free, though later changes may not reach it. So looking a rank up needs no lock. Once
 * there is a monitor, changing the table needs both of the context's locks; job.size, the host
 * counts and process infos can be read with either. */
#ifndef CORE_CONTEXT_PEERS_H
#define CORE_CONTEXT_PEERS_H

#include <sched.h>

#include "core/context/context.h"
#include "utils/cgroup.h"
#include "utils/shared_table.h"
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
    cpu_quota_t quotas[CPU_QUOTAS];
} process_info_t;

/* control/protocol/detector.c describes how a peer gets from one state to another. */
typedef enum {
    PEER_PRESENT,
    PEER_LEFT,     /* it sent a leave message */
    PEER_VANISHED, /* its process is gone, and may have left in order with the message lost */
    PEER_DEAD,     /* its process is gone without a leave message */
    PEER_CUT_OFF,  /* it cannot be reached, and may live on beyond a split network */
    PEER_REFUSING  /* the network refuses connects to it: it was killed, or lives behind a firewall
                    */
} peer_state_t;

typedef struct {
    const process_info_t *_Atomic info; /* NULL in a hole; read it with peer_info */
    uint64_t name, machine;             /* from the info; they outlast it, and need no lock */
    uint64_t heap;                      /* the id under which its heap is attached here, or 0 */
    int hosted; /* how many known ranks have this one's number as their host */

    _Atomic uint64_t awaited_ticks; /* see diagnostics/meter.h */

    /* The monitor's, under context->watch. The state may be read without. */
    _Atomic peer_state_t state;
    size_t incidents_outlived; /* see monitor_saw_failure */
} peer_t;

typedef struct {
    int package, node, cache; /* as in tutti_locality_t */
} binding_t;

/* Begins the table with the job's first ranks, all present. It takes over their process infos, also
 * after an error. */
tutti_status_t peers_add_founders(context_t *context, shared_table_t infos);
/* Brings the table and job.size up to `size` with holes, in amortised constant time for each. After
 * an error of these three, nothing has changed. */
tutti_status_t peers_extend(context_t *context, int size);
/* Fills a hole with a copy of `info`. The rank is unbound, and the host that bears its number. */
tutti_status_t peers_fill(context_t *context, int world_rank, const process_info_t *info,
                          peer_state_t state);

/* Moves a known rank, in any order. `host` may be any number in the table. job.host_size is one
 * more than the highest host_rank that this rank's host has had. */
void peers_place(context_t *context, int world_rank, int host, int host_rank);
/* The same for start-up, where `host` is the lowest rank that the rank shares memory with, and a
 * host's ranks are set in rising order. */
void peers_set_host(context_t *context, int world_rank, int host);
void peers_set_binding(context_t *context, int world_rank, binding_t binding);
/* Frees the info of a rank that is gone for good. Its locality and its name for messages stay. */
void peers_forget(context_t *context, int world_rank);

/* 0 until start-up has learnt who the ranks are, and job.size from then on. */
int peers_count(const context_t *context);
peer_t *peer_of(const context_t *context, int world_rank);
/* False for a hole, and for a number beyond the table. */
bool peer_is_known(const context_t *context, int world_rank);
/* All zeros for a hole and for a rank that is forgotten. */
const process_info_t *peer_info(const context_t *context, int world_rank);
const tutti_locality_t *peer_locality(const context_t *context, int world_rank);

typedef struct {
    char text[112];
} rank_name_t;

/* "rank 3 (host node7, pid 4242)", or "rank 3" for one that is not known. */
rank_name_t peer_name(const context_t *context, int world_rank);

/* Both are harmless without a table. */
void peers_detach_heaps(context_t *context);
void peers_free(context_t *context);

#endif
