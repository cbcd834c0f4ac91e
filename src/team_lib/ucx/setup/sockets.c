#include "team_lib/ucx/setup/sockets.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/loaded.h"
#include "team_lib/ucx/setup/versions.h"
#include "utils/standard_streams.h"

/* Two ranks that connect to each other at once close one connection again, so a lack may pass. */
#define PATIENCE_SECONDS 0.5
enum { REST_MICROSECONDS = 1000 };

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

/* The connection stays in the backlog, and UCX comes back for it at once. */
static int accept_connection(int listener, struct sockaddr *address, socklen_t *length)
{
    hold_standard_streams();
    int fd = accept(listener, address, length);
    if (fd >= 0 || (errno != EMFILE && errno != ENFILE))
        return fd;
    if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) != 0) {
        note_lack();
        usleep(REST_MICROSECONDS);
    }
    errno = EAGAIN;
    return -1;
}

static int open_socket(int family, int type, int protocol)
{
    hold_standard_streams();
    return socket(family, type, protocol);
}

/* UCX reads them again whenever it resumes polling an interface, but only to rank the interfaces.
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
    loaded_redirect(version_libucs(), "socket", (loaded_function_t *)open_socket);
    loaded_redirect(version_libuct(), "fopen", (loaded_function_t *)open_file);
}
