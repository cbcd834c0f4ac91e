#include "core/component/services.h"

#include <stdio.h>
#include <string.h>

#include "core/control/monitor.h"
#include "core/request/request.h"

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
    static const logger_t outside_jobs = {TUTTI_LOG_WARN, -1};
    va_list arguments;
    va_start(arguments, format);
    log_line_with(job ? &context_of(job)->settings.logger : &outside_jobs, level, format,
                  arguments);
    va_end(arguments);
}

static void wake(const tutti_job_t *job, int world_rank)
{
    doorbell_ring(&context_of(job)->doorbell, world_rank);
}

static bool gone(const tutti_job_t *job, int world_rank)
{
    return monitor_is_gone(context_of(job), world_rank);
}

static void candidate(const tutti_group_t *group, const tutti_candidate_t *candidate)
{
    tutti_team_t *team = team_of(group);
    int lib = team->connecting_lib;
    score_entry_t entry = {
        *candidate, candidate->score, .lib = (unsigned char)lib,
        .name = team->context->libs[lib].table->algorithms[candidate->algorithm].name};
    score_add(&team->scores, &entry);
}

PRINTF_LIKE(3, 4)
static tutti_status_t fail(const tutti_group_t *group, tutti_status_t status, const char *format,
                           ...)
{
    char text[1000];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    tutti_team_t *team = team_of(group);
    return team_fail(team, status, "on %s, %s",
                     overlay_name(&team->context->overlay, group->job->rank).text, text);
}

static tutti_status_t mismatch(const tutti_group_t *group, const tutti_args_t *call, int rank,
                               tutti_signature_t theirs)
{
    tutti_team_t *team = team_of(group);
    const tutti_request_t *outer = team->owner->current;
    pthread_mutex_lock(&team->context->watch);
    tutti_status_t status = team_fail_mismatch(team, outer ? request_sequence(outer) : 0,
                                               call->signature, group->world_ranks[rank], theirs);
    pthread_mutex_unlock(&team->context->watch);
    return status;
}

static tutti_status_t sub_team(const tutti_group_t *group, const char *library, const int *ranks,
                               int size, tutti_team_t **team, tutti_request_t **request)
{
    const lib_names_t *names = &team_of(group)->context->lib_names;
    int lib = 0;
    while (lib < names->count && (!library || strcmp(names->names[lib], library) != 0))
        lib++;
    tutti_status_t status = creation_sub_team(team_of(group), lib, ranks, size, team, request);
    return status == TUTTI_OK ? status
                              : fail(group, status, "a team library could not make a sub-team: %s",
                                     tutti_last_error());
}

static size_t total_bytes(const tutti_args_t *call, const tutti_buffer_t *buffer, int size)
{
    size_t count = 0;
    for (int block = 0; block < (buffer->per_rank ? size : 1); block++)
        count += tutti_block_count(buffer, block);
    return count * call->element_size;
}

static tutti_status_t nested(tutti_team_t *team, const tutti_args_t *outer,
                             const tutti_args_t *call, tutti_request_t **result)
{
    tutti_request_t *request = *result = request_new_internal(team);
    if (!request)
        return fail(&team->group, TUTTI_ERR_NO_MEMORY, "there is no memory for a nested call");
    request->call = *call;
    request->src_bytes = total_bytes(call, &call->src, team->group.size);
    request->dst_bytes = total_bytes(call, &call->dst, team->group.size);
    request->call.bytes = collective_traits[call->collective].sizes_are_pairwise
                              ? 0
                              : max_size(request->src_bytes, request->dst_bytes);
    request->call.signature =
        outer ? outer->signature : signature_of(&request->call, SIGNATURE_CREATE, team->group.size);
    request->call.stream = outer ? outer->stream : NULL;
    request->inherits_signature = true;
    tutti_status_t status = request_choose_entry(request);
    if (status == TUTTI_OK) {
        request_post(request);
        return TUTTI_OK;
    }
    request_release(request);
    *result = NULL;
    return fail(&team->group, status, "%s", tutti_last_error());
}

static tutti_status_t finish(tutti_request_t *request)
{
    if (request->status == TUTTI_IN_PROGRESS && team_status(request->team) != TUTTI_OK)
        request_end(request, team_status(request->team));
    tutti_status_t status = request->status;
    if (status < 0 && request->error)
        fail(&request->team->group, status, "%s", request->error);
    if (status != TUTTI_IN_PROGRESS)
        request_release(request);
    return status;
}

static tutti_status_t delegate(const tutti_args_t *call, char *src, char *dst,
                               tutti_request_t **result)
{
    const tutti_request_t *outer = (const tutti_request_t *)call;
    tutti_request_t *request = *result = request_new_internal(outer->team);
    if (!request)
        return fail(&outer->team->group, TUTTI_ERR_NO_MEMORY,
                    "there is no memory for a nested call");
    request->call = *call;
    request->call.memory = TUTTI_MEMORY_HOST;
    request->call.src.base = src;
    request->call.dst.base = dst;
    request->call.in_place = request->call.needs_input_copy = request->call.enqueued = false;
    request->call.state = NULL;
    request->entry = outer->entry;
    request->engine = request_host_engine(outer);
    request->source = outer->source;
    request->delegated = true;
    request_post(request);
    return TUTTI_OK;
}

static tutti_transfer_t address_transfer(const tutti_args_t *call, int rank)
{
    return transfer_for((const tutti_request_t *)call, rank);
}

static tutti_status_t transfer_failed(tutti_args_t *call, const tutti_transfer_t *transfer)
{
    return transfer_explain((tutti_request_t *)call, transfer->status, transfer, NULL);
}

const tutti_services_t core_services = {
    modules_memory, write_log, wake,   gone,     candidate,        fail,           mismatch,
    sub_team,       nested,    finish, delegate, address_transfer, transfer_failed};
