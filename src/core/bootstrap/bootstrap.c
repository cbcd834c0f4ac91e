/* The order of start-up's steps, and the building of the overlay. */
#include "core/bootstrap/bootstrap.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "core/bootstrap/callback.h"
#include "core/bootstrap/host_probe.h"
#include "core/bootstrap/meeting.h"
#include "core/bootstrap/rendezvous.h"
#include "core/bootstrap/tree.h"

/* A host that is silent for this long is lost. Shorter outages only delay the job. */
#define SILENCE_SECONDS 15.0

/* ---- Handshakes go to the step that they belong to ---- */

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    if (rendezvous_handles(hello->purpose))
        rendezvous_on_hello(arg, hello, reply);
}

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    if (rendezvous_handles(hello->purpose))
        rendezvous_on_accept(arg, hello, fd);
    else if (hello->purpose == PURPOSE_SHARE_MEMORY)
        host_probe_on_accept(arg, fd);
    else
        socket_close(&fd);
}

static void on_connect(void *arg, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd)
{
    (void)attempt;
    if (rendezvous_handles(hello->purpose))
        rendezvous_on_connect(arg, error, reply, fd);
    else
        host_probe_on_connect(arg, fd, error);
}

static void on_unreachable(void *arg, int rank, int error)
{
    bootstrap_t *boot = arg;
    error_write_system(error, "rank %d cannot connect to %s", boot->context->job.rank,
                       peer_name(boot->context, rank).text);
    bootstrap_note_failure(boot,
                           overlay_means_no_process(error) ? TUTTI_ERR_PEER_LOST : TUTTI_ERR_SYSTEM,
                           "%s", error_last());
}

/* ---- Building the overlay ---- */

/* The lower rank of a pair connects. */
static tutti_status_t connect_links(context_t *context)
{
    int rank = context->job.rank;
    int size = context->job.size;
    for (int step = 1; step < size; step *= 2)
        for (int side = -1; side <= 1; side += 2) {
            int peer = (rank + side * step + size) % size;
            if (peer > rank && !overlay_connect(context->overlay, peer))
                return error_no_memory();
        }
    return TUTTI_OK;
}

static tutti_status_t await_link(bootstrap_t *boot, int rank)
{
    while (!overlay_link(boot->context->overlay, rank)) {
        tutti_status_t status = tree_wait(boot, boot->deadline);
        if (status != TUTTI_OK)
            return bootstrap_blame(boot, status, rank);
    }
    return TUTTI_OK;
}

static tutti_status_t await_links(bootstrap_t *boot)
{
    const tutti_job_t *job = &boot->context->job;
    for (int step = 1; step < job->size; step *= 2)
        for (int side = 1; side >= -1; side -= 2) {
            tutti_status_t status =
                await_link(boot, (job->rank + side * step + job->size) % job->size);
            if (status != TUTTI_OK)
                return status;
        }
    return TUTTI_OK;
}

/* ---- The two ways to start ---- */

tutti_status_t bootstrap_prepare_overlay(context_t *context, int *listener)
{
    overlay_t *overlay = context->overlay;
    double timeout = context->settings.values[SETTING_TIMEOUT].number;
    overlay->silence_limit = min_double(SILENCE_SECONDS, max_double(timeout / 2, 1));
    tutti_status_t status =
        process_info_init(&overlay->own, &overlay->interfaces, &context->settings);
    if (status != TUTTI_OK)
        return status;
    endpoint_t local = process_info_local_endpoint(&overlay->own);
    *listener = socket_listen(&local);
    return *listener < 0 ? error_system(errno, "cannot open a local socket") : TUTTI_OK;
}

static tutti_status_t prepare(bootstrap_t *boot)
{
    const char *key = setting_text(&boot->context->settings, SETTING_JOB_KEY);
    boot->root_key = hmac_sha256(key, strlen(key), "job key", 7);
    if (!random_bytes(&boot->nonce, sizeof(boot->nonce)))
        return error_system(errno, "cannot get random bytes");
    return bootstrap_prepare_overlay(boot->context, &boot->listeners[LISTENER_LOCAL]);
}

static tutti_status_t start_by_callback(bootstrap_t *boot, const tutti_options_t *options,
                                        tutti_status_t so_far)
{
    boot->context->settings.logger.rank = options->rank;
    tutti_status_t status = so_far == TUTTI_OK ? prepare(boot) : so_far;
    process_info_t root;
    status = callback_find_root(boot, options, status, &root);
    boot->warn_at = clock_seconds() + WARNING_SECONDS; /* all ranks have started, so none is late */
    return status == TUTTI_OK ? rendezvous_run(boot, &root) : status;
}

static tutti_status_t read_rank_and_size(context_t *context)
{
    const settings_t *settings = &context->settings;
    tutti_job_t *job = &context->job;
    bool has_rank = *setting_text(settings, SETTING_RANK);
    bool has_size = *setting_text(settings, SETTING_SIZE);
    bool has_root = *setting_text(settings, SETTING_ROOT);
    job->rank = context->settings.logger.rank = setting_int(settings, SETTING_RANK);
    job->size = has_size ? setting_int(settings, SETTING_SIZE) : 1;
    const char *missing = NULL;
    if (!has_rank && (has_size || has_root))
        missing = "RANK";
    else if (has_rank && !has_size)
        missing = "SIZE";
    else if (job->size > 1 && !has_root)
        missing = "ROOT";
    if (missing)
        return error_set(
            TUTTI_ERR_CONFIG,
            "TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT go together, but TUTTI_%s is not set", missing);
    if (job->rank >= job->size)
        return error_set(TUTTI_ERR_CONFIG, "TUTTI_RANK=%d is not below TUTTI_SIZE=%d", job->rank,
                         job->size);
    return TUTTI_OK;
}

static tutti_status_t start_at_root(bootstrap_t *boot)
{
    context_t *context = boot->context;
    tutti_status_t status =
        *setting_text(&context->settings, SETTING_TICKET)
            ? meeting_attach(boot)
            : launcher_read(&boot->launcher, &context->settings, boot->deadline);
    if (status == TUTTI_OK)
        status = read_rank_and_size(context);
    if (status == TUTTI_OK)
        status = prepare(boot);
    return status == TUTTI_OK ? rendezvous_run(boot, NULL) : status;
}

tutti_status_t bootstrap_begin(bootstrap_t *boot, context_t *context,
                               const tutti_options_t *options, tutti_status_t so_far)
{
    ASSERT(context->overlay && !context->monitor);
    *boot = (bootstrap_t){.context = context, .listeners = {-1, -1}};
    context->overlay->owner = (handshake_handler_t){boot, on_hello, on_accept, on_connect};
    context->overlay->on_unreachable = on_unreachable;
    context->job.rank = options->rank;
    context->job.size = options->size;
    tutti_status_t status = so_far;
    boot->deadline = clock_seconds() + context->settings.values[SETTING_TIMEOUT].number;
    boot->warn_at = boot->deadline == INFINITY ? clock_seconds() + WARNING_SECONDS : INFINITY;
    if (options->allgather)
        status = start_by_callback(boot, options, status);
    else if (status == TUTTI_OK)
        status = start_at_root(boot);
    if (status == TUTTI_OK)
        status = connect_links(context);
    return status == TUTTI_OK ? await_links(boot) : status;
}

void bootstrap_end(bootstrap_t *boot, tutti_status_t status)
{
    bootstrap_send_outcome(boot, status);
    tree_destroy(boot, status);
    socket_close(&boot->listeners[LISTENER_LOCAL]);
    socket_close(&boot->listeners[LISTENER_NETWORK]);
    boot->context->overlay->owner = (handshake_handler_t){0};
}
