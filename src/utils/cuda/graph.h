/* Ties host state to the life of a CUDA graph. */
#ifndef UTILS_CUDA_GRAPH_H
#define UTILS_CUDA_GRAPH_H

#include <cuda_runtime_api.h>

/* `release` is called once: when the graph and all its executables have gone, or else after an
 * error. It must call no CUDA function. A NULL graph is that of a capture which has failed. */
static inline cudaError_t graph_tie(cudaGraph_t graph, cudaHostFn_t release, void *state)
{
    cudaUserObject_t tie;
    cudaError_t error = cudaErrorStreamCaptureInvalidated;
    if (graph)
        error = cudaUserObjectCreate(&tie, state, release, 1, cudaUserObjectNoDestructorSync);
    if (error != cudaSuccess) {
        release(state);
        return error;
    }
    error = cudaGraphRetainUserObject(graph, tie, 1, cudaGraphUserObjectMove);
    if (error != cudaSuccess)
        cudaUserObjectRelease(tie, 1);
    return error;
}

#endif
