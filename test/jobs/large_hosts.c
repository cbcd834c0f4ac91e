/* What a rank spends on a host of many ranks, by counting. */
#include <math.h>
#include <sched.h>
#include <sys/resource.h>

#include "model.h"

enum { IDLE_PASSES = 50000 };

/* Binds the rank to one core, and shows hwloc a machine of two packages of two NUMA nodes, in which
 * that core lies in the rank's quarter. */
static void sit_in_own_quarter(void)
{
    cpu_set_t cores;
    CHECK(sched_getaffinity(0, sizeof(cores), &cores) == 0);
    int core = -1;
    for (int left = me.rank % CPU_COUNT(&cores); left >= 0;)
        left -= CPU_ISSET(++core, &cores) != 0;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    CHECK(sched_setaffinity(0, sizeof(cores), &cores) == 0);
    /* hwloc sorts objects by their cores, so the node is chosen by its number. */
    int node = me.rank * 4 / me.size;
    setenv("HWLOC_SYNTHETIC",
           text("pack:2(indexes=%d,%d) numa:2(indexes=%d,%d,%d,%d) pu:1(indexes=%d,%d,%d,%d)",
                node / 2, 1 - node / 2, node, node ^ 1, node ^ 2, node ^ 3, core, core + 1,
                core + 2, core + 3),
           true);
}

/* ---- Every collective. The serial model would cost each rank the work of all. ---- */

typedef struct {
    size_t count; /* of a block; a vector has a block for each rank */
    uint32_t *src, *dst;
    size_t counts[MAX_TEST_RANKS];
} buffers_t;

/* Element `index` of a rank's input. Sums over ranks are multiples of that of rank 0. */
static uint32_t value_of(int rank, size_t index)
{
    return ((uint32_t)index * 2654435761U + 1) * (uint32_t)(rank + 1);
}

/* Checks a block of the result against a block of rank 0's input, times `factor`. */
static void check_block(const buffers_t *b, int block, int of_block, int factor)
{
    const uint32_t *got = b->dst + (size_t)block * b->count;
    uint32_t wanted = value_of(0, (size_t)of_block * b->count) * (uint32_t)factor;
    uint32_t stride = (value_of(0, 1) - value_of(0, 0)) * (uint32_t)factor;
    for (size_t i = 0; i < b->count; i++, wanted += stride)
        if (got[i] != wanted)
            FAIL("element %zu of block %d is wrong, with %s", i, block, last_algorithm(me.world));
}

static tutti_status_t call(buffers_t *b, tutti_collective_t collective, int root)
{
    const tutti_type_t type = TUTTI_UINT32;
    tutti_team_t *team = me.world;
    size_t all = b->count * (size_t)me.size;
    switch (collective) {
    case TUTTI_BROADCAST:
        if (me.rank == root)
            memcpy(b->dst, b->src, all * sizeof(uint32_t));
        return tutti_broadcast(team, b->dst, all, type, root, NULL);
    case TUTTI_ALLREDUCE:
        return tutti_allreduce(team, b->src, b->dst, all, type, TUTTI_SUM, NULL);
    case TUTTI_REDUCE:
        return tutti_reduce(team, b->src, b->dst, all, type, TUTTI_SUM, root, NULL);
    case TUTTI_SCAN:
        return tutti_scan(team, b->src, b->dst, all, type, TUTTI_SUM, NULL);
    case TUTTI_EXSCAN:
        return tutti_exscan(team, b->src, b->dst, all, type, TUTTI_SUM, NULL);
    case TUTTI_REDUCE_SCATTER:
        return tutti_reduce_scatter(team, b->src, b->dst, b->count, type, TUTTI_SUM, NULL);
    case TUTTI_ALLGATHER:
        return tutti_allgather(team, b->src, b->dst, b->count, type, NULL);
    case TUTTI_ALLTOALL:
        return tutti_alltoall(team, b->src, b->dst, b->count, type, NULL);
    case TUTTI_GATHER:
        return tutti_gather(team, b->src, b->dst, b->count, type, root, NULL);
    case TUTTI_SCATTER:
        return tutti_scatter(team, b->src, b->dst, b->count, type, root, NULL);
    case TUTTI_REDUCE_SCATTERV:
        return tutti_reduce_scatterv(team, b->src, b->dst, b->counts, type, TUTTI_SUM, NULL);
    case TUTTI_ALLGATHERV:
        return tutti_allgatherv(team, b->src, b->dst, b->counts, NULL, type, NULL);
    case TUTTI_ALLTOALLV:
        return tutti_alltoallv(team, b->src, b->counts, NULL, b->dst, b->counts, NULL, type, NULL);
    case TUTTI_GATHERV:
        return tutti_gatherv(team, b->src, b->count, b->dst, b->counts, NULL, type, root, NULL);
    case TUTTI_SCATTERV:
        return tutti_scatterv(team, b->src, b->counts, NULL, b->dst, b->count, type, root, NULL);
    default:
        return tutti_barrier(team, NULL);
    }
}

static void check_result(const buffers_t *b, tutti_collective_t collective, int root)
{
    const collective_traits_t *traits = &collective_traits[collective];
    int ranks = collective_contributors(collective, me.rank, me.size);
    if (collective == TUTTI_BARRIER || (traits->to_root && me.rank != root) || ranks == 0)
        return;
    int factor = traits->reduces ? ranks * (ranks + 1) / 2 : root + 1;
    bool is_personal = collective == TUTTI_ALLTOALL || collective == TUTTI_ALLTOALLV;
    if (!traits->is_vector && (traits->reduces || traits->from_root)) {
        check_block(b, 0, me.rank, factor);
        return;
    }
    for (int block = 0; block < me.size; block++)
        if (traits->is_vector)
            check_block(b, block, block, factor);
        else
            check_block(b, block, is_personal ? me.rank : 0, block + 1);
}

/* `collectives` has a bit for each. */
static void run_collectives(unsigned collectives, size_t block_bytes)
{
    size_t bytes = block_bytes * (size_t)me.size;
    buffers_t b = {.count = block_bytes / sizeof(uint32_t),
                   .src = must_malloc(bytes),
                   .dst = must_malloc(bytes)};
    for (int rank = 0; rank < me.size; rank++)
        b.counts[rank] = b.count;
    for (size_t i = 0; i < bytes / sizeof(uint32_t); i++)
        b.src[i] = value_of(me.rank, i);
    for (tutti_collective_t collective = 0; collective < TUTTI_SEND; collective++) {
        if (!(collectives & TUTTI_BIT(collective)))
            continue;
        int root = me.size / 3;
        text_format(me.doing, sizeof(me.doing), "%s of blocks of %zu bytes",
                    collective_traits[collective].name, block_bytes);
        memset(b.dst, 0, bytes);
        OK(call(&b, collective, root));
        check_result(&b, collective, root);
    }
    me.doing[0] = '\0';
    free(b.src);
    free(b.dst);
}

/* ---- Counts ---- */

/* In KiB: the address space that the heaps take, this rank's and its peers'. */
static long mapped_heaps(void)
{
    unsigned long bytes = 0;
    for (const char *line = read_text("/proc/self/maps"); *line; line = strchr(line, '\n') + 1) {
        char *end;
        unsigned long start = strtoul(line, &end, 16);
        if (memmem(line, (size_t)(strchr(line, '\n') - line), "memfd:tutti", 11))
            bytes += strtoul(end + 1, NULL, 16) - start;
    }
    return (long)(bytes / KIB);
}

/* Enough for the handshakes that rank 0 and a host's leader take at once, and for no more. */
static void join_with_few_descriptors(void)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, limit.rlim_max}) == 0);
    OK(join("TEAM_LIBS=shm,hier\nLOG_LEVEL=debug", &me.world));
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

/* After every peer has written to it, rank 0 waits for one of them for many passes. */
static void let_rank_0_poll(void)
{
    char byte = 0;
    tutti_request_t *request;
    if (me.rank == 0) {
        OK(tutti_recv(me.world, &byte, 1, TUTTI_INT8, 1, 0, TUTTI_CALL(.request = &request)));
        for (int pass = 0; pass < IDLE_PASSES; pass++)
            CHECK(tutti_test(request) == TUTTI_IN_PROGRESS);
        OK(tutti_send(me.world, &byte, 1, TUTTI_INT8, 1, 0, NULL));
        finish(request);
    } else if (me.rank == 1) {
        OK(tutti_recv(me.world, &byte, 1, TUTTI_INT8, 0, 0, NULL));
        OK(tutti_send(me.world, &byte, 1, TUTTI_INT8, 0, 0, NULL));
    }
    OK(tutti_barrier(me.world, NULL));
}

/* The figures are in KiB. */
TEST(a_rank_holds_and_polls_only_what_it_uses_of_its_host, .ranks = {8, 64, 192},
     .joins_itself = true, .seconds = 200)
{
    /* The monitor's stack and its arena of malloc, which is twice as large while it is made. */
    const long private_space = 160 << 10;
    sit_in_own_quarter();
    int descriptors = open_descriptors();
    long space = process_figure("VmSize");
    join_with_few_descriptors();
    /* Of each peer, a rank has needed the mailbox and the world's control segment. */
    AT_MOST(mapped_heaps(), 1024 + 384 * me.size);
    if (!SANITIZED)
        AT_MOST(process_figure("VmSize") - space, private_space + 384L * me.size);
    AT_MOST(shared_memory_in_use(), 240 + 4.0 * getpagesize() / KIB);

    /* In a scan each rank reads the vectors of all before it. */
    const unsigned scans = TUTTI_BIT(TUTTI_SCAN) | TUTTI_BIT(TUTTI_EXSCAN);
    run_collectives(~0U, 8);
    run_collectives(scans, 256);
    run_collectives(~scans, me.size > 64 ? 2 * KIB : 4 * KIB);
    /* A neighbour that gets no core for long is gone round, until it has answered. */
    double most_descriptors = descriptors + 7 + 2 * log2(me.size);
    for (int naps = 0; open_descriptors() > most_descriptors && naps < 200; naps++)
        nap(0.1);
    AT_MOST(open_descriptors(), most_descriptors);
    AT_MOST(shared_memory_in_use(), 16 << 10);
    /* What the peers have allocated, which is mostly rings, rounded up to windows. */
    AT_MOST(mapped_heaps(), (8 << 10) * me.size);

    let_rank_0_poll();
    leave_job();
    if (me.rank == 0) {
        double passes = logged_number(" polls in ");
        CHECK(passes >= IDLE_PASSES);
        AT_MOST(logged_number("the shm queue made ") / passes, 9);
    }
}

TEST(packets_stay_long_and_rings_few_on_a_large_host, .ranks = {64}, .joins_itself = true)
{
    enum { BYTES = 1 << 20 };
    OK(join("LOG_LEVEL=debug", &me.world));
    unsigned char *buffer = memset(must_malloc(BYTES), me.rank, BYTES);
    for (int peer = 1; peer < me.size && me.rank == 0; peer++)
        OK(tutti_send(me.world, memset(buffer, 100 + peer, BYTES), BYTES, TUTTI_INT8, peer, 0,
                      NULL));
    if (me.rank > 0) {
        OK(tutti_recv(me.world, buffer, BYTES, TUTTI_INT8, 0, 0, NULL));
        CHECK(buffer[0] == 100 + me.rank && memcmp(buffer, buffer + 1, BYTES - 1) == 0);
    }
    free(buffer);
    OK(tutti_barrier(me.world, NULL));
    leave_job();
    AT_MOST(logged_number(" bytes, through "), 6 * MIB);
    if (me.rank == 0)
        AT_MOST(logged_number(" passes, and wrote "), (me.size - 1) * (double)BYTES / (32 * KIB));
}
