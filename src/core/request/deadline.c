#include "core/request/deadline.h"

#include <math.h>

#include "core/context/clock.h"
#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/control/monitor.h"
#include "core/diagnostics/event_log.h"
#include "core/request/launch/launch.h"
#include "core/request/slots.h"
#include "utils/text.h"

#define STALL_QUERY_POLL 0.005

/* See gets_extension. */
#define EXTENSION_STEP_SECONDS 0.1
#define MAX_EXTENSION_SECONDS 30.0
enum { QUIET_LOOKS = 2 };

static void set_timer(tutti_request_t *request, double due)
{
    const context_t *context = request->team->context;
    timer_set(&context->progress->timers, &request->deadline.timer,
              due > 0 ? context_clock_to_monotonic(context, due) : 0);
}

static void start_clock(tutti_request_t *request, double now)
{
    request->deadline.posted_at = now;
    request->deadline.attended = request->team->context->progress->attended;
}

static double next_report(const tutti_request_t *request)
{
    return request->deadline.posted_at +
           min_double(request->deadline.warn_after, request->deadline.limit);
}

static bool watches_peer(const tutti_request_t *request)
{
    return request->kind == REQUEST_MESSAGE && !request->nested &&
           request->team->calls->has_changed;
}

/* A blocking call's clock starts when its timer first expires, which is as soon as it waits for
 * long enough to look at the time. */
void deadline_arm(tutti_request_t *request)
{
    deadline_t *deadline = &request->deadline;
    *deadline = (deadline_t){.limit = request->timeout, .warn_after = WARNING_SECONDS};
    timer_init(&deadline->timer);
    /* A team's creation times out through its exchanges, and a nested call through its outer one.
     */
    if (request->kind == REQUEST_CREATE_TEAM)
        deadline->limit = 0;
    else if (deadline->limit == 0 && !request->nested)
        deadline->limit = request->team->timeout;
    if (deadline->limit == 0 || request->is_dormant)
        return;
    if (request->mode != MODE_BLOCKING)
        start_clock(request, context_clock(request->team->context));
    set_timer(request,
              deadline->posted_at == 0 || watches_peer(request) ? 0 : next_report(request));
}

void deadline_restart(tutti_request_t *request)
{
    start_clock(request, context_clock(request->team->context));
    bool is_urgent = watches_peer(request) || request->deadline.blamed_at > 0;
    set_timer(request, is_urgent ? 0 : next_report(request));
}

void deadline_blame(tutti_request_t *request, tutti_status_t status, int world_rank)
{
    if (request->deadline.blamed_at > 0)
        return;
    request->deadline.pending_failure = status;
    request->deadline.culprit = world_rank;
    request->deadline.blamed_at = context_clock(request->team->context);
    set_timer(request, 0);
}

void deadline_recheck(tutti_request_t *request)
{
    set_timer(request, 0);
}

/* ---- When the timer expires. Both checks return when to look again. ---- */

static void fail_for_culprit(const tutti_request_t *request)
{
    const tutti_team_t *team = request->team;
    const context_t *context = team->context;
    if (request->deadline.pending_failure == TUTTI_ERR_PEER_LOST)
        team_state_fail(team->state, TUTTI_ERR_PEER_LOST,
                        "%s has left or cannot be reached, and rank %d still needs it for %s",
                        peer_name(context, request->deadline.culprit).text, context->job.rank,
                        request_describe(request).text);
    else
        team_state_fail(team->state, TUTTI_ERR_MISMATCH,
                        "the ranks made different calls: %s and %s disagree on one of the calls "
                        "before %s, which their dumps can show",
                        peer_name(context, context->job.rank).text,
                        peer_name(context, request->deadline.culprit).text,
                        request_describe(request).text);
}

/* The report of a peer's departure can overtake the messages that the peer sent before it left. */
static bool message_may_yet_arrive(const tutti_request_t *request)
{
    const tutti_team_t *team = request->team;
    const job_lib_t *lib = &team->context->libs[request->entry->lib];
    int peer = request->args.root;
    if (request->args.collective != TUTTI_RECV || !lib->table->has_all_from)
        return false;
    double since = context_clock_to_monotonic(team->context, request->deadline.blamed_at);
    bool has_all = true;
    for (int rank = max_int(peer, 0); rank < (peer == TUTTI_ANY_RANK ? team->group.size : peer + 1);
         rank++)
        has_all &= lib->table->has_all_from(lib->state, team->group.world_ranks[rank], since);
    return !has_all;
}

static double check_peer(tutti_request_t *request, double now)
{
    tutti_team_t *team = request->team;
    int departed =
        watches_peer(request) ? monitor_departed_peer(team->state, request->args.root) : -1;
    if (departed >= 0)
        deadline_blame(request, TUTTI_ERR_PEER_LOST, departed);
    if (request->deadline.blamed_at == 0)
        return INFINITY;
    bool must_wait = departed >= 0 && request->halted_by < 0 && message_may_yet_arrive(request);
    if (now < request->deadline.blamed_at + GRACE_SECONDS)
        return request->deadline.blamed_at + GRACE_SECONDS;
    if (must_wait)
        return now + GRACE_SECONDS;
    fail_for_culprit(request);
    return INFINITY;
}

/* Of a team's collectives only the oldest warns, since the others may be waiting for it. */
static bool may_warn(const tutti_request_t *request)
{
    return request->state >= STATE_RUNNING &&
           request_sequence(request) <= request->team->state->finished + 1;
}

static void warn(const tutti_request_t *request, double waited, const char *explanation)
{
    const tutti_team_t *team = request->team;
    char text[ERROR_BYTES];
    text_format(text, sizeof(text), "%s on %s has waited %.0f s: %s",
                request_describe(request).text, rank_map_title(team->rank_map).text, waited,
                explanation);
    event_log_advise_diagnosis(team->context, text, sizeof(text));
    event_log_warn_of_stall(team->state, request_sequence(request), "%s", text);
}

/* The earlier of the team's collectives are the ones that hold this one up, so the oldest of them
 * reports a timeout, if its own time is up too. */
static bool leaves_timeout_to_older(const tutti_request_t *request, double now)
{
    const tutti_request_t *oldest = slots_oldest(request->team);
    bool is_numbered = request->kind == REQUEST_COLLECTIVE ||
                       (request->kind == REQUEST_LAUNCH && !request->nested);
    return is_numbered && oldest && oldest != request && oldest->deadline.posted_at > 0 &&
           oldest->deadline.limit > 0 && now >= oldest->deadline.posted_at + oldest->deadline.limit;
}

/* The ways in which streams deadlock, which no rank's progress report shows. */
static void explain_streams(const tutti_team_t *team, char *text, size_t capacity)
{
    int queues = team->context->job.gpu.queues;
    if (queues == 1)
        text_append(text, capacity,
                    "; with CUDA_DEVICE_MAX_CONNECTIONS=1 a call that waits holds up the later "
                    "work of all streams, so enqueue a send and a receive as one batch");
    else if (team_ranks_in_process(team) > 1)
        text_append(text, capacity,
                    "; threads on one GPU can hold each other up with the default stream, with "
                    "cudaFree, or with more than CUDA_DEVICE_MAX_CONNECTIONS=%d streams that wait",
                    queues);
}

/* A call whose time ran out while no thread polled may lack nothing but this rank's own steps. So
 * it gets an extension, which lasts until the rank makes no more progress, and at most for as long
 * as the call was left alone. */
static bool gets_extension(tutti_request_t *request, double now)
{
    deadline_t *deadline = &request->deadline;
    progress_t *progress = request->team->context->progress;
    if (deadline->extension_ends == 0) {
        double left_alone = now - deadline->posted_at - (progress->attended - deadline->attended);
        deadline->extension_ends = now + min_double(left_alone, MAX_EXTENSION_SECONDS);
        if (left_alone < min_double(EXTENSION_STEP_SECONDS, deadline->limit / 2))
            deadline->quiet_looks = QUIET_LOOKS;
    } else if (deadline->quiet_looks < QUIET_LOOKS) {
        bool got_further = progress->productive_turns != deadline->productive_turns;
        deadline->quiet_looks =
            got_further && now < deadline->extension_ends ? 0 : deadline->quiet_looks + 1;
    }
    deadline->productive_turns = progress->productive_turns;
    progress->wants_thorough_pass |= deadline->quiet_looks < QUIET_LOOKS;
    return deadline->quiet_looks < QUIET_LOOKS;
}

static double check_stall(tutti_request_t *request, double now)
{
    deadline_t *deadline = &request->deadline;
    tutti_team_t *team = request->team;
    if (deadline->posted_at == 0)
        start_clock(request, now);
    double waited = now - deadline->posted_at;
    if (waited >= deadline->warn_after && !may_warn(request))
        deadline->warn_after = waited + WARNING_SECONDS;
    if (now < next_report(request))
        return next_report(request);
    if (now >= deadline->posted_at + deadline->limit && gets_extension(request, now))
        return now + EXTENSION_STEP_SECONDS;
    if (leaves_timeout_to_older(request, now))
        return now + GRACE_SECONDS;

    if (deadline->asked_at == 0)
        deadline->asked_at = now;
    stall_question_t question = {request_sequence(request),
                                 request->kind == REQUEST_MESSAGE ? request_message_id(request) : 0,
                                 deadline->posted_at, deadline->asked_at,
                                 .is_warning = now < deadline->posted_at + deadline->limit};
    char explanation[1000];
    stall_verdict_t result =
        monitor_explain(team->state, &question, explanation, sizeof(explanation));
    if (result == STALL_PENDING)
        return now + STALL_QUERY_POLL;
    deadline->asked_at = 0;
    deadline->warn_after = result == STALL_POSTPONED ? waited + WARNING_SECONDS : INFINITY;
    if (result != STALL_EXPLAINED)
        return next_report(request);
    if (is_launch(request))
        launch_explain(request, explanation, sizeof(explanation));
    const tutti_task_t *task = &request->task;
    if (request->on_stream && (task->enqueued || task->launches_late || task->is_followed))
        explain_streams(team, explanation, sizeof(explanation));
    if (!question.is_warning) {
        team_state_fail(team->state, TUTTI_ERR_TIMEOUT, "%s timed out on rank %d after %g s: %s",
                        request_describe(request).text, team->context->job.rank, deadline->limit,
                        explanation);
        return INFINITY;
    }
    warn(request, waited, explanation);
    return next_report(request);
}

void deadline_expire(wheel_timer_t *timer)
{
    tutti_request_t *request = CONTAINER_OF(timer, tutti_request_t, deadline.timer);
    if (team_status(request->team) != TUTTI_OK || request->is_dormant)
        return;
    double now = context_clock(request->team->context);
    double due = check_peer(request, now);
    if (request->deadline.limit > 0 && team_status(request->team) == TUTTI_OK)
        due = min_double(due, check_stall(request, now));
    set_timer(request, due);
}
