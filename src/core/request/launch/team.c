/* A team's launches: its connection and its queues. */
#include <stdlib.h>

#include "core/context/peers.h"
#include "core/control/monitor.h"
#include "core/request/launch/internal.h"
#include "plan/plan.h"

tutti_status_t launches_open(tutti_team_t *team, int device)
{
    progress_t *progress = team->context->progress;
    if (team->calls->launches)
        return TUTTI_OK;
    tutti_status_t status = progress->has_thread ? TUTTI_OK : progress_start_thread(progress);
    if (status != TUTTI_OK)
        return status;
    launches_t *launches = team->calls->launches = malloc(sizeof(*launches));
    if (!launches)
        return error_no_memory();
    *launches = (launches_t){.team = team, .device = device, .barrier_entry = team->exchange_entry};
    launches->barrier_entry.candidate.algorithm =
        plan_algorithm_by_name("dissemination", TUTTI_BARRIER);
    list_init(&launches->collectives.requests);
    list_init(&launches->message_queues);
    list_append(&team->context->requests->launches, &launches->link);
    progress->watched++;
    progress_rouse_watch(progress);
    return TUTTI_OK;
}

/* ---- Connecting ---- */

static tutti_status_t connect_lib(launches_t *launches, int lib, int peer)
{
    tutti_team_t *team = launches->team;
    const context_t *context = team->context;
    launches->used_libs |= 1U << lib;
    tutti_status_t status = launcher_at(team, lib)->connect(
        team->lib_states[lib], context->libs[team->exchange_entry.lib].transport, launches->device,
        peer);
    if (status < 0 && status != TUTTI_ERR_UNSUPPORTED)
        return team_state_fail(team->state, status, "%s could not connect on rank %d: %s",
                               context->lib_names.names[lib], context->job.rank,
                               tutti_status_string(status));
    return status;
}

static void set_connection(launches_t *launches, connection_t connection)
{
    progress_t *progress = launches->team->context->progress;
    int change = (connection == TEAM_CONNECTING) - (launches->connection == TEAM_CONNECTING);
    launches->connection = connection;
    launches->team->context->requests->connecting += change;
    progress->on_device += (size_t)change;
    progress->enqueued += (size_t)change;
}

void launches_begin_connecting(launches_t *launches)
{
    if (launches->connection != TEAM_UNUSED)
        return;
    launches->wanted_libs = score_launchers(&launches->team->scores);
    set_connection(launches, TEAM_CONNECTING);
    progress_rouse_watch(launches->team->context->progress);
}

int launches_departed_member(const tutti_team_t *team)
{
    int departed = -1;
    for (int rank = 0; team->calls->has_changed && departed < 0 && rank < team->group.size; rank++)
        departed = monitor_departed_peer(team->state, rank);
    return departed;
}

bool launch_team_is_connecting(const tutti_team_t *team)
{
    return team->calls->launches && team->calls->launches->connection == TEAM_CONNECTING &&
           launches_departed_member(team) < 0;
}

/* One at a time, since one that declines can leave calls to another that had none. */
tutti_status_t launches_connect(launches_t *launches)
{
    tutti_team_t *team = launches->team;
    if (team_status(team) != TUTTI_OK)
        return team_status(team);
    while (launches->connection == TEAM_CONNECTING) {
        unsigned left = launches->wanted_libs & ~launches->connected_libs;
        if (!left) {
            set_connection(launches, TEAM_CONNECTED);
            break;
        }
        int lib = __builtin_ctz(left);
        tutti_status_t status = connect_lib(launches, lib, TUTTI_ANY_RANK);
        if (status == TUTTI_ERR_UNSUPPORTED)
            score_withdraw_launcher(&team->scores, lib);
        else if (status != TUTTI_OK)
            return status;
        launches->connected_libs |= 1U << lib;
        launches->wanted_libs = score_launchers(&team->scores);
    }
    return TUTTI_OK;
}

tutti_status_t launches_connect_pair(const tutti_request_t *request, launch_queue_t *queue)
{
    const tutti_team_t *team = request->team;
    const context_t *context = team->context;
    int lib = request->entry->lib;
    if (queue->connected_libs >> lib & 1)
        return TUTTI_OK;
    tutti_status_t status = connect_lib(launches_of(request), lib, request->args.root);
    if (status == TUTTI_OK)
        queue->connected_libs |= 1U << lib;
    if (status != TUTTI_ERR_UNSUPPORTED)
        return status;
    return team_state_fail(
        team->state, TUTTI_ERR_SYSTEM,
        "the GPUs of %s and %s cannot reach each other for %s; set TUTTI_TUNE=%s/%s=0",
        peer_name(context, context->job.rank).text,
        peer_name(context, team->group.world_ranks[request->args.root]).text,
        request_describe(request).text, context->lib_names.names[lib], request->entry->name);
}

/* ---- Queues ---- */

launch_queue_t *launches_queue_for(const tutti_request_t *request)
{
    launches_t *launches = launches_of(request);
    const tutti_args_t *args = &request->args;
    if (!traits_of(args)->point_to_point)
        return &launches->collectives;
    uint64_t key = hash_mix(0, message_id(args->collective == TUTTI_SEND, args->root, 0));
    hash_link_t *link = hash_table_find(&launches->queues_by_peer, key);
    if (link)
        return CONTAINER_OF(link, launch_queue_t, peer_link);
    launch_queue_t *queue = calloc(1, sizeof(*queue));
    if (!queue)
        return NULL;
    list_init(&queue->requests);
    list_append(&launches->message_queues, &queue->link);
    hash_table_add(&launches->queues_by_peer, &queue->peer_link, key);
    return queue;
}

/* ---- The end ---- */

static void abort_libs(launches_t *launches, bool is_orderly)
{
    const tutti_team_t *team = launches->team;
    if (launches->aborted_at > 0)
        return;
    launches->aborted_at = clock_seconds();
    set_connection(launches, TEAM_CONNECTED);
    for (unsigned left = launches->used_libs; left; left &= left - 1)
        launcher_at(team, __builtin_ctz(left))
            ->abort(team->lib_states[__builtin_ctz(left)], is_orderly);
}

void launches_abort(tutti_team_t *team)
{
    if (team->calls->launches)
        abort_libs(team->calls->launches, false);
}

static void close_queue(launch_queue_t *queue)
{
    const tutti_executor_ops_t *executor = launch_executor();
    ASSERT(list_empty(&queue->requests));
    for (int i = 0; i < OWN_STREAMS; i++)
        if (queue->streams[i])
            queue_table()->destroy(queue->streams[i]);
    completions_free_events(queue);
    executor->destroy_event(queue->fork_event);
    executor->destroy_event(queue->last_captured.event);
}

void launches_close(tutti_team_t *team)
{
    launches_t *launches = team->calls->launches;
    if (!launches)
        return;
    const tutti_executor_ops_t *executor = launch_executor();
    abort_libs(launches, team->rank_map->status == TUTTI_OK);
    if (!executor->enter(NULL, &launches->device)) {
        close_queue(&launches->collectives);
        LIST_FOR_EACH (queue, &launches->message_queues, launch_queue_t, link)
            close_queue(queue);
        executor->leave();
    }
    LIST_FOR_EACH (queue, &launches->message_queues, launch_queue_t, link)
        free(queue);
    completions_free_marks(launches);
    hash_table_free(&launches->queues_by_peer);
    list_remove(&launches->link);
    team->context->progress->watched--;
    team->calls->launches = NULL;
    free(launches);
}
