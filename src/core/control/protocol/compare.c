/* Finds the mismatches in which no message meets another: ranks that chose different algorithms, or
 * that all only send or all only wait.
 *
 * When a team's history has changed, a rank sends a snapshot of it to its two neighbours in the
 * team, and the receiver compares the entries that both have. Histories list calls as they were
 * posted, so the order in which calls end does not matter. Teams take turns within a budget for
 * each tick, and stalled ones go first, so busy teams cannot crowd out a mismatch.
 *
 * A snapshot travels as a letter: each hop takes the link that ends closest to the addressee. It is
 * dropped only where all such links lead to ranks that are stopped, or with a link that closes. */
#include <inttypes.h>
#include <string.h>

#include "coll/signature.h"
#include "core/control/protocol/internal.h"

#define BYTES_PER_TICK (512 * KIB)
/* Beyond this, a link takes no more letters. It is far above what a tick adds. */
#define MAX_WAITING_BYTES (8 * MIB)

typedef struct {
    uint64_t number;
    tutti_signature_t signature;
} recent_t;

typedef struct {
    uint64_t number, hash;
} checkpoint_t;

/* A number of 0 marks an entry that is missing. */
typedef struct {
    recent_t recent[HISTORY_RECENT];
    checkpoint_t checkpoints[HISTORY_CHECKPOINTS];
} snapshot_t;

/* So many of a snapshot's first entries of both sorts follow. */
typedef struct {
    int32_t from, to;
    uint64_t team;
    uint32_t recent_count, checkpoint_count;
} letter_t;

static uint64_t checkpoint_number(uint64_t posted, int level)
{
    uint64_t bit = (uint64_t)1 << level;
    return posted < bit ? 0 : (posted - bit) / (2 * bit) * (2 * bit) + bit;
}

/* Leaves out the entries that the posting thread may have overwritten meanwhile. Returns the number
 * of calls. */
static uint64_t take_snapshot(const history_t *history, snapshot_t *snapshot)
{
    *snapshot = (snapshot_t){0};
    uint64_t posted = history_posted(history);
    for (uint64_t number = posted; number > 0 && posted - number < HISTORY_RECENT; number--) {
        snapshot->recent[number % HISTORY_RECENT].signature = history_signature(history, number);
        if (history_posted(history) + 1 - number < HISTORY_RECENT)
            snapshot->recent[number % HISTORY_RECENT].number = number;
    }
    for (int level = 0; level < HISTORY_CHECKPOINTS - 1 && posted >> level; level++) {
        uint64_t number = checkpoint_number(posted, level);
        snapshot->checkpoints[level].hash = history->checkpoints[level];
        if (number == checkpoint_number(history_posted(history) + 1, level))
            snapshot->checkpoints[level].number = number;
    }
    return posted;
}

/* ---- Sending ---- */

/* Returns the bytes that it has sent. */
static size_t post(control_t *control, const letter_t *letter, const recent_t *recent,
                   const checkpoint_t *checkpoints)
{
    control_link_t *link =
        rank_set_has(control->present, letter->to) ? ring_route(control, letter->to) : NULL;
    if (!link || link->records.bytes > MAX_WAITING_BYTES)
        return 0;
    size_t begun = record_begin(&link->records, RECORD_LETTER);
    allocation_append(&link->records, letter, sizeof(*letter));
    allocation_append(&link->records, recent, letter->recent_count * sizeof(*recent));
    allocation_append(&link->records, checkpoints, letter->checkpoint_count * sizeof(*checkpoints));
    record_end(&link->records, begun);
    return link->records.bytes - begun;
}

/* A stalled rank reaches further, in case its next neighbours are the ones that are late. */
static size_t send_snapshots(control_t *control, team_watch_t *watch)
{
    const tutti_group_t *group = &watch->team->group;
    snapshot_t snapshot;
    uint64_t posted = take_snapshot(&watch->team->history, &snapshot);
    letter_t letter = {.from = control->rank,
                       .team = group->id,
                       .recent_count = (uint32_t)min_size(posted + 1, HISTORY_RECENT),
                       .checkpoint_count = (uint32_t)min_int(64 - __builtin_clzll(posted | 1),
                                                             HISTORY_CHECKPOINTS)};
    size_t bytes = 0;
    for (int step = 1; 2 * step <= group->size && (watch->compares_widely || step == 1); step *= 2)
        for (int side = 2 * step == group->size ? 1 : -1; side <= 1; side += 2) {
            letter.to = group->world_ranks[(group->rank + side * step + group->size) % group->size];
            bytes += post(control, &letter, snapshot.recent, snapshot.checkpoints);
        }
    watch->compares_widely = false;
    return bytes;
}

void compare_queue(control_t *control, team_watch_t *watch, bool is_stalled)
{
    watch->compares_widely |= is_stalled;
    if (is_stalled) {
        list_remove(&watch->compare_link);
        list_append(control->to_compare.next, &watch->compare_link);
    } else if (list_empty(&watch->compare_link)) {
        list_append(&control->to_compare, &watch->compare_link);
    }
}

void compare_send(control_t *control)
{
    size_t bytes = 0;
    FOR_EACH_LINK (link, control)
        if (link_is_responsive(control, link))
            bytes += link->records.bytes;
    while (bytes < BYTES_PER_TICK && !list_empty(&control->to_compare)) {
        team_watch_t *watch = LIST_FIRST(&control->to_compare, team_watch_t, compare_link);
        list_remove(&watch->compare_link);
        bytes += send_snapshots(control, watch);
    }
}

/* ---- Comparing ---- */

static void compare(control_t *control, const team_watch_t *watch, const letter_t *letter,
                    const recent_t *recent, const checkpoint_t *checkpoints)
{
    snapshot_t mine;
    take_snapshot(&watch->team->history, &mine);
    int first = -1;
    for (int i = 0; i < (int)letter->recent_count; i++)
        if (mine.recent[i].number && mine.recent[i].number == recent[i].number &&
            !tutti_same_call(mine.recent[i].signature, recent[i].signature) &&
            (first < 0 || mine.recent[i].number < mine.recent[first].number))
            first = i;
    uint64_t differs = UINT64_MAX;
    for (uint32_t level = 0; level < letter->checkpoint_count; level++) {
        const checkpoint_t *own = &mine.checkpoints[level];
        if (own->number && own->number == checkpoints[level].number &&
            own->hash != checkpoints[level].hash)
            differs = min_size(differs, own->number);
    }
    if (first < 0 && differs == UINT64_MAX)
        return;
    rank_name_t own_name = control->port->name_of(control->arg, control->rank);
    rank_name_t their_name = control->port->name_of(control->arg, letter->from);
    if (first >= 0)
        teams_fail(control, watch, TUTTI_ERR_MISMATCH, MISMATCH_FORMAT, own_name.text,
                   signature_describe(mine.recent[first].signature).text, recent[first].number,
                   their_name.text, signature_describe(recent[first].signature).text,
                   recent[first].number);
    else
        teams_fail(control, watch, TUTTI_ERR_MISMATCH,
                   "the ranks made different calls: %s and %s disagree on one of the calls up to "
                   "#%" PRIu64 ", which their dumps can show",
                   own_name.text, their_name.text, differs);
}

void compare_handle_letter(control_t *control, const char *data, size_t bytes)
{
    const letter_t *letter = (const letter_t *)data;
    if (bytes < sizeof(*letter) || letter->recent_count > HISTORY_RECENT ||
        letter->checkpoint_count > HISTORY_CHECKPOINTS ||
        bytes != sizeof(*letter) + letter->recent_count * sizeof(recent_t) +
                     letter->checkpoint_count * sizeof(checkpoint_t))
        return;
    const recent_t *recent = (const recent_t *)(letter + 1);
    const checkpoint_t *checkpoints = (const checkpoint_t *)(recent + letter->recent_count);
    const team_watch_t *watch = teams_find(control, letter->team);
    if (letter->to != control->rank)
        post(control, letter, recent, checkpoints);
    else if (watch && rank_set_has(watch->members, letter->from))
        compare(control, watch, letter, recent, checkpoints);
}
