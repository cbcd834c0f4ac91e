#include "core/bootstrap/rendezvous.h"

#include <errno.h>
#include <math.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "utils/text.h"

_Static_assert(sizeof(process_info_t) <= HANDSHAKE_BODY_BYTES, "a process info fits a hello");

enum { ROOT_ADDRESSES = 4 };

/* How long the ranks may take to tell each other of a failure. */
#define REPORT_SECONDS 2.0
/* How long a JOIN waits at one address when another may be the right one. */
#define ADDRESS_SECONDS 5.0
/* The pause between JOINs grows by that factor, from the first to the longest. */
#define FIRST_PAUSE_SECONDS 0.001
#define LONGEST_PAUSE_SECONDS 0.25
#define PAUSE_GROWTH 1.3
/* Between a rank's STILL_THEREs. The second term keeps rank 0 under 1,000 of them a second. */
#define PROBE_SECONDS 0.5
#define PROBE_SECONDS_PER_RANK 0.001
/* Between look-ups of the root's name, and until a rank warns that it does not resolve. */
#define LOOKUP_SECONDS 0.25
#define LOOKUP_WARNING_SECONDS 10.0

typedef struct rendezvous {
    const char *root;
    char host[NI_MAXHOST];
    double next_lookup;
    unsigned scope; /* of a link-local address */
    ip_t addresses[ROOT_ADDRESSES];
    int address_count, port;
    int address;            /* the one in use, or being tried */
    bool is_loopback_alias; /* the name resolves to loopback here, and may not elsewhere */

    /* On rank 0. */
    process_info_t *infos;
    bool *missing;
    int missing_count;
    ip_t reached_at; /* by another host, or zeros */

    /* On the others. */
    int error; /* of the last JOIN */
    bool joined, gave_up;
    double next_connect;
} rendezvous_t;

/* Returns 0, or getaddrinfo's error and then changes nothing. */
static int look_up(rendezvous_t *rendezvous)
{
    ip_t found[ROOT_ADDRESSES];
    unsigned scope;
    int count = socket_resolve(rendezvous->host, AI_NUMERICHOST, found, ROOT_ADDRESSES, &scope);
    bool is_numeric = count > 0;
    if (!is_numeric)
        count = socket_resolve(rendezvous->host, 0, found, ROOT_ADDRESSES, &scope);
    rendezvous->next_lookup = is_numeric ? INFINITY : clock_seconds() + LOOKUP_SECONDS;
    if (count <= 0)
        return count ? count : EAI_NONAME;
    memcpy(rendezvous->addresses, found, (size_t)count * sizeof(*found));
    rendezvous->address_count = count;
    rendezvous->address %= count;
    rendezvous->scope = scope ? scope : rendezvous->scope;
    rendezvous->is_loopback_alias =
        !is_numeric && ip_is_loopback(&found[0]) && strcasecmp(rendezvous->host, "localhost") != 0;
    return 0;
}

/* A name may appear only once its host is up, as a Kubernetes pod's does. */
static tutti_status_t await_name(bootstrap_t *boot, const value_t *root)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    double warn_at = clock_seconds() + LOOKUP_WARNING_SECONDS;
    for (int error; (error = look_up(rendezvous)) != 0;) {
        bool may_appear = !strpbrk(rendezvous->host, ":% /") &&
                          rendezvous->host[strspn(rendezvous->host, "0123456789.")];
        char text[HANDSHAKE_BODY_BYTES];
        text_format(text, sizeof(text), "TUTTI_ROOT=%.200s (from %s): cannot resolve the host: %s",
                    root->text, root->origin, gai_strerror(error));
        if (!may_appear)
            return error_set(TUTTI_ERR_CONFIG, "%s", text);
        if (clock_seconds() >= warn_at) {
            log_line(&boot->context->settings.logger, TUTTI_LOG_WARN, "%s; still trying", text);
            warn_at = INFINITY;
        }
        while (clock_seconds() < rendezvous->next_lookup)
            if (bootstrap_wait(boot, rendezvous->next_lookup) != TUTTI_OK)
                return error_set(TUTTI_ERR_CONFIG, "%s; %s", text, tutti_last_error());
        if (clock_seconds() >= boot->deadline)
            return error_set(TUTTI_ERR_CONFIG, "%s", text);
    }
    return TUTTI_OK;
}

/* A link-local address without a scope is on the only interface that has one of its own. */
static tutti_status_t find_scope(const bootstrap_t *boot, const value_t *root)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    interfaces_t *interfaces = &boot->context->overlay->interfaces;
    if (!IN6_IS_ADDR_LINKLOCAL(&rendezvous->addresses[0]))
        return TUTTI_OK;
    const own_address_t *owner = interfaces_owner(interfaces, &rendezvous->addresses[0]);
    unsigned scope = rendezvous->scope || !owner ? rendezvous->scope : owner->index;
    bool is_known = scope != 0;
    bool is_ambiguous = false;
    for (int i = 0; !is_known && i < interfaces->count; i++)
        if (IN6_IS_ADDR_LINKLOCAL(&interfaces->list[i].ip)) {
            is_ambiguous |= scope && scope != interfaces->list[i].index;
            scope = interfaces->list[i].index;
        }
    if (!scope || is_ambiguous)
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_ROOT=%.200s (from %s): a link-local address needs this host's "
                         "interface, as in [fe80::1%%eth0]:7700",
                         root->text, root->origin);
    interfaces->scope = rendezvous->scope = scope;
    return TUTTI_OK;
}

/* Reads TUTTI_ROOT. With a store, rank 0 has port 0 there until it listens. */
static tutti_status_t resolve(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    const value_t *root = &boot->context->settings.values[SETTING_ROOT];
    rendezvous->root = root->text;
    char *host = rendezvous->host;
    const char *colon = strrchr(root->text, ':');
    int length = colon ? (int)(colon - root->text) : 0;
    int brackets = length > 2 && root->text[0] == '[' && colon[-1] == ']';
    text_format(host, sizeof(rendezvous->host), "%.*s", length - 2 * brackets,
                root->text + brackets);
    if (!*host || (!brackets && strchr(host, ':')) ||
        !text_to_int(colon + 1, boot->launcher.store ? 0 : 1, 65535, &rendezvous->port))
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_ROOT=%.200s (from %s): expected host:port or [IPv6]:port, with a "
                         "port from 1 to 65535",
                         root->text, root->origin);
    tutti_status_t status = await_name(boot, root);
    return status == TUTTI_OK ? find_scope(boot, root) : status;
}

/* `own` is this host's address on the way to the root. */
static tutti_status_t listen_for_links(bootstrap_t *boot, const ip_t *own)
{
    bool loopback = ip_is_loopback(own);
    if (loopback && !boot->rendezvous->is_loopback_alias)
        return TUTTI_OK;
    overlay_t *overlay = boot->context->overlay;
    if (boot->context->job.rank == 0 && !*setting_text(&boot->context->settings, SETTING_JOB_KEY))
        log_line(&boot->context->settings.logger, TUTTI_LOG_WARN,
                 "listening beyond loopback with no TUTTI_JOB_KEY: anyone who can reach %s can "
                 "join this job",
                 boot->rendezvous->root);
    return process_info_listen(&overlay->own, &overlay->interfaces, &boot->context->settings,
                               loopback || IN6_IS_ADDR_UNSPECIFIED(own) ? NULL : own,
                               boot->rendezvous->port, &boot->listeners[LISTENER_NETWORK]);
}

/* ---- Rank 0 ---- */

static void note_missing(bootstrap_t *boot)
{
    const rendezvous_t *rendezvous = boot->rendezvous;
    char text[HANDSHAKE_BODY_BYTES] = "";
    text_append_ranks(text, sizeof(text), rendezvous->missing, boot->context->job.size);
    text_append(text, sizeof(text), " of %d never joined at %s within the timeout (TUTTI_TIMEOUT)",
                boot->context->job.size, rendezvous->root);
    if (boot->context->overlay->handshaker.wrong_keys)
        text_append(text, sizeof(text),
                    "; %d connections were turned away for a wrong TUTTI_JOB_KEY",
                    boot->context->overlay->handshaker.wrong_keys);
    bootstrap_note_failure(boot, TUTTI_ERR_TIMEOUT, "%s", text);
}

static void handle_join(bootstrap_t *boot, const hello_t *hello)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    int size = boot->context->job.size;
    int rank = hello->from;
    process_info_t info;
    memcpy(&info, hello->body, sizeof(info));
    if (hello->status != TUTTI_OK) {
        bootstrap_note_failure(boot, hello->status, "rank %d failed: %.*s", rank,
                               HANDSHAKE_BODY_BYTES - 1, hello->body);
    } else if (hello->size != size || rank < 0 || rank >= size) {
        bootstrap_note_failure(boot, TUTTI_ERR_CONFIG,
                               "TUTTI_SIZE is %d on rank 0 but %d on rank %d (host %.63s, pid %d)",
                               size, hello->size, rank, info.host_name, info.pid);
    } else if (!rendezvous->missing[rank] && rendezvous->infos[rank].name != info.name) {
        bootstrap_note_failure(
            boot, TUTTI_ERR_CONFIG,
            "duplicate rank %d: both pid %d on host %.63s and pid %d on host %.63s claim it", rank,
            rendezvous->infos[rank].pid, rendezvous->infos[rank].host_name, info.pid,
            info.host_name);
    } else if (!boot->failure) {
        rendezvous->infos[rank] = info;
        rendezvous->missing_count -= rendezvous->missing[rank];
        rendezvous->missing[rank] = false;
    }
}

void rendezvous_on_hello(bootstrap_t *boot, const hello_t *hello, reply_t *reply)
{
    ASSERT(boot->context->job.rank == 0);
    if (hello->purpose == PURPOSE_FAILED && boot->rendezvous->missing_count > 0)
        note_missing(boot);
    if (hello->purpose == PURPOSE_JOIN)
        handle_join(boot, hello);
    if (boot->failure) {
        reply->status = boot->failure;
        memcpy(reply->body, boot->failure_text, sizeof(reply->body));
    } else if (hello->purpose == PURPOSE_JOIN) {
        memcpy(reply->body, &boot->nonce, sizeof(boot->nonce));
    }
}

void rendezvous_on_accept(bootstrap_t *boot, int fd)
{
    ip_t own;
    if (boot->rendezvous && socket_address(fd, &own) && !ip_is_loopback(&own))
        boot->rendezvous->reached_at = own;
}

/* Ranks that know this machine's name only as loopback had to guess its address. */
static void correct_guesses(const bootstrap_t *boot)
{
    const rendezvous_t *rendezvous = boot->rendezvous;
    if (IN6_IS_ADDR_UNSPECIFIED(&rendezvous->reached_at))
        return;
    for (int rank = 0; rank < boot->context->job.size; rank++) {
        process_info_t *info = &rendezvous->infos[rank];
        if (info->machine == rendezvous->infos[0].machine && info->address_count > 1 &&
            !info->has_named_interfaces) {
            info->addresses[0] = rendezvous->reached_at;
            info->address_count = 1;
        }
    }
}

static void report_failure(bootstrap_t *boot)
{
    overlay_t *overlay = boot->context->overlay;
    const rendezvous_t *rendezvous = boot->rendezvous;
    hello_t hello = {.purpose = PURPOSE_FAILED, .to = 1, .status = boot->failure};
    memcpy(hello.body, boot->failure_text, sizeof(hello.body));
    double deadline = clock_seconds() + REPORT_SECONDS;
    while (clock_seconds() < deadline) {
        while (hello.to < boot->context->job.size &&
               (rendezvous->missing[hello.to] ||
                overlay_open(overlay, &rendezvous->infos[hello.to], &hello)))
            hello.to++;
        /* Ranks that are just starting should learn of a duplicate rank or wrong size too. */
        bool more_may_come = boot->failure == TUTTI_ERR_CONFIG && rendezvous->missing_count > 0;
        if (!more_may_come && !handshake_is_connecting(&overlay->handshaker, PURPOSE_FAILED, -1))
            return;
        overlay_poll(overlay, NULL, 0, deadline, NULL);
    }
}

/* Returns a descriptor, or -1 with errno set. */
static int listen_at_root(rendezvous_t *rendezvous, port_range_t ports)
{
    if (rendezvous->is_loopback_alias)
        return socket_listen_within(NULL, 0, ports);
    for (int i = 0; i < rendezvous->address_count; i++) {
        rendezvous->address = i;
        int fd = socket_listen_within(&rendezvous->addresses[i], rendezvous->scope, ports);
        if (fd >= 0 || errno == EADDRINUSE)
            return fd;
    }
    return -1;
}

static tutti_status_t listen_as_root(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    context_t *context = boot->context;
    port_range_t given = {.first = rendezvous->port, .last = rendezvous->port};
    port_range_t ports = rendezvous->port ? given : setting_ports(&context->settings);
    int fd = listen_at_root(rendezvous, ports);
    if (fd < 0 && errno == EADDRINUSE && ports.first && !rendezvous->port)
        return process_info_out_of_ports(&context->settings);
    if (fd < 0)
        return error_system(errno, "rank 0 cannot listen at TUTTI_ROOT=%s", rendezvous->root);
    handshake_listen(&context->overlay->handshaker, LISTENER_ROOT, fd, &boot->root_key);
    if (boot->launcher.store) {
        tutti_status_t status = launcher_announce(&boot->launcher, &context->settings,
                                                  socket_address(fd, &(ip_t){0}), boot->deadline);
        rendezvous->root = setting_text(&context->settings, SETTING_ROOT);
        if (status != TUTTI_OK)
            return status;
    }
    tutti_status_t status = listen_for_links(boot, &rendezvous->addresses[rendezvous->address]);
    if (status != TUTTI_ERR_CONFIG)
        return status;
    bootstrap_note_failure(boot, status, "%s", tutti_last_error()); /* for those that join */
    return TUTTI_OK;
}

static tutti_status_t gather_infos(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    int size = boot->context->job.size;
    rendezvous->missing = calloc((size_t)size, sizeof(bool));
    if (!rendezvous->missing)
        return error_no_memory();
    tutti_status_t status = size > 1 ? listen_as_root(boot) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    rendezvous->infos[0] = boot->context->overlay->own;
    rendezvous->missing_count = size - 1;
    memset(rendezvous->missing + 1, true, (size_t)size - 1);
    bootstrap_start_accepting(boot);
    while (status == TUTTI_OK && rendezvous->missing_count > 0)
        status = bootstrap_wait(boot, boot->deadline);
    if (status == TUTTI_OK) {
        correct_guesses(boot);
        return TUTTI_OK;
    }
    note_missing(boot);
    report_failure(boot);
    return error_set(boot->failure, "%s", boot->failure_text);
}

/* ---- The other ranks ---- */

static bool root_may_be_stale(const bootstrap_t *boot)
{
    return boot->launcher.store && boot->launcher.store->may_be_stale;
}

static void connect_to_root(bootstrap_t *boot, hello_t *hello)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    endpoint_t endpoint = endpoint_from_ip(&rendezvous->addresses[rendezvous->address],
                                           rendezvous->scope, rendezvous->port);
    hello->from = boot->context->job.rank;
    hello->size = boot->context->job.size;
    bool has_choice =
        !rendezvous->joined && (rendezvous->address_count > 1 || root_may_be_stale(boot));
    handshake_connect(&boot->context->overlay->handshaker, &endpoint, &boot->root_key, hello, 0,
                      has_choice ? clock_seconds() + ADDRESS_SECONDS : boot->deadline);
}

void rendezvous_on_connect(bootstrap_t *boot, const hello_t *hello, int error, const reply_t *reply)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    if (boot->context->job.rank == 0 || peers_count(boot->context) > 0)
        return;
    if (reply && reply->status != TUTTI_OK) {
        bootstrap_note_failure(boot, reply->status, "rank 0 at %s: %s", rendezvous->root,
                               reply->body);
    } else if (hello->purpose != PURPOSE_JOIN) {
        if (error == ECONNREFUSED)
            bootstrap_note_failure(boot, TUTTI_ERR_PEER_LOST,
                                   "rank 0 at %s was lost during start-up", rendezvous->root);
    } else if (reply) {
        rendezvous->joined = true;
        memcpy(&boot->nonce, reply->body, sizeof(boot->nonce));
        bootstrap_start_accepting(boot);
    } else {
        rendezvous->error = error;
        rendezvous->address = (rendezvous->address + 1) % rendezvous->address_count;
    }
}

/* A name may also have moved to another host since an earlier job. */
static tutti_status_t refresh_root(bootstrap_t *boot)
{
    if (!root_may_be_stale(boot)) {
        if (clock_seconds() >= boot->rendezvous->next_lookup)
            look_up(boot->rendezvous);
        return TUTTI_OK;
    }
    tutti_status_t status =
        launcher_fetch(&boot->launcher, &boot->context->settings, boot->deadline);
    return status == TUTTI_OK ? resolve(boot) : status;
}

/* Rank 0 may start after this rank, and may then post another address than the one in the store. */
static tutti_status_t repeat_join(bootstrap_t *boot, hello_t *hello)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    const handshaker_t *handshaker = &boot->context->overlay->handshaker;
    double pause = FIRST_PAUSE_SECONDS;
    while (!rendezvous->joined) {
        bool is_connecting = handshake_is_connecting(handshaker, PURPOSE_JOIN, -1);
        double now = clock_seconds();
        if (!is_connecting && !boot->failure && now >= rendezvous->next_connect &&
            now < boot->deadline) {
            tutti_status_t status = rendezvous->error ? refresh_root(boot) : TUTTI_OK;
            if (status != TUTTI_OK)
                return status;
            connect_to_root(boot, hello);
            pause = min_double(pause * PAUSE_GROWTH, LONGEST_PAUSE_SECONDS);
            rendezvous->next_connect = clock_seconds() + pause;
        }
        tutti_status_t status =
            bootstrap_wait(boot, is_connecting ? boot->deadline : rendezvous->next_connect);
        if (status == TUTTI_ERR_TIMEOUT && !boot->failure)
            error_write_system(rendezvous->error ? rendezvous->error : ETIMEDOUT,
                               "%s: rank 0 is unreachable at TUTTI_ROOT=%s", tutti_last_error(),
                               rendezvous->root);
        if (status != TUTTI_OK)
            return status;
    }
    rendezvous->next_connect = clock_seconds() + PROBE_SECONDS;
    return TUTTI_OK;
}

/* Keeps the last error. The others would otherwise wait for this rank until their time is up. */
static void tell_root(bootstrap_t *boot, tutti_status_t status)
{
    hello_t hello = {.purpose = PURPOSE_JOIN, .status = status};
    text_format(hello.body, sizeof(hello.body), "%s", tutti_last_error());
    boot->deadline = min_double(boot->deadline, clock_seconds() + REPORT_SECONDS);
    repeat_join(boot, &hello);
    error_write("%s", hello.body);
}

static tutti_status_t join(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    overlay_t *overlay = boot->context->overlay;
    ip_t own;
    while (!socket_route(&rendezvous->addresses[rendezvous->address], rendezvous->scope, &own))
        if (++rendezvous->address == rendezvous->address_count)
            return error_system(errno, "rank 0's address is unreachable, TUTTI_ROOT=%s",
                                rendezvous->root);
    /* No listener, only its key: rendezvous_end then drops the connects that use the key. */
    handshake_listen(&overlay->handshaker, LISTENER_ROOT, -1, &boot->root_key);
    tutti_status_t status = listen_for_links(boot, &own);
    if (status == TUTTI_ERR_CONFIG)
        tell_root(boot, status);
    if (status != TUTTI_OK)
        return status;
    hello_t hello = {.purpose = PURPOSE_JOIN};
    memcpy(hello.body, &overlay->own, sizeof(overlay->own));
    return repeat_join(boot, &hello);
}

tutti_status_t rendezvous_wait(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    double now = clock_seconds();
    if (now >= boot->deadline && !rendezvous->gave_up) {
        /* Only rank 0 knows who is missing. */
        hello_t hello = {.purpose = PURPOSE_FAILED, .status = TUTTI_ERR_TIMEOUT};
        text_format(hello.body, sizeof(hello.body),
                    "start-up timed out on rank %d, which never got the addresses of the others",
                    boot->context->job.rank);
        rendezvous->gave_up = true;
        boot->deadline += REPORT_SECONDS;
        connect_to_root(boot, &hello);
    } else if (now >= rendezvous->next_connect) {
        rendezvous->next_connect =
            now + PROBE_SECONDS + boot->context->job.size * PROBE_SECONDS_PER_RANK;
        if (!handshake_is_connecting(&boot->context->overlay->handshaker, PURPOSE_STILL_THERE, -1))
            connect_to_root(boot, &(hello_t){.purpose = PURPOSE_STILL_THERE});
    }
    return bootstrap_wait(boot, rendezvous->next_connect);
}

tutti_status_t rendezvous_run(bootstrap_t *boot, process_info_t *infos)
{
    rendezvous_t *rendezvous = boot->rendezvous = calloc(1, sizeof(*rendezvous));
    if (!rendezvous)
        return error_no_memory();
    rendezvous->infos = infos;
    tutti_status_t status = boot->context->job.size > 1 ? resolve(boot) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    return boot->context->job.rank == 0 ? gather_infos(boot) : join(boot);
}

void rendezvous_end(bootstrap_t *boot)
{
    rendezvous_t *rendezvous = boot->rendezvous;
    if (!rendezvous)
        return;
    handshake_listen(&boot->context->overlay->handshaker, LISTENER_ROOT, -1, NULL);
    free(rendezvous->missing);
    free(rendezvous);
    boot->rendezvous = NULL;
}
