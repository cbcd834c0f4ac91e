/* A ticket names a pair of listeners, and holds the secret for a handshake with them. Its text is
 * TICKET_PREFIX and then these bytes in URL-safe base 64:
 *
 *   format (1) | kind (1) | port (2) | queue (8) | secret (16) | addresses | checksum (4)
 *
 * An address is its length, 4 or 16, and its bytes. The name of the local listener is derived from
 * the secret. No error quotes a ticket. */
#ifndef CORE_BOOTSTRAP_TICKET_H
#define CORE_BOOTSTRAP_TICKET_H

#include "core/control/handshake.h"
#include "core/control/process_info.h"

typedef enum { TICKET_OF_TEAM = 1, TICKET_OF_MEETING_POINT } ticket_kind_t;

typedef struct {
    ticket_kind_t kind;
    uint64_t queue; /* of a team's */
    unsigned char secret[16];
    uint16_t port; /* 0 if it is good only on its own machine */
    int address_count;
    ip_t addresses[PROCESS_ADDRESSES];
} ticket_t;

/* It leaves out the addresses for which there is no room. */
void ticket_write(const ticket_t *ticket, tutti_ticket_t *text);
tutti_status_t ticket_read(const value_t *setting, ticket_t *ticket);

/* Each use of the secret has a key of its own, from which no other follows. */
typedef enum {
    TICKET_KEY_HANDSHAKE,
    TICKET_KEY_SOCKET_NAME,
    TICKET_KEY_MASK,
    TICKET_KEY_JOB
} ticket_key_t;

hmac_t ticket_key(const ticket_t *ticket, ticket_key_t use);

/* Draws the secret, opens the local and the network listener, and enters their addresses. The
 * second is -1 where there is no network. `own` is this process's info. */
tutti_status_t ticket_listen(ticket_t *ticket, const process_info_t *own, interfaces_t *interfaces,
                             const settings_t *settings, int fds[2]);

/* Blocks for one handshake of PURPOSE_TICKET, at whichever address answers. With TUTTI_OK the
 * reply is TUTTI_OK too, and the descriptor is the caller's. The deadline is on the context's
 * clock, or without a context on clock_seconds. */
tutti_status_t ticket_connect(context_t *context, const ticket_t *ticket, const hello_t *hello,
                              double deadline, reply_t *reply, int *fd);

/* Waits for a handshaker that is not the overlay's, for CLOCK_READ_SECONDS at most, and serves it
 * once. `lock`, if given, is released while it waits. */
void ticket_serve_handshakes(handshaker_t *handshaker, lock_t *lock);

#endif
