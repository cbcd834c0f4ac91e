/* Messages between CUDA buffers. The transport matches them with all others, but the sender's RTS
 * carries a handle to its bytes, and the receiver's kind of memory decides how they travel:
 *
 *   CUDA memory, same host     the receiver maps the sender's buffer, and its kernel copies
 *   CUDA memory, another host  an RMA request fetches the sender's bounce buffer into the
 *                              receiver's, and the receiver's kernel copies from there
 *   host memory at one end     the CUDA end copies between its buffer and `host_copy`, which the
 *                              transport carries like any host buffer
 *
 * The states of a receive, with the function that moves it on:
 *
 *   posted    exchange_await, until it is paused with the sender's handle and any RMA request has
 *             ended, or it has ended with the bytes in `host_copy`
 *   in reach  exchange_add_copies, and the caller's step
 *   copied    exchange_confirm, which resumes the transfer; the transport then sends FIN
 *
 * A send stays posted until FIN arrives. If the receiver answers with CTS instead, the send pauses,
 * and is resumed once `host_copy` is filled.
 *
 * Invariants:
 * - A send is posted only after the steps that wrote its bytes are done, and a receive is resumed
 *   only after the step that read them is done. That is all the memory ordering that is needed.
 * - An RMA request touches only SCRATCH_NETWORK. If it outlives its task, that block is retired.
 * - Only a task that is ordered by the host can copy through the host, which takes a launch that
 *   was not declared. */
#include "team_lib/cuda/cuda.h"

struct message {
    cuda_transfer_t device;
    tutti_transfer_t transfer;
    struct iovec piece;
    tutti_rma_request_t *rma;
};

size_t exchange_bytes(size_t messages)
{
    return messages * sizeof(message_t);
}

/* Exposes a send's bounce buffer to the receiver, or gets a receive's from the sender. */
static bool begin_rma(const cuda_task_t *task, message_t *message)
{
    const tutti_direct_t *direct = task->core->transport->direct;
    cuda_transfer_t *device = &message->device;
    ASSERT(direct && device->bounce && !message->rma);
    struct iovec bounce = {device->bounce, device->bytes};
    bool on_device = task->scratch[SCRATCH_NETWORK]->device != POOL_PINNED;
    int peer = message->transfer.peer;
    if (device->sends)
        message->rma = direct->expose(direct->self, peer, bounce, on_device, &device->handle);
    else
        message->rma = direct->get(direct->self, peer, bounce, on_device, &device->handle);
    return message->rma != NULL;
}

tutti_status_t exchange_post(cuda_task_t *task, cuda_transfer_t transfer)
{
    const tutti_transport_t *transport = task->core->transport;
    message_t *message = &task->messages[task->now.message_count];
    *message = (message_t){.device = transfer,
                           .transfer = cuda_services->transfer_for(task->core, transfer.peer),
                           .piece = {transfer.host_copy, transfer.bytes}};
    bool has_data = transfer.bytes > 0;
    bool exposes = transfer.sends && has_data && !task_shares_host_with(task, transfer.peer);
    if (exposes && !begin_rma(task, message))
        return task_check(task, "expose a buffer", "out of memory");
    task->now.message_count++;
    message->transfer.piece_count = has_data;
    message->transfer.pieces = &message->piece;
    message->transfer.bytes = transfer.bytes;
    message->transfer.device = has_data ? &message->device.handle : NULL;
    if (transfer.sends)
        transport->send(transport->self, &message->transfer);
    else
        transport->receive(transport->self, &message->transfer);
    return TUTTI_OK;
}

static tutti_status_t copy_through_host(cuda_task_t *task, const cuda_transfer_t *device)
{
    if (task->order.mode != ORDER_BY_HOST)
        return cuda_services->fail(task->group, TUTTI_ERR_MISMATCH,
                                   "an enqueued %s needs CUDA memory at both ends, and rank %d has "
                                   "host memory or receives from any rank",
                                   traits_of(task->args)->name,
                                   task->group->world_ranks[device->peer]);
    char *to = device->sends ? device->host_copy : device->address;
    const char *from = device->sends ? device->address : device->host_copy;
    cudaStream_t stream;
    const char *problem = stream_order_stream(task, &stream);
    /* `host_copy` is pageable, so CUDA is done with it when the call returns. */
    if (!problem)
        problem = cuda_executor.copy(to, from, device->bytes, stream);
    if (problem)
        return task_check(task, "copy through the host", problem);
    return stream_order_record(task);
}

/* TUTTI_IN_PROGRESS while a receive's bytes are being fetched. A send waits for FIN instead, so its
 * RMA request only must not have failed. */
static tutti_status_t advance_rma(cuda_task_t *task, message_t *message)
{
    const tutti_direct_t *direct = task->core->transport->direct;
    const cuda_transfer_t *device = &message->device;
    bool fetches =
        !device->sends && message->transfer.paused && !task_shares_host_with(task, device->peer);
    if (fetches && !message->rma && !begin_rma(task, message))
        return TUTTI_ERR_NO_MEMORY;
    if (!message->rma)
        return TUTTI_OK;
    tutti_status_t status = direct->test(direct->self, message->rma);
    if (status != TUTTI_IN_PROGRESS)
        return status;
    if (device->sends)
        return TUTTI_OK;
    /* No descriptor announces the end of UCX's CUDA copies, so the rank has to stay awake. */
    task->core->progressed = true;
    return TUTTI_IN_PROGRESS;
}

static tutti_status_t resume(cuda_task_t *task, message_t *message)
{
    const tutti_transport_t *transport = task->core->transport;
    if (message->device.sends) {
        tutti_status_t status = copy_through_host(task, &message->device);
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
    tutti_status_t status = transfer->status < 0 ? transfer->status : advance_rma(task, message);
    if (status < 0) {
        tutti_transfer_t failed = *transfer;
        failed.status = status;
        return cuda_services->transfer_failed(task->core, &failed);
    }
    if (status != TUTTI_OK)
        return status;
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
    for (int i = 0; i < task->now.message_count; i++) {
        tutti_status_t status = advance_message(task, &task->messages[i], goal);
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

static tutti_status_t add_copy(cuda_task_t *task, const message_t *message, table_builder_t *table)
{
    const cuda_transfer_t *device = &message->device;
    if (!message->transfer.paused) {
        ASSERT(message->transfer.status == TUTTI_OK);
        return copy_through_host(task, device);
    }
    char *from = device->bounce;
    const char *problem = message->rma ? NULL : scratch_map_peer(task, &device->handle, &from);
    if (problem)
        return task_check(task, "reach a peer's buffer", problem);
    table_copy(table, device->address, from, device->bytes);
    return TUTTI_OK;
}

tutti_status_t exchange_add_copies(cuda_task_t *task, table_builder_t *table)
{
    for (int i = 0; i < task->now.message_count; i++) {
        const message_t *message = &task->messages[i];
        if (message->device.sends || message->device.bytes == 0)
            continue;
        tutti_status_t status = add_copy(task, message, table);
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

tutti_status_t exchange_confirm(cuda_task_t *task)
{
    tutti_status_t status = advance_all(task, UNTIL_ENDED);
    if (status != TUTTI_OK)
        return status;
    /* UCX may complete a send's RMA request after the receiver's FIN, so wait for both. */
    const tutti_direct_t *direct = task->core->transport->direct;
    for (int i = 0; i < task->now.message_count; i++)
        if (task->messages[i].rma && direct->is_moving(task->messages[i].rma))
            return TUTTI_IN_PROGRESS;
    exchange_end(task);
    return TUTTI_OK;
}

void exchange_end(cuda_task_t *task)
{
    const tutti_transport_t *transport = task->core->transport;
    while (task->now.message_count > 0) {
        message_t *message = &task->messages[--task->now.message_count];
        transport->cancel(transport->self, &message->transfer);
        if (!message->rma)
            continue;
        if (transport->direct->is_moving(message->rma))
            pool_retire(task->scratch[SCRATCH_NETWORK]);
        transport->direct->end(message->rma);
    }
}
