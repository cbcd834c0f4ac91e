#include "tools/launch.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/respawn.h"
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

static void set_number(const char *name, const char *prefix, int number)
{
    char text[64];
    text_format(text, sizeof(text), "%s%d", prefix, number);
    setenv(name, text, true);
}

static bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value;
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
    unsetenv("TUTTI_TICKET"); /* the ranks would join an outer job with it */
    set_number("TUTTI_ROOT", "127.0.0.1:", socket_address(fd, &(ip_t){0}));
    set_number("TUTTI_SIZE", "", ranks);
    char job_id[8];
    setting_in_force("JOB_ID", job_id, sizeof(job_id));
    if (!*job_id && !is_set("TUTTI_JOB_ID") && !is_set("SLURM_JOB_ID"))
        set_number("TUTTI_JOB_ID", "", getpid());
}

/* ---- Starting them ---- */

typedef struct {
    const launch_t *launch;
    pid_t launcher;
    cpu_set_t *cores; /* for each rank, or NULL */
    sigset_t mask;    /* the signals that were blocked at first */
    int signal_fd;
    respawn_t *respawn; /* or NULL */
    pid_t *pids;        /* 0 once a rank has ended; a replacement takes its place */
    int alive;
    int status;
    bool is_ending;        /* no more replacements are started */
    double deadline;       /* for the next signal */
    double stranded_since; /* see end_if_stranded; or INFINITY */
    int next_signal;
} job_t;

static void free_job(job_t *job)
{
    socket_close(&job->signal_fd);
    respawn_close(job->respawn);
    free(job->cores);
    free(job->pids);
}

static void become_rank(job_t *job, int rank)
{
    const launch_t *launch = job->launch;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 && rank == 0)
        refuse("the ranks will outlive this command if it is killed: %s", text_errno(errno));
    if (getppid() != job->launcher)
        _exit(EXIT_FAULT);
    set_number("TUTTI_RANK", "", rank);
    if (launch->hosts)
        set_number("TUTTI_HOST_ID", "", rank * launch->hosts / launch->ranks);
    if (job->respawn)
        respawn_set_variables(job->respawn, rank);
    else
        unsetenv(TUTTI_RESPAWN_ADDRESS); /* of an outer job */
    if (job->cores && sched_setaffinity(0, sizeof(*job->cores), &job->cores[rank]) != 0)
        refuse("rank %d stays unbound: %s", rank, text_errno(errno));
    if (rank > 0 && !freopen("/dev/null", "r", stdin))
        close(STDIN_FILENO);
    sigprocmask(SIG_SETMASK, &job->mask, NULL);
    free_job(job);
}

/* Returns true in the new process. */
static bool start_rank(job_t *job, int rank)
{
    pid_t pid = fork();
    if (pid == 0) {
        become_rank(job, rank);
        return true;
    }
    if (pid > 0) {
        job->pids[rank] = pid;
        job->alive++;
        return false;
    }
    refuse("cannot start rank %d: %s", rank, text_errno(errno));
    job->status = EXIT_FAULT;
    job->is_ending = true;
    job->deadline = 0;
    return false;
}

/* Returns true in a new process. */
static bool start_replacements(job_t *job)
{
    for (int rank; !job->is_ending && (rank = respawn_fill_slot(job->respawn)) >= 0;) {
        if (start_rank(job, rank))
            return true;
        if (job->pids[rank])
            refuse("started a replacement for rank %d (pid %d)", rank, job->pids[rank]);
    }
    return false;
}

/* ---- Watching them ---- */

static void signal_ranks(const job_t *job, int signal)
{
    for (int rank = 0; rank < job->launch->ranks; rank++)
        if (job->pids[rank] > 0 && kill(job->pids[rank], signal) != 0)
            refuse("cannot send rank %d a signal: %s", rank, text_errno(errno));
}

static void start_grace(job_t *job, double from)
{
    job->deadline = min_double(job->deadline, from + job->launch->grace);
    job->is_ending = true;
    if (job->respawn && job->status == 0)
        job->status = respawn_open_failure(job->respawn);
}

static void report_failure(const job_t *job, int rank, pid_t pid, int how)
{
    const char *who =
        job->respawn && respawn_is_replacement(job->respawn, rank) ? "the replacement for " : "";
    if (WIFSIGNALED(how))
        refuse("%srank %d (pid %d) was ended by signal %d (%s)", who, rank, pid, WTERMSIG(how),
               strsignal(WTERMSIG(how)));
    else
        refuse("%srank %d (pid %d) exited with status %d", who, rank, pid, WEXITSTATUS(how));
}

/* A stopped rank that the others have left out of their team would make the job seem to hang. */
static void report_if_only_stopped_are_left(const job_t *job)
{
    int last = -1;
    for (int rank = 0; rank < job->launch->ranks; rank++) {
        siginfo_t info = {0};
        if (job->pids[rank] == 0)
            continue;
        if (waitid(P_PID, (id_t)job->pids[rank], &info, WSTOPPED | WNOHANG | WNOWAIT) != 0 ||
            !info.si_pid)
            return;
        last = rank;
    }
    if (last >= 0 && !job->is_ending)
        refuse("waiting for rank %d (pid %d), which is stopped", last, job->pids[last]);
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
    int status = WIFSIGNALED(how) ? 128 + WTERMSIG(how) : WEXITSTATUS(how);
    ending_t ending = status ? ENDING_FINAL : ENDING_HARMLESS;
    if (job->respawn)
        ending = respawn_note_end(job->respawn, rank, status);
    if (ending == ENDING_HARMLESS)
        report_if_only_stopped_are_left(job);
    if (job->status || ending == ENDING_HARMLESS)
        return;
    report_failure(job, rank, pid, how);
    if (ending == ENDING_REPLACED && !job->is_ending)
        return;
    start_grace(job, clock_seconds());
    job->status = job->status ? job->status : status;
}

static void handle_signal(job_t *job, const struct signalfd_siginfo *info)
{
    int signal = (int)info->ssi_signo;
    if (signal == SIGCHLD) {
        int how;
        /* The signal names the child that ended first, which waitpid alone would not tell. */
        if (waitpid((pid_t)info->ssi_pid, &how, WNOHANG) > 0)
            note_end(job, (pid_t)info->ssi_pid, how);
        for (pid_t pid; (pid = waitpid(-1, &how, WNOHANG)) > 0;)
            note_end(job, pid, how);
        return;
    }
    /* Ctrl-C and the like have reached the ranks from the terminal already. */
    if (!(info->ssi_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT)))
        signal_ranks(job, signal);
    if (signal == SIGHUP || signal == SIGINT || signal == SIGQUIT || signal == SIGTERM)
        start_grace(job, clock_seconds());
}

/* A job is stranded if no rank has a ticket for a replacement, or if only replacements are left.
 * That ends the job, but only after the grace period: a process may be just about to join. */
static void end_if_stranded(job_t *job)
{
    double now = clock_seconds();
    bool is_stranded =
        !job->is_ending && (respawn_has_vacancy(job->respawn) || respawn_is_deserted(job->respawn));
    job->stranded_since = is_stranded ? min_double(job->stranded_since, now) : INFINITY;
    if (is_stranded && (job->alive == 0 || now >= job->stranded_since + job->launch->grace))
        start_grace(job, job->stranded_since);
}

static void end_ranks(job_t *job)
{
    if (job->next_signal == SIGTERM)
        refuse("ending the %d remaining rank%s", job->alive, job->alive == 1 ? "" : "s");
    signal_ranks(job, job->next_signal);
    job->next_signal = SIGKILL;
    job->deadline = clock_seconds() + TERMINATE_SECONDS;
}

/* Returns true in a replacement, and false once all ranks have ended. */
static bool watch(job_t *job)
{
    while (job->alive > 0) {
        struct pollfd polls[] = {{job->signal_fd, POLLIN, 0},
                                 {job->respawn ? respawn_descriptor(job->respawn) : -1, POLLIN, 0}};
        poll_until(polls, COUNT_OF(polls),
                   min_double(job->deadline, job->stranded_since + job->launch->grace));
        for (struct signalfd_siginfo info; read(job->signal_fd, &info, sizeof(info)) > 0;)
            handle_signal(job, &info);
        if (job->respawn) {
            respawn_read_notes(job->respawn);
            if (start_replacements(job))
                return true;
            end_if_stranded(job);
        }
        if (job->alive > 0 && clock_seconds() >= job->deadline)
            end_ranks(job);
    }
    return false;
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

static void catch_signals(job_t *job)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(passed_signals); i++) {
        struct sigaction action;
        /* Under nohup a hang-up is not meant for the job. */
        if (passed_signals[i] != SIGHUP ||
            (sigaction(SIGHUP, NULL, &action) == 0 && action.sa_handler != SIG_IGN))
            sigaddset(&signals, passed_signals[i]);
    }
    job->signal_fd = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    if (job->signal_fd < 0)
        fatal("cannot watch for signals: %s", text_errno(errno));
    signal(SIGCHLD, SIG_DFL);
    /* Blocked rather than ignored, which a replacement would inherit. */
    sigaddset(&signals, SIGPIPE);
    sigprocmask(SIG_BLOCK, &signals, &job->mask);
}

void launch_ranks(const launch_t *launch)
{
    if (launch->hosts > launch->ranks)
        usage_error("--hosts %d needs -n with at least as many ranks", launch->hosts);
    if (launch->ranks == 0)
        return;
    job_t job = {launch,
                 getpid(),
                 launch->bind ? share_cores(launch->ranks) : NULL,
                 .pids = must_allocate((size_t)launch->ranks, sizeof(pid_t)),
                 .deadline = INFINITY,
                 .stranded_since = INFINITY,
                 .next_signal = SIGTERM};
    describe_job(launch->ranks);
    if (launch->replacements > 0)
        job.respawn = respawn_open(launch->ranks, launch->replacements);
    catch_signals(&job);
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        refuse("processes that the ranks leave behind will not be ended: %s", text_errno(errno));
    fflush(NULL);
    for (int rank = 0; rank < launch->ranks && !job.is_ending; rank++)
        if (start_rank(&job, rank))
            return;
    if (watch(&job))
        return;
    int open_failure = job.respawn ? respawn_open_failure(job.respawn) : 0;
    if (open_failure)
        refuse("the job has ended before a replacement had joined it");
    job.status = job.status ? job.status : open_failure;
    end_orphans();
    free_job(&job);
    exit(job.status);
}
