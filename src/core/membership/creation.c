/* Making a team, without blocking. The world, split, create and shrink differ only in how they find
 * the members. Those derive the same id without talking; then they exchange their libraries'
 * process infos on the new team itself, over a transport, which needs nothing set up. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/monitor.h"
#include "core/diagnostics/event_log.h"
#include "core/request/request.h"
#include "utils/text.h"

typedef enum { FROM_WORLD, FROM_SPLIT, FROM_LIST, FROM_SHRINK, FOR_LIBRARY } origin_t;
typedef enum { FINDING_MEMBERS, EXCHANGING_INFOS, CONNECTING } phase_t;

typedef struct {
    int color, key, rank;
} choice_t;

struct creation {
    origin_t origin;
    phase_t phase;
    tutti_request_t *request, *exchange;
    tutti_team_t *parent, *team, **result;
    int barred_lib;
    unsigned attempt; /* shrink: how many of the parent's this rank has seen through */
    char name[RANK_MAP_NAME_BYTES];
    char *infos;
    choice_t *choices;
    int size;
    int ranks[]; /* of the parent, with room for all of them */
};

static const engine_t creation_engine;

static creation_t *creation_new(origin_t origin, tutti_team_t *parent, int capacity,
                                tutti_team_t **result)
{
    creation_t *creation = calloc(1, sizeof(*creation) + (size_t)capacity * sizeof(int));
    if (creation)
        *creation = (creation_t){origin, .parent = parent, .result = result};
    return creation;
}

/* The request owns the creation, by way of its arrays. */
static void attach(creation_t *creation, tutti_request_t *request)
{
    creation->request = request;
    request->creation = creation;
    request->arrays = (size_t *)creation;
    request->engine = &creation_engine;
    request->call.signature = (tutti_signature_t){
        (uint64_t)(creation->origin == FROM_SPLIT ? SIGNATURE_SPLIT : SIGNATURE_CREATE) << 11, 0};
}

static tutti_status_t give_up(creation_t *creation, tutti_status_t status)
{
    creation->request->error = strdup(tutti_last_error());
    return status;
}

/* The other members would wait for this rank, so they are told through the team that never was. */
static tutti_status_t run_out_of_memory(creation_t *creation, uint64_t id)
{
    context_t *context = creation->parent ? creation->parent->context : creation->team->context;
    error_write("rank %d has no memory left for a new team", context->job.rank);
    if (creation->origin == FOR_LIBRARY || creation->team || !id)
        team_fail(creation->team ? creation->team : creation->parent, TUTTI_ERR_NO_MEMORY, "%s",
                  tutti_last_error());
    else
        monitor_spread_creation_failure(context, id, tutti_last_error());
    return give_up(creation, TUTTI_ERR_NO_MEMORY);
}

/* An allgather in place. False for lack of memory. */
static bool post_exchange(creation_t *creation, tutti_team_t *team, int code, void *all,
                          size_t bytes)
{
    tutti_request_t *request = creation->exchange = request_new_internal(team);
    if (!request)
        return false;
    size_t total = bytes * (size_t)team->group.size;
    request->call = (tutti_args_t){
        TUTTI_ALLGATHER,
        TUTTI_MEMORY_HOST,
        TUTTI_UINT8,
        .in_place = true,
        .src = {.base = (char *)all + bytes * (size_t)team->group.rank, .count = bytes},
        .dst = {.base = all, .count = bytes, .per_rank = true},
        .element_size = 1,
        .bytes = total};
    request->call.signature = signature_of(&request->call, code, team->group.size);
    request->entry = &team->exchange_entry;
    request->engine = &plan_engine;
    request->ordered = true;
    request->timeout = creation->request->limit;
    request_post(request);
    return true;
}

static tutti_status_t test_exchange(creation_t *creation)
{
    tutti_status_t status = request_report(creation->exchange);
    if (status == TUTTI_IN_PROGRESS)
        return status;
    request_release(creation->exchange);
    creation->exchange = NULL;
    creation->request->call.progressed = true;
    return status == TUTTI_OK ? status : give_up(creation, status);
}

static bool open_team(creation_t *creation, context_t *context, uint64_t id, const int *world_ranks)
{
    tutti_team_t *parent = creation->parent;
    if (!*creation->name)
        text_format(creation->name, sizeof(creation->name), "team-%06" PRIx64, id >> 40);
    tutti_team_t *team = creation->team =
        team_new(context, creation->origin == FOR_LIBRARY ? parent->owner : NULL, id, world_ranks,
                 creation->size, creation->name);
    if (team && parent) {
        team->timeout = parent->timeout;
        team->high_priority = parent->high_priority;
    }
    if (team && creation->origin == FOR_LIBRARY) {
        team->barred_libs = parent->barred_libs | 1U << creation->barred_lib;
        list_append(&parent->sub_teams, &team->sibling);
    }
    if (!team || !(creation->infos = calloc((size_t)creation->size, team_infos_bytes(context))))
        return false;
    team_open_libs(team, creation->infos + (size_t)team->group.rank * team_infos_bytes(context));
    return true;
}

static tutti_status_t meet_members(creation_t *creation, uint64_t salt)
{
    tutti_team_t *parent = creation->parent;
    context_t *context = parent->context;
    uint64_t id =
        hash_mix(hash_mix(parent->group.id, creation->origin), salt) | 1 << 10; /* never 0 */
    for (int i = 0; i < creation->size; i++)
        creation->ranks[i] = parent->group.world_ranks[creation->ranks[i]];
    creation->phase = EXCHANGING_INFOS;
    if (!open_team(creation, context, id, creation->ranks) ||
        !post_exchange(creation, creation->team, SIGNATURE_CREATE, creation->infos,
                       team_infos_bytes(context)))
        return run_out_of_memory(creation, id);
    return TUTTI_OK;
}

/* ---- Finding the members ---- */

static int compare_choices(const void *left, const void *right)
{
    const choice_t *a = left;
    const choice_t *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

static tutti_status_t find_by_color(creation_t *creation)
{
    const tutti_group_t *group = &creation->parent->group;
    uint64_t sequence = request_sequence(creation->exchange);
    tutti_status_t status = test_exchange(creation);
    int color = creation->choices[group->rank].color;
    if (status != TUTTI_OK || color < 0)
        return status;
    qsort(creation->choices, (size_t)group->size, sizeof(choice_t), compare_choices);
    for (int i = 0; i < group->size; i++)
        if (creation->choices[i].color == color)
            creation->ranks[creation->size++] = creation->choices[i].rank;
    return meet_members(creation, hash_mix(sequence, (uint64_t)color));
}

/* How often this list and label have been created from the parent before, or -1 without memory. */
static int64_t count_creation(tutti_team_t *parent, uint64_t key)
{
    __typeof__(parent->created) *created = &parent->created;
    if (2 * created->count >= created->capacity) {
        size_t capacity = max_size(2 * created->capacity, 8);
        uint64_t *keys = calloc(capacity, 2 * sizeof(uint64_t));
        if (!keys)
            return -1;
        for (size_t old = 0; old < created->capacity; old++) {
            size_t at = created->keys[2 * old] % capacity;
            while (keys[2 * at + 1])
                at = (at + 1) % capacity;
            memcpy(&keys[2 * at], &created->keys[2 * old], 2 * sizeof(uint64_t));
        }
        free(created->keys);
        created->keys = keys;
        created->capacity = capacity;
    }
    size_t at = key % created->capacity;
    while (created->keys[2 * at + 1] && created->keys[2 * at] != key)
        at = (at + 1) % created->capacity;
    created->keys[2 * at] = key;
    created->count += created->keys[2 * at + 1] == 0;
    return (int64_t)created->keys[2 * at + 1]++;
}

static tutti_status_t find_by_list(creation_t *creation)
{
    uint64_t key = hash_bytes(0, creation->name, strlen(creation->name));
    for (int i = 0; i < creation->size; i++)
        key = hash_mix(key, (uint64_t)creation->ranks[i]);
    int64_t earlier = count_creation(creation->parent, key);
    if (earlier < 0)
        return give_up(creation, error_no_memory());
    return meet_members(creation, hash_mix(key, (uint64_t)earlier));
}

static tutti_status_t find_survivors(creation_t *creation)
{
    tutti_team_t *parent = creation->parent;
    bool decided;
    tutti_status_t status = monitor_shrink_result(parent, creation->attempt, creation->ranks,
                                                  &creation->size, &decided);
    if (decided)
        parent->shrinks = creation->attempt + 1;
    if (status != TUTTI_OK)
        return status == TUTTI_IN_PROGRESS ? status : give_up(creation, status);
    return meet_members(creation, creation->attempt);
}

/* ---- The engine ---- */

static void tidy_up(creation_t *creation)
{
    free(creation->infos);
    free(creation->choices);
    creation->infos = NULL;
    creation->choices = NULL;
}

static tutti_status_t hand_over(creation_t *creation)
{
    tutti_team_t *team = creation->team;
    if (team && creation->origin != FROM_WORLD && creation->origin != FOR_LIBRARY)
        event_log_write(team->context, creation->origin == FROM_SHRINK ? "shrink" : "team_created",
                        team, 0, creation->origin == FROM_SHRINK ? hash_mix(team->group.id, 0) : 0,
                        "");
    *creation->result = team;
    creation->team = NULL;
    tidy_up(creation);
    return TUTTI_OK;
}

static tutti_status_t connect_team(creation_t *creation)
{
    tutti_team_t *team = creation->team;
    tutti_status_t status = team_connect_libs(team, creation->infos);
    if (status == TUTTI_IN_PROGRESS &&
        clock_seconds() > creation->request->posted_at + 2 * creation->request->limit)
        team_fail(team, TUTTI_ERR_TIMEOUT, "its libraries were not set up in time on rank %d",
                  team->context->job.rank);
    if (status != TUTTI_OK && team_report(team) != TUTTI_OK)
        return give_up(creation, team_status(team));
    if (status == TUTTI_OK && team->scores.count == 0)
        return give_up(creation,
                       error_set(TUTTI_ERR_CONFIG, "no team library serves team \"%s\"%s%s",
                                 creation->name, team->group.one_host ? "" : ", which spans hosts",
                                 team->context->absent_libs));
    return status;
}

static tutti_status_t creation_test(tutti_request_t *request)
{
    creation_t *creation = request->creation;
    tutti_status_t status = TUTTI_OK;
    if (creation->parent && creation->phase == FINDING_MEMBERS)
        status = creation->origin == FROM_SPLIT    ? find_by_color(creation)
                 : creation->origin == FROM_SHRINK ? find_survivors(creation)
                                                   : find_by_list(creation);
    if (status == TUTTI_OK && creation->phase == EXCHANGING_INFOS &&
        (status = test_exchange(creation)) == TUTTI_OK)
        creation->phase = CONNECTING;
    if (status == TUTTI_OK && creation->phase == CONNECTING)
        status = connect_team(creation);
    /* Other survivors may already have the team, so all must get it, if only to shrink it again. */
    if (status < 0 && creation->origin == FROM_SHRINK && creation->team &&
        team_status(creation->team) != TUTTI_OK)
        status = TUTTI_OK;
    return status == TUTTI_OK ? hand_over(creation) : status;
}

static tutti_status_t creation_start(tutti_request_t *request)
{
    creation_t *creation = request->creation;
    tutti_team_t *parent = creation->parent;
    if (request->posted_at == 0)
        request->posted_at = clock_seconds();
    if (parent && !parent->exchange_entry.name)
        return give_up(creation, error_set(TUTTI_ERR_UNSUPPORTED,
                                           "making a team needs a team library with a transport%s",
                                           parent->context->absent_libs));
    if (parent && creation->origin == FROM_SPLIT) {
        if (!(creation->choices = calloc((size_t)parent->group.size, sizeof(choice_t))))
            return run_out_of_memory(creation, 0);
        creation->choices[parent->group.rank] =
            (choice_t){request->call.root, request->call.tag, parent->group.rank};
        if (!post_exchange(creation, parent, SIGNATURE_SPLIT, creation->choices, sizeof(choice_t)))
            return run_out_of_memory(creation, 0);
    } else if (parent && creation->origin == FROM_SHRINK) {
        creation->attempt = parent->shrinks;
        if (!monitor_shrink_join(parent, creation->attempt, creation->ranks, creation->size,
                                 request->limit))
            return give_up(creation, error_no_memory());
    }
    return creation_test(request);
}

static void creation_cancel(tutti_request_t *request)
{
    creation_t *creation = request->creation;
    tutti_request_t *exchange = creation->exchange;
    tutti_team_t *team = creation->team;
    if (exchange && exchange->status == TUTTI_IN_PROGRESS)
        request_end(exchange,
                    team_fail(exchange->team, TUTTI_ERR_ABORTED, "rank %d gave up making a team",
                              exchange->team->context->job.rank));
    if (exchange)
        request_release(exchange);
    if (team && team->owner == team)
        team_destroy(team);
    creation->exchange = NULL;
    creation->team = NULL;
    tidy_up(creation);
}

static const engine_t creation_engine = {creation_start, creation_test, creation_cancel};

/* ---- The world, and sub-teams ---- */

tutti_status_t creation_begin_world(context_t *context, bootstrap_t *boot, creation_t **result)
{
    creation_t *creation = *result = creation_new(FROM_WORLD, NULL, context->job.size, NULL);
    if (!creation)
        return error_no_memory();
    for (; creation->size < context->job.size; creation->size++)
        creation->ranks[creation->size] = creation->size;
    text_format(creation->name, sizeof(creation->name), "world");
    creation->phase = CONNECTING;
    context->world_id = context->id | 1 << 10;
    if (!open_team(creation, context, context->world_id, creation->ranks))
        return error_no_memory();
    size_t bytes = team_infos_bytes(context);
    return bootstrap_allgather(boot, creation->infos + (size_t)context->job.rank * bytes,
                               creation->infos, bytes);
}

tutti_status_t creation_finish_world(creation_t *creation, tutti_status_t status,
                                     tutti_team_t **world)
{
    tutti_request_t *request = status == TUTTI_OK ? request_new_internal(creation->team) : NULL;
    if (!request) {
        if (creation->team)
            team_destroy(creation->team);
        tidy_up(creation);
        free(creation);
        return status == TUTTI_OK ? error_no_memory() : status;
    }
    creation->result = world;
    attach(creation, request);
    request_post(request);
    progress_wait(request, INFINITY);
    status = request_report(request);
    request_release(request);
    return status;
}

static tutti_status_t check_ranks(const tutti_team_t *parent, const int *ranks, int count,
                                  const char *list, bool must_hold_caller)
{
    int size = parent->group.size;
    if (count < must_hold_caller || count > size)
        return error_set(TUTTI_ERR_ARGUMENT, "the %s has %d ranks, and the team has %d", list,
                         count, size);
    if (count && !ranks)
        return error_set(TUTTI_ERR_ARGUMENT, "the %s is NULL", list);
    bool *listed = calloc((size_t)size, sizeof(bool));
    tutti_status_t status = listed ? TUTTI_OK : error_no_memory();
    for (int i = 0; status == TUTTI_OK && i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= size)
            status = error_set(TUTTI_ERR_ARGUMENT,
                               "the %s has %d, which is not a rank of this team of %d", list,
                               ranks[i], size);
        else if (listed[ranks[i]])
            status = error_set(TUTTI_ERR_ARGUMENT, "the %s has rank %d twice", list, ranks[i]);
        else
            listed[ranks[i]] = true;
    }
    if (status == TUTTI_OK && must_hold_caller && !listed[parent->group.rank])
        status =
            error_set(TUTTI_ERR_ARGUMENT, "the %s lacks the caller, rank %d; only members call",
                      list, parent->group.rank);
    free(listed);
    return status;
}

static tutti_status_t creation_with_list(origin_t origin, tutti_team_t *parent, const int *ranks,
                                         int count, tutti_team_t **team, creation_t **creation)
{
    bool members = origin == FROM_LIST || origin == FOR_LIBRARY;
    tutti_status_t status =
        check_ranks(parent, ranks, count, members ? "rank list" : "list to exclude", members);
    if (status != TUTTI_OK)
        return status;
    if (!(*creation = creation_new(origin, parent, members ? count : parent->group.size, team)))
        return error_no_memory();
    for (int i = 0; i < count; i++)
        (*creation)->ranks[(*creation)->size++] = ranks[i];
    return TUTTI_OK;
}

tutti_status_t creation_sub_team(tutti_team_t *parent, int barred_lib, const int *ranks, int size,
                                 tutti_team_t **team, tutti_request_t **request)
{
    creation_t *creation;
    tutti_status_t status = creation_with_list(FOR_LIBRARY, parent, ranks, size, team, &creation);
    if (status != TUTTI_OK)
        return status;
    if (!(*request = request_new_internal(parent))) {
        free(creation);
        return error_no_memory();
    }
    creation->barred_lib = barred_lib;
    attach(creation, *request);
    request_post(*request);
    return TUTTI_OK;
}

/* ---- The public calls ---- */

typedef struct {
    const char *function;
    origin_t origin;
    const int *ranks;
    int count, color, key;
} wish_t;

static tutti_status_t submit(tutti_team_t *parent, const wish_t *wish, tutti_team_t **team,
                             const tutti_call_t *given)
{
    tutti_call_t how;
    tutti_request_t local;
    tutti_request_t *request = NULL;
    creation_t *creation = NULL;
    tutti_status_t status = request_prepare(parent, given, &how, &local, &request);
    if (team)
        *team = NULL;
    if (status == TUTTI_OK &&
        (!team || how.flags & (TUTTI_PERSISTENT | TUTTI_ENQUEUE) || how.patience > 0))
        status = error_set(TUTTI_ERR_ARGUMENT, "%s",
                           team ? "making a team cannot be persistent or enqueued, or have patience"
                                : "the place for the new team is NULL");
    if (status == TUTTI_OK)
        status =
            creation_with_list(wish->origin, parent, wish->ranks, wish->count, team, &creation);
    if (status != TUTTI_OK) {
        if (request)
            request_discard(request);
        return error_set(status, "%s: %s", wish->function, tutti_last_error());
    }
    text_format(creation->name, sizeof(creation->name), "%s", how.label ? how.label : "");
    request->call.root = wish->color;
    request->call.tag = wish->key;
    attach(creation, request);
    return request_submit(request, &how);
}

tutti_status_t tutti_team_split(tutti_team_t *parent, int color, int key, tutti_team_t **team,
                                const tutti_call_t *how)
{
    return submit(parent, &(wish_t){"tutti_team_split", FROM_SPLIT, .color = color, .key = key},
                  team, how);
}

tutti_status_t tutti_team_create(tutti_team_t *parent, const int *ranks, int size,
                                 tutti_team_t **team, const tutti_call_t *how)
{
    return submit(parent, &(wish_t){"tutti_team_create", FROM_LIST, ranks, .count = size}, team,
                  how);
}

tutti_status_t tutti_team_shrink(tutti_team_t *old, const int *exclude, int count,
                                 tutti_team_t **team, const tutti_call_t *how)
{
    return submit(old, &(wish_t){"tutti_team_shrink", FROM_SHRINK, exclude, .count = count}, team,
                  how);
}
