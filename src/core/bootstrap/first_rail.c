#include "core/bootstrap/first_rail.h"

#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

/* The two ends of a connection that has worked, or zeros. */
typedef struct {
    ip_t own, peer;
} path_t;

int first_rail_far_rank(const context_t *context)
{
    for (int rank = 0; rank < context->job.size; rank++)
        if (peer_of(context, rank)->machine != context->overlay->own.machine)
            return rank;
    return -1;
}

/* NULL unless it is this host's, and NET_DEVICES lets it be used. */
static const own_address_t *find_allowed(const context_t *context, const ip_t *ip)
{
    const interfaces_t *interfaces = &context->overlay->interfaces;
    const own_address_t *own = interfaces_owner(interfaces, ip);
    if (own && context->overlay->own.has_named_interfaces &&
        !text_lists(setting_text(&context->settings, SETTING_NET_DEVICES), own->name))
        return NULL;
    return own;
}

static bool is_far(const context_t *context, const link_t *link)
{
    return !link->is_local && peer_is_known(context, link->peer) &&
           peer_of(context, link->peer)->machine != context->overlay->own.machine;
}

/* Lower ranks have connected to this one, which is the better proof. */
static path_t path_of_links(const context_t *context)
{
    path_t path = {0};
    int lowest = context->job.size;
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link)
        if (is_far(context, link) && link->peer < lowest) {
            ip_t own;
            if (!socket_address(link->fd, &own))
                continue;
            lowest = link->peer;
            path.own = own;
            path.peer = link->ip;
        }
    return path;
}

static bool any_rank_has_several_addresses(const context_t *context)
{
    for (int rank = 0; rank < context->job.size; rank++)
        if (peer_info(context, rank)->address_count > 1)
            return true;
    return false;
}

/* The ranks of a machine take the same one, and some may have no link that leaves it. */
static tutti_status_t share_path(bootstrap_t *boot, path_t *path)
{
    const context_t *context = boot->context;
    path_t *all = calloc((size_t)context->job.size, sizeof(*all));
    if (!all)
        return error_no_memory();
    tutti_status_t status = bootstrap_allgather(boot, path, all, sizeof(*path));
    for (int rank = 0; status == TUTTI_OK && rank < context->job.size; rank++)
        if (peer_of(context, rank)->machine == context->overlay->own.machine &&
            find_allowed(context, &all[rank].own)) {
            *path = all[rank];
            break;
        }
    free(all);
    return status;
}

static const own_address_t *address_within_machine(const context_t *context)
{
    const interfaces_t *interfaces = &context->overlay->interfaces;
    const char *named = setting_text(&context->settings, SETTING_NET_DEVICES);
    for (char name[128]; text_next_name(&named, name, sizeof(name));)
        for (int i = 0; i < interfaces->count; i++)
            if (strcmp(interfaces->list[i].name, name) == 0)
                return &interfaces->list[i];
    for (int i = 0; i < interfaces->count; i++)
        if (ip_is_loopback(&interfaces->list[i].ip))
            return &interfaces->list[i];
    return NULL;
}

/* The interface is the one that carries the traffic, which an address on `lo` does not belong to.
 */
static void fill_in(tutti_rail_t *rail, const own_address_t *own, const ip_t *peer)
{
    static const own_address_t loopback = {.ip.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1},
                                           .name = "lo"};
    own = own ? own : &loopback;
    memcpy(rail->address, &own->ip, sizeof(rail->address));
    bool is_routed = peer && address_is_global(own) && !address_is_in_subnet(own, peer);
    unsigned index =
        is_routed || (peer && strcmp(own->name, "lo") == 0) ? socket_route_interface(peer) : 0;
    if (!index || !if_indextoname(index, rail->interface))
        text_format(rail->interface, sizeof(rail->interface), "%s", own->name);
}

tutti_status_t first_rail_find(bootstrap_t *boot, tutti_rail_t *rail)
{
    const context_t *context = boot->context;
    const process_info_t *info = peer_info(context, context->job.rank);
    int far_rank = first_rail_far_rank(context);
    path_t path = path_of_links(context);
    tutti_status_t status = far_rank >= 0 && any_rank_has_several_addresses(context)
                                ? share_path(boot, &path)
                                : TUTTI_OK;
    if (far_rank < 0 || info->address_count == 0) {
        fill_in(rail, address_within_machine(context), NULL);
        return status;
    }
    if (IN6_IS_ADDR_UNSPECIFIED(&path.peer))
        path.peer = peer_info(context, far_rank)->addresses[0];
    const own_address_t *own = info->address_count > 1 ? find_allowed(context, &path.own) : NULL;
    if (!own)
        own = interfaces_owner(&context->overlay->interfaces, &info->addresses[0]);
    if (!own) /* as in a subnet that a route of type `local` gives to this host */
        own = interfaces_owner(&context->overlay->interfaces, &path.own);
    fill_in(rail, own, &path.peer);
    return status;
}

void first_rail_towards(const context_t *context, const ip_t *peer, tutti_rail_t *rail)
{
    const overlay_t *overlay = context->overlay;
    if (!peer || overlay->own.address_count == 0) {
        fill_in(rail, address_within_machine(context), NULL);
        return;
    }
    ip_t source;
    const own_address_t *own = socket_route(peer, overlay->interfaces.scope, &source)
                                   ? find_allowed(context, &source)
                                   : NULL;
    fill_in(rail, own ? own : interfaces_owner(&overlay->interfaces, &overlay->own.addresses[0]),
            peer);
}

void first_rail_add_others(const context_t *context, const tutti_rail_t *rail, char *list,
                           size_t capacity)
{
    ip_t ip;
    memcpy(&ip, rail->address, sizeof(ip));
    const own_address_t *first = interfaces_owner(&context->overlay->interfaces, &ip);
    if (!first || strcmp(first->name, rail->interface) != 0)
        return;
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link) {
        const own_address_t *own = is_far(context, link) && socket_address(link->fd, &ip)
                                       ? find_allowed(context, &ip)
                                       : NULL;
        if (own && address_is_global(own))
            text_add_name(list, capacity, own->name);
    }
}
