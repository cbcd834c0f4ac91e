/* The driver's functions that are the runtime's under another name. Their errors have the same
 * numbers, and their streams and events are the same. */
#include "internal.h"

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    return (CUresult)cudaDeviceSynchronize();
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (CUresult)cudaMemcpyAsync((void *)to, (void *)from, bytes, cudaMemcpyDefault, stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    return (CUresult)cudaStreamCreateWithFlags(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream)
{
    return (CUresult)cudaStreamDestroy(stream);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    return (CUresult)cudaStreamIsCapturing(stream, (enum cudaStreamCaptureStatus *)status);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    return (CUresult)cudaStreamWaitEvent(stream, event, flags);
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    return (CUresult)cudaEventCreateWithFlags(event, flags);
}

CUresult cuEventDestroy(CUevent event)
{
    return (CUresult)cudaEventDestroy(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    return (CUresult)cudaEventRecord(event, stream);
}
