/* The rendezvous at TUTTI_ROOT, where rank 0 collects the process infos. Every message is one
 * handshake, after which the connection is closed, so rank 0 holds no descriptor for a rank.
 *
 *   JOIN         to rank 0, repeated until it listens: a process info; the reply has the nonce.
 *                From a rank that cannot listen, a status and a text instead
 *   STILL_THERE  to rank 0, from a rank that has joined and waits: finds out if rank 0 is lost
 *   FAILED       to rank 0, from a rank whose time is up: the reply says who is missing;
 *                from rank 0, to each rank that has joined: why start-up failed
 *
 * A rank is joining, then waiting, and has the process infos once they come down the overlay.
 *
 * Invariants:
 * - Handshakes with rank 0's listener use the key from TUTTI_JOB_KEY. All others use the job's own
 *   key, which takes the nonce, so a rank of another job with the same setting cannot link.
 * - A rank may join again with the same process info. A second one, or another size, fails the job.
 * - Rank 0 listens at TUTTI_ROOT until all ranks have the process infos. */
#ifndef CORE_BOOTSTRAP_RENDEZVOUS_H
#define CORE_BOOTSTRAP_RENDEZVOUS_H

#include "core/bootstrap/exchange.h"

/* On rank 0 it fills `infos`, which must stay until rendezvous_end. On the others it returns once
 * they have joined. Follow it with rendezvous_end, whatever it returns. */
tutti_status_t rendezvous_run(bootstrap_t *boot, process_info_t *infos);
/* bootstrap_wait for a rank that has joined, and waits for the process infos. */
tutti_status_t rendezvous_wait(bootstrap_t *boot);
void rendezvous_end(bootstrap_t *boot);

/* On rank 0. */
void rendezvous_on_hello(bootstrap_t *boot, const hello_t *hello, reply_t *reply);
void rendezvous_on_accept(bootstrap_t *boot, int fd);

void rendezvous_on_connect(bootstrap_t *boot, const hello_t *hello, int error,
                           const reply_t *reply);

#endif
