#include "core/progress/timers.h"

#include <math.h>

#include "unit.h"

enum { TIMERS = 500 };

/* From a microsecond to some days. */
static double random_span(uint64_t seed)
{
    return exp((double)(seed % 2700) / 100 - 14);
}

static wheel_timer_t *take_due_when_idle(timer_wheel_t *wheel, double now)
{
    wheel_timer_t *timer = timers_take_due(wheel, now);
    return timer || timers_next(wheel) > 0 ? timer : timers_take_due(wheel, now);
}

UNIT(timers_expire_when_due_and_not_before)
{
    static wheel_timer_t timers[TIMERS];
    double due[TIMERS];
    double now = 4294967.0; /* just short of 2^32 ticks */
    timer_wheel_t wheel;
    timers_init(&wheel, now);
    for (int i = 0; i < TIMERS; i++) {
        timer_init(&timers[i]);
        due[i] = INFINITY;
    }
    int expired = 0;
    for (uint64_t step = 0; step < 20000; step++) {
        size_t chosen = hash_mix(step, 1) % TIMERS;
        due[chosen] = step % 5 ? now + random_span(hash_mix(step, 2)) : INFINITY;
        if (isinf(due[chosen]))
            timer_clear(&timers[chosen]);
        else
            timer_set(&wheel, &timers[chosen], due[chosen]);
        now += random_span(hash_mix(step, 3)) / 1000;
        for (wheel_timer_t *timer; (timer = take_due_when_idle(&wheel, now)) != NULL; expired++) {
            assert_true(due[timer - timers] <= now + 1e-6);
            due[timer - timers] = INFINITY;
        }
        double first = INFINITY;
        for (int i = 0; i < TIMERS; i++)
            first = fmin(first, due[i]);
        assert_true(first > now - 1.1e-3);
        assert_true(timers_next(&wheel) > now - 1e-6 && timers_next(&wheel) <= first + 1.1e-3);
    }
    assert_true(expired > 10000);
}

UNIT(a_timer_for_time_0_is_due_at_once_and_an_endless_one_never)
{
    timer_wheel_t wheel;
    wheel_timer_t timer;
    timers_init(&wheel, 7);
    timer_init(&timer);
    assert_true(isinf(timers_next(&wheel)));
    timer_set(&wheel, &timer, 0);
    assert_ptr_equal(timers_take_due(&wheel, 7), &timer);
    timer_set(&wheel, &timer, INFINITY);
    assert_null(timers_take_due(&wheel, 1e12));
}

UNIT(a_crowded_level_is_sorted_a_little_at_a_time_and_polling_gets_through_it)
{
    static wheel_timer_t timers[TIMERS];
    timer_wheel_t wheel;
    timers_init(&wheel, 65.535); /* the last tick before 2^16 */
    for (int i = 0; i < TIMERS; i++) {
        timer_init(&timers[i]);
        timer_set(&wheel, &timers[i], i < TIMERS - 1 ? 100 : 65.536);
    }
    int polls = 1;
    while (!timers_take_due(&wheel, 65.540))
        assert_true(++polls <= TIMERS);
    assert_true(polls > TIMERS / 10);
}
