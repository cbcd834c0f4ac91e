/* Where newcomers land, what they share there, and what they leave behind. The first two processes
 * of a run found the job. */
#include <stdio.h>
#include <sys/wait.h>

#include "networks.h"
#include "tutti_team_lib.h"

enum { FOUNDERS = 2 };

#define GROWING .joins_itself = true, .settings = "TIMEOUT=20s\nLOG_LEVEL=info"

static tutti_ticket_t *shared_ticket(void)
{
    return (tutti_ticket_t *)me.common->blocks[0];
}

/* Founders on one host meet on loopback, as under `tutti run`. */
static void found_job(const char *settings)
{
    bool is_on_one_machine = me.layout == NETWORK && me.hosts[0] == me.hosts[1];
    if (me.rank < FOUNDERS)
        OK(join(text("SIZE=%d\n%s%s", FOUNDERS, is_on_one_machine ? "ROOT=127.0.0.1:7700\n" : "",
                     settings),
                &me.world));
    if (me.rank == 0)
        OK(tutti_ticket_create(me.world, shared_ticket()));
    meet();
}

static tutti_status_t join_late(const char *settings)
{
    return join(text("TICKET=%s\n%s", shared_ticket()->text, settings), &me.world);
}

static void replace_team(tutti_team_t *successor)
{
    CHECK(successor);
    OK(tutti_team_destroy(me.world));
    me.world = successor;
}

static void admit(int count)
{
    tutti_team_t *grown;
    OK(tutti_team_grow(me.world, count, count, &grown, NULL));
    replace_team(grown);
}

static void shrink_without(int rank)
{
    tutti_team_t *shrunk;
    OK(tutti_team_shrink(me.world, &rank, 1, &shrunk, NULL));
    replace_team(shrunk);
}

static void try_calls(tutti_team_t *team)
{
    for (size_t count = 1; count < MIB; count *= 500)
        for (supply_t supply = FROM_MALLOC; supply <= FROM_TUTTI; supply++)
            OK(model_try(
                team, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, count, .supply = supply}));
    OK(model_try(team, &(spec_t){TUTTI_ALLTOALL, TUTTI_INT8, .count = 20000}));
}

static uint64_t doorbell_page(int process)
{
    for (int fd = 0; fd < 256; fd++) {
        char target[64] = "";
        struct stat file;
        const char *path = text("/proc/%d/fd/%d", me.common->pids[process], fd);
        if (readlink(path, target, sizeof(target) - 1) > 0 && strstr(target, "tutti-doorbell") &&
            stat(path, &file) == 0)
            return file.st_ino;
    }
    return 0;
}

/* The whole team works, and the ranks of each host use shared memory and one doorbell page. */
static void check_team(void)
{
    try_calls(me.world);
    tutti_team_t *host;
    OK(tutti_team_split(me.world, me.host, 0, &host, NULL));
    try_calls(host);
    SAYS(last_algorithm(host),
         me.layout == UCX || !strstr(BUILD_TEAM_LIBS, "shm") ? "ucx/" : "shm/");
    uint64_t page = doorbell_page(me.rank);
    OK(tutti_broadcast(host, &page, 1, TUTTI_UINT64, 0, NULL));
    CHECK(page && page == doorbell_page(me.rank));
    OK(tutti_barrier(me.world, NULL));
    OK(tutti_team_destroy(host));
}

/* Beside a founder that was alone, on an empty host, or on the second of a job that had one. */
TEST(newcomers_that_come_together_share_memory_wherever_they_land,
     .hosts = {"0100", "0122", "0011"}, .on = TCP | NETWORK, GROWING, .quick = true)
{
    found_job("");
    if (me.rank < FOUNDERS)
        admit(me.size - FOUNDERS);
    else
        OK(join_late(""));
    check_team();
}

/* Each newcomer admits the next, and the oldest member dies in between. */
static void replace_one_by_one(void)
{
    found_job("");
    for (int next = FOUNDERS; next < me.size; next++) {
        if (me.rank < next)
            admit(1);
        else if (me.rank == next)
            OK(join_late(""));
        if (me.rank <= next)
            check_team();
        if (me.rank == next)
            OK(tutti_ticket_create(me.world, shared_ticket()));
        meet();
        if (me.rank == next - FOUNDERS)
            die(SIGKILL);
        if (me.rank <= next) {
            await_end_of(next - FOUNDERS);
            shrink_without(0);
        }
    }
    check_team();
}

TEST(newcomers_outlive_the_founders_of_their_host, .ranks = {5}, .on = SHM | UCX, GROWING)
{
    replace_one_by_one();
}

TEST(a_job_moves_from_host_to_host, .hosts = {"00011", "01202"}, .on = TCP | NETWORK, GROWING)
{
    replace_one_by_one();
}

enum { OLDEST = FOUNDERS, MIDDLE, YOUNGEST };

/* As the log of a newcomer that opens UCX, which it does before it asks for a doorbell page. */
static ssize_t stall_until_oldest_is_lost(void *cookie, const char *line, size_t bytes)
{
    bool *has_stalled = cookie;
    if (!*has_stalled && memmem(line, bytes, "UCX has", 7)) {
        *has_stalled = true;
        double deadline = clock_seconds() + 0.5;
        while (doorbell_page(YOUNGEST) != doorbell_page(OLDEST) && clock_seconds() < deadline)
            nap(1e-3);
        kill(me.common->pids[OLDEST], me.seed ? SIGSTOP : SIGKILL);
        if (!me.seed)
            await_end_of(OLDEST);
    }
    return write(STDERR_FILENO, line, bytes);
}

static void join_and_stall(const char *settings)
{
    bool has_stalled = false;
    FILE *real = stderr;
    FILE *stalling = fopencookie(&has_stalled, "w",
                                 (cookie_io_functions_t){.write = stall_until_oldest_is_lost});
    CHECK(stalling && setvbuf(stalling, NULL, _IOLBF, 0) == 0);
    stderr = stalling;
    OK(join_late(settings));
    stderr = real;
    CHECK(has_stalled && fclose(stalling) == 0);
}

/* It is killed, or stopped, when the youngest has its doorbell page and the other does not. */
TEST(a_host_of_newcomers_goes_on_when_its_oldest_is_lost_while_they_meet, .hosts = {"00111"},
     .on = TCP, GROWING, .seeds = 2)
{
    const char *settings = me.seed ? text("TIMEOUT=%ds", SANITIZED ? 8 : 2) : "";
    found_job("");
    if (me.rank == OLDEST)
        expect_death();
    nap((SANITIZED ? 0.6 : 0.15) * max_int(me.rank - OLDEST, 0));
    if (me.rank < FOUNDERS)
        admit(3);
    else if (me.rank == MIDDLE)
        join_and_stall(settings);
    else
        OK(join_late(settings));
    FAILS(tutti_barrier(me.world, NULL), me.seed ? TUTTI_ERR_TIMEOUT : TUTTI_ERR_PEER_LOST,
          "rank 2");
    shrink_without(OLDEST);
    check_team();
    if (me.rank == MIDDLE && me.seed)
        kill(me.common->pids[OLDEST], SIGKILL);
}

/* ---- The network ---- */

/* The founders' monitors admit it, and take in its first messages. */
TEST(a_newcomer_may_send_before_the_members_have_met_it, .hosts = {"012"}, .on = TCP, GROWING)
{
    found_job("");
    tutti_team_t *grown = NULL;
    tutti_request_t *request = NULL;
    if (me.rank < FOUNDERS)
        OK(tutti_team_grow(me.world, 1, 1, &grown, TUTTI_CALL(.request = &request)));
    for (double until = clock_seconds() + 0.1; request && clock_seconds() < until; nap(1e-3))
        CHECK(tutti_test(request) == TUTTI_IN_PROGRESS);
    meet();
    if (me.rank < FOUNDERS) {
        nap(0.5);
        finish(request);
        replace_team(grown);
    } else {
        OK(join_late(""));
    }
    check_team();
}

/* The third host has the second cable's subnet only with the first seed. */
TEST(a_newcomer_takes_as_many_rails_as_it_can_match, .hosts = {"012"}, .on = NETWORK, GROWING,
     .seeds = 2)
{
    if (me.rank == 0)
        shell("set -e; ip link add second up type bridge; for h in 1 2; do\n"
              "ip link add to$h up master second type veth peer name eth1 netns h$h; done\n"
              "ip address add 10.8.0.1/24 dev second");
    meet();
    if (me.rank == 1 || (me.rank == 2 && me.seed == 0))
        shell(text("ip address add 10.8.0.%d/24 dev eth1; ip link set eth1 up\n"
                   "until ip -o link show eth1 | grep -q 'state UP'; do sleep 0.02; done",
                   me.rank + 1));
    meet();
    if (me.rank == 0)
        shell("until ip -o link show second | grep -q 'state UP'; do sleep 0.02; done");
    meet();
    found_job(me.rank ? "NET_DEVICES=eth0,eth1" : "NET_DEVICES=eth0,second");
    if (me.rank < FOUNDERS)
        admit(1);
    else
        OK(join_late(""));
    check_team();
    SAYS(own_stderr(), me.rank < FOUNDERS || me.seed == 0 ? "rail 1 of 2" : "rail 0 of 1 is eth0");
}

TEST(a_transport_on_loopback_refuses_another_machine_by_name, .hosts = {"001"}, .on = NETWORK,
     GROWING)
{
    found_job("TEAM_LIBS=ucx");
    if (me.rank == FOUNDERS)
        FAILS(join_late("TEAM_LIBS=ucx"), TUTTI_ERR_CONFIG, "loopback", "TUTTI_NET_DEVICES");
    meet();
    if (me.world)
        try_calls(me.world);
}

/* ---- What a lost rank leaves behind ---- */

static int mapped_heaps(void)
{
    int count = 0;
    for (const char *at = read_text("/proc/self/maps"); (at = strstr(at, "memfd:tutti")); at++)
        count++;
    return count;
}

static void work_and_die(void)
{
    OK(join_late("LOG_LEVEL=error"));
    try_calls(me.world);
    OK(tutti_barrier(me.world, NULL));
    nap(2e-3);
    raise(SIGKILL);
}

static void churn(void)
{
    enum { WARM_UP = 4 };
    int rounds = me.soak ? 2 * TUTTI_HOST_ROOM : 12;
    int descriptors = 0;
    int mappings = 0;
    long memory = 0;
    found_job("LOG_LEVEL=error");
    for (int round = 0; round < rounds && me.rank == FOUNDERS; round++) {
        pid_t child = fork();
        if (child == 0)
            work_and_die();
        int how;
        CHECK(waitpid(child, &how, 0) == child && WIFSIGNALED(how));
    }
    for (int round = 0; round < rounds && me.rank < FOUNDERS; round++) {
        admit(1);
        try_calls(me.world);
        if (round == WARM_UP) {
            descriptors = open_descriptors();
            mappings = mapped_heaps();
            memory = shared_memory_in_use();
        } else if (round == rounds - 1) {
            AT_MOST(open_descriptors(), descriptors + 4);
            AT_MOST(mapped_heaps(), mappings + 8);
            AT_MOST(shared_memory_in_use() - memory, 600);
        }
        while (tutti_barrier(me.world, NULL) == TUTTI_OK)
            continue;
        shrink_without(FOUNDERS);
    }
    meet();
}

TEST(replacements_on_one_host_leave_nothing_behind, .ranks = {3}, .on = SHM, GROWING)
{
    churn();
}

TEST(replacements_between_hosts_leave_nothing_behind, .hosts = {"010"}, .on = TCP, GROWING)
{
    churn();
}
