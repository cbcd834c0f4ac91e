/* The path over UCX: what it copies, what it gives back after a failure, and what it survives. */
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>

#include "model.h"
#include "tutti_inspect.h"

#define LARGE (16 * MIB)

static tutti_network_report_t network(void)
{
    tutti_network_report_t report;
    CHECK(tutti_inspect_network(me.world, &report));
    return report;
}

static const char *needs_fast_wire(void)
{
    return getenv("UCX_CMA_MEMORY_INVALIDATE") ? NULL : "it needs --wire=fast";
}

static bool ucx_reads(void)
{
    void (*get_version)(unsigned *major, unsigned *minor, unsigned *release);
    void *ucp = dlopen("libucp.so.0", RTLD_LAZY);
    CHECK(ucp && (*(void **)&get_version = dlsym(ucp, "ucp_get_version")));
    unsigned version[3];
    get_version(&version[0], &version[1], &version[2]);
    return version[0] > 1 || version[1] >= 19;
}

static const char *needs_reads(void)
{
    if (needs_fast_wire())
        return needs_fast_wire();
    return ucx_reads() ? NULL : "it needs UCX 1.19";
}

static char *map_filled(size_t bytes, int value)
{
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return memset(pages, value, bytes);
}

static bool is_filled(const char *buffer, size_t bytes, int value)
{
    return buffer[0] == value && memcmp(buffer, buffer + 1, bytes - 1) == 0;
}

static void await_stop_of(int rank)
{
    while (!strstr(read_text(text("/proc/%d/stat", me.common->pids[rank])), ") T "))
        nap(1e-3);
}

static void progress_for(double seconds)
{
    for (double until = clock_seconds() + seconds; clock_seconds() < until;)
        tutti_progress(me.world);
}

/* ---- Copies ---- */

TEST(large_blocks_are_read_in_place_and_only_a_ranks_own_is_copied, .ranks = {2, 3, 5}, .on = UCX,
     .skip = needs_reads)
{
    static const tutti_collective_t collectives[] = {TUTTI_BROADCAST, TUTTI_ALLGATHER,
                                                     TUTTI_ALLTOALL};
    SAYS(network().wire.large_messages, "read in place");
    for (size_t i = 0; i < COUNT_OF(collectives); i++)
        for (size_t block = MIB; block < 8 * MIB; block = 5 * block + 1) {
            tutti_traffic_t before = network().traffic;
            OK(model_try(me.world, &(spec_t){collectives[i], TUTTI_UINT8, .count = block}));
            tutti_traffic_t after = network().traffic;
            bool has_own_block = collectives[i] != TUTTI_BROADCAST;
            size_t blocks_read = has_own_block ? (size_t)me.size - 1 : me.rank != 0;
            CHECK(after.copied - before.copied == (has_own_block ? block : 0));
            CHECK(after.read - before.read >= blocks_read * block);
        }
}

TEST(over_tcp_each_end_copies_a_byte_once_and_says_why, .ranks = {2}, .on = TCP)
{
    SAYS(network().wire.large_messages, "copied", "cannot be cancelled");
    tutti_traffic_t before = network().traffic;
    OK(model_try(me.world, &(spec_t){TUTTI_BROADCAST, TUTTI_UINT8, .count = LARGE}));
    CHECK(network().traffic.copied - before.copied == LARGE);
}

TEST(an_older_ucx_or_one_that_may_emulate_reads_has_messages_copied, .ranks = {2}, .on = UCX,
     .joins_itself = true, .skip = needs_fast_wire)
{
    if (ucx_reads())
        setenv("UCX_PROTOS", "all", true);
    OK(join(NULL, &me.world));
    SAYS(network().wire.large_messages, "copied", ucx_reads() ? "UCX_PROTOS" : "1.19");
    OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALL, TUTTI_UINT8, .count = 2 * MIB}));
    CHECK(network().traffic.read == 0);
}

/* ---- Failed calls ---- */

static tutti_request_t *start_call(tutti_team_t *team, int kind, char *src, char *dst)
{
    tutti_request_t *request;
    const tutti_call_t *how = TUTTI_CALL(.request = &request);
    if (kind == 0)
        OK(tutti_alltoall(team, src, dst, LARGE / 2, TUTTI_INT8, how));
    else if (kind == 1)
        OK(tutti_allreduce(team, src, dst, LARGE, TUTTI_INT8, TUTTI_MAX, how));
    else if (me.rank == kind - 2)
        OK(tutti_send(team, src, LARGE, TUTTI_INT8, 1 - me.rank, 0, how));
    else
        OK(tutti_recv(team, dst, LARGE, TUTTI_INT8, 1 - me.rank, 0, how));
    return request;
}

/* Rank 1 stops with both teams' transfers under way. Rank 0 has come as far, or begins only then,
 * and so is in mid-read when it aborts. */
TEST(a_failed_call_lets_go_of_its_pages_and_other_teams_go_on, .ranks = {2}, .on = UCX, .seeds = 8,
     .quick = true)
{
    int kind = me.seed % 4;
    bool is_late = me.rank == 0 && me.seed >= 4;
    tutti_team_t *failing;
    OK(tutti_team_split(me.world, 0, 0, &failing, NULL));
    char *pages = map_filled(2 * LARGE, 1);
    char *others = map_filled(2 * LARGE, 5);
    finish(start_call(failing, kind, pages, pages + LARGE));
    memset(others + LARGE, 0, LARGE);
    meet();
    if (is_late)
        await_stop_of(1);
    tutti_request_t *survivor = start_call(me.world, 0, others, others + LARGE);
    tutti_request_t *request = start_call(failing, kind, pages, pages + LARGE);
    for (int turn = 0; turn < 4; turn++) {
        tutti_progress(me.world);
        if (me.seed < 4)
            meet();
    }
    if (me.rank == 1) {
        raise(SIGSTOP);
    } else {
        await_stop_of(1);
        mark_moment();
        OK(tutti_team_abort(failing, "it is enough"));
    }
    tutti_status_t status = tutti_wait(request);
    /* The kernel's reads would only fail on a protected page, so some runs look for changed bytes.
     */
    bool protects = me.seed < 6;
    memset(pages + LARGE, 9, LARGE);
    CHECK(!protects || mprotect(pages, 2 * LARGE, PROT_NONE) == 0);
    /* On a busy machine the monitors may have finished the call meanwhile. */
    CHECK(status == TUTTI_ERR_ABORTED || status == TUTTI_OK);
    if (me.rank == 0) {
        AT_MOST(since_moment(), 2);
        progress_for(0.05);
        CHECK(kill(me.common->pids[1], SIGCONT) == 0);
    }
    finish(survivor);
    CHECK(is_filled(others + LARGE, LARGE, 5));
    OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALL, TUTTI_UINT8, .count = 2 * MIB}));
    CHECK(protects || is_filled(pages + LARGE, LARGE, 9));
    OK(tutti_request_free(request));
    OK(tutti_team_destroy(failing));
}

/* The receiver is stopped, so the abort reaches it together with the message. */
TEST(bytes_that_a_failed_sender_has_changed_are_never_received, .ranks = {2}, .on = UCX, .seeds = 2)
{
    size_t bytes = me.seed ? LARGE : 600 * KIB;
    char *buffer = map_filled(bytes, me.rank == 0);
    tutti_request_t *request;
    model_sum(me.world);
    if (me.rank == 1) {
        OK(tutti_recv(me.world, buffer, bytes, TUTTI_INT8, 0, 0, TUTTI_CALL(.request = &request)));
        raise(SIGSTOP);
        CHECK(tutti_wait(request) == TUTTI_ERR_ABORTED || is_filled(buffer, bytes, 1));
    } else {
        await_stop_of(1);
        OK(tutti_send(me.world, buffer, bytes, TUTTI_INT8, 1, 0, TUTTI_CALL(.request = &request)));
        OK(tutti_team_abort(me.world, "it is enough"));
        FAILS(tutti_wait(request), TUTTI_ERR_ABORTED, "it is enough");
        memset(buffer, 2, bytes);
        CHECK(kill(me.common->pids[1], SIGCONT) == 0);
    }
    OK(tutti_request_free(request));
    meet();
}

/* UCX spins if it closes a connection that has no room for its last word. */
TEST(a_rank_leaves_though_a_stopped_peer_has_filled_its_connection, .ranks = {2}, .on = TCP,
     .joins_itself = true, .seconds = 15)
{
    setenv("UCX_TCP_SNDBUF", "32k", true);
    setenv("UCX_TCP_RCVBUF", "32k", true);
    OK(join("TIMEOUT=1s", &me.world));
    model_sum(me.world);
    char *buffer = map_filled(LARGE, 1);
    meet();
    if (me.rank == 1) {
        expect_death();
        raise(SIGSTOP);
    }
    await_stop_of(1);
    FAILS(tutti_broadcast(me.world, buffer, LARGE, TUTTI_INT8, 0, TUTTI_CALL(.timeout = 0.2)),
          TUTTI_ERR_TIMEOUT, "rank 1");
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    CHECK(kill(me.common->pids[1], SIGKILL) == 0);
}

/* More ranks die in mid-message than the receiver has receives waiting. */
TEST(ranks_that_die_in_mid_message_block_no_other, .ranks = {11}, .on = TCP, .joins_itself = true)
{
    static char data[500 * KIB];
    setenv("UCX_TCP_SNDBUF", "32k", true);
    setenv("UCX_TCP_RCVBUF", "32k", true);
    OK(join(NULL, &me.world));
    tutti_team_t *pair;
    OK(tutti_team_split(me.world, me.rank < 2, 0, &pair, NULL));
    OK(tutti_gather(me.world, data, data + KIB, 1, TUTTI_INT8, 0, NULL));
    OK(tutti_alltoall(me.world, data, data + KIB, 10 * KIB / 1024, TUTTI_INT8, NULL));
    if (me.rank > 0)
        OK(tutti_send(me.world, data, 1, TUTTI_INT8, 0, 0, NULL));
    meet();
    if (me.rank == 0)
        raise(SIGSTOP);
    else
        await_stop_of(0);
    if (me.rank >= 2) {
        tutti_request_t *request;
        OK(tutti_send(me.world, data, sizeof(data), TUTTI_INT8, 0, 1,
                      TUTTI_CALL(.request = &request)));
        progress_for(0.05);
        meet();
        die(SIGKILL);
    }
    if (me.rank == 1) {
        me.common->meetings[0] += 1;
        meet();
        for (int rank = 2; rank < me.size; rank++)
            await_end_of(rank);
        CHECK(kill(me.common->pids[0], SIGCONT) == 0);
    }
    progress_for(0.2);
    model_sum(pair);
    OK(tutti_team_destroy(pair));
}

/* ---- Broken connections ---- */

/* Resets UCX's connections, which alone are not closed on exec. Returns how many there were. */
static int reset_connections(void)
{
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        struct tcp_info about;
        if (fcntl(fd, F_GETFD) == 0 &&
            getsockopt(fd, IPPROTO_TCP, TCP_INFO, &about, &(socklen_t){sizeof(about)}) == 0 &&
            about.tcpi_state == TCP_ESTABLISHED)
            count += connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
                             sizeof(struct sockaddr)) == 0;
    }
    return count;
}

TEST(connections_that_are_reset_are_made_again_and_lose_nothing, .ranks = {2, 3}, .on = TCP,
     .quick = true, .seconds = 20)
{
    static const size_t counts[] = {1, 20 * KIB, 2 * MIB};
    int resets = 0;
    for (int step = 0; step < 18; step++) {
        model_t *model = model_new(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM,
                                                       counts[step % 3], .seed = (uint64_t)step});
        /* A UCX with assertions may abort if a connection is reset while it is being made. */
        OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALL, TUTTI_UINT8, .count = 32 * KIB}));
        OK(tutti_barrier(me.world, NULL));
        progress_for(0.01);
        meet();
        bool resets_now = me.rank == step / 2 % me.size;
        if (resets_now && step % 2 == 0)
            resets += reset_connections();
        tutti_request_t *request;
        OK(model_call(model, &request, NULL, NULL));
        tutti_progress(me.world);
        if (resets_now && step % 2 == 1)
            resets += reset_connections();
        finish(request);
        model_check(model);
        model_free(model);
    }
    CHECK(resets > 0);
}

static void refuse_new_connections(bool refuses)
{
    meet();
    if (me.rank == 0)
        shell(refuses ? "nft 'add table inet wall; add chain inet wall in { type filter hook input "
                        "priority 0; }; "
                        "add rule inet wall in tcp flags syn reject with tcp reset; "
                        "add chain inet wall out { type filter hook output priority 0; }; "
                        "add rule inet wall out tcp flags syn reject with tcp reset'"
                      : "nft delete table inet wall");
    meet();
}

TEST(a_reset_during_an_outage_only_delays, .ranks = {2}, .on = NETWORK, .seconds = 20)
{
    model_sum(me.world);
    refuse_new_connections(true);
    CHECK(me.rank == 1 || reset_connections() > 0);
    tutti_request_t *request;
    OK(tutti_barrier(me.world, TUTTI_CALL(.request = &request)));
    CHECK(tutti_wait_for(request, 0.3) == TUTTI_IN_PROGRESS);
    refuse_new_connections(false);
    finish(request);
    model_sum(me.world);
}

/* The message waits for its connection for longer than a receive waits after news of a departure.
 */
TEST(a_message_that_its_senders_departure_overtakes_is_received, .ranks = {2}, .on = NETWORK,
     .seconds = 20)
{
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    int value = me.rank;
    meet();
    if (me.rank == 0) {
        OK(tutti_send(team, &value, 1, TUTTI_INT32, 1, 0, NULL)); /* so that it is connected */
        shell("nft 'add table inet wall; add chain inet wall in { type filter hook input priority "
              "0; }; "
              "add rule inet wall in meta length > 1000 drop'");
    } else {
        OK(tutti_recv(team, &value, 1, TUTTI_INT32, 0, 0, NULL));
    }
    meet();
    static char data[4 * KIB];
    if (me.rank == 1) {
        OK(tutti_send(team, memset(data, 3, sizeof(data)), sizeof(data), TUTTI_INT8, 0, 0, NULL));
    } else {
        tutti_request_t *request;
        OK(tutti_recv(team, data, sizeof(data), TUTTI_INT8, 1, 0, TUTTI_CALL(.request = &request)));
        CHECK(tutti_wait_for(request, 1.5) == TUTTI_IN_PROGRESS);
        shell("nft delete table inet wall");
        finish(request);
        CHECK(is_filled(data, sizeof(data), 3));
    }
    OK(tutti_team_destroy(team));
    meet();
}

/* ---- Two links ---- */

static size_t bytes_sent_on(const char *interface)
{
    return strtoul(read_text(text("/sys/class/net/%s/statistics/tx_bytes", interface)), NULL, 10);
}

static void add_second_link(void)
{
    if (me.rank == 0)
        shell("ip link add eth1 type veth peer name eth1 netns h1 && for host in 0 1; do "
              "ip -n h$host address add 10.78.0.$((host + 1))/24 dev eth1 && "
              "ip -n h$host link set eth1 up; done && for host in 0 1; do "
              "until ip -n h$host link show eth1 | grep -q 'state UP'; do sleep 0.02; done; done");
    meet();
}

TEST(a_link_that_ucx_may_not_use_is_no_rail, .ranks = {2}, .on = NETWORK, .joins_itself = true)
{
    add_second_link();
    setenv("UCX_NET_DEVICES", "eth0", true);
    OK(join("PORT_RANGE=7701-7720", &me.world));
    CHECK(strcmp(network().wire.carriers, "tcp/eth0") == 0);
    model_sum(me.world);
}

TEST(two_links_share_a_large_call_and_one_is_enough, .ranks = {2}, .hosts = {"0011"}, .on = NETWORK,
     .joins_itself = true, .seconds = 20)
{
    add_second_link();
    OK(join(NULL, &me.world));
    SAYS(network().wire.carriers, "tcp/eth0", "tcp/eth1");
    const spec_t sum = {TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = LARGE / 4};
    OK(model_try(me.world, &sum));
    meet();
    CHECK(bytes_sent_on("eth0") > LARGE / 5 && bytes_sent_on("eth1") > LARGE / 5);
    meet();
    if (me.rank == 0)
        shell("ip address flush dev eth1");
    meet();
    for (int call = 0; call < 3; call++)
        OK(model_try(me.world, &sum));
}
