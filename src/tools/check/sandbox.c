/* Tries the system calls that sandboxes refuse, and says what Tutti does without each. */
#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/check/checks.h"
#include "utils/hmac.h"
#include "utils/shortage.h"
#include "utils/socket.h"

/* What the trials work on: a file in memory of one page, and its mapping. */
typedef struct {
    int fd;
    void *page;
    size_t bytes;
} scratch_t;

/* ---- Trials, which return false with errno set ---- */

static bool try_getrandom(const scratch_t *scratch)
{
    (void)scratch;
    return random_bytes(&(char){0}, 1);
}

static bool try_affinity(const scratch_t *scratch)
{
    (void)scratch;
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof(cores), &cores) == 0;
}

static bool try_limits(const scratch_t *scratch)
{
    (void)scratch;
    return getrlimit(RLIMIT_NOFILE, &(struct rlimit){0}) == 0;
}

static bool try_netlink(const scratch_t *scratch)
{
    (void)scratch;
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, 0);
    bool has_opened = fd >= 0;
    socket_close(&fd);
    return has_opened;
}

static bool try_keepalive(const scratch_t *scratch)
{
    (void)scratch;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool is_set = fd >= 0 && socket_watch_peer(fd, 1);
    socket_close(&fd);
    return is_set;
}

/* Without a socket the call fails in any case, but a sandbox gives another error. */
static bool try_accept(const scratch_t *scratch)
{
    (void)scratch;
    return accept4(-1, NULL, NULL, 0) < 0 && errno == EBADF;
}

static bool try_ftruncate(const scratch_t *scratch)
{
    return ftruncate(scratch->fd, (off_t)scratch->bytes) == 0;
}

static bool try_commit(const scratch_t *scratch)
{
    return fallocate(scratch->fd, 0, 0, (off_t)scratch->bytes) == 0;
}

static bool try_hole(const scratch_t *scratch)
{
    return fallocate(scratch->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                     (off_t)scratch->bytes) == 0;
}

static bool try_mremap(const scratch_t *scratch)
{
    return syscall(SYS_mremap, scratch->page, scratch->bytes, scratch->bytes, 0) != -1;
}

static bool try_madvise(const scratch_t *scratch)
{
    return madvise(scratch->page, scratch->bytes, MADV_DONTDUMP) == 0;
}

static bool try_mbind(const scratch_t *scratch)
{
    return syscall(SYS_mbind, scratch->page, scratch->bytes, MPOL_DEFAULT, NULL, 0, 0) == 0;
}

static const struct {
    const char *name;
    bool (*try)(const scratch_t *scratch);
    bool needs_scratch;
    severity_t severity;
    const char *consequence;
} trials[] = {
    {"getrandom", try_getrandom, false, FAULT, "no job can start"},
    {"accept4", try_accept, false, FAULT, "no two ranks can meet"},
    {"ftruncate", try_ftruncate, true, FAULT, "no two ranks can share a host"},
    {"sched_getaffinity", try_affinity, false, NOTE, "ranks that share cores spin while they wait"},
    {"getrlimit", try_limits, false, NOTE, "errors cannot name a limit that is too low"},
    {"netlink", try_netlink, false, NOTE, "interfaces cannot be listed, so jobs stay on one host"},
    {"TCP keepalive", try_keepalive, false, NOTE,
     "a host that falls silent is noticed only at TUTTI_TIMEOUT"},
    {"fallocate", try_commit, true, NOTE,
     "a lack of memory kills a rank instead of failing a call"},
    {"punching holes", try_hole, true, NOTE, "freed shared memory is reused, but not given back"},
    {"mremap", try_mremap, true, NOTE, "a rank holds a descriptor for each rank of its host"},
    {"madvise", try_madvise, true, NOTE, "shared memory has small pages, and enlarges core dumps"},
    {"mbind", try_mbind, true, NOTE, "shared memory may lie on a distant NUMA node"},
};

/* Its page is MAP_FAILED if there is none, which the check of shared memory reports. */
static scratch_t open_scratch(void)
{
    scratch_t scratch = {memfd_create("tutti-trial", MFD_CLOEXEC), MAP_FAILED,
                         (size_t)sysconf(_SC_PAGESIZE)};
    if (scratch.fd >= 0 && soft_limit(RLIMIT_FSIZE) >= scratch.bytes)
        scratch.page = mmap(NULL, scratch.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, scratch.fd, 0);
    return scratch;
}

static void check_system_calls(report_t *report)
{
    scratch_t scratch = open_scratch();
    int refused = 0;
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        if ((trials[i].needs_scratch && scratch.page == MAP_FAILED) || trials[i].try(&scratch) ||
            errno == EMFILE)
            continue;
        report_add(report, "system calls", trials[i].severity, "%s is refused (%s): %s",
                   trials[i].name, text_errno(errno), trials[i].consequence);
        refused++;
    }
    if (!refused)
        report_add(report, "system calls", FINE,
                   "none of those that sandboxes often refuse is refused");
    if (scratch.page != MAP_FAILED)
        munmap(scratch.page, scratch.bytes);
    socket_close(&scratch.fd);
}

/* A child reads its parent, which is as restricted as reading a sibling. */
static void check_single_copy(report_t *report)
{
    static int target = 1;
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0) {
        int copy;
        _exit(process_vm_readv(parent, &(struct iovec){&copy, sizeof(copy)}, 1,
                               &(struct iovec){&target, sizeof(target)}, 1, 0) == sizeof(copy)
                  ? 0
                  : 1);
    }
    int status = 1;
    if (child < 0)
        report_add(report, "single copy", NOTE,
                   "it cannot be tried, since no process can start: %s", text_errno(errno));
    else if (waitpid(child, &status, 0) == child && status == 0)
        report_add(report, "single copy", FINE, "process_vm_readv is allowed");
    else
        report_add(
            report, "single copy", NOTE,
            "process_vm_readv is refused (kernel.yama.ptrace_scope, or a container's seccomp "
            "rules). Tutti then copies through shared memory; for one copy, use tutti_alloc "
            "buffers");
}

void check_sandbox(report_t *report)
{
    check_system_calls(report);
    check_single_copy(report);
}
