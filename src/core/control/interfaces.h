/* This host's IP addresses, and which of them other hosts are most likely to reach. */
#ifndef CORE_CONTROL_INTERFACES_H
#define CORE_CONTROL_INTERFACES_H

#include <net/if.h>

#include "utils/socket.h"

typedef struct {
    ip_t ip, mask;
    char name[IF_NAMESIZE];
    unsigned index; /* of the interface */
    bool is_running;
    /* What interfaces_compare has found. */
    bool is_duplicate;  /* another host has it too, as with a container bridge */
    bool has_neighbour; /* another host has an address in its subnet */
    /* What interfaces_sort has found. */
    bool is_default; /* the default route leaves from it */
    uint64_t merit;
} own_address_t;

typedef struct {
    int count;
    own_address_t *list;
    unsigned scope; /* the interface on which peers' link-local addresses count, or 0 if unknown */
} interfaces_t;

/* What other hosts need in order to compare an address with theirs. */
typedef struct {
    uint32_t address, subnet;
} address_digest_t;

/* Those of the interfaces that are up. Returns 0 or an errno value. */
int interfaces_find(interfaces_t *interfaces);
void interfaces_free(interfaces_t *interfaces);

/* Neither loopback nor link-local IPv6, so it means the same on every host. */
bool address_is_global(const own_address_t *own);
bool address_is_in_subnet(const own_address_t *own, const ip_t *ip);
/* NULL if this host does not have it. */
const own_address_t *interfaces_owner(const interfaces_t *interfaces, const ip_t *ip);

/* Fills in one for each global address, as far as there is room, and returns their number. */
int interfaces_digest(const interfaces_t *interfaces, address_digest_t *digests, int capacity);
/* With those of another host. Zeros are passed over. */
void interfaces_compare(interfaces_t *interfaces, const address_digest_t *digests, int count);
/* Most promising first, in an order on which hosts that share their subnets agree. */
void interfaces_sort(interfaces_t *interfaces);

/* Of a peer's address, in the order of trying. One that this host has too is either on the peer's
 * own host, or such as that of a container bridge. */
typedef enum { REMOTE_NEIGHBOUR, REMOTE_ROUTED, REMOTE_LINK_LOCAL, REMOTE_OWN } remoteness_t;

remoteness_t interfaces_remoteness(const interfaces_t *interfaces, const ip_t *ip);

#endif
