#include "core/job/introduction/loans.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/overlay.h"
#include "core/progress/progress.h"
#include "memory/host/heap.h"

/* A lender that is stopped holds a place in the handshaker for this long at a time. */
#define CONNECT_SECONDS 2.0

/* Each holds two descriptors, of which the kernel lets a user have only so many on their way. */
enum { MAX_UNDER_WAY = 8 };
/* Later tries wait for the monitor's next tick. */
enum { PROMPT_TRIES = 3 };

typedef struct {
    list_t link;
    uint64_t team_id;
    int lender, serial, tries;
    loan_kind_t kind;
    enum { WANTED, CONNECTING, CONNECTED, FAILED } state;
    int fd, error; /* in the last two states */
} loan_t;

/* In the body of the hello. */
typedef struct {
    uint64_t borrower; /* its name */
    uint32_t kind, unused;
} loan_request_t;

static bool is_trusted(int fd)
{
    return socket_is_local(fd) && socket_peer_is_same_user(fd);
}

/* ---- Lending ---- */

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    const loans_t *loans = arg;
    const doorbell_t *doorbell = &loans->context->progress->doorbell;
    loan_request_t request;
    memcpy(&request, hello->body, sizeof(request));
    if (is_trusted(fd))
        socket_send(fd, &loans->heap_id, sizeof(loans->heap_id),
                    request.kind == LOAN_HEAP ? loans->heap_fd : doorbell->page_fd, 0);
    socket_close(&fd);
    doorbell_knock(doorbell, request.borrower);
}

/* ---- Borrowing ---- */

static void free_loan(loan_t *loan)
{
    list_remove(&loan->link);
    socket_close(&loan->fd);
    free(loan);
}

/* A busy lender may drop a handshake, and its socket may have no room. */
static bool is_worth_retrying(int error)
{
    return error == ETIMEDOUT || error == EAGAIN || error == ECONNRESET || error == EPIPE;
}

static void note_error(const loans_t *loans, loan_t *loan, int error)
{
    socket_close(&loan->fd);
    loan->error = error;
    loan->state = is_worth_retrying(error) ? WANTED : FAILED;
    if (loan->tries < PROMPT_TRIES)
        monitor_wake_services(loans->context);
}

static void on_connect(void *arg, const hello_t *hello, int serial, int error, const reply_t *reply,
                       int fd)
{
    loans_t *loans = arg;
    (void)hello, (void)reply;
    LIST_FOR_EACH (loan, &loans->list, loan_t, link) {
        if (loan->serial != serial)
            continue;
        loan->state = CONNECTED;
        loan->fd = fd;
        if (fd < 0 || !is_trusted(fd))
            note_error(loans, loan, error ? error : EACCES);
        loans->context->hooks->wake(loans->context);
        return;
    }
    socket_close(&fd);
}

static void connect_to_lender(const loans_t *loans, loan_t *loan)
{
    const context_t *context = loans->context;
    overlay_t *overlay = context->overlay;
    endpoint_t endpoint = process_info_local_endpoint(peer_info(context, loan->lender));
    hello_t hello = {.purpose = PURPOSE_BORROW, .from = context->job.rank, .to = loan->lender};
    memcpy(hello.body, &(loan_request_t){.borrower = overlay->own.name, .kind = loan->kind},
           sizeof(loan_request_t));
    if (!handshake_connect(&overlay->handshaker, &endpoint, &overlay->key, &hello, loan->serial,
                           clock_seconds() + CONNECT_SECONDS))
        return;
    loan->state = CONNECTING;
    loan->tries++;
}

static bool is_under_way(const loan_t *loan)
{
    return loan->state == CONNECTING || loan->state == CONNECTED;
}

static void serve(void *arg)
{
    loans_t *loans = arg;
    int under_way = 0;
    LIST_FOR_EACH (loan, &loans->list, loan_t, link) {
        const team_state_t *team = team_state_find(loans->context, loan->team_id);
        if (team && team->status == TUTTI_OK)
            under_way += is_under_way(loan);
        else
            free_loan(loan);
    }
    LIST_FOR_EACH (loan, &loans->list, loan_t, link)
        if (loan->state == WANTED && under_way++ < MAX_UNDER_WAY)
            connect_to_lender(loans, loan);
}

static tutti_status_t ask(loans_t *loans, uint64_t team_id, int lender, loan_kind_t kind)
{
    loan_t *loan = malloc(sizeof(*loan));
    if (!loan)
        return error_no_memory();
    loans->last_serial = loans->last_serial % INT32_MAX + 1;
    *loan = (loan_t){
        .team_id = team_id, .lender = lender, .serial = loans->last_serial, .kind = kind, .fd = -1};
    list_append(&loans->list, &loan->link);
    monitor_wake_services(loans->context);
    return TUTTI_IN_PROGRESS;
}

static tutti_status_t explain(const context_t *context, int lender, int error)
{
    rank_name_t name = peer_name(context, lender);
    if (error == ECONNREFUSED)
        return error_set(TUTTI_ERR_PEER_LOST, "%s was lost before they could share memory",
                         name.text);
    if (error == ENODATA)
        return error_set(TUTTI_ERR_SYSTEM,
                         "%s cannot share memory; give the newcomers of its host a TUTTI_HOST_ID",
                         name.text);
    return error_system(error, "it cannot share memory with %s", name.text);
}

static tutti_status_t collect(loans_t *loans, loan_t *loan, int *fd, uint64_t *id)
{
    *fd = -1;
    int error =
        loan->state == CONNECTED ? socket_receive(loan->fd, id, sizeof(*id), fd, 0) : ETIMEDOUT;
    if (error != ETIMEDOUT && *fd < 0)
        note_error(loans, loan, error ? error : ENODATA);
    if (*fd < 0 && loan->state != FAILED)
        return TUTTI_IN_PROGRESS;
    tutti_status_t status = *fd < 0 ? explain(loans->context, loan->lender, loan->error) : TUTTI_OK;
    free_loan(loan);
    if (!list_empty(&loans->list))
        monitor_wake_services(loans->context);
    return status;
}

tutti_status_t loans_borrow(loans_t *loans, uint64_t team_id, int lender, loan_kind_t kind, int *fd,
                            uint64_t *id)
{
    ASSERT(lock_is_held(&loans->context->watch));
    LIST_FOR_EACH (loan, &loans->list, loan_t, link)
        if (loan->team_id == team_id && loan->lender == lender && loan->kind == kind)
            return collect(loans, loan, fd, id);
    return ask(loans, team_id, lender, kind);
}

/* ---- Opening and closing ---- */

void loans_open(loans_t *loans, context_t *context)
{
    *loans = (loans_t){.context = context,
                       .service = {.arg = loans,
                                   .purpose = PURPOSE_BORROW,
                                   .handshakes = {.on_accept = on_accept, .on_connect = on_connect},
                                   .fd = -1,
                                   .serve = serve}};
    list_init(&loans->list);
    if (heap_identity(&loans->heap_fd, &loans->heap_id) != 0)
        loans->heap_fd = -1;
}

void loans_close(loans_t *loans)
{
    LIST_FOR_EACH (loan, &loans->list, loan_t, link)
        free_loan(loan);
}
