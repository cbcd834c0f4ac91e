/* The main program of the job tests: starts each run's ranks, and reports in TAP.
 *
 *   run_jobs [--quick] [--soak] [--list] [--wire=tcp|segments|fast] [--only=FILE,...]
 *            [--except=FILE,...] [WORD]...
 *
 * A run is chosen if its name, such as teams/a_split_orders_by_key/ucx/4, has all the words. With
 * --soak the tests called soak take their full length. Without arguments it reads them from JOBS.
 * A wire chooses the runs that go through UCX, and the way that they take there; see `wires`.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <ftw.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "harness.h"
#include "utils/buffer.h"

enum { EXIT_SKIP = 77 };

enum { SLOWDOWN = SANITIZED ? 5 : 1 };

/* With it, LeakSanitizer now and then misreads the thread-local storage of a loaded module, and
 * crashes. */
const char *__asan_default_options(void); /* NOLINT */
const char *__asan_default_options(void)  /* NOLINT */
{
    return "intercept_tls_get_addr=0";
}

static const char *const layout_names[] = {"shm", "ucx", "tcp", "threads", "network"};
static test_t *tests;

typedef struct {
    const char *option;
    unsigned layouts;
    const char *variables[4][2];
} wire_t;

static const wire_t wires[] = {
    {"--wire=tcp", .layouts = UCX | TCP | NETWORK},
    /* A message comes in pieces as on InfiniBand. */
    {"--wire=segments",
     UCX | TCP | NETWORK,
     {{"UCX_TCP_TX_SEG_SIZE", "8k"}, {"UCX_TCP_RX_SEG_SIZE", "8k"}}},
    /* UCX's shared memory and single copy stand in for RDMA. */
    {"--wire=fast",
     UCX,
     {{"UCX_TLS", "sysv,cma,self"},
      {"UCX_MM_ERROR_HANDLING", "y"},
      {"UCX_CMA_MEMORY_INVALIDATE", "y"},
      {"UCX_RCACHE_ENABLE", "try"}}},
};

void harness_add(test_t *test)
{
    test_t **end = &tests;
    while (*end)
        end = &(*end)->next;
    *end = test;
}

/* ---- A rank ---- */

static int host_of(const rank_t *run, int rank)
{
    if (run->hosts)
        return run->hosts[rank] - '0';
    return run->layout & (TCP | NETWORK) ? rank : 0;
}

static void *run_rank(void *arg)
{
    me = *(const rank_t *)arg;
    me.common->pids[me.rank] = getpid();
    if (!me.test->joins_itself)
        OK(join(NULL, &me.world));
    me.test->body();
    OK(tutti_team_destroy(me.world));
    harness_free_texts();
    return NULL;
}

static void enter_host(int host)
{
    int fd = open(text("/run/netns/h%d", host), O_RDONLY | O_CLOEXEC);
    CHECK(fd >= 0 && setns(fd, CLONE_NEWNET) == 0 && unshare(CLONE_NEWNS) == 0);
    /* UCX lists interfaces from sysfs, which shows those of whoever mounted it. */
    CHECK(mount("sysfs", "/sys", "sysfs", 0, NULL) == 0);
    close(fd);
}

static _Noreturn void run_process(rank_t run, int index, const char *logs)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    CHECK(freopen(text("%s/%d.err", logs, index), "a", stderr) &&
          freopen(text("%s/stdout", logs), "a", stdout));
    setvbuf(stderr, NULL, _IONBF, 0);
    setenv("TMPDIR", run.folder, true);
    /* Kernels of threads that meet through flags need a hardware queue each. */
    if (run.layout == THREADS)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);
    if (run.layout == THREADS) {
        static rank_t ranks[MAX_TEST_RANKS];
        static pthread_t threads[MAX_TEST_RANKS];
        for (run.rank = 0; run.rank < run.size; run.rank++) {
            ranks[run.rank] = run;
            CHECK(pthread_create(&threads[run.rank], NULL, run_rank, &ranks[run.rank]) == 0);
        }
        for (int rank = 0; rank < run.size; rank++)
            pthread_join(threads[rank], NULL);
    } else {
        run.rank = index;
        run.host = host_of(&run, index);
        if (run.layout == NETWORK)
            enter_host(run.host);
        run_rank(&run);
    }
    exit(0);
}

/* ---- A run ---- */

/* The port stays bound, so that nothing else is given it. */
static void reserve_root(rank_t *run)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0 &&
          setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
          getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}) == 0);
    text_format(run->root, sizeof(run->root), "127.0.0.1:%d", ntohs(address.sin_port));
}

static void build_network(rank_t *run)
{
    if (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        exit(EXIT_SKIP);
    int hosts = 0;
    for (int rank = 0; rank < run->size; rank++)
        hosts = host_of(run, rank) >= hosts ? host_of(run, rank) + 1 : hosts;
    shell(text("sh '%s/contrib/network.sh' %d", SOURCE_FOLDER, hosts));
    text_format(run->root, sizeof(run->root), "10.77.0.%d:7700", host_of(run, 0) + 1);
}

static void print_logs(const char *logs, int processes)
{
    for (int i = 0; i < processes; i++)
        for (const char *line = read_text(text("%s/%d.err", logs, i)); *line;) {
            int length = (int)strcspn(line, "\n");
            if (length)
                printf("# [%d] %.*s\n", i, length, line);
            line += length + (line[length] != '\0');
        }
}

static bool await_ranks(const rank_t *run, pid_t *pids, int processes)
{
    double deadline = clock_seconds() + SLOWDOWN * (run->soak            ? 3600
                                                    : run->test->seconds ? run->test->seconds
                                                                         : 60);
    bool passed = true;
    for (int alive = processes; alive > 0;) {
        int how;
        pid_t pid = waitpid(-1, &how, WNOHANG);
        for (int i = 0; pid > 0 && i < processes; i++) {
            if (pids[i] != pid)
                continue;
            pids[i] = 0;
            alive--;
            run->common->ended[i] = true;
            if (how == 0 || (WIFSIGNALED(how) && run->common->may_die[i]) || !passed)
                continue;
            printf("# process %d ended with wait status %#x\n", i, how);
            passed = false;
            deadline = 0;
        }
        if (clock_seconds() > deadline) {
            if (passed)
                printf("# %d of the processes hung\n", alive);
            passed = false;
            for (int i = 0; i < processes; i++)
                if (pids[i])
                    kill(pids[i], SIGKILL);
        }
        if (pid <= 0)
            nap(2e-3);
    }
    return passed;
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place)
{
    (void)file, (void)type, (void)place;
    return remove(path);
}

static _Noreturn void supervise(rank_t run)
{
    char logs[] = "/tmp/tutti-test-XXXXXX";
    char folder[64];
    CHECK(mkdtemp(logs));
    text_format(folder, sizeof(folder), "%s/files", logs);
    CHECK(make_folders(folder, 0700) == 0);
    run.folder = folder;
    run.common =
        mmap(NULL, sizeof(common_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(run.common != MAP_FAILED);
    if (run.layout == NETWORK)
        build_network(&run);
    else
        reserve_root(&run);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    pid_t pids[MAX_TEST_RANKS];
    int processes = run.layout == THREADS ? 1 : run.size;
    for (int i = 0; i < processes; i++) {
        CHECK((pids[i] = fork()) >= 0);
        if (pids[i] == 0)
            run_process(run, i, logs);
    }
    bool passed = await_ranks(&run, pids, processes);
    const char *output = read_text(text("%s/stdout", logs));
    if (passed && (waitpid(-1, NULL, WNOHANG) >= 0 || *output)) {
        printf("# a process was left behind, or there was standard output: %.200s\n", output);
        passed = false;
    }
    if (*run.common->remark)
        printf("# %s\n", run.common->remark);
    if (!passed) {
        printf("# seed %d\n", run.seed);
        print_logs(logs, processes);
    }
    nftw(logs, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    fflush(stdout);
    _exit(!passed);
}

/* In a process of its own, because looking for a GPU, say, must not be inherited by the ranks. */
static const char *ask_why_skipped(const test_t *test)
{
    static char reason[256];
    int ends[2];
    CHECK(pipe(ends) == 0);
    if (fork() == 0) {
        const char *answer = test->skip();
        _exit(answer && write(ends[1], answer, strlen(answer)) < 0);
    }
    close(ends[1]);
    ssize_t length = read(ends[0], reason, sizeof(reason) - 1);
    int how;
    CHECK(wait(&how) > 0 && how == 0 && length >= 0);
    close(ends[0]);
    reason[length] = '\0';
    return length ? reason : NULL;
}

static const char *why_skipped(const rank_t *run)
{
    const char *needed = run->layout & (SHM | THREADS) ? "shm" : "ucx";
    if (!strstr(BUILD_TEAM_LIBS, needed))
        return text("this build has no %s", needed);
    return run->test->skip ? ask_why_skipped(run->test) : NULL;
}

/* ---- All runs ---- */

typedef struct {
    char **words;
    bool quick, soak, list;
    const wire_t *wire;        /* or NULL */
    const char *only, *except; /* lists of files, or NULL */
    int count, failed;
} session_t;

/* Whether a list such as "failures,shrink" has the file that the run's name begins with. */
static bool lists_file(const char *list, const char *name)
{
    return strstr(text(",%s,", list), text(",%.*s,", (int)strcspn(name, "/"), name)) != NULL;
}

static void consider(session_t *session, rank_t run)
{
    const char *file = strrchr(run.test->file, '/') + 1;
    char name[256];
    text_format(name, sizeof(name), "%.*s/%s/%s/%s", (int)strcspn(file, "."), file, run.test->name,
                layout_names[__builtin_ctz(run.layout)],
                run.hosts ? text("hosts-%s", run.hosts) : text("%d", run.size));
    if (session->wire && !(session->wire->layouts & run.layout))
        return;
    if ((session->only && !lists_file(session->only, name)) ||
        (session->except && lists_file(session->except, name)))
        return;
    if (session->wire)
        text_append(name, sizeof(name), "/%s", session->wire->option + strlen("--"));
    for (char **word = session->words; *word; word++)
        if (!strstr(name, *word))
            return;
    if (session->quick && (!run.test->quick || run.size > 5))
        return;
    const char *skip = session->list ? "only listed" : why_skipped(&run);
    double start = clock_seconds();
    int how = 0;
    int seeds = session->quick ? min_int(run.test->seeds, 2) : run.test->seeds;
    for (; !skip && how == 0 && (run.seed == 0 || run.seed < seeds); run.seed++) {
        fflush(stdout);
        if (fork() == 0)
            supervise(run);
        CHECK(wait(&how) > 0);
        if (WIFEXITED(how) && WEXITSTATUS(how) == EXIT_SKIP)
            skip = "network namespaces need root";
    }
    session->failed += !skip && how != 0;
    printf("%sok %d - %s", skip || how == 0 ? "" : "not ", ++session->count, name);
    if (skip)
        printf(" # SKIP %s\n", skip);
    else
        printf(" (%.1f s)\n", clock_seconds() - start);
    fflush(stdout);
}

static void choose_wire(session_t *session, const char *option)
{
    for (const wire_t *wire = wires; wire < wires + COUNT_OF(wires); wire++) {
        if (strcmp(option, wire->option) != 0)
            continue;
        session->wire = wire;
        for (size_t i = 0; i < COUNT_OF(wire->variables) && wire->variables[i][0]; i++)
            setenv(wire->variables[i][0], wire->variables[i][1], true);
    }
}

int main(int argc, char **argv)
{
    static char *given[16];
    char *rest = argc > 1 ? NULL : getenv("JOBS");
    for (size_t i = 0; rest && i < COUNT_OF(given) - 1; i++)
        given[i] = strsep(&rest, " ");
    session_t session = {.words = argc > 1 ? argv + 1 : given};
    for (; *session.words && **session.words == '-'; session.words++) {
        session.quick |= strcmp(*session.words, "--quick") == 0;
        session.soak |= strcmp(*session.words, "--soak") == 0;
        session.list |= strcmp(*session.words, "--list") == 0;
        if (strncmp(*session.words, "--only=", strlen("--only=")) == 0)
            session.only = *session.words + strlen("--only=");
        if (strncmp(*session.words, "--except=", strlen("--except=")) == 0)
            session.except = *session.words + strlen("--except=");
        choose_wire(&session, *session.words);
    }
    for (const test_t *test = tests; test; test = test->next)
        for (layout_t layout = SHM; layout <= NETWORK; layout *= 2) {
            rank_t run = {.layout = layout, .test = test, .soak = session.soak};
            if (!((test->on ? test->on : SHM) & layout))
                continue;
            for (const int *size = test->ranks; (run.size = *size) != 0; size++)
                consider(&session, run);
            for (const char *const *hosts = test->hosts;
                 layout & (TCP | NETWORK) && hosts < test->hosts + COUNT_OF(test->hosts) && *hosts;
                 hosts++) {
                run.hosts = *hosts;
                run.size = (int)strlen(*hosts);
                consider(&session, run);
            }
        }
    printf("1..%d\n", session.count);
    return session.failed > 0 || session.count == 0;
}
