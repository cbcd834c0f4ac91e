/* Results that other libraries have got wrong, written out in full. */
#include <fenv.h>
#include <math.h>

#include "model.h"
#include "reference.h"

TEST(allgatherv_in_place_leaves_the_gaps, .ranks = {3}, .on = SHM | UCX, .quick = true)
{
    int slots[6] = {-1, -1, -1, -1, -1, -1};
    int *own = &slots[2 * (size_t)me.rank];
    *own = 10 + me.rank;
    OK(tutti_allgatherv(me.world, own, slots, (size_t[]){1, 1, 1}, (size_t[]){0, 2, 4}, TUTTI_INT32,
                        NULL));
    CHECK(memcmp(slots, (int[]){10, -1, 11, -1, 12, -1}, sizeof(slots)) == 0);
}

TEST(float16_sums_round_once, .ranks = {2}, .on = SHM | UCX)
{
    enum { COUNT = 1000000 };
    uint16_t *values[3];
    for (size_t rank = 0; rank < 3; rank++) {
        values[rank] = must_malloc(COUNT * sizeof(uint16_t));
        for (size_t i = 0; i < COUNT; i++)
            values[rank][i] = (uint16_t)hash_mix(rank, i);
    }
    reference_reduce(TUTTI_FLOAT16, TUTTI_SUM, (const void **)values, NULL, 2, COUNT, values[2]);
    OK(tutti_allreduce(me.world, values[me.rank], values[me.rank], COUNT, TUTTI_FLOAT16, TUTTI_SUM,
                       NULL));
    CHECK(reference_compare(TUTTI_FLOAT16, values[me.rank], values[2], COUNT, true) == COUNT);
    for (size_t rank = 0; rank < 3; rank++)
        free(values[rank]);
}

/* Reduces `count` copies of one value for each rank, and expects copies of another. */
static void expect_float(tutti_type_t type, tutti_op_t op, size_t count, double own,
                         double expected)
{
    size_t size = type_infos[type].size;
    char *values = must_malloc(count * size);
    for (size_t i = 0; i < count; i++)
        reference_encode(type, own, values + i * size);
    OK(tutti_allreduce(me.world, values, values, count, type, op, NULL));
    for (size_t i = 0; i < count; i++) {
        double got = reference_decode(type, values + i * size);
        if (isnan(expected) ? !isnan(got) : got != expected || !signbit(got) != !signbit(expected))
            FAIL("%s of %s gave %g at %zu of %zu, not %g", op_name(op), type_infos[type].name, got,
                 i, count, expected);
    }
    free(values);
}

TEST(small_floats_neither_overflow_in_an_average_nor_wrap, .ranks = {4}, .hosts = {"0011"},
     .on = SHM | UCX | TCP, .quick = true)
{
    for (size_t count = 1; count < 200000; count *= 53) {
        expect_float(TUTTI_FLOAT16, TUTTI_AVG, count, 60000, 60000);
        expect_float(TUTTI_FLOAT8_E4M3, TUTTI_AVG, count, 448, 448);
        expect_float(TUTTI_FLOAT8_E4M3, TUTTI_SUM, count, -448, -448);
        expect_float(TUTTI_FLOAT8_E5M2, TUTTI_SUM, count, 57344, 57344);
    }
}

TEST(a_nan_wins_and_minus_zero_is_less, .ranks = {4}, .on = SHM | UCX)
{
    for (tutti_type_t type = TUTTI_FLOAT8_E4M3; type <= TUTTI_FLOAT64; type++)
        for (int odd_one = 0; odd_one < me.size; odd_one++)
            for (size_t count = 1; count < 50000; count *= 131) {
                expect_float(type, TUTTI_MIN, count, me.rank == odd_one ? NAN : me.rank + 1.0, NAN);
                expect_float(type, TUTTI_MAX, count, me.rank == odd_one ? NAN : me.rank + 1.0, NAN);
                expect_float(type, TUTTI_MIN, count, me.rank == odd_one ? -0.0 : 0.0, -0.0);
                expect_float(type, TUTTI_MAX, count, me.rank == odd_one ? 0.0 : -0.0, 0.0);
            }
}

TEST(the_callers_rounding_mode_neither_counts_nor_changes, .ranks = {2}, .on = SHM | UCX)
{
    expect_float(TUTTI_FLOAT32, TUTTI_SUM, 100, 0x1p-149, 0x1p-148);
    volatile float given = me.rank ? 0x1p-30F : 1;
    float value = given;
    fesetround(FE_UPWARD);
    OK(tutti_allreduce(me.world, &value, &value, 1, TUTTI_FLOAT32, TUTTI_SUM, NULL));
    CHECK(fegetround() == FE_UPWARD && value == 1);
}

TEST(an_average_of_one_rank_is_its_input, .ranks = {1}, .on = SHM | UCX)
{
    for (size_t power = 1; power <= MIB; power *= 2)
        OK(model_try(me.world,
                     &(spec_t){TUTTI_ALLREDUCE, TUTTI_BFLOAT16, TUTTI_AVG, .count = power + 1}));
}

TEST(bools_stay_zero_or_one, .ranks = {2}, .on = SHM | UCX)
{
    const unsigned char given[2][3] = {{0, 1, 1}, {0, 0, 1}};
    unsigned char got[3];
    OK(tutti_allreduce(me.world, given[me.rank], got, 3, TUTTI_BOOL, TUTTI_SUM, NULL));
    CHECK(memcmp(got, "\0\1\1", 3) == 0);
    OK(tutti_allreduce(me.world, given[me.rank], got, 3, TUTTI_BOOL, TUTTI_MIN, NULL));
    CHECK(memcmp(got, "\0\0\1", 3) == 0);
}

TEST(integers_wrap_in_a_sum_and_on_request_in_an_average, .ranks = {2}, .on = SHM | UCX)
{
    for (size_t count = 1; count <= 65; count += count == 1 ? 7 : 57) {
        int16_t values[65];
        for (size_t i = 0; i < count; i++)
            values[i] = 16384;
        OK(tutti_allreduce(me.world, values, values, count, TUTTI_INT16, TUTTI_SUM, NULL));
        for (size_t i = 0; i < count; i++)
            CHECK(values[i] == -32768);
    }
    int64_t large[] = {INT64_MAX - me.rank, INT64_MIN + me.rank};
    OK(tutti_allreduce(me.world, large, large, 2, TUTTI_INT64, TUTTI_AVG, NULL));
    CHECK(large[0] == INT64_MAX - 1 && large[1] == INT64_MIN + 1);
    int8_t small[] = {100, -100};
    OK(tutti_allreduce(me.world, small, small, 2, TUTTI_INT8, TUTTI_WRAPPED_AVG, NULL));
    CHECK(small[0] == -28 && small[1] == 28); /* 200 wraps to -56 */
}

/* Such an element is data, which one rank alone must not refuse. */
TEST(a_scale_element_that_is_not_a_number_reaches_all, .ranks = {2})
{
    float x = 1;
    OK(tutti_allreduce(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SCALED_SUM,
                       TUTTI_CALL(.scale_at = &(float){me.rank ? NAN : 2})));
    CHECK(isnan(x));
}

TEST(the_reproducible_setting_gives_the_serial_sum, .ranks = {5}, .hosts = {"01011"},
     .on = SHM | UCX | TCP, .settings = "REPRODUCIBLE=Yes")
{
    /* In any other order the ones would survive, or some of them would not. */
    const double given[] = {1, 0x1p24, 1, -0x1p24, 1};
    for (size_t count = 1; count < 1000000; count *= 31)
        expect_float(TUTTI_FLOAT32, TUTTI_SUM, count, given[me.rank], 1);
}

TEST(ranks_may_describe_the_same_bytes_by_other_types, .ranks = {2}, .on = SHM | UCX)
{
    int64_t value = me.rank ? 0 : 0x0102030405060708;
    OK(tutti_broadcast(me.world, &value, me.rank ? 8 : 1, me.rank ? TUTTI_UINT8 : TUTTI_INT64, 0,
                       NULL));
    CHECK(value == 0x0102030405060708);
}

TEST(nobody_leaves_a_barrier_before_all_have_come, .ranks = {2, 5}, .hosts = {"00112"},
     .on = SHM | UCX | TCP | THREADS, .quick = true)
{
    for (int late = 0; late < me.size; late++) {
        if (me.rank == late) {
            nap(0.01);
            me.common->words[late] = 1;
        }
        OK(tutti_barrier(me.world, NULL));
        CHECK(me.common->words[late] == 1);
    }
}
