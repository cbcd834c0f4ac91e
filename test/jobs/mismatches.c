/* Ranks that make different calls. A rank that needs the data of a peer whose call differs never
 * gets TUTTI_OK, a rank that gets TUTTI_OK has the right data, and every rank learns of the
 * failure.
 *
 * test/project/test_mutants.py takes out the signature checks, and expects the tests whose names
 * begin with "equal_sizes" to fail. */
#include "model.h"

#define BOTH (SHM | UCX)
#define SUM_OF(elements) TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, .count = (elements)

enum { LAST_RANK = -1, CALLS_IN_FLIGHT = 7, SECONDS_TO_LEARN = 3 };

/* The last rank makes the odd call, and all others the usual one. */
typedef struct {
    spec_t usual, odd;
    const char *shown[2]; /* in the error */
} mismatch_t;

static void start_together(void)
{
    meet();
    mark_moment();
    meet();
}

/* A rank that only sent, or made no call, learns of the mismatch from the team's status. */
static void await_mismatch(tutti_team_t *team)
{
    while (tutti_team_status(team) == TUTTI_OK && since_moment() < 20)
        nap(2e-3);
    AT_MOST(since_moment(), SECONDS_TO_LEARN);
    FAILS(tutti_barrier(team, NULL), TUTTI_ERR_MISMATCH, tutti_team_error(team));
}

static bool is_odd(int rank)
{
    return rank == me.size - 1;
}

static spec_t own_call(const mismatch_t *mismatch)
{
    spec_t spec = is_odd(me.rank) ? mismatch->odd : mismatch->usual;
    if (spec.root == LAST_RANK)
        spec.root = me.size - 1;
    return spec;
}

/* Whether this rank's call cannot end without a peer whose call differs. */
static bool needs_other_side(const spec_t *spec)
{
    const collective_traits_t *traits = &collective_traits[spec->collective];
    if (spec->collective == TUTTI_BARRIER)
        return true;
    /* The other side's blocks may be empty. If they are not, model_check rejects their data. */
    if (spec->count == 0 || traits->has_counts)
        return false;
    if (traits->from_root)
        return is_odd(spec->root) != is_odd(me.rank);
    if (traits->to_root)
        return spec->root == me.rank;
    return !traits->is_prefix || is_odd(me.rank);
}

/* Frees the model. */
static void check_outcome(model_t *model, tutti_status_t status, bool must_fail)
{
    if (status == TUTTI_OK && must_fail)
        FAIL("a call that needs a mismatched peer returned TUTTI_OK");
    if (status == TUTTI_OK) {
        model_check(model);
    } else {
        FAILS(status, TUTTI_ERR_MISMATCH, "");
        model_check_guards(model);
    }
    model_free(model);
}

static void call_blocking(tutti_team_t *team, const mismatch_t *mismatch)
{
    spec_t spec = own_call(mismatch);
    model_t *model = model_new(team, &spec);
    start_together();
    check_outcome(model, model_call(model, NULL, NULL, NULL), needs_other_side(&spec));
}

/* Posts all the calls before it waits for any. Bit i of `must_fail` stands for call i. */
static void call_in_flight(tutti_team_t *team, const spec_t *specs, unsigned must_fail)
{
    model_t *models[CALLS_IN_FLIGHT];
    tutti_request_t *requests[CALLS_IN_FLIGHT] = {0};
    tutti_status_t statuses[CALLS_IN_FLIGHT];
    for (int i = 0; i < CALLS_IN_FLIGHT; i++)
        models[i] = model_new(team, &specs[i]);
    start_together();
    for (int i = 0; i < CALLS_IN_FLIGHT; i++)
        statuses[i] = model_call(models[i], &requests[i], NULL, NULL);
    for (int i = CALLS_IN_FLIGHT - 1; i >= 0; i--) {
        if (statuses[i] != TUTTI_OK)
            continue;
        statuses[i] = tutti_wait(requests[i]);
        OK(tutti_request_free(requests[i]));
    }
    for (int i = 0; i < CALLS_IN_FLIGHT; i++)
        check_outcome(models[i], statuses[i], must_fail >> i & 1);
}

/* The calls before and after the mismatch have the usual call's size, and each its own data. */
static void call_among_others(tutti_team_t *team, const mismatch_t *mismatch)
{
    enum { MIDDLE = CALLS_IN_FLIGHT / 2 };
    spec_t specs[CALLS_IN_FLIGHT];
    for (int i = 0; i < CALLS_IN_FLIGHT; i++)
        specs[i] = (spec_t){SUM_OF(mismatch->usual.count), .supply = mismatch->usual.supply,
                            .seed = 100 + (uint64_t)i};
    specs[MIDDLE] = own_call(mismatch);
    call_in_flight(team, specs, (unsigned)needs_other_side(&specs[MIDDLE]) << MIDDLE);
}

/* Each mismatch gets a team of its own. Seed 0 blocks, and seed 1 has several calls in flight. */
static void check_mismatches(const mismatch_t *mismatches, size_t count)
{
    for (const mismatch_t *mismatch = mismatches; mismatch < mismatches + count; mismatch++) {
        tutti_team_t *team;
        OK(tutti_team_split(me.world, 0, 0, &team, NULL));
        if (me.seed == 0)
            call_blocking(team, mismatch);
        else
            call_among_others(team, mismatch);
        await_mismatch(team);
        SAYS(tutti_team_error(team), mismatch->shown[0], mismatch->shown[1], name_of(me.size - 1));
        meet();
        double start = clock_seconds();
        OK(tutti_team_destroy(team));
        AT_MOST(clock_seconds() - start, 2);
    }
    model_sum(me.world);
}

/* ---- With the default algorithms ---- */

TEST(a_mismatch_shows_both_calls_on_every_rank, .ranks = {2, 4}, .hosts = {"0011"},
     .on = BOTH | TCP, .seeds = 2, .quick = true)
{
    static const mismatch_t mismatches[] = {
        {{SUM_OF(2560)},
         {SUM_OF(5120)},
         {"allreduce(2560 x float32, sum)", "allreduce(5120 x float32, sum)"}},
        {{SUM_OF(256000)}, {SUM_OF(512000)}, {"256000 x", "512000 x"}},
        {{SUM_OF(0)}, {SUM_OF(1)}, {"(0 x", "(1 x"}},
        {{SUM_OF(8)}, {TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = 8}, {"float32", " int32"}},
        {{SUM_OF(8)}, {TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_MAX, .count = 8}, {"sum)", "max)"}},
        {{SUM_OF(8)}, {SUM_OF(8), .flags = TUTTI_REPRODUCIBLE}, {"sum)", "reproducible"}},
        {{SUM_OF(8)}, {.collective = TUTTI_BARRIER}, {"allreduce", "barrier"}},
        {{TUTTI_BROADCAST, .count = 8},
         {TUTTI_BROADCAST, .count = 8, .root = LAST_RANK},
         {"root 0", "broadcast(8 bytes, root"}},
        {{TUTTI_BROADCAST, .count = 8, .root = LAST_RANK},
         {TUTTI_BROADCAST, .count = 8},
         {"root 0", "broadcast(8 bytes, root"}},
        {{TUTTI_GATHER, .count = 8}, {TUTTI_ALLTOALLV, .count = 8}, {"gather(", "alltoallv"}},
        {{TUTTI_ALLGATHERV, .count = 999, .seed = 1},
         {TUTTI_ALLGATHERV, .count = 999, .seed = 2},
         {"allgatherv", "checksum"}},
        /* These two take different slots, so that the calls after them meet the wrong ones. */
        {{SUM_OF(1)}, {SUM_OF(4000000)}, {"(1 x", "4000000 x"}},
    };
    check_mismatches(mismatches, COUNT_OF(mismatches));
}

TEST(calls_in_flight_that_one_rank_swaps_both_fail, .ranks = {2, 3}, .hosts = {"0011"},
     .on = BOTH | TCP, .seeds = 2)
{
    spec_t specs[CALLS_IN_FLIGHT];
    for (int i = 0; i < CALLS_IN_FLIGHT; i++)
        specs[i] = (spec_t){SUM_OF(me.seed ? 100000 : 8), .seed = (uint64_t)i};
    specs[is_odd(me.rank) ? 2 : 3].op = TUTTI_MAX;
    call_in_flight(me.world, specs, 1 << 2 | 1 << 3);
    await_mismatch(me.world);
    SAYS(tutti_team_error(me.world), "sum)", "max)");
}

TEST(no_call_after_a_surplus_one_succeeds, .ranks = {2, 3}, .hosts = {"0011"}, .on = BOTH | TCP,
     .seeds = 2)
{
    enum { CALLS = 50 };
    static int surplus[1 << 20];
    int values[CALLS];
    tutti_request_t *requests[CALLS + 1] = {0};
    start_together();
    if (is_odd(me.rank))
        tutti_broadcast(me.world, surplus, me.seed ? COUNT_OF(surplus) : 1, TUTTI_INT32, 0,
                        TUTTI_CALL(.request = &requests[CALLS]));
    for (int i = 0; i < CALLS; i++) {
        values[i] = i;
        tutti_allreduce(me.world, &values[i], &values[i], 1, TUTTI_INT32, TUTTI_SUM,
                        TUTTI_CALL(.request = &requests[i]));
    }
    for (int i = 0; i <= CALLS; i++) {
        if (requests[i])
            FAILS(tutti_wait(requests[i]), TUTTI_ERR_MISMATCH, "different calls");
        OK(tutti_request_free(requests[i]));
    }
    await_mismatch(me.world);
}

TEST(two_of_three_ranks_go_out_of_step, .ranks = {3}, .on = BOTH)
{
    for (int step = 0; step < 100; step++)
        model_sum(me.world);
    start_together();
    int value = me.rank;
    if (me.rank == 0) {
        FAILS(tutti_allreduce(me.world, &value, &value, 1, TUTTI_INT32, TUTTI_SUM, NULL),
              TUTTI_ERR_MISMATCH, "as #101, but");
    } else if (me.rank == 1) {
        FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_MISMATCH, "as #101, but");
    } else {
        FAILS(tutti_broadcast(me.world, &value, 1, TUTTI_INT32, 1, NULL), TUTTI_ERR_MISMATCH,
              "as #101, but");
    }
    await_mismatch(me.world);
}

TEST(roots_that_only_send_are_caught_long_after, .ranks = {2}, .on = UCX | TCP)
{
    start_together();
    tutti_status_t status = TUTTI_OK;
    for (int step = 0; step < 200 && status == TUTTI_OK; step++) {
        int root = step == 3 ? me.rank : 0;
        int value = me.rank == root ? step : -1;
        status = tutti_broadcast(me.world, &value, 1, TUTTI_INT32, root, NULL);
        CHECK(status == TUTTI_OK ? value == step : status == TUTTI_ERR_MISMATCH);
    }
    await_mismatch(me.world);
}

/* Rank 0 sends two elements to rank 2, which expects one. */
TEST(a_pair_that_differs_on_a_size_is_named, .ranks = {3}, .on = BOTH, .seeds = 2)
{
    int in[4] = {me.rank, me.rank, me.rank, me.rank};
    int out[4] = {-1, -1, -1, -1};
    start_together();
    tutti_status_t status = TUTTI_OK;
    if (me.seed == 0) {
        status = tutti_alltoallv(me.world, in, (size_t[]){1, 1, me.rank ? 1 : 2}, NULL, out,
                                 (size_t[]){1, 1, 1}, NULL, TUTTI_INT32, NULL);
        CHECK(status != TUTTI_OK || (out[0] == 0 && out[1] == 1 && out[2] == 2));
    } else if (me.rank == 0) {
        status = tutti_send(me.world, in, 2, TUTTI_INT32, 2, 0, NULL);
    } else if (me.rank == 2) {
        status = tutti_recv(me.world, &out[2], 1, TUTTI_INT32, 0, 0, NULL);
    }
    CHECK(status == TUTTI_ERR_MISMATCH || (status == TUTTI_OK && me.rank != 2));
    CHECK(out[3] == -1);
    await_mismatch(me.world);
    SAYS(tutti_team_error(me.world), text("%s sent 8 bytes", name_of(0)),
         text("%s expected 4", name_of(2)));
}

/* ---- Calls of equal sizes, which only their signatures tell apart, on each path ---- */

enum { FEW = 8, MANY = 100000 }; /* elements: within a slot or an eager message, and far beyond */

/* `rules` must make `algorithm` the choice for an allreduce of `count` floats. */
static void check_path(const char *rules, const char *algorithm, size_t count, supply_t supply)
{
    OK(join(text("TUNE=%s", rules), &me.world));
    const spec_t sum = {SUM_OF(count), .supply = supply};
    OK(model_try(me.world, &sum));
    SAYS(last_algorithm(me.world), algorithm);

    mismatch_t cases[] = {
        {sum, sum, {"float32", " int32"}},    {sum, sum, {"sum)", "max)"}},
        {sum, sum, {"sum)", "reproducible"}}, {sum, sum, {"root 0", "root 1"}},
        {sum, sum, {"root 0", "root 1"}},
    };
    cases[0].odd.type = TUTTI_INT32;
    cases[1].odd.op = TUTTI_MAX;
    cases[2].odd.flags = TUTTI_REPRODUCIBLE;
    cases[3].usual.collective = cases[3].odd.collective = TUTTI_REDUCE;
    cases[4].usual.collective = cases[4].odd.collective = TUTTI_BROADCAST;
    cases[3].odd.root = cases[4].odd.root = 1;
    check_mismatches(cases, COUNT_OF(cases));
}

/* The direct allreduce serves every order, and in a chain the last rank's neighbour is the same for
 * both roots. So in each case the two calls' messages meet. */
static void check_messages(size_t count, supply_t supply)
{
    const char *library = me.layout == SHM ? "shm" : "ucx";
    check_path(
        text("allreduce:%s/direct; broadcast:%s/chain; reduce:%s/chain", library, library, library),
        "/direct", count, supply);
}

#define PATH .seeds = 2, .joins_itself = true

TEST(equal_sizes_differ_in_a_segment_inline, .ranks = {3}, PATH, .quick = true)
{
    check_path("shm/inline", "shm/inline", FEW, FROM_MALLOC);
}

TEST(equal_sizes_differ_in_a_segment_when_staged, .ranks = {3}, PATH)
{
    check_path("shm/share", "shm/share", MANY, FROM_MALLOC);
}

TEST(equal_sizes_differ_in_a_segment_when_read_in_place, .ranks = {3}, PATH)
{
    check_path("shm/share", "shm/share", MANY, FROM_TUTTI);
}

TEST(equal_sizes_differ_in_a_segment_in_slices, .ranks = {3}, PATH)
{
    check_path("shm/slices", "shm/slices", MANY, FROM_EITHER);
}

TEST(equal_sizes_differ_in_a_message_that_is_eager, .ranks = {3}, .on = BOTH, PATH, .quick = true)
{
    check_messages(FEW, FROM_MALLOC);
}

TEST(equal_sizes_differ_in_a_message_by_rendezvous, .ranks = {3}, .on = SHM | TCP, PATH)
{
    check_messages(4 * MANY, FROM_MALLOC);
}

TEST(equal_sizes_differ_in_a_message_that_is_read_in_place, .ranks = {3}, PATH)
{
    check_messages(MANY, FROM_TUTTI);
}

/* The odd rank shares a host with another, so the calls first meet in that host's segment. */
TEST(equal_sizes_differ_in_a_segment_below_hier, .hosts = {"0011"}, .on = TCP, PATH)
{
    check_path("hier", "hier/", MANY, FROM_MALLOC);
}

/* The odd rank is alone on its host, so the calls first meet on the network. */
TEST(equal_sizes_differ_in_a_message_below_hier, .hosts = {"001"}, .on = TCP, PATH)
{
    check_path("hier", "hier/", FEW, FROM_MALLOC);
}
