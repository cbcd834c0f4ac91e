#include "faults.h"

#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <link.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include "harness.h"

enum { MAX_STACKS = 4096, MAX_REPEATS = 3, DEPTH = 12 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool armed;
static const char *failed;
static struct {
    uint64_t hash;
    int seen, failures;
} stacks[MAX_STACKS];

static bool has_turn(const char *name)
{
    if (!armed)
        return false;
    void *frames[DEPTH];
    uint64_t hash = hash_bytes(0, frames, sizeof(void *) * (size_t)backtrace(frames, DEPTH));
    pthread_mutex_lock(&lock);
    size_t at = 0;
    while (stacks[at].hash && stacks[at].hash != hash)
        CHECK(++at < MAX_STACKS);
    stacks[at].hash = hash;
    bool fails =
        armed && stacks[at].seen++ == stacks[at].failures && stacks[at].failures < MAX_REPEATS;
    if (fails) {
        stacks[at].failures++;
        armed = false;
        failed = name;
    }
    pthread_mutex_unlock(&lock);
    return fails;
}

/* The name, what it returns on failure, and errno. No parameter is wider than a register, so one
 * prototype passes on the arguments of all. */
#define FUNCTIONS(F)                 \
    F(malloc, 0, ENOMEM)             \
    F(calloc, 0, ENOMEM)             \
    F(realloc, 0, ENOMEM)            \
    F(strdup, 0, ENOMEM)             \
    F(aligned_alloc, 0, ENOMEM)      \
    F(posix_memalign, ENOMEM, 0)     \
    F(mmap, -1, ENOMEM)              \
    F(madvise, -1, EINVAL)           \
    F(memfd_create, -1, EMFILE)      \
    F(fallocate, -1, ENOSPC)         \
    F(open, -1, EMFILE)              \
    F(read, -1, EIO)                 \
    F(write, -1, EIO)                \
    F(stat, -1, EIO)                 \
    F(fstat, -1, EIO)                \
    F(lstat, -1, EIO)                \
    F(mkdir, -1, ENOSPC)             \
    F(access, -1, EIO)               \
    F(socket, -1, EMFILE)            \
    F(bind, -1, ENOBUFS)             \
    F(listen, -1, ENOBUFS)           \
    F(accept4, -1, EMFILE)           \
    F(connect, -1, ENOBUFS)          \
    F(send, -1, ENOBUFS)             \
    F(sendto, -1, ENOBUFS)           \
    F(sendmsg, -1, ENOBUFS)          \
    F(recv, -1, ENOMEM)              \
    F(recvmsg, -1, ENOMEM)           \
    F(getsockopt, -1, ENOBUFS)       \
    F(setsockopt, -1, ENOBUFS)       \
    F(getsockname, -1, ENOBUFS)      \
    F(getpeername, -1, ENOBUFS)      \
    F(poll, -1, ENOMEM)              \
    F(ppoll, -1, ENOMEM)             \
    F(eventfd, -1, EMFILE)           \
    F(getifaddrs, -1, ENOMEM)        \
    F(getaddrinfo, EAI_MEMORY, 0)    \
    F(gethostname, -1, EPERM)        \
    F(getrandom, -1, ENOSYS)         \
    F(getrlimit, -1, EPERM)          \
    F(sysinfo, -1, EPERM)            \
    F(sched_getaffinity, -1, EINVAL) \
    F(pthread_create, EAGAIN, 0)

typedef long any_t(long, long, long, long, long, long);

#define DEFINE(name, result, error)                                           \
    static long faulty_##name(long a, long b, long c, long d, long e, long f) \
    {                                                                         \
        static void *volatile real = (void *)(name);                          \
        if (!has_turn(#name))                                                 \
            return ((any_t *)real)(a, b, c, d, e, f);                         \
        errno = error;                                                        \
        return result;                                                        \
    }
FUNCTIONS(DEFINE)

#define ENTRY(name, result, error) {#name, faulty_##name},
static const struct {
    const char *name;
    any_t *faulty;
} functions[] = {FUNCTIONS(ENTRY)};

/* NOLINTBEGIN(performance-no-int-to-ptr): the loader gives addresses as integers */

static void redirect(const struct link_map *library)
{
    ElfW(Addr) tables[DT_NUM] = {0};
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag < DT_NUM)
            tables[entry->d_tag] = entry->d_un.d_ptr;
    const ElfW(Rela) *slots = (const void *)tables[DT_JMPREL];
    const ElfW(Sym) *symbols = (const void *)tables[DT_SYMTAB];
    for (size_t i = 0; i < tables[DT_PLTRELSZ] / sizeof(*slots); i++) {
        const char *name =
            (const char *)tables[DT_STRTAB] + symbols[ELF64_R_SYM(slots[i].r_info)].st_name;
        uintptr_t slot = library->l_addr + slots[i].r_offset;
        for (size_t f = 0; f < COUNT_OF(functions); f++)
            if (strcmp(functions[f].name, name) == 0) {
                CHECK(mprotect((void *)(slot & -(uintptr_t)getpagesize()), 1,
                               PROT_READ | PROT_WRITE) == 0);
                *(any_t **)slot = functions[f].faulty;
            }
    }
}

/* NOLINTEND(performance-no-int-to-ptr) */

void faults_arm(void)
{
    for (const struct link_map *library = _r_debug.r_map; library; library = library->l_next)
        if (strstr(basename(library->l_name), "tutti"))
            redirect(library);
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < MAX_STACKS; at++)
        stacks[at].seen = 0;
    failed = NULL;
    armed = true;
    pthread_mutex_unlock(&lock);
}

const char *faults_disarm(void)
{
    pthread_mutex_lock(&lock);
    armed = false;
    const char *name = failed;
    pthread_mutex_unlock(&lock);
    return name;
}
