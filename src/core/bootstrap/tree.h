/* The tree of arrivals: the connections over which start-up gathers its large tables. The ranks of
 * a host form a subtree under their leader, and the leaders a tree under rank 0; rendezvous.h says
 * how. So a table crosses the network once for each host, and the host's ranks map one copy.
 *
 *   PART     up: one rank's entry of the table, which is passed on as it comes
 *   TABLE    down: the whole, once rank 0 has all parts. Within a host it is a descriptor
 *   TIME_UP  up: a rank cannot wait any longer, and asks rank 0 who is missing
 *   FAILED   both ways: a status and a text; the receiver fails, and so sends it on
 *
 * Invariants:
 * - One gather runs at a time, and a collective of the overlay lies between any two.
 * - A send may block. A rank reads while it waits for the table, and parts move only up, so none
 *   blocks for good.
 * - A branch that ends fails start-up, unless it leads to a child that has said nothing: that one
 *   has given up on the handshake, and attaches elsewhere. */
#ifndef CORE_BOOTSTRAP_TREE_H
#define CORE_BOOTSTRAP_TREE_H

#include "core/bootstrap/exchange.h"
#include "utils/shared_table.h"

/* How long the ranks may take to tell each other of a failure. */
#define REPORT_SECONDS 2.0
/* How long a rank that has failed before joining waits to tell ranks that are still starting. */
#define WITHDRAWAL_SECONDS 4.0

/* Gathers as many bytes from each rank. The table is read-only and holds no descriptor. The caller
 * frees it. */
tutti_status_t tree_allgather(bootstrap_t *boot, const void *mine, size_t bytes,
                              shared_table_t *table);
/* The same for parts of any size: rank r's lies at table->data + r * *stride, followed by zeros. */
tutti_status_t tree_share_table(bootstrap_t *boot, const void *mine, size_t bytes,
                                shared_table_t *table, size_t *stride);

/* ---- Building it ---- */

tutti_status_t tree_create(bootstrap_t *boot);
/* Unless `status` is TUTTI_OK, it first tells the neighbours. Harmless without a tree. */
void tree_destroy(bootstrap_t *boot, tutti_status_t status);

/* Both take over the descriptor. `name` is for messages. */
void tree_set_parent(bootstrap_t *boot, int fd, const char *name);
void tree_add_child(bootstrap_t *boot, int fd, const char *name, bool is_same_host);

/* bootstrap_wait, which also serves the tree. */
tutti_status_t tree_wait(bootstrap_t *boot, double until);

/* ---- The steps of a gather, for the rendezvous ---- */

typedef struct {
    size_t stride;
    shared_table_t table; /* on rank 0 from the beginning, and elsewhere once it has come */
    int fd;               /* of the table, or -1 */

    /* On rank 0. */
    bool *missing; /* NULL on the others */
    int missing_count;
    bool is_time_up;
    /* May be NULL. `part` is a second one for that rank. */
    void (*on_duplicate)(bootstrap_t *boot, int rank, const void *part);
    /* May be NULL. It is called a few times a second, at least, while parts are missing. */
    void (*on_wait)(bootstrap_t *boot);
} gather_t;

/* `mine` has `stride` bytes. Follow it with tree_end_gather, whatever it returns. */
tutti_status_t tree_begin_gather(bootstrap_t *boot, gather_t *gather, const void *mine);
/* On rank 0 it returns when all parts are there, which it may still change, or the time is up. */
tutti_status_t tree_await_table(bootstrap_t *boot);
/* Sends the table down, and hands it to the caller. */
tutti_status_t tree_pass_table(bootstrap_t *boot, shared_table_t *table);
void tree_end_gather(bootstrap_t *boot, gather_t *gather);

#endif
