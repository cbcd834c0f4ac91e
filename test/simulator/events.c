#include "events.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "memory.h"

/* So many alarms without the clock moving by a millisecond mean that the ranks are spinning. */
enum { MAX_ALARMS_AT_ONCE = 5000000 };

typedef struct {
    double at;
    uint64_t serial; /* breaks ties */
    alarm_t *alarm;
} entry_t;

bool is_tracing;

static entry_t *heap; /* from index 1 */
static size_t count, capacity;
static uint64_t serial, random_state;
static double clock_time;
static char failure_text[2000];

/* ---- Alarms ---- */

static bool is_before(const entry_t *a, const entry_t *b)
{
    return a->at < b->at || (a->at == b->at && a->serial < b->serial);
}

static void put(size_t place, entry_t entry)
{
    heap[place] = entry;
    entry.alarm->place = place;
}

static void settle(size_t place, entry_t entry)
{
    for (; place > 1 && is_before(&entry, &heap[place / 2]); place /= 2)
        put(place, heap[place / 2]);
    for (size_t child = 2 * place; child <= count; place = child, child *= 2) {
        child += child < count && is_before(&heap[child + 1], &heap[child]);
        if (!is_before(&heap[child], &entry))
            break;
        put(place, heap[child]);
    }
    put(place, entry);
}

void alarm_set(alarm_t *alarm, double at)
{
    if (count + 2 > capacity) {
        capacity = max_size(1024, 2 * capacity);
        heap = own_resize(heap, capacity * sizeof(*heap));
    }
    settle(alarm->place ? alarm->place : ++count,
           (entry_t){max_double(at, clock_time), serial++, alarm});
}

void alarm_advance(alarm_t *alarm, double at)
{
    if (!alarm->place || at < heap[alarm->place].at)
        alarm_set(alarm, at);
}

void alarm_cancel(alarm_t *alarm)
{
    size_t place = alarm->place;
    alarm->place = 0;
    if (place && place <= --count)
        settle(place, heap[count + 1]);
}

void events_begin(uint64_t seed)
{
    random_state = hash_mix(0, seed);
    clock_time = 0;
    failure_text[0] = '\0';
}

void events_run_until(double time)
{
    double burst_began = clock_time;
    int burst = 0;
    while (count && heap[1].at <= time && !failure()) {
        alarm_t *alarm = heap[1].alarm;
        clock_time = heap[1].at;
        alarm_cancel(alarm);
        alarm->ring(alarm);
        if (clock_time > burst_began + 1e-3) {
            burst_began = clock_time;
            burst = 0;
        } else if (++burst == MAX_ALARMS_AT_ONCE) {
            fail("the ranks spin, and time stands still");
        }
    }
    if (!failure())
        clock_time = max_double(clock_time, time);
}

void events_end(void)
{
    for (; count > 0; count--)
        heap[count].alarm->place = 0;
}

double now(void)
{
    return clock_time;
}

/* ---- Random numbers ---- */

double random_between(double low, double high)
{
    return low + (high - low) * (double)(hash_mix(++random_state, 0) >> 11) * 0x1p-53;
}

int random_below(int limit)
{
    return (int)random_between(0, limit);
}

double random_scale(double low, double high)
{
    return low * pow(high / low, random_between(0, 1));
}

bool chance(double probability)
{
    return random_between(0, 1) < probability;
}

/* ---- The first failure and the trace ---- */

void fail(const char *format, ...)
{
    if (failure())
        return;
    int used = snprintf(failure_text, sizeof(failure_text), "at %.4f s, ", clock_time);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure_text + used, sizeof(failure_text) - (size_t)used, format, arguments);
    va_end(arguments);
}

const char *failure(void)
{
    return failure_text[0] ? failure_text : NULL;
}

void trace_line(const char *format, ...)
{
    printf("# %9.5f  ", clock_time);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}
