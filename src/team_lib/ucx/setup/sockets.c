#include "team_lib/ucx/setup/sockets.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/versions.h"
#include "utils/loaded.h"
#include "utils/standard_streams.h"

/* Two ranks that connect to each other at once close one connection again, so a lack may pass. */
#define PATIENCE_SECONDS 0.5
enum { REST_MICROSECONDS = 1000 };

static _Atomic bool needs_rest; /* UCX's thread is to sleep before it tries to accept again */

static void note_lack(void)
{
    static _Atomic double since, last;
    double now = clock_seconds();
    if (now > last + PATIENCE_SECONDS)
        since = now;
    last = now;
    if (now > since + PATIENCE_SECONDS)
        complaints_note_lack_of_descriptors();
}

/* The connection stays in the backlog, and UCX comes back for it. */
static int accept_connection(int listener, struct sockaddr *address, socklen_t *length)
{
    hold_standard_streams();
    int fd = accept(listener, address, length);
    if (fd >= 0 || (errno != EMFILE && errno != ENFILE))
        return fd;
    if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) != 0) {
        note_lack();
        needs_rest = true;
    }
    errno = EAGAIN;
    return -1;
}

/* Only here does UCX's thread hold no lock, and can rest. */
static int await_events(int epoll, struct epoll_event *events, int capacity, int milliseconds)
{
    if (UNLIKELY(needs_rest) && milliseconds != 0 && atomic_exchange(&needs_rest, false))
        usleep(REST_MICROSECONDS);
    return epoll_wait(epoll, events, capacity, milliseconds);
}

static int open_socket(int family, int type, int protocol)
{
    hold_standard_streams();
    return socket(family, type, protocol);
}

/* UCX reads the routes again whenever it resumes polling an interface, but only to rank the
 * interfaces.
 */
static FILE *open_file(const char *path, const char *mode)
{
    static char no_routes[] = "\n";
    FILE *file = fopen(path, mode);
    return file || strcmp(path, "/proc/net/route") != 0 ? file : fmemopen(no_routes, 1, "r");
}

void sockets_intercept(void)
{
    loaded_redirect(version_libucs(), "accept", (loaded_function_t *)accept_connection);
    loaded_redirect(version_libucs(), "epoll_wait", (loaded_function_t *)await_events);
    loaded_redirect(version_libucs(), "socket", (loaded_function_t *)open_socket);
    loaded_redirect(version_libuct(), "fopen", (loaded_function_t *)open_file);
}
