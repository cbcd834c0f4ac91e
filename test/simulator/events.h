/* What makes a run repeatable: its clock, its alarms and its random numbers. It also keeps the
 * run's first failure and prints its trace. */
#ifndef SIMULATOR_EVENTS_H
#define SIMULATOR_EVENTS_H

#include <stdbool.h>

#include "utils/basics.h"

typedef struct alarm {
    void (*ring)(struct alarm *alarm);
    size_t place; /* in the queue, from 1; 0 while it is not set */
} alarm_t;

void events_begin(uint64_t seed);
/* Rings alarms in order, until that time or until the run has failed. */
void events_run_until(double time);
/* Forgets all alarms. Call it before freeing any that may be set. */
void events_end(void);
double now(void);

void alarm_set(alarm_t *alarm, double at);
/* Unless it is set to ring sooner. */
void alarm_advance(alarm_t *alarm, double at);
void alarm_cancel(alarm_t *alarm);

int random_below(int limit);
double random_between(double low, double high);
/* Each order of magnitude is equally likely. */
double random_scale(double low, double high);
bool chance(double probability);

/* Only the first failure of a run is kept. */
void fail(const char *format, ...) PRINTF_LIKE(1, 2);
/* NULL if the run has not failed. */
const char *failure(void);

extern bool is_tracing;
void trace_line(const char *format, ...) PRINTF_LIKE(1, 2);
#define TRACE(...) (is_tracing ? trace_line(__VA_ARGS__) : (void)0)

#endif
