/* What the header offers to a layer that runs Tutti under another interface. */
#include <pthread.h>
#include <stdio.h>

#include "harness.h"

#define JOIN(...)                                                                                 \
    OK(tutti_init(TUTTI_OPTIONS(.rank = me.rank, .size = me.size, .allgather = harness_allgather, \
                                __VA_ARGS__),                                                     \
                  &me.world))

static void expect_timeout(const char *words)
{
    if (me.rank == 0)
        FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_TIMEOUT, words);
    meet();
    leave_job();
}

TEST(a_settings_file_wins_over_the_programs_defaults, .ranks = {2}, .joins_itself = true)
{
    char file[512];
    text_format(file, sizeof(file), "CONFIG_FILE=%s/%d.conf", me.folder, me.rank);
    shell(text("echo TIMEOUT=1.25 >%s", strchr(file, '=') + 1));
    JOIN(.defaults = "TIMEOUT=1.5");
    expect_timeout("after 1.5 s");
    JOIN(.defaults = "TIMEOUT=1.5", .settings = file);
    expect_timeout("after 1.25 s");
}

/* With one rank, no departure is remembered either. */
TEST(teams_with_unique_labels_leave_nothing_behind, .ranks = {1}, .skip = needs_plain_build)
{
    enum { TEAMS = 20000 };
    long before = 0;
    for (int i = 0; i < 2 * TEAMS; i++) {
        tutti_team_t *team;
        before = i == TEAMS ? memory_allocated() : before;
        OK(tutti_team_create(me.world, &me.rank, 1, &team,
                             TUTTI_CALL(.flags = TUTTI_UNIQUE_LABEL, .label = text("%d", i))));
        OK(tutti_team_destroy(team));
    }
    AT_MOST(memory_allocated() - before, 100);
}

static void keep_line(const char *line, void *kept)
{
    text_format(kept, 512, "%s", line);
}

TEST(a_program_can_take_the_log, .ranks = {1}, .joins_itself = true, .quick = true)
{
    static char kept[512];
    JOIN(.settings = "TIMEUOT=1", .on_log = keep_line, .arg = kept);
    SAYS(kept, "[tutti] warning: TUTTI_TIMEUOT", "the nearest is TUTTI_TIMEOUT");
    CHECK(!strstr(own_stderr(), "TIMEUOT"));
}

static void count_idle_turn(void *caller)
{
    CHECK(pthread_equal(*(pthread_t *)caller, pthread_self()));
    tutti_progress(me.world); /* no lock is held */
    me.common->words[me.rank]++;
}

/* A rank that slept would take minutes for that many turns. */
TEST(a_blocked_caller_keeps_running_on_idle_and_the_progress_thread_never_does, .ranks = {2},
     .joins_itself = true, .quick = true)
{
    pthread_t caller = pthread_self();
    tutti_request_t *request;
    JOIN(.settings = "PROGRESS=thread", .on_idle = count_idle_turn, .arg = &caller);
    for (int blocks = 0; blocks < 2; blocks++) {
        uint64_t before = me.common->words[0];
        nap(me.rank * 0.05);
        for (int looks = 0; me.rank == 1 && looks < 1000; looks++, before = me.common->words[0])
            while (me.common->words[0] == before)
                nap(1e-4);
        OK(tutti_barrier(me.world, blocks ? NULL : TUTTI_CALL(.request = &request)));
        if (!blocks) {
            nap(0.01);
            finish(request);
        }
    }
    leave_job();
}

TEST(a_call_names_the_library_that_is_chosen_for_it, .ranks = {2}, .on = SHM | UCX)
{
    const char *library = NULL;
    OK(tutti_barrier(me.world, TUTTI_CALL(.library = &library)));
    CHECK(library && strcmp(library, me.layout == SHM ? "shm" : "ucx") == 0);
}

TEST(a_buffer_from_before_the_job_serves_its_calls, .ranks = {2}, .joins_itself = true,
     .quick = true)
{
    enum { COUNT = 100000 };
    int32_t *buffer;
    OK(tutti_alloc(NULL, COUNT * sizeof(*buffer), TUTTI_MEMORY_HOST, (void **)&buffer));
    for (int i = 0; i < COUNT; i++)
        buffer[i] = i + me.rank;
    OK(join(NULL, &me.world));
    OK(tutti_allreduce(me.world, buffer, buffer, COUNT, TUTTI_INT32, TUTTI_SUM, NULL));
    for (int i = 0; i < COUNT; i++)
        CHECK(buffer[i] == 2 * i + 1);
    OK(tutti_free(buffer));
}
