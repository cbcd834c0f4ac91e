/* Allocations, and CUDA IPC. Each is a mapping of its own, which ends just before a page that
 * nobody may touch. One from cudaMalloc is a memory file, which a peer opens through /proc. */
#include <fcntl.h>
#include <sched.h>
#include <search.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

enum { ALIGNMENT = 256 };
/* Only this much of a larger allocation is filled with junk; the rest costs nothing until used. */
#define MAX_JUNK_BYTES (16 * MIB)

typedef enum { SHAREABLE, STREAM_ORDERED, OF_A_PEER, HOST } kind_t;

typedef struct {
    char *base;
    size_t bytes;
    kind_t kind;
    int device, file;
    uint64_t id;
    entry_t entry; /* unless it is on the host */
} allocation_t;

typedef struct {
    pid_t owner;
    int file, device;
    ino_t inode;
    size_t bytes;
    entry_t entry;
} handle_t;

_Static_assert(sizeof(handle_t) <= sizeof(cudaIpcMemHandle_t), "a handle fits into CUDA's");

static void *allocations; /* a search tree */

__attribute__((constructor)) static void allow_many_files(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

/* ---- Finding allocations ---- */

static int compare(const void *first, const void *second)
{
    const allocation_t *a = first;
    const allocation_t *b = second;
    return ((uintptr_t)a->base >= (uintptr_t)b->base + b->bytes) -
           ((uintptr_t)b->base >= (uintptr_t)a->base + a->bytes);
}

static allocation_t *find(const void *address)
{
    allocation_t **found =
        tfind(&(allocation_t){.base = (char *)address, .bytes = 1}, &allocations, compare);
    return found ? *found : NULL;
}

/* NULL unless it begins there and is of that kind. */
static allocation_t *find_exactly(const void *base, kind_t kind)
{
    allocation_t *allocation = find(base);
    return allocation && allocation->base == base && allocation->kind == kind ? allocation : NULL;
}

residence_t residence_of(const void *address, size_t bytes)
{
    const allocation_t *allocation = find(address);
    if (!allocation)
        return PAGEABLE;
    if (bytes > (size_t)(allocation->base + allocation->bytes - (const char *)address))
        return PAST_THE_END;
    return allocation->kind == HOST ? PINNED : ON_DEVICE;
}

static void describe(const allocation_t *allocation, CUpointer_attribute name, void *value)
{
    bool known = allocation->base != NULL;
    unsigned type = allocation->kind == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    switch (name) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = known ? type : 0;
        return;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = known ? allocation->device : CU_DEVICE_INVALID;
        return;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *(int *)value = known && allocation->kind == SHAREABLE;
        return;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)value = NULL;
        if (known)
            cuDevicePrimaryCtxRetain(value, allocation->device);
        return;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *(unsigned *)value = false;
        return;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        *(uint64_t *)value = allocation->id;
        return;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(uint64_t *)value = (uintptr_t)allocation->base;
        return;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)value = allocation->bytes;
        return;
    default:
        fatal("the pointer attribute %d is not modelled", name);
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values,
                                CUdeviceptr address)
{
    if (!is_initialised())
        return CUDA_ERROR_NOT_INITIALIZED;
    HOLD_LOCK();
    const allocation_t *found = find((void *)address); /* NOLINT(performance-no-int-to-ptr) */
    for (unsigned i = 0; i < count; i++)
        describe(found ? found : &(allocation_t){0}, names[i], values[i]);
    return CUDA_SUCCESS;
}

/* ---- Mapping ---- */

static size_t page_bytes(void)
{
    return (size_t)getpagesize();
}

static size_t mapped_bytes(size_t bytes)
{
    return round_up(bytes, page_bytes());
}

/* Gives the allocation its address and its id. A `file` of -1 stands for private memory. */
static allocation_t *map(allocation_t wanted, int file)
{
    static uint64_t last_id;
    size_t length = mapped_bytes(wanted.bytes);
    int flags = MAP_NORESERVE | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    char *start = mmap(NULL, length + page_bytes(), PROT_READ | PROT_WRITE, flags, file, 0);
    if (start == MAP_FAILED || mprotect(start + length, page_bytes(), PROT_NONE) != 0)
        fatal("the host cannot map %zu bytes", length);
    if (wanted.kind != OF_A_PEER) {
        madvise(start, min_size(length, MAX_JUNK_BYTES), MADV_POPULATE_WRITE);
        memset(start, JUNK, min_size(length, MAX_JUNK_BYTES));
    }
    if (wanted.kind != HOST)
        reserve_for_device(start, length);
    allocation_t *allocation = must_allocate(sizeof(*allocation));
    *allocation = wanted;
    allocation->base = start + length - round_up(wanted.bytes, ALIGNMENT);
    HOLD_LOCK();
    allocation->id = ++last_id;
    if (!tsearch(allocation, &allocations, compare))
        fatal("the host is out of memory");
    return allocation;
}

static void unmap(allocation_t *allocation)
{
    tdelete(allocation, &allocations, compare);
    munmap(allocation->base - (uintptr_t)allocation->base % page_bytes(),
           mapped_bytes(allocation->bytes) + page_bytes());
    if (allocation->kind == SHAREABLE)
        close(allocation->file);
    if (allocation->kind != HOST)
        ledger_release(allocation->entry);
    free(allocation);
}

static cudaError_t allocate(kind_t kind, size_t bytes, void **address)
{
    allocation_t wanted = {.bytes = bytes, .kind = kind, .device = enter_runtime(), .file = -1};
    *address = NULL;
    if (bytes == 0)
        return cudaSuccess;
    if (kind == HOST ? bytes > DEVICE_BYTES : !ledger_add(wanted.device, bytes, &wanted.entry))
        return fail(cudaErrorMemoryAllocation);
    if (kind == SHAREABLE) {
        wanted.file = memfd_create("device", MFD_CLOEXEC);
        if (wanted.file < 0 || ftruncate(wanted.file, (off_t)mapped_bytes(bytes)) != 0)
            fatal("the host has no more memory files");
    }
    *address = map(wanted, wanted.file)->base;
    return cudaSuccess;
}

static _Atomic int waiting_releases;

/* Waits for the device first. */
static cudaError_t release(void *address, kind_t kind)
{
    int device = enter_runtime();
    TRY(capture_check_unsafe_call());
    if (!address)
        return cudaSuccess;
    const allocation_t *found = find_exactly(address, kind);
    if (!found)
        return fail(cudaErrorInvalidValue);
    uint64_t id = found->id;
    waiting_releases++;
    await_device(kind == SHAREABLE ? found->device : device);
    waiting_releases--;
    allocation_t *allocation = find_exactly(address, kind);
    if (!allocation || allocation->id != id)
        fatal("two threads free %p", address);
    unmap(allocation);
    return cudaSuccess;
}

static cudaError_t check_unsafe_call(void)
{
    HOLD_LOCK();
    return capture_check_unsafe_call();
}

/* ---- Allocating and freeing ---- */

cudaError_t cudaMalloc(void **address, size_t bytes)
{
    TRY(check_unsafe_call());
    return allocate(SHAREABLE, bytes, address);
}

cudaError_t cudaFree(void *address)
{
    HOLD_LOCK();
    allocation_t *allocation = find_exactly(address, STREAM_ORDERED);
    if (!allocation)
        return release(address, SHAREABLE);
    TRY(capture_check_unsafe_call());
    unmap(allocation); /* for these CUDA does not wait */
    return cudaSuccess;
}

/* The driver needs a lock for this that another thread's cudaFree holds while it waits. */
cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags)
{
    (void)flags;
    TRY(check_unsafe_call());
    while (waiting_releases > 0)
        sched_yield();
    return allocate(HOST, bytes, address);
}

cudaError_t cudaMallocHost(void **address, size_t bytes)
{
    return cudaHostAlloc(address, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *address)
{
    HOLD_LOCK();
    return release(address, HOST);
}

cudaError_t cudaMallocAsync(void **address, size_t bytes, cudaStream_t stream)
{
    enum cudaStreamCaptureStatus status;
    TRY(cudaStreamIsCapturing(stream, &status));
    if (status == cudaStreamCaptureStatusNone)
        TRY(check_unsafe_call());
    return allocate(STREAM_ORDERED, bytes, address);
}

static void run_free(void *address)
{
    HOLD_LOCK();
    allocation_t *allocation = find(*(void **)address);
    if (!allocation)
        fatal("%p is freed twice", *(void **)address);
    unmap(allocation);
}

/* Memory that a graph frees is needed again by its next replay, so it goes with the graph. */
cudaError_t cudaFreeAsync(void *address, cudaStream_t handle)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    if (!stream->capture)
        TRY(capture_check_unsafe_call());
    if (!find_exactly(address, STREAM_ORDERED) && !find_exactly(address, SHAREABLE))
        return address ? fail(cudaErrorInvalidValue) : cudaSuccess;
    operation_t *operation = operation_new(run_free, &address, sizeof(address));
    if (!stream->capture)
        return stream_submit(stream, operation);
    stream->capture->has_memory_nodes = true;
    list_append(&stream->capture->destructors, &operation->link);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = ledger_free_bytes(enter_runtime());
    *total_bytes = DEVICE_BYTES;
    return cudaSuccess;
}

/* ---- Between processes ---- */

/* The handle is that of the whole allocation, wherever in it the address is. */
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *key, void *address)
{
    HOLD_LOCK();
    enter_runtime();
    const allocation_t *found = find(address);
    struct stat file;
    if (!found || found->kind != SHAREABLE || fstat(found->file, &file) != 0)
        return fail(cudaErrorInvalidValue);
    handle_t handle = {getpid(),    found->file,  found->device,
                       file.st_ino, found->bytes, found->entry};
    memset(key, 0, sizeof(*key));
    memcpy(key, &handle, sizeof(handle));
    return cudaSuccess;
}

/* Returns -1 if the owner has freed the memory, or has ended. */
static int open_file_of(const handle_t *handle)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", handle->owner, handle->file);
    if (stat(path, &status) != 0 || status.st_ino != handle->inode)
        return -1;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0 ||
        (fstat(file, &status) == 0 && status.st_ino == handle->inode && ledger_hold(handle->entry)))
        return file;
    close(file);
    return -1;
}

cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t key, unsigned flags)
{
    handle_t handle;
    memcpy(&handle, &key, sizeof(handle));
    int device = enter_runtime();
    int reaches = true;
    TRY(check_unsafe_call());
    if (handle.device != device)
        TRY(cudaDeviceCanAccessPeer(&reaches, device, handle.device));
    if (!reaches)
        return fail(cudaErrorPeerAccessUnsupported);
    if (handle.owner == getpid())
        return fail(cudaErrorDeviceUninitialized);
    int file = flags == cudaIpcMemLazyEnablePeerAccess ? open_file_of(&handle) : -1;
    if (file < 0)
        return fail(cudaErrorInvalidValue);
    allocation_t wanted = {
        .bytes = handle.bytes, .kind = OF_A_PEER, .device = handle.device, .entry = handle.entry};
    bool is_bad = handle.device != device && getenv("STAND_IN_BAD_PEERS");
    *address = map(wanted, is_bad ? -1 : file)->base;
    close(file);
    return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *address)
{
    HOLD_LOCK();
    return release(address, OF_A_PEER);
}
