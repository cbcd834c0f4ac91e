/* The meter: it counts and times a rank's calls for `tutti top`, and only while that is watching.
 * Whether it runs is a bit in the word that a call tests for its observers, so it costs an
 * unwatched collective nothing.
 *
 * Calls write the counters under context->lock. The monitor reads them without that lock, which a
 * stuck rank may hold, so a reading can be off by the one call that ends at that moment. Times are
 * in the recorder's ticks. */
#ifndef CORE_DIAGNOSTICS_METER_H
#define CORE_DIAGNOSTICS_METER_H

#include "core/diagnostics/recorder.h"

/* ---- For the monitor, with context->watch ---- */

/* Starts the meter, or keeps it running for another TUTTI_METER_LEASE_SECONDS. */
void meter_renew(recorder_t *recorder);
/* Stops it once the lease is over. */
void meter_tick(recorder_t *recorder);

/* Never true of a failed team, whose `finished` stays behind the calls that have failed. */
bool meter_has_collective(const team_state_t *team);
/* The time in which the team has had a collective in progress on this rank. */
uint64_t meter_collective_ticks(const team_state_t *team, uint64_t now);
/* Fills in, by world rank, the time in which a team's oldest message in progress had that peer. */
void meter_message_ticks(const context_t *context, uint64_t now, uint64_t *ticks, int size);

/* ---- For calls, with context->lock and only while it runs ---- */

static inline bool meter_is_running(const recorder_t *recorder)
{
    return recorder_audience(recorder) & AUDIENCE_METER;
}

/* The team's collective of that number has been posted, or one has ended. */
void meter_begin_collective(team_state_t *team, uint64_t sequence, uint64_t now);
void meter_end_collective(team_state_t *team, uint64_t now);
/* Before each change of team->p2p_wait. */
void meter_change_message(team_state_t *team);

static inline void meter_add(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

#endif
