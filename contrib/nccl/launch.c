/* A group within one job is one *part*. In any other, the thread may be driving several ranks, and
 * each communicator's calls are a part. Enqueuing may wait for the peers, and those may be other
 * parts of the same group, so each part has a thread of its own. Within a part the collectives go
 * first, as in NCCL, and then all messages as one batch.
 *
 * A part's work on a stream waits for other parts, so two must not share a stream. Nor can another
 * thread reach cudaStreamPerThread. And in NCCL, each of a group's streams waits for the calls on
 * all. Such a part takes a *detour*: it runs on a side stream, which the caller forks from the
 * part's own streams and joins to them again. */
#include "launch.h"

#include <stdlib.h>

#include "errors.h"
#include "failures.h"
#include "workers.h"

typedef struct {
    call_t *calls, *end;
    ncclComm_t comm; /* of the first call; it lends its device and its side stream */
    bool is_alone;
    bool takes_detour;
    CUstream *streams; /* each once */
    size_t stream_count;
} part_t;

/* ---- A part ---- */

/* The ranks that wait for its calls may be those for which this very group is waiting. */
static void abandon(void *arg)
{
    const part_t *part = arg;
    error_text_t error;
    error_read_own(&error);
    for (const call_t *call = part->calls; call < part->end; call++) {
        call->comm->users++;
        if (comm_is(call->comm, WITH_TEAM))
            failure_abort(call->comm, error.text);
        comm_leave(call->comm);
    }
}

static ncclResult_t enqueue_part(void *arg)
{
    const part_t *part = arg;
    ncclResult_t result = ncclSuccess;
    bool has_switched = device_enter(part->comm->device);
    const call_t *call = part->calls;
    for (; result == ncclSuccess && call < part->end && !call_is_message(call); call++)
        result = call_enqueue(call);
    if (result == ncclSuccess && call < part->end)
        result = messages_enqueue(call, (size_t)(part->end - call));
    device_leave(has_switched);
    if (result != ncclSuccess && !part->is_alone)
        abandon(arg);
    return result;
}

/* ---- Detours ---- */

static bool has_stream(const part_t *part, CUstream stream)
{
    for (size_t i = part->stream_count; i > 0; i--)
        if (part->streams[i - 1] == stream)
            return true;
    return false;
}

/* The default stream is in line with most others. */
static bool share_a_stream(const part_t *one, const part_t *other)
{
    if (one->comm->device.index != other->comm->device.index)
        return false;
    bool shares = has_stream(one, NULL) || has_stream(other, NULL);
    for (size_t i = 0; !shares && i < one->stream_count; i++)
        shares = has_stream(other, one->streams[i]);
    return shares;
}

static bool needs_detour(const part_t *parts, size_t count, const part_t *part)
{
    bool needs = part->stream_count > 1 || (part > parts && has_stream(part, CU_STREAM_PER_THREAD));
    for (const part_t *other = parts; !needs && other < parts + count; other++)
        needs = other != part && share_a_stream(part, other);
    return needs;
}

static CUresult follow(ncclComm_t comm, CUstream later, CUstream earlier)
{
    CUresult result = driver.cuEventRecord(comm->side_event, earlier);
    return result == CUDA_SUCCESS ? driver.cuStreamWaitEvent(later, comm->side_event, 0) : result;
}

static ncclResult_t fork_part(part_t *part)
{
    ncclComm_t comm = part->comm;
    CUresult result = CUDA_SUCCESS;
    bool has_switched = device_enter(comm->device);
    if (!comm->side_stream)
        result = driver.cuStreamCreate(&comm->side_stream, CU_STREAM_NON_BLOCKING);
    if (result == CUDA_SUCCESS && !comm->side_event)
        result = driver.cuEventCreate(&comm->side_event, CU_EVENT_DISABLE_TIMING);
    for (size_t i = 0; result == CUDA_SUCCESS && i < part->stream_count; i++)
        result = follow(comm, comm->side_stream, part->streams[i]);
    device_leave(has_switched);
    for (call_t *call = part->calls; call < part->end; call++)
        call->stream = comm->side_stream;
    return driver_check("ncclGroupEnd", "follow the calls' streams", result);
}

static ncclResult_t join_part(const part_t *part)
{
    CUresult result = CUDA_SUCCESS;
    bool has_switched = device_enter(part->comm->device);
    for (size_t i = 0; result == CUDA_SUCCESS && i < part->stream_count; i++)
        result = follow(part->comm, part->streams[i], part->comm->side_stream);
    device_leave(has_switched);
    return driver_check("ncclGroupEnd", "make the calls' streams wait", result);
}

/* The side stream is the communicator's, so the part counts as a user meanwhile. */
static ncclResult_t begin_detour(part_t *part)
{
    ncclResult_t result = comm_enter("ncclGroupEnd", part->comm, STATE_BIT(COMM_READY));
    if (result != ncclSuccess)
        return result;
    result = fork_part(part);
    part->takes_detour = result == ncclSuccess;
    if (!part->takes_detour)
        comm_leave(part->comm);
    return result;
}

void launch_free_stream(ncclComm_t comm)
{
    if (comm->side_stream)
        driver.cuStreamDestroy(comm->side_stream);
    if (comm->side_event)
        driver.cuEventDestroy(comm->side_event);
}

/* ---- A group ---- */

static int compare_calls(const void *left, const void *right)
{
    const call_t *a = left;
    const call_t *b = right;
    if (a->part != b->part)
        return a->part < b->part ? -1 : 1;
    if (call_is_message(a) != call_is_message(b))
        return call_is_message(a) ? 1 : -1;
    return a->number < b->number ? -1 : 1;
}

/* There is room for a part and a stream for each call. Returns the number of parts. */
static size_t divide(call_t *calls, size_t count, part_t *parts, CUstream *streams)
{
    bool spans_jobs = false;
    for (const call_t *call = calls; call < calls + count; call++)
        spans_jobs |= call->comm->job != calls->comm->job;
    for (call_t *call = calls; call < calls + count; call++)
        call->part = spans_jobs ? (uintptr_t)call->comm : 0;
    qsort(calls, count, sizeof(*calls), compare_calls);
    part_t *part = parts;
    *part = (part_t){.calls = calls, .comm = calls->comm, .streams = streams};
    for (call_t *call = calls; call < calls + count; call++) {
        if (call->part != part->calls->part)
            *++part =
                (part_t){.calls = call, .comm = call->comm, .streams = streams + (call - calls)};
        part->end = call + 1;
        CUstream stream = call->stream == CU_STREAM_LEGACY ? NULL : call->stream;
        if (!has_stream(part, stream))
            part->streams[part->stream_count++] = stream;
    }
    parts->is_alone = part == parts;
    return (size_t)(part + 1 - parts);
}

static ncclResult_t launch_parts(part_t *parts, size_t count)
{
    ncclResult_t result = ncclSuccess;
    for (part_t *part = parts; result == ncclSuccess && part < parts + count; part++)
        if (needs_detour(parts, count, part))
            result = begin_detour(part);
    if (result == ncclSuccess)
        result = work_on_each(enqueue_part, abandon, parts, sizeof(*parts), count);
    outcome_t outcome = {ncclSuccess};
    outcome_add(&outcome, result);
    for (const part_t *part = parts; part < parts + count; part++) {
        if (!part->takes_detour)
            continue;
        outcome_add(&outcome, join_part(part));
        comm_leave(part->comm);
    }
    return outcome_end(&outcome);
}

ncclResult_t launch_calls(call_t *calls, size_t count)
{
    if (count == 1)
        return enqueue_part(&(part_t){calls, calls + 1, calls->comm, .is_alone = true});
    part_t *parts = calloc(count, sizeof(part_t) + sizeof(CUstream));
    if (!parts)
        return error_no_memory("ncclGroupEnd");
    ncclResult_t result =
        launch_parts(parts, divide(calls, count, parts, (CUstream *)(parts + count)));
    free(parts);
    return result;
}
