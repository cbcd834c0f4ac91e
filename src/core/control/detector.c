/* Who is still there: teams that fail, ranks that depart from a team or leave the job, and ranks
 * that are lost. Also mends the overlay around those that are gone. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/internal.h"
#include "utils/text.h"

/* A rank that refuses a new link may have left, with its leave message still on the way. */
#define LEAVE_DELAY 1.0
/* After which a stalled call is taken to wait for a member that has vanished. */
#define VANISHED_TICKS 4

typedef struct {
    int32_t status;
    char text[ERROR_BYTES];
} failure_t;

typedef struct {
    int32_t rank, state;
} loss_t;

typedef struct {
    uint64_t team, last;
} departure_t;

/* ---- Failures ---- */

static void spread(monitor_t *monitor, uint64_t team, tutti_status_t status, const char *text)
{
    /* To the others, a rank that cannot go on has aborted. */
    failure_t failure = {status <= TUTTI_ERR_TIMEOUT ? status : TUTTI_ERR_ABORTED, ""};
    text_format(failure.text, sizeof(failure.text), "%s", text);
    if (monitor)
        control_broadcast(monitor, CONTROL_FAILURE, team, &failure,
                          offsetof(failure_t, text) + strlen(failure.text) + 1);
}

void monitor_spread_failure(tutti_team_t *team, tutti_status_t status, const char *text)
{
    spread(team->context->monitor, team->group.id, status, text);
}

void monitor_spread_creation_failure(context_t *context, uint64_t team_id, const char *text)
{
    pthread_mutex_lock(&context->watch);
    spread(context->monitor, team_id, TUTTI_ERR_ABORTED, text);
    pthread_mutex_unlock(&context->watch);
}

static void apply_failure(tutti_team_t *team, const control_message_t *message)
{
    const failure_t *failure = (const failure_t *)(message + 1);
    if (message->bytes > offsetof(failure_t, text) &&
        ((const char *)failure)[message->bytes - 1] == '\0' &&
        failure->status <= TUTTI_ERR_TIMEOUT && failure->status >= TUTTI_ERR_ABORTED)
        team_mark_failed(team, failure->status, team->group.id, failure->text);
}

/* ---- Departures ---- */

void monitor_note_departure(tutti_team_t *team)
{
    monitor_t *monitor = team->context->monitor;
    if (!monitor)
        return;
    shrink_forget(team);
    if (team->group.size > 1)
        buffer_add(&monitor->departures, &(departure_t){team->group.id, team->finished},
                   sizeof(departure_t));
}

void detector_send_departures(monitor_t *monitor, control_kind_t kind)
{
    if (monitor->departures.bytes || kind == CONTROL_LEAVE)
        control_broadcast(monitor, kind, 0, monitor->departures.data, monitor->departures.bytes);
    buffer_free(&monitor->departures);
}

static void blame_vanished(tutti_team_t *team)
{
    const context_t *context = team->context;
    for (int rank = 0; rank < team->group.size; rank++) {
        int world_rank = team->group.world_ranks[rank];
        if (context->monitor->peers[world_rank].state == PEER_VANISHED)
            team_fail_watched(team, TUTTI_ERR_PEER_LOST,
                              "%s has left the job or crashed, and rank %d is waiting in a call",
                              overlay_name(&context->overlay, world_rank).text, context->job.rank);
    }
}

/* A member that departed in order shows how far the team was meant to go. */
void detector_tick_team(tutti_team_t *team)
{
    const team_watch_t *watch = team->watch;
    uint64_t needed = watch->horizon + 1;
    if (!watch->departed_count && watch->stalled_ticks >= VANISHED_TICKS)
        blame_vanished(team);
    if (!watch->departed_count || history_posted(&team->history) < needed)
        return;
    bool left = monitor_is_gone(team->context, watch->horizon_rank);
    team_fail_watched(team, TUTTI_ERR_PEER_LOST,
                      "%s %s after %" PRIu64 " calls, but rank %d went on to call #%" PRIu64,
                      overlay_name(&team->context->overlay, watch->horizon_rank).text,
                      left ? "left the job" : "destroyed it", watch->horizon,
                      team->context->job.rank, needed);
}

static bool has_departed(const tutti_team_t *team, int rank)
{
    return team->watch->departed && team->watch->departed[rank];
}

static void depart(tutti_team_t *team, int world_rank, uint64_t last)
{
    team_watch_t *watch = team->watch;
    int rank = team_rank_of(team, world_rank);
    if (rank < 0 || has_departed(team, rank) ||
        (!watch->departed && !(watch->departed = calloc((size_t)team->group.size, sizeof(bool)))))
        return;
    watch->departed[rank] = true;
    if (watch->departed_count++ == 0 || last < watch->horizon) {
        watch->horizon = last;
        watch->horizon_rank = world_rank;
    }
}

static void handle_departures(monitor_t *monitor, const control_message_t *message)
{
    const departure_t *departures = (const departure_t *)(message + 1);
    for (size_t i = 0; i < message->bytes / sizeof(*departures); i++) {
        tutti_team_t *team = team_find(monitor->context, departures[i].team);
        if (team)
            depart(team, message->origin, departures[i].last);
    }
    monitor->saw_leave |= message->kind == CONTROL_LEAVE;
    if (message->kind == CONTROL_LEAVE && monitor->peers[message->origin].state == PEER_PRESENT) {
        monitor->peers[message->origin].state = PEER_LEFT;
        /* What remains are teams that it never joined. */
        FOR_EACH_TEAM (team, monitor->context)
            if (team->finished == 0 && team->group.id != monitor->context->world_id)
                depart(team, message->origin, 0);
    }
}

bool detector_is_gone(const tutti_team_t *team, int rank)
{
    peer_state_t state = team->context->monitor->peers[team->group.world_ranks[rank]].state;
    return has_departed(team, rank) || (state != PEER_PRESENT && state != PEER_CUT_OFF);
}

int monitor_departed_peer(tutti_team_t *team, int rank)
{
    const tutti_group_t *group = &team->group;
    pthread_mutex_lock(&team->context->watch);
    bool gone = rank == TUTTI_ANY_RANK
                    ? group->size > 1 && team->watch->departed_count == group->size - 1
                    : detector_is_gone(team, rank);
    pthread_mutex_unlock(&team->context->watch);
    return gone
               ? group->world_ranks[rank == TUTTI_ANY_RANK ? (group->rank + 1) % group->size : rank]
               : -1;
}

/* ---- Losses ---- */

static void apply_loss(tutti_team_t *team, int world_rank)
{
    context_t *context = team->context;
    int rank = team_rank_of(team, world_rank);
    if (rank < 0 || has_departed(team, rank))
        return;
    char text[300];
    text_format(text, sizeof(text), "%s was lost: %s",
                overlay_name(&context->overlay, world_rank).text,
                context->monitor->peers[world_rank].state == PEER_DEAD
                    ? "it was killed or has crashed"
                    : "its host no longer answers on the network");
    /* A host that drops out takes all its ranks, and is one incident. */
    bool whole_host = context->monitor->peers[world_rank].state == PEER_CUT_OFF;
    team_mark_failed(team, TUTTI_ERR_PEER_LOST,
                     hash_mix(context->id, whole_host ? context->overlay.infos[world_rank].machine
                                                      : (uint64_t)world_rank),
                     text);
}

static void lose(monitor_t *monitor, int rank, peer_state_t state)
{
    peer_state_t known = monitor->peers[rank].state;
    if (known != PEER_PRESENT && !(known == PEER_VANISHED && state == PEER_DEAD))
        return;
    monitor->peers[rank].state = (unsigned char)state;
    FOR_EACH_TEAM (team, monitor->context)
        if (state != PEER_VANISHED)
            apply_loss(team, rank);
    monitor_wake_rank(monitor->context);
}

static void lose_with_host(monitor_t *monitor, int lost, peer_state_t state)
{
    const overlay_t *overlay = monitor->overlay;
    lose(monitor, lost, state);
    for (int rank = 0; state == PEER_CUT_OFF &&
                       overlay->infos[lost].machine != overlay->own.machine && rank < overlay->size;
         rank++)
        if (overlay->infos[rank].machine == overlay->infos[lost].machine)
            lose(monitor, rank, state);
}

static void declare_lost(monitor_t *monitor, int rank, peer_state_t state)
{
    if (monitor->peers[rank].state != PEER_PRESENT)
        return;
    control_broadcast(monitor, CONTROL_LOSS, 0, &(loss_t){rank, state}, sizeof(loss_t));
    lose_with_host(monitor, rank, state);
}

static void handle_loss(monitor_t *monitor, const control_message_t *message)
{
    const loss_t *loss = (const loss_t *)(message + 1);
    const overlay_t *overlay = monitor->overlay;
    if (message->bytes != sizeof(*loss) || loss->rank < 0 || loss->rank >= overlay->size ||
        loss->state < PEER_VANISHED || loss->state > PEER_CUT_OFF)
        return;
    /* Whoever has lost touch with this host is, seen from here, the one that is cut off. */
    bool about_us =
        loss->rank == overlay->rank ||
        (loss->state == PEER_CUT_OFF && overlay->infos[loss->rank].machine == overlay->own.machine);
    lose_with_host(monitor, about_us ? message->origin : loss->rank,
                   about_us ? PEER_CUT_OFF : (peer_state_t)loss->state);
}

void detector_handle(monitor_t *monitor, const control_message_t *message)
{
    tutti_team_t *team =
        message->kind == CONTROL_FAILURE ? team_find(monitor->context, message->team) : NULL;
    if (team)
        apply_failure(team, message);
    else if (message->kind == CONTROL_LOSS)
        handle_loss(monitor, message);
    else if (message->kind != CONTROL_FAILURE)
        handle_departures(monitor, message);
}

void monitor_catch_up(tutti_team_t *team)
{
    const monitor_t *monitor = team->context->monitor;
    const control_message_t *failure = control_find(monitor, CONTROL_FAILURE, team->group.id);
    if (failure)
        apply_failure(team, failure);
    for (int rank = 0; rank < team->group.size; rank++) {
        int world_rank = team->group.world_ranks[rank];
        peer_state_t state = monitor->peers[world_rank].state;
        if (state == PEER_LEFT || state == PEER_VANISHED)
            depart(team, world_rank, 0);
        else if (state != PEER_PRESENT)
            apply_loss(team, world_rank);
    }
}

/* ---- Links ---- */

static bool means_no_process(int error)
{
    return error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
}

/* Over the network a reset may also come from a host that has given this one up, so only a refused
 * second call proves a death. Shrinking relies on that proof. */
void detector_link_ended(monitor_t *monitor, link_t *link)
{
    peer_watch_t *peer = &monitor->peers[link->peer];
    if (peer->state != PEER_PRESENT || link->unproven)
        return;
    peer->broke_off = true;
    log_line(&monitor->context->settings.logger, TUTTI_LOG_INFO,
             "the control connection to rank %d ended: %s", link->peer, text_errno(link->error));
    if (link->local || !means_no_process(link->error) || !overlay_reconnect(monitor->overlay, link))
        declare_lost(monitor, link->peer, link->local ? PEER_DEAD : PEER_CUT_OFF);
    else
        peer->suspect_since = clock_seconds() - LEAVE_DELAY;
}

void detector_unreachable(void *arg, int rank, int error)
{
    monitor_t *monitor = arg;
    peer_watch_t *peer = &monitor->peers[rank];
    double now = clock_seconds();
    if (peer->suspect_since == 0)
        peer->suspect_since = now;
    bool silent = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
    if (error == EACCES || (silent && now - peer->suspect_since >= monitor->overlay->silence_limit))
        declare_lost(monitor, rank, PEER_CUT_OFF);
    else if (means_no_process(error) && now - peer->suspect_since >= LEAVE_DELAY)
        declare_lost(monitor, rank,
                     monitor->saw_leave && !peer->broke_off ? PEER_VANISHED : PEER_DEAD);
}

/* Keeps a link to the first rank that is left at or after each power of two. */
void detector_tick(monitor_t *monitor)
{
    overlay_t *overlay = monitor->overlay;
    for (int step = 1; step < overlay->size; step *= 2) {
        int distance = step;
        while (distance < overlay->size &&
               monitor->peers[(overlay->rank + distance) % overlay->size].state != PEER_PRESENT)
            distance++;
        if (distance < overlay->size)
            overlay_connect(overlay, (overlay->rank + distance) % overlay->size);
    }
}
