/* A team's graph team, on which graphs replay the collectives that go through the stream table. It
 * has the same ranks, and only those algorithms that need nothing set up between them. So each rank
 * makes it alone when it first captures such a call, and capturing never waits for a peer. */
#include <string.h>

#include "core/control/failure.h"
#include "core/membership/creation.h"
#include "core/membership/membership.h"
#include "utils/text.h"

/* False for lack of memory. */
static bool clone_libs(tutti_team_t *graph_team, const tutti_team_t *team)
{
    for (int i = 0; i < team->context->lib_names.count; i++) {
        const job_lib_t *lib = &team->context->libs[i];
        if (!(team->open_libs >> i & 1) || !lib->table->team_clone)
            continue;
        graph_team->lib_states[i] =
            lib->table->team_clone(lib->state, team->lib_states[i], &graph_team->group);
        if (!graph_team->lib_states[i])
            return false;
        graph_team->open_libs |= 1U << i;
    }
    return true;
}

/* A plan needs only a transport, which serves all teams. */
static bool runs_under_gates(const tutti_team_t *team, const score_entry_t *entry)
{
    const tutti_team_lib_t *table = team->context->libs[entry->lib].table;
    if (entry->is_plan)
        return true;
    return table->team_clone && !entry->is_launched;
}

/* The team's rules have been applied to them already. False for lack of memory. */
static bool copy_scores(tutti_team_t *graph_team, const tutti_team_t *team)
{
    const score_table_t *scores = &team->scores;
    for (int i = 0; i < scores->count; i++)
        if (runs_under_gates(team, &scores->entries[i]))
            score_add(&graph_team->scores, &scores->entries[i]);
    return score_finish(&graph_team->scores, &(tune_rules_t){0}, team->group.size, 1);
}

tutti_status_t graph_team_create(tutti_team_t *team)
{
    ASSERT(!team->graph_team && !team->destroyed);
    char name[TEAM_NAME_BYTES];
    text_abridge(name, sizeof(name) - strlen(" (graphs)"), team->rank_map->name);
    text_append(name, sizeof(name), " (graphs)");
    uint64_t id = hash_mix(team->group.id, FOR_GRAPHS) | TEAM_ID_BIT;
    tutti_team_t *graph_team =
        team_begin(team->context, NULL, id, team->group.world_ranks, team->group.size, name);
    if (!graph_team)
        return error_no_memory();
    graph_team->high_priority = team->high_priority;
    graph_team->exchange_entry = team->exchange_entry;
    /* Its id can be used only once, so a graph team that lacks something stays, and has failed. */
    team->graph_team = graph_team;
    if (!clone_libs(graph_team, team) || !copy_scores(graph_team, team))
        team_state_fail(graph_team->state, TUTTI_ERR_NO_MEMORY, "rank %d is out of memory",
                        team->context->job.rank);
    return team_report(graph_team);
}
