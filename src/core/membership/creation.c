#include "core/membership/creation.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/context/clock.h"
#include "core/control/failure.h"
#include "core/control/monitor.h"
#include "core/diagnostics/event_log.h"
#include "core/membership/membership.h"
#include "core/request/lifecycle.h"
#include "core/request/nested.h"
#include "utils/text.h"

typedef enum { FINDING_MEMBERS, EXCHANGING_INFOS, CONNECTING, COMPARING_SCORES, MADE } phase_t;

typedef struct {
    int color, key, rank;
} choice_t;

typedef struct {
    creation_args_t args;
    phase_t phase;
    tutti_task_t *task;
    tutti_request_t *exchange;
    tutti_team_t *parent, *team;
    double timeout, connecting_since;
    agreement_t *agreement; /* shrink */
    uint64_t awaited_id;    /* split: of the team for which peers may already count on this rank */
    char name[TEAM_NAME_BYTES];
    void *gathered; /* by the exchange of this phase */
    int size;
    int ranks[]; /* of the parent, with room for all members */
} creation_t;

/* ---- Errors and exchanges ---- */

/* Ends the creation with the thread's error. */
static tutti_status_t give_up(const creation_t *creation, tutti_status_t status)
{
    request_of(creation->task)->error = strdup(error_last());
    return status;
}

/* The other members would wait for this rank. They hear through the new team, even if this rank
 * could not begin it; `id` is 0 if it does not know the id either. */
static tutti_status_t run_out_of_memory(const creation_t *creation, uint64_t id)
{
    context_t *context = creation->parent->context;
    const tutti_team_t *failing = creation->team ? creation->team : creation->parent;
    error_write("rank %d has no memory left for a new team", context->job.rank);
    if (creation->team || creation->args.origin == FOR_LIBRARY || !id)
        team_state_fail(failing->state, TUTTI_ERR_NO_MEMORY, "%s", error_last());
    else
        monitor_spread_creation_failure(context, id, TUTTI_ERR_NO_MEMORY, error_last());
    return give_up(creation, TUTTI_ERR_NO_MEMORY);
}

/* Makes room for `bytes` from each rank of the team, and returns this rank's part or NULL. */
static void *make_room(creation_t *creation, const tutti_team_t *team, size_t bytes)
{
    free(creation->gathered);
    creation->gathered = calloc((size_t)team->group.size, bytes);
    return creation->gathered ? (char *)creation->gathered + (size_t)team->group.rank * bytes
                              : NULL;
}

static tutti_status_t post_exchange(creation_t *creation, tutti_team_t *team, size_t bytes,
                                    bool is_numbered)
{
    exchange_t exchange = {.code = team == creation->team ? SIGNATURE_CREATE : SIGNATURE_SPLIT,
                           .all = creation->gathered,
                           .bytes = bytes,
                           .timeout = creation->timeout,
                           .is_numbered = is_numbered};
    creation->exchange = nested_exchange(team, creation->task, &exchange);
    return creation->exchange ? TUTTI_OK : run_out_of_memory(creation, 0);
}

static tutti_status_t await_exchange(creation_t *creation)
{
    tutti_status_t status = request_report(creation->exchange);
    creation->task->sleeps = status == TUTTI_IN_PROGRESS;
    if (status == TUTTI_IN_PROGRESS)
        return status;
    request_release(creation->exchange);
    creation->exchange = NULL;
    return status == TUTTI_OK ? status : give_up(creation, status);
}

/* ---- Finding the members. Each way sets `ranks`, and a salt for the id. ---- */

static uint64_t id_of(const creation_t *creation, uint64_t salt)
{
    return hash_mix(hash_mix(creation->parent->group.id, creation->args.origin), salt) |
           TEAM_ID_BIT;
}

static uint64_t salt_of_split(const creation_t *creation)
{
    return hash_mix(request_sequence(creation->exchange), (uint64_t)creation->args.color);
}

static int compare_choices(const void *left, const void *right)
{
    const choice_t *a = left;
    const choice_t *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

static tutti_status_t find_by_color(creation_t *creation, uint64_t *salt)
{
    *salt = salt_of_split(creation);
    tutti_status_t status = await_exchange(creation);
    if (status != TUTTI_OK || creation->args.color < 0)
        return status;
    creation->awaited_id = 0;
    choice_t *choices = creation->gathered;
    qsort(choices, (size_t)creation->parent->group.size, sizeof(*choices), compare_choices);
    for (int i = 0; i < creation->parent->group.size; i++)
        if (choices[i].color == creation->args.color)
            creation->ranks[creation->size++] = choices[i].rank;
    return TUTTI_OK;
}

/* Two libraries may begin sub-teams of the same ranks in a different order on each. */
static tutti_status_t find_by_list(creation_t *creation, uint64_t *salt)
{
    uint64_t key =
        hash_bytes((uint64_t)creation->args.barred_lib, creation->name, strlen(creation->name));
    for (int i = 0; i < creation->size; i++)
        key = hash_mix(key, (uint64_t)creation->ranks[i]);
    int64_t earlier = team_count_creation(creation->parent, key);
    *salt = hash_mix(key, (uint64_t)earlier);
    return earlier < 0 ? give_up(creation, error_no_memory()) : TUTTI_OK;
}

static tutti_status_t find_survivors(creation_t *creation, uint64_t *salt)
{
    const outcome_t *outcome = monitor_outcome(creation->parent->context, creation->agreement);
    creation->task->sleeps = !outcome;
    if (!outcome)
        return TUTTI_IN_PROGRESS;
    const tutti_group_t *group = &creation->parent->group;
    bool is_member = false;
    creation->size = 0;
    for (int rank = 0; rank < group->size && creation->size < outcome->size; rank++)
        if (group->world_ranks[rank] == outcome->ranks[creation->size]) {
            creation->ranks[creation->size++] = rank;
            is_member |= rank == group->rank;
        }
    *salt = outcome->attempt;
    if (is_member)
        return TUTTI_OK;
    return give_up(
        creation, error_set(TUTTI_ERR_ABORTED,
                            "tutti_team_shrink: rank %d is not in the team that follows \"%s\": %s",
                            group->job->rank, creation->parent->rank_map->name,
                            outcome->state == OUTCOME_NO_MAJORITY
                                ? "it is not with a majority of the ranks that may still be alive"
                                : "it was excluded, or came too late"));
}

/* ---- The phases ---- */

static tutti_status_t begin_team(creation_t *creation, uint64_t id)
{
    tutti_team_t *parent = creation->parent;
    bool is_sub_team = creation->args.origin == FOR_LIBRARY;
    if (!*creation->name)
        text_format(creation->name, sizeof(creation->name), "team-%06" PRIx64, id >> 40);
    for (int i = 0; i < creation->size; i++)
        creation->ranks[i] = parent->group.world_ranks[creation->ranks[i]];
    tutti_team_t *team = creation->team =
        team_begin(parent->context, is_sub_team ? parent : NULL, id, creation->ranks,
                   creation->size, creation->name);
    size_t bytes = team_infos_bytes(parent->context);
    void *own_infos = team ? make_room(creation, team, bytes) : NULL;
    if (!own_infos)
        return run_out_of_memory(creation, id);
    team->timeout = parent->timeout;
    team->high_priority = parent->high_priority;
    if (is_sub_team)
        team->barred_libs = parent->barred_libs | 1U << creation->args.barred_lib;
    team_open_libs(team, own_infos);
    return post_exchange(creation, team, bytes, !is_sub_team);
}

static tutti_status_t find_members(creation_t *creation)
{
    static tutti_status_t (*const finders[])(creation_t *,
                                             uint64_t *) = {[FROM_SPLIT] = find_by_color,
                                                            [FROM_LIST] = find_by_list,
                                                            [FROM_SHRINK] = find_survivors,
                                                            [FOR_LIBRARY] = find_by_list};
    uint64_t salt;
    tutti_status_t status = finders[creation->args.origin](creation, &salt);
    if (status != TUTTI_OK || creation->size == 0)
        return status;
    return begin_team(creation, id_of(creation, salt));
}

static tutti_status_t connect_libs(creation_t *creation)
{
    tutti_team_t *team = creation->team;
    tutti_status_t status = team_connect_libs(team, creation->gathered);
    double now = context_clock(team->context);
    if (creation->connecting_since == 0)
        creation->connecting_since = now;
    if (status == TUTTI_IN_PROGRESS && now > creation->connecting_since + 2 * creation->timeout)
        team_state_fail(team->state, TUTTI_ERR_TIMEOUT,
                        "its libraries were not set up in time on rank %d",
                        team->context->job.rank);
    if (status != TUTTI_OK)
        return team_report(team) == TUTTI_OK ? status : give_up(creation, team_status(team));
    uint64_t *own_hash = make_room(creation, team, sizeof(uint64_t));
    if (!own_hash)
        return run_out_of_memory(creation, 0);
    *own_hash = score_hash(&team->scores);
    return post_exchange(creation, team, sizeof(uint64_t), false);
}

static tutti_status_t compare_scores(creation_t *creation)
{
    tutti_status_t status = await_exchange(creation);
    if (status != TUTTI_OK)
        return status;
    status = team_check_scores(creation->team, creation->gathered);
    return status == TUTTI_OK ? status : give_up(creation, status);
}

static void hand_over(creation_t *creation)
{
    tutti_team_t *team = *creation->args.result = creation->team;
    creation->team = NULL;
    if (team && creation->args.origin == FROM_SHRINK)
        event_log_write(team->context, "shrink", team->state, 0, hash_mix(team->group.id, 0), "");
    else if (team && creation->args.origin != FOR_LIBRARY)
        event_log_write(team->context, "team_created", team->state, 0, 0, "");
}

/* ---- The task ---- */

static tutti_status_t progress(tutti_task_t *task)
{
    static tutti_status_t (*const phases[])(creation_t *) = {[FINDING_MEMBERS] = find_members,
                                                             [EXCHANGING_INFOS] = await_exchange,
                                                             [CONNECTING] = connect_libs,
                                                             [COMPARING_SCORES] = compare_scores};
    creation_t *creation = task->state;
    tutti_status_t status = TUTTI_OK;
    while (creation->phase < MADE && (status = phases[creation->phase](creation)) == TUTTI_OK) {
        /* A rank with a negative color is in no team. */
        creation->phase = creation->team ? creation->phase + 1 : MADE;
        task->progressed = true;
    }
    /* Other survivors may already have the team, so all must get it, if only to shrink it again. */
    if (status < 0 && creation->args.origin == FROM_SHRINK && creation->team &&
        team_status(creation->team) != TUTTI_OK)
        status = TUTTI_OK;
    if (status == TUTTI_OK)
        hand_over(creation);
    return status;
}

static tutti_status_t announce_color(creation_t *creation)
{
    tutti_team_t *parent = creation->parent;
    choice_t *own = make_room(creation, parent, sizeof(*own));
    if (!own)
        return run_out_of_memory(creation, 0);
    *own = (choice_t){creation->args.color, creation->args.key, parent->group.rank};
    bool may_reach_peers = team_status(parent) == TUTTI_OK;
    tutti_status_t status = post_exchange(creation, parent, sizeof(*own), true);
    if (status == TUTTI_OK && may_reach_peers && creation->args.color >= 0)
        creation->awaited_id = id_of(creation, salt_of_split(creation));
    return status;
}

static tutti_status_t join_shrink(creation_t *creation)
{
    creation->agreement = monitor_begin_agreement(
        creation->parent->state, &(motion_t){USE_SHRINK, creation->timeout, creation->ranks,
                                             .exclude_count = creation->size});
    return creation->agreement ? TUTTI_OK : give_up(creation, error_no_memory());
}

static tutti_status_t post(tutti_task_t *task)
{
    creation_t *creation = task->state;
    const tutti_team_t *parent = creation->parent;
    double timeout = request_of(task)->timeout;
    creation->timeout = timeout > 0 ? timeout : parent->timeout;
    if (!parent->exchange_entry.name)
        return give_up(creation, error_set(TUTTI_ERR_UNSUPPORTED,
                                           "making a team needs a team library with a transport%s",
                                           parent->context->absent_libs));
    tutti_status_t status = TUTTI_OK;
    if (creation->args.origin == FROM_SPLIT)
        status = announce_color(creation);
    else if (creation->args.origin == FROM_SHRINK)
        status = join_shrink(creation);
    return status == TUTTI_OK ? progress(task) : status;
}

/* Members that have got further would wait for this rank in an exchange that it will never post. */
static void release_members(const creation_t *creation)
{
    const tutti_team_t *parent = creation->parent;
    char text[TEAM_NAME_BYTES + 80];
    text_format(text, sizeof(text), "rank %d gave up making it from team \"%s\"",
                parent->context->job.rank, parent->rank_map->name);
    if (creation->awaited_id)
        monitor_spread_creation_failure(parent->context, creation->awaited_id, team_status(parent),
                                        text);
    else if (creation->team && creation->phase < COMPARING_SCORES)
        team_state_fail(creation->team->state, TUTTI_ERR_ABORTED, "%s", text);
}

/* A sub-team goes with its outer team. */
static void cancel(tutti_task_t *task)
{
    creation_t *creation = task->state;
    tutti_request_t *exchange = creation->exchange;
    if (exchange && exchange->state != STATE_IDLE)
        request_end(exchange,
                    team_state_fail(exchange->team->state, TUTTI_ERR_ABORTED,
                                    "rank %d gave up making a team", task->group->job->rank));
    if (exchange)
        request_release(exchange);
    release_members(creation);
    if (creation->team && creation->args.origin != FOR_LIBRARY)
        team_destroy(creation->team);
}

static void finalize(tutti_task_t *task)
{
    creation_t *creation = task->state;
    monitor_end_agreement(creation->parent->context, creation->agreement);
    free(creation->gathered);
}

static const tutti_task_ops_t creation_ops = {
    .post = post, .progress = progress, .cancel = cancel, .finalize = finalize};

/* ---- Its arguments ---- */

static tutti_status_t check_each_rank(const creation_args_t *args, const char *list, int size,
                                      bool *listed)
{
    for (int i = 0; i < args->count; i++) {
        int rank = args->ranks[i];
        if (rank < 0 || rank >= size)
            return error_set(TUTTI_ERR_ARGUMENT,
                             "the %s has %d, which is not a rank of this team of %d", list, rank,
                             size);
        if (listed[rank])
            return error_set(TUTTI_ERR_ARGUMENT, "the %s has rank %d twice", list, rank);
        listed[rank] = true;
    }
    return TUTTI_OK;
}

static tutti_status_t check_list(const tutti_group_t *parent, const creation_args_t *args,
                                 bool lists_members)
{
    const char *list = lists_members ? "rank list" : "list to exclude";
    if (args->count < lists_members || args->count > parent->size)
        return error_set(TUTTI_ERR_ARGUMENT, "the %s has %d ranks, and the team has %d", list,
                         args->count, parent->size);
    if (args->count && !args->ranks)
        return error_set(TUTTI_ERR_ARGUMENT, "the %s is NULL", list);
    bool *listed = calloc((size_t)parent->size, sizeof(bool));
    if (!listed)
        return error_no_memory();
    tutti_status_t status = check_each_rank(args, list, parent->size, listed);
    if (status == TUTTI_OK && lists_members && !listed[parent->rank])
        status =
            error_set(TUTTI_ERR_ARGUMENT, "the %s lacks the caller, rank %d; only members call",
                      list, parent->rank);
    free(listed);
    return status;
}

tutti_status_t creation_attach(tutti_request_t *request, const creation_args_t *args)
{
    tutti_team_t *parent = request->team;
    bool lists_members = args->origin == FROM_LIST || args->origin == FOR_LIBRARY;
    tutti_status_t status = check_list(&parent->group, args, lists_members);
    if (status != TUTTI_OK)
        return status;
    size_t capacity = (size_t)(lists_members ? args->count : parent->group.size);
    creation_t *creation = request->owned = calloc(1, sizeof(*creation) + capacity * sizeof(int));
    if (!creation)
        return error_no_memory();
    *creation = (creation_t){.args = *args, .task = &request->task, .parent = parent};
    text_format(creation->name, sizeof(creation->name), "%s", args->name ? args->name : "");
    for (int i = 0; i < args->count; i++)
        creation->ranks[creation->size++] = args->ranks[i];
    request->args = (tutti_args_t){.memory = TUTTI_MEMORY_HOST};
    request->signature = signature_of(
        &request->args, args->origin == FROM_SPLIT ? SIGNATURE_SPLIT : SIGNATURE_CREATE, 0);
    request->kind = REQUEST_CREATE_TEAM;
    request->ops = &creation_ops;
    request->task.state = creation;
    return TUTTI_OK;
}
