/* The queue table: the streams, waits and marks by which the core orders launches. */
#include <pthread.h>

#include "team_lib/cuda/arena/arena.h"
#include "team_lib/cuda/cuda.h"
#include "utils/thread.h"

/* Now and then CUDA makes a stream only once the device is idle, so a team's first call makes some
 * for its later ones. These are enough for all pairs of a host. */
enum { SPARE_STREAMS = 2 * ARENA_MAX_RANKS };

typedef struct {
    void *streams[SPARE_STREAMS];
    int count;
} spares_t;

static spares_t all_spares[CUDA_MAX_DEVICES][2]; /* by priority */
static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t capture_of(void *stream)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (!stream || cudaStreamIsCapturing(stream, &status) != cudaSuccess ||
        status == cudaStreamCaptureStatusNone)
        return 0;
    unsigned long long id = 0;
    cuda_capture_of(stream, &id, NULL);
    return id + 1;
}

/* A thread may exit with work on its stream. No handle is as large as an inverted serial. */
static uint64_t identify(void *stream)
{
    return stream == cudaStreamPerThread ? ~thread_serial() : (uintptr_t)stream;
}

static bool is_idle(void *stream)
{
    return cudaStreamQuery(stream) == cudaSuccess;
}

static const char *make(bool high_priority, void **stream)
{
    int normal = 0;
    int high = 0;
    cudaDeviceGetStreamPriorityRange(&normal, &high);
    return cuda_problem(cudaStreamCreateWithPriority((cudaStream_t *)stream, cudaStreamNonBlocking,
                                                     high_priority ? high : normal));
}

static void destroy(void *stream)
{
    cudaStreamDestroy(stream);
}

/* NULL if there is none. */
static void *take_spare(spares_t *spares)
{
    pthread_mutex_lock(&spares_lock);
    void *stream = spares->count > 0 ? spares->streams[--spares->count] : NULL;
    pthread_mutex_unlock(&spares_lock);
    return stream;
}

static bool is_full(const spares_t *spares)
{
    pthread_mutex_lock(&spares_lock);
    int count = spares->count;
    pthread_mutex_unlock(&spares_lock);
    return count == SPARE_STREAMS;
}

/* Another thread may have taken the last place meanwhile. */
static void add_spare(spares_t *spares, void *stream)
{
    pthread_mutex_lock(&spares_lock);
    bool has_room = spares->count < SPARE_STREAMS;
    if (has_room)
        spares->streams[spares->count++] = stream;
    pthread_mutex_unlock(&spares_lock);
    if (!has_room)
        destroy(stream);
}

static const char *get_ready(int device, bool high_priority)
{
    spares_t *spares = &all_spares[device][high_priority];
    const char *problem = arena_get_ready(device, &(cudaStream_t){NULL});
    while (!problem && !is_full(spares)) {
        void *stream;
        problem = make(high_priority, &stream);
        if (!problem)
            add_spare(spares, stream);
    }
    return problem;
}

static const char *create(bool high_priority, void **stream)
{
    *stream = take_spare(&all_spares[cuda_current_device()][high_priority]);
    return *stream ? NULL : make(high_priority, stream);
}

static const char *wait_for_event(void *stream, void *event)
{
    return cuda_problem(cudaStreamWaitEvent(stream, event, 0));
}

static const char *wait_for_mark(void *stream, tutti_mark_t mark)
{
    CUstreamBatchMemOpParams wait = {.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_64,
                                                   (uintptr_t)mark.word, .value64 = mark.ticket,
                                                   .flags = CU_STREAM_WAIT_VALUE_GEQ}};
    return cuda_memory_operations(stream, &wait, 1);
}

static const char *allocate(void *stream, size_t bytes, void **buffer)
{
    return cuda_problem(cudaMallocAsync(buffer, bytes, stream));
}

static const char *release(void *stream, void *buffer)
{
    return cuda_problem(cudaFreeAsync(buffer, stream));
}

const tutti_queue_ops_t cuda_queues = {
    .get_ready = get_ready,
    .capture_of = capture_of,
    .identify = identify,
    .is_idle = is_idle,
    .create = create,
    .destroy = destroy,
    .wait_for_event = wait_for_event,
    .wait_for_mark = wait_for_mark,
    .allocate = allocate,
    .release = release,
};
