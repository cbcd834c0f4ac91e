/* What start-up costs rank 0, a callback and a host's memory, by counting; and what goes wrong in
 * the tree of arrivals. */
#include <stdio.h>
#include <sys/syscall.h>

#include "model.h"

enum { FAN_OUT = 4 };

static tutti_status_t join_by(int (*allgather)(const void *, void *, size_t, void *),
                              const char *settings)
{
    if (!allgather)
        return join(settings, &me.world);
    return tutti_init(TUTTI_OPTIONS(.rank = me.rank, .size = me.size, .allgather = allgather,
                                    .settings = settings),
                      &me.world);
}

/* ---- Counts ---- */

typedef struct {
    int count;
    uint64_t files; /* a sum over their inodes */
} tables_t;

static tables_t mapped_tables(void)
{
    tables_t tables = {0};
    char *line = NULL;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    for (size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
        if (!strstr(line, "memfd:tutti-table"))
            continue;
        SAYS(line, " r--s ");
        tables.count++;
        tables.files += hash_mix(0, strtoull(strchr(strchr(line, ':'), ' '), NULL, 10));
    }
    free(line);
    fclose(maps);
    return tables;
}

/* The number of different values that the ranks give. */
static int count_different(uint64_t value)
{
    me.common->words[me.rank] = value;
    meet();
    int count = 0;
    for (int rank = 0; rank < me.size; rank++) {
        int first = 0;
        while (me.common->words[first] != me.common->words[rank])
            first++;
        count += first == rank;
    }
    meet();
    return count;
}

/* Both kinds of gate have more arrivals than they keep. Seed 1 meets through a callback. */
TEST(rank_0_answers_once_for_each_host_and_a_host_holds_one_copy, .ranks = {36}, .seeds = 2,
     .joins_itself = true)
{
    enum { HOSTS = 6 };
    int host = me.rank % HOSTS;
    OK(join_by(me.seed ? harness_allgather : NULL, text("LOG_LEVEL=debug\nHOST_ID=%d", host)));
    if (me.rank == 0)
        CHECK(logged_number("arrivals answered: ") == HOSTS);
    AT_MOST(logged_number("arrivals answered: "), HOSTS);
    AT_MOST(logged_number("children: "), FAN_OUT + 1);

    tables_t tables = mapped_tables();
    CHECK(tables.count >= 2); /* the process infos, and each library's addresses */
    CHECK(count_different(tables.files) == HOSTS);
    CHECK(count_different(tables.files + (uint64_t)host) == HOSTS);
    shell(text("! ls -l /proc/%d/fd | grep tutti-table", getpid()));
    model_sum(me.world);
    leave_job();
    CHECK(mapped_tables().count == 0);
}

TEST(a_rank_that_cannot_share_a_table_passes_on_a_copy, .ranks = {4}, .on = UCX,
     .joins_itself = true)
{
    if (me.rank == 0)
        refuse_system_call(SYS_memfd_create);
    OK(join(NULL, &me.world));
    tables_t tables = mapped_tables();
    CHECK(me.rank == 0 ? tables.count == 0 : tables.count == 2);
    CHECK(count_different(tables.files) == 2);
    model_sum(me.world);
}

static _Thread_local size_t bytes_given, most_runs;

/* A run is of ranks that follow each other and say the same. */
static int gather_and_count(const void *mine, void *all, size_t bytes, void *arg)
{
    harness_allgather(mine, all, bytes, arg);
    size_t runs = 1;
    for (const char *part = all; part < (char *)all + (size_t)(me.size - 1) * bytes; part += bytes)
        runs += memcmp(part, part + bytes, bytes) != 0;
    most_runs = max_size(most_runs, runs);
    bytes_given += bytes;
    return 0;
}

/* In the second layout no rank of the sample is on the other host. */
TEST(a_callback_carries_only_the_way_to_rank_0, .hosts = {"0011", "000000000000000001"},
     .on = NETWORK, .joins_itself = true)
{
    enum { PREAMBLE = 128, NOTICE = 36 };
    OK(join_by(gather_and_count, NULL));
    AT_MOST(bytes_given, (me.size > 16 ? 2 : 1) * PREAMBLE + NOTICE);
    model_sum(me.world);
}

TEST(all_but_a_few_ranks_give_a_callback_the_same_bytes, .ranks = {48}, .joins_itself = true)
{
    OK(join_by(gather_and_count, NULL));
    AT_MOST(most_runs, 32);
}

/* ---- Trouble ---- */

/* On NETWORK: until that rank's host has a connection to the root, and has had time to use it. */
static void await_host_of(int rank)
{
    while (!strstr(read_text(text("/proc/%d/net/tcp", me.common->pids[rank])), ":1E14 01"))
        nap(0.01);
    nap(0.1);
}

/* Rank 4 comes fifth, and is introduced to rank 1. The overlay does not link the two. */
TEST(a_rank_that_cannot_reach_its_parent_stays_with_rank_0, .ranks = {6}, .on = NETWORK,
     .joins_itself = true)
{
    if (me.rank == 4)
        shell("ip route add unreachable 10.77.0.2/32");
    meet();
    for (int rank = 1; rank < me.size && me.rank > 1; rank++)
        if (rank == 1 || (me.rank == 4 && rank != 4))
            await_host_of(rank);
    OK(join("LOG_LEVEL=debug", &me.world));
    if (me.rank == 0)
        CHECK(logged_number("children: ") == FAN_OUT + 1);
}

/* Rank 1 leads the second host. The last rank never joins, and kills rank 0 or rank 1. */
TEST(a_rank_that_dies_while_the_others_wait_is_named, .hosts = {"01112"}, .on = NETWORK, .seeds = 2,
     .joins_itself = true)
{
    if (me.rank == me.seed)
        expect_death();
    meet();
    if (me.rank > 1)
        await_host_of(1);
    if (me.rank < 4) {
        FAILS(join("TIMEOUT=30s", &me.world), TUTTI_ERR_PEER_LOST, text("rank %d ", me.seed),
              "was lost during start-up");
        return;
    }
    nap(0.5);
    kill(me.common->pids[me.seed], SIGKILL);
}

/* Only rank 1 goes to rank 0 unasked. */
TEST(a_duplicate_or_a_wrong_size_behind_a_leader_is_named_on_all, .hosts = {"0111"}, .on = NETWORK,
     .seeds = 2, .joins_itself = true)
{
    meet();
    if (me.rank > 1)
        await_host_of(1);
    const char *const mistakes[][2] = {{"RANK=2", "duplicate rank 2"},
                                       {"SIZE=5", "TUTTI_SIZE is 4 on rank 0 but 5 on rank 3"}};
    FAILS(join(me.rank == 3 ? mistakes[me.seed][0] : "", &me.world), TUTTI_ERR_CONFIG,
          mistakes[me.seed][1]);
}

TEST(a_start_up_that_is_suspended_beyond_its_timeout_goes_on, .ranks = {3}, .on = NETWORK,
     .joins_itself = true)
{
    meet();
    if (me.rank == 2) {
        await_host_of(1);
        for (int rank = 0; rank < 2; rank++)
            kill(me.common->pids[rank], SIGSTOP);
        nap(2);
        for (int rank = 0; rank < 2; rank++)
            kill(me.common->pids[rank], SIGCONT);
    }
    OK(join("TIMEOUT=2s", &me.world));
    model_sum(me.world);
}
