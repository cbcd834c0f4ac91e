/* The machine's state, and what its parts offer each other. Each part uses only those declared
 * above it, and facts, links and waves lie below them all. */
#ifndef CORE_CONTROL_PROTOCOL_INTERNAL_H
#define CORE_CONTROL_PROTOCOL_INTERNAL_H

#include "core/control/protocol/allocation.h"
#include "core/control/protocol/waves.h"

/* Marks a test or a step that only a fault makes necessary. The simulator can take each out, and
 * must then find a seed that fails. */
#ifdef CONTROL_SIMULATED
bool control_has_safeguard(const char *name);
#define SAFEGUARD(name) control_has_safeguard(#name)
#else
#define SAFEGUARD(name) true
#endif

/* A peer that has left a message or a connect unanswered for this long is taken to be stopped, and
 * is gone round. That is never held against it. */
#define UNRESPONSIVE_SECONDS 1.5

/* Of a team's agreements of one use; a rank that falls further behind is overtaken. */
enum { KEPT_DECISIONS = 8 };

/* Why ranks are absent. detector.c has what each means. */
typedef enum {
    LOSS_LEFT,
    LOSS_DEAD,
    LOSS_DEAD_OWING,
    LOSS_SILENT,
    LOSS_REFUSING,
    LOSS_REJECTING,
    LOSS_ENDED,
    LOSS_VANISHED,
    LOSS_CAUSES
} loss_t;

/* The grow whose claim a rank has seen last, and what was free before that. */
typedef struct {
    uint64_t team, attempt;
    int first_rank;
} claimant_t;

/* A stall query of this rank's. */
typedef struct {
    double asked_at;
    double stack_due; /* when it stops waiting for a present stack; 0 until it begins to */
} asking_t;

struct control {
    const control_port_t *port;
    void *arg;
    uint64_t job_id;
    int rank;
    double silence_limit;
    double now, due, next_tick;
    bool is_loading, is_ticking, is_leaving;
    uint64_t leave_serial; /* of the fact that says so */
    bool is_broken;        /* by a lack of memory */

    facts_t facts;
    list_t links, waves;
    uint64_t link_count; /* so far */
    int closed_links;    /* since the waves last looked */

    /* Ranks. */
    int size;
    rank_set_t present; /* with this one */
    rank_set_t absent[LOSS_CAUSES];
    rank_set_t gone; /* those of the absent that are out of every majority */
    uint64_t losses; /* counts the changes of `absent` */
    bool saw_leave;
    bool has_missed_votes; /* a link has ended while its peer owed some */
    bool has_caught_up;    /* a newcomer has not, until one of its elders owes it no votes */
    int elders;            /* the ranks below this were in the job before it */

    double outcasts_due; /* outcasts.c: when a rejection is next to be judged, or INFINITY */

    /* ring.c. */
    list_t connects;
    bool ring_has_changed, needs_first_links;

    /* teams.c. */
    hash_table_t teams_by_id;
    list_t teams;
    list_t ticking_teams;           /* those with other members, until they fail */
    list_t *next_to_tick;           /* in that list; its head between ticks */
    list_t waiting_teams;           /* those with a call in progress at their last tick */
    bool has_posted, stays_blocked; /* some team, in this tick */
    double moved_while_blocked_at;  /* so another thread makes calls */

    list_t to_compare; /* compare.c: teams */

    uint64_t query_count; /* stall.c: the highest of the job that this rank has seen */
    asking_t for_dump;

    /* survey.c: how often this rank has asked, in all and for the survey that is under way. */
    uint64_t survey_count;
    int survey_askings;

    /* votes.c, admission.c and agreement.c. */
    rank_set_t left_out; /* of some shrink */
    rank_set_t admitted;
    int next_rank; /* above all that have been claimed for newcomers */
    claimant_t claimant;
    list_t agreements; /* the first of each team and use */
};

typedef struct team_watch {
    team_state_t *team;
    hash_link_t id_link;
    list_t link, tick_link, waiting_link, compare_link;
    rank_set_t members;

    uint64_t seen_posted, seen_finished, seen_blocked; /* at the last tick */
    int stalled_ticks; /* for how long the same call has been the oldest in progress */
    int resends_in;    /* ticks; see RESEND_TICKS */
    bool compares_widely;

    rank_set_t departed; /* have destroyed the team, or have left without making it */
    uint64_t horizon;    /* the calls that all departed members have finished */
    int horizon_rank;    /* the one that finished fewest */

    asking_t asking; /* this rank's last stall query about the team, for a timeout or a warning */

    list_t agreements[AGREEMENT_USES]; /* in the order of the calls */
    uint64_t attempts[AGREEMENT_USES]; /* that this rank has seen through */
    uint64_t entered[AGREEMENT_USES];  /* 1 more than the last that gave this rank a team, or 0 */
} team_watch_t;

static inline void control_wake_at(control_t *control, double time)
{
    control->due = min_double(control->due, time);
}

/* Whether that time has come. If not, control_run will be due then. */
static inline bool control_is_due(control_t *control, double time)
{
    if (control->now < time)
        control_wake_at(control, time);
    return control->now >= time;
}

static inline bool control_is_broken(control_t *control)
{
    return control->is_broken |= allocation_take_failure();
}

/* When many ranks could take the lead in something, each waits for this many units, by its position
 * among them, and the first to send keeps the rest from sending. It is log2(1 + position), with
 * straight lines between the powers of two. */
static inline double turn_of(int position)
{
    int bits = 31 - __builtin_clz((unsigned)position + 1);
    return bits - 1 + (double)(position + 1) / (1 << bits);
}

/* ---- ring.c ---- */

/* A connect that is under way, or is to be tried again. */
typedef struct {
    list_t link;
    int rank;
    bool is_under_way, was_tried, is_detour;
    double began_at, tried_at;
    double suspect_since; /* when its link or a connect first failed, or INFINITY */
    bool link_broke;
} connect_t;

connect_t *ring_find_connect(const control_t *control, int rank);
/* Returns it, new or not; NULL for lack of memory. */
connect_t *ring_add_connect(control_t *control, int rank);
void ring_forget_connect(control_t *control, int rank);
void ring_start_connects(control_t *control, bool is_tick);
void ring_repair(control_t *control);
/* The link on which a letter gets closest to that rank, or NULL. */
control_link_t *ring_route(const control_t *control, int rank);
void ring_free(control_t *control);

/* ---- teams.c ---- */

extern const fact_ops_t failure_facts, departure_facts;

team_watch_t *teams_find(const control_t *control, uint64_t id);
team_watch_t *teams_add(control_t *control, team_state_t *team);
void teams_remove(control_t *control, team_watch_t *watch);
/* On all ranks. */
void teams_fail(control_t *control, const team_watch_t *watch, tutti_status_t status,
                const char *format, ...) PRINTF_LIKE(4, 5);
/* Those ranks have just become absent for that cause. */
void teams_lose(control_t *control, rank_set_t ranks, loss_t cause);
void teams_stop_ticking(control_t *control, team_watch_t *watch);
/* Fails the team if its calls need a member that has departed or vanished. */
void teams_check_departures(control_t *control, team_watch_t *watch);
/* Whether one of those members of a team may still need to hear of it. */
bool teams_has_listeners(const control_t *control, uint64_t id, rank_set_t members);

/* ---- detector.c ---- */

extern const fact_ops_t loss_facts, shortage_facts;

bool detector_is_absent(const control_t *control, int rank);
/* Publishes the loss, for all ranks. */
void detector_declare(control_t *control, rank_set_t ranks, loss_t cause);
/* Applies the loss on this rank alone. */
void detector_lose(control_t *control, rank_set_t ranks, loss_t cause);
/* That rank has no memory left. `shortage` names the limit that it has reached, or is empty. */
void detector_handle_give_up(control_t *control, int rank, const char *shortage, size_t bytes);
/* The `shortage` with which that rank gave up, or NULL. */
const char *detector_shortage_of(const control_t *control, int rank);

/* ---- outcasts.c, which the detector uses in turn ---- */

extern const fact_ops_t rejection_facts;

/* That rank has rejected this one's connect. */
void outcasts_declare(control_t *control, int rejecting);
void outcasts_tick(control_t *control);

/* ---- compare.c ---- */

void compare_queue(control_t *control, team_watch_t *watch, bool is_stalled);
void compare_send(control_t *control);
void compare_handle_letter(control_t *control, const char *data, size_t bytes);

/* ---- stacks.c ---- */

extern const fact_ops_t stack_facts;

/* Gets that rank's stack from after `since` into an array of SHOWN_STACK_BYTES, or leaves that
 * empty if it does not come in time. False while it is still awaited. */
bool stacks_fetch(control_t *control, asking_t *asking, double since, int rank, char *stack);

/* ---- stall.c ---- */

extern const fact_ops_t query_facts, warning_facts;

/* ---- survey.c ---- */

extern const fact_ops_t survey_facts;

/* ---- cards.c and admission.c ---- */

extern const fact_ops_t card_facts, newcomer_facts;

/* A newcomer's first. False if another has been given that rank. */
bool cards_admit(control_t *control, int rank, uint64_t name, const void *card, size_t bytes);

/* ---- votes.c and agreement.c ---- */

extern const fact_ops_t ballot_facts, proposal_facts, decision_facts;

/* Returns whether one of them has ended. */
bool agreements_advance(control_t *control);
void agreements_add_team(control_t *control, team_watch_t *watch);
void agreements_remove_team(team_watch_t *watch);

#endif
