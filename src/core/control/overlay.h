/* The control connections: each rank is linked to those a power of two before and after it.
 * Start-up exchanges its data over them, and then leaves them to the monitor. They carry frames,
 * and nothing here blocks but overlay_poll. */
#ifndef CORE_CONTROL_OVERLAY_H
#define CORE_CONTROL_OVERLAY_H

#include <pthread.h>

#include "core/control/handshake.h"
#include "core/control/process_info.h"
#include "utils/buffer.h"
#include "utils/list.h"

enum { LISTENER_LOCAL, LISTENER_NETWORK, LISTENER_ROOT };

typedef enum {
    FRAME_DATA,   /* start-up: the process infos, or part of an allgather */
    FRAME_FAILED, /* start-up: a status and a text */
    FRAME_READY,  /* the last frame of start-up */
    FRAME_CONTROL,
    FRAME_RECEIPT
} frame_type_t;

/* `bytes` of payload follow, padded to a multiple of 8. */
typedef struct {
    uint32_t type, bytes;
} frame_t;

typedef struct {
    list_t link;
    int peer, fd;
    int error; /* once it has ended; frames may still be unread */
    bool fresh, local;
    bool unproven;      /* the peer connected, and may have gone before it learnt of the link */
    ip_t ip;            /* the peer's, unless it is local */
    size_t unconfirmed; /* for the monitor */
    buffer_t in, out;
    size_t taken; /* of `in` */
} link_t;

typedef struct overlay {
    int rank, size;
    process_info_t own;
    process_info_t *infos; /* NULL until they are known */
    interfaces_t interfaces;
    hmac_t key; /* of this job alone */
    double silence_limit;
    handshaker_t handshaker;
    list_t links;
    struct pollfd *polls;
    size_t poll_capacity;

    /* Judges all pending accepts, and gets the connections that are not links. */
    handshake_handler_t owner;
    void (*unreachable)(void *arg, int rank, int error);
} overlay_t;

void overlay_init(overlay_t *overlay);
void overlay_close(overlay_t *overlay);
/* Only closes descriptors: for the child of a fork. */
void overlay_abandon(overlay_t *overlay);

/* Tries a rank's addresses in turn. For a link, the end is a new link or a call of `unreachable`,
 * with EACCES if the rank was there and refused. */
bool overlay_open(overlay_t *overlay, const process_info_t *info, hello_t *hello);
bool overlay_connect(overlay_t *overlay, int rank);
/* Tries only the address that a link had. */
bool overlay_reconnect(overlay_t *overlay, const link_t *ended);
link_t *overlay_link(const overlay_t *overlay, int rank);
void overlay_remove(link_t *link);

/* The payload is the two parts, one after the other. */
void overlay_send(link_t *link, frame_type_t type, const void *head, size_t head_bytes,
                  const void *body, size_t body_bytes);
/* The complete frame after `previous`, or the first unread one; NULL if there is none. */
const frame_t *overlay_peek(const link_t *link, const frame_t *previous);
void overlay_take(link_t *link, const frame_t *frame);

/* Waits for traffic, for the caller's own descriptors or for the deadline, and moves bytes. `lock`,
 * if given, is released while it waits. */
void overlay_poll(overlay_t *overlay, struct pollfd *others, int other_count, double deadline,
                  pthread_mutex_t *lock);

/* "rank 3 (host node7, pid 4242)". */
typedef struct {
    char text[112];
} rank_name_t;
rank_name_t overlay_name(const overlay_t *overlay, int rank);

#endif
