/* The other side of notice.h: this process's mappings of peers' device memory, through CUDA IPC.
 * Opening one takes over 100 us, so each is kept until its owner has freed the memory or died, or
 * the last job has closed. Even then it stays for as long as someone holds it. */
#include <pthread.h>
#include <stdlib.h>

#include "memory/cuda/janitor.h"
#include "memory/cuda/memory.h"
#include "memory/cuda/notice.h"
#include "utils/assertion.h"
#include "utils/hash_table.h"
#include "utils/list.h"

typedef struct {
    hash_link_t by_name;
    list_t link;
    tutti_handle_t handle; /* the first that named it */
    int device;
    size_t holds;
    char *base;
    const notice_t *notice; /* this field and the next point into the owner's heap */
    void *lifeline;
} mapping_t;

/* An address that cuda_map has returned, and that has not been unmapped as often. */
typedef struct {
    hash_link_t by_address;
    mapping_t *mapping;
    size_t count;
} hold_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static hash_table_t mappings, holds;
static list_t watched = {&watched, &watched};
static list_t obsolete = {&obsolete, &obsolete}; /* their owners have freed them, or died */

static bool is_withdrawn(const mapping_t *mapping)
{
    return atomic_load_explicit(&mapping->notice->allocation, memory_order_acquire) !=
           mapping->handle.allocation;
}

/* ---- With the lock ---- */

static uint64_t name_of(const tutti_handle_t *handle, int device)
{
    return hash_mix(hash_mix(handle->owner, handle->allocation), (uint64_t)device);
}

static mapping_t *find_mapping(const tutti_handle_t *handle, int device)
{
    hash_link_t *link = hash_table_find(&mappings, name_of(handle, device));
    for (; link; link = hash_chain_find(link->next, link->key)) {
        mapping_t *mapping = CONTAINER_OF(link, mapping_t, by_name);
        if (mapping->handle.owner == handle->owner &&
            mapping->handle.allocation == handle->allocation && mapping->device == device)
            return mapping;
    }
    return NULL;
}

/* The key is a bijection of the address. */
static uint64_t key_of(const void *address)
{
    return hash_mix(0, (uintptr_t)address);
}

/* Two mappings give one address only if CUDA counts them as references to one, and then a hold on
 * either keeps the address good. */
static hold_t *find_hold(const void *address)
{
    hash_link_t *link = hash_table_find(&holds, key_of(address));
    return link ? CONTAINER_OF(link, hold_t, by_address) : NULL;
}

static const char *add_hold(mapping_t *mapping, uint64_t offset, void **address)
{
    hold_t *hold = find_hold(mapping->base + offset);
    if (!hold) {
        hold = malloc(sizeof(*hold));
        if (!hold)
            return "out of memory";
        *hold = (hold_t){.mapping = mapping};
        hash_table_add(&holds, &hold->by_address, key_of(mapping->base + offset));
        mapping->holds++;
    }
    hold->count++;
    *address = mapping->base + offset;
    return NULL;
}

static mapping_t *first_without_holds(list_t *list)
{
    LIST_FOR_EACH (mapping, list, mapping_t, link)
        if (mapping->holds == 0)
            return mapping;
    return NULL;
}

/* ---- The janitor's part ---- */

/* Returns whether there are any mappings. */
static bool collect_obsolete(void)
{
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (mapping, &watched, mapping_t, link)
        if (is_withdrawn(mapping) || janitor_lifeline_is_cut(mapping->lifeline)) {
            list_remove(&mapping->link);
            list_append(&obsolete, &mapping->link);
        }
    bool has_mappings = mappings.count > 0;
    pthread_mutex_unlock(&lock);
    return has_mappings;
}

static mapping_t *find_unwanted(bool takes_it)
{
    pthread_mutex_lock(&lock);
    mapping_t *found = first_without_holds(&obsolete);
    if (!found && janitor_outlives_jobs())
        found = first_without_holds(&watched);
    if (found && takes_it) {
        hash_table_remove(&mappings, &found->by_name);
        list_remove(&found->link);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static bool close_unwanted(void)
{
    bool has_mappings = collect_obsolete();
    while (find_unwanted(false) && janitor_may_wait_for_device()) {
        mapping_t *mapping = find_unwanted(true);
        if (!mapping)
            break;
        if (!cuda_enter(mapping->device)) {
            cudaIpcCloseMemHandle(mapping->base);
            cuda_leave();
        }
        cuda_host_memory->release_peer(mapping->handle.notice.owner);
        free(mapping);
    }
    return has_mappings;
}

/* ---- Mapping ---- */

static const char *map_heap(const mapping_t *mapping, uint64_t offset, void **address)
{
    return cuda_host_memory->map(
        &(tutti_handle_t){.owner = mapping->handle.notice.owner, .offset = offset}, address);
}

static const char *read_notice(mapping_t *mapping, cudaIpcMemHandle_t *key)
{
    static const char freed[] = "the peer has freed its buffer";
    const char *problem =
        map_heap(mapping, mapping->handle.notice.offset, (void **)&mapping->notice);
    if (problem)
        return problem;
    if (is_withdrawn(mapping))
        return freed;
    *key = mapping->notice->key;
    uint64_t lifeline = mapping->notice->lifeline;
    atomic_thread_fence(memory_order_acquire);
    return is_withdrawn(mapping) ? freed : map_heap(mapping, lifeline, &mapping->lifeline);
}

static const char *open_mapping(mapping_t *mapping)
{
    cudaIpcMemHandle_t key;
    const char *problem = read_notice(mapping, &key);
    if (!problem)
        problem = cuda_enter(mapping->device);
    if (problem)
        return problem;
    problem = cuda_problem(
        cudaIpcOpenMemHandle((void **)&mapping->base, key, cudaIpcMemLazyEnablePeerAccess));
    cudaGetLastError(); /* or the next launch would report it */
    cuda_leave();
    return problem;
}

/* Two threads may open one handle at once. CUDA counts that, and both mappings are closed. */
static const char *add_mapping(const tutti_handle_t *handle, int device, void **address)
{
    static duty_t duty = {.patrol = close_unwanted};
    mapping_t *mapping = malloc(sizeof(*mapping));
    if (!mapping)
        return "out of memory";
    *mapping = (mapping_t){.handle = *handle, .device = device};
    const char *problem = open_mapping(mapping);
    if (problem) {
        free(mapping);
        return problem;
    }
    cuda_host_memory->retain_peer(handle->notice.owner);
    pthread_mutex_lock(&lock);
    hash_table_add(&mappings, &mapping->by_name, name_of(handle, device));
    list_append(&watched, &mapping->link);
    problem = add_hold(mapping, handle->offset, address);
    pthread_mutex_unlock(&lock);
    /* A new buffer often takes the place of one that was freed. */
    janitor_assign(&duty);
    janitor_prompt();
    return problem;
}

/* Opening an IPC handle does this by itself. */
static const char *enable_peer_access(int device, int peer)
{
    _Static_assert(CUDA_MAX_DEVICES <= 64, "a word has a bit for each device");
    static _Atomic uint64_t enabled[CUDA_MAX_DEVICES];
    if (peer < 0 || peer == device || enabled[device] >> peer & 1)
        return NULL;
    const char *problem = cuda_enter(device);
    if (problem)
        return problem;
    cudaError_t error = cudaDeviceEnablePeerAccess(peer, 0);
    cudaGetLastError(); /* or the next launch would report it */
    cuda_leave();
    if (error != cudaSuccess && error != cudaErrorPeerAccessAlreadyEnabled)
        return cuda_problem(error);
    enabled[device] |= (uint64_t)1 << peer;
    return NULL;
}

const char *cuda_map(const tutti_handle_t *handle, void **address)
{
    int device = cuda_current_device();
    if (device < 0 || device >= CUDA_MAX_DEVICES)
        return "the thread has no current CUDA device";
    /* A process cannot open its own handles, and need not. */
    if (handle->owner == cuda_process_id()) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        *address = (void *)(uintptr_t)(handle->base + handle->offset);
        return enable_peer_access(device, cuda_device_of(*address));
    }
    pthread_mutex_lock(&lock);
    mapping_t *mapping = find_mapping(handle, device);
    const char *problem = mapping ? add_hold(mapping, handle->offset, address) : NULL;
    pthread_mutex_unlock(&lock);
    return mapping ? problem : add_mapping(handle, device, address);
}

void cuda_unmap(void *address)
{
    pthread_mutex_lock(&lock);
    hold_t *hold = find_hold(address); /* there is none on this process's own memory */
    if (hold && --hold->count == 0) {
        ASSERT(hold->mapping->holds > 0);
        hold->mapping->holds--;
        hash_table_remove(&holds, &hold->by_address);
        free(hold);
    }
    pthread_mutex_unlock(&lock);
}
