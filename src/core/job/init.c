/* The life of a context, from tutti_init to its last team's end. */
#include "core/context/context.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/control/monitor.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/trace.h"
#include "core/request/request.h"
#include "memory/host/heap.h"
#include "utils/text.h"

/* After a failure a peer may be stopped, and what was sent no longer matters much. */
#define DELIVERY_AFTER_FAILURE 0.5

context_t *context_new(void)
{
    context_t *context = calloc(1, sizeof(*context));
    if (!context)
        return NULL;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&context->woken, &monotonic);
    pthread_cond_init(&context->work_for_thread, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&context->lock, NULL);
    pthread_mutex_init(&context->watch, NULL);
    list_init(&context->running);
    list_init(&context->callbacks);
    list_init(&context->captures);
    list_init(&context->process_link);
    list_init(&context->recorder.rank_maps);
    for (int i = 0; i < TEAM_BUCKETS; i++)
        list_init(&context->teams[i]);
    overlay_init(&context->overlay);
    context->doorbell.fd = -1;
    context->fork_count = process_fork_count;
    context->references = 1;
    context->passes = context->ends = NEAR_WRAP_32;
    return context;
}

void context_free(context_t *context)
{
    recorder_free(&context->recorder);
    settings_free(&context->settings);
    pthread_cond_destroy(&context->woken);
    pthread_cond_destroy(&context->work_for_thread);
    pthread_mutex_destroy(&context->lock);
    pthread_mutex_destroy(&context->watch);
    free(context->overlay.infos);
    free(context->localities);
    free(context);
}

static bool all_delivered(const context_t *context)
{
    bool delivered = true;
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++)
        delivered &= !lib->table || !lib->table->delivered || lib->table->delivered(lib->state);
    return delivered;
}

void context_leave(context_t *context)
{
    if (context->closed)
        return;
    context->closed = true;
    progress_stop(context);
    double start = clock_seconds();
    while (context->monitor && !all_delivered(context)) {
        double waited = clock_seconds() - start;
        if (waited > context->settings.values[SETTING_TIMEOUT].number ||
            (waited > DELIVERY_AFTER_FAILURE && monitor_saw_failure(context)))
            break;
        if (!progress_libs(context))
            usleep(waited < 0.05 ? 50 : 2000);
    }
    trace_close(context);
    monitor_stop(context);
}

void context_close(context_t *context)
{
    pthread_mutex_unlock(&context->lock);
    process_withdraw(context);
    pthread_mutex_lock(&context->lock);
    context_leave(context);
    job_libs_close(context);
    doorbell_close(&context->doorbell);
    overlay_close(&context->overlay);
    for (int rank = 0; context->heaps && rank < context->overlay.size; rank++)
        if (context->heaps[rank])
            heap_detach(context->heaps[rank]);
    free(context->heaps);
    free(context->spare_workspace.base);
}

/* ---- tutti_init ---- */

static void name_job(context_t *context, const bootstrap_t *boot)
{
    static const char *const schedulers[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID",
                                             "FLUX_JOB_ID", "TORCHELASTIC_RUN_ID"};
    hmac_t digest =
        hmac_sha256(&boot->nonce, sizeof(boot->nonce), "id", 2); /* the nonce is secret */
    memcpy(&context->id, &digest, sizeof(context->id));
    const char *name = setting_text(&context->settings, SETTING_JOB_ID);
    for (size_t i = 0; i < COUNT_OF(schedulers) && !*name; i++) {
        const char *given = getenv(schedulers[i]);
        name = given && strcmp(given, "none") != 0 ? given : "";
    }
    if (*name)
        text_format(context->job_id, sizeof(context->job_id), "%s", name);
    else
        text_format(context->job_id, sizeof(context->job_id), "%08" PRIx32, (uint32_t)context->id);
}

static tutti_status_t read_options(const tutti_options_t *given, tutti_options_t *options)
{
    *options = (tutti_options_t){0};
    tutti_status_t status =
        given ? struct_read(options, sizeof(*options), given, "tutti_options_t", "TUTTI_OPTIONS")
              : TUTTI_OK;
    if (status == TUTTI_OK && options->allgather &&
        (options->size < 1 || options->size > MAX_RANKS || options->rank < 0 ||
         options->rank >= options->size))
        return error_set(TUTTI_ERR_ARGUMENT,
                         "the options give rank %d of size %d; the size runs from 1 to %d, and the "
                         "rank from 0 to below it",
                         options->rank, options->size, MAX_RANKS);
    return status;
}

static tutti_status_t start_up(context_t *context, const tutti_options_t *options,
                               tutti_team_t **world)
{
    bootstrap_t boot;
    creation_t *creation = NULL;
    tutti_status_t status = bootstrap_begin(&boot, &context->overlay, &context->settings, options);
    if (status == TUTTI_OK) {
        name_job(context, &boot);
        context->reproducible = setting_int(&context->settings, SETTING_REPRODUCIBLE);
        status = recorder_init(&context->recorder,
                               (size_t)setting_int(&context->settings, SETTING_RECORDER_SIZE));
    }
    if (status == TUTTI_OK)
        status = event_log_check(context);
    if (status == TUTTI_OK)
        status = trace_open(context);
    if (status == TUTTI_OK)
        status = topology_discover(context, &boot);
    if (status == TUTTI_OK)
        status = doorbell_open(&context->doorbell, &boot, &context->job);
    if (status == TUTTI_OK) {
        context->job.sleepers = &context->doorbell.page->sleepers;
        status = job_libs_open(context, &boot);
    }
    if (status == TUTTI_OK)
        status = monitor_create(context);
    if (status == TUTTI_OK)
        status = creation_begin_world(context, &boot, &creation);
    bootstrap_end(&boot, status);
    if (status == TUTTI_OK)
        status = monitor_start(context);
    if (creation)
        status = creation_finish_world(creation, status, world);
    if (status == TUTTI_OK && setting_int(&context->settings, SETTING_PROGRESS) &&
        (status = progress_start_thread(context)) != TUTTI_OK)
        team_destroy(*world);
    return status;
}

tutti_status_t tutti_init(const tutti_options_t *given, tutti_team_t **world)
{
    if (!world)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_init: world is NULL");
    *world = NULL;
    tutti_options_t options;
    tutti_status_t status = read_options(given, &options);
    context_t *context = status == TUTTI_OK ? context_new() : NULL;
    if (!context)
        return status == TUTTI_OK ? error_no_memory()
                                  : error_set(status, "tutti_init: %s", tutti_last_error());

    pthread_mutex_lock(&context->lock);
    tutti_team_t *team = NULL;
    status = start_up(context, &options, &team);
    if (status == TUTTI_OK) {
        event_log_write(context, "init", team, 0, 0, "");
        *world = team;
    } else {
        error_write("tutti_init: %s", tutti_last_error());
        if (!context->monitor || !monitor_saw_failure(context))
            event_log_write(context, event_of(status), NULL, 0, context->id, tutti_last_error());
        context_close(context);
    }
    pthread_mutex_unlock(&context->lock);
    if (status == TUTTI_OK)
        process_enrol(context);
    pthread_mutex_lock(&context->lock);
    context->references--;
    context_exit(context);
    return status;
}
