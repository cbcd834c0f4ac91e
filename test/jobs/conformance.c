/* Every algorithm on host memory. */
#include <stdlib.h>

#include "driver.h"
#include "utils/text.h"

TEST(every_algorithm_is_right_at_edge_counts, .ranks = {1, 2, 3, 4, 5, 6, 7, 8, 9, 17},
     .on = SHM | UCX, .joins_itself = true, .seconds = 240)
{
    for_each_algorithm(~0U, try_edge_counts);
}

TEST(every_algorithm_is_right_between_hosts_and_threads, .ranks = {3},
     .hosts = {"0011", "000122", "01010"}, .on = TCP | THREADS, .joins_itself = true, .quick = true,
     .seconds = 240)
{
    for_each_algorithm(~0U, try_edge_counts);
}

/* Every threshold of the libraries and the score table is a power of two, or 3 or 7 times one; it
 * applies to the whole vector or to a rank's slice. */
static void try_thresholds(const forced_t *forced, tutti_collective_t collective)
{
    uint64_t seed = 0;
    for (size_t power = 8; power <= 2 * MIB; power *= 2)
        for (size_t eighths = 6; eighths <= 8; eighths++)
            for (size_t count = power * eighths / 32 - 1; count <= power * eighths / 32 + 1;
                 count++) {
                bool per_slice = ++seed % 2 && power <= 256 * KIB;
                if (eighths == 7 && power > 256)
                    continue;
                for (size_t slices = 1; slices <= (per_slice ? 2 : 1); slices++)
                    try_call(forced, &(spec_t){collective, TUTTI_FLOAT32, TUTTI_SUM,
                                               count * (slices > 1 ? (size_t)me.size : 1),
                                               .placement = hash_mix(seed, slices) % 2,
                                               .supply = hash_mix(seed, 3) % 3, .seed = seed});
            }
}

TEST(allreduce_is_right_around_every_threshold, .ranks = {1, 2, 3, 5, 8}, .on = SHM | UCX,
     .joins_itself = true, .seconds = 240)
{
    for_each_algorithm(TUTTI_BIT(TUTTI_ALLREDUCE), try_thresholds);
}

TEST(every_algorithm_keeps_the_arithmetic_of_every_type_and_op, .ranks = {1, 2, 5}, .on = SHM | UCX,
     .joins_itself = true, .seconds = 240)
{
    try_all_reductions();
}

TEST(the_arithmetic_holds_between_hosts, .hosts = {"0011", "000122", "01010"}, .on = TCP,
     .joins_itself = true, .seconds = 240)
{
    try_all_reductions();
}

/* The model's usual values hide the order of a sum. These show it. */
static uint64_t hash_of_sum(size_t count, int late_rank)
{
    float *values = must_malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(int32_t)hash_mix((uint64_t)me.rank, i) * 1e-7F;
    if (me.rank == late_rank)
        nap(2e-3);
    OK(tutti_allreduce(me.world, values, values, count, TUTTI_FLOAT32, TUTTI_SUM, NULL));
    uint64_t hash = hash_bytes(0, values, count * sizeof(float));
    free(values);
    return hash;
}

static void try_arrival_orders(const forced_t *forced, tutti_collective_t collective)
{
    (void)collective;
    text_format(me.doing, sizeof(me.doing), "%s", forced->name);
    for (size_t count = 50; count <= 50000; count *= 1000) {
        uint64_t first = hash_of_sum(count, 0);
        all_agree(first);
        for (int late_rank = 1; late_rank < me.size; late_rank++)
            CHECK(hash_of_sum(count, late_rank) == first);
    }
}

TEST(all_ranks_get_the_same_bits_whoever_is_late, .ranks = {6}, .hosts = {"001012"},
     .on = SHM | TCP, .joins_itself = true)
{
    for_each_algorithm(TUTTI_BIT(TUTTI_ALLREDUCE), try_arrival_orders);
}
