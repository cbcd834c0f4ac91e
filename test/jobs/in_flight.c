/* Many calls at once: which overtake, which wait, and what they keep alive. */
#include "model.h"

static tutti_request_t *post_sum(const uint32_t *src, uint32_t *dst, size_t count)
{
    tutti_request_t *request;
    OK(tutti_allreduce(me.world, src, dst, count, TUTTI_UINT32, TUTTI_SUM,
                       TUTTI_CALL(.request = &request)));
    return request;
}

static uint32_t *counting(size_t count)
{
    uint32_t *values = must_malloc(count * sizeof(*values));
    for (size_t i = 0; i < count; i++)
        values[i] = (uint32_t)i;
    return values;
}

static void check_counting(const uint32_t *values, size_t count, uint32_t step)
{
    for (size_t i = 0; i < count; i++)
        CHECK(values[i] == (uint32_t)i * step);
}

/* ---- Order ---- */

TEST(eight_bytes_overtake_half_a_gibibyte, .ranks = {2}, .hosts = {"001"}, .on = SHM | UCX | TCP,
     .seconds = 120)
{
    const size_t count = 512 * MIB / sizeof(uint32_t);
    uint32_t *large = counting(count);
    uint32_t small[] = {0, 1};
    model_sum(me.world);
    tutti_request_t *first = post_sum(large, large, count);
    finish(post_sum(small, small, 2));
    CHECK(tutti_test(first) == TUTTI_IN_PROGRESS);
    finish(first);
    check_counting(small, 2, (uint32_t)me.size);
    check_counting(large, count, (uint32_t)me.size);
    free(large);
}

TEST(chained_calls_see_each_others_results, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP | THREADS, .quick = true)
{
    enum { LONG = 300000, SHORT = 50, LINKS = 40 };
    uint32_t *buffers[] = {counting(LONG), counting(LONG), counting(LONG)};
    tutti_request_t *requests[LINKS];
    uint32_t step = 1;
    /* Each reads what the last one wrote, and writes what the one before that read. */
    for (int i = 0; i < LINKS; i++, step *= (uint32_t)me.size)
        requests[i] = post_sum(buffers[i % 3], buffers[(i + 1) % 3], i % 5 ? SHORT : LONG);
    for (int i = LINKS - 1; i >= 0; i--)
        finish(requests[i]);
    check_counting(buffers[LINKS % 3], SHORT, step);
    for (int i = 0; i < 3; i++)
        free(buffers[i]);
}

TEST(a_call_that_only_one_rank_holds_back_is_right, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP, .quick = true)
{
    enum { LONG = 1 << 20, SHORT = 50 };
    for (int holder = 0; holder < me.size; holder++) {
        uint32_t *input = counting(LONG);
        uint32_t *output = counting(LONG);
        uint32_t *small = counting(SHORT);
        uint32_t *place = me.rank == holder ? input + LONG - SHORT : small;
        tutti_request_t *first = post_sum(input, output, LONG);
        finish(post_sum(small, place, SHORT));
        finish(first);
        check_counting(output, LONG, (uint32_t)me.size);
        check_counting(place, SHORT, (uint32_t)me.size);
        free(input);
        free(output);
        free(small);
    }
}

TEST(after_a_barrier_all_earlier_calls_have_ended, .ranks = {3}, .hosts = {"0011"},
     .on = SHM | UCX | TCP, .quick = true)
{
    enum { LONG = 1 << 21 };
    uint32_t *values = counting(LONG);
    tutti_request_t *request = post_sum(values, values, LONG);
    OK(tutti_barrier(me.world, NULL));
    OK(tutti_request_free(request));
    check_counting(values, LONG, (uint32_t)me.size);
    free(values);
}

TEST(a_long_message_from_a_shared_buffer_lets_other_teams_go_on, .ranks = {2})
{
    const size_t bytes = 256 * MIB;
    tutti_team_t *other;
    tutti_request_t *message;
    void *buffer;
    OK(tutti_team_split(me.world, 0, 0, &other, NULL));
    OK(tutti_alloc(me.world, bytes, TUTTI_MEMORY_HOST, &buffer));
    /* The receiver copies, and comes to a barrier that needs nothing more of the sender. */
    tutti_request_t *barrier;
    if (me.rank == 0) {
        OK(tutti_send(me.world, buffer, bytes, TUTTI_UINT8, 1, 0, TUTTI_CALL(.request = &message)));
    } else {
        meet();
        OK(tutti_recv(me.world, buffer, bytes, TUTTI_UINT8, 0, 0, TUTTI_CALL(.request = &message)));
        CHECK(tutti_test(message) == TUTTI_IN_PROGRESS);
    }
    OK(tutti_barrier(other, TUTTI_CALL(.request = &barrier)));
    if (me.rank == 0)
        meet();
    finish(barrier);
    CHECK(me.rank == 0 || tutti_test(message) == TUTTI_IN_PROGRESS);
    finish(message);
    OK(tutti_free(buffer));
    OK(tutti_team_destroy(other));
}

/* ---- Callbacks ---- */

typedef struct {
    int depth, answered, query;
} server_t;

static void answer(tutti_status_t status, void *arg)
{
    server_t *server = arg;
    OK(status);
    CHECK(++server->depth == 1);
    OK(tutti_send(me.world, &server->answered, 1, TUTTI_INT32, 1, 1, NULL));
    tutti_progress(me.world);
    server->answered++;
    server->depth--;
}

TEST(callbacks_that_make_blocking_calls_do_not_nest, .ranks = {2}, .on = SHM | UCX | THREADS,
     .quick = true)
{
    enum { QUERIES = 10000 };
    server_t server = {0};
    for (int i = 0; i < QUERIES; i++)
        OK(me.rank ? tutti_send(me.world, NULL, 0, TUTTI_INT32, 0, 0, NULL)
                   : tutti_recv(me.world, NULL, 0, TUTTI_INT32, 1, 0,
                                TUTTI_CALL(.on_done = answer, .on_done_arg = &server)));
    while (me.rank == 0 && server.answered < QUERIES)
        tutti_progress(me.world);
    for (int i = 0; me.rank == 1 && i < QUERIES; i++) {
        OK(tutti_recv(me.world, &server.query, 1, TUTTI_INT32, 0, 1, NULL));
        CHECK(server.query == i);
    }
}

static void note(tutti_status_t status, void *flag)
{
    OK(status);
    *(bool *)flag = true;
}

static void wait_inside(tutti_status_t status, void *flag)
{
    bool awaited = false;
    bool polled_for = false;
    tutti_request_t *request;
    OK(tutti_barrier(me.world,
                     TUTTI_CALL(.request = &request, .on_done = note, .on_done_arg = &awaited)));
    finish(request);
    CHECK(awaited);
    OK(tutti_barrier(me.world, TUTTI_CALL(.on_done = note, .on_done_arg = &polled_for)));
    while (!polled_for)
        tutti_progress(me.world);
    note(status, flag);
}

TEST(a_callback_may_wait_for_another, .ranks = {2}, .quick = true)
{
    bool done = false;
    OK(tutti_barrier(me.world, TUTTI_CALL(.on_done = wait_inside, .on_done_arg = &done)));
    while (!done)
        tutti_progress(me.world);
}

enum { CHAIN_LINKS = 100000 };

typedef struct {
    int links, depth, deepest;
    bool waits;
    tutti_request_t *untested;
} chain_t;

static void extend(tutti_status_t status, void *arg)
{
    chain_t *chain = arg;
    OK(status);
    if (++chain->depth > chain->deepest)
        chain->deepest = chain->depth;
    OK(tutti_request_free(chain->untested));
    chain->untested = NULL;
    tutti_request_t *request;
    if (++chain->links < CHAIN_LINKS) {
        OK(tutti_barrier(me.world,
                         TUTTI_CALL(.request = &request, .on_done = extend, .on_done_arg = chain)));
        if (chain->waits)
            finish(request);
        else
            CHECK(tutti_test(chain->untested = request) == TUTTI_IN_PROGRESS);
    }
    chain->depth--;
}

TEST(a_chain_of_callbacks_that_test_or_wait_stays_shallow, .ranks = {1}, .seeds = 2, .quick = true)
{
    chain_t chain = {.waits = me.seed};
    OK(tutti_barrier(me.world, TUTTI_CALL(.on_done = extend, .on_done_arg = &chain)));
    tutti_progress(me.world);
    AT_MOST(chain.links, 100);
    while (chain.links < CHAIN_LINKS)
        tutti_progress(me.world);
    CHECK(chain.deepest == (chain.waits ? 32 : 1));
}

static void receive_greeting(tutti_status_t status, void *flag)
{
    OK(tutti_recv(me.world, NULL, 0, TUTTI_UINT8, 0, 0, NULL));
    note(status, flag);
}

static void send_greeting(tutti_status_t status, void *arg)
{
    (void)arg;
    OK(status);
    OK(tutti_send(me.world, NULL, 0, TUTTI_UINT8, 0, 0, NULL));
}

static void post_greeters(tutti_status_t status, void *flag)
{
    OK(status);
    OK(tutti_barrier(me.world, TUTTI_CALL(.on_done = receive_greeting, .on_done_arg = flag)));
    OK(tutti_barrier(me.world, TUTTI_CALL(.on_done = send_greeting)));
}

TEST(a_callback_that_blocks_on_what_a_later_one_does_is_freed, .ranks = {1})
{
    bool done = false;
    OK(tutti_barrier(me.world, TUTTI_CALL(.on_done = post_greeters, .on_done_arg = &done)));
    while (!done)
        tutti_progress(me.world);
}

typedef struct {
    tutti_team_t *team;
    tutti_request_t *requests[2];
    int ended;
    bool done;
} teardown_t;

static void count_end(tutti_status_t status, void *count)
{
    (void)status;
    ++*(int *)count;
}

static void tear_down(tutti_status_t status, void *arg)
{
    teardown_t *teardown = arg;
    bool other_team_called_back = false;
    /* The barrier ends at once, and the receive never. */
    OK(tutti_barrier(teardown->team, TUTTI_CALL(.request = teardown->requests, .on_done = count_end,
                                                .on_done_arg = &teardown->ended)));
    OK(tutti_recv(teardown->team, NULL, 0, TUTTI_INT32, 0, 0,
                  TUTTI_CALL(.request = teardown->requests + 1, .on_done = count_end,
                             .on_done_arg = &teardown->ended)));
    tutti_request_t *other;
    OK(tutti_barrier(me.world, TUTTI_CALL(.request = &other, .on_done = note,
                                          .on_done_arg = &other_team_called_back)));
    OK(tutti_team_destroy(teardown->team));
    CHECK(teardown->ended == 2 && !other_team_called_back);
    OK(tutti_request_free(teardown->requests[0]));
    OK(tutti_request_free(teardown->requests[1]));
    finish(other);
    note(status, &teardown->done);
}

TEST(a_destroy_inside_a_callback_runs_the_callbacks_of_that_team, .ranks = {1}, .quick = true)
{
    teardown_t teardown = {0};
    OK(tutti_team_split(me.world, 0, 0, &teardown.team, NULL));
    OK(tutti_barrier(teardown.team, TUTTI_CALL(.on_done = tear_down, .on_done_arg = &teardown)));
    while (!teardown.done)
        tutti_progress(me.world);
}

/* ---- What is freed too early ---- */

/* Rank 0 gives up after each number of steps in turn. */
TEST(nobody_waits_for_a_rank_that_gave_up_making_a_team, .ranks = {2}, .on = SHM | UCX,
     .quick = true)
{
    for (int round = 0; round < 12; round++) {
        tutti_team_t *parent;
        tutti_team_t *team;
        tutti_request_t *request;
        const tutti_call_t *how = TUTTI_CALL(.request = &request, .timeout = 10);
        OK(tutti_team_split(me.world, 0, 0, &parent, NULL));
        if (me.rank == 1)
            meet();
        OK(round % 2 ? tutti_team_split(parent, 0, 0, &team, how)
                     : tutti_team_create(parent, (int[]){0, 1}, 2, &team, how));
        if (me.rank == 0)
            meet();
        for (int step = 0; step < round / 2; step++) {
            meet();
            tutti_test(request);
        }
        meet();
        if (me.rank == 0)
            OK(tutti_team_destroy(parent));
        meet();
        tutti_status_t status = tutti_wait(request);
        if (status != TUTTI_OK)
            FAILS(status, TUTTI_ERR_ABORTED, "rank 0");
        OK(tutti_request_free(request));
        meet();
        OK(tutti_team_destroy(team));
        if (me.rank == 1)
            OK(tutti_team_destroy(parent));
    }
}

TEST(a_shared_buffer_that_is_freed_in_flight_lasts_until_the_call_ends, .ranks = {2}, .quick = true)
{
    enum { COUNT = 4 << 20 };
    const size_t bytes = COUNT * sizeof(uint32_t);
    uint32_t *values = counting(COUNT);
    if (me.rank == 1) {
        memset(values, 0xff, bytes);
        meet();
        OK(tutti_broadcast(me.world, values, COUNT, TUTTI_UINT32, 0, NULL));
        check_counting(values, COUNT, 1);
    } else {
        void *shared;
        tutti_request_t *request;
        OK(tutti_alloc(me.world, bytes, TUTTI_MEMORY_HOST, &shared));
        memcpy(shared, values, bytes);
        OK(tutti_broadcast(me.world, shared, COUNT, TUTTI_UINT32, 0,
                           TUTTI_CALL(.request = &request)));
        OK(tutti_free(shared));
        FAILS(tutti_free(shared), TUTTI_ERR_ARGUMENT, "tutti_free");
        long held = shared_memory_in_use();
        meet();
        finish(request);
        AT_MOST(shared_memory_in_use(), held - (long)(bytes / KIB / 2));
    }
    free(values);
}

/* The sanitizers would rightly report these. */
static const char *unless_sanitized(void)
{
    return SANITIZED ? "it passes pointers to freed memory" : NULL;
}

TEST(a_freed_request_or_a_destroyed_team_is_refused, .ranks = {2}, .skip = unless_sanitized)
{
    tutti_team_t *team;
    tutti_request_t *request;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    OK(tutti_barrier(team, TUTTI_CALL(.request = &request)));
    finish(request);
    FAILS(tutti_request_free(request), TUTTI_ERR_ARGUMENT, "has been freed");
    FAILS(tutti_wait(request), TUTTI_ERR_ARGUMENT, "has been freed");
    FAILS(tutti_start(&request, 1, NULL), TUTTI_ERR_ARGUMENT, "has been freed");
    OK(tutti_team_destroy(team));
    FAILS(tutti_barrier(team, NULL), TUTTI_ERR_ABORTED, "destroyed");
    FAILS(tutti_team_destroy(team), TUTTI_ERR_ARGUMENT, "destroyed");
    CHECK(tutti_rank(team) == -1);
    model_sum(me.world);
}
