#include "core/team/team.h"

#include <stdlib.h>

#include "core/context/peers.h"
#include "core/context/quarantine.h"
#include "core/control/failure.h"
#include "core/control/monitor.h"
#include "core/diagnostics/recorder.h"
#include "plan/plan.h"
#include "utils/text.h"

typedef struct {
    tutti_team_t team;
    team_state_t state;
} user_team_t;

tutti_team_t *team_of_state(team_state_t *state)
{
    return &CONTAINER_OF(state, user_team_t, state)->team;
}

static tutti_group_t group_of(const context_t *context, const rank_map_t *map, bool is_sub_team)
{
    const tutti_job_t *job = &context->job;
    tutti_group_t group = {.job = job,
                           .id = map->id,
                           .size = map->size,
                           .world_ranks = map->ranks,
                           .one_host = true,
                           .is_sub_team = is_sub_team};
    for (int rank = 0; rank < map->size; rank++) {
        if (map->ranks[rank] == job->rank)
            group.rank = rank;
        group.one_host &= job->localities[map->ranks[rank]].host == job->localities[job->rank].host;
    }
    return group;
}

/* False for lack of memory. */
static bool show_to_monitor(tutti_team_t *team)
{
    context_t *context = team->context;
    team_state_t *state = team->state = &((user_team_t *)team)->state;
    state->group = team->group;
    state->context = context;
    state->rank_map = team->rank_map;
    lock_take(&context->watch);
    team_state_add(state);
    bool is_watched = monitor_add_team(state);
    if (!is_watched)
        team_state_remove(state);
    lock_release(&context->watch);
    return is_watched;
}

const setting_t team_settings[TEAM_SETTINGS] = {SETTING_TIMEOUT, SETTING_CUDA_STREAM_PRIORITY,
                                                SETTING_REPRODUCIBLE, SETTING_COMPRESSION};

void team_take_setting(tutti_team_t *team, setting_t setting, double value)
{
    if (setting == SETTING_TIMEOUT)
        team->timeout = value;
    else if (setting == SETTING_CUDA_STREAM_PRIORITY)
        team->high_priority = value != 0;
    else if (setting == SETTING_REPRODUCIBLE)
        team->order = (tutti_order_t)value;
    else /* its choices are in the order of the enum, from "none" */
        team->compression = value ? TUTTI_COMPRESS_NONE + (int)value : 0;
}

void team_inherit_settings(tutti_team_t *team, const tutti_team_t *parent)
{
    team->timeout = parent->timeout;
    team->high_priority = parent->high_priority;
    team->order = parent->order;
    team->compression = parent->compression;
}

tutti_team_t *team_new(context_t *context, tutti_team_t *owner, uint64_t id, const int *world_ranks,
                       int size, const char *name)
{
    ASSERT(lock_is_held(&context->lock));
    tutti_team_t *team = calloc(1, owner ? sizeof(tutti_team_t) : sizeof(user_team_t));
    rank_map_t *rank_map = rank_map_new(id, world_ranks, size, name);
    if (!team || !rank_map)
        goto no_memory;
    team->group = group_of(context, rank_map, owner != NULL);
    team->magic = TEAM_MAGIC;
    team->context = context;
    team->owner = owner ? owner : team;
    team->rank_map = rank_map;
    team->references = 1;
    for (const setting_t *setting = team_settings; setting < team_settings + TEAM_SETTINGS;
         setting++)
        team_take_setting(team, *setting, context->settings.values[*setting].number);
    list_init(&team->sub_teams);
    list_init(&team->sibling);
    list_init(&team->creation_counts);
    if (owner) {
        team->state = owner->state;
        owner->references++;
    } else if (!show_to_monitor(team)) {
        goto no_memory;
    }
    context->references++;
    return team;

no_memory:
    free(team);
    free(rank_map);
    return NULL;
}

static void free_team(tutti_team_t *team)
{
    ASSERT(team->destroyed && !team->open_libs);
    team->magic = 0;
    team->context->references--;
    rank_map_release(team->rank_map);
    score_free(&team->scores);
    free(team->calls);
    if (team->owner != team) {
        free(team);
        return;
    }
    quarantine_free(team);
}

void team_release(tutti_team_t *team)
{
    ASSERT(lock_is_held(&team->context->lock) && team->references > 0);
    if (--team->references > 0)
        return;
    tutti_team_t *owner = team->owner == team ? NULL : team->owner;
    free_team(team);
    if (owner && --owner->references == 0)
        free_team(owner);
}

void team_withdraw(tutti_team_t *team, const char *why)
{
    context_t *context = team->context;
    ASSERT(team->owner == team);
    lock_take(&context->watch);
    if (!list_empty(&team->state->link)) {
        monitor_remove_team(team->state);
        recorder_keep_rank_map(context->recorder, team->rank_map);
        team_state_remove(team->state);
    }
    team_state_close(team->state, why);
    lock_release(&context->watch);
}

tutti_status_t team_refuse_handle(const tutti_team_t *team)
{
    return team ? error_set(TUTTI_ERR_ABORTED, "the team has been destroyed")
                : error_set(TUTTI_ERR_ARGUMENT, "the team is NULL");
}

tutti_status_t team_enter(const tutti_team_t *team)
{
    tutti_status_t status = team_check_handle(team);
    if (status != TUTTI_OK || (status = context_enter(team->context)) != TUTTI_OK)
        return status;
    if (team_is_valid(team))
        return TUTTI_OK;
    context_unlock(team->context);
    return team_refuse_handle(team);
}

tutti_status_t team_report(const tutti_team_t *team)
{
    tutti_status_t status = team_status(team);
    return status == TUTTI_OK ? status : error_set(status, "%s", team->state->error);
}

int team_ranks_in_process(const tutti_team_t *team)
{
    const context_t *context = team->context;
    const process_info_t *own = peer_info(context, context->job.rank);
    int count = 0;
    for (int rank = 0; rank < team->group.size; rank++) {
        const process_info_t *info = peer_info(context, team->group.world_ranks[rank]);
        count += info->machine == own->machine && info->pid == own->pid;
    }
    return count;
}

void team_name_entry(const tutti_team_t *team, const score_entry_t *entry, char *name,
                     size_t capacity)
{
    text_format(name, capacity, "%s/%s", team->context->lib_names.names[entry->lib], entry->name);
    if (entry->is_plan && plan_algorithms[entry->candidate.algorithm].has_radix &&
        entry->radix != 2)
        text_append(name, capacity, "@%d", entry->radix);
}
