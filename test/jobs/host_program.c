/* What programs do around Tutti: they close their standard streams, trap on floating-point
 * exceptions, cancel threads, map memory, exit at any moment, and fork. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fenv.h>
#include <float.h>
#include <glob.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "model.h"

static void try_many_calls(tutti_team_t *team)
{
    for (uint64_t seed = 0; seed < 20; seed++) {
        spec_t spec = model_random(seed, me.size, 256 * KIB);
        OK(model_try(team, &spec));
    }
}

/* ---- Standard streams ---- */

typedef struct {
    unsigned streams; /* a bit for each */
    bool is_late;     /* they are closed after tutti_init */
} closing_t;

static void close_streams(unsigned streams)
{
    for (int stream = 0; stream <= STDERR_FILENO; stream++)
        if (streams >> stream & 1)
            close(stream);
}

static void work_without_streams(void *arg)
{
    const closing_t *closing = arg;
    int log = dup(STDERR_FILENO);
    close_streams(closing->is_late ? 0 : closing->streams);
    OK(join("LOG_LEVEL=debug", &me.world));
    meet();
    close_streams(closing->is_late ? closing->streams : 0);
    meet();
    OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALLV, TUTTI_INT32, .count = 99}));
    bool are_closed = true;
    for (int stream = 0; stream <= STDERR_FILENO; stream++)
        if (closing->streams >> stream & 1)
            are_closed &= write(stream, "text", 4) < 0 && errno == EBADF &&
                          read(stream, &(char){0}, 1) < 0 && errno == EBADF;
    CHECK(dup2(log, STDERR_FILENO) >= 0 && are_closed);
    model_sum(me.world);
    leave_job();
}

TEST(closed_standard_streams_stay_closed, .ranks = {4}, .on = SHM | TCP, .joins_itself = true)
{
    for (unsigned streams = 1; streams < 8; streams++) {
        text_format(me.doing, sizeof(me.doing), "with the streams %#x closed", streams);
        run_in_child(work_without_streams, &(closing_t){streams, .is_late = false});
        meet();
    }
    run_in_child(work_without_streams, &(closing_t){7, .is_late = true});
}

TEST(a_log_line_into_a_broken_pipe_is_only_lost, .ranks = {1}, .joins_itself = true)
{
    int ends[2];
    int log = dup(STDERR_FILENO);
    CHECK(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0 && close(ends[0]) == 0);
    tutti_status_t status = join("LOG_LEVEL=debug", &me.world);
    CHECK(dup2(log, STDERR_FILENO) >= 0 && ferror(stderr));
    OK(status);
}

/* ---- Floating-point traps ---- */

static const char *needs_traps(void)
{
    return feenableexcept(FE_DIVBYZERO) >= 0 ? NULL : "this processor has no floating-point traps";
}

static void end_well(int signal)
{
    _exit(signal != SIGFPE);
}

/* Even an inexact result traps, so the test itself must not compute. */
TEST(no_floating_point_trap_fires_within_tutti, .ranks = {3}, .hosts = {"001"}, .on = SHM | TCP,
     .joins_itself = true, .seeds = 2, .skip = needs_traps)
{
    static float values[1 << 16];
    const char *settings =
        text("PROGRESS=%s\nTRACE_DIR=%s\nEVENT_LOG=%s/events\nTIMEOUT=%s",
             me.seed ? "thread" : "caller", me.folder, me.folder, me.seed ? "never" : "30.1s");
    CHECK(feenableexcept(FE_ALL_EXCEPT) >= 0);
    OK(join(settings, &me.world));
    for (size_t count = 3; count < COUNT_OF(values); count *= 27) {
        values[0] = me.rank ? INFINITY : -INFINITY;
        values[1] = FLT_MAX;
        values[2] = FLT_TRUE_MIN;
        tutti_request_t *request;
        OK(tutti_allreduce(me.world, values, values, count, TUTTI_FLOAT32, TUTTI_AVG,
                           TUTTI_CALL(.request = &request, .timeout = 29.9)));
        tutti_progress(me.world);
        CHECK(tutti_wait_for(request, 0.001) >= 0);
        finish(request);
        uint32_t bits;
        memcpy(&bits, values, sizeof(bits));
        CHECK((bits & 0x7fffffff) > 0x7f800000);
    }
    FAILS(tutti_barrier(me.world, TUTTI_CALL(.timeout = NAN)), TUTTI_ERR_ARGUMENT, "timeout");
    tutti_team_t *team;
    int flag = 1;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    OK(tutti_team_set(team, "TIMEOUT", "0.3m"));
    OK(tutti_team_agree(team, &flag, NULL));
    OK(tutti_dump(team, text("%s/dump%d", me.folder, me.rank)));
    OK(tutti_barrier(me.world, NULL));
    OK(tutti_team_abort(team, "for the test"));
    FAILS(tutti_barrier(team, NULL), TUTTI_ERR_ABORTED, "for the test");
    OK(tutti_team_destroy(team));
    leave_job();
    volatile float third = 1;
    signal(SIGFPE, end_well);
    third /= 3;
    FAIL("the program's own trap is off, and gave %g", third);
}

/* ---- Cancelled threads ---- */

typedef struct {
    rank_t rank;
    tutti_team_t *team;
    tutti_request_t *request;
} worker_t;

static void *block_in_allreduce(void *arg)
{
    const worker_t *worker = arg;
    int values[KIB] = {0};
    tutti_allreduce(worker->team, values, values, KIB, TUTTI_INT32, TUTTI_SUM, NULL);
    return NULL;
}

static void *block_in_receive(void *arg)
{
    const worker_t *worker = arg;
    tutti_recv(worker->team, &(int){0}, 1, TUTTI_INT32, 1, 0, NULL);
    return NULL;
}

static void *block_in_wait(void *arg)
{
    const worker_t *worker = arg;
    tutti_wait(worker->request);
    return NULL;
}

static void cancel_after(double seconds, void *(*run)(void *), worker_t *worker)
{
    pthread_t thread;
    void *result;
    CHECK(pthread_create(&thread, NULL, run, worker) == 0);
    nap(seconds);
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
    CHECK(result == PTHREAD_CANCELED);
}

/* Before the call, while it spins, and while it sleeps. */
TEST(a_cancelled_blocking_call_aborts_its_team_and_no_other, .ranks = {2}, .on = SHM | TCP,
     .settings = "LOG_LEVEL=error\nRECORDER_SIZE=0", .skip = needs_plain_build)
{
    const double delays[] = {0, 1e-3, 0.05};
    for (size_t i = 0; i < COUNT_OF(delays); i++) {
        worker_t worker = {0};
        OK(tutti_team_split(me.world, 0, 0, &worker.team, NULL));
        if (me.rank == 0)
            cancel_after(delays[i], i % 2 ? block_in_receive : block_in_allreduce, &worker);
        while (tutti_team_status(worker.team) == TUTTI_OK)
            nap(1e-3);
        FAILS(tutti_barrier(worker.team, NULL), TUTTI_ERR_ABORTED, name_of(0), "was cancelled in");
        meet();
        OK(tutti_team_destroy(worker.team));
        model_sum(me.world);
    }
}

TEST(a_cancelled_wait_leaves_its_request_to_another_thread, .ranks = {2}, .on = SHM | TCP,
     .skip = needs_plain_build)
{
    worker_t worker = {0};
    if (me.rank == 1)
        meet();
    OK(tutti_barrier(me.world, TUTTI_CALL(.request = &worker.request)));
    if (me.rank == 0) {
        cancel_after(0.05, block_in_wait, &worker);
        meet();
    }
    finish(worker.request);
    model_sum(me.world);
}

static void *make_small_calls(void *arg)
{
    static int values[2 * KIB];
    const worker_t *worker = arg;
    pthread_cancel(pthread_self());
    tutti_broadcast(worker->team, values, 1, TUTTI_INT32, 0, NULL);
    for (int call = 0; call < 3; call++)
        tutti_broadcast(worker->team, values, COUNT_OF(values), TUTTI_INT32, 0, NULL);
    tutti_allreduce(worker->team, values, values, 1, TUTTI_INT32, TUTTI_SUM, NULL);
    pthread_testcancel();
    return NULL;
}

/* Such calls leave cancellation on. These wake a peer, take memory and find a mismatch. */
TEST(a_cancellation_waits_for_small_calls_in_shared_memory, .ranks = {2},
     .settings = "LOG_LEVEL=error\nRECORDER_SIZE=0", .skip = needs_plain_build)
{
    int values[2 * KIB];
    worker_t worker = {0};
    OK(tutti_team_split(me.world, 0, 0, &worker.team, NULL));
    if (me.rank == 0) {
        nap(0.1);
        cancel_after(0, make_small_calls, &worker);
    } else {
        OK(tutti_broadcast(worker.team, values, 1, TUTTI_INT32, 0, NULL));
        for (int call = 0; call < 3; call++)
            OK(tutti_broadcast(worker.team, values, COUNT_OF(values), TUTTI_INT32, 0, NULL));
    }
    FAILS(tutti_barrier(worker.team, NULL), TUTTI_ERR_MISMATCH, "different calls");
    meet();
    OK(tutti_team_destroy(worker.team));
    model_sum(me.world);
}

/* Between the calls it passes no cancellation point of its own. */
static void *work_while_cancelled(void *arg)
{
    me = ((const worker_t *)arg)->rank;
    pthread_cancel(pthread_self());
    tutti_team_t *team;
    tutti_ticket_t ticket;
    void *buffer;
    char path[PATH_MAX];
    text_format(path, sizeof(path), "%s/dump%d", me.folder, me.rank);
    bool has_worked = join(NULL, &me.world) == TUTTI_OK &&
                      tutti_team_split(me.world, 0, 0, &team, NULL) == TUTTI_OK &&
                      tutti_alloc(team, MIB, TUTTI_MEMORY_HOST, &buffer) == TUTTI_OK &&
                      tutti_free(buffer) == TUTTI_OK && tutti_dump(team, path) == TUTTI_OK &&
                      tutti_ticket_create(team, &ticket) == TUTTI_OK &&
                      tutti_team_agree(team, &(int){1}, NULL) == TUTTI_OK &&
                      tutti_team_destroy(team) == TUTTI_OK &&
                      tutti_team_destroy(me.world) == TUTTI_OK;
    me.common->words[me.rank] = has_worked;
    pthread_testcancel();
    return NULL;
}

TEST(other_calls_put_a_cancellation_off_until_they_return, .ranks = {2}, .on = SHM | TCP,
     .joins_itself = true, .settings = "NET_DEVICES=lo", .skip = needs_plain_build)
{
    cancel_after(0, work_while_cancelled, &(worker_t){.rank = me});
    CHECK(me.common->words[me.rank]);
}

/* ---- Exit ---- */

static void exit_at_once(int signal)
{
    (void)signal;
    exit_with_teams(); /* NOLINT(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): as programs
                          do */
}

static void destroy_world(void)
{
    tutti_status_t status = tutti_team_destroy(me.world);
    if (status != TUTTI_OK)
        FAILS(status, TUTTI_ERR_ABORTED, "signal handler");
}

typedef enum { ASLEEP, IN_SMALL_CALLS, IN_LARGE_CALLS, IN_MALLOC, ACTIVITIES } activity_t;

static _Noreturn void allocate_for_ever(void)
{
    for (size_t bytes = 2 * KIB;; bytes = 2 * KIB + (bytes * 31 + 7) % (60 * KIB)) {
        void *volatile block = malloc(bytes);
        free(block);
    }
}

static void exit_from_handler(void *arg)
{
    static int values[64 * KIB];
    int trial = *(const int *)arg;
    activity_t activity = trial % ACTIVITIES;
    if (trial / ACTIVITIES % 2)
        atexit(destroy_world);
    OK(join("LOG_LEVEL=error\nRECORDER_SIZE=0", &me.world));
    model_sum(me.world);
    if (me.rank == 0) {
        /* With these, as under ISO C's `signal`, nothing but the stack shows a handler. */
        struct sigaction action = {.sa_handler = exit_at_once,
                                   .sa_flags = SA_NODEFER | SA_RESETHAND};
        CHECK(sigaction(SIGALRM, &action, NULL) == 0);
        struct itimerval timer = {.it_value.tv_usec = (activity == ASLEEP ? 40000 : 2000) + trial};
        CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
        if (activity == IN_MALLOC)
            allocate_for_ever();
    }
    tutti_status_t status = TUTTI_OK;
    while (status == TUTTI_OK)
        status = activity == ASLEEP
                     ? tutti_recv(me.world, values, 1, TUTTI_INT32, 1 - me.rank, 0, NULL)
                     : tutti_allreduce(me.world, values, values,
                                       activity == IN_LARGE_CALLS ? COUNT_OF(values) : 1,
                                       TUTTI_INT32, TUTTI_MAX, NULL);
    CHECK(me.rank == 1 && (status == TUTTI_ERR_PEER_LOST || status == TUTTI_ERR_ABORTED));
}

TEST(a_signal_handler_may_exit_at_any_moment, .ranks = {2}, .on = SHM | TCP, .joins_itself = true,
     .skip = needs_plain_build, .seconds = 120)
{
    for (int trial = 0; trial < (me.soak ? 400 : 3 * ACTIVITIES); trial++) {
        text_format(me.doing, sizeof(me.doing), "in trial %d", trial);
        run_in_child(exit_from_handler, &trial);
        meet();
    }
}

static bool works_at_the_end;

static void work_in_exit_handler(void)
{
    try_many_calls(me.world);
    me.common->words[me.rank]++;
}

/* The program's destructors run after its exit handlers. */
__attribute__((destructor)) static void work_in_destructor(void)
{
    if (!works_at_the_end)
        return;
    CHECK(me.common->words[me.rank] == 1);
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    try_many_calls(team);
    OK(tutti_team_destroy(team));
    if (me.seed) {
        leave_job();
        OK(join(NULL, &me.world));
    }
    /* The last message has yet to leave when the process ends. */
    if (me.rank == 0)
        OK(tutti_send(me.world, &me.seed, 1, TUTTI_INT32, 1, 0, NULL));
    else
        OK(tutti_recv(me.world, &(int){0}, 1, TUTTI_INT32, 0, 0, NULL));
    if (me.rank == 1)
        FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, "left");
}

TEST(exit_handlers_and_destructors_may_make_calls, .ranks = {2}, .on = SHM | TCP,
     .joins_itself = true, .seeds = 2, .settings = "LOG_LEVEL=error")
{
    atexit(work_in_exit_handler);
    works_at_the_end = true;
    OK(join(NULL, &me.world));
    exit_with_teams();
}

static void meet_at_exit(void)
{
    meet();
}

static void fail_while_peer_waits(void)
{
    atexit(meet_at_exit);
    OK(join("LOG_LEVEL=error", &me.world));
    if (me.rank == 0)
        exit(3);
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, "left");
    meet();
}

/* The handler waits for the other ranks, like MPI_Finalize. */
TEST(a_failing_exit_tells_the_peers_before_older_handlers_run, .ranks = {2}, .joins_itself = true,
     .skip = needs_plain_build)
{
    pid_t child = fork();
    if (child == 0) {
        fail_while_peer_waits();
        _exit(EXIT_SUCCESS);
    }
    int how;
    CHECK(waitpid(child, &how, 0) == child && WEXITSTATUS(how) == (me.rank ? 0 : 3) &&
          WIFEXITED(how));
}

/* ---- Threads that map memory ---- */

/* Of the first instructions of the functions that UCX hooks. */
static uint64_t hash_libc(void)
{
    static const char *const names[] = {"mmap", "munmap", "mremap", "madvise", "brk", "sbrk"};
    void *libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        hash = hash_bytes(hash, dlsym(libc, names[i]), 16);
    dlclose(libc);
    return hash;
}

static void map_and_unmap(void)
{
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED && munmap(page, 1) == 0);
}

static void *map_until_told(void *is_done)
{
    while (!atomic_load((_Atomic bool *)is_done))
        map_and_unmap();
    return NULL;
}

static const char *needs_no_cached_device(void)
{
    glob_t found = {0};
    int result = glob("{/sys/class/infiniband/*,/dev/knem,/dev/xpmem,/dev/gdrdrv}", GLOB_BRACE,
                      NULL, &found);
    globfree(&found);
    return result == 0 ? "this host has a device for which UCX keeps a registration cache"
                       : needs_plain_build();
}

/* The crash takes a thousand starts or so, and so it is the cause that is checked. */
TEST(libc_is_not_rewritten_under_the_programs_threads, .ranks = {2}, .on = TCP,
     .joins_itself = true, .skip = needs_no_cached_device)
{
    uint64_t before = hash_libc();
    _Atomic bool is_done = false;
    pthread_t mapper;
    CHECK(pthread_create(&mapper, NULL, map_until_told, (void *)&is_done) == 0);
    OK(join(NULL, &me.world));
    is_done = true;
    CHECK(pthread_join(mapper, NULL) == 0);
    try_many_calls(me.world);
    CHECK(hash_libc() == before);
}

static void note_event(int type, void *event, void *is_heard)
{
    (void)type, (void)event;
    *(_Atomic bool *)is_heard = true;
}

TEST(a_program_that_turns_to_ucx_later_hears_of_munmap, .ranks = {2}, .on = TCP,
     .skip = needs_plain_build)
{
    enum { VM_UNMAPPED = 1 << 17 }; /* a ucm_event_type_t */
    typedef int8_t set_handler_t(int events, int priority, void (*)(int, void *, void *), void *);
    leave_job();
    void *ucm = dlopen("libucm.so.0", RTLD_LAZY | RTLD_NOLOAD);
    set_handler_t *set_handler = (set_handler_t *)dlsym(ucm, "ucm_set_event_handler");
    static _Atomic bool is_heard;
    CHECK(set_handler(VM_UNMAPPED, 0, note_event, (void *)&is_heard) == 0);
    map_and_unmap();
    CHECK(is_heard);
}

/* This job uses no cache, so the hooks can only have come as UCX was loaded. */
TEST(on_a_host_with_rdma_ucx_hooks_libc_as_early_as_it_can, .ranks = {2}, .on = TCP,
     .joins_itself = true, .skip = needs_namespaces)
{
    keep_mounts_private();
    shell("mount -t tmpfs none /sys/class && cd /sys/class && mkdir -p net infiniband/a/ports/1 && "
          "ln -s /sys/devices/virtual/net/lo net && echo '4: ACTIVE' >infiniband/a/ports/1/state");
    uint64_t before = hash_libc();
    OK(join("NET_DEVICES=lo", &me.world));
    CHECK(hash_libc() != before);
}

/* ---- Fork ---- */

static void run_new_job(void *is_refused)
{
    tutti_team_t *world;
    tutti_status_t status = join("TIMEOUT=20s", &world);
    if (*(const bool *)is_refused) {
        FAILS(status, TUTTI_ERR_CONFIG, "UCX cannot work in the child of a fork");
        return;
    }
    OK(status);
    try_many_calls(world);
    OK(tutti_team_destroy(world));
}

/* With the second seed only one rank is a child. */
TEST(a_childs_new_job_works_or_is_refused_by_name, .ranks = {2}, .on = SHM | TCP, .seeds = 2)
{
    model_sum(me.world);
    bool is_refused = me.layout == TCP;
    if (me.seed && me.rank == 0)
        run_new_job(&is_refused);
    else
        run_in_child(run_new_job, &is_refused);
    try_many_calls(me.world);
    leave_job();
    meet();
    run_in_child(run_new_job, &(bool){false});
}
