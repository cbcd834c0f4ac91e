/* tutti_team_agree and tutti_team_lost. */
#include "model.h"

static int agree(int flag, double timeout)
{
    OK(tutti_team_agree(me.world, &flag, TUTTI_CALL(.timeout = timeout)));
    return flag;
}

TEST(the_flag_is_1_only_if_all_say_yes, .ranks = {1, 4}, .on = SHM | THREADS | TCP, .quick = true)
{
    CHECK(agree(7 - me.rank, 0) == 1);
    for (int doubter = 0; doubter < me.size; doubter++)
        CHECK(agree(me.rank != doubter, 0) == 0);
    CHECK(agree(-1, 0) == 1);
    FAILS(tutti_team_agree(me.world, NULL, NULL), TUTTI_ERR_ARGUMENT, "NULL");
    FAILS(tutti_team_agree(NULL, &(int){1}, NULL), TUTTI_ERR_ARGUMENT, "NULL");
    CHECK(tutti_team_lost(me.world, NULL, 0) == 0);
    model_sum(me.world);
    meet();
}

static void note_end(tutti_status_t status, void *arg)
{
    OK(status);
    *(bool *)arg = true;
}

TEST(agreements_in_flight_pair_up_apart_from_collectives, .ranks = {3}, .quick = true)
{
    int flags[2] = {me.rank, 5};
    tutti_request_t *request;
    bool has_ended = false;
    if (me.rank == 1)
        model_sum(me.world);
    OK(tutti_team_agree(me.world, &flags[0], TUTTI_CALL(.request = &request)));
    OK(tutti_team_agree(me.world, &flags[1],
                        TUTTI_CALL(.on_done = note_end, .on_done_arg = &has_ended)));
    if (me.rank != 1)
        model_sum(me.world);
    finish(request);
    while (!has_ended)
        tutti_progress(me.world);
    CHECK(flags[0] == 0 && flags[1] == 1);
}

TEST(a_late_rank_makes_it_0_and_fails_nothing, .ranks = {3})
{
    if (me.rank != 1)
        CHECK(agree(1, 0.1) == 0);
    meet();
    if (me.rank == 1)
        CHECK(agree(1, 0) == 0);
    CHECK(agree(1, 0) == 1);
    model_sum(me.world);
}

TEST(all_can_say_yes_on_an_aborted_team, .ranks = {3})
{
    if (me.rank == 0)
        OK(tutti_team_abort(me.world, "for the test"));
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_ABORTED, "for the test");
    CHECK(agree(1, 0) == 1);
}

TEST(survivors_agree_on_0_and_know_who_is_lost, .ranks = {5}, .hosts = {"01102"},
     .on = SHM | UCX | NETWORK)
{
    int lost[3] = {-1, -1, -1};
    tutti_team_t *reversed;
    OK(tutti_team_split(me.world, 0, -me.rank, &reversed, NULL));
    meet();
    if (me.rank == 1 || me.rank == 4)
        die(SIGKILL);
    CHECK(agree(1, 0) == 0);
    AT_MOST(since_moment(), 3);
    while (tutti_team_lost(reversed, NULL, 0) < 2)
        nap(1e-3);
    CHECK(tutti_team_lost(reversed, lost, 1) == 2 && lost[0] == 0 && lost[1] == -1);
    CHECK(tutti_team_lost(reversed, lost, 3) == 2 && lost[1] == 3 && lost[2] == -1);
    FAILS(tutti_team_lost(reversed, NULL, 1), TUTTI_ERR_ARGUMENT, "NULL");
    meet();
    OK(tutti_team_destroy(reversed));
}

TEST(without_a_majority_the_outcome_is_unknown_and_the_team_lives, .ranks = {2})
{
    meet();
    if (me.rank == 1) {
        raise(SIGSTOP);
    } else {
        while (!strstr(read_text(text("/proc/%d/stat", me.common->pids[1])), ") T "))
            nap(1e-3);
        FAILS(tutti_team_agree(me.world, &(int){1}, TUTTI_CALL(.timeout = 0.1)), TUTTI_ERR_ABORTED,
              "does not know", "majority");
        kill(me.common->pids[1], SIGCONT);
    }
    model_sum(me.world);
}
