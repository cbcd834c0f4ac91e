/* The point-to-point protocol. Each side of a message is an operation, which runs one transfer.
 *
 * Packets
 *
 *   EAGER  sender -> receiver  a whole message
 *   RTS    sender -> receiver  ready to send: the message's size, and perhaps where its bytes lie
 *   CTS    receiver -> sender  clear to send: the receive is posted, and wants the bytes in packets
 *   DATA   sender -> receiver  the next bytes of the message
 *   FIN    receiver -> sender  the receiver has read the bytes where they lie
 *
 *   eager        EAGER                  fits one packet and the sender's credit
 *   inline       RTS, FIN               a few bytes without credit, which the RTS carries
 *   rendezvous   RTS, CTS, DATA...      any other message in private memory
 *   in place     RTS, FIN               the receiver maps the sender's buffer and copies from it
 *   remote read  RTS, FIN, empty DATA   the receiver's network reads the sender's buffer; DATA
 *                                       confirms that the sender had not cancelled meanwhile
 *   CUDA memory  RTS, FIN, empty DATA   likewise, and the receive's owner copies before FIN: from
 *                                       the sender's buffer, or from a window that was read
 *
 * A receiver answers CTS to a described buffer too, if it cannot reach the bytes or doubts them.
 *
 * States
 *
 *   NEW       inside `send` or `receive`
 *   POSTED    a receive that no message has matched
 *   QUEUED    has a packet to send, and waits for its turn on the channel
 *   AWAITING  waits for the peer's next packet
 *   READING   a receive that reads in place, one fragment for each turn
 *   FETCHING  a receive for which the network reads
 *   PAUSED    waits for its owner to copy CUDA memory and call `resume`
 *   DRAINING  has committed its last packet, which has not left the channel. The transfer ends only
 *             then, so that its owner may go and compute without keeping the peer waiting.
 *
 *   send     NEW [-> QUEUED] -EAGER-> DRAINING
 *                   QUEUED -RTS-> AWAITING [-> PAUSED] -> QUEUED -DATA...-> DRAINING
 *   receive  NEW [-> POSTED] [-> READING or FETCHING] [-> PAUSED] -> QUEUED -CTS-> AWAITING
 *                                                                    QUEUED -FIN-> DRAINING
 *
 * A receive whose sender has to confirm goes from FIN to AWAITING instead.
 *
 * An operation can end in any state: by EAGER, FIN or the last DATA, or by a mismatch, a lost peer
 * or `cancel`. operation.c has the table of transitions.
 *
 * Credit
 *
 * A receiver has to hold an EAGER that arrives before its receive. So a sender charges each EAGER
 * to its credit with that peer, at the memory that holding it takes, and sends RTS instead when too
 * little is left. The receiver refunds the charge once it has matched or dropped the message. Every
 * packet carries the running total of refunds, so the answer to an RTS restores the credit.
 *
 * In a large job each peer begins with little. A receiver that sees a peer run out grants it more,
 * as a refund of nothing, so the few peers that a plan uses have the same in a job of any size.
 *
 * Invariants
 *
 * - EAGER and RTS packets go to a peer in the order of the sends. Other packets may overtake them.
 * - No packet points into a caller's buffer, a packet is taken off the channel on arrival, and a
 *   read can be stopped. So a transfer can be cancelled at any moment, and blocks no other.
 * - An operation's id is not used again. A packet for an operation that has ended is dropped.
 * - Nothing reaches a receive's buffer before the signatures and sizes have been compared.
 * - A receive never ends with TUTTI_OK on bytes that the sender was free to change.
 *
 * Memory ordering
 *
 * The channel orders what precedes a commit before that packet's delivery. So RTS publishes a
 * buffer, and FIN follows the last read of it. But a sender that cancels cannot wait for FIN. It
 * withdraws the buffer through its withdrawal counter, which works as a sequence lock:
 *
 *   sender                           receiver
 *   RTS has the counter's value
 *   increment the counter            load a fragment of the buffer
 *   full fence                       acquire fence
 *   the caller stores to the buffer  load the counter, and compare it with that of the RTS
 *
 * If the receiver loaded any byte that the caller stored, the fences make it see the increment. The
 * increment alone would not do: on aarch64 a later store may become visible before it. A rank has
 * one counter for all its buffers, so a receiver that sees a change answers CTS. The sender serves
 * that unless the withdrawn buffer was this one. */
#ifndef TRANSPORT_PROTOCOL_H
#define TRANSPORT_PROTOCOL_H

#include "transport/p2p.h"

typedef enum { PACKET_EAGER, PACKET_RTS, PACKET_CTS, PACKET_DATA, PACKET_FIN } packet_kind_t;

/* The payload of an RTS. */
typedef enum {
    DESCRIPTOR_NONE,
    DESCRIPTOR_LOST,    /* not of an RTS, but of an EAGER that is sent again without its payload */
    DESCRIPTOR_INLINE,  /* the message itself */
    DESCRIPTOR_SHARED,  /* a remote_descriptor_t */
    DESCRIPTOR_EXPOSED, /* the network's own */
    DESCRIPTOR_DEVICE   /* a tutti_handle_t, and then the network's if there is a window */
} descriptor_kind_t;

/* It is read where it arrives, and a network's buffer may not be aligned. */
typedef struct __attribute__((packed, may_alias)) {
    uint16_t kind, descriptor;
    uint32_t refunded; /* the total of credit that the packet's sender has given back */
    uint64_t team_id;
    union {
        uint64_t tag;       /* EAGER and RTS */
        uint64_t target_id; /* the others: the operation that the packet is for */
    };
    tutti_signature_t signature;
    uint64_t message_bytes;
    uint64_t origin_id; /* the operation that sent the packet */
} packet_header_t;

_Static_assert(sizeof(packet_header_t) == P2P_HEADER_BYTES, "channels size their packets by it");

/* Where a message lies in its sender's shared heap. */
typedef struct {
    uint64_t owner;
    uint32_t withdrawals, piece_count;
    struct {
        uint64_t offset, bytes;
    } pieces[];
} remote_descriptor_t;

#endif
