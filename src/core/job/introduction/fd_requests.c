#include "core/job/introduction/fd_requests.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/overlay.h"
#include "core/progress/progress.h"
#include "memory/host/heap.h"

/* An owner that is stopped holds a place in the handshaker for this long at a time. */
#define CONNECT_SECONDS 2.0

/* Each holds two descriptors, of which the kernel lets a user have only so many on their way. */
enum { MAX_UNDER_WAY = 8 };
/* Later tries wait for the monitor's next tick. */
enum { PROMPT_TRIES = 3 };

typedef struct {
    list_t link;
    uint64_t team_id;
    int owner, serial, tries;
    fd_kind_t kind;
    enum { WANTED, CONNECTING, CONNECTED, FAILED } state;
    int fd, error; /* in the last two states */
} fd_request_t;

/* In the body of the hello. */
typedef struct {
    uint64_t requester; /* its name */
    uint32_t kind, unused;
} request_body_t;

static bool is_trusted(int fd)
{
    return socket_is_local(fd) && socket_peer_is_same_user(fd);
}

/* ---- Answering ---- */

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    const fd_requests_t *all = arg;
    const doorbell_t *doorbell = &all->context->progress->doorbell;
    request_body_t body;
    memcpy(&body, hello->body, sizeof(body));
    if (is_trusted(fd))
        socket_send(fd, &all->heap_id, sizeof(all->heap_id),
                    body.kind == FD_OF_HEAP ? all->heap_fd : doorbell->page_fd, 0);
    socket_close(&fd);
    doorbell_signal(doorbell, body.requester);
}

/* ---- Requesting ---- */

static void free_request(fd_request_t *request)
{
    list_remove(&request->link);
    socket_close(&request->fd);
    free(request);
}

/* A busy owner may drop a handshake, and its socket may have no room. */
static bool is_worth_retrying(int error)
{
    return error == ETIMEDOUT || error == EAGAIN || error == ECONNRESET || error == EPIPE;
}

static void note_error(const fd_requests_t *all, fd_request_t *request, int error)
{
    socket_close(&request->fd);
    request->error = error;
    request->state = is_worth_retrying(error) ? WANTED : FAILED;
    if (request->tries < PROMPT_TRIES)
        monitor_wake_services(all->context);
}

static void on_connect(void *arg, const hello_t *hello, int serial, int error, const reply_t *reply,
                       int fd)
{
    fd_requests_t *all = arg;
    (void)hello, (void)reply;
    LIST_FOR_EACH (request, &all->list, fd_request_t, link) {
        if (request->serial != serial)
            continue;
        request->state = CONNECTED;
        request->fd = fd;
        if (fd < 0 || !is_trusted(fd))
            note_error(all, request, error ? error : EACCES);
        all->context->hooks->wake(all->context);
        return;
    }
    socket_close(&fd);
}

static void connect_to_owner(const fd_requests_t *all, fd_request_t *request)
{
    const context_t *context = all->context;
    overlay_t *overlay = context->overlay;
    endpoint_t endpoint = process_info_local_endpoint(peer_info(context, request->owner));
    hello_t hello = {
        .purpose = PURPOSE_FD_REQUEST, .from = context->job.rank, .to = request->owner};
    memcpy(hello.body, &(request_body_t){.requester = overlay->own.name, .kind = request->kind},
           sizeof(request_body_t));
    if (!handshake_connect(&overlay->handshaker, &endpoint, &overlay->key, &hello, request->serial,
                           clock_seconds() + CONNECT_SECONDS))
        return;
    request->state = CONNECTING;
    request->tries++;
}

static bool is_under_way(const fd_request_t *request)
{
    return request->state == CONNECTING || request->state == CONNECTED;
}

static void serve(void *arg)
{
    fd_requests_t *all = arg;
    int under_way = 0;
    LIST_FOR_EACH (request, &all->list, fd_request_t, link) {
        const team_state_t *team = team_state_find(all->context, request->team_id);
        if (team && team->status == TUTTI_OK)
            under_way += is_under_way(request);
        else
            free_request(request);
    }
    LIST_FOR_EACH (request, &all->list, fd_request_t, link)
        if (request->state == WANTED && under_way++ < MAX_UNDER_WAY)
            connect_to_owner(all, request);
}

static tutti_status_t ask(fd_requests_t *all, uint64_t team_id, int owner, fd_kind_t kind)
{
    fd_request_t *request = malloc(sizeof(*request));
    if (!request)
        return error_no_memory();
    all->last_serial = all->last_serial % INT32_MAX + 1;
    *request = (fd_request_t){
        .team_id = team_id, .owner = owner, .serial = all->last_serial, .kind = kind, .fd = -1};
    list_append(&all->list, &request->link);
    monitor_wake_services(all->context);
    return TUTTI_IN_PROGRESS;
}

static tutti_status_t explain(const context_t *context, int owner, int error)
{
    rank_name_t name = peer_name(context, owner);
    if (error == ECONNREFUSED)
        return error_set(TUTTI_ERR_PEER_LOST, "%s was lost before they could share memory",
                         name.text);
    if (error == ENODATA)
        return error_set(TUTTI_ERR_SYSTEM,
                         "%s cannot share memory; give the newcomers of its host a TUTTI_HOST_ID",
                         name.text);
    return error_system(error, "it cannot share memory with %s", name.text);
}

static tutti_status_t collect(fd_requests_t *all, fd_request_t *request, int *fd, uint64_t *id)
{
    *fd = -1;
    int error = request->state == CONNECTED ? socket_receive(request->fd, id, sizeof(*id), fd, 0)
                                            : ETIMEDOUT;
    if (error != ETIMEDOUT && *fd < 0)
        note_error(all, request, error ? error : ENODATA);
    if (*fd < 0 && request->state != FAILED)
        return TUTTI_IN_PROGRESS;
    tutti_status_t status =
        *fd < 0 ? explain(all->context, request->owner, request->error) : TUTTI_OK;
    free_request(request);
    if (!list_empty(&all->list))
        monitor_wake_services(all->context);
    return status;
}

tutti_status_t fd_requests_get(fd_requests_t *all, uint64_t team_id, int owner, fd_kind_t kind,
                               int *fd, uint64_t *id)
{
    ASSERT(lock_is_held(&all->context->watch));
    LIST_FOR_EACH (request, &all->list, fd_request_t, link)
        if (request->team_id == team_id && request->owner == owner && request->kind == kind)
            return collect(all, request, fd, id);
    return ask(all, team_id, owner, kind);
}

/* ---- Opening and closing ---- */

void fd_requests_open(fd_requests_t *all, context_t *context)
{
    *all = (fd_requests_t){
        .context = context,
        .service = {.arg = all,
                    .purpose = PURPOSE_FD_REQUEST,
                    .handshakes = {.on_accept = on_accept, .on_connect = on_connect},
                    .fd = -1,
                    .serve = serve}};
    list_init(&all->list);
    if (heap_identity(&all->heap_fd, &all->heap_id) != 0)
        all->heap_fd = -1;
}

void fd_requests_close(fd_requests_t *all)
{
    LIST_FOR_EACH (request, &all->list, fd_request_t, link)
        free_request(request);
}
