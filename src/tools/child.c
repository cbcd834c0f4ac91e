/* The child stays in this process's group, so that it can read the terminal. A signal to the
 * whole group therefore reaches it directly, and must not be passed on: Open MPI takes a second
 * SIGINT or SIGTERM for an order to quit without cleaning up. A signal does not tell whom else it
 * was sent to, so an idle child in the same group, the witness, is asked whether it has got that
 * signal too. */
#include "tools/child.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "tools/tool.h"

/* Time for a sender that goes from process to process, as a batch system does, to reach the
 * witness. */
static const struct timespec witness_delay = {.tv_nsec = 50L * 1000 * 1000};

static const int passed_signals[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGUSR1,
                                     SIGUSR2, SIGALRM, SIGTSTP, SIGCONT};

pid_t child_fork(void)
{
    fflush(NULL);
    pid_t pid = fork();
    if (pid < 0)
        fatal("cannot start a process: %s", text_errno(errno));
    return pid;
}

void child_connect(int ends[2])
{
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        fatal("cannot make a pair of sockets: %s", text_errno(errno));
}

void child_reap(pid_t pid)
{
    while (waitpid(pid, NULL, 0) < 0 && errno == EINTR)
        continue;
}

void child_become(char **command)
{
    execvp(command[0], command);
    refuse("cannot run %s: %s", command[0], text_errno(errno));
    _exit(EXIT_CANNOT_RUN);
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

static void pass_on(const char *name, pid_t target, int witness, int signal)
{
    bool was_for_group = witness_has_got(witness, (unsigned char)signal);
    if (was_for_group)
        take_if_pending(signal); /* timeout(1) signals its child, and then the group */
    bool has_it = was_for_group && getpgid(target) == getpgrp();
    if (!has_it && kill(target, signal) != 0 && errno != ESRCH)
        refuse("cannot send %s a signal: %s", name, text_errno(errno));
    sigset_t pending;
    if (signal == SIGTSTP && sigpending(&pending) == 0 && !sigismember(&pending, SIGCONT))
        take_default_action(SIGTSTP);
}

/* ---- Running it ---- */

static pid_t start(char **command, const sigset_t *mask)
{
    pid_t parent = getpid(), pid = child_fork();
    if (pid > 0)
        return pid;
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0)
        refuse("the job will outlive this command if it is killed: %s", text_errno(errno));
    if (getppid() != parent)
        _exit(EXIT_FAULT);
    sigprocmask(SIG_SETMASK, mask, NULL);
    child_become(command);
}

int child_run(char **command, char **own_arguments, pid_t (*find_target)(pid_t child))
{
    sigset_t signals = set_of(SIGCHLD), mask;
    for (size_t i = 0; i < COUNT_OF(passed_signals); i++)
        sigaddset(&signals, passed_signals[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &mask);

    /* The witness comes second, so that it gets no signal that the child has missed. */
    pid_t pid = start(command, &mask);
    int ends[2];
    child_connect(ends);
    pid_t witness = child_fork();
    close(ends[witness == 0 ? 0 : 1]);
    if (witness == 0)
        become_witness(ends[1], own_arguments);

    int how = 0;
    for (pid_t ended; (ended = waitpid(pid, &how, WNOHANG)) != pid;) {
        if (ended < 0)
            fatal("cannot wait for %s: %s", command[0], text_errno(errno));
        int received = sigwaitinfo(&signals, NULL);
        if (received > 0 && received != SIGCHLD)
            pass_on(command[0], find_target ? find_target(pid) : pid, ends[0], received);
    }
    close(ends[0]);
    child_reap(witness);
    return how;
}

void child_end_alike(int how)
{
    if (WIFEXITED(how))
        exit(WEXITSTATUS(how));
    (void)prctl(PR_SET_DUMPABLE, 0); /* at worst, a second core file is written */
    signal(WTERMSIG(how), SIG_DFL);
    take_default_action(WTERMSIG(how));
    exit(128 + WTERMSIG(how));
}
