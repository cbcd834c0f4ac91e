#include "core/job/introduction/listening.h"

#include <string.h>

#include "core/control/overlay.h"
#include "core/job/introduction/cards.h"

bool listens_for_other_machines(const process_info_t *info)
{
    for (int i = 0; info->port && i < min_int(info->address_count, PROCESS_ADDRESSES); i++)
        if (!ip_is_loopback(&info->addresses[i]))
            return true;
    return false;
}

tutti_status_t listening_begin(listening_t *listening)
{
    context_t *context = listening->context;
    overlay_t *overlay = context->overlay;
    process_info_t info;
    memcpy(&info, &overlay->own, sizeof(info));
    info.address_count = 0;
    tutti_status_t status = process_info_listen(&info, &overlay->interfaces, &context->settings,
                                                NULL, 0, &listening->fd);
    if (status == TUTTI_OK && !listens_for_other_machines(&info))
        status = error_set(TUTTI_ERR_CONFIG,
                           "host %s has no address that another machine could reach; check "
                           "TUTTI_NET_DEVICES",
                           info.host_name);
    if (status == TUTTI_OK)
        memcpy(&overlay->own, &info, sizeof(info));
    else
        socket_close(&listening->fd);
    return status;
}

/* Admissions of different teams may arrive in any order. */
static void on_admission(void *arg, const admission_t *admission)
{
    listening_t *listening = arg;
    for (int i = admission->size - admission->count; i < admission->size; i++)
        listening->first_unseen = min_int(listening->first_unseen, admission->ranks[i]);
}

static bool has_far_newcomer(listening_t *listening)
{
    context_t *context = listening->context;
    int size = control_job_size(monitor_control(context));
    listening->first_unseen = max_int(listening->first_unseen, context->job.founder_count);
    for (; listening->first_unseen < size; listening->first_unseen++) {
        const process_info_t *info = monitor_info_of(context, listening->first_unseen);
        if (info && info->machine != context->overlay->own.machine)
            return true;
    }
    return false;
}

/* After a failure it tries again at each tick. */
static void serve(void *arg)
{
    listening_t *listening = arg;
    context_t *context = listening->context;
    overlay_t *overlay = context->overlay;
    if (!listens_for_other_machines(&overlay->own) && has_far_newcomer(listening)) {
        if (listening_begin(listening) == TUTTI_OK) {
            card_publish(context);
        } else if (!listening->has_warned) {
            listening->has_warned = true;
            log_line(&context->settings.logger, TUTTI_LOG_WARN,
                     "rank %d has joined from another machine, and cannot reach this one: %s",
                     listening->first_unseen, error_last());
        }
    }
    if (listening->fd >= 0)
        handshake_listen(&overlay->handshaker, LISTENER_NETWORK, listening->fd, &overlay->key);
    listening->fd = -1;
}

void listening_open(listening_t *listening, context_t *context)
{
    *listening = (listening_t){
        .context = context,
        .service = {.arg = listening, .on_admission = on_admission, .fd = -1, .serve = serve},
        .fd = -1};
}

void listening_close(listening_t *listening)
{
    socket_close(&listening->fd);
}
