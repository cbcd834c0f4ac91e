/* An event is a mark in a stream, or a frontier in a capture. Like streams, events are used again
 * and never freed. */
#include "internal.h"

typedef struct CUevent_st {
    list_t link; /* once it is destroyed */
    int device;
    bool destroyed, is_timed;
    mark_t mark;
    _Atomic double seconds;
    unsigned long long capture; /* the id of the one in which it was last recorded, or 0 */
    frontier_t frontier;
} event_t;

static list_t destroyed_events = {&destroyed_events, &destroyed_events};

static void check_alive(const event_t *event)
{
    enter_runtime();
    if (!event || event->destroyed)
        fatal("an event is used that does not exist");
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned flags)
{
    HOLD_LOCK();
    event_t *event;
    if (list_empty(&destroyed_events)) {
        event = must_allocate(sizeof(*event));
    } else {
        event = LIST_FIRST(&destroyed_events, event_t, link);
        list_remove(&event->link);
    }
    *event = (event_t){.device = enter_runtime(), .is_timed = !(flags & cudaEventDisableTiming)};
    *handle = event;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    HOLD_LOCK();
    check_alive(event);
    event->destroyed = true;
    list_append(&destroyed_events, &event->link);
    return cudaSuccess;
}

static void run_record(void *event)
{
    (*(event_t **)event)->seconds = clock_seconds();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle)
{
    HOLD_LOCK();
    check_alive(event);
    stream_t *stream = stream_of(handle);
    graph_t *graph = stream->capture;
    if (event->device != stream->device)
        return fail(cudaErrorInvalidResourceHandle);
    if (graph) {
        event->capture = graph->id;
        event->frontier = graph->chains[stream->chain].frontier;
        return graph->invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
    }
    TRY(stream_submit(stream, operation_new(run_record, &event, sizeof(cudaEvent_t))));
    event->capture = 0;
    event->mark = stream_end(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags)
{
    HOLD_LOCK();
    check_alive(event);
    stream_t *stream = stream_of(handle);
    if (flags)
        fatal("waits for external events are not modelled");
    if (event->capture) {
        graph_t *graph = capture_by_id(event->capture);
        return graph ? capture_wait(stream, graph, &event->frontier) : fail(cudaErrorCapturedEvent);
    }
    if (stream->capture && event->mark.stream)
        return capture_spoil(stream->capture, cudaErrorStreamCaptureIsolation);
    return stream_wait_for(stream, event->mark);
}

static cudaError_t check_may_ask(const event_t *event)
{
    check_alive(event);
    if (!event->capture)
        return capture_check_unsafe_call();
    graph_t *graph = capture_by_id(event->capture);
    return graph ? capture_spoil(graph, cudaErrorCapturedEvent) : fail(cudaErrorCapturedEvent);
}

static cudaError_t query_event(cudaEvent_t event)
{
    HOLD_LOCK();
    TRY(check_may_ask(event));
    return query_mark(event->mark);
}

CUresult cuEventQuery(CUevent event)
{
    return (CUresult)query_event(event);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    stand_in_runtime_polls++;
    return query_event(event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    HOLD_LOCK();
    TRY(check_may_ask(event));
    await_mark(event->mark);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end)
{
    TRY(cudaEventQuery(start));
    TRY(cudaEventQuery(end));
    if (!start->is_timed || !end->is_timed)
        return fail(cudaErrorInvalidResourceHandle);
    *milliseconds = (float)((end->seconds - start->seconds) * 1e3);
    return cudaSuccess;
}
