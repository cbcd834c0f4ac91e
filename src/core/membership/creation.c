#include "core/membership/creation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/context/clock.h"
#include "core/control/failure.h"
#include "core/diagnostics/event_log.h"
#include "core/membership/membership.h"
#include "core/request/lifecycle.h"
#include "core/request/wait.h"
#include "utils/text.h"

/* How long a creation goes on after it has learnt that a member may never come. That member may be
 * just about to come, or a better explanation may be on its way. */
#define STRANDED_SECONDS 1.0

/* Other ranks may have the team of an agreement already, so all must get it even if it has failed,
 * if only to shrink it. */
static bool is_agreed(const creation_t *creation)
{
    return creation->args.origin == FROM_SHRINK || creation->args.origin == FROM_GROW;
}

/* A newcomer that has never had a working team may itself be why this one cannot be made, and would
 * then fail every team that the members shrink it to. */
static bool keeps_failed_team(const creation_t *creation)
{
    const context_t *context = creation->context;
    tutti_status_t status = creation->team ? team_status(creation->team) : TUTTI_OK;
    bool is_proven = context->job.rank < context->job.founder_count || context->has_made_team;
    return is_agreed(creation) && status != TUTTI_OK &&
           (is_proven || status == TUTTI_ERR_PEER_LOST || status == TUTTI_ERR_TIMEOUT);
}

static double seconds_in_phase(const creation_t *creation)
{
    return context_clock(creation->context) - creation->phase_began_at;
}

/* ---- The phases ---- */

static tutti_team_t *begin_team(context_t *context, tutti_team_t *outer, const members_t *members,
                                const char *given_name)
{
    char name[TEAM_NAME_BYTES];
    text_format(name, sizeof(name), "team-%06" PRIx64, members->id >> 40);
    return team_begin(context, outer, members->id, members->world_ranks, members->size,
                      *given_name ? given_name : name);
}

static tutti_status_t find_members(creation_t *creation)
{
    members_t members;
    tutti_status_t status = members_find(creation, &members);
    if (status != TUTTI_OK || members.size == 0)
        return status;
    tutti_team_t *parent = creation->parent;
    bool is_sub_team = creation->args.origin == FOR_LIBRARY;
    creation->awaited_id = 0;
    tutti_team_t *team = creation->team =
        begin_team(creation->context, is_sub_team ? parent : NULL, &members, creation->name);
    if (!team)
        return creation_run_out_of_memory(creation, members.id);
    team_inherit_settings(team, parent);
    if (is_agreed(creation))
        team->queue = parent->queue;
    if (is_sub_team)
        team->barred_libs = parent->barred_libs | 1U << creation->args.barred_lib;
    return TUTTI_OK;
}

static tutti_status_t report_failure(const creation_t *creation)
{
    ASSERT(team_status(creation->team) != TUTTI_OK);
    return creation_give_up(creation, team_report(creation->team));
}

/* Rank 0 warns for the members, which all wait for the same newcomers. */
static lateness_t judge_lateness(creation_t *creation)
{
    double waited = seconds_in_phase(creation);
    if (waited > creation->timeout)
        return FAIL_IF_WAITING;
    bool speaks = creation->team->group.rank == 0 || !creation->parent;
    if (!speaks || creation->has_warned || waited < WARNING_SECONDS)
        return ON_TIME;
    creation->has_warned = true;
    return WARN_IF_WAITING;
}

static tutti_status_t introduce(creation_t *creation)
{
    tutti_team_t *team = creation->team;
    context_t *context = creation->context;
    tutti_status_t status = context->hooks->introduce(team, judge_lateness(creation));
    if (status != TUTTI_OK)
        return status == TUTTI_IN_PROGRESS ? status : report_failure(creation);
    size_t bytes = team_infos_bytes(context);
    void *own_infos = creation_make_room(creation, team, bytes);
    if (!own_infos)
        return creation_run_out_of_memory(creation, 0);
    team_open_libs(team, own_infos);
    if (!team->exchange_entry.name) {
        team_state_fail(team->state, TUTTI_ERR_UNSUPPORTED,
                        "no team library of rank %d has a transport to all its ranks%s",
                        context->job.rank, context->absent_libs);
        return report_failure(creation);
    }
    return creation_post_exchange(creation, team,
                                  (exchange_t){.code = SIGNATURE_CREATE,
                                               .bytes = bytes,
                                               .is_numbered = !team->group.is_sub_team});
}

static tutti_status_t connect_libs(creation_t *creation)
{
    tutti_team_t *team = creation->team;
    creation->context->has_met_team |= is_agreed(creation);
    tutti_status_t status = team_connect_libs(team, creation->gathered);
    if (status == TUTTI_IN_PROGRESS && seconds_in_phase(creation) > 2 * creation->timeout)
        team_state_fail(team->state, TUTTI_ERR_TIMEOUT,
                        "its libraries were not set up in time on rank %d",
                        team->context->job.rank);
    if (status != TUTTI_OK)
        return team_status(team) == TUTTI_OK ? status : report_failure(creation);
    uint64_t *own_hash = creation_make_room(creation, team, sizeof(uint64_t));
    if (!own_hash)
        return creation_run_out_of_memory(creation, 0);
    *own_hash = score_hash(&team->scores);
    return creation_post_exchange(
        creation, team, (exchange_t){.code = SIGNATURE_CREATE, .bytes = sizeof(uint64_t)});
}

static tutti_status_t compare_scores(creation_t *creation)
{
    tutti_status_t status = creation_await_exchange(creation);
    if (status != TUTTI_OK)
        return status;
    status = team_check_scores(creation->team, creation->gathered);
    /* A newcomer that differs leaves, and the members can shrink the team. */
    if (status != TUTTI_OK && creation->args.origin == FROM_GROW && creation->parent)
        team_state_fail(creation->team->state, status, "%s", error_last());
    return status == TUTTI_OK ? status : creation_give_up(creation, status);
}

/* All its members have just worked together, whatever had failed before. */
static void note_recovery(const tutti_team_t *team)
{
    context_t *context = team->context;
    context->has_made_team = true;
    lock_take(&context->watch);
    for (int rank = 0; rank < team->group.size && team_status(team) == TUTTI_OK; rank++)
        peer_of(context, team->group.world_ranks[rank])->incidents_outlived =
            context->incidents.count;
    lock_release(&context->watch);
}

static void hand_over(creation_t *creation)
{
    tutti_team_t *team = *creation->args.result = creation->team;
    origin_t origin = creation->args.origin;
    creation->team = NULL;
    if (team && is_agreed(creation))
        event_log_write(team->context, origin == FROM_GROW ? "grow" : "shrink", team->state, 0,
                        hash_mix(team->group.id, 0), "");
    else if (team && origin != FOR_LIBRARY)
        event_log_write(team->context, "team_created", team->state, 0, 0, "");
}

/* ---- Members that will never come ---- */

/* A member's call ends with the parent, and cannot have ended well before this rank's last phase.
 * Returns a world rank, or -1. */
static int find_deserter(const creation_t *creation)
{
    context_t *context = creation->context;
    const tutti_group_t *group = &creation->team->group;
    const tutti_team_t *parent = creation->parent;
    int deserter = -1;
    if (!parent->calls->has_changed)
        return deserter;
    lock_take(&context->watch);
    const control_t *control = monitor_control(context);
    for (int i = 0; control && deserter < 0 && i < min_int(group->size, parent->group.size); i++)
        if (control_has_departed(control, parent->state, group->world_ranks[i]))
            deserter = group->world_ranks[i];
    lock_release(&context->watch);
    return deserter;
}

/* A member that still waits for a split's colors when the parent fails says so itself, unless it
 * is stopped or has gone off to compute. */
static void watch_parent(creation_t *creation)
{
    const tutti_team_t *parent = creation->parent;
    team_state_t *team = creation->team->state;
    bool has_failed = creation->args.origin == FROM_SPLIT && team_status(parent) != TUTTI_OK;
    int deserter = has_failed ? -1 : find_deserter(creation);
    if (!has_failed && deserter < 0)
        return;
    double now = context_clock(creation->context);
    creation->task->sleeps = false;
    if (creation->stranded_at == 0)
        creation->stranded_at = now;
    if (now < creation->stranded_at + STRANDED_SECONDS)
        return;
    if (has_failed)
        team_state_fail(team, team_status(parent), "while it was being split off, %s",
                        parent->state->error);
    else
        team_state_fail(team, TUTTI_ERR_PEER_LOST,
                        "%s destroyed team \"%s\" before it had made this one from it",
                        peer_name(creation->context, deserter).text, parent->rank_map->name);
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

/* ---- The task ---- */

static tutti_status_t progress(tutti_task_t *task)
{
    static tutti_status_t (*const phases[])(creation_t *) = {[FINDING_MEMBERS] = find_members,
                                                             [INTRODUCING] = introduce,
                                                             [EXCHANGING_INFOS] =
                                                                 creation_await_exchange,
                                                             [CONNECTING] = connect_libs,
                                                             [COMPARING_SCORES] = compare_scores};
    creation_t *creation = task->state;
    tutti_status_t status = TUTTI_OK;
    while (creation->phase < MADE && (status = phases[creation->phase](creation)) == TUTTI_OK) {
        creation->phase = creation->team ? creation->phase + 1 : MADE;
        creation->phase_began_at = context_clock(creation->context);
        task->progressed = true;
    }
    bool awaits_members = creation->phase == INTRODUCING || creation->phase == EXCHANGING_INFOS;
    if (status == TUTTI_IN_PROGRESS && awaits_members && creation->parent &&
        creation->args.origin != FOR_LIBRARY)
        watch_parent(creation);
    if (status == TUTTI_OK && is_agreed(creation) && creation->team)
        note_recovery(creation->team);
    if (status < 0 && keeps_failed_team(creation))
        status = TUTTI_OK;
    if (status == TUTTI_OK)
        hand_over(creation);
    return status;
}

/* A team that failed before it had libraries knows of no transport, though there may be one. */
static bool may_have_transport(const tutti_team_t *team)
{
    return team->exchange_entry.name || (team_status(team) != TUTTI_OK && team->scores.count == 0);
}

static tutti_status_t check_parent(const creation_t *creation)
{
    const tutti_team_t *parent = creation->parent;
    origin_t origin = creation->args.origin;
    if (!may_have_transport(parent))
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "making a team needs a team library with a transport%s",
                         parent->context->absent_libs);
    return origin == FROM_SPLIT || origin == FROM_GROW ? team_report(parent) : TUTTI_OK;
}

static tutti_status_t post(tutti_task_t *task)
{
    creation_t *creation = task->state;
    const tutti_request_t *request = request_of(task);
    creation->timeout = request->timeout > 0 ? request->timeout : request->team->timeout;
    creation->phase_began_at = context_clock(creation->context);
    if (!creation->parent)
        return progress(task);
    tutti_status_t status = check_parent(creation);
    if (status != TUTTI_OK)
        return creation_give_up(creation, status);
    status = members_announce(creation);
    return status == TUTTI_OK ? progress(task) : status;
}

/* A sub-team goes with its outer team, and a newcomer's with its job. */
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
    if (!creation->parent)
        return;
    release_members(creation);
    if (creation->team && creation->args.origin != FOR_LIBRARY)
        team_destroy(creation->team);
}

static void finalize(tutti_task_t *task)
{
    creation_t *creation = task->state;
    free(creation->gathered);
    monitor_end_agreement(creation->context, creation->agreement);
}

static const tutti_task_ops_t creation_ops = {
    .post = post, .progress = progress, .cancel = cancel, .finalize = finalize};

/* ---- Beginning one ---- */

tutti_status_t creation_attach(tutti_request_t *request, const creation_args_t *args)
{
    tutti_team_t *parent = request->team;
    size_t capacity = (size_t)(args->origin == FROM_SPLIT ? parent->group.size : args->count);
    creation_t *creation = request->owned = calloc(1, sizeof(*creation) + capacity * sizeof(int));
    if (!creation)
        return error_no_memory();
    *creation = (creation_t){
        .args = *args, .task = &request->task, .context = parent->context, .parent = parent};
    const char *label = args->name ? args->name : "";
    text_abridge(creation->name, sizeof(creation->name), label);
    creation->label_hash = hash_bytes((uint64_t)args->barred_lib, label, strlen(label));
    for (int i = 0; i < args->count; i++)
        creation->ranks[creation->size++] = args->ranks[i];
    request->args = (tutti_args_t){.memory = TUTTI_MEMORY_HOST};
    int code = args->origin == FROM_SPLIT ? SIGNATURE_SPLIT : SIGNATURE_CREATE;
    if (args->origin == FROM_SHRINK)
        code = SIGNATURE_SHRINK;
    request->signature = args->origin == FROM_GROW ? signature_of_grow(args->least, args->most)
                                                   : signature_of(&request->args, code, 0);
    request->kind = REQUEST_CREATE_TEAM;
    request->ops = &creation_ops;
    request->task.state = creation;
    return TUTTI_OK;
}

/* The request belongs to the new team itself. */
tutti_status_t grown_team_join(context_t *context, const admission_t *admission, uint64_t queue,
                               tutti_team_t **team)
{
    members_t members = {team_id_from(admission->parent, FROM_GROW, admission->attempt),
                         admission->size, admission->ranks};
    *team = begin_team(context, NULL, &members, "");
    tutti_request_t *request = *team ? request_new_internal(*team, NULL) : NULL;
    if (!request)
        return error_no_memory();
    (*team)->queue = queue;
    tutti_status_t status = creation_attach(request, &(creation_args_t){FROM_GROW, .result = team});
    if (status == TUTTI_OK) {
        creation_t *creation = request->owned;
        creation->parent = NULL;
        creation->team = *team;
        creation->phase = INTRODUCING;
        request_post(request);
        request_wait(request, INFINITY, NULL);
        status = request_report(request);
    }
    request_release(request);
    return status;
}
