/* The driver, devices and their contexts, and the memory table. */
#include "memory/cuda/memory.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "utils/hash_table.h"
#include "utils/hmac.h"
#include "utils/text.h"

static struct {
    __typeof__(cuPointerGetAttributes) *pointer_attributes;
    __typeof__(cuDevicePrimaryCtxRetain) *retain_context;
    __typeof__(cuCtxPushCurrent) *push_context;
    __typeof__(cuCtxPopCurrent) *pop_context;
    __typeof__(cuDriverGetVersion) *version;
    CUresult (*current_device)(CUdevice *device);
    __typeof__(cuStreamBatchMemOp) *operate;
} driver;

typedef struct {
    hash_link_t link;
    void *buffer;
} allocation_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static hash_table_t allocations; /* of tutti_alloc, by address */
static uint64_t process_salt;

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

const char *cuda_memory_load(void)
{
    static char too_old[128];
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return "there is no NVIDIA driver (libcuda.so.1)";
    *(void **)&driver.pointer_attributes = dlsym(library, "cuPointerGetAttributes");
    *(void **)&driver.retain_context = dlsym(library, "cuDevicePrimaryCtxRetain");
    *(void **)&driver.push_context = dlsym(library, "cuCtxPushCurrent_v2");
    *(void **)&driver.pop_context = dlsym(library, "cuCtxPopCurrent_v2");
    *(void **)&driver.version = dlsym(library, "cuDriverGetVersion");
    *(void **)&driver.current_device = dlsym(library, "cuCtxGetDevice");
    *(void **)&driver.operate = dlsym(library, "cuStreamBatchMemOp_v2");
    int version = 0;
    if (!driver.pointer_attributes || !driver.retain_context || !driver.push_context ||
        !driver.pop_context || !driver.current_device || !driver.operate || !driver.version ||
        driver.version(&version) != CUDA_SUCCESS)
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

static bool detect(const void *address)
{
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    unsigned type = 0;
    return driver.pointer_attributes(1, &name, &(void *){&type}, (CUdeviceptr)(uintptr_t)address) ==
               CUDA_SUCCESS &&
           type == CU_MEMORYTYPE_DEVICE;
}

/* cudaSetDevice would not do: going back to a device creates a context on it. */
const char *cuda_enter(int device)
{
    static CUcontext contexts[CUDA_MAX_DEVICES];
    if (device < 0 || device >= CUDA_MAX_DEVICES)
        return "the buffer is not on a CUDA device";
    pthread_mutex_lock(&lock);
    if (!contexts[device])
        driver.retain_context(&contexts[device], device);
    CUcontext context = contexts[device];
    pthread_mutex_unlock(&lock);
    return context && driver.push_context(context) == CUDA_SUCCESS
               ? NULL
               : "the device's context cannot be made current";
}

int cuda_current_device(void)
{
    CUdevice device;
    return driver.current_device(&device) == CUDA_SUCCESS ? device : -1;
}

const char *cuda_memory_operations(cudaStream_t stream, CUstreamBatchMemOpParams *operations,
                                   unsigned count)
{
    CUresult result = driver.operate(stream, count, operations, 0);
    /* The runtime's errors have the driver's numbers. */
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

void cuda_leave(void)
{
    driver.pop_context(&(CUcontext){NULL});
}

/* ---- The memory table ---- */

static uint64_t key_of(const void *buffer)
{
    return hash_mix(0, (uintptr_t)buffer);
}

static const char *allocate(size_t bytes, void **buffer)
{
    allocation_t *allocation = malloc(sizeof(*allocation));
    if (!allocation)
        return "out of memory";
    const char *problem = cuda_problem(cudaMalloc(&allocation->buffer, max_size(bytes, 1)));
    if (problem) {
        free(allocation);
        return problem;
    }
    *buffer = allocation->buffer;
    pthread_mutex_lock(&lock);
    hash_table_add(&allocations, &allocation->link, key_of(*buffer));
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* NULL if the buffer is not from `allocate`. */
static allocation_t *remove_allocation(const void *buffer)
{
    pthread_mutex_lock(&lock);
    hash_link_t *link = hash_table_find(&allocations, key_of(buffer));
    while (link && CONTAINER_OF(link, allocation_t, link)->buffer != buffer)
        link = hash_chain_find(link->next, link->key);
    if (link)
        hash_table_remove(&allocations, link);
    pthread_mutex_unlock(&lock);
    return link ? CONTAINER_OF(link, allocation_t, link) : NULL;
}

static bool release(void *buffer, const uint32_t *users)
{
    (void)users; /* CUDA itself keeps the memory for as long as a peer maps it */
    allocation_t *allocation = remove_allocation(buffer);
    if (!allocation)
        return false;
    if (!cuda_enter(cuda_device_of(buffer))) {
        cudaFree(buffer);
        cuda_leave();
    }
    free(allocation);
    return true;
}

static const char *use_device(int index)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaSuccess)
        error = cudaSetDevice(index % count);
    return cuda_problem(error);
}

const tutti_memory_ops_t cuda_memory = {
    .detect = detect,
    .allocate = allocate,
    .release = release,
    .share = cuda_share,
    .map = cuda_map,
    .unmap = cuda_unmap,
    .use_device = use_device,
    .probe = cuda_probe,
};
