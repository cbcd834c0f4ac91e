#include "core/bootstrap/exchange.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

typedef struct {
    int32_t status;
    char text[HANDSHAKE_BODY_BYTES];
} failure_t;

void bootstrap_start_accepting(bootstrap_t *boot)
{
    overlay_t *overlay = boot->context->overlay;
    overlay->key =
        hmac_sha256(&boot->root_key, sizeof(boot->root_key), &boot->nonce, sizeof(boot->nonce));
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
    vsnprintf(boot->failure_text, sizeof(boot->failure_text), format, arguments);
    va_end(arguments);
}

void bootstrap_send_outcome(const bootstrap_t *boot, tutti_status_t status)
{
    const context_t *context = boot->context;
    failure_t failure = {.status = boot->failure ? boot->failure : status};
    if (boot->failure)
        text_format(failure.text, sizeof(failure.text), "%s", boot->failure_text);
    else if (status != TUTTI_OK)
        text_format(failure.text, sizeof(failure.text), "%s failed: %s",
                    peer_name(context, context->job.rank).text, tutti_last_error());
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link)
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
        const failure_t *failure = (const failure_t *)(frame + 1);
        if (frame->type == FRAME_READY)
            return false;
        if (frame->type == FRAME_FAILED && frame->bytes == sizeof(*failure))
            bootstrap_note_failure(boot, failure->status, "%.*s", HANDSHAKE_BODY_BYTES - 1,
                                   failure->text);
    }
    return link->error != 0;
}

/* ---- Waiting ---- */

tutti_status_t bootstrap_wait(bootstrap_t *boot, double until)
{
    const context_t *context = boot->context;
    const link_t *lost = NULL;
    const link_t *choked = NULL;
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link) {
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
    if (boot->failure)
        return error_set(boot->failure, "%s", boot->failure_text);
    if (clock_seconds() >= boot->deadline)
        return error_set(TUTTI_ERR_TIMEOUT, "start-up timed out (TUTTI_TIMEOUT=%s)",
                         setting_text(&context->settings, SETTING_TIMEOUT));
    overlay_poll(context->overlay, NULL, 0, min_double(until, boot->deadline), NULL);
    return TUTTI_OK;
}

tutti_status_t bootstrap_blame(const bootstrap_t *boot, tutti_status_t status, int rank)
{
    if (status == TUTTI_ERR_TIMEOUT && !boot->failure)
        error_write("%s while waiting for %s", tutti_last_error(),
                    peer_name(boot->context, rank).text);
    return status;
}

tutti_status_t bootstrap_try_receive(bootstrap_t *boot, int rank, void *data, size_t bytes)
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
        tutti_status_t status = bootstrap_try_receive(boot, rank, data, bytes);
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

tutti_status_t bootstrap_allgather_padded(bootstrap_t *boot, const void *mine, size_t bytes,
                                          char **all, size_t *stride)
{
    size_t size = (size_t)boot->context->job.size;
    *all = NULL;
    *stride = 8;
    size_t *lengths = calloc(size, sizeof(*lengths));
    if (!lengths)
        return error_no_memory();
    tutti_status_t status = bootstrap_allgather(boot, &bytes, lengths, sizeof(bytes));
    for (size_t rank = 0; rank < size; rank++)
        *stride = max_size(*stride, round_up(lengths[rank] + 1, 8));
    free(lengths);
    if (status != TUTTI_OK)
        return status;
    *all = calloc(size, *stride);
    if (!*all)
        return error_no_memory();
    char *own = *all + (size_t)boot->context->job.rank * *stride;
    if (bytes)
        memcpy(own, mine, bytes);
    return bootstrap_allgather(boot, own, *all, *stride);
}
