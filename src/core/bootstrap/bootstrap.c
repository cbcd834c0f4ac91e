#include "core/bootstrap/bootstrap.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

/* A host that is silent for this long is lost. Shorter outages only delay the job. */
#define SILENCE_SECONDS 15.0

typedef struct {
    int32_t status;
    char text[HANDSHAKE_BODY_BYTES];
} failure_t;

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

/* ---- The handshake ---- */

static void judge(void *arg, const hello_t *hello, reply_t *reply)
{
    bootstrap_t *boot = arg;
    if (boot->rendezvous && boot->overlay->rank == 0)
        rendezvous_judge(boot, hello, reply);
    if (hello->purpose == PURPOSE_FAILED)
        bootstrap_note_failure(boot, hello->status, "%.*s", HANDSHAKE_BODY_BYTES - 1, hello->body);
}

static void entered(void *arg, const hello_t *hello, int fd)
{
    if (hello->purpose == PURPOSE_SHARE_MEMORY)
        host_probe_connected(arg, hello->from, fd);
    else
        socket_close(&fd);
}

static void answered(void *arg, const hello_t *hello, int attempt, int error, const reply_t *reply,
                     int fd)
{
    bootstrap_t *boot = arg;
    (void)attempt;
    if (hello->purpose == PURPOSE_SHARE_MEMORY) {
        host_probe_connected(boot, hello->to, fd);
        return;
    }
    socket_close(&fd);
    if (boot->rendezvous)
        rendezvous_answered(boot, hello, error, reply);
}

static void unreachable(void *arg, int rank, int error)
{
    bootstrap_t *boot = arg;
    error_write_system(error, "rank %d cannot connect to %s", boot->overlay->rank,
                       overlay_name(boot->overlay, rank).text);
    bool gone = error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
    bootstrap_note_failure(boot, gone ? TUTTI_ERR_PEER_LOST : TUTTI_ERR_SYSTEM, "%s",
                           tutti_last_error());
}

void bootstrap_start_accepting(bootstrap_t *boot)
{
    overlay_t *overlay = boot->overlay;
    overlay->key =
        hmac_sha256(&boot->root_key, sizeof(boot->root_key), &boot->nonce, sizeof(boot->nonce));
    for (int i = LISTENER_LOCAL; i <= LISTENER_NETWORK; i++) {
        handshake_listen(&overlay->handshaker, i, boot->listeners[i], &overlay->key);
        boot->listeners[i] = -1;
    }
}

/* ---- Waiting ---- */

/* Returns whether the link has ended too early. */
static bool read_failure(bootstrap_t *boot, const link_t *link)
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

tutti_status_t bootstrap_wait(bootstrap_t *boot, double until)
{
    overlay_t *overlay = boot->overlay;
    int lost = -1;
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        if (read_failure(boot, link))
            lost = link->peer;
    if (lost >= 0)
        bootstrap_note_failure(boot, TUTTI_ERR_PEER_LOST, "%s was lost during start-up",
                               overlay_name(overlay, lost).text);
    if (boot->failure)
        return error_set(boot->failure, "%s", boot->failure_text);
    if (clock_seconds() >= boot->deadline)
        return error_set(TUTTI_ERR_TIMEOUT, "start-up timed out (TUTTI_TIMEOUT=%s)",
                         setting_text(boot->settings, SETTING_TIMEOUT));
    overlay_poll(overlay, NULL, 0, min_double(until, boot->deadline), NULL);
    return TUTTI_OK;
}

static tutti_status_t wait_for(bootstrap_t *boot, int rank)
{
    tutti_status_t status =
        boot->overlay->infos ? bootstrap_wait(boot, boot->deadline) : rendezvous_wait(boot);
    if (status == TUTTI_ERR_TIMEOUT && !boot->failure)
        error_write("%s while waiting for %s", tutti_last_error(),
                    overlay_name(boot->overlay, rank).text);
    return status;
}

static tutti_status_t receive_data(bootstrap_t *boot, int rank, void *data, size_t bytes)
{
    for (;;) {
        link_t *link = overlay_link(boot->overlay, rank);
        const frame_t *frame = link ? overlay_peek(link, NULL) : NULL;
        if (frame && frame->type == FRAME_DATA) {
            if (frame->bytes != bytes)
                return error_set(
                    TUTTI_ERR_CONFIG,
                    "%s is out of step in start-up; all ranks must run the same version of Tutti",
                    overlay_name(boot->overlay, rank).text);
            memcpy(data, frame + 1, bytes);
            overlay_take(link, frame);
            return TUTTI_OK;
        }
        tutti_status_t status = wait_for(boot, rank);
        if (status != TUTTI_OK)
            return status;
    }
}

/* Bruck's algorithm: a rank holds the parts from its own on, and doubles them in each round. */
tutti_status_t bootstrap_allgather(bootstrap_t *boot, const void *mine, void *all, size_t bytes)
{
    const overlay_t *overlay = boot->overlay;
    size_t size = (size_t)overlay->size;
    size_t rank = (size_t)overlay->rank;
    char *held = malloc(size * bytes + 1);
    if (!held)
        return error_no_memory();
    memcpy(held, mine, bytes);
    tutti_status_t status = TUTTI_OK;
    for (size_t count = 1; count < size && status == TUTTI_OK; count *= 2) {
        size_t progressed = min_size(count, size - count) * bytes;
        overlay_send(overlay_link(overlay, (int)((rank + size - count) % size)), FRAME_DATA, held,
                     progressed, NULL, 0);
        status = receive_data(boot, (int)((rank + count) % size), held + count * bytes, progressed);
    }
    if (status == TUTTI_OK) {
        memcpy((char *)all + rank * bytes, held, (size - rank) * bytes);
        memcpy(all, held + (size - rank) * bytes, rank * bytes);
    }
    free(held);
    return status;
}

tutti_status_t bootstrap_allgather_padded(bootstrap_t *boot, const void *mine, size_t bytes,
                                          char **all, size_t *stride)
{
    size_t size = (size_t)boot->overlay->size;
    size_t *lengths = calloc(size, sizeof(*lengths));
    *all = NULL;
    *stride = 8;
    tutti_status_t status =
        lengths ? bootstrap_allgather(boot, &bytes, lengths, sizeof(bytes)) : error_no_memory();
    for (size_t rank = 0; status == TUTTI_OK && rank < size; rank++)
        *stride = max_size(*stride, round_up(lengths[rank] + 1, 8));
    free(lengths);
    if (status == TUTTI_OK && !(*all = calloc(size, *stride)))
        status = error_no_memory();
    if (status != TUTTI_OK)
        return status;
    char *own = *all + (size_t)boot->overlay->rank * *stride;
    if (bytes)
        memcpy(own, mine, bytes);
    return bootstrap_allgather(boot, own, *all, *stride);
}

/* ---- Linking up ---- */

static int highest_bit(int number)
{
    return 1 << (31 - __builtin_clz((unsigned)number));
}

static tutti_status_t receive_infos(bootstrap_t *boot)
{
    overlay_t *overlay = boot->overlay;
    process_info_t *infos = calloc((size_t)overlay->size, sizeof(*infos));
    tutti_status_t status = infos ? receive_data(boot, overlay->rank - highest_bit(overlay->rank),
                                                 infos, (size_t)overlay->size * sizeof(*infos))
                                  : error_no_memory();
    if (status == TUTTI_OK)
        overlay->infos = infos;
    else
        free(infos);
    return status;
}

static tutti_status_t await_link(bootstrap_t *boot, int rank)
{
    tutti_status_t status = TUTTI_OK;
    while (status == TUTTI_OK && !overlay_link(boot->overlay, rank))
        status = wait_for(boot, rank);
    return status;
}

/* The lower rank of a pair connects. The process infos come down a binomial tree along the same
 * links. */
static tutti_status_t link_up(bootstrap_t *boot, bool pass_infos_on)
{
    overlay_t *overlay = boot->overlay;
    int rank = overlay->rank;
    int size = overlay->size;
    for (int step = 1; step < size; step *= 2)
        for (int side = -1; side <= 1; side += 2) {
            int peer = (rank + side * step + size) % size;
            if (peer > rank && !overlay_connect(overlay, peer))
                return error_no_memory();
        }
    tutti_status_t status = TUTTI_OK;
    for (int step = highest_bit(size); pass_infos_on && status == TUTTI_OK && step > rank;
         step /= 2)
        if (rank + step < size && (status = await_link(boot, rank + step)) == TUTTI_OK)
            overlay_send(overlay_link(overlay, rank + step), FRAME_DATA, overlay->infos,
                         (size_t)size * sizeof(process_info_t), NULL, 0);
    for (int step = 1; status == TUTTI_OK && step < size; step *= 2)
        if ((status = await_link(boot, (rank + step) % size)) == TUTTI_OK)
            status = await_link(boot, (rank - step + size) % size);
    return status;
}

static tutti_status_t prepare(bootstrap_t *boot)
{
    overlay_t *overlay = boot->overlay;
    const char *key = setting_text(boot->settings, SETTING_JOB_KEY);
    double timeout = boot->settings->values[SETTING_TIMEOUT].number;
    boot->root_key = hmac_sha256(key, strlen(key), "job key", 7);

    overlay->silence_limit = min_double(SILENCE_SECONDS, max_double(timeout / 2, 1));
    tutti_status_t status = process_info_init(&overlay->own, &overlay->interfaces, boot->settings);
    if (status != TUTTI_OK)
        return status;
    endpoint_t local = process_info_local_endpoint(&overlay->own);
    if (!random_bytes(&boot->nonce, sizeof(boot->nonce)) ||
        (boot->listeners[LISTENER_LOCAL] = socket_listen(&local)) < 0)
        return error_system(errno, "cannot open a local socket");
    return TUTTI_OK;
}

static tutti_status_t read_rank_and_size(const settings_t *settings, overlay_t *overlay)
{
    bool has_rank = *setting_text(settings, SETTING_RANK);
    bool has_size = *setting_text(settings, SETTING_SIZE);
    bool has_root = *setting_text(settings, SETTING_ROOT);
    overlay->rank = setting_int(settings, SETTING_RANK);
    overlay->size = has_size ? setting_int(settings, SETTING_SIZE) : 1;
    if (has_rank != has_size || (has_root && !has_size) || (overlay->size > 1 && !has_root))
        return error_set(
            TUTTI_ERR_CONFIG,
            "TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT go together, but TUTTI_%s is not set",
            !has_rank  ? "RANK"
            : has_size ? "ROOT"
                       : "SIZE");
    if (overlay->rank >= overlay->size)
        return error_set(TUTTI_ERR_CONFIG, "TUTTI_RANK=%d is not below TUTTI_SIZE=%d",
                         overlay->rank, overlay->size);
    return TUTTI_OK;
}

tutti_status_t bootstrap_begin(bootstrap_t *boot, overlay_t *overlay, settings_t *settings,
                               const tutti_options_t *options)
{
    *boot = (bootstrap_t){overlay, settings, .listeners = {-1, -1}};
    overlay->owner = (handshake_handler_t){boot, judge, entered, answered};
    overlay->unreachable = unreachable;
    overlay->rank = options->rank;
    overlay->size = options->size;
    tutti_status_t status = settings_load(settings, options->settings);
    boot->deadline = clock_seconds() + settings->values[SETTING_TIMEOUT].number;
    if (status == TUTTI_OK && !options->allgather)
        status = launcher_read(&boot->launcher, settings, boot->deadline);
    if (status == TUTTI_OK && !options->allgather)
        status = read_rank_and_size(settings, overlay);
    settings->logger.rank = overlay->rank;
    if (status == TUTTI_OK)
        status = prepare(boot);
    if (options->allgather) {
        status = callback_meet(boot, options, status);
        return status == TUTTI_OK ? link_up(boot, false) : status;
    }
    if (status == TUTTI_OK)
        status = rendezvous_run(boot);
    if (status == TUTTI_OK && overlay->rank > 0)
        status = receive_infos(boot);
    if (status == TUTTI_OK)
        status = link_up(boot, true);
    /* Once this is through, all have their process infos and nobody asks for rank 0 again. */
    char nothing[1] = {0};
    if (status == TUTTI_OK)
        status = bootstrap_allgather(boot, nothing, nothing, 0);
    rendezvous_end(boot);
    return status;
}

void bootstrap_end(bootstrap_t *boot, tutti_status_t status)
{
    overlay_t *overlay = boot->overlay;
    failure_t failure = {boot->failure ? boot->failure : status, {0}};
    if (boot->failure)
        text_format(failure.text, sizeof(failure.text), "%s", boot->failure_text);
    else if (status != TUTTI_OK)
        text_format(failure.text, sizeof(failure.text), "%s failed: %s",
                    overlay_name(overlay, overlay->rank).text, tutti_last_error());
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        overlay_send(link, status == TUTTI_OK ? FRAME_READY : FRAME_FAILED, &failure,
                     status == TUTTI_OK ? 0 : sizeof(failure), NULL, 0);
    socket_close(&boot->listeners[LISTENER_LOCAL]);
    socket_close(&boot->listeners[LISTENER_NETWORK]);
    overlay->owner = (handshake_handler_t){0};
}
