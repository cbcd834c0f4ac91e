/* Observers, and the event log's promises. test/cli has the contents of dumps and traces. */
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>

#include "model.h"

typedef struct {
    char seen[1024];
    unsigned long long id;
} witness_t;

static void witness(const tutti_event_t *event, void *arg)
{
    witness_t *log = arg;
    CHECK(event->stage == TUTTI_POSTED ? event->id != log->id : event->id == log->id);
    log->id = event->id;
    text_append(log->seen, sizeof(log->seen), "%d %s #%llu %s %s %zu %d;", event->stage,
                event->collective, event->sequence, event->team_name, event->label,
                event->dst_bytes, event->status);
}

TEST(an_observer_sees_each_stage, .ranks = {2}, .on = SHM | UCX, .quick = true)
{
    witness_t log = {.id = -1};
    int values[2] = {0};
    OK(tutti_observe(me.world, witness, &log));
    OK(tutti_allgather(me.world, &values[me.rank], values, 1, TUTTI_INT32,
                       TUTTI_CALL(.label = "x")));
    OK(tutti_unobserve(me.world, witness, &log));
    OK(tutti_barrier(me.world, NULL));
    CHECK(
        strcmp(
            log.seen,
            "0 allgather #1 world x 8 1;1 allgather #1 world x 8 1;2 allgather #1 world x 8 0;") ==
        0);
    FAILS(tutti_unobserve(me.world, witness, &log), TUTTI_ERR_ARGUMENT, "no such observer");
}

static int occurrences(const char *within, const char *wanted)
{
    int count = 0;
    for (; (within = strstr(within, wanted)) != NULL; within++)
        count++;
    return count;
}

TEST(each_rank_logs_a_lost_peer_once_before_its_error_is_read, .ranks = {4}, .on = SHM | UCX,
     .joins_itself = true)
{
    char path[256];
    text_format(path, sizeof(path), "%s/events", me.folder);
    tutti_team_t *second;
    OK(join(text("EVENT_LOG=%s", path), &me.world));
    OK(tutti_team_split(me.world, 0, 0, &second, NULL));
    meet();
    if (me.rank == 3)
        die(SIGKILL);
    FAILS(tutti_barrier(second, NULL), TUTTI_ERR_PEER_LOST, "tutti diagnose");
    CHECK(occurrences(read_text(path), text("\"rank\": %d,", me.rank)) == 3);
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, name_of(3));
    OK(tutti_team_destroy(second));
    meet();
    const char *events = read_text(path);
    CHECK(occurrences(events, "\"event\": \"peer_lost\"") == 3);
    CHECK(occurrences(events, text("%.30s", strstr(events, "\"incident\""))) == 3);
}

TEST(a_full_disk_fails_no_call, .ranks = {2},
     .settings = "EVENT_LOG=/dev/full\nDUMP_DIR=/dev/full/dumps")
{
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    model_sum(team);
    meet();
    OK(tutti_team_abort(team, "test"));
    FAILS(tutti_barrier(team, NULL), TUTTI_ERR_ABORTED, "test");
    OK(tutti_team_destroy(team));
    model_sum(me.world);
    CHECK(occurrences(own_stderr(), "events are being lost") == 1);
    SAYS(own_stderr(), "cannot write the dump");
    FAILS(tutti_dump(me.world, "/dev/full/x"), TUTTI_ERR_SYSTEM, "/dev/full/x");
}

TEST(an_error_says_where_the_private_dump_is, .ranks = {1}, .quick = true)
{
    OK(tutti_team_abort(me.world, "test"));
    const char *said = strstr(tutti_team_error(me.world), me.folder);
    CHECK(said);
    SAYS(read_text(text("%.*s", (int)strcspn(said, ";"), said)), "\"reason\": \"abort\"");
    struct stat folder;
    CHECK(stat(text("%s/tutti-%u", me.folder, geteuid()), &folder) == 0 &&
          (folder.st_mode & 0777) == 0700);
}

TEST(a_dump_keeps_a_team_for_as_long_as_its_calls, .ranks = {1}, .settings = "RECORDER_SIZE=5",
     .quick = true)
{
    const char *path = text("%s/dump.json", me.folder);
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, TUTTI_CALL(.label = "brief")));
    OK(tutti_barrier(team, NULL));
    OK(tutti_team_destroy(team));
    for (int calls = 1; calls <= 5; calls++) {
        OK(tutti_barrier(me.world, NULL));
        OK(tutti_dump(me.world, path));
        CHECK(occurrences(read_text(path), "\"name\": \"brief\"") == (calls < 5));
    }
    CHECK(occurrences(read_text(path), "{\"id\"") == 5);
}

/* ---- The caller first, and the disk afterwards ---- */

static _Atomic double seconds_per_folder;
static _Atomic int dumps_begun;

/* It stands in for the C library's, so that a DUMP_DIR called "slow" is as slow as NFS can be. */
__attribute__((visibility("default"))) int mkdir(const char *path, mode_t mode)
{
    const char *name = strrchr(path, '/');
    if (name && strcmp(name, "/slow") == 0) {
        dumps_begun++;
        nap(seconds_per_folder);
    }
    return mkdirat(AT_FDCWD, path, mode);
}

static void join_with_slow_dumps(double seconds, const char *settings)
{
    seconds_per_folder = seconds;
    OK(join(text("DUMP_DIR=%s/slow\n%s", me.folder, settings), &me.world));
}

static const char *dump_named_in(const char *error)
{
    const char *path = strstr(error, me.folder);
    CHECK(path);
    return text("%.*s", (int)strcspn(path, ";"), path);
}

/* Returns the former standard error. */
static int clog_standard_error(void)
{
    int ends[2];
    CHECK(pipe2(ends, O_NONBLOCK) == 0);
    while (write(ends[1], me.common->blocks, 512) > 0)
        continue;
    int former = dup(STDERR_FILENO);
    CHECK(fcntl(ends[1], F_SETFL, 0) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    return former;
}

TEST(disks_that_hang_hold_up_no_error_and_no_exit, .ranks = {3}, .joins_itself = true,
     .seconds = 15)
{
    int former = clog_standard_error();
    join_with_slow_dumps(1000, "EVENT_LOG=stderr");
    meet();
    if (me.rank == 2)
        die(SIGKILL);
    tutti_status_t status = tutti_barrier(me.world, NULL);
    double heard = since_moment();
    tutti_team_t *rest;
    tutti_status_t shrunk = tutti_team_shrink(me.world, NULL, 0, &rest, NULL);
    CHECK(dup2(former, STDERR_FILENO) >= 0);
    CHECK(status == TUTTI_ERR_PEER_LOST && shrunk == TUTTI_OK);
    AT_MOST(heard, 1);
    /* More incidents than may wait for the disk. */
    for (int i = 0; i < 20; i++) {
        tutti_team_t *team;
        OK(tutti_team_split(rest, 0, 0, &team, NULL));
        meet();
        OK(tutti_team_abort(team, "test"));
        FAILS(tutti_barrier(team, NULL), TUTTI_ERR_ABORTED, "test");
        OK(tutti_team_destroy(team));
    }
    model_sum(rest);
    AT_MOST(since_moment(), 4);
    CHECK(dumps_begun == 1);
    if (me.rank == 0)
        exit_with_teams();
    OK(tutti_team_destroy(rest));
}

TEST(a_late_dump_shows_the_calls_as_they_were, .ranks = {1}, .joins_itself = true, .quick = true)
{
    tutti_team_t *team;
    join_with_slow_dumps(1, "");
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    OK(tutti_barrier(team, TUTTI_CALL(.label = "earlier")));
    OK(tutti_team_abort(team, "test"));
    OK(tutti_barrier(me.world, TUTTI_CALL(.label = "later")));
    const char *path = dump_named_in(tutti_team_error(team));
    CHECK(access(path, F_OK) != 0);
    OK(tutti_team_destroy(team));
    SAYS(read_text(path), "earlier");
    CHECK(!strstr(read_text(path), "later"));
}

TEST(a_rank_that_ends_on_its_error_leaves_a_dump, .ranks = {3}, .joins_itself = true)
{
    join_with_slow_dumps(me.rank == 1 ? 0.1 : 0.8, "");
    meet();
    if (me.rank == 0)
        OK(tutti_team_abort(me.world, "test"));
    CHECK(tutti_barrier(me.world, NULL) == TUTTI_ERR_ABORTED);
    text_format(me.common->blocks[me.rank], 512, "%s", dump_named_in(tutti_last_error()));
    if (me.rank == 1)
        _exit(0);
    if (me.rank == 2)
        exit_with_teams();
    for (int rank = 1; rank < me.size; rank++) {
        await_end_of(rank);
        SAYS(read_text(me.common->blocks[rank]), "\"reason\": \"abort\"");
    }
}

TEST(an_incident_has_one_dump_and_one_line_however_many_teams_it_fails, .ranks = {2},
     .joins_itself = true)
{
    tutti_team_t *teams[30];
    tutti_request_t *requests[COUNT_OF(teams)];
    join_with_slow_dumps(0, text("EVENT_LOG=%s/events", me.folder));
    for (size_t i = 0; i < COUNT_OF(teams); i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
    for (size_t i = 0; i < COUNT_OF(teams) && me.rank == 0; i++)
        OK(tutti_barrier(teams[i], TUTTI_CALL(.request = &requests[i])));
    meet();
    if (me.rank == 1)
        die(SIGKILL);
    for (size_t i = 0; i < COUNT_OF(teams); i++) {
        FAILS(tutti_wait(requests[i]), TUTTI_ERR_PEER_LOST, name_of(1));
        OK(tutti_request_free(requests[i]));
        OK(tutti_team_destroy(teams[i]));
    }
    leave_job();
    CHECK(dumps_begun == 1);
    CHECK(occurrences(read_text(text("%s/events", me.folder)), "\"peer_lost\"") == 1);
}

TEST(a_burst_of_incidents_among_many_teams_shares_its_dumps, .ranks = {1}, .joins_itself = true)
{
    tutti_team_t *teams[200];
    join_with_slow_dumps(0, "");
    for (size_t i = 0; i < COUNT_OF(teams); i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
    for (size_t i = 0; i < COUNT_OF(teams); i++) {
        OK(tutti_team_abort(teams[i], text("cause %zu.", i)));
        tutti_team_error(teams[i]);
    }
    char path[512];
    text_format(path, sizeof(path), "%s", dump_named_in(tutti_team_error(teams[0])));
    while (!strstr(read_text(path), "cause 199."))
        nap(0.05);
    AT_MOST(dumps_begun, 20);
    for (size_t i = 0; i < COUNT_OF(teams); i++)
        OK(tutti_team_destroy(teams[i]));
}

TEST(a_trace_that_cannot_be_written_holds_up_no_call, .ranks = {1}, .joins_itself = true,
     .seconds = 10)
{
    glob_t found;
    OK(join(text("TRACE_DIR=%s", me.folder), &me.world));
    CHECK(glob(text("%s/*.trace.json", me.folder), 0, NULL, &found) == 0);
    /* The trace's descriptor becomes a pipe that nobody reads. */
    int ends[2];
    CHECK(pipe(ends) == 0);
    int replaced = 0;
    for (int fd = 0; fd < 100; fd++) {
        char target[512] = "";
        if (readlink(text("/proc/self/fd/%d", fd), target, sizeof(target) - 1) > 0 &&
            strcmp(target, found.gl_pathv[0]) == 0)
            replaced += dup2(ends[1], fd) == fd;
    }
    globfree(&found);
    CHECK(replaced == 1);
    for (int call = 0; call < 5000; call++)
        OK(tutti_barrier(me.world, NULL));
    die(SIGKILL);
}
