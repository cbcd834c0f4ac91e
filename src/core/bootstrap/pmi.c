/* The mpiexec of MPICH and of Intel MPI, through version 1 of the PMI wire protocol. A request is
 * a line of words "name=value", and so is its answer. For each job, all ranks say
 *
 *   init, get_my_kvsname, put (rank 0), barrier_in, get (the others)
 *
 * A rank has one connection, which it shares with its forked children and with any MPI in it. So:
 * - Nothing is read beyond an answer, and the descriptor's flags stay as they are.
 * - The launcher ends the job if a rank that has spoken hangs up without `finalize`, and hangs up
 *   itself after one. That word therefore waits until the process exits, and is left to an MPI that
 *   has been started.
 * - After a request that got no answer, the connection is not used for another job. */
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/bootstrap/launcher.h"
#include "utils/caller.h"
#include "utils/launchers.h"
#include "utils/text.h"

#define ADVICE "set TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT instead"
/* The timeout of requests at exit and before a fork, which the program has not asked for. */
#define BRIEF_SECONDS 2.0
/* The priority that runs before and after the program's own, where Tutti is linked statically. */
#define OUTERMOST 101
/* Stands for a space in a value. */
#define SPACE '|'

enum { LINE_BYTES = 1024, MAX_ADDRESSES = 4 };
/* MPI_Init comes early in a program, so its connection to PMI_PORT is among these. */
enum { SEARCHED_DESCRIPTORS = 1024 };

typedef struct {
    atomic_int jobs;
    atomic_bool has_spoken, is_busy;
} history_t;

/* Shared with forked children, where that is possible. */
static history_t own_history;
static history_t *history = &own_history;

/* The descriptor that this file finalizes: PMI_FD, or its own connection to PMI_PORT. */
static struct {
    int fd;
    ino_t inode; /* tells it from a later file with the same number */
    pid_t owner;
} connection = {.fd = -1};

typedef struct {
    int fd;
    double deadline;
    char answer[LINE_BYTES];
    char space[LINE_BYTES / 4]; /* the name of the job's keys */
} talk_t;

/* ---- Lines. These return 0 or an errno value. ---- */

static int await(const talk_t *talk, short events)
{
    if (errno != EAGAIN && errno != EINTR)
        return errno;
    if (clock_seconds() >= talk->deadline)
        return ETIMEDOUT;
    int ready = poll(&(struct pollfd){talk->fd, events, 0}, 1, milliseconds_until(talk->deadline));
    return ready < 0 && errno != EINTR ? errno : 0;
}

static int send_line(const talk_t *talk, const char *line)
{
    int error = 0;
    while (*line && !error) {
        ssize_t sent = send(talk->fd, line, strlen(line), MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent >= 0)
            line += sent;
        else
            error = await(talk, POLLOUT);
    }
    return error;
}

static int receive_line(talk_t *talk)
{
    int error = 0;
    for (size_t length = 0; length < LINE_BYTES && !error;) {
        ssize_t got = recv(talk->fd, &talk->answer[length], 1, MSG_DONTWAIT);
        if (got <= 0) {
            error = got == 0 ? ECONNRESET : await(talk, POLLIN);
        } else if (talk->answer[length++] == '\n') {
            talk->answer[length - 1] = '\0';
            return 0;
        }
    }
    return error ? error : EPROTO;
}

/* Returns whether the answer has that word. */
static bool find_word(const talk_t *talk, const char *name, char *value, size_t capacity)
{
    size_t length = strlen(name);
    for (const char *word = talk->answer; *word; word += strspn(word, " ")) {
        size_t end = strcspn(word, " ");
        if (strncmp(word, name, length) == 0 && word[length] == '=') {
            text_format(value, capacity, "%.*s", (int)(end - length - 1), word + length + 1);
            return true;
        }
        word += end;
    }
    return false;
}

/* ---- Requests ---- */

static tutti_status_t explain(int error)
{
    if (error == ETIMEDOUT)
        return error_set(TUTTI_ERR_TIMEOUT, "the launcher's PMI server does not answer");
    if (error == EPIPE || error == ECONNRESET)
        return error_set(TUTTI_ERR_CONFIG,
                         "the launcher has closed its PMI connection, as it does after "
                         "MPI_Finalize or once an earlier program of this rank has ended; " ADVICE);
    return error_system(error, "cannot talk to the launcher's PMI server");
}

static tutti_status_t expect(talk_t *talk, const char *command)
{
    int error = receive_line(talk);
    if (error)
        return explain(error);
    char word[64];
    if (!find_word(talk, "cmd", word, sizeof(word)) || strcmp(word, command) != 0 ||
        (find_word(talk, "rc", word, sizeof(word)) && strcmp(word, "0") != 0))
        return error_set(TUTTI_ERR_SYSTEM,
                         "the launcher's PMI server answers \"%.100s\" where %s was due; " ADVICE,
                         talk->answer, command);
    return TUTTI_OK;
}

PRINTF_LIKE(3, 4)
static tutti_status_t ask(talk_t *talk, const char *expected, const char *format, ...)
{
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    history->has_spoken = true;
    int error = send_line(talk, line);
    return error ? explain(error) : expect(talk, expected);
}

/* ---- The connection ---- */

static void adopt(int fd)
{
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0)
        return;
    connection.fd = fd;
    connection.inode = file.st_ino;
    connection.owner = getpid();
}

static bool is_open(void)
{
    struct stat file;
    return connection.fd >= 0 && fstat(connection.fd, &file) == 0 && S_ISSOCK(file.st_mode) &&
           file.st_ino == connection.inode;
}

static bool has_started_mpi(void)
{
    /* Python loads its MPI privately. */
    void *library = dlopen("libmpi.so.12", RTLD_LAZY | RTLD_NOLOAD);
    int (*initialized)(int *);
    *(void **)&initialized = dlsym(library ? library : RTLD_DEFAULT, "MPI_Initialized");
    int flag = 0;
    return initialized && initialized(&flag) == 0 && flag;
}

/* A destructor runs after the exit handlers, which may still start or finalize MPI. */
__attribute__((destructor(OUTERMOST))) static void finalize(void)
{
    SET_CALLER_ASIDE();
    if (!history->has_spoken || connection.owner != getpid() || !is_open() || has_started_mpi())
        return;
    talk_t talk = {connection.fd, clock_seconds() + BRIEF_SECONDS, "", ""};
    if (ask(&talk, "finalize_ack", "cmd=finalize\n") != TUTTI_OK)
        socket_close(&connection.fd);
}

/* The launcher answers a rank on its latest connection only, so an MPI's has to be shared. */
static int find_connection_of_mpi(const ip_t *addresses, int count, int port)
{
    for (int fd = 0; fd < SEARCHED_DESCRIPTORS; fd++) {
        struct sockaddr_in6 peer = {0}; /* both families keep the port in the same place */
        if ((fd == connection.fd && is_open()) ||
            getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)}) != 0 ||
            ntohs(peer.sin6_port) != port)
            continue;
        ip_t ip = ip_of((struct sockaddr *)&peer);
        for (int i = 0; i < count; i++)
            if (ip_equal(&ip, &addresses[i]))
                return fd;
    }
    return -1;
}

static int connect_to(talk_t *talk, endpoint_t endpoint)
{
    if ((talk->fd = socket_connect(&endpoint)) < 0)
        return errno;
    errno = EAGAIN;
    int error = await(talk, POLLOUT);
    if (error || (error = socket_error(talk->fd)) != 0)
        socket_close(&talk->fd);
    adopt(talk->fd);
    return error;
}

static tutti_status_t reach_port(talk_t *talk)
{
    const char *given = launchers_variable("PMI_PORT");
    const char *colon = strrchr(given, ':');
    char host[NI_MAXHOST];
    text_format(host, sizeof(host), "%.*s", colon ? (int)(colon - given) : 0, given);
    int port;
    unsigned scope;
    ip_t addresses[MAX_ADDRESSES];
    int count = colon && text_to_int(colon + 1, 1, 65535, &port)
                    ? socket_resolve(host, 0, addresses, MAX_ADDRESSES, &scope)
                    : EAI_NONAME;
    if (count <= 0)
        return error_set(TUTTI_ERR_CONFIG, "cannot resolve the launcher's PMI_PORT=%.200s; " ADVICE,
                         given);
    talk->fd = find_connection_of_mpi(addresses, count, port);
    if (talk->fd < 0 && is_open())
        talk->fd = connection.fd;
    int error = 0;
    for (int i = 0; i < count && talk->fd < 0; i++)
        error = connect_to(talk, endpoint_from_ip(&addresses[i], scope, port));
    return error ? error_system(error, "cannot connect to the launcher's PMI_PORT=%.200s", given)
                 : TUTTI_OK;
}

/* Follow it with end_talk if it succeeds. */
static tutti_status_t begin_talk(talk_t *talk, double deadline)
{
    *talk = (talk_t){.fd = -1, .deadline = deadline};
    if (atomic_exchange(&history->is_busy, true))
        return error_set(TUTTI_ERR_CONFIG,
                         "another tutti_init of this rank waits for the launcher's PMI server, or "
                         "has given up on it; " ADVICE);
    tutti_status_t status = TUTTI_OK;
    if (!*launchers_variable("PMI_FD"))
        status = reach_port(talk);
    else if (is_open())
        talk->fd = connection.fd;
    else
        status = explain(EPIPE);
    history->is_busy = status == TUTTI_OK;
    return status;
}

static tutti_status_t end_talk(tutti_status_t status)
{
    history->is_busy = status == TUTTI_ERR_TIMEOUT;
    return status;
}

/* A connection that a child had made would end with the child, and the job with it. If this fails,
 * the child tries again and has the error. */
static void connect_before_fork(void)
{
    SET_CALLER_ASIDE();
    talk_t talk;
    if (is_open() || begin_talk(&talk, clock_seconds() + BRIEF_SECONDS) != TUTTI_OK)
        return;
    history->has_spoken = true;
    end_talk(TUTTI_OK);
}

/* Before the program can fork, or MPI_Finalize can free the descriptor's number. Short of memory
 * here, only the first job in a child works. */
__attribute__((constructor(OUTERMOST))) static void notice_launcher(void)
{
    if (*launchers_variable("PMI_FD"))
        adopt(launchers_pmi_descriptor());
    else if (!*launchers_variable("PMI_PORT") || !*launchers_variable("PMI_ID") ||
             pthread_atfork(connect_before_fork, NULL, NULL) != 0)
        return;
    void *shared =
        mmap(NULL, sizeof(*history), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared != MAP_FAILED)
        history = shared;
}

/* ---- The store ---- */

static tutti_status_t initialize(talk_t *talk)
{
    tutti_status_t status =
        ask(talk, "response_to_init", "cmd=init pmi_version=1 pmi_subversion=1\n");
    if (status == TUTTI_OK)
        status = ask(talk, "my_kvsname", "cmd=get_my_kvsname\n");
    if (status == TUTTI_OK && !find_word(talk, "kvsname", talk->space, sizeof(talk->space)))
        return explain(EPROTO);
    return status;
}

/* A value reaches other hosts only through a barrier, which cannot tell who is missing. */
static tutti_status_t meet(talk_t *talk)
{
    tutti_status_t status = ask(talk, "barrier_out", "cmd=barrier_in\n");
    if (status == TUTTI_ERR_TIMEOUT)
        return error_set(status, "a rank never joined: every process that the launcher has started "
                                 "must call tutti_init, and PMI cannot tell which has not");
    return status;
}

static void replace(char *text, char old, char new)
{
    while ((text = strchr(text, old)))
        *text = new;
}

static tutti_status_t post(const char *key, const char *notice, double deadline)
{
    char value[NOTICE_BYTES];
    text_format(value, sizeof(value), "%s", notice);
    replace(value, ' ', SPACE);
    talk_t talk;
    tutti_status_t status = begin_talk(&talk, deadline);
    if (status != TUTTI_OK)
        return status;
    if ((status = initialize(&talk)) == TUTTI_OK)
        status = ask(&talk, "put_result", "cmd=put kvsname=%s key=%s value=%s\n", talk.space, key,
                     value);
    return end_talk(status == TUTTI_OK ? meet(&talk) : status);
}

static tutti_status_t get(talk_t *talk, const char *key, char *notice)
{
    tutti_status_t status =
        ask(talk, "get_result", "cmd=get kvsname=%s key=%s\n", talk->space, key);
    if (status == TUTTI_ERR_SYSTEM)
        return error_set(status,
                         "rank 0 has posted no address; all ranks must call tutti_init, MPI_Init "
                         "and MPI_Finalize in the same order: %s",
                         error_last());
    if (status != TUTTI_OK)
        return status;
    if (!find_word(talk, "value", notice, NOTICE_BYTES))
        return explain(EPROTO);
    replace(notice, SPACE, ' ');
    return TUTTI_OK;
}

static tutti_status_t fetch(const char *key, char *notice, double deadline)
{
    talk_t talk;
    tutti_status_t status = begin_talk(&talk, deadline);
    if (status != TUTTI_OK)
        return status;
    if ((status = initialize(&talk)) == TUTTI_OK)
        status = meet(&talk);
    return end_talk(status == TUTTI_OK ? get(&talk, key, notice) : status);
}

/* At PMI_PORT, the launcher answers with three lines "set": the size, the rank and a debug flag. */
static tutti_status_t ask_for_rank(launcher_t *launcher, double deadline)
{
    talk_t talk;
    tutti_status_t status = begin_talk(&talk, deadline);
    if (status != TUTTI_OK)
        return status;
    status = ask(&talk, "initack", "cmd=initack pmiid=%.20s\n", launchers_variable("PMI_ID"));
    char size[16] = "";
    char rank[16] = "";
    for (int line = 0; line < 3 && status == TUTTI_OK; line++)
        if ((status = expect(&talk, "set")) == TUTTI_OK &&
            !find_word(&talk, "size", size, sizeof(size)))
            find_word(&talk, "rank", rank, sizeof(rank));
    if (status == TUTTI_OK && (!text_to_int(size, 1, MAX_RANKS, &launcher->size) ||
                               !text_to_int(rank, 0, launcher->size - 1, &launcher->rank)))
        status = explain(EPROTO);
    return end_talk(status);
}

tutti_status_t pmi_attach(launcher_t *launcher, bool *is_one_host, double deadline)
{
    static const store_t store = {.confidential = true, .post = post, .fetch = fetch};
    tutti_status_t status = launcher->size ? TUTTI_OK : ask_for_rank(launcher, deadline);
    *is_one_host = text_to_int(launchers_variable("MPI_LOCALNRANKS"), launcher->size,
                               launcher->size, &(int){0});
    launcher->store = &store;
    return status;
}

int pmi_count_job(void)
{
    return history->jobs++;
}
