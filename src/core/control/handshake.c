#include "core/control/handshake.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

#define MAGIC "TUTTI\r\n"
/* How long a silent guest keeps its place once others are waiting for one. */
#define GUEST_PATIENCE 2.0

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
        greeting_t greeting;
        hmac_t signature;
    } call;
    struct {
        verdict_t verdict;
        hmac_t signature;
    } reply;
} transcript_t;

typedef enum { AWAIT_CALL, AWAIT_CONNECTION, AWAIT_CHALLENGE, AWAIT_REPLY } awaited_t;

struct handshake {
    int fd, error;
    awaited_t awaited;
    size_t received;
    const hmac_t *key;
    int attempt;
    double deadline;
    transcript_t transcript;
};

void door_init(door_t *door, door_handler_t handler)
{
    *door = (door_t){.handler = handler};
    for (int i = 0; i < DOOR_LISTENERS; i++)
        door->listeners[i].fd = -1;
}

static void discard(handshake_t **slot)
{
    if (*slot)
        socket_close(&(*slot)->fd);
    free(*slot);
    *slot = NULL;
}

void door_listen(door_t *door, int index, int fd, const hmac_t *key)
{
    for (size_t i = 0; i < COUNT_OF(door->handshakes) && !key; i++)
        if (door->handshakes[i] && door->handshakes[i]->key == door->listeners[index].key)
            discard(&door->handshakes[i]);
    socket_close(&door->listeners[index].fd);
    door->listeners[index].fd = fd;
    door->listeners[index].key = key;
}

void door_abandon(door_t *door)
{
    for (int i = 0; i < DOOR_LISTENERS; i++)
        socket_close(&door->listeners[i].fd);
    for (size_t i = 0; i < COUNT_OF(door->handshakes); i++)
        if (door->handshakes[i])
            socket_close(&door->handshakes[i]->fd);
}

void door_close(door_t *door)
{
    door_abandon(door);
    for (size_t i = 0; i < COUNT_OF(door->handshakes); i++)
        discard(&door->handshakes[i]);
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
static bool say(handshake_t *handshake, const void *message, size_t bytes)
{
    handshake->received = 0;
    return (handshake->error = socket_send(handshake->fd, message, bytes, -1, 0)) == 0;
}

static bool hear(handshake_t *handshake, void *message, size_t bytes)
{
    ssize_t got =
        recv(handshake->fd, (char *)message + handshake->received, bytes - handshake->received, 0);
    if (got > 0)
        handshake->received += (size_t)got;
    else if (got == 0 || (errno != EAGAIN && errno != EINTR))
        handshake->error = got == 0 ? ECONNRESET : errno;
    return handshake->received == bytes;
}

/* ---- Guests ---- */

/* A free place, or else the one whose guest has been silent for longest. */
static int guest_place(const door_t *door, double *free_at)
{
    int place = 0;
    *free_at = INFINITY;
    for (int i = 0; i < DOOR_GUESTS; i++) {
        double at = door->handshakes[i] ? door->handshakes[i]->deadline : 0;
        if (at < *free_at) {
            *free_at = at;
            place = i;
        }
    }
    *free_at = max_double(*free_at, door->rests_until);
    return place;
}

static void admit_guests(door_t *door, int listener)
{
    for (int admitted = 0; admitted < DOOR_GUESTS; admitted++) {
        double free_at;
        handshake_t **slot = &door->handshakes[guest_place(door, &free_at)];
        if (free_at > clock_seconds())
            return;
        int fd = accept4(door->listeners[listener].fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            door->rests_until = errno == EAGAIN ? 0 : clock_seconds() + 0.05;
            return;
        }
        discard(slot);
        if (!(*slot = malloc(sizeof(**slot)))) {
            socket_close(&fd);
            return;
        }
        **slot = (handshake_t){fd, .awaited = AWAIT_CALL, .key = door->listeners[listener].key,
                               .deadline = clock_seconds() + GUEST_PATIENCE,
                               .transcript.challenge = {MAGIC, PROTOCOL_VERSION, {0}}};
        challenge_t *challenge = &(*slot)->transcript.challenge;
        if (!random_bytes(challenge->nonce, sizeof(challenge->nonce)) ||
            !say(*slot, challenge, sizeof(*challenge)))
            discard(slot);
    }
}

static void serve_guest(door_t *door, handshake_t **slot)
{
    handshake_t *guest = *slot;
    transcript_t *transcript = &guest->transcript;
    if (!hear(guest, &transcript->call, sizeof(transcript->call)) && !guest->error)
        return;
    if (!guest->error && is_signed(guest, &transcript->call.signature)) {
        door->handler.judge(door->handler.arg, &transcript->call.greeting,
                            &transcript->reply.verdict);
        transcript->reply.signature = sign(guest, &transcript->reply.signature);
        if (say(guest, &transcript->reply, sizeof(transcript->reply)) &&
            transcript->reply.verdict.status == TUTTI_OK) {
            door->handler.entered(door->handler.arg, &transcript->call.greeting, guest->fd);
            guest->fd = -1;
        }
    } else if (!guest->error) {
        door->wrong_keys++;
        say(guest, &transcript->reply, sizeof(transcript->reply)); /* zeros, and so unsigned */
    }
    discard(slot);
}

/* ---- Knocks ---- */

bool door_knock(door_t *door, const endpoint_t *endpoint, const hmac_t *key,
                const greeting_t *greeting, int attempt, double deadline)
{
    for (size_t i = DOOR_GUESTS; i < COUNT_OF(door->handshakes); i++) {
        if (door->handshakes[i])
            continue;
        handshake_t *knock = door->handshakes[i] = malloc(sizeof(*knock));
        if (!knock)
            return false;
        int fd = socket_connect(endpoint);
        *knock = (handshake_t){fd,
                               fd < 0 ? errno : 0,
                               AWAIT_CONNECTION,
                               .key = key,
                               .attempt = attempt,
                               .deadline = fd < 0 ? 0 : deadline,
                               .transcript.call.greeting = *greeting};
        return true;
    }
    return false;
}

bool door_is_knocking(const door_t *door, purpose_t purpose, int rank)
{
    for (size_t i = DOOR_GUESTS; i < COUNT_OF(door->handshakes); i++) {
        const greeting_t *greeting =
            door->handshakes[i] ? &door->handshakes[i]->transcript.call.greeting : NULL;
        if (greeting && greeting->purpose == (int)purpose && (rank < 0 || greeting->to == rank))
            return true;
    }
    return false;
}

/* Returns whether there is a verdict. */
static bool advance_knock(handshake_t *knock)
{
    transcript_t *transcript = &knock->transcript;
    verdict_t *verdict = &transcript->reply.verdict;
    if (knock->awaited == AWAIT_CONNECTION) {
        knock->error = socket_error(knock->fd);
        knock->awaited = AWAIT_CHALLENGE;
        /* The host is there. A rank that is only stopped may take any time to answer. */
        if (transcript->call.greeting.purpose == PURPOSE_LINK)
            knock->deadline = INFINITY;
    } else if (knock->awaited == AWAIT_CHALLENGE &&
               hear(knock, &transcript->challenge, sizeof(challenge_t))) {
        *verdict = (verdict_t){TUTTI_ERR_CONFIG, "what listens there is not Tutti"};
        if (memcmp(transcript->challenge.magic, MAGIC, sizeof(MAGIC)) != 0)
            return true;
        text_format(verdict->body, sizeof(verdict->body),
                    "the versions differ: it speaks start-up protocol %u and this rank speaks %d",
                    transcript->challenge.version, PROTOCOL_VERSION);
        if (transcript->challenge.version != PROTOCOL_VERSION)
            return true;
        random_bytes(transcript->call.nonce, sizeof(transcript->call.nonce));
        transcript->call.signature = sign(knock, &transcript->call.signature);
        knock->awaited = AWAIT_REPLY;
        say(knock, &transcript->call, sizeof(transcript->call));
    } else if (knock->awaited == AWAIT_REPLY &&
               hear(knock, &transcript->reply, sizeof(transcript->reply))) {
        if (!is_signed(knock, &transcript->reply.signature))
            *verdict = (verdict_t){
                TUTTI_ERR_CONFIG,
                "its TUTTI_JOB_KEY differs from this rank's, or it belongs to another job"};
        verdict->body[sizeof(verdict->body) - 1] = '\0';
        return true;
    }
    return false;
}

static void serve_knock(door_t *door, handshake_t **slot, bool ready)
{
    handshake_t *knock = *slot;
    bool decided = ready && !knock->error && advance_knock(knock);
    if (!decided && !knock->error && clock_seconds() >= knock->deadline)
        knock->error = ETIMEDOUT;
    if (!decided && !knock->error)
        return;
    const verdict_t *verdict = &knock->transcript.reply.verdict;
    if (!decided || verdict->status != TUTTI_OK)
        socket_close(&knock->fd);
    *slot = NULL;
    door->handler.answered(door->handler.arg, &knock->transcript.call.greeting, knock->attempt,
                           knock->error, decided ? verdict : NULL, knock->fd);
    free(knock);
}

double door_prepare(const door_t *door, struct pollfd *polls)
{
    double free_at;
    guest_place(door, &free_at);
    bool open = free_at <= clock_seconds();
    double deadline = open ? INFINITY : free_at;
    for (int i = 0; i < DOOR_LISTENERS; i++)
        *polls++ = (struct pollfd){open ? door->listeners[i].fd : -1, POLLIN, 0};
    for (size_t i = 0; i < COUNT_OF(door->handshakes); i++) {
        const handshake_t *handshake = door->handshakes[i];
        *polls++ = (struct pollfd){
            handshake ? handshake->fd : -1,
            handshake && handshake->awaited == AWAIT_CONNECTION ? POLLOUT : POLLIN, 0};
        if (handshake && i >= DOOR_GUESTS)
            deadline = min_double(deadline, handshake->deadline);
    }
    return deadline;
}

void door_serve(door_t *door, const struct pollfd *polls)
{
    for (size_t i = 0; i < COUNT_OF(door->handshakes); i++) {
        bool ready = polls[DOOR_LISTENERS + i].revents != 0;
        if (door->handshakes[i] && i >= DOOR_GUESTS)
            serve_knock(door, &door->handshakes[i], ready);
        else if (door->handshakes[i] && ready)
            serve_guest(door, &door->handshakes[i]);
    }
    for (int i = 0; i < DOOR_LISTENERS; i++)
        if (polls[i].revents && door->listeners[i].fd >= 0)
            admit_guests(door, i);
}
