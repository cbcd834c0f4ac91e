/* The windows of one heap's file, as this process has them mapped.
 *
 * Windows double in size, and each begins at the offset that equals its size. They are mapped whole
 * and on first use, so a process spends address space only on the windows in which it has something
 * to read.
 *
 * A peer's file is held without a descriptor, by the *anchor*: a mapping of its first page, which
 * lies in no window. To map a window, a mapping is grown from the anchor until it gets there, and
 * the pages between the two are unmapped again. That may move the anchor, but nothing points into
 * it. The kernel frees the file with its last mapping, so the memory of a rank that has died stays
 * exactly as long as some peer holds it. Where a sandbox refuses mremap, a descriptor does that.
 *
 * The caller serialises all changes. A window's address is stored with release order and before its
 * bit in `mapped`, and stays until windows_close, so both may be read without a lock. */
#ifndef MEMORY_HOST_WINDOWS_H
#define MEMORY_HOST_WINDOWS_H

#include <stdatomic.h>

#include "utils/basics.h"

/* The first window is the largest page that Linux uses. */
enum { FIRST_WINDOW_BITS = 16, WINDOWS = 30 };

typedef struct {
    int fd;       /* -1 if there is an anchor */
    char *anchor; /* or NULL */
    _Atomic uint32_t mapped;
    char *_Atomic bases[WINDOWS];
} windows_t;

/* This is also the window's offset. */
static inline uint64_t window_bytes(int window)
{
    return (uint64_t)1 << (FIRST_WINDOW_BITS + window);
}

/* WINDOWS or more for an offset that lies in none. */
static inline unsigned window_of(uint64_t offset)
{
    return (unsigned)(63 - FIRST_WINDOW_BITS - __builtin_clzll(offset | 1));
}

/* The first takes over the descriptor. The second leaves it to the caller, and returns 0 or an
 * errno value. */
void windows_open_own(windows_t *windows, int fd);
int windows_open_peer(windows_t *windows, int fd);
void windows_close(windows_t *windows);

/* The address of an offset, or NULL for lack of address space. */
char *windows_map(windows_t *windows, uint64_t offset);

#endif
