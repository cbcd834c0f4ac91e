/* The overlay: the control connections, or links. At start-up each rank makes one to the ranks a
 * power of two before and after it, and exchanges its data over them. It then leaves them to the
 * monitor.
 *
 * Within a host a link is one connection, made by a handshake of PURPOSE_LINK. Over the network a
 * second follows, of PURPOSE_LINK_BACK, and each carries one direction. The kernel resets the
 * connection of a process that dies with bytes unread, and a reset proves nothing. But the one on
 * which a rank only writes is always closed in order, behind all that it has sent.
 *
 * A link carries frames in order: at start-up a FRAME_PADDING if packets are jumbo, any number of
 * FRAME_DATA, and one FRAME_READY or FRAME_FAILED; and from then on FRAME_CONTROL.
 *
 * It is new until the monitor has seen it, then open, and has ended once `error` is set. Frames
 * that arrived before the end can still be read, and only the overlay's owner removes a link.
 *
 * Invariants:
 * - Nothing blocks but overlay_poll: what a socket does not take is queued in the link.
 * - Links are added and removed only by the thread that polls. Once that is the monitor's, all use
 *   is under context->watch, and other threads may send while it sleeps. */
#ifndef CORE_CONTROL_OVERLAY_H
#define CORE_CONTROL_OVERLAY_H

#include "core/control/handshake.h"
#include "core/control/process_info.h"
#include "core/control/protocol/control.h"
#include "utils/buffer.h"
#include "utils/list.h"

enum {
    LISTENER_LOCAL,
    LISTENER_NETWORK,
    LISTENER_ROOT,
    LISTENER_TICKET_LOCAL,
    LISTENER_TICKET_NETWORK
};

typedef enum {
    FRAME_DATA,   /* start-up: the process infos, or part of an allgather */
    FRAME_FAILED, /* start-up: a status and a text */
    FRAME_READY,  /* the last frame of start-up */
    FRAME_CONTROL,
    FRAME_PADDING /* fills a packet, so that start-up fails where such packets are dropped */
} frame_type_t;

/* `bytes` of payload follow, padded to a multiple of 8. */
typedef struct {
    uint32_t type, bytes;
} frame_t;

typedef struct {
    list_t link;
    int peer;
    int fd, out_fd;      /* to read and to write; the same within a host */
    int error;           /* once it has ended; frames may still be unread */
    bool is_closed;      /* that end was an orderly close */
    double out_broke_at; /* or 0. The other connection then has a moment to tell how it ends. */
    bool is_new, is_local;
    link_origin_t origin;
    uint64_t number;         /* pairs its two connections */
    control_link_t *control; /* the monitor's */
    ip_t ip;                 /* the peer's, unless it is local */
    unsigned scope;          /* of that address */
    bool is_jumbo;           /* its packets may be larger than Ethernet's usual ones */
    double made_at;
    bool has_heard; /* anything since the handshake */
    buffer_t in, out;
    size_t taken, sent; /* of `in` and of `out`, which is empty once all is sent */
} link_t;

enum { ENDED_LINKS = 61 };

typedef struct overlay {
    context_t *context;
    process_info_t own;
    interfaces_t interfaces;
    hmac_t key;           /* of this job alone */
    bool lacks_keepalive; /* and has warned of it */
    double silence_limit; /* in seconds, after which a host is lost */
    handshaker_t handshaker;
    list_t links;
    list_t half_links; /* that have their first connection */
    uint64_t link_count;
    struct ended_link {
        int peer;
        ip_t ip;
        unsigned scope;
    } ended_links[ENDED_LINKS]; /* over the network, by rank; no address if there is none */
    struct pollfd *polls;
    size_t poll_capacity;

    /* Sees every hello, and gets the connections that are not links. */
    handshake_handler_t owner;
    void (*on_unreachable)(void *arg, int rank, int error);
    /* It may return NULL. */
    const process_info_t *(*info_of)(const context_t *context, int rank);
} overlay_t;

/* Sets context->overlay. */
tutti_status_t overlay_create(context_t *context);
/* Closes and frees it, if there is one. */
void overlay_destroy(context_t *context);
/* Ends all links and handshakes, and stops listening. */
void overlay_close(overlay_t *overlay);
/* Only closes descriptors: for the child of a fork. */
void overlay_abandon(overlay_t *overlay);

/* Tries a rank's addresses in turn. For a link, the end is a new link or a call of
 * `on_unreachable`: with ECONNABORTED if the rank has given this one up, and with EACCES if another
 * process answered. */
bool overlay_open(overlay_t *overlay, const process_info_t *info, hello_t *hello);
/* For start-up: opens a link to that rank, unless there is one or one is being made. */
bool overlay_connect(overlay_t *overlay, int rank);
/* For the monitor: one more link, with that long for each address. After a link to the rank has
 * ended, it tries only the address that had worked. */
bool overlay_connect_within(overlay_t *overlay, int rank, double seconds);
link_t *overlay_link(const overlay_t *overlay, int rank);
void overlay_remove(link_t *link);

/* The payload is the two parts, one after the other. It needs no memory if the socket has room. */
void overlay_send(link_t *link, frame_type_t type, const void *head, size_t head_bytes,
                  const void *body, size_t body_bytes);
/* The complete frame after `previous`, or the first unread one; NULL if there is none. */
const frame_t *overlay_peek(const link_t *link, const frame_t *previous);
void overlay_take(link_t *link, const frame_t *frame);

/* Waits for traffic, for the caller's own descriptors or for the deadline, and moves bytes. `lock`,
 * if given, is released while it waits. False if it has only rested, for lack of memory. */
bool overlay_poll(overlay_t *overlay, struct pollfd *others, int other_count, double deadline,
                  lock_t *lock);

/* For how long nothing has come from the peer's host, not even the answer to a keepalive. */
double overlay_quiet_seconds(const link_t *link);

/* Whether bytes are queued here, or not yet acknowledged by another host's kernel. */
bool overlay_has_unsent(const overlay_t *overlay);

/* Whether the handshake of a jumbo link got through, but for too long neither side's padding has.
 */
bool overlay_drops_large_packets(const overlay_t *overlay, const link_t *link);

/* Whether an errno value of a link or a connect says that the host is there, but not the rank. */
bool overlay_means_no_process(int error);

#endif
