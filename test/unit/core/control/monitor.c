/* Failures, departures and shrinks, and that a team's calls are told of each. */
#include <unistd.h>

#include "core/control/failure.h"
#include "core/control/protocol/internal.h"
#include "fake_job.h"
#include "unit.h"
#include "utils/text.h"

enum { RANKS = 3, TEAM = 1 };

static fake_job_t job;
static team_state_t *teams[RANKS];

static void open_job(void)
{
    fake_job_open(&job, RANKS, "");
    for (int rank = 0; rank < RANKS; rank++)
        teams[rank] = fake_team_new(job.ranks[rank], TEAM, RANKS);
    fake_job_settle(&job);
}

static void tick(int rank)
{
    fake_rank_tick(job.ranks[rank]);
    fake_job_settle(&job);
}

static void expect_failure(team_state_t *team, tutti_status_t status, const char *text)
{
    assert_int_equal(team->status, status);
    assert_true(fake_team_changed(team));
    if (!strstr(team->error, text))
        fail_msg("\"%s\" is not in: %s", text, team->error);
}

UNIT(the_first_failure_of_a_team_reaches_every_rank)
{
    open_job();
    assert_int_equal(team_state_fail(teams[1], TUTTI_ERR_TIMEOUT, "first"), TUTTI_ERR_TIMEOUT);
    assert_int_equal(team_state_fail(teams[1], TUTTI_ERR_ABORTED, "second"), TUTTI_ERR_TIMEOUT);
    fake_job_settle(&job);
    for (int rank = 0; rank < RANKS; rank++)
        expect_failure(teams[rank], TUTTI_ERR_TIMEOUT, "team \"t1\" failed: first");
    fake_job_close(&job);
}

UNIT(a_team_learns_of_a_failure_that_arrived_before_it_was_made)
{
    open_job();
    monitor_spread_creation_failure(job.ranks[1], 2, TUTTI_ERR_NO_MEMORY, "no room");
    fake_job_settle(&job);
    expect_failure(fake_team_new(job.ranks[0], 2, RANKS), TUTTI_ERR_ABORTED, "no room");
    assert_int_equal(fake_team_new(job.ranks[0], 3, RANKS)->status, TUTTI_OK);
    fake_job_close(&job);
}

UNIT(a_failure_during_start_up_stays_off_the_links_until_the_monitor_has_them)
{
    fake_job_open(&job, 2, "");
    team_state_t *other = fake_team_new(job.ranks[0], TEAM, 2);
    team_state_fail(fake_team_new(job.ranks[1], TEAM, 2), TUTTI_ERR_SYSTEM, "early");
    overlay_poll(job.ranks[0]->overlay, NULL, 0, 0, NULL);
    assert_null(overlay_peek(overlay_link(job.ranks[0]->overlay, 1), NULL));
    fake_job_settle(&job);
    expect_failure(other, TUTTI_ERR_ABORTED, "early");
    fake_job_close(&job);
}

UNIT(a_departure_fails_a_team_only_at_a_call_that_the_member_did_not_finish)
{
    open_job();
    for (int call = 0; call < 3; call++)
        fake_team_post(teams[2], 8);
    teams[2]->finished = 1;
    fake_team_post(teams[0], 8);
    assert_int_equal(monitor_departed_peer(teams[0], 2), -1);
    fake_team_destroy(teams[2]);
    tick(2);
    assert_true(fake_team_changed(teams[0]));
    assert_int_equal(monitor_departed_peer(teams[0], 2), 2);
    assert_int_equal(monitor_departed_peer(teams[0], TUTTI_ANY_RANK), -1);
    tick(0);
    assert_int_equal(teams[0]->status, TUTTI_OK);

    fake_team_post(teams[0], 8);
    tick(0);
    expect_failure(teams[0], TUTTI_ERR_PEER_LOST, "destroyed it after 1 calls");
    fake_job_close(&job);
}

UNIT(a_death_fails_only_the_teams_of_the_dead_rank)
{
    open_job();
    team_state_t *pair = fake_team_new(job.ranks[0], 2, 2);
    fake_job_kill(&job, 2);
    fake_job_settle(&job);
    assert_int_equal(pair->status, TUTTI_OK);
    expect_failure(teams[0], TUTTI_ERR_PEER_LOST, "rank 2 (host node, pid 102) was lost");
    fake_job_close(&job);
}

UNIT(a_team_is_told_of_a_member_that_leaves_without_listing_it)
{
    open_job();
    teams[0]->finished = 1;
    lock_take(&job.ranks[2]->watch);
    control_leave(monitor_control(job.ranks[2]));
    monitor_notify(job.ranks[2]);
    lock_release(&job.ranks[2]->watch);
    fake_job_kill(&job, 2);
    fake_job_settle(&job);
    assert_true(fake_team_changed(teams[0]));
    assert_int_equal(monitor_departed_peer(teams[0], 2), 2);
    assert_int_equal(teams[0]->status, TUTTI_OK);
    fake_job_close(&job);
}

UNIT(histories_that_differ_in_a_later_call_in_flight_are_a_mismatch)
{
    open_job();
    for (int rank = 0; rank < 2; rank++) {
        fake_team_post(teams[rank], MIB);
        fake_team_post(teams[rank], 8 << rank);
    }
    tick(1);
    expect_failure(teams[2], TUTTI_ERR_MISMATCH, "called broadcast(16 bytes, root 0) as #2");
    fake_job_close(&job);
}

UNIT(a_team_is_told_when_its_shrink_is_decided)
{
    open_job();
    agreement_t *first = monitor_begin_agreement(
        teams[0], &(motion_t){USE_SHRINK, 60, (int[]){1}, .exclude_count = 1});
    fake_job_settle(&job);
    assert_false(fake_team_changed(teams[0]));
    assert_null(monitor_outcome(job.ranks[0], first));
    agreement_t *second = monitor_begin_agreement(teams[2], &(motion_t){USE_SHRINK, .timeout = 60});
    fake_job_settle(&job);
    assert_true(fake_team_changed(teams[0]));
    const outcome_t *outcome = monitor_outcome(job.ranks[0], first);
    assert_true(outcome && outcome->state == OUTCOME_DECIDED);
    assert_true(outcome && outcome->size == 2 && outcome->ranks[0] == 0 && outcome->ranks[1] == 2);
    monitor_end_agreement(job.ranks[0], first);
    monitor_end_agreement(job.ranks[2], second);
    fake_job_close(&job);
}

UNIT(a_team_is_told_when_its_shrink_is_given_up)
{
    open_job();
    agreement_t *shrink =
        monitor_begin_agreement(teams[0], &(motion_t){USE_SHRINK, .timeout = -60});
    fake_job_settle(&job);
    assert_true(fake_team_changed(teams[0]));
    assert_int_equal(monitor_outcome(job.ranks[0], shrink)->state, OUTCOME_NO_MAJORITY);
    monitor_end_agreement(job.ranks[0], shrink);
    fake_job_close(&job);
}

UNIT(a_tick_pauses_among_many_teams_and_outlasts_their_destruction)
{
    enum { TEAMS = 2000 };
    fake_job_open(&job, 2, "");
    context_t *context = job.ranks[0];
    for (uint64_t id = 1; id <= TEAMS; id++)
        fake_team_post(fake_team_new(context, id, 2), 8);
    lock_take(&context->watch);
    control_t *control = monitor_control(context);
    control_set_time(control, control->now + TICK_SECONDS);
    assert_true(control_run(control) <= control->now);
    lock_release(&context->watch);
    for (uint64_t id = 2; id < TEAMS; id++)
        fake_team_destroy(fake_team_find(context, id));
    fake_rank_tick(context);
    assert_int_equal(fake_team_find(context, 1)->watch->stalled_ticks, 1);
    assert_int_equal(fake_team_find(context, TEAMS)->watch->stalled_ticks, 1);
    fake_job_close(&job);
}
