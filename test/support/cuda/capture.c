/* Capturing streams into a graph, and the rules on what may be done meanwhile. */
#include "internal.h"

static list_t captures = {&captures, &captures};
static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

graph_t *capture_by_id(unsigned long long id)
{
    LIST_FOR_EACH (graph, &captures, graph_t, link)
        if (graph->id == id)
            return graph;
    return NULL;
}

/* ---- Rules ---- */

cudaError_t capture_spoil(graph_t *graph, cudaError_t error)
{
    graph->invalidated = true;
    return fail(error);
}

static bool forbids_unsafe_calls(const graph_t *graph)
{
    if (thread_mode == cudaStreamCaptureModeRelaxed)
        return false;
    if (pthread_equal(graph->thread, pthread_self()))
        return graph->mode != cudaStreamCaptureModeRelaxed;
    return graph->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t capture_check_unsafe_call(void)
{
    cudaError_t error = cudaSuccess;
    LIST_FOR_EACH (graph, &captures, graph_t, link)
        if (forbids_unsafe_calls(graph))
            error = capture_spoil(graph, cudaErrorStreamCaptureUnsupported);
    return error;
}

static bool has_stream(const graph_t *graph, int device, bool only_blocking)
{
    for (const lane_t *lane = graph->lanes; lane < graph->lanes + graph->lane_count; lane++)
        if (lane->stream->device == device && (lane->stream->is_blocking || !only_blocking))
            return true;
    return false;
}

cudaError_t capture_check_legacy_stream(int device)
{
    cudaError_t error = cudaSuccess;
    LIST_FOR_EACH (graph, &captures, graph_t, link)
        if (has_stream(graph, device, true))
            error = capture_spoil(graph, cudaErrorStreamCaptureImplicit);
    return error;
}

cudaError_t capture_check_device_wait(int device)
{
    cudaError_t error = cudaSuccess;
    LIST_FOR_EACH (graph, &captures, graph_t, link)
        if (has_stream(graph, device, false))
            error = capture_spoil(graph, cudaErrorStreamCaptureUnsupported);
    return error;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    enum cudaStreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return cudaSuccess;
}

/* ---- Building the graph ---- */

static void add_lane(graph_t *graph, stream_t *stream)
{
    if (graph->lane_count == MAX_LANES)
        fatal("a capture has more than %d streams", MAX_LANES);
    stream->capture = graph;
    stream->lane = graph->lane_count++;
    graph->lanes[stream->lane].stream = stream;
    list_init(&graph->lanes[stream->lane].nodes);
}

cudaError_t capture_add(stream_t *stream, operation_t *operation)
{
    lane_t *lane = &stream->capture->lanes[stream->lane];
    node_t *node = must_allocate(sizeof(*node));
    *node = (node_t){.after = lane->frontier, .operation = operation};
    list_append(&lane->nodes, &node->link);
    lane->frontier.nodes[stream->lane]++;
    return stream->capture->invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t capture_wait(stream_t *stream, graph_t *graph, const frontier_t *frontier)
{
    if (stream_is_legacy(stream))
        return capture_spoil(graph, cudaErrorStreamCaptureImplicit);
    if (!stream->capture)
        add_lane(graph, stream);
    if (stream->capture != graph)
        return capture_spoil(stream->capture, capture_spoil(graph, cudaErrorStreamCaptureMerge));
    uint32_t *own = graph->lanes[stream->lane].frontier.nodes;
    for (int lane = 0; lane < graph->lane_count; lane++)
        own[lane] = (uint32_t)max_size(own[lane], frontier->nodes[lane]);
    return graph->invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, enum cudaStreamCaptureMode mode)
{
    static unsigned long long last_id;
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    if (stream_is_legacy(stream))
        return fail(cudaErrorStreamCaptureUnsupported);
    if (stream->capture)
        return fail(cudaErrorIllegalState);
    graph_t *graph = must_allocate(sizeof(*graph));
    *graph = (graph_t){.id = ++last_id, .mode = mode, .thread = pthread_self(), .references = 1};
    list_init(&graph->farewells);
    list_append(&captures, &graph->link);
    add_lane(graph, stream);
    return cudaSuccess;
}

static cudaError_t check_complete(const graph_t *graph)
{
    if (graph->mode != cudaStreamCaptureModeRelaxed &&
        !pthread_equal(graph->thread, pthread_self()))
        return fail(cudaErrorStreamCaptureWrongThread);
    if (graph->invalidated)
        return fail(cudaErrorStreamCaptureInvalidated);
    for (int lane = 1; lane < graph->lane_count; lane++)
        if (graph->lanes[0].frontier.nodes[lane] < graph->lanes[lane].frontier.nodes[lane])
            return fail(cudaErrorStreamCaptureUnjoined);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *result)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    graph_t *graph = stream->capture;
    *result = NULL;
    if (!graph)
        return fail(cudaErrorIllegalState);
    if (stream->lane != 0)
        return capture_spoil(graph, cudaErrorStreamCaptureUnmatched);
    list_remove(&graph->link);
    for (int lane = 0; lane < graph->lane_count; lane++)
        graph->lanes[lane].stream->capture = NULL;
    cudaError_t error = check_complete(graph);
    if (error == cudaSuccess)
        *result = graph;
    else
        graph_release(graph);
    return error;
}

/* ---- Asking ---- */

static cudaError_t describe(cudaStream_t handle, enum cudaStreamCaptureStatus *status,
                            unsigned long long *id, cudaGraph_t *result)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    graph_t *graph = stream->capture;
    LIST_FOR_EACH (other, &captures, graph_t, link)
        if (stream_is_legacy(stream) && has_stream(other, stream->device, true))
            return fail(cudaErrorStreamCaptureImplicit);
    if (!graph || graph->invalidated) {
        *status = graph ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusNone;
        return cudaSuccess;
    }
    *status = cudaStreamCaptureStatusActive;
    if (id)
        *id = graph->id;
    if (result)
        *result = graph;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    return describe(stream, status, NULL, NULL);
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count)
{
    (void)edges;
#else
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                        unsigned long long *id, cudaGraph_t *graph,
                                        const cudaGraphNode_t **nodes, size_t *count)
{
#endif
    if (nodes || count)
        fatal("a capture's nodes cannot be asked for");
    return describe(stream, status, id, graph);
}
