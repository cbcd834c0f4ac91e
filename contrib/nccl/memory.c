/* Buffers. Tutti reaches those of ncclMemAlloc in place without being told of them, and treats all
 * others alike, so registering has nothing to do. */
#include "communicator.h"
#include "errors.h"

NCCL_FUNCTION(ncclResult_t, MemAlloc, void **buffer, size_t bytes)
{
    const char *function = "ncclMemAlloc";
    if (!buffer)
        return error_refuse("%s: the place for the buffer is NULL", function);
    *buffer = NULL;
    device_t device;
    ncclResult_t result = device_open(function, CURRENT_DEVICE, &device);
    if (result != ncclSuccess || bytes == 0)
        return result;
    bool has_switched = device_enter(device);
    tutti_status_t status = tutti_alloc(NULL, bytes, TUTTI_MEMORY_CUDA, buffer);
    device_leave(has_switched);
    result = error_from_tutti(function, status);
    return status == TUTTI_ERR_NO_MEMORY ? ncclUnhandledCudaError : result;
}

NCCL_FUNCTION(ncclResult_t, MemFree, void *buffer)
{
    return error_from_tutti("ncclMemFree", tutti_free(buffer));
}

static ncclResult_t check_registration(const char *function, ncclComm_t comm, const void *handle)
{
    if (!handle)
        return error_refuse("%s: the place for the handle is NULL", function);
    return comm_check(function, comm, WITH_TEAM);
}

/* NCCL too gives a NULL handle where it registers nothing. */
NCCL_FUNCTION(ncclResult_t, CommRegister, ncclComm_t comm, void *buffer, size_t bytes,
              void **handle)
{
    (void)buffer, (void)bytes;
    ncclResult_t result = check_registration("ncclCommRegister", comm, handle);
    if (result == ncclSuccess)
        *handle = NULL;
    return result;
}

NCCL_FUNCTION(ncclResult_t, CommDeregister, ncclComm_t comm, void *handle)
{
    (void)handle;
    return comm_check("ncclCommDeregister", comm, WITH_HANDLE);
}

#ifdef NCCL_WIN_COLL_SYMMETRIC
NCCL_FUNCTION(ncclResult_t, CommWindowRegister, ncclComm_t comm, void *buffer, size_t bytes,
              ncclWindow_t *window, int flags)
{
    (void)buffer, (void)bytes, (void)flags;
    ncclResult_t result = check_registration("ncclCommWindowRegister", comm, window);
    if (result == ncclSuccess)
        *window = NULL;
    return result;
}

NCCL_FUNCTION(ncclResult_t, CommWindowDeregister, ncclComm_t comm, ncclWindow_t window)
{
    (void)window;
    return comm_check("ncclCommWindowDeregister", comm, WITH_HANDLE);
}
#endif
