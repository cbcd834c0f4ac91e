/* Between the parts of the monitor. Each part uses only those declared above it, and everything
 * here expects context->watch. */
#ifndef CORE_CONTROL_INTERNAL_H
#define CORE_CONTROL_INTERNAL_H

#include "core/control/failure.h"
#include "core/control/monitor.h"
#include "core/control/overlay.h"

#define TICK_SECONDS 0.25

typedef enum {
    CONTROL_FAILURE,    /* a team has failed: a status and a text */
    CONTROL_LOSS,       /* a rank is lost: the rank and its peer state */
    CONTROL_DEPARTURES, /* the origin has destroyed teams: each with its finished calls */
    CONTROL_LEAVE,      /* the same, and the origin leaves the job */
    CONTROL_SHRINK,     /* a step of an agreement */
    CONTROL_QUERY,      /* a stall query about a team */
    CONTROL_REPORT,     /* a progress report, in answer to one */
    CONTROL_DUMP,       /* every rank is to write a dump */
    CONTROL_HISTORY,    /* the origin's calls on a team, for one rank to compare */
    CONTROL_KINDS
} control_kind_t;

typedef struct {
    int32_t kind, origin;
    int32_t target;  /* -1 in a broadcast */
    uint32_t bytes;  /* of the payload that follows */
    uint64_t serial; /* counts the origin's broadcasts */
    uint64_t team;   /* its id, or 0 */
} control_message_t;

typedef struct monitor monitor_t;

struct monitor {
    context_t *context;
    pthread_t thread;
    bool running, stopping;
    int wake_fd, dump_socket;
    double dump_asked_at;
    list_t ticking_teams; /* of team_watch_t: those with other members, until they fail */
    list_t *next_to_tick; /* in that list; its head between ticks */

    /* messages.c. */
    void (*handle)(monitor_t *monitor, const control_message_t *message);
    uint64_t serial;
    list_t kept;                /* broadcasts for new links and new teams, oldest first */
    hash_table_t kept_failures; /* the first of those for each team */
    size_t kept_bytes;
    bool holds_messages;

    /* detector.c. */
    buffer_t departures; /* not yet broadcast */
    bool saw_leave;

    /* stall.c. */
    list_t waiting_teams; /* of team_watch_t: those with a call in progress at their last tick */
    double reported_at;
    uint64_t reported_team;

    /* agreement.c. */
    list_t open_shrinks; /* that this rank has called, and that have not ended */
};

typedef struct team_watch {
    team_state_t *team;
    list_t tick_link, waiting_link;
    uint64_t seen_finished; /* at the last tick */
    uint64_t compared;      /* calls posted when the history was last sent */
    int stalled_ticks;      /* for how long the same call has been the oldest in progress */
    int departed_count;
    bool *departed;   /* by rank; NULL until a member has */
    uint64_t horizon; /* the calls that all departed members have finished */
    int horizon_rank; /* in the world: the one that finished fewest */
    list_t shrinks;
    struct answer *answers; /* to stall queries, by rank; NULL until there has been one */
} team_watch_t;

/* For an index that is at most one turn outside a ring. */
static inline int ring_wrap(int index, int size)
{
    return (index + size) % size;
}

/* ---- messages.c ---- */

/* Ends the monitor thread's sleep. */
void control_wake(monitor_t *monitor);
void control_broadcast(monitor_t *monitor, control_kind_t kind, uint64_t team, const void *payload,
                       size_t bytes);
void control_send(monitor_t *monitor, control_kind_t kind, int target, uint64_t team,
                  const void *payload, size_t bytes);
/* Forwards what has arrived on the link, and gives monitor->handle what is for this rank. */
void control_receive(monitor_t *monitor, link_t *link);
/* Sends the kept broadcasts on a new link, which gets all others from then on. */
void control_replay(monitor_t *monitor, link_t *link);
void control_release_held(monitor_t *monitor);
/* The kept CONTROL_FAILURE of a team, or NULL. */
const control_message_t *control_find_failure(const monitor_t *monitor, uint64_t team);
void control_free(monitor_t *monitor);

/* ---- failure.c ---- */

/* team_state_fail and team_state_fail_mismatch, for callers that hold context->watch. */
void failure_raise(team_state_t *team, tutti_status_t status, const char *format, ...)
    PRINTF_LIKE(3, 4);
void failure_raise_mismatch(team_state_t *team, uint64_t sequence, tutti_signature_t mine,
                            int world_rank, tutti_signature_t theirs);
/* Fails the team on this rank alone, for a cause that the others learn of by themselves. */
void failure_apply(team_state_t *team, tutti_status_t status, uint64_t incident, const char *text);
void failure_handle(team_state_t *team, const control_message_t *message);

/* ---- detector.c ---- */

void detector_handle_loss(monitor_t *monitor, const control_message_t *message);
void detector_handle_departures(monitor_t *monitor, const control_message_t *message);
void detector_link_ended(monitor_t *monitor, link_t *link);
void detector_unreachable(void *monitor, int rank, int error);
void detector_repair_overlay(monitor_t *monitor);
void detector_catch_up(team_state_t *team);
void detector_tick_team(team_state_t *team);
void detector_queue_departure(team_state_t *team);
/* `kind` is CONTROL_DEPARTURES or CONTROL_LEAVE. */
void detector_send_departures(monitor_t *monitor, control_kind_t kind);
/* Whether a member has destroyed the team, left or died. One that is cut off has not. */
bool detector_is_gone(const team_state_t *team, int rank);

/* ---- compare.c ---- */

void compare_tick_team(team_state_t *team, uint64_t posted);
void compare_handle(team_state_t *team, const control_message_t *message);

/* ---- stall.c ---- */

void stall_handle_query(monitor_t *monitor, const control_message_t *message);
void stall_handle_report(monitor_t *monitor, const control_message_t *message);

/* ---- agreement.c ---- */

void shrink_handle(team_state_t *team, const control_message_t *message);
void shrink_advance(monitor_t *monitor);
void shrink_forget(team_state_t *team);

/* ---- monitor.c: the steps of the thread's loop, which tests also take without a thread ---- */

/* Handles what overlay_poll has brought in. */
void monitor_serve(monitor_t *monitor);
/* Does a part of a tick, beginning one if none is under way. Returns whether the tick is over. */
bool monitor_tick(monitor_t *monitor);

#endif
