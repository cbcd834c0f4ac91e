/* The control plane on real sockets: what counts as a death, and what many reports cost. The
 * simulator tries far more cases, over a network of its own. */
#include "networks.h"

enum { SIDE_TEAMS = 40 };

static void split_many(tutti_team_t **teams, int count)
{
    for (int i = 0; i < count; i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
}

static void destroy_many(tutti_team_t **teams, int count)
{
    for (int i = 0; i < count; i++)
        OK(tutti_team_destroy(teams[i]));
}

static void await_stop_of(int rank)
{
    while (!strstr(read_text(text("/proc/%d/stat", me.common->pids[rank])), ") T "))
        nap(0.01);
}

/* ---- Evidence ---- */

TEST(a_firewall_that_resets_both_ways_yields_at_most_one_team, .hosts = {"01", "001"},
     .on = NETWORK, .skip = needs_nft)
{
    tutti_team_t *team;
    model_sum(me.world);
    on_each_host("nft 'table inet f { chain in { type filter hook input priority 0;\n"
                 "iifname eth0 tcp flags rst accept; iifname eth0 meta l4proto tcp reject with tcp "
                 "reset; }; }'");
    tutti_status_t status = tutti_team_shrink(me.world, NULL, 0, &team, TUTTI_CALL(.timeout = 20));
    if (me.size == 3 && me.host == 0) {
        OK(status);
        CHECK(tutti_size(team) == 2);
        model_sum(team);
    } else {
        FAILS(status, TUTTI_ERR_ABORTED, "majority");
    }
    SAYS(tutti_team_error(me.world), "firewall");
    meet();
    OK(tutti_team_destroy(team));
}

/* The kernel resets each connection on which the killed rank had left something unread. */
TEST(a_rank_that_is_killed_alone_on_its_host_with_messages_unread_is_gone, .hosts = {"01"},
     .on = NETWORK)
{
    tutti_team_t *side;
    tutti_team_t *alone;
    split_many(&side, 1);
    meet();
    if (me.rank == 1) {
        expect_death();
        raise(SIGSTOP);
    }
    await_stop_of(1);
    OK(tutti_team_abort(side, "for rank 1 to leave unread"));
    nap(0.05);
    kill(me.common->pids[1], SIGKILL);
    OK(tutti_team_shrink(me.world, NULL, 0, &alone, TUTTI_CALL(.timeout = 20)));
    SAYS(tutti_team_error(me.world), name_of(1), "killed or has crashed");
    CHECK(tutti_size(alone) == 1);
    OK(tutti_team_destroy(alone));
    OK(tutti_team_destroy(side));
}

/* With this timeout a host is lost after a second of silence, which a full socket looks like. */
TEST(reports_for_a_stopped_rank_wait_and_do_not_get_it_lost, .hosts = {"01"}, .on = NETWORK,
     .settings = "TIMEOUT=2s")
{
    enum { TEAMS = 600 };
    static tutti_team_t *teams[TEAMS];
    char reason[800] = "";
    memset(reason, 'x', sizeof(reason) - 1);
    OK(tutti_team_set(me.world, "TIMEOUT", "30s"));
    split_many(teams, TEAMS);
    meet();
    if (me.rank == 1)
        raise(SIGSTOP);
    if (me.rank == 0) {
        await_stop_of(1);
        for (int i = 0; i < TEAMS; i++)
            OK(tutti_team_abort(teams[i], reason));
        nap(2.5);
        kill(me.common->pids[1], SIGCONT);
    }
    model_sum(me.world);
    for (int i = 0; i < TEAMS; i++)
        FAILS(tutti_barrier(teams[i], NULL), TUTTI_ERR_ABORTED, reason);
    meet(); /* a rank that leaves does not wait for a peer that has not answered since its stop */
    destroy_many(teams, TEAMS);
}

/* ---- One team ---- */

/* Rank 2 is stopped with its call made, and so is in the first team. It comes back when the others
 * have shrunk that, and destroyed all but the last. */
TEST(a_rank_that_resumes_gets_no_team_of_its_own, .ranks = {3})
{
    tutti_team_t *first;
    tutti_team_t *second;
    tutti_request_t *request;
    const tutti_call_t *briefly = TUTTI_CALL(.timeout = 0.3);
    if (me.rank == 2) {
        OK(tutti_team_shrink(me.world, NULL, 0, &first, TUTTI_CALL(.request = &request)));
        nap(0.3);
        raise(SIGSTOP);
        finish(request);
        FAILS(tutti_team_shrink(first, NULL, 0, &second, briefly), TUTTI_ERR_ABORTED, "too late");
        FAILS(tutti_team_shrink(first, NULL, 0, &second, briefly), TUTTI_ERR_ABORTED, "majority");
        FAILS(tutti_team_shrink(me.world, NULL, 0, &second, briefly), TUTTI_ERR_ABORTED,
              "majority");
        OK(tutti_team_destroy(first));
        meet();
        return;
    }
    if (me.rank == 1)
        await_stop_of(2);
    OK(tutti_team_shrink(me.world, NULL, 0, &first, me.rank ? briefly : NULL));
    CHECK(tutti_size(first) == 3);
    OK(tutti_team_shrink(first, (int[]){2}, 1, &second, NULL));
    OK(tutti_team_destroy(first));
    OK(tutti_team_destroy(me.world));
    me.world = second;
    model_sum(me.world);
    nap(0.2);
    kill(me.common->pids[2], SIGCONT);
    meet();
}

/* ---- Reports ---- */

TEST(mismatches_are_found_beside_busy_teams, .ranks = {2})
{
    enum { WRONG = 8 };
    tutti_team_t *teams[SIDE_TEAMS + WRONG];
    tutti_request_t *requests[WRONG];
    int64_t values[WRONG];
    split_many(teams, SIDE_TEAMS + WRONG);
    for (int i = 0; i < WRONG; i++)
        OK(tutti_broadcast(teams[SIDE_TEAMS + i], &values[i], 1, TUTTI_INT64, 1 - me.rank,
                           TUTTI_CALL(.request = &requests[i], .timeout = 10)));
    for (int open = 1; open;) {
        for (int i = 0; i < SIDE_TEAMS; i++)
            OK(tutti_barrier(teams[i], NULL));
        open = 0;
        for (int i = 0; i < WRONG; i++)
            open |= tutti_test(requests[i]) == TUTTI_IN_PROGRESS;
        OK(tutti_allreduce(me.world, &open, &open, 1, TUTTI_INT32, TUTTI_MAX, NULL));
    }
    for (int i = 0; i < WRONG; i++) {
        FAILS(tutti_wait(requests[i]), TUTTI_ERR_MISMATCH, "root 0", "root 1");
        OK(tutti_request_free(requests[i]));
    }
    destroy_many(teams, SIDE_TEAMS + WRONG);
}

/* Rank 1 has posted its receive and could still send. */
TEST(a_rank_that_is_not_blocked_is_in_no_cycle, .ranks = {2})
{
    int value;
    tutti_request_t *request = NULL;
    if (me.rank == 1)
        OK(tutti_recv(me.world, &value, 1, TUTTI_INT32, 0, 0, TUTTI_CALL(.request = &request)));
    meet();
    if (me.rank == 0) {
        FAILS(tutti_recv(me.world, &value, 1, TUTTI_INT32, 1, 0, TUTTI_CALL(.timeout = 0.3)),
              TUTTI_ERR_TIMEOUT, "is waiting in recv(from rank 0, tag 0)");
        CHECK(!strstr(tutti_team_error(me.world), "cycle"));
    }
    meet();
    if (request)
        FAILS(tutti_wait(request), TUTTI_ERR_TIMEOUT, "timed out on rank 0");
    OK(tutti_request_free(request));
}
