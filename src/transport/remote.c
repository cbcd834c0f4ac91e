#include "transport/remote.h"

#include <string.h>

static read_target_t target_of(const tutti_transfer_t *transfer, bool is_window)
{
    if (is_window)
        return (read_target_t){&transfer->window->bytes, 1, transfer->window->on_device};
    return (read_target_t){transfer->pieces, transfer->piece_count, false};
}

bool remote_expose(const channel_t *channel, operation_t *op)
{
    const remote_reads_t *reads = channel->reads;
    read_target_t bytes = target_of(op->transfer, op->transfer->device != NULL);
    op->exposure = reads->expose(reads->self, bytes, &op->exposed_as);
    if (op->exposure && sizeof(tutti_handle_t) + op->exposed_as.iov_len > channel->payload_bytes)
        remote_conceal(channel, op);
    return op->exposure != NULL;
}

void remote_describe(const operation_t *op, char *payload)
{
    if (op->transfer->device) {
        memcpy(payload, op->transfer->device, sizeof(tutti_handle_t));
        payload += sizeof(tutti_handle_t);
    }
    if (op->exposure)
        memcpy(payload, op->exposed_as.iov_base, op->exposed_as.iov_len);
}

void remote_conceal(const channel_t *channel, operation_t *op)
{
    channel->reads->conceal(channel->reads->self, op->exposure);
    op->exposure = NULL;
}

bool remote_fetch(const channel_t *channel, operation_t *op, struct iovec descriptor)
{
    const remote_reads_t *reads = channel->reads;
    bool is_window = op->descriptor == DESCRIPTOR_DEVICE;
    if (!reads || descriptor.iov_len == 0 || (!is_window && reads->min_bytes == SIZE_MAX))
        return false;
    read_target_t target = target_of(op->transfer, is_window);
    op->read = reads->start(reads->self, op->transfer->peer, descriptor, target, op->id);
    if (op->read)
        operation_enter(op, OP_FETCHING);
    return op->read != NULL;
}

void remote_cancel(const channel_t *channel, operation_t *op)
{
    ASSERT(op->state == OP_FETCHING);
    channel->reads->cancel(channel->reads->self, op->read);
}
