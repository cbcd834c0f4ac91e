/* The life cycle of a call. Every call goes this one way, whoever makes it and however it waits.
 *
 *   IDLE       checked, and not posted; or it has ended, and `status` says how
 *   PREPARING  it is about to be posted, with others of a batch or after work on its stream
 *   QUEUED     it has its number, and waits for its slot
 *   BLOCKED    it has its slot, and waits for earlier calls whose buffers overlap its own
 *   RUNNING    its task has been posted to a library, and is advanced by the progress engine
 *   LAUNCHED   a launcher has put all its work on a stream; launch/launch.h has those calls
 *   ENDED      its buffers are the caller's again, and its on_done is due
 *
 * A call only moves down this list, and then back to IDLE. It skips the states in which it has
 * nothing to wait for, and a failure of its team ends it in any of them.
 *
 * The steps are compiled twice. A call that is `alone` is small and blocking, and finds its team
 * with no other collective. Nothing else can see it for as long as it keeps the lock, so it is put
 * on no list and gets no timer; it is tracked like any other only if it has to wait in earnest. All
 * of it expects context->lock. */
#ifndef CORE_REQUEST_LIFECYCLE_H
#define CORE_REQUEST_LIFECYCLE_H

#include "core/request/launch/launch.h"
#include "core/request/message.h"
#include "core/request/observers.h"
#include "core/request/slots.h"
#include "core/request/stream.h"

/* Starting a call of up to this size takes well under a microsecond. */
#define BRIEF_BYTES (4 * KIB)

/* A call that is alone is polled this often before it is tracked: about 10 us, or 100 over TCP. The
 * first polls go without a pause, which is worth 4% of a small call. */
enum { DIRECT_POLLS = 400, EAGER_POLLS = 32, POLLS_PER_TICK = 16 };

/* ---- lifecycle.c: the instance for all calls ---- */

/* Whether it may be posted now. It also chooses its score entry; see score_select. */
tutti_status_t request_admit(tutti_request_t *request, bool needs_slots);
void request_post(tutti_request_t *request);
/* Ends one that is in progress. With an error, its team has failed or is the reason. */
void request_end(tutti_request_t *request, tutti_status_t status);
/* Ends it at once, in place of posting it. */
void request_skip(tutti_request_t *request);
/* For progress_hooks_t. */
bool request_advance(runnable_t *runnable);

tutti_status_t request_refuse(const tutti_request_t *request);
void request_wake(tutti_waker_t *waker);
void request_track(tutti_request_t *request);
/* Somebody waits for this open-ended message, which is in progress. */
void request_rouse(tutti_request_t *request);
void request_untrack(tutti_request_t *request, tutti_status_t status);
void request_settle(tutti_request_t *request, tutti_status_t status);
void request_queue_callback(tutti_request_t *request);

/* ---- The steps ---- */

static inline void lifecycle_enter(tutti_request_t *request, request_state_t state)
{
    ASSERT(lock_is_held(&request->team->context->lock));
    ASSERT(state > request->state || (state == STATE_IDLE && request->state != STATE_IDLE));
    request->state = state;
}

/* Sets the task up to run that entry's algorithm. */
ALWAYS_INLINE void lifecycle_bind(tutti_request_t *request, const score_entry_t *entry)
{
    tutti_team_t *team = request->team;
    const job_lib_t *lib = &team->context->libs[entry->lib];
    tutti_task_t *task = &request->task;
    request->entry = entry;
    request->kind = REQUEST_COLLECTIVE;
    task->algorithm = entry->candidate.algorithm;
    if (!entry->is_plan) {
        request->ops = &lib->table->tasks;
        task->team = team->lib_states[entry->lib];
        return;
    }
    request->ops = &plan_task_ops;
    task->team = &team->calls->plans;
    task->transport = lib->transport;
    task->radix = entry->radix;
    if (traits_of(&request->args)->point_to_point) {
        request->kind = REQUEST_MESSAGE;
        request->ops = &message_task_ops;
    }
}

ALWAYS_INLINE tutti_status_t lifecycle_select(tutti_request_t *request, bool needs_slots)
{
    const tutti_team_t *team = request->team;
    if (UNLIKELY(team_status(team) != TUTTI_OK))
        return team_report(team);
    const score_entry_t *entry = score_select(&team->scores, &request->args, needs_slots);
    if (UNLIKELY(!entry))
        return request_refuse(request);
    lifecycle_bind(request, entry);
    if (UNLIKELY(request->args.memory == TUTTI_MEMORY_CUDA || request->task.enqueued ||
                 entry->pairs_with_launches))
        return stream_bind(request);
    request->on_stream = false;
    return TUTTI_OK;
}

/* Gives a collective its place in the team's order, which all ranks must give it. */
ALWAYS_INLINE void lifecycle_number(tutti_request_t *request)
{
    tutti_team_t *team = request->team;
    tutti_task_t *task = &request->task;
    task->sequence = history_posted(&team->state->history) + 1 + SEQUENCE_OFFSET;
    tutti_signature_t numbered = signature_numbered(request->signature, task->sequence);
    task->signature = signature_masked(numbered, team->state->history.hash);
    task->slot = slots_choose(team->calls, request->entry, &request->args);
    history_add(&team->state->history, numbered);
}

ALWAYS_INLINE void lifecycle_end(tutti_request_t *request, tutti_status_t status, bool alone)
{
    const tutti_task_ops_t *ops = request->ops;
    progress_t *progress = request->team->context->progress;
    ASSERT(status != TUTTI_IN_PROGRESS);
    if (alone || request->state == STATE_RUNNING || request->state == STATE_LAUNCHED) {
        if (UNLIKELY(status != TUTTI_OK) && ops->cancel)
            ops->cancel(&request->task);
        if (ops->finalize)
            ops->finalize(&request->task);
    }
    if (alone)
        slots_note_finished(request->team, request_sequence(request));
    else
        request_untrack(request, status);
    progress_remove(progress, &request->runnable);
    if (alone || request->kind != REQUEST_CREATE_TEAM)
        observers_see_end(request, status);
    request->status = status;
    lifecycle_enter(request, !alone && request->on_done ? STATE_ENDED : STATE_IDLE);
    if (request->state == STATE_ENDED)
        request_queue_callback(request);
}

/* The usual wait of a small call, in which only its own flags matter, or its own transport. */
static inline tutti_status_t lifecycle_poll(tutti_request_t *request)
{
    tutti_status_t (*progress)(tutti_task_t *) = request->ops->progress;
    const job_lib_t *lib = &request->team->context->libs[request->entry->lib];
    bool (*poll_transport)(void *, bool) = request->entry->is_plan ? lib->table->progress : NULL;
    for (int polls = 0; polls < DIRECT_POLLS; polls++) {
        if (poll_transport) {
            progress_note_poll(request->team->context->progress);
            poll_transport(lib->state, false);
        }
        if (polls % POLLS_PER_TICK == POLLS_PER_TICK - 1)
            observers_see_time(request, false);
        tutti_status_t status = progress(&request->task);
        if (status != TUTTI_IN_PROGRESS || (poll_transport && request->task.sleeps))
            return status;
        if (polls >= EAGER_POLLS)
            cpu_relax();
    }
    return TUTTI_IN_PROGRESS;
}

ALWAYS_INLINE void lifecycle_start(tutti_request_t *request, bool alone)
{
    const tutti_team_t *team = request->team;
    const tutti_task_ops_t *ops = request->ops;
    tutti_task_t *task = &request->task;
    if (alone ||
        (request->kind != REQUEST_CREATE_TEAM && !task->awaits_stream && !is_launch(request)))
        observers_see_start(request, !alone && request->was_queued);
    task->progressed = task->sleeps = false;
    tutti_status_t status = ops->init ? ops->init(task) : TUTTI_OK;
    if (status == TUTTI_OK) {
        lifecycle_enter(request, STATE_RUNNING);
        status = ops->post(task);
    }
    if (request->brief)
        observers_see_time(request, true);
    if (alone && status == TUTTI_IN_PROGRESS && !task->sleeps &&
        (request->entry->is_plan || team->group.one_host) && !team->context->job.oversubscribed &&
        team->context->progress->pending == 0)
        status = lifecycle_poll(request);
    request->timed = request->brief && status != TUTTI_IN_PROGRESS;
    if (alone && status == TUTTI_OK) {
        lifecycle_end(request, status, true);
        return;
    }
    DECLARE_CANCELLATION();
    if (alone) {
        cancellation_hold(&cancellation);
        request_track(request);
        slots_take(request);
    }
    request_settle(request, status);
}

ALWAYS_INLINE void lifecycle_post(tutti_request_t *request, bool alone)
{
    tutti_team_t *team = request->team;
    tutti_task_t *task = &request->task;
    bool takes_slot = alone || request->kind == REQUEST_COLLECTIVE;
    lifecycle_enter(request, STATE_QUEUED);
    task->waker.wake = request_wake;
    task->awaits_stream = !alone && request->ops == &stream_task_ops;
    if (alone || ((takes_slot || request->kind == REQUEST_LAUNCH) && !request->nested)) {
        lifecycle_number(request);
    } else if (!request->nested) {
        task->signature = request->signature;
        task->slot = 0;
    }
    request->brief = takes_slot && (alone || !request->entry->is_plan) &&
                     request->args.bytes <= BRIEF_BYTES && team->group.one_host &&
                     (alone || (!request->on_stream && slots_are_free(team)));
    request->timed = false;
    request->halted_by = -1;
    if (alone || request->kind != REQUEST_CREATE_TEAM)
        observers_see_post(request, alone);
    if (alone) {
        lifecycle_start(request, true);
        return;
    }
    request_track(request);
    if (!takes_slot || slots_enter(request))
        request_advance(&request->runnable);
    request->was_queued = true; /* if it is still to start */
}

#endif
