/* A hierarchical timer wheel of radix 2. Setting and clearing a timer take constant time and no
 * memory, and one that is far off is not looked at until its time draws near.
 *
 * Time is counted in ticks of a millisecond. A timer lies in level k if the highest bit in which
 * its tick differs from the wheel's is bit k - 1, and in level 0 once it is due. When the wheel's
 * tick changes in bit k - 1, levels 1 to k are sorted anew, so a timer only ever moves down.
 *
 * A level may hold any number of timers, so they are sorted a few at a time, the most urgent level
 * first, and all of them before the rank sleeps. */
#ifndef CORE_PROGRESS_TIMERS_H
#define CORE_PROGRESS_TIMERS_H

#include "utils/list.h"

enum { TIMER_LEVELS = 64 };

typedef struct {
    list_t link;
    uint64_t tick;
} wheel_timer_t;

typedef struct {
    uint64_t tick;
    list_t levels[TIMER_LEVELS];
    list_t unsorted;
} timer_wheel_t;

/* Times are those of clock_seconds. */
void timers_init(timer_wheel_t *wheel, double now);

static inline void timer_init(wheel_timer_t *timer)
{
    list_init(&timer->link);
}

static inline void timer_clear(wheel_timer_t *timer)
{
    list_remove(&timer->link);
}

/* A time of 0 is due at once; any other is due no sooner than the wheel's next tick. */
void timer_set(timer_wheel_t *wheel, wheel_timer_t *timer, double due);

/* Clears and returns a timer that is due, or else NULL. */
wheel_timer_t *timers_take_due(timer_wheel_t *wheel, double now);

/* Sorts all that are left. No timer is due before the result. */
double timers_next(timer_wheel_t *wheel);

#endif
