/* CUDA's own rules, on which the other tests rely to catch a fault. These pass both on a GPU and on
 * the stand-in device, and so show that the stand-in is like a GPU. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "gpu.h"

enum { BYTES = 1000 };

TEST(waits_reach_the_streams_that_cuda_says, .ranks = {1}, .joins_itself = true, .skip = needs_gpu)
{
    cudaStream_t independent = use_gpu();
    cudaStream_t blocking;
    void *buffer = filled_on_gpu(BYTES, 0);
    CUDA(cudaStreamCreate(&blocking));

    delay_stream(blocking);
    CUDA(cudaMemsetAsync(buffer, 1, BYTES, blocking));
    CUDA(cudaMemsetAsync(buffer, 2, BYTES, cudaStreamLegacy));
    CUDA(cudaDeviceSynchronize());
    expect_bytes(buffer, BYTES, 2);

    delay_stream(independent);
    CUDA(cudaFree(buffer));
    CUDA(cudaStreamQuery(independent));
}

typedef struct {
    enum cudaStreamCaptureMode mode;
    cudaError_t result;
} bystander_t;

static void *allocate_in_thread(void *arg)
{
    bystander_t *bystander = arg;
    CUDA(cudaSetDevice(0));
    CUDA(cudaThreadExchangeStreamCaptureMode(&bystander->mode));
    bystander->result = cudaMalloc(&(void *){NULL}, BYTES);
    return NULL;
}

static bool capture_survives(enum cudaStreamCaptureMode mode, enum cudaStreamCaptureMode others)
{
    bystander_t bystander = {.mode = others};
    pthread_t thread;
    cudaGraph_t graph;
    CUDA(cudaStreamBeginCapture(model_gpu.stream, mode));
    CHECK(pthread_create(&thread, NULL, allocate_in_thread, &bystander) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    bool survived = cudaStreamEndCapture(model_gpu.stream, &graph) == cudaSuccess;
    CHECK(survived == (bystander.result == cudaSuccess));
    return survived;
}

static cudaError_t capture_branch(void *buffer, bool joins)
{
    cudaStream_t branch;
    cudaEvent_t event;
    cudaGraph_t graph;
    CUDA(cudaStreamCreateWithFlags(&branch, cudaStreamNonBlocking));
    CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    CUDA(cudaStreamBeginCapture(model_gpu.stream, cudaStreamCaptureModeGlobal));
    CUDA(cudaEventRecord(event, model_gpu.stream));
    CUDA(cudaStreamWaitEvent(branch, event, 0));
    CUDA(cudaMemsetAsync(buffer, 1, BYTES, branch));
    CUDA(cudaEventRecord(event, branch));
    if (joins)
        CUDA(cudaStreamWaitEvent(model_gpu.stream, event, 0));
    return cudaStreamEndCapture(model_gpu.stream, &graph);
}

TEST(a_capture_is_spoilt_by_what_cuda_says, .ranks = {1}, .joins_itself = true, .skip = needs_gpu)
{
    cudaStream_t stream = use_gpu();
    void *buffer = filled_on_gpu(BYTES, 0);
    cudaEvent_t earlier;
    cudaGraph_t graph;
    CHECK(capture_survives(cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed));
    CHECK(capture_survives(cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeGlobal));
    CHECK(!capture_survives(cudaStreamCaptureModeGlobal, cudaStreamCaptureModeGlobal));
    CUDA(capture_branch(buffer, true));

    CUDA(cudaEventCreateWithFlags(&earlier, cudaEventDisableTiming));
    CUDA(cudaEventRecord(earlier, stream));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaEventQuery(earlier) == cudaErrorStreamCaptureUnsupported);
    CHECK(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated);

    CHECK(capture_branch(buffer, false) == cudaErrorStreamCaptureUnjoined);
}

static const char *needs_protection_keys(void)
{
    if (!ON_STAND_IN)
        return needs_stand_in();
    return pkey_alloc(0, 0) < 0 ? "the processor has no protection keys" : NULL;
}

TEST(the_host_cannot_read_the_stand_ins_memory, .ranks = {1}, .joins_itself = true,
     .skip = needs_protection_keys)
{
    use_gpu();
    const volatile char *buffer = filled_on_gpu(BYTES, 0);
    pid_t child = fork();
    if (child == 0)
        _exit(*buffer);
    CHECK(waitpid(child, NULL, 0) == child);
    SAYS(own_stderr(), "the host touched device memory");
}
