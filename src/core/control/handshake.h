/* The handshake that opens every control connection, from both sides and without ever blocking.
 *
 *   listener -> caller   challenge: magic, protocol version, nonce
 *   caller -> listener   greeting: purpose, ranks, body, nonce; signed together with the challenge
 *   listener -> caller   verdict: status and text; signed together with the greeting
 *
 * Both sides thus prove that they know the key, which never travels. A connection that says
 * anything else, or nothing, is dropped. */
#ifndef CORE_CONTROL_HANDSHAKE_H
#define CORE_CONTROL_HANDSHAKE_H

#include <poll.h>

#include "tutti.h"
#include "utils/hmac.h"
#include "utils/socket.h"

/* Covers the handshake, the cards and every frame. */
enum { PROTOCOL_VERSION = 1 };

enum { DOOR_BODY_BYTES = 480, DOOR_LISTENERS = 3, DOOR_GUESTS = 64, DOOR_KNOCKS = 64 };
enum { DOOR_POLL_COUNT = DOOR_LISTENERS + DOOR_GUESTS + DOOR_KNOCKS };

typedef enum {
    PURPOSE_JOIN,
    PURPOSE_STILL_THERE,
    PURPOSE_FAILED,
    PURPOSE_LINK,
    PURPOSE_SHARE_MEMORY
} purpose_t;

typedef struct {
    int32_t purpose, from, to, size;
    int32_t status; /* with PURPOSE_FAILED */
    char body[DOOR_BODY_BYTES];
} greeting_t;

typedef struct {
    int32_t status;
    char body[DOOR_BODY_BYTES];
} verdict_t;

typedef struct {
    void *arg;
    /* A caller has proved the key. The verdict starts out as TUTTI_OK. */
    void (*judge)(void *arg, const greeting_t *greeting, verdict_t *verdict);
    /* After a verdict of TUTTI_OK. The descriptor is the callee's. */
    void (*entered)(void *arg, const greeting_t *greeting, int fd);
    /* The end of a knock. With `error`, an errno value, there is no verdict; with a verdict of
     * TUTTI_OK the descriptor is the callee's. A wrong key or version is TUTTI_ERR_CONFIG. */
    void (*answered)(void *arg, const greeting_t *greeting, int attempt, int error,
                     const verdict_t *verdict, int fd);
} door_handler_t;

typedef struct handshake handshake_t;

typedef struct {
    door_handler_t handler;
    struct {
        int fd;
        const hmac_t *key;
    } listeners[DOOR_LISTENERS];
    handshake_t *handshakes[DOOR_GUESTS + DOOR_KNOCKS]; /* guests first */
    int wrong_keys;
    double rests_until; /* after running out of descriptors */
} door_t;

void door_init(door_t *door, door_handler_t handler);
/* Takes over the descriptor. The key must stay in place. With -1 and NULL, it stops listening
 * and drops the handshakes that use the old key. */
void door_listen(door_t *door, int index, int fd, const hmac_t *key);
void door_close(door_t *door);
/* Only closes descriptors: for the child of a fork. */
void door_abandon(door_t *door);

/* False if too many are under way. `attempt` is handed back with the answer. */
bool door_knock(door_t *door, const endpoint_t *endpoint, const hmac_t *key,
                const greeting_t *greeting, int attempt, double deadline);
bool door_is_knocking(const door_t *door, purpose_t purpose, int rank); /* -1 for any rank */

/* Fills DOOR_POLL_COUNT entries, and returns the time of its next deadline. */
double door_prepare(const door_t *door, struct pollfd *polls);
void door_serve(door_t *door, const struct pollfd *polls);

#endif
