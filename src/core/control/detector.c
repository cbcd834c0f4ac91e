/* The failure detector: which ranks are still in the job, and which have departed from a team.
 *
 * There are no heartbeats. The kernel ends a link when the peer's process is gone or its host is
 * silent, so a rank that is only stopped stays PRESENT. A peer's state changes like this:
 *
 *   PRESENT  -> LEFT      its CONTROL_LEAVE arrives
 *   PRESENT  -> DEAD      a local link to it ends, or its host refuses a connect
 *   PRESENT  -> VANISHED  a connect is refused after other ranks have left, and no link broke: its
 *                         leave message may have been lost with the neighbours that held it
 *   PRESENT  -> CUT_OFF   its host is silent, or it refuses this rank; so go all ranks of the host
 *   VANISHED -> DEAD      another rank knows better
 *
 * The rank that detects one of the last four broadcasts CONTROL_LOSS. A rank that destroys teams
 * lists them in a CONTROL_DEPARTURES at its next tick, each with its count of finished calls.
 *
 * Invariants:
 * - No peer becomes PRESENT again, and DEAD and VANISHED are never said of a process that may still
 *   vote. The agreement relies on both.
 * - DEAD and CUT_OFF fail every team that the peer has not departed from. A departure fails a team
 *   only once this rank posts a call that the departed member did not finish.
 * - Every change of a member's state, and every departure, is followed by team_state_changed. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "core/control/internal.h"
#include "utils/text.h"

/* A rank that refuses a new link may have left, with its leave message still on the way. */
#define LEAVE_DELAY_SECONDS 1.0

/* After which a stalled call is taken to wait for a member that has vanished. */
enum { VANISHED_TICKS = 4 };

typedef struct {
    int32_t rank, state;
} loss_t;

/* Calls after `finished` may have ended too, but call finished + 1 has not and never will. */
typedef struct {
    uint64_t team, finished;
} departure_t;

static peer_state_t member_state(const team_state_t *team, int rank)
{
    return peer_of(team->context, team->group.world_ranks[rank])->state;
}

static uint64_t machine_of(const context_t *context, int world_rank)
{
    return peer_of(context, world_rank)->machine;
}

/* ---- Departures ---- */

void detector_queue_departure(team_state_t *team)
{
    if (team->group.size > 1)
        buffer_add(&team->context->monitor->departures,
                   &(departure_t){team->group.id, team->finished}, sizeof(departure_t));
}

void detector_send_departures(monitor_t *monitor, control_kind_t kind)
{
    if (monitor->departures.bytes || kind == CONTROL_LEAVE)
        control_broadcast(monitor, kind, 0, monitor->departures.data, monitor->departures.bytes);
    buffer_free(&monitor->departures);
}

static bool has_departed(const team_state_t *team, int rank)
{
    return team->watch->departed && team->watch->departed[rank];
}

static void depart(team_state_t *team, int rank, uint64_t finished)
{
    team_watch_t *watch = team->watch;
    if (!watch->departed)
        watch->departed = calloc((size_t)team->group.size, sizeof(bool));
    if (!watch->departed || watch->departed[rank])
        return;
    watch->departed[rank] = true;
    if (watch->departed_count++ == 0 || finished < watch->horizon) {
        watch->horizon = finished;
        watch->horizon_rank = team->group.world_ranks[rank];
    }
    team_state_changed(team);
}

static void note_leave(context_t *context, int world_rank)
{
    peer_t *peer = peer_of(context, world_rank);
    if (peer->state != PEER_PRESENT)
        return;
    peer->state = PEER_LEFT;
    FOR_EACH_TEAM (team, context) {
        int rank = group_rank_of(&team->group, world_rank);
        if (rank < 0)
            continue;
        /* A team that is still being made, and that the peer did not list, it never joined. */
        if (team->finished == 0 && team->group.id != context->world_id)
            depart(team, rank, 0);
        team_state_changed(team);
    }
}

void detector_handle_departures(monitor_t *monitor, const control_message_t *message)
{
    const departure_t *departures = (const departure_t *)(message + 1);
    for (size_t i = 0; i < message->bytes / sizeof(*departures); i++) {
        team_state_t *team = team_state_find(monitor->context, departures[i].team);
        int rank = team ? group_rank_of(&team->group, message->origin) : -1;
        if (rank >= 0)
            depart(team, rank, departures[i].finished);
    }
    if (message->kind == CONTROL_LEAVE) {
        monitor->saw_leave = true;
        note_leave(monitor->context, message->origin);
    }
}

static void blame_vanished(team_state_t *team)
{
    const context_t *context = team->context;
    for (int rank = 0; rank < team->group.size; rank++)
        if (member_state(team, rank) == PEER_VANISHED)
            failure_raise(team, TUTTI_ERR_PEER_LOST,
                          "%s has left the job or crashed, and rank %d is waiting in a call",
                          peer_name(context, team->group.world_ranks[rank]).text,
                          context->job.rank);
}

void detector_tick_team(team_state_t *team)
{
    const context_t *context = team->context;
    const team_watch_t *watch = team->watch;
    /* A member that departed in order shows how far the team was meant to go. Without one, only a
     * stall shows that a vanished member went too early. */
    if (!watch->departed_count && watch->stalled_ticks >= VANISHED_TICKS)
        blame_vanished(team);
    if (!watch->departed_count || history_posted(&team->history) <= watch->horizon)
        return;
    bool left = peer_of(context, watch->horizon_rank)->state != PEER_PRESENT;
    failure_raise(team, TUTTI_ERR_PEER_LOST,
                  "%s %s after %" PRIu64 " calls, but rank %d went on to call #%" PRIu64,
                  peer_name(context, watch->horizon_rank).text,
                  left ? "left the job" : "destroyed it", watch->horizon, context->job.rank,
                  watch->horizon + 1);
}

bool detector_is_gone(const team_state_t *team, int rank)
{
    ASSERT(lock_is_held(&team->context->watch));
    peer_state_t state = member_state(team, rank);
    return has_departed(team, rank) || (state != PEER_PRESENT && state != PEER_CUT_OFF);
}

int monitor_departed_peer(team_state_t *team, int rank)
{
    const tutti_group_t *group = &team->group;
    bool is_gone;
    lock_take(&team->context->watch);
    if (rank == TUTTI_ANY_RANK) {
        is_gone = group->size > 1 && team->watch->departed_count == group->size - 1;
        rank = ring_wrap(group->rank + 1, group->size);
    } else {
        is_gone = detector_is_gone(team, rank);
    }
    lock_release(&team->context->watch);
    return is_gone ? group->world_ranks[rank] : -1;
}

/* ---- Losses ---- */

static void fail_for_loss(team_state_t *team, int rank)
{
    const context_t *context = team->context;
    if (has_departed(team, rank) || team->status != TUTTI_OK)
        return;
    int world_rank = team->group.world_ranks[rank];
    bool is_dead = member_state(team, rank) == PEER_DEAD;
    char text[300];
    text_format(text, sizeof(text), "%s was lost: %s", peer_name(context, world_rank).text,
                is_dead ? "it was killed or has crashed"
                        : "its host no longer answers on the network");
    /* A host that drops out takes all its ranks, and is one incident. */
    uint64_t cause = is_dead ? (uint64_t)world_rank : machine_of(context, world_rank);
    failure_apply(team, TUTTI_ERR_PEER_LOST, hash_mix(context->id, cause), text);
}

static void lose(context_t *context, int world_rank, peer_state_t state)
{
    ASSERT(lock_is_held(&context->watch) && state != PEER_PRESENT && state != PEER_LEFT);
    peer_t *peer = peer_of(context, world_rank);
    if (peer->state != PEER_PRESENT && !(peer->state == PEER_VANISHED && state == PEER_DEAD))
        return;
    peer->state = state;
    FOR_EACH_TEAM (team, context) {
        int rank = group_rank_of(&team->group, world_rank);
        if (rank < 0)
            continue;
        if (state != PEER_VANISHED)
            fail_for_loss(team, rank);
        team_state_changed(team);
    }
}

static void lose_with_host(context_t *context, int lost, peer_state_t state)
{
    lose(context, lost, state);
    uint64_t machine = machine_of(context, lost);
    if (state != PEER_CUT_OFF || machine == machine_of(context, context->job.rank))
        return;
    for (int rank = 0; rank < context->job.size; rank++)
        if (machine_of(context, rank) == machine)
            lose(context, rank, state);
}

static void declare_lost(monitor_t *monitor, int rank, peer_state_t state)
{
    if (peer_of(monitor->context, rank)->state != PEER_PRESENT)
        return;
    control_broadcast(monitor, CONTROL_LOSS, 0, &(loss_t){rank, state}, sizeof(loss_t));
    lose_with_host(monitor->context, rank, state);
}

void detector_handle_loss(monitor_t *monitor, const control_message_t *message)
{
    context_t *context = monitor->context;
    const loss_t *loss = (const loss_t *)(message + 1);
    if (message->bytes != sizeof(*loss) || loss->rank < 0 || loss->rank >= context->job.size ||
        (loss->state != PEER_VANISHED && loss->state != PEER_DEAD && loss->state != PEER_CUT_OFF))
        return;
    bool is_own_host = machine_of(context, loss->rank) == machine_of(context, context->job.rank);
    /* Seen from here, a rank that has lost touch with this host is the one that is cut off. */
    if (loss->rank == context->job.rank || (loss->state == PEER_CUT_OFF && is_own_host))
        lose_with_host(context, message->origin, PEER_CUT_OFF);
    else
        lose_with_host(context, loss->rank, (peer_state_t)loss->state);
}

void detector_catch_up(team_state_t *team)
{
    for (int rank = 0; rank < team->group.size; rank++) {
        peer_state_t state = member_state(team, rank);
        if (state == PEER_LEFT || state == PEER_VANISHED)
            depart(team, rank, 0);
        else if (state != PEER_PRESENT)
            fail_for_loss(team, rank);
    }
}

/* ---- Links ---- */

/* Over the network, a reset may also come from a host that has given this one up, so only a refused
 * second connect proves a death. */
void detector_link_ended(monitor_t *monitor, link_t *link)
{
    context_t *context = monitor->context;
    peer_t *peer = peer_of(context, link->peer);
    if (peer->state != PEER_PRESENT || link->is_half_open)
        return;
    peer->link_broke = true;
    log_line(&context->settings.logger, TUTTI_LOG_INFO,
             "the control connection to rank %d ended: %s", link->peer, text_errno(link->error));
    if (link->is_local)
        declare_lost(monitor, link->peer, PEER_DEAD);
    else if (overlay_means_no_process(link->error) && overlay_reconnect(context->overlay, link))
        peer->suspect_since = clock_seconds() - LEAVE_DELAY_SECONDS;
    else
        declare_lost(monitor, link->peer, PEER_CUT_OFF);
}

void detector_unreachable(void *arg, int rank, int error)
{
    monitor_t *monitor = arg;
    peer_t *peer = peer_of(monitor->context, rank);
    double now = clock_seconds();
    if (peer->suspect_since == 0)
        peer->suspect_since = now;
    double suspected = now - peer->suspect_since;
    bool is_silent = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
    if (error == EACCES || (is_silent && suspected >= monitor->context->overlay->silence_limit))
        declare_lost(monitor, rank, PEER_CUT_OFF);
    else if (overlay_means_no_process(error) && suspected >= LEAVE_DELAY_SECONDS)
        declare_lost(monitor, rank,
                     monitor->saw_leave && !peer->link_broke ? PEER_VANISHED : PEER_DEAD);
}

/* Keeps a link to the first present rank at or after each power of two. */
void detector_repair_overlay(monitor_t *monitor)
{
    const context_t *context = monitor->context;
    int size = context->job.size;
    for (int step = 1; step < size; step *= 2)
        for (int distance = step; distance < size; distance++) {
            int rank = ring_wrap(context->job.rank + distance, size);
            if (peer_of(context, rank)->state == PEER_PRESENT) {
                overlay_connect(context->overlay, rank);
                break;
            }
        }
}
