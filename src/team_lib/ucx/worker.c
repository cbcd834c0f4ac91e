#include "team_lib/ucx/worker.h"

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>

#include "utils/text.h"

const tutti_services_t *ucx_services;

static _Thread_local const tutti_job_t *logging_job;
static _Thread_local bool starting;
static _Thread_local char complaint[160];

PRINTF_LIKE(6, 0)
static ucs_log_func_rc_t log_handler(const char *file, unsigned line, const char *function,
                                     ucs_log_level_t level,
                                     const ucs_log_component_config_t *component,
                                     const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    /* The program's own use of UCX, and logging that the user asked for, are left alone. */
    if (!logging_job || level > UCS_LOG_LEVEL_WARN || getenv("UCX_LOG_FILE"))
        return UCS_LOG_FUNC_RC_CONTINUE;
    vsnprintf(complaint, sizeof(complaint), format, arguments);
    /* Start-up warnings are about the user's settings. Later ones are mostly about lost peers,
     * which Tutti reports better. */
    bool about_ours = strstr(complaint, "invalid configuration") != NULL;
    tutti_log_level_t own_level = starting && !about_ours ? TUTTI_LOG_WARN : TUTTI_LOG_DEBUG;
    ucx_services->log(logging_job, level == UCS_LOG_LEVEL_FATAL ? TUTTI_LOG_ERROR : own_level,
                      "UCX: %s", complaint);
    return UCS_LOG_FUNC_RC_STOP;
}

void worker_capture_log(void)
{
    ucs_log_push_handler(log_handler);
}

void worker_log_for(const tutti_job_t *job)
{
    logging_job = job;
}

const char *worker_last_complaint(void)
{
    return complaint;
}

/* A modified key would beat the user's environment. UCX 1.13 takes transports' keys without their
 * prefix, and later versions only with it. */
static bool set_default(ucp_config_t *config, const char *prefix, const char *key,
                        const char *value)
{
    char full[64];
    text_format(full, sizeof(full), "UCX_%s%s", prefix, key);
    return !getenv(full) && (ucp_config_modify(config, key, value) == UCS_OK ||
                             ucp_config_modify(config, full + strlen("UCX_"), value) == UCS_OK);
}

static void choose_devices(ucp_config_t *config, const tutti_job_t *job)
{
    char devices[1024];
    text_format(devices, sizeof(devices), "%s", job->interfaces);
    if (job->interfaces_chosen) {
        ucp_config_modify(config, "NET_DEVICES", devices);
        return;
    }
    glob_t ports;
    if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports) == 0)
        for (size_t i = 0; i < ports.gl_pathc; i++) {
            const char *device = ports.gl_pathv[i] + strlen("/sys/class/infiniband/");
            text_append(devices, sizeof(devices), ",%.*s:%s", (int)strcspn(device, "/"), device,
                        strrchr(device, '/') + 1);
        }
    globfree(&ports);
    set_default(config, "", "NET_DEVICES", devices);
}

bool worker_has_gpudirect(void)
{
    return access("/sys/module/nvidia_peermem", F_OK) == 0 ||
           access("/sys/kernel/mm/memory_peers/nv_mem", F_OK) == 0;
}

bool worker_has_rdma_ports(const tutti_job_t *job)
{
    (void)job;
    return access("/sys/class/infiniband", F_OK) == 0;
}

const char *worker_advice(void)
{
    return "";
}

static ucs_status_t open_context(worker_t *worker, const tutti_job_t *job,
                                 const worker_wishes_t *wishes)
{
    ucp_config_t *config;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK)
        return status;
    char segment[32];
    text_format(segment, sizeof(segment), "%zu", UCX_PAYLOAD_BYTES + KIB);
    choose_devices(config, job);
    set_default(config, "TCP_", "TX_SEG_SIZE", segment);
    set_default(config, "TCP_", "RX_SEG_SIZE", segment);
    /* For a user who asks for UCX's shared memory, which handling peers' errors would rule out. */
    set_default(config, "", "MM_ERROR_HANDLING", "y");
    /* A blocking connect would hold the rank for minutes if the host has gone. */
    set_default(config, "TCP_", "CONN_NB", "y");
    /* If a peer dies while both ends connect, one event of a batch closes the endpoint of the next,
     * and UCX 1.13 aborts the process. */
    set_default(config, "TCP_", "MAX_POLL", "1");
    /* These would need the handshake that inbox.h avoids. The point-to-point layer has a rendezvous
     * of its own, and the monitor finds dead peers sooner than keepalives do. */
    set_default(config, "", "RNDV_THRESH", "inf");
    set_default(config, "", "KEEPALIVE_INTERVAL", "inf");
    set_default(config, "", "RESOLVE_REMOTE_EP_ID", "n");
    set_default(config, "", "TLS", "^sm");
    /* Else its first rendezvous tries cuMemAlloc and cuMemFree, which wait for a gated stream. */
    set_default(config, "", "RNDV_FRAG_MEM_TYPES", "host");
    worker->has_settings = worker->can_sleep = true;
    for (const worker_setting_t *setting = wishes->settings; setting && setting->key; setting++)
        worker->has_settings &= set_default(config, "", setting->key, setting->value);
    ucp_params_t params = {.field_mask =
                               UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP | wishes->features,
                           .estimated_num_eps = (size_t)job->size};
    status = ucp_init(&params, config, &worker->context);
    ucp_config_release(config);
    return status;
}

bool worker_open(worker_t *worker, const tutti_job_t *job, const worker_wishes_t *wishes,
                 tutti_reason_t *reason)
{
    /* UCX starts a thread, which inherits this mask and so never takes the program's signals. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    starting = true;
    *complaint = '\0';
    ucs_status_t status = open_context(worker, job, wishes);
    if (status == UCS_OK) {
        ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE |
                                                    UCP_WORKER_PARAM_FIELD_EVENT_FD,
                                      .event_fd = wishes->event_fd,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
        if ((status = ucp_worker_create(worker->context, &params, &worker->ucp)) != UCS_OK)
            ucp_cleanup(worker->context);
    }
    starting = false;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status != UCS_OK)
        text_format(reason->text, sizeof(reason->text),
                    "UCX could not start on %s: %s (%s); check UCX_TLS and UCX_NET_DEVICES",
                    job->interfaces, ucs_status_string(status), complaint);
    return status == UCS_OK;
}

void worker_close(worker_t *worker)
{
    ucp_worker_destroy(worker->ucp);
    ucp_cleanup(worker->context);
}
