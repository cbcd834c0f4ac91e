#include "core/control/handshake.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

#define MAGIC "TUTTI\r\n"
/* How long a silent pending accept keeps its slot once others are waiting for one. */
#define ACCEPT_SECONDS 2.0
#define ACCEPT_PAUSE_SECONDS 0.05
/* For how long accepting may fail. Pending accepts may yet free descriptors, if slowly. */
#define FAILURE_SECONDS 0.3
#define FAILURE_SECONDS_WITH_PENDING 5.0
#define BACKLOG_PAUSE_SECONDS 0.005

typedef struct {
    char magic[8];
    uint32_t version;
    unsigned char nonce[20];
} challenge_t;

/* What is signed is everything before the signature, from the challenge on. */
typedef struct {
    challenge_t challenge;
    struct {
        unsigned char nonce[20];
        hello_t hello;
        hmac_t signature;
    } request;
    struct {
        reply_t reply;
        hmac_t signature;
    } response;
} transcript_t;

typedef enum {
    AWAIT_HELLO,
    AWAIT_BACKLOG,
    AWAIT_CONNECTION,
    AWAIT_CHALLENGE,
    AWAIT_REPLY
} awaited_t;

struct handshake {
    int fd, error;
    awaited_t awaited;
    size_t received;
    const hmac_t *key;
    int attempt;
    double deadline;
    transcript_t transcript;
    endpoint_t endpoint; /* of a connect */
    double retry_at;     /* while it awaits the backlog */
};

void handshake_init(handshaker_t *handshaker, handshake_handler_t handler)
{
    *handshaker = (handshaker_t){.handler = handler};
    for (int i = 0; i < HANDSHAKE_LISTENERS; i++)
        handshaker->listeners[i].fd = -1;
}

static void discard(handshake_t **slot)
{
    if (*slot)
        socket_close(&(*slot)->fd);
    free(*slot);
    *slot = NULL;
}

void handshake_listen(handshaker_t *handshaker, int index, int fd, const hmac_t *key)
{
    for (size_t i = 0; i < COUNT_OF(handshaker->handshakes) && !key; i++)
        if (handshaker->handshakes[i] &&
            handshaker->handshakes[i]->key == handshaker->listeners[index].key)
            discard(&handshaker->handshakes[i]);
    socket_close(&handshaker->listeners[index].fd);
    handshaker->listeners[index].fd = fd;
    handshaker->listeners[index].key = key;
}

void handshake_abandon(handshaker_t *handshaker)
{
    for (int i = 0; i < HANDSHAKE_LISTENERS; i++)
        socket_close(&handshaker->listeners[i].fd);
    for (size_t i = 0; i < COUNT_OF(handshaker->handshakes); i++)
        if (handshaker->handshakes[i])
            socket_close(&handshaker->handshakes[i]->fd);
}

void handshake_close(handshaker_t *handshaker)
{
    handshake_abandon(handshaker);
    for (size_t i = 0; i < COUNT_OF(handshaker->handshakes); i++)
        discard(&handshaker->handshakes[i]);
}

static hmac_t sign(const handshake_t *handshake, const hmac_t *field)
{
    const transcript_t *transcript = &handshake->transcript;
    return hmac_sha256(handshake->key, sizeof(hmac_t), transcript,
                       (size_t)((const char *)field - (const char *)transcript));
}

static bool is_signed(const handshake_t *handshake, const hmac_t *field)
{
    hmac_t expected = sign(handshake, field);
    return hmac_equal(&expected, field);
}

/* Each message fits a fresh socket's buffer. */
static bool send_message(handshake_t *handshake, const void *message, size_t bytes)
{
    handshake->received = 0;
    return (handshake->error = socket_send(handshake->fd, message, bytes, -1, 0)) == 0;
}

/* Returns whether all of the message has arrived. */
static bool receive_message(handshake_t *handshake, void *message, size_t bytes)
{
    ssize_t got =
        recv(handshake->fd, (char *)message + handshake->received, bytes - handshake->received, 0);
    if (got > 0)
        handshake->received += (size_t)got;
    else if (got == 0 || (errno != EAGAIN && errno != EINTR))
        handshake->error = got == 0 ? ECONNRESET : errno;
    return handshake->received == bytes;
}

/* ---- Pending accepts ---- */

/* A free slot, or else the one whose pending accept has been silent for longest. */
static int accept_slot(const handshaker_t *handshaker, double *free_at)
{
    int slot = 0;
    *free_at = INFINITY;
    for (int i = 0; i < HANDSHAKE_ACCEPTS; i++) {
        double at = handshaker->handshakes[i] ? handshaker->handshakes[i]->deadline : 0;
        if (at < *free_at) {
            *free_at = at;
            slot = i;
        }
    }
    *free_at = max_double(*free_at, handshaker->paused_until);
    return slot;
}

/* The kernel reports a lack of descriptors even if no connection waits. So failures count as one
 * spell only while they follow each other closely. */
static void note_accept(handshaker_t *handshaker, int error)
{
    bool has_failed = error && error != EAGAIN;
    double now = clock_seconds();
    if (!has_failed || now > handshaker->paused_until + FAILURE_SECONDS)
        handshaker->failing_since = has_failed ? now : 0;
    handshaker->accept_error = has_failed ? error : 0;
    handshaker->paused_until = has_failed ? now + ACCEPT_PAUSE_SECONDS : 0;
}

int handshake_accept_failure(const handshaker_t *handshaker)
{
    double patience = FAILURE_SECONDS;
    for (int i = 0; i < HANDSHAKE_ACCEPTS; i++)
        if (handshaker->handshakes[i])
            patience = FAILURE_SECONDS_WITH_PENDING;
    bool has_lasted = handshaker->paused_until > handshaker->failing_since + patience;
    return has_lasted && clock_seconds() < handshaker->paused_until ? handshaker->accept_error : 0;
}

static void accept_connections(handshaker_t *handshaker, int listener)
{
    for (int accepted = 0; accepted < HANDSHAKE_ACCEPTS; accepted++) {
        double free_at;
        handshake_t **slot = &handshaker->handshakes[accept_slot(handshaker, &free_at)];
        if (free_at > clock_seconds())
            return;
        int fd = socket_accept(handshaker->listeners[listener].fd);
        note_accept(handshaker, fd < 0 ? errno : 0);
        if (fd < 0)
            return;
        discard(slot);
        if (!(*slot = malloc(sizeof(**slot)))) {
            socket_close(&fd);
            return;
        }
        **slot =
            (handshake_t){fd, .awaited = AWAIT_HELLO, .key = handshaker->listeners[listener].key,
                          .deadline = clock_seconds() + ACCEPT_SECONDS,
                          .transcript.challenge = {MAGIC, PROTOCOL_VERSION, {0}}};
        challenge_t *challenge = &(*slot)->transcript.challenge;
        if (!random_bytes(challenge->nonce, sizeof(challenge->nonce)) ||
            !send_message(*slot, challenge, sizeof(*challenge)))
            discard(slot);
    }
}

static void serve_accept(handshaker_t *handshaker, handshake_t **slot)
{
    handshake_t *accepted = *slot;
    transcript_t *transcript = &accepted->transcript;
    if (!receive_message(accepted, &transcript->request, sizeof(transcript->request)) &&
        !accepted->error)
        return;
    if (!accepted->error && is_signed(accepted, &transcript->request.signature)) {
        handshaker->handler.on_hello(handshaker->handler.arg, &transcript->request.hello,
                                     &transcript->response.reply);
        transcript->response.signature = sign(accepted, &transcript->response.signature);
        if (send_message(accepted, &transcript->response, sizeof(transcript->response)) &&
            transcript->response.reply.status == TUTTI_OK) {
            handshaker->handler.on_accept(handshaker->handler.arg, &transcript->request.hello,
                                          accepted->fd);
            accepted->fd = -1;
        }
    } else if (!accepted->error) {
        handshaker->wrong_keys++;
        /* All zeros: the connector finds it unsigned, and reports a wrong key. */
        send_message(accepted, &transcript->response, sizeof(transcript->response));
    }
    discard(slot);
}

/* ---- Connects ---- */

/* Unlike TCP, a local socket does not wait for room in the listener's backlog by itself. */
static void try_connect(handshake_t *connecting)
{
    connecting->fd = socket_connect(&connecting->endpoint);
    bool is_full =
        connecting->fd < 0 && errno == EAGAIN && connecting->endpoint.storage.ss_family == AF_UNIX;
    connecting->awaited = is_full ? AWAIT_BACKLOG : AWAIT_CONNECTION;
    connecting->retry_at = is_full ? clock_seconds() + BACKLOG_PAUSE_SECONDS : INFINITY;
    if (connecting->fd < 0 && !is_full) {
        connecting->error = errno;
        connecting->deadline = 0;
    }
}

bool handshake_connect(handshaker_t *handshaker, const endpoint_t *endpoint, const hmac_t *key,
                       const hello_t *hello, int attempt, double deadline)
{
    for (size_t i = HANDSHAKE_ACCEPTS; i < COUNT_OF(handshaker->handshakes); i++) {
        if (handshaker->handshakes[i])
            continue;
        handshake_t *connecting = handshaker->handshakes[i] = malloc(sizeof(*connecting));
        if (!connecting)
            return false;
        *connecting = (handshake_t){.key = key,
                                    .attempt = attempt,
                                    .deadline = deadline,
                                    .transcript.request.hello = *hello,
                                    .endpoint = *endpoint};
        try_connect(connecting);
        return true;
    }
    return false;
}

bool handshake_is_connecting(const handshaker_t *handshaker, purpose_t purpose, int rank)
{
    for (size_t i = HANDSHAKE_ACCEPTS; i < COUNT_OF(handshaker->handshakes); i++) {
        const hello_t *hello =
            handshaker->handshakes[i] ? &handshaker->handshakes[i]->transcript.request.hello : NULL;
        if (hello && hello->purpose == (int)purpose && (rank < 0 || hello->to == rank))
            return true;
    }
    return false;
}

/* Returns whether there is a reply. */
static bool advance_connect(const handshaker_t *handshaker, handshake_t *connecting)
{
    transcript_t *transcript = &connecting->transcript;
    reply_t *reply = &transcript->response.reply;
    if (connecting->awaited == AWAIT_CONNECTION) {
        connecting->error = socket_error(connecting->fd);
        connecting->awaited = AWAIT_CHALLENGE;
        /* The host is there. A rank that is only stopped may take any time to answer. */
        int purpose = transcript->request.hello.purpose;
        if (purpose_is_link(purpose) || purpose == PURPOSE_TICKET || purpose == PURPOSE_JOIN_KNOWN)
            connecting->deadline = INFINITY;
        if (purpose_is_link(purpose)) /* the overlay does so again, and looks at the result */
            (void)socket_watch_peer(connecting->fd, handshaker->silence_limit);
    } else if (connecting->awaited == AWAIT_CHALLENGE &&
               receive_message(connecting, &transcript->challenge, sizeof(challenge_t))) {
        *reply = (reply_t){TUTTI_ERR_CONFIG, "what listens there is not Tutti"};
        if (memcmp(transcript->challenge.magic, MAGIC, sizeof(MAGIC)) != 0)
            return true;
        text_format(reply->body, sizeof(reply->body),
                    "the versions differ: it speaks start-up protocol %u and this rank speaks %d",
                    transcript->challenge.version, PROTOCOL_VERSION);
        if (transcript->challenge.version != PROTOCOL_VERSION)
            return true;
        if (!random_bytes(transcript->request.nonce, sizeof(transcript->request.nonce))) {
            connecting->error = errno;
            return false;
        }
        transcript->request.signature = sign(connecting, &transcript->request.signature);
        connecting->awaited = AWAIT_REPLY;
        send_message(connecting, &transcript->request, sizeof(transcript->request));
    } else if (connecting->awaited == AWAIT_REPLY &&
               receive_message(connecting, &transcript->response, sizeof(transcript->response))) {
        if (!is_signed(connecting, &transcript->response.signature))
            *reply = (reply_t){
                TUTTI_ERR_CONFIG,
                "its TUTTI_JOB_KEY differs from this rank's, or it belongs to another job"};
        if (!is_signed(connecting, &transcript->response.signature) &&
            transcript->request.hello.purpose == PURPOSE_TICKET)
            *reply = (reply_t){TUTTI_ERR_CONFIG,
                               "the ticket is wrong: what listens there has not made it"};
        reply->body[sizeof(reply->body) - 1] = '\0';
        return true;
    }
    return false;
}

static void serve_connect(handshaker_t *handshaker, handshake_t **slot, bool ready)
{
    handshake_t *connecting = *slot;
    if (connecting->awaited == AWAIT_BACKLOG && clock_seconds() >= connecting->retry_at)
        try_connect(connecting);
    bool decided = ready && !connecting->error && advance_connect(handshaker, connecting);
    if (!decided && !connecting->error && clock_seconds() >= connecting->deadline)
        connecting->error = ETIMEDOUT;
    if (!decided && !connecting->error)
        return;
    const reply_t *reply = &connecting->transcript.response.reply;
    if (!decided || reply->status != TUTTI_OK)
        socket_close(&connecting->fd);
    *slot = NULL;
    handshaker->handler.on_connect(handshaker->handler.arg, &connecting->transcript.request.hello,
                                   connecting->attempt, connecting->error, decided ? reply : NULL,
                                   connecting->fd);
    free(connecting);
}

double handshake_prepare(const handshaker_t *handshaker, struct pollfd *polls)
{
    double free_at;
    accept_slot(handshaker, &free_at);
    bool open = free_at <= clock_seconds();
    double deadline = open ? INFINITY : free_at;
    for (int i = 0; i < HANDSHAKE_LISTENERS; i++)
        *polls++ = (struct pollfd){open ? handshaker->listeners[i].fd : -1, POLLIN, 0};
    for (size_t i = 0; i < COUNT_OF(handshaker->handshakes); i++) {
        const handshake_t *handshake = handshaker->handshakes[i];
        *polls++ = (struct pollfd){
            handshake ? handshake->fd : -1,
            handshake && handshake->awaited == AWAIT_CONNECTION ? POLLOUT : POLLIN, 0};
        if (handshake && i >= HANDSHAKE_ACCEPTS)
            deadline = min_double(deadline, min_double(handshake->deadline, handshake->retry_at));
    }
    return deadline;
}

void handshake_serve(handshaker_t *handshaker, const struct pollfd *polls)
{
    for (size_t i = 0; i < COUNT_OF(handshaker->handshakes); i++) {
        bool ready = polls[HANDSHAKE_LISTENERS + i].revents != 0;
        if (handshaker->handshakes[i] && i >= HANDSHAKE_ACCEPTS)
            serve_connect(handshaker, &handshaker->handshakes[i], ready);
        else if (handshaker->handshakes[i] && ready)
            serve_accept(handshaker, &handshaker->handshakes[i]);
    }
    for (int i = 0; i < HANDSHAKE_LISTENERS; i++)
        if (polls[i].revents && handshaker->listeners[i].fd >= 0)
            accept_connections(handshaker, i);
}
