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
    for (const chain_t *chain = graph->chains; chain < graph->chains + graph->chain_count; chain++)
        if (chain->stream->device == device && (chain->stream->is_blocking || !only_blocking))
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

static enum cudaStreamCaptureMode exchange_mode(enum cudaStreamCaptureMode mode)
{
    enum cudaStreamCaptureMode before = thread_mode;
    thread_mode = mode;
    return before;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    if (!has_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    *mode = (CUstreamCaptureMode)exchange_mode((enum cudaStreamCaptureMode)(*mode));
    return CUDA_SUCCESS;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    stand_in_runtime_polls++;
    *mode = exchange_mode(*mode);
    return cudaSuccess;
}

/* ---- Building the graph ---- */

static void add_chain(graph_t *graph, stream_t *stream)
{
    if (graph->chain_count == MAX_CHAINS)
        fatal("a capture has more than %d streams", MAX_CHAINS);
    stream->capture = graph;
    stream->chain = graph->chain_count++;
    graph->chains[stream->chain].stream = stream;
    list_init(&graph->chains[stream->chain].nodes);
}

cudaError_t capture_add(stream_t *stream, operation_t *operation)
{
    chain_t *chain = &stream->capture->chains[stream->chain];
    node_t *node = must_allocate(sizeof(*node));
    *node = (node_t){.after = chain->frontier, .operation = operation};
    list_append(&chain->nodes, &node->link);
    chain->frontier.nodes[stream->chain]++;
    return stream->capture->invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t capture_wait(stream_t *stream, graph_t *graph, const frontier_t *frontier)
{
    if (stream_is_legacy(stream))
        return capture_spoil(graph, cudaErrorStreamCaptureImplicit);
    if (!stream->capture)
        add_chain(graph, stream);
    if (stream->capture != graph)
        return capture_spoil(stream->capture, capture_spoil(graph, cudaErrorStreamCaptureMerge));
    uint32_t *own = graph->chains[stream->chain].frontier.nodes;
    for (int chain = 0; chain < graph->chain_count; chain++)
        own[chain] = (uint32_t)max_size(own[chain], frontier->nodes[chain]);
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
    list_init(&graph->destructors);
    list_append(&captures, &graph->link);
    add_chain(graph, stream);
    return cudaSuccess;
}

static cudaError_t check_complete(const graph_t *graph)
{
    if (graph->mode != cudaStreamCaptureModeRelaxed &&
        !pthread_equal(graph->thread, pthread_self()))
        return fail(cudaErrorStreamCaptureWrongThread);
    if (graph->invalidated)
        return fail(cudaErrorStreamCaptureInvalidated);
    for (int chain = 1; chain < graph->chain_count; chain++)
        if (!graph->chains[chain].is_leaf &&
            graph->chains[0].frontier.nodes[chain] < graph->chains[chain].frontier.nodes[chain])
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
    if (stream->chain != 0)
        return capture_spoil(graph, cudaErrorStreamCaptureUnmatched);
    list_remove(&graph->link);
    for (int chain = 0; chain < graph->chain_count; chain++)
        graph->chains[chain].stream->capture = NULL;
    cudaError_t error = check_complete(graph);
    if (error == cudaSuccess)
        *result = graph;
    else
        graph_release(graph);
    return error;
}

/* ---- Editing: just enough to make a stream's last node a leaf, and to add edges to that ---- */

/* One handle stands for all that a stream's next node would come after. */
struct CUgraphNode_st {
    cudaGraphNode_t self;
    frontier_t frontier;
    node_t *last;
    cudaGraphNode_t follows; /* by an edge that was added */
};

static void do_nothing(void *data)
{
    (void)data;
}

static const cudaGraphNode_t *name_frontier(cudaStream_t handle)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    chain_t *chain = &stream->capture->chains[stream->chain];
    struct CUgraphNode_st name = {NULL, chain->frontier,
                                  CONTAINER_OF(chain->nodes.previous, node_t, link), NULL};
    operation_t *holder = operation_new(do_nothing, &name, sizeof(name));
    list_append(&stream->capture->destructors, &holder->link);
    cudaGraphNode_t node = (void *)holder->data;
    node->self = node;
    return &node->self;
}

#if CUDART_VERSION >= 13000
#define EDGES const cudaGraphEdgeData *edges __attribute__((unused)),
#else
#define EDGES
#endif

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t handle, cudaGraphNode_t *nodes,
                                                EDGES size_t count, unsigned flags)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    graph_t *graph = stream->capture;
    int own = stream->chain;
    if (!graph || count != 1 || flags != cudaStreamSetCaptureDependencies ||
        nodes[0]->frontier.nodes[own] + 1 != graph->chains[own].frontier.nodes[own])
        fatal("only a stream's last node can be taken out of its dependencies");
    list_t *last = graph->chains[own].nodes.previous;
    add_chain(graph, stream);
    graph->chains[stream->chain].is_leaf = true;
    list_remove(last);
    list_append(&graph->chains[stream->chain].nodes, last);
    graph->chains[own].frontier = nodes[0]->frontier;
    stream->chain = own;
    return cudaSuccess;
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t graph, const cudaGraphNode_t *from,
                                     const cudaGraphNode_t *to, EDGES size_t count)
{
    HOLD_LOCK();
    for (size_t i = 0; i < count; i++) {
        if (to[i]->follows && !graph->has_memory_nodes)
            fatal("a graph that branches at every call can deadlock in a GPU's queues");
        to[i]->follows = from[i];
        uint32_t *after = to[i]->last->after.nodes;
        for (int chain = 0; chain < graph->chain_count; chain++)
            after[chain] = (uint32_t)max_size(after[chain], from[i]->frontier.nodes[chain]);
    }
    return cudaSuccess;
}

cudaError_t cudaGraphRemoveDependencies(cudaGraph_t graph, const cudaGraphNode_t *from,
                                        const cudaGraphNode_t *to, EDGES size_t count)
{
    HOLD_LOCK();
    if (graph->has_memory_nodes)
        return fail(cudaErrorNotSupported);
    for (size_t i = 0; i < count; i++) {
        if (to[i]->follows != from[i])
            return fail(cudaErrorInvalidValue);
        to[i]->follows = NULL;
        to[i]->last->after = (frontier_t){0};
    }
    return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *nodes,
                                         cudaGraphEdgeData *edges, size_t *count)
{
    (void)edges;
#else
cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *nodes,
                                         size_t *count)
{
#endif
    HOLD_LOCK();
    nodes[0] = node->follows;
    *count = node->follows != NULL;
    return cudaSuccess;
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
    cudaError_t error = describe(stream, status, id, graph);
    bool is_active = error == cudaSuccess && *status == cudaStreamCaptureStatusActive;
    if (nodes && is_active)
        *nodes = name_frontier(stream);
    if (count)
        *count = is_active;
    return error;
}
