#include "team_lib/nccl/replays.h"

#include <stdlib.h>

#include "coll/signature.h"
#include "utils/cuda/graph.h"

enum { BLOCK_BYTES = 64 << 10, FIRST_CALLS = 8 };

/* It lies in pinned memory, for the sake of `word`. */
typedef struct {
    _Atomic uint64_t word;
    _Atomic bool is_gone; /* its graph, and every instance of that, is destroyed */
    list_t link;
    unsigned long long id;
    tutti_device_wait_t *calls;
    size_t call_count, capacity;
    uint64_t latest; /* value taken from the word, or 0 */
    uint64_t wait_id;
} capture_t;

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
    free(capture->calls);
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

static const char *find_graph(cudaStream_t stream, unsigned long long *id, cudaGraph_t *graph)
{
    enum cudaStreamCaptureStatus status;
#if CUDART_VERSION >= 13000
    cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, id, graph, NULL, NULL, NULL);
#else
    cudaError_t error = cudaStreamGetCaptureInfo_v2(stream, &status, id, graph, NULL, NULL);
#endif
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

static tutti_mark_t mark_after(capture_t *capture, size_t calls)
{
    return (tutti_mark_t){(uint64_t *)&capture->word, calls + 1};
}

static const char *begin_capture(replays_t *replays, unsigned long long id, cudaGraph_t graph,
                                 cudaStream_t stream, capture_t **result)
{
    const char *problem = take_spare(result);
    if (problem)
        return problem;
    capture_t *capture = *result;
    *capture = (capture_t){.id = id};
    lock_take(&replays->lock);
    bool is_closed = replays->is_closed;
    if (!is_closed)
        list_append(&replays->captures, &capture->link);
    lock_release(&replays->lock);
    if (is_closed) {
        give_back(capture);
        return "the team has ended";
    }
    problem = nccl_cuda_problem(graph_tie(graph, on_graph_destroyed, capture));
    return problem ? problem : nccl_services->queues()->store_mark(stream, mark_after(capture, 0));
}

/* The task's own signature is masked, and so cannot be described. */
static bool append_call(capture_t *capture, const tutti_task_t *task)
{
    if (capture->call_count == capture->capacity) {
        size_t capacity = max_size(2 * capture->capacity, FIRST_CALLS);
        tutti_device_wait_t *calls = realloc(capture->calls, capacity * sizeof(*calls));
        if (!calls)
            return false;
        capture->calls = calls;
        capture->capacity = capacity;
    }
    const tutti_args_t *args = task->args;
    capture->calls[capture->call_count++] = (tutti_device_wait_t){
        .collective = args->collective,
        .signature = signature_of(args, (int)args->collective, task->group->size),
        .peer = traits_of(args)->point_to_point ? args->root : -1};
    return true;
}

const char *replays_add_call(replays_t *replays, const tutti_task_t *task, cudaStream_t stream,
                             tutti_mark_t *after)
{
    unsigned long long id;
    cudaGraph_t graph;
    const char *problem = find_graph(stream, &id, &graph);
    if (problem)
        return problem;
    capture_t *capture = find_capture(replays, id);
    if (!capture && (problem = begin_capture(replays, id, graph, stream, &capture)))
        return problem;
    lock_take(&replays->lock);
    bool appended = append_call(capture, task);
    *after = mark_after(capture, capture->call_count);
    lock_release(&replays->lock);
    return appended ? NULL : "out of memory";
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
        if (capture->word) {
            capture->latest = atomic_exchange(&capture->word, 0);
            capture->wait_id = ++wait_ids;
        }
        bool waits = capture->latest > 0 && capture->latest <= capture->call_count;
        if (waits && (!wait->id || capture->wait_id < wait->id)) {
            *wait = capture->calls[capture->latest - 1];
            wait->id = capture->wait_id;
        }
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
