/* A stream is a bounded queue of operations, and a thread that runs them. Its memory is never
 * freed: marks stay good, the use of a destroyed stream is noticed, and a handle comes back for a
 * new stream, as with CUDA. */
#include "internal.h"

enum { QUEUE_LENGTH = 1024, REFUSALS_PER_NAP = 32 };

static list_t streams = {&streams, &streams};
static stream_t *legacy_streams[MAX_DEVICES];

operation_t *operation_new(void (*run)(void *data), const void *data, size_t bytes)
{
    operation_t *operation = must_allocate(sizeof(*operation) + bytes);
    operation->run = run;
    if (data)
        memcpy(operation->data, data, bytes);
    return operation;
}

/* ---- Marks ---- */

mark_t stream_end(stream_t *stream)
{
    return (mark_t){stream, stream ? stream->submitted : 0};
}

static bool mark_is_passed(mark_t mark)
{
    return !mark.stream || mark.stream->done >= mark.position;
}

/* A host that polls would keep the processor from the threads that it waits for. */
cudaError_t query_mark(mark_t mark)
{
    static _Thread_local unsigned refusals;
    if (mark_is_passed(mark))
        return cudaSuccess;
    if (++refusals % REFUSALS_PER_NAP == 0) {
        pthread_mutex_unlock(&device_lock);
        stand_in_idle(&(unsigned){0});
        pthread_mutex_lock(&device_lock);
    }
    return cudaErrorNotReady;
}

void await_mark(mark_t mark)
{
    while (!mark_is_passed(mark))
        pthread_cond_wait(&mark.stream->progressed, &device_lock);
}

void await_device(int device)
{
    size_t count = 0;
    LIST_FOR_EACH (stream, &streams, stream_t, link)
        count++;
    mark_t *marks = must_allocate((count + 1) * sizeof(*marks));
    count = 0;
    LIST_FOR_EACH (stream, &streams, stream_t, link)
        if (stream->device == device)
            marks[count++] = stream_end(stream);
    for (size_t i = 0; i < count; i++)
        await_mark(marks[i]);
    free(marks);
}

/* ---- The queue ---- */

static void serve(void *arg)
{
    stream_t *stream = arg;
    pthread_mutex_lock(&device_lock);
    for (;;) {
        while (list_empty(&stream->queue))
            pthread_cond_wait(&stream->has_work, &device_lock);
        operation_t *operation = LIST_FIRST(&stream->queue, operation_t, link);
        list_remove(&operation->link);
        pthread_mutex_unlock(&device_lock);
        operation->run(operation->data);
        free(operation);
        pthread_mutex_lock(&device_lock);
        stream->done++;
        pthread_cond_broadcast(&stream->progressed);
    }
}

static void push(stream_t *stream, operation_t *operation)
{
    list_append(&stream->queue, &operation->link);
    stream->submitted++;
    if (!stream->has_thread)
        worker_start(serve, stream);
    stream->has_thread = true;
    pthread_cond_signal(&stream->has_work);
}

static void run_wait(void *mark)
{
    HOLD_LOCK();
    await_mark(*(mark_t *)mark);
}

/* With a single hardware queue, an operation also waits for the one that was enqueued before it. */
static void append(stream_t *stream, operation_t *operation)
{
    static mark_t latest[MAX_DEVICES];
    mark_t *earlier = &latest[stream->device];
    if (has_one_queue() && earlier->stream != stream && !mark_is_passed(*earlier))
        push(stream, operation_new(run_wait, earlier, sizeof(*earlier)));
    push(stream, operation);
    *earlier = stream_end(stream);
}

static void append_wait(stream_t *stream, stream_t *other)
{
    mark_t mark = stream_end(other);
    if (other != stream && !mark_is_passed(mark))
        append(stream, operation_new(run_wait, &mark, sizeof(mark)));
}

/* The legacy stream and the blocking streams of its device wait for each other. */
static cudaError_t add_implicit_waits(stream_t *stream)
{
    if (stream_is_legacy(stream)) {
        TRY(capture_check_legacy_stream(stream->device));
        LIST_FOR_EACH (other, &streams, stream_t, link)
            if (other->is_blocking && other->device == stream->device)
                append_wait(stream, other);
    } else if (stream->is_blocking) {
        append_wait(stream, legacy_streams[stream->device]);
    }
    return cudaSuccess;
}

cudaError_t stream_submit(stream_t *stream, operation_t *operation)
{
    while (!stream->capture && stream->submitted - stream->done >= QUEUE_LENGTH)
        pthread_cond_wait(&stream->progressed, &device_lock);
    if (stream->capture)
        return capture_add(stream, operation);
    cudaError_t error = add_implicit_waits(stream);
    if (error == cudaSuccess)
        append(stream, operation);
    else
        free(operation);
    return error;
}

cudaError_t stream_wait_for(stream_t *stream, mark_t mark)
{
    return mark_is_passed(mark)
               ? cudaSuccess
               : stream_submit(stream, operation_new(run_wait, &mark, sizeof(mark)));
}

cudaError_t stand_in_enqueue(cudaStream_t stream, void (*run)(void *data), const void *data,
                             size_t bytes)
{
    HOLD_LOCK();
    return stream_submit(stream_of(stream), operation_new(run, data, bytes));
}

/* ---- Handles ---- */

static stream_t *find_unused(void)
{
    LIST_FOR_EACH (stream, &streams, stream_t, link)
        if (stream->destroyed && stream->done == stream->submitted)
            return stream;
    stream_t *stream = must_allocate(sizeof(*stream));
    list_init(&stream->queue);
    pthread_cond_init(&stream->has_work, NULL);
    pthread_cond_init(&stream->progressed, NULL);
    list_append(&streams, &stream->link);
    return stream;
}

static stream_t *create_stream(int device, bool is_blocking)
{
    static unsigned long long last_id;
    stream_t *stream = find_unused();
    stream->device = device;
    stream->id = ++last_id;
    stream->is_blocking = is_blocking;
    stream->destroyed = false;
    return stream;
}

static bool is_special(cudaStream_t handle)
{
    return !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
}

stream_t *stream_of(cudaStream_t handle)
{
    static _Thread_local stream_t *own_streams[MAX_DEVICES];
    int device = enter_runtime();
    if (!is_special(handle)) {
        if (handle->destroyed)
            fatal("a stream is used after it was destroyed");
        return handle;
    }
    stream_t **stream = &(handle == cudaStreamPerThread ? own_streams : legacy_streams)[device];
    if (!*stream)
        *stream = create_stream(device, true);
    return *stream;
}

bool stream_is_legacy(const stream_t *stream)
{
    return stream == legacy_streams[stream->device];
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    HOLD_LOCK();
    int device = enter_runtime();
    if (making_streams_waits())
        await_device(device);
    *stream = create_stream(device, !(flags & cudaStreamNonBlocking));
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream)
{
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    (void)priority;
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    enter_runtime();
    if (least)
        *least = 0;
    if (greatest)
        *greatest = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    HOLD_LOCK();
    if (is_special(stream))
        return fail(cudaErrorInvalidResourceHandle);
    if (stream_of(stream)->capture)
        fatal("a stream is destroyed while it is being captured");
    stream->destroyed = true;
    return cudaSuccess;
}

/* ---- Asking and waiting ---- */

static cudaError_t check_not_captured(const stream_t *stream)
{
    return stream->capture ? capture_spoil(stream->capture, cudaErrorStreamCaptureUnsupported)
                           : cudaSuccess;
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags)
{
    HOLD_LOCK();
    *flags = stream_of(stream)->is_blocking ? cudaStreamDefault : cudaStreamNonBlocking;
    return cudaSuccess;
}

#if CUDART_VERSION >= 12000
cudaError_t cudaStreamGetId(cudaStream_t handle, unsigned long long *id)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    TRY(check_not_captured(stream));
    *id = stream->id;
    return cudaSuccess;
}
#endif

static cudaError_t find_end(cudaStream_t handle, mark_t *end)
{
    stream_t *stream = stream_of(handle);
    TRY(check_not_captured(stream));
    TRY(capture_check_unsafe_call());
    if (stream_is_legacy(stream))
        TRY(add_implicit_waits(stream));
    *end = stream_end(stream);
    return cudaSuccess;
}

static cudaError_t query_stream(cudaStream_t stream)
{
    HOLD_LOCK();
    mark_t end;
    TRY(find_end(stream, &end));
    return query_mark(end);
}

CUresult cuStreamQuery(CUstream stream)
{
    return (CUresult)query_stream(stream);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    return (CUresult)cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    stand_in_runtime_polls++;
    return query_stream(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    HOLD_LOCK();
    mark_t end;
    TRY(find_end(stream, &end));
    await_mark(end);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void)
{
    HOLD_LOCK();
    int device = enter_runtime();
    TRY(capture_check_device_wait(device));
    await_device(device);
    return cudaSuccess;
}
