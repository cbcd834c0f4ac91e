/* A team's libraries: each rank opens those it can, and the team keeps those that all could. */
#include <stdlib.h>

#include "core/context/memories.h"
#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/select/selector.h"
#include "core/team/team.h"
#include "plan/plan.h"

/* What a rank tells the others. */
typedef struct {
    uint64_t open; /* a bit for each library */
    tutti_team_info_t infos[];
} team_infos_t;

size_t team_infos_bytes(const context_t *context)
{
    return sizeof(team_infos_t) + (size_t)context->lib_names.count * sizeof(tutti_team_info_t);
}

static bool is_open(const tutti_team_t *team, int lib)
{
    return team->open_libs >> lib & 1;
}

static bool may_serve(const tutti_team_t *team, int lib)
{
    const tutti_team_lib_t *table = team->context->libs[lib].table;
    if (!table || team->barred_libs >> lib & 1 || (table->one_host && !team->group.one_host))
        return false;
    if (team->context->libs[lib].is_deferred && team->group.one_host)
        return false;
    bool needs_transport = table->makes_sub_teams || table->launcher;
    return !needs_transport || team->exchange_entry.name;
}

static score_entry_t exchange_entry_for(int lib)
{
    int algorithm = plan_algorithm_by_name("circulant", TUTTI_ALLGATHER);
    return (score_entry_t){.candidate.algorithm = algorithm,
                           .lib = (unsigned char)lib,
                           .is_plan = true,
                           .radix = 2,
                           .name = plan_algorithms[algorithm].name};
}

void team_note_gpu(context_t *context)
{
    const tutti_memory_ops_t *memory = memory_table(TUTTI_MEMORY_CUDA);
    if (!memory || !memory->probe)
        return;
    tutti_gpu_t gpu;
    memory->probe(&gpu);
    if (gpu.known || !context->job.gpu.known)
        context->job.gpu = gpu;
}

/* The infos go over the first transport that reaches the team, since the ranks cannot know yet
 * which libraries the others have declined. */
void team_open_libs(tutti_team_t *team, void *own_infos)
{
    context_t *context = team->context;
    team_infos_t *own = own_infos;
    team_note_gpu(context);
    for (int i = 0; i < context->lib_names.count; i++) {
        const job_lib_t *lib = &context->libs[i];
        if (!may_serve(team, i))
            continue;
        if (lib->transport && !team->exchange_entry.name)
            team->exchange_entry = exchange_entry_for(i);
        tutti_reason_t reason = {""};
        if (!lib->table->team_open ||
            lib->table->team_open(lib->state, &team->group, &team->lib_states[i], &own->infos[i],
                                  &reason))
            team->open_libs |= 1U << i;
        else
            log_line(&context->settings.logger, TUTTI_LOG_INFO, "%s declines team \"%s\": %s",
                     lib->table->name, team->rank_map->name, reason.text);
    }
    own->open = team->open_libs;
}

static void close_lib(tutti_team_t *team, int lib, bool declined)
{
    const tutti_team_lib_t *table = team->context->libs[lib].table;
    if (is_open(team, lib) && table->team_close)
        table->team_close(team->lib_states[lib], declined);
    team->open_libs &= ~(1U << lib);
}

void team_close_libs(tutti_team_t *team)
{
    for (int lib = team->context->lib_names.count - 1; lib >= 0; lib--) {
        const tutti_transport_t *transport = team->context->libs[lib].transport;
        close_lib(team, lib, false);
        if (transport)
            transport->forget(transport->self, team->group.id);
    }
}

void team_add_candidate(tutti_team_t *team, const tutti_candidate_t *candidate)
{
    const tutti_team_lib_t *table = team->context->libs[team->connecting_lib].table;
    bool is_launched = table->launcher && table->launcher->algorithms >> candidate->algorithm & 1;
    if (is_launched && team->group.is_sub_team)
        return;
    /* A launch takes no slot, but has to leave those of its peers with host memory in step. */
    bool takes_turn = is_launched && collective_traits[candidate->collective].sizes_are_pairwise;
    score_add(&team->scores,
              &(score_entry_t){
                  .candidate = *candidate,
                  .score = candidate->score,
                  .lib = (unsigned char)team->connecting_lib,
                  .is_launched = is_launched,
                  .small_slots = takes_turn ? TUTTI_SMALL_SLOTS : (unsigned char)table->small_slots,
                  .on_executor = table->uses_executor && candidate->memory == TUTTI_MEMORY_CUDA,
                  .name = table->algorithms[candidate->algorithm].name});
}

static tutti_status_t connect_lib(tutti_team_t *team, int lib, const char *all_infos)
{
    const tutti_team_lib_t *table = team->context->libs[lib].table;
    tutti_team_info_t *infos = calloc((size_t)team->group.size, sizeof(*infos));
    if (!infos)
        return TUTTI_ERR_NO_MEMORY;
    bool all_open = true;
    for (int rank = 0; rank < team->group.size; rank++) {
        const team_infos_t *theirs =
            (const team_infos_t *)(all_infos + (size_t)rank * team_infos_bytes(team->context));
        all_open &= theirs->open >> lib & 1;
        infos[rank] = theirs->infos[lib];
    }
    tutti_status_t status = TUTTI_OK;
    if (!all_open)
        close_lib(team, lib, true);
    else if (table->team_connect)
        status = table->team_connect(team->lib_states[lib], infos);
    free(infos);
    return status;
}

static tutti_status_t run_out_of_memory(tutti_team_t *team)
{
    return team_state_fail(team->state, TUTTI_ERR_NO_MEMORY, "rank %d is out of memory",
                           team->context->job.rank);
}

bool team_apply_rules(tutti_team_t *team, const tune_rules_t *rules, int host_count)
{
    team->scores.always_compresses = team->group.is_sub_team;
    if (!score_finish(&team->scores, rules, team->group.size, host_count))
        return false;
    score_settle_launchers(&team->scores);
    team->has_launchers = score_launchers(&team->scores) != 0;
    return true;
}

/* NULL if none of the team's libraries brings CUDA memory. */
static const tutti_team_lib_t *device_lib_of(const tutti_team_t *team)
{
    for (int lib = 0; lib < team->context->lib_names.count; lib++)
        if (is_open(team, lib) && team->context->libs[lib].table == memories_cuda_lib)
            return memories_cuda_lib;
    return NULL;
}

tutti_status_t team_connect_libs(tutti_team_t *team, const void *all_infos)
{
    context_t *context = team->context;
    spread_t spread = spread_of(&team->group);
    if (spread.hosts == 0)
        return run_out_of_memory(team);
    for (; team->connecting_lib < context->lib_names.count; team->connecting_lib++) {
        int lib = team->connecting_lib;
        tutti_status_t status = is_open(team, lib) ? connect_lib(team, lib, all_infos) : TUTTI_OK;
        if (status == TUTTI_IN_PROGRESS)
            return status;
        if (status != TUTTI_OK)
            return team_state_fail(team->state, status, "%s could not set it up on rank %d: %s",
                                   context->lib_names.names[lib], context->job.rank,
                                   tutti_status_string(status));
        if (!is_open(team, lib) || !context->libs[lib].transport)
            continue;
        selector_add_plans(context, &team->scores, lib, spread);
        if (!is_open(team, team->exchange_entry.lib))
            team->exchange_entry = exchange_entry_for(lib);
    }
    selector_keep_small_calls_exact(&team->scores, &team->group, spread.hosts);
    selector_suit_device(&team->scores, device_lib_of(team), &team->group);
    if (!team_apply_rules(team, selector_rules(context), spread.hosts))
        return run_out_of_memory(team);
    return TUTTI_OK;
}

tutti_status_t team_check_scores(const tutti_team_t *team, const uint64_t *hashes)
{
    const tutti_group_t *group = &team->group;
    for (int rank = 1; rank < group->size; rank++)
        if (hashes[rank] != hashes[0])
            return error_set(
                TUTTI_ERR_CONFIG,
                "%s and %s would choose different algorithms on team \"%s\", because "
                "their score tables differ; they must load the same builds of all team "
                "libraries, which `tutti info` lists",
                peer_name(team->context, group->world_ranks[0]).text,
                peer_name(team->context, group->world_ranks[rank]).text, team->rank_map->name);
    if (team->scores.count == 0)
        return error_set(TUTTI_ERR_CONFIG, "no team library serves team \"%s\"%s%s",
                         team->rank_map->name, group->one_host ? "" : ", which spans hosts",
                         team->context->absent_libs);
    return TUTTI_OK;
}
