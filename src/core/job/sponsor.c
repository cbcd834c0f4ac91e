/* A sponsor's side of admission.h, as a service of the monitor's thread. A rank becomes one with
 * its first ticket, and all its tickets share one secret and one pair of listeners. All of it is
 * under context->watch. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "core/bootstrap/meeting.h"
#include "core/context/clock.h"
#include "core/control/monitor.h"
#include "core/job/admission.h"
#include "core/job/welcome.h"
#include "core/team/team.h"
#include "utils/shortage.h"
#include "utils/standard_streams.h"
#include "utils/text.h"

/* Each newcomer takes a descriptor, and together they get only a share of the process's. */
enum { MAX_APPLICANTS = 1024, DESCRIPTOR_SHARE = 4 };

enum { EVENTS_AT_ONCE = 64 };

/* A newcomer's name is its sponsor's world rank above a serial number. */
enum { NAME_RANK_AT = 32 };

typedef enum {
    ACCEPTED, /* it has the terms, or soon will */
    QUEUED,   /* its process info has come */
    ADMITTED, /* `out` has the first parts of its welcome */
    WELCOMED  /* and now all */
} stage_t;

typedef struct {
    list_t link;
    stage_t stage;
    int fd;
    bool awaits_room;
    double deadline; /* in the queue, it has only its own */
    uint64_t queue, name;
    int rank; /* once it is admitted */
    process_info_t info;
    size_t received, sent; /* of the info, and of `out` */
    buffer_t out;
} applicant_t;

typedef struct sponsor {
    context_t *context;
    monitor_service_t service; /* its descriptor is an epoll of the connections */
    ticket_t ticket;
    hmac_t key;
    list_t applicants;
    int count;
    uint32_t serial;
    buffer_t missed; /* the ranks of those that were admitted after they had hung up */
} sponsor_t;

/* ---- A connection ---- */

static void add_part(buffer_t *out, const void *data, size_t bytes)
{
    buffer_add(out, &(uint64_t){bytes}, sizeof(uint64_t));
    buffer_add(out, data, bytes);
}

/* It takes over the part. */
static void add_written_part(buffer_t *out, buffer_t *part)
{
    add_part(out, part->data, part->bytes);
    out->failed |= part->failed;
    buffer_free(part);
}

static void start_clock(const sponsor_t *sponsor, applicant_t *applicant)
{
    context_t *context = sponsor->context;
    applicant->deadline = context_clock(context) + context->settings.values[SETTING_TIMEOUT].number;
}

static void hang_up(sponsor_t *sponsor, applicant_t *applicant)
{
    /* Closing is not enough while a child has a copy. This fails only if it was never added. */
    (void)epoll_ctl(sponsor->service.fd, EPOLL_CTL_DEL, applicant->fd, NULL);
    socket_close(&applicant->fd);
    buffer_free(&applicant->out);
    list_remove(&applicant->link);
    sponsor->count--;
    free(applicant);
}

static void give_up(sponsor_t *sponsor, applicant_t *applicant)
{
    control_t *control = monitor_control(sponsor->context);
    stage_t stage = applicant->stage;
    uint64_t name = applicant->name;
    int rank = applicant->rank;
    hang_up(sponsor, applicant);
    if (control && stage == QUEUED)
        control_withdraw_newcomer(control, name);
    else if (control && stage > QUEUED)
        control_declare_dead(control, rank);
}

/* False if the connection is of no more use. */
static bool flush(const sponsor_t *sponsor, applicant_t *applicant)
{
    buffer_t *out = &applicant->out;
    if (out->failed)
        return false;
    ssize_t sent = out->bytes ? send(applicant->fd, out->data + applicant->sent,
                                     out->bytes - applicant->sent, MSG_NOSIGNAL)
                              : 0;
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        return false;
    applicant->sent += sent > 0 ? (size_t)sent : 0;
    bool awaits_room = applicant->sent < out->bytes;
    if (!awaits_room) {
        buffer_free(out);
        applicant->sent = 0;
    }
    if (awaits_room == applicant->awaits_room)
        return true;
    applicant->awaits_room = awaits_room;
    struct epoll_event event = {awaits_room ? EPOLLIN | EPOLLOUT : EPOLLIN, {.ptr = applicant}};
    return epoll_ctl(sponsor->service.fd, EPOLL_CTL_MOD, applicant->fd, &event) == 0;
}

/* ---- The protocol ---- */

static int max_applicants(void)
{
    return (int)min_size(MAX_APPLICANTS, soft_limit(RLIMIT_NOFILE) / DESCRIPTOR_SHARE);
}

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    (void)hello;
    const sponsor_t *sponsor = arg;
    const process_info_t *own = &sponsor->context->overlay->own;
    memcpy(reply->body, &(sponsor_locality_t){own->kernel, own->machine},
           sizeof(sponsor_locality_t));
    if (sponsor->count < max_applicants())
        return;
    reply->status = TUTTI_ERR_SYSTEM;
    text_format(reply->body, sizeof(reply->body),
                "its queue is full with %d newcomers (at most %d, and a quarter of its `ulimit "
                "-n`); try again later, or take another member's ticket",
                sponsor->count, MAX_APPLICANTS);
}

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    sponsor_t *sponsor = arg;
    context_t *context = sponsor->context;
    applicant_t *applicant = calloc(1, sizeof(*applicant));
    if (!applicant || epoll_ctl(sponsor->service.fd, EPOLL_CTL_ADD, fd,
                                &(struct epoll_event){EPOLLIN, {.ptr = applicant}}) != 0) {
        free(applicant);
        socket_close(&fd);
        return;
    }
    applicant->fd = fd;
    applicant->name = (uint64_t)context->job.rank << NAME_RANK_AT | ++sponsor->serial;
    memcpy(&applicant->queue, hello->body, sizeof(applicant->queue));
    start_clock(sponsor, applicant);
    list_append(&sponsor->applicants, &applicant->link);
    sponsor->count++;
    socket_watch_peer(fd, context->overlay->silence_limit);
    buffer_t terms = {0};
    welcome_write_terms(context, &terms);
    add_written_part(&applicant->out, &terms);
    if (!flush(sponsor, applicant))
        hang_up(sponsor, applicant);
}

static void begin_welcome(const sponsor_t *sponsor, applicant_t *applicant,
                          const admission_t *admission)
{
    const context_t *context = sponsor->context;
    welcome_t welcome = {.id = context->id,
                         .world_id = context->world_id,
                         .parent = admission->parent,
                         .attempt = admission->attempt,
                         .founders = context->job.founder_count,
                         .rank = applicant->rank};
    memcpy(welcome.job_id, context->job_id, sizeof(welcome.job_id));
    applicant->out.failed |= !random_bytes(welcome.nonce, sizeof(welcome.nonce));
    welcome.masked_key = admission_mask(&sponsor->ticket, &welcome, context->overlay->key);
    add_part(&applicant->out, &welcome, sizeof(welcome));
    add_part(&applicant->out, admission->ranks, (size_t)admission->size * sizeof(int));
}

static applicant_t *find_queued(const sponsor_t *sponsor, uint64_t name)
{
    LIST_FOR_EACH (applicant, &sponsor->applicants, applicant_t, link)
        if (applicant->name == name && applicant->stage == QUEUED)
            return applicant;
    return NULL;
}

static void on_admission(void *arg, const admission_t *admission)
{
    sponsor_t *sponsor = arg;
    const int *ranks = admission->ranks + admission->size - admission->count;
    for (int i = 0; i < admission->count; i++) {
        if (admission->names[i] >> NAME_RANK_AT != (uint64_t)sponsor->context->job.rank)
            continue;
        applicant_t *applicant = find_queued(sponsor, admission->names[i]);
        if (!applicant) {
            buffer_add(&sponsor->missed, &ranks[i], sizeof(int));
            continue;
        }
        applicant->stage = ADMITTED;
        applicant->rank = ranks[i];
        start_clock(sponsor, applicant);
        begin_welcome(sponsor, applicant, admission);
    }
}

static bool finish_welcome(const sponsor_t *sponsor, applicant_t *applicant,
                           const control_t *control)
{
    buffer_t part = {0};
    control_save(control, &part);
    add_written_part(&applicant->out, &part);
    part = (buffer_t){0};
    welcome_write_description(sponsor->context, &part);
    add_written_part(&applicant->out, &part);
    applicant->stage = WELCOMED;
    return flush(sponsor, applicant);
}

static void take_info(applicant_t *applicant, size_t bytes, control_t *control)
{
    applicant->received += bytes;
    if (applicant->received < sizeof(applicant->info))
        return;
    applicant->stage = QUEUED;
    applicant->deadline = INFINITY;
    control_queue_newcomer(control, applicant->queue, applicant->name, &applicant->info,
                           sizeof(applicant->info));
}

static void serve_connection(sponsor_t *sponsor, applicant_t *applicant, control_t *control)
{
    char word = 0;
    ssize_t got = applicant->stage == ACCEPTED
                      ? recv(applicant->fd, (char *)&applicant->info + applicant->received,
                             sizeof(applicant->info) - applicant->received, 0)
                      : recv(applicant->fd, &word, 1, 0);
    bool is_idle = got < 0 && (errno == EAGAIN || errno == EINTR);
    bool is_ready = got > 0 && applicant->stage == WELCOMED && applicant->out.bytes == 0;
    if (got > 0 && applicant->stage == ACCEPTED)
        take_info(applicant, (size_t)got, control);
    else if (is_ready && send(applicant->fd, &word, 1, MSG_NOSIGNAL) == 1)
        hang_up(sponsor, applicant);
    else if (!is_idle || !flush(sponsor, applicant))
        give_up(sponsor, applicant);
}

static void serve(void *arg)
{
    sponsor_t *sponsor = arg;
    control_t *control = monitor_control(sponsor->context);
    if (!control || (sponsor->count == 0 && sponsor->missed.bytes == 0))
        return;
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(sponsor->service.fd, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++)
        serve_connection(sponsor, events[i].data.ptr, control);
    double now = context_clock(sponsor->context);
    LIST_FOR_EACH (applicant, &sponsor->applicants, applicant_t, link)
        if (now > applicant->deadline ||
            (applicant->stage == ADMITTED && !finish_welcome(sponsor, applicant, control)))
            give_up(sponsor, applicant);
    buffer_t missed = sponsor->missed;
    sponsor->missed = (buffer_t){0};
    for (size_t i = 0; i < missed.bytes / sizeof(int); i++)
        control_declare_dead(control, ((const int *)missed.data)[i]);
    buffer_free(&missed);
    monitor_notify(sponsor->context);
}

/* ---- Opening and closing ---- */

static tutti_status_t open_listeners(sponsor_t *sponsor)
{
    context_t *context = sponsor->context;
    overlay_t *overlay = context->overlay;
    int fds[2];
    if (sponsor->service.fd < 0)
        return error_system(errno, "cannot wait for newcomers");
    tutti_status_t status = ticket_listen(&sponsor->ticket, &overlay->own, &overlay->interfaces,
                                          &context->settings, fds);
    if (status != TUTTI_OK)
        return status;
    sponsor->key = ticket_key(&sponsor->ticket, TICKET_KEY_HANDSHAKE);
    handshake_listen(&overlay->handshaker, LISTENER_TICKET_LOCAL, fds[0], &sponsor->key);
    handshake_listen(&overlay->handshaker, LISTENER_TICKET_NETWORK, fds[1], &sponsor->key);
    return TUTTI_OK;
}

static tutti_status_t become_sponsor(context_t *context)
{
    sponsor_t *sponsor = calloc(1, sizeof(*sponsor));
    if (!sponsor)
        return error_no_memory();
    sponsor->context = context;
    sponsor->ticket.kind = TICKET_OF_TEAM;
    list_init(&sponsor->applicants);
    sponsor->service = (monitor_service_t){.arg = sponsor,
                                           .purpose = PURPOSE_TICKET,
                                           .handshakes = {sponsor, on_hello, on_accept, NULL},
                                           .on_admission = on_admission,
                                           .fd = epoll_create1(EPOLL_CLOEXEC),
                                           .serve = serve};
    tutti_status_t status = open_listeners(sponsor);
    if (status != TUTTI_OK) {
        socket_close(&sponsor->service.fd);
        free(sponsor);
        return status;
    }
    context->sponsor = sponsor;
    monitor_add_service(context, &sponsor->service);
    return TUTTI_OK;
}

void sponsor_close(context_t *context)
{
    lock_take(&context->watch);
    sponsor_t *sponsor = context->sponsor;
    if (sponsor) {
        ASSERT(!context->monitor);
        LIST_FOR_EACH (applicant, &sponsor->applicants, applicant_t, link)
            hang_up(sponsor, applicant);
        socket_close(&sponsor->service.fd);
        buffer_free(&sponsor->missed);
        free(sponsor);
    }
    context->sponsor = NULL;
    lock_release(&context->watch);
}

void sponsor_abandon(context_t *context)
{
    sponsor_t *sponsor = context->sponsor;
    if (!sponsor)
        return;
    LIST_FOR_EACH (applicant, &sponsor->applicants, applicant_t, link)
        socket_close(&applicant->fd);
    socket_close(&sponsor->service.fd);
}

static tutti_status_t write_ticket(const tutti_team_t *team, tutti_ticket_t *text)
{
    context_t *context = team->context;
    if (team->destroyed || context->closed)
        return error_set(TUTTI_ERR_ABORTED, "the team has been destroyed");
    lock_take(&context->watch);
    tutti_status_t status = context->sponsor ? TUTTI_OK : become_sponsor(context);
    if (status == TUTTI_OK) {
        ticket_t ticket = context->sponsor->ticket;
        ticket.queue = team->queue;
        ticket_write(&ticket, text);
    }
    lock_release(&context->watch);
    return status;
}

tutti_status_t tutti_ticket_create(tutti_team_t *team, tutti_ticket_t *ticket)
{
    SET_CALLER_ASIDE();
    if (!ticket)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_ticket_create: the ticket is NULL");
    *ticket = (tutti_ticket_t){""};
    hold_standard_streams();
    tutti_status_t status = team ? team_enter(team) : meeting_point_open(ticket);
    if (team && status == TUTTI_OK) {
        status = write_ticket(team, ticket);
        context_exit(team->context);
    }
    return status == TUTTI_OK ? status : error_within(__func__, status);
}
