/* Messages whose match comes late or never. */
#include "model.h"

enum { LARGE_COUNT = 1 << 20 };

static tutti_request_t *listen_to(int peer, int *value, double timeout)
{
    tutti_request_t *request;
    OK(tutti_recv(me.world, value, 1, TUTTI_INT32, peer, 9,
                  TUTTI_CALL(.request = &request, .flags = TUTTI_OPEN_ENDED, .timeout = timeout)));
    return request;
}

TEST(the_timeout_counts_from_the_first_wait, .ranks = {2}, .on = SHM | TCP, .quick = true)
{
    int value = 7 * me.rank;
    if (me.rank == 1) {
        meet();
        meet();
        return;
    }
    tutti_request_t *request = listen_to(1, &value, 0.2);
    for (mark_moment(); since_moment() < 0.5; nap(0.01))
        CHECK(tutti_test(request) == TUTTI_IN_PROGRESS);
    meet();
    mark_moment();
    FAILS(tutti_wait(request), TUTTI_ERR_TIMEOUT, "timed out", "rank 1");
    CHECK(since_moment() >= 0.2);
    OK(tutti_request_free(request));
    meet();
}

TEST(a_late_match_is_delivered, .ranks = {2}, .on = SHM | TCP, .quick = true)
{
    int value = 7 * me.rank;
    tutti_request_t *request = me.rank == 0 ? listen_to(1, &value, 0.05) : NULL;
    meet();
    nap(0.2);
    if (me.rank == 1)
        OK(tutti_send(me.world, &value, 1, TUTTI_INT32, 0, 9, NULL));
    while (request && tutti_test(request) == TUTTI_IN_PROGRESS)
        nap(0.001);
    if (request)
        finish(request);
    CHECK(value == 7);
}

/* Rank 2 leaves with messages of its own unmatched, and with those of the others for it. */
TEST(a_peer_may_leave_until_somebody_waits, .ranks = {3}, .on = SHM | TCP, .quick = true)
{
    int value = 0, ping = me.rank;
    int *large = memset(must_malloc(LARGE_COUNT * sizeof(int)), 0, LARGE_COUNT * sizeof(int));
    int peer = me.rank == 2 ? 0 : 2;
    tutti_request_t *receive = listen_to(peer, &value, 0), *send;
    OK(tutti_send(me.world, large, LARGE_COUNT, TUTTI_INT32, peer, 5,
                  TUTTI_CALL(.request = &send, .flags = TUTTI_OPEN_ENDED)));
    OK(tutti_barrier(me.world, NULL));
    if (me.rank == 2) {
        CHECK(tutti_wait_for(receive, 0.01) == TUTTI_IN_PROGRESS);
        leave_job();
        FAILS(tutti_wait(receive), TUTTI_ERR_ABORTED, "destroyed");
    } else {
        await_end_of(2);
        for (int i = 0; i < 120; i++, nap(0.01)) /* longer than a departure's grace */
            CHECK(tutti_test(receive) == TUTTI_IN_PROGRESS);
        OK(me.rank == 1 ? tutti_send(me.world, &ping, 1, TUTTI_INT32, 0, 0, NULL)
                        : tutti_recv(me.world, &ping, 1, TUTTI_INT32, 1, 0, NULL));
        CHECK(ping == 1);
        meet();
        FAILS(tutti_wait(receive), TUTTI_ERR_PEER_LOST, "rank 2", "left");
    }
    CHECK(tutti_wait(send) < 0);
    OK(tutti_request_free(receive));
    OK(tutti_request_free(send));
    free(large);
}

TEST(a_failure_of_the_team_ends_them, .ranks = {2}, .quick = true)
{
    int value;
    tutti_request_t *request = listen_to(1 - me.rank, &value, 0);
    OK(tutti_team_set(me.world, "DESCRIPTION", "the listeners"));
    meet();
    if (me.rank == 1)
        OK(tutti_team_abort(me.world, "enough"));
    while (tutti_test(request) == TUTTI_IN_PROGRESS)
        nap(0.001);
    FAILS(tutti_test(request), TUTTI_ERR_ABORTED, "team \"world\" (the listeners) failed",
          "enough");
    OK(tutti_request_free(request));
}

TEST(other_calls_refuse_the_flag, .ranks = {1}, .quick = true)
{
    int value = 0;
    tutti_request_t *request;
    tutti_team_t *team;
    const tutti_call_t *how = TUTTI_CALL(.request = &request, .flags = TUTTI_OPEN_ENDED);
    FAILS(tutti_barrier(me.world, how), TUTTI_ERR_ARGUMENT, "only for a send or receive");
    FAILS(tutti_team_split(me.world, 0, 0, &team, how), TUTTI_ERR_ARGUMENT, "only for a send");
    FAILS(tutti_team_agree(me.world, &value, how), TUTTI_ERR_ARGUMENT, "only for a send");
    FAILS(tutti_recv(me.world, &value, 1, TUTTI_INT32, 0, 0, TUTTI_CALL(.flags = TUTTI_OPEN_ENDED)),
          TUTTI_ERR_ARGUMENT, "needs .request");
    OK(tutti_barrier(me.world, NULL));
}
