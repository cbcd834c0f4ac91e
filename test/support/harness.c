/* What a test's body can call. */
#include "harness.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "utils/buffer.h"

_Thread_local rank_t me;

void check_failed(const char *file, int line, const char *format, ...)
{
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: rank %d: %s\n%s\n", file, line, me.rank, message, me.doing);
    _exit(1);
}

void check_text(const char *file, int line, const char *found, const char *const *words)
{
    for (; words && *words; words++)
        if (!strstr(found, *words))
            check_failed(file, line, "\"%s\" is not in: %s", *words, found);
}

void check_status(const char *file, int line, tutti_status_t got, tutti_status_t wanted,
                  const char *const *words)
{
    if (got != wanted)
        check_failed(file, line, "expected \"%s\", got \"%s\": %s", tutti_status_string(wanted),
                     tutti_status_string(got), got < 0 ? tutti_last_error() : "");
    check_text(file, line, tutti_last_error(), words);
}

/* ---- Ranks ---- */

void finish(tutti_request_t *request)
{
    OK(tutti_wait(request));
    OK(tutti_request_free(request));
}

void nap(double seconds)
{
    struct timespec left = timespec_of(seconds);
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}

void meet(void)
{
    int number = ++me.common->meetings[me.rank];
    for (int rank = 0; rank < me.size; rank++)
        while (me.common->meetings[rank] < number && !me.common->ended[rank])
            nap(100e-6);
}

void all_agree(uint64_t value)
{
    me.common->words[me.rank] = value;
    meet();
    for (int rank = 0; rank < me.size; rank++)
        if (me.common->meetings[rank] >= me.common->meetings[me.rank] &&
            me.common->words[rank] != value)
            FAIL("this rank has %#lx and rank %d has %#lx", value, rank,
                 (uint64_t)me.common->words[rank]);
    meet();
}

int harness_allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    (void)arg;
    CHECK(bytes <= sizeof(me.common->blocks[0]));
    memcpy(me.common->blocks[me.rank], mine, bytes);
    meet();
    for (int rank = 0; rank < me.size; rank++)
        memcpy((char *)all + (size_t)rank * bytes, me.common->blocks[rank], bytes);
    meet();
    return 0;
}

tutti_status_t join(const char *settings, tutti_team_t **world)
{
    char all[4096] = "JOB_KEY=test\n";
    if (me.layout != THREADS)
        text_append(all, sizeof(all), "RANK=%d\nSIZE=%d\nROOT=%s\n", me.rank, me.size, me.root);
    if (me.layout == UCX)
        text_append(all, sizeof(all), "TEAM_LIBS=ucx\n");
    if (me.layout == TCP)
        text_append(all, sizeof(all), "HOST_ID=%d\n", me.host);
    text_append(all, sizeof(all), "%s\n%s", me.test->settings ? me.test->settings : "",
                settings ? settings : "");
    return tutti_init(TUTTI_OPTIONS(.rank = me.rank, .size = me.size, .settings = all,
                                    .allgather = me.layout == THREADS ? harness_allgather : NULL),
                      world);
}

void mark_moment(void)
{
    me.common->moment = clock_seconds();
}

double since_moment(void)
{
    return clock_seconds() - me.common->moment;
}

void run_in_child(void (*body)(void *arg), void *arg)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(arg);
        _exit(fflush(stdout) != 0 && errno != EBADF);
    }
    int how;
    CHECK(waitpid(child, &how, 0) == child);
    if (how != 0)
        FAIL("its child ended with wait status %#x", how);
}

void expect_death(void)
{
    me.common->may_die[me.rank] = true;
}

void die(int number)
{
    expect_death();
    mark_moment();
    signal(number, SIG_DFL); /* a sanitizer may have taken it */
    raise(number);
}

void die_after(double seconds)
{
    timer_t timer;
    expect_death();
    CHECK(timer_create(CLOCK_MONOTONIC,
                       &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL},
                       &timer) == 0);
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1 + (long)(seconds * 1e9)},
                  NULL);
}

static bool leaves_teams;

/* UCX's own exit handler loses some bytes for a worker that is still alive. */
int __lsan_is_turned_off(void); /* NOLINT */
int __lsan_is_turned_off(void)  /* NOLINT */
{
    return leaves_teams;
}

void exit_with_teams(void)
{
    leaves_teams = true;
    exit(0);
}

void await_end_of(int rank)
{
    while (!me.common->ended[rank])
        nap(1e-3);
}

/* ---- Text ---- */

static _Thread_local buffer_t texts[16];

static buffer_t *next_text(void)
{
    static _Thread_local unsigned next;
    buffer_t *buffer = &texts[next++ % COUNT_OF(texts)];
    buffer_free(buffer);
    CHECK(buffer_reserve(buffer, 1024));
    return buffer;
}

void harness_free_texts(void)
{
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        buffer_free(&texts[i]);
}

const char *text(const char *format, ...)
{
    static _Thread_local char lines[16][1024];
    static _Thread_local unsigned next;
    char *line = lines[next++ % COUNT_OF(lines)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(lines[0]), format, arguments);
    va_end(arguments);
    return line;
}

const char *name_of(int rank)
{
    char host[64] = "";
    gethostname(host, sizeof(host) - 1);
    return text("rank %d (host %s, pid %d)", rank, host, me.common->pids[rank]);
}

const char *read_text(const char *path)
{
    buffer_t *buffer = next_text();
    int error = buffer_read_file(buffer, path, 64 * MIB);
    if (error)
        FAIL("cannot read %s: %s", path, text_errno(error));
    return buffer->data;
}

const char *own_stderr(void)
{
    return read_text("/proc/self/fd/2");
}

const char *last_algorithm(const tutti_team_t *team)
{
    char name[64];
    OK(tutti_last_algorithm(team, name, sizeof(name)));
    return text("%s", name);
}

/* ---- The machine ---- */

void shell(const char *command)
{
    if (system(command) != 0) /* NOLINT(cert-env33-c) */
        FAIL("this failed: %s", command);
}

size_t bytes_sent(void)
{
    return strtoull(read_text("/sys/class/net/eth0/statistics/tx_bytes"), NULL, 10);
}

void *must_malloc(size_t bytes)
{
    void *memory = calloc(bytes + 1, 1);
    CHECK(memory);
    return memory;
}

long process_figure(const char *name)
{
    const char *line = strstr(read_text("/proc/self/status"), text("\n%s:", name));
    CHECK(line);
    return strtol(line + strlen(name) + 2, NULL, 10);
}

void leave_job(void)
{
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
}

double logged_number(const char *words)
{
    const char *at = strstr(own_stderr(), words);
    if (!at)
        FAIL("the log does not say \"%s\"", words);
    return strtod(at + strlen(words), NULL);
}

void pretend_core_cache(size_t bytes)
{
    setenv("HWLOC_SYNTHETIC",
           text("l3:1(size=268435456) l2:1(size=%zu) pu:%ld", bytes, sysconf(_SC_NPROCESSORS_CONF)),
           true);
}

void refuse_system_call(int number)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (unsigned)number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                &(struct sock_fprog){COUNT_OF(filter), filter}) == 0);
}

size_t limit_for_descriptors(size_t room)
{
    int limit = 0;
    for (size_t found = 0; found < room || fcntl(limit, F_GETFD) >= 0; limit++)
        found += fcntl(limit, F_GETFD) < 0;
    return (size_t)limit;
}

int open_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

struct stat shared_heap(void)
{
    for (int fd = 0; fd < 1000; fd++) {
        char target[64] = "";
        struct stat file;
        if (readlink(text("/proc/self/fd/%d", fd), target, sizeof(target) - 1) > 0 &&
            strstr(target, "memfd:tutti ") && fstat(fd, &file) == 0)
            return file;
    }
    FAIL("there is no shared heap");
}

long shared_memory_in_use(void)
{
    return shared_heap().st_blocks / 2;
}

size_t __sanitizer_get_current_allocated_bytes(void); /* NOLINT */

/* A sanitizer's shadow, and the freed memory that it holds back, would count as resident. */
long memory_in_use(void)
{
#if SANITIZED
    return (long)(__sanitizer_get_current_allocated_bytes() / KIB) + shared_memory_in_use();
#else
    return process_figure("RssAnon") + shared_memory_in_use();
#endif
}

long memory_allocated(void)
{
#if !SANITIZED && __GLIBC_MINOR__ >= 33
    struct mallinfo2 heap = mallinfo2();
    return (long)((heap.uordblks + heap.hblkhd) / KIB);
#else
    return 0;
#endif
}

const char *needs_namespaces(void)
{
    return unshare(CLONE_NEWNS) == 0 ? NULL : "mount namespaces need root";
}

const char *needs_plain_build(void)
{
    return SANITIZED ? "a sanitizer does not survive what it does to the process" : NULL;
}

void keep_mounts_private(void)
{
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
}
