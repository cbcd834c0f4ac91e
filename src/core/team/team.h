/* A team: a rank map, an id, its libraries and a score table. Unless it says otherwise, every
 * function here expects context->lock. */
#ifndef CORE_TEAM_TEAM_H
#define CORE_TEAM_TEAM_H

#include "core/context/team_state.h"
#include "core/select/score.h"

enum { TEAM_MAGIC = 0x7ea30001 };

struct tutti_team {
    tutti_group_t group; /* first, so that a team library's pointer to it leads back here */
    atomic_uint magic;   /* until its last reference has gone */
    context_t *context;
    tutti_team_t *owner; /* itself, or for a library's sub-team the user's team that it serves */
    team_state_t *state; /* the owner's */
    rank_map_t *rank_map;

    int references;
    bool destroyed;
    bool high_priority;
    bool has_launchers; /* some of its calls would choose one */
    double timeout;
    /* For reductions that do not say, which read these without the lock. */
    _Atomic tutti_order_t order;
    _Atomic tutti_compression_t compression; /* 0 or a format */

    score_table_t scores;
    const score_entry_t *last_entry;
    score_entry_t exchange_entry; /* for the core's own allgathers; no name without a transport */
    unsigned open_libs, barred_libs;
    int connecting_lib;
    void *lib_states[MAX_LIBS];

    struct team_calls *calls; /* the request part's, in one allocation */

    /* The membership part's. */
    list_t sub_teams, sibling;
    tutti_team_t *graph_team; /* for the collectives that graphs replay */
    list_t creation_counts;
    hash_table_t creation_counts_by_key;
    uint64_t queue; /* of newcomers, which shrink and grow hand on */
    uint64_t grows_posted, grows_moved;
};

/* ---- team.c ---- */

enum { TEAM_SETTINGS = 4 };
extern const setting_t team_settings[TEAM_SETTINGS];

/* `world_ranks` is copied. A new team has one reference, and no libraries yet. NULL for lack of
 * memory. */
tutti_team_t *team_new(context_t *context, tutti_team_t *owner, uint64_t id, const int *world_ranks,
                       int size, const char *name);
/* Sets one of team_settings to a value that setting_parse has given. */
void team_take_setting(tutti_team_t *team, setting_t setting, double value);
void team_inherit_settings(tutti_team_t *team, const tutti_team_t *parent);
void team_release(tutti_team_t *team);
/* Takes a user's team out of the monitor's sight, and fails it on this rank alone. */
void team_withdraw(tutti_team_t *team, const char *why);

tutti_team_t *team_of_state(team_state_t *state);

/* No lock, for these. */
tutti_status_t team_refuse_handle(const tutti_team_t *team);

static inline bool team_is_valid(const tutti_team_t *team)
{
    return team && atomic_load_explicit(&team->magic, memory_order_relaxed) == TEAM_MAGIC;
}

/* Whether the caller's pointer may be followed. If not, the thread's error says why. */
static inline tutti_status_t team_check_handle(const tutti_team_t *team)
{
    if (UNLIKELY(!team_is_valid(team)))
        return team_refuse_handle(team);
    return UNLIKELY(context_is_inherited(team->context)) ? context_refuse_child() : TUTTI_OK;
}

/* That, and takes the lock unless it returns an error. Another thread may destroy the team while
 * this one waits for the lock, so the handle is checked again. */
tutti_status_t team_enter(const tutti_team_t *team);

static inline tutti_status_t team_status(const tutti_team_t *team)
{
    return atomic_load_explicit(&team->state->status, memory_order_acquire);
}

/* Sets the calling thread's error from the team's, and returns its status. */
tutti_status_t team_report(const tutti_team_t *team);

/* This rank, and those that are other threads of its process. */
int team_ranks_in_process(const tutti_team_t *team);

/* "library/algorithm", and "@radix" unless that is 2. */
void team_name_entry(const tutti_team_t *team, const score_entry_t *entry, char *name,
                     size_t capacity);

/* ---- team_libs.c: the steps of making a team, with exchanges between them ---- */

/* Takes the calling thread's GPU for the rank's. A thread that has none changes nothing. */
void team_note_gpu(context_t *context);
size_t team_infos_bytes(const context_t *context);
void team_open_libs(tutti_team_t *team, void *own_infos);
/* Call it for as long as it is in progress. It finishes the score table; an error fails the team.
 */
tutti_status_t team_connect_libs(tutti_team_t *team, const void *all_infos);
/* During that. */
void team_add_candidate(tutti_team_t *team, const tutti_candidate_t *candidate);
/* Finishes the score table. False for lack of memory. */
bool team_apply_rules(tutti_team_t *team, const tune_rules_t *rules, int host_count);
/* Given every rank's score_hash. An error is the thread's, and the same on all ranks. */
tutti_status_t team_check_scores(const tutti_team_t *team, const uint64_t *hashes);
void team_close_libs(tutti_team_t *team);

#endif
