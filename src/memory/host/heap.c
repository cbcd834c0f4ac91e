#include "memory/host/heap.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "utils/hmac.h"
#include "utils/list.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum { FIRST_WINDOW_BITS = 26, WINDOWS = 20, BUCKETS = 64 };

#define HUGE_PAGE (2 * MIB)

/* Readers walk the buckets with no lock, so an entry is never freed: at id 0 it awaits reuse. */
typedef struct file {
    _Atomic uint64_t id;
    struct file *next;
    int fd;
    int attachments;
    char *_Atomic windows[WINDOWS];
} file_t;

typedef struct {
    list_t link;
    uint64_t offset;
    size_t bytes;
    char *address;
    const uint32_t *users; /* set once it has been freed, while peers may still use it */
    bool inherited;        /* from the parent of a fork, whose memory it remains */
} extent_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static file_t *_Atomic buckets[BUCKETS];
static file_t *_Atomic own;
static list_t extents = {&extents, &extents}; /* by offset */
static list_t inherited = {&inherited, &inherited};
static size_t retired_count;
static _Atomic bool has_preferences;

static uint64_t window_bytes(int window)
{
    return (uint64_t)1 << (FIRST_WINDOW_BITS + window);
}

static uint64_t window_start(int window)
{
    return window_bytes(window) - window_bytes(0);
}

static int window_of(uint64_t offset)
{
    return 63 - __builtin_clzll((offset >> FIRST_WINDOW_BITS) + 1);
}

static file_t *find_file(uint64_t id, uint64_t bucket_of)
{
    file_t *file = atomic_load_explicit(&buckets[bucket_of % BUCKETS], memory_order_acquire);
    while (file && atomic_load_explicit(&file->id, memory_order_acquire) != id)
        file = file->next;
    return file;
}

static file_t *add_file(uint64_t id, int fd)
{
    file_t *file = find_file(0, id);
    if (!file) {
        file = calloc(1, sizeof(*file));
        if (!file)
            return NULL;
        file->next = buckets[id % BUCKETS];
        buckets[id % BUCKETS] = file;
    }
    file->fd = fd;
    file->attachments = 1;
    file->id = id;
    return file;
}

/* A huge page can back a mapping only where the address and the offset are aligned alike. */
static char *map_aligned(int fd, uint64_t offset, size_t bytes)
{
    char *room = mmap(NULL, bytes + HUGE_PAGE, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t skip = -(uintptr_t)room % HUGE_PAGE;
    if (mmap(room + skip, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
             (off_t)offset) == MAP_FAILED) {
        munmap(room, bytes + HUGE_PAGE);
        return NULL;
    }
    if (skip)
        munmap(room, skip);
    munmap(room + skip + bytes, HUGE_PAGE - skip);
    madvise(room + skip, bytes, MADV_DONTDUMP); /* a core dump would fill in every hole */
    return room + skip;
}

static char *map_offset(file_t *file, uint64_t offset)
{
    int window = window_of(offset);
    if (!file->windows[window])
        file->windows[window] = map_aligned(file->fd, window_start(window), window_bytes(window));
    return file->windows[window] ? file->windows[window] + (offset - window_start(window)) : NULL;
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
    LIST_FOR_EACH (extent, &extents, extent_t, link) {
        list_remove(&extent->link);
        list_append(&inherited, &extent->link);
        extent->inherited = true;
    }
    retired_count = 0;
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
    int fd = memfd_create("tutti", MFD_CLOEXEC);
    if (fd < 0)
        return errno;
    own = add_file(id | (uint64_t)1 << 63, fd);
    if (!own)
        close(fd);
    return own ? 0 : ENOMEM;
}

int heap_identity(int *fd, uint64_t *id)
{
    lock_heap();
    int error = open_own();
    if (!error) {
        *fd = own->fd;
        *id = own->id;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

int heap_attach(uint64_t id, int fd)
{
    lock_heap();
    file_t *known = find_file(id, id);
    file_t *added = known ? NULL : add_file(id, fd);
    if (known)
        known->attachments++;
    if (!added)
        close(fd);
    pthread_mutex_unlock(&lock);
    return known || added ? 0 : ENOMEM;
}

int heap_descriptor(uint64_t id)
{
    const file_t *file = find_file(id, id);
    return file ? file->fd : -1;
}

void heap_detach(uint64_t id)
{
    lock_heap();
    file_t *file = find_file(id, id);
    if (file && --file->attachments == 0) {
        for (int window = 0; window < WINDOWS; window++) {
            if (file->windows[window])
                munmap(file->windows[window], window_bytes(window));
            file->windows[window] = NULL;
        }
        close(file->fd);
        file->id = 0;
    }
    pthread_mutex_unlock(&lock);
}

void heap_prefer_node(void *address, size_t bytes, int node)
{
    unsigned long nodes[16] = {0};
    if (node < 0 || node >= 64 * (int)COUNT_OF(nodes))
        return;
    nodes[node / 64] = 1UL << node % 64;
    has_preferences = true;
    syscall(SYS_mbind, address, bytes, MPOL_PREFERRED, nodes, 64 * COUNT_OF(nodes) + 1, 0);
}

static void discard(extent_t *extent)
{
    /* A preference belongs to the place in the file, and would pass to its next owner. */
    if (!extent->inherited && has_preferences)
        syscall(SYS_mbind, extent->address, extent->bytes, MPOL_DEFAULT, NULL, 0, 0);
    if (!extent->inherited)
        fallocate(own->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)extent->offset,
                  (off_t)extent->bytes);
    list_remove(&extent->link);
    free(extent);
}

static void discard_unused(void)
{
    if (retired_count == 0)
        return;
    LIST_FOR_EACH (extent, &extents, extent_t, link)
        if (extent->users && __atomic_load_n(extent->users, __ATOMIC_ACQUIRE) == 0) {
            discard(extent);
            retired_count--;
        }
}

/* The first offset from `offset` on at which `bytes` lie within one window. */
static uint64_t next_fit(uint64_t offset, size_t bytes)
{
    if (bytes >= HUGE_PAGE)
        offset = round_up(offset, HUGE_PAGE);
    while (window_of(offset) < WINDOWS && offset + bytes > window_start(window_of(offset) + 1))
        offset = window_start(window_of(offset) + 1);
    return offset;
}

static int place(extent_t *added)
{
    list_t *successor = &extents;
    uint64_t offset = next_fit(0, added->bytes);
    LIST_FOR_EACH (extent, &extents, extent_t, link) {
        if (offset + added->bytes <= extent->offset) {
            successor = &extent->link;
            break;
        }
        if (extent->offset + extent->bytes > offset)
            offset = next_fit(extent->offset + extent->bytes, added->bytes);
    }
    /* Growing a file past the limit on file sizes raises SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + added->bytes > limit.rlim_cur)
        return EFBIG;
    if (window_of(offset) >= WINDOWS || !(added->address = map_offset(own, offset)))
        return ENOMEM;
    added->offset = offset;
    list_append(successor, &added->link);
    return 0;
}

int heap_commit(void *address, size_t bytes)
{
    uint64_t id;
    uint64_t offset;
    if (!heap_locate(address, bytes, &id, &offset))
        return EINVAL;
    /* A signal can make the kernel undo the whole call, so a timer needs the steps to be short. */
    for (size_t done = 0; done < bytes;) {
        size_t step = min_size(bytes - done, 256 * KIB);
        if (fallocate(own->fd, 0, (off_t)(offset + done), (off_t)step) == 0)
            done += step;
        else if (errno != EINTR)
            return errno;
    }
    /* Where the kernel agrees, huge pages save the readers most of their TLB misses. */
    if (bytes >= HUGE_PAGE && offset % HUGE_PAGE == 0)
        madvise(address, bytes / HUGE_PAGE * HUGE_PAGE, MADV_COLLAPSE);
    return 0;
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
    extent_t *extent = calloc(1, sizeof(*extent));
    if (!extent)
        return ENOMEM;
    extent->bytes = round_up(max_size(bytes, 1), (size_t)sysconf(_SC_PAGESIZE));
    lock_heap();
    int error = open_own();
    if (!error) {
        discard_unused();
        error = place(extent);
    }
    char *address = extent->address;
    pthread_mutex_unlock(&lock);
    if (error)
        free(extent);
    else if ((error = heap_commit(address, committed)) != 0)
        heap_free(address, NULL);
    else
        *buffer = address;
    return error;
}

static extent_t *find_live(list_t *list, const void *buffer)
{
    LIST_FOR_EACH (extent, list, extent_t, link)
        if (extent->address == buffer && !extent->users)
            return extent;
    return NULL;
}

bool heap_free(void *buffer, const uint32_t *users)
{
    lock_heap();
    extent_t *extent = find_live(&extents, buffer);
    if (!extent)
        extent = find_live(&inherited, buffer);
    bool found = extent != NULL;
    if (found && users && !extent->inherited) {
        extent->users = users;
        retired_count++;
    } else if (found) {
        discard(extent);
    }
    discard_unused();
    pthread_mutex_unlock(&lock);
    return found;
}

bool heap_locate(const void *address, size_t bytes, uint64_t *id, uint64_t *offset)
{
    file_t *file = atomic_load_explicit(&own, memory_order_acquire);
    for (int window = 0; file && window < WINDOWS; window++) {
        char *base = atomic_load_explicit(&file->windows[window], memory_order_acquire);
        uint64_t distance = (uintptr_t)address - (uintptr_t)base;
        if (base && distance < window_bytes(window) && bytes <= window_bytes(window) - distance) {
            *id = atomic_load_explicit(&file->id, memory_order_relaxed);
            *offset = window_start(window) + distance;
            return true;
        }
    }
    return false;
}

void *heap_map(uint64_t id, uint64_t offset)
{
    file_t *file = find_file(id, id);
    int window = window_of(offset);
    if (!file || window >= WINDOWS)
        return NULL;
    char *base = atomic_load_explicit(&file->windows[window], memory_order_acquire);
    if (base)
        return base + (offset - window_start(window));
    lock_heap();
    char *address = map_offset(file, offset);
    pthread_mutex_unlock(&lock);
    return address;
}
