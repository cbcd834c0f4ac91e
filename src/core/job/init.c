/* A rank's time in a job, from tutti_init to its last team's end. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/component/job_libs.h"
#include "core/component/services.h"
#include "core/context/peers.h"
#include "core/control/monitor.h"
#include "core/control/overlay.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/incident.h"
#include "core/diagnostics/trace.h"
#include "core/job/admission.h"
#include "core/job/background.h"
#include "core/job/introduction/introduction.h"
#include "core/job/parents.h"
#include "core/job/process.h"
#include "core/job/respawn.h"
#include "core/job/topology.h"
#include "core/membership/membership.h"
#include "core/request/request.h"
#include "core/request/requests.h"
#include "core/select/selector.h"
#include "utils/shortage.h"
#include "utils/standard_streams.h"
#include "utils/text.h"

/* The origin of a setting that an option gives. */
#define FROM_OPTIONS "tutti_options_t"

/* ---- The context's hooks ---- */

static void wake(context_t *context)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (context->progress->doorbell.entry)
        doorbell_ring(&context->progress->doorbell, context->job.rank);
}

static void destroy(context_t *context)
{
    requests_destroy(context);
    selector_destroy(context);
    recorder_destroy(context);
    peers_free(context);
    context_free(context);
}

static const context_hooks_t hooks = {wake, background_serve, destroy, introduce};

/* ---- The end ---- */

/* Leaves the job and releases what is costly. It releases the lock in between. */
static void close_job(context_t *context)
{
    context_unlock(context);
    process_withdraw(context);
    context_lock(context);
    job_leave(context);
    sponsor_close(context);
    requests_close_job(context);
    introductions_destroy(context);
    job_libs_close(context);
    if (context->progress)
        doorbell_close(&context->progress->doorbell);
    overlay_destroy(context);
    peers_detach_heaps(context);
}

tutti_status_t tutti_team_destroy(tutti_team_t *team)
{
    SET_CALLER_ASIDE();
    if (!team)
        return TUTTI_OK;
    if (!team_is_valid(team))
        return error_set(TUTTI_ERR_ARGUMENT,
                         "tutti_team_destroy: the team has been destroyed already");
    context_t *context = team->context;
    tutti_status_t status = context_enter(context);
    if (status != TUTTI_OK)
        return status;
    if (team->destroyed) {
        context_unlock(context);
        return error_set(TUTTI_ERR_ARGUMENT,
                         "tutti_team_destroy: the team has been destroyed already");
    }
    context->references++;
    team->references++;
    requests_catch_up_with_streams(context, team);
    if (!team->destroyed) /* by a callback meanwhile */
        team_destroy(team);
    if (context->live_teams == 0)
        close_job(context);
    requests_await_callbacks(team);
    team_release(team);
    bool has_left = context->closed;
    context_unlock(context);
    incident_flush(context, has_left);
    context_lock(context);
    context->references--;
    context_exit(context);
    return TUTTI_OK;
}

/* ---- The beginning ---- */

static tutti_status_t name_job(context_t *context, const bootstrap_t *boot)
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
        tutti_status_t status = setting_parse(SETTING_JOB_ID, name, schedulers[i], &(double){0});
        if (status != TUTTI_OK)
            return status;
    }
    if (*name)
        text_format(context->job_id, sizeof(context->job_id), "%s", name);
    else
        text_format(context->job_id, sizeof(context->job_id), "%08" PRIx32, (uint32_t)context->id);
    return TUTTI_OK;
}

static tutti_status_t check_rank(const tutti_options_t *options)
{
    if (options->size < 1 || options->size > MAX_RANKS || options->rank < 0 ||
        options->rank >= options->size)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "the options give rank %d of size %d; the size runs from 1 to %d, and the "
                         "rank from 0 to below it",
                         options->rank, options->size, MAX_RANKS);
    return TUTTI_OK;
}

static tutti_status_t read_options(const tutti_options_t *given, tutti_options_t *options)
{
    *options = (tutti_options_t){0};
    tutti_status_t status =
        given ? struct_read(options, sizeof(*options), given, "tutti_options_t", "TUTTI_OPTIONS")
              : TUTTI_OK;
    if (status == TUTTI_OK && options->allgather && options->ticket)
        return error_set(TUTTI_ERR_ARGUMENT, "the options give both an allgather and a ticket");
    if (status == TUTTI_OK && options->allgather)
        status = check_rank(options);
    if (status == TUTTI_OK && options->parent)
        *options->parent = -1;
    return status == TUTTI_OK ? parents_check(options) : status;
}

/* Leaves ticket->kind at 0 if there is none, or the ranks meet through an allgather. */
static tutti_status_t find_ticket(settings_t *settings, const tutti_options_t *options,
                                  ticket_t *ticket)
{
    tutti_status_t status = TUTTI_OK;
    if (options->ticket) {
        char text[sizeof(tutti_ticket_t) + 1] = "";
        memcpy(text, options->ticket->text, strnlen(options->ticket->text, sizeof(tutti_ticket_t)));
        status = settings_set(settings, SETTING_TICKET, text_trim(text), FROM_OPTIONS);
    } else if (options->allgather || !*setting_text(settings, SETTING_TICKET)) {
        return TUTTI_OK;
    }
    if (status != TUTTI_OK ||
        (status = ticket_read(&settings->values[SETTING_TICKET], ticket)) != TUTTI_OK ||
        ticket->kind != TICKET_OF_MEETING_POINT || options->size == 0)
        return status;
    if ((status = check_rank(options)) != TUTTI_OK ||
        (status = settings_set_int(settings, SETTING_RANK, options->rank, FROM_OPTIONS)) !=
            TUTTI_OK)
        return status;
    return settings_set_int(settings, SETTING_SIZE, options->size, FROM_OPTIONS);
}

static tutti_status_t open_diagnostics(context_t *context)
{
    size_t capacity = (size_t)setting_int(&context->settings, SETTING_RECORDER_SIZE);
    tutti_status_t status = recorder_create(context, capacity);
    if (status != TUTTI_OK || (status = event_log_check(context)) != TUTTI_OK)
        return status;
    return trace_open(context);
}

static tutti_status_t start_progress_thread(context_t *context)
{
    progress_t *progress = context->progress;
    int mode = setting_int(&context->settings, SETTING_PROGRESS);
    progress->stands_by = mode == PROGRESS_ON_STANDBY;
    return mode == PROGRESS_BY_CALLER || progress->has_thread ? TUTTI_OK
                                                              : progress_start_thread(progress);
}

/* The collective steps between the ranks' meeting and the start of the monitor. */
static tutti_status_t set_up(context_t *context, bootstrap_t *boot, tutti_team_t **world)
{
    doorbell_t *doorbell = &context->progress->doorbell;
    tutti_status_t status = name_job(context, boot);
    if (status != TUTTI_OK || (status = open_diagnostics(context)) != TUTTI_OK ||
        (status = topology_discover(context, boot)) != TUTTI_OK ||
        (status = doorbell_open(doorbell, boot, context)) != TUTTI_OK)
        return status;
    if ((status = job_libs_open(context, boot)) != TUTTI_OK ||
        (status = monitor_create(context, context->job.size)) != TUTTI_OK ||
        (status = introductions_create(context)) != TUTTI_OK ||
        (status = start_progress_thread(context)) != TUTTI_OK)
        return status;
    introductions_start(context);
    return world_create(context, boot, world);
}

/* A rank whose settings are wrong still has to answer an allgather. */
static tutti_status_t start_job(context_t *context, const tutti_options_t *options, bool has_ticket,
                                tutti_status_t so_far, tutti_team_t **world)
{
    bootstrap_t boot;
    tutti_status_t status = bootstrap_begin(&boot, context, options, so_far);
    if (status == TUTTI_OK && has_ticket)
        status = parents_make_team(&boot, options, world);
    if (status == TUTTI_OK && !*world)
        status = set_up(context, &boot, world);
    if (status != TUTTI_OK && !boot.failure)
        error_blame_any_limit();
    bootstrap_end(&boot, status);
    if (status == TUTTI_OK && (*world)->context == context)
        monitor_start(context);
    return status;
}

static tutti_status_t join_job(context_t *context, const ticket_t *ticket, tutti_team_t **team)
{
    newcomer_t newcomer;
    tutti_status_t status = newcomer_begin(&newcomer, context, ticket);
    if (status == TUTTI_OK && (status = open_diagnostics(context)) == TUTTI_OK)
        status = newcomer_enter(&newcomer, team);
    if (status != TUTTI_OK)
        error_blame_any_limit();
    newcomer_end(&newcomer);
    return status == TUTTI_OK ? start_progress_thread(context) : status;
}

static tutti_status_t start_up(context_t *context, const tutti_options_t *options,
                               tutti_team_t **world)
{
    tutti_status_t status = requests_create(context, &core_services, graph_team_create);
    if (status != TUTTI_OK || (status = overlay_create(context)) != TUTTI_OK)
        return status;
    ticket_t ticket = {0};
    status = settings_load(&context->settings, options);
    if (status == TUTTI_OK)
        status = find_ticket(&context->settings, options, &ticket);
    bool meets = ticket.kind == TICKET_OF_MEETING_POINT;
    if (status == TUTTI_OK && !meets && (options->parent_count > 0 || options->parent))
        status = error_set(TUTTI_ERR_ARGUMENT, "%s, and parents need that of a meeting point",
                           ticket.kind ? "the ticket is a team's" : "there is no ticket");
    return status == TUTTI_OK && ticket.kind == TICKET_OF_TEAM
               ? join_job(context, &ticket, world)
               : start_job(context, options, meets, status, world);
}

static void clean_up_after(context_t *context, tutti_status_t status, tutti_team_t *world)
{
    if (world)
        team_destroy(world);
    error_write("tutti_init: %s", error_last());
    if (!context->monitor || !monitor_saw_failure(context, -1))
        event_log_write(context, event_of(status), NULL, 0, context->id, error_last());
    close_job(context);
}

tutti_status_t tutti_init(const tutti_options_t *given, tutti_team_t **world)
{
    SET_CALLER_ASIDE();
    if (!world)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_init: world is NULL");
    *world = NULL;
    tutti_options_t options;
    tutti_status_t status = read_options(given, &options);
    if (status != TUTTI_OK)
        return error_within("tutti_init", status);
    hold_standard_streams();
    shortage_keep_reserve();
    context_t *context = context_new(&hooks);
    if (!context)
        return error_no_memory();

    context_lock(context);
    tutti_team_t *team = NULL;
    status = start_up(context, &options, &team);
    if (status == TUTTI_OK && team->context != context) { /* it is made from a parent */
        *world = team;
        close_job(context);
    } else if (status == TUTTI_OK) {
        event_log_write(context, "init", team->state, 0, 0, "");
        context->stays_at_exit = options.stays_at_exit;
        context->progress->on_idle = options.on_idle;
        context->progress->on_idle_arg = options.arg;
        *world = team;
        context_unlock(context);
        process_enrol(context);
        respawn_report_init(context, status, team);
        context_lock(context);
    } else {
        clean_up_after(context, status, team);
        respawn_report_init(context, status, NULL);
    }
    context->references--;
    context_exit(context);
    return status;
}
