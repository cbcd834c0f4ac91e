/* A stand-in for libnccl.so.2 on the stand-in device, with as much of NCCL as Tutti uses. It waits
 * wherever NCCL does, and what NCCL leaves undefined ends the process with a message:
 *
 * - Initialising, and the first use of an algorithm or of a pair, wait for the peers on the host.
 * - A communicator's kernels run one at a time. Those that do not match wait for an abort.
 * - A launch waits while many kernels are queued.
 * - A small send ends before it is delivered. An abort drops it, and a destroy delivers it.
 * - Aborting and finalizing wait until the graphs are destroyed, and freeing waits for the device.
 *
 * With STAND_IN_NCCL_FAILS=init, initialising fails. Ranks meet through files in TMPDIR. */
#ifndef TEST_SUPPORT_NCCL_INTERNAL_H
#define TEST_SUPPORT_NCCL_INTERNAL_H

#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>

#include "../cuda/stand_in.h"
#include "tutti_team_lib.h"
#include "utils/list.h"

enum { MAX_RANKS = 16 };
typedef enum { RING, TREE, ALGORITHMS } algorithm_t;

#define AWAIT(condition)                     \
    for (unsigned rounds = 0; !(condition);) \
    stand_in_idle(&rounds)

/* From one rank to another. */
typedef struct {
    _Atomic bool sender_connected, receiver_connected;
    _Atomic unsigned posted, delivered;
} channel_t;

typedef struct {
    _Atomic int joined, connected[ALGORITHMS];
    _Atomic int pids[MAX_RANKS];
    _Atomic bool has_closed[MAX_RANKS];
    channel_t channels[MAX_RANKS][MAX_RANKS];
} segment_t;

struct ncclComm {
    struct ncclComm *older; /* none is freed, so that a late use is noticed */
    ncclUniqueId id;        /* the path of the segment */
    segment_t *segment;
    int rank, size;
    void *on_device;
    bool connected[ALGORITHMS];
    _Atomic bool is_in_call, is_aborted, is_finalized, is_freed;
    _Atomic ncclResult_t error;

    _Atomic int graphs;
    _Atomic unsigned launched, ended; /* kernels that are not captured */
    pthread_mutex_t running;

    pthread_t proxy;
    pthread_mutex_t outbox_lock;
    list_t outbox;
    _Atomic size_t outbox_bytes;
};

/* What the ranks of a call must agree on. A receive counts as a send. */
typedef struct {
    uint64_t collective, count, type, op, root;
} label_t;

_Noreturn void misuse(const char *what);
void check_usable(ncclComm_t comm);

/* For kernels. A receive returns the data, to be freed, or NULL after an abort. */
void proxy_send(ncclComm_t comm, int peer, const label_t *label, const void *data, size_t bytes);
void *proxy_receive(ncclComm_t comm, int peer, const label_t *label, size_t bytes);

#endif
