/* How a rank other than 0 finds its place in the tree; see rendezvous.h. */
#ifndef CORE_BOOTSTRAP_JOINING_H
#define CORE_BOOTSTRAP_JOINING_H

#include "core/bootstrap/root.h"

/* The end of the one connect that the rank has under way. */
typedef struct {
    bool has_ended;
    int error; /* an errno value; without one there is a reply */
    reply_t reply;
    int fd;
} answer_t;

typedef struct {
    root_t *root;
    const hmac_t *key; /* of all gates */
    answer_t answer;
    int root_error;       /* of the last JOIN at the root */
    reply_t refusal;      /* the last from a stranger at one of the root's ports */
    double warns_at;      /* of that */
    double follows_until; /* when it goes round a leader that does not answer */
    bool insists, is_attached;
} joining_t;

/* Returns once the rank has a parent and accepts handshakes. A leader listens as LISTENER_ROOT. */
tutti_status_t joining_run(bootstrap_t *boot, joining_t *joining);
/* Tells rank 0 that this rank fails with `status` and the last error, which it keeps. The others
 * would otherwise wait for this rank until their time is up. It needs one descriptor. */
void joining_withdraw(bootstrap_t *boot, joining_t *joining, tutti_status_t status);
void joining_on_connect(joining_t *joining, int error, const reply_t *reply, int fd);

#endif
