/* What the tests of CUDA buffers share. */
#ifndef TEST_GPU_GPU_H
#define TEST_GPU_GPU_H

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>

#include "harness.h"
#include "model.h"

#define CUDA(call) check_cuda(__FILE__, __LINE__, call)

static inline void check_cuda(const char *file, int line, cudaError_t error)
{
    if (error != cudaSuccess)
        check_failed(file, line, "%s", cudaGetErrorString(error));
}

static inline const char *needs_gpu(void)
{
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0 ? NULL : "there is no GPU";
}

/* Defined as 1 in run_stand_in; see test/support/cuda/stand_in.h. */
#ifndef ON_STAND_IN
#define ON_STAND_IN 0
#endif

static inline const char *needs_gigabytes(void)
{
    return ON_STAND_IN ? "the stand-in device is too slow for gigabytes" : needs_gpu();
}

static inline const char *needs_real_gpu(void)
{
    return ON_STAND_IN ? "it needs NVIDIA's own driver" : needs_gpu();
}

static inline const char *needs_stand_in(void)
{
    return ON_STAND_IN ? NULL : "it runs on the stand-in device";
}

/* Only the runtime is linked in. */
static inline void *driver_function(const char *name)
{
    void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    CHECK(function != NULL);
    return function;
}

static inline void *allocate_on_gpu(size_t bytes, bool shareable)
{
    void *buffer;
    CUDA(shareable ? cudaMalloc(&buffer, bytes)
                   : cudaMallocAsync(&buffer, bytes, model_gpu.stream));
    return buffer;
}

static inline void release_on_gpu(void *buffer)
{
    CUDA(cudaFree(buffer));
}

static inline void synchronise(void)
{
    CUDA(cudaStreamSynchronize(model_gpu.stream));
}

/* Gives the rank a stream of its own. */
static inline cudaStream_t use_gpu(void)
{
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    model_gpu = (model_gpu_t){stream, allocate_on_gpu, release_on_gpu, synchronise, false};
    return stream;
}

static inline void *filled_on_gpu(size_t bytes, int value)
{
    void *buffer = allocate_on_gpu(bytes, true);
    CUDA(cudaMemsetAsync(buffer, value, bytes, model_gpu.stream));
    synchronise();
    return buffer;
}

#define ENQUEUE() TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = model_gpu.stream)

static inline void sleep_in_stream(void *arg)
{
    (void)arg;
    nap(0.2);
}

/* Stands in for a long kernel. */
static inline void delay_stream(cudaStream_t stream)
{
    CUDA(cudaLaunchHostFunc(stream, sleep_in_stream, NULL));
}

static inline void await_release(void *word)
{
    while (!*(_Atomic uint64_t *)word)
        nap(1e-3);
}

/* The rank's stream stands still until release_streams. */
static inline void hold_stream(void)
{
    CUDA(cudaLaunchHostFunc(model_gpu.stream, await_release, (void *)&me.common->words[0]));
}

static inline void release_streams(void)
{
    me.common->words[0] = true;
}

static inline void prepare_ring(tutti_team_t *team, const void *from, void *to, size_t bytes,
                                tutti_request_t **requests)
{
    int rank = tutti_rank(team);
    OK(tutti_recv(team, to, bytes, TUTTI_UINT8, (rank + me.size - 1) % me.size, 0,
                  TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &requests[0])));
    OK(tutti_send(team, from, bytes, TUTTI_UINT8, (rank + 1) % me.size, 0,
                  TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &requests[1])));
}

static inline cudaGraphExec_t end_capture(void)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamEndCapture(model_gpu.stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaGraphUpload(executable, model_gpu.stream));
    synchronise();
    meet();
    return executable;
}

/* It reads on a stream of its own, and so waits for no other. */
static inline void expect_bytes(const void *buffer, size_t bytes, int value)
{
    cudaStream_t stream;
    unsigned char *copy = must_malloc(bytes);
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMemcpyAsync(copy, buffer, bytes, cudaMemcpyDefault, stream));
    CUDA(cudaStreamSynchronize(stream));
    CUDA(cudaStreamDestroy(stream));
    for (size_t i = 0; i < bytes; i++)
        if (copy[i] != (unsigned char)value)
            FAIL("byte %zu is %d instead of %d", i, copy[i], value);
    free(copy);
}

static inline size_t free_bytes(void)
{
    size_t bytes;
    CUDA(cudaMemGetInfo(&bytes, &(size_t){0}));
    return bytes;
}

#endif
