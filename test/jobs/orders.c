/* The two reproducible orders, on any placement. */
#include "harness.h"
#include "model.h"

static const tutti_collective_t collectives[] = {TUTTI_ALLREDUCE, TUTTI_REDUCE,
                                                 TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTERV};

/* Consecutive hosts that are subtrees, with a short last one too; others that are not; and ranks
 * dealt round the hosts. The longest calls have more fragments than any pipeline holds. */
static void try_both_orders(void)
{
    static const tutti_type_t types[] = {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_FLOAT64};
    static const tutti_op_t ops[] = {TUTTI_SUM, TUTTI_AVG, TUTTI_SCALED_SUM, TUTTI_SUM,
                                     TUTTI_CUSTOM};
    uint64_t seed = 0;
    for (size_t bytes = 24; bytes < 16 * MIB; bytes *= 25)
        for (size_t i = 0; i < 2 * COUNT_OF(collectives); i++, seed++) {
            spec_t spec = model_random(seed, me.size, 1);
            spec.collective = collectives[i / 2];
            spec.type = types[seed % COUNT_OF(types)];
            spec.op = ops[seed % COUNT_OF(ops)];
            spec.count =
                bytes / 8 / (collective_traits[spec.collective].is_vector ? 1 : (size_t)me.size) +
                1;
            spec.flags = i % 2 ? TUTTI_REPRODUCIBLE_TREE : TUTTI_REPRODUCIBLE;
            OK(model_try(me.world, &spec));
        }
}

TEST(both_orders_hold_where_hosts_have_consecutive_ranks,
     .hosts = {"00001111", "00112233", "0000111", "000111"}, .on = TCP)
{
    try_both_orders();
}

TEST(both_orders_hold_on_any_other_placement, .ranks = {6},
     .hosts = {"01010101", "00110011", "01122"}, .on = SHM | TCP, .quick = true)
{
    try_both_orders();
}

TEST(both_orders_hold_on_a_host_of_many_ranks, .ranks = {32}, .seconds = 240)
{
    try_both_orders();
}

TEST(a_tree_reaches_any_root_through_the_levels, .hosts = {"0011223", "000011"}, .on = TCP,
     .settings = "TUNE=hier")
{
    for (int root = 0; root < me.size; root++) {
        OK(model_try(me.world, &(spec_t){TUTTI_REDUCE, root % 3 ? TUTTI_FLOAT32 : TUTTI_FLOAT16,
                                         TUTTI_SUM, 1000, root, root % 2 ? IN_PLACE : APART,
                                         .flags = TUTTI_REPRODUCIBLE_TREE}));
        SAYS(last_algorithm(me.world), "hier/");
    }
}

TEST(the_serial_order_takes_the_chain_only_where_neighbours_share_hosts,
     .hosts = {"00001111", "0011223", "01010101", "012012"}, .on = TCP)
{
    OK(model_try(me.world, &(spec_t){TUTTI_REDUCE, TUTTI_FLOAT32, TUTTI_SUM, MIB,
                                     .flags = TUTTI_REPRODUCIBLE}));
    SAYS(last_algorithm(me.world), me.hosts[0] == me.hosts[1] ? "ucx/serial_chain" : "ucx/direct");
}

static float sum_of(tutti_team_t *team, float value, unsigned flags)
{
    OK(tutti_allreduce(team, &value, &value, 1, TUTTI_FLOAT32, TUTTI_SUM,
                       TUTTI_CALL(.flags = flags)));
    return value;
}

TEST(a_tree_of_eight_ranks_is_that_of_four_which_add_their_pairs, .ranks = {8},
     .hosts = {"00011122"}, .on = SHM | TCP)
{
    tutti_team_t *half;
    OK(tutti_team_split(me.world, me.rank / 4, me.rank, &half, NULL));
    for (uint64_t round = 0; round < 50; round++) {
        float values[8];
        for (uint64_t rank = 0; rank < 8; rank++)
            values[rank] = (float)(int32_t)hash_mix(round, rank);
        const float *pair = values + (size_t)2 * (size_t)tutti_rank(half);
        CHECK(sum_of(me.world, values[me.rank], TUTTI_REPRODUCIBLE_TREE) ==
              sum_of(half, pair[0] + pair[1], TUTTI_REPRODUCIBLE_TREE));
    }
    OK(tutti_team_destroy(half));
}

/* The serial loop loses every 1, and the tree only the first. */
static const float given[] = {0x1p24F, 1, 1, 1};
#define SERIAL_SUM 0x1p24F
#define TREE_SUM (0x1p24F + 2)

TEST(either_flag_wins_over_the_setting_and_a_scan_is_serial_under_it, .ranks = {4}, .on = SHM | TCP,
     .settings = "REPRODUCIBLE=Tree")
{
    CHECK(sum_of(me.world, given[me.rank], 0) == TREE_SUM);
    CHECK(sum_of(me.world, given[me.rank], TUTTI_REPRODUCIBLE) == SERIAL_SUM);
    float prefix;
    OK(tutti_scan(me.world, &given[me.rank], &prefix, 1, TUTTI_FLOAT32, TUTTI_SUM, NULL));
    CHECK(prefix == SERIAL_SUM);
    OK(tutti_team_set(me.world, "REPRODUCIBLE", "y"));
    CHECK(sum_of(me.world, given[me.rank], 0) == SERIAL_SUM);
    CHECK(sum_of(me.world, given[me.rank], TUTTI_REPRODUCIBLE_TREE) == TREE_SUM);
}

TEST(teams_made_afterwards_inherit_the_order, .ranks = {4})
{
    tutti_team_t *before;
    tutti_team_t *after;
    OK(tutti_team_set(me.world, "REPRODUCIBLE", "y"));
    OK(tutti_team_split(me.world, 0, me.rank, &before, NULL));
    OK(tutti_team_set(me.world, "reproducible", "tree"));
    FAILS(tutti_team_set(me.world, "REPRODUCIBLE", "bush"), TUTTI_ERR_ARGUMENT, "bush", "tree");
    OK(tutti_team_shrink(me.world, NULL, 0, &after, NULL));
    CHECK(sum_of(before, given[me.rank], 0) == SERIAL_SUM);
    CHECK(sum_of(after, given[me.rank], 0) == TREE_SUM);
    OK(tutti_team_destroy(before));
    OK(tutti_team_destroy(after));
}

TEST(both_flags_and_a_tree_for_a_scan_are_refused, .ranks = {2})
{
    float x = 1;
    FAILS(tutti_allreduce(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM,
                          TUTTI_CALL(.flags = TUTTI_REPRODUCIBLE | TUTTI_REPRODUCIBLE_TREE)),
          TUTTI_ERR_ARGUMENT, "TUTTI_REPRODUCIBLE and TUTTI_REPRODUCIBLE_TREE");
    FAILS(tutti_scan(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM,
                     TUTTI_CALL(.flags = TUTTI_REPRODUCIBLE_TREE)),
          TUTTI_ERR_UNSUPPORTED, "scan", "TUTTI_REPRODUCIBLE_TREE");
    FAILS(tutti_exscan(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM,
                       TUTTI_CALL(.flags = TUTTI_REPRODUCIBLE_TREE)),
          TUTTI_ERR_UNSUPPORTED, "exscan", "TUTTI_REPRODUCIBLE_TREE");
    model_sum(me.world);
}

TEST(ranks_that_differ_in_the_order_get_a_mismatch, .ranks = {4}, .hosts = {"0011"},
     .on = SHM | TCP, .seeds = 2)
{
    size_t count = me.seed ? MIB : 1;
    float *values = calloc(count, sizeof(float));
    FAILS(tutti_allreduce(
              me.world, values, values, count, TUTTI_FLOAT32, TUTTI_SUM,
              TUTTI_CALL(.flags = me.rank == 2 ? TUTTI_REPRODUCIBLE : TUTTI_REPRODUCIBLE_TREE)),
          TUTTI_ERR_MISMATCH, "reproducible)", "reproducible tree)");
    free(values);
}

/* The default sends one vector between two hosts, and one and a half among four. */
TEST(both_orders_send_little_more_than_the_default, .hosts = {"00001111", "00112233"},
     .on = NETWORK, .seeds = 2)
{
    bool has_two_hosts = me.hosts[me.size - 1] == '1';
    double vectors = has_two_hosts ? 1 : 1.5 + 0.5 * !me.seed;
    for (size_t bytes = MIB; bytes <= 16 * MIB; bytes *= 16) {
        spec_t spec = {TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, bytes / sizeof(float),
                       .flags = me.seed ? TUTTI_REPRODUCIBLE_TREE : TUTTI_REPRODUCIBLE};
        OK(model_try(me.world, &spec));
        meet();
        size_t before = bytes_sent();
        meet();
        OK(model_try(me.world, &spec));
        meet();
        AT_MOST(bytes_sent() - before, 1.15 * vectors * (double)bytes);
    }
}
