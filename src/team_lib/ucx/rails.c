#include "team_lib/ucx/rails.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "team_lib/ucx/link.h"
#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/reserve.h"
#include "utils/hmac.h"
#include "utils/reason.h"
#include "utils/shortage.h"
#include "utils/socket.h"
#include "utils/text.h"

/* How long a rank sleeps at a time on a network without events. */
#define NAP_SECONDS 200e-6

/* The workers' addresses follow it, and `offsets` counts from its start. */
typedef struct {
    uint64_t tag;
    uint32_t count;
    uint32_t offsets[TUTTI_MAX_RAILS];
} address_t;

/* ---- Opening and closing ---- */

static bool fail(tutti_reason_t *reason, const char *why)
{
    return DECLINE(reason, "UCX could not be set up: %s", why);
}

static bool add_timer(rails_t *rails)
{
    rails->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    return rails->timer_fd >= 0 && epoll_ctl(rails->event_fd, EPOLL_CTL_ADD, rails->timer_fd,
                                             &(struct epoll_event){.events = EPOLLIN}) == 0;
}

static bool open_rail(rails_t *rails, worker_wishes_t wishes, inbox_t inbox, tutti_reason_t *reason)
{
    rail_t *rail = &rails->list[rails->count];
    wishes.rail = rails->count;
    wishes.event_fd = rails->event_fd;
    if (!worker_open(&rail->worker, rails->job, &wishes, reason))
        return false;
    rails->count++;
    rail->inbox = inbox;
    rail->inbox.worker = rail->worker.ucp;
    ucs_status_t status = inbox_open(&rail->inbox);
    return status == UCS_OK || fail(reason, ucs_status_string(status));
}

bool rails_open(rails_t *rails, const tutti_job_t *job, worker_wishes_t first, inbox_t inbox,
                tutti_reason_t *reason)
{
    shortage_expect_peers((size_t)job->size * (size_t)job->rail_count);
    *rails = (rails_t){.job = job, .event_fd = epoll_create1(EPOLL_CLOEXEC), .timer_fd = -1};
    if (rails->event_fd < 0 || !add_timer(rails) || !random_bytes(&inbox.tag, sizeof(inbox.tag))) {
        const char *cause = text_errno(errno);
        const char *advice = complaints_advice();
        return fail(reason, *advice ? advice : cause);
    }
    if (!reserve_is_ready()) {
        const char *lack = shortage_of_memory(RESERVE_BYTES);
        return fail(reason, lack ? lack : "out of memory");
    }
    int wanted = worker_count_rails(job);
    bool opened = open_rail(rails, first, inbox, reason);
    while (opened && rails->count < wanted)
        opened = open_rail(rails, (worker_wishes_t){0}, inbox, reason);
    return opened;
}

void rails_close(rails_t *rails)
{
    for (rail_t *rail = rails->list; rail < rails->list + rails->count; rail++) {
        inbox_cancel(&rail->inbox);
        worker_close(&rail->worker);
        inbox_free(&rail->inbox);
    }
    socket_close(&rails->timer_fd);
    socket_close(&rails->event_fd);
}

/* ---- Addresses and endpoints ---- */

/* If UCX_TLS brings UCX's shared memory back, it must still not connect different hosts. */
ucs_status_t rails_add_address(const rails_t *rails, buffer_t *address)
{
    size_t start = address->bytes;
    address_t head = {.tag = rails->list[0].inbox.tag, .count = (uint32_t)rails->count};
    buffer_add(address, &head, sizeof(head));
    for (int i = 0; i < rails->count; i++) {
        ucp_worker_h worker = rails->list[i].worker.ucp;
        ucp_worker_attr_t own = {
            .field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
            .address_flags = rails->job->has_network ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0};
        ucs_status_t status = ucp_worker_query(worker, &own);
        if (status != UCS_OK)
            return status;
        head.offsets[i] = (uint32_t)(address->bytes - start);
        buffer_add(address, own.address, own.address_length);
        ucp_worker_release_address(worker, own.address);
    }
    if (address->failed)
        return UCS_ERR_NO_MEMORY;
    memcpy(address->data + start, &head, sizeof(head));
    return UCS_OK;
}

static const address_t *address_of(const rails_t *rails, int rank)
{
    const char *address = ucx_services->address(rails->job, "ucx", rank);
    return (const address_t *)(address + rails->address_offset);
}

int rails_shared_with(const rails_t *rails, int rank)
{
    return min_int(rails->count, (int)address_of(rails, rank)->count);
}

uint64_t rails_tag_of(const rails_t *rails, int rank)
{
    return address_of(rails, rank)->tag;
}

static ucs_status_t connect_to(const rails_t *rails, int rail, const address_t *address,
                               ucp_err_handler_t on_error, ucp_ep_h *endpoint)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (const ucp_address_t *)((const char *)address + address->offsets[rail]),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = on_error};
    ucs_status_t status = ucp_ep_create(rails->list[rail].worker.ucp, &params, endpoint);
    if (status != UCS_OK)
        *endpoint = NULL;
    return status;
}

ucs_status_t rails_connect(const rails_t *rails, int rail, int rank, ucp_err_handler_t on_error,
                           ucp_ep_h *endpoint)
{
    return connect_to(rails, rail, address_of(rails, rank), on_error, endpoint);
}

static void ignore_error(void *arg, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)arg, (void)endpoint, (void)status;
}

bool rails_are_one_sided(const rails_t *rails)
{
    buffer_t own = {0};
    ucp_ep_h endpoint = NULL;
    if (rails_add_address(rails, &own) == UCS_OK)
        connect_to(rails, 0, (const address_t *)own.data, (ucp_err_handler_t){.cb = ignore_error},
                   &endpoint);
    bool is_one_sided = link_is_one_sided(endpoint);
    rails_disconnect(&endpoint);
    buffer_free(&own);
    return is_one_sided;
}

void rails_disconnect(ucp_ep_h *endpoint)
{
    if (!*endpoint)
        return;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t request = ucp_ep_close_nbx(*endpoint, &params);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    *endpoint = NULL;
}

/* ---- Progress ---- */

/* The inbox is refilled first, so that a message reaches its call before its receive is replaced.
 */
static bool poll_rail(rail_t *rail)
{
    if (UNLIKELY(!reserve_is_ready()))
        return false;
    bool refilled = inbox_refill(&rail->inbox);
    return ucp_worker_progress(rail->worker.ucp) > 0 || refilled;
}

bool rails_progress(rails_t *rails, bool thorough)
{
    bool progressed = poll_rail(rails->list);
    unsigned others = (unsigned)rails->count - 1;
    for (unsigned polled = 0; polled < others && (thorough || polled == 0); polled++)
        progressed |= poll_rail(&rails->list[1 + rails->polls++ % others]);
    return progressed;
}

bool rails_arm(rails_t *rails, double until)
{
    for (rail_t *rail = rails->list; rail < rails->list + rails->count; rail++) {
        if (inbox_refill(&rail->inbox) ||
            (rail->worker.can_sleep && ucp_worker_arm(rail->worker.ucp) != UCS_OK))
            return false;
        if (!rail->worker.can_sleep)
            until = min_double(until, clock_seconds() + NAP_SECONDS);
    }
    if (until == rails->timer_at)
        return true;
    rails->timer_at = until;
    struct itimerspec timer = {.it_value = timespec_of(isinf(until) ? 0 : until)};
    return timerfd_settime(rails->timer_fd, TFD_TIMER_ABSTIME, &timer, NULL) == 0;
}
