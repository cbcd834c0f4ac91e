/* A team's libraries: each rank opens those it can, and the team keeps those that all could. */
#include <stdlib.h>
#include <string.h>

#include "core/team/team.h"

typedef struct {
    uint64_t open; /* a bit for each library */
    tutti_team_info_t infos[];
} team_infos_t;

size_t team_infos_bytes(const context_t *context)
{
    return sizeof(team_infos_t) + (size_t)context->lib_names.count * sizeof(tutti_team_info_t);
}

static bool may_serve(const tutti_team_t *team, int index)
{
    const tutti_team_lib_t *table = team->context->libs[index].table;
    return table && !(team->barred_libs >> index & 1) &&
           (team->group.one_host || !table->one_host) &&
           (!table->makes_sub_teams || team->exchange_entry.name);
}

void team_open_libs(tutti_team_t *team, void *own_infos)
{
    context_t *context = team->context;
    team_infos_t *info = own_infos;
    for (int i = 0; i < context->lib_names.count; i++) {
        const job_lib_t *lib = &context->libs[i];
        if (!may_serve(team, i))
            continue;
        if (lib->transport && !team->exchange_entry.name) {
            int algorithm = plan_algorithm_by_name("circulant", TUTTI_ALLGATHER);
            team->exchange_entry = (score_entry_t){.candidate.algorithm = algorithm,
                                                   .lib = (unsigned char)i,
                                                   .is_plan = true,
                                                   .radix = 2,
                                                   .name = plan_algorithms[algorithm].name};
        }
        tutti_reason_t reason = {""};
        if (!lib->table->team_open ||
            lib->table->team_open(lib->state, &team->group, &team->lib_states[i], &info->infos[i],
                                  &reason))
            team->open_libs |= 1U << i;
        else
            log_line(&context->settings.logger, TUTTI_LOG_INFO, "%s declines team \"%s\": %s",
                     lib->table->name, team->rank_map->name, reason.text);
    }
    info->open = team->open_libs;
}

static void close_lib(tutti_team_t *team, int index, bool declined)
{
    const tutti_team_lib_t *table = team->context->libs[index].table;
    if (team->open_libs >> index & 1 && table->team_close)
        table->team_close(team->lib_states[index], declined);
    team->open_libs &= ~(1U << index);
}

void team_close_libs(tutti_team_t *team)
{
    for (int i = team->context->lib_names.count - 1; i >= 0; i--) {
        const tutti_transport_t *transport = team->context->libs[i].transport;
        close_lib(team, i, false);
        if (transport)
            transport->forget(transport->self, team->group.id);
    }
}

static tutti_status_t connect_lib(tutti_team_t *team, int index, const char *infos)
{
    const tutti_team_lib_t *table = team->context->libs[index].table;
    tutti_team_info_t *column = calloc((size_t)team->group.size, sizeof(*column));
    if (!column)
        return TUTTI_ERR_NO_MEMORY;
    bool all_open = true;
    for (int rank = 0; rank < team->group.size; rank++) {
        const team_infos_t *info =
            (const team_infos_t *)(infos + (size_t)rank * team_infos_bytes(team->context));
        all_open &= info->open >> index & 1;
        column[rank] = info->infos[index];
    }
    tutti_status_t status = TUTTI_OK;
    if (!all_open)
        close_lib(team, index, true);
    else if (table->team_connect)
        status = table->team_connect(team->lib_states[index], column);
    free(column);
    return status;
}

/* Costing every plan takes longer than all the rest of making a team. */
static void add_plan_entries(tutti_team_t *team, int lib)
{
    context_t *context = team->context;
    int size = team->group.size;
    __typeof__(context->plan_entries[0]) *cache =
        &context->plan_entries[hash_mix((uint64_t)lib, (uint64_t)size) % PLAN_ENTRY_CACHES];
    if (cache->lib != lib || cache->team_size != size || cache->table.out_of_memory) {
        score_free(&cache->table);
        score_add_plans(&cache->table, context->libs[lib].transport, lib, size);
        cache->lib = lib;
        cache->team_size = size;
    }
    team->scores.out_of_memory |= cache->table.out_of_memory;
    for (int i = 0; i < cache->table.count; i++)
        score_add(&team->scores, &cache->table.entries[i]);
}

/* 0 for lack of memory. */
static int count_hosts(const tutti_team_t *team)
{
    if (team->group.one_host)
        return 1;
    bool *seen = calloc((size_t)team->context->job.size, sizeof(bool));
    int count = 0;
    for (int rank = 0; seen && rank < team->group.size; rank++) {
        int host = team->context->localities[team->group.world_ranks[rank]].host;
        count += !seen[host];
        seen[host] = true;
    }
    free(seen);
    return count;
}

tutti_status_t team_connect_libs(tutti_team_t *team, const void *infos)
{
    context_t *context = team->context;
    for (; team->connecting_lib < context->lib_names.count; team->connecting_lib++) {
        int lib = team->connecting_lib;
        tutti_status_t status =
            team->open_libs >> lib & 1 ? connect_lib(team, lib, infos) : TUTTI_OK;
        if (status == TUTTI_IN_PROGRESS)
            return status;
        if (status != TUTTI_OK)
            return team_fail(team, status, "%s could not set it up on rank %d: %s",
                             context->lib_names.names[lib], context->job.rank,
                             tutti_status_string(status));
        if (may_serve(team, lib) && context->libs[lib].transport)
            add_plan_entries(team, lib);
    }
    int hosts = count_hosts(team);
    if (!hosts || !score_finish(&team->scores, &context->rules, team->group.size, hosts))
        return team_fail(team, TUTTI_ERR_NO_MEMORY, "rank %d is out of memory", context->job.rank);
    return TUTTI_OK;
}
