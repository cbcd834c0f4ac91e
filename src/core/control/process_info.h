/* How a rank fills in its own process info, and how it reaches a peer from that one's. */
#ifndef CORE_CONTROL_PROCESS_INFO_H
#define CORE_CONTROL_PROCESS_INFO_H

#include "core/context/peers.h"
#include "core/control/interfaces.h"

/* All but the port and the addresses. Fails if NET_DEVICES names a device that does not exist. */
tutti_status_t process_info_init(process_info_t *info, interfaces_t *interfaces,
                                 const settings_t *settings);

/* Listens on TCP and enters the port and addresses. `known` is an address at which peers are known
 * to reach this host, or NULL. The port `reserved` is left free. */
tutti_status_t process_info_listen(process_info_t *info, interfaces_t *interfaces,
                                   const settings_t *settings, const ip_t *known, int reserved,
                                   int *fd);

/* Sets the error for a listener that found no port in TUTTI_PORT_RANGE. */
tutti_status_t process_info_out_of_ports(const settings_t *settings);

endpoint_t process_info_local_endpoint(const process_info_t *info);

/* The ways to reach `peer`, most promising first. False when `attempt` is past the last. */
bool process_info_endpoint(const process_info_t *peer, const process_info_t *own,
                           const interfaces_t *interfaces, int attempt, endpoint_t *endpoint);

#endif
