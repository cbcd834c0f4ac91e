#include "core/request/slots.h"

#define FOR_EACH_SLOT(slot, bits)                                                              \
    for (uint32_t rest = (bits), slot; rest && ((slot) = (uint32_t)__builtin_ctz(rest), true); \
         rest &= rest - 1)

_Static_assert(LAUNCH_SLOT < 32, "a set of slots is a uint32_t");

static uint32_t bit_of(const tutti_request_t *request)
{
    return 1U << request->task.slot;
}

/* ---- Overlaps ---- */

static bool is_ordered_with_launches(const tutti_request_t *request)
{
    return !request->nested && (request->args.collective == TUTTI_BARRIER || request->on_stream);
}

/* A fence runs alone: after all earlier calls, and before all later ones. A library without slots
 * and the stream table both rely on getting a team's calls in the order of posting. */
static bool is_fence(const tutti_request_t *request)
{
    return request->args.collective == TUTTI_BARRIER || request->entry->small_slots == 0 ||
           request->on_stream;
}

static void find_extents(tutti_request_t *request)
{
    const tutti_args_t *args = &request->args;
    const tutti_group_t *group = &request->team->group;
    if (request->has_extents)
        return;
    bool only_reads = args->collective == TUTTI_BROADCAST && group->rank == args->root;
    request->reads = extent_hull(&args->src, args->element_size, group->size);
    request->writes =
        only_reads ? (extent_t){0} : extent_hull(&args->dst, args->element_size, group->size);
    request->has_extents = true;
}

static bool must_wait_for(tutti_request_t *later, tutti_request_t *earlier)
{
    if (earlier->kind == REQUEST_LAUNCH)
        return is_ordered_with_launches(later) && earlier->task.sequence < later->task.sequence;
    if (is_fence(later) || is_fence(earlier))
        return true;
    find_extents(later);
    find_extents(earlier);
    return extents_overlap(earlier->writes, later->reads) ||
           extents_overlap(earlier->writes, later->writes) ||
           extents_overlap(earlier->reads, later->writes);
}

/* ---- Taking and leaving ---- */

void slots_take(tutti_request_t *request)
{
    team_calls_t *calls = request->team->calls;
    ASSERT(request->task.slot < TUTTI_MAX_SLOTS && !(calls->taken_slots & bit_of(request)));
    calls->taken_slots |= bit_of(request);
    calls->slots[request->task.slot] = request;
}

/* Returns whether it may start. */
static bool grant(tutti_request_t *request)
{
    team_calls_t *calls = request->team->calls;
    ASSERT(request->state == STATE_QUEUED);
    FOR_EACH_SLOT (slot, request->nested ? 0 : calls->taken_slots) {
        ASSERT(slot == LAUNCH_SLOT || calls->slots[slot]->task.sequence < request->task.sequence);
        if (must_wait_for(request, calls->slots[slot]))
            request->blockers |= 1U << slot;
    }
    slots_take(request);
    request->state = STATE_BLOCKED;
    return request->blockers == 0;
}

bool slots_enter(tutti_request_t *request)
{
    team_calls_t *calls = request->team->calls;
    if (is_ordered_with_launches(request)) {
        const tutti_task_t *task = &request->task;
        calls->last_fence = request;
        if (request->on_stream && (!task->enqueued || task->launches_late))
            calls->late_fence = task->sequence;
    }
    if (!(calls->taken_slots & bit_of(request)) && (request->nested || list_empty(&calls->queue)))
        return grant(request);
    list_append(&calls->queue, &request->queue_link);
    return false;
}

/* After one slot has become free, or one call has left the queue. A user's calls are granted up to
 * the first whose slot is taken. Nested ones pass each other, so the first for the free slot is. */
static void grant_queued(team_calls_t *calls)
{
    LIST_FOR_EACH (request, &calls->queue, tutti_request_t, queue_link) {
        bool is_free = !(calls->taken_slots & bit_of(request));
        if (is_free) {
            list_remove(&request->queue_link);
            if (grant(request))
                tutti_wake(&request->task.waker);
        }
        if (request->nested ? is_free : !is_free)
            return;
    }
}

const tutti_request_t *slots_oldest(const tutti_team_t *team)
{
    const team_calls_t *calls = team->calls;
    const tutti_request_t *oldest = NULL;
    FOR_EACH_SLOT (slot, calls->taken_slots)
        if (!oldest || calls->slots[slot]->task.sequence < oldest->task.sequence)
            oldest = calls->slots[slot];
    return oldest;
}

/* The number up to which all of the team's collectives have ended. */
static uint64_t finished_prefix(const tutti_team_t *team)
{
    const tutti_request_t *oldest = slots_oldest(team);
    return oldest ? request_sequence(oldest) - 1 : history_posted(&team->state->history);
}

static void unblock(tutti_request_t *request, uint32_t bit)
{
    if (request->blockers == bit)
        tutti_wake(&request->task.waker);
    request->blockers &= ~bit;
}

/* A call that ends well after one that has failed does not extend the prefix. */
static void note_end(const tutti_team_t *team, tutti_status_t status)
{
    team->calls->has_failed_call |= status != TUTTI_OK;
    if (!team->calls->has_failed_call)
        slots_note_finished(team, finished_prefix(team));
}

void slots_leave(tutti_request_t *request, tutti_status_t status)
{
    tutti_team_t *team = request->team;
    team_calls_t *calls = team->calls;
    bool has_slot =
        calls->taken_slots & bit_of(request) && calls->slots[request->task.slot] == request;
    if (has_slot) {
        calls->taken_slots &= ~bit_of(request);
        FOR_EACH_SLOT (slot, calls->taken_slots)
            unblock(calls->slots[slot], bit_of(request));
    }
    if (has_slot || !request->nested)
        grant_queued(calls);
    ASSERT(calls->taken_slots || list_empty(&calls->queue));
    if (is_ordered_with_launches(request)) {
        if (request->task.sequence > calls->ended_fence) /* a failure ends them in any order */
            calls->ended_fence = request->task.sequence;
        calls->last_fence = calls->last_fence == request ? NULL : calls->last_fence;
    }
    if (request->nested)
        calls->has_failed_call |= status != TUTTI_OK;
    else
        note_end(team, status);
}

/* ---- Launches ---- */

uint64_t slots_fence_before(const tutti_request_t *request)
{
    const tutti_request_t *fence = request->team->calls->last_fence;
    if (!fence)
        return 0;
    /* The stream keeps them in order, and that fence follows all earlier ones. */
    bool on_one_stream = request->task.enqueued && fence->task.enqueued &&
                         !fence->task.launches_late && fence->task.stream == request->task.stream &&
                         fence->caller == request->caller;
    return on_one_stream ? 0 : fence->task.sequence;
}

void slots_show_launches(tutti_team_t *team, tutti_request_t *oldest, tutti_status_t status)
{
    team_calls_t *calls = team->calls;
    uint32_t bit = 1U << LAUNCH_SLOT;
    calls->slots[LAUNCH_SLOT] = oldest;
    calls->taken_slots = oldest ? calls->taken_slots | bit : calls->taken_slots & ~bit;
    FOR_EACH_SLOT (slot, calls->taken_slots & ~bit)
        if (!oldest || !must_wait_for(calls->slots[slot], oldest))
            unblock(calls->slots[slot], bit);
    note_end(team, status);
}

void slots_attend(const tutti_team_t *team)
{
    FOR_EACH_SLOT (slot, team->calls->taken_slots)
        progress_attend(team->context->progress, &team->calls->slots[slot]->runnable);
}
