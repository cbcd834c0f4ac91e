#include "tools/diagnose/torch_scope.h"

#include <stdlib.h>
#include <string.h>

#include "tools/diagnose/findings.h"

static int compare_teams(const void *a, const void *b)
{
    return strcmp(((const team_scope_t *)a)->id, ((const team_scope_t *)b)->id);
}

static team_scope_t *find_team(const torch_scope_t *scope, const char *id)
{
    return bsearch(&(team_scope_t){.id = id}, scope->teams, scope->team_count, sizeof(team_scope_t),
                   compare_teams);
}

const team_scope_t *torch_scope_team(const torch_scope_t *scope, const dumped_team_t *team)
{
    return find_team(scope, team->id);
}

static void list_teams(torch_scope_t *scope, const job_t *job)
{
    size_t total = 0;
    for (int rank = 0; rank < job->size; rank++)
        total += job->dumps[rank] ? job->dumps[rank]->team_count : 0;
    team_scope_t *teams = scope->teams = must_allocate(total, sizeof(team_scope_t));
    total = 0;
    for (int rank = 0; rank < job->size; rank++)
        for (size_t i = 0; job->dumps[rank] && i < job->dumps[rank]->team_count; i++)
            teams[total++] =
                (team_scope_t){.id = job->dumps[rank]->teams[i].id, .completed = INT64_MAX};
    qsort(teams, total, sizeof(*teams), compare_teams);
    for (size_t i = 0; i < total; i++)
        if (i == 0 || compare_teams(&teams[i], &teams[scope->team_count - 1]) != 0)
            teams[scope->team_count++] = teams[i];
}

/* A rank with no record of a team's collectives has forgotten all that it has posted. */
static void narrow_by(torch_scope_t *scope, const dump_t *dump)
{
    struct {
        int64_t first, completed;
    } *own = must_allocate(dump->team_count, sizeof(*own));
    for (const entry_t *entry = dump->entries; entry < dump->entries + dump->entry_count; entry++) {
        size_t team = (size_t)(entry->team - dump->teams);
        if (!entry->sequence)
            continue;
        if (own[team].first == 0) {
            own[team].first = entry->sequence;
            own[team].completed = entry->sequence - 1;
        }
        if (own[team].completed == entry->sequence - 1 && entry_is_completed(entry))
            own[team].completed++;
    }
    for (size_t i = 0; i < dump->team_count; i++) {
        team_scope_t *team = find_team(scope, dump->teams[i].id);
        int64_t first = own[i].first ? own[i].first : dump->teams[i].posted + 1;
        int64_t completed = own[i].first ? own[i].completed : dump->teams[i].posted;
        team->first = first > team->first ? first : team->first;
        team->completed = completed < team->completed ? completed : team->completed;
    }
    free(own);
}

static void add_mismatch(torch_scope_t *scope, const job_t *job, const finding_t *finding)
{
    team_scope_t *team = find_team(scope, finding->team->id);
    team->mismatch = finding->sequence;
    team->callers = must_allocate((size_t)job->size, sizeof(int));
    for (int rank = 0; rank < job->size; rank++) {
        const dump_t *dump = job->dumps[rank];
        const dumped_team_t *theirs = dump_team(dump, team->id);
        scope->is_odd[rank] |= finding->culprits[rank];
        for (size_t i = 0; dump && i < dump->entry_count; i++)
            if (dump->entries[i].team == theirs && dump->entries[i].sequence == team->mismatch) {
                team->callers[team->caller_count++] = rank;
                break;
            }
    }
}

torch_scope_t torch_scope_of(const job_t *job)
{
    torch_scope_t scope = {.is_odd = job_new_rank_set(job)};
    list_teams(&scope, job);
    for (int rank = 0; rank < job->size; rank++)
        if (job->dumps[rank])
            narrow_by(&scope, job->dumps[rank]);
    for (const finding_t *finding = job->findings; finding; finding = finding->next)
        if (finding->kind == FINDING_MISMATCH)
            add_mismatch(&scope, job, finding);
    return scope;
}

void torch_scope_free(torch_scope_t *scope)
{
    for (size_t i = 0; i < scope->team_count; i++)
        free(scope->teams[i].callers);
    free(scope->teams);
    free(scope->is_odd);
}

/* The tool cannot pair messages, nor say "from any rank". A mismatch fails the calls around it at a
 * different point on each rank. */
bool torch_scope_has(const torch_scope_t *scope, const entry_t *entry)
{
    const team_scope_t *team = torch_scope_team(scope, entry->team);
    if (!entry->sequence)
        return entry->peer >= 0 && !team->mismatch && !entry_is_completed(entry);
    if (entry->sequence == team->mismatch)
        return true;
    return entry->sequence >= team->first &&
           (!team->mismatch ||
            (entry->sequence <= team->completed && entry->sequence < team->mismatch));
}
