#include "core/bootstrap/exchange.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/context/clock.h"
#include "utils/text.h"

void bootstrap_derive_key(bootstrap_t *boot)
{
    boot->context->overlay->key =
        hmac_sha256(&boot->root_key, sizeof(boot->root_key), &boot->nonce, sizeof(boot->nonce));
}

void bootstrap_close_listeners(bootstrap_t *boot)
{
    socket_close(&boot->listeners[LISTENER_LOCAL]);
    socket_close(&boot->listeners[LISTENER_NETWORK]);
}

void bootstrap_start_accepting(bootstrap_t *boot)
{
    overlay_t *overlay = boot->context->overlay;
    for (int i = LISTENER_LOCAL; i <= LISTENER_NETWORK; i++) {
        handshake_listen(&overlay->handshaker, i, boot->listeners[i], &overlay->key);
        boot->listeners[i] = -1;
    }
}

/* ---- Failures ---- */

void bootstrap_note_failure(bootstrap_t *boot, tutti_status_t status, const char *format, ...)
{
    if (boot->failure)
        return;
    boot->failure = status < 0 && status >= TUTTI_ERR_ABORTED ? status : TUTTI_ERR_ABORTED;
    va_list arguments;
    va_start(arguments, format);
    text_vformat(boot->failure_text, sizeof(boot->failure_text), format, arguments);
    va_end(arguments);
}

bootstrap_failure_t bootstrap_describe_failure(const bootstrap_t *boot, tutti_status_t status)
{
    const context_t *context = boot->context;
    bootstrap_failure_t failure = {.status = boot->failure ? boot->failure : status};
    if (boot->failure)
        text_format(failure.text, sizeof(failure.text), "%s", boot->failure_text);
    else if (status != TUTTI_OK)
        text_format(failure.text, sizeof(failure.text), "%s" RANK_FAILED "%s",
                    peer_name(context, context->job.rank).text, error_last());
    return failure;
}

bool bootstrap_is_failure_of_rank(const char *text)
{
    return strstr(text, RANK_FAILED);
}

tutti_status_t bootstrap_check(const bootstrap_t *boot)
{
    return boot->failure ? error_set(boot->failure, "%s", boot->failure_text) : TUTTI_OK;
}

void bootstrap_send_outcome(const bootstrap_t *boot, tutti_status_t status)
{
    bootstrap_failure_t failure = bootstrap_describe_failure(boot, status);
    LIST_FOR_EACH (link, &boot->context->overlay->links, link_t, link)
        if (status == TUTTI_OK)
            overlay_send(link, FRAME_READY, NULL, 0, NULL, 0);
        else
            overlay_send(link, FRAME_FAILED, &failure, sizeof(failure), NULL, 0);
}

/* Notes a FRAME_FAILED among the unread frames. Returns whether the link has ended too early. */
static bool read_outcome(bootstrap_t *boot, const link_t *link)
{
    for (const frame_t *frame = overlay_peek(link, NULL); frame;
         frame = overlay_peek(link, frame)) {
        const bootstrap_failure_t *failure = (const bootstrap_failure_t *)(frame + 1);
        if (frame->type == FRAME_READY)
            return false;
        if (frame->type == FRAME_FAILED && frame->bytes == sizeof(*failure))
            bootstrap_note_failure(boot, failure->status, "%.*s", HANDSHAKE_BODY_BYTES - 1,
                                   failure->text);
    }
    return link->error != 0;
}

/* ---- Waiting ---- */

bool bootstrap_should_warn(bootstrap_t *boot)
{
    if (clock_seconds() < boot->warn_at)
        return false;
    boot->warn_at = INFINITY;
    return true;
}

/* A job that is suspended while it waits goes on: its deadline moves by as much. */
static void poll_through_pauses(bootstrap_t *boot, struct pollfd *polls, int count, double until)
{
    context_t *context = boot->context;
    context_clock(context);
    double paused = context_clock_to_monotonic(context, 0);
    overlay_poll(context->overlay, polls, count,
                 min_double(until, clock_seconds() + CLOCK_READ_SECONDS), NULL);
    context_clock(context);
    boot->deadline += context_clock_to_monotonic(context, 0) - paused;
}

tutti_status_t bootstrap_poll(bootstrap_t *boot, struct pollfd *polls, int count, double until)
{
    const context_t *context = boot->context;
    const link_t *lost = NULL;
    const link_t *choked = NULL;
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link) {
        if (link->origin != LINK_FROM_START_UP)
            continue; /* a rank that is through has opened it for its monitor, and may close it */
        if (read_outcome(boot, link))
            lost = link;
        if (overlay_drops_large_packets(context->overlay, link))
            choked = link;
        double judged_at = link->made_at + context->overlay->silence_limit;
        if (link->is_jumbo && !link->has_heard && clock_seconds() < judged_at)
            until = min_double(until, judged_at);
    }
    if (choked)
        bootstrap_note_failure(
            boot, TUTTI_ERR_SYSTEM,
            "rank %d and %s could connect, but a packet of full size did not get "
            "through: the MTU of their interfaces is probably larger than that of "
            "a switch between them; test it with `ping -M do -s 8000`",
            context->job.rank, peer_name(context, choked->peer).text);
    else if (lost)
        bootstrap_note_failure(
            boot, TUTTI_ERR_PEER_LOST, "%s was lost during start-up%s",
            peer_name(context, lost->peer).text,
            lost->is_jumbo && lost->error == ETIMEDOUT
                ? "; if its host is up, check that every switch on the way takes this MTU"
                : "");
    int error = handshake_accept_failure(&context->overlay->handshaker);
    if (error && !boot->failure) {
        error_write_system(error,
                           "rank %d" RANK_FAILED "it cannot accept the other ranks' connections",
                           context->job.rank);
        bootstrap_note_failure(boot, TUTTI_ERR_SYSTEM, "%s", error_last());
    }
    if (boot->failure)
        return bootstrap_check(boot);
    if (clock_seconds() >= boot->deadline)
        return error_set(TUTTI_ERR_TIMEOUT, "start-up timed out (TUTTI_TIMEOUT=%s)",
                         setting_text(&context->settings, SETTING_TIMEOUT));
    if (bootstrap_should_warn(boot))
        log_line(&context->settings.logger, TUTTI_LOG_WARN,
                 "start-up is still waiting for other ranks; rank 0, if it runs, says for which");
    poll_through_pauses(boot, polls, count, min_double(until, boot->deadline));
    return TUTTI_OK;
}

tutti_status_t bootstrap_wait(bootstrap_t *boot, double until)
{
    return bootstrap_poll(boot, NULL, 0, until);
}

tutti_status_t bootstrap_blame(const bootstrap_t *boot, tutti_status_t status, int rank)
{
    if (status == TUTTI_ERR_TIMEOUT && !boot->failure)
        error_write("%s while waiting for %s", error_last(), peer_name(boot->context, rank).text);
    return status;
}

/* Takes a rank's next FRAME_DATA, or returns TUTTI_IN_PROGRESS. */
static tutti_status_t try_receive(bootstrap_t *boot, int rank, void *data, size_t bytes)
{
    link_t *link = overlay_link(boot->context->overlay, rank);
    const frame_t *frame = link ? overlay_peek(link, NULL) : NULL;
    if (frame && frame->type == FRAME_PADDING) {
        overlay_take(link, frame);
        frame = overlay_peek(link, NULL);
    }
    if (!frame || frame->type != FRAME_DATA)
        return TUTTI_IN_PROGRESS;
    if (frame->bytes != bytes)
        return error_set(
            TUTTI_ERR_CONFIG,
            "%s is out of step in start-up; all ranks must run the same version of Tutti",
            peer_name(boot->context, rank).text);
    memcpy(data, frame + 1, bytes);
    overlay_take(link, frame);
    return TUTTI_OK;
}

static tutti_status_t receive(bootstrap_t *boot, int rank, void *data, size_t bytes)
{
    for (;;) {
        tutti_status_t status = try_receive(boot, rank, data, bytes);
        if (status != TUTTI_IN_PROGRESS)
            return status;
        status = bootstrap_wait(boot, boot->deadline);
        if (status != TUTTI_OK)
            return bootstrap_blame(boot, status, rank);
    }
}

/* ---- Collectives ---- */

/* Down a binomial tree. */
tutti_status_t bootstrap_broadcast(bootstrap_t *boot, void *data, size_t bytes)
{
    const context_t *context = boot->context;
    int rank = context->job.rank;
    int step = 1;
    while (step <= rank)
        step *= 2;
    tutti_status_t status = rank > 0 ? receive(boot, rank - step / 2, data, bytes) : TUTTI_OK;
    for (; status == TUTTI_OK && rank + step < context->job.size; step *= 2)
        overlay_send(overlay_link(context->overlay, rank + step), FRAME_DATA, data, bytes, NULL, 0);
    return status;
}

/* In each round a rank receives from twice as far away. Counting a rank twice does not change a
 * maximum. */
tutti_status_t bootstrap_maxima(bootstrap_t *boot, uint64_t *numbers, int count)
{
    ASSERT(count <= MAX_MAXIMA);
    const context_t *context = boot->context;
    int rank = context->job.rank;
    int size = context->job.size;
    size_t bytes = (size_t)count * sizeof(*numbers);
    for (int step = 1; step < size; step *= 2) {
        overlay_send(overlay_link(context->overlay, (rank + size - step) % size), FRAME_DATA,
                     numbers, bytes, NULL, 0);
        uint64_t theirs[MAX_MAXIMA];
        tutti_status_t status = receive(boot, (rank + step) % size, theirs, bytes);
        if (status != TUTTI_OK)
            return status;
        for (int i = 0; i < count; i++)
            numbers[i] = theirs[i] > numbers[i] ? theirs[i] : numbers[i];
    }
    return TUTTI_OK;
}

tutti_status_t bootstrap_compare(bootstrap_t *boot, uint64_t value, bool *is_same)
{
    uint64_t bounds[] = {value, ~value};
    tutti_status_t status = bootstrap_maxima(boot, bounds, COUNT_OF(bounds));
    *is_same = bounds[0] == ~bounds[1];
    return status;
}

/* Bruck's algorithm: a rank holds the parts from its own on, and doubles them in each round. */
tutti_status_t bootstrap_allgather(bootstrap_t *boot, const void *mine, void *all, size_t bytes)
{
    const context_t *context = boot->context;
    size_t size = (size_t)context->job.size;
    size_t rank = (size_t)context->job.rank;
    char *held = malloc(size * bytes + 1);
    if (!held)
        return error_no_memory();
    memcpy(held, mine, bytes);
    for (size_t count = 1; count < size; count *= 2) {
        size_t round_bytes = min_size(count, size - count) * bytes;
        link_t *link = overlay_link(context->overlay, (int)((rank + size - count) % size));
        ASSERT(link && link->is_new);
        overlay_send(link, FRAME_DATA, held, round_bytes, NULL, 0);
        tutti_status_t status =
            receive(boot, (int)((rank + count) % size), held + count * bytes, round_bytes);
        if (status != TUTTI_OK) {
            free(held);
            return status;
        }
    }
    memcpy((char *)all + rank * bytes, held, (size - rank) * bytes);
    memcpy(all, held + (size - rank) * bytes, rank * bytes);
    free(held);
    return TUTTI_OK;
}
