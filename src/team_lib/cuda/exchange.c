/* Messages between CUDA buffers. The transport matches them with all others, but the sender's RTS
 * carries a handle to its bytes, and the receiver's kind of memory decides how they travel:
 *
 *   CUDA memory, same host     the receiver maps the sender's buffer, and its kernel copies
 *   CUDA memory, another host  the transport reads the sender's window into the receiver's, and
 *                              the receiver's kernel copies from there
 *   host memory at one end     the CUDA end copies between its buffer and `host_copy`, which the
 *                              transport carries like any host buffer
 *
 * A long message between CUDA buffers goes in pieces, one in each round. The first transfer has
 * the tag and the size of the whole message, so that either end may turn out to have host memory,
 * and the message is then over. Each later piece is a transfer of its own, under a tag that both
 * ends derive from the first one's handle.
 *
 * The states of a receive, with the function that moves it on:
 *
 *   posted    exchange_await, until it is paused with the sender's handle or with its window
 *             filled, or it has ended with the bytes in `host_copy`
 *   in reach  exchange_add_copies, and the caller's step
 *   copied    exchange_confirm, which resumes the transfer; the transport then sends FIN
 *
 * A send stays posted until FIN arrives. If the receiver answers with CTS instead, the send pauses,
 * and is resumed once `host_copy` is filled.
 *
 * Invariants:
 * - A send is posted only after the steps that wrote its bytes are done, and a receive is resumed
 *   only after the step that read them is done. That is all the memory ordering that is needed.
 * - What came from host memory is copied to the caller's buffer only after the round's sends have
 *   ended, since in place it overwrites what was sent to that peer.
 * - Windows lie in SCRATCH_NETWORK. If a transfer with one is cut short, that block is retired.
 * - Only a task that is ordered by the host can copy through the host, which takes a launch that
 *   was not declared. */
#include "team_lib/cuda/cuda.h"

/* No other tag of the transport begins with these four bits. */
#define PIECE_TAG ((uint64_t)9 << 60)

struct message {
    cuda_transfer_t device;
    bool is_posted;    /* `transfer` is in use, in this round */
    bool through_host; /* the peer has host memory */
    uint64_t name;     /* tells it from all other messages in flight from its sender */

    size_t round;
    tutti_handle_t handle; /* of the piece, at the sender */
    tutti_transfer_t transfer;
    struct iovec on_host; /* all its bytes in `host_copy` */
    tutti_window_t window;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `message` declares a variable */
#define FOR_EACH_MESSAGE(message, task)         \
    for (message_t *message = (task)->messages; \
         (message) < (task)->messages + (task)->message_count; (message)++)
/* NOLINTEND(bugprone-macro-parentheses) */

size_t exchange_bytes(size_t messages)
{
    return messages * sizeof(message_t);
}

void exchange_add(cuda_task_t *task, cuda_transfer_t transfer)
{
    message_t *message = &task->messages[task->message_count++];
    *message = (message_t){.device = transfer};
    if (transfer.bytes > 0)
        message->on_host = (struct iovec){
            task->host_copy + (transfer.sends ? 0 : task->src.bytes) + transfer.at, transfer.bytes};
}

/* ---- Where a round's piece lies ---- */

static bool is_remote(const cuda_task_t *task, const message_t *message)
{
    return !task_shares_host_with(task, message->device.peer);
}

static size_t start_of(const cuda_task_t *task, size_t round)
{
    return round * task->fragments.slice;
}

static size_t bytes_of(const cuda_task_t *task, const message_t *message, size_t round)
{
    return window_length(message->device.bytes, start_of(task, round), task->fragments.slice);
}

static char *in_buffer(const cuda_task_t *task, const message_t *message, size_t round)
{
    const view_t *view = message->device.sends ? &task->src : &task->dst;
    return view->base + message->device.at + start_of(task, round);
}

static size_t offset_in_scratch(const cuda_task_t *task, const message_t *message, size_t round)
{
    return message->device.slot + (exchange_packs_at_once(task) ? start_of(task, round) : 0);
}

static char *in_scratch(const cuda_task_t *task, const message_t *message, size_t round)
{
    scratch_t kind = is_remote(task, message) ? SCRATCH_NETWORK : SCRATCH_STAGING;
    return task->scratch[kind]->base + offset_in_scratch(task, message, round);
}

/* ---- Posting ---- */

void exchange_add_packing(cuda_task_t *task, size_t round, table_builder_t *table)
{
    FOR_EACH_MESSAGE (message, task) {
        size_t bytes =
            exchange_packs_at_once(task) ? message->device.bytes : bytes_of(task, message, round);
        if (message->device.fills_slot && bytes > 0)
            table_copy(table, in_scratch(task, message, round), in_buffer(task, message, round),
                       bytes);
    }
}

static void open_window(const cuda_task_t *task, message_t *message)
{
    ASSERT(task->core->transport->direct);
    message->window = (tutti_window_t){
        {in_scratch(task, message, message->round), bytes_of(task, message, message->round)},
        .on_device = task->scratch[SCRATCH_NETWORK]->device != POOL_PINNED};
    message->transfer.window = &message->window;
}

/* Between hosts, the handle only tells the piece from others. */
static tutti_handle_t handle_of_piece(const cuda_task_t *task, const message_t *message)
{
    if (is_remote(task, message))
        return (tutti_handle_t){.offset = (uintptr_t)message->window.bytes.iov_base};
    tutti_handle_t handle = task->src.handle;
    handle.offset += task->src.staged ? offset_in_scratch(task, message, message->round)
                                      : message->device.at + start_of(task, message->round);
    return handle;
}

/* Two messages in flight with one name would have the same bytes, and so may swap pieces. */
static uint64_t name_of(const message_t *message)
{
    const tutti_transfer_t *first = &message->transfer;
    return hash_bytes(hash_mix(first->tag, first->bytes), &message->handle,
                      sizeof(message->handle));
}

static void post_piece(cuda_task_t *task, message_t *message, size_t round)
{
    const tutti_transport_t *transport = task->core->transport;
    const cuda_transfer_t *device = &message->device;
    tutti_transfer_t *transfer = &message->transfer;
    if (round == 1)
        message->name = name_of(message);
    message->round = round;
    *transfer = cuda_services->transfer_for(task->core, device->peer);
    transfer->bytes = round == 0 ? device->bytes : bytes_of(task, message, round);
    if (round > 0) {
        transfer->tag = PIECE_TAG | hash_mix(message->name, round) >> 4;
    } else {
        transfer->piece_count = device->bytes > 0;
        transfer->pieces = &message->on_host;
        message->through_host = false;
    }
    transfer->device = device->bytes > 0 ? &message->handle : NULL;
    if (device->bytes > 0 && is_remote(task, message))
        open_window(task, message);
    if (device->bytes > 0 && device->sends)
        message->handle = handle_of_piece(task, message);
    message->is_posted = true;
    (device->sends ? transport->send : transport->receive)(transport->self, transfer);
}

void exchange_post(cuda_task_t *task, size_t round)
{
    FOR_EACH_MESSAGE (message, task)
        if (round == 0 || (!message->through_host && bytes_of(task, message, round) > 0))
            post_piece(task, message, round);
}

/* ---- Advancing ---- */

static tutti_status_t copy_through_host(cuda_task_t *task, const message_t *message)
{
    const cuda_transfer_t *device = &message->device;
    ASSERT(message->round == 0);
    if (task->order.mode != ORDER_BY_HOST)
        return cuda_services->fail(task->group, TUTTI_ERR_MISMATCH,
                                   "an enqueued %s needs CUDA memory at both ends, and rank %d has "
                                   "host memory or receives from any rank",
                                   traits_of(task->args)->name,
                                   task->group->world_ranks[device->peer]);
    char *on_device = in_buffer(task, message, 0);
    char *on_host = message->on_host.iov_base;
    cudaStream_t stream;
    const char *problem = stream_order_stream(task, &stream);
    /* `host_copy` is pageable, so CUDA is done with it when the call returns. */
    if (!problem)
        problem = cuda_executor.copy(device->sends ? on_host : on_device,
                                     device->sends ? on_device : on_host, device->bytes, stream);
    if (problem)
        return task_check(task, "copy through the host", problem);
    return stream_order_record(task);
}

static tutti_status_t resume(cuda_task_t *task, message_t *message)
{
    const tutti_transport_t *transport = task->core->transport;
    if (message->device.sends) {
        message->through_host = true;
        tutti_status_t status = copy_through_host(task, message);
        if (status != TUTTI_OK)
            return status;
    }
    transport->resume(transport->self, &message->transfer);
    task->core->progressed = true;
    return TUTTI_OK;
}

typedef enum { UNTIL_IN_REACH, UNTIL_ENDED } goal_t;

static tutti_status_t advance_message(cuda_task_t *task, message_t *message, goal_t goal)
{
    const tutti_transfer_t *transfer = &message->transfer;
    bool sends = message->device.sends;
    if (transfer->status < 0)
        return cuda_services->transfer_failed(task->core, transfer);
    tutti_status_t status = TUTTI_OK;
    if (transfer->paused && (sends || goal == UNTIL_ENDED))
        status = resume(task, message);
    if (status != TUTTI_OK)
        return status;
    if (goal == UNTIL_IN_REACH && (sends || transfer->paused))
        return TUTTI_OK;
    return transfer->status == TUTTI_OK ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

static tutti_status_t advance_all(cuda_task_t *task, goal_t goal)
{
    bool waits = false;
    FOR_EACH_MESSAGE (message, task) {
        tutti_status_t status =
            message->is_posted ? advance_message(task, message, goal) : TUTTI_OK;
        if (status < 0)
            return status;
        waits |= status == TUTTI_IN_PROGRESS;
    }
    return waits ? TUTTI_IN_PROGRESS : TUTTI_OK;
}

tutti_status_t exchange_await(cuda_task_t *task)
{
    return advance_all(task, UNTIL_IN_REACH);
}

static const char *add_copy(cuda_task_t *task, const message_t *message, table_builder_t *table)
{
    size_t round = message->round;
    char *from = message->transfer.window ? message->window.bytes.iov_base : NULL;
    const char *problem = from ? NULL : scratch_map_peer(task, &message->handle, &from);
    if (!problem)
        table_copy(table, in_buffer(task, message, round), from, bytes_of(task, message, round));
    return problem;
}

static bool receives_bytes(const message_t *message)
{
    return message->is_posted && !message->device.sends && message->device.bytes > 0;
}

tutti_status_t exchange_add_copies(cuda_task_t *task, table_builder_t *table)
{
    FOR_EACH_MESSAGE (message, task) {
        if (!receives_bytes(message))
            continue;
        message->through_host = !message->transfer.paused;
        const char *problem = message->through_host ? NULL : add_copy(task, message, table);
        if (problem)
            return task_check(task, "reach a peer's buffer", problem);
    }
    return TUTTI_OK;
}

tutti_status_t exchange_confirm(cuda_task_t *task)
{
    tutti_status_t status = advance_all(task, UNTIL_ENDED);
    if (status != TUTTI_OK)
        return status;
    FOR_EACH_MESSAGE (message, task)
        if (status == TUTTI_OK && receives_bytes(message) && message->through_host)
            status = copy_through_host(task, message);
    exchange_end(task);
    return status;
}

void exchange_end(cuda_task_t *task)
{
    const tutti_transport_t *transport = task->core->transport;
    FOR_EACH_MESSAGE (message, task) {
        if (!message->is_posted)
            continue;
        transport->cancel(transport->self, &message->transfer);
        if (message->transfer.window && message->transfer.status != TUTTI_OK)
            pool_retire(task->scratch[SCRATCH_NETWORK]);
        message->is_posted = false;
    }
}
