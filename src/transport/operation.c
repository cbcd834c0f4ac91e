#include "transport/operation.h"

#include <stdlib.h>
#include <string.h>

enum { OPERATIONS_PER_BLOCK = 64 };

/* ---- The pool ---- */

void operation_pool_init(operation_pool_t *pool)
{
    *pool = (operation_pool_t){0};
    list_init(&pool->free);
}

void operation_pool_destroy(operation_pool_t *pool)
{
    for (size_t index = 0; index < pool->capacity; index++)
        if (operation_at(pool, index)->state == OP_READING)
            free(operation_at(pool, index)->remote);
    for (size_t block = 0; block < pool->capacity / OPERATIONS_PER_BLOCK; block++)
        free(pool->blocks[block]);
    free(pool->blocks);
}

operation_t *operation_at(const operation_pool_t *pool, size_t index)
{
    ASSERT(index < pool->capacity);
    return &pool->blocks[index / OPERATIONS_PER_BLOCK][index % OPERATIONS_PER_BLOCK];
}

bool operation_pool_grow(operation_pool_t *pool)
{
    size_t count = pool->capacity / OPERATIONS_PER_BLOCK;
    /* The array of blocks is full whenever their number is a power of two. */
    if ((count & (count - 1)) == 0) {
        operation_t **blocks =
            realloc(pool->blocks, max_size(2 * count, 1) * sizeof(operation_t *));
        if (!blocks)
            return false;
        pool->blocks = blocks;
    }
    operation_t *block = calloc(OPERATIONS_PER_BLOCK, sizeof(*block));
    if (!block)
        return false;
    pool->blocks[count] = block;
    for (operation_t *op = block; op < block + OPERATIONS_PER_BLOCK; op++) {
        op->id = (uint64_t)NEAR_WRAP_32 << 32 | pool->capacity++;
        op->traffic = &pool->traffic;
        list_append(&pool->free, &op->link);
    }
    return true;
}

operation_t *operation_find(const operation_pool_t *pool, uint64_t id)
{
    if ((uint32_t)id >= pool->capacity)
        return NULL;
    operation_t *op = operation_at(pool, (uint32_t)id);
    return op->id == id ? op : NULL;
}

/* ---- The state machine ---- */

#define TO(state) (1U << (state))
#define TO_MATCHED (TO(OP_QUEUED) | TO(OP_READING) | TO(OP_FETCHING) | TO(OP_PAUSED))

bool operation_may_enter(const operation_t *op, operation_state_t state)
{
    static const struct {
        unsigned send, receive;
    } successors[] = {
        [OP_NEW] = {TO(OP_QUEUED) | TO(OP_DRAINING), TO(OP_POSTED) | TO_MATCHED},
        [OP_POSTED] = {0, TO_MATCHED},
        [OP_QUEUED] = {TO(OP_QUEUED) | TO(OP_AWAITING) | TO(OP_DRAINING),
                       TO(OP_AWAITING) | TO(OP_DRAINING)},
        [OP_AWAITING] = {TO(OP_QUEUED) | TO(OP_PAUSED), 0},
        [OP_READING] = {0, TO(OP_QUEUED)},
        [OP_FETCHING] = {0, TO(OP_QUEUED) | TO(OP_PAUSED)},
        [OP_PAUSED] = {TO(OP_QUEUED), TO(OP_QUEUED)},
        [OP_DRAINING] = {0, 0},
    };
    if (op->state == OP_FREE)
        return state == OP_NEW;
    if (state == OP_FREE)
        return true;
    return (op->is_send ? successors[op->state].send : successors[op->state].receive) & TO(state);
}

/* ---- Copying ---- */

/* The next contiguous part of the message, of at most `bytes`. It may be empty. */
static struct iovec take_span(operation_t *op, size_t bytes)
{
    ASSERT(op->cursor.piece < (size_t)op->transfer->piece_count);
    const struct iovec *piece = &op->transfer->pieces[op->cursor.piece];
    struct iovec span = {(char *)piece->iov_base + op->cursor.offset,
                         min_size(bytes, piece->iov_len - op->cursor.offset)};
    op->done += span.iov_len;
    op->cursor.offset += span.iov_len;
    if (op->cursor.offset == piece->iov_len)
        op->cursor = (cursor_t){.piece = op->cursor.piece + 1};
    return span;
}

void operation_pack(operation_t *op, void *to, size_t bytes)
{
    ASSERT(op->is_send && bytes <= operation_bytes_left(op));
    op->traffic->copied += bytes;
    for (size_t copied = 0; copied < bytes;) {
        struct iovec span = take_span(op, bytes - copied);
        memcpy((char *)to + copied, span.iov_base, span.iov_len);
        copied += span.iov_len;
    }
}

void operation_unpack(operation_t *op, const void *from, size_t bytes)
{
    ASSERT(!op->is_send && bytes <= operation_bytes_left(op));
    op->traffic->copied += bytes;
    for (size_t copied = 0; copied < bytes;) {
        struct iovec span = take_span(op, bytes - copied);
        memcpy(span.iov_base, (const char *)from + copied, span.iov_len);
        copied += span.iov_len;
    }
}
