/* The driver, its devices and their contexts.
 *
 * What a polling loop calls is the driver's. PyTorch's profiler keeps every call of the runtime, so
 * a wait for a late rank would fill its trace. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <unistd.h>

#include "memory/cuda/memory.h"
#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/hmac.h"
#include "utils/text.h"

static struct {
    __typeof__(cuPointerGetAttributes) *pointer_attributes;
    __typeof__(cuDevicePrimaryCtxRetain) *retain_context;
    __typeof__(cuDevicePrimaryCtxGetState) *context_state;
    __typeof__(cuDeviceGetCount) *device_count;
    CUresult (*uuid)(CUuuid *uuid, CUdevice device);
    __typeof__(cuCtxGetCurrent) *current_context;
    __typeof__(cuCtxPushCurrent) *push_context;
    __typeof__(cuCtxPopCurrent) *pop_context;
    __typeof__(cuDriverGetVersion) *version;
    CUresult (*current_device)(CUdevice *device);
    __typeof__(cuStreamBatchMemOp) *operate;
    __typeof__(cuThreadExchangeStreamCaptureMode) *exchange_capture_mode;
    __typeof__(cuStreamQuery) *query_stream;
    __typeof__(cuEventQuery) *query_event;
} driver;

static uint64_t process_salt;
const tutti_memory_ops_t *cuda_host_memory;

const char *cuda_problem_in(const char *step, cudaError_t error)
{
    static _Thread_local char text[160];
    if (error == cudaSuccess)
        return NULL;
    if (error == cudaErrorNoKernelImageForDevice)
        return "this build has no code for this GPU; add it to --with-cuda-arch";
    text_format(text, sizeof(text), "%s (in %s)", cudaGetErrorString(error), step);
    return text;
}

const char *cuda_memory_load(const tutti_memory_ops_t *host_memory)
{
    static char too_old[128];
    cuda_host_memory = host_memory;
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return "there is no NVIDIA driver (libcuda.so.1)";
    const struct {
        const char *name;
        void *function;
    } symbols[] = {
        {"cuPointerGetAttributes", &driver.pointer_attributes},
        {"cuDevicePrimaryCtxRetain", &driver.retain_context},
        {"cuDevicePrimaryCtxGetState", &driver.context_state},
        {"cuDeviceGetCount", &driver.device_count},
        {"cuDeviceGetUuid_v2", &driver.uuid},
        {"cuCtxGetCurrent", &driver.current_context},
        {"cuCtxPushCurrent_v2", &driver.push_context},
        {"cuCtxPopCurrent_v2", &driver.pop_context},
        {"cuDriverGetVersion", &driver.version},
        {"cuCtxGetDevice", &driver.current_device},
        {"cuStreamBatchMemOp_v2", &driver.operate},
        {"cuThreadExchangeStreamCaptureMode", &driver.exchange_capture_mode},
        {"cuStreamQuery", &driver.query_stream},
        {"cuEventQuery", &driver.query_event},
    };
    bool is_complete = true;
    for (size_t i = 0; i < COUNT_OF(symbols); i++)
        is_complete &= (*(void **)symbols[i].function = dlsym(library, symbols[i].name)) != NULL;
    int version = 0;
    if (!is_complete || driver.version(&version) != CUDA_SUCCESS)
        return "libcuda.so.1 is not a working NVIDIA driver";
    text_format(too_old, sizeof(too_old),
                "the driver supports CUDA %d, and this build needs CUDA %d", version / 1000,
                CUDART_VERSION / 1000);
    if (version / 1000 < CUDART_VERSION / 1000)
        return too_old;
    return random_bytes(&process_salt, sizeof(process_salt)) ? NULL : "there are no random numbers";
}

uint64_t cuda_process_id(void)
{
    return process_salt ^ (uint64_t)getpid();
}

/* Before anyone has initialised CUDA this fails at once, and there is no CUDA memory either. */
cuda_allocation_t cuda_allocation_of(const void *address)
{
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                   CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    unsigned type = 0;
    int exportable = 0;
    cuda_allocation_t allocation = {0};
    void *values[] = {&type,          &allocation.ordinal, &exportable,
                      &allocation.id, &allocation.base,    &allocation.bytes};
    bool known = driver.pointer_attributes(COUNT_OF(names), names, values,
                                           (CUdeviceptr)(uintptr_t)address) == CUDA_SUCCESS;
    allocation.device = known && type == CU_MEMORYTYPE_DEVICE ? allocation.ordinal : -1;
    allocation.exportable = exportable;
    return allocation;
}

int cuda_device_of(const void *address)
{
    return cuda_allocation_of(address).device;
}

bool cuda_detect(const void *address)
{
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    unsigned type = 0;
    return driver.pointer_attributes(1, &name, &(void *){&type}, (CUdeviceptr)(uintptr_t)address) ==
               CUDA_SUCCESS &&
           type == CU_MEMORYTYPE_DEVICE;
}

/* ---- Devices ---- */

int cuda_device_count(void)
{
    int count;
    return driver.device_count(&count) == CUDA_SUCCESS ? count : 0;
}

/* Unlike the first version of the driver's function, the second tells MIG slices apart. */
uint64_t cuda_identity_of(int device)
{
    CUuuid uuid = {{0}};
    driver.uuid(&uuid, device);
    return hash_bytes(0, &uuid, sizeof(uuid));
}

bool cuda_has_context(int device)
{
    int is_active;
    return driver.context_state(device, &(unsigned){0}, &is_active) == CUDA_SUCCESS && is_active;
}

/* ---- Contexts ---- */

/* The thread's calls of cuda_enter that it has yet to leave. */
static _Thread_local struct {
    unsigned depth;
    uint64_t pushed;              /* a bit for each that pushed a context, innermost lowest */
    CUstreamCaptureMode own_mode; /* from before the outermost */
} entered;

/* The context is retained for good, so it does not matter if two threads do that at once. */
static CUcontext primary_context(int device)
{
    static _Atomic(CUcontext) contexts[CUDA_MAX_DEVICES];
    CUcontext context = atomic_load_explicit(&contexts[device], memory_order_acquire);
    if (!context && driver.retain_context(&context, device) == CUDA_SUCCESS)
        atomic_store_explicit(&contexts[device], context, memory_order_release);
    return context;
}

/* cudaSetDevice would not do: going back to a device creates a context on it. */
const char *cuda_enter(int device)
{
    if (device < 0 || device >= CUDA_MAX_DEVICES)
        return "the buffer is not on a CUDA device";
    CUcontext wanted = primary_context(device);
    CUcontext current = NULL;
    driver.current_context(&current);
    if (!wanted || (current != wanted && driver.push_context(wanted) != CUDA_SUCCESS))
        return "the device's context cannot be made current";
    ASSERT(entered.depth < 8 * sizeof(entered.pushed));
    entered.pushed = entered.pushed << 1 | (current != wanted);
    if (entered.depth++ == 0) {
        entered.own_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        driver.exchange_capture_mode(&entered.own_mode);
    }
    return NULL;
}

void cuda_leave(void)
{
    ASSERT(entered.depth > 0);
    if (--entered.depth == 0)
        driver.exchange_capture_mode(&entered.own_mode);
    if (entered.pushed & 1)
        driver.pop_context(&(CUcontext){NULL});
    entered.pushed >>= 1;
}

int cuda_current_device(void)
{
    CUdevice device;
    return driver.current_device(&device) == CUDA_SUCCESS ? device : -1;
}

/* ---- Streams. The runtime's errors have the driver's numbers. ---- */

static const char *note_answer(CUresult result, bool *is_done)
{
    *is_done = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? NULL : cuda_problem_in("query", (cudaError_t)result);
}

const char *cuda_query_stream(cudaStream_t stream, bool *is_idle)
{
    return note_answer(driver.query_stream(stream), is_idle);
}

const char *cuda_query_event(cudaEvent_t event, bool *reached)
{
    return note_answer(driver.query_event(event), reached);
}

const char *cuda_memory_operations(cudaStream_t stream, CUstreamBatchMemOpParams *operations,
                                   unsigned count)
{
    CUresult result = driver.operate(stream, count, operations, 0);
    return result == CUDA_ERROR_NOT_SUPPORTED ? "this GPU has no 64-bit stream memory operations"
                                              : cuda_problem((cudaError_t)result);
}

cudaError_t cuda_capture_of(cudaStream_t stream, unsigned long long *id, cudaGraph_t *graph)
{
    enum cudaStreamCaptureStatus status;
#if CUDART_VERSION >= 13000
    return cudaStreamGetCaptureInfo(stream, &status, id, graph, NULL, NULL, NULL);
#else
    return cudaStreamGetCaptureInfo_v2(stream, &status, id, graph, NULL, NULL);
#endif
}
