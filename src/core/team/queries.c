/* The public calls that look at a team, or change it on the spot. */
#include <string.h>

#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/diagnostics/dump.h"
#include "core/diagnostics/present_stack.h"
#include "core/team/team.h"
#include "utils/text.h"
#include "utils/writer.h"

int tutti_rank(const tutti_team_t *team)
{
    return team_is_valid(team) ? team->group.rank : -1;
}

int tutti_size(const tutti_team_t *team)
{
    return team_is_valid(team) ? team->group.size : -1;
}

int tutti_world_rank(const tutti_team_t *team, int rank)
{
    return rank >= 0 && rank < tutti_size(team) ? team->group.world_ranks[rank] : -1;
}

tutti_status_t tutti_team_status(const tutti_team_t *team)
{
    tutti_status_t status = team_check_handle(team);
    return status == TUTTI_OK ? team_report(team) : error_within("tutti_team_status", status);
}

const char *tutti_team_error(const tutti_team_t *team)
{
    if (!team_is_valid(team))
        return team ? "the team has been destroyed" : "";
    if (team_status(team) == TUTTI_OK)
        return "";
    error_await_records();
    return team->state->error;
}

tutti_status_t tutti_team_abort(tutti_team_t *team, const char *reason)
{
    SET_CALLER_ASIDE();
    tutti_status_t status = team_check_handle(team);
    if (status != TUTTI_OK)
        return error_within("tutti_team_abort", status);
    team_state_fail(team->state, TUTTI_ERR_ABORTED, "%s aborted it: %.800s",
                    peer_name(team->context, team->context->job.rank).text,
                    reason ? reason : "no reason given");
    return TUTTI_OK;
}

static tutti_status_t set_text(tutti_team_t *team, char *field, const char *key, const char *value)
{
    if (strlen(value) >= TEAM_NAME_BYTES)
        return error_set(TUTTI_ERR_ARGUMENT, "%s is limited to %d bytes", key, TEAM_NAME_BYTES - 1);
    lock_take(&team->context->watch);
    text_format(field, TEAM_NAME_BYTES, "%s", value);
    lock_release(&team->context->watch);
    return TUTTI_OK;
}

static tutti_status_t set(tutti_team_t *team, const char *key, const char *value)
{
    if (!key || !value)
        return error_set(TUTTI_ERR_ARGUMENT, "the %s is NULL", key ? "value" : "key");
    if (text_equals_any_case(key, "NAME"))
        return set_text(team, team->rank_map->name, key, value);
    if (text_equals_any_case(key, "DESCRIPTION"))
        return set_text(team, team->rank_map->description, key, value);
    for (const setting_t *setting = team_settings; setting < team_settings + TEAM_SETTINGS;
         setting++) {
        double number;
        if (!text_equals_any_case(key, setting_infos[*setting].name))
            continue;
        if (setting_parse(*setting, value, "the call", &number) != TUTTI_OK)
            return TUTTI_ERR_ARGUMENT;
        team_take_setting(team, *setting, number);
        return TUTTI_OK;
    }
    return error_set(TUTTI_ERR_ARGUMENT,
                     "\"%.80s\" is none of NAME, DESCRIPTION, TIMEOUT, CUDA_STREAM_PRIORITY, "
                     "REPRODUCIBLE and COMPRESSION",
                     key);
}

tutti_status_t tutti_team_set(tutti_team_t *team, const char *key, const char *value)
{
    SET_CALLER_ASIDE();
    tutti_status_t status = team_enter(team);
    if (status != TUTTI_OK)
        return error_within("tutti_team_set", status);
    status = set(team, key, value);
    context_exit(team->context);
    return status == TUTTI_OK ? status : error_within("tutti_team_set", status);
}

tutti_status_t tutti_last_algorithm(const tutti_team_t *team, char *name, size_t capacity)
{
    SET_CALLER_ASIDE();
    if (!team || !name || capacity == 0)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "tutti_last_algorithm: it needs a team and room for the name");
    *name = '\0';
    tutti_status_t status = team_enter(team);
    if (status != TUTTI_OK)
        return error_within("tutti_last_algorithm", status);
    if (team->last_entry)
        team_name_entry(team, team->last_entry, name, capacity);
    context_exit(team->context);
    return TUTTI_OK;
}

tutti_status_t tutti_dump(tutti_team_t *team, const char *path)
{
    SET_CALLER_ASIDE();
    tutti_status_t status = team_check_handle(team);
    if (status != TUTTI_OK)
        return error_within("tutti_dump", status);
    context_t *context = team->context;
    if (!path)
        writer_flush(context->dump_writer); /* an older dump must not replace this one */
    lock_take(&context->watch);
    dump_t *dump = dump_take(context, "call", "", NULL);
    lock_release(&context->watch);
    if (!dump)
        return error_set(TUTTI_ERR_NO_MEMORY, "tutti_dump: out of memory");
    dump_format(dump);
    int problem = dump_write(dump, path);
    if (problem)
        status =
            error_system(problem, "tutti_dump: cannot write %s", path ? path : dump_path(dump));
    dump_free(dump);
    return status;
}

tutti_status_t tutti_set_stack_writer(tutti_team_t *team, tutti_stack_writer_t *writer, void *arg)
{
    SET_CALLER_ASIDE();
    tutti_status_t status = team_enter(team);
    if (status != TUTTI_OK)
        return error_within("tutti_set_stack_writer", status);
    if (!present_stack_set_writer(team->context, writer, arg))
        status = error_set(TUTTI_ERR_NO_MEMORY, "tutti_set_stack_writer: out of memory");
    context_exit(team->context);
    return status;
}
