/* Who is in a new team. A split gathers the colors, a list needs no message, and shrink and grow
 * have the control plane agree. */
#include <stdlib.h>
#include <string.h>

#include "core/context/clock.h"
#include "core/control/failure.h"
#include "core/membership/creation.h"
#include "core/membership/membership.h"

/* However late the last member has called, a grow's agreement waits at least this long for it. */
#define MIN_GROW_SECONDS 1.0

static uint64_t id_of(const creation_t *creation, uint64_t salt)
{
    return team_id_from(creation->parent->group.id, creation->args.origin, salt);
}

/* Turns creation->ranks into those of the world. */
static members_t listed_members(creation_t *creation, uint64_t id)
{
    for (int i = 0; i < creation->size; i++)
        creation->ranks[i] = creation->parent->group.world_ranks[creation->ranks[i]];
    return (members_t){id, creation->size, creation->ranks};
}

/* ---- Split ---- */

typedef struct {
    int color, key, rank;
} choice_t;

static tutti_status_t announce_color(creation_t *creation)
{
    tutti_team_t *parent = creation->parent;
    choice_t *own = creation_make_room(creation, parent, sizeof(*own));
    if (!own)
        return creation_run_out_of_memory(creation, 0);
    *own = (choice_t){creation->args.color, creation->args.key, parent->group.rank};
    tutti_status_t status = creation_post_exchange(
        creation, parent,
        (exchange_t){.code = SIGNATURE_SPLIT, .bytes = sizeof(*own), .is_numbered = true});
    if (status == TUTTI_OK && creation->args.color >= 0)
        creation->awaited_id = id_of(creation, hash_mix(request_sequence(creation->exchange),
                                                        (uint64_t)creation->args.color));
    return status;
}

static int compare_choices(const void *left, const void *right)
{
    const choice_t *a = left;
    const choice_t *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

static tutti_status_t find_by_color(creation_t *creation, members_t *members)
{
    tutti_status_t status = creation_await_exchange(creation);
    if (status != TUTTI_OK || creation->args.color < 0)
        return status;
    choice_t *choices = creation->gathered;
    qsort(choices, (size_t)creation->parent->group.size, sizeof(*choices), compare_choices);
    for (int i = 0; i < creation->parent->group.size; i++)
        if (choices[i].color == creation->args.color)
            creation->ranks[creation->size++] = choices[i].rank;
    *members = listed_members(creation, creation->awaited_id);
    return TUTTI_OK;
}

/* ---- A list ---- */

/* Two libraries may begin sub-teams of the same ranks in a different order on each. */
static tutti_status_t find_by_list(creation_t *creation, members_t *members)
{
    uint64_t key = creation->label_hash;
    for (int i = 0; i < creation->size; i++)
        key = hash_mix(key, (uint64_t)creation->ranks[i]);
    int64_t earlier = creation->args.is_unique ? 0 : team_count_creation(creation->parent, key);
    /* Only the first team of a key takes memory. */
    uint64_t id = id_of(creation, hash_mix(key, earlier < 0 ? 0 : (uint64_t)earlier));
    if (earlier < 0)
        return creation_run_out_of_memory(creation, id);
    *members = listed_members(creation, id);
    return TUTTI_OK;
}

/* ---- Shrink ---- */

static tutti_status_t move_shrink(creation_t *creation)
{
    motion_t motion = {USE_SHRINK, creation->timeout, .exclude = creation->ranks,
                       .exclude_count = creation->size};
    creation->agreement = monitor_begin_agreement(creation->parent->state, &motion);
    return creation->agreement ? TUTTI_OK : creation_give_up(creation, error_no_memory());
}

/* NULL while it is pending. */
static const outcome_t *await_outcome(const creation_t *creation)
{
    const outcome_t *outcome = monitor_outcome(creation->context, creation->agreement);
    creation->task->sleeps = !outcome;
    return outcome;
}

static bool lists_rank(const outcome_t *outcome, int world_rank)
{
    for (int i = 0; outcome->state == OUTCOME_DECIDED && i < outcome->size; i++)
        if (outcome->ranks[i] == world_rank)
            return true;
    return false;
}

static tutti_status_t find_survivors(creation_t *creation, members_t *members)
{
    const outcome_t *outcome = await_outcome(creation);
    if (!outcome)
        return TUTTI_IN_PROGRESS;
    int rank = creation->context->job.rank;
    if (lists_rank(outcome, rank)) {
        *members = (members_t){id_of(creation, outcome->attempt), outcome->size, outcome->ranks};
        return TUTTI_OK;
    }
    error_write("tutti_team_shrink: rank %d is not in the team that follows \"%s\": %s", rank,
                creation->parent->rank_map->name,
                outcome->state == OUTCOME_NO_MAJORITY
                    ? "it is not with a majority of the ranks that may still be alive"
                    : "it was excluded, or came too late");
    return creation_give_up(creation, TUTTI_ERR_ABORTED);
}

/* ---- Grow ---- */

/* An allgather of nothing is a barrier, whose messages carry the signature. */
static tutti_status_t announce_grow(creation_t *creation)
{
    tutti_team_t *parent = creation->parent;
    if (!creation_make_room(creation, parent, 0))
        return creation_run_out_of_memory(creation, 0);
    creation->turn = parent->grows_posted++;
    return creation_post_exchange(
        creation, parent,
        (exchange_t){.signature = &request_of(creation->task)->signature, .is_numbered = true});
}

/* Agreements pair up by their count, so they begin in the order in which the grows were posted,
 * and none begins once a failure may have made this rank skip one. */
static tutti_status_t move_grow(creation_t *creation)
{
    tutti_team_t *parent = creation->parent;
    tutti_status_t status = creation->exchange ? creation_await_exchange(creation) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    if (team_report(parent) != TUTTI_OK)
        return creation_give_up(creation, error_within("tutti_team_grow", team_status(parent)));
    if (parent->grows_moved != creation->turn)
        return TUTTI_IN_PROGRESS;
    parent->grows_moved++;
    double waited = context_clock(creation->context) - creation->phase_began_at;
    motion_t motion = {
        USE_GROW,
        max_double(creation->timeout - waited, min_double(creation->timeout, MIN_GROW_SECONDS)),
        .queue = parent->queue, .least = creation->args.least, .most = creation->args.most};
    creation->agreement = monitor_begin_agreement(parent->state, &motion);
    return creation->agreement ? TUTTI_OK : creation_run_out_of_memory(creation, 0);
}

static tutti_status_t find_newcomers(creation_t *creation, members_t *members)
{
    tutti_team_t *parent = creation->parent;
    tutti_status_t status = creation->agreement ? TUTTI_OK : move_grow(creation);
    if (status != TUTTI_OK)
        return status;
    const outcome_t *outcome = await_outcome(creation);
    if (!outcome)
        return TUTTI_IN_PROGRESS;
    uint64_t id = id_of(creation, outcome->attempt);
    if (outcome->state != OUTCOME_DECIDED) {
        creation->awaited_id = id;
        team_state_fail(parent->state, TUTTI_ERR_TIMEOUT,
                        "rank %d could not agree on newcomers with a majority of its ranks, or the "
                        "team was shrunk meanwhile",
                        creation->context->job.rank);
    } else if (outcome->size > parent->group.size) {
        *members = (members_t){id, outcome->size, outcome->ranks};
        return TUTTI_OK;
    }
    status = team_report(parent);
    return status == TUTTI_OK ? status
                              : creation_give_up(creation, error_within("tutti_team_grow", status));
}

/* ---- All ways ---- */

static const struct {
    tutti_status_t (*announce)(creation_t *creation);
    tutti_status_t (*find)(creation_t *creation, members_t *members);
} ways[] = {[FROM_SPLIT] = {announce_color, find_by_color},
            [FROM_LIST] = {.find = find_by_list},
            [FROM_SHRINK] = {move_shrink, find_survivors},
            [FOR_LIBRARY] = {.find = find_by_list},
            [FROM_GROW] = {announce_grow, find_newcomers}};

tutti_status_t members_announce(creation_t *creation)
{
    origin_t origin = creation->args.origin;
    return ways[origin].announce ? ways[origin].announce(creation) : TUTTI_OK;
}

tutti_status_t members_find(creation_t *creation, members_t *members)
{
    *members = (members_t){0};
    return ways[creation->args.origin].find(creation, members);
}
