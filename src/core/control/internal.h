/* Between the parts of the monitor. Everything here expects context->watch. */
#ifndef CORE_CONTROL_INTERNAL_H
#define CORE_CONTROL_INTERNAL_H

#include "core/control/monitor.h"

#define TICK_SECONDS 0.25

/* A dead rank is known to be gone. One that is cut off may live on beyond a split network. One
 * that has vanished is gone too, but may have left in order: its farewell is lost if all who heard
 * it leave as well. */
typedef enum { FATE_PRESENT, FATE_LEFT, FATE_VANISHED, FATE_DEAD, FATE_CUT_OFF } fate_t;

typedef enum {
    NEWS_FAILURE,    /* a status and a text */
    NEWS_LOSS,       /* a rank and its fate */
    NEWS_DEPARTURES, /* pairs of a team and the last call made on it */
    NEWS_FAREWELL,   /* the same, and the origin leaves the job */
    NEWS_SHRINK,
    NEWS_QUESTION, /* from here on, news is not worth repeating to a new neighbour */
    NEWS_REPORT,
    NEWS_DUMP,
    NEWS_HISTORY /* routed to one rank, and may be dropped */
} news_kind_t;

typedef struct {
    int32_t kind, origin, target;
    uint32_t bytes; /* that follow */
    uint64_t serial, team;
} news_t;

typedef struct {
    uint64_t newest, window; /* bit i: serial newest - i has been seen */
    _Atomic unsigned char fate;
    bool broke_off;       /* a link to it ended without a farewell */
    double suspect_since; /* when a call to it first failed, or 0 */
    struct report *report;
} peer_watch_t;

typedef struct monitor {
    context_t *context;
    mesh_t *mesh;
    pthread_t thread;
    bool running, stopping, heard_farewell;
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
void news_flood(monitor_t *monitor, news_kind_t kind, uint64_t team, const void *payload,
                size_t bytes);
void news_send(monitor_t *monitor, news_kind_t kind, int target, uint64_t team, const void *payload,
               size_t bytes);
void news_read(monitor_t *monitor, link_t *link);
void news_repeat(monitor_t *monitor, link_t *link);
void news_release_held(monitor_t *monitor);
/* The oldest kept news of that kind about a team, or NULL. */
const news_t *news_find(const monitor_t *monitor, news_kind_t kind, uint64_t team);
void news_free(monitor_t *monitor);

/* monitor.c. */
void monitor_hear(monitor_t *monitor, const news_t *news);
void monitor_poke(monitor_t *monitor);

/* fates.c. */
void fates_hear(monitor_t *monitor, const news_t *news);
void fates_link_ended(monitor_t *monitor, link_t *link);
void fates_unreachable(void *monitor, int rank, int error);
void fates_tick(monitor_t *monitor);
void fates_tick_team(tutti_team_t *team);
void fates_send_departures(monitor_t *monitor, news_kind_t kind);
/* Whether a member has destroyed the team, left or died. */
bool fates_is_gone(const tutti_team_t *team, int rank);

/* compare.c. */
void compare_tick_team(tutti_team_t *team);
void compare_hear(tutti_team_t *team, const news_t *news);

/* inquiry.c. */
void inquiry_hear(monitor_t *monitor, const news_t *news);

/* shrink.c. */
void shrink_hear(tutti_team_t *team, const news_t *news);
void shrink_advance(monitor_t *monitor);
void shrink_forget(tutti_team_t *team);

#endif
