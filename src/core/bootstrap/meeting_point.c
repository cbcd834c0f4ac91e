/* The thread behind the ticket of a meeting point. meeting.h has the protocol. */
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/meeting.h"
#include "core/context/clock.h"
#include "utils/text.h"
#include "utils/thread.h"

_Static_assert(sizeof(meeting_hello_t) <= HANDSHAKE_BODY_BYTES &&
                   sizeof(meeting_reply_t) <= HANDSHAKE_BODY_BYTES,
               "the messages fit a handshake");

typedef struct {
    uint64_t name; /* 0 until it has come */
    bool is_done;  /* it needs the meeting point no more */
} arrival_t;

typedef struct {
    list_t link;
    hmac_t key;
    handshaker_t handshaker;
    double seconds_left; /* a pause of the process hardly counts */
    int size;            /* that the first rank to come has given */
    arrival_t *ranks;
    int missing_count, first_missing, done_count;
    bool is_confused;     /* ranks have contradicted each other */
    ip_name_t reached_at; /* by another host, or empty */
    char root[NOTICE_BYTES];
} point_t;

/* A thread holds the lock while it opens or closes descriptors, so that a fork finds them all. */
static lock_t lock = {.mutex = PTHREAD_MUTEX_INITIALIZER};
static list_t points = {&points, &points};

/* ---- The protocol ---- */

static void note_arrival(point_t *point, const hello_t *hello, uint64_t name)
{
    arrival_t *arrival = hello->size == point->size ? &point->ranks[hello->from] : NULL;
    if (!arrival || (arrival->name && arrival->name != name)) {
        point->is_confused = true;
        return;
    }
    point->missing_count -= !arrival->name;
    arrival->name = name;
    while (point->missing_count > 0 && point->ranks[point->first_missing].name)
        point->first_missing++;
}

static void note_done(point_t *point, int rank)
{
    if (rank >= point->size || point->ranks[rank].is_done)
        return;
    point->ranks[rank].is_done = true;
    point->done_count++;
}

static const char *address_for_root(const point_t *point)
{
    if (*point->reached_at.text)
        return point->reached_at.text;
    return point->missing_count == 0 || point->is_confused ? "127.0.0.1" : "";
}

static void answer(point_t *point, const hello_t *hello, uint64_t name, reply_t *reply)
{
    note_arrival(point, hello, name);
    meeting_reply_t body = {point->missing_count, point->first_missing, ""};
    text_format(body.answer, sizeof(body.answer), "%s",
                hello->from == 0 ? address_for_root(point) : point->root);
    memcpy(reply->body, &body, sizeof(body));
    if (hello->from > 0 ? *point->root : point->size == 1)
        note_done(point, hello->from);
}

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    point_t *point = arg;
    meeting_hello_t body;
    memcpy(&body, hello->body, sizeof(body));
    bool is_post = body.name == 0;
    if (is_post && *point->root) {
        *reply = (reply_t){TUTTI_ERR_CONFIG, "duplicate rank 0: another has come first"};
    } else if (is_post) {
        text_format(point->root, sizeof(point->root), "%.*s", NOTICE_BYTES - 1, body.root);
        note_done(point, 0);
    } else if (hello->from < 0 || hello->from >= hello->size || hello->size > MAX_RANKS) {
        *reply = (reply_t){TUTTI_ERR_CONFIG, "it takes a rank from 0 to below the size"};
    } else if (!point->ranks && !(point->ranks = calloc((size_t)hello->size, sizeof(arrival_t)))) {
        *reply = (reply_t){TUTTI_ERR_NO_MEMORY, "it is out of memory"};
    } else {
        if (point->size == 0)
            point->size = point->missing_count = hello->size;
        answer(point, hello, body.name, reply);
    }
}

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    (void)hello;
    point_t *point = arg;
    ip_t own;
    if (!*point->reached_at.text && socket_address(fd, &own))
        point->reached_at = ip_name(&own);
    socket_close(&fd);
}

/* ---- The thread ---- */

static void free_point(point_t *point)
{
    list_remove(&point->link);
    handshake_close(&point->handshaker);
    free(point->ranks);
    free(point);
}

static void *run(void *arg)
{
    point_t *point = arg;
    lock_take(&lock);
    while ((point->size == 0 || point->done_count < point->size) && point->seconds_left > 0) {
        double began_at = clock_seconds();
        ticket_serve_handshakes(&point->handshaker, &lock);
        point->seconds_left -= min_double(clock_seconds() - began_at, 2 * CLOCK_READ_SECONDS);
    }
    free_point(point);
    lock_release(&lock);
    return NULL;
}

static void before_fork(void)
{
    lock_take(&lock);
}

static void after_fork_in_parent(void)
{
    lock_release(&lock);
}

/* A child that kept the listeners would make a closed meeting point seem only slow. */
static void after_fork_in_child(void)
{
    LIST_FOR_EACH (point, &points, point_t, link)
        free_point(point);
    lock_release(&lock);
}

static int fork_error;

static void watch_forks(void)
{
    fork_error = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static tutti_status_t start(point_t *point, const process_info_t *own, interfaces_t *interfaces,
                            const settings_t *settings, tutti_ticket_t *text)
{
    ticket_t ticket = {.kind = TICKET_OF_MEETING_POINT};
    int fds[2];
    list_append(&points, &point->link);
    handshake_init(&point->handshaker, (handshake_handler_t){point, on_hello, on_accept, NULL});
    tutti_status_t status = ticket_listen(&ticket, own, interfaces, settings, fds);
    if (status != TUTTI_OK)
        return status;
    point->key = ticket_key(&ticket, TICKET_KEY_HANDSHAKE);
    point->seconds_left = settings->values[SETTING_TIMEOUT].number;
    for (int i = 0; i < 2; i++)
        handshake_listen(&point->handshaker, i, fds[i], &point->key);
    pthread_t thread;
    int error = start_thread(&thread, "tutti-meeting", run, point);
    if (error)
        return error_no_thread(error, "the meeting point's thread");
    pthread_detach(thread);
    ticket_write(&ticket, text);
    return TUTTI_OK;
}

tutti_status_t meeting_point_open(tutti_ticket_t *text)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (fork_error)
        return error_system(fork_error, "cannot prepare the meeting point for forks");
    settings_t settings;
    process_info_t own;
    interfaces_t interfaces = {0};
    tutti_status_t status = settings_load(&settings, NULL);
    if (status == TUTTI_OK)
        status = process_info_init(&own, &interfaces, &settings);
    if (status == TUTTI_OK) {
        point_t *point = calloc(1, sizeof(*point));
        lock_take(&lock);
        status = point ? start(point, &own, &interfaces, &settings, text) : error_no_memory();
        if (point && status != TUTTI_OK)
            free_point(point);
        lock_release(&lock);
    }
    interfaces_free(&interfaces);
    settings_free(&settings);
    return status;
}
