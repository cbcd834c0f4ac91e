#include "core/control/process_info.h"

#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "utils/buffer.h"
#include "utils/hmac.h"
#include "utils/text.h"

static bool is_listed(const char *list, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = list; *at; at += strcspn(at, ", ")) {
        at += strspn(at, ", ");
        if (strcspn(at, ", ") == length && strncmp(at, name, length) == 0)
            return true;
    }
    return false;
}

static void find_interfaces(interfaces_t *interfaces)
{
    struct ifaddrs *all;
    interfaces->count = 0;
    if (getifaddrs(&all) != 0)
        return;
    for (int family = AF_INET; family <= AF_INET6; family += AF_INET6 - AF_INET)
        for (struct ifaddrs *one = all; one && interfaces->count < OWN_ADDRESSES;
             one = one->ifa_next) {
            if (!one->ifa_addr || !one->ifa_netmask || one->ifa_addr->sa_family != family ||
                !(one->ifa_flags & IFF_UP))
                continue;
            ip_t ip = ip_of(one->ifa_addr);
            if (IN6_IS_ADDR_LINKLOCAL(&ip))
                continue;
            interfaces->list[interfaces->count].ip = ip;
            interfaces->list[interfaces->count].mask = ip_of(one->ifa_netmask);
            text_format(interfaces->list[interfaces->count++].name, IF_NAMESIZE, "%.*s",
                        (int)strcspn(one->ifa_name, ":"), one->ifa_name);
        }
    freeifaddrs(all);
}

void interfaces_add_name(const interfaces_t *interfaces, const ip_t *ip, char *list,
                         size_t capacity)
{
    for (int i = 0; i < interfaces->count; i++)
        if ((!ip || ip_equal(ip, &interfaces->list[i].ip)) &&
            !is_listed(list, interfaces->list[i].name))
            text_append(list, capacity, "%s%s", *list ? "," : "", interfaces->list[i].name);
}

static tutti_status_t check_devices(const interfaces_t *interfaces, const value_t *devices)
{
    char known[512] = "";
    interfaces_add_name(interfaces, NULL, known, sizeof(known));
    for (const char *at = devices->text; *(at += strspn(at, ", ")); at += strcspn(at, ", ")) {
        char name[64];
        char rdma[128];
        text_format(name, sizeof(name), "%.*s", (int)strcspn(at, ", "), at);
        text_format(rdma, sizeof(rdma), "/sys/class/infiniband/%.*s", (int)strcspn(name, ":"),
                    name);
        if (!is_listed(known, name) && access(rdma, F_OK) != 0)
            return error_set(TUTTI_ERR_CONFIG,
                             "TUTTI_NET_DEVICES (from %s) names \"%s\", which is neither an RDMA "
                             "port nor an interface with an address; this host has %s",
                             devices->origin, name, known);
    }
    return TUTTI_OK;
}

tutti_status_t process_info_init(process_info_t *info, interfaces_t *interfaces,
                                 const settings_t *settings)
{
    memset(info, 0, sizeof(*info));
    if (!random_bytes(&info->name, sizeof(info->name)))
        return error_system(errno, "cannot get random bytes");
    info->pid = getpid();
    gethostname(info->host_name, sizeof(info->host_name) - 1);
    if (sched_getaffinity(0, sizeof(info->cores), &info->cores) != 0)
        memset(&info->cores, 0xff, sizeof(info->cores));
    find_interfaces(interfaces);

    /* These only say which ranks are worth trying; bootstrap/host_probe.c decides. */
    buffer_t boot = {0};
    bool booted = buffer_read_file(&boot, "/proc/sys/kernel/random/boot_id", KIB) == 0;
    info->kernel = booted ? hash_bytes(0, boot.data, boot.bytes)
                          : hash_bytes(0, info->host_name, sizeof(info->host_name));
    buffer_free(&boot);
    struct stat network = {0};
    stat("/proc/thread-self/ns/net", &network);
    info->machine = hash_mix(info->kernel, network.st_ino);
    /* Machines restored from one snapshot have the same boot id, but not the same addresses. */
    for (int i = 0; i < interfaces->count; i++)
        if (IN6_IS_ADDR_V4MAPPED(&interfaces->list[i].ip))
            info->machine = hash_bytes(info->machine, &interfaces->list[i].ip, sizeof(ip_t));
    const char *host_id = setting_text(settings, SETTING_HOST_ID);
    info->host_id = hash_bytes(geteuid(), host_id, strlen(host_id));
    return check_devices(interfaces, &settings->values[SETTING_NET_DEVICES]);
}

int socket_listen_everywhere(int port)
{
    endpoint_t endpoint = endpoint_from_ip(&in6addr_any, port);
    int fd = socket_listen(&endpoint);
    if (fd >= 0 || errno == EADDRINUSE)
        return fd;
    ip_t any = ip_of((const struct sockaddr *)&(struct sockaddr_in){.sin_family = AF_INET});
    endpoint = endpoint_from_ip(&any, port);
    return socket_listen(&endpoint);
}

static void add_addresses(process_info_t *info, const interfaces_t *interfaces, const char *devices)
{
    for (int i = 0; i < interfaces->count && info->address_count < PROCESS_ADDRESSES; i++)
        if (devices ? is_listed(devices, interfaces->list[i].name)
                    : !ip_is_loopback(&interfaces->list[i].ip))
            info->addresses[info->address_count++] = interfaces->list[i].ip;
}

tutti_status_t process_info_listen(process_info_t *info, const interfaces_t *interfaces,
                                   const settings_t *settings, const ip_t *known, int *fd)
{
    add_addresses(info, interfaces, setting_text(settings, SETTING_NET_DEVICES));
    if (info->address_count == 0 && known)
        info->addresses[info->address_count++] = *known;
    if (info->address_count == 0)
        add_addresses(info, interfaces, NULL);
    endpoint_t only = endpoint_from_ip(&info->addresses[0], 0);
    *fd = info->address_count == 1 ? socket_listen(&only) : socket_listen_everywhere(0);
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

/* 0 for a neighbour on a network of this host, 1 for others, and 2 for an address that this host
 * has too, such as that of a container bridge. */
static int remoteness(const interfaces_t *interfaces, const ip_t *ip)
{
    int result = 1;
    for (int i = 0; i < interfaces->count; i++) {
        const ip_t *own = &interfaces->list[i].ip;
        bool neighbour = IN6_IS_ADDR_V4MAPPED(ip) == IN6_IS_ADDR_V4MAPPED(own);
        for (int byte = 0; byte < 16; byte++)
            neighbour &= !((ip->s6_addr[byte] ^ own->s6_addr[byte]) &
                           interfaces->list[i].mask.s6_addr[byte]);
        if (ip_equal(ip, own))
            return 2;
        result = neighbour ? 0 : result;
    }
    return result;
}

bool process_info_endpoint(const process_info_t *peer, const process_info_t *own,
                           const interfaces_t *interfaces, int attempt, endpoint_t *endpoint)
{
    if ((peer->machine == own->machine || !peer->port) && attempt-- == 0) {
        *endpoint = process_info_local_endpoint(peer);
        return true;
    }
    for (int wanted = 0; wanted <= (peer->machine == own->machine ? 2 : 1) && peer->port; wanted++)
        for (int i = 0; i < min_int(peer->address_count, PROCESS_ADDRESSES); i++)
            if (remoteness(interfaces, &peer->addresses[i]) == wanted && attempt-- == 0) {
                *endpoint = endpoint_from_ip(&peer->addresses[i], peer->port);
                return true;
            }
    return false;
}
