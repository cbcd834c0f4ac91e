/* Where rank 0 awaits the others: at TUTTI_ROOT, or at the addresses that it has told them. */
#ifndef CORE_BOOTSTRAP_ROOT_H
#define CORE_BOOTSTRAP_ROOT_H

#include <netdb.h>

#include "core/bootstrap/exchange.h"

typedef struct {
    const process_info_t *info; /* what rank 0 has told of itself; the rest is then unused */

    const char *text; /* TUTTI_ROOT */
    char host[NI_MAXHOST];
    double next_lookup;
    unsigned scope;     /* of a link-local address */
    buffer_t addresses; /* of ip_t */
    int port;
    int address, spare;     /* the indexes of the address and the port in use, or being tried */
    bool is_loopback_alias; /* the name resolves to loopback here, and may not elsewhere */
    bool is_foreign;        /* on rank 0: the address is not its own, as behind NAT */
} root_t;

/* Reads TUTTI_ROOT, and waits until its name resolves. Follow it with root_free. */
tutti_status_t root_resolve(bootstrap_t *boot, root_t *root);
void root_free(root_t *root);
/* The place that is being tried, and the move to the next one. */
endpoint_t root_endpoint(const root_t *root);
void root_try_next(const bootstrap_t *boot, root_t *root);
/* Whether it has come round to the first place again. */
bool root_has_tried_all(const root_t *root);
/* After a connect has failed. A name may have moved to another host since an earlier job. Fails if
 * the store has a new notice, with which the rendezvous must begin again. */
tutti_status_t root_refresh(bootstrap_t *boot, root_t *root);
/* Whether another place than the one in use may be the right one. */
bool root_is_in_doubt(const bootstrap_t *boot, const root_t *root);
/* "rank 0 at node7:7700", or "rank 0". */
rank_name_t root_name(const root_t *root);

/* On rank 0: listens at TUTTI_ROOT, and tells the launcher's store. */
tutti_status_t root_listen(bootstrap_t *boot, root_t *root, const hmac_t *key);
/* On any rank: opens its own network listener, on its way to the root, unless that is loopback. */
tutti_status_t root_listen_for_links(bootstrap_t *boot, root_t *root);

#endif
