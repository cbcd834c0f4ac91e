/* A newcomer's side of admission.h. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "core/context/clock.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/trace.h"
#include "core/job/admission.h"
#include "core/job/welcome.h"
#include "core/membership/membership.h"
#include "utils/text.h"

#define MAX_PART_BYTES ((uint64_t)1 << 32)

/* ---- The connection ---- */

static double deadline_of(const newcomer_t *newcomer)
{
    return newcomer->began_at + newcomer->context->settings.values[SETTING_TIMEOUT].number;
}

static tutti_status_t lose_sponsor(const newcomer_t *newcomer, int error)
{
    return error_set(TUTTI_ERR_PEER_LOST,
                     "the rank that made the ticket was lost, or has given this one up, while this "
                     "one waited %s (%s); take another member's ticket",
                     newcomer->awaited, text_errno(error));
}

static tutti_status_t await_bytes(newcomer_t *newcomer)
{
    context_t *context = newcomer->context;
    double now = context_clock(context);
    if (now >= deadline_of(newcomer))
        return error_set(TUTTI_ERR_TIMEOUT, "timed out (TUTTI_TIMEOUT=%s) while waiting %s",
                         setting_text(&context->settings, SETTING_TIMEOUT), newcomer->awaited);
    if (now >= newcomer->warn_at) {
        log_line(&context->settings.logger, TUTTI_LOG_WARN, "tutti_init has waited %.0f s %s",
                 now - newcomer->began_at, newcomer->awaited);
        newcomer->warn_at = INFINITY;
    }
    double until = min_double(deadline_of(newcomer), now + CLOCK_READ_SECONDS);
    poll_until(&(struct pollfd){newcomer->fd, POLLIN, 0}, 1,
               context_clock_to_monotonic(context, until));
    return TUTTI_OK;
}

static tutti_status_t receive(newcomer_t *newcomer, void *data, size_t bytes)
{
    tutti_status_t status = TUTTI_OK;
    for (size_t done = 0; status == TUTTI_OK && done < bytes;) {
        ssize_t got = recv(newcomer->fd, (char *)data + done, bytes - done, 0);
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || (errno != EAGAIN && errno != EINTR))
            status = lose_sponsor(newcomer, got == 0 ? ECONNRESET : errno);
        else
            status = await_bytes(newcomer);
    }
    return status;
}

static tutti_status_t refuse_malformed(void)
{
    return error_set(TUTTI_ERR_CONFIG,
                     "the rank that made the ticket has sent something malformed; "
                     "all ranks must run the same version of Tutti");
}

static tutti_status_t receive_part(newcomer_t *newcomer, buffer_t *part)
{
    uint64_t bytes;
    tutti_status_t status = receive(newcomer, &bytes, sizeof(bytes));
    if (status != TUTTI_OK)
        return status;
    if (bytes > MAX_PART_BYTES)
        return refuse_malformed();
    if (!buffer_reserve(part, bytes + 1))
        return error_no_memory();
    part->bytes = bytes;
    part->data[bytes] = '\0';
    return receive(newcomer, part->data, bytes);
}

/* All that a newcomer sends fits a fresh socket's buffer. */
static tutti_status_t send_bytes(const newcomer_t *newcomer, const void *data, size_t bytes)
{
    int error = socket_send(newcomer->fd, data, bytes, -1, 0);
    return error ? lose_sponsor(newcomer, error) : TUTTI_OK;
}

/* ---- Until it is admitted ---- */

static tutti_status_t connect_to_sponsor(newcomer_t *newcomer)
{
    context_t *context = newcomer->context;
    overlay_t *overlay = context->overlay;
    int listener;
    tutti_status_t status = bootstrap_prepare_overlay(context, &listener);
    if (status != TUTTI_OK)
        return status;
    handshake_listen(&overlay->handshaker, LISTENER_LOCAL, listener, &overlay->key);
    hello_t hello = {.purpose = PURPOSE_TICKET, .from = -1, .to = -1};
    memcpy(hello.body, &newcomer->ticket.queue, sizeof(newcomer->ticket.queue));
    reply_t reply;
    status = ticket_connect(context, &newcomer->ticket, &hello, deadline_of(newcomer), &reply,
                            &newcomer->fd);
    if (status != TUTTI_OK)
        return status;
    socket_watch_peer(newcomer->fd, overlay->silence_limit);
    /* A machine is known by a hash of its addresses, which may have changed since the job began. */
    if (socket_is_local(newcomer->fd)) {
        sponsor_locality_t locality;
        memcpy(&locality, reply.body, sizeof(locality));
        overlay->own.kernel = locality.kernel;
        overlay->own.machine = locality.machine;
    }
    return TUTTI_OK;
}

static tutti_status_t enter_queue(newcomer_t *newcomer)
{
    context_t *context = newcomer->context;
    buffer_t terms = {0};
    newcomer->awaited = "for the job's settings";
    tutti_status_t status = receive_part(newcomer, &terms);
    if (status == TUTTI_OK)
        status = welcome_accept_terms(context, terms.data, terms.bytes);
    buffer_free(&terms);
    if (status != TUTTI_OK)
        return status;
    newcomer->awaited = "in the queue for the team to call tutti_team_grow";
    status = send_bytes(newcomer, &context->overlay->own, sizeof(process_info_t));
    if (status == TUTTI_OK)
        log_line(&context->settings.logger, TUTTI_LOG_INFO, "waiting %s", newcomer->awaited);
    return status;
}

static const welcome_t *welcome_of(const newcomer_t *newcomer)
{
    return (const welcome_t *)newcomer->parts[PART_WELCOME].data;
}

static admission_t admission_of(const newcomer_t *newcomer)
{
    const buffer_t *members = &newcomer->parts[PART_MEMBERS];
    return (admission_t){.parent = welcome_of(newcomer)->parent,
                         .attempt = welcome_of(newcomer)->attempt,
                         .size = (int)min_size(members->bytes / sizeof(int), MAX_RANKS),
                         .ranks = (const int *)members->data};
}

static bool is_well_formed(const newcomer_t *newcomer)
{
    const welcome_t *welcome = welcome_of(newcomer);
    if (newcomer->parts[PART_WELCOME].bytes != sizeof(*welcome))
        return false;
    admission_t admission = admission_of(newcomer);
    bool is_member = false;
    for (int i = 0; i < admission.size; i++) {
        if (admission.ranks[i] < 0)
            return false;
        is_member |= admission.ranks[i] == welcome->rank;
    }
    return is_member && welcome->founders > 0 && welcome->rank >= welcome->founders;
}

static tutti_status_t await_welcome(newcomer_t *newcomer)
{
    context_t *context = newcomer->context;
    for (int part = 0; part < WELCOME_PARTS; part++) {
        tutti_status_t status = receive_part(newcomer, &newcomer->parts[part]);
        if (status != TUTTI_OK)
            return status;
        /* Once the members count on it, its time in the queue no longer matters. */
        newcomer->began_at = context_clock(context);
        newcomer->warn_at = newcomer->began_at + WARNING_SECONDS;
        newcomer->awaited = "to enter the team that has admitted it";
    }
    if (!is_well_formed(newcomer))
        return refuse_malformed();
    const welcome_t *welcome = welcome_of(newcomer);
    context->job.rank = context->settings.logger.rank = welcome->rank;
    context->id = welcome->id;
    context->world_id = welcome->world_id;
    text_format(context->job_id, sizeof(context->job_id), "%.*s", (int)sizeof(welcome->job_id) - 1,
                welcome->job_id);
    context->overlay->key = admission_mask(&newcomer->ticket, welcome, welcome->masked_key);
    return TUTTI_OK;
}

tutti_status_t newcomer_begin(newcomer_t *newcomer, context_t *context, const ticket_t *ticket)
{
    double now = context_clock(context);
    *newcomer =
        (newcomer_t){context, *ticket, .fd = -1, .began_at = now, .warn_at = now + WARNING_SECONDS};
    context->job.rank = -1;
    /* Once this rank is admitted, a bad setting would fail the grown team. */
    tutti_status_t status = event_log_check(context);
    if (status != TUTTI_OK || (status = trace_check(context)) != TUTTI_OK ||
        (status = connect_to_sponsor(newcomer)) != TUTTI_OK ||
        (status = enter_queue(newcomer)) != TUTTI_OK)
        return status;
    return await_welcome(newcomer);
}

/* ---- From then on ---- */

static tutti_status_t start_monitor(const newcomer_t *newcomer)
{
    context_t *context = newcomer->context;
    const buffer_t *facts = &newcomer->parts[PART_FACTS];
    const buffer_t *description = &newcomer->parts[PART_DESCRIPTION];
    tutti_status_t status = peers_extend(context, context->job.rank + 1);
    if (status != TUTTI_OK ||
        (status = monitor_create(context, welcome_of(newcomer)->founders)) != TUTTI_OK)
        return status;
    lock_take(&context->watch);
    bool is_loaded = control_load(monitor_control(context), facts->data, facts->bytes);
    lock_release(&context->watch);
    if (!is_loaded)
        return refuse_malformed();
    status = welcome_adopt(context, description->data, description->bytes);
    if (status == TUTTI_OK)
        monitor_start(context);
    return status;
}

tutti_status_t newcomer_enter(newcomer_t *newcomer, tutti_team_t **team)
{
    char word = 0;
    tutti_status_t status = start_monitor(newcomer);
    if (status != TUTTI_OK || (status = send_bytes(newcomer, &word, 1)) != TUTTI_OK ||
        (status = receive(newcomer, &word, 1)) != TUTTI_OK)
        return status;
    socket_close(&newcomer->fd);
    admission_t admission = admission_of(newcomer);
    return grown_team_join(newcomer->context, &admission, newcomer->ticket.queue, team);
}

void newcomer_end(newcomer_t *newcomer)
{
    socket_close(&newcomer->fd);
    for (int part = 0; part < WELCOME_PARTS; part++)
        buffer_free(&newcomer->parts[part]);
}
