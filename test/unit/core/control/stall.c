/* What a stall query finds out. */
#include "coll/signature.h"
#include "core/context/clock.h"
#include "fake_job.h"
#include "unit.h"

enum { RANKS = 2, MANY_TEAMS = 200 };

static fake_job_t job;

static void open_job(uint64_t team_count)
{
    fake_job_open(&job, RANKS, "");
    for (int rank = 0; rank < RANKS; rank++)
        for (uint64_t id = 1; id <= team_count; id++)
            fake_team_new(job.ranks[rank], id, RANKS);
    fake_job_settle(&job);
}

static team_state_t *team_on(int rank, uint64_t id)
{
    return fake_team_find(job.ranks[rank], id);
}

static stall_question_t question_of(const team_state_t *team)
{
    return (stall_question_t){team->finished + 1, team->p2p_wait,
                              .asked_at = context_clock(team->context)};
}

/* The text is good until the next call. */
static const char *explain(team_state_t *team, stall_question_t question)
{
    static char text[1000];
    for (int ticks = 0; monitor_explain(team, &question, text, sizeof(text)) == STALL_PENDING;
         ticks++) {
        assert_true(ticks < 3);
        if (ticks > 0)
            fake_rank_tick(team->context);
        fake_job_settle(&job);
    }
    return text;
}

static void expect_explanation(team_state_t *team, const char *expected)
{
    const char *text = explain(team, question_of(team));
    if (!strstr(text, expected))
        fail_msg("\"%s\" is not in: %s", expected, text);
}

UNIT(a_stall_report_names_the_oldest_call_in_progress)
{
    open_job(2);
    fake_team_post(team_on(0, 1), 8);
    for (size_t bytes = 1; bytes <= 3; bytes++)
        fake_team_post(team_on(1, 2), bytes);
    team_on(1, 2)->finished = 1;
    expect_explanation(team_on(0, 1),
                       "rank 1 (host node, pid 101) has called no collective on this team and is "
                       "waiting in broadcast(2 bytes, root 0) #2 on team \"t2\"");
    fake_job_close(&job);
}

UNIT(a_stall_report_does_not_describe_a_call_that_has_left_the_history)
{
    open_job(2);
    fake_team_post(team_on(0, 1), 8);
    for (size_t bytes = 1; bytes <= HISTORY_RECENT + 1; bytes++)
        fake_team_post(team_on(1, 2), bytes);
    expect_explanation(team_on(0, 1), "waiting in call #1 on team \"t2\"");
    fake_job_close(&job);
}

UNIT(a_cycle_of_receives_is_reported_with_whole_tags)
{
    open_job(1);
    team_on(0, 1)->blocked_message = team_on(0, 1)->p2p_wait = message_id(false, 1, 5);
    team_on(1, 1)->blocked_message = team_on(1, 1)->p2p_wait = message_id(false, 0, INT32_MAX);
    expect_explanation(team_on(0, 1),
                       "rank 1 waits for rank 0 in recv(from rank 0, tag 2147483647)");
    fake_job_close(&job);
}

UNIT(receives_are_no_cycle_while_a_rank_is_not_blocked_in_its_own)
{
    open_job(1);
    team_on(0, 1)->blocked_message = team_on(0, 1)->p2p_wait = message_id(false, 1, 5);
    team_on(1, 1)->p2p_wait = message_id(false, 0, 5);
    const char *text = explain(team_on(0, 1), question_of(team_on(0, 1)));
    assert_non_null(strstr(text, "is waiting in recv(from rank 0, tag 5)"));
    assert_null(strstr(text, "cycle"));
    fake_job_close(&job);
}

UNIT(a_report_finds_the_waiting_team_among_many_idle_ones)
{
    open_job(MANY_TEAMS);
    fake_team_post(team_on(0, 1), 8);
    fake_team_post(team_on(1, MANY_TEAMS), 8);
    fake_rank_tick(job.ranks[1]);
    expect_explanation(team_on(0, 1), "#1 on team \"t200\"");
    fake_job_close(&job);
}

UNIT(queries_about_many_teams_do_not_spoil_each_others_answers)
{
    open_job(MANY_TEAMS);
    team_state_t *team = team_on(0, MANY_TEAMS);
    fake_team_post(team, 8);
    stall_question_t question = question_of(team);
    assert_int_equal(monitor_explain(team, &question, (char[8]){0}, 8), STALL_PENDING);
    explain(team_on(0, MANY_TEAMS - 1), question_of(team_on(0, MANY_TEAMS - 1)));
    expect_explanation(team, "has called no collective on this team");
    fake_job_close(&job);
}
