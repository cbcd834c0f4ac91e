/* Both sides of a message that its receiver reads in the sender's shared memory. protocol.h gives
 * the memory ordering. `sender` is the rank that owns the buffer. */
#ifndef TRANSPORT_IN_PLACE_H
#define TRANSPORT_IN_PLACE_H

#include "transport/operation.h"

/* Below this a copy through the channel beats the round trip that reading in place needs. */
#define MIN_IN_PLACE_BYTES (4 * KIB)

static inline size_t in_place_descriptor_bytes(size_t piece_count)
{
    return sizeof(remote_descriptor_t) + piece_count * 2 * sizeof(uint64_t);
}

/* Whether the message can be read in place over that channel, and is long enough to gain by it. */
bool in_place_suits(const channel_t *channel, const tutti_transfer_t *transfer);
void in_place_describe(const channel_t *channel, int sender, const tutti_transfer_t *transfer,
                       remote_descriptor_t *descriptor);
/* When this returns, the caller may change any buffer that it has described. */
void in_place_withdraw(const channel_t *channel, int sender);

/* Copies the next `bytes` of the message, from `cursor` on, into the receive's pieces. False if
 * they cannot be mapped or may have been withdrawn; what was copied is then worthless. */
bool in_place_read(const channel_t *channel, const remote_descriptor_t *descriptor,
                   cursor_t *cursor, operation_t *op, size_t bytes);

#endif
