/* The monitor: a thread for each context that runs the control plane of protocol/control.h over the
 * overlay, apart from the data path. It detects lost ranks, spreads failures, compares calls,
 * answers stall queries and surveys, and votes in agreements, whatever the rank's own threads are
 * doing.
 *
 * Functions marked "watch" expect context->watch. The others must be called without it. */
#ifndef CORE_CONTROL_MONITOR_H
#define CORE_CONTROL_MONITOR_H

#include "core/control/handshake.h"
#include "core/control/protocol/control.h"

/* Until monitor_start, the overlay belongs to start-up, and nothing is sent. `founders` is the
 * job's size at its start-up. A newcomer must load its sponsor's facts before monitor_start. */
tutti_status_t monitor_create(context_t *context, int founders);
void monitor_start(context_t *context);
/* With no lock, while the monitor cannot be stopped: whether its thread waits that long in vain for
 * `watch` or one of malloc's locks. A signal handler may have interrupted their holder. */
bool monitor_is_blocked(const context_t *context, double seconds);
/* Tells the other ranks that this one is leaving, closes the overlay and frees the monitor. */
void monitor_stop(context_t *context);
/* In the child of a fork: closes the descriptors. */
void monitor_abandon(context_t *context);

/* With either lock: whether that rank is absent for any cause, or the monitor has stopped. This is
 * wider than "gone" in protocol/detector.c. */
bool monitor_is_gone(const context_t *context, int world_rank);
/* Whether a team has failed on this rank since a shrink or grow last gave it a working team with
 * `world_rank`; with -1, whether one ever has. */
bool monitor_saw_failure(context_t *context, int world_rank);

/* ---- The control plane, for any thread ---- */

/* watch: returns it with its clock set, or NULL once the monitor has stopped. Whoever changes it
 * calls monitor_notify before releasing the lock, which sends what is due. */
control_t *monitor_control(context_t *context);
void monitor_notify(context_t *context);

/* watch: how to reach a rank. Every card begins with a process info, which replaces that of the
 * peer table. NULL for a rank of which nothing is known. */
const process_info_t *monitor_info_of(const context_t *context, int world_rank);

/* A higher part that has work for the monitor's thread. Each function may be NULL, runs with
 * context->watch and must not block. */
typedef struct {
    list_t link;
    void *arg;
    /* Handshakes of this purpose on the overlay's listeners and from its handshaker, as in
     * handshake_handler_t. Their `arg` is the one above. */
    purpose_t purpose;
    handshake_handler_t handshakes;
    /* From within the control plane, which it must not call, and in any thread. */
    void (*on_admission)(void *arg, const admission_t *admission);
    /* In the monitor's thread: when `fd` is readable, unless that is -1; after an admission, a new
     * card or a change of a peer's state; and at every tick. It may call the control plane. */
    int fd;
    void (*serve)(void *arg);
} monitor_service_t;

/* watch. It stays in place until the monitor has stopped. */
void monitor_add_service(context_t *context, monitor_service_t *service);
/* watch: has the monitor's thread serve them soon. */
void monitor_wake_services(context_t *context);

/* ---- A team's life ---- */

/* watch: starts watching a team that is in the table, and applies what is known of it. False for
 * lack of memory. */
bool monitor_add_team(team_state_t *team);
/* watch: this rank will make no more calls on the team. */
void monitor_remove_team(team_state_t *team);

/* The world rank of that member if it has destroyed the team, left or died, else -1. For
 * TUTTI_ANY_RANK, one of the others if all have departed. */
int monitor_departed_peer(team_state_t *team, int rank);

/* Fails, on the other ranks, a team that this rank could not even begin. */
void monitor_spread_creation_failure(context_t *context, uint64_t team_id, tutti_status_t status,
                                     const char *text);

/* control_explain. Its times are those of context_clock. */
stall_verdict_t monitor_explain(team_state_t *team, const stall_question_t *question, char *text,
                                size_t capacity);

/* ---- Agreements. The team's calls are woken when one ends. ---- */

/* NULL for lack of memory, or if the team has been withdrawn. */
agreement_t *monitor_begin_agreement(team_state_t *team, const motion_t *motion);
/* NULL while it is pending. */
const outcome_t *monitor_outcome(context_t *context, const agreement_t *agreement);
void monitor_end_agreement(context_t *context, agreement_t *agreement);

/* ---- The local socket, for the `tutti` command of the same user ---- */

/* Each rank listens on a local socket whose name is this prefix, the context's id, a slash and the
 * rank's own name, both in 16 hexadecimal digits. A NULL `job_id` gives what all of the user's
 * prefixes begin with.
 *
 * A client whose socket has no name asks for a dump, and gets its path. One whose socket has a name
 * is a watcher, and gets WATCHER_HELLO and then a survey of the job; see watchers.c. */
void monitor_socket_prefix(const char *job_id, char *prefix, size_t capacity);
#define WATCHER_HELLO "tutti-top 1"

#endif
