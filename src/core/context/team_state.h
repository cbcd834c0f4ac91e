/* What the monitor and the dumps may know of a user's team: its members, how far its calls have
 * got, and whether it has failed. A library's sub-teams share the state of the team that they
 * serve. */
#ifndef CORE_CONTEXT_TEAM_STATE_H
#define CORE_CONTEXT_TEAM_STATE_H

#include "core/context/context.h"
#include "core/context/history.h"

enum { TEAM_NAME_BYTES = TUTTI_MAX_LABEL_BYTES + 1 };

/* A team's name and members. It outlives the team for as long as a record may refer to it. */
typedef struct {
    list_t link; /* for the recorder */
    uint64_t id;
    uint64_t last_record; /* once the team is gone */
    tutti_status_t status;
    int references; /* under context->lock */
    int size;
    char name[TEAM_NAME_BYTES], description[TEAM_NAME_BYTES]; /* written under both locks */
    int ranks[];
} rank_map_t;

/* With one reference, or NULL. */
rank_map_t *rank_map_new(uint64_t id, const int *ranks, int size, const char *name);
void rank_map_release(rank_map_t *rank_map);

typedef struct {
    char text[2 * TEAM_NAME_BYTES + 16];
} team_title_t;

/* With either lock: `team "3"`, or with a description `team "3" (shards)`. */
team_title_t rank_map_title(const rank_map_t *rank_map);

/* What diagnostics/meter.h has counted of a team's calls on this rank. */
typedef struct {
    _Atomic uint64_t collectives, collective_bytes, sends, sent_bytes, receives;
    _Atomic uint64_t timed_calls, timed_ticks; /* from their posting to their end */
    _Atomic uint64_t collective_ticks;         /* with any collective in progress, up to the mark */
    /* The ticks up to which time has been counted. */
    _Atomic uint64_t collective_mark, message_mark;
} team_meter_t;

typedef struct team_state {
    _Atomic tutti_status_t status; /* set once, under context->watch and after `error` */

    /* Written under context->lock, and read by the monitor without it. */
    _Atomic uint64_t finished; /* collectives up to this number have ended; later ones may too */
    _Atomic uint64_t p2p_wait; /* the message_id of its oldest send or receive in progress, or 0 */
    /* The number of a collective, or the message_id, for which a thread waits without a time limit
     * of its own; else 0. */
    _Atomic uint64_t blocked_sequence, blocked_message;
    history_t history;
    team_meter_t meter;

    /* The control plane's, under context->watch: the public call whose agreement is under way, or
     * NULL; and when it was made, by the context's clock. */
    const char *agreeing_in;
    double agreeing_since;

    /* Constant. */
    tutti_group_t group;
    context_t *context;
    rank_map_t *rank_map;

    /* Under context->watch. */
    list_t link, changed_link;
    hash_link_t id_link;
    struct team_watch *watch; /* the monitor's own */
    char error[ERROR_BYTES];
} team_state_t;

/* ---- The table of teams. All with context->watch. ---- */

void team_state_add(team_state_t *team);
void team_state_remove(team_state_t *team);
team_state_t *team_state_find(const context_t *context, uint64_t id);

#define FOR_EACH_TEAM(team, context) LIST_FOR_EACH (team, &(context)->teams, team_state_t, link)

/* Makes the team's calls look at it again, and wakes the rank: the team has failed, a member has
 * departed or is gone, or an agreement has come to an end. Nothing polls for these. */
void team_state_changed(team_state_t *team);
/* The next such team, or NULL. */
team_state_t *team_state_take_changed(context_t *context);

/* The rank in the group of a rank in the world, or -1. */
int group_rank_of(const tutti_group_t *group, int world_rank);

#endif
