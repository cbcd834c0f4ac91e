/* Where only pairs know the sizes, each end may have either memory, and messages are matched on the
 * host. So every transfer has an *envelope*: an ordinary transfer whose RTS names no bytes, but the
 * launcher. Its answer tells both ends how the bytes travel:
 *
 *   FIN   the receiver has CUDA memory too, so each end launches its part
 *   CTS   the receiver has host memory, and the sender copies the bytes there for the transport
 *
 * Likewise a receive that gets bytes and no RTS has a sender with host memory. An enqueued call is
 * launched before it knows, and fails if it was wrong. A captured one pairs up only with another,
 * and has no envelopes. */
#include <stdlib.h>

#include "core/request/launch/internal.h"
#include "core/request/message.h"

/* In the place of a handle's owner, beside the library's index. */
#define LAUNCHED_BY 0x6c61756e63680000U

typedef struct {
    tutti_device_transfer_t device;
    bool is_on_device; /* the other end launches too; certain once the transfer has ended */
    tutti_transfer_t transfer;
    tutti_handle_t handle;
    struct iovec host_copy;
} envelope_t;

struct envelopes {
    int count;
    char *host_copies; /* never touched, and so free of cost, unless a peer has host memory */
    envelope_t list[];
};

/* ---- A call's transfers ---- */

size_t transfers_capacity(const tutti_request_t *request)
{
    return traits_of(&request->args)->point_to_point ? 1 : 2 * (size_t)request->team->group.size;
}

static tutti_device_transfer_t transfer_with(const tutti_args_t *args, int peer, bool sends)
{
    const tutti_buffer_t *buffer = sends ? &args->src : &args->dst;
    size_t bytes = tutti_block_count(buffer, peer);
    return (tutti_device_transfer_t){
        peer, sends, bytes ? buffer->base + tutti_block_offset(buffer, peer) : NULL, bytes};
}

/* Transfer `index` of transfers_capacity, if the call has it. It may be empty. */
static bool transfer_at(const tutti_request_t *request, size_t index,
                        tutti_device_transfer_t *transfer)
{
    const tutti_args_t *args = &request->args;
    int rank = request->team->group.rank;
    int peer = (int)(index / 2);
    bool sends = index % 2;
    if (traits_of(args)->point_to_point) {
        *transfer = transfer_with(args, args->root, args->collective == TUTTI_SEND);
        return true;
    }
    if (peer == rank || !collective_flows(args, sends ? rank : peer, sends ? peer : rank))
        return false;
    *transfer = transfer_with(args, peer, sends);
    return true;
}

int transfers_list(const tutti_request_t *request, tutti_device_transfer_t *transfers)
{
    const envelopes_t *envelopes = launch_state_of(request)->envelopes;
    int count = 0;
    if (request->task.enqueued) {
        for (size_t index = 0; index < transfers_capacity(request); index++)
            count += transfer_at(request, index, &transfers[count]) && transfers[count].bytes > 0;
        return count;
    }
    for (int i = 0; i < envelopes->count; i++)
        if (envelopes->list[i].is_on_device)
            transfers[count++] = envelopes->list[i].device;
    return count;
}

int launch_list_transfers(const tutti_task_t *task, tutti_device_transfer_t *transfers)
{
    return transfers_list(request_of(task), transfers);
}

const char *transfers_copy_own(const tutti_request_t *request, const char *src, void *stream)
{
    const tutti_args_t *args = &request->args;
    int rank = request->team->group.rank;
    if (traits_of(args)->point_to_point || !collective_flows(args, rank, rank))
        return NULL;
    tutti_device_transfer_t from = transfer_with(args, rank, true);
    tutti_device_transfer_t to = transfer_with(args, rank, false);
    if (from.bytes != to.bytes)
        return "it sends itself another number of bytes than it expects";
    if (from.address == to.address)
        return NULL;
    return launch_executor()->copy(to.address, src + (from.address - args->src.base), to.bytes,
                                   stream);
}

/* ---- Their envelopes ---- */

static tutti_status_t check_own_block(const tutti_request_t *request)
{
    const tutti_args_t *args = &request->args;
    int rank = request->team->group.rank;
    if (traits_of(args)->point_to_point || !collective_flows(args, rank, rank))
        return TUTTI_OK;
    tutti_transfer_t own = {.peer = request->team->context->job.rank,
                            .bytes = tutti_block_count(&args->dst, rank),
                            .peer_bytes = tutti_block_count(&args->src, rank),
                            .status = TUTTI_ERR_MISMATCH};
    return own.bytes == own.peer_bytes ? TUTTI_OK
                                       : task_transfer_failed((tutti_task_t *)&request->task, &own);
}

static void post(tutti_task_t *task, envelope_t *envelope)
{
    const tutti_transport_t *transport = task->transport;
    tutti_transfer_t *transfer = &envelope->transfer;
    bool has_data = envelope->device.bytes > 0;
    *transfer = task_transfer_for(task, envelope->device.peer);
    transfer->piece_count = has_data;
    transfer->pieces = &envelope->host_copy;
    transfer->bytes = envelope->device.bytes;
    transfer->device = has_data ? &envelope->handle : NULL;
    (envelope->device.sends ? transport->send : transport->receive)(transport->self, transfer);
}

tutti_status_t envelopes_post(tutti_request_t *request)
{
    size_t capacity = transfers_capacity(request);
    tutti_status_t status = check_own_block(request);
    if (status != TUTTI_OK)
        return status;
    envelopes_t *envelopes = malloc(sizeof(*envelopes) + capacity * sizeof(envelope_t));
    char *room = malloc(request->src_bytes + request->dst_bytes + 1);
    if (!envelopes || !room) {
        free(envelopes);
        free(room);
        return TUTTI_ERR_NO_MEMORY;
    }
    *envelopes = (envelopes_t){.host_copies = room};
    launch_state_of(request)->envelopes = envelopes;
    for (size_t index = 0; index < capacity; index++) {
        tutti_device_transfer_t device;
        if (!transfer_at(request, index, &device))
            continue;
        envelope_t *envelope = &envelopes->list[envelopes->count++];
        *envelope = (envelope_t){.device = device,
                                 .handle.owner = LAUNCHED_BY | request->entry->lib,
                                 .host_copy = {room, device.bytes}};
        /* A send's peer is assumed to launch its end too, until a CTS says otherwise. */
        envelope->is_on_device = device.sends && device.bytes > 0;
        room += device.bytes;
        post(&request->task, envelope);
    }
    return TUTTI_OK;
}

static tutti_status_t refuse_peer(const tutti_request_t *request, const envelope_t *envelope)
{
    const tutti_team_t *team = request->team;
    return team_state_fail(team->state, TUTTI_ERR_MISMATCH,
                           "on rank %d, an enqueued %s needs CUDA memory at both ends, and rank %d "
                           "has host memory or receives from any rank",
                           team->context->job.rank, traits_of(&request->args)->name,
                           envelope->transfer.peer);
}

static tutti_status_t answer_receive(const tutti_request_t *request, envelope_t *envelope)
{
    const tutti_team_t *team = request->team;
    envelope->is_on_device = true;
    if (envelope->handle.owner == (LAUNCHED_BY | request->entry->lib))
        return TUTTI_OK;
    return team_state_fail(team->state, TUTTI_ERR_MISMATCH,
                           "ranks %d and %d chose different team libraries for %s, because one "
                           "of those has just failed its test of the GPUs",
                           team->context->job.rank, envelope->transfer.peer,
                           request_describe(request).text);
}

/* The copy is to pageable memory, and so done when it returns. */
static tutti_status_t answer_send(const tutti_request_t *request, envelope_t *envelope,
                                  void *idle_stream)
{
    envelope->is_on_device = false;
    if (request->task.enqueued)
        return refuse_peer(request, envelope);
    if (!idle_stream)
        return TUTTI_IN_PROGRESS;
    const char *problem =
        launch_executor()->copy(envelope->host_copy.iov_base, envelope->device.address,
                                envelope->device.bytes, idle_stream);
    return problem ? launch_fail(request, problem) : TUTTI_OK;
}

static tutti_status_t advance(tutti_request_t *request, envelope_t *envelope, void *idle_stream)
{
    const tutti_transport_t *transport = request->task.transport;
    tutti_transfer_t *transfer = &envelope->transfer;
    if (transfer->status == TUTTI_IN_PROGRESS && transfer->paused) {
        tutti_status_t status = envelope->device.sends ? answer_send(request, envelope, idle_stream)
                                                       : answer_receive(request, envelope);
        if (status != TUTTI_OK)
            return status;
        transport->resume(transport->self, transfer);
        request->task.progressed = true;
    }
    if (transfer->status < 0)
        return task_transfer_failed(&request->task, transfer);
    if (transfer->status == TUTTI_OK && transfer->bytes > 0 && !envelope->is_on_device &&
        request->task.enqueued)
        return refuse_peer(request, envelope);
    return transfer->status;
}

static bool goes_through_host(const envelope_t *envelope)
{
    return envelope->device.bytes > 0 && !envelope->is_on_device &&
           (envelope->device.sends || envelope->transfer.status == TUTTI_OK);
}

tutti_status_t envelopes_advance(tutti_request_t *request, void *idle_stream, bool *wants_stream)
{
    envelopes_t *envelopes = launch_state_of(request)->envelopes;
    tutti_status_t all = TUTTI_OK;
    *wants_stream = false;
    for (int i = 0; envelopes && i < envelopes->count; i++) {
        tutti_status_t status = advance(request, &envelopes->list[i], idle_stream);
        if (status < 0)
            return status;
        all = status == TUTTI_OK ? all : status;
        *wants_stream |= goes_through_host(&envelopes->list[i]);
    }
    return all;
}

bool envelopes_have_found_launcher(const tutti_request_t *request)
{
    const envelopes_t *envelopes = launch_state_of(request)->envelopes;
    for (int i = 0; i < envelopes->count; i++)
        if (envelopes->list[i].is_on_device && envelopes->list[i].transfer.status == TUTTI_OK)
            return true;
    return false;
}

const char *envelopes_unpack(const tutti_request_t *request, void *stream)
{
    const envelopes_t *envelopes = launch_state_of(request)->envelopes;
    const char *problem = NULL;
    for (int i = 0; i < envelopes->count && !problem; i++) {
        const envelope_t *envelope = &envelopes->list[i];
        if (!envelope->device.sends && goes_through_host(envelope))
            problem =
                launch_executor()->copy(envelope->device.address, envelope->host_copy.iov_base,
                                        envelope->device.bytes, stream);
    }
    return problem;
}

void envelopes_end(tutti_request_t *request)
{
    const tutti_transport_t *transport = request->task.transport;
    envelopes_t *envelopes = launch_state_of(request)->envelopes;
    if (!envelopes)
        return;
    for (int i = 0; i < envelopes->count; i++)
        if (envelopes->list[i].transfer.status == TUTTI_IN_PROGRESS)
            transport->cancel(transport->self, &envelopes->list[i].transfer);
    free(envelopes->host_copies);
    free(envelopes);
}
