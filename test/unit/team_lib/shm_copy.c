/* The copies of the shm library. */
#include <sys/mman.h>
#include <unistd.h>

#include "team_lib/shm/copy.h"
#include "unit.h"

enum { BYTES = 400, GUARD = 0x5a };

UNIT(shm_copy_past_caches_writes_exactly_its_bytes_at_any_alignment)
{
    char from[BYTES];
    _Alignas(CACHE_LINE) char to[BYTES];
    char wanted[BYTES];
    for (int i = 0; i < BYTES; i++)
        from[i] = (char)i;
    for (size_t start = 0; start <= CACHE_LINE; start++)
        for (size_t bytes = 0; bytes < 4 * (size_t)CACHE_LINE; bytes++) {
            memset(to, GUARD, BYTES);
            memcpy((char *)memset(wanted, GUARD, BYTES) + start, from + 3, bytes);
            copy_past_caches(to + start, from + 3, bytes);
            assert_memory_equal(to, wanted, BYTES);
        }
}

UNIT(shm_copy_from_a_process_fails_for_another_with_its_id_and_for_missing_bytes)
{
    size_t page = (size_t)getpagesize();
    char *from = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(from + page, page, PROT_NONE), 0);
    char to[2] = {0};
    uint64_t stamp;
    process_t process = copy_name_process(&stamp);
    from[page - 1] = GUARD;
    if (!copy_from_process(&process, to, from + page - 1, 1))
        skip(); /* the kernel copies nothing between processes here */
    assert_int_equal(to[0], GUARD);
    assert_false(copy_from_process(&process, to, from + page - 1, 2));
    stamp++;
    assert_false(copy_from_process(&process, to, from, 1));
    munmap(from, 2 * page);
}
