/* CUDA's driver, which is opened by name. So the drop-in loads into any process of a job, with a
 * GPU or without, and brings no runtime of CUDA or C++ that could clash with the program's. */
#ifndef NCCL_DRIVER_H
#define NCCL_DRIVER_H

#include <cuda.h>

#include "drop_in.h"

/* clang-format off */
#define DRIVER_FUNCTIONS(X) \
    X(cuInit) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDevicePrimaryCtxRetain) \
    X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
    X(cuCtxSynchronize) X(cuMemcpyAsync) X(cuStreamCreate) X(cuStreamDestroy) \
    X(cuStreamIsCapturing) X(cuStreamWaitEvent) X(cuEventCreate) X(cuEventDestroy) \
    X(cuEventRecord)
/* clang-format on */

#define DRIVER_DECLARE(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */

typedef struct {
    DRIVER_FUNCTIONS(DRIVER_DECLARE)
} driver_t;

/* Filled in by the first device_open that succeeds. */
extern driver_t driver;

typedef struct {
    int index;
    CUcontext context; /* its primary one */
} device_t;

enum { CURRENT_DEVICE = -1 };

ncclResult_t device_open(const char *function, int index, device_t *device);

/* Makes it the thread's device. Give the result to device_leave. */
static inline bool device_enter(device_t device)
{
    CUcontext current = NULL;
    driver.cuCtxGetCurrent(&current);
    return current != device.context && driver.cuCtxPushCurrent(device.context) == CUDA_SUCCESS;
}

static inline void device_leave(bool has_switched)
{
    if (has_switched)
        driver.cuCtxPopCurrent(&(CUcontext){NULL});
}

/* For a result of the driver's. `doing` follows "CUDA cannot". */
ncclResult_t driver_check(const char *function, const char *doing, CUresult result);

#endif
