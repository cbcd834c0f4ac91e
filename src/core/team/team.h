/* A team: a rank map, an id, a sequence number and a score table. */
#ifndef CORE_TEAM_TEAM_H
#define CORE_TEAM_TEAM_H

#include "core/context/context.h"
#include "core/control/history.h"

enum { CACHED_PLANS = 4 };

/* What team libraries see as a call's sequence number is this far ahead, so that the short forms in
 * tags and signatures wrap within the first calls of every team. */
#define SEQUENCE_OFFSET ((uint64_t)NEAR_WRAP_32)

struct tutti_team {
    tutti_group_t group; /* first, so that a team library's pointer to it leads back here */
    context_t *context;
    tutti_team_t *owner; /* itself, or for a library's sub-team the user's team that it serves */
    _Atomic tutti_status_t status; /* the owner's counts; set once, after `error` */

    /* Under context->lock. */
    int references;
    bool destroyed;
    double timeout;
    bool high_priority;
    tutti_request_t *current; /* the collective that is running */
    list_t queue;             /* those behind it */
    const score_entry_t *last_entry;
    score_table_t scores;
    score_entry_t
        exchange_entry; /* for the core's own allgathers; no name if there is no transport */
    unsigned open_libs, barred_libs;
    int connecting_lib;
    void *lib_states[MAX_LIBS];
    plan_runner_t runner;
    struct {
        const score_entry_t *entry;
        plan_t plan;
    } plans[CACHED_PLANS];
    unsigned next_plan;
    list_t sub_teams, sibling;
    struct {
        uint64_t *keys; /* pairs: a list and label, and how often it has been created */
        size_t count, capacity;
    } created;
    unsigned shrinks;
    tutti_team_t *graph_team; /* for the collectives that graphs replay */

    /* Written under context->lock, read by the monitor without it. */
    history_t history;
    _Atomic uint64_t finished; /* collectives that have ended */
    _Atomic uint64_t p2p_wait; /* a send or receive in progress, packed by p2p_pack; or 0 */

    /* Under context->watch; the rank map's names also under context->lock. */
    list_t link;
    rank_map_t *rank_map;
    struct team_watch *watch;
    char error[ERROR_BYTES];
};

static inline tutti_status_t team_status(const tutti_team_t *team)
{
    return atomic_load_explicit(&team->owner->status, memory_order_acquire);
}

/* Sets the calling thread's error from the team's, and returns its status. */
tutti_status_t team_report(const tutti_team_t *team);

/* All with context->lock. `world_ranks` is copied. A new team has one reference, which
 * team_destroy gives up. */
tutti_team_t *team_new(context_t *context, tutti_team_t *owner, uint64_t id, const int *world_ranks,
                       int size, const char *name);
void team_release(tutti_team_t *team);
void team_destroy(tutti_team_t *team);
/* At exit: ends all calls and tells the peers how far each team got. */
void teams_retire(context_t *context);

/* The rank in the team of a rank in the world, or -1. */
int team_rank_of(const tutti_team_t *team, int world_rank);

/* "library/algorithm", and "@radix" unless that is 2. */
void team_name_entry(const tutti_team_t *team, const score_entry_t *entry, char *name,
                     size_t capacity);

/* With context->watch. */
tutti_team_t *team_find(context_t *context, uint64_t id);

#define FOR_EACH_TEAM(team, context)                                                            \
    for (list_t *bucket = (context)->teams; bucket < (context)->teams + TEAM_BUCKETS; bucket++) \
        LIST_FOR_EACH (team, bucket, tutti_team_t, link)

/* failure.c. These fail the team on every rank unless it has failed before, and return the status
 * that it has now. They take context->watch; team_fail_watched expects it. */
tutti_status_t team_fail(tutti_team_t *team, tutti_status_t status, const char *format, ...)
    PRINTF_LIKE(3, 4);
tutti_status_t team_fail_watched(tutti_team_t *team, tutti_status_t status, const char *format, ...)
    PRINTF_LIKE(3, 4);
tutti_status_t team_fail_mismatch(tutti_team_t *team, uint64_t sequence, tutti_signature_t mine,
                                  int world_rank, tutti_signature_t theirs);
/* This rank's part of a failure, with context->watch: logs, dumps, and ends the waits. */
void team_mark_failed(tutti_team_t *team, tutti_status_t status, uint64_t incident,
                      const char *text);
/* The same without a word, for a failure that concerns nobody else. */
void team_mark_closed(tutti_team_t *team, const char *text);

/* creation.c. */
typedef struct creation creation_t;
tutti_status_t creation_begin_world(context_t *context, bootstrap_t *boot, creation_t **creation);
tutti_status_t creation_finish_world(creation_t *creation, tutti_status_t so_far,
                                     tutti_team_t **world);
tutti_status_t creation_sub_team(tutti_team_t *parent, int barred_lib, const int *ranks, int size,
                                 tutti_team_t **team, tutti_request_t **request);

/* team_libs.c: the steps of making a team, between which the ranks exchange process infos. */
size_t team_infos_bytes(const context_t *context);
void team_open_libs(tutti_team_t *team, void *info);
tutti_status_t team_connect_libs(tutti_team_t *team, const void *infos);
void team_close_libs(tutti_team_t *team);

#endif
