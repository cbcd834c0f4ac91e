/* Making a team, as a task. It goes through these phases in turn:
 *
 *   FINDING_MEMBERS   split, create, shrink and grow differ only here; see members.c. The members
 *                     then derive the same id without talking.
 *   INTRODUCING       ranks that have not met learn how to reach each other. Each then opens the
 *                     libraries that it can.
 *   EXCHANGING_INFOS  an allgather on the new team, over a transport, which needs nothing set up
 *   CONNECTING        the libraries that all ranks opened add their candidates
 *   COMPARING_SCORES  a second allgather, of a hash of the score table
 *
 * Once the new team exists on a rank, a failure there fails that team, and so reaches the others.
 * No rank has the team before all have reached the last phase. A newcomer has no parent team, and
 * begins at the second. */
#ifndef CORE_MEMBERSHIP_CREATION_H
#define CORE_MEMBERSHIP_CREATION_H

#include "core/control/monitor.h"
#include "core/request/nested.h"

/* It is set in every id, so that none is 0. */
enum { TEAM_ID_BIT = 1 << 10 };

typedef enum {
    FROM_SPLIT = 1,
    FROM_LIST,
    FROM_SHRINK,
    FOR_LIBRARY,
    FOR_GRAPHS,
    FROM_GROW
} origin_t;

static inline uint64_t team_id_from(uint64_t parent_id, origin_t origin, uint64_t salt)
{
    return hash_mix(hash_mix(parent_id, origin), salt) | TEAM_ID_BIT;
}

typedef struct {
    origin_t origin;
    const int *ranks; /* of the parent: the members, or those that a shrink is to exclude */
    int count;
    int color, key;   /* of a split */
    int least, most;  /* of a grow */
    int barred_lib;   /* of a library's sub-team */
    const char *name; /* may be NULL */
    bool is_unique;   /* no other list of the parent has these ranks and that name */
    tutti_team_t **result;
} creation_args_t;

typedef enum {
    FINDING_MEMBERS,
    INTRODUCING,
    EXCHANGING_INFOS,
    CONNECTING,
    COMPARING_SCORES,
    MADE
} phase_t;

typedef struct {
    creation_args_t args;
    phase_t phase;
    tutti_task_t *task;
    tutti_request_t *exchange;
    void *gathered; /* by that exchange */
    agreement_t *agreement;
    context_t *context;
    tutti_team_t *parent, *team;
    double timeout, phase_began_at;
    double stranded_at;  /* when it was first seen that a member may never come, or 0 */
    uint64_t awaited_id; /* of the team for which peers may already count on this rank, or 0 */
    uint64_t turn;       /* among the parent's grows */
    bool has_warned;
    char name[TEAM_NAME_BYTES];
    uint64_t label_hash; /* of the whole label, which `name` may not hold, and the barred library */
    int size;
    int ranks[]; /* a copy of the list, with room for a split's members */
} creation_t;

/* ---- creation.c ---- */

/* Makes a new request of the parent one that will make a team, and copies the list. An error is
 * the thread's. It needs no lock. */
tutti_status_t creation_attach(tutti_request_t *request, const creation_args_t *args);

/* ---- members.c ---- */

typedef struct {
    uint64_t id;
    int size; /* 0 if this rank gets no team */
    const int *world_ranks;
} members_t;

/* The first step, which keeps its place among the parent's calls. */
tutti_status_t members_announce(creation_t *creation);
/* Returns TUTTI_IN_PROGRESS until the members are known. */
tutti_status_t members_find(creation_t *creation, members_t *members);

/* ---- exchanges.c ---- */

/* Ends the creation with the thread's error. */
tutti_status_t creation_give_up(const creation_t *creation, tutti_status_t status);
/* Ends the creation for lack of memory. The other members would wait for this rank, so they are
 * told through the new team, even if this rank could not begin it. `id` is 0 if this rank does not
 * know the new team's id either. */
tutti_status_t creation_run_out_of_memory(const creation_t *creation, uint64_t id);

/* Makes room for `bytes` from each rank of the team, and returns this rank's part or NULL. */
void *creation_make_room(creation_t *creation, const tutti_team_t *team, size_t bytes);
/* Posts an allgather in that room, with the creation's timeout. */
tutti_status_t creation_post_exchange(creation_t *creation, tutti_team_t *team,
                                      exchange_t exchange);
tutti_status_t creation_await_exchange(creation_t *creation);

#endif
