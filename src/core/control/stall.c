/* "Where are you?": every rank reports how far it is on its teams, and the one that asked works out
 * whom it is waiting for, and whether they are in turn waiting for it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/control/internal.h"
#include "utils/text.h"

enum { MOST_STANDINGS = 64, MOST_NAMED = 4, MOST_CYCLE = 6 };

#define ANSWER_SECONDS 0.5
/* Many ranks ask at about the same moment, and one round of reports serves them all. */
#define FRESH_SECONDS 0.1

typedef struct {
    uint64_t team, posted, finished, p2p_wait;
    tutti_signature_t last, oldest; /* the last call posted, and the first that has not ended */
    char name[32];
} standing_t;

typedef struct report {
    double at;
    size_t count;
    standing_t standings[];
} report_t;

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

static standing_t standing_of(const tutti_team_t *team)
{
    standing_t standing = {team->group.id, .finished = team->finished, .p2p_wait = team->p2p_wait};
    standing.posted = history_posted(&team->history);
    standing.last = history_signature(&team->history, standing.posted);
    standing.oldest = standing.posted - standing.finished < HISTORY_RECENT
                          ? history_signature(&team->history, standing.finished + 1)
                          : standing.last;
    if (team->status != TUTTI_OK) {
        standing.finished = standing.posted;
        standing.p2p_wait = 0;
    }
    text_format(standing.name, sizeof(standing.name), "%s", team->roster->name);
    return standing;
}

static bool is_waiting(const standing_t *standing)
{
    return standing->posted > standing->finished || standing->p2p_wait;
}

static void store(monitor_t *monitor, int rank, const standing_t *standings, size_t count)
{
    free(monitor->peers[rank].report);
    report_t *report = monitor->peers[rank].report =
        malloc(sizeof(*report) + count * sizeof(*standings));
    if (!report)
        return;
    *report = (report_t){clock_seconds(), count};
    memcpy(report->standings, standings, count * sizeof(*standings));
    for (size_t i = 0; i < count; i++)
        report->standings[i].name[sizeof(standings->name) - 1] = '\0';
}

static void answer(monitor_t *monitor, uint64_t team_id)
{
    double now = clock_seconds();
    if (monitor->answered_team == team_id && now - monitor->answered_at < FRESH_SECONDS / 2)
        return;
    monitor->answered_team = team_id;
    monitor->answered_at = now;
    standing_t standings[MOST_STANDINGS];
    size_t count = 0;
    for (int urgency = 2; urgency >= 0; urgency--)
        FOR_EACH_TEAM (team, monitor->context) {
            standing_t standing = standing_of(team);
            if (count < MOST_STANDINGS &&
                urgency == (team->group.id == team_id ? 2 : is_waiting(&standing)))
                standings[count++] = standing;
        }
    store(monitor, monitor->mesh->rank, standings, count);
    news_flood(monitor, NEWS_REPORT, team_id, standings, count * sizeof(*standings));
}

void inquiry_hear(monitor_t *monitor, const news_t *news)
{
    if (news->kind == NEWS_QUESTION)
        answer(monitor, news->team);
    else
        store(monitor, news->origin, (const standing_t *)(news + 1),
              news->bytes / sizeof(standing_t));
}

void monitor_ask(tutti_team_t *team, double now)
{
    monitor_t *monitor = team->context->monitor;
    pthread_mutex_lock(&team->context->watch);
    if (monitor->answered_team != team->group.id || now - monitor->answered_at >= FRESH_SECONDS / 2)
        news_flood(monitor, NEWS_QUESTION, team->group.id, NULL, 0);
    answer(monitor, team->group.id);
    pthread_mutex_unlock(&team->context->watch);
}

/* ---- Explaining ---- */

typedef struct {
    const monitor_t *monitor;
    double asked_at;
    char *text;
    size_t capacity;
} inquiry_t;

static const report_t *report_of(const inquiry_t *inquiry, int rank)
{
    const report_t *report = inquiry->monitor->peers[rank].report;
    return report && report->at > inquiry->asked_at - FRESH_SECONDS ? report : NULL;
}

static const standing_t *find_standing(const report_t *report, uint64_t team)
{
    for (size_t i = 0; report && i < report->count; i++)
        if (report->standings[i].team == team)
            return &report->standings[i];
    return NULL;
}

static void append_wait(const inquiry_t *inquiry, const standing_t *standing, bool p2p)
{
    if (p2p)
        text_append(inquiry->text, inquiry->capacity, "%s", p2p_describe(standing->p2p_wait).text);
    else
        text_append(inquiry->text, inquiry->capacity, "%s #%" PRIu64,
                    signature_describe(standing->oldest).text, standing->finished + 1);
    text_append(inquiry->text, inquiry->capacity, " on team \"%s\"", standing->name);
}

static void append_whereabouts(const inquiry_t *inquiry, int rank, uint64_t team)
{
    const report_t *report = report_of(inquiry, rank);
    const standing_t *standing = find_standing(report, team);
    text_append(inquiry->text, inquiry->capacity, "; %s ",
                mesh_name(inquiry->monitor->mesh, rank).text);
    if (!report)
        text_append(inquiry->text, inquiry->capacity,
                    "does not answer, so it is stopped or cut off");
    else if (!standing)
        text_append(inquiry->text, inquiry->capacity, "has not made this team");
    else if (standing->posted == 0 || signature_code(standing->last) == SIGNATURE_CREATE)
        text_append(inquiry->text, inquiry->capacity, "has called no collective on this team");
    else
        text_append(inquiry->text, inquiry->capacity, "last called %s #%" PRIu64,
                    signature_describe(standing->last).text, standing->posted);
    for (size_t i = 0; report && i < report->count; i++)
        if (is_waiting(&report->standings[i])) {
            text_append(inquiry->text, inquiry->capacity, " and is waiting in ");
            append_wait(inquiry, &report->standings[i], report->standings[i].p2p_wait);
            break;
        }
}

static void append_missing(const inquiry_t *inquiry, const tutti_team_t *team, uint64_t sequence,
                           uint64_t p2p_wait)
{
    int size = inquiry->monitor->mesh->size;
    int peer = (int)(uint32_t)p2p_wait;
    bool *missing = calloc((size_t)size, sizeof(bool));
    int count = 0;
    for (int member = 0; missing && member < team->group.size; member++) {
        int rank = team->group.world_ranks[member];
        const standing_t *standing = find_standing(report_of(inquiry, rank), team->group.id);
        if (p2p_wait)
            missing[rank] = peer < 0 ? member != team->group.rank : rank == peer;
        else
            missing[rank] = standing ? standing->posted < sequence : !fates_is_gone(team, member);
        count += missing[rank];
    }
    if (count) {
        text_append(inquiry->text, inquiry->capacity, "it is waiting for ");
        text_append_ranks(inquiry->text, inquiry->capacity, missing, size);
    } else {
        text_append(inquiry->text, inquiry->capacity, "%s",
                    p2p_wait ? "no other rank could send"
                             : "all ranks have made the call, so either one is not advancing it "
                               "(see TUTTI_PROGRESS), or data is not getting through");
    }
    for (int rank = 0, named = 0; count && rank < size && named < MOST_NAMED; rank++)
        if (missing[rank]) {
            append_whereabouts(inquiry, rank, team->group.id);
            named++;
        }
    free(missing);
}

/* How the search for a cycle got to a rank. */
typedef struct {
    const standing_t *wait; /* of the rank before; NULL if it has not been reached */
    int from;
    bool p2p;
} edge_t;

static void follow_waits(const inquiry_t *inquiry, int rank, edge_t *edges, int *queue, int *queued)
{
    const report_t *report = report_of(inquiry, rank);
    for (size_t i = 0; report && i < report->count; i++) {
        const standing_t *wait = &report->standings[i];
        for (int other = 0; is_waiting(wait) && other < inquiry->monitor->mesh->size; other++) {
            const standing_t *theirs =
                edges[other].wait ? NULL : find_standing(report_of(inquiry, other), wait->team);
            bool p2p = wait->p2p_wait && (int)(uint32_t)wait->p2p_wait == other;
            if (theirs && other != rank &&
                (p2p || (wait->posted > wait->finished && theirs->posted <= wait->finished))) {
                edges[other] = (edge_t){wait, rank, p2p};
                queue[(*queued)++] = other;
            }
        }
    }
}

static void append_cycle(const inquiry_t *inquiry)
{
    const mesh_t *mesh = inquiry->monitor->mesh;
    edge_t *edges = calloc((size_t)mesh->size, sizeof(*edges));
    int *queue = calloc((size_t)mesh->size + 1, sizeof(*queue));
    int queued = 0;
    if (edges && queue)
        queue[queued++] = mesh->rank;
    for (int next = 0; next < queued && !edges[mesh->rank].wait; next++)
        follow_waits(inquiry, queue[next], edges, queue, &queued);
    if (queued && edges[mesh->rank].wait) {
        int length = 0;
        for (int rank = mesh->rank; length == 0 || rank != mesh->rank; rank = edges[rank].from)
            queue[length++] = rank;
        text_append(inquiry->text, inquiry->capacity,
                    ". They wait for each other in a cycle of %d:", length);
        for (int shown = 0; shown < length && shown < MOST_CYCLE; shown++) {
            int rank = queue[length - 1 - shown];
            text_append(inquiry->text, inquiry->capacity, "%s rank %d waits for rank %d in ",
                        shown ? ";" : "", edges[rank].from, rank);
            append_wait(inquiry, edges[rank].wait, edges[rank].p2p);
        }
    }
    free(edges);
    free(queue);
}

bool monitor_explain(tutti_team_t *team, uint64_t sequence, uint64_t p2p_wait, double asked_at,
                     char *text, size_t capacity)
{
    context_t *context = team->context;
    inquiry_t inquiry = {context->monitor, asked_at, text, capacity};
    bool complete = true;
    *text = '\0';
    pthread_mutex_lock(&context->watch);
    for (int rank = 0; rank < context->job.size && clock_seconds() < asked_at + ANSWER_SECONDS;
         rank++)
        complete &= report_of(&inquiry, rank) || monitor_is_gone(context, rank);
    if (complete) {
        append_missing(&inquiry, team, sequence, p2p_wait);
        append_cycle(&inquiry);
    }
    pthread_mutex_unlock(&context->watch);
    return complete;
}
