#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include "errors.h"

driver_t driver;

static const char *why_no_driver;

/* cuda.h turns a name into that of the function's present version. */
#define QUOTED(name) #name
#define FIND(name) is_complete &= (*(void **)&driver.name = dlsym(library, QUOTED(name))) != NULL;

static void find_functions(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        why_no_driver = "there is no NVIDIA driver (libcuda.so.1)";
        return;
    }
    bool is_complete = true;
    DRIVER_FUNCTIONS(FIND)
    why_no_driver = is_complete ? NULL : "libcuda.so.1 is not a working NVIDIA driver";
}

ncclResult_t driver_check(const char *function, const char *doing, CUresult result)
{
    if (result == CUDA_SUCCESS)
        return ncclSuccess;
    const char *text = NULL;
    driver.cuGetErrorString(result, &text);
    return error_set(ncclUnhandledCudaError, "%s: CUDA cannot %s: %s (error %d)", function, doing,
                     text ? text : "unknown", (int)result);
}

ncclResult_t device_open(const char *function, int index, device_t *device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_functions);
    if (why_no_driver)
        return error_set(ncclUnhandledCudaError, "%s: %s", function, why_no_driver);
    int count = 0;
    CUresult result = driver.cuInit(0);
    if (result == CUDA_SUCCESS)
        result = driver.cuDeviceGetCount(&count);
    if (result != CUDA_SUCCESS)
        return driver_check(function, "find a GPU", result);
    /* As for CUDA's runtime, a thread that has chosen none has the first. */
    if (index == CURRENT_DEVICE && driver.cuCtxGetDevice(&index) != CUDA_SUCCESS)
        index = 0;
    if (index >= count)
        return error_refuse("%s: there is no GPU %d; this process sees %d", function, index, count);
    device->index = index;
    return driver_check(function, "open the GPU",
                        driver.cuDevicePrimaryCtxRetain(&device->context, index));
}
