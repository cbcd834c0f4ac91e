/* Between the parts of the monitor. Everything here expects context->watch. */
#ifndef CORE_CONTROL_INTERNAL_H
#define CORE_CONTROL_INTERNAL_H

#include "core/control/monitor.h"

#define TICK_SECONDS 0.25

/* A dead rank is known to be gone. One that is cut off may live on beyond a split network. One
 * that has vanished is gone too, but may have left in order: its leave message is lost if all who
 * heard it leave as well. */
typedef enum { PEER_PRESENT, PEER_LEFT, PEER_VANISHED, PEER_DEAD, PEER_CUT_OFF } peer_state_t;

typedef enum {
    CONTROL_FAILURE,    /* a status and a text */
    CONTROL_LOSS,       /* a rank and its state */
    CONTROL_DEPARTURES, /* pairs of a team and the last call made on it */
    CONTROL_LEAVE,      /* the same, and the origin leaves the job */
    CONTROL_SHRINK,
    CONTROL_QUESTION, /* from here on, news is not worth repeating to a new neighbour */
    CONTROL_REPORT,
    CONTROL_DUMP,
    CONTROL_HISTORY /* routed to one rank, and may be dropped */
} control_kind_t;

typedef struct {
    int32_t kind, origin, target;
    uint32_t bytes; /* that follow */
    uint64_t serial, team;
} control_message_t;

typedef struct {
    uint64_t newest, window; /* bit i: serial newest - i has been seen */
    _Atomic unsigned char state;
    bool broke_off;       /* a link to it ended without a leave message */
    double suspect_since; /* when a call to it first failed, or 0 */
    struct report *report;
} peer_watch_t;

typedef struct monitor {
    context_t *context;
    overlay_t *overlay;
    pthread_t thread;
    bool running, stopping, saw_leave;
    int poke, dump_socket;
    peer_watch_t *peers;
    uint64_t serial;
    list_t kept; /* news for new neighbours and new teams */
    size_t kept_bytes;
    buffer_t departures;
    list_t shrinks;
    double dump_asked_at, answered_at;
    uint64_t answered_team;
} monitor_t;

typedef struct team_watch {
    bool *departed; /* by rank; NULL until one has */
    int departed_count;
    uint64_t horizon; /* the last call that all departed ranks made */
    int horizon_rank;
    uint64_t compared, seen_finished;
    int stalled_ticks;
} team_watch_t;

/* news.c. */
void control_broadcast(monitor_t *monitor, control_kind_t kind, uint64_t team, const void *payload,
                       size_t bytes);
void control_send(monitor_t *monitor, control_kind_t kind, int target, uint64_t team,
                  const void *payload, size_t bytes);
void control_read(monitor_t *monitor, link_t *link);
void control_repeat(monitor_t *monitor, link_t *link);
void control_release_held(monitor_t *monitor);
/* The oldest kept news of that kind about a team, or NULL. */
const control_message_t *control_find(const monitor_t *monitor, control_kind_t kind, uint64_t team);
void control_free(monitor_t *monitor);

/* monitor.c. */
void monitor_handle(monitor_t *monitor, const control_message_t *message);
void monitor_poke(monitor_t *monitor);

/* fates.c. */
void detector_handle(monitor_t *monitor, const control_message_t *message);
void detector_link_ended(monitor_t *monitor, link_t *link);
void detector_unreachable(void *monitor, int rank, int error);
void detector_tick(monitor_t *monitor);
void detector_tick_team(tutti_team_t *team);
void detector_send_departures(monitor_t *monitor, control_kind_t kind);
/* Whether a member has destroyed the team, left or died. */
bool detector_is_gone(const tutti_team_t *team, int rank);

/* compare.c. */
void compare_tick_team(tutti_team_t *team);
void compare_handle(tutti_team_t *team, const control_message_t *message);

/* inquiry.c. */
void stall_handle(monitor_t *monitor, const control_message_t *message);

/* shrink.c. */
void shrink_handle(tutti_team_t *team, const control_message_t *message);
void shrink_advance(monitor_t *monitor);
void shrink_forget(tutti_team_t *team);

#endif
