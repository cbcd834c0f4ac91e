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
#include "utils/launchers.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* A host that is silent for this long is lost. Shorter outages only delay the job. */
#define SILENCE_SECONDS 15.0
/* Between looks for the notice of a later attempt, and until a rank warns that none has come. */
#define NOTICE_PAUSE_SECONDS 0.25
#define NOTICE_WARNING_SECONDS 5.0

/* A rank's listeners, a table and an arrival; and its branches of the tree, as a rule. */
enum { RENDEZVOUS_DESCRIPTORS = 5, MAX_BRANCHES = 9 };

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

static void note_unreachable(bootstrap_t *boot, int rank, int error)
{
    error_write_system(error, "rank %d cannot connect to %s", boot->context->job.rank,
                       peer_name(boot->context, rank).text);
    bootstrap_note_failure(boot,
                           overlay_means_no_process(error) ? TUTTI_ERR_PEER_LOST : TUTTI_ERR_SYSTEM,
                           "%s", error_last());
}

/* A rank that has hung up may only have given up, and the tree will then say why. */
static void on_unreachable(void *arg, int rank, int error)
{
    bootstrap_t *boot = arg;
    if (!overlay_means_no_process(error))
        note_unreachable(boot, rank, error);
    else if (!boot->hung_up.error)
        boot->hung_up = (hung_up_t){rank, error, clock_seconds() + REASON_SECONDS};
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
        const hung_up_t *hung_up = &boot->hung_up;
        if (hung_up->error && clock_seconds() >= hung_up->counts_from)
            note_unreachable(boot, hung_up->rank, hung_up->error);
        tutti_status_t status =
            tree_wait(boot, hung_up->error ? hung_up->counts_from : boot->deadline);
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

static void derive_root_key(bootstrap_t *boot)
{
    const char *key = setting_text(&boot->context->settings, SETTING_JOB_KEY);
    char purpose[64];
    text_format(purpose, sizeof(purpose), "job key%s", boot->launcher.tag);
    boot->root_key = hmac_sha256(key, strlen(key), purpose, strlen(purpose));
}

/* Until the tree stands, a rank that runs out could not tell all others. */
static tutti_status_t check_descriptors(int size)
{
    shortage_expect_peers((size_t)size);
    const char *shortage = size > 1
                               ? shortage_of_descriptors(RENDEZVOUS_DESCRIPTORS +
                                                         (size_t)min_int(size - 1, MAX_BRANCHES))
                               : NULL;
    return shortage ? error_set(TUTTI_ERR_SYSTEM, "%s", shortage) : TUTTI_OK;
}

/* The other ranks learn of any failure here. After a restart it may run again. */
static tutti_status_t prepare(bootstrap_t *boot)
{
    tutti_status_t status = check_descriptors(boot->context->job.size);
    if (status != TUTTI_OK)
        return status;
    if (!random_bytes(&boot->nonce, sizeof(boot->nonce)))
        return error_system(errno, "cannot get random bytes");
    return bootstrap_prepare_overlay(boot->context, &boot->listeners[LISTENER_LOCAL]);
}

static tutti_status_t start_by_callback(bootstrap_t *boot, const tutti_options_t *options,
                                        tutti_status_t so_far)
{
    boot->context->settings.logger.rank = options->rank;
    if (so_far == TUTTI_OK)
        derive_root_key(boot);
    tutti_status_t status = so_far == TUTTI_OK ? prepare(boot) : so_far;
    process_info_t root;
    status = callback_find_root(boot, options, status, &root);
    boot->warn_at = clock_seconds() + WARNING_SECONDS; /* all ranks have started, so none is late */
    return status == TUTTI_OK ? rendezvous_run(boot, &root) : status;
}

static tutti_status_t read_rank_and_size(context_t *context)
{
    const settings_t *settings = &context->settings;
    int rank = *setting_text(settings, SETTING_RANK) ? setting_int(settings, SETTING_RANK) : -1;
    int size = *setting_text(settings, SETTING_SIZE) ? setting_int(settings, SETTING_SIZE) : -1;
    context->job.rank = context->settings.logger.rank = max_int(rank, 0);
    context->job.size = max_int(size, 1);
    char problem[LAUNCHERS_TEXT_BYTES];
    if (!launchers_settings_fit(rank, size, *setting_text(settings, SETTING_ROOT), problem,
                                sizeof(problem)))
        return error_set(TUTTI_ERR_CONFIG, "%s", problem);
    return TUTTI_OK;
}

static tutti_status_t find_job(bootstrap_t *boot)
{
    settings_t *settings = &boot->context->settings;
    tutti_status_t status = TUTTI_OK;
    if (setting_int(settings, SETTING_SIZE) == 1)
        status = settings_set(settings, SETTING_RANK, "0", "TUTTI_SIZE=1");
    if (status == TUTTI_OK)
        status = *setting_text(settings, SETTING_TICKET)
                     ? meeting_attach(boot)
                     : launcher_read(&boot->launcher, settings, boot->deadline);
    return status == TUTTI_OK ? read_rank_and_size(boot->context) : status;
}

static tutti_status_t meet_at_root(bootstrap_t *boot)
{
    derive_root_key(boot);
    tutti_status_t status = prepare(boot);
    if (status == TUTTI_OK)
        return rendezvous_run(boot, NULL);
    rendezvous_withdraw(boot, status);
    return status;
}

/* Undoes meet_at_root. */
static void forget_attempt(bootstrap_t *boot, tutti_status_t status)
{
    overlay_t *overlay = boot->context->overlay;
    tree_destroy(boot, status);
    bootstrap_close_listeners(boot);
    handshake_close(&overlay->handshaker);
    interfaces_free(&overlay->interfaces);
    boot->failure = TUTTI_OK;
}

/* What has refused or lost this rank may be the rank 0 of an earlier attempt, or a stranger at its
 * port. Returns whether another rank 0 has posted its address in time. Keeps the last error. */
static bool await_new_notice(bootstrap_t *boot, int notice_count)
{
    settings_t *settings = &boot->context->settings;
    char error[ERROR_BYTES];
    text_format(error, sizeof(error), "%s", error_last());
    double warn_at = clock_seconds() + NOTICE_WARNING_SECONDS;
    tutti_status_t status = TUTTI_OK;
    while (status == TUTTI_OK && boot->launcher.notice_count == notice_count) {
        if (clock_seconds() >= warn_at) {
            log_line(&settings->logger, TUTTI_LOG_WARN,
                     "%s; waiting for the rank 0 of a later attempt", error);
            warn_at = INFINITY;
        }
        status = bootstrap_wait(boot, clock_seconds() + NOTICE_PAUSE_SECONDS);
        if (status == TUTTI_OK)
            status = launcher_fetch(&boot->launcher, settings, boot->deadline);
    }
    error_write("%s", error);
    return status == TUTTI_OK;
}

static tutti_status_t start_at_root(bootstrap_t *boot)
{
    const launcher_t *launcher = &boot->launcher;
    tutti_status_t status = find_job(boot);
    if (status != TUTTI_OK)
        return status;
    for (;;) {
        int notice_count = launcher->notice_count;
        status = meet_at_root(boot);
        if (status == TUTTI_OK || launcher->rank == 0 || !launcher_may_be_stale(launcher))
            return status;
        bool is_in_doubt = boot->failure && !bootstrap_is_failure_of_rank(boot->failure_text);
        if (!is_in_doubt && launcher->notice_count == notice_count)
            return status;
        forget_attempt(boot, status);
        if (!await_new_notice(boot, notice_count))
            return status;
    }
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
    bootstrap_close_listeners(boot);
    boot->context->overlay->owner = (handshake_handler_t){0};
}
