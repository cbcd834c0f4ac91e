#include "core/request/observers.h"

#include "core/diagnostics/meter.h"

static bool is_users(const tutti_request_t *request)
{
    return request->mode != MODE_INTERNAL || request->task.captured;
}

/* The recorder's times of a brief call are too coarse for a latency, so the call stops being one.
 */
static void meter_post(tutti_request_t *request)
{
    uint64_t now = recorder_ticks();
    if (request->record)
        request->record->posted = request->record->ended = now;
    request->brief = false;
    if (!traits_of(&request->args)->point_to_point)
        meter_begin_collective(request->team->state, request_sequence(request), now);
}

static void meter_end(const tutti_request_t *request, tutti_status_t status)
{
    team_state_t *team = request->team->state;
    team_meter_t *meter = &team->meter;
    const record_t *record = observers_record_of(request);
    bool is_collective = !traits_of(&request->args)->point_to_point;
    if (is_collective)
        meter_end_collective(team, record ? record->ended : recorder_ticks());
    if (status != TUTTI_OK || !is_users(request))
        return;
    meter_add(&observers_recorder(request)->metered_calls, 1);
    if (is_collective) {
        meter_add(&meter->collectives, 1);
        meter_add(&meter->collective_bytes, max_size(request->src_bytes, request->dst_bytes));
    } else if (request->args.collective == TUTTI_SEND) {
        meter_add(&meter->sends, 1);
        meter_add(&meter->sent_bytes, request->src_bytes);
    } else {
        meter_add(&meter->receives, 1);
    }
    if (record && !request->open_ended) {
        meter_add(&meter->timed_calls, 1);
        meter_add(&meter->timed_ticks, max_size(record->ended, record->posted) - record->posted);
    }
}

static void call_observers(const tutti_request_t *request, tutti_stage_t stage,
                           tutti_status_t status)
{
    const tutti_team_t *team = request->team;
    const recorder_t *recorder = observers_recorder(request);
    tutti_event_t event = {.stage = stage,
                           .status = status,
                           .id = request->record_id,
                           .sequence = request_sequence(request),
                           .team = team,
                           .team_name = team->rank_map->name,
                           .collective = traits_of(&request->args)->name,
                           .label = request->label,
                           .library = team->context->lib_names.names[request->entry->lib],
                           .algorithm = request->entry->name,
                           .src_bytes = request->src_bytes,
                           .dst_bytes = request->dst_bytes,
                           .blocking = request->mode == MODE_BLOCKING};
    error_is_urgent = true;
    for (int i = 0; i < recorder->observer_count; i++)
        recorder->observers[i].function(&event, recorder->observers[i].arg);
    error_is_urgent = false;
}

void observers_tell(tutti_request_t *request, tutti_stage_t stage, tutti_status_t status)
{
    const recorder_t *recorder = observers_recorder(request);
    if (request->nested)
        return;
    if (stage == TUTTI_POSTED && meter_is_running(recorder))
        meter_post(request);
    if (stage == TUTTI_ENDED && meter_is_running(recorder))
        meter_end(request, status);
    if (recorder->observer_count && is_users(request))
        call_observers(request, stage, status);
}

void observers_keep_text(const tutti_request_t *request, record_text_t kind, const char *text)
{
    context_t *context = request->team->context;
    lock_take(&context->watch);
    recorder_keep_text(context->recorder, kind, request->record_id, text);
    lock_release(&context->watch);
}

static tutti_status_t change(tutti_team_t *team, tutti_observer_t *observer, void *arg, bool add)
{
    SET_CALLER_ASIDE();
    const char *function = add ? "tutti_observe" : "tutti_unobserve";
    if (!observer)
        return error_set(TUTTI_ERR_ARGUMENT, "%s: the observer is NULL", function);
    tutti_status_t status = team_enter(team);
    if (status != TUTTI_OK)
        return error_within(function, status);
    context_t *context = team->context;
    int limit = MAX_OBSERVERS + (context->trace != NULL);
    if (add && !recorder_add_observer(context->recorder, observer, arg, limit))
        status = error_set(TUTTI_ERR_ARGUMENT, "%s: the job has eight observers already", function);
    if (!add && !recorder_remove_observer(context->recorder, observer, arg))
        status = error_set(TUTTI_ERR_ARGUMENT, "%s: there is no such observer", function);
    context_exit(context);
    return status;
}

tutti_status_t tutti_observe(tutti_team_t *team, tutti_observer_t *observer, void *arg)
{
    return change(team, observer, arg, true);
}

tutti_status_t tutti_unobserve(tutti_team_t *team, tutti_observer_t *observer, void *arg)
{
    return change(team, observer, arg, false);
}
