#include "ledger.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct entry {
    team_t team;
    struct entry *next;
} entry_t;

static entry_t *entries;
static int team_count;

void ledger_begin(void)
{
    entries = NULL;
    team_count = 0;
}

team_t *team_new(uint64_t id, const int *ranks, int size, team_t *parent)
{
    entry_t *entry = run_new(sizeof(*entry));
    entry->next = entries;
    entries = entry;
    team_t *team = &entry->team;
    *team = (team_t){.id = id,
                     .map = run_new(sizeof(rank_map_t) + (size_t)size * sizeof(int)),
                     .members = run_new((size_t)size * sizeof(member_t *)),
                     .parent = parent,
                     .root = parent ? parent->root : team,
                     .mismatched_at = INFINITY};
    team->map->id = id;
    team->map->size = size;
    memcpy(team->map->ranks, ranks, (size_t)size * sizeof(int));
    snprintf(team->map->name, sizeof(team->map->name), "t%d", team_count++);
    return team;
}

team_t *team_find(uint64_t id)
{
    entry_t *entry = entries;
    while (entry && entry->team.id != id)
        entry = entry->next;
    return entry ? &entry->team : NULL;
}

int team_rank_of(const team_t *team, int world_rank)
{
    /* In a large team, a member is at or just below its world rank. */
    const rank_map_t *map = team->map;
    int start = min_int(max_int(world_rank, 0), map->size - 1);
    for (int step = 0; step < map->size; step++) {
        int rank = (start - step + map->size) % map->size;
        if (map->ranks[rank] == world_rank)
            return rank;
    }
    return -1;
}

bool team_descends_from(const team_t *team, const team_t *ancestor)
{
    while (team && team != ancestor)
        team = team->parent;
    return team != NULL;
}

attempt_t *team_attempt(team_t *team, agreement_use_t use, uint64_t number)
{
    attempt_t *attempt = team->attempts[use];
    while (attempt && attempt->number != number)
        attempt = attempt->next;
    if (attempt)
        return attempt;
    attempt = run_new(sizeof(*attempt));
    *attempt = (attempt_t){.next = team->attempts[use],
                           .team = team,
                           .number = number,
                           .motion.use = use,
                           .first_called_at = INFINITY,
                           .excluded = run_new((size_t)team->map->size),
                           .votes = run_new((size_t)team->map->size * sizeof(call_t))};
    team->attempts[use] = attempt;
    return attempt;
}

attempt_name_t attempt_name(const attempt_t *attempt)
{
    static const char *const USES[] = {
        [USE_SHRINK] = "shrink", [USE_AGREE] = "agree", [USE_GROW] = "grow"};
    attempt_name_t name;
    snprintf(name.text, sizeof(name.text), "%s %d of %s", USES[attempt->motion.use],
             (int)attempt->number, attempt->team->map->name);
    return name;
}

member_t *member_add(process_t *process, team_t *team)
{
    int rank = team_rank_of(team, process->rank);
    member_t *member = team->members[rank] = run_new(sizeof(*member));
    member->state.group = (tutti_group_t){
        .id = team->id, .rank = rank, .size = team->map->size, .world_ranks = team->map->ranks};
    member->state.rank_map = team->map;
    member->team = team;
    member->process = process;
    member->added_at = now();
    member->failed_at = member->destroyed_at = INFINITY;
    list_append(&process->members, &member->link);
    TRACE("rank %d adds %s", process->rank, team->map->name);
    if (!control_add_team(process->control, &member->state))
        fail("rank %d cannot add %s", process->rank, team->map->name);
    return member;
}

void member_destroy(member_t *member)
{
    const process_t *process = member->process;
    if (process->state == PROCESS_ALIVE) {
        TRACE("rank %d destroys %s", process->rank, member->team->map->name);
        member->destroyed_at = now();
    }
    list_remove(&member->link);
    control_remove_team(process->control, &member->state);
    if (member->agreement)
        agreement_end(member->agreement);
    member->agreement = NULL;
}
