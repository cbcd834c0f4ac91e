/* What the tests of Tutti's own kernels share. */
#ifndef TEST_GPU_KERNELS_H
#define TEST_GPU_KERNELS_H

#include "gpu.h"

/* In packets, and in several rounds. The stand-in device has fewer lanes. */
#define SMALL_BYTES ((size_t)1000)
#define LARGE_BYTES (ON_STAND_IN ? 1500 * KIB + 5 : 12 * MIB + 5)

#define OWN_GPUS .on = THREADS, .joins_itself = true, .skip = needs_gpu

/* Each rank as if it had a GPU of its own. NCCL would not take threads on one. */
static inline void join_with_own_gpu(const char *settings)
{
    use_gpu();
    OK(join(text("GPU_ID=%d\nTEAM_LIBS=^nccl\n%s", me.rank, settings), &me.world));
}

static inline tutti_status_t enqueue_byte_sum(tutti_team_t *team, const void *src, void *dst,
                                              size_t bytes, cudaStream_t stream)
{
    return tutti_allreduce(team, src, dst, bytes, TUTTI_UINT8, TUTTI_SUM,
                           TUTTI_CALL(.flags = TUTTI_ENQUEUE, .stream = stream));
}

static inline void *shared_on_gpu(size_t bytes, int value)
{
    void *buffer;
    OK(tutti_alloc(me.world, bytes, TUTTI_MEMORY_CUDA, &buffer));
    CUDA(cudaMemsetAsync(buffer, value, bytes, model_gpu.stream));
    synchronise();
    return buffer;
}

/* Connects the team, and has the peers map those buffers if they come from tutti_alloc. */
static inline void warm_up(const void *src, void *dst, size_t bytes)
{
    for (int round = 0; round < 3; round++) {
        meet();
        OK(enqueue_byte_sum(me.world, src, dst, bytes, model_gpu.stream));
        synchronise();
    }
    meet();
}

static inline void begin_capture(cudaStream_t stream)
{
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
}

static inline cudaGraphExec_t finish_capture(cudaStream_t stream)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaGraphUpload(executable, stream));
    CUDA(cudaStreamSynchronize(stream));
    return executable;
}

#endif
