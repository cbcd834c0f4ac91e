/* Finds the mismatches in which no message meets another: ranks that chose different algorithms, or
 * that all only send or all only wait.
 *
 * At a tick, a rank sends its neighbours in a team a CONTROL_HISTORY, a snapshot of history.h, and
 * the receiver compares the entries that both have. Histories list calls as they were posted, so
 * the order in which calls end does not matter. A snapshot may be dropped on its way; the call's
 * timeout then reports the mismatch as a stall. */
#include <inttypes.h>

#include "core/control/internal.h"

/* Sequence numbers stand beside the values; 0 marks an entry that is missing. */
typedef struct {
    struct {
        uint64_t number;
        tutti_signature_t signature;
    } recent[HISTORY_RECENT];
    struct {
        uint64_t number, hash;
    } checkpoints[HISTORY_CHECKPOINTS];
} snapshot_t;

static uint64_t checkpoint_number(uint64_t posted, int level)
{
    uint64_t bit = (uint64_t)1 << level;
    return posted < bit ? 0 : (posted - bit) / (2 * bit) * (2 * bit) + bit;
}

/* Leaves out the entries that the posting thread may have overwritten meanwhile. */
static void take_snapshot(const history_t *history, snapshot_t *snapshot)
{
    *snapshot = (snapshot_t){0};
    uint64_t posted = history_posted(history);
    for (uint64_t number = posted; number > 0 && posted - number < HISTORY_RECENT; number--) {
        snapshot->recent[number % HISTORY_RECENT].signature = history_signature(history, number);
        if (history_posted(history) + 1 - number < HISTORY_RECENT)
            snapshot->recent[number % HISTORY_RECENT].number = number;
    }
    for (int level = 0; level < HISTORY_CHECKPOINTS - 1; level++) {
        uint64_t number = checkpoint_number(posted, level);
        snapshot->checkpoints[level].hash = history->checkpoints[level];
        if (number == checkpoint_number(history_posted(history) + 1, level))
            snapshot->checkpoints[level].number = number;
    }
}

/* Sends only on a change, so that an idle or stuck job falls silent. A stalled rank reaches
 * further, in case its next neighbours are the ones that are late. */
void compare_tick_team(team_state_t *team, uint64_t posted)
{
    enum { STALL_TICKS = 2 };
    team_watch_t *watch = team->watch;
    const tutti_group_t *group = &team->group;
    bool stalled = watch->stalled_ticks == STALL_TICKS;
    if (posted == watch->compared && !stalled)
        return;
    watch->compared = posted;
    snapshot_t snapshot;
    take_snapshot(&team->history, &snapshot);
    for (int step = 1; 2 * step <= group->size && (stalled || step == 1); step *= 2)
        for (int side = 2 * step == group->size ? 1 : -1; side <= 1; side += 2)
            control_send(team->context->monitor, CONTROL_HISTORY,
                         group->world_ranks[ring_wrap(group->rank + side * step, group->size)],
                         group->id, &snapshot, sizeof(snapshot));
}

void compare_handle(team_state_t *team, const control_message_t *message)
{
    const snapshot_t *theirs = (const snapshot_t *)(message + 1);
    if (message->bytes != sizeof(*theirs))
        return;
    snapshot_t mine;
    take_snapshot(&team->history, &mine);
    int first = -1;
    for (int i = 0; i < HISTORY_RECENT; i++)
        if (mine.recent[i].number && mine.recent[i].number == theirs->recent[i].number &&
            !tutti_same_call(mine.recent[i].signature, theirs->recent[i].signature) &&
            (first < 0 || mine.recent[i].number < mine.recent[first].number))
            first = i;
    if (first >= 0) {
        failure_raise_mismatch(team, mine.recent[first].number, mine.recent[first].signature,
                               message->origin, theirs->recent[first].signature);
        return;
    }
    uint64_t differs = UINT64_MAX;
    for (int level = 0; level < HISTORY_CHECKPOINTS; level++) {
        uint64_t number = mine.checkpoints[level].number;
        if (number && number == theirs->checkpoints[level].number &&
            mine.checkpoints[level].hash != theirs->checkpoints[level].hash)
            differs = min_size(differs, number);
    }
    const context_t *context = team->context;
    if (differs != UINT64_MAX)
        failure_raise(
            team, TUTTI_ERR_MISMATCH,
            "the ranks made different calls: %s and %s disagree on one of the calls up to #%" PRIu64
            ", which their dumps can show",
            peer_name(context, context->job.rank).text, peer_name(context, message->origin).text,
            differs);
}
