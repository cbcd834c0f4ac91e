/* The shm library: slots, staging, and what lost ranks leave behind. */
#include <sys/resource.h>

#include "model.h"

/* ---- Calls whose buffers the test places ---- */

/* An allreduce, allgather, or gather or reduce to the last rank, of int32. */
typedef struct {
    tutti_collective_t collective;
    int id; /* makes its values its own */
    size_t count;
    int32_t *src, *dst;
    tutti_request_t *request;
} call_t;

static int32_t value_of(const call_t *call, int rank, size_t index)
{
    return (int32_t)((index * 31 + (size_t)call->id * 7919) % 1000003) * (rank + 1);
}

static size_t result_count(const call_t *call)
{
    return call->count * (collective_traits[call->collective].reduces ? 1 : (size_t)me.size);
}

static void post(call_t *call)
{
    tutti_team_t *team = me.world;
    for (size_t i = 0; i < call->count; i++)
        call->src[i] = value_of(call, me.rank, i);
    const tutti_call_t *how = TUTTI_CALL(.request = &call->request, .timeout = 20);
    if (call->collective == TUTTI_ALLGATHER)
        OK(tutti_allgather(team, call->src, call->dst, call->count, TUTTI_INT32, how));
    else if (call->collective == TUTTI_GATHER)
        OK(tutti_gather(team, call->src, call->dst, call->count, TUTTI_INT32, me.size - 1, how));
    else if (call->collective == TUTTI_ALLREDUCE)
        OK(tutti_allreduce(team, call->src, call->dst, call->count, TUTTI_INT32, TUTTI_SUM, how));
    else
        OK(tutti_reduce(team, call->src, call->dst, call->count, TUTTI_INT32, TUTTI_SUM,
                        me.size - 1, how));
}

static int32_t expected(const call_t *call, size_t index)
{
    if (!collective_traits[call->collective].reduces)
        return value_of(call, (int)(index / call->count), index % call->count);
    int32_t sum = 0;
    for (int rank = 0; rank < me.size; rank++)
        sum += value_of(call, rank, index);
    return sum;
}

static void wait_and_check(call_t *call)
{
    finish(call->request);
    if (collective_traits[call->collective].to_root && me.rank != me.size - 1)
        return;
    for (size_t i = 0; i < result_count(call); i++)
        if (call->dst[i] != expected(call, i))
            FAIL("element %zu of call %d (%s of %zu) is %d and not %d", i, call->id,
                 collective_traits[call->collective].name, call->count, call->dst[i],
                 expected(call, i));
}

/* Ends the job, and reads from its debug log how many calls took a small pooled ring. */
static long leave_and_count_fallbacks(void)
{
    leave_job();
    return (long)logged_number(" release counters; ");
}

/* ---- Calls in flight ---- */

TEST(calls_of_mixed_sizes_are_right_with_many_in_flight, .ranks = {2, 3, 5}, .quick = true)
{
    enum { ROUNDS = 6, CALLS = 40 };
    const size_t sizes[] = {64, 2 * KIB, 12 * KIB, 60 * KIB, 300 * KIB};
    for (uint64_t round = 0; round < ROUNDS; round++) {
        model_t *models[CALLS];
        tutti_request_t *requests[CALLS];
        for (uint64_t i = 0; i < CALLS; i++) {
            uint64_t seed = hash_mix(round, i);
            spec_t spec = model_random(seed, me.size, sizes[seed % COUNT_OF(sizes)]);
            models[i] = model_new(me.world, &spec);
        }
        for (int i = 0; i < CALLS; i++)
            OK(model_call(models[i], &requests[i], NULL, NULL));
        for (int i = CALLS - 1; i >= 0; i--) {
            OK(tutti_wait(requests[i]));
            model_check(models[i]);
            OK(tutti_request_free(requests[i]));
            model_free(models[i]);
        }
    }
}

/* Each rank puts some results over the input of an earlier call, and so holds other calls back than
 * its peers do. `counts` are those that the calls choose from. */
static void run_with_overlaps(int32_t *memory, const size_t *counts, size_t choices, uint64_t seed)
{
    enum { CALLS = 24 };
    const tutti_collective_t collectives[] = {TUTTI_ALLREDUCE, TUTTI_REDUCE, TUTTI_ALLGATHER};
    size_t room = counts[choices - 1];
    call_t calls[CALLS];
    bool is_covered[CALLS] = {false};
    for (int i = 0; i < CALLS; i++) {
        uint64_t common = hash_mix(seed, (uint64_t)i);
        uint64_t own = hash_mix(common, (uint64_t)me.rank);
        call_t *call = &calls[i];
        *call = (call_t){.collective = collectives[common % COUNT_OF(collectives)],
                         .id = i + (int)(seed % 100),
                         .count = counts[(common >> 8) % choices],
                         .src = memory + 2 * (size_t)i * room,
                         .dst = memory + (2 * (size_t)i + 1) * room};
        if (call->collective == TUTTI_ALLGATHER)
            call->count = divide_up(call->count, 2 * (size_t)me.size);
        int earlier = i - 1 - (int)(own % 6);
        if (earlier >= 0 && !is_covered[earlier] && (own >> 8) % 2) {
            is_covered[earlier] = true;
            call->dst = calls[earlier].src;
        }
        post(call);
    }
    for (int i = 0; i < CALLS; i++)
        wait_and_check(&calls[i]);
}

TEST(ranks_may_start_calls_in_different_orders_wherever_they_stage_them, .ranks = {2, 3},
     .quick = true)
{
    /* In the cell; in the team's ring, by each algorithm; and in a pooled one, in one step or more.
     */
    const size_t counts[] = {8, 400, 3000, 7000, 16000, 24000, 80000};
    const size_t bytes = 48 * counts[COUNT_OF(counts) - 1] * sizeof(int32_t);
    int32_t *unshared = must_malloc(bytes);
    void *shared;
    OK(tutti_alloc(me.world, bytes, TUTTI_MEMORY_HOST, &shared));
    /* Peers read the buffers of no rank in place, then of the first, and then of all. */
    const int sharing_ranks[] = {0, 1, me.size};
    uint64_t seed = 0;
    for (size_t supply = 0; supply < COUNT_OF(sharing_ranks); supply++) {
        int32_t *memory = me.rank < sharing_ranks[supply] ? shared : unshared;
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            run_with_overlaps(memory, &counts[i], 1, seed++);
            run_with_overlaps(memory, counts, i + 1, seed++);
        }
    }
    OK(tutti_free(shared));
    free(unshared);
}

/* ---- The fallback for the team's ring ---- */

/* Rank 0 runs gathers ahead of an earlier allreduce, and they fill its ring: the team's, or with
 * the second seed a pooled one. Their root reads them only after the allreduce, which therefore
 * must not wait for them. */
TEST(a_call_does_not_wait_for_staging_that_later_calls_have_filled, .ranks = {3},
     .joins_itself = true, .seeds = 2, .quick = true)
{
    enum { MAX_HELD = 25000, MAX_GATHERS = 4, ALL_BLOCKS = 65536, ROOT = 2 };
    static int32_t blocks[ALL_BLOCKS];
    static int32_t gathered[3 * ALL_BLOCKS];
    static int32_t held_dst[MAX_HELD];
    int32_t first[2];
    size_t gathers = me.seed ? 1 : MAX_GATHERS;
    size_t block = me.seed ? ALL_BLOCKS : 8000;
    pretend_core_cache(256 * KIB);
    OK(join("LOG_LEVEL=debug", &me.world));
    /* On rank 0 the second call overlaps the first. On the root the gathers overlap the second. */
    call_t calls[2 + MAX_GATHERS] = {
        {TUTTI_ALLREDUCE, 0, 1, me.rank == 0 ? held_dst : &first[0], .dst = &first[1]},
        {TUTTI_ALLREDUCE, 1, me.seed ? MAX_HELD : 1000, gathered, .dst = held_dst}};
    for (size_t i = 0; i < gathers; i++)
        calls[2 + i] = (call_t){TUTTI_GATHER, 2 + (int)i, block, blocks + i * block,
                                .dst = me.rank == ROOT ? gathered + 3 * i * block : NULL};
    if (me.rank > 0)
        meet();
    for (size_t i = 0; i < 2 + gathers; i++)
        post(&calls[i]);
    for (size_t i = 0; i < gathers && me.rank == 0; i++)
        OK(tutti_wait(calls[2 + i].request));
    if (me.rank == 0)
        meet();
    for (size_t i = 0; i < 2 + gathers; i++)
        wait_and_check(&calls[i]);
    CHECK(leave_and_count_fallbacks() == !me.seed || me.rank > 0);
}

enum { SLICED_CALLS = 4, FILLING_CALLS = 6, SLICED_COUNT = 7920, GATHERED_COUNT = 5500 };
#define IN_SLICES "TUNE=allreduce:shm/slices"

/* Rank 0 fills its ring with input, and so has no room for the results of its slices. It finds that
 * out only once all ranks have posted, since a team that it had failed would refuse them. */
static void post_more_than_the_team_ring_holds(call_t *calls)
{
    static int32_t buffers[FILLING_CALLS][2][3 * GATHERED_COUNT];
    if (me.rank > 0)
        meet();
    for (int i = 0; i < FILLING_CALLS; i++) {
        bool is_sliced = i < SLICED_CALLS;
        calls[i] = (call_t){is_sliced ? TUTTI_ALLREDUCE : TUTTI_ALLGATHER, i,
                            is_sliced ? SLICED_COUNT : GATHERED_COUNT, buffers[i][0],
                            .dst = buffers[i][1]};
        post(&calls[i]);
    }
    if (me.rank == 0)
        meet();
    meet();
}

TEST(calls_in_flight_may_need_more_than_the_team_ring, .ranks = {3}, .joins_itself = true,
     .quick = true)
{
    enum { ROUNDS = 50 };
    OK(join(IN_SLICES "\nLOG_LEVEL=debug", &me.world));
    long before = shared_memory_in_use();
    for (int round = 0; round < ROUNDS; round++) {
        call_t calls[FILLING_CALLS];
        post_more_than_the_team_ring_holds(calls);
        for (int i = 0; i < FILLING_CALLS; i++)
            wait_and_check(&calls[i]);
        OK(tutti_barrier(me.world, NULL));
    }
    AT_MOST(shared_memory_in_use() - before, FILLING_CALLS * 128);
    CHECK(leave_and_count_fallbacks() >= ROUNDS || me.rank > 0);
}

TEST(blocking_calls_never_need_more_than_the_team_ring, .ranks = {2, 3}, .joins_itself = true)
{
    OK(join("LOG_LEVEL=debug", &me.world));
    for (uint64_t seed = 0; seed < 400; seed++) {
        spec_t spec = model_random(seed, me.size, seed % 2 ? 8 * KIB : 100 * KIB);
        OK(model_try(me.world, &spec));
    }
    CHECK(leave_and_count_fallbacks() == 0);
}

/* ---- Lack of shared memory ---- */

/* The shared heap is a file, so a limit on those keeps a rank from allocating. The first leaves
 * room for a small ring of messages, and the second for nothing. */
#define NO_REGION (128 * KIB)
#define NO_RING (64 * KIB)

static void limit_shared_memory(size_t bytes)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_FSIZE, &limit) == 0);
    limit.rlim_cur = bytes ? bytes : limit.rlim_max;
    CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
}

TEST(a_call_with_nowhere_to_stage_fails_the_team, .ranks = {3}, .settings = IN_SLICES)
{
    call_t calls[FILLING_CALLS];
    limit_shared_memory(me.rank == 0 ? NO_RING : 0);
    post_more_than_the_team_ring_holds(calls);
    if (me.rank == 0)
        FAILS(tutti_wait(calls[0].request), TUTTI_ERR_NO_MEMORY, "shared memory", "in flight",
              "is 64 KiB", "`ulimit -f`");
    /* An allgather has all its input, and may end before the failure is known. */
    for (int i = 0; i < FILLING_CALLS; i++) {
        CHECK(tutti_wait(calls[i].request) != TUTTI_OK || i >= SLICED_CALLS);
        OK(tutti_request_free(calls[i].request));
    }
    limit_shared_memory(0);
}

TEST(a_team_without_a_control_segment_runs_plans, .ranks = {2, 3}, .settings = "TEAM_LIBS=shm")
{
    long before = 0;
    for (int round = 0; round < 10; round++) {
        tutti_team_t *team;
        tutti_team_t *taker; /* of the region that an earlier team has left */
        OK(tutti_team_split(me.world, 0, 0, &taker, NULL));
        limit_shared_memory(me.rank == round % me.size ? NO_REGION : 0);
        OK(tutti_team_split(me.world, 0, 0, &team, NULL));
        limit_shared_memory(0);
        model_sum(team);
        SAYS(last_algorithm(team), "shm/");
        CHECK(!strstr(last_algorithm(team), "inline"));
        OK(tutti_team_destroy(team));
        if (round == 3) /* the same rank lacks memory then as in the last round */
            before = shared_memory_in_use();
        if (round == 9)
            AT_MOST(shared_memory_in_use() - before, 128);
        OK(tutti_team_destroy(taker));
    }
    model_sum(me.world);
    SAYS(last_algorithm(me.world), "shm/inline");
}

/* ---- The end of a team ---- */

TEST(a_new_team_takes_the_region_that_the_last_has_left, .ranks = {2, 3}, .quick = true,
     .settings = "TEAM_LIBS=shm")
{
    for (int round = 0; round < 3; round++) {
        tutti_team_t *team;
        limit_shared_memory(round ? NO_REGION : 0);
        OK(tutti_team_split(me.world, 0, 0, &team, NULL));
        limit_shared_memory(0);
        model_sum(team);
        SAYS(last_algorithm(team), "shm/inline");
        OK(tutti_team_abort(team, "the next must not inherit this"));
        OK(tutti_team_destroy(team));
        meet();
    }
}

static void make_and_destroy_teams(tutti_team_t *parent, int count)
{
    for (int i = 0; i < count; i++) {
        tutti_team_t *team;
        OK(tutti_team_split(parent, 0, 0, &team, NULL));
        model_sum(team);
        OK(tutti_team_destroy(team));
    }
}

TEST(a_late_rank_reads_what_the_root_staged_before_destroying_the_team, .ranks = {2}, .quick = true)
{
    tutti_team_t *team;
    OK(tutti_team_split(me.world, 0, 0, &team, NULL));
    spec_t spec = {TUTTI_BROADCAST, TUTTI_INT32, .count = 400};
    if (me.rank == 0) {
        OK(model_try(team, &spec));
        OK(tutti_team_destroy(team));
    }
    make_and_destroy_teams(me.world, 5);
    if (me.rank == 1) {
        OK(model_try(team, &spec));
        OK(tutti_team_destroy(team));
    }
}

enum { DIES_FIRST, DIES_LAST, EXITS_FIRST, EXITS_LAST, ENDINGS };

static void lose_last_rank(void)
{
    meet();
    if (me.rank == me.size - 1 && (me.seed == DIES_FIRST || me.seed == DIES_LAST))
        die(SIGKILL);
    if (me.rank == me.size - 1)
        exit_with_teams();
    /* The call ends when this rank has heard of the loss. */
    CHECK(tutti_barrier(me.world, NULL) != TUTTI_OK);
}

TEST(a_thousand_teams_that_lose_a_rank_leave_no_memory_behind, .ranks = {3}, .seeds = ENDINGS)
{
    tutti_team_t *teams[1000];
    int count = me.seed == DIES_FIRST || me.soak ? (int)COUNT_OF(teams) : 100;
    tutti_team_t *survivors;
    OK(tutti_team_split(me.world, me.rank == me.size - 1, 0, &survivors, NULL));
    make_and_destroy_teams(survivors, 2);
    long before = shared_memory_in_use();
    for (int i = 0; i < count; i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
    bool lost_first = me.seed == DIES_FIRST || me.seed == EXITS_FIRST;
    if (lost_first)
        lose_last_rank();
    for (int i = 0; i < count && me.rank < me.size - 1; i++)
        OK(tutti_team_destroy(teams[i]));
    if (!lost_first)
        lose_last_rank();
    meet();
    make_and_destroy_teams(survivors, count / 3);
    AT_MOST(shared_memory_in_use() - before, 1024);
    OK(tutti_team_destroy(survivors));
}

TEST(teams_that_cannot_be_made_for_a_lost_rank_leave_no_memory_behind, .ranks = {3})
{
    const int ranks[] = {0, 1, 2};
    lose_last_rank();
    long before = shared_memory_in_use();
    for (int i = 0; i < 50; i++) {
        tutti_team_t *team;
        CHECK(tutti_team_create(me.world, ranks, me.size, &team, NULL) != TUTTI_OK);
    }
    AT_MOST(shared_memory_in_use() - before, 1024);
}

/* The heap outlives a job, so what one leaves there would add up. */
TEST(a_job_that_lost_a_rank_leaves_no_memory_behind, .ranks = {2})
{
    enum { TEAMS = 50 };
    tutti_team_t *teams[TEAMS];
    long before = shared_memory_in_use();
    for (int i = 0; i < TEAMS; i++)
        OK(tutti_team_split(me.world, 0, 0, &teams[i], NULL));
    for (int i = 0; i < TEAMS && me.rank == 0; i++)
        OK(tutti_team_destroy(teams[i]));
    lose_last_rank();
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    AT_MOST(shared_memory_in_use(), before);
}
