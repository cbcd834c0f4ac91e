#include "core/control/process_info.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "utils/buffer.h"
#include "utils/hmac.h"
#include "utils/text.h"

/* On how many of its own interfaces a rank tries a peer's link-local address. */
enum { MAX_SCOPES = 4 };

static bool has_interface(const interfaces_t *interfaces, const char *name)
{
    for (int i = 0; i < interfaces->count; i++)
        if (strcmp(interfaces->list[i].name, name) == 0)
            return true;
    return false;
}

static tutti_status_t check_devices(process_info_t *info, const interfaces_t *interfaces,
                                    const value_t *devices)
{
    const char *rest = devices->text;
    for (char name[64]; text_next_name(&rest, name, sizeof(name));) {
        char rdma[128];
        text_format(rdma, sizeof(rdma), "/sys/class/infiniband/%.*s", (int)strcspn(name, ":"),
                    name);
        info->has_named_interfaces |= has_interface(interfaces, name);
        if (has_interface(interfaces, name) || access(rdma, F_OK) == 0)
            continue;
        char known[512] = "";
        for (int i = 0; i < interfaces->count; i++)
            text_add_name(known, sizeof(known), interfaces->list[i].name);
        return error_set(TUTTI_ERR_CONFIG,
                         "TUTTI_NET_DEVICES (from %s) names \"%s\", which is neither an RDMA "
                         "port nor an interface with an address; this host has %s",
                         devices->origin, name, known);
    }
    return TUTTI_OK;
}

static bool has_several_interfaces(const interfaces_t *interfaces, const char *named)
{
    unsigned seen = 0;
    for (const own_address_t *own = interfaces->list; own < interfaces->list + interfaces->count;
         own++) {
        if (!address_is_global(own) || !own->is_running ||
            (*named && !text_lists(named, own->name)))
            continue;
        if (seen && seen != own->index)
            return true;
        seen = own->index;
    }
    return false;
}

tutti_status_t process_info_init(process_info_t *info, interfaces_t *interfaces,
                                 const settings_t *settings)
{
    memset(info, 0, sizeof(*info));
    if (!random_bytes(&info->name, sizeof(info->name)))
        return error_system(errno, "cannot get random bytes");
    info->pid = getpid();
    own_host_name(info->host_name, sizeof(info->host_name));
    if (sched_getaffinity(0, sizeof(info->cores), &info->cores) != 0)
        memset(&info->cores, 0xff, sizeof(info->cores));
    cgroup_cpu_quotas(info->quotas);
    int error = interfaces_find(interfaces);
    if (error == ENOMEM)
        return error_no_memory();
    if (error) /* a sandbox may forbid it, and ranks of one machine need no address */
        log_line(&settings->logger, TUTTI_LOG_INFO, "cannot list the network interfaces: %s",
                 text_errno(error));
    info->has_several_interfaces =
        has_several_interfaces(interfaces, setting_text(settings, SETTING_NET_DEVICES));

    /* These only say which ranks are worth trying; bootstrap/host_probe.c decides. */
    buffer_t boot = {0};
    bool booted = buffer_read_file(&boot, "/proc/sys/kernel/random/boot_id", KIB) == 0;
    info->kernel = booted ? hash_bytes(0, boot.data, boot.bytes)
                          : hash_bytes(0, info->host_name, sizeof(info->host_name));
    buffer_free(&boot);
    struct stat network;
    bool has_namespace = stat("/proc/thread-self/ns/net", &network) == 0;
    info->machine = hash_mix(info->kernel, has_namespace ? network.st_ino : 0);
    /* Machines restored from one snapshot have the same boot id, but not the same addresses. */
    for (int i = 0; i < interfaces->count; i++)
        if (IN6_IS_ADDR_V4MAPPED(&interfaces->list[i].ip))
            info->machine = hash_bytes(info->machine, &interfaces->list[i].ip, sizeof(ip_t));
    const char *host_id = setting_text(settings, SETTING_HOST_ID);
    info->host_id = hash_bytes(geteuid(), host_id, strlen(host_id));
    return check_devices(info, interfaces, &settings->values[SETTING_NET_DEVICES]);
}

/* `named` is NULL for any interface. A link-local IPv6 address is the last resort, since the peers
 * have to guess its scope. */
static void add_addresses(process_info_t *info, const interfaces_t *interfaces, const char *named)
{
    bool has_promising = false;
    for (int i = 0; i < interfaces->count && info->address_count < PROCESS_ADDRESSES; i++) {
        const own_address_t *own = &interfaces->list[i];
        if (named ? !text_lists(named, own->name) : ip_is_loopback(&own->ip))
            continue;
        if (own->is_duplicate || (has_promising && IN6_IS_ADDR_LINKLOCAL(&own->ip)))
            continue;
        has_promising |= own->has_neighbour || own->is_default;
        info->addresses[info->address_count++] = own->ip;
    }
}

tutti_status_t process_info_out_of_ports(const settings_t *settings)
{
    const value_t *range = &settings->values[SETTING_PORT_RANGE];
    return error_set(
        TUTTI_ERR_CONFIG,
        "TUTTI_PORT_RANGE=%s (from %s) has no port left; it needs two for each rank of "
        "a host",
        range->text, range->origin);
}

tutti_status_t process_info_listen(process_info_t *info, interfaces_t *interfaces,
                                   const settings_t *settings, const ip_t *known, int reserved,
                                   int *fd)
{
    const char *named =
        info->has_named_interfaces ? setting_text(settings, SETTING_NET_DEVICES) : NULL;
    const own_address_t *owner = known ? interfaces_owner(interfaces, known) : NULL;
    bool takes_known = known && (!named || (owner && text_lists(named, owner->name)));
    if (takes_known) {
        info->addresses[info->address_count++] = *known;
    } else {
        interfaces_sort(interfaces);
        add_addresses(info, interfaces, named);
    }
    owner = info->address_count == 1 ? interfaces_owner(interfaces, &info->addresses[0]) : NULL;
    port_range_t ports = setting_ports(settings);
    ports.reserved = reserved;
    *fd = socket_listen_within(info->address_count == 1 ? &info->addresses[0] : NULL,
                               owner ? owner->index : 0, ports);
    if (*fd < 0 && errno == EADDRINUSE && ports.first)
        return process_info_out_of_ports(settings);
    if (*fd < 0)
        return error_system(errno, "cannot listen for the other ranks");
    ip_t ignored;
    info->port = (uint16_t)socket_address(*fd, &ignored);
    return TUTTI_OK;
}

endpoint_t process_info_local_endpoint(const process_info_t *info)
{
    return endpoint_from_name("tutti/control/%016" PRIx64, info->name);
}

/* Returns their number. */
static int list_scopes(const interfaces_t *interfaces, unsigned scopes[MAX_SCOPES])
{
    scopes[0] = interfaces->scope;
    int count = interfaces->scope != 0;
    for (int i = 0; !interfaces->scope && i < interfaces->count && count < MAX_SCOPES; i++)
        if (IN6_IS_ADDR_LINKLOCAL(&interfaces->list[i].ip))
            scopes[count++] = interfaces->list[i].index;
    return count;
}

bool process_info_endpoint(const process_info_t *peer, const process_info_t *own,
                           const interfaces_t *interfaces, int attempt, endpoint_t *endpoint)
{
    if ((peer->machine == own->machine || !peer->port) && attempt-- == 0) {
        *endpoint = process_info_local_endpoint(peer);
        return true;
    }
    remoteness_t last = peer->machine == own->machine ? REMOTE_OWN : REMOTE_LINK_LOCAL;
    for (remoteness_t wanted = REMOTE_NEIGHBOUR; wanted <= last && peer->port; wanted++) {
        unsigned scopes[MAX_SCOPES] = {0};
        int scope_count = wanted == REMOTE_LINK_LOCAL ? list_scopes(interfaces, scopes) : 1;
        for (int scope = 0; scope < scope_count; scope++)
            for (int i = 0; i < min_int(peer->address_count, PROCESS_ADDRESSES); i++)
                if (interfaces_remoteness(interfaces, &peer->addresses[i]) == wanted &&
                    attempt-- == 0) {
                    *endpoint = endpoint_from_ip(&peer->addresses[i], scopes[scope], peer->port);
                    return true;
                }
    }
    return false;
}
