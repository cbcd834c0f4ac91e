/* A collective, send or receive in Tutti's terms, and how it gets onto its stream. */
#ifndef NCCL_CALL_H
#define NCCL_CALL_H

#include "communicator.h"

typedef enum {
    CALL_ALLREDUCE,
    CALL_REDUCE,
    CALL_REDUCE_SCATTER,
    CALL_BROADCAST,
    CALL_ALLGATHER,
    CALL_ALLTOALL,
    CALL_GATHER,
    CALL_SCATTER,
    CALL_SEND,
    CALL_RECV
} call_kind_t;

/* The factor of a PreMulSum. */
typedef struct {
    const void *on_device;
    uint64_t element; /* if that is NULL */
} scalar_t;

typedef struct {
    const char *function;
    call_kind_t kind;
    ncclComm_t comm;
    CUstream stream;
    const void *src;
    void *dst;
    size_t count;
    int root;             /* or the peer */
    CUevent launch_event; /* the program's, or NULL */

    tutti_type_t type;
    size_t bytes; /* in `count` elements */
    tutti_op_t op;
    scalar_t scalar;
    size_t number;  /* within its group */
    uintptr_t part; /* the same for those that one thread enqueues; see launch.c */
} call_t;

static inline bool call_is_message(const call_t *call)
{
    return call->kind == CALL_SEND || call->kind == CALL_RECV;
}

/* Both expect the device to be current. */

/* Not for a message to the rank itself. */
ncclResult_t call_enqueue(const call_t *call);
/* Sends and receives of one job, which advance together. A send to the rank itself needs its
 * receive among them, on the same stream. */
ncclResult_t messages_enqueue(const call_t *calls, size_t count);

#endif
