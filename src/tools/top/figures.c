/* From two surveys of a job to its figures. core/control/report.c writes what this reads.
 *
 * Each rank reports running totals and the time by its own clock, so no two hosts' clocks are ever
 * compared. Who keeps whom waiting follows from the share of that time which each spent in calls:
 *
 * - In a team's collectives, the member that arrives last spends the least time. So a member is
 *   *awaited* for the longest time of any other member less its own, and *waits* for its own time
 *   less the shortest. Both are summed over its teams.
 * - Of two ranks that exchange messages, the one that spends longer on the other's waits for it,
 *   by the difference. The time that both spend is no rank's fault, and neither is awaited in it.
 *
 * A rank that is awaited while it waits itself only passes a delay on. So it *delays* the others
 * for the difference, which leaves the cause at the end of a chain with all of the blame. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tools/top/snapshot.h"

/* Ranks of a balanced job differ by a few percent. */
#define STRAGGLER_SHARE 0.1
/* A call that has lasted this long makes its rank "waiting", even if other calls go on. */
#define WAITING_SECONDS 1.0

typedef struct {
    const json_t *report;   /* NULL if it has not answered */
    const json_t *baseline; /* its earlier report; NULL if the two cannot be compared */
    const json_t *absence;  /* what the asker knows of it instead */
    double seconds;
    bool is_member, has_failed_team;
    double awaited, waits;                   /* in collectives */
    double awaited_by_peer, waits_for_peers; /* in messages: by the worst peer, and for all */
    double waits_mutually; /* in messages, as far as the peer spends as long on this rank's */
} rank_t;

/* One member's part in a team. */
typedef struct {
    const char *id;
    rank_t *rank;
    const json_t *now, *before; /* the second is NULL if it had only zeros */
    bool is_comparable;
} member_t;

typedef struct {
    int from, to;
    double share;
} message_wait_t;

typedef struct {
    rank_t *ranks; /* by world rank */
    int size;
} job_t;

/* ---- Ranks ---- */

static int rank_in(const json_t *object)
{
    return (int)json_number(object, "rank", -1);
}

static rank_t *find_rank(const job_t *job, int64_t rank)
{
    return rank >= 0 && rank < job->size ? &job->ranks[rank] : NULL;
}

static double change(const json_t *now, const json_t *before, const char *key)
{
    return fmax((double)(json_number(now, key, 0) - json_number(before, key, 0)), 0);
}

static double share(const rank_t *rank, double nanoseconds)
{
    return fmin(nanoseconds * 1e-9 / rank->seconds, 1);
}

static job_t read_ranks(const json_t *earlier, const json_t *later)
{
    job_t job = {.size = (int)(json_count(json_items(later, "reports")) +
                               json_count(json_items(later, "missing")))};
    job.ranks = must_allocate((size_t)job.size, sizeof(*job.ranks));
    rank_t *rank;
    for (const json_t *item = json_items(later, "reports"); item; item = item->next)
        if ((rank = find_rank(&job, rank_in(item))) != NULL)
            rank->report = item;
    for (const json_t *item = json_items(later, "missing"); item; item = item->next)
        if ((rank = find_rank(&job, rank_in(item))) != NULL)
            rank->absence = item;
    for (const json_t *item = json_items(earlier, "reports"); item; item = item->next) {
        rank = find_rank(&job, rank_in(item));
        if (!rank ||
            strcmp(json_text(item, "metered_since"), json_text(rank->report, "metered_since")) != 0)
            continue;
        rank->seconds = change(rank->report, item, "metered_ns") * 1e-9;
        rank->baseline = rank->seconds > 0 ? item : NULL;
    }
    return job;
}

/* ---- Teams ---- */

static int compare_members(const void *a, const void *b)
{
    const member_t *first = a;
    const member_t *second = b;
    int order = strcmp(first->id, second->id);
    return order ? order : (int)(first->rank - second->rank);
}

static member_t member_of(rank_t *rank, const json_t *team)
{
    member_t member = {.id = json_text(team, "id"),
                       .rank = rank,
                       .now = team,
                       .before = json_items(rank->baseline, "teams")};
    while (member.before && strcmp(json_text(member.before, "id"), member.id) != 0)
        member.before = member.before->next;
    member.is_comparable = member.before || json_number(rank->baseline, "has_all_readings", 0);
    return member;
}

/* Those of a team come together. */
static member_t *read_members(const job_t *job, size_t *count)
{
    *count = 0;
    for (const rank_t *rank = job->ranks; rank < job->ranks + job->size; rank++)
        *count += json_count(json_items(rank->report, "teams"));
    member_t *members = must_allocate(*count, sizeof(*members));
    member_t *next = members;
    for (rank_t *rank = job->ranks; rank < job->ranks + job->size; rank++)
        for (const json_t *team = json_items(rank->report, "teams"); team; team = team->next)
            *next++ = member_of(rank, team);
    qsort(members, *count, sizeof(*members), compare_members);
    return members;
}

static double member_change(const member_t *member, const char *key)
{
    return change(member->now, member->before, key);
}

static double member_rate(const member_t *member, const char *key)
{
    return member_change(member, key) / member->rank->seconds;
}

/* A collective counts once, and a message once, on its sender. */
static team_figures_t sum_up_team(const member_t *members, size_t count)
{
    const json_t *first = members->now;
    team_figures_t team = {.id = members->id,
                           .name = json_text(first, "name"),
                           .description = json_text(first, "description"),
                           .status = "ok",
                           .size = (int)json_number(first, "size", 0),
                           .first_rank = (int)json_number(first, "first_rank", 0)};
    double collectives = NAN;
    double collective_bytes = NAN;
    double timed = 0;
    double timed_ns = 0;
    for (const member_t *member = members; member < members + count; member++) {
        if (strcmp(json_text(member->now, "status"), "ok") != 0) {
            team.status = json_text(member->now, "status");
            member->rank->has_failed_team = true;
        }
        if (!member->is_comparable)
            continue;
        collectives = fmax(collectives, member_rate(member, "collectives"));
        collective_bytes = fmax(collective_bytes, member_rate(member, "collective_bytes"));
        team.calls_per_second += member_rate(member, "sends");
        team.bytes_per_second += member_rate(member, "sent_bytes");
        timed += member_change(member, "timed");
        timed_ns += member_change(member, "timed_ns");
    }
    team.calls_per_second += collectives;
    team.bytes_per_second += collective_bytes;
    team.latency = timed > 0 ? timed_ns * 1e-9 / timed : NAN;
    return team;
}

static double share_in_collectives(const member_t *member)
{
    return member->is_comparable ? share(member->rank, member_change(member, "in_collectives_ns"))
                                 : NAN;
}

/* A member that does not answer is not running, and so counts as in no call. */
static void weigh_collectives(const job_t *job, const member_t *members, size_t count)
{
    double longest = 0;
    double shortest = 1;
    for (const member_t *member = members; member < members + count; member++) {
        longest = fmax(longest, share_in_collectives(member));
        shortest = fmin(shortest, share_in_collectives(member));
    }
    for (const json_t *item = json_items(members->now, "missing"); item; item = item->next) {
        rank_t *missing = find_rank(job, item->number);
        if (!missing || missing->report)
            continue;
        missing->is_member = true;
        missing->awaited += longest;
        shortest = 0;
    }
    for (const member_t *member = members; member < members + count; member++)
        if (member->is_comparable) {
            member->rank->awaited += longest - share_in_collectives(member);
            member->rank->waits += share_in_collectives(member) - shortest;
        }
}

static int compare_figures(double a, double b)
{
    a = isnan(a) ? 0 : a;
    b = isnan(b) ? 0 : b;
    return (a < b) - (a > b);
}

static int compare_teams(const void *a, const void *b)
{
    const team_figures_t *first = a;
    const team_figures_t *second = b;
    int order = compare_figures(first->bytes_per_second, second->bytes_per_second);
    if (!order)
        order = compare_figures(first->calls_per_second, second->calls_per_second);
    if (!order)
        order = strcmp(first->name, second->name);
    if (!order)
        order = first->first_rank - second->first_rank;
    return order ? order : strcmp(first->id, second->id);
}

static void add_teams(snapshot_t *snapshot, const job_t *job)
{
    size_t count;
    member_t *members = read_members(job, &count);
    snapshot->teams = must_allocate(count, sizeof(*snapshot->teams));
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && strcmp(members[end].id, members[first].id) == 0;)
            end++;
        snapshot->teams[snapshot->team_count++] = sum_up_team(members + first, end - first);
        weigh_collectives(job, members + first, end - first);
    }
    qsort(snapshot->teams, snapshot->team_count, sizeof(*snapshot->teams), compare_teams);
    free(members);
}

/* ---- Messages ---- */

static int compare_waits(const void *a, const void *b)
{
    const message_wait_t *first = a;
    const message_wait_t *second = b;
    return first->from != second->from ? first->from - second->from : first->to - second->to;
}

/* A report lists its peers in order, and so the result is in that of compare_waits. */
static message_wait_t *read_message_waits(const job_t *job, size_t *count)
{
    size_t most = 0;
    for (const rank_t *rank = job->ranks; rank < job->ranks + job->size; rank++)
        most += json_count(json_items(rank->report, "awaited"));
    message_wait_t *waits = must_allocate(most, sizeof(*waits));
    *count = 0;
    for (int from = 0; from < job->size; from++) {
        const rank_t *rank = &job->ranks[from];
        const json_t *before = json_items(rank->baseline, "awaited");
        for (const json_t *peer = json_items(rank->report, "awaited"); peer && rank->baseline;
             peer = peer->next) {
            int to = rank_in(peer);
            while (before && rank_in(before) < to)
                before = before->next;
            double waited = change(peer, rank_in(before) == to ? before : NULL, "ns");
            if (find_rank(job, to))
                waits[(*count)++] = (message_wait_t){from, to, share(rank, waited)};
        }
    }
    return waits;
}

static void weigh_messages(const job_t *job)
{
    size_t count;
    message_wait_t *waits = read_message_waits(job, &count);
    for (const message_wait_t *wait = waits; wait < waits + count; wait++) {
        const message_wait_t *reverse =
            bsearch(&(message_wait_t){.from = wait->to, .to = wait->from}, waits, count,
                    sizeof(*waits), compare_waits);
        double excess = fmax(wait->share - (reverse ? reverse->share : 0), 0);
        rank_t *from = &job->ranks[wait->from];
        rank_t *to = &job->ranks[wait->to];
        from->waits_for_peers += excess;
        from->waits_mutually += wait->share - excess;
        to->awaited_by_peer = fmax(to->awaited_by_peer, excess);
    }
    free(waits);
}

/* ---- The ranks' figures ---- */

static call_figures_t read_call(const json_t *call)
{
    if (!call)
        return (call_figures_t){0};
    return (call_figures_t){
        .text = json_text(call, "text"),
        .team = json_text(call, "team"),
        .label = json_text(call, "label"),
        .sequence = json_number(call, "sequence", 0),
        .has_ended = json_number(call, "has_ended", 0),
        .seconds = json_get(call, "age_ns") ? change(call, NULL, "age_ns") * 1e-9 : NAN};
}

static const char *state_of(const rank_t *rank, const call_figures_t *call)
{
    if (!rank->report)
        return json_text(rank->absence, "state");
    bool is_in_call = call->text && !call->has_ended;
    if (is_in_call && call->seconds >= WAITING_SECONDS)
        return "waiting";
    /* Without a baseline, only its last call tells. */
    if (rank->baseline ? change(rank->report, rank->baseline, "ended_calls") > 0
                       : call->text && call->seconds < WAITING_SECONDS)
        return "running";
    if (is_in_call)
        return "waiting";
    return rank->has_failed_team ? "failed" : "outside";
}

static double total_wait(const rank_t *rank)
{
    return fmin(rank->waits + rank->waits_for_peers, 1);
}

/* Several teams may wait for a rank at once, but nobody has waited for more than `longest_wait`. */
static rank_figures_t sum_up_rank(const rank_t *rank, double longest_wait)
{
    const json_t *about = rank->report ? rank->report : rank->absence;
    rank_figures_t figures = {.rank = rank_in(about),
                              .pid = (int)json_number(about, "pid", 0),
                              .host = json_text(about, "host"),
                              .transport = json_text(about, "transport"),
                              .delays = NAN,
                              .waits = NAN,
                              .call = read_call(json_get(rank->report, "call"))};
    figures.state = state_of(rank, &figures.call);
    double awaited_by_peer = fmin(rank->awaited_by_peer, fmax(1 - rank->waits_mutually, 0));
    double awaited = fmin(rank->awaited + awaited_by_peer, longest_wait);
    if (rank->baseline) {
        figures.waits = total_wait(rank);
        figures.delays = fmax(awaited - figures.waits, 0);
    } else if (!rank->report) {
        figures.delays = awaited;
    }
    return figures;
}

static bool is_in_step(const rank_figures_t *rank)
{
    return strcmp(rank->state, "running") == 0 || strcmp(rank->state, "waiting") == 0;
}

/* By whole percent, so that noise does not shuffle the rows. */
static int compare_ranks(const void *a, const void *b)
{
    const rank_figures_t *first = a;
    const rank_figures_t *second = b;
    int order = compare_figures(round(first->delays * 100), round(second->delays * 100));
    if (!order)
        order = is_in_step(first) - is_in_step(second);
    return order ? order : first->rank - second->rank;
}

/* A rank that is gone is shown for as long as a team has it. */
static bool is_shown(const rank_t *rank)
{
    return rank->report || rank->is_member ||
           strcmp(json_text(rank->absence, "state"), "unresponsive") == 0;
}

static void add_ranks(snapshot_t *snapshot, const job_t *job)
{
    snapshot->ranks = must_allocate((size_t)job->size, sizeof(*snapshot->ranks));
    double longest_wait = 0;
    for (const rank_t *rank = job->ranks; rank < job->ranks + job->size; rank++)
        longest_wait = fmax(longest_wait, total_wait(rank));
    for (const rank_t *rank = job->ranks; rank < job->ranks + job->size; rank++) {
        if (is_shown(rank))
            snapshot->ranks[snapshot->rank_count++] = sum_up_rank(rank, longest_wait);
        snapshot->seconds = fmax(snapshot->seconds, rank->seconds);
        snapshot->lacks_teams |= json_number(rank->report, "teams_left_out", 0) > 0;
    }
    qsort(snapshot->ranks, snapshot->rank_count, sizeof(*snapshot->ranks), compare_ranks);
    snapshot->has_straggler = snapshot->rank_count && snapshot->ranks->delays >= STRAGGLER_SHARE;
}

snapshot_t snapshot_between(const json_t *earlier, const json_t *later)
{
    snapshot_t snapshot = {.job_id = json_text(later, "job_id"),
                           .context = json_text(later, "context")};
    job_t job = read_ranks(earlier, later);
    add_teams(&snapshot, &job);
    weigh_messages(&job);
    add_ranks(&snapshot, &job);
    free(job.ranks);
    return snapshot;
}

void snapshot_free(snapshot_t *snapshot)
{
    free(snapshot->teams);
    free(snapshot->ranks);
}
