/* Non-blocking and persistent calls, callbacks, threads, and send and receive. */
#include <pthread.h>

#include "model.h"

static void count_ending(tutti_status_t status, void *counter)
{
    OK(status);
    ++*(_Atomic int *)counter;
}

TEST(every_collective_can_be_started_again_and_in_a_batch, .ranks = {1, 3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP | THREADS, .quick = true)
{
    model_t *models[TUTTI_SEND];
    tutti_request_t *requests[TUTTI_SEND];
    _Atomic int ended = 0;
    for (tutti_collective_t i = 0; i < TUTTI_SEND; i++) {
        models[i] = model_new(me.world, &(spec_t){i, TUTTI_INT64, TUTTI_MAX, 3000, me.size - 1,
                                                  .flags = TUTTI_PERSISTENT, .seed = i});
        OK(model_call(models[i], &requests[i], count_ending, &ended));
        OK(tutti_test(requests[i]));
    }
    for (int round = 1; round <= 3; round++) {
        OK(tutti_start(requests, TUTTI_SEND, NULL));
        for (int i = TUTTI_SEND - 1; i >= 0; i--) {
            OK(tutti_wait(requests[i]));
            model_check(models[i]);
            model_refill(models[i]);
        }
        CHECK(ended == round * TUTTI_SEND);
    }
    for (int i = 0; i < TUTTI_SEND; i++) {
        OK(tutti_request_free(requests[i]));
        model_free(models[i]);
    }
}

TEST(a_batch_starts_whole_or_not_at_all, .ranks = {2})
{
    tutti_request_t *requests[2];
    OK(tutti_barrier(me.world, TUTTI_CALL(.request = &requests[0], .flags = TUTTI_PERSISTENT)));
    requests[1] = requests[0];
    if (me.rank == 0)
        FAILS(tutti_start(requests, 2, NULL), TUTTI_ERR_ARGUMENT, "request 1", "listed twice");
    model_sum(me.world);
    OK(tutti_start(requests, 1, NULL));
    finish(requests[0]);
}

TEST(a_wait_with_a_limit_lets_the_call_go_on, .ranks = {2}, .on = SHM | UCX, .quick = true)
{
    double values[] = {me.rank, me.rank};
    tutti_request_t *request;
    if (me.rank == 1)
        meet();
    OK(tutti_allreduce(me.world, values, values, 2, TUTTI_FLOAT64, TUTTI_SUM,
                       TUTTI_CALL(.request = &request)));
    if (me.rank == 0) {
        double start = clock_seconds();
        CHECK(tutti_test(request) == TUTTI_IN_PROGRESS);
        CHECK(tutti_wait_for(request, 0.05) == TUTTI_IN_PROGRESS &&
              clock_seconds() - start >= 0.05);
        FAILS(tutti_request_free(request), TUTTI_ERR_ARGUMENT, "still in progress");
        meet();
    }
    finish(request);
    CHECK(values[0] == 1 && values[1] == 1);
}

typedef struct {
    tutti_team_t *team;
    int value, left;
} chain_t;

static void post_next(tutti_status_t status, void *arg)
{
    chain_t *chain = arg;
    OK(status);
    if (chain->left-- > 0)
        OK(tutti_allreduce(chain->team, &chain->value, &chain->value, 1, TUTTI_INT32, TUTTI_SUM,
                           TUTTI_CALL(.on_done = post_next, .on_done_arg = chain)));
}

TEST(a_callback_may_post_the_next_call, .ranks = {2}, .on = SHM | UCX | THREADS, .quick = true)
{
    chain_t chain = {me.world, 1, 20};
    post_next(TUTTI_OK, &chain);
    while (chain.left >= 0)
        tutti_progress(me.world);
    CHECK(chain.value == 1 << 20);
}

static void free_own_request(tutti_status_t status, void *arg)
{
    OK(status);
    OK(tutti_request_free(*(tutti_request_t **)arg));
    *(tutti_request_t **)arg = NULL;
}

TEST(a_callback_may_free_its_request, .ranks = {2}, .quick = true)
{
    tutti_request_t *request;
    OK(tutti_barrier(me.world, TUTTI_CALL(.request = &request, .on_done = free_own_request,
                                          .on_done_arg = &request)));
    OK(tutti_wait(request));
    CHECK(!request);
}

static void leave_calls_to_the_thread(void)
{
    for (size_t count = 1; count < 2 * MIB; count *= 100) {
        model_t *model =
            model_new(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = count});
        _Atomic int ended = 0;
        OK(model_call(model, NULL, count_ending, &ended));
        while (!ended)
            nap(1e-3);
        model_check(model);
        model_free(model);
    }
}

TEST(the_progress_thread_completes_calls_while_the_caller_computes, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP | THREADS, .settings = "PROGRESS=thread", .quick = true)
{
    leave_calls_to_the_thread();
}

TEST(a_thread_on_standby_does_so_too, .ranks = {3}, .on = SHM | TCP | THREADS,
     .settings = "PROGRESS=standby", .quick = true)
{
    leave_calls_to_the_thread();
}

typedef struct {
    rank_t rank;
    tutti_team_t *team;
    pthread_t thread;
} worker_t;

static void *make_random_calls(void *arg)
{
    const worker_t *worker = arg;
    me = worker->rank;
    for (uint64_t i = 0; i < 60; i++) {
        spec_t spec = model_random(hash_mix((uint64_t)me.seed, i), me.size, 200 * KIB);
        OK(model_try(worker->team, &spec));
    }
    return NULL;
}

TEST(threads_call_on_their_own_teams_at_once, .ranks = {3}, .on = SHM | UCX | THREADS,
     .quick = true)
{
    worker_t workers[3];
    for (int i = 0; i < 3; i++) {
        workers[i].rank = me;
        workers[i].rank.seed = i;
        OK(tutti_team_split(me.world, 0, (me.rank + i) % me.size, &workers[i].team, NULL));
        CHECK(pthread_create(&workers[i].thread, NULL, make_random_calls, &workers[i]) == 0);
    }
    for (int i = 0; i < 3; i++) {
        pthread_join(workers[i].thread, NULL);
        OK(tutti_team_destroy(workers[i].team));
    }
}

/* ---- Send and receive ---- */

static void fill(unsigned char *buffer, size_t bytes, int salt)
{
    for (size_t i = 0; i < bytes; i++)
        buffer[i] = (unsigned char)(i % 251 + (size_t)salt);
}

static void pass_along(size_t bytes, int distance, bool shared)
{
    unsigned char *got = must_malloc(bytes + 1);
    unsigned char *expected = must_malloc(bytes + 1);
    void *given = NULL;
    if (shared)
        OK(tutti_alloc(me.world, bytes, TUTTI_MEMORY_HOST, &given));
    else
        given = must_malloc(bytes);
    int from = (me.rank + me.size - distance) % me.size;
    fill(given, bytes, me.rank);
    fill(expected, bytes, from);
    tutti_request_t *send;
    OK(tutti_send(me.world, given, bytes, TUTTI_UINT8, (me.rank + distance) % me.size, 7,
                  TUTTI_CALL(.request = &send)));
    OK(tutti_recv(me.world, got, bytes, TUTTI_UINT8, from, 7, NULL));
    finish(send);
    CHECK(memcmp(got, expected, bytes + 1) == 0);
    if (shared)
        OK(tutti_free(given));
    else
        free(given);
    free(got);
    free(expected);
}

TEST(messages_of_any_size_reach_others_and_oneself, .ranks = {1, 3},
     .on = SHM | UCX | TCP | THREADS, .quick = true)
{
    for (size_t bytes = 0; bytes < 12 * MIB; bytes = bytes * 4 + 3)
        for (int distance = 0; distance < me.size; distance++) {
            pass_along(bytes, distance, false);
            pass_along(bytes, distance, true);
        }
}

TEST(messages_match_by_tag_and_keep_their_order, .ranks = {2}, .on = SHM | UCX | TCP, .quick = true)
{
    enum { MESSAGES = 300, LONG = 70000 };
    const int tags[] = {(1 << 24) - 1, 5, INT32_MAX}; /* two differ only in high bits */
    int *values = must_malloc((MESSAGES + LONG) * sizeof(int));
    tutti_request_t *sends[MESSAGES];
    for (int i = 0; me.rank == 0 && i < MESSAGES; i++) {
        values[i] = i;
        OK(tutti_send(me.world, &values[i], i % 7 ? 1 : LONG, TUTTI_INT32, 1, tags[i % 3],
                      TUTTI_CALL(.request = &sends[i])));
    }
    for (int i = 0; me.rank == 0 && i < MESSAGES; i++)
        finish(sends[i]);
    for (int tag = 2; me.rank == 1 && tag >= 0; tag--)
        for (int i = tag; i < MESSAGES; i += 3) {
            OK(tutti_recv(me.world, values, i % 7 ? 1 : LONG, TUTTI_INT32, 0, tags[tag], NULL));
            CHECK(values[0] == i);
        }
    free(values);
}

TEST(a_receive_from_any_rank_says_who_sent, .ranks = {4}, .hosts = {"0011"}, .on = SHM | UCX | TCP,
     .quick = true)
{
    tutti_team_t *reversed;
    OK(tutti_team_split(me.world, 0, -me.rank, &reversed, NULL));
    int own = tutti_rank(reversed);
    unsigned heard = 0;
    if (own > 0)
        OK(tutti_send(reversed, &own, 1, TUTTI_INT32, 0, 1, NULL));
    for (int i = 1; own == 0 && i < me.size; i++) {
        int value;
        int source;
        OK(tutti_recv(reversed, &value, 1, TUTTI_INT32, TUTTI_ANY_RANK, 1,
                      TUTTI_CALL(.source = &source)));
        CHECK(value == source);
        heard |= 1U << source;
    }
    CHECK(own > 0 || heard == 14);
    OK(tutti_team_destroy(reversed));
}

TEST(a_persistent_send_carries_the_new_contents, .ranks = {2}, .on = SHM | UCX)
{
    int value = 0;
    tutti_request_t *request;
    const tutti_call_t *how = TUTTI_CALL(.request = &request, .flags = TUTTI_PERSISTENT);
    OK(me.rank ? tutti_recv(me.world, &value, 1, TUTTI_INT32, TUTTI_ANY_RANK, 0, how)
               : tutti_send(me.world, &value, 1, TUTTI_INT32, 1, 0, how));
    for (int round = 0; round < 100; round++) {
        value = me.rank ? -1 : round;
        OK(tutti_start(&request, 1, NULL));
        OK(tutti_wait(request));
        CHECK(value == round);
    }
    OK(tutti_request_free(request));
}

static void note_end(tutti_status_t status, void *ends)
{
    *(int *)ends += status == TUTTI_OK ? 1 : 100;
}

TEST(a_patient_call_blocks_until_its_time_is_up, .ranks = {2}, .on = SHM | UCX | THREADS,
     .quick = true)
{
    int ends = 0;
    int value = 1;
    OK(tutti_allreduce(me.world, &value, &value, 1, TUTTI_INT32, TUTTI_SUM,
                       TUTTI_CALL(.on_done = note_end, .on_done_arg = &ends, .patience = 50)));
    if (me.rank == 1)
        meet();
    tutti_status_t status = tutti_allreduce(
        me.world, &value, &value, 1, TUTTI_INT32, TUTTI_SUM,
        TUTTI_CALL(.on_done = note_end, .on_done_arg = &ends, .patience = me.rank ? 50 : 0.01));
    CHECK(status == (me.rank ? TUTTI_OK : TUTTI_IN_PROGRESS));
    if (me.rank == 0)
        meet();
    OK(tutti_barrier(me.world, NULL));
    CHECK(value == 4 && ends == !me.rank);
    FAILS(tutti_barrier(me.world, TUTTI_CALL(.patience = 1)), TUTTI_ERR_ARGUMENT, ".on_done");
}

static void give_up_the_third_time(void *calls)
{
    if (++*(int *)calls == 3)
        OK(tutti_team_abort(me.world, "enough"));
}

TEST(a_waiting_call_calls_back_and_can_be_ended_from_there, .ranks = {2}, .on = SHM | UCX | THREADS,
     .quick = true)
{
    int calls = 0;
    if (me.rank == 0) {
        FAILS(tutti_barrier(me.world, TUTTI_CALL(.on_wait = give_up_the_third_time,
                                                 .on_wait_arg = &calls, .stack = "a.py:7: main")),
              TUTTI_ERR_ABORTED, "enough");
        OK(tutti_dump(me.world, text("%s/dump", me.folder)));
        SAYS(read_text(text("%s/dump", me.folder)), "\"stack\": \"a.py:7: main\"");
        CHECK(calls == 3);
    }
    meet();
}
