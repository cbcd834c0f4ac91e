#include "core/progress/timers.h"

#include <math.h>

#define TICKS_PER_SECOND 1e3
#define LAST_TICK 0x1p62

static uint64_t tick_of(double seconds)
{
    return (uint64_t)min_double(seconds * TICKS_PER_SECOND, LAST_TICK);
}

/* Of a tick that is not before the wheel's. */
static int level_of(const timer_wheel_t *wheel, uint64_t tick)
{
    return tick <= wheel->tick ? 0 : 64 - __builtin_clzll(tick ^ wheel->tick);
}

static void place(timer_wheel_t *wheel, wheel_timer_t *timer)
{
    list_remove(&timer->link);
    list_append(&wheel->levels[level_of(wheel, timer->tick)], &timer->link);
}

void timers_init(timer_wheel_t *wheel, double now)
{
    wheel->tick = tick_of(now);
    for (int level = 0; level < TIMER_LEVELS; level++)
        list_init(&wheel->levels[level]);
}

void timer_set(timer_wheel_t *wheel, wheel_timer_t *timer, double due)
{
    timer->tick = due > 0 ? max_size(tick_of(due), wheel->tick) + 1 : 0;
    place(wheel, timer);
}

wheel_timer_t *timers_take_due(timer_wheel_t *wheel, double now)
{
    int highest = level_of(wheel, tick_of(now));
    if (highest > 0)
        wheel->tick = tick_of(now);
    for (int level = 1; level <= highest; level++)
        while (!list_empty(&wheel->levels[level]))
            place(wheel, LIST_FIRST(&wheel->levels[level], wheel_timer_t, link));
    if (list_empty(&wheel->levels[0]))
        return NULL;
    wheel_timer_t *timer = LIST_FIRST(&wheel->levels[0], wheel_timer_t, link);
    timer_clear(timer);
    return timer;
}

double timers_next(const timer_wheel_t *wheel)
{
    if (!list_empty(&wheel->levels[0]))
        return 0;
    for (int bit = 0; bit + 1 < TIMER_LEVELS; bit++)
        if (!list_empty(&wheel->levels[bit + 1]))
            return (double)((wheel->tick >> bit | 1) << bit) / TICKS_PER_SECOND;
    return INFINITY;
}
