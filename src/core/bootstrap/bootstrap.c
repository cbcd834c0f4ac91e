/* The order of start-up's steps, and the building of the overlay. */
#include "core/bootstrap/bootstrap.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/callback.h"
#include "core/bootstrap/host_probe.h"
#include "core/bootstrap/rendezvous.h"

/* A host that is silent for this long is lost. Shorter outages only delay the job. */
#define SILENCE_SECONDS 15.0

/* ---- Handshakes go to the step that they belong to ---- */

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    bootstrap_t *boot = arg;
    if (boot->rendezvous && boot->context->job.rank == 0)
        rendezvous_on_hello(boot, hello, reply);
    if (hello->purpose == PURPOSE_FAILED)
        bootstrap_note_failure(boot, hello->status, "%.*s", HANDSHAKE_BODY_BYTES - 1, hello->body);
}

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    if (hello->purpose == PURPOSE_JOIN)
        rendezvous_on_accept(arg, fd);
    if (hello->purpose == PURPOSE_SHARE_MEMORY)
        host_probe_on_accept(arg, fd);
    else
        socket_close(&fd);
}

static void on_connect(void *arg, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd)
{
    bootstrap_t *boot = arg;
    (void)attempt;
    if (hello->purpose == PURPOSE_PROBE_HOST || hello->purpose == PURPOSE_SHARE_MEMORY) {
        host_probe_on_connect(boot, fd, error);
        return;
    }
    socket_close(&fd);
    if (boot->rendezvous)
        rendezvous_on_connect(boot, hello, error, reply);
}

static void on_unreachable(void *arg, int rank, int error)
{
    bootstrap_t *boot = arg;
    error_write_system(error, "rank %d cannot connect to %s", boot->context->job.rank,
                       peer_name(boot->context, rank).text);
    bootstrap_note_failure(boot,
                           overlay_means_no_process(error) ? TUTTI_ERR_PEER_LOST : TUTTI_ERR_SYSTEM,
                           "%s", tutti_last_error());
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
        tutti_status_t status = bootstrap_wait(boot, boot->deadline);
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

/* ---- After a rendezvous, the process infos come down a binomial tree of those links ---- */

static int highest_bit(int number)
{
    return 1 << (31 - __builtin_clz((unsigned)number));
}

static tutti_status_t receive_infos(bootstrap_t *boot, process_info_t *infos)
{
    const tutti_job_t *job = &boot->context->job;
    int parent = job->rank - highest_bit(job->rank);
    for (;;) {
        tutti_status_t status =
            bootstrap_try_receive(boot, parent, infos, (size_t)job->size * sizeof(*infos));
        if (status != TUTTI_IN_PROGRESS)
            return status;
        status = rendezvous_wait(boot);
        if (status != TUTTI_OK)
            return bootstrap_blame(boot, status, parent);
    }
}

static tutti_status_t forward_infos(bootstrap_t *boot, const process_info_t *infos)
{
    const tutti_job_t *job = &boot->context->job;
    for (int step = highest_bit(job->size); step > job->rank; step /= 2) {
        int child = job->rank + step;
        if (child >= job->size)
            continue;
        tutti_status_t status = await_link(boot, child);
        if (status != TUTTI_OK)
            return status;
        overlay_send(overlay_link(boot->context->overlay, child), FRAME_DATA, infos,
                     (size_t)job->size * sizeof(*infos), NULL, 0);
    }
    return TUTTI_OK;
}

/* ---- The two ways to start ---- */

static tutti_status_t prepare(bootstrap_t *boot)
{
    const settings_t *settings = &boot->context->settings;
    overlay_t *overlay = boot->context->overlay;
    const char *key = setting_text(settings, SETTING_JOB_KEY);
    double timeout = settings->values[SETTING_TIMEOUT].number;
    boot->root_key = hmac_sha256(key, strlen(key), "job key", 7);
    overlay->silence_limit = min_double(SILENCE_SECONDS, max_double(timeout / 2, 1));
    tutti_status_t status = process_info_init(&overlay->own, &overlay->interfaces, settings);
    if (status != TUTTI_OK)
        return status;
    if (!random_bytes(&boot->nonce, sizeof(boot->nonce)))
        return error_system(errno, "cannot get random bytes");
    endpoint_t local = process_info_local_endpoint(&overlay->own);
    boot->listeners[LISTENER_LOCAL] = socket_listen(&local);
    if (boot->listeners[LISTENER_LOCAL] < 0)
        return error_system(errno, "cannot open a local socket");
    return TUTTI_OK;
}

static tutti_status_t start_by_callback(bootstrap_t *boot, const tutti_options_t *options,
                                        tutti_status_t so_far)
{
    boot->context->settings.logger.rank = options->rank;
    tutti_status_t status = so_far == TUTTI_OK ? prepare(boot) : so_far;
    status = callback_exchange_infos(boot, options, status);
    if (status == TUTTI_OK)
        status = connect_links(boot->context);
    return status == TUTTI_OK ? await_links(boot) : status;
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

static tutti_status_t start_by_rendezvous(bootstrap_t *boot)
{
    context_t *context = boot->context;
    tutti_status_t status = launcher_read(&boot->launcher, &context->settings, boot->deadline);
    if (status == TUTTI_OK)
        status = read_rank_and_size(context);
    if (status == TUTTI_OK)
        status = prepare(boot);
    if (status != TUTTI_OK)
        return status;
    process_info_t *infos = calloc((size_t)context->job.size, sizeof(*infos));
    if (!infos)
        return error_no_memory();
    status = rendezvous_run(boot, infos);
    if (status == TUTTI_OK && context->job.rank > 0)
        status = receive_infos(boot, infos);
    if (status == TUTTI_OK)
        status = peers_append(context, infos, context->job.size);
    if (status == TUTTI_OK)
        status = connect_links(context);
    if (status == TUTTI_OK)
        status = forward_infos(boot, infos);
    if (status == TUTTI_OK)
        status = await_links(boot);
    /* A barrier: after it all ranks have the process infos, and none connects to TUTTI_ROOT. */
    char nothing[1] = {0};
    if (status == TUTTI_OK)
        status = bootstrap_allgather(boot, nothing, nothing, 0);
    rendezvous_end(boot);
    free(infos);
    return status;
}

tutti_status_t bootstrap_begin(bootstrap_t *boot, context_t *context,
                               const tutti_options_t *options)
{
    ASSERT(context->overlay && !context->monitor);
    *boot = (bootstrap_t){.context = context, .listeners = {-1, -1}};
    context->overlay->owner = (handshake_handler_t){boot, on_hello, on_accept, on_connect};
    context->overlay->on_unreachable = on_unreachable;
    context->job.rank = options->rank;
    context->job.size = options->size;
    tutti_status_t status = settings_load(&context->settings, options->settings);
    boot->deadline = clock_seconds() + context->settings.values[SETTING_TIMEOUT].number;
    if (options->allgather)
        return start_by_callback(boot, options, status);
    return status == TUTTI_OK ? start_by_rendezvous(boot) : status;
}

void bootstrap_end(bootstrap_t *boot, tutti_status_t status)
{
    bootstrap_send_outcome(boot, status);
    socket_close(&boot->listeners[LISTENER_LOCAL]);
    socket_close(&boot->listeners[LISTENER_NETWORK]);
    boot->context->overlay->owner = (handshake_handler_t){0};
}
