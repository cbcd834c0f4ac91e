/* Reaching another process's device memory through CUDA IPC. Opening a handle takes over 100 us, so
 * mappings are kept. They are keyed by the allocation's id, which CUDA never reuses, and not by its
 * address, which it does. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "memory/cuda/memory.h"
#include "utils/list.h"

/* A mapping keeps its memory allocated even after the owner has freed it, hence the limits. */
enum { MAX_IDLE_MAPPINGS = 128, EXPORT_SLOTS = 16 };
#define MAX_IDLE_BYTES (8192 * MIB)

typedef struct {
    list_t link;
    tutti_handle_t handle;
    int device, users;
    bool stale; /* its owner has freed it */
    char *base;
    size_t bytes;
} mapping_t;

_Static_assert(sizeof(cudaIpcMemHandle_t) == sizeof(((tutti_handle_t *)NULL)->key),
               "the key is an IPC handle");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list_t mappings = {&mappings, &mappings}; /* least recently used first */

bool cuda_share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    static _Thread_local struct {
        uint64_t id;
        cudaIpcMemHandle_t key;
    } exports[EXPORT_SLOTS];
    cuda_allocation_t allocation = cuda_allocation_of(address);
    uint64_t offset = (uintptr_t)address - allocation.base;
    if (allocation.device < 0 || !allocation.exportable || offset + bytes > allocation.bytes)
        return false;
    __typeof__(exports[0]) *slot = &exports[allocation.id % EXPORT_SLOTS];
    if (slot->id != allocation.id + 1) {
        slot->id = 0;
        if (cudaIpcGetMemHandle(&slot->key, (char *)address - offset) != cudaSuccess)
            return false;
        slot->id = allocation.id + 1;
    }
    *handle = (tutti_handle_t){cuda_process_id(), offset, allocation.base, allocation.id, {0}};
    memcpy(handle->key, &slot->key, sizeof(handle->key));
    return true;
}

void cuda_trim_mappings(bool all)
{
    list_t unwanted;
    size_t count = 0;
    size_t bytes = 0;
    list_init(&unwanted);
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (mapping, &mappings, mapping_t, link) {
        count += !mapping->users;
        bytes += mapping->users ? 0 : mapping->bytes;
    }
    LIST_FOR_EACH (mapping, &mappings, mapping_t, link)
        if (!mapping->users &&
            (all || mapping->stale || count > MAX_IDLE_MAPPINGS || bytes > MAX_IDLE_BYTES)) {
            count--;
            bytes -= mapping->bytes;
            list_remove(&mapping->link);
            list_append(&unwanted, &mapping->link);
        }
    pthread_mutex_unlock(&lock);
    LIST_FOR_EACH (mapping, &unwanted, mapping_t, link) {
        if (!cuda_enter(mapping->device)) {
            cudaIpcCloseMemHandle(mapping->base);
            cuda_leave();
        }
        free(mapping);
    }
}

static const char *open_mapping(const tutti_handle_t *handle, int device, mapping_t **result)
{
    /* Whatever the owner had at this address before, it has freed. */
    LIST_FOR_EACH (old, &mappings, mapping_t, link)
        old->stale |=
            old->handle.owner == handle->owner && handle->base - old->handle.base < old->bytes;

    cudaIpcMemHandle_t key;
    memcpy(&key, handle->key, sizeof(key));
    void *base;
    cudaError_t error = cudaIpcOpenMemHandle(&base, key, cudaIpcMemLazyEnablePeerAccess);
    if (error != cudaSuccess)
        return cuda_problem(error);
    if (!(*result = malloc(sizeof(**result)))) {
        cudaIpcCloseMemHandle(base);
        return "out of memory";
    }
    **result = (mapping_t){.handle = *handle,
                           .device = device,
                           .base = base,
                           .bytes = max_size(cuda_allocation_of(base).bytes, handle->offset + 1)};
    list_init(&(*result)->link);
    return NULL;
}

const char *cuda_map(const tutti_handle_t *handle, void **address)
{
    /* A process cannot open its own handles, and need not. */
    if (handle->owner == cuda_process_id()) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        *address = (void *)(uintptr_t)(handle->base + handle->offset);
        return NULL;
    }
    int device = cuda_current_device();
    mapping_t *found = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (mapping, &mappings, mapping_t, link)
        if (mapping->handle.owner == handle->owner &&
            mapping->handle.allocation == handle->allocation && mapping->device == device)
            found = mapping;
    const char *problem = found ? NULL : open_mapping(handle, device, &found);
    if (found) {
        found->users++;
        found->bytes = max_size(found->bytes, handle->offset + 1);
        list_remove(&found->link);
        list_append(&mappings, &found->link);
        *address = found->base + handle->offset;
    }
    pthread_mutex_unlock(&lock);
    return problem;
}

void cuda_unmap(void *address)
{
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (mapping, &mappings, mapping_t, link)
        if (mapping->users && (uintptr_t)address - (uintptr_t)mapping->base < mapping->bytes) {
            mapping->users--;
            break;
        }
    pthread_mutex_unlock(&lock);
}
