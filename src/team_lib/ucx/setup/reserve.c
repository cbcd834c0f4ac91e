#include "team_lib/ucx/setup/reserve.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/loaded.h"
#include "team_lib/ucx/setup/versions.h"

void *_Atomic reserve_held;

/* It is never touched. Being writable, it counts against every limit that malloc's memory does. */
bool reserve_regain(void)
{
    void *reserve = mmap(NULL, RESERVE_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserve == MAP_FAILED) {
        complaints_note_lack_of_memory();
        return false;
    }
    if (!atomic_compare_exchange_strong(&reserve_held, &(void *){NULL}, reserve))
        munmap(reserve, RESERVE_BYTES);
    return true;
}

/* Returns whether a second try is worth while. */
static bool give_up_reserve(void)
{
    void *reserve = atomic_exchange(&reserve_held, NULL);
    return reserve && munmap(reserve, RESERVE_BYTES) == 0;
}

/* ---- What libucs calls instead, on behalf of all of UCX ---- */

static void *allocate(size_t bytes)
{
    void *block = malloc(bytes);
    return block || !give_up_reserve() ? block : malloc(bytes);
}

static void *allocate_zeros(size_t count, size_t bytes)
{
    void *block = calloc(count, bytes);
    return block || !give_up_reserve() ? block : calloc(count, bytes);
}

static void *reallocate(void *old, size_t bytes)
{
    if (bytes == 0)
        return realloc(old, bytes); /* NOLINT(clang-analyzer-optin.portability.UnixAPI) */
    void *block = realloc(old, bytes);
    return block || !give_up_reserve() ? block : realloc(old, bytes);
}

static int allocate_aligned(void **block, size_t alignment, size_t bytes)
{
    int error = posix_memalign(block, alignment, bytes);
    return !error || !give_up_reserve() ? error : posix_memalign(block, alignment, bytes);
}

void reserve_intercept(void)
{
    loaded_redirect(version_libucs(), "malloc", (loaded_function_t *)allocate);
    loaded_redirect(version_libucs(), "calloc", (loaded_function_t *)allocate_zeros);
    loaded_redirect(version_libucs(), "realloc", (loaded_function_t *)reallocate);
    loaded_redirect(version_libucs(), "posix_memalign", (loaded_function_t *)allocate_aligned);
}
