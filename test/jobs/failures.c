/* Lost peers, timeouts and aborts: every living rank hears of them in time. */
#include <sys/resource.h>

#include "model.h"

#define BOTH (SHM | UCX)
#define SUM_OF(elements) TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, .count = (elements)

/* How a rank with no call in progress learns of a failure. */
static tutti_status_t await_failure(void)
{
    while (tutti_team_status(me.world) == TUTTI_OK && since_moment() < 20)
        nap(5e-3);
    return tutti_team_status(me.world);
}

static void expect_failure(tutti_status_t status, tutti_status_t wanted, double seconds)
{
    CHECK(status != TUTTI_OK);
    OK(status == wanted ? TUTTI_OK : status);
    AT_MOST(since_moment(), seconds);
    FAILS(tutti_barrier(me.world, NULL), wanted, tutti_team_error(me.world));
}

static void destroy_promptly(void)
{
    double start = clock_seconds();
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    AT_MOST(clock_seconds() - start, 2);
}

static void start_together(void)
{
    meet();
    mark_moment();
    meet();
}

/* ---- Lost peers ---- */

TEST(a_killed_or_crashed_rank_is_named_on_all, .ranks = {3, 9}, .hosts = {"0011"},
     .on = BOTH | TCP | NETWORK, .seeds = 3)
{
    int victim = me.seed == 1 ? 0 : me.size - 1;
    tutti_team_t *others;
    OK(tutti_team_split(me.world, me.rank == victim, 0, &others, NULL));
    tutti_status_t status = TUTTI_OK;
    for (int step = 0; status == TUTTI_OK; step++) {
        if (step == 5 && me.rank == victim)
            die(me.seed == 1 ? SIGSEGV : SIGKILL);
        status =
            model_try(me.world, &(spec_t){SUM_OF(me.seed == 2 ? MIB : 4), .supply = FROM_EITHER});
    }
    expect_failure(status, TUTTI_ERR_PEER_LOST, 2);
    SAYS(tutti_team_error(me.world), name_of(victim));
    destroy_promptly();
    me.world = others;
    model_sum(others);
    destroy_promptly();
}

TEST(a_rank_that_leaves_while_needed_is_named, .ranks = {4}, .on = BOTH | TCP, .seeds = 3)
{
    model_sum(me.world);
    start_together();
    if (me.rank == 2 && me.seed == 0)
        exit_with_teams();
    if (me.rank == 2 && me.seed == 1)
        _exit(0);
    if (me.rank == 2)
        return;
    expect_failure(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, 2);
    SAYS(tutti_team_error(me.world), name_of(2));
    destroy_promptly();
}

/* Of eight ranks only 3 and 5 are no neighbours of rank 0, which is stopped while all those leave.
 * So nobody can tell it how rank 3 ended. */
TEST(a_rank_that_goes_unseen_fails_only_the_calls_that_need_it, .ranks = {8}, .seeds = 2)
{
    tutti_team_t *pair;
    OK(tutti_team_split(me.world, me.rank == 0 || me.rank == 3, 0, &pair, NULL));
    model_sum(me.world);
    meet();
    if (me.rank == 0) {
        raise(SIGSTOP);
        await_end_of(3);
        nap(2);
        OK(tutti_team_status(me.world));
        mark_moment();
        FAILS(tutti_barrier(pair, NULL), TUTTI_ERR_PEER_LOST, name_of(3));
        AT_MOST(since_moment(), 2);
        OK(tutti_team_destroy(pair));
        return;
    }
    while (!strstr(read_text(text("/proc/%d/stat", me.common->pids[0])), ") T "))
        nap(0.01);
    for (int rank = 1; me.rank == 3 && rank < me.size; rank++)
        if (rank != 3)
            await_end_of(rank);
    if (me.rank == 3 && fork() == 0) {
        await_end_of(3);
        _exit(kill(me.common->pids[0], SIGCONT));
    }
    if (me.rank == 3 && me.seed == 1)
        die(SIGKILL);
    OK(tutti_team_destroy(pair));
}

TEST(a_rank_that_destroys_one_team_early_is_named, .ranks = {3}, .on = BOTH | THREADS,
     .quick = true)
{
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    start_together();
    if (me.rank != 1)
        FAILS(tutti_barrier(team, NULL), TUTTI_ERR_PEER_LOST, name_of(1), "destroyed it");
    AT_MOST(since_moment(), 2);
    OK(tutti_team_destroy(team));
    model_sum(me.world);
}

TEST(a_receive_from_a_rank_that_has_left_fails, .ranks = {2}, .on = BOTH | TCP, .seeds = 2)
{
    int value;
    start_together();
    if (me.rank == 1)
        return;
    expect_failure(
        tutti_recv(me.world, &value, 1, TUTTI_INT32, me.seed ? TUTTI_ANY_RANK : 1, 0, NULL),
        TUTTI_ERR_PEER_LOST, 2);
    SAYS(tutti_team_error(me.world), name_of(1));
}

TEST(a_host_that_drops_off_the_network_is_lost, .hosts = {"0012"}, .on = NETWORK, .seeds = 2,
     .joins_itself = true)
{
    OK(join(me.seed ? "TIMEOUT=6s" : "", &me.world));
    model_sum(me.world);
    meet();
    /* Without its address the host drops what arrives, and sends nothing. */
    if (me.rank == 3)
        shell("ip address flush dev eth0");
    start_together();
    expect_failure(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, me.seed ? 6.5 : 30);
    SAYS(tutti_team_error(me.world), me.rank == 3 ? "rank" : name_of(3), "no longer answers");
    destroy_promptly();
}

/* ---- Slow peers ---- */

static void write_stack(char *stack, size_t capacity, void *arg)
{
    (void)arg;
    text_format(stack, capacity, "train.c:7: load\n");
}

TEST(a_rank_that_never_calls_is_warned_of_once_and_times_out, .ranks = {3}, .hosts = {"001"},
     .on = SHM, .settings = "TIMEOUT=32s\nEVENT_LOG=stderr")
{
    OK(tutti_set_stack_writer(me.world, write_stack, NULL));
    model_sum(me.world);
    start_together();
    tutti_status_t status = TUTTI_OK;
    if (me.rank == 1)
        nap(31);
    else
        status = tutti_barrier(me.world, TUTTI_CALL(.label = "epoch end"));
    while (status == TUTTI_OK && (status = tutti_team_status(me.world)) == TUTTI_OK)
        nap(0.01);
    CHECK(status == TUTTI_ERR_TIMEOUT && since_moment() > 31.5);
    SAYS(tutti_team_error(me.world), "waiting for rank 1;", name_of(1),
         "last called allreduce(5 x int32, sum) #1");
    if (strstr(own_stderr(), "has waited")) {
        SAYS(own_stderr(), "warning: barrier #2 \"epoch end\"", "has waited 30 s", name_of(1),
             "Rank 1 is outside Tutti, now at train.c:7: load. `tutti diagnose",
             "\"event\": \"stall\"");
        me.common->words[0]++;
    }
    meet();
    CHECK(me.common->words[0] == 1);
}

TEST(a_timeout_names_the_missing_ranks_and_their_last_calls, .ranks = {5}, .hosts = {"00111"},
     .on = BOTH | TCP | THREADS, .quick = true)
{
    model_sum(me.world);
    start_together();
    expect_failure(me.rank % 2 ? await_failure()
                               : tutti_barrier(me.world, TUTTI_CALL(.timeout = 1)),
                   TUTTI_ERR_TIMEOUT, 3);
    SAYS(tutti_team_error(me.world), "barrier #2 timed out", "waiting for ranks 1, 3;",
         text("%s last called allreduce(5 x int32, sum) #1", name_of(3)));
    meet();
    destroy_promptly();
}

TEST(waiting_on_different_teams_shows_the_cycle, .ranks = {2}, .on = BOTH)
{
    tutti_team_t *teams[2];
    OK(tutti_team_split(me.world, 0, 0, &teams[0], TUTTI_CALL(.label = "data")));
    OK(tutti_team_split(me.world, 0, 0, &teams[1], TUTTI_CALL(.label = "model")));
    start_together();
    FAILS(tutti_barrier(teams[me.rank], TUTTI_CALL(.timeout = 1)), TUTTI_ERR_TIMEOUT, "cycle of 2",
          "rank 0 waits for rank 1 in barrier #2 on team \"data\"",
          "rank 1 waits for rank 0 in barrier #2 on team \"model\"");
    meet();
    OK(tutti_team_destroy(teams[0]));
    OK(tutti_team_destroy(teams[1]));
}

TEST(receives_that_wait_for_each_other_show_the_cycle, .ranks = {3}, .on = BOTH, .quick = true)
{
    int value;
    start_together();
    FAILS(tutti_recv(me.world, &value, 1, TUTTI_INT32, (me.rank + 1) % 3, 4,
                     TUTTI_CALL(.timeout = 1)),
          TUTTI_ERR_TIMEOUT, "cycle of 3", "rank 2 waits for rank 0 in recv(from rank 0, tag 4)");
    meet();
}

TEST(a_rank_that_is_stopped_for_ten_seconds_only_delays, .hosts = {"001"}, .on = TCP)
{
    model_sum(me.world);
    model_t *model = model_new(me.world, &(spec_t){SUM_OF(4 * MIB)});
    tutti_request_t *request;
    OK(model_call(model, &request, NULL, NULL));
    if (me.rank == 1)
        raise(SIGSTOP);
    if (me.rank == 0) {
        CHECK(tutti_wait_for(request, 10) == TUTTI_IN_PROGRESS);
        kill(me.common->pids[1], SIGCONT);
    }
    finish(request);
    model_check(model);
    model_free(model);
}

/* Rank 1 waits until rank 0's monitor has found nothing on the network for some ticks. */
static void send_to_a_busy_rank_and_leave(void)
{
    nap(1);
    mark_moment();
    OK(tutti_send(me.world, &me.rank, 1, TUTTI_INT32, 0, 0, NULL));
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    AT_MOST(since_moment(), 5);
}

static void receive_from_the_rank_that_left(void)
{
    int sender = 0;
    OK(tutti_recv(me.world, &sender, 1, TUTTI_INT32, 1, 0, NULL));
    CHECK(sender == 1);
}

TEST(a_rank_that_computes_accepts_a_connection_and_confirms_delivery, .ranks = {2}, .on = UCX | TCP)
{
    if (me.rank == 1) {
        send_to_a_busy_rank_and_leave();
        return;
    }
    await_end_of(1);
    receive_from_the_rank_that_left();
}

/* Such calls hold the job's lock nearly all the time, and poll no transport. */
TEST(a_rank_whose_calls_all_end_at_once_confirms_delivery, .ranks = {2}, .on = TCP, .seeds = 2)
{
    static float src[16 * KIB], dst[16 * KIB];
    tutti_team_t *alone;
    OK(tutti_team_split(me.world, me.rank, 0, &alone, NULL));
    while (me.rank == 0 && !me.common->ended[1])
        OK(tutti_allreduce(alone, src, dst, COUNT_OF(src), TUTTI_FLOAT32, TUTTI_SUM, NULL));
    OK(tutti_team_destroy(alone));
    if (me.rank == 1)
        send_to_a_busy_rank_and_leave();
    else
        receive_from_the_rank_that_left();
}

/* Rank 1 stops in the middle of the call, and goes on when the others have reused their buffers. */
TEST(a_timeout_gives_the_buffers_back_for_good, .ranks = {3}, .hosts = {"001"}, .on = BOTH | TCP,
     .seeds = 2)
{
    size_t bytes = 16 * MIB;
    void *shared;
    OK(tutti_alloc(me.world, bytes, TUTTI_MEMORY_HOST, &shared));
    char *buffer = memset(me.seed ? shared : must_malloc(bytes), 1, bytes);
    OK(tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_INT8, TUTTI_MAX, NULL));
    tutti_request_t *request;
    meet();
    OK(tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_INT8, TUTTI_SUM,
                       TUTTI_CALL(.request = &request, .timeout = 1)));
    if (me.rank == 1)
        raise(SIGSTOP);
    FAILS(tutti_wait(request), TUTTI_ERR_TIMEOUT, "rank 1", "does not answer");
    memset(buffer, 7, bytes);
    if (me.rank != 1 && ++me.common->words[0] == 2)
        kill(me.common->pids[1], SIGCONT);
    meet();
    for (double until = clock_seconds() + 0.3; clock_seconds() < until;)
        tutti_progress(me.world);
    CHECK(buffer[0] == 7 && memcmp(buffer, buffer + 1, bytes - 1) == 0);
    OK(tutti_request_free(request));
    free(me.seed ? NULL : buffer);
}

static double cpu_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return seconds_of(used);
}

TEST(four_teams_wait_five_seconds_on_almost_no_processor, .ranks = {2}, .on = BOTH | TCP)
{
    tutti_team_t *teams[4];
    tutti_request_t *requests[4];
    for (int i = 0; i < 4; i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
    nap(me.rank ? 5 : 0);
    double before = cpu_seconds();
    for (int i = 0; i < 4; i++)
        OK(tutti_barrier(teams[i], TUTTI_CALL(.request = &requests[i])));
    for (int i = 0; i < 4; i++) {
        finish(requests[i]);
        OK(tutti_team_destroy(teams[i]));
    }
    AT_MOST(cpu_seconds() - before, 0.02 * 5);
}

/* ---- Aborts ---- */

TEST(an_abort_reaches_all_with_its_reason, .ranks = {4}, .hosts = {"0011"},
     .on = BOTH | TCP | THREADS, .quick = true)
{
    tutti_team_t *other;
    OK(tutti_team_split(me.world, 0, 0, &other, NULL));
    model_t *model = model_new(me.world, &(spec_t){SUM_OF(MIB)});
    meet();
    if (me.rank == 2) {
        nap(0.2);
        mark_moment();
        OK(tutti_team_abort(me.world, "the loss is \"NaN\""));
    }
    expect_failure(model_call(model, NULL, NULL, NULL), TUTTI_ERR_ABORTED, 1);
    SAYS(tutti_team_error(me.world), name_of(2), "the loss is \"NaN\"");
    model_free(model);
    destroy_promptly();
    me.world = other;
    OK(model_try(other, &(spec_t){SUM_OF(MIB)}));
}

static void note_status(tutti_status_t status, void *arg)
{
    *(tutti_status_t *)arg = status;
}

TEST(destroying_a_team_ends_its_calls_in_flight, .ranks = {2}, .on = BOTH, .quick = true)
{
    start_together();
    if (me.rank == 1) {
        expect_failure(await_failure(), TUTTI_ERR_ABORTED, 1);
        SAYS(tutti_team_error(me.world), "calls in progress");
        return;
    }
    tutti_request_t *request;
    tutti_status_t told = TUTTI_OK;
    OK(tutti_barrier(me.world, TUTTI_CALL(.request = &request)));
    OK(tutti_barrier(me.world, TUTTI_CALL(.on_done = note_status, .on_done_arg = &told)));
    destroy_promptly();
    FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "destroyed");
    OK(tutti_request_free(request));
    CHECK(told == TUTTI_ERR_ABORTED);
}
