/* How a newcomer joins a running job through its sponsor, the rank whose ticket it holds. After a
 * handshake under the ticket's key, they keep the connection:
 *
 *   sponsor                 newcomer
 *   terms            ->                   it leaves if its version or settings differ
 *                    <-     process info  it is in the job's queue until it hangs up
 *   welcome, members,
 *   facts, description ->                 once a grow has admitted it. It starts its monitor
 *                    <-     ready
 *   go               ->                   it adds the team, and makes it with the members
 *
 * The process info is a process_info_t, and ready and go are a byte each. Every other part is its
 * length, in 8 bytes, and then its content.
 *
 * Invariants:
 * - The job's key travels only under a mask, which is derived from the ticket's secret and a nonce
 *   that is used once.
 * - A newcomer adds no team before go, and so cannot vote. Without go its tutti_init fails. So a
 *   sponsor that ends the connection earlier, or sees it end, may declare the newcomer dead. */
#ifndef CORE_JOB_ADMISSION_H
#define CORE_JOB_ADMISSION_H

#include "core/bootstrap/ticket.h"
#include "utils/buffer.h"

/* The hello's body is the ticket's queue, and this is the reply's. */
typedef struct {
    uint64_t kernel, machine; /* of the sponsor's process info */
} sponsor_locality_t;

typedef struct {
    unsigned char nonce[16];
    hmac_t masked_key;
    uint64_t id, world_id;
    uint64_t parent, attempt; /* as in admission_t */
    int32_t founders, rank;
    char job_id[TUTTI_MAX_JOB_ID_BYTES + 1];
} welcome_t;

/* Its own inverse. */
static inline hmac_t admission_mask(const ticket_t *ticket, const welcome_t *welcome, hmac_t key)
{
    hmac_t secret = ticket_key(ticket, TICKET_KEY_MASK);
    hmac_t mask = hmac_sha256(&secret, sizeof(secret), welcome->nonce, sizeof(welcome->nonce));
    for (size_t i = 0; i < sizeof(key); i++)
        key.bytes[i] ^= mask.bytes[i];
    return key;
}

/* ---- sponsor.c ---- */

/* Once the monitor has stopped: hangs up on all newcomers, and frees context->sponsor. */
void sponsor_close(context_t *context);
/* In the child of a fork: closes the descriptors. */
void sponsor_abandon(context_t *context);

/* ---- newcomer.c. With context->lock. ---- */

typedef enum { PART_WELCOME, PART_MEMBERS, PART_FACTS, PART_DESCRIPTION, WELCOME_PARTS } part_t;

typedef struct {
    context_t *context;
    ticket_t ticket;
    int fd;
    double began_at, warn_at;
    const char *awaited; /* for messages */
    buffer_t parts[WELCOME_PARTS];
} newcomer_t;

/* Waits to be admitted, and gives the context its rank and the job's name and key. Follow it with
 * newcomer_end, whatever it returns. */
tutti_status_t newcomer_begin(newcomer_t *newcomer, context_t *context, const ticket_t *ticket);
/* Starts the monitor and makes the grown team. *team is set even after an error, if it was begun.
 */
tutti_status_t newcomer_enter(newcomer_t *newcomer, tutti_team_t **team);
void newcomer_end(newcomer_t *newcomer);

#endif
