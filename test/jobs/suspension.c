/* Time that is not held against a peer: in which the job was suspended, or this rank computed. */
#include <math.h>
#include <sys/wait.h>

#include "model.h"

/* Stops all ranks soon, as a scheduler would, from a child of this one. */
static pid_t suspend_job(double after, double seconds)
{
    pid_t scheduler = fork();
    CHECK(scheduler >= 0);
    if (scheduler > 0)
        return scheduler;
    nap(after);
    for (int rank = 0; rank < me.size; rank++)
        kill(me.common->pids[rank], SIGSTOP);
    nap(seconds);
    for (int rank = 0; rank < me.size; rank++)
        kill(me.common->pids[rank], SIGCONT);
    _exit(0);
}

TEST(a_suspended_job_goes_on_and_still_times_out, .ranks = {4}, .on = SHM | TCP)
{
    tutti_team_t *team = NULL;
    tutti_request_t *split;
    int value = me.rank;
    OK(tutti_team_set(me.world, "TIMEOUT", "1s"));
    meet();
    if (me.rank == 0) {
        CHECK(waitpid(suspend_job(0.1, 1.3), NULL, 0) > 0);
        nap(0.3);
        OK(tutti_send(me.world, &value, 1, TUTTI_INT32, 1, 0, NULL));
    } else if (me.rank == 1) {
        OK(tutti_recv(me.world, &value, 1, TUTTI_INT32, 0, 0, NULL));
    }
    OK(tutti_team_split(me.world, 0, 0, &team, TUTTI_CALL(.request = &split)));
    model_sum(me.world);
    finish(split);
    model_sum(team);

    meet();
    double start = clock_seconds();
    if (me.rank == 1) {
        CHECK(tutti_barrier(team, TUTTI_CALL(.timeout = 0.2)) == TUTTI_ERR_TIMEOUT);
        CHECK(clock_seconds() - start >= 0.2);
        AT_MOST(clock_seconds() - start, 1.3);
    }
    meet();
    OK(tutti_team_destroy(team));
}

TEST(a_call_that_lacks_only_its_own_steps_is_tried_before_it_times_out, .ranks = {2},
     .on = SHM | TCP)
{
    enum { COUNT = 8 << 20 };
    int *sums = calloc(COUNT, sizeof(int));
    int *message = calloc(COUNT, sizeof(int));
    CHECK(sums && message);
    sums[COUNT - 1] = message[COUNT - 1] = me.rank + 1;
    tutti_request_t *requests[2];
    OK(tutti_team_set(me.world, "TIMEOUT", me.rank == 0 ? "10ms" : "60s"));
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        const tutti_call_t *how = TUTTI_CALL(.request = &requests[i]);
        if (i == 0)
            OK(tutti_allreduce(me.world, sums, sums, COUNT, TUTTI_INT32, TUTTI_SUM, how));
        else if (me.rank == 0)
            OK(tutti_recv(me.world, message, COUNT, TUTTI_INT32, 1, 0, how));
        else
            OK(tutti_send(me.world, message, COUNT, TUTTI_INT32, 0, 0, how));
    }
    if (me.rank == 0)
        nap(SANITIZED ? 3 : 0.8);
    finish(requests[0]);
    finish(requests[1]);
    CHECK(sums[COUNT - 1] == 3 && message[COUNT - 1] == 2);
    free(sums);
    free(message);
}

TEST(a_call_that_was_left_alone_times_out_beside_a_busy_team, .ranks = {2})
{
    tutti_team_t *team;
    tutti_request_t *request = NULL;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    if (me.rank == 0)
        OK(tutti_barrier(team, TUTTI_CALL(.request = &request, .timeout = 0.1)));
    nap(0.2);
    double start = clock_seconds();
    for (int goes_on = 1; goes_on;) {
        goes_on = !request || tutti_test(request) == TUTTI_IN_PROGRESS;
        tutti_request_t *vote;
        OK(tutti_allreduce(me.world, &goes_on, &goes_on, 1, TUTTI_INT32, TUTTI_MIN,
                           TUTTI_CALL(.request = &vote)));
        finish(vote);
    }
    AT_MOST(clock_seconds() - start, 2);
    if (request)
        FAILS(tutti_wait(request), TUTTI_ERR_TIMEOUT, "after 0.1 s", "rank 1");
    OK(tutti_request_free(request));
    meet();
    OK(tutti_team_destroy(team));
}

TEST(soak_an_endless_timeout_leaves_only_the_warning, .ranks = {2})
{
    tutti_team_t *team;
    OK(tutti_team_set(me.world, "TIMEOUT", "10ms"));
    if (me.rank == 1)
        nap(me.soak ? 33 : 0.1);
    OK(tutti_barrier(me.world, TUTTI_CALL(.timeout = INFINITY)));
    if (me.rank == 0 && me.soak)
        SAYS(own_stderr(), "has waited 30 s", "rank 1");
    if (me.rank == 0)
        nap(0.1);
    OK(tutti_team_split(me.world, 0, 0, &team, TUTTI_CALL(.timeout = INFINITY)));
    OK(tutti_team_destroy(team));
}

/* Returns whether this rank is the sender. Rank 0 returns once it has been woken and has received.
 */
static bool send_to_stopped_rank_0(void)
{
    int value = 7 * me.rank;
    meet();
    if (me.rank == 0) {
        CHECK(raise(SIGSTOP) == 0);
        OK(tutti_recv(me.world, &value, 1, TUTTI_INT32, 1, 0, NULL));
        CHECK(value == 7);
        return false;
    }
    while (!strstr(read_text(text("/proc/%d/stat", me.common->pids[0])), ") T "))
        nap(1e-3);
    OK(tutti_send(me.world, &value, 1, TUTTI_INT32, 0, 0, NULL));
    return true;
}

TEST(a_rank_that_leaves_warns_of_the_stopped_peer_that_it_waits_for, .ranks = {2}, .on = TCP,
     .settings = "TIMEOUT=3s")
{
    model_sum(me.world);
    if (!send_to_stopped_rank_0())
        return;
    pid_t waker = fork();
    if (waker == 0) {
        for (int naps = 0; naps < 100 && !strstr(own_stderr(), "leaving the job"); naps++)
            nap(0.05);
        _exit(kill(me.common->pids[0], SIGCONT));
    }
    leave_job();
    CHECK(waitpid(waker, NULL, 0) == waker);
    SAYS(own_stderr(), "warning: leaving the job has waited", name_of(0));
}

TEST(a_job_that_has_recovered_waits_again_for_what_it_has_sent, .ranks = {2}, .on = TCP)
{
    tutti_team_t *team;
    meet();
    tutti_team_abort(me.world, "to be mended");
    OK(tutti_team_shrink(me.world, NULL, 0, &team, NULL));
    OK(tutti_team_destroy(me.world));
    me.world = team;
    if (!send_to_stopped_rank_0())
        return;
    mark_moment();
    pid_t waker = fork();
    if (waker == 0) {
        nap(1);
        _exit(kill(me.common->pids[0], SIGCONT));
    }
    leave_job();
    CHECK(since_moment() >= 1 && waitpid(waker, NULL, 0) == waker);
}
