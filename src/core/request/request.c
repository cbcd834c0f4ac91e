/* Posting and ending requests, and the public calls on them. */
#include "core/request/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/request/device.h"
#include "core/request/running.h"
#include "utils/text.h"

tutti_status_t struct_read(void *to, size_t size, const void *from, const char *type,
                           const char *macro)
{
    enum { MAX_STRUCT_BYTES = 4096 };
    size_t given = *(const size_t *)from;
    if (given < sizeof(size_t) || given > MAX_STRUCT_BYTES)
        return error_set(TUTTI_ERR_ARGUMENT, "%s.struct_size is %zu; make the struct with %s", type,
                         given, macro);
    for (size_t i = size; i < given; i++)
        if (((const char *)from)[i])
            return error_set(TUTTI_ERR_UNSUPPORTED,
                             "%s has a field set that only a later version of Tutti than %s knows",
                             type, tutti_version());
    memcpy(to, from, min_size(given, size));
    return TUTTI_OK;
}

static tutti_status_t read_how(const tutti_call_t *given, tutti_call_t *how)
{
    static const tutti_call_t
        defaults; /* copying it is faster than the `rep stos` that zeroing becomes */
    memcpy(how, &defaults, sizeof(*how));
    if (!given)
        return TUTTI_OK;
    tutti_status_t status = struct_read(how, sizeof(*how), given, "tutti_call_t", "TUTTI_CALL");
    if (status != TUTTI_OK)
        return status;
    if (how->flags & ~(unsigned)(TUTTI_PERSISTENT | TUTTI_ENQUEUE | TUTTI_REPRODUCIBLE))
        return error_set(TUTTI_ERR_ARGUMENT, "the flags %#x include unknown ones", how->flags);
    if (how->flags & TUTTI_ENQUEUE && !modules_streams())
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "TUTTI_ENQUEUE needs CUDA memory, which is not available: %s",
                         modules_why_no_cuda());
    if (!(how->timeout >= 0))
        return error_set(TUTTI_ERR_ARGUMENT, "the timeout %g is not a number of seconds from 0 up",
                         how->timeout);
    return TUTTI_OK;
}

void request_ignore_end(tutti_status_t status, void *arg)
{
    (void)status, (void)arg;
}

tutti_status_t request_prepare(tutti_team_t *team, const tutti_call_t *given, tutti_call_t *how,
                               tutti_request_t *local, tutti_request_t **result)
{
    tutti_status_t status = read_how(given, how);
    if (how->request)
        *how->request = NULL;
    if (status != TUTTI_OK)
        return status;
    if (!team)
        return error_set(TUTTI_ERR_ARGUMENT, "the team is NULL");
    if (how->flags & TUTTI_PERSISTENT && !how->request)
        return error_set(TUTTI_ERR_ARGUMENT, "TUTTI_PERSISTENT needs .request");
    if (how->patience != 0 &&
        (!(how->patience > 0) || !how->on_done || how->request || how->flags & TUTTI_ENQUEUE))
        return error_set(TUTTI_ERR_ARGUMENT, ".patience must be above 0, needs .on_done, and goes "
                                             "with neither .request nor TUTTI_ENQUEUE");
    if (how->flags & TUTTI_ENQUEUE && !how->request && !how->on_done)
        how->on_done = request_ignore_end;
    request_kind_t kind = how->request   ? REQUEST_HELD
                          : how->on_done ? REQUEST_DETACHED
                                         : REQUEST_BLOCKING;
    tutti_request_t *request = kind == REQUEST_BLOCKING ? local : malloc(sizeof(*request));
    if (!request)
        return error_no_memory();
    request_init(request, team, kind);
    if (given) {
        request->persistent = how->flags & TUTTI_PERSISTENT;
        request->timeout = request->prepared.timeout = how->timeout;
        request->prepared.stream = how->stream;
        request->prepared.flags = how->flags;
        request->on_done = how->on_done;
        request->on_done_arg = how->on_done_arg;
        request->stack = request->persistent ? NULL : how->stack;
        if (how->label)
            *(char *)mempcpy(request->label, how->label,
                             strnlen(how->label, sizeof(request->label) - 1)) = '\0';
    }
    *result = request;
    return TUTTI_OK;
}

tutti_request_t *request_new_internal(tutti_team_t *team)
{
    tutti_request_t *request = calloc(1, sizeof(*request));
    if (request) {
        request_init(request, team, REQUEST_INTERNAL);
        team->references++;
    }
    return request;
}

void request_discard(tutti_request_t *request)
{
    if (UNLIKELY(request->arrays || request->error)) {
        free(request->arrays);
        free(request->error);
    }
    if (request->kind != REQUEST_BLOCKING)
        free(request);
}

void request_release(tutti_request_t *request)
{
    if (--request->references > 0)
        return;
    tutti_team_t *team = request->team;
    request_discard(request);
    team_release(team);
}

tutti_status_t request_report(const tutti_request_t *request)
{
    if (request->status >= 0)
        return request->status;
    if (request->error)
        return error_set(request->status, "%s", request->error);
    return error_set(request->status, "%s on rank %d: %s", request_describe(request).text,
                     request->team->context->job.rank, request->team->owner->error);
}

/* ---- Posting and ending ---- */

const engine_t *request_host_engine(const tutti_request_t *request)
{
    return !request->entry->is_plan      ? &lib_engine
           : request_is_message(request) ? &p2p_engine
                                         : &plan_engine;
}

tutti_status_t request_choose_entry(tutti_request_t *request)
{
    const tutti_team_t *team = request->team;
    const tutti_args_t *call = &request->call;
    const score_entry_t *entry = request->entry = score_select(&team->scores, call);
    if (UNLIKELY(!entry))
        return error_set(
            TUTTI_ERR_UNSUPPORTED, "no team library offers %s on %s memory for team \"%s\"%s%s%s",
            signature_describe(call->signature).text,
            call->memory == TUTTI_MEMORY_CUDA ? "CUDA" : "host", team->rank_map->name,
            team->group.one_host ? "" : ", which spans hosts",
            team->context->rules.count ? "; see TUTTI_TUNE" : "", team->context->absent_libs);
    request->call.algorithm = entry->candidate.algorithm;
    request->ordered = call->collective < TUTTI_SEND;
    request->engine = request_host_engine(request);
    if (UNLIKELY(request_uses_device(request))) {
        const job_lib_t *lib = &team->context->libs[entry->lib];
        request->call.host_algorithm = entry->candidate.memory == TUTTI_MEMORY_HOST;
        request->call.transport = entry->is_plan ? lib->transport
                                  : request->call.host_algorithm
                                      ? NULL
                                      : team->context->libs[team->exchange_entry.lib].transport;
        request->engine =
            call->host_algorithm || lib->table->streams ? &device_engine : &lib_engine;
    }
    return TUTTI_OK;
}

static bool is_unattended(const tutti_request_t *request)
{
    return request->kind == REQUEST_HELD || request->kind == REQUEST_DETACHED;
}

/* Lets the team's next collective run. */
static void pass_turn(const tutti_request_t *request, tutti_status_t status)
{
    tutti_team_t *team = request->team;
    if (team->current != request)
        return;
    if (status >= 0)
        atomic_store_explicit(&team->finished, request_sequence(request), memory_order_release);
    team->current =
        list_empty(&team->queue) ? NULL : LIST_FIRST(&team->queue, tutti_request_t, link);
    if (team->current) {
        list_remove(&team->current->link);
        list_append(&team->context->running, &team->current->link);
    }
}

void request_skip(tutti_request_t *request)
{
    request->outcome = TUTTI_OK;
    request->status = request->on_done ? TUTTI_IN_PROGRESS : TUTTI_OK;
    if (request->on_done)
        list_append(&request->team->context->callbacks, &request->link);
}

void request_end(tutti_request_t *request, tutti_status_t status)
{
    context_t *context = request->team->context;
    list_remove(&request->link);
    request->outcome = status;
    if (UNLIKELY(status < 0 && request->started))
        request->engine->cancel(request);
    if (UNLIKELY(request_uses_device(request)))
        device_end(request, status);
    if (request->entry)
        observers_see_end(request, status);
    pass_turn(request, status);
    context->unattended -= is_unattended(request);
    if (request->on_done)
        list_append(&context->callbacks, &request->link);
    else
        request->status = status;
    context->ends++;
}

void request_advance(tutti_request_t *request)
{
    tutti_status_t status = TUTTI_IN_PROGRESS;
    /* Making a team depends on the parent only in ways that its engine knows. */
    const tutti_team_t *team = request->entry ? request->team : NULL;
    if (UNLIKELY(request->call.enqueued) && device_is_left_to_caller(request)) {
        status = TUTTI_IN_PROGRESS;
    } else if (request->started) {
        status = request->engine->test(request);
    } else if (!team || (team_status(team) == TUTTI_OK &&
                         !(UNLIKELY(team->context->device_calls) && request_is_message(request) &&
                           !request->delegated && device_holds_back(request)))) {
        request->started = request->call.progressed = true;
        if (team && !request->call.awaits_stream)
            observers_see_start(request);
        status = request->engine->start(request);
        if (request->brief)
            observers_see_time(request, true);
        request->timed = request->brief && status != TUTTI_IN_PROGRESS;
    }
    if (status == TUTTI_IN_PROGRESS && team && UNLIKELY(team_status(team) != TUTTI_OK))
        status = team_status(team);
    if (status == TUTTI_IN_PROGRESS && UNLIKELY(request->call.launched))
        pass_turn(request, status);
    if (status == TUTTI_IN_PROGRESS)
        list_append(&request->team->context->running, &request->link);
    else
        request_end(request, status);
}

void request_post(tutti_request_t *request)
{
    tutti_team_t *team = request->team;
    request_enrol(request);
    team->context->unattended += is_unattended(request);
    if (request->was_queued) {
        list_append(&team->queue, &request->link);
        return;
    }
    if (request->ordered)
        team->current = request;
    request_advance(request);
}

static tutti_request_t *first_pending(const tutti_team_t *team)
{
    LIST_FOR_EACH (request, &team->context->running, tutti_request_t, link)
        if (request->team == team)
            return request;
    return team->current;
}

bool requests_pending(const tutti_team_t *team)
{
    return first_pending(team) != NULL;
}

void requests_end_failed(tutti_team_t *team)
{
    for (tutti_request_t *request; (request = first_pending(team)) != NULL;)
        request_end(request, team_status(team));
    progress_notify(team->context);
}

tutti_status_t request_admit(tutti_request_t *request)
{
    if (request->engine && !request->entry)
        return request->team->context->closed ? team_report(request->team) : TUTTI_OK;
    if (UNLIKELY(team_status(request->team) != TUTTI_OK))
        return team_report(request->team);
    return request_choose_entry(request);
}

/* ---- The public calls ---- */

/* Marks each as it goes, which also finds one that is listed twice. */
static tutti_status_t admit_batch(tutti_request_t *const *requests, size_t count)
{
    tutti_status_t status = TUTTI_OK;
    size_t marked = 0;
    for (; marked < count; marked++) {
        tutti_request_t *request = requests[marked];
        if (!request->persistent || request->status == TUTTI_IN_PROGRESS)
            status = error_set(TUTTI_ERR_ARGUMENT, "tutti_start: request %zu is %s", marked,
                               request->persistent ? "still in progress, or listed twice"
                                                   : "not persistent");
        else
            status = request_admit(request);
        if (status != TUTTI_OK)
            break;
        request->outcome = request->status;
        request->status = TUTTI_IN_PROGRESS;
    }
    while (marked-- > 0)
        requests[marked]->status = requests[marked]->outcome;
    return status;
}

tutti_status_t tutti_start(tutti_request_t *const *requests, size_t count,
                           const tutti_call_t *given)
{
    tutti_call_t how;
    tutti_status_t status = read_how(given, &how);
    if (status != TUTTI_OK)
        return error_set(status, "tutti_start: %s", tutti_last_error());
    for (size_t i = 0; i < count; i++) {
        if (!requests || !requests[i])
            return error_set(TUTTI_ERR_ARGUMENT, "tutti_start: request %zu is NULL", i);
        if (requests[i]->team->context != requests[0]->team->context)
            return error_set(TUTTI_ERR_ARGUMENT,
                             "tutti_start: requests 0 and %zu belong to different jobs", i);
    }
    context_t *context = count ? requests[0]->team->context : NULL;
    if (!context || (status = context_enter(context)) != TUTTI_OK)
        return status;
    bool uses_device = false;
    for (size_t i = 0; i < count; i++) {
        tutti_request_t *request = requests[i];
        if (!request->persistent || request->status == TUTTI_IN_PROGRESS)
            continue;
        request->timeout = how.timeout > 0 ? how.timeout : request->prepared.timeout;
        request->call.stream = given ? how.stream : request->prepared.stream;
        request->call.enqueued = (given ? how.flags : request->prepared.flags) & TUTTI_ENQUEUE;
        uses_device |= request_uses_device(request);
    }
    status = admit_batch(requests, count);
    if (status == TUTTI_OK && uses_device)
        status = device_post(requests, count, &(tutti_status_t){TUTTI_OK});
    for (size_t i = 0; status == TUTTI_OK && !uses_device && i < count; i++)
        request_post(requests[i]);
    progress_notify(context);
    context_exit(context);
    return status;
}

tutti_status_t tutti_wait_for(tutti_request_t *request, double seconds)
{
    if (!request || isnan(seconds))
        return error_set(TUTTI_ERR_ARGUMENT, "%s",
                         request ? "the time to wait is not a number" : "the request is NULL");
    context_t *context = request->team->context;
    tutti_status_t status = context_enter(context);
    if (status != TUTTI_OK)
        return status;
    request->references++; /* on_done may free it */
    progress_wait(request, seconds <= 0     ? 0
                           : isinf(seconds) ? INFINITY
                                            : clock_seconds() + seconds);
    status = request_report(request);
    request_release(request);
    progress_notify(context);
    context_exit(context);
    return status;
}

tutti_status_t tutti_wait(tutti_request_t *request)
{
    return tutti_wait_for(request, INFINITY);
}

tutti_status_t tutti_test(tutti_request_t *request)
{
    return tutti_wait_for(request, 0);
}

tutti_status_t tutti_request_free(tutti_request_t *request)
{
    if (!request)
        return TUTTI_OK;
    context_t *context = request->team->context;
    tutti_status_t status = context_enter(context);
    if (status != TUTTI_OK)
        return status;
    if (request->status == TUTTI_IN_PROGRESS)
        status =
            error_set(TUTTI_ERR_ARGUMENT,
                      "tutti_request_free: %s is still in progress; wait for it, or abort its team",
                      request_describe(request).text);
    else
        request_release(request);
    context_exit(context);
    return status;
}
