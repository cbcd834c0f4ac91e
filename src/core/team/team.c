/* A team's life after creation, and the calls that only look at one. */
#include "core/team/team.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/control/monitor.h"
#include "core/request/device.h"
#include "core/request/request.h"
#include "utils/text.h"

tutti_team_t *team_new(context_t *context, tutti_team_t *owner, uint64_t id, const int *world_ranks,
                       int size, const char *name)
{
    tutti_team_t *team = calloc(1, sizeof(*team));
    rank_map_t *rank_map = rank_map_new(id, world_ranks, size, name);
    if (!team || !rank_map || !monitor_prepare_team(team)) {
        free(team);
        free(rank_map);
        return NULL;
    }
    team->group = (tutti_group_t){&context->job, id, .size = size, .world_ranks = rank_map->ranks,
                                  .one_host = true};
    for (int rank = 0; rank < size; rank++) {
        if (world_ranks[rank] == context->job.rank)
            team->group.rank = rank;
        team->group.one_host &= context->localities[world_ranks[rank]].host ==
                                context->localities[context->job.rank].host;
    }
    team->context = context;
    team->owner = owner ? owner : team;
    team->references = 1;
    team->rank_map = rank_map;
    team->next_plan = NEAR_WRAP_32;
    team->timeout = context->settings.values[SETTING_TIMEOUT].number;
    team->high_priority = setting_int(&context->settings, SETTING_CUDA_STREAM_PRIORITY);
    list_init(&team->queue);
    list_init(&team->sub_teams);
    list_init(&team->sibling);
    list_init(&team->link);
    context->references++;
    if (owner) {
        owner->references++;
        return team;
    }
    context->live_teams++;
    pthread_mutex_lock(&context->watch);
    list_append(&context->teams[id % TEAM_BUCKETS], &team->link);
    monitor_catch_up(team);
    pthread_mutex_unlock(&context->watch);
    return team;
}

void team_release(tutti_team_t *team)
{
    while (team && --team->references == 0) {
        tutti_team_t *owner = team->owner == team ? NULL : team->owner;
        context_t *context = team->context;
        rank_map_release(team->rank_map);
        context->references--;
        monitor_free_team(team);
        score_free(&team->scores);
        free(team->created.keys);
        free(team);
        team = owner;
    }
}

tutti_team_t *team_find(context_t *context, uint64_t id)
{
    LIST_FOR_EACH (team, &context->teams[id % TEAM_BUCKETS], tutti_team_t, link)
        if (team->group.id == id)
            return team;
    return NULL;
}

int team_rank_of(const tutti_team_t *team, int world_rank)
{
    if (world_rank >= 0 && world_rank < team->group.size &&
        team->group.world_ranks[world_rank] == world_rank)
        return world_rank;
    for (int rank = 0; rank < team->group.size; rank++)
        if (team->group.world_ranks[rank] == world_rank)
            return rank;
    return -1;
}

tutti_status_t team_report(const tutti_team_t *team)
{
    tutti_status_t status = team_status(team);
    return status == TUTTI_OK ? status : error_set(status, "%s", team->owner->error);
}

static void retire(tutti_team_t *team, const char *why)
{
    context_t *context = team->context;
    pthread_mutex_lock(&context->watch);
    if (!list_empty(&team->link)) {
        monitor_note_departure(team);
        recorder_keep_rank_map(&context->recorder, team->rank_map);
    }
    list_remove(&team->link);
    team_mark_closed(team, why);
    pthread_mutex_unlock(&context->watch);
    requests_end_failed(team);
    captures_drop(team);
}

void teams_retire(context_t *context)
{
    /* Ending a request can destroy the team that it was making, so each search starts afresh. */
    for (list_t *bucket = context->teams; bucket < context->teams + TEAM_BUCKETS; bucket++)
        while (!list_empty(bucket))
            retire(LIST_FIRST(bucket, tutti_team_t, link),
                   "the process is exiting and has left the job");
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as libraries nest their sub-teams */
void team_destroy(tutti_team_t *team)
{
    context_t *context = team->context;
    team->destroyed = true;
    if (team->graph_team)
        team_destroy(team->graph_team);
    if (team->owner == team) {
        if (requests_pending(team))
            team_fail(team, TUTTI_ERR_ABORTED,
                      "%s destroyed the team while it had calls in progress",
                      overlay_name(&context->overlay, context->job.rank).text);
        retire(team, "the team has been destroyed");
        context->live_teams--;
    }
    team_close_libs(team);
    while (!list_empty(&team->sub_teams))
        team_destroy(LIST_FIRST(&team->sub_teams, tutti_team_t, sibling));
    list_remove(&team->sibling);
    runner_free(&team->runner);
    for (int i = 0; i < CACHED_PLANS; i++)
        plan_free(&team->plans[i].plan);
    team_release(team);
}

tutti_status_t tutti_team_destroy(tutti_team_t *team)
{
    if (!team)
        return TUTTI_OK;
    context_t *context = team->context;
    tutti_status_t status = context_enter(context);
    if (status != TUTTI_OK)
        return status;
    context->references++;
    /* A stream may have finished a call that nobody has looked at since. */
    if (context->device_calls)
        progress_once(context);
    team_destroy(team);
    if (context->live_teams == 0)
        context_close(context);
    progress_run_callbacks(context);
    context->references--;
    context_exit(context);
    return TUTTI_OK;
}

tutti_status_t tutti_team_abort(tutti_team_t *team, const char *reason)
{
    if (!team)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_team_abort: the team is NULL");
    context_t *context = team->context;
    if (context->fork_count != process_fork_count)
        return context_refuse_child();
    team_fail(team, TUTTI_ERR_ABORTED, "%s aborted it: %.800s",
              overlay_name(&context->overlay, context->job.rank).text,
              reason ? reason : "no reason given");
    return TUTTI_OK;
}

static tutti_status_t set_text(tutti_team_t *team, char *field, size_t capacity, const char *key,
                               const char *value)
{
    if (strlen(value) >= capacity)
        return error_set(TUTTI_ERR_ARGUMENT, "%s is limited to %zu bytes", key, capacity - 1);
    pthread_mutex_lock(&team->context->watch);
    text_format(field, capacity, "%s", value);
    pthread_mutex_unlock(&team->context->watch);
    return TUTTI_OK;
}

static tutti_status_t set(tutti_team_t *team, const char *key, const char *value)
{
    if (strcasecmp(key, "NAME") == 0)
        return set_text(team, team->rank_map->name, sizeof(team->rank_map->name), key, value);
    if (strcasecmp(key, "DESCRIPTION") == 0)
        return set_text(team, team->rank_map->description, sizeof(team->rank_map->description), key,
                        value);
    bool timeout = strcasecmp(key, "TIMEOUT") == 0;
    if (!timeout && strcasecmp(key, "CUDA_STREAM_PRIORITY") != 0)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "\"%.80s\" is none of NAME, DESCRIPTION, TIMEOUT and CUDA_STREAM_PRIORITY",
                         key);
    double number;
    if (setting_parse(timeout ? SETTING_TIMEOUT : SETTING_CUDA_STREAM_PRIORITY, value, "the call",
                      &number) != TUTTI_OK)
        return TUTTI_ERR_ARGUMENT;
    if (timeout)
        team->timeout = number;
    else
        team->high_priority = number != 0;
    return TUTTI_OK;
}

tutti_status_t tutti_team_set(tutti_team_t *team, const char *key, const char *value)
{
    if (!team || !key || !value)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_team_set: the %s is NULL",
                         !team ? "team"
                         : key ? "value"
                               : "key");
    tutti_status_t status = context_enter(team->context);
    if (status != TUTTI_OK)
        return status;
    status = set(team, key, value);
    context_exit(team->context);
    return status == TUTTI_OK ? status
                              : error_set(status, "tutti_team_set: %s", tutti_last_error());
}

int tutti_rank(const tutti_team_t *team)
{
    return team ? team->group.rank : -1;
}

int tutti_size(const tutti_team_t *team)
{
    return team ? team->group.size : -1;
}

int tutti_world_rank(const tutti_team_t *team, int rank)
{
    return team && rank >= 0 && rank < team->group.size ? team->group.world_ranks[rank] : -1;
}

tutti_status_t tutti_team_status(const tutti_team_t *team)
{
    if (!team)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_team_status: the team is NULL");
    return team->context->fork_count == process_fork_count ? team_report(team)
                                                           : context_refuse_child();
}

const char *tutti_team_error(const tutti_team_t *team)
{
    return team && team_status(team) != TUTTI_OK ? team->owner->error : "";
}

void team_name_entry(const tutti_team_t *team, const score_entry_t *entry, char *name,
                     size_t capacity)
{
    text_format(name, capacity, "%s/%s", team->context->lib_names.names[entry->lib], entry->name);
    if (entry->is_plan && plan_algorithms[entry->candidate.algorithm].has_radix &&
        entry->radix != 2)
        text_append(name, capacity, "@%d", entry->radix);
}

tutti_status_t tutti_last_algorithm(const tutti_team_t *team, char *name, size_t capacity)
{
    if (!team || !name || capacity == 0)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "tutti_last_algorithm: it needs a team and room for the name");
    tutti_status_t status = context_enter(team->context);
    if (status != TUTTI_OK)
        return status;
    *name = '\0';
    if (team->last_entry)
        team_name_entry(team, team->last_entry, name, capacity);
    context_exit(team->context);
    return TUTTI_OK;
}
