/* The choice among the ways, on made-up machines. */
#include "team_lib/shm/ways.h"
#include "unit.h"

#define STEP_BYTES (128 * KIB)
#define RING_BYTES MIB

/* The time of each way for one step. */
static const float shared_cache[WAYS] = {1, 2.5F, 3};
static const float far_caches[WAYS] = {2.9F, 2.5F, 5};
static const float slow_stores[WAYS] = {8, 2.5F, 5};
static const float fast_kernel[WAYS] = {3, 4, 2};
static const float one_way_only[WAYS] = {1, IMPOSSIBLE_COST, IMPOSSIBLE_COST};

/* Returns the mean time of a step. Every so many samples is interrupted, if that is not 0. */
static double run(tuner_t *tuner, const float *costs, size_t bytes, int interrupted)
{
    double total = 0;
    size_t steps = bytes / STEP_BYTES;
    for (size_t step = 0, samples = 1; step < steps; step++) {
        while (costs[tuner->current] == IMPOSSIBLE_COST)
            tuner_learn(tuner, IMPOSSIBLE_COST);
        float cost = costs[tuner->current];
        total += cost;
        if (tuner_count(tuner, STEP_BYTES, RING_BYTES))
            tuner_learn(tuner, interrupted && samples++ % interrupted == 0 ? 100 * cost : cost);
    }
    return total / (double)steps;
}

UNIT(shm_tuner_comes_within_three_percent_of_the_best_way_on_any_machine)
{
    const struct {
        const float *costs;
        way_t best;
    } machines[] = {{shared_cache, WAY_CACHED},
                    {far_caches, WAY_STREAMING},
                    {slow_stores, WAY_STREAMING},
                    {fast_kernel, WAY_SINGLE_COPY},
                    {one_way_only, WAY_CACHED}};
    for (size_t i = 0; i < COUNT_OF(machines); i++)
        for (int interrupted = 0; interrupted <= 3; interrupted += 3) {
            tuner_t tuner = {0};
            run(&tuner, machines[i].costs, 32 * MIB, interrupted);
            assert_int_equal(tuner.best, machines[i].best);
            double mean = run(&tuner, machines[i].costs, 4096 * MIB, interrupted);
            assert_true(mean < 1.03 * machines[i].costs[machines[i].best]);
        }
}

UNIT(shm_tuner_follows_cores_that_move_within_32_megabytes)
{
    tuner_t tuner = {0};
    run(&tuner, shared_cache, 1024 * MIB, 0);
    for (size_t move = 0; move < 20; move++) {
        assert_int_equal(tuner.best, WAY_CACHED);
        run(&tuner, far_caches, 8 * MIB, 0);
        assert_int_equal(tuner.best, WAY_STREAMING);
        run(&tuner, far_caches, (100 + move) * MIB, 0);
        run(&tuner, shared_cache, 32 * MIB, 0);
        assert_int_equal(tuner.best, WAY_CACHED);
        run(&tuner, shared_cache, (100 + move) * MIB, 0);
    }
}

UNIT(shm_tuner_tries_ordinary_stores_at_once_after_a_pause)
{
    tuner_t tuner = {0};
    run(&tuner, slow_stores, 1000 * MIB, 0);
    assert_int_equal(tuner.current, WAY_STREAMING);
    tuner_resume(&tuner, 1e-3);
    run(&tuner, shared_cache, 2 * MIB, 0);
    assert_int_equal(tuner.best, WAY_STREAMING);
    tuner_resume(&tuner, 0.1);
    run(&tuner, shared_cache, 2 * MIB, 0);
    assert_int_equal(tuner.best, WAY_CACHED);
}

UNIT(shm_tuner_takes_three_samples_to_see_readers_move_and_ignores_a_stray_one)
{
    const double misses[] = {20e-9, 120e-9};
    ways_t ways = {0};
    for (int move = 0; move < 4; move++) {
        bool is_far = move % 2;
        for (int sample = 0; sample < 50; sample++) {
            ways_vote_on_distance(&ways, misses[sample % 10 == 5 ? !is_far : is_far]);
            assert_true(sample < 2 || ways_find_readers_far(&ways) == is_far);
        }
    }
}

UNIT(shm_tuner_spends_nothing_on_trials_for_a_few_calls)
{
    tuner_t tuner = {0};
    assert_true(run(&tuner, shared_cache, 7 * MIB, 0) == shared_cache[WAY_CACHED]);
}
