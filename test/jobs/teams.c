/* Making, nesting and destroying teams. */
#include "model.h"

static int sum_of_powers(tutti_team_t *team)
{
    int value = 1 << me.rank;
    OK(tutti_allreduce(team, &value, &value, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    return value;
}

TEST(a_split_orders_by_key_and_nests, .ranks = {5}, .hosts = {"00101"},
     .on = SHM | UCX | TCP | THREADS, .quick = true)
{
    tutti_team_t *outer;
    tutti_team_t *inner;
    OK(tutti_team_split(me.world, me.rank == 2 ? -1 : 0, -(me.rank / 2), &outer, NULL));
    if (me.rank == 2) {
        CHECK(!outer);
        return;
    }
    const int order[] = {4, 3, 0, 1};
    for (int rank = 0; rank < 4; rank++)
        CHECK(tutti_world_rank(outer, rank) == order[rank]);
    CHECK(tutti_size(outer) == 4 && order[tutti_rank(outer)] == me.rank);
    CHECK(tutti_world_rank(outer, 4) == -1 && tutti_world_rank(outer, -1) == -1);
    OK(tutti_team_split(outer, tutti_rank(outer) % 2, 0, &inner, NULL));
    OK(tutti_team_destroy(outer));
    OK(tutti_team_destroy(me.world));
    me.world = inner;
    CHECK(sum_of_powers(inner) == (me.rank % 2 ? 10 : 17));
}

TEST(rank_0_makes_a_team_of_itself_alone, .ranks = {2}, .on = SHM | UCX | TCP, .quick = true)
{
    tutti_team_t *alone = NULL;
    if (me.rank == 0) {
        OK(tutti_team_create(me.world, (int[]){0}, 1, &alone, NULL));
        CHECK(sum_of_powers(alone) == 1);
    }
    meet();
    CHECK(sum_of_powers(me.world) == 3);
    OK(tutti_team_destroy(alone));
}

TEST(disjoint_teams_are_made_at_once_by_their_members, .ranks = {4}, .on = SHM | UCX | THREADS,
     .quick = true)
{
    bool outer = me.rank == 0 || me.rank == 3;
    tutti_team_t *team;
    OK(tutti_team_create(me.world, outer ? (int[]){0, 3} : (int[]){1, 2}, 2, &team, NULL));
    CHECK(sum_of_powers(team) == (outer ? 9 : 6));
    OK(tutti_team_destroy(team));
}

TEST(overlapping_teams_are_made_without_blocking_in_any_order, .ranks = {3},
     .on = SHM | UCX | TCP | THREADS, .quick = true)
{
    tutti_team_t *teams[3];
    tutti_request_t *requests[3];
    int next = (me.rank + 1) % 3;
    int previous = (me.rank + 2) % 3;
    OK(tutti_team_create(me.world, (int[]){me.rank, next}, 2, &teams[0],
                         TUTTI_CALL(.request = &requests[0])));
    OK(tutti_team_split(me.world, 0, 0, &teams[2], TUTTI_CALL(.request = &requests[2])));
    OK(tutti_team_create(me.world, (int[]){previous, me.rank}, 2, &teams[1],
                         TUTTI_CALL(.request = &requests[1])));
    model_sum(me.world);
    int sums[3];
    for (int i = 0; i < 3; i++) {
        finish(requests[i]);
        sums[i] = 1 << me.rank;
        OK(tutti_allreduce(teams[i], &sums[i], &sums[i], 1, TUTTI_INT32, TUTTI_SUM,
                           TUTTI_CALL(.request = &requests[i])));
    }
    for (int i = 0; i < 3; i++) {
        finish(requests[i]);
        OK(tutti_team_destroy(teams[i]));
    }
    CHECK(sums[0] == 7 - (1 << previous) && sums[1] == 7 - (1 << next) && sums[2] == 7);
}

TEST(teams_with_one_list_pair_up_by_label, .ranks = {2}, .on = SHM | UCX)
{
    tutti_team_t *teams[2] = {0};
    tutti_request_t *requests[2] = {0};
    for (int i = me.rank; i < me.rank + 2; i++)
        OK(tutti_team_create(me.world, (int[]){0, 1}, 2, &teams[i % 2],
                             TUTTI_CALL(.request = &requests[i % 2], .label = i % 2 ? "b" : "a")));
    for (int i = 0; i < 2; i++) {
        finish(requests[i]);
        model_sum(teams[i]);
    }
    /* One rank is done with both before the other begins. */
    for (int turn = 0; turn < 2; turn++) {
        for (int i = me.rank; turn == me.rank && i < me.rank + 2; i++)
            OK(tutti_team_destroy(teams[i % 2]));
        meet();
    }
}

TEST(large_calls_on_two_teams_complete_in_opposite_orders, .ranks = {2}, .on = SHM | UCX | TCP,
     .quick = true)
{
    tutti_team_t *teams[2] = {me.world};
    model_t *models[2];
    tutti_request_t *requests[2];
    OK(tutti_team_split(me.world, 0, 0, &teams[1], NULL));
    for (int i = me.rank; i < me.rank + 2; i++) {
        models[i % 2] = model_new(teams[i % 2], &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM,
                                                          2 * MIB, .seed = i % 2});
        OK(model_call(models[i % 2], &requests[i % 2], NULL, NULL));
    }
    for (int i = me.rank; i < me.rank + 2; i++) {
        finish(requests[i % 2]);
        model_check(models[i % 2]);
        model_free(models[i % 2]);
    }
    OK(tutti_team_destroy(teams[1]));
}

static void broadcast_and_leave(bool destroys)
{
    model_t *model = model_new(me.world, &(spec_t){TUTTI_BROADCAST, TUTTI_INT32, .count = 1000});
    if (me.rank > 0)
        nap(1.2);
    OK(model_call(model, NULL, NULL, NULL));
    if (me.rank == 0 && !destroys)
        exit_with_teams();
    model_check(model);
    model_free(model);
    nap(me.rank ? 0.6 : 0);
    OK(tutti_team_status(me.world));
}

TEST(late_ranks_get_the_data_of_a_root_that_destroyed, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP)
{
    broadcast_and_leave(true);
}

TEST(late_ranks_get_the_data_of_a_root_that_exited, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP)
{
    broadcast_and_leave(false);
}

TEST(a_process_joins_again_and_joins_two_jobs, .ranks = {3}, .on = SHM | UCX | THREADS,
     .joins_itself = true, .quick = true)
{
    tutti_team_t *other = NULL;
    void *kept = NULL;
    for (int round = 0; round < 6; round++) {
        OK(join(NULL, &me.world));
        CHECK(sum_of_powers(me.world) == 7);
        if (round == 0)
            OK(tutti_alloc(me.world, 8 * KIB, TUTTI_MEMORY_DETECT, &kept));
        memset(kept, me.rank, 8 * KIB);
        OK(tutti_broadcast(me.world, kept, 8 * KIB, TUTTI_UINT8, 2, NULL));
        CHECK(((char *)kept)[8 * KIB - 1] == 2 && (uintptr_t)kept % 256 == 0);
        if (other)
            CHECK(sum_of_powers(other) == 7);
        OK(tutti_team_destroy(other));
        other = round % 2 ? NULL : me.world;
        if (!other)
            OK(tutti_team_destroy(me.world));
        me.world = NULL;
    }
    OK(tutti_free(kept));
}

TEST(a_team_takes_a_name_and_hands_its_timeout_on, .ranks = {2})
{
    tutti_team_t *child;
    OK(tutti_team_set(me.world, "TIMEOUT", me.rank ? "1m" : "1.5 s"));
    OK(tutti_team_set(me.world, "cuda_stream_priority", "Normal"));
    FAILS(tutti_team_set(me.world, "TIMEOUT", "soon"), TUTTI_ERR_ARGUMENT, "soon",
          "expected a time");
    FAILS(tutti_team_set(me.world, "COLOUR", "red"), TUTTI_ERR_ARGUMENT, "COLOUR");
    meet();
    OK(tutti_team_split(me.world, 0, 0, &child, NULL));
    OK(tutti_team_set(child, "NAME", "experts"));
    if (me.rank == 0)
        FAILS(tutti_barrier(child, NULL), TUTTI_ERR_TIMEOUT, "team \"experts\"", "after 1.5 s");
    meet();
    OK(tutti_team_destroy(child));
}

/* ---- A member that never comes ---- */

/* Rank 1 has told its color and then computes, so rank 0 gets as far as the new team. */
TEST(a_split_ends_soon_after_its_parent_fails_though_a_member_is_away, .ranks = {2})
{
    tutti_team_t *team;
    tutti_request_t *request;
    if (me.rank == 0)
        meet();
    OK(tutti_team_split(me.world, 0, 0, &team, TUTTI_CALL(.request = &request, .timeout = 20)));
    if (me.rank == 1) {
        meet();
    } else {
        CHECK(tutti_wait_for(request, 0.05) == TUTTI_IN_PROGRESS);
        mark_moment();
        OK(tutti_team_abort(me.world, "for the test"));
        FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "split off", "for the test");
        AT_MOST(since_moment(), 2);
    }
    meet();
    FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "for the test");
    OK(tutti_request_free(request));
}

TEST(a_member_that_destroys_the_parent_in_place_of_a_create_is_named, .ranks = {2})
{
    tutti_team_t *parent;
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &parent, TUTTI_CALL(.label = "parent")));
    mark_moment();
    if (me.rank == 0)
        FAILS(tutti_team_create(parent, (int[]){0, 1}, 2, &team, TUTTI_CALL(.timeout = 20)),
              TUTTI_ERR_PEER_LOST, name_of(1), "destroyed team \"parent\"");
    AT_MOST(since_moment(), 2.5);
    OK(tutti_team_destroy(parent));
    model_sum(me.world);
}

TEST(a_kill_during_splits_reaches_the_ranks_of_other_colors, .ranks = {6}, .seeds = 5)
{
    tutti_team_t *team;
    tutti_status_t status;
    int victim = me.size - 1;
    meet();
    if (me.rank == victim)
        die_after(2e-3 * (1 + me.seed));
    while ((status = tutti_team_split(me.world, me.rank == victim ? -1 : 0, 0, &team,
                                      TUTTI_CALL(.timeout = 10))) == TUTTI_OK)
        OK(tutti_team_destroy(team));
    FAILS(status, TUTTI_ERR_PEER_LOST, "failed");
    meet();
}
