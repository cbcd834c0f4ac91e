#include "core/request/message.h"

#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/request/request.h"

/* ---- Transfers ---- */

/* The top bit keeps the user's tags apart from those of collectives. The next bit marks captured
 * messages. */
static uint64_t user_tag(const tutti_task_t *task)
{
    return (uint64_t)1 << 63 | (uint64_t)task->captured << 62 | (uint64_t)task->args->tag;
}

tutti_transfer_t task_transfer_for(tutti_task_t *task, int rank)
{
    bool is_message = traits_of(task->args)->point_to_point;
    return (tutti_transfer_t){.peer = rank == TUTTI_ANY_RANK ? TUTTI_ANY_RANK
                                                             : task->group->world_ranks[rank],
                              .team_id = task->group->id,
                              .tag = is_message ? user_tag(task) : tutti_task_tag(task, 0),
                              .signature = is_message ? (tutti_signature_t){0} : task->signature,
                              .waker = &task->waker};
}

/* The task makes no more progress, and its team fails in a moment; see deadline_blame. */
static tutti_status_t halt(tutti_request_t *request, tutti_status_t status, int world_rank)
{
    request->halted_by = world_rank;
    request->halt_status = status;
    return TUTTI_IN_PROGRESS;
}

tutti_status_t task_mismatch(const tutti_task_t *task, int rank, tutti_signature_t theirs)
{
    tutti_request_t *request = request_of(task);
    int world_rank = task->group->world_ranks[rank];
    tutti_signature_t mine = signature_numbered(request->signature, task->sequence);
    theirs.which ^= task->signature.which ^ mine.which; /* takes off this rank's mask */
    /* The masks differ, so an earlier call did, and that one makes the better report. */
    if (!signature_same_number(mine, theirs))
        return halt(request, TUTTI_ERR_MISMATCH, world_rank);
    return team_state_fail_mismatch(request->team->state, request_sequence(request), mine,
                                    world_rank, theirs);
}

tutti_status_t task_transfer_failed(tutti_task_t *task, const tutti_transfer_t *transfer)
{
    tutti_request_t *request = request_of(task);
    const context_t *context = request->team->context;
    ASSERT(transfer->status < 0);
    if (transfer->status == TUTTI_ERR_PEER_LOST && transfer->problem)
        return team_state_fail(request->team->state, TUTTI_ERR_SYSTEM, "%s cannot reach %s: %s",
                               peer_name(context, context->job.rank).text,
                               peer_name(context, transfer->peer).text, transfer->problem);
    /* The monitor usually knows better why the peer went, so it gets a moment to say so. */
    if (transfer->status == TUTTI_ERR_PEER_LOST)
        return halt(request, TUTTI_ERR_PEER_LOST, transfer->peer);
    if (transfer->status != TUTTI_ERR_MISMATCH)
        return transfer->status;
    if (!tutti_same_call(transfer->signature, transfer->peer_signature))
        return task_mismatch(task, group_rank_of(task->group, transfer->peer),
                             transfer->peer_signature);
    return team_state_fail(request->team->state, TUTTI_ERR_MISMATCH,
                           "the sizes differ in %s: %s sent %zu bytes, but %s expected %zu",
                           request_describe(request).text, peer_name(context, transfer->peer).text,
                           transfer->peer_bytes, peer_name(context, context->job.rank).text,
                           transfer->bytes);
}

/* ---- Send and receive ---- */

typedef struct __attribute__((may_alias)) {
    tutti_transfer_t transfer;
    struct iovec piece;
} message_t;

_Static_assert(sizeof(message_t) <= TUTTI_TASK_ROOM, "a message's state lies in its task");

static tutti_status_t progress(tutti_task_t *task)
{
    const tutti_transfer_t *transfer = &((message_t *)task->room)->transfer;
    int *source = request_of(task)->source;
    int peer = task->args->root;
    task->sleeps = true;
    if (transfer->status < 0)
        return task_transfer_failed(task, transfer);
    if (transfer->status == TUTTI_OK && source)
        *source = peer == TUTTI_ANY_RANK ? group_rank_of(task->group, transfer->peer) : peer;
    return transfer->status;
}

static tutti_status_t post(tutti_task_t *task)
{
    const tutti_transport_t *transport = task->transport;
    bool sends = task->args->collective == TUTTI_SEND;
    const tutti_buffer_t *buffer = sends ? &task->args->src : &task->args->dst;
    message_t *message = (message_t *)task->room;
    message->piece = (struct iovec){buffer->base, buffer->count};
    message->transfer = task_transfer_for(task, task->args->root);
    message->transfer.piece_count = buffer->count > 0;
    message->transfer.pieces = &message->piece;
    message->transfer.bytes = buffer->count;
    (sends ? transport->send : transport->receive)(transport->self, &message->transfer);
    return progress(task);
}

static void cancel(tutti_task_t *task)
{
    task->transport->cancel(task->transport->self, &((message_t *)task->room)->transfer);
}

void message_prefetch(const tutti_task_t *task)
{
    const char *state = ((const message_t *)task->room)->transfer.state;
    if (!state)
        return;
    __builtin_prefetch(state, 1);
    __builtin_prefetch(state + CACHE_LINE, 1);
}

const tutti_task_ops_t message_task_ops = {.post = post, .progress = progress, .cancel = cancel};
