/* Both sides of a message that the receiver's network reads in the sender's memory: in its pieces,
 * or for CUDA memory in its window. */
#ifndef TRANSPORT_REMOTE_H
#define TRANSPORT_REMOTE_H

#include "transport/operation.h"

/* Whether the message can be read over that channel, and is long enough to gain by it. */
static inline bool remote_suits(const channel_t *channel, const tutti_transfer_t *transfer)
{
    if (!channel->reads)
        return false;
    if (transfer->device)
        return transfer->window != NULL;
    size_t least = transfer->is_bulk ? channel->reads->min_bulk_bytes : channel->reads->min_bytes;
    return transfer->bytes >= least && transfer->bytes / (size_t)transfer->piece_count >= least;
}

/* Gives a send its exposure. False if it cannot. */
bool remote_expose(const channel_t *channel, operation_t *op);
/* Writes the payload of its RTS: the handle and the exposure's descriptor, whichever it has. */
void remote_describe(const operation_t *op, char *payload);
void remote_conceal(const channel_t *channel, operation_t *op);

/* Has a receive enter FETCHING. False if it cannot, as when the descriptor is empty. */
bool remote_fetch(const channel_t *channel, operation_t *op, struct iovec descriptor);
void remote_cancel(const channel_t *channel, operation_t *op);

#endif
