#include "core/bootstrap/ticket.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "core/context/clock.h"
#include "utils/text.h"

enum { FORMAT = 1, HEAD_BYTES = 28, CHECKSUM_BYTES = 4, IPV4_BYTES = 4 };
enum { MAX_BYTES = (sizeof(tutti_ticket_t) - sizeof(TICKET_PREFIX)) * 6 / 8 };

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";

/* A first round gives each address only a moment, so that a dead one delays little. The second is
 * long enough for a few lost packets. */
static const double connect_seconds[] = {0.25, 8.0};

/* ---- The text ---- */

static void encode(const unsigned char *bytes, size_t count, char *text)
{
    for (size_t bit = 0; bit < 8 * count; bit += 6) {
        unsigned pair =
            (unsigned)bytes[bit / 8] << 8 | (bit / 8 + 1 < count ? bytes[bit / 8 + 1] : 0);
        *text++ = digits[pair >> (10 - bit % 8) & 63];
    }
    *text = '\0';
}

/* Returns the number of bytes, or 0 unless `text` is just what `encode` makes of them. */
static size_t decode(const char *text, unsigned char bytes[MAX_BYTES])
{
    size_t count = 0;
    unsigned held = 0;
    int bits = 0;
    for (; *text; text++) {
        const char *digit = strchr(digits, *text);
        if (!digit || count == MAX_BYTES)
            return 0;
        held = held << 6 | (unsigned)(digit - digits);
        bits += 6;
        if (bits >= 8) {
            bits -= 8;
            bytes[count++] = (unsigned char)(held >> bits);
            held &= (1U << bits) - 1;
        }
    }
    return held == 0 && bits < 6 ? count : 0;
}

static hmac_t checksum_of(const unsigned char *bytes, size_t count)
{
    return hmac_sha256(TICKET_PREFIX, strlen(TICKET_PREFIX), bytes, count);
}

void ticket_write(const ticket_t *ticket, tutti_ticket_t *text)
{
    unsigned char bytes[MAX_BYTES] = {FORMAT, (unsigned char)ticket->kind};
    unsigned char *end = mempcpy(bytes + 2, &ticket->port, sizeof(ticket->port));
    end = mempcpy(end, &ticket->queue, sizeof(ticket->queue));
    end = mempcpy(end, ticket->secret, sizeof(ticket->secret));
    ASSERT(end == bytes + HEAD_BYTES);
    for (const ip_t *ip = ticket->addresses; ip < ticket->addresses + ticket->address_count; ip++) {
        size_t length = IN6_IS_ADDR_V4MAPPED(ip) ? IPV4_BYTES : sizeof(*ip);
        if ((size_t)(end - bytes) + 1 + length + CHECKSUM_BYTES > MAX_BYTES)
            continue;
        *end++ = (unsigned char)length;
        end = mempcpy(end, ip->s6_addr + sizeof(*ip) - length, length);
    }
    hmac_t checksum = checksum_of(bytes, (size_t)(end - bytes));
    end = mempcpy(end, &checksum, CHECKSUM_BYTES);
    *text = (tutti_ticket_t){TICKET_PREFIX};
    encode(bytes, (size_t)(end - bytes), text->text + strlen(TICKET_PREFIX));
}

static bool read_fields(const unsigned char *bytes, size_t count, ticket_t *ticket)
{
    *ticket = (ticket_t){.kind = (ticket_kind_t)bytes[1]};
    memcpy(&ticket->port, bytes + 2, sizeof(ticket->port));
    memcpy(&ticket->queue, bytes + 2 + sizeof(ticket->port), sizeof(ticket->queue));
    memcpy(ticket->secret, bytes + HEAD_BYTES - sizeof(ticket->secret), sizeof(ticket->secret));
    for (size_t at = HEAD_BYTES; at < count; at += 1 + bytes[at]) {
        size_t length = bytes[at];
        if ((length != IPV4_BYTES && length != sizeof(ip_t)) || at + 1 + length > count ||
            ticket->address_count == PROCESS_ADDRESSES)
            return false;
        ip_t *ip = &ticket->addresses[ticket->address_count++];
        *ip = ip_of((const struct sockaddr *)&(struct sockaddr_in){.sin_family = AF_INET});
        memcpy(ip->s6_addr + sizeof(*ip) - length, bytes + at + 1, length);
    }
    return ticket->kind == TICKET_OF_TEAM || ticket->kind == TICKET_OF_MEETING_POINT;
}

/* NULL if it is good. */
static const char *find_flaw(const char *text, ticket_t *ticket)
{
    if (strncmp(text, TICKET_PREFIX, strlen(TICKET_PREFIX)) != 0)
        return "it does not begin with \"" TICKET_PREFIX "\"";
    const char *garbled = "it has been cut short or changed on its way";
    unsigned char bytes[MAX_BYTES];
    size_t count = decode(text + strlen(TICKET_PREFIX), bytes);
    if (count < HEAD_BYTES + CHECKSUM_BYTES)
        return garbled;
    count -= CHECKSUM_BYTES;
    hmac_t checksum = checksum_of(bytes, count);
    if (memcmp(&checksum, bytes + count, CHECKSUM_BYTES) != 0)
        return garbled;
    if (bytes[0] != FORMAT)
        return "another version of Tutti has made it";
    return read_fields(bytes, count, ticket) ? NULL : garbled;
}

tutti_status_t ticket_read(const value_t *setting, ticket_t *ticket)
{
    const char *flaw = find_flaw(setting->text, ticket);
    return flaw ? error_set(TUTTI_ERR_CONFIG, "TUTTI_TICKET (from %s) is not a valid ticket: %s",
                            setting->origin, flaw)
                : TUTTI_OK;
}

hmac_t ticket_key(const ticket_t *ticket, ticket_key_t use)
{
    return hmac_sha256(ticket->secret, sizeof(ticket->secret), &(char){(char)use}, 1);
}

/* ---- The listeners ---- */

/* The listeners as those of a process. */
static process_info_t info_of(const ticket_t *ticket)
{
    process_info_t info = {.port = ticket->port, .address_count = (uint16_t)ticket->address_count};
    hmac_t name = ticket_key(ticket, TICKET_KEY_SOCKET_NAME);
    memcpy(&info.name, &name, sizeof(info.name));
    memcpy(info.addresses, ticket->addresses, sizeof(info.addresses));
    return info;
}

static bool has_network(const interfaces_t *interfaces)
{
    for (int i = 0; i < interfaces->count; i++)
        if (!ip_is_loopback(&interfaces->list[i].ip))
            return true;
    return false;
}

static tutti_status_t listen_on_network(ticket_t *ticket, const process_info_t *own,
                                        interfaces_t *interfaces, const settings_t *settings,
                                        int *fd)
{
    process_info_t info = {.has_named_interfaces = own->has_named_interfaces};
    tutti_status_t status = process_info_listen(
        &info, interfaces, settings, own->address_count == 1 ? &own->addresses[0] : NULL, 0, fd);
    if (status == TUTTI_ERR_CONFIG)
        return error_set(status, "%s, and one more for tickets", error_last());
    ticket->port = info.port;
    ticket->address_count = info.address_count;
    memcpy(ticket->addresses, info.addresses, sizeof(info.addresses));
    return status;
}

tutti_status_t ticket_listen(ticket_t *ticket, const process_info_t *own, interfaces_t *interfaces,
                             const settings_t *settings, int fds[2])
{
    fds[0] = fds[1] = -1;
    if (!random_bytes(ticket->secret, sizeof(ticket->secret)))
        return error_system(errno, "cannot get random bytes");
    process_info_t info = info_of(ticket);
    endpoint_t local = process_info_local_endpoint(&info);
    if ((fds[0] = socket_listen(&local)) < 0)
        return error_system(errno, "cannot open a local socket");
    tutti_status_t status = has_network(interfaces)
                                ? listen_on_network(ticket, own, interfaces, settings, &fds[1])
                                : TUTTI_OK;
    if (status != TUTTI_OK)
        socket_close(&fds[0]);
    return status;
}

/* ---- Connecting ---- */

typedef struct {
    context_t *context;
    const ticket_t *ticket;
    const hello_t *hello;
    double deadline;
} caller_t;

static bool has_time(const caller_t *caller)
{
    return (caller->context ? context_clock(caller->context) : clock_seconds()) < caller->deadline;
}

typedef struct {
    bool has_ended;
    int error, fd;
    reply_t reply; /* unless there is an error */
} attempt_t;

static void on_connect(void *arg, const hello_t *hello, int number, int error, const reply_t *reply,
                       int fd)
{
    (void)hello, (void)number;
    *(attempt_t *)arg = (attempt_t){true, error, fd, reply ? *reply : (reply_t){0}};
}

/* `seconds` is for the host to answer. A process that is only stopped has until the deadline. */
static attempt_t try_endpoint(const caller_t *caller, const endpoint_t *endpoint, double seconds)
{
    hmac_t key = ticket_key(caller->ticket, TICKET_KEY_HANDSHAKE);
    attempt_t attempt = {.error = ENOMEM, .fd = -1};
    handshaker_t handshaker;
    handshake_init(&handshaker, (handshake_handler_t){&attempt, .on_connect = on_connect});
    if (!handshake_connect(&handshaker, endpoint, &key, caller->hello, 0,
                           clock_seconds() + seconds))
        return attempt;
    attempt.error = ETIMEDOUT;
    double warns_at = clock_seconds() + WARNING_SECONDS;
    while (!attempt.has_ended && has_time(caller)) {
        ticket_serve_handshakes(&handshaker, NULL);
        if (!caller->context || clock_seconds() < warns_at)
            continue;
        log_line(&caller->context->settings.logger, TUTTI_LOG_WARN,
                 "tutti_init has waited %.0f s for the process that made the ticket, which may be "
                 "stopped",
                 WARNING_SECONDS);
        warns_at = INFINITY;
    }
    handshake_close(&handshaker);
    return attempt;
}

void ticket_serve_handshakes(handshaker_t *handshaker, lock_t *lock)
{
    struct pollfd polls[HANDSHAKE_POLL_COUNT];
    struct pollfd used[HANDSHAKE_POLL_COUNT]; /* the others would count against `ulimit -n` */
    double until =
        min_double(clock_seconds() + CLOCK_READ_SECONDS, handshake_prepare(handshaker, polls));
    nfds_t count = 0;
    for (int i = 0; i < HANDSHAKE_POLL_COUNT; i++)
        if (polls[i].fd >= 0)
            used[count++] = polls[i];
    if (lock)
        lock_release(lock);
    poll_until(used, count, until);
    if (lock)
        lock_take(lock);
    for (int i = HANDSHAKE_POLL_COUNT - 1; count > 0; i--)
        if (polls[i].fd >= 0)
            polls[i].revents = used[--count].revents;
    handshake_serve(handshaker, polls);
}

static bool is_on_this_machine(const ticket_t *ticket, const interfaces_t *interfaces)
{
    for (int i = 0; i < ticket->address_count; i++)
        if (!interfaces_owner(interfaces, &ticket->addresses[i]))
            return false;
    return true;
}

/* How much a failure says about the ticket's maker. A refusal may come from another host that has
 * one of its addresses, so silence elsewhere is worth a second try. */
typedef enum { SAYS_NOTHING, SAYS_NO_PROCESS, SAYS_SILENCE, SAYS_NOT_FOR_YOU, SAYS_ALL } evidence_t;

static evidence_t evidence_of(const attempt_t *attempt)
{
    if (!attempt->error)
        return attempt->reply.status == TUTTI_ERR_CONFIG ? SAYS_NOT_FOR_YOU : SAYS_ALL;
    if (attempt->error == ENETUNREACH || attempt->error == EHOSTUNREACH)
        return SAYS_NOTHING;
    return attempt->error == ECONNREFUSED || attempt->error == ECONNRESET || attempt->error == EPIPE
               ? SAYS_NO_PROCESS
               : SAYS_SILENCE;
}

/* One round over the addresses. Returns the attempt that says most. */
static attempt_t try_network(const caller_t *caller, const interfaces_t *interfaces, double seconds)
{
    process_info_t maker = info_of(caller->ticket);
    process_info_t elsewhere = {.machine = maker.machine + 1};
    attempt_t best = {.error = ENETUNREACH, .fd = -1};
    endpoint_t endpoint;
    for (int i = 0; evidence_of(&best) != SAYS_ALL &&
                    process_info_endpoint(&maker, &elsewhere, interfaces, i, &endpoint);
         i++) {
        /* Link-local addresses come last, and are mostly silent since their scope is a guess. */
        ip_t ip = ip_of((const struct sockaddr *)&endpoint.storage);
        if (IN6_IS_ADDR_LINKLOCAL(&ip) && evidence_of(&best) != SAYS_NOTHING &&
            evidence_of(&best) != SAYS_SILENCE)
            break;
        attempt_t attempt = try_endpoint(caller, &endpoint, seconds);
        if (evidence_of(&attempt) >= evidence_of(&best))
            best = attempt;
    }
    return best;
}

static tutti_status_t explain(const caller_t *caller, const attempt_t *attempt, bool is_local)
{
    const ticket_t *ticket = caller->ticket;
    bool is_of_team = ticket->kind == TICKET_OF_TEAM;
    char maker[400];
    text_format(maker, sizeof(maker), "%s %s",
                is_of_team ? "the rank that made the ticket" : "the ticket's meeting point",
                is_local ? "on this host" : "at");
    for (int i = 0; !is_local && i < ticket->address_count; i++)
        text_append(maker, sizeof(maker), " %s,", ip_name(&ticket->addresses[i]).text);
    if (!is_local)
        text_append(maker, sizeof(maker), " port %d", ticket->port);
    if (!attempt->error)
        return error_set(attempt->reply.status, "%s: %s", maker, attempt->reply.body);
    if (evidence_of(attempt) == SAYS_NO_PROCESS)
        return error_set(TUTTI_ERR_PEER_LOST, "%s is gone: %s", maker,
                         is_of_team ? "it has left its job or died; take another member's ticket"
                                    : "all ranks have joined, its time is up, or its process has "
                                      "ended");
    if (!has_time(caller))
        return error_set(TUTTI_ERR_TIMEOUT, "%s did not answer within the timeout (TUTTI_TIMEOUT)",
                         maker);
    return error_system(attempt->error, "cannot reach %s", maker);
}

tutti_status_t ticket_connect(context_t *context, const ticket_t *ticket, const hello_t *hello,
                              double deadline, reply_t *reply, int *fd)
{
    ASSERT(hello->purpose == PURPOSE_TICKET);
    process_info_t maker = info_of(ticket);
    endpoint_t local = process_info_local_endpoint(&maker);
    caller_t caller = {context, ticket, hello, deadline};
    attempt_t attempt = try_endpoint(&caller, &local, connect_seconds[1]);
    /* A full backlog refuses a local connect outright. */
    while (attempt.error == EAGAIN && has_time(&caller) && poll(NULL, 0, 10) <= 0)
        attempt = try_endpoint(&caller, &local, connect_seconds[1]);
    bool is_local = attempt.error != ECONNREFUSED;
    interfaces_t interfaces = {0};
    if (!is_local && interfaces_find(&interfaces) == ENOMEM)
        return error_no_memory();
    is_local = is_local || is_on_this_machine(ticket, &interfaces);
    for (size_t round = 0; !is_local && round < COUNT_OF(connect_seconds); round++) {
        attempt = try_network(&caller, &interfaces, connect_seconds[round]);
        if (evidence_of(&attempt) != SAYS_SILENCE)
            break;
    }
    interfaces_free(&interfaces);
    *reply = attempt.reply;
    *fd = attempt.fd;
    return *fd >= 0 ? TUTTI_OK : explain(&caller, &attempt, is_local);
}
