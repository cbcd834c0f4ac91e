/* A program's stack writer: what timeouts and dumps make of its text, and of its faults. */
#include "model.h"

#define TIMEOUT 0.2

typedef struct {
    char text[600];
    double seconds; /* that a run takes */
    _Atomic int begun, ended;
    _Atomic bool hangs;
} writer_state_t;

static void write_stack(char *stack, size_t capacity, void *arg)
{
    writer_state_t *state = arg;
    state->begun++;
    usleep((useconds_t)(state->seconds * 1e6));
    while (state->hangs)
        usleep(1000);
    text_format(stack, capacity, "%s", state->text);
    state->ended++;
}

/* It outlives the test, as a run that hangs may. */
static writer_state_t *set_writer(const char *lines)
{
    static writer_state_t states[MAX_TEST_RANKS];
    writer_state_t *state = &states[me.rank];
    text_format(state->text, sizeof(state->text), "%s", lines);
    OK(tutti_set_stack_writer(me.world, write_stack, state));
    return state;
}

/* Rank 0 gives up on a barrier. Returns how long that took, once this rank has heard of it. */
static double time_out(tutti_team_t *team, bool calls)
{
    meet();
    double start = clock_seconds();
    if (calls)
        FAILS(tutti_barrier(team, TUTTI_CALL(.timeout = me.rank == 0 ? TIMEOUT : 50)),
              TUTTI_ERR_TIMEOUT, "timed out");
    while (tutti_team_status(team) == TUTTI_OK)
        nap(5e-3);
    return clock_seconds() - start;
}

static const char *own_dump(void)
{
    const char *path = text("%s/dump%d", me.folder, me.rank);
    OK(tutti_dump(me.world, path));
    return read_text(path);
}

TEST(a_timeout_shows_the_main_thread_of_the_first_missing_rank, .ranks = {4}, .hosts = {"0011"},
     .on = SHM | TCP | THREADS, .quick = true)
{
    set_writer(text("rank%d.py:7: load\nmain.py:9: main\n\nthread 5:\nother.py:1: run\n", me.rank));
    time_out(me.world, me.rank < 2);
    const char *error = tutti_team_error(me.world);
    SAYS(error, "Rank 2 is outside Tutti, now at rank2.py:7: load, from main.py:9: main. ");
    CHECK(!strstr(error, "other.py") && !strstr(error, "rank3.py"));
    SAYS(own_dump(), text("\"present_stack\": \"rank%d.py:7: load", me.rank), "other.py:1: run");
    meet();
}

TEST(a_timeout_shows_the_rank_that_holds_up_the_missing_one, .ranks = {3})
{
    tutti_team_t *pair;
    OK(tutti_team_split(me.world, me.rank < 2 ? 0 : -1, 0, &pair, NULL));
    set_writer(text("rank%d.py:1: main\n", me.rank));
    tutti_request_t *request = NULL;
    if (me.rank == 1)
        OK(tutti_recv(me.world, NULL, 0, TUTTI_INT8, 2, 0, TUTTI_CALL(.request = &request)));
    if (pair) {
        time_out(pair, me.rank == 0);
        SAYS(tutti_team_error(pair), "waiting for rank 1;",
             "Rank 2 is outside Tutti, now at rank2");
    } else {
        meet();
    }
    meet();
    if (me.rank == 2)
        OK(tutti_send(me.world, NULL, 0, TUTTI_INT8, 1, 0, NULL));
    if (request)
        finish(request);
    OK(tutti_team_destroy(pair));
}

TEST(each_timeout_shows_the_stack_of_its_own_moment, .ranks = {2})
{
    for (int line = 1; line <= 2; line++) {
        tutti_team_t *team;
        OK(tutti_team_split(me.world, 0, 0, &team, NULL));
        OK(tutti_set_stack_writer(me.world, NULL, NULL));
        set_writer(text("train.py:%d: main\n", line));
        time_out(team, me.rank == 0);
        SAYS(tutti_team_error(team), text("now at train.py:%d: main", line));
        meet();
        OK(tutti_team_destroy(team));
    }
}

TEST(a_rank_without_a_writer_is_passed_over, .ranks = {3})
{
    writer_state_t *state = set_writer(text("rank%d.py:1: main\n", me.rank));
    if (me.rank == 1)
        OK(tutti_set_stack_writer(me.world, NULL, NULL));
    model_sum(me.world);
    CHECK(state->begun == 0);
    time_out(me.world, me.rank == 0);
    SAYS(tutti_team_error(me.world), "now at rank2.py");
    CHECK(me.rank != 1 || (!strstr(own_dump(), "present_stack") && state->begun == 0));
    meet();
}

TEST(a_writer_that_hangs_costs_only_its_text, .ranks = {2}, .on = SHM | THREADS, .quick = true)
{
    writer_state_t *state = set_writer("never.py:1: seen\n");
    state->hangs = true;
    AT_MOST(time_out(me.world, me.rank == 0), TIMEOUT + 2);
    SAYS(tutti_team_error(me.world), "waiting for rank 1;", "has called no collective");
    CHECK(!strstr(tutti_team_error(me.world), "now at"));
    meet();
    double start = clock_seconds();
    for (int i = 0; i < 10; i++)
        CHECK(!strstr(own_dump(), "present_stack"));
    leave_job();
    AT_MOST(clock_seconds() - start, 3);
    CHECK(state->begun == 1);
    for (state->hangs = false; state->ended == 0;)
        nap(1e-3);
}

TEST(removing_waits_for_a_writer_that_is_running, .ranks = {1}, .quick = true)
{
    writer_state_t *state = set_writer("slow.py:1: main\n");
    state->seconds = 0.05;
    OK(tutti_team_abort(me.world, "to begin a dump"));
    OK(tutti_set_stack_writer(me.world, NULL, NULL));
    CHECK(state->ended == 1);
}

static void write_rubbish(char *stack, size_t capacity, void *arg)
{
    static const char start[] = "\x1b[2J\xff\xc2\x9b\xc3\xa9\"";
    (void)arg;
    memset(stack, 'x', capacity);
    memcpy(stack, start, sizeof(start) - 1);
}

TEST(a_stack_stays_text_and_is_cut_to_fit, .ranks = {2}, .quick = true)
{
    OK(tutti_set_stack_writer(me.world, write_rubbish, NULL));
    time_out(me.world, me.rank == 0);
    SAYS(tutti_team_error(me.world),
         "now at ?[2J??"
         "?\xc3\xa9\"xxx",
         "xxx.... This rank's last calls");
    SAYS(own_dump(),
         "\"present_stack\": \"?[2J??"
         "?\xc3\xa9\\\"xxx",
         "xxx\",\n\"pg_config\"");
    meet();
}
