/* The shared heap, with the kernel's memory behind it. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "memory/host/heap.h"
#include "unit.h"

static void *allocate(size_t bytes)
{
    void *buffer = NULL;
    assert_int_equal(heap_allocate(bytes, bytes, &buffer), 0);
    return buffer;
}

static size_t committed_pages(void)
{
    int fd;
    uint64_t id;
    struct stat file;
    assert_int_equal(heap_identity(&fd, &id), 0);
    assert_int_equal(fstat(fd, &file), 0);
    return (size_t)file.st_blocks * 512 / (size_t)sysconf(_SC_PAGESIZE);
}

static bool is_all(const unsigned char *buffer, size_t bytes, unsigned char value)
{
    return buffer[0] == value && memcmp(buffer, buffer + 1, bytes - 1) == 0;
}

UNIT(heap_buffers_come_zeroed_keep_their_bytes_and_go_back_to_the_kernel)
{
    enum { SLOTS = 50 };
    unsigned char *buffers[SLOTS] = {0};
    size_t sizes[SLOTS] = {0};
    size_t pages = committed_pages();
    for (unsigned round = 0; round < 1000; round++) {
        uint64_t random = hash_mix(5, round);
        unsigned char slot = random % SLOTS;
        if (buffers[slot]) {
            assert_true(is_all(buffers[slot], sizes[slot], slot + 1));
            assert_false(heap_free(buffers[slot] + 1, NULL));
            assert_true(heap_free(buffers[slot], NULL));
            assert_false(heap_free(buffers[slot], NULL));
            buffers[slot] = NULL;
            continue;
        }
        sizes[slot] = 1 + (random >> 16) % ((size_t)1 << (random >> 48) % 20);
        buffers[slot] = allocate(sizes[slot]);
        assert_true(is_all(buffers[slot], sizes[slot], 0));
        uint64_t id;
        uint64_t offset;
        assert_true(heap_locate(buffers[slot], sizes[slot], &id, &offset));
        memset(heap_map(id, offset), slot + 1, sizes[slot]);
    }
    for (int slot = 0; slot < SLOTS; slot++)
        assert_int_equal(heap_free(buffers[slot], NULL), buffers[slot] != NULL);
    assert_true(committed_pages() <= pages);
}

UNIT(heap_reuses_the_addresses_of_a_buffer_that_outgrew_its_first_window)
{
    void *first;
    void *second;
    assert_int_equal(heap_allocate(200 * MIB, 0, &first), 0);
    assert_true(heap_free(first, NULL));
    assert_int_equal(heap_allocate(200 * MIB, 0, &second), 0);
    assert_ptr_equal(first, second);
    assert_true(heap_free(second, NULL));
}

static void look_at_retired(void)
{
    assert_true(heap_free(allocate(1), NULL));
}

UNIT(heap_keeps_a_freed_buffer_exactly_as_long_as_it_has_users)
{
    enum { COUNT = 200 };
    uint32_t *buffers[COUNT];
    look_at_retired();
    size_t pages = committed_pages();
    for (int i = 0; i < COUNT; i++) {
        buffers[i] = allocate(sizeof(uint32_t));
        *buffers[i] = 1;
        assert_true(heap_free(buffers[i], buffers[i]));
        assert_false(heap_free(buffers[i], NULL));
    }
    assert_int_equal(committed_pages(), pages + COUNT);

    *buffers[COUNT - 1] = 0; /* the latest is noticed at once */
    look_at_retired();
    assert_int_equal(committed_pages(), pages + COUNT - 1);

    *buffers[COUNT / 2] = 0; /* an older one when its turn comes */
    for (int i = 0; i < COUNT / 8; i++)
        look_at_retired();
    assert_int_equal(committed_pages(), pages + COUNT - 2);

    for (int i = 0; i < COUNT - 1; i++)
        if (i != COUNT / 2)
            assert_int_equal((*buffers[i])--, 1);
    look_at_retired();
    assert_int_equal(committed_pages(), pages);
}

UNIT(heap_keeps_a_buffer_for_as_long_as_the_one_that_has_its_counter)
{
    look_at_retired();
    size_t pages = committed_pages();
    uint32_t *users = allocate(sizeof(*users));
    *users = 1;
    assert_true(heap_free(allocate(1), users) && heap_free(allocate(1), users));
    assert_true(heap_free(users, users));
    assert_int_equal(committed_pages(), pages + 3);
    *users = 0;
    look_at_retired();
    assert_int_equal(committed_pages(), pages);
}

UNIT(heap_maps_any_window_of_a_peer_whose_descriptor_is_closed)
{
    enum { ID = 77 };
    const uint64_t offsets[] = {40 * MIB + 5, 64 * KIB, 2 * MIB, 256 * KIB - 1, 9 * MIB};
    int fd = memfd_create("peer", 0);
    for (size_t i = 0; i < COUNT_OF(offsets); i++)
        assert_int_equal(pwrite(fd, &(char){(char)(i + 1)}, 1, (off_t)offsets[i]), 1);
    assert_int_equal(heap_attach(ID, fd), 0);
    close(fd);
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_AS, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){MIB, limit.rlim_max}), 0);
    void *refused = heap_map(ID, offsets[0]);
    assert_int_equal(setrlimit(RLIMIT_AS, &limit), 0);
    assert_null(refused);
    char *addresses[COUNT_OF(offsets)];
    for (size_t i = 0; i < COUNT_OF(offsets); i++)
        assert_non_null(addresses[i] = heap_map(ID, offsets[i]));
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        assert_int_equal(*addresses[i], i + 1);
        assert_true(offsets[i] < 2 * MIB ||
                    ((uintptr_t)addresses[i] - offsets[i]) % (2 * MIB) == 0);
    }
    assert_null(heap_map(ID, 0));
    heap_detach(ID);
    assert_null(heap_map(ID, offsets[0]));
    for (size_t i = 0; i < COUNT_OF(offsets); i++)
        assert_int_equal(msync(addresses[i] - offsets[i] % (64 * KIB), 1, MS_ASYNC), -1);
}

UNIT(heap_maps_a_peers_window_in_little_more_address_space_than_its_size)
{
    enum { ID = 78 };
    const size_t window = 1024 * MIB;
    int fd = memfd_create("peer", 0);
    assert_int_equal(pwrite(fd, "x", 1, (off_t)window), 1);
    pid_t child = fork();
    if (child == 0) {
        char text[32] = "";
        bool has_size = read(open("/proc/self/statm", O_RDONLY), text, sizeof(text) - 1) > 0;
        rlim_t room = strtoul(text, NULL, 10) * (size_t)getpagesize() + window + window / 4;
        bool is_ready = has_size && heap_attach(ID, fd) == 0 &&
                        setrlimit(RLIMIT_AS, &(struct rlimit){room, room}) == 0;
        const char *byte = is_ready ? heap_map(ID, window) : NULL;
        _exit(!byte || *byte != 'x');
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    close(fd);
}

UNIT(heap_of_a_forked_child_is_its_own_and_frees_nothing_of_the_parents)
{
    char *buffer = allocate(1);
    *buffer = 1;
    pid_t child = fork();
    if (child == 0) {
        void *own;
        bool works = heap_allocate(1, 1, &own) == 0 && heap_free(buffer, NULL) &&
                     !heap_free(buffer, NULL) && heap_free(own, NULL);
        _exit(!works);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(status == 0 && *buffer == 1 && heap_free(buffer, NULL));
}
