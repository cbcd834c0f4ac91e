/* Stall queries: a rank whose call has waited too long finds out whom it is waiting for, and
 * whether those ranks are in turn waiting for it.
 *
 *   CONTROL_QUERY    broadcast by the rank that waits; names a team
 *   CONTROL_REPORT   broadcast by every monitor in answer: its progress on that team and on others
 *
 * A query has no state but the time at which it was asked. Every rank stores the latest report of
 * each peer, and what each member said of the named team, so that one round of reports serves all
 * ranks that ask at about the same moment. A query is complete when all present ranks have
 * reported, or after ANSWER_SECONDS.
 *
 * A report has a bounded size and takes a bounded time. It lists every team if there are few;
 * otherwise the named one comes first, and then those that were waiting at the last tick.
 * Collectives may end out of order, so a report describes a wait by the oldest one in progress. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "coll/signature.h"
#include "core/control/internal.h"
#include "utils/text.h"

enum { MAX_REPORTED_TEAMS = 64, MAX_NAMED_RANKS = 4, MAX_SHOWN_EDGES = 6 };

#define ANSWER_SECONDS 0.5
/* A report that arrived this long before a query still answers it. */
#define FRESH_SECONDS 0.1

typedef struct {
    uint64_t team, posted, finished, p2p_wait;
    tutti_signature_t last;   /* of call `posted` */
    tutti_signature_t oldest; /* of call finished + 1, if knows_oldest */
    char name[32];
} team_progress_t;

typedef struct progress_report {
    double at;
    size_t count;
    team_progress_t teams[];
} progress_report_t;

/* What a member last reported when it was asked about this very team. Reports for other queries may
 * have replaced that one since. */
typedef struct answer {
    double at;
    bool has_team;
    team_progress_t progress;
} answer_t;

static bool is_in_collective(const team_progress_t *progress)
{
    return progress->posted > progress->finished;
}

static bool is_waiting(const team_progress_t *progress)
{
    return is_in_collective(progress) || progress->p2p_wait;
}

static bool knows_oldest(const team_progress_t *progress)
{
    return progress->posted - progress->finished < HISTORY_RECENT;
}

static const team_progress_t *find_progress(const team_progress_t *teams, size_t count,
                                            uint64_t team_id)
{
    for (size_t i = 0; i < count; i++)
        if (teams[i].team == team_id)
            return &teams[i];
    return NULL;
}

/* ---- Reporting ---- */

static team_progress_t progress_of(const team_state_t *team)
{
    team_progress_t progress = {
        .team = team->group.id, .finished = team->finished, .p2p_wait = team->p2p_wait};
    progress.posted = history_posted(&team->history);
    progress.last = history_signature(&team->history, progress.posted);
    progress.oldest = history_signature(&team->history, progress.finished + 1);
    if (team->status != TUTTI_OK) {
        progress.finished = progress.posted;
        progress.p2p_wait = 0;
    }
    memcpy(progress.name, team->rank_map->name,
           strnlen(team->rank_map->name, sizeof(progress.name) - 1));
    return progress;
}

static void store_answer(team_state_t *team, int world_rank, const progress_report_t *report)
{
    team_watch_t *watch = team->watch;
    int rank = group_rank_of(&team->group, world_rank);
    if (rank >= 0 && !watch->answers)
        watch->answers = calloc((size_t)team->group.size, sizeof(answer_t));
    if (rank < 0 || !watch->answers)
        return;
    const team_progress_t *progress = find_progress(report->teams, report->count, team->group.id);
    watch->answers[rank] = (answer_t){.at = report->at, .has_team = progress != NULL};
    if (progress)
        watch->answers[rank].progress = *progress;
}

static void store_report(context_t *context, int world_rank, uint64_t team_id,
                         const team_progress_t *teams, size_t count)
{
    peer_t *peer = peer_of(context, world_rank);
    free(peer->report);
    progress_report_t *report = peer->report = malloc(sizeof(*report) + count * sizeof(*teams));
    if (!report)
        return;
    *report = (progress_report_t){clock_seconds(), count};
    memcpy(report->teams, teams, count * sizeof(*teams));
    for (size_t i = 0; i < count; i++)
        report->teams[i].name[sizeof(teams->name) - 1] = '\0';
    team_state_t *team = team_state_find(context, team_id);
    if (team)
        store_answer(team, world_rank, report);
}

static size_t collect_progress(const monitor_t *monitor, uint64_t team_id, team_progress_t *teams)
{
    const team_state_t *named = team_state_find(monitor->context, team_id);
    size_t count = 0;
    if (named)
        teams[count++] = progress_of(named);
    LIST_FOR_EACH (watch, &monitor->waiting_teams, team_watch_t, waiting_link) {
        if (count == MAX_REPORTED_TEAMS)
            break;
        if (watch->team != named)
            teams[count++] = progress_of(watch->team);
    }
    FOR_EACH_TEAM (team, monitor->context) {
        if (count == MAX_REPORTED_TEAMS)
            break;
        if (team != named && list_empty(&team->watch->waiting_link))
            teams[count++] = progress_of(team);
    }
    return count;
}

static bool has_just_reported(const monitor_t *monitor, uint64_t team_id, double now)
{
    return monitor->reported_team == team_id && now - monitor->reported_at < FRESH_SECONDS / 2;
}

static void send_report(monitor_t *monitor, uint64_t team_id)
{
    team_progress_t teams[MAX_REPORTED_TEAMS];
    size_t count = collect_progress(monitor, team_id, teams);
    monitor->reported_team = team_id;
    monitor->reported_at = clock_seconds();
    store_report(monitor->context, monitor->context->job.rank, team_id, teams, count);
    control_broadcast(monitor, CONTROL_REPORT, team_id, teams, count * sizeof(*teams));
}

void stall_handle_query(monitor_t *monitor, const control_message_t *message)
{
    if (!has_just_reported(monitor, message->team, clock_seconds()))
        send_report(monitor, message->team);
}

void stall_handle_report(monitor_t *monitor, const control_message_t *message)
{
    store_report(monitor->context, message->origin, message->team,
                 (const team_progress_t *)(message + 1), message->bytes / sizeof(team_progress_t));
}

void monitor_ask(team_state_t *team, double now)
{
    lock_take(&team->context->watch);
    monitor_t *monitor = team->context->monitor;
    if (monitor && !has_just_reported(monitor, team->group.id, now)) {
        control_broadcast(monitor, CONTROL_QUERY, team->group.id, NULL, 0);
        send_report(monitor, team->group.id);
    }
    lock_release(&team->context->watch);
}

/* ---- Reading the reports ---- */

typedef struct {
    const context_t *context;
    const team_state_t *team;
    double fresh_after;
    char *text;
    size_t capacity;
} stall_query_t;

static const progress_report_t *report_of(const stall_query_t *query, int world_rank)
{
    const progress_report_t *report = peer_of(query->context, world_rank)->report;
    return report && report->at > query->fresh_after ? report : NULL;
}

static const team_progress_t *reported_progress(const stall_query_t *query, int world_rank,
                                                uint64_t team_id)
{
    const progress_report_t *report = report_of(query, world_rank);
    return report ? find_progress(report->teams, report->count, team_id) : NULL;
}

/* Whether a member has said how far it is on the query's team. If so, a *progress of NULL means
 * that it does not have the team. */
static bool has_answered(const stall_query_t *query, int rank, const team_progress_t **progress)
{
    const team_state_t *team = query->team;
    int world_rank = team->group.world_ranks[rank];
    const progress_report_t *report = report_of(query, world_rank);
    *progress = reported_progress(query, world_rank, team->group.id);
    if (*progress || (report && report->count < MAX_REPORTED_TEAMS))
        return true;
    const answer_t *answer = team->watch->answers ? &team->watch->answers[rank] : NULL;
    if (!answer || answer->at <= query->fresh_after)
        return false;
    *progress = answer->has_team ? &answer->progress : NULL;
    return true;
}

static bool all_have_answered(const stall_query_t *query)
{
    const context_t *context = query->context;
    const tutti_group_t *group = &query->team->group;
    for (int world_rank = 0; world_rank < context->job.size; world_rank++)
        if (!report_of(query, world_rank) && peer_of(context, world_rank)->state == PEER_PRESENT)
            return false;
    const team_progress_t *progress;
    for (int rank = 0; rank < group->size; rank++)
        if (!has_answered(query, rank, &progress) &&
            peer_of(context, group->world_ranks[rank])->state == PEER_PRESENT)
            return false;
    return true;
}

/* ---- Who is missing ---- */

static void append_wait(const stall_query_t *query, const team_progress_t *progress, bool p2p)
{
    if (p2p)
        text_append(query->text, query->capacity, "%s", message_describe(progress->p2p_wait).text);
    else
        text_append(query->text, query->capacity, "%s #%" PRIu64,
                    knows_oldest(progress) ? signature_describe(progress->oldest).text : "call",
                    progress->finished + 1);
    text_append(query->text, query->capacity, " on team \"%s\"", progress->name);
}

static void append_member(const stall_query_t *query, int world_rank)
{
    const team_progress_t *progress;
    bool answered = has_answered(query, group_rank_of(&query->team->group, world_rank), &progress);
    text_append(query->text, query->capacity, "; %s ", peer_name(query->context, world_rank).text);
    if (!answered)
        text_append(query->text, query->capacity, "does not answer, so it is stopped or cut off");
    else if (!progress)
        text_append(query->text, query->capacity, "has not made this team");
    else if (progress->posted == 0 || signature_code(progress->last) == SIGNATURE_CREATE)
        text_append(query->text, query->capacity, "has called no collective on this team");
    else
        text_append(query->text, query->capacity, "last called %s #%" PRIu64,
                    signature_describe(progress->last).text, progress->posted);
    const progress_report_t *report = answered ? report_of(query, world_rank) : NULL;
    for (size_t i = 0; report && i < report->count; i++)
        if (is_waiting(&report->teams[i])) {
            text_append(query->text, query->capacity, " and is waiting in ");
            append_wait(query, &report->teams[i], report->teams[i].p2p_wait);
            break;
        }
}

static bool is_missing(const stall_query_t *query, int rank, uint64_t sequence, uint64_t p2p_wait)
{
    const tutti_group_t *group = &query->team->group;
    if (p2p_wait && message_peer(p2p_wait) < 0)
        return rank != group->rank;
    if (p2p_wait)
        return group->world_ranks[rank] == message_peer(p2p_wait);
    const team_progress_t *progress;
    has_answered(query, rank, &progress);
    return progress ? progress->posted < sequence : !detector_is_gone(query->team, rank);
}

/* A member whose stream is held up has posted calls that it cannot end. */
static bool is_behind(const stall_query_t *query, int rank, uint64_t sequence)
{
    const team_progress_t *progress;
    has_answered(query, rank, &progress);
    return progress && progress->finished + 1 < sequence;
}

static void append_missing(const stall_query_t *query, uint64_t sequence, uint64_t p2p_wait)
{
    const tutti_group_t *group = &query->team->group;
    int size = query->context->job.size;
    bool *missing = calloc((size_t)size, sizeof(bool)); /* by world rank */
    if (!missing)
        return;
    bool any = false;
    for (int rank = 0; rank < group->size; rank++) {
        missing[group->world_ranks[rank]] = is_missing(query, rank, sequence, p2p_wait);
        any |= missing[group->world_ranks[rank]];
    }
    for (int rank = 0, is_late = any; rank < group->size && !is_late && !p2p_wait; rank++) {
        missing[group->world_ranks[rank]] = rank != group->rank && is_behind(query, rank, sequence);
        any |= missing[group->world_ranks[rank]];
    }
    if (any) {
        text_append(query->text, query->capacity, "it is waiting for ");
        text_append_ranks(query->text, query->capacity, missing, size);
    } else {
        text_append(query->text, query->capacity, "%s",
                    p2p_wait ? "no other rank could send"
                             : "all ranks have made the call, so either one is not advancing it "
                               "(see TUTTI_PROGRESS), or data is not getting through");
    }
    for (int world_rank = 0, named = 0; world_rank < size && named < MAX_NAMED_RANKS; world_rank++)
        if (missing[world_rank]) {
            append_member(query, world_rank);
            named++;
        }
    free(missing);
}

/* ---- Cycles: a breadth-first search of the wait-for graph, from this rank back to itself ---- */

/* How the search got to a rank. */
typedef struct {
    const team_progress_t *wait; /* of the rank before; NULL if the search has not got here */
    int from;
    bool p2p;
} edge_t;

static void follow_waits(const stall_query_t *query, int rank, edge_t *edges, int *queue,
                         int *queued)
{
    const progress_report_t *report = report_of(query, rank);
    for (size_t i = 0; report && i < report->count; i++) {
        const team_progress_t *wait = &report->teams[i];
        for (int other = 0; is_waiting(wait) && other < query->context->job.size; other++) {
            if (other == rank || edges[other].wait)
                continue;
            const team_progress_t *theirs = reported_progress(query, other, wait->team);
            bool p2p = wait->p2p_wait && message_peer(wait->p2p_wait) == other;
            if (theirs && (p2p || (is_in_collective(wait) && theirs->posted <= wait->finished))) {
                edges[other] = (edge_t){wait, rank, p2p};
                queue[(*queued)++] = other;
            }
        }
    }
}

/* `path` has room for every rank. */
static void append_edges(const stall_query_t *query, const edge_t *edges, int *path)
{
    int self = query->context->job.rank;
    int length = 0;
    for (int rank = self; length == 0 || rank != self; rank = edges[rank].from)
        path[length++] = rank;
    text_append(query->text, query->capacity,
                ". They wait for each other in a cycle of %d:", length);
    for (int shown = 0; shown < length && shown < MAX_SHOWN_EDGES; shown++) {
        int rank = path[length - 1 - shown];
        text_append(query->text, query->capacity, "%s rank %d waits for rank %d in ",
                    shown ? ";" : "", edges[rank].from, rank);
        append_wait(query, edges[rank].wait, edges[rank].p2p);
    }
}

static void append_cycle(const stall_query_t *query)
{
    const tutti_job_t *job = &query->context->job;
    edge_t *edges = calloc((size_t)job->size, sizeof(*edges));
    int *queue = calloc((size_t)job->size + 1, sizeof(*queue));
    if (edges && queue) {
        int queued = 0;
        queue[queued++] = job->rank;
        for (int next = 0; next < queued && !edges[job->rank].wait; next++)
            follow_waits(query, queue[next], edges, queue, &queued);
        if (edges[job->rank].wait)
            append_edges(query, edges, queue);
    }
    free(edges);
    free(queue);
}

bool monitor_explain(team_state_t *team, uint64_t sequence, uint64_t p2p_wait, double asked_at,
                     char *text, size_t capacity)
{
    context_t *context = team->context;
    stall_query_t query = {context, team, asked_at - FRESH_SECONDS, text, capacity};
    *text = '\0';
    lock_take(&context->watch);
    bool is_complete = clock_seconds() >= asked_at + ANSWER_SECONDS || all_have_answered(&query);
    if (is_complete) {
        append_missing(&query, sequence, p2p_wait);
        append_cycle(&query);
    }
    lock_release(&context->watch);
    return is_complete;
}
