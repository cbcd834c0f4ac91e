/* Calls in CUDA graphs. A rank learns of a replay only when its stream gets there, so replays have
 * no fixed place among a team's other calls. Captured collectives therefore run on a second team of
 * the same ranks, the graph team, and captured messages under tags of their own.
 *
 * A stream that has come to a captured call stores the call's ticket in one of a few mailboxes,
 * which each poll empties. A ticket is only a hint, which the stream table has to confirm. Calls
 * that are captured one after the other have different mailboxes, so a ticket is rarely overwritten
 * unseen. For that case, and to find the graphs that are gone, each poll also looks at one call in
 * turn. */
#include "core/request/capture.h"

#include <stdlib.h>
#include <string.h>

#include "core/context/memories.h"
#include "core/control/failure.h"
#include "core/request/lifecycle.h"

enum { MAILBOXES = 64 };

/* What the copy of a request owns. */
typedef struct {
    list_t link;
    hash_link_t ticket_link;
    tutti_request_t *copy;
    uint32_t send_before; /* of a send in a batch: the ticket of the one before it, or 0 */
    size_t arrays[];      /* the counts and offsets of both buffers */
} capture_t;

static captures_t *captures_of(const context_t *context)
{
    return &context->requests->captures;
}

/* NULL if no call has that ticket. */
static capture_t *find_capture(const captures_t *captures, uint32_t ticket)
{
    hash_link_t *link = hash_table_find(&captures->by_ticket, hash_mix(0, ticket));
    return link ? CONTAINER_OF(link, capture_t, ticket_link) : NULL;
}

/* ---- Capturing ---- */

/* Pinning memory may wait for the device, so it is done without the lock. */
static tutti_status_t make_mailboxes(context_t *context)
{
    const tutti_memory_ops_t *memory = memory_table(TUTTI_MEMORY_CUDA);
    captures_t *captures = captures_of(context);
    void *mailboxes;
    context_unlock(context);
    const char *problem = memory->allocate_pinned(MAILBOXES * sizeof(uint32_t), &mailboxes);
    context_lock(context);
    if (problem)
        return error_set(TUTTI_ERR_SYSTEM, "CUDA cannot prepare a captured call: %s", problem);
    if (captures->mailboxes)
        memory->release_pinned(mailboxes);
    else
        captures->mailboxes = memset(mailboxes, 0, MAILBOXES * sizeof(uint32_t));
    return TUTTI_OK;
}

/* An empty mailbox holds 0. */
static void give_ticket(captures_t *captures, tutti_task_t *task)
{
    captures->last_ticket = captures->last_ticket % UINT32_MAX + 1;
    task->ticket = captures->last_ticket;
    task->mailbox = &captures->mailboxes[task->ticket % MAILBOXES];
}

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
    if (team_status(team) != TUTTI_OK)
        return team_report(team);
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
    captures_t *captures = captures_of(team->context);
    tutti_status_t status = captures->mailboxes ? TUTTI_OK : make_mailboxes(team->context);
    if (status == TUTTI_OK)
        status = find_team(request, &replaying);
    if (status != TUTTI_OK)
        return status;
    tutti_request_t *copy = request_new_internal(replaying, NULL);
    if (!copy)
        return error_no_memory();
    *result = copy;
    capture_t *capture = copy->owned = calloc(1, sizeof(*capture) + 4 * size * sizeof(size_t));
    if (!capture)
        return error_no_memory();
    capture->copy = copy;
    size_t *room = capture->arrays;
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
    give_ticket(captures, &copy->task);
    memcpy(copy->label, request->label, sizeof(copy->label));
    return request_admit(copy, false);
}

/* The earlier calls of its batch have just been put at the end of the list. */
static uint32_t find_send_before(const captures_t *captures, const tutti_request_t *copy)
{
    if (!copy->task.in_batch || copy->args.collective != TUTTI_SEND)
        return 0;
    for (list_t *link = captures->list.previous; link != &captures->list; link = link->previous) {
        const tutti_request_t *earlier = CONTAINER_OF(link, capture_t, link)->copy;
        if (!earlier->task.in_batch)
            break;
        if (earlier->args.collective == TUTTI_SEND && earlier->task.stream == copy->task.stream)
            return earlier->task.ticket;
    }
    return 0;
}

/* A replay may begin at any time, so the progress thread keeps looking. */
void capture_keep(tutti_request_t *copy)
{
    context_t *context = copy->team->context;
    capture_t *capture = copy->owned;
    capture->send_before = find_send_before(captures_of(context), copy);
    list_append(&captures_of(context)->list, &capture->link);
    hash_table_add(&captures_of(context)->by_ticket, &capture->ticket_link,
                   hash_mix(0, copy->task.ticket));
    context->progress->unattended++;
    context->progress->on_device++;
}

/* ---- Replaying ---- */

static void drop(capture_t *capture)
{
    tutti_request_t *copy = capture->copy;
    captures_t *captures = captures_of(copy->team->context);
    progress_t *progress = copy->team->context->progress;
    progress->unattended--;
    progress->on_device--;
    list_remove(&capture->link);
    hash_table_remove(&captures->by_ticket, &capture->ticket_link);
    captures->has_orphans |= stream_table()->replayed(copy->task.state) != TUTTI_GRAPH_GONE;
    stream_table()->finish(copy->task.state, TUTTI_ERR_ABORTED);
    stream_table()->forget(copy->task.state);
    request_release(copy);
}

static void pass_failure_on(const tutti_team_t *from, tutti_team_t *to)
{
    if (team_status(from) != TUTTI_OK && team_status(to) == TUTTI_OK)
        team_state_fail(to->state, team_status(from), "%.1200s", from->state->error);
}

static bool is_waiting(const capture_t *capture)
{
    return capture && capture->copy->state == STATE_IDLE &&
           team_status(capture->copy->team) == TUTTI_OK &&
           stream_table()->replayed(capture->copy->task.state) == TUTTI_GRAPH_WAITS;
}

/* A stream comes to all sends of a batch at once, and they must not overtake each other. */
static void post_in_order(const captures_t *captures, capture_t *capture)
{
    for (capture_t *first = NULL; first != capture;) {
        first = capture;
        while (is_waiting(find_capture(captures, first->send_before)))
            first = find_capture(captures, first->send_before);
        request_post(first->copy);
    }
}

/* Returns whether a replay has begun. It may drop the call. */
static bool look_at(capture_t *capture)
{
    tutti_request_t *copy = capture->copy;
    pass_failure_on(copy->team, copy->origin);
    pass_failure_on(copy->origin, copy->team);
    if (copy->state != STATE_IDLE)
        return false;
    tutti_replay_t replay = stream_table()->replayed(copy->task.state);
    if (replay == TUTTI_GRAPH_GONE || team_status(copy->team) != TUTTI_OK) {
        drop(capture);
        return false;
    }
    if (replay == TUTTI_GRAPH_WAITS)
        post_in_order(captures_of(copy->team->context), capture);
    return replay == TUTTI_GRAPH_WAITS;
}

static bool take_ticket(const captures_t *captures, int mailbox)
{
    uint32_t *word = &captures->mailboxes[mailbox];
    if (!__atomic_load_n(word, __ATOMIC_RELAXED))
        return false;
    capture_t *capture = find_capture(captures, __atomic_exchange_n(word, 0, __ATOMIC_ACQUIRE));
    return capture && look_at(capture);
}

bool captures_poll(context_t *context, bool have_teams_changed)
{
    captures_t *captures = captures_of(context);
    bool began = false;
    for (int mailbox = 0; mailbox < MAILBOXES; mailbox++)
        began |= take_ticket(captures, mailbox);
    size_t turns = have_teams_changed ? captures->by_ticket.count : 1;
    for (; turns > 0 && !list_empty(&captures->list); turns--) {
        capture_t *capture = LIST_FIRST(&captures->list, capture_t, link);
        list_remove(&capture->link);
        list_append(&captures->list, &capture->link);
        began |= look_at(capture);
    }
    return began;
}

/* ---- Ending ---- */

void captures_drop(tutti_team_t *team)
{
    LIST_FOR_EACH (capture, &captures_of(team->context)->list, capture_t, link)
        if (capture->copy->team == team)
            drop(capture);
}

void captures_close(captures_t *captures)
{
    ASSERT(list_empty(&captures->list));
    hash_table_free(&captures->by_ticket);
    if (captures->mailboxes && !captures->has_orphans)
        memory_table(TUTTI_MEMORY_CUDA)->release_pinned(captures->mailboxes);
}
