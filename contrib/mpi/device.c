/* The driver is opened by name, so the layer builds without the CUDA Toolkit. */
#include "device.h"

#include <dlfcn.h>

#include "errors.h"
#include "job.h"

/* Values of CUpointer_attribute and CUmemorytype. */
enum { ATTRIBUTE_CONTEXT = 1, ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_IS_MANAGED = 8 };
enum { MEMORY_TYPE_DEVICE = 2 };

static struct {
    int (*cuPointerGetAttributes)(unsigned count, int *attributes, void **values, const void *at);
    int (*cuCtxGetCurrent)(void **context);
    int (*cuCtxPushCurrent_v2)(void *context);
    int (*cuCtxPopCurrent_v2)(void **context);
    int (*cuMemcpy)(void *to, const void *from, size_t bytes);
    int (*cuStreamSynchronize)(void *stream);
} driver;

#define FIND(name) (driver.name = (__typeof__(driver.name))dlsym(library, #name))

bool device_open(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    return library && FIND(cuPointerGetAttributes) && FIND(cuCtxGetCurrent) &&
           FIND(cuCtxPushCurrent_v2) && FIND(cuCtxPopCurrent_v2) && FIND(cuMemcpy) &&
           FIND(cuStreamSynchronize);
}

/* Memory from a pool or a virtual mapping belongs to no context. */
place_t device_place_of(const void *address)
{
    place_t place = {0};
    unsigned type = 0;
    unsigned is_managed = 0;
    int attributes[] = {ATTRIBUTE_CONTEXT, ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_IS_MANAGED};
    void *values[] = {&place.context, &type, &is_managed};
    if (!job.has_cuda ||
        driver.cuPointerGetAttributes(COUNT_OF(attributes), attributes, values, address) ||
        type != MEMORY_TYPE_DEVICE || is_managed)
        return (place_t){0};
    place.is_device = true;
    if (!place.context)
        driver.cuCtxGetCurrent(&place.context);
    return place;
}

void device_enter(place_t place)
{
    if (place.context)
        driver.cuCtxPushCurrent_v2(place.context);
}

void device_leave(place_t place)
{
    if (place.context)
        driver.cuCtxPopCurrent_v2(&place.context);
}

/* A copy from pageable memory returns before it has reached the device. */
int device_copy(place_t place, void *to, const void *from, size_t bytes)
{
    device_enter(place);
    int result = driver.cuMemcpy(to, from, bytes);
    result = result ? result : driver.cuStreamSynchronize(NULL);
    device_leave(place);
    if (result)
        return error_set(MPI_ERR_BUFFER, "copying %zu bytes of CUDA memory failed with CUresult %d",
                         bytes, result);
    return MPI_SUCCESS;
}
