#include "team_lib/nccl/replays.h"

#include <stdlib.h>
#include <string.h>

#include "coll/signature.h"
#include "utils/cuda/graph.h"

enum { BLOCK_BYTES = 64 << 10 };
typedef enum { BEGUN, ENDED, MOMENTS } moment_t;

/* It lies in pinned memory, for the sake of its first two fields. */
struct capture {
    _Atomic uint64_t word;    /* 0, or one of the values */
    uint64_t values[MOMENTS]; /* which kernels copy */
    _Atomic bool is_gone;     /* its graph, and every instance of that, is destroyed */
    list_t link;
    unsigned long long id;
    cudaGraphNode_t end;
    tutti_device_wait_t wait; /* with an id of 0 unless a replay has begun and not ended */
};

/* Where a stream is in its capture. */
typedef struct {
    unsigned long long id;
    cudaGraph_t graph;
    const cudaGraphNode_t *nodes; /* that the next would follow; good until the stream is used */
    size_t node_count;
} position_t;

static _Atomic uint64_t wait_ids;

/* ---- Spare captures, in blocks that are never released ---- */

static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;
static list_t spares = {&spares, &spares};

static const char *add_spares(void)
{
    void *block;
    const char *problem = nccl_memory()->allocate_pinned(BLOCK_BYTES, &block);
    for (size_t i = 0; !problem && i < BLOCK_BYTES / sizeof(capture_t); i++)
        list_append(&spares, &((capture_t *)block)[i].link);
    return problem;
}

static const char *take_spare(capture_t **capture)
{
    pthread_mutex_lock(&spares_lock);
    const char *problem = list_empty(&spares) ? add_spares() : NULL;
    if (!problem) {
        *capture = LIST_FIRST(&spares, capture_t, link);
        list_remove(&(*capture)->link);
    }
    pthread_mutex_unlock(&spares_lock);
    return problem;
}

static void give_back(capture_t *capture)
{
    pthread_mutex_lock(&spares_lock);
    list_append(&spares, &capture->link);
    pthread_mutex_unlock(&spares_lock);
}

/* ---- Capturing ---- */

void replays_init(replays_t *replays)
{
    *replays = (replays_t){.lock.mutex = PTHREAD_MUTEX_INITIALIZER};
    list_init(&replays->captures);
}

/* CUDA 13 has added edge data to these functions. */
#if CUDART_VERSION >= 13000
#define GET_CAPTURE_INFO cudaStreamGetCaptureInfo
#define AND_NO_EDGES(nodes) nodes, NULL
#else
#define GET_CAPTURE_INFO cudaStreamGetCaptureInfo_v2
#define AND_NO_EDGES(nodes) nodes
#endif

static const char *find_position(cudaStream_t stream, bool with_nodes, position_t *at)
{
    enum cudaStreamCaptureStatus status;
    cudaError_t error = GET_CAPTURE_INFO(stream, &status, &at->id, &at->graph,
                                         AND_NO_EDGES(with_nodes ? &at->nodes : NULL),
                                         with_nodes ? &at->node_count : NULL);
    if (error == cudaSuccess && status != cudaStreamCaptureStatusActive)
        return "an earlier CUDA call has ended its capture";
    return nccl_cuda_problem(error);
}

static capture_t *find_capture(replays_t *replays, unsigned long long id)
{
    capture_t *found = NULL;
    lock_take(&replays->lock);
    for (list_t *link = replays->captures.previous; !found && link != &replays->captures;
         link = link->previous)
        if (CONTAINER_OF(link, capture_t, link)->id == id)
            found = CONTAINER_OF(link, capture_t, link);
    lock_release(&replays->lock);
    return found;
}

static void on_graph_destroyed(void *capture)
{
    ((capture_t *)capture)->is_gone = true;
}

static const char *store(capture_t *capture, moment_t moment, cudaStream_t stream)
{
    tutti_local_reduce_t copy = {.type = TUTTI_UINT64,
                                 .op = TUTTI_SUM,
                                 .divisor = 1,
                                 .source_count = 1,
                                 .output_count = 1,
                                 .sources = &(const void *){&capture->values[moment]},
                                 .outputs = &(void *){(void *)&capture->word},
                                 .count = 1};
    return nccl_services->executor(TUTTI_MEMORY_CUDA)->reduce(&copy, stream);
}

/* The task's own signature is masked, and so cannot be described. */
static tutti_device_wait_t wait_for(const tutti_task_t *task)
{
    const tutti_args_t *args = task->args;
    return (tutti_device_wait_t){.collective = args->collective,
                                 .signature =
                                     signature_of(args, (int)args->collective, task->group->size),
                                 .peer = traits_of(args)->point_to_point ? args->root : -1};
}

static bool add_capture(replays_t *replays, capture_t *capture)
{
    lock_take(&replays->lock);
    bool is_open = !replays->is_closed;
    if (is_open)
        list_append(&replays->captures, &capture->link);
    lock_release(&replays->lock);
    return is_open;
}

const char *replays_before_call(replays_t *replays, const tutti_task_t *task, cudaStream_t stream,
                                capture_t **capture)
{
    position_t at;
    const char *problem = find_position(stream, false, &at);
    if (problem || (*capture = find_capture(replays, at.id)) || (problem = take_spare(capture)))
        return problem;
    **capture =
        (capture_t){.values = {[BEGUN] = 1, [ENDED] = 2}, .id = at.id, .wait = wait_for(task)};
    if (!add_capture(replays, *capture)) {
        give_back(*capture);
        return "the team has ended";
    }
    problem = nccl_cuda_problem(graph_tie(at.graph, on_graph_destroyed, *capture));
    return problem ? problem : store(*capture, BEGUN, stream);
}

/* A node that is taken out of a stream's dependencies need not be joined to it again. */
static const char *add_end(capture_t *capture, cudaStream_t stream, position_t at)
{
    size_t count = at.node_count;
    cudaGraphNode_t *before = malloc(count * sizeof(cudaGraphNode_t));
    if (!before)
        return "out of memory";
    memcpy(before, at.nodes, count * sizeof(cudaGraphNode_t));
    const char *problem = store(capture, ENDED, stream);
    if (!problem)
        problem = find_position(stream, true, &at);
    if (!problem) {
        ASSERT(at.node_count == 1);
        capture->end = at.nodes[0];
        problem = nccl_cuda_problem(cudaStreamUpdateCaptureDependencies(
            stream, AND_NO_EDGES(before), count, cudaStreamSetCaptureDependencies));
    }
    free(before);
    return problem;
}

/* CUDA refuses this once the graph allocates memory. The edges then stay, and are merely redundant.
 */
static void detach_end(capture_t *capture, cudaGraph_t graph)
{
    cudaGraphNode_t earlier;
    size_t count = 1;
    cudaError_t error = cudaSuccess;
    while (error == cudaSuccess && count > 0) {
        error = cudaGraphNodeGetDependencies(capture->end, AND_NO_EDGES(&earlier), &count);
        if (error == cudaSuccess && count > 0)
            error = cudaGraphRemoveDependencies(graph, &earlier, AND_NO_EDGES(&capture->end), 1);
    }
    if (error != cudaSuccess)
        cudaGetLastError(); /* or the next launch would report it */
}

/* Only the latest call leads to the end. With an edge from each, the graph would branch at every
 * call, and CUDA would spread it over queues that threads on one GPU share, and deadlock in. */
static const char *move_end(capture_t *capture, position_t at)
{
    cudaError_t error = cudaSuccess;
    detach_end(capture, at.graph);
    for (size_t i = 0; error == cudaSuccess && i < at.node_count; i++) {
        cudaGraphNode_t call = at.nodes[i];
        error = cudaGraphAddDependencies(at.graph, &call, AND_NO_EDGES(&capture->end), 1);
    }
    return nccl_cuda_problem(error);
}

const char *replays_after_call(capture_t *capture, cudaStream_t stream)
{
    position_t at;
    const char *problem = find_position(stream, true, &at);
    if (problem)
        return problem;
    return capture->end ? move_end(capture, at) : add_end(capture, stream, at);
}

/* ---- Watching ---- */

static void drop_the_gone(replays_t *replays)
{
    ASSERT(lock_is_held(&replays->lock));
    LIST_FOR_EACH (capture, &replays->captures, capture_t, link)
        if (capture->is_gone) {
            list_remove(&capture->link);
            give_back(capture);
        }
}

void replays_find_longest_wait(replays_t *replays, tutti_device_wait_t *wait)
{
    lock_take(&replays->lock);
    drop_the_gone(replays);
    LIST_FOR_EACH (capture, &replays->captures, capture_t, link) {
        if (capture->word)
            capture->wait.id =
                atomic_exchange(&capture->word, 0) == capture->values[BEGUN] ? ++wait_ids : 0;
        if (capture->wait.id && (!wait->id || capture->wait.id < wait->id))
            *wait = capture->wait;
    }
    lock_release(&replays->lock);
}

bool replays_close(replays_t *replays)
{
    lock_take(&replays->lock);
    drop_the_gone(replays);
    bool is_closed = replays->is_closed = list_empty(&replays->captures);
    lock_release(&replays->lock);
    return is_closed;
}
