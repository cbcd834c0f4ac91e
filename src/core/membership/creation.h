/* Making a team from another, as a task. It goes through these phases in turn:
 *
 *   FINDING_MEMBERS   split, create and shrink differ only here. The members then derive the same
 *                     id without talking, and each opens the libraries that it can.
 *   EXCHANGING_INFOS  an allgather on the new team, over a transport, which needs nothing set up
 *   CONNECTING        the libraries that all ranks opened add their candidates
 *   COMPARING_SCORES  a second allgather, of a hash of the score table
 *
 * Once the new team exists on a rank, a failure there fails that team, and so reaches the others.
 */
#ifndef CORE_MEMBERSHIP_CREATION_H
#define CORE_MEMBERSHIP_CREATION_H

#include "core/request/request.h"

/* It is set in every id, so that none is 0. */
enum { TEAM_ID_BIT = 1 << 10 };

typedef enum { FROM_SPLIT = 1, FROM_LIST, FROM_SHRINK, FOR_LIBRARY, FOR_GRAPHS } origin_t;

typedef struct {
    origin_t origin;
    const int *ranks; /* of the parent: the members, or those that a shrink is to exclude */
    int count;
    int color, key;   /* of a split */
    int barred_lib;   /* of a library's sub-team */
    const char *name; /* may be NULL */
    tutti_team_t **result;
} creation_args_t;

/* Makes a new request of the parent one that will make a team, and checks and copies the list. An
 * error is the thread's. It needs no lock. */
tutti_status_t creation_attach(tutti_request_t *request, const creation_args_t *args);

#endif
