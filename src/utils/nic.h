/* What sysfs reports about network interfaces and RDMA devices. */
#ifndef UTILS_NIC_H
#define UTILS_NIC_H

#include <net/if.h>
#include <sched.h>
#include <stdbool.h>

#include "utils/basics.h"

typedef struct {
    char text[1024];
} attribute_t;

/* The first line of a file, or "" if it cannot be read. */
attribute_t nic_attribute(const char *format, ...) PRINTF_LIKE(1, 2);

/* The interface that a VLAN, bond or bridge sends through, or else the interface itself. */
void nic_base(const char *interface, char base[IF_NAMESIZE]);
/* Whether hardware lies beneath it. */
bool nic_is_physical(const char *interface);
/* In Mbit/s, or 0 if it reports none. */
long nic_speed(const char *interface);

/* Whether the device shares a NUMA node with one of the cores, or does not say where it is. The
 * kind is "net" or "infiniband". */
bool nic_is_near(const char *kind, const char *name, const cpu_set_t *cores);

#endif
