/* A meeting point stands in for a launcher's store: it tells the ranks of a new job where rank 0
 * waits for them. It is a thread of the process that made the ticket, which need not be a rank.
 * Every message is one handshake, which a rank repeats until it has its answer, so the meeting
 * point holds no descriptor for a rank.
 *
 *   ASK from rank 0    at which of its addresses should rank 0 listen?
 *   POST from rank 0   once it listens: its TUTTI_ROOT
 *   ASK from others    what is TUTTI_ROOT?
 *
 * A rank 0 on another machine listens at the address from which it calls. On the meeting point's
 * own machine it listens at the address that another host has called, or on loopback once all ranks
 * have come and none was on another host.
 *
 * The usual rendezvous follows, under a job key that is derived from the ticket's secret. The
 * rendezvous is also what reports a duplicate rank or a different size. */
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

/* In meeting_point.c. The meeting point closes by itself. */
tutti_status_t meeting_point_open(tutti_ticket_t *text);

/* In meeting.c. It takes the place of launcher_read for a rank whose TUTTI_TICKET is that of a
 * meeting point. */
tutti_status_t meeting_attach(bootstrap_t *boot);

#endif
