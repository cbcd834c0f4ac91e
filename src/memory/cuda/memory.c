#include "memory/cuda/memory.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "utils/cuda/table.h"
#include "utils/hmac.h"
#include "utils/list.h"
#include "utils/text.h"
#include "utils/types.h"

enum { MAX_DEVICES = 64 };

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
    list_t link;
    void *buffer;
} allocation_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list_t allocations = {&allocations, &allocations};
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
    static CUcontext contexts[MAX_DEVICES];
    if (device < 0 || device >= MAX_DEVICES)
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

static const char *enter_at(const void *address, int *device)
{
    *device = *device < 0 ? cuda_device_of(address) : *device;
    return cuda_enter(*device);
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

static const char *allocate(size_t bytes, void **buffer)
{
    allocation_t *allocation = malloc(sizeof(*allocation));
    const char *problem = allocation
                              ? cuda_problem(cudaMalloc(&allocation->buffer, max_size(bytes, 1)))
                              : "out of memory";
    if (problem) {
        free(allocation);
        return problem;
    }
    *buffer = allocation->buffer;
    pthread_mutex_lock(&lock);
    list_append(&allocations, &allocation->link);
    pthread_mutex_unlock(&lock);
    return NULL;
}

static bool release(void *buffer, const uint32_t *users)
{
    (void)users;
    allocation_t *found = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (allocation, &allocations, allocation_t, link)
        found = allocation->buffer == buffer ? allocation : found;
    if (found)
        list_remove(&found->link);
    pthread_mutex_unlock(&lock);
    if (!found)
        return false;
    if (!cuda_enter(cuda_device_of(buffer))) {
        cudaFree(buffer);
        cuda_leave();
    }
    free(found);
    return true;
}

static const char *copy(void *to, const void *from, size_t bytes, void *stream)
{
    return cuda_problem(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

static const char *reduce(const tutti_local_reduce_t *work, void *stream)
{
    uint64_t words[CUDA_INLINE_TABLE / sizeof(uint64_t)];
    cuda_table_t *table = (cuda_table_t *)words;
    if (table_bytes(1, 2 * (size_t)work->source_count + (size_t)work->output_count) >
            sizeof(words) ||
        work->from_accumulators || work->to_accumulators)
        return "it folds at most 32 inputs, into results";
    size_t bytes = work->count * type_infos[work->type].size;
    table_begin(table);
    table_reduce(table, bytes, work->divisor ? work->divisor : 1, work->sources,
                 work->op == TUTTI_SCALED_SUM ? work->scales : NULL, work->source_count,
                 work->outputs, work->output_count);
    return cuda_problem(
        cuda_launch_tasks(&(cuda_launch_t){work->type, work->op, table_blocks(bytes, INT32_MAX),
                                           table, .final = true},
                          stream));
}

static const char *mark(void *stream, void **marker)
{
    cudaError_t error =
        *marker ? cudaSuccess
                : cudaEventCreateWithFlags((cudaEvent_t *)marker, cudaEventDisableTiming);
    return cuda_problem(error == cudaSuccess ? cudaEventRecord(*marker, stream) : error);
}

static const char *reached(void *marker, bool *yes)
{
    cudaError_t error = cudaEventQuery(marker);
    *yes = error == cudaSuccess;
    return error == cudaErrorNotReady ? NULL : cuda_problem(error);
}

static void discard(void *marker)
{
    if (marker)
        cudaEventDestroy(marker);
}

static const char *use_device(int index)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    return cuda_problem(error == cudaSuccess ? cudaSetDevice(index % count) : error);
}

const tutti_memory_ops_t cuda_memory = {
    detect,  allocate, release,    cuda_share, cuda_map,   cuda_unmap,         copy, reduce, mark,
    reached, discard,  use_device, enter_at,   cuda_leave, .probe = cuda_probe};
