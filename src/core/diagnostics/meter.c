#include "core/diagnostics/meter.h"

#include "coll/signature.h"
#include "core/context/peers.h"
#include "tutti_inspect.h"

/* The lowest bit of team_meter_t's `collective_mark`. */
enum { IN_PROGRESS = 1 };

void meter_renew(recorder_t *recorder)
{
    recorder->metered_until = clock_seconds() + TUTTI_METER_LEASE_SECONDS;
    if (meter_is_running(recorder))
        return;
    recorder->metered_since = recorder_ticks();
    recorder->audience |= AUDIENCE_METER;
}

void meter_tick(recorder_t *recorder)
{
    if (meter_is_running(recorder) && clock_seconds() > recorder->metered_until)
        recorder->audience &= ~(unsigned)AUDIENCE_METER;
}

/* From `tick`, or from the meter's start if that is later. */
static uint64_t ticks_since(const team_state_t *team, uint64_t tick, uint64_t now)
{
    uint64_t start = max_size(tick, team->context->recorder->metered_since);
    return now > start ? now - start : 0;
}

/* ---- Collectives ---- */

bool meter_has_collective(const team_state_t *team)
{
    return team->status == TUTTI_OK && history_posted(&team->history) > team->finished;
}

/* A mark from before the meter's start says nothing: a call may have been posted since. */
static bool is_current(const team_state_t *team, uint64_t mark)
{
    return mark > team->context->recorder->metered_since;
}

static void mark(team_state_t *team, uint64_t now, bool is_in_progress)
{
    atomic_store_explicit(&team->meter.collective_mark,
                          is_in_progress ? now | IN_PROGRESS : now & ~(uint64_t)IN_PROGRESS,
                          memory_order_release);
}

void meter_begin_collective(team_state_t *team, uint64_t sequence, uint64_t now)
{
    if (sequence == team->finished + 1)
        mark(team, now, true);
}

void meter_end_collective(team_state_t *team, uint64_t now)
{
    uint64_t last = team->meter.collective_mark;
    if (last & IN_PROGRESS || !is_current(team, last))
        meter_add(&team->meter.collective_ticks, ticks_since(team, last, now));
    mark(team, now, meter_has_collective(team));
}

uint64_t meter_collective_ticks(const team_state_t *team, uint64_t now)
{
    uint64_t ended = team->meter.collective_ticks;
    uint64_t mark = team->meter.collective_mark;
    bool is_in_progress = is_current(team, mark) ? mark & IN_PROGRESS : meter_has_collective(team);
    return ended + (is_in_progress ? ticks_since(team, mark, now) : 0);
}

/* ---- Messages ---- */

/* -1 if the team has no message in progress, or if the oldest is a receive from any rank. */
static int awaited_peer(const team_state_t *team)
{
    uint64_t id = team->p2p_wait;
    return id ? message_peer(id) : -1;
}

void meter_change_message(team_state_t *team)
{
    uint64_t now = recorder_ticks();
    int peer = awaited_peer(team);
    if (peer >= 0)
        meter_add(&peer_of(team->context, peer)->awaited_ticks,
                  ticks_since(team, team->meter.message_mark, now));
    atomic_store_explicit(&team->meter.message_mark, now, memory_order_release);
}

void meter_message_ticks(const context_t *context, uint64_t now, uint64_t *ticks, int size)
{
    for (int rank = 0; rank < size; rank++)
        ticks[rank] = peer_of(context, rank)->awaited_ticks;
    FOR_EACH_TEAM (team, context) {
        int peer = awaited_peer(team);
        if (peer >= 0 && peer < size)
            ticks[peer] += ticks_since(team, team->meter.message_mark, now);
    }
}
