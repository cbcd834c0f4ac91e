#include "transport/in_place.h"

#include <stdatomic.h>

static uint32_t load_withdrawals(const channel_t *channel, int sender)
{
    return __atomic_load_n(channel->withdrawals(channel->self, sender), __ATOMIC_RELAXED);
}

static bool share(const channel_t *channel, const struct iovec *piece, tutti_handle_t *handle)
{
    return channel->memory->share(piece->iov_base, piece->iov_len, handle);
}

bool in_place_suits(const channel_t *channel, const tutti_transfer_t *transfer)
{
    if (!channel->memory || transfer->bytes < MIN_IN_PLACE_BYTES ||
        in_place_descriptor_bytes((size_t)transfer->piece_count) > channel->payload_bytes)
        return false;
    tutti_handle_t handle;
    for (int i = 0; i < transfer->piece_count; i++)
        if (!share(channel, &transfer->pieces[i], &handle))
            return false;
    return true;
}

void in_place_describe(const channel_t *channel, int sender, const tutti_transfer_t *transfer,
                       remote_descriptor_t *descriptor)
{
    descriptor->withdrawals = load_withdrawals(channel, sender);
    descriptor->piece_count = (uint32_t)transfer->piece_count;
    for (int i = 0; i < transfer->piece_count; i++) {
        tutti_handle_t handle;
        bool shared = share(channel, &transfer->pieces[i], &handle);
        ASSERT(shared);
        descriptor->owner = handle.owner;
        descriptor->pieces[i].offset = handle.offset;
        descriptor->pieces[i].bytes = transfer->pieces[i].iov_len;
    }
}

void in_place_withdraw(const channel_t *channel, int sender)
{
    __atomic_fetch_add(channel->withdrawals(channel->self, sender), 1, __ATOMIC_RELAXED);
    atomic_thread_fence(memory_order_seq_cst);
}

bool in_place_read(const channel_t *channel, const remote_descriptor_t *descriptor,
                   cursor_t *cursor, operation_t *op, size_t bytes)
{
    int sender = op->transfer->peer;
    /* Reading a buffer that has been freed would make the kernel fill it with pages again. */
    if (load_withdrawals(channel, sender) != descriptor->withdrawals)
        return false;
    while (bytes > 0) {
        ASSERT(cursor->piece < descriptor->piece_count);
        size_t piece_bytes = descriptor->pieces[cursor->piece].bytes;
        tutti_handle_t handle = {.owner = descriptor->owner,
                                 .offset = descriptor->pieces[cursor->piece].offset};
        void *piece;
        if (channel->memory->map(&handle, &piece))
            return false;
        size_t span = min_size(bytes, piece_bytes - cursor->offset);
        operation_unpack(op, (const char *)piece + cursor->offset, span);
        bytes -= span;
        cursor->offset += span;
        if (cursor->offset == piece_bytes)
            *cursor = (cursor_t){.piece = cursor->piece + 1};
    }
    atomic_thread_fence(memory_order_acquire);
    return load_withdrawals(channel, sender) == descriptor->withdrawals;
}
