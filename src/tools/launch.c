#include "tools/launch.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/tool.h"
#include "utils/hmac.h"
#include "utils/socket.h"

#define TERMINATE_SECONDS 2.0

static const int passed_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/* ---- Setting the ranks up ---- */

/* An equal share of the allowed cores for each rank, or NULL if there are too few. */
static cpu_set_t *share_cores(int ranks)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0)
        return NULL;
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    hwloc_topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_ALL);
    cpu_set_t *shares = NULL;
    if (set && hwloc_topology_load(topology) == 0 && hwloc_topology_is_thissystem(topology) &&
        hwloc_get_cpubind(topology, set, 0) == 0 &&
        hwloc_topology_restrict(topology, set, 0) == 0) {
        int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
        int cores = (int)hwloc_get_nbobjs_by_depth(topology, depth);
        shares = ranks <= cores ? must_allocate((size_t)ranks, sizeof(*shares)) : NULL;
        for (int rank = 0; shares && rank < ranks; rank++) {
            hwloc_bitmap_zero(set);
            for (int core = rank * cores / ranks; core < (rank + 1) * cores / ranks; core++)
                hwloc_bitmap_or(set, set,
                                hwloc_get_obj_by_depth(topology, depth, (unsigned)core)->cpuset);
            hwloc_cpuset_to_glibc_sched_affinity(topology, set, &shares[rank], sizeof(*shares));
        }
    }
    hwloc_bitmap_free(set);
    hwloc_topology_destroy(topology);
    return shares;
}

static void set_number(const char *name, const char *prefix, int number, bool overwrite)
{
    char text[64];
    text_format(text, sizeof(text), "%s%d", prefix, number);
    setenv(name, text, overwrite);
}

/* The port stays bound, so that no other job is given it; rank 0 may listen on it all the same. */
static void describe_job(int ranks)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET,
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    uint64_t secret[2];
    if (fd < 0 || bind(fd, (struct sockaddr *)&loopback, sizeof(loopback)) != 0 ||
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        !random_bytes(secret, sizeof(secret)))
        fatal("cannot get a port on the loopback interface: %s", text_errno(errno));
    char key[40];
    text_format(key, sizeof(key), "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
    setenv("TUTTI_JOB_KEY", key, true);
    set_number("TUTTI_ROOT", "127.0.0.1:", socket_address(fd, &(ip_t){0}), true);
    set_number("TUTTI_SIZE", "", ranks, true);
    if (!getenv("SLURM_JOB_ID"))
        set_number("TUTTI_JOB_ID", "", getpid(), false);
}

static void become_rank(int rank, pid_t launcher, const cpu_set_t *cores, const sigset_t *mask)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != launcher)
        _exit(EXIT_FAULT);
    set_number("TUTTI_RANK", "", rank, true);
    if (cores)
        sched_setaffinity(0, sizeof(*cores), cores);
    if (rank > 0 && !freopen("/dev/null", "r", stdin))
        close(STDIN_FILENO);
    sigprocmask(SIG_SETMASK, mask, NULL);
}

/* ---- Watching them ---- */

typedef struct {
    const launch_t *launch;
    pid_t *pids; /* 0 once a rank has ended */
    int alive;
    int status;
    double deadline;
    int next_signal;
} job_t;

static void signal_ranks(const job_t *job, int signal)
{
    for (int rank = 0; rank < job->launch->ranks; rank++)
        if (job->pids[rank] > 0)
            kill(job->pids[rank], signal);
}

static void start_grace(job_t *job)
{
    job->deadline = min_double(job->deadline, clock_seconds() + job->launch->grace);
}

static void note_end(job_t *job, pid_t pid, int how)
{
    int rank = 0;
    while (rank < job->launch->ranks && job->pids[rank] != pid)
        rank++;
    if (rank == job->launch->ranks)
        return;
    job->pids[rank] = 0;
    job->alive--;
    if (job->status || how == 0)
        return;
    job->status = WIFSIGNALED(how) ? 128 + WTERMSIG(how) : WEXITSTATUS(how);
    if (WIFSIGNALED(how))
        fprintf(stderr, "tutti run: rank %d (pid %d) was ended by signal %d (%s)\n", rank, pid,
                WTERMSIG(how), strsignal(WTERMSIG(how)));
    else
        fprintf(stderr, "tutti run: rank %d (pid %d) exited with status %d\n", rank, pid,
                job->status);
    start_grace(job);
}

static void watch(job_t *job, const sigset_t *signals)
{
    while (job->alive > 0) {
        siginfo_t info;
        int milliseconds = milliseconds_until(job->deadline);
        int signal =
            sigtimedwait(signals, &info,
                         &(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000L});
        int how;
        /* The signal names the child that ended first, which waitpid alone would not tell. */
        if (signal == SIGCHLD && waitpid(info.si_pid, &how, WNOHANG) > 0)
            note_end(job, info.si_pid, how);
        for (pid_t pid; signal == SIGCHLD && (pid = waitpid(-1, &how, WNOHANG)) > 0;)
            note_end(job, pid, how);
        /* Ctrl-C and the like have reached the ranks from the terminal already. */
        if (signal > 0 && signal != SIGCHLD &&
            !(info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT)))
            signal_ranks(job, signal);
        if (signal == SIGHUP || signal == SIGINT || signal == SIGQUIT || signal == SIGTERM)
            start_grace(job);
        if (job->alive > 0 && clock_seconds() >= job->deadline) {
            if (job->next_signal == SIGTERM)
                fprintf(stderr, "tutti run: ending the %d remaining rank%s\n", job->alive,
                        job->alive == 1 ? "" : "s");
            signal_ranks(job, job->next_signal);
            job->next_signal = SIGKILL;
            job->deadline = clock_seconds() + TERMINATE_SECONDS;
        }
    }
}

static bool is_child(const char *pid)
{
    char path[300];
    text_format(path, sizeof(path), "/proc/%s/stat", pid);
    buffer_t stat = {0};
    const char *after_name =
        buffer_read_file(&stat, path, 4 * KIB) == 0 ? strrchr(stat.data, ')') : NULL;
    bool child =
        after_name && strlen(after_name) > 4 && strtol(after_name + 4, NULL, 10) == getpid();
    buffer_free(&stat);
    return child;
}

/* What the ranks started and left behind has become this process's children. */
static void end_orphans(void)
{
    for (bool found = true; found && waitpid(-1, NULL, WNOHANG) >= 0;) {
        DIR *processes = opendir("/proc");
        found = false;
        for (struct dirent *entry; processes && (entry = readdir(processes)) != NULL;) {
            int pid;
            if (text_to_int(entry->d_name, 1, INT32_MAX, &pid) && is_child(entry->d_name) &&
                kill(pid, SIGKILL) == 0)
                found |= waitpid(pid, NULL, 0) > 0;
        }
        if (processes)
            closedir(processes);
    }
}

void launch_option(launch_t *launch, int option)
{
    if (option == 'n')
        launch->ranks = option_int("-n", 1, LAUNCH_MAX_RANKS);
    else if (option == 'H')
        launch->hosts = option_int("--hosts", 1, LAUNCH_MAX_RANKS);
}

void launch_ranks(const launch_t *launch)
{
    if (launch->hosts > launch->ranks)
        usage_error("--hosts %d needs -n with at least as many ranks", launch->hosts);
    if (launch->ranks == 0)
        return;
    cpu_set_t *cores = launch->bind ? share_cores(launch->ranks) : NULL;
    job_t job = {launch, must_allocate((size_t)launch->ranks, sizeof(pid_t)), .deadline = INFINITY,
                 .next_signal = SIGTERM};
    describe_job(launch->ranks);
    sigset_t signals;
    sigset_t before;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(passed_signals); i++) {
        struct sigaction action;
        /* Under nohup a hang-up is not meant for the job. */
        if (passed_signals[i] != SIGHUP ||
            (sigaction(SIGHUP, NULL, &action) == 0 && action.sa_handler != SIG_IGN))
            sigaddset(&signals, passed_signals[i]);
    }
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    fflush(NULL);
    pid_t launcher = getpid();
    for (; job.alive < launch->ranks; job.alive++) {
        pid_t pid = job.pids[job.alive] = fork();
        if (pid == 0) {
            if (launch->hosts)
                set_number("TUTTI_HOST_ID", "", job.alive * launch->hosts / launch->ranks, true);
            become_rank(job.alive, launcher, cores ? &cores[job.alive] : NULL, &before);
            free(cores);
            free(job.pids);
            return;
        }
        if (pid < 0) {
            fprintf(stderr, "tutti run: cannot start rank %d: %s\n", job.alive, text_errno(errno));
            job.status = EXIT_FAULT;
            job.deadline = 0;
            break;
        }
    }
    signal(SIGPIPE, SIG_IGN);
    watch(&job, &signals);
    end_orphans();
    free(cores);
    free(job.pids);
    exit(job.status);
}
