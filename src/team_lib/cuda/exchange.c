/* Messages of CUDA memory. They are the same as on host memory, but a sender offers a handle, and
 * a receiver with CUDA memory takes the bytes from there: within a host by mapping them, and
 * between hosts by the transport's direct way. Only for a peer with host memory do they pass
 * through the host. */
#include "coll/traits.h"
#include "team_lib/cuda/cuda.h"

struct message {
    tutti_transfer_t transfer;
    parcel_t parcel;
    struct iovec piece;
    tutti_rma_request_t *rma;
};

size_t exchange_bytes(size_t messages)
{
    return messages * sizeof(message_t);
}

static bool lands_on_device(const run_t *run)
{
    return run->spaces[SPACE_NETWORK]->device != POOL_PINNED;
}

tutti_status_t exchange_post(run_t *run, parcel_t parcel)
{
    const tutti_transport_t *transport = run->call->transport;
    message_t *message = &run->messages[run->now.message_count];
    *message = (message_t){cuda_services->transfer_for(run->call, parcel.peer),
                           parcel,
                           {parcel.fallback, parcel.bytes},
                           NULL};
    tutti_transfer_t *transfer = &message->transfer;
    if (parcel.sends && parcel.bytes && !run_is_near(run, parcel.peer) &&
        !(message->rma = transport->direct->lend(transport->direct->self, transfer->peer,
                                                 (struct iovec){parcel.bounce, parcel.bytes},
                                                 lands_on_device(run), &message->parcel.handle)))
        return run_fail(run, "lend a buffer", "out of memory");
    run->now.message_count++;
    transfer->piece_count = parcel.bytes > 0;
    transfer->pieces = &message->piece;
    transfer->bytes = parcel.bytes;
    transfer->device = parcel.bytes ? &message->parcel.handle : NULL;
    (parcel.sends ? transport->send : transport->receive)(transport->self, transfer);
    return TUTTI_OK;
}

/* An enqueued call has put all its work on the stream long ago, and can add no copy now. */
static tutti_status_t copy_with_host(run_t *run, const parcel_t *parcel)
{
    if (run->lane.mode != LANE_HOST)
        return cuda_services->fail(run->group, TUTTI_ERR_MISMATCH,
                                   "an enqueued %s needs CUDA memory at both ends, and rank %d has "
                                   "host memory or receives from any rank",
                                   collective_traits[run->call->collective].name,
                                   run->group->world_ranks[parcel->peer]);
    cudaStream_t stream;
    const char *problem = lane_stream(run, &stream);
    /* With pageable memory the host's side of it is over when this returns. */
    problem = problem ? problem
                      : cuda_memory.copy(parcel->sends ? parcel->fallback : parcel->address,
                                         parcel->sends ? parcel->address : parcel->fallback,
                                         parcel->bytes, stream);
    return problem ? run_fail(run, "copy through the host", problem) : lane_mark(run);
}

/* For a loan it is enough that it has not failed. */
static tutti_status_t run_rma(run_t *run, message_t *message)
{
    const tutti_direct_t *direct = run->call->transport->direct;
    const parcel_t *parcel = &message->parcel;
    if (!message->rma && !parcel->sends && message->transfer.paused &&
        !run_is_near(run, parcel->peer) &&
        !(message->rma = direct->fetch(direct->self, message->transfer.peer,
                                       (struct iovec){parcel->bounce, parcel->bytes},
                                       lands_on_device(run), &parcel->handle)))
        return TUTTI_ERR_NO_MEMORY;
    tutti_status_t status = message->rma ? direct->test(direct->self, message->rma) : TUTTI_OK;
    /* UCX's copies announce their end on no descriptor. */
    run->call->progressed |= message->rma && status == TUTTI_IN_PROGRESS && !parcel->sends;
    return parcel->sends && status > 0 ? TUTTI_OK : status;
}

/* Waits until all that is to be received is within reach, or else for all messages to end. */
static tutti_status_t await(run_t *run, bool all)
{
    const tutti_transport_t *transport = run->call->transport;
    tutti_status_t result = TUTTI_OK;
    for (message_t *message = run->messages; message < run->messages + run->now.message_count;
         message++) {
        tutti_transfer_t *transfer = &message->transfer;
        bool sends = message->parcel.sends;
        tutti_status_t status = transport->test(transport->self, transfer);
        tutti_status_t progressed = status < 0 ? status : run_rma(run, message);
        if (progressed < 0) {
            tutti_transfer_t failed = *transfer;
            failed.status = progressed;
            return cuda_services->transfer_failed(run->call, &failed);
        }
        if (transfer->paused && (sends || all)) {
            tutti_status_t copied = sends ? copy_with_host(run, &message->parcel) : TUTTI_OK;
            if (copied != TUTTI_OK)
                return copied;
            transport->resume(transport->self, transfer);
            run->call->progressed = true;
        }
        if (progressed != TUTTI_OK ||
            (status != TUTTI_OK && (all || (!sends && !transfer->paused))))
            result = TUTTI_IN_PROGRESS;
    }
    return result;
}

tutti_status_t exchange_await(run_t *run)
{
    return await(run, false);
}

tutti_status_t exchange_add_copies(run_t *run, cuda_table_t *table)
{
    tutti_status_t status = TUTTI_OK;
    for (int i = 0; i < run->now.message_count && status == TUTTI_OK; i++) {
        const message_t *message = &run->messages[i];
        const parcel_t *parcel = &message->parcel;
        char *from = parcel->bounce;
        if (parcel->sends || parcel->bytes == 0)
            continue;
        if (!message->transfer.paused)
            status = copy_with_host(run, parcel);
        else if (!message->rma)
            status = run_fail(run, "reach a peer's buffer", run_map(run, &parcel->handle, &from));
        if (message->transfer.paused && status == TUTTI_OK)
            table_copy(table, parcel->address, from, parcel->bytes);
    }
    return status;
}

void exchange_end(run_t *run)
{
    const tutti_transport_t *transport = run->call->transport;
    while (run->now.message_count > 0) {
        message_t *message = &run->messages[--run->now.message_count];
        transport->cancel(transport->self, &message->transfer);
        if (!message->rma)
            continue;
        if (transport->direct->is_moving(message->rma))
            pool_retire(run->spaces[SPACE_NETWORK]);
        transport->direct->end(message->rma);
    }
}

tutti_status_t exchange_confirm(run_t *run)
{
    tutti_status_t status = await(run, true);
    const tutti_direct_t *direct = run->call->transport->direct;
    /* The network's word that it is done with a loan may come after the receiver's. */
    for (int i = 0; i < run->now.message_count && status == TUTTI_OK; i++)
        if (run->messages[i].rma && direct->is_moving(run->messages[i].rma))
            status = TUTTI_IN_PROGRESS;
    if (status == TUTTI_OK)
        exchange_end(run);
    return status;
}
