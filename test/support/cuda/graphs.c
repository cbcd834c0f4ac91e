/* Replaying graphs, with a thread for each chain, and the objects that live as long as a graph. */
#include "internal.h"

typedef struct CUgraphExec_st {
    graph_t *graph;
    mark_t last_launch;
} executable_t;

typedef struct CUuserObject_st {
    void *object;
    cudaHostFn_t destroy;
    unsigned references;
} user_object_t;

/* ---- Lifetimes ---- */

static void dispose(void *arg)
{
    graph_t *graph = arg;
    LIST_FOR_EACH (operation, &graph->destructors, operation_t, link) {
        operation->run(operation->data);
        free(operation);
    }
    for (int chain = 0; chain < graph->chain_count; chain++)
        LIST_FOR_EACH (node, &graph->chains[chain].nodes, node_t, link) {
            free(node->operation);
            free(node);
        }
    free(graph);
}

void graph_release(graph_t *graph)
{
    if (--graph->references == 0)
        worker_start(dispose, graph);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    HOLD_LOCK();
    graph_release(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags)
{
    HOLD_LOCK();
    if (!graph || flags)
        return fail(cudaErrorInvalidValue);
    *executable = must_allocate(sizeof(executable_t));
    (*executable)->graph = graph;
    graph->references++;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    HOLD_LOCK();
    graph_release(executable->graph);
    free(executable);
    return cudaSuccess;
}

/* ---- User objects ---- */

static void destroy_object(void *arg)
{
    user_object_t *object = arg;
    call_back(object->destroy, object->object);
    free(object);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t *result, void *object, cudaHostFn_t destroy,
                                 unsigned references, unsigned flags)
{
    if (!references || flags != cudaUserObjectNoDestructorSync)
        return fail(cudaErrorInvalidValue);
    *result = must_allocate(sizeof(user_object_t));
    **result = (user_object_t){object, destroy, references};
    return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count)
{
    HOLD_LOCK();
    object->references -= count;
    if (object->references == 0)
        worker_start(destroy_object, object);
    return cudaSuccess;
}

static void run_release(void *object)
{
    cudaUserObjectRelease(*(cudaUserObject_t *)object, 1);
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags)
{
    HOLD_LOCK();
    if (!graph)
        return fail(cudaErrorInvalidValue);
    object->references += flags & cudaGraphUserObjectMove ? 0 : count;
    for (unsigned i = 0; i < count; i++)
        list_append(&graph->destructors,
                    &operation_new(run_release, &object, sizeof(cudaUserObject_t))->link);
    return cudaSuccess;
}

/* ---- Replaying ---- */

typedef struct {
    graph_t *graph;
    int chains_begun, chains_ended;
    frontier_t done;
    pthread_cond_t progressed;
} replay_t;

static bool covers(const frontier_t *done, const frontier_t *wanted)
{
    for (int chain = 0; chain < MAX_CHAINS; chain++)
        if (done->nodes[chain] < wanted->nodes[chain])
            return false;
    return true;
}

static void replay_chain(void *arg)
{
    replay_t *replay = arg;
    HOLD_LOCK();
    int chain = replay->chains_begun++;
    LIST_FOR_EACH (node, &replay->graph->chains[chain].nodes, node_t, link) {
        while (!covers(&replay->done, &node->after))
            pthread_cond_wait(&replay->progressed, &device_lock);
        pthread_mutex_unlock(&device_lock);
        node->operation->run(node->operation->data);
        pthread_mutex_lock(&device_lock);
        replay->done.nodes[chain]++;
        pthread_cond_broadcast(&replay->progressed);
    }
    replay->chains_ended++;
    pthread_cond_broadcast(&replay->progressed);
}

static void run_replay(void *graph)
{
    replay_t replay = {*(graph_t **)graph, .progressed = PTHREAD_COND_INITIALIZER};
    for (int chain = 1; chain < replay.graph->chain_count; chain++)
        worker_start(replay_chain, &replay);
    replay_chain(&replay);
    HOLD_LOCK();
    while (replay.chains_ended < replay.graph->chain_count)
        pthread_cond_wait(&replay.progressed, &device_lock);
    graph_release(replay.graph);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream)
{
    HOLD_LOCK();
    return stream_wait_for(stream_of(stream), executable->last_launch);
}

/* The launches of one executable take turns, whatever their streams. */
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    if (stream->capture)
        return capture_spoil(stream->capture, cudaErrorStreamCaptureUnsupported);
    TRY(stream_wait_for(stream, executable->last_launch));
    TRY(stream_submit(stream, operation_new(run_replay, &executable->graph, sizeof(cudaGraph_t))));
    executable->graph->references++;
    executable->last_launch = stream_end(stream);
    return cudaSuccess;
}
