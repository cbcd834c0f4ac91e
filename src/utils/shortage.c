#include "utils/shortage.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "utils/cancellation.h"
#include "utils/cgroup.h"
#include "utils/socket.h"

enum { KEPT_TEXTS = 32, POLLED_AT_ONCE = 64 };

/* More than any buffer that Tutti or UCX takes for itself. */
#define SOME_MEMORY (32 * MIB)
/* malloc grows its heap by 128 KiB more than it is asked for. */
#define RESERVE_BYTES (512 * KIB)
#define USUAL_STACK_BYTES (8 * MIB)

typedef struct {
    int resource;
    const char *name, *option;
    const char *figure; /* its use, in /proc/self/status */
} memory_limit_t;

static const memory_limit_t address_space = {RLIMIT_AS, "address space", "-v", "VmSize:"};
static const memory_limit_t private_memory = {RLIMIT_DATA, "private memory", "-d", "VmData:"};
static const memory_limit_t locked_memory = {RLIMIT_MEMLOCK, "locked memory", "-l", "VmLck:"};

static _Atomic size_t expected_peers;

/* There may be no memory to allocate. */
PRINTF_LIKE(1, 2)
static const char *keep_text(const char *format, ...)
{
    static char texts[KEPT_TEXTS][SHORTAGE_TEXT_BYTES];
    static _Atomic unsigned count;
    char *text = texts[count++ % KEPT_TEXTS];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, SHORTAGE_TEXT_BYTES, format, arguments);
    va_end(arguments);
    return text;
}

size_t soft_limit(int resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

/* ---- Descriptors ---- */

/* poll marks those that are not open, and those that are only a path. The highest are the likeliest
 * to be free. */
size_t free_descriptors(size_t most)
{
    size_t count = 0;
    for (size_t end = min_size(soft_limit(RLIMIT_NOFILE), INT_MAX); end > 0 && count < most;) {
        struct pollfd polls[POLLED_AT_ONCE];
        size_t polled = min_size(end, POLLED_AT_ONCE);
        for (size_t i = 0; i < polled; i++)
            polls[i] = (struct pollfd){.fd = (int)--end};
        if (poll(polls, polled, 0) < 0)
            return most;
        for (size_t i = 0; i < polled && count < most; i++)
            count += polls[i].revents == POLLNVAL && fcntl(polls[i].fd, F_GETFD) < 0;
    }
    return count;
}

void shortage_expect_peers(size_t count)
{
    expected_peers = max_size(expected_peers, count);
}

const char *shortage_explain_descriptors(void)
{
    size_t limit = soft_limit(RLIMIT_NOFILE);
    if (limit == SIZE_MAX)
        return NULL;
    return keep_text(SHORTAGE_OPENING
                     "open files is %zu, and this rank needs up to %zu: raise `ulimit -n`",
                     limit, limit + RANK_DESCRIPTORS + DESCRIPTORS_PER_TCP_PEER * expected_peers);
}

const char *shortage_of_descriptors(size_t more)
{
    return free_descriptors(more) < more ? shortage_explain_descriptors() : NULL;
}

/* ---- Memory ---- */

/* 0 if it cannot be read. It allocates nothing. */
static size_t bytes_in_use(const memory_limit_t *limit)
{
    HOLD_CANCELLATION();
    char status[8 * KIB] = "";
    int fd = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
    bool has_read = fd >= 0 && read(fd, status, sizeof(status) - 1) > 0;
    socket_close(&fd);
    const char *line = has_read ? strstr(status, limit->figure) : NULL;
    return line ? strtoull(line + strlen(limit->figure), NULL, 10) * KIB : 0;
}

static size_t room_under(const memory_limit_t *limit)
{
    size_t most = soft_limit(limit->resource);
    return most == SIZE_MAX ? SIZE_MAX : most - min_size(most, bytes_in_use(limit));
}

static const char *explain_memory(const memory_limit_t *limit, size_t bytes)
{
    size_t most = soft_limit(limit->resource);
    if (most == SIZE_MAX)
        return NULL;
    size_t used = bytes_in_use(limit);
    return keep_text(
        SHORTAGE_OPENING "%s is %zu KiB, and this rank needs about %zu: raise `ulimit %s`",
        limit->name, most / KIB, ((used ? used : most) + RANK_ADDRESS_SPACE) / KIB + bytes / KIB,
        limit->option);
}

/* Returns 0 or an errno value. */
static int try_mapping(size_t bytes)
{
    void *trial = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return trial == MAP_FAILED || munmap(trial, bytes) != 0 ? errno : 0;
}

const char *shortage_of_memory(size_t bytes)
{
    int error = try_mapping(bytes);
    if (!error)
        return NULL;
    if (error == EAGAIN)
        return explain_memory(&locked_memory, bytes);
    bool is_private = room_under(&private_memory) < room_under(&address_space);
    return explain_memory(is_private ? &private_memory : &address_space, bytes);
}

const char *shortage_of_some_memory(void)
{
    return shortage_of_memory(SOME_MEMORY);
}

const char *shortage_explain_locked_memory(void)
{
    size_t most = soft_limit(RLIMIT_MEMLOCK);
    if (most == SIZE_MAX)
        return NULL;
    return keep_text(SHORTAGE_OPENING
                     "locked memory is %zu KiB, and RDMA needs about %zu beside the "
                     "calls' buffers: set `ulimit -l unlimited`",
                     most / KIB, max_size(2 * most, RANK_ADDRESS_SPACE) / KIB);
}

const char *shortage_explain_file_size(size_t bytes)
{
    size_t most = soft_limit(RLIMIT_FSIZE);
    if (most == SIZE_MAX)
        return NULL;
    return keep_text(SHORTAGE_OPENING "file sizes, which shared memory counts against too, is %zu "
                                      "KiB, and this rank needs about %zu: raise `ulimit -f`",
                     most / KIB,
                     max_size(2 * (most / KIB) + 4 * (bytes / KIB), 2 * SOME_MEMORY / KIB));
}

static void *_Atomic reserve;

void shortage_keep_reserve(void)
{
    void *block = reserve ? NULL : malloc(RESERVE_BYTES);
    if (!atomic_compare_exchange_strong(&reserve, &(void *){NULL}, block))
        free(block);
}

void shortage_spend_reserve(void)
{
    free(atomic_exchange(&reserve, NULL));
}

/* ---- Threads ---- */

static size_t stack_bytes(void)
{
    size_t bytes = 0;
    pthread_attr_t defaults;
    if (pthread_attr_init(&defaults) == 0) {
        pthread_attr_getstacksize(&defaults, &bytes);
        pthread_attr_destroy(&defaults);
    }
    return bytes;
}

/* Both limits count the threads of many processes, which come and go, so the lower is blamed. */
const char *shortage_explain_threads(int error)
{
    if (error != EAGAIN)
        return error == ENOMEM ? shortage_of_some_memory() : NULL;
    size_t stack = stack_bytes();
    if (stack > 2 * USUAL_STACK_BYTES && try_mapping(stack))
        return keep_text(SHORTAGE_OPENING "stacks is %zu KiB, which each thread takes in full, and "
                                          "this rank needs only %zu: lower `ulimit -s`",
                         stack / KIB, USUAL_STACK_BYTES / KIB);
    const char *no_stack = shortage_of_memory(stack + MIB);
    if (no_stack)
        return no_stack;
    size_t of_user = soft_limit(RLIMIT_NPROC);
    size_t of_group = cgroup_thread_limit();
    if (min_size(of_user, of_group) == SIZE_MAX)
        return NULL;
    bool is_group = of_group < of_user;
    return keep_text(SHORTAGE_OPENING
                     "the threads of this %s is %zu, and it needs up to %d more for "
                     "each rank: raise %s",
                     is_group ? "control group" : "user", min_size(of_user, of_group), RANK_THREADS,
                     is_group ? "its `pids.max`" : "`ulimit -u`");
}
