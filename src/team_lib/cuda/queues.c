/* The queue table: the streams, waits and marks by which the core orders launches. */
#include "team_lib/cuda/cuda.h"
#include "utils/thread.h"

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

static const char *create(bool high_priority, void **stream)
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
