/* context->clock is one word, so that one thread alone books each pause. Its high half counts the
 * ticks of all pauses, and its low half is the tick of the last reading, which may wrap. */
#include "core/context/clock.h"

#define TICKS_PER_SECOND 32.0

/* Leaves room for a reader that is late by more than its period. */
enum { LONGEST_GAP_TICKS = 20 };

static double paused_seconds(uint64_t state)
{
    return (double)(state >> 32) / TICKS_PER_SECOND;
}

double context_clock(context_t *context)
{
    uint64_t state = context->clock;
    for (;;) {
        double now = clock_seconds();
        uint32_t tick = (uint32_t)(uint64_t)(now * TICKS_PER_SECOND);
        uint32_t gap = tick - (uint32_t)state;
        /* The last reading may have come at the very end of its tick, so that one counts. */
        uint64_t pause = state != 0 && gap > LONGEST_GAP_TICKS ? gap - 1 : 0;
        uint64_t next = ((state >> 32) + pause) << 32 | tick;
        if (gap == 0 || atomic_compare_exchange_weak(&context->clock, &state, next))
            return now - paused_seconds(next);
    }
}

double context_clock_to_monotonic(const context_t *context, double time)
{
    return time + paused_seconds(context->clock);
}
