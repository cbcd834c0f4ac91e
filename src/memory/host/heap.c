#include "memory/host/heap.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "memory/host/ranges.h"
#include "memory/host/windows.h"
#include "utils/assertion.h"
#include "utils/hash_table.h"
#include "utils/hmac.h"
#include "utils/shared_file.h"
#include "utils/shortage.h"
#include "utils/standard_streams.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum { BUCKETS = 256 };

/* Each allocation and free looks at the latest so many retired blocks, whose users are about to let
 * go as a rule, and at older ones in turn until it has found so many that are still in use. */
enum { RECENT_RETIRED = 8, OLDER_POLLS = 4 };

/* Readers walk the buckets with no lock, so an entry is never freed: at id 0 it awaits reuse. */
typedef struct file {
    _Atomic uint64_t id;
    struct file *next;
    int attachments;
    windows_t windows;
    /* The rest is for a file that this process allocates from. */
    ranges_t *ranges[WINDOWS];
    struct retired {
        list_t blocks;
        size_t count;
    } recent, older;
} file_t;

/* An allocation. It is live, or else retired: freed by its owner while peers may still use it. */
typedef struct block {
    hash_link_t by_address; /* while it is live */
    list_t link;            /* while it is retired */
    file_t *file; /* not `own` if it was inherited by a fork, and so remains the parent's memory */
    range_t *range;
    char *address;
    bool is_unwritten; /* its caller never got it */
    const uint32_t *users;
    struct block *follower; /* a chain of freed blocks that are discarded after this one */
} block_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static file_t *_Atomic buckets[BUCKETS];
static file_t *_Atomic own;
static hash_table_t live_blocks;
static _Atomic bool has_preferences;

/* ---- Files ---- */

static file_t *find_file(uint64_t id, uint64_t bucket_of)
{
    file_t *file = atomic_load_explicit(&buckets[bucket_of % BUCKETS], memory_order_acquire);
    while (file && atomic_load_explicit(&file->id, memory_order_acquire) != id)
        file = file->next;
    return file;
}

/* An entry that `id` can take, or NULL for lack of memory. */
static file_t *vacant_file(uint64_t id)
{
    file_t *file = find_file(0, id);
    if (file)
        return file;
    file = calloc(1, sizeof(*file));
    if (file) {
        file->next = buckets[id % BUCKETS];
        buckets[id % BUCKETS] = file;
    }
    return file;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

/* The child keeps its view of the parent's buffers, and starts a heap of its own if it needs one.
 */
static void after_fork_in_child(void)
{
    own = NULL;
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static void lock_heap(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
}

static int open_own(void)
{
    if (own)
        return 0;
    uint64_t id;
    if (!random_bytes(&id, sizeof(id)))
        return errno;
    id |= (uint64_t)1 << 63;
    file_t *file = vacant_file(id);
    if (!file)
        return ENOMEM;
    hold_standard_streams();
    int fd = memfd_create("tutti", MFD_CLOEXEC);
    if (fd < 0)
        return errno;
    windows_open_own(&file->windows, fd);
    file->attachments = 1;
    file->id = id;
    list_init(&file->recent.blocks);
    list_init(&file->older.blocks);
    own = file;
    return 0;
}

int heap_identity(int *fd, uint64_t *id)
{
    lock_heap();
    int error = open_own();
    if (!error) {
        *fd = own->windows.fd;
        *id = own->id;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

static int add_peer(uint64_t id, int fd)
{
    file_t *file = vacant_file(id);
    int error = file ? windows_open_peer(&file->windows, fd) : ENOMEM;
    if (error)
        return error;
    file->attachments = 1;
    file->id = id;
    return 0;
}

int heap_attach(uint64_t id, int fd)
{
    lock_heap();
    file_t *known = find_file(id, id);
    if (known)
        known->attachments++;
    int error = known ? 0 : add_peer(id, fd);
    pthread_mutex_unlock(&lock);
    return error;
}

void heap_retain(uint64_t id)
{
    lock_heap();
    file_t *file = find_file(id, id);
    ASSERT(file);
    file->attachments++;
    pthread_mutex_unlock(&lock);
}

void heap_detach(uint64_t id)
{
    lock_heap();
    file_t *file = find_file(id, id);
    if (file && --file->attachments == 0) {
        windows_close(&file->windows);
        file->id = 0;
    }
    pthread_mutex_unlock(&lock);
}

/* ---- Committing ---- */

void heap_prefer_node(void *address, size_t bytes, int node)
{
    unsigned long nodes[16] = {0};
    if (node < 0 || node >= 64 * (int)COUNT_OF(nodes))
        return;
    nodes[node / 64] = 1UL << node % 64;
    if (syscall(SYS_mbind, address, bytes, MPOL_PREFERRED, nodes, 64 * COUNT_OF(nodes) + 1, 0) == 0)
        has_preferences = true;
}

int heap_commit(void *address, size_t bytes)
{
    uint64_t id;
    uint64_t offset;
    if (!heap_locate(address, bytes, &id, &offset))
        return EINVAL;
    int error = shared_file_commit(own->windows.fd, offset, bytes);
    /* Where the kernel agrees, huge pages save the readers most of their TLB misses. */
    if (!error && bytes >= HUGE_PAGE && offset % HUGE_PAGE == 0)
        (void)madvise(address, bytes / HUGE_PAGE * HUGE_PAGE, MADV_COLLAPSE);
    return error;
}

/* ---- Freeing ---- */

/* The key is a bijection of the address, so no two blocks share one. */
static uint64_t key_of(const void *address)
{
    return hash_mix(0, (uintptr_t)address);
}

static block_t *find_live(const void *address)
{
    hash_link_t *link = hash_table_find(&live_blocks, key_of(address));
    block_t *block = link ? CONTAINER_OF(link, block_t, by_address) : NULL;
    ASSERT(!block || block->address == address);
    return block;
}

static void discard_one(block_t *block)
{
    ASSERT(block->file == own);
    range_t *range = block->range;
    /* A preference belongs to the place in the file, and could slow its next owner down. */
    if (has_preferences)
        (void)syscall(SYS_mbind, block->address, range->bytes, MPOL_DEFAULT, NULL, 0, 0);
    /* Its next owner relies on zeros, so a range that cannot be erased is never used again. */
    if (shared_file_erase(own->windows.fd, range->offset, range->bytes,
                          block->is_unwritten ? 0 : range->bytes) == 0)
        ranges_give_back(own->ranges[window_of(range->offset)], range);
    free(block);
}

static void discard(block_t *block)
{
    for (block_t *follower; block; block = follower) {
        follower = block->follower;
        discard_one(block);
    }
}

static void push_retired(struct retired *retired, block_t *block)
{
    list_append(&retired->blocks, &block->link);
    retired->count++;
}

static block_t *pop_retired(struct retired *retired)
{
    ASSERT(retired->count > 0);
    block_t *block = LIST_FIRST(&retired->blocks, block_t, link);
    list_remove(&block->link);
    retired->count--;
    return block;
}

/* A block is discarded only once, so those that this finds unused add a constant to each free. */
static void poll_retired(struct retired *retired, size_t max_in_use)
{
    for (size_t left = retired->count; left > 0 && max_in_use > 0; left--) {
        block_t *block = pop_retired(retired);
        if (__atomic_load_n(block->users, __ATOMIC_ACQUIRE) == 0) {
            discard(block);
        } else {
            push_retired(retired, block);
            max_in_use--;
        }
    }
}

static void discard_unused(size_t older_polls)
{
    poll_retired(&own->recent, SIZE_MAX);
    if (own->recent.count > RECENT_RETIRED)
        push_retired(&own->older, pop_retired(&own->recent));
    poll_retired(&own->older, older_polls);
}

static void follow(block_t *block, block_t *leader)
{
    ASSERT(leader && !block->follower);
    block->follower = leader->follower;
    leader->follower = block;
}

static void free_block(block_t *block, const uint32_t *users)
{
    hash_table_remove(&live_blocks, &block->by_address);
    if (block->file != own) {
        free(block);
        return;
    }
    block->users = users;
    if (!users)
        discard(block);
    else if ((uintptr_t)users - (uintptr_t)block->address < block->range->bytes)
        push_retired(&own->recent, block);
    else
        follow(block, find_live(users));
    discard_unused(OLDER_POLLS);
}

bool heap_free(void *buffer, const uint32_t *users)
{
    lock_heap();
    block_t *block = find_live(buffer);
    bool is_live = block != NULL;
    if (is_live)
        free_block(block, users);
    pthread_mutex_unlock(&lock);
    return is_live;
}

/* ---- Allocating ---- */

/* From the lowest window that has room. */
static int take_range(size_t bytes, range_t **range)
{
    for (int window = 0; window < WINDOWS; window++) {
        if (bytes > window_bytes(window))
            continue;
        if (!own->ranges[window])
            own->ranges[window] = ranges_create(window_bytes(window), window_bytes(window));
        int error = own->ranges[window] ? ranges_take(own->ranges[window], bytes, range) : ENOMEM;
        if (error != ENOSPC)
            return error;
    }
    return ENOMEM;
}

static int map_range(const range_t *range, char **address)
{
    /* Growing a file past the limit on file sizes raises SIGXFSZ. */
    if (range->offset + range->bytes > soft_limit(RLIMIT_FSIZE))
        return EFBIG;
    *address = windows_map(&own->windows, range->offset);
    return *address ? 0 : ENOMEM;
}

static int place(block_t *block, size_t bytes)
{
    int error = take_range(bytes, &block->range);
    if (error)
        return error;
    error = map_range(block->range, &block->address);
    if (error) {
        ranges_give_back(own->ranges[window_of(block->range->offset)], block->range);
        return error;
    }
    block->file = own;
    hash_table_add(&live_blocks, &block->by_address, key_of(block->address));
    return 0;
}

static int add_block(block_t *block, size_t bytes)
{
    int error = open_own();
    if (error)
        return error;
    discard_unused(OLDER_POLLS);
    error = place(block, bytes);
    if (!error || own->older.count == 0)
        return error;
    discard_unused(SIZE_MAX);
    return place(block, bytes);
}

/* The kernel would try a larger request page by page, until it had to kill a process. */
static bool could_fit(size_t bytes)
{
    struct sysinfo machine;
    return sysinfo(&machine) != 0 ||
           bytes / machine.mem_unit < machine.totalram + machine.totalswap;
}

int heap_allocate(size_t bytes, size_t committed, void **buffer)
{
    if (bytes > window_bytes(WINDOWS - 1) || !could_fit(committed))
        return ENOMEM;
    block_t *block = calloc(1, sizeof(*block));
    if (!block)
        return ENOMEM;
    lock_heap();
    int error = add_block(block, round_up(max_size(bytes, 1), (size_t)sysconf(_SC_PAGESIZE)));
    char *address = block->address;
    pthread_mutex_unlock(&lock);
    if (error) {
        free(block);
        return error;
    }
    error = heap_commit(address, committed);
    block->is_unwritten = error != 0;
    if (error)
        heap_free(address, NULL);
    else
        *buffer = address;
    return error;
}

/* ---- Addresses and offsets ---- */

/* The largest window comes first, since callers' buffers are mostly larger than Tutti's own. */
bool heap_locate(const void *address, size_t bytes, uint64_t *id, uint64_t *offset)
{
    file_t *file = atomic_load_explicit(&own, memory_order_acquire);
    uint32_t left = file ? atomic_load_explicit(&file->windows.mapped, memory_order_acquire) : 0;
    while (left) {
        int window = 31 - __builtin_clz(left);
        char *base = atomic_load_explicit(&file->windows.bases[window], memory_order_relaxed);
        uint64_t distance = (uintptr_t)address - (uintptr_t)base;
        if (distance < window_bytes(window)) {
            if (bytes > window_bytes(window) - distance)
                return false;
            *id = atomic_load_explicit(&file->id, memory_order_relaxed);
            *offset = window_bytes(window) + distance;
            return true;
        }
        left ^= 1U << window;
    }
    return false;
}

void *heap_map(uint64_t id, uint64_t offset)
{
    file_t *file = find_file(id, id);
    unsigned window = window_of(offset);
    if (!id || !file || window >= WINDOWS)
        return NULL;
    char *base = atomic_load_explicit(&file->windows.bases[window], memory_order_acquire);
    if (base)
        return base + (offset - window_bytes((int)window));
    lock_heap();
    char *address = windows_map(&file->windows, offset);
    pthread_mutex_unlock(&lock);
    return address;
}
