/* The steps of a call that the general way and the shortcut of submit.c have in common. All with
 * context->lock. */
#ifndef CORE_REQUEST_RUNNING_H
#define CORE_REQUEST_RUNNING_H

#include "core/diagnostics/observers.h"

/* Starting a call of up to this size takes well under a microsecond. */
#define BRIEF_BYTES (4 * KIB)

/* A library's own `test` is polled this often before anything else gets a turn: about 10 us.
 * The first polls go without a pause, which is worth 4% of a small call. */
enum { DIRECT_POLLS = 400, EAGER_POLLS = 32, POLLS_PER_TICK = 16 };

/* Gives it its deadline, its place in the team's order, and its record. */
ALWAYS_INLINE void request_enrol(tutti_request_t *request)
{
    tutti_team_t *team = request->team;
    context_t *context = team->context;
    tutti_args_t *call = &request->call;
    request->status = TUTTI_IN_PROGRESS;
    request->started = request->warned = request->timed = false;
    request->was_queued = request->ordered && team->current;
    request->brief = request->engine == &lib_engine && !request->was_queued &&
                     call->bytes <= BRIEF_BYTES && call->memory == TUTTI_MEMORY_HOST &&
                     team->group.one_host;
    request->limit = request->timeout > 0 ? request->timeout : team->timeout;
    request->posted_at = request->kind == REQUEST_BLOCKING ? 0 : clock_seconds();
    request->asked_at = request->peer_lost_at = 0;
    request->pass = context->passes - 1;

    call->launched = false;
    call->awaits_stream = request->engine == &device_engine;
    context->device_calls += request_uses_device(request);
    if (request->ordered) {
        call->sequence = history_posted(&team->history) + 1 + SEQUENCE_OFFSET;
        if (!request->inherits_signature)
            call->signature = signature_numbered(call->signature, call->sequence);
        history_add(&team->history, call->signature);
    }
    if (request->entry)
        observers_see_post(request);
    if (request->kind != REQUEST_INTERNAL && request->entry)
        team->last_entry = request->entry;
}

/* The usual wait of a small call, in which only its own flags matter. */
static inline tutti_status_t request_poll(tutti_request_t *request)
{
    const tutti_team_t *team = request->team;
    tutti_status_t (*test)(void *, tutti_args_t *) =
        team->context->libs[request->entry->lib].table->test;
    void *state = team->lib_states[request->entry->lib];
    for (int polls = 0; polls < DIRECT_POLLS; polls++) {
        if (polls % POLLS_PER_TICK == POLLS_PER_TICK - 1)
            observers_see_time(request, false);
        tutti_status_t status = test(state, &request->call);
        if (status != TUTTI_IN_PROGRESS) {
            request->timed = request->brief;
            return status;
        }
        if (polls >= EAGER_POLLS)
            cpu_relax();
    }
    return TUTTI_IN_PROGRESS;
}

#endif
