#include "team_lib/ucx/setup/address_view.h"

#include <dlfcn.h>
#include <net/if.h>
#include <string.h>
#include <ucs/sys/sock.h>

#include "team_lib/ucx/setup/versions.h"
#include "utils/loaded.h"

typedef int route_check_t(int interface, const struct sockaddr *peer);
typedef int old_route_check_t(int interface, const struct sockaddr *peer, int by_default_gateway);

static _Thread_local const tutti_rail_t *shown;
static _Thread_local bool reuses_ports;
static _Thread_local int placeholder = -1; /* listens on the port that UCX is about to take */

/* Indices of interfaces: that of the latest link-local rail, and those of the latest rails shown.
 */
static _Atomic unsigned link_local_scope;
static _Atomic unsigned trusted[2 * TUTTI_MAX_RAILS], trusted_count;
static route_check_t *_Atomic ucx_route_check;
static old_route_check_t *_Atomic ucx_old_route_check;

ip_t rail_ip(const tutti_rail_t *rail)
{
    ip_t ip;
    memcpy(&ip, rail->address, sizeof(ip));
    return ip;
}

/* ---- What UCX calls instead ---- */

/* The address has no scope, since UCX compares its bytes with those of one that a peer has sent. */
static ucs_status_t get_address(const char *interface, sa_family_t family, struct sockaddr *address,
                                struct sockaddr *mask)
{
    if (!shown || !interface || strcmp(interface, shown->interface) != 0)
        return ucs_netif_get_addr(interface, family, address, mask);
    ip_t ip = rail_ip(shown);
    endpoint_t endpoint = endpoint_from_ip(&ip, 0, 0);
    if (family != AF_UNSPEC && family != endpoint.storage.ss_family)
        return UCS_ERR_NO_DEVICE;
    if (address)
        memcpy(address, &endpoint.storage, endpoint.length);
    if (mask) { /* TCP only keeps it */
        memset(mask, 0, endpoint.length);
        mask->sa_family = endpoint.storage.ss_family;
    }
    return UCS_OK;
}

static int is_active(const char *interface, sa_family_t family)
{
    return get_address(interface, family, NULL, NULL) == UCS_OK;
}

static bool is_trusted(unsigned interface)
{
    for (size_t i = 0; i < COUNT_OF(trusted); i++)
        if (trusted[i] == interface)
            return true;
    return false;
}

static int is_best_route(int interface, const struct sockaddr *peer)
{
    return is_trusted((unsigned)interface) || ucx_route_check(interface, peer);
}

static int route_exists(int interface, const struct sockaddr *peer, int by_default_gateway)
{
    return is_trusted((unsigned)interface) ||
           ucx_old_route_check(interface, peer, by_default_gateway);
}

static const struct sockaddr *with_scope(const struct sockaddr *address, socklen_t length,
                                         struct sockaddr_in6 *copy)
{
    if (address->sa_family != AF_INET6 || length != sizeof(*copy))
        return address;
    memcpy(copy, address, sizeof(*copy));
    if (IN6_IS_ADDR_LINKLOCAL(&copy->sin6_addr) && !copy->sin6_scope_id)
        copy->sin6_scope_id = link_local_scope;
    return (const struct sockaddr *)copy;
}

static int bind_socket(int fd, const struct sockaddr *address, socklen_t length)
{
    struct sockaddr_in6 copy;
    if (reuses_ports && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
        /* Without it the port may seem taken, and the worker then tries another. */
        (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        socket_close(&placeholder);
    }
    return bind(fd, with_scope(address, length, &copy), length);
}

static int connect_socket(int fd, const struct sockaddr *address, socklen_t length)
{
    struct sockaddr_in6 copy;
    return connect(fd, with_scope(address, length, &copy), length);
}

/* ---- Redirecting ---- */

#define REDIRECT(library, name, function) \
    loaded_redirect(version_##library(), name, (loaded_function_t *)(function))

static bool ucx_takes(const tutti_rail_t *rail)
{
    ip_t ip = rail_ip(rail);
    struct sockaddr_storage address;
    if (ip_is_loopback(&ip))
        return true;
    if (ucs_netif_get_addr(rail->interface, IN6_IS_ADDR_V4MAPPED(&ip) ? AF_INET : AF_INET6,
                           (struct sockaddr *)&address, NULL) != UCS_OK)
        return false;
    ip_t taken = ip_of((const struct sockaddr *)&address);
    return ip_equal(&taken, &ip);
}

/* An address on `lo` is reached through any interface, often by routes with several next hops. */
static void trust_routes(const tutti_rail_t *rail)
{
    ucx_route_check = (route_check_t *)dlsym(RTLD_DEFAULT, "ucs_netlink_is_best_route");
    unsigned interface = if_nametoindex(rail->interface);
    if (!is_trusted(interface))
        trusted[trusted_count++ % COUNT_OF(trusted)] = interface;
    if (ucx_route_check)
        REDIRECT(libuct, "ucs_netlink_is_best_route", is_best_route);
    ucx_old_route_check = (old_route_check_t *)dlsym(RTLD_DEFAULT, "ucs_netlink_route_exists");
    if (version_has_old_route_check())
        REDIRECT(libuct, "ucs_netlink_route_exists", route_exists);
}

static bool supply_scope(const tutti_rail_t *rail)
{
    link_local_scope = if_nametoindex(rail->interface);
    REDIRECT(libuct, "bind", bind_socket); /* of a connection's own end, in some versions */
    return REDIRECT(libucs, "bind", bind_socket) && REDIRECT(libucs, "connect", connect_socket);
}

bool address_view_begin(const tutti_rail_t *rail)
{
    ip_t ip = rail_ip(rail);
    if (ip_is_loopback(&ip) && version_has_old_route_check())
        trust_routes(rail);
    if (ucx_takes(rail))
        return true;
    shown = rail;
    if (version_checks_routes())
        trust_routes(rail);
    return REDIRECT(libuct, "ucs_netif_get_addr", get_address) &&
           REDIRECT(libuct, "ucs_netif_is_active", is_active) &&
           (!IN6_IS_ADDR_LINKLOCAL(&ip) || supply_scope(rail));
}

void address_view_hand_over(int listener)
{
    reuses_ports = REDIRECT(libucs, "bind", bind_socket);
    socket_close(&placeholder);
    placeholder = listener;
    if (!reuses_ports)
        socket_close(&placeholder);
}

void address_view_end(void)
{
    shown = NULL;
    reuses_ports = false;
    socket_close(&placeholder);
}
