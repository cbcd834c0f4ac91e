/* A request's states, its deadline, and what progress spends on it. */
#include <sched.h>

#include "core/request/request.h"
#include "fake_lib.h"

static int values[FAKE_MAX_RUNS];

static tutti_request_t *post_on(tutti_team_t *team, int *value, double timeout)
{
    tutti_request_t *request;
    assert_int_equal(tutti_allreduce(team, value, value, 1, TUTTI_INT32, TUTTI_SUM,
                                     TUTTI_CALL(.request = &request, .timeout = timeout)),
                     TUTTI_OK);
    return request;
}

static tutti_request_t *post(int *value)
{
    return post_on(fake_lib.team, value, 0);
}

static tutti_request_t *receive(int tag, double timeout)
{
    tutti_request_t *request;
    assert_int_equal(tutti_recv(fake_lib.team, values, 1, TUTTI_INT32, 0, tag,
                                TUTTI_CALL(.request = &request, .timeout = timeout)),
                     TUTTI_OK);
    return request;
}

static void finish(tutti_request_t *request, tutti_status_t wanted)
{
    assert_int_equal(tutti_test(request), wanted);
    assert_int_equal(tutti_request_free(request), TUTTI_OK);
}

UNIT(a_call_goes_through_its_states_in_order)
{
    fake_lib_open(&(fake_lib_t){.small_slots = 2});
    tutti_request_t *calls[] = {post(values), post(values), post(values)};
    const request_state_t line[] = {STATE_IDLE, STATE_IDLE, STATE_RUNNING, STATE_BLOCKED,
                                    STATE_QUEUED};
    for (int ended = 0; ended < 3; ended++) {
        for (int i = 0; i < 3; i++)
            assert_int_equal(calls[i]->state, line[2 + i - ended]);
        fake_lib_end(fake_lib_running(values), TUTTI_OK);
        assert_int_equal(fake_lib.finalized, ended + 1);
        assert_false(fake_lib.runs[ended].cancelled);
    }
    for (int i = 0; i < 3; i++)
        finish(calls[i], TUTTI_OK);
    fake_lib_close();
}

UNIT(a_blocking_call_takes_the_slot_that_a_non_blocking_one_would)
{
    int slots[2][5];
    for (int blocks = 0; blocks < 2; blocks++) {
        fake_lib_open(&(fake_lib_t){.small_slots = 4, .ends_at_once = true});
        for (int i = 0; i < 5; i++) {
            if (blocks)
                assert_int_equal(
                    tutti_allreduce(fake_lib.team, values, values, 1, TUTTI_INT32, TUTTI_SUM, NULL),
                    TUTTI_OK);
            else
                finish(post(values), TUTTI_OK);
            slots[blocks][i] = fake_lib.runs[i].slot;
        }
        fake_lib_close();
    }
    assert_memory_equal(slots[0], slots[1], sizeof(slots[0]));
}

UNIT(one_failed_task_ends_the_calls_in_every_state)
{
    fake_lib_open(&(fake_lib_t){.small_slots = 4});
    tutti_request_t *calls[] = {post(values),     post(values + 1), post(values),
                                post(values + 2), post(values + 3), receive(0, 0)};
    assert_int_equal(fake_lib.run_count, 3);
    fake_lib_end(&fake_lib.runs[1], TUTTI_ERR_SYSTEM);
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        finish(calls[i], TUTTI_ERR_SYSTEM);
    assert_non_null(strstr(tutti_team_error(fake_lib.team), "with fake"));
    assert_int_equal(fake_lib.run_count, 3);
    for (int i = 0; i < 3; i++)
        assert_true(fake_lib.runs[i].cancelled);
    assert_null(fake_lib.transfers[0]);
    fake_lib_close();
}

UNIT(a_request_outlives_its_team)
{
    fake_lib_open(&(fake_lib_t){.small_slots = 1});
    tutti_request_t *calls[] = {post(values), post(values + 1)};
    assert_int_equal(tutti_team_destroy(fake_lib.team), TUTTI_OK);
    fake_lib.team = NULL;
    assert_true(fake_lib.runs[0].cancelled);
    fake_lib_close();
    finish(calls[0], TUTTI_ERR_ABORTED);
    finish(calls[1], TUTTI_ERR_ABORTED);
}

/* Threads that have checked the team's handle, and wait for the lock while it is destroyed. */
static pthread_t latecomers[3];
static tutti_status_t late_statuses[COUNT_OF(latecomers)];

static void ignore_event(const tutti_event_t *event, void *arg)
{
    (void)event, (void)arg;
}

static void *come_late(void *arg)
{
    tutti_status_t *status = arg;
    char name[64];
    if (status == &late_statuses[0])
        *status = tutti_team_set(fake_lib.team, "NAME", "late");
    else if (status == &late_statuses[1])
        *status = tutti_last_algorithm(fake_lib.team, name, sizeof(name));
    else
        *status = tutti_observe(fake_lib.team, ignore_event, NULL);
    return NULL;
}

static void start_latecomers(void)
{
    for (size_t i = 0; i < COUNT_OF(latecomers); i++)
        assert_int_equal(pthread_create(&latecomers[i], NULL, come_late, &late_statuses[i]), 0);
    while (fake_lib.world->context->contenders < (int)COUNT_OF(latecomers))
        sched_yield();
}

UNIT(a_call_that_waits_for_the_lock_while_its_team_is_destroyed_is_refused)
{
    fake_lib_open(&(fake_lib_t){.on_team_close = start_latecomers});
    assert_int_equal(tutti_team_destroy(fake_lib.team), TUTTI_OK);
    for (size_t i = 0; i < COUNT_OF(latecomers); i++) {
        pthread_join(latecomers[i], NULL);
        assert_int_equal(late_statuses[i], TUTTI_ERR_ABORTED);
    }
    fake_lib.team = NULL;
    fake_lib_close();
}

UNIT(a_library_that_declines_a_team_lends_it_no_transport)
{
    fake_lib_open(&(fake_lib_t){.declines = true});
    tutti_request_t *request = receive(3, 0);
    assert_int_equal(tutti_send(fake_lib.team, &(int){42}, 1, TUTTI_INT32, 0, 3, NULL), TUTTI_OK);
    finish(request, TUTTI_OK);
    finish(post(values), TUTTI_OK);
    char name[64];
    assert_int_equal(tutti_last_algorithm(fake_lib.team, name, sizeof(name)), TUTTI_OK);
    assert_null(strstr(name, "fake"));
    assert_int_equal(values[0], 42);
    assert_int_equal(fake_lib.run_count + fake_lib.transfer_count, 0);
    fake_lib_close();
}

UNIT(every_bit_of_a_tag_reaches_the_transport)
{
    fake_lib_open(&(fake_lib_t){0});
    tutti_request_t *plain = receive(0, 0);
    for (int bit = 0; bit < 31; bit++) {
        tutti_request_t *request = receive(1 << bit, 0);
        assert_int_equal(fake_lib.transfers[bit + 1]->tag ^ fake_lib.transfers[0]->tag, 1U << bit);
        fake_lib_end_transfer(bit + 1, TUTTI_OK);
        finish(request, TUTTI_OK);
    }
    fake_lib_end_transfer(0, TUTTI_OK);
    finish(plain, TUTTI_OK);
    fake_lib_close();
}

/* ---- Deadlines ---- */

/* Before a call times out it is tried, and the other ranks get a moment to say why it waits. */
static void pass_time(long seconds)
{
    fake_clock_skip(seconds);
    for (int round = 0; round < 6; round++) {
        fake_lib_settle();
        fake_clock_skip(2);
    }
}

UNIT(a_call_times_out_by_its_own_limit_though_it_is_queued)
{
    fake_lib_open(&(fake_lib_t){.small_slots = 1});
    tutti_request_t *first = post_on(fake_lib.team, values, 1e6);
    tutti_request_t *second = post_on(fake_lib.team, values + 1, 5000);
    pass_time(4000);
    assert_int_equal(tutti_test(second), TUTTI_IN_PROGRESS);
    pass_time(1000);
    finish(second, TUTTI_ERR_TIMEOUT);
    assert_non_null(strstr(tutti_last_error(), "after 5000 s"));
    finish(first, TUTTI_ERR_TIMEOUT);
    fake_lib_close();
}

UNIT(time_in_which_the_process_was_suspended_does_not_count)
{
    fake_lib_open(&(fake_lib_t){.small_slots = 1});
    tutti_request_t *call = post_on(fake_lib.team, values, 100);
    for (int round = 0; round < 10; round++) {
        fake_clock_suspend(1000);
        fake_lib_settle();
    }
    assert_int_equal(tutti_test(call), TUTTI_IN_PROGRESS);
    pass_time(100);
    finish(call, TUTTI_ERR_TIMEOUT);
    fake_lib_close();
}

UNIT(the_oldest_call_reports_a_timeout_that_many_share)
{
    enum { CALLS = 100 };
    tutti_request_t *calls[CALLS];
    fake_lib_open(&(fake_lib_t){.small_slots = 4});
    for (int i = 0; i < CALLS; i++)
        calls[i] = post_on(fake_lib.team, values + i, 2000 - i * 10);
    pass_time(2000);
    assert_non_null(strstr(tutti_team_error(fake_lib.team), "#2 timed out"));
    for (int i = 0; i < CALLS; i++)
        finish(calls[i], TUTTI_ERR_TIMEOUT);
    fake_lib_close();
}

UNIT(the_deadline_of_a_call_that_has_ended_fails_nothing)
{
    fake_lib_open(&(fake_lib_t){.small_slots = 1});
    tutti_request_t *patient = receive(0, 1e6);
    tutti_request_t *hasty = receive(1, 1000);
    fake_lib_end_transfer(1, TUTTI_OK);
    pass_time(9e5);
    finish(hasty, TUTTI_OK);
    assert_int_equal(tutti_team_status(fake_lib.team), TUTTI_OK);
    pass_time(1e5);
    finish(patient, TUTTI_ERR_TIMEOUT);
    assert_null(fake_lib.transfers[0]);
    fake_lib_close();
}

/* ---- Progress ---- */

UNIT(a_sleeping_task_is_not_polled_until_it_is_woken)
{
    fake_lib_open(&(fake_lib_t){.small_slots = 2});
    tutti_request_t *calls[] = {post(values), post(values + 1)};
    fake_lib_end(&fake_lib.runs[1], TUTTI_IN_PROGRESS);
    assert_int_equal(fake_lib.runs[0].polls, 1);
    assert_int_equal(fake_lib.runs[1].polls, 2);
    for (int i = 0; i < 2; i++) {
        fake_lib_end(&fake_lib.runs[i], TUTTI_OK);
        finish(calls[i], TUTTI_OK);
    }
    fake_lib_close();
}

static int total_polls(void)
{
    int polls = 0;
    for (int i = 0; i < fake_lib.run_count; i++)
        polls += fake_lib.runs[i].polls;
    return polls;
}

UNIT(a_pass_polls_few_of_many_stalled_tasks_and_none_starves)
{
    enum { TEAMS = 200 };
    tutti_team_t *teams[TEAMS];
    tutti_request_t *calls[TEAMS];
    fake_lib_open(&(fake_lib_t){.small_slots = 1, .is_polled = true});
    for (int i = 0; i < TEAMS; i++)
        assert_int_equal(tutti_team_split(fake_lib.world, 0, 0, &teams[i], NULL), TUTTI_OK);
    for (int i = 0; i < TEAMS; i++)
        calls[i] = post_on(teams[i], &values[i], 0);
    int before = total_polls();
    tutti_progress(fake_lib.world);
    assert_in_range(total_polls() - before, 1, 32);

    fake_lib.runs[TEAMS / 2].outcome = TUTTI_OK;
    finish(calls[TEAMS / 2], TUTTI_OK);
    calls[TEAMS / 2] = NULL;
    for (int i = 0; i < TEAMS; i++)
        fake_lib.runs[i].outcome = TUTTI_OK;
    for (int pass = 0; pass < TEAMS / 2; pass++)
        tutti_progress(fake_lib.world);
    assert_int_equal(fake_lib.finalized, TEAMS);
    for (int i = 0; i < TEAMS; i++) {
        assert_int_equal(tutti_request_free(calls[i]), TUTTI_OK);
        assert_int_equal(tutti_team_destroy(teams[i]), TUTTI_OK);
    }
    fake_lib_close();
}
