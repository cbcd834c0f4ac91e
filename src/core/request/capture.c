/* Calls in CUDA graphs. A rank learns of a replay only when its stream gets there, so replays have
 * no fixed place among a team's other calls. Captured collectives therefore run on a graph team of
 * the team, and captured messages under tags of their own. */
#include <stdlib.h>
#include <string.h>

#include "core/request/device.h"
#include "utils/text.h"

/* No lock. This is where a capture waits for the peers to capture. */
static tutti_status_t make_graph_team(tutti_team_t *team)
{
    int size = team->group.size;
    int *ranks = calloc((size_t)size, sizeof(int));
    if (!ranks)
        return error_no_memory();
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = rank;
    tutti_team_t *graph_team;
    tutti_status_t status =
        tutti_team_create(team, ranks, size, &graph_team, TUTTI_CALL(.label = "graphs"));
    free(ranks);
    if (status != TUTTI_OK)
        return status;
    char name[RANK_MAP_NAME_BYTES];
    text_format(name, sizeof(name), "%.100s (graphs)", team->rank_map->name);
    tutti_team_set(graph_team, "NAME", name);

    /* Only the library with the stream table can leave its work in a graph. */
    context_lock(team->context);
    for (score_entry_t *entry = graph_team->scores.entries;
         entry < graph_team->scores.entries + graph_team->scores.count; entry++)
        if (entry->candidate.memory == TUTTI_MEMORY_CUDA &&
            !team->context->libs[entry->lib].table->streams)
            entry->score = 0;
    score_finish(&graph_team->scores, &(tune_rules_t){0}, size, 1);
    team->graph_team = graph_team;
    pthread_mutex_unlock(&team->context->lock);
    return TUTTI_OK;
}

static void copy_arrays(tutti_buffer_t *buffer, size_t **room, size_t size)
{
    if (!buffer->counts)
        return;
    buffer->counts = memcpy(*room, buffer->counts, size * sizeof(size_t));
    buffer->offsets = memcpy(*room + size, buffer->offsets, size * sizeof(size_t));
    *room += 2 * size;
}

tutti_status_t capture_copy(const tutti_request_t *request, tutti_request_t **result)
{
    tutti_team_t *team = request->team;
    size_t size = (size_t)team->group.size;
    tutti_status_t status =
        request->ordered && !team->graph_team ? make_graph_team(team) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    context_lock(team->context);
    tutti_request_t *copy = *result =
        request_new_internal(request->ordered ? team->graph_team : team);
    size_t *room = copy ? copy->arrays = calloc(4 * size, sizeof(size_t)) : NULL;
    if (room) {
        copy->call = request->call;
        copy->call.captured = true;
        copy->origin = team;
        copy->timeout = request->timeout;
        copy->src_bytes = request->src_bytes;
        copy->dst_bytes = request->dst_bytes;
        memcpy(copy->label, request->label, sizeof(copy->label));
        copy_arrays(&copy->call.src, &room, size);
        copy_arrays(&copy->call.dst, &room, size);
    }
    status = room ? request_choose_entry(copy) : error_no_memory();
    pthread_mutex_unlock(&team->context->lock);
    return status;
}

void capture_keep(tutti_request_t *copy)
{
    list_append(&copy->team->context->captures, &copy->capture_link);
}

static void drop(tutti_request_t *copy)
{
    list_remove(&copy->capture_link);
    modules_streams()->finish(copy->call.state, TUTTI_ERR_ABORTED);
    modules_streams()->forget(copy->call.state);
    request_release(copy);
}

static void pass_failure_on(const tutti_team_t *from, tutti_team_t *to)
{
    if (team_status(from) != TUTTI_OK && team_status(to) == TUTTI_OK)
        team_fail(to, team_status(from), "%.1200s", from->error);
}

bool captures_poll(context_t *context)
{
    bool began = false;
    LIST_FOR_EACH (copy, &context->captures, tutti_request_t, capture_link) {
        pass_failure_on(copy->team, copy->origin);
        pass_failure_on(copy->origin, copy->team);
        if (copy->status == TUTTI_IN_PROGRESS)
            continue;
        tutti_replay_t replay = modules_streams()->replayed(copy->call.state);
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
    LIST_FOR_EACH (copy, &team->context->captures, tutti_request_t, capture_link)
        if (copy->team == team)
            drop(copy);
}
