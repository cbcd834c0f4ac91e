/* A team's beginning and end, across the parts that have a share in it. */
#include <stdlib.h>

#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/membership/membership.h"
#include "core/request/requests.h"

typedef struct {
    list_t link;
    hash_link_t key_link;
    int64_t count;
} creation_count_t;

int64_t team_count_creation(tutti_team_t *parent, uint64_t key)
{
    hash_link_t *link = hash_table_find(&parent->creation_counts_by_key, key);
    if (link)
        return ++CONTAINER_OF(link, creation_count_t, key_link)->count;
    creation_count_t *first = calloc(1, sizeof(*first));
    if (!first)
        return -1;
    list_append(&parent->creation_counts, &first->link);
    hash_table_add(&parent->creation_counts_by_key, &first->key_link, key);
    return 0;
}

/* Newcomers are holes in the peer table until they are introduced. */
static bool cover_ranks(context_t *context, const int *world_ranks, int size)
{
    int highest = 0;
    for (int rank = 0; rank < size; rank++)
        highest = max_int(highest, world_ranks[rank]);
    if (highest < peers_count(context))
        return true;
    lock_take(&context->watch);
    tutti_status_t status = peers_extend(context, highest + 1);
    lock_release(&context->watch);
    return status == TUTTI_OK;
}

tutti_team_t *team_begin(context_t *context, tutti_team_t *outer, uint64_t id,
                         const int *world_ranks, int size, const char *name)
{
    if (!cover_ranks(context, world_ranks, size))
        return NULL;
    tutti_team_t *team =
        team_new(context, outer ? outer->owner : NULL, id, world_ranks, size, name);
    if (!team)
        return NULL;
    team->queue = id;
    if (outer)
        list_append(&outer->sub_teams, &team->sibling);
    else
        context->live_teams++;
    if (requests_open_team(team))
        return team;
    team_destroy(team);
    return NULL;
}

void teams_retire(context_t *context)
{
    /* Ending a request can destroy the team that it was making, so each search starts afresh. The
     * table changes only under both locks. */
    while (!list_empty(&context->teams)) {
        tutti_team_t *team = team_of_state(LIST_FIRST(&context->teams, team_state_t, link));
        team_withdraw(team, "the process is exiting and has left the job");
        requests_end_all(team);
    }
}

static void withdraw(tutti_team_t *team)
{
    const context_t *context = team->context;
    if (requests_are_pending(team))
        team_state_fail(team->state, TUTTI_ERR_ABORTED,
                        "%s destroyed the team while it had calls in progress",
                        peer_name(context, context->job.rank).text);
    team_withdraw(team, "the team has been destroyed");
}

/* NOLINTBEGIN(misc-no-recursion): as deep as libraries nest their sub-teams */

/* Outer calls go first, since they end their nested ones. */
static void end_calls(tutti_team_t *team)
{
    team->destroyed = true;
    if (team->owner == team)
        withdraw(team);
    requests_end_all(team);
    if (team->graph_team)
        end_calls(team->graph_team);
    LIST_FOR_EACH (sub_team, &team->sub_teams, tutti_team_t, sibling)
        end_calls(sub_team);
}

static void dismantle(tutti_team_t *team)
{
    requests_close_team(team);
    if (team->graph_team)
        dismantle(team->graph_team);
    team_close_libs(team);
    LIST_FOR_EACH (sub_team, &team->sub_teams, tutti_team_t, sibling)
        dismantle(sub_team);
    list_remove(&team->sibling);
    LIST_FOR_EACH (count, &team->creation_counts, creation_count_t, link)
        free(count);
    hash_table_free(&team->creation_counts_by_key);
    team->context->live_teams -= team->owner == team;
    team_release(team);
}

/* NOLINTEND(misc-no-recursion) */

void team_destroy(tutti_team_t *team)
{
    ASSERT(!team->destroyed);
    end_calls(team);
    dismantle(team);
}
