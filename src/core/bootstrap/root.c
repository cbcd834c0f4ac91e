#include "core/bootstrap/root.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "utils/text.h"

/* Between look-ups of the root's name, and until a rank warns that it does not resolve. */
#define LOOKUP_SECONDS 0.25
#define LOOKUP_WARNING_SECONDS 10.0

/* ---- Finding it ---- */

/* Returns 0, or getaddrinfo's error and then changes nothing. */
static int look_up(root_t *root)
{
    ip_t found[ROOT_ADDRESSES];
    unsigned scope;
    int count = socket_resolve(root->host, AI_NUMERICHOST, found, ROOT_ADDRESSES, &scope);
    bool is_numeric = count > 0;
    if (!is_numeric)
        count = socket_resolve(root->host, 0, found, ROOT_ADDRESSES, &scope);
    root->next_lookup = is_numeric ? INFINITY : clock_seconds() + LOOKUP_SECONDS;
    if (count <= 0)
        return count ? count : EAI_NONAME;
    memcpy(root->addresses, found, (size_t)count * sizeof(*found));
    root->address_count = count;
    root->address %= count;
    root->scope = scope ? scope : root->scope;
    root->is_loopback_alias =
        !is_numeric && ip_is_loopback(&found[0]) && strcasecmp(root->host, "localhost") != 0;
    return 0;
}

/* A name may appear only once its host is up, as a Kubernetes pod's does. */
static tutti_status_t await_name(bootstrap_t *boot, root_t *root, const value_t *setting)
{
    double warn_at = clock_seconds() + LOOKUP_WARNING_SECONDS;
    for (int error; (error = look_up(root)) != 0;) {
        bool may_appear =
            !strpbrk(root->host, ":% /") && root->host[strspn(root->host, "0123456789.")];
        char text[HANDSHAKE_BODY_BYTES];
        text_format(text, sizeof(text), "TUTTI_ROOT=%.200s (from %s): cannot resolve the host: %s",
                    setting->text, setting->origin, gai_strerror(error));
        if (!may_appear)
            return error_set(TUTTI_ERR_CONFIG, "%s", text);
        if (clock_seconds() >= warn_at) {
            log_line(&boot->context->settings.logger, TUTTI_LOG_WARN, "%s; still trying", text);
            warn_at = INFINITY;
        }
        while (clock_seconds() < root->next_lookup)
            if (bootstrap_wait(boot, root->next_lookup) != TUTTI_OK)
                return error_set(TUTTI_ERR_CONFIG, "%s; %s", text, error_last());
        if (clock_seconds() >= boot->deadline)
            return error_set(TUTTI_ERR_CONFIG, "%s", text);
    }
    return TUTTI_OK;
}

/* A link-local address without a scope is on the only interface that has one of its own. */
static tutti_status_t find_scope(const bootstrap_t *boot, root_t *root, const value_t *setting)
{
    interfaces_t *interfaces = &boot->context->overlay->interfaces;
    if (!IN6_IS_ADDR_LINKLOCAL(&root->addresses[0]))
        return TUTTI_OK;
    const own_address_t *owner = interfaces_owner(interfaces, &root->addresses[0]);
    unsigned scope = root->scope || !owner ? root->scope : owner->index;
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
                         setting->text, setting->origin);
    interfaces->scope = root->scope = scope;
    return TUTTI_OK;
}

/* With a store, rank 0 has port 0 there until it listens. */
tutti_status_t root_resolve(bootstrap_t *boot, root_t *root)
{
    const value_t *setting = &boot->context->settings.values[SETTING_ROOT];
    root->text = setting->text;
    char *host = root->host;
    const char *colon = strrchr(setting->text, ':');
    int length = colon ? (int)(colon - setting->text) : 0;
    int brackets = length > 2 && setting->text[0] == '[' && colon[-1] == ']';
    text_format(host, sizeof(root->host), "%.*s", length - 2 * brackets, setting->text + brackets);
    if (!*host || (!brackets && strchr(host, ':')) ||
        !text_to_int(colon + 1, boot->launcher.store ? 0 : 1, 65535, &root->port))
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_ROOT=%.200s (from %s): expected host:port or [IPv6]:port, with a "
                         "port from 1 to 65535",
                         setting->text, setting->origin);
    tutti_status_t status = await_name(boot, root, setting);
    return status == TUTTI_OK ? find_scope(boot, root, setting) : status;
}

static bool may_be_stale(const bootstrap_t *boot)
{
    return boot->launcher.store && boot->launcher.store->may_be_stale;
}

tutti_status_t root_refresh(bootstrap_t *boot, root_t *root)
{
    if (!may_be_stale(boot)) {
        if (clock_seconds() >= root->next_lookup)
            look_up(root);
        return TUTTI_OK;
    }
    tutti_status_t status =
        launcher_fetch(&boot->launcher, &boot->context->settings, boot->deadline);
    return status == TUTTI_OK ? root_resolve(boot, root) : status;
}

bool root_is_in_doubt(const bootstrap_t *boot, const root_t *root)
{
    return root->address_count > 1 || may_be_stale(boot);
}

rank_name_t root_name(const root_t *root)
{
    rank_name_t name = {"rank 0"};
    if (!root->info)
        text_append(name.text, sizeof(name.text), " at %s", root->text);
    else if (root->info->address_count > 0)
        text_append(name.text, sizeof(name.text), " at %s, port %d",
                    ip_name(&root->info->addresses[0]).text, root->info->port);
    return name;
}

/* ---- Listening ---- */

/* Returns a descriptor, or -1 with errno set. */
static int listen_at_root(root_t *root, port_range_t ports)
{
    if (root->is_loopback_alias)
        return socket_listen_within(NULL, 0, ports);
    for (int i = 0; i < root->address_count; i++) {
        root->address = i;
        int fd = socket_listen_within(&root->addresses[i], root->scope, ports);
        if (fd >= 0 || errno == EADDRINUSE)
            return fd;
    }
    return -1;
}

tutti_status_t root_listen(bootstrap_t *boot, root_t *root, const hmac_t *key)
{
    context_t *context = boot->context;
    port_range_t given = {.first = root->port, .last = root->port};
    port_range_t ports = root->port ? given : setting_ports(&context->settings);
    int fd = listen_at_root(root, ports);
    if (fd < 0 && errno == EADDRINUSE && ports.first && !root->port)
        return process_info_out_of_ports(&context->settings);
    if (fd < 0)
        return error_system(errno, "rank 0 cannot listen at TUTTI_ROOT=%s", root->text);
    handshake_listen(&context->overlay->handshaker, LISTENER_ROOT, fd, key);
    if (!boot->launcher.store)
        return TUTTI_OK;
    tutti_status_t status = launcher_announce(&boot->launcher, &context->settings,
                                              socket_address(fd, &(ip_t){0}), boot->deadline);
    root->text = setting_text(&context->settings, SETTING_ROOT);
    return status;
}

tutti_status_t root_listen_for_links(bootstrap_t *boot, root_t *root)
{
    context_t *context = boot->context;
    ip_t own = root->addresses[root->address];
    while (context->job.rank > 0 &&
           !socket_route(&root->addresses[root->address], root->scope, &own))
        if (++root->address == root->address_count)
            return error_system(errno, "rank 0's address is unreachable, TUTTI_ROOT=%s",
                                root->text);
    bool loopback = ip_is_loopback(&own);
    if (loopback && !root->is_loopback_alias)
        return TUTTI_OK;
    if (context->job.rank == 0 && !*setting_text(&context->settings, SETTING_JOB_KEY))
        log_line(&context->settings.logger, TUTTI_LOG_WARN,
                 "listening beyond loopback with no TUTTI_JOB_KEY: anyone who can reach %s can "
                 "join this job",
                 root->text);
    return process_info_listen(&context->overlay->own, &context->overlay->interfaces,
                               &context->settings,
                               loopback || IN6_IS_ADDR_UNSPECIFIED(&own) ? NULL : &own, root->port,
                               &boot->listeners[LISTENER_NETWORK]);
}
