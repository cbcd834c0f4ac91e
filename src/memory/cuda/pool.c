#include "memory/cuda/pool.h"

#include <pthread.h>
#include <stdlib.h>

#include "memory/cuda/janitor.h"
#include "memory/cuda/memory.h"
#include "utils/assertion.h"
#include "utils/hash_table.h"

/* Allocating takes a millisecond however little it is, so small blocks are cut from slabs, which
 * are never freed. A large block is an allocation of its own. */
#define SLAB_BYTES (2 * MIB)
#define MIN_BYTES (4 * KIB)
/* Longer than a step of training, so that a block which each step needs stays. */
#define MAX_IDLE_SECONDS 5.0

/* So many blocks that the device still uses are looked at before more memory is allocated. */
enum { DRAINING_POLLS = 8 };

/* The blocks of one size on one device that have no reference. */
typedef struct bin {
    hash_link_t by_key;
    struct bin *next_large;
    list_t kept;     /* parts of a slab or a reserve, most recently used last */
    list_t idle;     /* allocations, most recently used first */
    list_t draining; /* the device may still use these; they are polled in turn */
} bin_t;

/* What is left of a device's reserve. The blocks that are cut from it are never freed either. */
typedef struct {
    char *next;
    size_t bytes;
} reserve_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static hash_table_t bins;
static bin_t *large_bins;
static reserve_t reserves[CUDA_MAX_DEVICES - POOL_PINNED];
static const _Atomic uint32_t never_idle;

/* Steps of a quarter, so that sizes which creep upward leave a bounded amount behind. */
static size_t size_class(size_t bytes)
{
    size_t power = MIN_BYTES;
    while (power < bytes)
        power *= 2;
    return power < 64 * MIB ? power : round_up(bytes, power / 8);
}

static bool is_idle(const block_t *block)
{
    return !block->idle || atomic_load_explicit(block->idle, memory_order_acquire);
}

/* ---- Bins, with the lock ---- */

/* NULL for lack of memory. */
static bin_t *bin_for(int device, size_t bytes)
{
    _Static_assert(CUDA_MAX_DEVICES < MIN_BYTES, "the device fits below the size in a key");
    uint64_t key = hash_mix(0, bytes + (uint64_t)(device - POOL_PINNED));
    hash_link_t *link = hash_table_find(&bins, key);
    if (link)
        return CONTAINER_OF(link, bin_t, by_key);
    bin_t *bin = calloc(1, sizeof(*bin));
    if (!bin)
        return NULL;
    list_init(&bin->kept);
    list_init(&bin->idle);
    list_init(&bin->draining);
    hash_table_add(&bins, &bin->by_key, key);
    if (bytes >= SLAB_BYTES) {
        bin->next_large = large_bins;
        large_bins = bin;
    }
    return bin;
}

static void shelve(block_t *block)
{
    ASSERT(block->references == 0);
    if (!is_idle(block)) {
        list_append(&block->bin->draining, &block->link);
        return;
    }
    block->idle = NULL;
    block->given_at = block->is_allocation ? clock_seconds() : 0;
    list_append(block->is_allocation ? block->bin->idle.next : &block->bin->kept, &block->link);
}

static block_t *take_idle(bin_t *bin)
{
    for (int polls = 0; list_empty(&bin->kept) && list_empty(&bin->idle); polls++) {
        if (polls == DRAINING_POLLS || list_empty(&bin->draining))
            return NULL;
        block_t *oldest = LIST_FIRST(&bin->draining, block_t, link);
        list_remove(&oldest->link);
        shelve(oldest);
    }
    block_t *block = list_empty(&bin->kept) ? LIST_FIRST(&bin->idle, block_t, link)
                                            : CONTAINER_OF(bin->kept.previous, block_t, link);
    list_remove(&block->link);
    block->references = 1;
    return block;
}

static block_t *take_reserved(bin_t *bin, int device, size_t bytes)
{
    reserve_t *reserve = &reserves[device - POOL_PINNED];
    block_t *block = reserve->bytes >= bytes ? malloc(sizeof(*block)) : NULL;
    if (!block)
        return NULL;
    *block = (block_t){
        .base = reserve->next, .bytes = bytes, .device = device, .references = 1, .bin = bin};
    *reserve = (reserve_t){reserve->next + bytes, reserve->bytes - bytes};
    return block;
}

/* ---- The janitor's part ---- */

/* Returns whether there are large blocks without a reference. */
static bool collect_drained(void)
{
    bool has_blocks = false;
    pthread_mutex_lock(&lock);
    for (bin_t *bin = large_bins; bin; bin = bin->next_large) {
        LIST_FOR_EACH (block, &bin->draining, block_t, link)
            if (is_idle(block)) {
                list_remove(&block->link);
                shelve(block);
            }
        has_blocks |= !list_empty(&bin->idle) || !list_empty(&bin->draining);
    }
    pthread_mutex_unlock(&lock);
    return has_blocks;
}

/* A large block that has been idle for too long, or NULL. */
static block_t *find_surplus(bool takes_it)
{
    bool keeps_none = janitor_is_hurried() || janitor_outlives_jobs();
    double latest = clock_seconds() - (keeps_none ? 0 : MAX_IDLE_SECONDS);
    block_t *found = NULL;
    pthread_mutex_lock(&lock);
    for (bin_t *bin = large_bins; bin && !found; bin = bin->next_large) {
        if (list_empty(&bin->idle))
            continue;
        block_t *oldest = CONTAINER_OF(bin->idle.previous, block_t, link);
        found = oldest->given_at <= latest ? oldest : NULL;
    }
    if (found && takes_it)
        list_remove(&found->link);
    pthread_mutex_unlock(&lock);
    return found;
}

/* A block stays in its bin, where a call may take it, until the janitor may free it. */
static bool free_surplus(void)
{
    bool has_blocks = collect_drained();
    while (find_surplus(false) && janitor_may_wait_for_device()) {
        block_t *block = find_surplus(true);
        if (!block)
            break;
        cuda_free(block->base);
        pool_give(block->device_copy);
        free(block);
    }
    return has_blocks;
}

/* ---- Taking and giving ---- */

static const char *allocate(int device, size_t bytes, void **base)
{
    return device == POOL_PINNED ? cuda_malloc_pinned(bytes, base) : cuda_malloc(bytes, base);
}

/* The caller gets the first block, and the bin the others. */
static const char *add_blocks(bin_t *bin, int device, size_t bytes, block_t **first)
{
    size_t count = max_size(SLAB_BYTES / bytes, 1);
    block_t *blocks = calloc(count, sizeof(*blocks));
    if (!blocks)
        return "out of memory";
    void *base = NULL;
    const char *problem = allocate(device, count * bytes, &base);
    if (problem) {
        free(blocks);
        return problem;
    }
    for (size_t i = 0; i < count; i++)
        blocks[i] = (block_t){
            .base = (char *)base + i * bytes, .bytes = bytes, .device = device, .bin = bin};
    pthread_mutex_lock(&lock);
    for (size_t i = 1; i < count; i++)
        shelve(&blocks[i]);
    pthread_mutex_unlock(&lock);
    blocks->references = 1;
    blocks->is_allocation = count == 1;
    *first = blocks;
    return NULL;
}

const char *pool_take(int device, size_t bytes, pool_source_t source, block_t **block)
{
    size_t size = size_class(bytes);
    pthread_mutex_lock(&lock);
    bin_t *bin = bin_for(device, size);
    *block = bin ? take_idle(bin) : NULL;
    if (bin && !*block && source == POOL_RESERVE_FIRST)
        *block = take_reserved(bin, device, size);
    pthread_mutex_unlock(&lock);
    if (!bin)
        return "out of memory";
    return *block ? NULL : add_blocks(bin, device, size, block);
}

/* Twice as much is allocated, or what one call cuts off would make the next allocate again. */
const char *pool_reserve(int device, size_t bytes)
{
    reserve_t *reserve = &reserves[device - POOL_PINNED];
    pthread_mutex_lock(&lock);
    bool has_enough = reserve->bytes >= bytes;
    pthread_mutex_unlock(&lock);
    if (has_enough)
        return NULL;
    size_t size = 2 * size_class(bytes);
    void *base = NULL;
    const char *problem = allocate(device, size, &base);
    if (problem)
        return problem;
    pthread_mutex_lock(&lock);
    *reserve = (reserve_t){base, size};
    pthread_mutex_unlock(&lock);
    return NULL;
}

const char *pool_add_device_copy(block_t *block, int device, pool_source_t source)
{
    if (block->device_copy && block->device_copy->device == device)
        return NULL;
    pool_give(block->device_copy);
    return pool_take(device, block->bytes, source, &block->device_copy);
}

block_t *pool_retain(block_t *block)
{
    ASSERT(block->references > 0);
    block->references++;
    return block;
}

void pool_give(block_t *block)
{
    static duty_t duty = {.patrol = free_surplus};
    ASSERT(!block || block->references > 0);
    if (!block || --block->references > 0 || block->idle == &never_idle)
        return;
    bool can_be_freed = block->is_allocation;
    pthread_mutex_lock(&lock);
    shelve(block);
    pthread_mutex_unlock(&lock);
    if (can_be_freed)
        janitor_assign(&duty);
}

void pool_retire(block_t *block)
{
    if (block)
        block->idle = &never_idle;
}
