/* The rendezvous, in which the ranks build the tree of tree.h and gather their process infos.
 *
 * The first rank of a host to bind a local socket, which is named after the job, is the host's
 * leader. Only leaders go to rank 0, and the other ranks go to their leader. Both kinds of gate
 * introduce an arrival to an earlier one, so rank 0 has one handshake for each host, and no rank
 * has more than a few children.
 *
 *   JOIN    to a gate, repeated until rank 0 listens: a process info. The reply has the nonce, and
 *           names the parent. To rank 0 from a rank that has failed: a status and a text
 *   ATTACH  to that parent, unless it is the gate; the connection stays as a branch
 *
 * A rank whose leader refuses it or does not answer goes to rank 0 itself. One that cannot reach
 * its parent joins again, and insists on the gate. So only rank 0 has to be reachable.
 *
 * Invariants:
 * - A JOIN for TUTTI_ROOT uses the key from TUTTI_JOB_KEY. All other handshakes use the job's own
 *   key, which takes the nonce, so a rank of another job with the same setting cannot link.
 * - A rank accepts handshakes only once it has a parent, so the tree has no circle.
 * - A rank has joined when its process info has come up the tree. A second one, or another size,
 *   fails the job.
 * - The gates are open until the process infos come down. */
#ifndef CORE_BOOTSTRAP_RENDEZVOUS_H
#define CORE_BOOTSTRAP_RENDEZVOUS_H

#include "core/bootstrap/exchange.h"

/* Builds boot->tree and fills the peer table. With `root` NULL, rank 0 is at TUTTI_ROOT. Otherwise
 * that is how to reach it, the ranks have the nonce already, and their listeners are open. */
tutti_status_t rendezvous_run(bootstrap_t *boot, const process_info_t *root);

/* In its place, for a rank that has failed with `status` and the last error, which it keeps: tells
 * the ranks that come to TUTTI_ROOT. It needs two descriptors and no thread. */
void rendezvous_withdraw(bootstrap_t *boot, tutti_status_t status);

/* Whether handshakes of that purpose are for the three below. */
bool rendezvous_handles(purpose_t purpose);
void rendezvous_on_hello(bootstrap_t *boot, const hello_t *hello, reply_t *reply);
void rendezvous_on_accept(bootstrap_t *boot, const hello_t *hello, int fd);
void rendezvous_on_connect(bootstrap_t *boot, int error, const reply_t *reply, int fd);

#endif
