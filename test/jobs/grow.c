/* Newcomers. The first ranks of each run found a job, and the others join it with their tickets. */
#include <arpa/inet.h>
#include <glob.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "tickets.h"

#define EVERYWHERE (SHM | UCX | TCP | THREADS | NETWORK)
#define GROW_TEST(title, ...) TEST(title, .joins_itself = true, __VA_ARGS__)

/* Returns whether this rank is a founder. Each has made a ticket. */
static bool found(int founders, const char *settings)
{
    if (me.rank == 0)
        OK(tutti_ticket_create(NULL, ticket_of(0)));
    meet();
    if (me.rank < founders) {
        OK(join_with(ticket_of(0), founders, settings, &me.world));
        OK(tutti_ticket_create(me.world, ticket_of(me.rank)));
    }
    meet();
    return me.rank < founders;
}

static tutti_status_t apply_to(int sponsor, const char *settings)
{
    return join_with(ticket_of(sponsor), 0, text("LOG_LEVEL=info\n%s", settings), &me.world);
}

static void await_queued(int rank, int count)
{
    for (int found = 0; found < count; nap(2e-3)) {
        const char *at = read_text(text("/proc/%d/fd/2", me.common->pids[rank]));
        for (found = 0; (at = strstr(at, "waiting in the queue")) != NULL; at++)
            found++;
    }
}

static void grow(int least, int most)
{
    tutti_team_t *grown;
    OK(tutti_team_grow(me.world, least, most, &grown, NULL));
    CHECK(grown && tutti_rank(grown) == tutti_rank(me.world));
    for (int rank = 0; rank < tutti_size(me.world); rank++)
        CHECK(tutti_world_rank(grown, rank) == tutti_world_rank(me.world, rank));
    go_on_with(grown);
}

static void shrink(void)
{
    tutti_team_t *smaller;
    OK(tutti_team_shrink(me.world, NULL, 0, &smaller, TUTTI_CALL(.timeout = 10)));
    go_on_with(smaller);
}

static void expect_nobody(int least, double timeout)
{
    tutti_team_t *grown = me.world;
    OK(tutti_team_grow(me.world, least, 9, &grown, TUTTI_CALL(.timeout = timeout)));
    CHECK(!grown);
}

static void work(int size)
{
    CHECK(tutti_size(me.world) == size);
    model_sum(me.world);
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, .type = TUTTI_INT32, .op = TUTTI_SUM,
                                     .count = 100 * KIB}));
}

/* ---- Admission ---- */

GROW_TEST(rank_0_is_replaced, .ranks = {4}, .hosts = {"0110"}, .on = EVERYWHERE, .quick = true)
{
    bool is_founder = found(3, "");
    if (me.rank == 0 && me.layout != THREADS)
        die(SIGKILL);
    if (me.rank == 0)
        return;
    if (is_founder) {
        FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, "rank 0");
        shrink();
        grow(1, 1);
    } else {
        OK(apply_to(2, "RANK=0\nSIZE=2\nROOT=127.0.0.1:1"));
    }
    CHECK(tutti_rank(me.world) == me.rank - 1 && tutti_world_rank(me.world, 2) == 3);
    work(3);
    tutti_team_t *pair;
    OK(tutti_team_split(me.world, me.rank > 1, 0, &pair, NULL));
    model_sum(pair);
    OK(tutti_team_destroy(pair));
}

GROW_TEST(least_and_most_hold_and_a_timeout_leaves_newcomers_queued, .ranks = {5},
          .on = SHM | THREADS, .quick = true)
{
    if (found(2, "")) {
        expect_nobody(0, 0);
        meet();
        for (int rank = 2; rank < me.size; rank++)
            await_queued(rank, me.layout == THREADS ? 3 : 1);
        expect_nobody(4, 0.2);
        grow(2, 2);
    } else {
        meet();
        OK(apply_to(me.rank % 2, ""));
    }
    if (tutti_size(me.world) == 4)
        grow(1, 9);
    for (int rank = 0; rank < 5; rank++)
        CHECK(tutti_world_rank(me.world, rank) == rank);
    work(5);
}

GROW_TEST(a_newcomer_sponsors_the_next_and_both_outlive_the_founder, .ranks = {3}, .hosts = {"001"},
          .on = SHM | TCP)
{
    if (found(1, "")) {
        grow(1, 1);
    } else if (me.rank == 1) {
        OK(tutti_init(
            TUTTI_OPTIONS(.settings = settings_with(text("TICKET=%s", ticket_of(0)->text))),
            &me.world));
        OK(tutti_ticket_create(me.world, ticket_of(1)));
    }
    meet();
    if (me.rank == 0)
        return;
    if (me.rank == 1) {
        shrink();
        grow(1, 1);
    } else {
        OK(apply_to(1, ""));
    }
    CHECK(tutti_world_rank(me.world, 0) == 1 && tutti_world_rank(me.world, 1) == 2);
    work(2);
}

GROW_TEST(a_host_that_has_gained_an_address_is_still_the_same, .hosts = {"00"}, .on = NETWORK)
{
    if (found(1, "")) {
        grow(1, 1);
    } else {
        shell("ip address add 10.78.0.1/24 dev eth0");
        OK(apply_to(0, "TIMEOUT=5s"));
    }
    work(2);
    SAYS(last_algorithm(me.world), "shm/");
}

GROW_TEST(teams_that_grow_at_once_get_their_own_newcomers_and_world_ranks, .ranks = {6}, .seeds = 3)
{
    tutti_team_t *half = NULL;
    if (found(4, "")) {
        OK(tutti_team_split(me.world, me.rank % 2, 0, &half, NULL));
        go_on_with(half);
        OK(tutti_ticket_create(me.world, ticket_of(me.rank)));
    }
    meet();
    if (half)
        grow(1, 2);
    else
        OK(apply_to(me.rank % 2, ""));
    CHECK(tutti_world_rank(me.world, 0) == me.rank % 2);
    work(3);
    me.common->words[me.rank] = (uint64_t)tutti_world_rank(me.world, 2);
    meet();
    CHECK(me.common->words[4] >= 4 && me.common->words[5] >= 4 &&
          me.common->words[4] != me.common->words[5]);
}

static void note_end(tutti_status_t status, void *arg)
{
    OK(status);
    *(bool *)arg = true;
}

GROW_TEST(the_team_works_on_while_grows_are_in_flight, .ranks = {3}, .on = SHM | UCX, .quick = true)
{
    if (!found(2, "")) {
        meet();
        OK(apply_to(1, ""));
        work(3);
        return;
    }
    tutti_team_t *none;
    tutti_team_t *grown;
    tutti_request_t *request;
    bool has_ended = false;
    OK(tutti_team_grow(me.world, 0, 0, &none, TUTTI_CALL(.request = &request)));
    OK(tutti_team_grow(me.world, 1, 1, &grown,
                       TUTTI_CALL(.on_done = note_end, .on_done_arg = &has_ended)));
    work(2);
    finish(request);
    CHECK(!none && !has_ended);
    meet();
    while (!has_ended)
        tutti_progress(me.world);
    go_on_with(grown);
    work(3);
}

/* ---- The members' mistakes ---- */

TEST(a_grow_is_a_collective, .ranks = {3}, .seeds = 2, .quick = true)
{
    tutti_team_t *grown;
    FAILS(tutti_team_grow(me.world, -1, 1, &grown, NULL), TUTTI_ERR_ARGUMENT, "least is -1");
    FAILS(tutti_team_grow(me.world, 2, 1, &grown, NULL), TUTTI_ERR_ARGUMENT, "most is 1");
    FAILS(tutti_team_grow(me.world, 1, 1, NULL, NULL), TUTTI_ERR_ARGUMENT, "NULL");
    if (me.seed == 0)
        FAILS(tutti_team_grow(me.world, 0, me.rank == 1 ? 3 : 2, &grown, NULL), TUTTI_ERR_MISMATCH,
              "team_grow(least 0, most 2)", "team_grow(least 0, most 3)");
    else if (me.rank != 1)
        FAILS(tutti_team_grow(me.world, 0, 1, &grown, TUTTI_CALL(.timeout = 0.2)),
              TUTTI_ERR_TIMEOUT, "team_grow", "rank 1");
    meet();
    while (tutti_team_status(me.world) == TUTTI_OK)
        nap(1e-3);
    FAILS(tutti_team_grow(me.world, 0, 1, &grown, NULL),
          me.seed ? TUTTI_ERR_TIMEOUT : TUTTI_ERR_MISMATCH, "failed");
    CHECK(!grown);
    meet();
}

GROW_TEST(a_member_that_dies_in_a_grow_leaves_the_newcomer_queued, .ranks = {4})
{
    tutti_team_t *grown;
    tutti_request_t *request;
    if (!found(3, "")) {
        OK(apply_to(0, ""));
    } else {
        await_queued(3, 1);
        OK(tutti_team_grow(me.world, 2, 2, &grown, TUTTI_CALL(.request = &request)));
        CHECK(tutti_wait_for(request, 0.05) != TUTTI_OK);
        if (me.rank == 2)
            die(SIGKILL);
        FAILS(tutti_wait(request), TUTTI_ERR_PEER_LOST, name_of(2));
        OK(tutti_request_free(request));
        AT_MOST(since_moment(), 2);
        shrink();
        grow(1, 1);
    }
    work(3);
}

/* ---- Refusals ---- */

GROW_TEST(a_newcomer_that_differs_or_gives_up_harms_nobody, .ranks = {3}, .on = SHM, .quick = true)
{
    if (!found(2, "")) {
        FAILS(apply_to(0, "REPRODUCIBLE=y"), TUTTI_ERR_CONFIG, "TUTTI_REPRODUCIBLE", "\"y\"",
              "\"n\"");
        FAILS(apply_to(1, "TUNE=barrier:shm=7"), TUTTI_ERR_CONFIG, "TUTTI_TUNE", "barrier:shm=7");
        FAILS(apply_to(1, "EVENT_LOG=/dev/null/events"), TUTTI_ERR_CONFIG, "TUTTI_EVENT_LOG");
        FAILS(apply_to(1, "TRACE_DIR=/dev/null/traces"), TUTTI_ERR_CONFIG, "TUTTI_TRACE_DIR");
        FAILS(apply_to(0, text("ROOT=%s", ticket_of(0)->text)), TUTTI_ERR_CONFIG, "holds a ticket");
        CHECK(!strstr(tutti_last_error(), ticket_of(0)->text + 16));
        FAILS(apply_to(0, "TIMEOUT=100ms"), TUTTI_ERR_TIMEOUT, "in the queue", "tutti_team_grow");
        nap(0.1);
    }
    meet();
    if (me.rank < 2) {
        expect_nobody(0, 0);
        work(2);
    }
}

/* The child would keep the sponsor's end of the connection open. */
GROW_TEST(a_newcomer_that_no_library_reaches_is_refused, .ranks = {2})
{
    if (!found(1, "TEAM_LIBS=shm"))
        FAILS(apply_to(0, "TEAM_LIBS=shm\nHOST_ID=far"), TUTTI_ERR_CONFIG, "on another host");
    meet();
}

/* Only the transport finds this out, once the newcomer has been admitted. */
GROW_TEST(a_newcomer_that_the_team_cannot_be_made_with_leaves_it, .hosts = {"012"}, .on = TCP,
          .quick = true)
{
    setenv("UCX_TCP_TX_SEG_SIZE", me.rank == 2 ? "16k" : "32k", true);
    setenv("UCX_TCP_RX_SEG_SIZE", me.rank == 2 ? "16k" : "32k", true);
    if (!found(2, "")) {
        CHECK(apply_to(0, "") < 0 && !me.world);
        SAYS(tutti_last_error(), "SEG_SIZE");
        return;
    }
    grow(1, 1);
    CHECK(tutti_team_status(me.world) != TUTTI_OK);
    shrink();
    work(2);
}

GROW_TEST(a_newcomer_hears_at_once_that_its_sponsor_is_gone, .ranks = {2}, .on = SHM | NETWORK)
{
    if (!found(1, "")) {
        FAILS(apply_to(0, ""), TUTTI_ERR_PEER_LOST, "the rank that made the ticket was lost");
        FAILS(apply_to(0, ""), TUTTI_ERR_PEER_LOST, "the rank that made the ticket", "is gone");
        AT_MOST(since_moment(), 2);
        return;
    }
    await_queued(1, 1);
    pid_t child = fork_idle_child();
    nap(0.02); /* for the child to close its copies */
    mark_moment();
    leave_job();
    await_end_of(1);
    kill(child, SIGKILL);
    CHECK(waitpid(child, NULL, 0) == child);
}

/* Sends the challenge of a later release to one connection. */
static void pose_as_later_version(int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    struct {
        char magic[8];
        uint32_t version;
        char nonce[20];
    } challenge = {"TUTTI\r\n", 999, ""};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
          bind(listener, (struct sockaddr *)&address, sizeof(address)) == 0 &&
          listen(listener, 1) == 0);
    meet();
    int fd = accept(listener, NULL, NULL);
    CHECK(write(fd, &challenge, sizeof(challenge)) == sizeof(challenge));
    meet();
    close(fd);
    close(listener);
}

/* With one port in the range, each of host 0's jobs listens where the ticket of the first leads. */
GROW_TEST(another_job_or_version_at_the_address_is_named, .hosts = {"01"}, .on = NETWORK,
          .settings = "PORT_RANGE=7801")
{
    tutti_team_t *second;
    tutti_ticket_t ticket;
    if (me.rank == 1) {
        meet();
        FAILS(apply_to(0, ""), TUTTI_ERR_CONFIG, "10.77.0.1", "port 7801", "the ticket is wrong");
        meet();
        meet();
        FAILS(apply_to(0, ""), TUTTI_ERR_CONFIG, "the versions differ", "999 and this rank speaks");
        meet();
        return;
    }
    OK(tutti_init(TUTTI_OPTIONS(.settings = settings_with("")), &me.world));
    OK(tutti_init(TUTTI_OPTIONS(.settings = settings_with("")), &second));
    OK(tutti_ticket_create(me.world, ticket_of(0)));
    FAILS(tutti_ticket_create(second, &ticket), TUTTI_ERR_CONFIG, "PORT_RANGE=7801", "tickets");
    leave_job();
    me.world = second;
    OK(tutti_ticket_create(me.world, &ticket));
    meet();
    meet();
    expect_nobody(0, 0);
    leave_job();
    pose_as_later_version(7801);
}

static void *wait_in_vain(void *arg)
{
    tutti_team_t *none;
    FAILS(tutti_init(TUTTI_OPTIONS(.ticket = arg, .settings = "LOG_LEVEL=info"), &none),
          TUTTI_ERR_PEER_LOST, "in the queue");
    return NULL;
}

GROW_TEST(tickets_and_newcomers_do_not_use_up_descriptors, .ranks = {2})
{
    enum { ROOM = 12 };
    pthread_t threads[ROOM];
    if (found(1, "")) {
        int descriptors = open_descriptors();
        for (int i = 0; i < 100; i++)
            OK(tutti_ticket_create(me.world, &(tutti_ticket_t){""}));
        CHECK(open_descriptors() == descriptors);
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){4 * ROOM, 4 * ROOM}) == 0);
        meet();
        meet();
        return;
    }
    meet();
    for (int i = 0; i < ROOM; i++)
        CHECK(pthread_create(&threads[i], NULL, wait_in_vain, ticket_of(0)) == 0);
    await_queued(me.rank, ROOM);
    FAILS(apply_to(0, ""), TUTTI_ERR_SYSTEM, "its queue is full with 12 newcomers");
    meet();
    for (int i = 0; i < ROOM; i++)
        pthread_join(threads[i], NULL);
}

/* ---- Newcomers that die ---- */

static void recover_from(tutti_team_t *grown)
{
    tutti_status_t status = TUTTI_OK;
    while (status == TUTTI_OK)
        status = tutti_barrier(grown, NULL);
    FAILS(status, TUTTI_ERR_PEER_LOST, "rank 2");
    model_sum(me.world);
    go_on_with(grown);
    shrink();
}

/* With one member, the shrink has a majority only if the newcomer counts as gone. */
GROW_TEST(a_newcomer_that_dies_before_its_welcome_counts_as_gone, .ranks = {2}, .on = SHM | NETWORK,
          .quick = true)
{
    if (!found(1, "")) {
        expect_death();
        FAIL("tutti_init returned %d", apply_to(0, ""));
    }
    tutti_team_t *grown;
    tutti_request_t *request;
    await_queued(1, 1);
    kill(me.common->pids[1], SIGSTOP);
    OK(tutti_team_grow(me.world, 1, 1, &grown, TUTTI_CALL(.request = &request)));
    CHECK(tutti_wait_for(request, 0.1) == TUTTI_IN_PROGRESS);
    mark_moment();
    kill(me.common->pids[1], SIGKILL);
    finish(request);
    FAILS(tutti_team_status(grown), TUTTI_ERR_PEER_LOST, "rank 1");
    int lost;
    CHECK(tutti_team_lost(grown, &lost, 1) == 1 && lost == 1);
    work(1);
    go_on_with(grown);
    shrink();
    AT_MOST(since_moment(), 2);
    work(1);
}

GROW_TEST(a_newcomer_can_shrink_a_team_that_failed_while_it_joined, .ranks = {4})
{
    if (found(2, "")) {
        await_queued(2, 1);
        await_queued(3, 1);
        tutti_team_t *grown;
        tutti_request_t *request;
        kill(me.common->pids[3], SIGSTOP);
        OK(tutti_team_grow(me.world, 2, 2, &grown, TUTTI_CALL(.request = &request)));
        if (tutti_wait_for(request, 0.1) == TUTTI_IN_PROGRESS)
            kill(me.common->pids[3], SIGKILL);
        finish(request);
        go_on_with(grown);
    } else {
        if (me.rank == 3)
            expect_death();
        OK(apply_to(0, ""));
    }
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_PEER_LOST, "was lost");
    shrink();
    work(3);
}

/* The seeds spread the kill over the time that joining takes. */
GROW_TEST(a_newcomer_may_die_at_any_step, .ranks = {3}, .on = SHM | TCP, .seeds = 8, .seconds = 20)
{
    if (!found(2, "")) {
        die_after((me.seed + 1) * (me.layout == SHM ? 0.6e-3 : 4e-3));
        OK(apply_to(me.seed % 2, ""));
        for (;;)
            OK(tutti_barrier(me.world, NULL));
    }
    tutti_team_t *grown = NULL;
    for (int has_ended = 0; !grown && !has_ended;) {
        has_ended = me.common->ended[2];
        OK(tutti_allreduce(me.world, &has_ended, &has_ended, 1, TUTTI_INT32, TUTTI_MAX, NULL));
        OK(tutti_team_grow(me.world, 0, 1, &grown, NULL));
    }
    if (grown)
        recover_from(grown);
    work(2);
}

/* ---- Records ---- */

GROW_TEST(all_ranks_log_one_grow_and_no_file_has_the_ticket, .ranks = {3})
{
    const char *settings = text("EVENT_LOG=%s/events\nDUMP_DIR=%s\nTRACE_DIR=%s\nLOG_LEVEL=debug",
                                me.folder, me.folder, me.folder);
    if (found(2, settings))
        grow(1, 1);
    else
        OK(apply_to(0, settings));
    work(3);
    OK(tutti_dump(me.world, NULL));
    leave_job();
    meet();
    glob_t files;
    const char *secret = ticket_of(0)->text + 30;
    CHECK(glob(text("%s/*", me.folder), 0, NULL, &files) == 0 && files.gl_pathc == 5);
    for (size_t i = 0; i < files.gl_pathc; i++)
        CHECK(!memmem(read_text(files.gl_pathv[i]), strlen(read_text(files.gl_pathv[i])), secret,
                      12));
    globfree(&files);
    CHECK(!memmem(own_stderr(), strlen(own_stderr()), secret, 12));
    const char *line = read_text(text("%s/events", me.folder));
    const char *first = NULL;
    for (int rank = 0; rank < 3; rank++) {
        CHECK((line = strstr(line, "\"event\": \"grow\"")) &&
              (line = strstr(line, "\"incident\"")));
        first = first ? first : line;
        CHECK(strncmp(line, first, strcspn(first, "}")) == 0);
    }
}
