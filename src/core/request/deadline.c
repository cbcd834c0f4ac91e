/* What happens to a call that waits: a warning, and at its timeout a failure, both of which say
 * whom it waits for. */
#include <inttypes.h>

#include "core/control/monitor.h"
#include "core/diagnostics/event_log.h"
#include "core/request/request.h"
#include "utils/text.h"

#define WARNING_SECONDS 30.0
/* A peer's last messages, or the news of why it went, may be slower than the news that it did. */
#define GRACE_SECONDS 0.8
#define LONGEST_SLEEP 0.25
/* A GPU cannot ring a doorbell, so a rank that may be waiting for one only naps. */
#define DEVICE_NAP 100e-6
#define STALL_QUERY_POLL 0.005

uint64_t request_p2p_wait(const tutti_request_t *request)
{
    const tutti_args_t *call = &request->call;
    return p2p_pack(call->collective,
                    call->root == TUTTI_ANY_RANK ? -1
                                                 : request->team->group.world_ranks[call->root],
                    call->tag);
}

call_text_t request_describe(const tutti_request_t *request)
{
    call_text_t result = request_is_message(request) ? p2p_describe(request_p2p_wait(request))
                                                     : signature_describe(request->call.signature);
    if (request_sequence(request))
        text_append(result.text, sizeof(result.text), " #%" PRIu64, request_sequence(request));
    if (*request->label)
        text_append(result.text, sizeof(result.text), " \"%s\"", request->label);
    return result;
}

static void check_peer(tutti_request_t *request, double now)
{
    tutti_team_t *team = request->team;
    const overlay_t *overlay = &team->context->overlay;
    if (request_is_message(request)) {
        atomic_store_explicit(&team->p2p_wait, request_p2p_wait(request), memory_order_relaxed);
        if (request->peer_lost_at == 0 &&
            (request->lost_peer = monitor_departed_peer(team, request->call.root)) >= 0)
            request->peer_lost_at = now;
    }
    if (request->peer_lost_at > 0 && now > request->peer_lost_at + GRACE_SECONDS)
        team_fail(team, TUTTI_ERR_PEER_LOST,
                  "%s has left or cannot be reached, and rank %d still needs it for %s",
                  overlay_name(overlay, request->lost_peer).text, overlay->rank,
                  request_describe(request).text);
}

static void report_stall(tutti_request_t *request, bool fatal, double waited,
                         const char *explanation)
{
    tutti_team_t *team = request->team;
    context_t *context = team->context;
    if (fatal) {
        team_fail(team, TUTTI_ERR_TIMEOUT, "%s timed out on rank %d after %g s: %s",
                  request_describe(request).text, context->job.rank, request->limit, explanation);
        return;
    }
    char text[ERROR_BYTES];
    text_format(text, sizeof(text),
                "%s on team \"%s\" has waited %.0f s: %s. `tutti diagnose --job %s` tells more",
                request_describe(request).text, team->rank_map->name, waited, explanation,
                context->job_id);
    log_line(&context->settings.logger, TUTTI_LOG_WARN, "%s", text);
    event_log_write(context, "stall", team, request_sequence(request),
                    hash_mix(team->group.id, request_sequence(request)), text);
    request->warned = true;
}

static double check(tutti_request_t *request, double now)
{
    tutti_team_t *team = request->team;
    if (request->posted_at == 0)
        request->posted_at = now;
    /* Making a team, and a library's nested calls, have requests above or below that count. */
    if (!request->entry || team_status(team) != TUTTI_OK)
        return now + LONGEST_SLEEP;
    check_peer(request, now);
    bool may_warn = request->started && !request->warned && request->limit > WARNING_SECONDS;
    double due = request->posted_at + (may_warn ? WARNING_SECONDS : request->limit);
    if (team->owner != team || request->delegated)
        return now + LONGEST_SLEEP;
    if (now < due)
        return due;
    if (request->asked_at == 0)
        monitor_ask(team, request->asked_at = now);
    const tutti_request_t *oldest =
        request->ordered && !request->call.launched ? team->current : request;
    char explanation[1000];
    if (!monitor_explain(team, request_sequence(oldest),
                         request->ordered ? 0 : request_p2p_wait(request), request->asked_at,
                         explanation, sizeof(explanation)))
        return now + STALL_QUERY_POLL;
    request->asked_at = 0;
    report_stall(request, now >= request->posted_at + request->limit, now - request->posted_at,
                 explanation);
    return now;
}

double deadlines_check(context_t *context, double now)
{
    double next = now + (context->device_calls || !list_empty(&context->captures) ? DEVICE_NAP
                                                                                  : LONGEST_SLEEP);
    LIST_FOR_EACH (request, &context->running, tutti_request_t, link) {
        next = min_double(next, check(request, now));
        if (request != request->team->current)
            continue;
        LIST_FOR_EACH (queued, &request->team->queue, tutti_request_t, link)
            next = min_double(next, check(queued, now));
    }
    return next;
}
