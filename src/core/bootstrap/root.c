#include "core/bootstrap/root.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "utils/text.h"

/* Between look-ups of the root's name, and until a rank warns that it does not resolve. */
#define LOOKUP_SECONDS 0.25
#define LOOKUP_WARNING_SECONDS 10.0

enum { ADDRESSES_OF_NAME = 4 };

/* ---- Finding it ---- */

static int address_count(const root_t *root)
{
    return (int)(root->addresses.bytes / sizeof(ip_t));
}

static const ip_t *address_at(const root_t *root, int index)
{
    return (const ip_t *)root->addresses.data + index;
}

static void add_address(root_t *root, const ip_t *ip)
{
    for (int i = 0; i < address_count(root); i++)
        if (ip_equal(address_at(root, i), ip))
            return;
    buffer_add(&root->addresses, ip, sizeof(*ip));
}

/* Returns 0, or getaddrinfo's error and then changes nothing. */
static int look_up(root_t *root)
{
    ip_t found[ADDRESSES_OF_NAME];
    unsigned scope;
    int count = socket_resolve(root->host, AI_NUMERICHOST, found, ADDRESSES_OF_NAME, &scope);
    bool is_numeric = count > 0;
    if (!is_numeric)
        count = socket_resolve(root->host, 0, found, ADDRESSES_OF_NAME, &scope);
    root->next_lookup = is_numeric ? INFINITY : clock_seconds() + LOOKUP_SECONDS;
    if (count <= 0)
        return count ? count : EAI_NONAME;
    if (!buffer_reserve(&root->addresses, sizeof(found)))
        return EAI_MEMORY;
    root->addresses.bytes = 0;
    buffer_add(&root->addresses, found, (size_t)count * sizeof(*found));
    root->address %= count;
    root->scope = scope ? scope : root->scope;
    root->is_loopback_alias =
        !is_numeric && ip_is_loopback(&found[0]) && !text_equals_any_case(root->host, "localhost");
    return 0;
}

/* Rank 0's name comes first, unless it means loopback here. */
static void add_posted_addresses(const bootstrap_t *boot, root_t *root)
{
    const interfaces_t *interfaces = &boot->context->overlay->interfaces;
    if (look_up(root) == 0 && ip_is_loopback(address_at(root, 0)))
        root->addresses.bytes = 0;
    for (remoteness_t wanted = REMOTE_NEIGHBOUR; wanted <= REMOTE_OWN; wanted++) {
        const char *list = boot->launcher.addresses;
        ip_t ip;
        for (char name[INET6_ADDRSTRLEN]; text_next_name(&list, name, sizeof(name));)
            if (socket_resolve(name, AI_NUMERICHOST, &ip, 1, &(unsigned){0}) == 1 &&
                interfaces_remoteness(interfaces, &ip) == wanted)
                add_address(root, &ip);
    }
}

/* Returns whether the launcher knows better than TUTTI_ROOT's name. */
static bool ask_launcher(const bootstrap_t *boot, root_t *root)
{
    const launcher_t *launcher = &boot->launcher;
    bool is_settled = true;
    if (launcher->is_host_uncertain && boot->context->job.rank == 0)
        add_address(root, &in6addr_any);
    else if (*launcher->addresses)
        add_posted_addresses(boot, root);
    else if (launcher->is_host_uncertain && !launcher->store)
        is_settled = slurm_find_root(&root->addresses);
    if (address_count(root) == 0)
        return false;
    root->next_lookup = is_settled ? INFINITY : clock_seconds() + LOOKUP_SECONDS;
    root->is_loopback_alias = ip_is_loopback(address_at(root, 0));
    return true;
}

static tutti_status_t check_notice(bootstrap_t *boot)
{
    launcher_t *launcher = &boot->launcher;
    if (!launcher_may_be_stale(launcher) || boot->context->job.rank == 0)
        return TUTTI_OK;
    int count = launcher->notice_count;
    tutti_status_t status = launcher_fetch(launcher, &boot->context->settings, boot->deadline);
    if (status == TUTTI_OK && launcher->notice_count != count)
        return error_set(TUTTI_ERR_ABORTED, "another rank 0 has posted its address");
    return status;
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
        tutti_status_t status = check_notice(boot);
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* A link-local address without a scope is on the only interface that has one of its own. */
static tutti_status_t find_scope(const bootstrap_t *boot, root_t *root, const value_t *setting)
{
    interfaces_t *interfaces = &boot->context->overlay->interfaces;
    if (!IN6_IS_ADDR_LINKLOCAL(address_at(root, 0)))
        return TUTTI_OK;
    const own_address_t *owner = interfaces_owner(interfaces, address_at(root, 0));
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
    tutti_status_t status = ask_launcher(boot, root) ? TUTTI_OK : await_name(boot, root, setting);
    return status == TUTTI_OK ? find_scope(boot, root, setting) : status;
}

void root_free(root_t *root)
{
    buffer_free(&root->addresses);
}

endpoint_t root_endpoint(const root_t *root)
{
    return endpoint_from_ip(address_at(root, root->address), root->scope, root->port);
}

static void take_port(const bootstrap_t *boot, root_t *root, int spare)
{
    root->spare = spare;
    root->port = launcher_port(&boot->launcher, &boot->context->settings, spare);
}

void root_try_next(const bootstrap_t *boot, root_t *root)
{
    root->address = (root->address + 1) % address_count(root);
    if (root->address == 0 && boot->launcher.spare_ports)
        take_port(boot, root, (root->spare + 1) % (boot->launcher.spare_ports + 1));
}

bool root_has_tried_all(const root_t *root)
{
    return root->address == 0 && root->spare == 0;
}

tutti_status_t root_refresh(bootstrap_t *boot, root_t *root)
{
    if (clock_seconds() >= root->next_lookup)
        look_up(root);
    return check_notice(boot);
}

bool root_is_in_doubt(const bootstrap_t *boot, const root_t *root)
{
    return address_count(root) > 1 || boot->launcher.spare_ports ||
           launcher_may_be_stale(&boot->launcher);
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

static bool is_everywhere(const root_t *root)
{
    return root->is_foreign || IN6_IS_ADDR_UNSPECIFIED(address_at(root, root->address));
}

/* Returns a descriptor, or -1 with errno set. */
static int listen_at_root(root_t *root, port_range_t ports)
{
    if (root->is_loopback_alias || is_everywhere(root))
        return socket_listen_within(NULL, 0, ports);
    for (int i = 0; i < address_count(root); i++) {
        root->address = i;
        int fd = socket_listen_within(address_at(root, i), root->scope, ports);
        if (fd >= 0 || errno == EADDRINUSE)
            return fd;
    }
    root->is_foreign = errno == EADDRNOTAVAIL && !ip_is_loopback(address_at(root, root->address));
    return root->is_foreign ? socket_listen_within(NULL, 0, ports) : -1;
}

/* Nothing forwards a port that rank 0 has picked itself, so a foreign address is of no use. */
static void list_own_addresses(bootstrap_t *boot, const root_t *root)
{
    launcher_t *launcher = &boot->launcher;
    interfaces_t *interfaces = &boot->context->overlay->interfaces;
    if (interfaces->count > 0)
        interfaces_sort(interfaces);
    for (int i = 0, listed = 0; i < interfaces->count && listed < NOTICE_ADDRESSES; i++) {
        const own_address_t *own = &interfaces->list[i];
        if (!address_is_global(own) || !own->is_running)
            continue;
        if (root->is_foreign && listed == 0)
            text_format(launcher->host, sizeof(launcher->host), "%s", ip_name(&own->ip).text);
        text_append(launcher->addresses, sizeof(launcher->addresses), "%s%s", listed++ ? "," : "",
                    ip_name(&own->ip).text);
    }
}

static tutti_status_t announce(bootstrap_t *boot, root_t *root, int fd)
{
    settings_t *settings = &boot->context->settings;
    int port = socket_address(fd, &(ip_t){0});
    if (!port)
        return error_system(errno, "rank 0 cannot find out its port");
    if (is_everywhere(root))
        list_own_addresses(boot, root);
    tutti_status_t status = launcher_announce(&boot->launcher, settings, port, boot->deadline);
    root->text = setting_text(settings, SETTING_ROOT);
    return status;
}

tutti_status_t root_listen(bootstrap_t *boot, root_t *root, const hmac_t *key)
{
    context_t *context = boot->context;
    port_range_t given = {.first = root->port, .last = root->port};
    port_range_t ports = root->port ? given : setting_ports(&context->settings);
    int fd = listen_at_root(root, ports);
    while (fd < 0 && errno == EADDRINUSE && root->spare < boot->launcher.spare_ports) {
        take_port(boot, root, root->spare + 1);
        fd = listen_at_root(root, (port_range_t){.first = root->port, .last = root->port});
    }
    if (fd < 0 && errno == EADDRINUSE && ports.first && !root->port)
        return process_info_out_of_ports(&context->settings);
    if (fd < 0)
        return error_system(errno, "rank 0 cannot listen at TUTTI_ROOT=%s%s", root->text,
                            root->spare ? ", nor at the step's spare ports" : "");
    handshake_listen(&context->overlay->handshaker, LISTENER_ROOT, fd, key);
    return boot->launcher.store ? announce(boot, root, fd) : TUTTI_OK;
}

tutti_status_t root_listen_for_links(bootstrap_t *boot, root_t *root)
{
    context_t *context = boot->context;
    ip_t own = root->is_foreign ? in6addr_any : *address_at(root, root->address);
    while (context->job.rank > 0 &&
           !socket_route(address_at(root, root->address), root->scope, &own))
        if (++root->address == address_count(root)) {
            root->address = 0;
            return error_system(errno, "rank 0's address is unreachable, TUTTI_ROOT=%s",
                                root->text);
        }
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
