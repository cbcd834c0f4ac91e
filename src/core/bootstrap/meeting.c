/* A rank's side of a meeting point. */
#include "core/bootstrap/meeting.h"

#include <errno.h>
#include <string.h>

#include "core/context/clock.h"
#include "utils/text.h"

/* The pause between ASKs grows by that factor, from the first to the longest. The last term keeps
 * the meeting point under 2,000 of them a second. */
#define FIRST_PAUSE_SECONDS 0.001
#define PAUSE_GROWTH 1.3
#define LONGEST_PAUSE_SECONDS 0.02
#define PAUSE_SECONDS_PER_RANK 0.0005

#define ORIGIN "the ticket's meeting point"

static tutti_status_t call(context_t *context, const ticket_t *ticket, hello_t hello,
                           const meeting_hello_t *body, double deadline, meeting_reply_t *answer)
{
    reply_t reply;
    int fd;
    hello.purpose = PURPOSE_TICKET;
    memcpy(hello.body, body, sizeof(*body));
    tutti_status_t status = ticket_connect(context, ticket, &hello, deadline, &reply, &fd);
    if (status != TUTTI_OK)
        return status;
    memcpy(answer, reply.body, sizeof(*answer));
    answer->answer[sizeof(answer->answer) - 1] = '\0';
    if (hello.from == 0 && !socket_is_local(fd)) {
        ip_t own;
        if (socket_address(fd, &own))
            text_format(answer->answer, sizeof(answer->answer), "%s", ip_name(&own).text);
        else
            status = error_system(errno, "rank 0 cannot find out its own address");
    }
    socket_close(&fd);
    return status;
}

static tutti_status_t post(const char *key, const char *notice, double deadline)
{
    ticket_t ticket;
    meeting_hello_t body = {0};
    text_format(body.root, sizeof(body.root), "%s", notice);
    tutti_status_t status = ticket_read(&(value_t){(char *)key, ORIGIN, 0}, &ticket);
    return status == TUTTI_OK
               ? call(NULL, &ticket, (hello_t){0}, &body, deadline, &(meeting_reply_t){0})
               : status;
}

/* The key is the ticket. Only rank 0 has this store. */
static const store_t store = {.post = post};

static tutti_status_t blame_missing(const launcher_t *launcher, const meeting_reply_t *reply,
                                    tutti_status_t status)
{
    char others[32] = "";
    if (reply->missing_count > 1)
        text_format(others, sizeof(others), " and %d more", reply->missing_count - 1);
    return error_set(status, "rank %d%s of %d never joined at the meeting point: %s",
                     reply->missing_count ? reply->first_missing : 0, others, launcher->size,
                     error_last());
}

static tutti_status_t ask(bootstrap_t *boot, const ticket_t *ticket, meeting_reply_t *reply)
{
    context_t *context = boot->context;
    const launcher_t *launcher = &boot->launcher;
    double deadline = context_clock(context) + (boot->deadline - clock_seconds());
    meeting_hello_t body = {0};
    if (!random_bytes(&body.name, sizeof(body.name)))
        return error_system(errno, "cannot get random bytes");
    body.name |= 1;
    hello_t hello = {.from = launcher->rank, .size = launcher->size};
    tutti_status_t status = call(context, ticket, hello, &body, deadline, reply);
    double pause = FIRST_PAUSE_SECONDS;
    while (status == TUTTI_OK && !*reply->answer) {
        for (double until = clock_seconds() + pause; status == TUTTI_OK && clock_seconds() < until;)
            status = bootstrap_wait(boot, until);
        pause = min_double(pause * PAUSE_GROWTH,
                           LONGEST_PAUSE_SECONDS + launcher->size * PAUSE_SECONDS_PER_RANK);
        if (status == TUTTI_OK)
            status = call(context, ticket, hello, &body, deadline, reply);
        if (status == TUTTI_ERR_TIMEOUT || status == TUTTI_ERR_PEER_LOST)
            return blame_missing(launcher, reply, status);
    }
    return status;
}

static tutti_status_t set_job_key(const ticket_t *ticket, settings_t *settings)
{
    hmac_t key = ticket_key(ticket, TICKET_KEY_JOB);
    char text[2 * sizeof(key) + 1] = "";
    for (size_t i = 0; i < sizeof(key); i++)
        text_append(text, sizeof(text), "%02x", key.bytes[i]);
    return settings_set(settings, SETTING_JOB_KEY, text, ORIGIN);
}

tutti_status_t meeting_attach(bootstrap_t *boot)
{
    launcher_t *launcher = &boot->launcher;
    settings_t *settings = &boot->context->settings;
    *launcher = (launcher_t){.origin = ORIGIN,
                             .rank = setting_int(settings, SETTING_RANK),
                             .size = setting_int(settings, SETTING_SIZE)};
    if (!*setting_text(settings, SETTING_RANK) || launcher->rank >= launcher->size)
        return error_set(TUTTI_ERR_CONFIG,
                         "the ticket is that of a meeting point, so tutti_init needs the options "
                         "`rank` and `size`, or else TUTTI_RANK below TUTTI_SIZE");
    ticket_t ticket;
    meeting_reply_t reply;
    tutti_status_t status = ticket_read(&settings->values[SETTING_TICKET], &ticket);
    if (status != TUTTI_OK || (status = set_job_key(&ticket, settings)) != TUTTI_OK ||
        (status = ask(boot, &ticket, &reply)) != TUTTI_OK)
        return status;
    if (launcher->rank > 0)
        return settings_set(settings, SETTING_ROOT, reply.answer, ORIGIN);
    char root[NOTICE_BYTES];
    launcher->store = &store;
    text_format(launcher->key, sizeof(launcher->key), "%s", setting_text(settings, SETTING_TICKET));
    text_format(launcher->host, sizeof(launcher->host), "%s", reply.answer);
    text_format(root, sizeof(root), "[%s]:0", launcher->host);
    return settings_set(settings, SETTING_ROOT, root, ORIGIN);
}
