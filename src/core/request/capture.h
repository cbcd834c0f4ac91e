/* Calls in CUDA graphs that go through the stream table. Each is a copy of the caller's request,
 * which is posted again at each replay. Every function here expects context->lock. */
#ifndef CORE_REQUEST_CAPTURE_H
#define CORE_REQUEST_CAPTURE_H

#include "core/team/team.h"

/* A job's captured calls. */
typedef struct {
    list_t list; /* the one that was looked at longest ago is first */
    hash_table_t by_ticket;
    uint32_t last_ticket;
    uint32_t *mailboxes; /* pinned */
    bool has_orphans;    /* a graph outlived its call, and may write to a mailbox at any time */
} captures_t;

/* It may release the lock in between. *copy is to be released even after an error, if it is set. */
tutti_status_t capture_copy(const tutti_request_t *request, tutti_request_t **copy);
void capture_keep(tutti_request_t *copy);
/* Returns whether a replay has begun. Its cost does not depend on the number of captured calls,
 * unless a team may have failed. */
bool captures_poll(context_t *context, bool have_teams_changed);
/* Once the team is being destroyed: its graphs run through from now on. */
void captures_drop(tutti_team_t *team);
void captures_close(captures_t *captures);

#endif
