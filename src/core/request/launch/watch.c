/* Watches the teams that have launchers, for what no request is polled for: a connection in the
 * background, and the kernels of graphs. */
#include <math.h>
#include <string.h>

#include "core/context/clock.h"
#include "core/context/peers.h"
#include "core/control/monitor.h"
#include "core/diagnostics/event_log.h"
#include "core/request/deadline.h"
#include "core/request/launch/internal.h"
#include "core/request/message.h"
#include "utils/text.h"

/* ---- Replays ---- */

static call_text_t describe_wait(const tutti_device_wait_t *wait)
{
    call_text_t result;
    if (!collective_traits[wait->collective].point_to_point)
        return signature_describe(wait->signature);
    text_format(result.text, sizeof(result.text), "%s", collective_traits[wait->collective].name);
    return result;
}

static void explain_replay(const tutti_team_t *team, const tutti_device_wait_t *wait, char *text,
                           size_t capacity)
{
    if (wait->peer < 0)
        text_format(text, capacity, "it is waiting for a rank that has not replayed it");
    else
        text_format(text, capacity, "it is waiting for %s, which has not replayed it",
                    peer_name(team->context, team->group.world_ranks[wait->peer]).text);
}

static void watch_replay(launches_t *launches, const tutti_device_wait_t *wait, double now)
{
    const tutti_team_t *team = launches->team;
    const context_t *context = team->context;
    if (wait->id != launches->replay_wait.id)
        launches->replay_wait = (replay_wait_t){wait->id, now, false};
    double waited = now - launches->replay_wait.since;
    double limit = launches->replay_timeout > 0 ? launches->replay_timeout : team->timeout;
    int departed = waited > GRACE_SECONDS && wait->peer >= 0
                       ? monitor_departed_peer(team->state, wait->peer)
                       : -1;
    char text[ERROR_BYTES];
    if (departed >= 0) {
        team_state_fail(team->state, TUTTI_ERR_PEER_LOST,
                        "%s has left, and rank %d still needs it for %s in a graph",
                        peer_name(context, departed).text, context->job.rank,
                        describe_wait(wait).text);
    } else if (waited >= limit) {
        explain_replay(team, wait, text, sizeof(text));
        team_state_fail(team->state, TUTTI_ERR_TIMEOUT,
                        "%s in a graph timed out on rank %d after %g s: %s",
                        describe_wait(wait).text, context->job.rank, limit, text);
    } else if (waited >= WARNING_SECONDS && !launches->replay_wait.has_warned) {
        launches->replay_wait.has_warned = true;
        text_format(text, sizeof(text),
                    "%s in a graph on %s has waited %.0f s: ", describe_wait(wait).text,
                    rank_map_title(team->rank_map).text, waited);
        explain_replay(team, wait, text + strlen(text), sizeof(text) - strlen(text));
        log_line(&context->settings.logger, TUTTI_LOG_WARN, "%s", text);
        event_log_write(context, "stall", team->state, 0, hash_mix(team->group.id, wait->id), text);
    }
}

static void watch_team(launches_t *launches, double now)
{
    tutti_team_t *team = launches->team;
    for (unsigned left = launches->used_libs; left && team_status(team) == TUTTI_OK;
         left &= left - 1) {
        int lib = __builtin_ctz(left);
        tutti_device_wait_t wait;
        if (launcher_at(team, lib)->check(team->lib_states[lib]) >= 0 &&
            launcher_at(team, lib)->is_waiting(team->lib_states[lib], true, &wait)) {
            watch_replay(launches, &wait, now);
            break;
        }
    }
    if (team_status(team) != TUTTI_OK && !team->destroyed)
        launches_abort(team);
}

bool launches_poll(context_t *context)
{
    requests_t *requests = context->requests;
    bool has_connected = false;
    if (requests->connecting > 0)
        LIST_FOR_EACH (launches, &requests->launches, launches_t, link)
            if (launches->connection == TEAM_CONNECTING)
                has_connected |= launches_connect(launches) == TUTTI_OK;
    double now = context_clock(context);
    if (now < requests->watched_at + PROGRESS_WATCH_SECONDS / 2)
        return has_connected;
    requests->watched_at = now;
    LIST_FOR_EACH (launches, &requests->launches, launches_t, link)
        watch_team(launches, now);
    return has_connected;
}

/* ---- Reports ---- */

void launch_explain(const tutti_request_t *request, char *text, size_t capacity)
{
    const tutti_team_t *team = request->team;
    const context_t *context = team->context;
    const launch_state_t *state = launch_state_of(request);
    const tutti_launcher_t *launcher = launcher_of(request);
    tutti_device_wait_t wait;
    if (request->state == STATE_RUNNING && state->input_event)
        text_append(text, capacity, ". The stream of rank %d has not come to the call",
                    context->job.rank);
    if (request->state != STATE_LAUNCHED || completion_test(request) == TUTTI_OK)
        return;
    bool is_waiting = launcher->is_waiting(request->task.team, false, &wait);
    if (is_waiting && wait.peer >= 0)
        text_append(text, capacity, ". Its kernel is waiting for that of %s",
                    peer_name(context, team->group.world_ranks[wait.peer]).text);
    else if (!is_waiting && launcher->finds_mismatches)
        text_append(text, capacity, ". The stream of rank %d has not come to the call",
                    context->job.rank);
    else
        text_append(text, capacity,
                    ". It is launched, so some rank's stream may be held up by "
                    "earlier work");
}

tutti_status_t launches_report_mismatch(const tutti_group_t *group, tutti_signature_t own, int rank,
                                        tutti_signature_t theirs)
{
    const tutti_team_t *team = (const tutti_team_t *)group;
    const context_t *context = team->context;
    LIST_FOR_EACH (state, &team->calls->launches->collectives.requests, launch_state_t, link) {
        tutti_task_t *task = &state->request->task;
        if (task->captured || !tutti_same_call(task->signature, own))
            continue;
        if (state->request->halted_by < 0)
            tutti_wake(&task->waker);
        return task_mismatch(task, rank, theirs);
    }
    return team_state_fail(
        team->state, TUTTI_ERR_MISMATCH,
        "the ranks replayed different calls: %s has %s in its graph, but %s has %s",
        peer_name(context, context->job.rank).text, signature_describe(own).text,
        peer_name(context, group->world_ranks[rank]).text, signature_describe(theirs).text);
}

/* ---- Before a team goes ---- */

static bool is_done_on_device(const launch_queue_t *queue)
{
    LIST_FOR_EACH (state, &queue->requests, launch_state_t, link)
        if (state->phase != LAUNCH_LAUNCHED || completion_test(state->request) != TUTTI_OK)
            return false;
    return true;
}

static bool is_settled(void *arg)
{
    const tutti_team_t *team = arg;
    return team->destroyed || team_status(team) != TUTTI_OK ||
           team->calls->launches->in_flight == 0;
}

static bool is_finishing(const launches_t *launches)
{
    bool is_done = !is_settled(launches->team) && is_done_on_device(&launches->collectives);
    LIST_FOR_EACH (queue, &launches->message_queues, launch_queue_t, link)
        is_done = is_done && is_done_on_device(queue);
    return is_done;
}

static tutti_team_t *find_finishing(const context_t *context, const tutti_team_t *only)
{
    if (only)
        return !only->destroyed && only->calls->launches && is_finishing(only->calls->launches)
                   ? only->calls->launches->team
                   : NULL;
    LIST_FOR_EACH (launches, &context->requests->launches, launches_t, link)
        if (is_finishing(launches))
            return launches->team;
    return NULL;
}

bool launches_flush(tutti_team_t *team, double seconds)
{
    context_t *context = team->context;
    if (context->closed || !find_finishing(context, team))
        return true;
    progress_wait(context->progress, is_settled, NULL, team, isinf(seconds) ? INFINITY : -seconds);
    return is_settled(team);
}

void launches_finish(context_t *context, tutti_team_t *only)
{
    for (tutti_team_t *team; !context->closed && (team = find_finishing(context, only)) != NULL;) {
        team->references++;
        progress_wait(context->progress, is_settled, NULL, team, INFINITY);
        team_release(team);
    }
}
