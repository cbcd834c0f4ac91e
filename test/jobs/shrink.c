/* Going on without lost ranks, and kills at random moments. */
#include <ftw.h>

#include "model.h"

static uint64_t members_of(const tutti_team_t *team)
{
    uint64_t members = 0;
    for (int rank = 0; rank < tutti_size(team); rank++) {
        CHECK(members >> tutti_world_rank(team, rank) == 0);
        members |= (uint64_t)1 << tutti_world_rank(team, rank);
    }
    return members;
}

static void shrink_world(const int *exclude, int count, double timeout)
{
    tutti_team_t *smaller;
    OK(tutti_team_shrink(me.world, exclude, count, &smaller, TUTTI_CALL(.timeout = timeout)));
    OK(tutti_team_destroy(me.world));
    me.world = smaller;
}

TEST(survivors_get_one_team_whoever_died, .ranks = {2, 5}, .hosts = {"0011"},
     .on = SHM | UCX | TCP | NETWORK, .seeds = 2)
{
    int victim = me.seed ? me.size - 1 : 0;
    meet();
    if (me.rank == victim)
        die(SIGKILL);
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, name_of(victim));
    shrink_world(NULL, 0, 30);
    AT_MOST(since_moment(), 5);
    CHECK(members_of(me.world) == (1U << me.size) - 1 - (1U << victim));
    model_sum(me.world);
}

TEST(an_excluded_rank_is_told_so, .ranks = {4}, .on = SHM | UCX | THREADS, .quick = true)
{
    tutti_team_t *none;
    if (me.rank == 1) {
        FAILS(tutti_team_shrink(me.world, NULL, 0, &none, NULL), TUTTI_ERR_ABORTED, "excluded");
        CHECK(!none);
    } else {
        shrink_world((int[]){1}, 1, 30);
        CHECK(members_of(me.world) == 13);
        model_sum(me.world);
    }
}

TEST(a_stopped_rank_is_left_out, .ranks = {4}, .on = SHM | UCX | TCP, .seeds = 2)
{
    int stopped = me.seed ? 2 : 0;
    tutti_team_t *none;
    model_sum(me.world);
    meet();
    if (me.rank == stopped) {
        raise(SIGSTOP);
        FAILS(tutti_team_shrink(me.world, NULL, 0, &none, TUTTI_CALL(.timeout = 1)),
              TUTTI_ERR_ABORTED, "is not in the team");
    } else {
        shrink_world(NULL, 0, 1);
        CHECK(members_of(me.world) == 15U - (1U << stopped));
        model_sum(me.world);
        kill(me.common->pids[stopped], SIGCONT);
    }
    meet();
}

TEST(a_split_network_yields_one_team, .hosts = {"00011"}, .on = NETWORK, .settings = "TIMEOUT=6s")
{
    tutti_team_t *none;
    model_sum(me.world);
    meet();
    if (me.rank == 4)
        shell("ip address flush dev eth0");
    meet();
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, "no longer answers");
    if (me.host == 1) {
        FAILS(tutti_team_shrink(me.world, NULL, 0, &none, NULL), TUTTI_ERR_ABORTED, "majority");
    } else {
        shrink_world(NULL, 0, 0);
        CHECK(members_of(me.world) == 7);
        model_sum(me.world);
    }
}

static double fraction(int salt)
{
    return (double)(hash_mix(hash_mix((uint64_t)me.seed, me.layout), (uint64_t)salt) >> 11) *
           0x1p-53;
}

TEST(another_rank_dies_during_the_shrink, .ranks = {5}, .on = SHM | UCX, .seeds = 12)
{
    int second = me.seed % 2 ? 1 : 3;
    meet();
    if (me.rank == 0)
        die(SIGKILL);
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, name_of(0));
    meet();
    if (me.rank == second)
        die_after(fraction(0) * fraction(1) * 4e-3);
    for (tutti_status_t status = TUTTI_ERR_PEER_LOST; status != TUTTI_OK;) {
        OK(status == TUTTI_ERR_PEER_LOST ? TUTTI_OK : status);
        shrink_world(NULL, 0, 5);
        do
            status = tutti_barrier(me.world, NULL);
        while (status == TUTTI_OK && tutti_size(me.world) > 3);
    }
    CHECK(members_of(me.world) == 30U - (1U << second));
    model_sum(me.world);
}

static int refuse_file(const char *path, const struct stat *file, int type, struct FTW *place)
{
    (void)file, (void)place;
    /* Dumps are meant to stay, and must be whole. */
    if (type == FTW_F && !(strstr(path, ".json") && strstr(read_text(path), "\n]}\n")))
        FAIL("%s was left behind", path);
    return 0;
}

static tutti_status_t work_until_failure(void)
{
    tutti_status_t status = TUTTI_OK;
    for (uint64_t step = 0; status == TUTTI_OK; step++) {
        tutti_team_t *team = NULL;
        status = tutti_team_split(me.world, step % 3 ? 0 : me.rank % 2, 0, &team, NULL);
        spec_t spec =
            model_random(hash_mix((uint64_t)me.seed, step), tutti_size(me.world) / 2, 2 * MIB);
        if (status == TUTTI_OK)
            status = model_try(team, &spec);
        OK(tutti_team_destroy(team));
    }
    return status;
}

/* About half of the kills fall into start-up. A rank that dies before rank 0 has heard of it
 * cannot be told from one that is late, so those end in a timeout. */
/* Each has called the other, and the survivor is some steps into answering. */
TEST(a_kill_while_two_ranks_connect_to_each_other_spares_the_survivor, .hosts = {"01"}, .on = TCP,
     .seeds = 24)
{
    int value = 0;
    tutti_request_t *request;
    if (me.rank == 0) {
        meet();
        nap(0.01);
    }
    OK(tutti_allreduce(me.world, &value, &value, 1, TUTTI_INT32, TUTTI_SUM,
                       TUTTI_CALL(.request = &request)));
    for (int step = 0; step < (me.rank ? 4 : me.seed % 3); step++)
        tutti_progress(me.world);
    if (me.rank == 1)
        meet();
    meet();
    if (me.rank == 1)
        die(SIGKILL);
    await_end_of(1);
    tutti_progress(me.world);
    tutti_status_t status = tutti_wait(request); /* the monitors may have finished connecting */
    FAILS(status == TUTTI_OK ? tutti_barrier(me.world, NULL) : status, TUTTI_ERR_PEER_LOST,
          name_of(1));
    OK(tutti_request_free(request));
}

TEST(a_kill_at_any_moment_leaves_no_hang_wrong_result_or_file, .ranks = {4}, .hosts = {"0011"},
     .on = SHM | UCX | TCP, .joins_itself = true, .seeds = 50, .settings = "TIMEOUT=3s",
     .seconds = 20)
{
    int victim = (int)(fraction(0) * me.size);
    meet();
    if (me.rank == victim)
        die_after(fraction(1) * fraction(2) * (me.layout == SHM ? 0.03 : 0.25));
    tutti_status_t status = join(NULL, &me.world);
    bool started = status == TUTTI_OK;
    if (started)
        status = work_until_failure();
    if (status != TUTTI_ERR_PEER_LOST && (started || status != TUTTI_ERR_TIMEOUT))
        OK(status);
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    meet();
    nftw(me.folder, refuse_file, 8, FTW_PHYS);
}
