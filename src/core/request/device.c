#include "core/request/device.h"

#include <stdlib.h>

#include "core/diagnostics/observers.h"

/* ---- The engine ---- */

static tutti_status_t device_test(tutti_request_t *request)
{
    bool awaited = request->call.awaits_stream;
    tutti_status_t status = request->peer_lost_at > 0
                                ? TUTTI_IN_PROGRESS
                                : modules_streams()->test(request->call.state);
    if (awaited && !request->call.awaits_stream)
        observers_see_start(request);
    if (status == TUTTI_OK && request_is_message(request))
        p2p_finish(request, request->call.root);
    return status;
}

static void device_cancel(tutti_request_t *request)
{
    team_fail(request->team, request->outcome, "rank %d could not run %s: %s",
              request->team->context->job.rank, request_describe(request).text,
              tutti_status_string(request->outcome));
}

const engine_t device_engine = {device_test, device_test, device_cancel};

void device_end(tutti_request_t *request, tutti_status_t status)
{
    request->team->context->device_calls--;
    if (request->engine != &device_engine)
        return;
    modules_streams()->finish(request->call.state, status);
    if (request->call.captured)
        return;
    modules_streams()->forget(request->call.state);
    request->call.state = NULL;
}

bool device_is_left_to_caller(const tutti_request_t *request)
{
    return request->call.launches_late && !request->call.launched &&
           !pthread_equal(request->caller, pthread_self());
}

bool device_holds_back(const tutti_request_t *request)
{
    const tutti_args_t *call = &request->call;
    LIST_FOR_EACH (other, &request->team->context->running, tutti_request_t, link) {
        const tutti_args_t *earlier = &other->call;
        if (other->team == request->team && request_is_message(other) &&
            (!other->started || earlier->awaits_stream) && other->number < request->number &&
            earlier->collective == call->collective && earlier->tag == call->tag &&
            earlier->captured == call->captured &&
            (earlier->root == call->root || earlier->root == TUTTI_ANY_RANK ||
             call->root == TUTTI_ANY_RANK))
            return true;
    }
    return false;
}

/* ---- Posting. CUDA's calls may wait for a stream that waits for the progress thread, so none is
 * made with the lock. ---- */

typedef struct {
    tutti_request_t *request; /* the caller's, or its copy for a graph */
    void *state;
} entry_t;

static tutti_status_t check_stream(const tutti_request_t *request, bool *captures)
{
    const tutti_args_t *call = &request->call;
    *captures = modules_streams()->is_capturing(call->stream);
    if (*captures && !call->enqueued)
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "%s: its stream is being captured, which needs TUTTI_ENQUEUE",
                         request_describe(request).text);
    if (call->enqueued && call->collective == TUTTI_RECV && call->root == TUTTI_ANY_RANK)
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "a receive from TUTTI_ANY_RANK cannot have TUTTI_ENQUEUE");
    if (call->enqueued && call->memory != TUTTI_MEMORY_CUDA && (call->src.base || call->dst.base))
        return error_set(TUTTI_ERR_ARGUMENT, "%s: TUTTI_ENQUEUE needs CUDA memory",
                         request_describe(request).text);
    return TUTTI_OK;
}

static tutti_status_t prepare(entry_t *entry)
{
    tutti_request_t *request = entry->request;
    tutti_args_t *call = &request->call;
    const tutti_team_t *team = request->team;
    call->state = NULL;
    call->high_priority = team->high_priority;
    call->launches_late = call->enqueued;
    request->caller = pthread_self();
    if (request->engine != &device_engine)
        return TUTTI_OK;
    void *lib_state = NULL;
    for (int i = 0; i < team->context->lib_names.count; i++)
        if (team->open_libs >> i & 1 && team->context->libs[i].table->streams)
            lib_state = team->lib_states[i];
    const char *problem = modules_streams()->prepare(&team->group, lib_state, call, &entry->state);
    call->state = entry->state;
    return problem ? error_set(TUTTI_ERR_SYSTEM, "CUDA cannot prepare %s: %s",
                               request_describe(request).text, problem)
                   : TUTTI_OK;
}

static tutti_status_t prepare_all(tutti_request_t *const *requests, entry_t *entries, size_t count)
{
    tutti_status_t status = TUTTI_OK;
    for (size_t i = 0; i < count && status == TUTTI_OK; i++) {
        bool captures = false;
        entries[i].request = requests[i];
        if (!request_uses_device(requests[i]))
            continue;
        status = check_stream(requests[i], &captures);
        if (status == TUTTI_OK && captures)
            status = capture_copy(requests[i], &entries[i].request);
        if (status == TUTTI_OK)
            status = prepare(&entries[i]);
    }
    return status;
}

static void undo(tutti_request_t *const *requests, const entry_t *entries, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (entries[i].state) {
            modules_streams()->enqueue(entries[i].state, TUTTI_NO_PASS);
            modules_streams()->forget(entries[i].state);
        }
        if (entries[i].request && entries[i].request != requests[i])
            request_release(entries[i].request);
    }
}

static void enqueue_all(tutti_request_t *const *requests, const entry_t *entries, size_t count)
{
    for (int pass = 0; pass < TUTTI_PASSES; pass++)
        for (size_t i = 0; i < count; i++) {
            const char *problem =
                entries[i].state ? modules_streams()->enqueue(entries[i].state, pass) : NULL;
            if (problem)
                team_fail(requests[i]->team, TUTTI_ERR_SYSTEM,
                          "rank %d could not put %s on its stream: %s",
                          requests[i]->team->context->job.rank, request_describe(requests[i]).text,
                          problem);
        }
}

static tutti_status_t post_prepared(tutti_request_t *const *requests, const entry_t *entries,
                                    size_t count)
{
    context_t *context = requests[0]->team->context;
    bool enqueues = false;
    for (size_t i = 0; i < count; i++) {
        requests[i]->references++;
        enqueues |= requests[i]->call.enqueued;
        if (entries[i].request == requests[i]) {
            request_post(requests[i]);
            continue;
        }
        capture_keep(entries[i].request);
        request_skip(requests[i]);
    }
    /* Posting comes first, since a long call can fill the stream's queue. */
    if (enqueues) {
        progress_notify(context);
        pthread_mutex_unlock(&context->lock);
    }
    enqueue_all(requests, entries, count);
    if (enqueues)
        context_lock(context);
    tutti_status_t status = TUTTI_OK;
    for (size_t i = 0; i < count; i++) {
        if (entries[i].request == requests[i] && requests[i]->call.enqueued &&
            requests[i]->call.launches_late)
            progress_wait_for_launch(requests[i]);
        if (requests[i]->kind == REQUEST_DETACHED && requests[i]->on_done == request_ignore_end &&
            status == TUTTI_OK)
            status = team_report(requests[i]->team);
        request_release(requests[i]);
    }
    return status;
}

tutti_status_t device_post(tutti_request_t *const *requests, size_t count, tutti_status_t *outcome)
{
    context_t *context = requests[0]->team->context;
    entry_t single = {0};
    entry_t *entries = count == 1 ? &single : calloc(count, sizeof(*entries));
    tutti_status_t status = entries ? TUTTI_OK : error_no_memory();
    for (size_t i = 0; i < count && status == TUTTI_OK; i++)
        if (requests[i]->call.enqueued && !context->has_progress_thread)
            status = progress_start_thread(context);
    if (status == TUTTI_OK) {
        pthread_mutex_unlock(&context->lock);
        status = prepare_all(requests, entries, count);
        context_lock(context);
        if (status == TUTTI_OK)
            *outcome = post_prepared(requests, entries, count);
        else
            undo(requests, entries, count);
    }
    if (count > 1)
        free(entries);
    return status;
}
