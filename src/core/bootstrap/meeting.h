/* A meeting point stands in for a launcher's store: it tells the ranks of a new job where rank 0
 * waits for them. It is a thread of the process that made the ticket, which need not be a rank.
 * Every message is one handshake, which a rank repeats until it has its answer, so the meeting
 * point holds no descriptor for a rank.
 *
 *   ASK from rank 0   at which of its addresses to listen. If it runs elsewhere, that is the one
 * from which it calls. Beside the meeting point it is the one at which another host has called, or
 * loopback once all ranks have come and none did. POST              from rank 0, once it listens:
 * TUTTI_ROOT ASK from others   for that
 *
 * The rest is the usual rendezvous, under a job key that follows from the ticket's secret. It is
 * also left to report a duplicate rank or another size. */
#ifndef CORE_BOOTSTRAP_MEETING_H
#define CORE_BOOTSTRAP_MEETING_H

#include "core/bootstrap/exchange.h"
#include "core/bootstrap/ticket.h"

/* The body of a hello, whose `from` and `size` are the rank's. */
typedef struct {
    uint64_t name;           /* random, and the same in all of a rank's ASKs; 0 in a POST */
    char root[NOTICE_BYTES]; /* of a POST */
} meeting_hello_t;

/* The body of a reply. */
typedef struct {
    int32_t missing_count, first_missing; /* of the ranks that have not come */
    char answer[NOTICE_BYTES];            /* an address for rank 0, else TUTTI_ROOT; or empty */
} meeting_reply_t;

/* meeting_point.c. It closes by itself. */
tutti_status_t meeting_point_open(tutti_ticket_t *text);

/* meeting.c. launcher_read for a rank whose TUTTI_TICKET is that of a meeting point. */
tutti_status_t meeting_attach(bootstrap_t *boot);

#endif
