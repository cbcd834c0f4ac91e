#include "memory/host/windows.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "memory/host/ranges.h"
#include "utils/assertion.h"

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* NULL on failure. A core dump would fill in every hole of the mapping, so it is left out. */
static char *map_file(int fd, uint64_t offset, size_t bytes)
{
    char *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    if (address == MAP_FAILED)
        return NULL;
    (void)madvise(address, bytes, MADV_DONTDUMP); /* if it is refused, a dump is only larger */
    return address;
}

/* NULL on failure. Not libc's mremap: UCX hooks that, and some of its versions drop `target`. */
static char *remap(char *address, size_t bytes, size_t new_bytes, char *target)
{
    long moved = syscall(SYS_mremap, address, bytes, new_bytes,
                         MREMAP_MAYMOVE | (target ? MREMAP_FIXED : 0), target);
    return moved == -1 ? NULL : (char *)moved; /* NOLINT(performance-no-int-to-ptr) */
}

/* Grows a mapping of one page by `hop` bytes, and keeps the first page and the last, which it
 * returns. The first may have moved. */
static char *reach(char **first, size_t hop)
{
    size_t page = page_bytes();
    char *grown = remap(*first, page, hop + page, NULL);
    if (!grown)
        return NULL;
    *first = grown;
    munmap(grown + page, hop - page);
    return grown + hop;
}

/* One page walks from the anchor to the window, and grows there. A long way takes eight hops,
 * since each takes its length in address space for a moment. */
static char *map_through_anchor(windows_t *windows, size_t bytes)
{
    size_t page = page_bytes();
    size_t hop = max_size(min_size(bytes, 16 * MIB), bytes / 8);
    char *walker = reach(&windows->anchor, hop);
    for (size_t offset = hop; walker && offset < bytes; offset += hop) {
        char *next = reach(&walker, hop);
        munmap(walker, page);
        walker = next;
    }
    char *window = walker ? remap(walker, page, bytes, NULL) : NULL;
    if (walker && !window)
        munmap(walker, page);
    return window;
}

/* A huge page can back a mapping only where the address and the offset are aligned alike. A window
 * that cannot be moved works as well, with small pages. */
static char *align_for_huge_pages(char *base, size_t bytes)
{
    if (bytes < HUGE_PAGE || (uintptr_t)base % HUGE_PAGE == 0)
        return base;
    char *room = mmap(NULL, bytes + HUGE_PAGE, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return base;
    size_t skip = -(uintptr_t)room % HUGE_PAGE;
    if (!remap(base, bytes, bytes, room + skip)) {
        munmap(room, bytes + HUGE_PAGE);
        return base;
    }
    if (skip)
        munmap(room, skip);
    munmap(room + skip + bytes, HUGE_PAGE - skip);
    return room + skip;
}

char *windows_map(windows_t *windows, uint64_t offset)
{
    ASSERT(window_of(offset) < WINDOWS);
    int window = (int)window_of(offset);
    size_t bytes = window_bytes(window);
    if (!windows->bases[window]) {
        char *base = windows->anchor ? map_through_anchor(windows, bytes)
                                     : map_file(windows->fd, bytes, bytes);
        if (!base)
            return NULL;
        windows->bases[window] = align_for_huge_pages(base, bytes);
        windows->mapped |= 1U << window;
    }
    return windows->bases[window] + (offset - bytes);
}

void windows_open_own(windows_t *windows, int fd)
{
    ASSERT(!windows->mapped && !windows->anchor);
    windows->fd = fd;
}

int windows_open_peer(windows_t *windows, int fd)
{
    ASSERT(!windows->mapped && !windows->anchor);
    windows->fd = -1;
    windows->anchor = map_file(fd, 0, page_bytes());
    if (!windows->anchor)
        return errno;
    if (remap(windows->anchor, page_bytes(), page_bytes(), NULL))
        return 0;
    munmap(windows->anchor, page_bytes());
    windows->anchor = NULL;
    windows->fd = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    return windows->fd < 0 ? errno : 0;
}

void windows_close(windows_t *windows)
{
    windows->mapped = 0;
    for (int window = 0; window < WINDOWS; window++) {
        if (windows->bases[window])
            munmap(windows->bases[window], window_bytes(window));
        windows->bases[window] = NULL;
    }
    if (windows->anchor)
        munmap(windows->anchor, page_bytes());
    else
        close(windows->fd);
    windows->anchor = NULL;
}
