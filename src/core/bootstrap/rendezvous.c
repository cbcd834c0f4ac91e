/* Meeting at TUTTI_ROOT. Each rank hands rank 0 its process info and hangs up, so rank 0 holds no
 * descriptor for it. When all have come, the process infos go out over the links; if they do not,
 * rank 0 calls those that came and says why. */
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/bootstrap/bootstrap.h"
#include "utils/text.h"

_Static_assert(sizeof(process_info_t) <= HANDSHAKE_BODY_BYTES, "a card travels in a greeting");

enum { ROOT_ADDRESSES = 4 };

/* How long the ranks may take to tell each other of a failure. */
#define LEAVE_SECONDS 2.0

typedef struct rendezvous {
    const char *root;
    ip_t addresses[ROOT_ADDRESSES];
    int address_count, port;
    bool disguised; /* a host's name that resolves to loopback here, and may not elsewhere */

    /* On rank 0. */
    process_info_t *infos;
    bool *missing;
    int missing_count;

    /* On the others. */
    int address; /* the one being tried */
    int error;
    bool joined, gave_up;
    double next_call;
} rendezvous_t;

static tutti_status_t resolve(rendezvous_t *meeting, const value_t *root, bool any_port)
{
    char host[NI_MAXHOST];
    const char *colon = strrchr(root->text, ':');
    int length = colon ? (int)(colon - root->text) : 0;
    int brackets = length > 2 && root->text[0] == '[' && colon[-1] == ']';
    text_format(host, sizeof(host), "%.*s", length - 2 * brackets, root->text + brackets);
    if (!*host || (!brackets && strchr(host, ':')) ||
        !text_to_int(colon + 1, !any_port, 65535, &meeting->port))
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_ROOT=%.200s (from %s): expected host:port or [IPv6]:port, with a "
                         "port from 1 to 65535",
                         root->text, root->origin);
    bool numeric = socket_resolve(host, AI_NUMERICHOST, meeting->addresses, ROOT_ADDRESSES) > 0;
    meeting->address_count = socket_resolve(host, 0, meeting->addresses, ROOT_ADDRESSES);
    if (meeting->address_count < 0)
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_ROOT=%.200s (from %s): cannot resolve the host: %s", root->text,
                         root->origin, gai_strerror(meeting->address_count));
    meeting->disguised =
        !numeric && ip_is_loopback(&meeting->addresses[0]) && strcasecmp(host, "localhost") != 0;
    return TUTTI_OK;
}

/* `own` is this host's address on the way to the root. */
static tutti_status_t listen_for_links(bootstrap_t *boot, const ip_t *own)
{
    bool loopback = ip_is_loopback(own);
    if (loopback && !boot->rendezvous->disguised)
        return TUTTI_OK;
    overlay_t *overlay = boot->overlay;
    if (overlay->rank == 0 && !*setting_text(boot->settings, SETTING_JOB_KEY))
        log_line(&boot->settings->logger, TUTTI_LOG_WARN,
                 "listening beyond loopback with no TUTTI_JOB_KEY: anyone who can reach %s can "
                 "join this job",
                 boot->rendezvous->root);
    return process_info_listen(&overlay->own, &overlay->interfaces, boot->settings,
                               loopback || IN6_IS_ADDR_UNSPECIFIED(own) ? NULL : own,
                               &boot->listeners[LISTENER_NETWORK]);
}

/* ---- Rank 0 ---- */

static void note_missing(bootstrap_t *boot)
{
    const rendezvous_t *meeting = boot->rendezvous;
    char text[HANDSHAKE_BODY_BYTES] = "";
    text_append_ranks(text, sizeof(text), meeting->missing, boot->overlay->size);
    text_append(text, sizeof(text), " of %d never joined at %s within the timeout (TUTTI_TIMEOUT)",
                boot->overlay->size, meeting->root);
    if (boot->overlay->handshaker.wrong_keys)
        text_append(text, sizeof(text),
                    "; %d connections were turned away for a wrong TUTTI_JOB_KEY",
                    boot->overlay->handshaker.wrong_keys);
    bootstrap_note_failure(boot, TUTTI_ERR_TIMEOUT, "%s", text);
}

void rendezvous_judge(bootstrap_t *boot, const hello_t *hello, reply_t *reply)
{
    rendezvous_t *meeting = boot->rendezvous;
    int rank = hello->from;
    if (hello->purpose == PURPOSE_FAILED && meeting->missing_count > 0)
        note_missing(boot);
    if (hello->purpose == PURPOSE_JOIN) {
        process_info_t info;
        memcpy(&info, hello->body, sizeof(info));
        if (hello->size != boot->overlay->size || rank < 0 || rank >= boot->overlay->size)
            bootstrap_note_failure(
                boot, TUTTI_ERR_CONFIG,
                "TUTTI_SIZE is %d on rank 0 but %d on rank %d (host %.63s, pid %d)",
                boot->overlay->size, hello->size, rank, info.host_name, info.pid);
        else if (!meeting->missing[rank] && meeting->infos[rank].name != info.name)
            bootstrap_note_failure(
                boot, TUTTI_ERR_CONFIG,
                "duplicate rank %d: both pid %d on host %.63s and pid %d on host %.63s claim it",
                rank, meeting->infos[rank].pid, meeting->infos[rank].host_name, info.pid,
                info.host_name);
        if (!boot->failure) {
            meeting->infos[rank] = info;
            meeting->missing_count -= meeting->missing[rank];
            meeting->missing[rank] = false;
            memcpy(reply->body, &boot->nonce, sizeof(boot->nonce));
        }
    }
    if (boot->failure) {
        reply->status = boot->failure;
        memcpy(reply->body, boot->failure_text, sizeof(reply->body));
    }
}

static void tell_failure(bootstrap_t *boot)
{
    overlay_t *overlay = boot->overlay;
    const rendezvous_t *meeting = boot->rendezvous;
    hello_t hello = {.purpose = PURPOSE_FAILED, .to = 1, .status = boot->failure};
    memcpy(hello.body, boot->failure_text, sizeof(hello.body));
    double deadline = clock_seconds() + LEAVE_SECONDS;
    while (clock_seconds() < deadline) {
        while (hello.to < overlay->size &&
               (meeting->missing[hello.to] ||
                overlay_open(overlay, &meeting->infos[hello.to], &hello)))
            hello.to++;
        /* After a clash, ranks that are just starting deserve to hear of it too. */
        bool more_may_come = boot->failure == TUTTI_ERR_CONFIG && meeting->missing_count > 0;
        if (!more_may_come && !handshake_is_connecting(&overlay->handshaker, PURPOSE_FAILED, -1))
            return;
        overlay_poll(overlay, NULL, 0, deadline, NULL);
    }
}

static tutti_status_t listen_as_root(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    int fd = meeting->disguised ? socket_listen_everywhere(meeting->port) : -1;
    for (int i = 0; fd < 0 && !meeting->disguised && i < meeting->address_count; i++) {
        endpoint_t endpoint =
            endpoint_from_ip(&meeting->addresses[meeting->address = i], meeting->port);
        if ((fd = socket_listen(&endpoint)) < 0 && errno == EADDRINUSE)
            break;
    }
    if (fd < 0)
        return error_system(errno, "rank 0 cannot listen at TUTTI_ROOT=%s", meeting->root);
    handshake_listen(&boot->overlay->handshaker, LISTENER_ROOT, fd, &boot->root_key);
    tutti_status_t status = boot->launcher.store
                                ? launcher_announce(&boot->launcher, boot->settings,
                                                    socket_address(fd, &(ip_t){0}), boot->deadline)
                                : TUTTI_OK;
    meeting->root = setting_text(boot->settings, SETTING_ROOT);
    return status == TUTTI_OK ? listen_for_links(boot, &meeting->addresses[meeting->address])
                              : status;
}

static tutti_status_t gather_infos(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    overlay_t *overlay = boot->overlay;
    meeting->infos = calloc((size_t)overlay->size, sizeof(process_info_t));
    meeting->missing = calloc((size_t)overlay->size, sizeof(bool));
    if (!meeting->infos || !meeting->missing)
        return error_no_memory();
    tutti_status_t status = overlay->size > 1 ? listen_as_root(boot) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    meeting->infos[0] = overlay->own;
    meeting->missing_count = overlay->size - 1;
    memset(meeting->missing + 1, true, (size_t)overlay->size - 1);
    bootstrap_start_accepting(boot);
    while (status == TUTTI_OK && meeting->missing_count > 0)
        status = bootstrap_wait(boot, boot->deadline);
    if (status == TUTTI_OK) {
        overlay->infos = meeting->infos;
        return TUTTI_OK;
    }
    note_missing(boot);
    tell_failure(boot);
    return error_set(boot->failure, "%s", boot->failure_text);
}

/* ---- The other ranks ---- */

static void call_root(bootstrap_t *boot, hello_t *hello)
{
    rendezvous_t *meeting = boot->rendezvous;
    endpoint_t endpoint = endpoint_from_ip(&meeting->addresses[meeting->address], meeting->port);
    hello->from = boot->overlay->rank;
    hello->size = boot->overlay->size;
    double patience =
        meeting->address_count > 1 && !meeting->joined ? clock_seconds() + 5 : boot->deadline;
    handshake_connect(&boot->overlay->handshaker, &endpoint, &boot->root_key, hello, 0, patience);
}

void rendezvous_answered(bootstrap_t *boot, const hello_t *hello, int error, const reply_t *reply)
{
    rendezvous_t *meeting = boot->rendezvous;
    if (boot->overlay->rank == 0 || boot->overlay->infos)
        return;
    if (reply && reply->status != TUTTI_OK) {
        bootstrap_note_failure(boot, reply->status, "rank 0 at %s: %s", meeting->root, reply->body);
    } else if (hello->purpose != PURPOSE_JOIN) {
        if (error == ECONNREFUSED)
            bootstrap_note_failure(boot, TUTTI_ERR_PEER_LOST,
                                   "rank 0 at %s was lost during start-up", meeting->root);
    } else if (reply) {
        meeting->joined = true;
        memcpy(&boot->nonce, reply->body, sizeof(boot->nonce));
        bootstrap_start_accepting(boot);
    } else {
        meeting->error = error;
        meeting->address = (meeting->address + 1) % meeting->address_count;
    }
}

static tutti_status_t join(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    overlay_t *overlay = boot->overlay;
    ip_t own;
    while (!socket_route(&meeting->addresses[meeting->address], &own))
        if (++meeting->address == meeting->address_count)
            return error_system(errno, "rank 0's address is unreachable, TUTTI_ROOT=%s",
                                meeting->root);
    tutti_status_t status = listen_for_links(boot, &own);
    hello_t hello = {.purpose = PURPOSE_JOIN};
    memcpy(hello.body, &overlay->own, sizeof(overlay->own));
    meeting->error = ETIMEDOUT;
    handshake_listen(&overlay->handshaker, LISTENER_ROOT, -1,
                     &boot->root_key); /* so that its connects end with it */
    /* Rank 0 may start after this rank. */
    for (double pause = 0.001; status == TUTTI_OK && !meeting->joined;) {
        bool calling = handshake_is_connecting(&overlay->handshaker, PURPOSE_JOIN, -1);
        if (!calling && clock_seconds() >= meeting->next_call) {
            call_root(boot, &hello);
            meeting->next_call = clock_seconds() + (pause = min_double(pause * 1.3, 0.25));
        }
        status = bootstrap_wait(boot, calling ? boot->deadline : meeting->next_call);
    }
    if (status == TUTTI_ERR_TIMEOUT && !boot->failure)
        error_write_system(meeting->error, "%s: rank 0 is unreachable at TUTTI_ROOT=%s",
                           tutti_last_error(), meeting->root);
    meeting->next_call = clock_seconds() + 0.5;
    return status;
}

tutti_status_t rendezvous_wait(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    double now = clock_seconds();
    if (now >= boot->deadline && !meeting->gave_up) {
        /* Only rank 0 knows who is missing. */
        hello_t hello = {.purpose = PURPOSE_FAILED, .status = TUTTI_ERR_TIMEOUT};
        text_format(hello.body, sizeof(hello.body),
                    "start-up timed out on rank %d, which never got the addresses of the others",
                    boot->overlay->rank);
        meeting->gave_up = true;
        boot->deadline += LEAVE_SECONDS;
        call_root(boot, &hello);
    } else if (now >= meeting->next_call) {
        meeting->next_call = now + 0.5 + boot->overlay->size / 1000.0;
        if (!handshake_is_connecting(&boot->overlay->handshaker, PURPOSE_STILL_THERE, -1))
            call_root(boot, &(hello_t){.purpose = PURPOSE_STILL_THERE});
    }
    return bootstrap_wait(boot, meeting->next_call);
}

tutti_status_t rendezvous_run(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous = calloc(1, sizeof(*meeting));
    if (!meeting)
        return error_no_memory();
    meeting->root = setting_text(boot->settings, SETTING_ROOT);
    tutti_status_t status =
        boot->overlay->size > 1
            ? resolve(meeting, &boot->settings->values[SETTING_ROOT], boot->launcher.store != NULL)
            : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    return boot->overlay->rank == 0 ? gather_infos(boot) : join(boot);
}

void rendezvous_end(bootstrap_t *boot)
{
    rendezvous_t *meeting = boot->rendezvous;
    if (!meeting)
        return;
    handshake_listen(&boot->overlay->handshaker, LISTENER_ROOT, -1, NULL);
    if (meeting->infos != boot->overlay->infos)
        free(meeting->infos);
    free(meeting->missing);
    free(meeting);
    boot->rendezvous = NULL;
}
