/* Devices, their primary contexts, and errors. */
#include <stdatomic.h>
#include <stdio.h>

#include "internal.h"

enum { MULTIPROCESSORS = 12, COMPUTE_MAJOR = 9, MAX_NESTED_CONTEXTS = 16 };

struct CUctx_st {
    atomic_bool active;
    atomic_uint peers; /* a bit for each device that it has access to */
};

static struct CUctx_st contexts[MAX_DEVICES];
static atomic_int device_count; /* 0 until CUDA is initialised */
static char islands[MAX_DEVICES + 1];
static bool one_queue, streams_wait;
static int slice; /* 0 for a whole GPU */

static _Thread_local CUcontext stack[MAX_NESTED_CONTEXTS + 1]; /* the current one is at `depth` */
static _Thread_local int depth;
static _Thread_local cudaError_t last_error;

/* ---- Errors ---- */

cudaError_t fail(cudaError_t error)
{
    return last_error = error;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    static const char *const texts[] = {
        [cudaSuccess] = "no error",
        [cudaErrorInvalidValue] = "invalid argument",
        [cudaErrorMemoryAllocation] = "out of memory",
        [cudaErrorInvalidConfiguration] = "invalid configuration argument",
        [cudaErrorInvalidDevice] = "invalid device ordinal",
        [cudaErrorDeviceUninitialized] = "invalid device context",
        [cudaErrorPeerAccessUnsupported] = "peer access is not supported between these devices",
        [cudaErrorInvalidResourceHandle] = "invalid resource handle",
        [cudaErrorIllegalState] = "the operation cannot be performed in the present state",
        [cudaErrorNotReady] = "device not ready",
        [cudaErrorStreamCaptureUnsupported] = "operation not permitted when stream is capturing",
        [cudaErrorStreamCaptureInvalidated] = "the capture was invalidated by an earlier error",
        [cudaErrorStreamCaptureMerge] = "two captures would be merged",
        [cudaErrorStreamCaptureUnmatched] = "the capture was not begun in this stream",
        [cudaErrorStreamCaptureUnjoined] = "capturing stream has unjoined work",
        [cudaErrorStreamCaptureIsolation] = "dependency created on uncaptured work",
        [cudaErrorStreamCaptureImplicit] = "the legacy stream would depend on a capturing stream",
        [cudaErrorCapturedEvent] = "the event was last recorded in a capturing stream",
        [cudaErrorStreamCaptureWrongThread] = "the capture was begun by another thread"};
    return (size_t)error < COUNT_OF(texts) && texts[error] ? texts[error] : "unknown error";
}

/* ---- Contexts ---- */

static void initialise(void)
{
    const char *devices = getenv("STAND_IN_DEVICES");
    const char *queues = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const char *slice_number = getenv("STAND_IN_SLICE");
    slice = slice_number ? (int)strtol(slice_number, NULL, 10) : 0;
    one_queue = queues && strcmp(queues, "1") == 0;
    streams_wait = getenv("STAND_IN_STREAMS_WAIT") != NULL;
    snprintf(islands, sizeof(islands), "%s", devices && *devices ? devices : "a");
    device_count = (int)strlen(islands);
}

static int count_devices(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (is_in_callback())
        fatal("a host function or a destructor called CUDA");
    pthread_once(&once, initialise);
    return device_count;
}

static cudaError_t check_device(int device)
{
    return device >= 0 && device < count_devices() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

bool is_initialised(void)
{
    return device_count > 0;
}

bool making_streams_waits(void)
{
    return streams_wait;
}

bool has_one_queue(void)
{
    return one_queue;
}

bool has_context(void)
{
    return stack[depth] != NULL;
}

static int current_device(void)
{
    return has_context() ? (int)(stack[depth] - contexts) : 0;
}

int enter_runtime(void)
{
    cudaSetDevice(current_device());
    return current_device();
}

cudaError_t cudaSetDevice(int device)
{
    TRY(check_device(device));
    depth = max_int(depth, 1);
    stack[depth] = &contexts[device];
    contexts[device].active = true;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    count_devices();
    *device = current_device();
    return cudaSuccess;
}

CUresult cuInit(unsigned flags)
{
    count_devices();
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

/* The runtime's errors have the driver's numbers. */
static CUresult check_driver_device(CUdevice device)
{
    return is_initialised() ? (CUresult)check_device(device) : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    CUresult result = check_driver_device(device);
    if (result == CUDA_SUCCESS) {
        *context = &contexts[device];
        contexts[device].active = true;
    }
    return result;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    CUresult result = check_driver_device(device);
    if (result == CUDA_SUCCESS) {
        *flags = 0;
        *active = contexts[device].active;
    }
    return result;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    if (depth == MAX_NESTED_CONTEXTS)
        fatal("contexts are pushed and not popped");
    stack[++depth] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    if (depth == 0)
        fatal("a context is popped that was not pushed");
    if (context)
        *context = stack[depth];
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    *context = stack[depth];
    return is_initialised() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    if (!has_context())
        return is_initialised() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_NOT_INITIALIZED;
    *device = current_device();
    return CUDA_SUCCESS;
}

/* ---- Devices ---- */

static CUuuid uuid_of(int device)
{
    return (CUuuid){{(char)(device + 1), (char)slice}};
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = count_devices();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    TRY(check_device(device));
    *properties = (struct cudaDeviceProp){.name = "stand-in",
                                          .uuid = uuid_of(device),
                                          .totalGlobalMem = DEVICE_BYTES,
                                          .major = COMPUTE_MAJOR,
                                          .multiProcessorCount = MULTIPROCESSORS};
    if (slice)
        snprintf(properties->name, sizeof(properties->name), "stand-in MIG 1g.10gb");
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    TRY(check_device(device));
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
        *value = MULTIPROCESSORS;
        return cudaSuccess;
    case cudaDevAttrComputeCapabilityMajor:
        *value = COMPUTE_MAJOR;
        return cudaSuccess;
    default:
        fatal("the device attribute %d is not modelled", attribute);
    }
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int capacity, int device)
{
    TRY(check_device(device));
    snprintf(text, (size_t)capacity, "ffff:%02x:00.0", device);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *reaches, int device, int peer)
{
    TRY(check_device(device));
    TRY(check_device(peer));
    *reaches = device != peer && islands[device] == islands[peer];
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags)
{
    int device = enter_runtime();
    int reaches;
    TRY(cudaDeviceCanAccessPeer(&reaches, device, peer));
    if (!reaches || flags)
        return fail(cudaErrorPeerAccessUnsupported);
    bool had = atomic_fetch_or(&contexts[device].peers, 1U << peer) >> peer & 1;
    return had ? fail(cudaErrorPeerAccessAlreadyEnabled) : cudaSuccess;
}

/* ---- The same through the driver, which must have been initialised ---- */

CUresult cuDeviceGetCount(int *count)
{
    *count = device_count;
    return check_driver_device(0);
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    *uuid = uuid_of(device);
    return check_driver_device(device);
}

CUresult cuDeviceGetPCIBusId(char *text, int capacity, CUdevice device)
{
    return is_initialised() ? (CUresult)cudaDeviceGetPCIBusId(text, capacity, device)
                            : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceCanAccessPeer(int *reaches, CUdevice device, CUdevice peer)
{
    return is_initialised() ? (CUresult)cudaDeviceCanAccessPeer(reaches, device, peer)
                            : CUDA_ERROR_NOT_INITIALIZED;
}
