#include "core/component/services.h"

#include <string.h>

#include "core/component/addresses.h"
#include "core/context/clock.h"
#include "core/context/memories.h"
#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/control/monitor.h"
#include "core/membership/membership.h"
#include "core/request/launch/launch.h"
#include "core/request/message.h"
#include "core/request/nested.h"
#include "utils/text.h"

/* A library gets pointers to the first members of these. */
static context_t *context_of(const tutti_job_t *job)
{
    return (context_t *)job;
}

static tutti_team_t *team_of(const tutti_group_t *group)
{
    return (tutti_team_t *)group;
}

PRINTF_LIKE(3, 4)
static void write_log(const tutti_job_t *job, tutti_log_level_t level, const char *format, ...)
{
    static const logger_t outside_jobs = {.level = TUTTI_LOG_WARN, .rank = -1};
    va_list arguments;
    va_start(arguments, format);
    log_line_with(job ? &context_of(job)->settings.logger : &outside_jobs, level, format,
                  arguments);
    va_end(arguments);
}

static void wake(const tutti_job_t *job, int world_rank)
{
    doorbell_ring(&context_of(job)->progress->doorbell, world_rank);
}

static void wake_team(const tutti_group_t *group)
{
    doorbell_t *doorbell = &context_of(group->job)->progress->doorbell;
    unsigned topic = doorbell_topic(group->id);
    ASSERT(group->one_host);
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank)
            continue;
        doorbell_leave_notice(doorbell, group->world_ranks[rank], topic);
        doorbell_ring(doorbell, group->world_ranks[rank]);
    }
}

static bool gone(const tutti_job_t *job, int world_rank)
{
    return monitor_is_gone(context_of(job), world_rank);
}

static double running_seconds(const tutti_job_t *job)
{
    return context_clock(context_of(job));
}

/* The number of libraries if there is none of that name. */
static int lib_by_name(const context_t *context, const char *library)
{
    const lib_names_t *names = &context->lib_names;
    int lib = 0;
    while (lib < names->count && (!library || strcmp(names->names[lib], library) != 0))
        lib++;
    return lib;
}

static const void *address(const tutti_job_t *job, const char *library, int world_rank)
{
    const context_t *context = context_of(job);
    int lib = lib_by_name(context, library);
    return lib < context->lib_names.count ? address_find(context, lib, world_rank).iov_base : NULL;
}

static void add_candidate(const tutti_group_t *group, const tutti_candidate_t *candidate)
{
    team_add_candidate(team_of(group), candidate);
}

PRINTF_LIKE(3, 4)
static tutti_status_t fail(const tutti_group_t *group, tutti_status_t status, const char *format,
                           ...)
{
    char text[1000];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof(text), format, arguments);
    va_end(arguments);
    return team_state_fail(team_of(group)->state, status, "on %s, %s",
                           peer_name(context_of(group->job), group->job->rank).text, text);
}

/* The table of teams changes only under both locks. */
static void fail_job(const tutti_job_t *job, tutti_status_t status, const char *problem)
{
    context_t *context = context_of(job);
    FOR_EACH_TEAM (team, context)
        if (team->group.size > 1)
            team_state_fail(team, status, "on %s, %s", peer_name(context, job->rank).text, problem);
}

void (*_Atomic services_leave_jobs)(void);

static void leave_jobs(void)
{
    void (*leave)(void) = services_leave_jobs;
    if (leave)
        leave();
}

static tutti_status_t sub_team(const tutti_group_t *group, const char *library, const int *ranks,
                               int size, tutti_team_t **team, tutti_request_t **request)
{
    int lib = lib_by_name(context_of(group->job), library);
    tutti_status_t status = sub_team_create(team_of(group), lib, ranks, size, team, request);
    if (status != TUTTI_OK)
        return fail(group, status, "a team library could not make a sub-team: %s", error_last());
    return TUTTI_OK;
}

const tutti_services_t core_services = {.memory = memory_table,
                                        .executor = executor_table,
                                        .queues = queue_table,
                                        .log = write_log,
                                        .wake = wake,
                                        .wake_team = wake_team,
                                        .gone = gone,
                                        .clock = running_seconds,
                                        .address = address,
                                        .add_candidate = add_candidate,
                                        .fail = fail,
                                        .fail_job = fail_job,
                                        .leave_jobs = leave_jobs,
                                        .mismatch = task_mismatch,
                                        .kernel_mismatch = launches_report_mismatch,
                                        .list_transfers = launch_list_transfers,
                                        .sub_team = sub_team,
                                        .nested = nested_post,
                                        .finish = nested_finish,
                                        .delegate = nested_delegate,
                                        .delegate_on_stream = nested_delegate_on_stream,
                                        .transfer_for = task_transfer_for,
                                        .transfer_failed = task_transfer_failed,
                                        .set_scale = nested_set_scale};
