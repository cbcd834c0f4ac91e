#include "core/job/respawn.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "tutti_inspect.h"
#include "utils/socket.h"
#include "utils/text.h"

/* For a launcher whose backlog is full. */
#define CONNECT_SECONDS 2.0

static const char *launcher_address(void)
{
    const char *address = getenv(TUTTI_RESPAWN_ADDRESS);
    return address && *address ? address : NULL;
}

/* Returns 0 or an errno value. */
static int send_note(tutti_respawn_note_t *note)
{
    const char *process = getenv(TUTTI_RESPAWN_PROCESS);
    if (!process || !text_to_int(process, 0, INT_MAX, &note->process))
        return EINVAL;
    endpoint_t endpoint = endpoint_from_name("%.100s", launcher_address());
    double deadline = clock_seconds() + CONNECT_SECONDS;
    int fd;
    while ((fd = socket_connect(&endpoint)) < 0 && errno == EAGAIN && clock_seconds() < deadline)
        usleep(1000);
    if (fd < 0)
        return errno;
    int error =
        socket_peer_is_same_user(fd) ? socket_send(fd, note, sizeof(*note), -1, deadline) : EACCES;
    socket_close(&fd);
    return error;
}

void respawn_report_init(const context_t *context, tutti_status_t status, tutti_team_t *world)
{
    if (!launcher_address() || (!world && status != TUTTI_ERR_PEER_LOST))
        return;
    const logger_t *logger = &context->settings.logger;
    tutti_respawn_note_t note = {world ? TUTTI_RESPAWN_JOINED : TUTTI_RESPAWN_TURNED_AWAY,
                                 .job = context->id};
    if (world && tutti_ticket_create(world, &note.ticket) != TUTTI_OK)
        log_line(logger, TUTTI_LOG_WARN, "no replacement can join through this rank: %s",
                 error_last());
    int error = send_note(&note);
    if (error)
        log_line(logger, TUTTI_LOG_WARN, "cannot reach `tutti run --respawn`: %s",
                 text_errno(error));
}

void respawn_report_leave(const context_t *context)
{
    if (launcher_address())
        send_note(&(tutti_respawn_note_t){TUTTI_RESPAWN_LEFT, .job = context->id});
}
