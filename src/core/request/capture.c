/* Calls in CUDA graphs. A rank learns of a replay only when its stream gets there, so replays have
 * no fixed place among a team's other calls. Captured collectives therefore run on a second team of
 * the same ranks, the graph team, and captured messages under tags of their own. */
#include <stdlib.h>
#include <string.h>

#include "core/context/memories.h"
#include "core/control/failure.h"
#include "core/request/lifecycle.h"

static void copy_arrays(tutti_buffer_t *buffer, size_t **room, size_t size)
{
    if (!buffer->counts)
        return;
    buffer->counts = memcpy(*room, buffer->counts, size * sizeof(size_t));
    buffer->offsets = memcpy(*room + size, buffer->offsets, size * sizeof(size_t));
    *room += 2 * size;
}

/* The team on which the call is replayed. */
static tutti_status_t find_team(const tutti_request_t *request, tutti_team_t **result)
{
    tutti_team_t *team = *result = request->team;
    if (request->kind != REQUEST_COLLECTIVE)
        return TUTTI_OK;
    tutti_status_t status =
        team->graph_team ? TUTTI_OK : team->context->requests->make_graph_team(team);
    if (status != TUTTI_OK)
        return status;
    team->graph_team->timeout = team->timeout;
    *result = team->graph_team;
    return TUTTI_OK;
}

tutti_status_t capture_copy(const tutti_request_t *request, tutti_request_t **result)
{
    tutti_team_t *team = request->team;
    size_t size = (size_t)team->group.size;
    tutti_team_t *replaying;
    tutti_status_t status = find_team(request, &replaying);
    if (status != TUTTI_OK)
        return status;
    tutti_request_t *copy = request_new_internal(replaying, NULL);
    if (!copy)
        return error_no_memory();
    *result = copy;
    size_t *room = copy->owned = calloc(4 * size, sizeof(size_t));
    if (!room)
        return error_no_memory();
    copy->args = request->args;
    copy_arrays(&copy->args.src, &room, size);
    copy_arrays(&copy->args.dst, &room, size);
    copy->signature = request->signature;
    copy->src_bytes = request->src_bytes;
    copy->dst_bytes = request->dst_bytes;
    copy->timeout = request->timeout;
    copy->origin = team;
    copy->task.stream = request->task.stream;
    copy->task.enqueued = copy->task.captured = true;
    memcpy(copy->label, request->label, sizeof(copy->label));
    return request_admit(copy, false);
}

/* A replay may begin at any time, so the progress thread keeps looking. */
void capture_keep(tutti_request_t *copy)
{
    context_t *context = copy->team->context;
    list_append(&context->requests->captures, &copy->capture_link);
    context->progress->unattended++;
    context->progress->on_device++;
}

static void drop(tutti_request_t *copy)
{
    progress_t *progress = copy->team->context->progress;
    progress->unattended--;
    progress->on_device--;
    list_remove(&copy->capture_link);
    stream_table()->finish(copy->task.state, TUTTI_ERR_ABORTED);
    stream_table()->forget(copy->task.state);
    request_release(copy);
}

static void pass_failure_on(const tutti_team_t *from, tutti_team_t *to)
{
    if (team_status(from) != TUTTI_OK && team_status(to) == TUTTI_OK)
        team_state_fail(to->state, team_status(from), "%.1200s", from->state->error);
}

bool captures_poll(context_t *context)
{
    bool began = false;
    LIST_FOR_EACH (copy, &context->requests->captures, tutti_request_t, capture_link) {
        pass_failure_on(copy->team, copy->origin);
        pass_failure_on(copy->origin, copy->team);
        if (copy->state != STATE_IDLE)
            continue;
        tutti_replay_t replay = stream_table()->replayed(copy->task.state);
        if (replay == TUTTI_GRAPH_GONE || team_status(copy->team) != TUTTI_OK) {
            drop(copy);
        } else if (replay == TUTTI_GRAPH_WAITS) {
            request_post(copy);
            began = true;
        }
    }
    return began;
}

void captures_drop(tutti_team_t *team)
{
    LIST_FOR_EACH (copy, &team->context->requests->captures, tutti_request_t, capture_link)
        if (copy->team == team)
            drop(copy);
}
