/* Stall queries: a rank whose call has waited too long finds out whom it is waiting for.
 *
 *   FACT_QUERY    a wave that names a team. Every rank answers with its progress on that team
 *                 and on some others. Timeouts have one for each team; warnings have one for the
 *                 whole job, and so have dumps.
 *   FACT_WARNING  the job's last warning about a collective, or about a message, with its team
 *                 and the ranks that were missing
 *
 * Of the ranks that wait, one asks: each lets its turn come, and keeps silent while another's query
 * is under way. That one then fails the team or warns, which answers the others too. A query is
 * repeated before any rank is said not to answer, since a rank that stops in mid-wave takes the
 * answers of its subtree with it. With the answers in, the asker fetches one rank's present stack,
 * if any has offered its own. */
#include <string.h>

#include "core/control/protocol/explanation.h"
#include "utils/text.h"

enum { MAX_REPORTED_TEAMS = 64 };
enum { FOR_TIMEOUT, FOR_WARNING, FOR_DUMP };

#define TURN_SECONDS 0.01
#define REPEAT_SECONDS 0.25
/* For the ranks to answer: as a rule, and while some answers are known to be held up. */
#define ANSWER_SECONDS 0.5
#define LONGEST_ANSWER_SECONDS 2.0
/* A rank that has not repeated its query for this long has dropped it. */
#define BUSY_SECONDS (3 * REPEAT_SECONDS)
/* A timeout does not wait longer than this for other ranks' queries. */
#define LONGEST_WAIT_SECONDS 5.0
/* A failure ends the cycle that it names, so its other ranks get this long to see it too. */
#define CYCLE_SECONDS 0.25
/* Between the job's warnings; a little less than the time after which a call warns. */
#define WARNING_GAP_SECONDS 25.0
/* A rank in which another thread has made a call within this time is not taken to be stuck. */
#define MOVING_SECONDS 10.0
/* A dump waits this long for its query, and looks this often. */
#define DUMP_SECONDS 1.0
#define DUMP_POLL_SECONDS 0.005
/* `tutti diagnose` asks a machine's ranks one after the other, and one query serves them all. */
#define DUMP_GAP_SECONDS 5.0

/* ---- Answering ---- */

static void describe(const control_t *control, const team_watch_t *watch, progress_report_t *report)
{
    const team_state_t *team = watch->team;
    *report = (progress_report_t){
        .team = team->group.id, .size = (uint64_t)team->group.size, .finished = team->finished};
    report->posted = history_posted(&team->history);
    report->last = history_signature(&team->history, report->posted);
    text_abridge(report->name, sizeof(report->name), team->rank_map->name);
    if (team->status != TUTTI_OK) {
        report->finished = report->posted;
        return;
    }
    report->p2p_wait = team->p2p_wait;
    if (report->posted > report->finished)
        report->oldest = history_signature(&team->history, report->finished + 1);
    if (!SAFEGUARD(BLOCKED_RANKS)) {
        report->blocked_message = report->p2p_wait;
        report->blocked_sequence = report->posted > report->finished ? report->finished + 1 : 0;
    } else if (control->now > control->moved_while_blocked_at + MOVING_SECONDS) {
        report->blocked_message = team->blocked_message;
        report->blocked_sequence = team->blocked_sequence;
    }
}

/* The named team comes first, and then those that were waiting at the last tick. */
static int collect_reports(const control_t *control, const team_watch_t *named,
                           progress_report_t *reports)
{
    int count = 0;
    if (named)
        describe(control, named, &reports[count++]);
    LIST_FOR_EACH (watch, &control->waiting_teams, team_watch_t, waiting_link) {
        if (count == MAX_REPORTED_TEAMS)
            break;
        if (watch != named)
            describe(control, watch, &reports[count++]);
    }
    LIST_FOR_EACH (watch, &control->teams, team_watch_t, link) {
        if (count == MAX_REPORTED_TEAMS)
            break;
        if (watch != named && list_empty(&watch->waiting_link))
            describe(control, watch, &reports[count++]);
    }
    return count;
}

/* A rank's idle teams matter only if it may be part of a cycle. */
static void answer(control_t *control, const fact_t *query, tally_t *tally)
{
    uint64_t named = *(const uint64_t *)query->value.body;
    progress_report_t reports[MAX_REPORTED_TEAMS];
    int count = collect_reports(control, teams_find(control, named), reports);
    bool is_blocked = false;
    for (int i = 0; i < count; i++)
        is_blocked |= report_is_blocked(&reports[i]);
    for (int i = 0; i < count; i++)
        if (is_blocked || reports[i].team == named || report_is_waiting(&reports[i]))
            tally_add(tally, &reports[i], ONE_RANK(control->rank));
    tally_add(tally, &(progress_report_t){0}, ONE_RANK(control->rank));
    if (control->port->has_stack(control->arg))
        tally_add(tally, HAS_STACK_REPORT, ONE_RANK(control->rank));
}

static void learn_query(control_t *control, const fact_t *query)
{
    if (query->value.version.words[0] > control->query_count)
        control->query_count = query->value.version.words[0];
}

static bool is_recent(const control_t *control, const fact_t *fact)
{
    return control->now < fact->changed_at + 2 * WARNING_GAP_SECONDS;
}

/* The body of both is a team's id. */
const fact_ops_t query_facts = {.min_body_bytes = sizeof(uint64_t),
                                .answer_bytes = sizeof(progress_report_t),
                                .learn = learn_query,
                                .answer = answer,
                                .is_needed = is_recent};
const fact_ops_t warning_facts = {.min_body_bytes = sizeof(uint64_t), .is_needed = is_recent};

/* ---- Warnings ---- */

static const fact_t *last_warning(const control_t *control, bool is_message)
{
    return facts_find(control, (fact_key_t){FACT_WARNING, is_message, 0});
}

/* A rank that one team's collective waits for holds up those of its other teams too. */
static stall_verdict_t judge_warning(const control_t *control, const team_watch_t *watch,
                                     const stall_question_t *question)
{
    const fact_t *alike = last_warning(control, question->p2p_wait);
    if (alike && alike->changed_at >= question->posted_at &&
        (*(const uint64_t *)alike->value.body == watch->team->group.id ||
         rank_set_overlap(alike->value.ranks, watch->members)))
        return STALL_COVERED;
    if (alike && control->now < alike->changed_at + WARNING_GAP_SECONDS)
        return STALL_POSTPONED;
    return STALL_PENDING;
}

static void publish_warning(control_t *control, const team_watch_t *watch, bool is_message,
                            rank_set_t missing)
{
    facts_publish(control, &(fact_value_t){.key = {FACT_WARNING, is_message, 0},
                                           .version = {{control->query_count}},
                                           .ranks = missing,
                                           .body = &watch->team->group.id,
                                           .body_bytes = sizeof(uint64_t)});
}

/* ---- Asking ---- */

/* Of two ranks that ask at once, the lower wins. */
static void ask(control_t *control, asking_t *asking, const team_watch_t *watch, fact_key_t key)
{
    *asking = (asking_t){.asked_at = control->now};
    wave_start(control, &(fact_value_t){.key = key,
                                        .version = {{++control->query_count,
                                                     (uint64_t)(MAX_RANKS - control->rank)}},
                                        .body = &watch->team->group.id,
                                        .body_bytes = sizeof(uint64_t)});
}

static bool is_complete(control_t *control, const asking_t *asking, wave_t *wave)
{
    rank_set_t answered = tally_ranks(&wave->answers, &(progress_report_t){0});
    double waited = control->now - asking->asked_at;
    bool was_repeated =
        wave->version.words[2] > 0 && control->now >= wave->began_at + REPEAT_SECONDS;
    if (rank_set_covers(answered, control->present) || waited >= LONGEST_ANSWER_SECONDS)
        return true;
    if (!SAFEGUARD(REPEATED_QUERY))
        return waited >= ANSWER_SECONDS;
    if (waited >= ANSWER_SECONDS && was_repeated && wave_is_whole(control, wave))
        return true;
    if (control->now >= wave->began_at + REPEAT_SECONDS)
        wave_repeat(control, wave, NULL);
    return false;
}

/* False while the stack is still awaited. */
static bool add_stack(control_t *control, team_watch_t *watch, const explanation_t *explanation,
                      rank_set_t missing)
{
    int rank = explain_whose_stack(explanation, missing);
    char stack[SHOWN_STACK_BYTES];
    if (rank < 0)
        return true;
    if (!stacks_fetch(control, &watch->asking, explanation->question->asked_at, rank, stack))
        return false;
    explain_stack(explanation, rank, stack);
    return true;
}

static stall_verdict_t read_answers(control_t *control, team_watch_t *watch,
                                    const stall_question_t *question, const wave_t *wave,
                                    char *text, size_t capacity)
{
    explanation_t explanation = {control, watch, question, &wave->answers, text, capacity};
    rank_set_t missing = explain_missing(&explanation);
    bool is_ready =
        explain_cycle(&explanation, missing)
            ? question->is_warning || control->now >= watch->asking.asked_at + CYCLE_SECONDS
            : add_stack(control, watch, &explanation, missing);
    if (is_ready && question->is_warning)
        publish_warning(control, watch, question->p2p_wait, missing);
    rank_set_free(&missing);
    return is_ready ? STALL_EXPLAINED : STALL_PENDING;
}

static bool is_own_turn(const control_t *control, const team_watch_t *watch,
                        const stall_question_t *question, const fact_t *query, bool is_own)
{
    double free_at = query && !is_own ? query->changed_at + BUSY_SECONDS : question->asked_at;
    int position =
        rank_set_position(question->is_warning ? control->present : watch->members, control->rank);
    return !SAFEGUARD(ONE_ASKER) || control->now >= max_double(free_at, question->asked_at) +
                                                        TURN_SECONDS * turn_of(position);
}

stall_verdict_t control_explain(control_t *control, team_state_t *team,
                                const stall_question_t *question, char *text, size_t capacity)
{
    team_watch_t *watch = team->watch;
    *text = '\0';
    stall_verdict_t verdict = question->is_warning && SAFEGUARD(ONE_WARNING)
                                  ? judge_warning(control, watch, question)
                                  : STALL_PENDING;
    if (verdict != STALL_PENDING)
        return verdict;
    fact_key_t key = question->is_warning ? (fact_key_t){FACT_QUERY, FOR_WARNING, 0}
                                          : (fact_key_t){FACT_QUERY, FOR_TIMEOUT, team->group.id};
    const fact_t *query = facts_find(control, key);
    bool is_own = query && query->wave && query->wave->is_root &&
                  *(const uint64_t *)query->value.body == team->group.id;
    if (is_own && question->asked_at <= watch->asking.asked_at + ANSWER_SECONDS &&
        query->wave->answers.count)
        return is_complete(control, &watch->asking, query->wave)
                   ? read_answers(control, watch, question, query->wave, text, capacity)
                   : STALL_PENDING;
    if (is_own_turn(control, watch, question, query, is_own)) {
        ask(control, &watch->asking, watch, key);
    } else if (!question->is_warning && control->now > question->asked_at + LONGEST_WAIT_SECONDS) {
        text_format(text, capacity, "other ranks' calls have timed out too");
        return STALL_EXPLAINED;
    }
    return STALL_PENDING;
}

/* ---- For dumps ---- */

static bool is_on_other_machine(const control_t *control, int rank)
{
    return control->port->machine_of(control->arg, rank) !=
           control->port->machine_of(control->arg, control->rank);
}

static bool spans_machines(const control_t *control)
{
    FOR_EACH_RANK (rank, control->present)
        if (is_on_other_machine(control, rank))
            return true;
    return false;
}

/* One whose collective has waited through a whole tick, or else one with a message, or NULL. */
static const team_watch_t *find_stalled_team(const control_t *control)
{
    const team_watch_t *with_message = NULL;
    LIST_FOR_EACH (watch, &control->waiting_teams, team_watch_t, waiting_link) {
        if (watch->stalled_ticks > 1)
            return watch;
        if (watch->team->p2p_wait)
            with_message = watch;
    }
    return with_message;
}

static bool read_holdup(control_t *control, const team_watch_t *watch, const wave_t *wave,
                        double since, holdup_t *holdup)
{
    const team_state_t *team = watch->team;
    uint64_t finished = team->finished;
    stall_question_t question = {
        .sequence = finished + 1,
        .p2p_wait = history_posted(&team->history) > finished ? 0 : team->p2p_wait};
    explanation_t explanation = {control, watch, &question, .reports = &wave->answers};
    rank_set_t missing = explain_find_missing(&explanation);
    int rank = explain_whose_stack(&explanation, missing);
    rank_set_free(&missing);
    if (rank < 0 || !is_on_other_machine(control, rank))
        return true;
    if (!stacks_fetch(control, &control->for_dump, since, rank, holdup->stack))
        return false;
    holdup->rank = *holdup->stack ? rank : -1;
    return true;
}

static bool advance_dump_query(control_t *control, double since, holdup_t *holdup)
{
    const fact_key_t key = {FACT_QUERY, FOR_DUMP, 0};
    const fact_t *query = facts_find(control, key);
    bool is_own = query && query->wave && query->wave->is_root;
    if (query && !is_own && control->now < query->changed_at + DUMP_GAP_SECONDS)
        return true;
    if (!is_own || control->for_dump.asked_at < since) {
        const team_watch_t *stalled = find_stalled_team(control);
        if (!stalled || !spans_machines(control))
            return true;
        ask(control, &control->for_dump, stalled, key);
        return false;
    }
    const team_watch_t *watch = teams_find(control, *(const uint64_t *)query->value.body);
    return !watch || (is_complete(control, &control->for_dump, query->wave) &&
                      read_holdup(control, watch, query->wave, since, holdup));
}

bool control_find_holdup(control_t *control, double since, holdup_t *holdup)
{
    holdup->rank = -1;
    if (control->now >= since + DUMP_SECONDS || advance_dump_query(control, since, holdup))
        return true;
    control_wake_at(control, control->now + DUMP_POLL_SECONDS);
    return false;
}
