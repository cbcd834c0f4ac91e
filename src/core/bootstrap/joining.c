#include "core/bootstrap/joining.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/bootstrap/gate.h"
#include "core/bootstrap/tree.h"
#include "utils/text.h"

/* How long a handshake waits when there is another way to try. */
#define DETOUR_SECONDS 5.0
/* The same at a port that a silent stranger may have taken. */
#define GUESS_SECONDS 2.0
/* Rank 0's own addresses are each tried briefly, so that a dead one delays little, and then for
 * long enough to lose a few packets. */
#define QUICK_SECONDS 0.25
#define PATIENT_SECONDS 8.0
#define STRANGER_WARNING_SECONDS 5.0
/* The pause between JOINs grows by that factor, from the first to the longest. */
#define FIRST_PAUSE_SECONDS 0.001
#define LONGEST_PAUSE_SECONDS 0.25
#define PAUSE_GROWTH 1.3

/* ---- One handshake at a time ---- */

void joining_on_connect(joining_t *joining, int error, const reply_t *reply, int fd)
{
    joining->answer = (answer_t){.has_ended = true, .error = error, .fd = fd};
    if (reply)
        joining->answer.reply = *reply;
}

static bool is_accepted(const joining_t *joining)
{
    return joining->answer.fd >= 0;
}

static hello_t hello_of(const bootstrap_t *boot, purpose_t purpose, int to)
{
    const tutti_job_t *job = &boot->context->job;
    return (hello_t){.purpose = purpose, .from = job->rank, .to = to, .size = job->size};
}

/* Unless the hello reports a failure, this rank's arrival is its body. */
static tutti_status_t shake_hands(bootstrap_t *boot, joining_t *joining, const endpoint_t *endpoint,
                                  hello_t hello, double seconds)
{
    overlay_t *overlay = boot->context->overlay;
    arrival_t arrival;
    memset(&arrival, 0, sizeof(arrival)); /* its padding travels too */
    arrival.info = overlay->own;
    arrival.insists = joining->insists;
    arrival.is_local = endpoint->storage.ss_family == AF_UNIX;
    if (hello.status == TUTTI_OK)
        memcpy(hello.body, &arrival, sizeof(arrival));
    joining->answer = (answer_t){.fd = -1};
    const hmac_t *key = hello.purpose == PURPOSE_ATTACH ? &overlay->key : joining->key;
    if (!handshake_connect(&overlay->handshaker, endpoint, key, &hello, 0,
                           clock_seconds() + seconds))
        return error_no_memory();
    tutti_status_t status = TUTTI_OK;
    while (status == TUTTI_OK && !joining->answer.has_ended)
        status = bootstrap_wait(boot, boot->deadline);
    return status;
}

/* Tries that rank's addresses in turn. Of the answers that fail, a refusal says most. */
static tutti_status_t try_addresses(bootstrap_t *boot, joining_t *joining,
                                    const process_info_t *info, hello_t hello, double seconds)
{
    const overlay_t *overlay = boot->context->overlay;
    answer_t best = {.error = ENETUNREACH, .fd = -1};
    endpoint_t endpoint;
    for (int i = 0; process_info_endpoint(info, &overlay->own, &overlay->interfaces, i, &endpoint);
         i++) {
        tutti_status_t status = shake_hands(boot, joining, &endpoint, hello, seconds);
        if (status != TUTTI_OK || is_accepted(joining))
            return status;
        if (best.error)
            best = joining->answer;
    }
    joining->answer = best;
    return TUTTI_OK;
}

/* ---- Asking rank 0 ---- */

/* It is known to listen, so there is no point in trying again. */
static tutti_status_t ask_known_root(bootstrap_t *boot, joining_t *joining)
{
    const overlay_t *overlay = boot->context->overlay;
    const process_info_t *info = joining->root->info;
    hello_t hello = hello_of(boot, PURPOSE_JOIN_KNOWN, 0);
    joining->answer = (answer_t){.fd = -1};
    tutti_status_t status = TUTTI_OK;
    if (info->machine != overlay->own.machine &&
        process_info_endpoint(info, &overlay->own, &overlay->interfaces, 1, &(endpoint_t){0}))
        status = try_addresses(boot, joining, info, hello, QUICK_SECONDS);
    if (status == TUTTI_OK && !is_accepted(joining))
        status = try_addresses(boot, joining, info, hello, PATIENT_SECONDS);
    int error = joining->answer.error;
    if (status != TUTTI_OK || !error)
        return status;
    error_write_system(error, "rank %d cannot connect to %s", boot->context->job.rank,
                       root_name(joining->root).text);
    return overlay_means_no_process(error) ? TUTTI_ERR_PEER_LOST : TUTTI_ERR_SYSTEM;
}

/* A port that was only worked out may be another program's or another job's. */
static bool is_from_stranger(const bootstrap_t *boot, const answer_t *answer)
{
    return boot->launcher.spare_ports && !answer->error &&
           answer->reply.status == TUTTI_ERR_CONFIG &&
           !bootstrap_is_failure_of_rank(answer->reply.body);
}

/* It may also be rank 0 itself, with another key or version. */
static void note_stranger(const bootstrap_t *boot, joining_t *joining)
{
    if (!joining->refusal.status)
        joining->warns_at = clock_seconds() + STRANGER_WARNING_SECONDS;
    joining->refusal = joining->answer.reply;
    if (clock_seconds() < joining->warns_at)
        return;
    joining->warns_at = INFINITY;
    log_line(&boot->context->settings.logger, TUTTI_LOG_WARN,
             "one of the step's ports refuses this rank: %s; still looking for rank 0",
             joining->refusal.body);
}

static tutti_status_t ask_at_root(bootstrap_t *boot, joining_t *joining, hello_t hello,
                                  bool is_detour)
{
    root_t *root = joining->root;
    endpoint_t endpoint = root_endpoint(root);
    double seconds = is_detour || root_is_in_doubt(boot, root) ? DETOUR_SECONDS : INFINITY;
    tutti_status_t status = shake_hands(boot, joining, &endpoint, hello,
                                        boot->launcher.spare_ports ? GUESS_SECONDS : seconds);
    if (status == TUTTI_OK && is_from_stranger(boot, &joining->answer)) {
        note_stranger(boot, joining);
        joining->answer.error = ECONNREFUSED;
    }
    if (status != TUTTI_OK || !joining->answer.error)
        return status;
    joining->root_error = joining->answer.error;
    root_try_next(boot, root);
    return TUTTI_OK;
}

/* Its refusal ends the rendezvous. */
static tutti_status_t ask_root(bootstrap_t *boot, joining_t *joining, bool is_detour)
{
    tutti_status_t status =
        joining->root->info
            ? ask_known_root(boot, joining)
            : ask_at_root(boot, joining, hello_of(boot, PURPOSE_JOIN, 0), is_detour);
    const answer_t *answer = &joining->answer;
    if (status == TUTTI_OK && !answer->error && !is_accepted(joining))
        bootstrap_note_failure(boot, answer->reply.status, "%s: %s", root_name(joining->root).text,
                               answer->reply.body);
    return status == TUTTI_OK ? bootstrap_check(boot) : status;
}

/* ---- Taking a place ---- */

/* After a gate has accepted the JOIN. */
static tutti_status_t attach(bootstrap_t *boot, joining_t *joining)
{
    gate_reply_t placement;
    memcpy(&placement, joining->answer.reply.body, sizeof(placement));
    boot->nonce = placement.nonce;
    bootstrap_derive_key(boot);
    tutti_status_t status = TUTTI_OK;
    if (!placement.is_kept) {
        socket_close(&joining->answer.fd);
        status =
            try_addresses(boot, joining, &placement.parent,
                          hello_of(boot, PURPOSE_ATTACH, placement.parent_rank), DETOUR_SECONDS);
        joining->insists = true;
    }
    if (status != TUTTI_OK || !is_accepted(joining))
        return status;
    rank_name_t name = placement.parent_rank == 0 && !joining->root->info
                           ? root_name(joining->root)
                           : gate_name_rank(placement.parent_rank, &placement.parent);
    tree_set_parent(boot, joining->answer.fd, name.text);
    joining->answer.fd = -1;
    joining->is_attached = true;
    bootstrap_start_accepting(boot);
    return TUTTI_OK;
}

/* Any user can read the name, so the key has no part in it. */
static endpoint_t leader_endpoint(const bootstrap_t *boot, const root_t *root)
{
    uint64_t job = root->info ? root->info->name : hash_bytes(0, root->text, strlen(root->text));
    return endpoint_from_name("tutti/leader/%d/%016" PRIx64, PROTOCOL_VERSION,
                              hash_mix(job, boot->context->overlay->own.host_id));
}

/* `gate` is the leader's socket, or -1 for a rank that goes round its leader. The host's other
 * ranks wait in its backlog meanwhile, and are reset if this attempt fails. */
static tutti_status_t lead(bootstrap_t *boot, joining_t *joining, int gate)
{
    tutti_status_t status = ask_root(boot, joining, gate < 0);
    if (status == TUTTI_OK && is_accepted(joining))
        status = attach(boot, joining);
    if (joining->is_attached)
        handshake_listen(&boot->context->overlay->handshaker, LISTENER_ROOT, gate, joining->key);
    else
        socket_close(&gate);
    return status;
}

/* What has the socket may be stopped, or a stranger. So its refusal counts for nothing, and it is
 * waited for only so long. */
static tutti_status_t follow(bootstrap_t *boot, joining_t *joining, const endpoint_t *leader)
{
    double now = clock_seconds();
    if (joining->follows_until == INFINITY)
        joining->follows_until = now + min_double(DETOUR_SECONDS, (boot->deadline - now) / 2);
    hello_t hello = hello_of(boot, PURPOSE_JOIN, TO_LEADER);
    tutti_status_t status = shake_hands(boot, joining, leader, hello, joining->follows_until - now);
    if (status != TUTTI_OK || joining->answer.error)
        return status;
    if (is_accepted(joining) && socket_peer_is_same_user(joining->answer.fd)) {
        joining->follows_until = INFINITY;
        return attach(boot, joining);
    }
    socket_close(&joining->answer.fd);
    joining->follows_until = 0;
    return TUTTI_OK;
}

static tutti_status_t try_to_join(bootstrap_t *boot, joining_t *joining)
{
    endpoint_t leader = leader_endpoint(boot, joining->root);
    int gate = socket_listen(&leader);
    if (gate < 0 && errno == EADDRINUSE && clock_seconds() < joining->follows_until)
        return follow(boot, joining, &leader);
    joining->follows_until = INFINITY;
    return lead(boot, joining, gate);
}

static tutti_status_t take_pause(bootstrap_t *boot, double *seconds)
{
    *seconds = min_double(*seconds * PAUSE_GROWTH, LONGEST_PAUSE_SECONDS);
    tutti_status_t status = TUTTI_OK;
    for (double until = clock_seconds() + *seconds; status == TUTTI_OK && clock_seconds() < until;)
        status = bootstrap_wait(boot, until);
    return status;
}

static tutti_status_t explain_timeout(const bootstrap_t *boot, const joining_t *joining,
                                      tutti_status_t status)
{
    if (status != TUTTI_ERR_TIMEOUT || boot->failure || joining->root->info)
        return bootstrap_blame(boot, status, 0);
    error_write_system(joining->root_error ? joining->root_error : ETIMEDOUT,
                       "%s: rank 0 is unreachable at TUTTI_ROOT=%s", error_last(),
                       joining->root->text);
    if (boot->launcher.spare_ports)
        error_write("%s; the step's other places were tried too%s%s; TUTTI_ROOT=host:port can "
                    "name rank 0's",
                    error_last(), joining->refusal.status ? ", and one refused: " : "",
                    joining->refusal.body);
    return status;
}

/* The places at which rank 0 may be are tried without a pause between them. */
static tutti_status_t pause_after_round(bootstrap_t *boot, const joining_t *joining, double *pause)
{
    bool is_midway = joining->answer.error && joining->answer.error == joining->root_error &&
                     !root_has_tried_all(joining->root);
    return is_midway ? TUTTI_OK : take_pause(boot, pause);
}

/* Rank 0 may start after this rank. */
static tutti_status_t repeat_join(bootstrap_t *boot, joining_t *joining)
{
    joining->follows_until = INFINITY;
    for (double pause = FIRST_PAUSE_SECONDS;;) {
        tutti_status_t status = try_to_join(boot, joining);
        if (status != TUTTI_OK || joining->is_attached ||
            (status = pause_after_round(boot, joining, &pause)) != TUTTI_OK)
            return explain_timeout(boot, joining, status);
        if (joining->root_error && (status = root_refresh(boot, joining->root)) != TUTTI_OK)
            return status;
    }
}

/* No listener yet, only its key: the end of the rendezvous then drops the connects that use it. */
static void begin(bootstrap_t *boot, joining_t *joining)
{
    joining->answer.fd = -1;
    handshake_listen(&boot->context->overlay->handshaker, LISTENER_ROOT, -1, joining->key);
}

void joining_withdraw(bootstrap_t *boot, joining_t *joining, tutti_status_t status)
{
    char error[ERROR_BYTES];
    text_format(error, sizeof(error), "%s", error_last());
    hello_t hello = hello_of(boot, PURPOSE_JOIN, 0);
    hello.status = status;
    text_format(hello.body, sizeof(hello.body), "%s", error);
    begin(boot, joining);
    bootstrap_close_listeners(boot);
    double deadline = boot->deadline;
    boot->deadline = min_double(deadline, clock_seconds() + WITHDRAWAL_SECONDS);
    for (double pause = FIRST_PAUSE_SECONDS;;)
        if (ask_at_root(boot, joining, hello, false) != TUTTI_OK || !joining->answer.error ||
            (joining->answer.error == ENETUNREACH && !root_is_in_doubt(boot, joining->root)) ||
            pause_after_round(boot, joining, &pause) != TUTTI_OK ||
            root_refresh(boot, joining->root) != TUTTI_OK)
            break;
    socket_close(&joining->answer.fd);
    boot->deadline = deadline;
    error_write("%s", error);
}

tutti_status_t joining_run(bootstrap_t *boot, joining_t *joining)
{
    root_t *root = joining->root;
    begin(boot, joining);
    tutti_status_t status = root->info ? TUTTI_OK : root_listen_for_links(boot, root);
    if (status == TUTTI_OK)
        status = repeat_join(boot, joining);
    else
        joining_withdraw(boot, joining, status);
    socket_close(&joining->answer.fd);
    return status;
}
