/* Observers, and the event log's promises. test/cli has the contents of dumps and traces. */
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

TEST(each_rank_logs_a_lost_peer_once_before_its_call_returns, .ranks = {4}, .on = SHM | UCX,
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
