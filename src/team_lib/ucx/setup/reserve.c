#include "team_lib/ucx/setup/reserve.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/versions.h"
#include "utils/loaded.h"

/* A second reserve, for the small allocations with which UCX closes endpoints after the first is
 * gone. malloc takes 1 MiB at a time when it cannot grow its heap. */
#define LAST_RESERVE_BYTES (2 * MIB)
#define SMALL_BYTES (64 * KIB)

void *_Atomic reserve_held;
static void *_Atomic last_reserve;

/* It is never touched. Being writable, it counts against every limit that malloc's memory does. */
static bool hold(void *_Atomic *place, size_t bytes)
{
    if (atomic_load(place))
        return true;
    void *reserve = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserve == MAP_FAILED)
        return false;
    if (!atomic_compare_exchange_strong(place, &(void *){NULL}, reserve))
        munmap(reserve, bytes);
    return true;
}

static bool release(void *_Atomic *place, size_t bytes)
{
    void *reserve = atomic_exchange(place, NULL);
    return reserve && munmap(reserve, bytes) == 0;
}

bool reserve_regain(void)
{
    bool is_held = hold(&last_reserve, LAST_RESERVE_BYTES) && hold(&reserve_held, RESERVE_BYTES);
    if (!is_held)
        complaints_note_lack_of_memory();
    return is_held;
}

/* After an allocation has failed. Returns whether a second try is worth while. */
static bool make_room(size_t bytes)
{
    return release(&reserve_held, RESERVE_BYTES) ||
           (bytes <= SMALL_BYTES && release(&last_reserve, LAST_RESERVE_BYTES));
}

/* ---- What UCX calls instead ---- */

static void *allocate(size_t bytes)
{
    void *block = malloc(bytes);
    return block || !make_room(bytes) ? block : malloc(bytes);
}

static void *allocate_zeros(size_t count, size_t bytes)
{
    void *block = calloc(count, bytes);
    return block || !make_room(count * bytes) ? block : calloc(count, bytes);
}

static void *reallocate(void *old, size_t bytes)
{
    if (bytes == 0)
        return realloc(old, bytes); /* NOLINT(clang-analyzer-optin.portability.UnixAPI) */
    void *block = realloc(old, bytes);
    return block || !make_room(bytes) ? block : realloc(old, bytes);
}

static int allocate_aligned(void **block, size_t alignment, size_t bytes)
{
    int error = posix_memalign(block, alignment, bytes);
    return !error || !make_room(bytes) ? error : posix_memalign(block, alignment, bytes);
}

/* Most allocations go through libucs, but each library's hash tables call libc themselves. */
void reserve_intercept(void)
{
    const void *libraries[] = {version_libucs(), version_libuct(), version_libucp()};
    for (size_t i = 0; i < COUNT_OF(libraries); i++) {
        loaded_redirect(libraries[i], "malloc", (loaded_function_t *)allocate);
        loaded_redirect(libraries[i], "calloc", (loaded_function_t *)allocate_zeros);
        loaded_redirect(libraries[i], "realloc", (loaded_function_t *)reallocate);
        loaded_redirect(libraries[i], "posix_memalign", (loaded_function_t *)allocate_aligned);
    }
}
