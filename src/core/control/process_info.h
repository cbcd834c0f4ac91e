/* How a rank fills in its own process info, and how it reaches a peer from that one's. */
#ifndef CORE_CONTROL_PROCESS_INFO_H
#define CORE_CONTROL_PROCESS_INFO_H

#include <net/if.h>

#include "core/context/peers.h"

enum { OWN_ADDRESSES = 64 };

typedef struct {
    int count;
    struct {
        ip_t ip, mask;
        char name[IF_NAMESIZE];
    } list[OWN_ADDRESSES];
} interfaces_t;

/* All but the port and the addresses. Fails if NET_DEVICES names a device that does not exist. */
tutti_status_t process_info_init(process_info_t *info, interfaces_t *interfaces,
                                 const settings_t *settings);

/* Listens on TCP and enters the port and addresses. `known` is an address at which peers are known
 * to reach this host, or NULL. */
tutti_status_t process_info_listen(process_info_t *info, const interfaces_t *interfaces,
                                   const settings_t *settings, const ip_t *known, int *fd);

int socket_listen_everywhere(int port);

endpoint_t process_info_local_endpoint(const process_info_t *info);

/* The ways to reach `peer`, most promising first. False when `attempt` is past the last. */
bool process_info_endpoint(const process_info_t *peer, const process_info_t *own,
                           const interfaces_t *interfaces, int attempt, endpoint_t *endpoint);

/* Adds the interface that has this address to a list separated by commas, unless it is there. */
void interfaces_add_name(const interfaces_t *interfaces, const ip_t *ip, char *list,
                         size_t capacity);

#endif
