#include "core/progress/timers.h"

#include <math.h>

#define TICKS_PER_SECOND 1e3
#define LAST_TICK 0x1p62

/* For each call, and for each tick since the last, so that a caller who seldom polls keeps up. */
enum { SORTED_AT_A_TIME = 4 };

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
    list_init(&wheel->unsorted);
}

void timer_set(timer_wheel_t *wheel, wheel_timer_t *timer, double due)
{
    timer->tick = due > 0 ? max_size(tick_of(due), wheel->tick) + 1 : 0;
    place(wheel, timer);
}

static void sort(timer_wheel_t *wheel, uint64_t count)
{
    for (; count > 0 && !list_empty(&wheel->unsorted); count--)
        place(wheel, LIST_FIRST(&wheel->unsorted, wheel_timer_t, link));
}

wheel_timer_t *timers_take_due(timer_wheel_t *wheel, double now)
{
    uint64_t tick = max_size(tick_of(now), wheel->tick);
    uint64_t elapsed = tick - wheel->tick;
    for (int level = level_of(wheel, tick); level > 0; level--)
        list_move_to_front(&wheel->unsorted, &wheel->levels[level]);
    wheel->tick = tick;
    sort(wheel, SORTED_AT_A_TIME * (elapsed + 1));
    if (list_empty(&wheel->levels[0]))
        return NULL;
    wheel_timer_t *timer = LIST_FIRST(&wheel->levels[0], wheel_timer_t, link);
    timer_clear(timer);
    return timer;
}

double timers_next(timer_wheel_t *wheel)
{
    sort(wheel, UINT64_MAX);
    if (!list_empty(&wheel->levels[0]))
        return 0;
    for (int bit = 0; bit + 1 < TIMER_LEVELS; bit++)
        if (!list_empty(&wheel->levels[bit + 1]))
            return (double)((wheel->tick >> bit | 1) << bit) / TICKS_PER_SECOND;
    return INFINITY;
}
