/* The memory table, and the register of what it has handed out. */
#include "memory/cuda/memory.h"

#include <pthread.h>
#include <stdlib.h>

#include "memory/cuda/pool.h"
#include "utils/assertion.h"
#include "utils/hash_table.h"

typedef struct {
    hash_link_t link;
    uint64_t allocation; /* the id of device memory */
    block_t *block;      /* or the pool's block */
} entry_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static hash_table_t entries;

/* The key is a bijection of the address, so no two buffers share one. */
static uint64_t key_of(uint64_t address)
{
    return hash_mix(0, address);
}

static void add_entry(entry_t *entry, const void *buffer)
{
    pthread_mutex_lock(&lock);
    hash_table_add(&entries, &entry->link, key_of((uintptr_t)buffer));
    pthread_mutex_unlock(&lock);
}

/* NULL if the buffer is not from the table. */
static entry_t *remove_entry(const void *buffer)
{
    pthread_mutex_lock(&lock);
    hash_link_t *link = hash_table_find(&entries, key_of((uintptr_t)buffer));
    if (link)
        hash_table_remove(&entries, link);
    pthread_mutex_unlock(&lock);
    return link ? CONTAINER_OF(link, entry_t, link) : NULL;
}

/* CUDA never uses an id again, so a thread's earlier answers stay right and spare it the lock. */
bool cuda_is_from_tutti_alloc(const cuda_allocation_t *allocation)
{
    static _Thread_local struct {
        uint64_t id;
        bool is_known, is_ours;
    } answers[16];
    if (allocation->device < 0)
        return false;
    __typeof__(answers[0]) *answer = &answers[allocation->id % COUNT_OF(answers)];
    if (!answer->is_known || answer->id != allocation->id) {
        pthread_mutex_lock(&lock);
        hash_link_t *link = hash_table_find(&entries, key_of(allocation->base));
        answer->is_ours = link && CONTAINER_OF(link, entry_t, link)->allocation == allocation->id;
        pthread_mutex_unlock(&lock);
        answer->id = allocation->id;
        answer->is_known = true;
    }
    return answer->is_ours;
}

static const char *allocate(size_t bytes, void **buffer)
{
    entry_t *entry = calloc(1, sizeof(*entry));
    if (!entry)
        return "out of memory";
    const char *problem = cuda_malloc(max_size(bytes, 1), buffer);
    if (problem) {
        free(entry);
        return problem;
    }
    entry->allocation = cuda_allocation_of(*buffer).id;
    add_entry(entry, *buffer);
    return NULL;
}

static bool release(void *buffer, const uint32_t *users)
{
    (void)users; /* CUDA itself keeps the memory for as long as a peer maps it */
    entry_t *entry = remove_entry(buffer);
    if (!entry)
        return false;
    ASSERT(!entry->block);
    cuda_free(buffer);
    free(entry);
    return true;
}

static const char *allocate_pooled(int device, size_t bytes, void **buffer)
{
    entry_t *entry = calloc(1, sizeof(*entry));
    if (!entry)
        return "out of memory";
    const char *problem = pool_take(device, bytes, POOL_RESERVE_FIRST, &entry->block);
    if (problem) {
        free(entry);
        return problem;
    }
    *buffer = entry->block->base;
    add_entry(entry, *buffer);
    return NULL;
}

static const char *allocate_pinned(size_t bytes, void **buffer)
{
    return allocate_pooled(POOL_PINNED, bytes, buffer);
}

static const char *allocate_scratch(size_t bytes, void **buffer)
{
    int device = cuda_current_device();
    return device < 0 ? "no device is current" : allocate_pooled(device, bytes, buffer);
}

static void release_pooled(void *buffer)
{
    if (!buffer)
        return;
    entry_t *entry = remove_entry(buffer);
    ASSERT(entry && entry->block);
    pool_give(entry->block);
    free(entry);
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
    .detect = cuda_detect,
    .allocate = allocate,
    .release = release,
    .share = cuda_share,
    .map = cuda_map,
    .unmap = cuda_unmap,
    .use_device = use_device,
    .probe = cuda_probe,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pooled,
    .allocate_scratch = allocate_scratch,
    .release_scratch = release_pooled,
    .allocate_plain = cuda_malloc,
    .release_plain = cuda_free,
    .note_busy = cuda_note_busy,
    .is_busy = cuda_is_busy,
};
