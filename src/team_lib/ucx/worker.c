#include "team_lib/ucx/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "team_lib/ucx/setup/address_view.h"
#include "team_lib/ucx/setup/async_thread.h"
#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/defaults.h"
#include "team_lib/ucx/setup/rdma.h"
#include "team_lib/ucx/setup/versions.h"
#include "utils/assertion.h"
#include "utils/reason.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* Another rank of the host may take a port between its being found free and UCX's bind. */
enum { MAX_PORT_RACES = 64 };

/* What a worker for TCP takes as it starts, and as much again. */
enum { WORKER_DESCRIPTORS = 16 };
#define WORKER_BYTES (16 * MIB)

const tutti_services_t *ucx_services;

typedef struct {
    const tutti_job_t *job;
    const worker_wishes_t *wishes;
    const tutti_rail_t *rail;
    char devices[2048];
    int port; /* or 0 for any */
} opening_t;

static bool is_later_rail(const tutti_job_t *job, const char *interface)
{
    for (int rail = 1; rail < job->rail_count; rail++)
        if (strcmp(job->rails[rail].interface, interface) == 0)
            return true;
    return false;
}

int worker_count_rails(const tutti_job_t *job)
{
    user_value_t user = defaults_user_value("NET_DEVICES");
    bool allows_all = !user.is_set || job->interfaces_chosen || text_lists(user.text, "all");
    int count = 1;
    while (count < job->rail_count && !rdma_has_allowed_ports(job) &&
           (allows_all || (text_lists(user.text, job->rails[0].interface) &&
                           text_lists(user.text, job->rails[count].interface))))
        count++;
    return count;
}

/* TUTTI_NET_DEVICES wins over UCX's own setting, and that over Tutti's choice. */
static void choose_devices(opening_t *opening)
{
    const tutti_job_t *job = opening->job;
    char *list = opening->devices;
    size_t capacity = sizeof(opening->devices);
    user_value_t user = defaults_user_value("NET_DEVICES");
    bool obeys_user = user.is_set && !job->interfaces_chosen;
    if (opening->wishes->rail > 0) {
        text_format(list, capacity, "%s", opening->rail->interface);
    } else if (obeys_user) {
        text_format(list, capacity, "%s", user.text);
    } else {
        const char *rest = job->interfaces;
        for (char name[128]; text_next_name(&rest, name, sizeof(name));)
            if (!is_later_rail(job, name))
                text_add_name(list, capacity, name);
        if (!job->interfaces_chosen)
            rdma_add_ports(job, list, capacity);
    }
}

static const char *family_order(const tutti_rail_t *rail)
{
    ip_t ip = rail_ip(rail);
    return IN6_IS_ADDR_V4MAPPED(&ip) || ip_is_loopback(&ip) ? "inet,inet6" : "inet6,inet";
}

/* Not if the user has chosen other devices, or another family of addresses. */
static bool uses_rail_address(const opening_t *opening)
{
    user_value_t families = defaults_user_value("TCP_AF_PRIO");
    size_t first = strcspn(families.text, ",");
    const char *order = family_order(opening->rail);
    return (text_lists(opening->devices, opening->rail->interface) ||
            text_lists(opening->devices, "all")) &&
           (!families.is_set || (strncmp(families.text, order, first) == 0 && order[first] == ','));
}

static ucs_status_t open_context(worker_t *worker, const opening_t *opening)
{
    const worker_wishes_t *wishes = opening->wishes;
    ucp_config_t *config;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK)
        return status;
    worker->has_settings =
        defaults_apply(config, wishes->settings, rdma_has_allowed_ports(opening->job));
    worker->can_sleep = wishes->rail > 0 || !rdma_needs_polling(opening->job);
    ucp_config_modify(config, "NET_DEVICES", opening->devices);
    defaults_set(config, "TCP_AF_PRIO", family_order(opening->rail));
    if (opening->port) {
        char port[16];
        text_format(port, sizeof(port), "%d", opening->port);
        defaults_set(config, "TCP_PORT_RANGE", port);
    }
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
        .features =
            UCP_FEATURE_TAG | (worker->can_sleep ? UCP_FEATURE_WAKEUP : 0) | wishes->features,
        .estimated_num_eps = (size_t)opening->job->size};
    status = version_init(&params, config, &worker->context);
    ucp_config_release(config);
    return status;
}

/* At its first registration UCX installs hooks, for which it waits until no thread is in cudaFree.
 * Later on, such a thread may be waiting for this rank's messages. */
static void register_once(ucp_context_h context)
{
    char byte = 0;
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = &byte,
                                   .length = sizeof(byte)};
    ucp_mem_h region;
    if (ucp_mem_map(context, &params, &region) == UCS_OK)
        ucp_mem_unmap(context, region);
}

static ucs_status_t open_worker(worker_t *worker, const opening_t *opening)
{
    complaints_begin_start_up();
    ucs_status_t status = open_context(worker, opening);
    if (status == UCS_OK) {
        ucp_worker_params_t params = {.field_mask =
                                          UCP_WORKER_PARAM_FIELD_THREAD_MODE |
                                          (worker->can_sleep ? UCP_WORKER_PARAM_FIELD_EVENT_FD : 0),
                                      .event_fd = opening->wishes->event_fd,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
        if ((status = ucp_worker_create(worker->context, &params, &worker->ucp)) != UCS_OK)
            ucp_cleanup(worker->context);
        else
            register_once(worker->context);
    }
    complaints_end_start_up();
    return status;
}

/* UCX is given one port, since it would search a range that is full for ever. */
static bool find_port(opening_t *opening, tutti_reason_t *reason)
{
    const tutti_job_t *job = opening->job;
    ip_t ip = rail_ip(opening->rail);
    int fd = socket_listen_within(&ip, if_nametoindex(opening->rail->interface),
                                  (port_range_t){.first = job->first_port, .last = job->last_port});
    if (fd < 0)
        return DECLINE(
            reason,
            "TUTTI_PORT_RANGE=%d-%d has no port left for UCX (%s); it needs two for each "
            "rank of a host",
            job->first_port, job->last_port, text_errno(errno));
    opening->port = socket_address(fd, &ip);
    address_view_hand_over(fd);
    return true;
}

static void explain(const opening_t *opening, ucs_status_t status, tutti_reason_t *reason)
{
    const char *advice = complaints_advice();
    if (!*advice && complaints_port_was_taken())
        advice = "its port is taken; check TUTTI_PORT_RANGE and UCX_TCP_PORT_RANGE";
    text_format(reason->text, sizeof(reason->text), "UCX could not start on %.60s: %s; %s (%s)",
                opening->devices, ucs_status_string(status),
                *advice ? advice : "check UCX_TLS and UCX_NET_DEVICES", complaints_last());
}

static bool open_on_rail(worker_t *worker, opening_t *opening, tutti_reason_t *reason)
{
    if (uses_rail_address(opening) && !address_view_begin(opening->rail)) {
        ip_t ip = rail_ip(opening->rail);
        return DECLINE(reason,
                       "this UCX cannot be made to listen at %s; use the first address of %s",
                       ip_name(&ip).text, opening->rail->interface);
    }
    bool picks_port = opening->job->first_port && !defaults_user_value("TCP_PORT_RANGE").is_set;
    ucs_status_t status;
    int races = 0;
    do {
        if (picks_port && !find_port(opening, reason))
            return false;
        status = open_worker(worker, opening);
    } while (status != UCS_OK && picks_port && complaints_port_was_taken() &&
             ++races < MAX_PORT_RACES);
    if (status != UCS_OK)
        explain(opening, status, reason);
    return status == UCS_OK;
}

/* NULL unless a sandbox refuses what UCX's thread waits on. */
static const char *refused_call(void)
{
    int fds[] = {-1, -1, epoll_create(1)};
    const char *refused = NULL;
    if (fds[2] < 0 || epoll_wait(fds[2], &(struct epoll_event){0}, 1, 0) < 0)
        refused = "a sandbox refuses epoll";
    else if (pipe2(fds, O_CLOEXEC) != 0)
        refused = "a sandbox refuses pipes";
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        socket_close(&fds[i]);
    return refused;
}

/* UCX aborts the process if it lacks any of these while it starts. */
static bool has_room(tutti_reason_t *reason)
{
    const char *lack = shortage_of_descriptors(WORKER_DESCRIPTORS);
    if (!lack && !(lack = shortage_of_memory(WORKER_BYTES)) && !(lack = refused_call()))
        return true;
    return DECLINE(reason, "UCX cannot start, since %s", lack);
}

bool worker_open(worker_t *worker, const tutti_job_t *job, const worker_wishes_t *wishes,
                 tutti_reason_t *reason)
{
    ASSERT(wishes->rail >= 0 && wishes->rail < job->rail_count);
    if (!async_thread_offer(reason))
        return false;
    /* A thread that UCX starts by itself inherits this mask, and so never takes the program's
     * signals. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    opening_t opening = {.job = job, .wishes = wishes, .rail = &job->rails[wishes->rail]};
    choose_devices(&opening);
    bool opened = has_room(reason) && open_on_rail(worker, &opening, reason);
    address_view_end();
    async_thread_end_offer(opened);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (opened)
        ucx_services->log(job, TUTTI_LOG_INFO, "UCX has %s for rail %d%s", opening.devices,
                          wishes->rail,
                          worker->can_sleep ? "" : ", and polls since EFA has no events");
    return opened;
}

void worker_close(worker_t *worker)
{
    ucp_worker_destroy(worker->ucp);
    ucp_cleanup(worker->context);
    async_thread_note_closed_worker();
}
