/* How the `tutti` command reaches the user's running jobs: through the local sockets of their ranks
 * on this host, which control/monitor.h describes. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/monitor.h"
#include "tutti_inspect.h"
#include "utils/hmac.h"
#include "utils/text.h"

#define DUMP_SECONDS 2.0
/* For some rank to say hello; how often twice as many are tried meanwhile; and for its survey. */
#define HELLO_SECONDS 3.0
#define NEXT_RANKS_SECONDS 0.1
#define SURVEY_SECONDS 6.0

/* Of a name: "/" and the rank's own name, which follow what all of a job's ranks have in common. */
enum { OWN_PART_BYTES = 17 };
enum { MAX_TRIED_RANKS = 512 };
#define MAX_SURVEY_BYTES (1024 * MIB)

/* ---- Finding the sockets ---- */

typedef struct {
    buffer_t listing;
    char **names; /* within it, in order */
    size_t count;
} sockets_t;

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static void sockets_free(sockets_t *sockets)
{
    buffer_free(&sockets->listing);
    free(sockets->names);
}

/* A connection that waits to be accepted is listed under its listener's name, which counts once. */
static bool collect_names(sockets_t *sockets, const char *prefix)
{
    sockets->names = calloc(sockets->listing.bytes / strlen(prefix) + 1, sizeof(char *));
    if (!sockets->names)
        return false;
    size_t listed = 0;
    for (char *rest = sockets->listing.data; rest && (rest = strstr(rest, prefix)) != NULL;)
        sockets->names[listed++] = strsep(&rest, "\n") + 1;
    qsort(sockets->names, listed, sizeof(char *), compare_names);
    for (size_t i = 0; i < listed; i++)
        if (i == 0 || strcmp(sockets->names[i], sockets->names[sockets->count - 1]) != 0)
            sockets->names[sockets->count++] = sockets->names[i];
    return true;
}

/* The caller frees them, also after an error. */
static tutti_status_t sockets_find(const char *job_id, sockets_t *sockets)
{
    *sockets = (sockets_t){0};
    if (job_id && strlen(job_id) > TUTTI_MAX_JOB_ID_BYTES)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "a job's id is limited to %d bytes, and this one has %zu",
                         TUTTI_MAX_JOB_ID_BYTES, strlen(job_id));
    char prefix[80] = "@";
    monitor_socket_prefix(job_id, prefix + 1, sizeof(prefix) - 1);
    int error = buffer_read_file(&sockets->listing, "/proc/net/unix", 256 * MIB);
    if (error)
        return error_system(error, "cannot list this host's sockets");
    if (!collect_names(sockets, prefix))
        return error_no_memory();
    if (sockets->count)
        return TUTTI_OK;
    if (!job_id)
        return error_set(TUTTI_ERR_ARGUMENT, "no job of yours is running on this host");
    return error_set(TUTTI_ERR_ARGUMENT, "no job \"%s\" of yours is running on this host", job_id);
}

/* ---- Dumps ---- */

static void ask_for_dump(const char *name, void (*visit)(const char *path, void *arg), void *arg)
{
    endpoint_t endpoint = endpoint_from_name("%s", name);
    char path[DUMP_PATH_BYTES];
    int fd = socket_connect(&endpoint);
    if (fd < 0 || socket_peer_is_same_user(fd)) {
        bool answered = fd >= 0 && socket_receive(fd, path, sizeof(path), NULL,
                                                  clock_seconds() + DUMP_SECONDS) == 0;
        path[sizeof(path) - 1] = '\0';
        visit(answered ? path : NULL, arg);
    }
    socket_close(&fd);
}

tutti_status_t tutti_inspect_job(const char *job_id, void (*visit)(const char *path, void *arg),
                                 void *arg)
{
    sockets_t sockets;
    tutti_status_t status = sockets_find(job_id, &sockets);
    for (size_t i = 0; i < sockets.count; i++)
        ask_for_dump(sockets.names[i], visit, arg);
    sockets_free(&sockets);
    return status;
}

/* ---- Surveys ---- */

static int connect_as_watcher(const char *name)
{
    uint64_t own_name;
    if (!random_bytes(&own_name, sizeof(own_name)))
        return -1;
    endpoint_t own = endpoint_from_name("tutti/top/%016" PRIx64, own_name);
    endpoint_t endpoint = endpoint_from_name("%s", name);
    int fd = socket_connect_as(&own, &endpoint);
    if (fd >= 0 && !socket_peer_is_same_user(fd))
        socket_close(&fd);
    return fd;
}

static bool says_hello(int fd, double deadline)
{
    char hello[sizeof(WATCHER_HELLO)];
    return socket_receive(fd, hello, sizeof(hello), NULL, deadline) == 0 &&
           memcmp(hello, WATCHER_HELLO, sizeof(hello)) == 0;
}

/* Returns a connection to one of those ranks that is running, or -1. */
static int reach_any(char *const *names, size_t count)
{
    struct pollfd polls[MAX_TRIED_RANKS];
    size_t tried = 0;
    size_t open = 0;
    int found = -1;
    count = min_size(count, MAX_TRIED_RANKS);
    double deadline = clock_seconds() + HELLO_SECONDS;
    while (found < 0 && (open || tried < count) && clock_seconds() < deadline) {
        for (size_t end = min_size(2 * tried + 1, count); tried < end; tried++) {
            polls[tried] = (struct pollfd){connect_as_watcher(names[tried]), POLLIN, 0};
            open += polls[tried].fd >= 0;
        }
        poll_until(polls, tried, clock_seconds() + (open ? NEXT_RANKS_SECONDS : 0));
        for (struct pollfd *each = polls; found < 0 && each < polls + tried; each++) {
            if (!each->revents)
                continue;
            if (says_hello(each->fd, deadline))
                found = each->fd;
            else
                socket_close(&each->fd);
            each->fd = -1;
            open--;
        }
    }
    for (size_t i = 0; i < tried; i++)
        socket_close(&polls[i].fd);
    return found;
}

/* NULL if the rank stops or leaves meanwhile. */
static char *receive_survey(int fd)
{
    uint64_t bytes;
    if (socket_receive(fd, &bytes, sizeof(bytes), NULL, clock_seconds() + SURVEY_SECONDS) != 0 ||
        bytes > MAX_SURVEY_BYTES)
        return NULL;
    char *text = calloc(bytes + 1, 1);
    if (text && socket_receive(fd, text, bytes, NULL, clock_seconds() + SURVEY_SECONDS) == 0)
        return text;
    free(text);
    return NULL;
}

/* The rank that is asked may stop or leave, so a second one gets its turn. */
static char *survey_job(char *const *names, size_t count)
{
    char *text = NULL;
    for (int attempt = 0; attempt < 2 && !text; attempt++) {
        int fd = reach_any(names, count);
        if (fd < 0)
            break;
        text = receive_survey(fd);
        socket_close(&fd);
    }
    return text;
}

static bool is_same_job(const char *name, const char *other)
{
    return strlen(name) == strlen(other) && memcmp(name, other, strlen(name) - OWN_PART_BYTES) == 0;
}

/* The names of release 0.1 have no context's id, and its ranks would answer with a dump. */
static bool takes_watchers(const char *name)
{
    char prefix[80];
    monitor_socket_prefix("", prefix, sizeof(prefix));
    return strlen(name) > strlen(prefix) + OWN_PART_BYTES;
}

tutti_status_t tutti_inspect_survey(const char *job_id,
                                    void (*visit)(char *text, const char *problem, void *arg),
                                    void *arg)
{
    sockets_t sockets;
    tutti_status_t status = sockets_find(job_id, &sockets);
    for (size_t first = 0, end; first < sockets.count; first = end) {
        char *const *names = sockets.names;
        for (end = first + 1; end < sockets.count && is_same_job(names[first], names[end]);)
            end++;
        if (!takes_watchers(names[first])) {
            visit(NULL, "it runs on Tutti 0.1, which cannot be watched; try `tutti diagnose --job`",
                  arg);
            continue;
        }
        char *text = survey_job(names + first, end - first);
        visit(text, text ? NULL : "none of its ranks on this host answers; they may be stopped",
              arg);
    }
    sockets_free(&sockets);
    return status;
}
