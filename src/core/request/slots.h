/* Which of a team's collectives may run.
 *
 * A collective's slot follows from the calls before it, so all ranks give it the same one, and the
 * calls take their slots in the order of posting. A call that has its slot still waits for each
 * earlier one that writes what it uses or reads what it writes. Only this rank knows of such an
 * overlap, which is why it has no say in the slots.
 *
 * Every wait is for an earlier call, so the oldest call of a team can run on all its ranks, and
 * nothing deadlocks. Every earlier call that has not ended has a slot, so a call is compared with
 * TUTTI_MAX_SLOTS others at most, however many are queued.
 *
 * Nested calls come with the slot of their outer call, which has seen to the overlaps. The order of
 * different outer calls' nested ones differs from rank to rank, so on a sub-team each slot has an
 * order of its own.
 *
 * The calls that launchers run take no slot, and pass those on host memory. They keep their order
 * with barriers and with the other calls on streams. */
#ifndef CORE_REQUEST_SLOTS_H
#define CORE_REQUEST_SLOTS_H

#include "core/request/request.h"

ALWAYS_INLINE int slots_choose(team_calls_t *calls, const score_entry_t *entry,
                               const tutti_args_t *args)
{
    if (UNLIKELY(entry->small_slots == 0))
        return 0;
    if (args->bytes > TUTTI_SMALL_CALL_BYTES || traits_of(args)->sizes_are_pairwise)
        return (int)(calls->large_turn++ % TUTTI_LARGE_SLOTS);
    return TUTTI_LARGE_SLOTS + (int)(calls->small_turn++ & (entry->small_slots - 1U));
}

static inline bool slots_are_free(const tutti_team_t *team)
{
    return team->calls->taken_slots == 0;
}

/* Tells the monitor that all collectives up to that number have ended. */
static inline void slots_note_finished(const tutti_team_t *team, uint64_t sequence)
{
    atomic_store_explicit(&team->state->finished, sequence, memory_order_release);
}

/* For a QUEUED collective. Returns whether it may start now; if not, it is woken when it may. */
bool slots_enter(tutti_request_t *request);
/* For a collective that has started already, on a team whose slots were free. */
void slots_take(tutti_request_t *request);
/* For a collective that has ended. If it was still QUEUED, the caller has taken it out of the
 * queue. */
void slots_leave(tutti_request_t *request, tutti_status_t status);

/* For a launch that is being posted: the sequence number of the call that it must follow, unless
 * its stream sees to that. Else 0. */
uint64_t slots_fence_before(const tutti_request_t *request);
/* After a launch has been posted, or has ended with that status. `oldest` may be NULL. */
void slots_show_launches(tutti_team_t *team, tutti_request_t *oldest, tutti_status_t status);

/* The team's oldest collective that has a slot, or NULL. */
const tutti_request_t *slots_oldest(const tutti_team_t *team);

/* A caller waits for one of the team's collectives, and so for any that has a slot. */
void slots_attend(const tutti_team_t *team);

#endif
