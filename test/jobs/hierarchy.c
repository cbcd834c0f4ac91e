/* Levels of hosts, packages and NUMA nodes. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "coll/traits.h"
#include "harness.h"
#include "model.h"
#include "plan/hierarchy.h"
#include "utils/text.h"

static bool hier_serves(tutti_collective_t collective)
{
    return hierarchy_algorithms[HIERARCHY_LEADERS].collectives & TUTTI_BIT(collective);
}

/* Large enough for more fragments than the pipeline holds at once. */
static void try_every_collective(tutti_team_t *team, uint64_t seed)
{
    size_t size = (size_t)tutti_size(team);
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        for (size_t bytes = 40; bytes < 16 * MIB && hier_serves(collective); bytes *= 530) {
            spec_t spec = model_random(seed = hash_mix(seed, bytes), (int)size, 1);
            bool widens = seed % 3 == 0;
            spec.collective = collective;
            spec.type = widens ? TUTTI_BFLOAT16 : TUTTI_FLOAT32;
            spec.op = seed % 3 == 1 ? TUTTI_SUM : TUTTI_AVG;
            spec.count = bytes / 4 / (collective_traits[collective].is_vector ? 1 : size) + 1;
            spec.flags = 0;
            OK(model_try(team, &spec));
            SAYS(last_algorithm(team), "hier/");
        }
}

TEST(long_calls_pass_through_the_levels_in_fragments, .hosts = {"0011", "000122", "01010"},
     .on = TCP, .joins_itself = true, .seeds = 2)
{
    OK(join(me.seed ? "TUNE=hier; hier/split" : "TUNE=hier/leaders", &me.world));
    try_every_collective(me.world, (uint64_t)me.seed);
}

static void try_split(const spec_t *spec)
{
    OK(model_try(me.world, spec));
    SAYS(last_algorithm(me.world), "hier/split");
}

/* Equal hosts in and out of order, and unequal ones with ranks beyond the last rail. The shortest
 * blocks leave some rails without data, and the types have accumulators of 1 to 16 bytes. */
TEST(the_rails_share_blocks_of_any_length_and_type, .hosts = {"000111", "012021", "0110100"},
     .on = TCP, .settings = "TUNE=hier/split", .quick = true)
{
    static const tutti_collective_t collectives[] = {TUTTI_ALLGATHER, TUTTI_ALLGATHERV,
                                                     TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTERV};
    static const spec_t kinds[] = {
        {.type = TUTTI_INT32, .op = TUTTI_SUM, .count = 0},
        {.type = TUTTI_UINT8, .op = TUTTI_MAX, .count = 1},
        {.type = TUTTI_BFLOAT16, .op = TUTTI_SCALED_SUM, .count = 1001},
        {.type = TUTTI_FLOAT32, .op = TUTTI_AVG, .count = 7},
        {.type = TUTTI_INT64, .op = TUTTI_AVG, .count = 77},
        {.type = TUTTI_UINT8, .op = TUTTI_CUSTOM, .count = 50, .commutative = true}};
    uint64_t seed = 0;
    for (size_t i = 0; i < COUNT_OF(collectives) * COUNT_OF(kinds); i++)
        for (placement_t placement = APART; placement <= AT_THE_FRONT; placement++) {
            spec_t spec = kinds[i % COUNT_OF(kinds)];
            spec.collective = collectives[i / COUNT_OF(kinds)];
            spec.placement = placement;
            spec.seed = ++seed;
            try_split(&spec);
        }
    /* A result at the front must not overwrite the input of a later fragment. */
    try_split(&(spec_t){TUTTI_REDUCE_SCATTER, TUTTI_INT64, TUTTI_SUM, .count = 50000,
                        .placement = AT_THE_FRONT});
}

static void or_and_look(void *out, const void *left, const void *right, size_t count, void *seen)
{
    uint64_t any = 0;
    for (size_t i = 0; i < count; i++)
        any |= ((uint64_t *)out)[i] = ((const uint64_t *)left)[i] | ((const uint64_t *)right)[i];
    *(uint64_t *)seen |= any;
}

/* The first fragment cannot end while the last host stays away. That host comes only once the
 * second host has reduced the mark which rank 0 has in its second fragment. */
TEST(a_fragment_crosses_while_the_one_before_is_held_up, .hosts = {"00123"}, .on = TCP,
     .settings = "TUNE=allreduce:ucx/recursive_doubling@2; allreduce:hier/leaders")
{
    const size_t fragment = HIERARCHY_FRAGMENT_BYTES / sizeof(uint64_t);
    uint64_t *data =
        memset(must_malloc(2 * HIERARCHY_FRAGMENT_BYTES), 0, 2 * HIERARCHY_FRAGMENT_BYTES);
    uint64_t seen = 0;
    const tutti_reducer_t reducer = {or_and_look, &seen, sizeof(uint64_t), true};
    _Atomic uint64_t *has_crossed = &me.common->words[0];
    tutti_request_t *request;
    OK(tutti_allreduce(me.world, data, data, 2 * fragment, TUTTI_UINT64, TUTTI_BOR, NULL));
    data[fragment] = me.rank == 0; /* that call has made the sub-teams */
    while (me.rank == 4 && !*has_crossed)
        nap(0.001);
    OK(tutti_allreduce(me.world, data, data, 2 * fragment, TUTTI_UINT8, TUTTI_CUSTOM,
                       TUTTI_CALL(.reducer = &reducer, .request = &request)));
    while (me.rank == 2 && !seen)
        CHECK(tutti_wait_for(request, 0.001) == TUTTI_IN_PROGRESS);
    if (me.rank == 2)
        *has_crossed = true;
    finish(request);
    SAYS(last_algorithm(me.world), "hier/leaders");
    CHECK(data[0] == 0 && data[fragment] == 1);
    free(data);
}

TEST(any_rank_may_be_the_root_of_any_sub_team, .hosts = {"0011012", "00101"}, .on = TCP,
     .settings = "TUNE=hier", .quick = true)
{
    tutti_team_t *team;
    OK(tutti_team_split(me.world, me.rank == 1 ? -1 : 0, -me.rank, &team, NULL));
    for (int root = 0; team && root < tutti_size(team); root++)
        for (placement_t placement = APART; placement <= IN_PLACE; placement++) {
            OK(model_try(team, &(spec_t){TUTTI_REDUCE, TUTTI_FLOAT16, TUTTI_SCALED_SUM, 999, root,
                                         .placement = placement}));
            OK(model_try(team, &(spec_t){TUTTI_REDUCE, TUTTI_FLOAT64, TUTTI_AVG, 9999, root,
                                         .placement = placement}));
            OK(model_try(team,
                         &(spec_t){TUTTI_BROADCAST, TUTTI_INT8, .count = 9999, .root = root}));
            SAYS(last_algorithm(team), "hier/");
            for (int i = 0; i < 4; i++) {
                OK(model_try(team, &(spec_t){i % 2 ? TUTTI_GATHER : TUTTI_SCATTER, TUTTI_INT16,
                                             .count = i / 2 ? 999 : 0, .root = root,
                                             .placement = placement}));
                SAYS(last_algorithm(team), "hier/");
            }
        }
    OK(tutti_team_destroy(team));
}

TEST(small_and_large_blocks_of_an_alltoallv_are_checked, .hosts = {"0011"}, .on = TCP,
     .settings = "TUNE=hier", .seeds = 4)
{
    static char src[4000];
    static char dst[4000];
    size_t sent[4] = {0};
    size_t expected[4] = {0};
    sent[3] = me.rank != 1 ? 0 : me.seed % 2 ? 1000 : 10;
    expected[1] = me.rank != 3 ? 0 : me.seed / 2 ? 2000 : 20;
    tutti_status_t status =
        tutti_alltoallv(me.world, src, sent, NULL, dst, expected, NULL, TUTTI_INT8, NULL);
    FAILS(status == TUTTI_OK ? tutti_barrier(me.world, NULL) : status, TUTTI_ERR_MISMATCH,
          "sizes differ", me.seed % 2 ? "sent 1000 bytes" : "sent 10 bytes");
}

/* ---- Many calls in flight ---- */

/* Enough to use every slot twice. */
enum { MANY = 2 * TUTTI_MAX_SLOTS + 8 };

typedef struct {
    model_t *models[MANY];
    tutti_request_t *requests[MANY];
} batch_t;

/* Mostly small calls, and some of several fragments. A barrier would wait for all before it. */
static void post_mixed_calls(batch_t *batch, uint64_t seed)
{
    for (int i = 0; i < MANY; i++) {
        spec_t spec;
        do
            spec = model_random(seed = hash_mix(seed, 1), me.size, 4 * KIB);
        while (!hier_serves(spec.collective) || spec.collective == TUTTI_BARRIER);
        if (i % 8 == 1)
            spec.count = 3 * MIB / type_infos[spec.type].size / (size_t)(2 * me.size);
        if (i == 1)
            spec = (spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = MIB + 1};
        spec.flags = 0;
        spec.commutative = true;
        batch->models[i] = model_new(me.world, &spec);
    }
    for (int i = 0; i < MANY; i++)
        OK(model_call(batch->models[i], &batch->requests[i], NULL, NULL));
}

static void try_mixed_calls(uint64_t seed)
{
    batch_t batch;
    post_mixed_calls(&batch, seed);
    for (int waited = 0; waited < MANY; waited++) {
        int i = me.rank % 2 ? MANY - 1 - waited : waited;
        finish(batch.requests[i]);
        model_check(batch.models[i]);
        model_free(batch.models[i]);
    }
    SAYS(last_algorithm(me.world), "hier/");
}

/* Whether a rank's input to a call is its result of the call before. */
static bool chains(int rank, int call)
{
    return call > 0 && hash_mix((uint64_t)rank, (uint64_t)call) % 4 == 0;
}

/* A chained call waits for the one before it while later calls start, so each rank starts them in
 * an order of its own. */
static void try_chains_that_differ_between_ranks(size_t count)
{
    uint64_t *inputs = must_malloc(MANY * count * sizeof(uint64_t));
    uint64_t *results =
        memset(must_malloc(MANY * count * sizeof(uint64_t)), 0, MANY * count * sizeof(uint64_t));
    tutti_request_t *requests[MANY];
    for (size_t i = 0; i < MANY * count; i++)
        inputs[i] = hash_mix((uint64_t)me.rank, i);
    for (int call = 0; call < MANY; call++) {
        size_t at = (size_t)call * count;
        OK(tutti_allreduce(me.world, chains(me.rank, call) ? &results[at - count] : &inputs[at],
                           &results[at], count, TUTTI_UINT64, TUTTI_SUM,
                           TUTTI_CALL(.request = &requests[call])));
    }
    for (int call = 0; call < MANY; call++)
        finish(requests[call]);
    for (size_t i = 0; i < MANY * count; i++) {
        uint64_t expected = 0;
        for (int rank = 0; rank < me.size; rank++)
            expected +=
                chains(rank, (int)(i / count)) ? results[i - count] : hash_mix((uint64_t)rank, i);
        CHECK(results[i] == expected);
    }
    SAYS(last_algorithm(me.world), "hier/");
    free(inputs);
    free(results);
}

/* The first of these calls also make the sub-teams. */
static void try_many_in_flight(void)
{
    try_mixed_calls((uint64_t)me.seed);
    try_chains_that_differ_between_ranks(3);
    try_chains_that_differ_between_ranks(TUTTI_SMALL_CALL_BYTES / sizeof(uint64_t) + 1);
}

TEST(many_calls_pass_through_the_levels_at_once, .hosts = {"0011", "01001"}, .on = TCP,
     .joins_itself = true, .seeds = 2, .quick = true)
{
    OK(join(me.seed ? "TUNE=hier; hier/split" : "TUNE=hier/leaders", &me.world));
    try_many_in_flight();
}

/* Odd ranks hold the first alltoallv back until the allreduce has ended. With seed 0 the allreduce
 * must not wait for the sub-team that even ranks have begun for that alltoallv. With seed 1 odd
 * ranks send a second alltoallv's blocks first, which must not be taken for those of the first. */
TEST(ranks_may_start_the_hierarchys_calls_in_different_orders, .hosts = {"0011"}, .on = TCP,
     .settings = "TUNE=hier", .seeds = 2)
{
    enum { RANKS = 4, BLOCK = 100, ALL = RANKS * BLOCK };
    const size_t counts[RANKS] = {BLOCK, BLOCK, BLOCK, BLOCK};
    int sums[ALL];
    int own[2][ALL];
    int received[2][ALL];
    tutti_request_t *requests[3];
    for (int i = 0; i < ALL; i++) {
        sums[i] = i;
        own[0][i] = RANKS * i;
        own[1][i] = -i - 1;
    }
    if (me.seed)
        OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALLV, TUTTI_INT32, .count = BLOCK}));
    OK(tutti_allreduce(me.world, sums, sums, ALL, TUTTI_INT32, TUTTI_SUM,
                       TUTTI_CALL(.request = &requests[2])));
    for (int call = 0; call <= me.seed; call++)
        OK(tutti_alltoallv(me.world, call == 0 && me.rank % 2 ? sums : own[call], counts, NULL,
                           received[call], counts, NULL, TUTTI_INT32,
                           TUTTI_CALL(.request = &requests[call])));
    finish(requests[2]);
    for (int call = 0; call <= me.seed; call++) {
        finish(requests[call]);
        for (int i = 0; i < ALL; i++)
            CHECK(received[call][i] == own[call][me.rank * BLOCK + i % BLOCK]);
    }
    SAYS(last_algorithm(me.world), "hier/");
}

TEST(an_alltoallv_in_place_saves_input_of_several_fragments, .hosts = {"0011"}, .on = TCP,
     .settings = "TUNE=hier")
{
    for (size_t count = 100; count <= 3 * MIB; count *= 13)
        OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALLV, TUTTI_INT8, .count = count,
                                         .placement = IN_PLACE, .seed = count}));
    SAYS(last_algorithm(me.world), "hier/");
}

/* The last rank never joins the calls. With seed 0 they are then still making sub-teams. */
TEST(a_failure_ends_every_call_in_the_hierarchy, .hosts = {"0011"}, .on = TCP, .joins_itself = true,
     .seeds = 4, .quick = true)
{
    bool dies = me.seed == 2;
    batch_t batch;
    OK(join(me.seed == 3 ? "TUNE=hier; hier/split" : "TUNE=hier", &me.world));
    if (me.seed)
        OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALLV, TUTTI_INT32, .count = 100}));
    meet();
    if (me.rank == me.size - 1) {
        meet();
        if (dies)
            die(SIGKILL);
        OK(tutti_team_abort(me.world, "on purpose"));
        return;
    }
    post_mixed_calls(&batch, 1);
    CHECK(tutti_wait_for(batch.requests[1], 0.1) == TUTTI_IN_PROGRESS);
    meet();
    tutti_status_t failure = dies ? TUTTI_ERR_PEER_LOST : TUTTI_ERR_ABORTED;
    FAILS(tutti_wait(batch.requests[1]), failure, dies ? "rank 3" : "on purpose");
    for (int i = 0; i < MANY; i++) {
        /* Some calls, such as a broadcast, can end on this rank without the last one. */
        tutti_status_t status = tutti_wait(batch.requests[i]);
        CHECK(status == TUTTI_OK || status == failure);
        (status == TUTTI_OK ? model_check : model_check_guards)(batch.models[i]);
        OK(tutti_request_free(batch.requests[i]));
        model_free(batch.models[i]);
    }
}

TEST(a_small_call_overtakes_a_large_one_in_the_hierarchy, .hosts = {"0011"}, .on = TCP,
     .settings = "TUNE=hier")
{
    const size_t count = 16 * MIB;
    int *large = must_malloc(count * sizeof(int));
    int64_t small = me.rank + 1;
    tutti_request_t *request;
    for (size_t i = 0; i < count; i++)
        large[i] = (int)i;
    model_sum(me.world);
    OK(tutti_allreduce(me.world, large, large, count, TUTTI_INT32, TUTTI_SUM,
                       TUTTI_CALL(.request = &request)));
    OK(tutti_allreduce(me.world, &small, &small, 1, TUTTI_INT64, TUTTI_SUM, NULL));
    CHECK(small == 10 && tutti_test(request) == TUTTI_IN_PROGRESS);
    finish(request);
    SAYS(last_algorithm(me.world), "hier/");
    for (size_t i = 0; i < count; i++)
        CHECK(large[i] == me.size * (int)i);
    free(large);
}

/* ---- Packages and NUMA nodes ---- */

/* Binds the rank to one core, and shows hwloc a machine of two packages of two nodes in which that
 * core is the one of the given node. */
static void sit_on_node(int node)
{
    cpu_set_t cores;
    int core = sched_getcpu();
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    CHECK(sched_setaffinity(0, sizeof(cores), &cores) == 0);
    /* hwloc sorts objects by their cores, so the node is chosen by its number. */
    setenv("HWLOC_SYNTHETIC",
           text("pack:2(indexes=%d,%d) numa:2(indexes=%d,%d,%d,%d) pu:1(indexes=%d,%d,%d,%d)",
                node / 2, 1 - node / 2, node, node ^ 1, node ^ 2, node ^ 3, core, core + 1,
                core + 2, core + 3),
           true);
}

static int count_levels(void)
{
    int count = 0;
    for (const char *at = own_stderr(); (at = strstr(at, "hier cuts")) != NULL; at++)
        count++;
    return count;
}

TEST(packages_and_nodes_are_levels_too, .hosts = {"00000000", "000001"}, .on = TCP,
     .joins_itself = true)
{
    const int nodes[] = {0, 2, 0, 1, 2, 3, 1, 3};
    sit_on_node(nodes[me.rank]);
    OK(join("TUNE=hier\nLOG_LEVEL=debug", &me.world));

    try_every_collective(me.world, 7);
    if (me.rank == 0) {
        SAYS(own_stderr(),
             me.size == 6 ? "hier cuts 5 ranks into 2 packages"
                          : "hier cuts 8 ranks into 2 packages",
             "into 2 NUMA nodes");
        CHECK(count_levels() == (me.size == 6 ? 3 : 2));
    }
}

/* It sees a machine of which it cannot tell the parts. */
TEST(an_unbound_rank_leaves_the_others_their_levels, .ranks = {8}, .joins_itself = true, .seeds = 3)
{
    const int nodes[] = {0, 2, 0, 1, 2, 3, 1, 3};
    if (me.rank == 3 * me.seed)
        setenv("HWLOC_SYNTHETIC", "pack:2(indexes=40000,40001) numa:1(indexes=40000,40001) pu:1",
               true);
    else
        sit_on_node(nodes[me.rank]);
    OK(join("TUNE=hier\nLOG_LEVEL=debug", &me.world));
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 9999}));
    OK(model_try(me.world, &(spec_t){TUTTI_ALLGATHER, TUTTI_INT32, .count = 99}));
    if (me.rank == 1)
        SAYS(own_stderr(), "hier cuts 8 ranks into 2 packages", "hier cuts 4 ranks into 2 NUMA");
}

TEST(many_calls_pass_through_packages_and_nodes_at_once, .ranks = {7}, .joins_itself = true)
{
    const int nodes[] = {0, 2, 0, 1, 2, 3, 1};
    sit_on_node(nodes[me.rank]);
    OK(join("TUNE=hier\nLOG_LEVEL=debug", &me.world));
    try_many_in_flight();
    CHECK(count_levels() == 2);
}

static const char *needs_numa(void)
{
    return access("/proc/self/numa_maps", R_OK) == 0 ? NULL : "this kernel has no NUMA";
}

/* A rank sees the preferences of its peers' heaps too, in the parts that it has mapped. */
static int own_mappings_on_node_0(void)
{
    char *maps = strdup(read_text("/proc/self/maps"));
    char *policies = strdup(read_text("/proc/self/numa_maps"));
    CHECK(maps && policies);
    ino_t heap = shared_heap().st_ino;
    int count = 0;
    for (char *rest = maps, *line; (line = strsep(&rest, "\n")) != NULL;)
        if (strstr(line, text(" %lu ", (unsigned long)heap)))
            count += strstr(policies, text("%lx prefer:0 ", strtoul(line, NULL, 16))) != NULL;
    free(maps);
    free(policies);
    return count;
}

/* Node 0 is the one that every machine has, so only what is meant for it can be seen. */
TEST(shared_memory_lies_on_the_node_that_reads_it, .ranks = {2}, .joins_itself = true,
     .skip = needs_numa)
{
    sit_on_node(me.rank ? 3 : 0);
    OK(join(NULL, &me.world));
    OK(model_try(me.world, &(spec_t){TUTTI_ALLTOALLV, TUTTI_INT32, .count = 5000}));
    int own_on_node_0 = own_mappings_on_node_0();
    CHECK(me.rank == 0 ? own_on_node_0 == 0
                       : own_on_node_0 >= 2); /* the control segment and the ring */
}
