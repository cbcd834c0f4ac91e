/* One rank's control plane, as a state machine. It makes no system call and takes no lock: its
 * owner passes in the network, as a port, and the time. The monitor runs it over sockets, and
 * test/simulator runs thousands in one process.
 *
 * Ranks are linked to O(log n) others, and three things travel over the links:
 *
 *   facts     what stays true: a rank is lost, a team has failed, an agreement is decided. All
 *             reports of one incident are one fact, which crosses each link once. See facts.h.
 *   waves     a question that goes down a tree, and answers that are merged on their way up it.
 *             Stall queries, surveys and agreements use them. See waves.h.
 *   letters   messages to one rank, for comparing histories.
 *
 * After any other function, the owner calls control_advance. Ranks are those of the world, unless
 * it says otherwise. The port's functions must not call back into the state machine. */
#ifndef CORE_CONTROL_PROTOCOL_CONTROL_H
#define CORE_CONTROL_PROTOCOL_CONTROL_H

#include <inttypes.h>

#include "core/context/peers.h"
#include "core/context/team_state.h"
#include "core/control/protocol/rank_set.h"
#include "utils/buffer.h"

#define TICK_SECONDS 0.25

/* Flow control keeps less than this on its way over a link, so a socket never fills. */
#define CONTROL_LINK_BYTES (48 * KIB)

/* A rank, its call and the call's number, and then the same of another. */
#define MISMATCH_FORMAT \
    "the ranks made different calls: %s called %s as #%" PRIu64 ", but %s called %s as #%" PRIu64

/* Leaves room in team->error for the team's name and the dump's path. */
enum { FAILURE_TEXT_BYTES = ERROR_BYTES - 768 };

typedef struct control control_t;
typedef struct control_link control_link_t;

/* How a link has ended, or why a connect has failed. */
typedef enum {
    END_CLOSED,   /* the peer's end was closed, and all that it had sent has been delivered */
    END_RESET,    /* reset or refused over the network, which a firewall can fake */
    END_SILENT,   /* the peer's host has not answered */
    END_NO_SUCH,  /* a connect: this rank's own host says that there is no such process */
    END_REJECTED, /* a connect: the peer is there, and control_accepts is false on it */
    END_OWN_FAULT /* this rank is short of something, such as descriptors */
} link_end_t;

/* The result of a grow. It is good until the port's function returns. */
typedef struct {
    uint64_t parent, attempt; /* the team that has grown, and which of its grows this was */
    int size;                 /* of the new team */
    const int *ranks;         /* its members in order, of which the last `count` are newcomers */
    int count;
    const uint64_t *names; /* of those */
} admission_t;

typedef struct {
    /* Sends one segment, which is the head and then the body. A link delivers segments whole and in
     * order. */
    void (*send)(void *arg, void *connection, const void *head, size_t head_bytes, const void *body,
                 size_t body_bytes);
    /* It ends in control_add_link or control_connect_failed: within `seconds` if the host is
     * silent, and never while the rank is only stopped. False if it cannot be tried now. */
    bool (*connect)(void *arg, int rank, double seconds);
    /* Once for each link, whichever end has ended it. What was sent is still delivered. */
    void (*close)(void *arg, void *connection);
    /* For how long the peer's host has not been heard. One that is up, even with the rank stopped,
     * is heard at least every quarter of the silence limit. 0 within a host. */
    double (*quiet_seconds)(void *arg, void *connection);

    /* Equal for the ranks that drop off the network together. */
    uint64_t (*machine_of)(void *arg, int rank);
    rank_name_t (*name_of)(void *arg, int rank);

    void (*peer_changed)(void *arg, int rank, peer_state_t state);
    /* Only for a team whose status is TUTTI_OK, which it must set. `incident` is the same on all
     * ranks, and for all teams that fail for one cause. */
    void (*fail_team)(void *arg, team_state_t *team, tutti_status_t status, uint64_t incident,
                      const char *text);
    /* A member has departed or is lost, or one of the team's agreements has ended. */
    void (*team_changed)(void *arg, team_state_t *team);
    /* On one of the callers of an agreement that has waited for long. */
    void (*warn)(void *arg, team_state_t *team, const char *text);
    /* On every rank of the job, for a grow that has admitted newcomers. */
    void (*admitted)(void *arg, const admission_t *admission);
    void (*card_changed)(void *arg, int rank);
    /* Rank `origin` has called control_request_dumps. */
    void (*dump_requested)(void *arg, int origin);
    /* Whether the owner answers control_wants_stack. */
    bool (*has_stack)(void *arg);
    /* Writes this rank's answer to a survey, as text. The asker has none from `missing`. */
    void (*report)(void *arg, rank_set_t missing, buffer_t *out);
} control_port_t;

typedef struct {
    const control_port_t *port;
    void *arg;
    uint64_t job_id; /* the same on all ranks */
    int rank;
    int founders;         /* ranks below this began the job; a newcomer's is not */
    double silence_limit; /* in seconds, after which a host is lost */
} control_config_t;

/* ---- The machine ---- */

/* NULL for lack of memory. */
control_t *control_create(const control_config_t *config, double now);
/* Its teams must have been removed. It closes no link. */
void control_destroy(control_t *control);

/* Moves the clock on. It never goes back, and leaves out time in which the process did not run. */
void control_set_time(control_t *control, double now);
/* Acts on all that has happened, and sends what there is room for. It neither connects nor closes.
 * Returns when control_run is due. */
double control_advance(control_t *control);
/* Only sends. */
void control_flush(control_t *control);
/* As control_advance, with the connects, the closes and the ticks. It may be due again at once,
 * among many teams. Call it after links have brought anything, too. */
double control_run(control_t *control);

/* Says that this rank leaves the job. Keep the machine running until control_has_left or for as
 * long as it is worth waiting, and then call control_close_links. */
void control_leave(control_t *control);
bool control_has_left(const control_t *control);
void control_close_links(control_t *control);
/* For lack of memory. The neighbours are told, and this rank's teams fail. */
void control_give_up(control_t *control);

/* ---- Links. Start-up gives a founder those to the ranks a power of two away. ---- */

/* Whether to accept a connect from that rank. */
bool control_accepts(const control_t *control, int rank);

typedef enum { LINK_FROM_START_UP, LINK_CONNECTED, LINK_ACCEPTED } link_origin_t;

/* NULL for lack of memory, and the port has then closed the connection. No link is closed otherwise
 * but in control_run and control_close_links. */
control_link_t *control_add_link(control_t *control, int rank, void *connection,
                                 link_origin_t origin);
/* `segment` is aligned to 8 bytes. */
void control_receive(control_t *control, control_link_t *link, const void *segment, size_t bytes);
/* After all that has arrived on it. */
void control_link_ended(control_t *control, control_link_t *link, link_end_t end);
void control_connect_failed(control_t *control, int rank, link_end_t end);

/* ---- Ranks ---- */

/* A number that no rank has, or none that this one has heard of, is PEER_VANISHED. */
peer_state_t control_peer_state(const control_t *control, int rank);
/* Above every rank that the job has had. */
int control_job_size(const control_t *control);
void control_request_dumps(control_t *control);

/* ---- Teams ----
 *
 * The machine reads a team's group, name, status and counters, and sets `watch` and `agreeing_in`.
 */

/* It applies what is known of the team already. False for lack of memory. */
bool control_add_team(control_t *control, team_state_t *team);
/* This rank will make no more calls on the team. Its agreements end without an outcome. */
void control_remove_team(control_t *control, team_state_t *team);
/* On all its ranks, whether or not this one has the team. */
void control_fail_team(control_t *control, uint64_t team_id, tutti_status_t status,
                       const char *text);

/* Whether that member has destroyed the team, left or died. One that is cut off has not. */
bool control_has_departed(const control_t *control, const team_state_t *team, int world_rank);
/* Whether all the others have destroyed it. */
bool control_is_deserted(const team_state_t *team);

/* ---- Stall queries ---- */

typedef struct {
    uint64_t sequence;          /* of the collective that waits */
    uint64_t p2p_wait;          /* or else the message_id of the send or receive */
    double posted_at, asked_at; /* when it began to wait, and when it first asked this */
    bool is_warning;            /* else its time is up */
} stall_question_t;

typedef enum {
    STALL_PENDING,   /* ask again in a moment, unless the team has failed by then */
    STALL_EXPLAINED, /* this rank is the one to report, and the text says whom the call waits for */
    STALL_COVERED,   /* a warning: the team has had one since the call began to wait */
    STALL_POSTPONED  /* a warning: the job has just had another, so ask anew after as long again */
} stall_verdict_t;

stall_verdict_t control_explain(control_t *control, team_state_t *team,
                                const stall_question_t *question, char *text, size_t capacity);

/* ---- Present stacks. Only the lines of the main thread travel. ---- */

enum { SHOWN_STACK_BYTES = 1024 };

/* Whether a stall query waits for this rank's. The owner may answer late, or never. */
bool control_wants_stack(const control_t *control);
void control_tell_stack(control_t *control, const char *stack);

typedef struct {
    int rank; /* or -1 */
    char stack[SHOWN_STACK_BYTES];
} holdup_t;

/* For a dump that was asked for at `since`: the rank on another machine that holds up this one's
 * calls. Call it after each control_run until it returns true, which takes at most a second. */
bool control_find_holdup(control_t *control, double since, holdup_t *holdup);

/* ---- Surveys ---- */

typedef struct {
    rank_set_t answered;
    buffer_t reports; /* of those ranks in order, with commas between them */
} job_survey_t;

/* Gathers the reports of all ranks that are running. Call it after each control_run until it
 * returns true, which takes at most 4 s, and then free the survey. */
bool control_survey(control_t *control, job_survey_t *survey);
/* Abandons the survey that is under way, so that the next call begins a new one. */
void control_drop_survey(control_t *control);
void job_survey_free(job_survey_t *survey);

/* ---- Agreements. Those of one use on one team pair up by their count. ---- */

typedef enum { USE_SHRINK, USE_AGREE, USE_GROW, AGREEMENT_USES } agreement_use_t;

typedef struct {
    agreement_use_t use;
    double timeout;     /* may be INFINITY */
    const int *exclude; /* shrink: ranks of the team */
    int exclude_count;
    bool flag;       /* agree */
    uint64_t queue;  /* grow: whose newcomers to admit */
    int least, most; /* grow. It admits none if the team has failed, or a member does not call. */
} motion_t;

typedef enum {
    OUTCOME_PENDING,
    OUTCOME_DECIDED,
    OUTCOME_NO_MAJORITY, /* this rank has given up; others may yet decide */
    OUTCOME_OVERTAKEN    /* the others have gone on, and this rank cannot learn what they decided */
} outcome_state_t;

/* What is decided is an ordered list of members: the survivors; the team with its newcomers; or, in
 * an agree, those that said yes in time. */
typedef struct {
    outcome_state_t state;
    uint64_t attempt; /* counts the team's agreements of this use, from 0 */
    int size;
    int *ranks;
} outcome_t;

typedef struct agreement agreement_t;

/* NULL for lack of memory. A shrink that has no majority does not count, and is taken up again by
 * the next. */
agreement_t *control_begin_agreement(control_t *control, team_state_t *team,
                                     const motion_t *motion);
/* Good until agreement_end. */
const outcome_t *agreement_outcome(const agreement_t *agreement);
/* Frees it, at any time, even after the machine has gone. */
void agreement_end(agreement_t *agreement);

/* ---- Newcomers ---- */

/* On its sponsor, the rank whose ticket it holds. `name` is its own alone, and `card` becomes its
 * first once it is admitted. It leaves the queue if the sponsor is lost. */
void control_queue_newcomer(control_t *control, uint64_t queue, uint64_t name, const void *card,
                            size_t bytes);
void control_withdraw_newcomer(control_t *control, uint64_t name);
/* On the sponsor of one that was admitted, and will never add a team: it has died while joining. */
void control_declare_dead(control_t *control, int rank);

/* All facts, from the sponsor to a newcomer's new machine. False if they are malformed. */
void control_save(const control_t *control, buffer_t *out);
bool control_load(control_t *control, const void *data, size_t bytes);

/* A card, as MPICH's "business card", is what a rank tells all others of itself after start-up,
 * such as its addresses. Its latest is kept for as long as the rank is present. */
void control_publish_card(control_t *control, const void *card, size_t bytes);
/* NULL if it has none. It is aligned to 8 bytes, and good until the next call of the machine. */
const void *control_card_of(const control_t *control, int rank, size_t *bytes);

#endif
