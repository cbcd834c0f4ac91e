#include "call.h"

#include <stdlib.h>

#include "errors.h"
#include "failures.h"
#include "report.h"

static void end_call(tutti_status_t status, void *comm)
{
    if (status != TUTTI_OK)
        failure_note_bad_data(comm);
    comm_leave(comm);
}

/* No call stands for a replay, so the watchdog has to know of the graph. The default stream cannot
 * be captured, and asking it would end the capture of another. */
static void note_capture(const call_t *call)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (!call->comm->has_graphs && call->stream && call->stream != CU_STREAM_LEGACY &&
        driver.cuStreamIsCapturing(call->stream, &status) == CUDA_SUCCESS &&
        status != CU_STREAM_CAPTURE_STATUS_NONE)
        failure_note_graph(call->comm);
}

static ncclResult_t copy(const call_t *call, void *to, const void *from)
{
    if (to == from || call->bytes == 0)
        return ncclSuccess;
    if (!to || !from)
        return error_refuse("%s: a buffer is NULL, but has %zu elements", call->function,
                            call->count);
    return driver_check(
        call->function, "copy between the buffers",
        driver.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, call->bytes, call->stream));
}

static tutti_status_t post(const call_t *call, const tutti_call_t *how)
{
    tutti_team_t *team = call->comm->team;
    const void *src = call->src;
    void *dst = call->dst;
    size_t count = call->count;
    switch (call->kind) {
    case CALL_ALLREDUCE:
        return tutti_allreduce(team, src, dst, count, call->type, call->op, how);
    case CALL_REDUCE:
        return tutti_reduce(team, src, dst, count, call->type, call->op, call->root, how);
    case CALL_REDUCE_SCATTER:
        return tutti_reduce_scatter(team, src, dst, count, call->type, call->op, how);
    case CALL_BROADCAST:
        return tutti_broadcast(team, dst, count, call->type, call->root, how);
    case CALL_ALLGATHER:
        return tutti_allgather(team, src, dst, count, call->type, how);
    case CALL_ALLTOALL:
        return tutti_alltoall(team, src, dst, count, call->type, how);
    case CALL_GATHER:
        return tutti_gather(team, src, dst, count, call->type, call->root, how);
    case CALL_SCATTER:
        return tutti_scatter(team, src, dst, count, call->type, call->root, how);
    case CALL_SEND:
        return tutti_send(team, src, count, call->type, call->root, 0, how);
    default:
        return tutti_recv(team, dst, count, call->type, call->root, 0, how);
    }
}

/* ---- One call ---- */

/* The root of a broadcast has an input apart from its result. NCCL itself records the event before
 * the launch wherever CUDA cannot do so after it. */
static ncclResult_t enqueue_preliminaries(const call_t *call)
{
    ncclResult_t result = ncclSuccess;
    if (call->kind == CALL_BROADCAST && call->root == call->comm->rank)
        result = copy(call, call->dst, call->src);
    if (result == ncclSuccess && call->launch_event)
        result = driver_check(call->function, "record launchCompletionEvent",
                              driver.cuEventRecord(call->launch_event, call->stream));
    return result;
}

ncclResult_t call_enqueue(const call_t *call)
{
    ncclComm_t comm = call->comm;
    ncclResult_t result = comm_enter(call->function, comm, STATE_BIT(COMM_READY));
    if (result != ncclSuccess)
        return result;
    result = enqueue_preliminaries(call);
    /* NCCL drops an empty collective, so a program may make one on some ranks alone. */
    if (result != ncclSuccess || (call->count == 0 && !call_is_message(call))) {
        comm_leave(comm);
        return result;
    }
    note_capture(call);
    const char *library = NULL;
    const scalar_t *scalar = &call->scalar;
    tutti_status_t status = post(
        call, TUTTI_CALL(.flags = TUTTI_ENQUEUE | (scalar->on_device ? TUTTI_SCALE_ON_DEVICE : 0),
                         .stream = call->stream, .on_done = end_call, .on_done_arg = comm,
                         .scale_at = scalar->on_device ? scalar->on_device : &scalar->element,
                         .library = &library));
    if (status == TUTTI_OK) {
        report_count_call(library);
        return ncclSuccess;
    }
    result = failure_from_tutti(call->function, comm, status);
    comm_leave(comm);
    return result;
}

/* ---- Messages to the rank itself ---- */

static bool is_to_itself(const call_t *call)
{
    return call->root == call->comm->rank;
}

static ncclResult_t refuse_unpaired(const call_t *call)
{
    return error_set(ncclInvalidUsage,
                     "%s: rank %d is its own peer, which needs the %s in the same group",
                     call->function, call->root, call->kind == CALL_SEND ? "ncclRecv" : "ncclSend");
}

/* The next call of that kind and communicator whose peer is the rank itself, or NULL. */
static const call_t *find_own(const call_t *from, const call_t *end, ncclComm_t comm,
                              call_kind_t kind)
{
    while (from < end && !(from->comm == comm && from->kind == kind && is_to_itself(from)))
        from++;
    return from < end ? from : NULL;
}

static ncclResult_t copy_own_messages(const call_t *first, const call_t *end)
{
    ncclComm_t comm = first->comm;
    const call_t *send = find_own(first, end, comm, CALL_SEND);
    const call_t *receive = find_own(first, end, comm, CALL_RECV);
    while (send && receive) {
        if (send->bytes != receive->bytes)
            return error_set(
                ncclInvalidUsage,
                "ncclRecv: the sizes differ: rank %d sends itself %zu bytes, but expects %zu",
                send->root, send->bytes, receive->bytes);
        ncclResult_t result = copy(receive, receive->dst, send->src);
        if (result != ncclSuccess)
            return result;
        report_count_call(NULL);
        report_count_call(NULL);
        send = find_own(send + 1, end, comm, CALL_SEND);
        receive = find_own(receive + 1, end, comm, CALL_RECV);
    }
    return send || receive ? refuse_unpaired(send ? send : receive) : ncclSuccess;
}

/* All such messages of a communicator are copied when the first of them is met. */
static ncclResult_t copy_all_own_messages(const call_t *calls, size_t count)
{
    ncclResult_t result = ncclSuccess;
    for (const call_t *call = calls; result == ncclSuccess && call < calls + count; call++)
        if (is_to_itself(call) && !find_own(calls, call, call->comm, CALL_SEND) &&
            !find_own(calls, call, call->comm, CALL_RECV))
            result = copy_own_messages(call, calls + count);
    return result;
}

/* ---- A batch of messages, which are persistent requests that run once ---- */

typedef struct {
    ncclComm_t comm;
    tutti_request_t *request;
    const char *library;
} message_t;

static void end_message(tutti_status_t status, void *arg)
{
    message_t message = *(message_t *)arg;
    free(arg);
    tutti_request_free(message.request);
    end_call(status, message.comm);
}

static ncclResult_t prepare_message(const call_t *call, message_t **result)
{
    ncclResult_t outcome = comm_enter(call->function, call->comm, STATE_BIT(COMM_READY));
    if (outcome != ncclSuccess)
        return outcome;
    message_t *message = *result = calloc(1, sizeof(*message));
    if (!message) {
        comm_leave(call->comm);
        return error_no_memory(call->function);
    }
    message->comm = call->comm;
    note_capture(call);
    tutti_status_t status = post(
        call, TUTTI_CALL(.request = &message->request, .flags = TUTTI_PERSISTENT | TUTTI_ENQUEUE,
                         .stream = call->stream, .on_done = end_message, .on_done_arg = message,
                         .library = &message->library));
    return failure_from_tutti(call->function, call->comm, status);
}

ncclResult_t messages_enqueue(const call_t *calls, size_t count)
{
    if (count == 1 && !is_to_itself(calls))
        return call_enqueue(calls);
    message_t **messages = calloc(count, sizeof(message_t *) + sizeof(tutti_request_t *));
    if (!messages)
        return error_no_memory("ncclGroupEnd");
    tutti_request_t **requests = (tutti_request_t **)(messages + count);
    size_t prepared = 0;
    ncclResult_t result = copy_all_own_messages(calls, count);
    for (const call_t *call = calls; result == ncclSuccess && call < calls + count; call++) {
        if (is_to_itself(call))
            continue;
        result = prepare_message(call, &messages[prepared]);
        if (messages[prepared]) {
            requests[prepared] = messages[prepared]->request;
            prepared++;
        }
    }
    for (size_t i = 0; result == ncclSuccess && i < prepared; i++)
        report_count_call(messages[i]->library);
    if (result == ncclSuccess && prepared > 0) {
        ncclComm_t first = messages[0]->comm;
        result = failure_from_tutti("ncclGroupEnd", first, tutti_start(requests, prepared, NULL));
    }
    for (size_t i = 0; result != ncclSuccess && i < prepared; i++)
        end_message(TUTTI_OK, messages[i]);
    free(messages);
    return result;
}
