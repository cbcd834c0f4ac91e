/* The launcher stays in this process's group, so that it can read the terminal. A signal to the
 * whole group therefore reaches it directly, and must not be passed on: Open MPI takes a second
 * SIGINT or SIGTERM for an order to quit without cleaning up. A signal does not tell whom else it
 * was sent to, so an idle child in the same group, the witness, is asked whether it has got that
 * signal too. */
#include "tools/mpirun/launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "tools/tool.h"

enum { EXIT_CANNOT_RUN = 127 };

/* Time for a sender that goes from process to process, as a batch system does, to reach the
 * witness. */
static const struct timespec witness_delay = {.tv_nsec = 50L * 1000 * 1000};

static const int passed_signals[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGUSR1,
                                     SIGUSR2, SIGALRM, SIGTSTP, SIGCONT};

/* ---- Finding it ---- */

/* The first row whose text is in the answer to --version counts. */
static const struct {
    const char *text;
    launcher_kind_t kind;
} signatures[] = {
    {"(Open MPI) 4.", LAUNCHER_OPEN_MPI_4},  {"(OpenRTE) 4.", LAUNCHER_OPEN_MPI_4},
    {"(Open MPI) 5.", LAUNCHER_OPEN_MPI_5},  {"Intel(R) MPI", LAUNCHER_INTEL},
    {"HYDRA build details", LAUNCHER_HYDRA},
};

static bool search_path(const char *name, char *path)
{
    const char *folder = getenv("PATH");
    for (folder = folder ? folder : "/bin:/usr/bin";; folder++) {
        int length = (int)strcspn(folder, ":");
        struct stat file;
        text_format(path, PATH_MAX, "%.*s%s/%s", length, folder, length ? "" : ".", name);
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0)
            return true;
        folder += length;
        if (!*folder)
            return false;
    }
}

static pid_t must_fork(void)
{
    fflush(NULL);
    pid_t pid = fork();
    if (pid < 0)
        fatal("cannot start a process: %s", text_errno(errno));
    return pid;
}

static void must_connect(int ends[2])
{
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        fatal("cannot make a pair of sockets: %s", text_errno(errno));
}

static void reap(pid_t pid)
{
    while (waitpid(pid, NULL, 0) < 0 && errno == EINTR)
        continue;
}

static _Noreturn void become(char **command)
{
    execvp(command[0], command);
    refuse("cannot run %s: %s", command[0], text_errno(errno));
    _exit(EXIT_CANNOT_RUN);
}

static void ask_version(const char *name, buffer_t *answer)
{
    int ends[2];
    must_connect(ends);
    pid_t pid = must_fork();
    if (pid == 0) {
        /* The input is the job's, so the question must not use any of it up. */
        int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
        if (dup2(nothing, STDIN_FILENO) < 0 || dup2(ends[1], STDOUT_FILENO) < 0 ||
            dup2(ends[1], STDERR_FILENO) < 0)
            _exit(EXIT_CANNOT_RUN);
        become((char *[]){(char *)name, "--version", NULL});
    }
    close(ends[1]);
    char piece[4096];
    for (ssize_t bytes; (bytes = read(ends[0], piece, sizeof(piece))) > 0;)
        buffer_add(answer, piece, (size_t)bytes);
    close(ends[0]);
    reap(pid);
}

void launcher_find(mpi_launcher_t *launcher)
{
    launcher->name = search_path("mpirun", launcher->path) ? "mpirun" : "mpiexec";
    if (!search_path(launcher->name, launcher->path))
        fatal("there is no mpirun or mpiexec on the PATH; add the bin folder of your MPI to it");
    buffer_t answer = {0};
    ask_version(launcher->name, &answer);
    launcher->kind = LAUNCHER_UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(signatures) && launcher->kind == LAUNCHER_UNKNOWN; i++)
        if (answer.data && strstr(answer.data, signatures[i].text))
            launcher->kind = signatures[i].kind;
    buffer_free(&answer);
}

/* ---- Passing signals on ---- */

static sigset_t set_of(int signal)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return set;
}

static bool take_if_pending(int signal)
{
    sigset_t set = set_of(signal);
    return sigtimedwait(&set, NULL, &(struct timespec){0}) == signal;
}

static void take_default_action(int signal)
{
    sigset_t set = set_of(signal);
    raise(signal);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    sigprocmask(SIG_BLOCK, &set, NULL);
}

/* The witness drops its name, or a signal sent by name would pass for one to the group. */
static _Noreturn void become_witness(int fd, char **own_arguments)
{
    (void)prctl(PR_SET_NAME, "witness"); /* it cannot fail for a valid string */
    memset(program_invocation_name, 0, strlen(program_invocation_name));
    for (char **argument = own_arguments; *argument; argument++)
        memset(*argument, 0, strlen(*argument));
    for (unsigned char signal; read(fd, &signal, 1) == 1;) {
        nanosleep(&witness_delay, NULL);
        bool has_got_it = take_if_pending(signal);
        if (send(fd, &has_got_it, 1, MSG_NOSIGNAL) != 1)
            break;
    }
    _exit(EXIT_SUCCESS);
}

static bool witness_has_got(int fd, unsigned char signal)
{
    bool has_got_it = false;
    return send(fd, &signal, 1, MSG_NOSIGNAL) == 1 && read(fd, &has_got_it, 1) == 1 && has_got_it;
}

/* Intel's mpirun is a script that would die of a signal, and leave its mpiexec.hydra running. */
static pid_t find_hydra_below(pid_t script)
{
    char path[64];
    buffer_t children = {0}, name = {0};
    pid_t found = script;
    text_format(path, sizeof(path), "/proc/%d/task/%d/children", script, script);
    if (buffer_read_file(&children, path, 4 * KIB) == 0 && children.bytes) {
        pid_t child = (pid_t)strtol(children.data, NULL, 10);
        text_format(path, sizeof(path), "/proc/%d/comm", child);
        if (buffer_read_file(&name, path, KIB) == 0 && name.bytes &&
            strcmp(name.data, "mpiexec.hydra\n") == 0)
            found = child;
    }
    buffer_free(&children);
    buffer_free(&name);
    return found;
}

static void pass_on(const mpi_launcher_t *launcher, pid_t pid, int witness, int signal)
{
    bool was_for_group = witness_has_got(witness, (unsigned char)signal);
    if (was_for_group)
        take_if_pending(signal); /* timeout(1) signals its child, and then the group */
    pid_t target = launcher->kind == LAUNCHER_INTEL ? find_hydra_below(pid) : pid;
    bool has_it = was_for_group && getpgid(target) == getpgrp();
    if (!has_it && kill(target, signal) != 0 && errno != ESRCH)
        refuse("cannot send %s a signal: %s", launcher->name, text_errno(errno));
    sigset_t pending;
    if (signal == SIGTSTP && sigpending(&pending) == 0 && !sigismember(&pending, SIGCONT))
        take_default_action(SIGTSTP);
}

/* ---- Running it ---- */

static pid_t start_launcher(char **command, const sigset_t *mask)
{
    pid_t parent = getpid(), pid = must_fork();
    if (pid > 0)
        return pid;
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0)
        refuse("the job will outlive this command if it is killed: %s", text_errno(errno));
    if (getppid() != parent)
        _exit(EXIT_FAULT);
    sigprocmask(SIG_SETMASK, mask, NULL);
    become(command);
}

int launcher_run(const mpi_launcher_t *launcher, char **command, char **own_arguments)
{
    sigset_t signals = set_of(SIGCHLD), mask;
    for (size_t i = 0; i < COUNT_OF(passed_signals); i++)
        sigaddset(&signals, passed_signals[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &mask);

    /* The witness comes second, so that it gets no signal that the launcher has missed. */
    pid_t pid = start_launcher(command, &mask);
    int ends[2];
    must_connect(ends);
    pid_t witness = must_fork();
    close(ends[witness == 0 ? 0 : 1]);
    if (witness == 0)
        become_witness(ends[1], own_arguments);

    int how = 0;
    for (pid_t ended; (ended = waitpid(pid, &how, WNOHANG)) != pid;) {
        if (ended < 0)
            fatal("cannot wait for %s: %s", launcher->name, text_errno(errno));
        int received = sigwaitinfo(&signals, NULL);
        if (received > 0 && received != SIGCHLD)
            pass_on(launcher, pid, ends[0], received);
    }
    close(ends[0]);
    reap(witness);
    return how;
}

void launcher_end_alike(int how)
{
    if (WIFEXITED(how))
        exit(WEXITSTATUS(how));
    (void)prctl(PR_SET_DUMPABLE, 0); /* at worst, a second core file is written */
    signal(WTERMSIG(how), SIG_DFL);
    take_default_action(WTERMSIG(how));
    exit(128 + WTERMSIG(how));
}
