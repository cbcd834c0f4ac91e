#include "core/control/interfaces.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netpacket/packet.h>
#include <stdlib.h>
#include <string.h>

#include "utils/nic.h"
#include "utils/text.h"

static bool is_of_family(const struct ifaddrs *one, int family)
{
    return one->ifa_addr && one->ifa_addr->sa_family == family && one->ifa_flags & IFF_UP;
}

static unsigned index_of(const struct ifaddrs *all, const char *name)
{
    int index = 0;
    for (const struct ifaddrs *one = all; one && !index; one = one->ifa_next)
        if (is_of_family(one, AF_PACKET) && strcmp(one->ifa_name, name) == 0)
            memcpy(&index, (char *)one->ifa_addr + offsetof(struct sockaddr_ll, sll_ifindex),
                   sizeof(index));
    return index ? (unsigned)index : if_nametoindex(name);
}

int interfaces_find(interfaces_t *interfaces)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return errno;
    size_t capacity = 1;
    for (const struct ifaddrs *one = all; one; one = one->ifa_next)
        capacity++;
    *interfaces = (interfaces_t){.list = calloc(capacity, sizeof(own_address_t))};
    for (int family = AF_INET; interfaces->list && family <= AF_INET6; family += AF_INET6 - AF_INET)
        for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
            if (!is_of_family(one, family) || !one->ifa_netmask)
                continue;
            own_address_t *own = &interfaces->list[interfaces->count++];
            own->ip = ip_of(one->ifa_addr);
            own->mask = ip_of(one->ifa_netmask);
            text_format(own->name, sizeof(own->name), "%.*s", (int)strcspn(one->ifa_name, ":"),
                        one->ifa_name);
            own->index = index_of(all, own->name);
            own->is_running = one->ifa_flags & IFF_RUNNING;
        }
    freeifaddrs(all);
    return interfaces->list ? 0 : ENOMEM;
}

void interfaces_free(interfaces_t *interfaces)
{
    free(interfaces->list);
    *interfaces = (interfaces_t){0};
}

bool address_is_global(const own_address_t *own)
{
    return !ip_is_loopback(&own->ip) && !IN6_IS_ADDR_LINKLOCAL(&own->ip);
}

static ip_t subnet_of(const ip_t *ip, const ip_t *mask)
{
    ip_t subnet;
    for (size_t byte = 0; byte < sizeof(subnet); byte++)
        subnet.s6_addr[byte] = ip->s6_addr[byte] & mask->s6_addr[byte];
    return subnet;
}

bool address_is_in_subnet(const own_address_t *own, const ip_t *ip)
{
    ip_t subnet = subnet_of(&own->ip, &own->mask);
    ip_t other = subnet_of(ip, &own->mask);
    return IN6_IS_ADDR_V4MAPPED(ip) == IN6_IS_ADDR_V4MAPPED(&own->ip) && ip_equal(&subnet, &other);
}

const own_address_t *interfaces_owner(const interfaces_t *interfaces, const ip_t *ip)
{
    const own_address_t *found = NULL;
    for (int i = 0; i < interfaces->count; i++)
        if (ip_equal(ip, &interfaces->list[i].ip) &&
            (!found || interfaces->list[i].index == interfaces->scope))
            found = &interfaces->list[i];
    return found;
}

/* ---- Comparing with other hosts ---- */

static address_digest_t digest_of(const own_address_t *own)
{
    ip_t subnet = subnet_of(&own->ip, &own->mask);
    return (address_digest_t){(uint32_t)hash_bytes(0, &own->ip, sizeof(own->ip)) | 1,
                              (uint32_t)hash_bytes(0, &subnet, sizeof(subnet)) | 1};
}

int interfaces_digest(const interfaces_t *interfaces, address_digest_t *digests, int capacity)
{
    int count = 0;
    for (int i = 0; i < interfaces->count && count < capacity; i++)
        if (address_is_global(&interfaces->list[i]))
            digests[count++] = digest_of(&interfaces->list[i]);
    return count;
}

void interfaces_compare(interfaces_t *interfaces, const address_digest_t *digests, int count)
{
    for (int i = 0; i < interfaces->count; i++) {
        own_address_t *own = &interfaces->list[i];
        address_digest_t digest = digest_of(own);
        for (int other = 0; other < count; other++) {
            own->is_duplicate |= digests[other].address == digest.address;
            own->has_neighbour |= digests[other].subnet == digest.subnet;
        }
    }
}

/* ---- Sorting ---- */

/* The two addresses are reserved for documentation, so only a default route leads to them. */
static void mark_default_routes(interfaces_t *interfaces)
{
    static const ip_t far[] = {{.s6_addr = {[10] = 0xff, 0xff, 203, 0, 113, 1}},
                               {.s6_addr = {0x20, 0x01, 0x0d, 0xb8, 0xff, 0xff, [15] = 1}}};
    for (size_t family = 0; family < COUNT_OF(far); family++) {
        ip_t source;
        if (!socket_route(&far[family], 0, &source))
            continue;
        for (int i = 0; i < interfaces->count; i++)
            interfaces->list[i].is_default |= ip_equal(&source, &interfaces->list[i].ip);
    }
}

static bool serves_containers(const interfaces_t *interfaces, unsigned index)
{
    for (int i = 0; i < interfaces->count; i++)
        if (interfaces->list[i].index == index && interfaces->list[i].is_duplicate)
            return true;
    return false;
}

static uint64_t merit_of(const interfaces_t *interfaces, const own_address_t *own)
{
    if (own->is_duplicate || ip_is_loopback(&own->ip))
        return 0;
    bool is_v4 = IN6_IS_ADDR_V4MAPPED(&own->ip);
    bool is_self_assigned = is_v4 && own->ip.s6_addr[12] == 169 && own->ip.s6_addr[13] == 254;
    const bool virtues[] = {address_is_global(own),
                            own->is_running,
                            (own->has_neighbour && !is_self_assigned) || own->is_default,
                            nic_is_physical(own->name) || strcmp(own->name, "lo") == 0,
                            own->has_neighbour,
                            !serves_containers(interfaces, own->index),
                            !*nic_attribute("/sys/class/net/%s/bridge/stp_state", own->name).text};
    uint64_t merit = 1;
    for (size_t i = 0; i < COUNT_OF(virtues); i++)
        merit = merit << 1 | virtues[i];
    uint64_t speed = own->has_neighbour ? (uint64_t)nic_speed(own->name) : 0;
    return (merit << 32 | speed) << 1 | is_v4;
}

static int by_merit(const void *first, const void *second)
{
    const own_address_t *a = first;
    const own_address_t *b = second;
    if (a->merit != b->merit)
        return a->merit > b->merit ? -1 : 1;
    return memcmp(a->ip.s6_addr, b->ip.s6_addr, sizeof(a->ip));
}

void interfaces_sort(interfaces_t *interfaces)
{
    mark_default_routes(interfaces);
    for (int i = 0; i < interfaces->count; i++)
        interfaces->list[i].merit = merit_of(interfaces, &interfaces->list[i]);
    qsort(interfaces->list, (size_t)interfaces->count, sizeof(own_address_t), by_merit);
}

remoteness_t interfaces_remoteness(const interfaces_t *interfaces, const ip_t *ip)
{
    if (IN6_IS_ADDR_LINKLOCAL(ip))
        return REMOTE_LINK_LOCAL;
    bool is_neighbour = false;
    for (int i = 0; i < interfaces->count; i++)
        is_neighbour |= address_is_in_subnet(&interfaces->list[i], ip);
    if (interfaces_owner(interfaces, ip))
        return REMOTE_OWN;
    return is_neighbour ? REMOTE_NEIGHBOUR : REMOTE_ROUTED;
}
