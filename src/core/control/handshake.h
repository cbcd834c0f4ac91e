/* The handshake that opens every control connection, from both sides and without ever blocking.
 *
 *   listener -> connector   challenge: magic, protocol version, nonce
 *   connector -> listener   hello: purpose, ranks, body, nonce; signed together with the challenge
 *   listener -> connector   reply: status and text; signed together with all before it
 *
 * A connect awaits room in a local backlog, the connection, the challenge and the reply in turn,
 * and ends in exactly one call of on_connect. A pending accept awaits only the hello.
 *
 * Invariants:
 * - Both sides prove that they know the key, which never travels, and no handler sees a hello
 *   before that proof. A connection that sends anything else is dropped.
 * - Both kinds of handshake have a fixed number of slots. A silent pending accept gives up its slot
 *   to a newer one, so strangers cannot use up the process's descriptors or keep a rank out. */
#ifndef CORE_CONTROL_HANDSHAKE_H
#define CORE_CONTROL_HANDSHAKE_H

#include <poll.h>

#include "tutti.h"
#include "utils/hmac.h"
#include "utils/socket.h"

/* Covers the handshake, the process infos, every frame and the signatures in them. */
enum { PROTOCOL_VERSION = 7 };

enum {
    HANDSHAKE_BODY_BYTES = 480,
    HANDSHAKE_LISTENERS = 5,
    HANDSHAKE_ACCEPTS = 64,
    HANDSHAKE_CONNECTS = 64
};
enum { HANDSHAKE_POLL_COUNT = HANDSHAKE_LISTENERS + HANDSHAKE_ACCEPTS + HANDSHAKE_CONNECTS };

typedef enum {
    PURPOSE_JOIN,
    PURPOSE_JOIN_KNOWN, /* a JOIN at an address that rank 0 has told itself */
    PURPOSE_ATTACH,
    PURPOSE_LINK,
    PURPOSE_FD_REQUEST,
    PURPOSE_LINK_BACK,
    PURPOSE_TICKET, /* under a ticket's key, with a sponsor or a meeting point */
    PURPOSE_PROBE_HOST,
    PURPOSE_SHARE_MEMORY
} purpose_t;

static inline bool purpose_is_link(int purpose)
{
    return purpose == PURPOSE_LINK || purpose == PURPOSE_LINK_BACK;
}

typedef struct {
    int32_t purpose, from, to, size;
    int32_t status; /* of a rank that cannot join */
    char body[HANDSHAKE_BODY_BYTES];
} hello_t;

typedef struct {
    int32_t status;
    char body[HANDSHAKE_BODY_BYTES];
} reply_t;

typedef struct {
    void *arg;
    /* A connector has proved the key. The reply starts out as TUTTI_OK. */
    void (*on_hello)(void *arg, const hello_t *hello, reply_t *reply);
    /* After a reply of TUTTI_OK. The descriptor is the callee's. */
    void (*on_accept)(void *arg, const hello_t *hello, int fd);
    /* The end of a connect. With `error`, an errno value, there is no reply; with a reply of
     * TUTTI_OK the descriptor is the callee's. A wrong key or version is TUTTI_ERR_CONFIG. */
    void (*on_connect)(void *arg, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd);
} handshake_handler_t;

typedef struct handshake handshake_t;

typedef struct {
    handshake_handler_t handler;
    struct {
        int fd;
        const hmac_t *key;
    } listeners[HANDSHAKE_LISTENERS];
    handshake_t *handshakes[HANDSHAKE_ACCEPTS + HANDSHAKE_CONNECTS]; /* pending accepts first */
    int wrong_keys;
    double silence_limit; /* of the host of a link that is being made */
    double paused_until;  /* accepting, after it has failed */
    double failing_since; /* accepting, with `accept_error`; 0 after a success */
    int accept_error;
} handshaker_t;

void handshake_init(handshaker_t *handshaker, handshake_handler_t handler);
/* Takes over the descriptor. The key must stay in place. With -1 and NULL, it stops listening
 * and drops the handshakes that use the old key. */
void handshake_listen(handshaker_t *handshaker, int index, int fd, const hmac_t *key);
void handshake_close(handshaker_t *handshaker);
/* Only closes descriptors: for the child of a fork. */
void handshake_abandon(handshaker_t *handshaker);

/* False if too many are under way, or for lack of memory. `attempt` is handed back to on_connect.
 */
bool handshake_connect(handshaker_t *handshaker, const endpoint_t *endpoint, const hmac_t *key,
                       const hello_t *hello, int attempt, double deadline);
/* `rank` is -1 for any. */
bool handshake_is_connecting(const handshaker_t *handshaker, purpose_t purpose, int rank);

/* The errno value with which accepting fails, if that has lasted too long to pass; else 0. */
int handshake_accept_failure(const handshaker_t *handshaker);

/* Fills HANDSHAKE_POLL_COUNT entries, and returns the time of its next deadline. */
double handshake_prepare(const handshaker_t *handshaker, struct pollfd *polls);
void handshake_serve(handshaker_t *handshaker, const struct pollfd *polls);

#endif
