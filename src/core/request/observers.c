#include "core/diagnostics/observers.h"

void observers_tell(const tutti_request_t *request, tutti_stage_t stage, tutti_status_t status)
{
    const tutti_team_t *team = request->team;
    const recorder_t *recorder = &team->context->recorder;
    if (request->kind == REQUEST_INTERNAL && (!request->call.captured || request->delegated))
        return;
    tutti_event_t event = {stage,
                           status,
                           request->number,
                           request_sequence(request),
                           team,
                           team->rank_map->name,
                           collective_traits[request->call.collective].name,
                           request->label,
                           team->context->lib_names.names[request->entry->lib],
                           request->entry->name,
                           request->src_bytes,
                           request->dst_bytes,
                           request->kind == REQUEST_BLOCKING};
    for (int i = 0; i < recorder->observer_count; i++)
        recorder->observers[i].function(&event, recorder->observers[i].arg);
}

void observers_keep_stack(const tutti_request_t *request)
{
    context_t *context = request->team->context;
    pthread_mutex_lock(&context->watch);
    recorder_keep_stack(&context->recorder, request->number, request->stack);
    pthread_mutex_unlock(&context->watch);
}

bool observers_add(recorder_t *recorder, tutti_observer_t *observer, void *arg, int limit)
{
    if (recorder->observer_count >= limit)
        return false;
    recorder->observers[recorder->observer_count].function = observer;
    recorder->observers[recorder->observer_count++].arg = arg;
    return true;
}

static bool remove_observer(recorder_t *recorder, tutti_observer_t *observer, void *arg)
{
    for (int i = 0; i < recorder->observer_count; i++)
        if (recorder->observers[i].function == observer && recorder->observers[i].arg == arg) {
            memmove(&recorder->observers[i], &recorder->observers[i + 1],
                    (size_t)(--recorder->observer_count - i) * sizeof(recorder->observers[0]));
            return true;
        }
    return false;
}

static tutti_status_t change(tutti_team_t *team, tutti_observer_t *observer, void *arg, bool add)
{
    const char *function = add ? "tutti_observe" : "tutti_unobserve";
    if (!team || !observer)
        return error_set(TUTTI_ERR_ARGUMENT, "%s: the %s is NULL", function,
                         team ? "observer" : "team");
    context_t *context = team->context;
    tutti_status_t status = context_enter(context);
    if (status != TUTTI_OK)
        return status;
    if (add ? !observers_add(&context->recorder, observer, arg,
                             MAX_OBSERVERS + (context->trace != NULL))
            : !remove_observer(&context->recorder, observer, arg))
        status =
            error_set(TUTTI_ERR_ARGUMENT, "%s: %s", function,
                      add ? "the job has eight observers already" : "there is no such observer");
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
