/* Who is still there: teams that fail, ranks that depart from a team or leave the job, and ranks
 * that are lost. Also mends the mesh around those that are gone. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/internal.h"
#include "utils/text.h"

/* A rank that refuses a new link may have left, with its farewell still on the way. */
#define FAREWELL_DELAY 1.0
/* After which a stalled call is taken to wait for a member that has vanished. */
#define VANISHED_TICKS 4

typedef struct {
    int32_t status;
    char text[ERROR_BYTES];
} failure_t;

typedef struct {
    int32_t rank, fate;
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
        news_flood(monitor, NEWS_FAILURE, team, &failure,
                   offsetof(failure_t, text) + strlen(failure.text) + 1);
}

void monitor_spread_failure(tutti_team_t *team, tutti_status_t status, const char *text)
{
    spread(team->context->monitor, team->group.id, status, text);
}

void monitor_spread_stillbirth(context_t *context, uint64_t team_id, const char *text)
{
    pthread_mutex_lock(&context->watch);
    spread(context->monitor, team_id, TUTTI_ERR_ABORTED, text);
    pthread_mutex_unlock(&context->watch);
}

static void apply_failure(tutti_team_t *team, const news_t *news)
{
    const failure_t *failure = (const failure_t *)(news + 1);
    if (news->bytes > offsetof(failure_t, text) &&
        ((const char *)failure)[news->bytes - 1] == '\0' && failure->status <= TUTTI_ERR_TIMEOUT &&
        failure->status >= TUTTI_ERR_ABORTED)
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

void fates_send_departures(monitor_t *monitor, news_kind_t kind)
{
    if (monitor->departures.bytes || kind == NEWS_FAREWELL)
        news_flood(monitor, kind, 0, monitor->departures.data, monitor->departures.bytes);
    buffer_free(&monitor->departures);
}

static void blame_vanished(tutti_team_t *team)
{
    const context_t *context = team->context;
    for (int rank = 0; rank < team->group.size; rank++) {
        int world_rank = team->group.world_ranks[rank];
        if (context->monitor->peers[world_rank].fate == FATE_VANISHED)
            team_fail_watched(team, TUTTI_ERR_PEER_LOST,
                              "%s has left the job or crashed, and rank %d is waiting in a call",
                              mesh_name(&context->mesh, world_rank).text, context->job.rank);
    }
}

/* A member that departed in order shows how far the team was meant to go. */
void fates_tick_team(tutti_team_t *team)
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
                      mesh_name(&team->context->mesh, watch->horizon_rank).text,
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

static void hear_departures(monitor_t *monitor, const news_t *news)
{
    const departure_t *departures = (const departure_t *)(news + 1);
    for (size_t i = 0; i < news->bytes / sizeof(*departures); i++) {
        tutti_team_t *team = team_find(monitor->context, departures[i].team);
        if (team)
            depart(team, news->origin, departures[i].last);
    }
    monitor->heard_farewell |= news->kind == NEWS_FAREWELL;
    if (news->kind == NEWS_FAREWELL && monitor->peers[news->origin].fate == FATE_PRESENT) {
        monitor->peers[news->origin].fate = FATE_LEFT;
        /* What remains are teams that it never joined. */
        FOR_EACH_TEAM (team, monitor->context)
            if (team->finished == 0 && team->group.id != monitor->context->world_id)
                depart(team, news->origin, 0);
    }
}

bool fates_is_gone(const tutti_team_t *team, int rank)
{
    fate_t fate = team->context->monitor->peers[team->group.world_ranks[rank]].fate;
    return has_departed(team, rank) || (fate != FATE_PRESENT && fate != FATE_CUT_OFF);
}

int monitor_departed_peer(tutti_team_t *team, int rank)
{
    const tutti_group_t *group = &team->group;
    pthread_mutex_lock(&team->context->watch);
    bool gone = rank == TUTTI_ANY_RANK
                    ? group->size > 1 && team->watch->departed_count == group->size - 1
                    : fates_is_gone(team, rank);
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
    text_format(text, sizeof(text), "%s was lost: %s", mesh_name(&context->mesh, world_rank).text,
                context->monitor->peers[world_rank].fate == FATE_DEAD
                    ? "it was killed or has crashed"
                    : "its host no longer answers on the network");
    /* A host that drops out takes all its ranks, and is one incident. */
    bool whole_host = context->monitor->peers[world_rank].fate == FATE_CUT_OFF;
    team_mark_failed(team, TUTTI_ERR_PEER_LOST,
                     hash_mix(context->id, whole_host ? context->mesh.cards[world_rank].machine
                                                      : (uint64_t)world_rank),
                     text);
}

static void lose(monitor_t *monitor, int rank, fate_t fate)
{
    fate_t known = monitor->peers[rank].fate;
    if (known != FATE_PRESENT && !(known == FATE_VANISHED && fate == FATE_DEAD))
        return;
    monitor->peers[rank].fate = (unsigned char)fate;
    FOR_EACH_TEAM (team, monitor->context)
        if (fate != FATE_VANISHED)
            apply_loss(team, rank);
    monitor_wake_rank(monitor->context);
}

static void lose_with_host(monitor_t *monitor, int lost, fate_t fate)
{
    const mesh_t *mesh = monitor->mesh;
    lose(monitor, lost, fate);
    for (int rank = 0; fate == FATE_CUT_OFF && mesh->cards[lost].machine != mesh->own.machine &&
                       rank < mesh->size;
         rank++)
        if (mesh->cards[rank].machine == mesh->cards[lost].machine)
            lose(monitor, rank, fate);
}

static void declare_lost(monitor_t *monitor, int rank, fate_t fate)
{
    if (monitor->peers[rank].fate != FATE_PRESENT)
        return;
    news_flood(monitor, NEWS_LOSS, 0, &(loss_t){rank, fate}, sizeof(loss_t));
    lose_with_host(monitor, rank, fate);
}

static void hear_loss(monitor_t *monitor, const news_t *news)
{
    const loss_t *loss = (const loss_t *)(news + 1);
    const mesh_t *mesh = monitor->mesh;
    if (news->bytes != sizeof(*loss) || loss->rank < 0 || loss->rank >= mesh->size ||
        loss->fate < FATE_VANISHED || loss->fate > FATE_CUT_OFF)
        return;
    /* Whoever has lost touch with this host is, seen from here, the one that is cut off. */
    bool about_us =
        loss->rank == mesh->rank ||
        (loss->fate == FATE_CUT_OFF && mesh->cards[loss->rank].machine == mesh->own.machine);
    lose_with_host(monitor, about_us ? news->origin : loss->rank,
                   about_us ? FATE_CUT_OFF : (fate_t)loss->fate);
}

void fates_hear(monitor_t *monitor, const news_t *news)
{
    tutti_team_t *team =
        news->kind == NEWS_FAILURE ? team_find(monitor->context, news->team) : NULL;
    if (team)
        apply_failure(team, news);
    else if (news->kind == NEWS_LOSS)
        hear_loss(monitor, news);
    else if (news->kind != NEWS_FAILURE)
        hear_departures(monitor, news);
}

void monitor_catch_up(tutti_team_t *team)
{
    const monitor_t *monitor = team->context->monitor;
    const news_t *failure = news_find(monitor, NEWS_FAILURE, team->group.id);
    if (failure)
        apply_failure(team, failure);
    for (int rank = 0; rank < team->group.size; rank++) {
        int world_rank = team->group.world_ranks[rank];
        fate_t fate = monitor->peers[world_rank].fate;
        if (fate == FATE_LEFT || fate == FATE_VANISHED)
            depart(team, world_rank, 0);
        else if (fate != FATE_PRESENT)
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
void fates_link_ended(monitor_t *monitor, link_t *link)
{
    peer_watch_t *peer = &monitor->peers[link->peer];
    if (peer->fate != FATE_PRESENT || link->unproven)
        return;
    peer->broke_off = true;
    log_line(&monitor->context->settings.logger, TUTTI_LOG_INFO,
             "the control connection to rank %d ended: %s", link->peer, text_errno(link->error));
    if (link->local || !means_no_process(link->error) || !mesh_reconnect(monitor->mesh, link))
        declare_lost(monitor, link->peer, link->local ? FATE_DEAD : FATE_CUT_OFF);
    else
        peer->suspect_since = clock_seconds() - FAREWELL_DELAY;
}

void fates_unreachable(void *arg, int rank, int error)
{
    monitor_t *monitor = arg;
    peer_watch_t *peer = &monitor->peers[rank];
    double now = clock_seconds();
    if (peer->suspect_since == 0)
        peer->suspect_since = now;
    bool silent = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
    if (error == EACCES || (silent && now - peer->suspect_since >= monitor->mesh->silence_limit))
        declare_lost(monitor, rank, FATE_CUT_OFF);
    else if (means_no_process(error) && now - peer->suspect_since >= FAREWELL_DELAY)
        declare_lost(monitor, rank,
                     monitor->heard_farewell && !peer->broke_off ? FATE_VANISHED : FATE_DEAD);
}

/* Keeps a link to the first rank that is left at or after each power of two. */
void fates_tick(monitor_t *monitor)
{
    mesh_t *mesh = monitor->mesh;
    for (int step = 1; step < mesh->size; step *= 2) {
        int distance = step;
        while (distance < mesh->size &&
               monitor->peers[(mesh->rank + distance) % mesh->size].fate != FATE_PRESENT)
            distance++;
        if (distance < mesh->size)
            mesh_connect(mesh, (mesh->rank + distance) % mesh->size);
    }
}
