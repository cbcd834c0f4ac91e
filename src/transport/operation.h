/* An operation is the point-to-point layer's state for one transfer. Operations come from a pool,
 * in which a packet finds its operation by id. protocol.h explains the states. */
#ifndef TRANSPORT_OPERATION_H
#define TRANSPORT_OPERATION_H

#include <string.h>

#include "transport/match.h"
#include "transport/protocol.h"
#include "utils/assertion.h"

typedef enum {
    OP_FREE,
    OP_NEW,
    OP_POSTED,
    OP_QUEUED,
    OP_AWAITING,
    OP_READING,
    OP_FETCHING,
    OP_PAUSED,
    OP_DRAINING
} operation_state_t;

/* A place in a message that lies in pieces. */
typedef struct {
    size_t piece, offset;
} cursor_t;

typedef struct {
    list_t link; /* in the list for its state, if that has one */
    tutti_transfer_t *transfer;
    uint64_t id; /* its index in the pool, and above bit 32 how often that has been used */
    uint64_t peer_id;
    operation_state_t state;
    packet_kind_t next_packet;    /* QUEUED */
    descriptor_kind_t descriptor; /* what the peer has been, or this rank was, told to read */
    bool is_send;
    size_t done; /* bytes that have been copied */
    cursor_t cursor;
    tutti_traffic_t *traffic; /* the pool's */
    exposure_t *exposure;     /* of a send's bytes, or NULL */
    struct iovec exposed_as;  /* its descriptor */
    union {
        match_entry_t posted; /* POSTED */
        struct {
            remote_descriptor_t *remote; /* its own copy */
            cursor_t remote_cursor;
        };                    /* READING */
        remote_read_t *read;  /* FETCHING */
        uint32_t last_packet; /* DRAINING: that packet's number */
    };
} operation_t;

typedef struct {
    list_t free;
    operation_t **blocks;
    size_t capacity, used; /* in operations */
    tutti_traffic_t traffic;
} operation_pool_t;

void operation_pool_init(operation_pool_t *pool);
void operation_pool_destroy(operation_pool_t *pool);
/* False if there is no memory. */
bool operation_pool_grow(operation_pool_t *pool);
/* For each index below the pool's capacity. */
operation_t *operation_at(const operation_pool_t *pool, size_t index);

/* NULL if that operation has ended. */
operation_t *operation_find(const operation_pool_t *pool, uint64_t id);

bool operation_may_enter(const operation_t *op, operation_state_t state);

/* Also takes the operation off the list of its old state. */
static inline void operation_enter(operation_t *op, operation_state_t state)
{
    ASSERT(operation_may_enter(op, state));
    list_remove(&op->link);
    op->state = state;
}

static inline bool operation_pool_has_spare(const operation_pool_t *pool)
{
    return !list_empty(&pool->free);
}

/* A NEW operation, or NULL if there is no memory. */
static inline operation_t *operation_new(operation_pool_t *pool, tutti_transfer_t *transfer,
                                         bool is_send)
{
    if (UNLIKELY(!operation_pool_has_spare(pool)) && !operation_pool_grow(pool))
        return NULL;
    operation_t *op = LIST_FIRST(&pool->free, operation_t, link);
    operation_enter(op, OP_NEW);
    op->transfer = transfer;
    op->is_send = is_send;
    op->descriptor = DESCRIPTOR_NONE;
    op->done = 0;
    op->cursor = (cursor_t){0};
    pool->used++;
    return op;
}

/* Gives the transfer its status, without waking its owner, and frees the operation. The one that
 * was freed last is used next, while it is still in the cache. */
static inline void operation_end(operation_pool_t *pool, operation_t *op, tutti_status_t status)
{
    op->transfer->status = status;
    op->transfer->state = NULL;
    op->transfer->paused = false;
    operation_enter(op, OP_FREE);
    op->id += (uint64_t)1 << 32;
    list_append(pool->free.next, &op->link);
    pool->used--;
}

static inline size_t operation_bytes_left(const operation_t *op)
{
    return op->transfer->bytes - op->done;
}

/* These copy the next bytes of the message, out of the transfer's pieces or into them. */
void operation_pack(operation_t *op, void *to, size_t bytes);
void operation_unpack(operation_t *op, const void *from, size_t bytes);

static inline void operation_unpack_whole(operation_t *op, const void *from)
{
    const tutti_transfer_t *transfer = op->transfer;
    if (transfer->piece_count != 1) {
        operation_unpack(op, from, transfer->bytes);
        return;
    }
    op->traffic->copied += transfer->bytes;
    memcpy(transfer->pieces->iov_base, from, transfer->bytes);
}

#endif
