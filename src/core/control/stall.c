/* "Where are you?": every rank reports how far it is on its teams, and the one that asked works out
 * whom it is waiting for, and whether they are in turn waiting for it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/internal.h"
#include "utils/text.h"

enum { MAX_REPORTED_TEAMS = 64, MAX_NAMED = 4, MAX_CYCLE = 6 };

#define ANSWER_SECONDS 0.5
/* Many ranks ask at about the same moment, and one round of reports serves them all. */
#define FRESH_SECONDS 0.1

typedef struct {
    uint64_t team, posted, finished, p2p_wait;
    tutti_signature_t last, oldest; /* the last call posted, and the first that has not ended */
    char name[32];
} team_progress_t;

typedef struct report {
    double at;
    size_t count;
    team_progress_t teams[];
} progress_report_t;

call_text_t p2p_describe(uint64_t p2p_wait)
{
    call_text_t result;
    int peer = (int)(uint32_t)p2p_wait;
    text_format(result.text, sizeof(result.text),
                p2p_wait >> 56 == TUTTI_SEND ? "send(to " : "recv(from ");
    if (peer < 0)
        text_append(result.text, sizeof(result.text), "any rank");
    else
        text_append(result.text, sizeof(result.text), "rank %d", peer);
    text_append(result.text, sizeof(result.text), ", tag %d)", (int)(p2p_wait >> 32 & 0xffffff));
    return result;
}

/* ---- Answering ---- */

static team_progress_t progress_of(const tutti_team_t *team)
{
    team_progress_t progress = {team->group.id, .finished = team->finished,
                                .p2p_wait = team->p2p_wait};
    progress.posted = history_posted(&team->history);
    progress.last = history_signature(&team->history, progress.posted);
    progress.oldest = progress.posted - progress.finished < HISTORY_RECENT
                          ? history_signature(&team->history, progress.finished + 1)
                          : progress.last;
    if (team->status != TUTTI_OK) {
        progress.finished = progress.posted;
        progress.p2p_wait = 0;
    }
    text_format(progress.name, sizeof(progress.name), "%s", team->rank_map->name);
    return progress;
}

static bool is_waiting(const team_progress_t *progress)
{
    return progress->posted > progress->finished || progress->p2p_wait;
}

static void store(monitor_t *monitor, int rank, const team_progress_t *teams, size_t count)
{
    free(monitor->peers[rank].report);
    progress_report_t *report = monitor->peers[rank].report =
        malloc(sizeof(*report) + count * sizeof(*teams));
    if (!report)
        return;
    *report = (progress_report_t){clock_seconds(), count};
    memcpy(report->teams, teams, count * sizeof(*teams));
    for (size_t i = 0; i < count; i++)
        report->teams[i].name[sizeof(teams->name) - 1] = '\0';
}

static void answer(monitor_t *monitor, uint64_t team_id)
{
    double now = clock_seconds();
    if (monitor->answered_team == team_id && now - monitor->answered_at < FRESH_SECONDS / 2)
        return;
    monitor->answered_team = team_id;
    monitor->answered_at = now;
    team_progress_t teams[MAX_REPORTED_TEAMS];
    size_t count = 0;
    for (int urgency = 2; urgency >= 0; urgency--)
        FOR_EACH_TEAM (team, monitor->context) {
            team_progress_t progress = progress_of(team);
            if (count < MAX_REPORTED_TEAMS &&
                urgency == (team->group.id == team_id ? 2 : is_waiting(&progress)))
                teams[count++] = progress;
        }
    store(monitor, monitor->overlay->rank, teams, count);
    control_broadcast(monitor, CONTROL_REPORT, team_id, teams, count * sizeof(*teams));
}

void stall_handle(monitor_t *monitor, const control_message_t *message)
{
    if (message->kind == CONTROL_QUESTION)
        answer(monitor, message->team);
    else
        store(monitor, message->origin, (const team_progress_t *)(message + 1),
              message->bytes / sizeof(team_progress_t));
}

void monitor_ask(tutti_team_t *team, double now)
{
    monitor_t *monitor = team->context->monitor;
    pthread_mutex_lock(&team->context->watch);
    if (monitor->answered_team != team->group.id || now - monitor->answered_at >= FRESH_SECONDS / 2)
        control_broadcast(monitor, CONTROL_QUESTION, team->group.id, NULL, 0);
    answer(monitor, team->group.id);
    pthread_mutex_unlock(&team->context->watch);
}

/* ---- Explaining ---- */

typedef struct {
    const monitor_t *monitor;
    double asked_at;
    char *text;
    size_t capacity;
} stall_query_t;

static const progress_report_t *report_of(const stall_query_t *query, int rank)
{
    const progress_report_t *report = query->monitor->peers[rank].report;
    return report && report->at > query->asked_at - FRESH_SECONDS ? report : NULL;
}

static const team_progress_t *find_progress(const progress_report_t *report, uint64_t team)
{
    for (size_t i = 0; report && i < report->count; i++)
        if (report->teams[i].team == team)
            return &report->teams[i];
    return NULL;
}

static void append_wait(const stall_query_t *query, const team_progress_t *progress, bool p2p)
{
    if (p2p)
        text_append(query->text, query->capacity, "%s", p2p_describe(progress->p2p_wait).text);
    else
        text_append(query->text, query->capacity, "%s #%" PRIu64,
                    signature_describe(progress->oldest).text, progress->finished + 1);
    text_append(query->text, query->capacity, " on team \"%s\"", progress->name);
}

static void append_progress(const stall_query_t *query, int rank, uint64_t team)
{
    const progress_report_t *report = report_of(query, rank);
    const team_progress_t *progress = find_progress(report, team);
    text_append(query->text, query->capacity, "; %s ",
                overlay_name(query->monitor->overlay, rank).text);
    if (!report)
        text_append(query->text, query->capacity, "does not answer, so it is stopped or cut off");
    else if (!progress)
        text_append(query->text, query->capacity, "has not made this team");
    else if (progress->posted == 0 || signature_code(progress->last) == SIGNATURE_CREATE)
        text_append(query->text, query->capacity, "has called no collective on this team");
    else
        text_append(query->text, query->capacity, "last called %s #%" PRIu64,
                    signature_describe(progress->last).text, progress->posted);
    for (size_t i = 0; report && i < report->count; i++)
        if (is_waiting(&report->teams[i])) {
            text_append(query->text, query->capacity, " and is waiting in ");
            append_wait(query, &report->teams[i], report->teams[i].p2p_wait);
            break;
        }
}

static void append_missing(const stall_query_t *query, const tutti_team_t *team, uint64_t sequence,
                           uint64_t p2p_wait)
{
    int size = query->monitor->overlay->size;
    int peer = (int)(uint32_t)p2p_wait;
    bool *missing = calloc((size_t)size, sizeof(bool));
    int count = 0;
    for (int member = 0; missing && member < team->group.size; member++) {
        int rank = team->group.world_ranks[member];
        const team_progress_t *progress = find_progress(report_of(query, rank), team->group.id);
        if (p2p_wait)
            missing[rank] = peer < 0 ? member != team->group.rank : rank == peer;
        else
            missing[rank] =
                progress ? progress->posted < sequence : !detector_is_gone(team, member);
        count += missing[rank];
    }
    if (count) {
        text_append(query->text, query->capacity, "it is waiting for ");
        text_append_ranks(query->text, query->capacity, missing, size);
    } else {
        text_append(query->text, query->capacity, "%s",
                    p2p_wait ? "no other rank could send"
                             : "all ranks have made the call, so either one is not advancing it "
                               "(see TUTTI_PROGRESS), or data is not getting through");
    }
    for (int rank = 0, named = 0; count && rank < size && named < MAX_NAMED; rank++)
        if (missing[rank]) {
            append_progress(query, rank, team->group.id);
            named++;
        }
    free(missing);
}

/* How the search for a cycle got to a rank. */
typedef struct {
    const team_progress_t *wait; /* of the rank before; NULL if it has not been reached */
    int from;
    bool p2p;
} edge_t;

static void follow_waits(const stall_query_t *query, int rank, edge_t *edges, int *queue,
                         int *queued)
{
    const progress_report_t *report = report_of(query, rank);
    for (size_t i = 0; report && i < report->count; i++) {
        const team_progress_t *wait = &report->teams[i];
        for (int other = 0; is_waiting(wait) && other < query->monitor->overlay->size; other++) {
            const team_progress_t *theirs =
                edges[other].wait ? NULL : find_progress(report_of(query, other), wait->team);
            bool p2p = wait->p2p_wait && (int)(uint32_t)wait->p2p_wait == other;
            if (theirs && other != rank &&
                (p2p || (wait->posted > wait->finished && theirs->posted <= wait->finished))) {
                edges[other] = (edge_t){wait, rank, p2p};
                queue[(*queued)++] = other;
            }
        }
    }
}

static void append_cycle(const stall_query_t *query)
{
    const overlay_t *overlay = query->monitor->overlay;
    edge_t *edges = calloc((size_t)overlay->size, sizeof(*edges));
    int *queue = calloc((size_t)overlay->size + 1, sizeof(*queue));
    int queued = 0;
    if (edges && queue)
        queue[queued++] = overlay->rank;
    for (int next = 0; next < queued && !edges[overlay->rank].wait; next++)
        follow_waits(query, queue[next], edges, queue, &queued);
    if (queued && edges[overlay->rank].wait) {
        int length = 0;
        for (int rank = overlay->rank; length == 0 || rank != overlay->rank;
             rank = edges[rank].from)
            queue[length++] = rank;
        text_append(query->text, query->capacity,
                    ". They wait for each other in a cycle of %d:", length);
        for (int shown = 0; shown < length && shown < MAX_CYCLE; shown++) {
            int rank = queue[length - 1 - shown];
            text_append(query->text, query->capacity, "%s rank %d waits for rank %d in ",
                        shown ? ";" : "", edges[rank].from, rank);
            append_wait(query, edges[rank].wait, edges[rank].p2p);
        }
    }
    free(edges);
    free(queue);
}

bool monitor_explain(tutti_team_t *team, uint64_t sequence, uint64_t p2p_wait, double asked_at,
                     char *text, size_t capacity)
{
    context_t *context = team->context;
    stall_query_t query = {context->monitor, asked_at, text, capacity};
    bool complete = true;
    *text = '\0';
    pthread_mutex_lock(&context->watch);
    for (int rank = 0; rank < context->job.size && clock_seconds() < asked_at + ANSWER_SECONDS;
         rank++)
        complete &= report_of(&query, rank) || monitor_is_gone(context, rank);
    if (complete) {
        append_missing(&query, team, sequence, p2p_wait);
        append_cycle(&query);
    }
    pthread_mutex_unlock(&context->watch);
    return complete;
}
