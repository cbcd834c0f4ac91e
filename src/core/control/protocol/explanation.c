#include "core/control/protocol/explanation.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "coll/signature.h"
#include "utils/text.h"

enum { MAX_NAMED_RANKS = 4, MAX_SHOWN_EDGES = 6, MAX_SHOWN_FRAMES = 4, FRAMES_BYTES = 400 };

static const progress_report_t *report_at(const tally_t *reports, int index)
{
    return (const progress_report_t *)reports->entries[index]->answer;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `index` declares a variable */
#define FOR_EACH_REPORT_ON(index, reports, id)                       \
    for (int index = tally_search(reports, &(id), sizeof(uint64_t)); \
         index < (reports)->count && report_at(reports, index)->team == (id); index++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The latest, if the rank has answered twice. NULL if it does not have the team. */
static const progress_report_t *report_of(const tally_t *reports, int rank, uint64_t team)
{
    const progress_report_t *latest = NULL;
    FOR_EACH_REPORT_ON (i, reports, team)
        if (rank_set_has(reports->entries[i]->ranks, rank) &&
            (!latest || report_at(reports, i)->posted > latest->posted))
            latest = report_at(reports, i);
    return latest;
}

/* The ranks that have posted that call, or else those that have finished it. */
static rank_set_t ranks_at(const tally_t *reports, uint64_t team, uint64_t sequence,
                           bool is_finished)
{
    rank_set_t ranks = {0};
    FOR_EACH_REPORT_ON (i, reports, team)
        if ((is_finished ? report_at(reports, i)->finished : report_at(reports, i)->posted) >=
            sequence)
            rank_set_add(&ranks, reports->entries[i]->ranks);
    return ranks;
}

static void append_wait(const explanation_t *explanation, const progress_report_t *report,
                        uint64_t message)
{
    if (message)
        text_append(explanation->text, explanation->capacity, "%s", message_describe(message).text);
    else
        text_append(explanation->text, explanation->capacity, "%s #%" PRIu64,
                    report->posted - report->finished < HISTORY_RECENT
                        ? signature_describe(report->oldest).text
                        : "call",
                    report->finished + 1);
    text_append(explanation->text, explanation->capacity, " on team \"%.*s\"",
                (int)sizeof(report->name), report->name);
}

/* ---- Who is missing ---- */

/* The wait in which a thread of that rank is blocked, or else any other, or NULL. */
static const progress_report_t *wait_of(const tally_t *reports, int rank)
{
    const progress_report_t *wait = NULL;
    for (int i = 0; i < reports->count; i++) {
        const progress_report_t *report = report_at(reports, i);
        if (report_is_waiting(report) && rank_set_has(reports->entries[i]->ranks, rank) &&
            (!wait || report_is_blocked(report)))
            wait = report;
    }
    return wait;
}

static void append_member(const explanation_t *explanation, int rank)
{
    const control_t *control = explanation->control;
    char *text = explanation->text;
    size_t capacity = explanation->capacity;
    const progress_report_t *report =
        report_of(explanation->reports, rank, explanation->watch->team->group.id);
    text_append(text, capacity, "; %s ", control->port->name_of(control->arg, rank).text);
    if (!report_of(explanation->reports, rank, 0))
        text_append(text, capacity, "does not answer, so it is stopped or cut off");
    else if (!report)
        text_append(text, capacity, "has not made this team");
    else if (report->posted == 0 || signature_code(report->last) == SIGNATURE_CREATE)
        text_append(text, capacity, "has called no collective on this team");
    else
        text_append(text, capacity, "last called %s #%" PRIu64,
                    signature_describe(report->last).text, report->posted);
    const progress_report_t *wait = wait_of(explanation->reports, rank);
    if (wait) {
        text_append(text, capacity, " and is waiting in ");
        append_wait(explanation, wait,
                    wait->blocked_message ? wait->blocked_message : wait->p2p_wait);
    }
}

static rank_set_t members_short_of(const explanation_t *explanation, uint64_t sequence,
                                   bool is_finished)
{
    const team_watch_t *watch = explanation->watch;
    rank_set_t ranks = rank_set_copy(watch->members);
    rank_set_t there = ranks_at(explanation->reports, watch->team->group.id, sequence, is_finished);
    rank_set_remove(&ranks, there);
    rank_set_remove(&ranks, watch->departed);
    rank_set_remove(&ranks, explanation->control->gone);
    rank_set_remove(&ranks, ONE_RANK(explanation->control->rank));
    rank_set_free(&there);
    return ranks;
}

rank_set_t explain_find_missing(const explanation_t *explanation)
{
    const stall_question_t *question = explanation->question;
    if (question->p2p_wait && message_peer(question->p2p_wait) >= 0)
        return rank_set_copy(ONE_RANK(message_peer(question->p2p_wait)));
    rank_set_t missing =
        members_short_of(explanation, question->p2p_wait ? UINT64_MAX : question->sequence, false);
    if (missing.count || question->p2p_wait)
        return missing;
    /* A member whose stream is held up has posted calls that it cannot end. */
    rank_set_free(&missing);
    return members_short_of(explanation, question->sequence - (question->sequence > 0), true);
}

void explain_ranks(rank_set_t ranks, char *text, size_t capacity)
{
    bool *is_listed = allocation_new((size_t)rank_set_end(ranks));
    if (!is_listed)
        return;
    FOR_EACH_RANK (rank, ranks)
        is_listed[rank] = true;
    text_append_ranks(text, capacity, is_listed, rank_set_end(ranks));
    free(is_listed);
}

rank_set_t explain_missing(const explanation_t *explanation)
{
    rank_set_t missing = explain_find_missing(explanation);
    if (!missing.count) {
        text_append(explanation->text, explanation->capacity, "%s",
                    explanation->question->p2p_wait
                        ? "no other rank could send"
                        : "all ranks have made the call, so either one is not advancing it (see "
                          "TUTTI_PROGRESS), or data is not getting through");
        return missing;
    }
    text_append(explanation->text, explanation->capacity, "it is waiting for ");
    explain_ranks(missing, explanation->text, explanation->capacity);
    for (int i = 0; i < min_int(rank_set_size(missing), MAX_NAMED_RANKS); i++)
        append_member(explanation, rank_set_at(missing, i));
    return missing;
}

/* ---- Present stacks ---- */

static rank_set_t ranks_that(const tally_t *reports, bool (*test)(const progress_report_t *))
{
    rank_set_t ranks = {0};
    for (int i = 0; i < reports->count; i++)
        if (test(report_at(reports, i)))
            rank_set_add(&ranks, reports->entries[i]->ranks);
    return ranks;
}

static int first_with_stack(const explanation_t *explanation, rank_set_t among, rank_set_t except)
{
    rank_set_t ranks = rank_set_copy(tally_ranks(explanation->reports, HAS_STACK_REPORT));
    rank_set_keep(&ranks, among);
    rank_set_remove(&ranks, except);
    rank_set_remove(&ranks, ONE_RANK(explanation->control->rank));
    int first = rank_set_first(ranks);
    rank_set_free(&ranks);
    return first;
}

/* If the missing ranks all have calls in progress, a rank without any is likely to hold up those in
 * turn. Failing that, one of them may have left its call and gone on. */
int explain_whose_stack(const explanation_t *explanation, rank_set_t missing)
{
    if (!missing.count || !tally_ranks(explanation->reports, HAS_STACK_REPORT).count)
        return -1;
    rank_set_t waiting = ranks_that(explanation->reports, report_is_waiting);
    rank_set_t blocked = ranks_that(explanation->reports, report_is_blocked);
    int rank = first_with_stack(
        explanation, rank_set_covers(waiting, missing) ? explanation->control->present : missing,
        waiting);
    if (rank < 0)
        rank = first_with_stack(explanation, missing, blocked);
    rank_set_free(&waiting);
    rank_set_free(&blocked);
    return rank;
}

void explain_stack(const explanation_t *explanation, int rank, const char *stack)
{
    char frames[SHOWN_STACK_BYTES] = "";
    for (int shown = 0; *stack && shown < MAX_SHOWN_FRAMES; shown++) {
        size_t length = strcspn(stack, "\n");
        if (shown && strlen(frames) + sizeof(", from ") + length > FRAMES_BYTES)
            break;
        text_append(frames, sizeof(frames), "%s%.*s", shown ? ", from " : "", (int)length, stack);
        stack += length + (stack[length] != '\0');
    }
    char abridged[FRAMES_BYTES];
    text_abridge(abridged, sizeof(abridged), frames);
    if (*abridged)
        text_append(explanation->text, explanation->capacity, ". Rank %d is %snow at %s", rank,
                    wait_of(explanation->reports, rank) ? "" : "outside Tutti, ", abridged);
}

/* ---- Cycles ----
 *
 * A wait may need only some of the ranks that it lacks: a receive from any rank does, and so does a
 * broadcast. So a cycle is named only if every rank that the call lacks is blocked, and every rank
 * that those lack, and so on. Then none of them can ever move. */

typedef struct {
    const progress_report_t *wait; /* in which it is blocked */
    int entry;                     /* of that in the tally */
    int waits;                     /* with several, a thread might be released by any of them */
    int next;                      /* a rank that it lacks */
    bool is_reached, is_on_path;
} node_t;

typedef struct {
    const explanation_t *explanation;
    node_t *nodes; /* by rank */
    int *queue, queued;
    int *next_of_entry; /* 1 more than the `next` of ranks that wait alike, once it is known */
} search_t;

static void mark_blocked(const search_t *search)
{
    const tally_t *reports = search->explanation->reports;
    for (int i = 0; i < reports->count; i++) {
        const progress_report_t *report = report_at(reports, i);
        if (!report_is_blocked(report))
            continue;
        FOR_EACH_RANK (rank, reports->entries[i]->ranks) {
            if (rank >= search->explanation->control->size)
                break;
            node_t *node = &search->nodes[rank];
            *node = (node_t){report, i,
                             .waits = node->waits + !!report->blocked_sequence +
                                      !!report->blocked_message};
        }
    }
}

/* False if one of those ranks may move. */
static bool reach(search_t *search, rank_set_t ranks)
{
    if (!ranks.count || rank_set_first(ranks) < 0 ||
        rank_set_end(ranks) > search->explanation->control->size)
        return false;
    FOR_EACH_RANK (rank, ranks) {
        if (search->nodes[rank].waits != 1)
            return false;
        if (!search->nodes[rank].is_reached)
            search->queue[search->queued++] = rank;
        search->nodes[rank].is_reached = true;
    }
    return true;
}

/* Empty unless all of the team have reported on it. */
static rank_set_t ranks_lacked(const tally_t *reports, const progress_report_t *wait, int waiter)
{
    int peer = wait->blocked_message ? message_peer(wait->blocked_message) : -1;
    if (peer >= 0)
        return peer < MAX_RANKS ? rank_set_copy(ONE_RANK(peer)) : (rank_set_t){0};
    rank_set_t lacked = ranks_at(reports, wait->team, 0, false);
    if ((uint64_t)rank_set_size(lacked) != wait->size)
        rank_set_free(&lacked);
    rank_set_t there = wait->blocked_message
                           ? rank_set_copy(ONE_RANK(waiter))
                           : ranks_at(reports, wait->team, wait->blocked_sequence, false);
    rank_set_remove(&lacked, there);
    rank_set_free(&there);
    return lacked;
}

/* False if the rank may move. */
static bool follow(search_t *search, int rank)
{
    node_t *node = &search->nodes[rank];
    int self = search->explanation->control->rank;
    node->next = search->next_of_entry[node->entry] - 1;
    if (node->next >= 0 && node->next != rank)
        return true;
    rank_set_t lacked = ranks_lacked(search->explanation->reports, node->wait, rank);
    bool is_stuck = reach(search, lacked);
    node->next = rank_set_has(lacked, self) ? self : rank_set_first(lacked);
    search->next_of_entry[node->entry] = node->next + 1;
    rank_set_free(&lacked);
    return is_stuck;
}

static void append_cycle(const search_t *search, int start)
{
    const explanation_t *explanation = search->explanation;
    node_t *nodes = search->nodes;
    for (; !nodes[start].is_on_path; start = nodes[start].next)
        nodes[start].is_on_path = true;
    int length = 1;
    for (int rank = nodes[start].next; rank != start; rank = nodes[rank].next)
        length++;
    text_append(explanation->text, explanation->capacity,
                ". They wait for each other in a cycle of %d:", length);
    for (int shown = 0, rank = start; shown < min_int(length, MAX_SHOWN_EDGES);
         shown++, rank = nodes[rank].next) {
        text_append(explanation->text, explanation->capacity, "%s rank %d waits for rank %d in ",
                    shown ? ";" : "", rank, nodes[rank].next);
        append_wait(explanation, nodes[rank].wait, nodes[rank].wait->blocked_message);
    }
}

bool explain_cycle(const explanation_t *explanation, rank_set_t missing)
{
    const control_t *control = explanation->control;
    size_t size = (size_t)control->size;
    search_t search = {explanation, allocation_new(size * sizeof(node_t)),
                       allocation_new(size * sizeof(int)), 0,
                       allocation_new((size_t)explanation->reports->count * sizeof(int))};
    bool is_deadlock = search.nodes && search.queue && search.next_of_entry;
    if (is_deadlock)
        mark_blocked(&search);
    is_deadlock = is_deadlock && reach(&search, missing);
    for (int i = 0; is_deadlock && i < search.queued; i++)
        is_deadlock = follow(&search, search.queue[i]);
    if (is_deadlock)
        append_cycle(&search, search.nodes[control->rank].is_reached ? control->rank
                                                                     : rank_set_first(missing));
    free(search.nodes);
    free(search.queue);
    free(search.next_of_entry);
    return is_deadlock;
}
