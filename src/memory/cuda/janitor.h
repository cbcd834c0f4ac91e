/* The janitor is one thread for the whole process, which gives up device memory and mappings that
 * nobody needs any more. It starts when it first has a duty, and sleeps while it has none.
 *
 * Freeing and unmapping wait for the device, and hold up other threads' launches meanwhile. Work on
 * the device may be waiting for just such a launch, so the janitor does these things with no lock
 * held, and only at a moment when no call is in flight. */
#ifndef MEMORY_CUDA_JANITOR_H
#define MEMORY_CUDA_JANITOR_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct duty {
    /* Runs in the janitor some ten times a second, for as long as it returns true. */
    bool (*patrol)(void);
    atomic_bool is_due;
    struct duty *next; /* this field and the next are the janitor's */
    bool is_listed;
} duty_t;

/* The duty has work. This calls no CUDA function, and costs one load if the janitor knows. */
void janitor_assign(duty_t *duty);
/* The next round is to begin now. */
void janitor_prompt(void);
/* Memory has run out. The janitor does one round in which it gives up all that is idle, whatever is
 * in flight. False if there is no janitor, or if the device does not let it finish in time. */
bool janitor_hurry(void);

/* For patrols: whether this is such a round, and whether the last job has closed. */
bool janitor_is_hurried(void);
bool janitor_outlives_jobs(void);
/* A patrol asks this right before each CUDA call that waits for the device. */
bool janitor_may_wait_for_device(void);

/* A lifeline lies in a process's shared heap, and shows its peers whether the process has died. The
 * first gives the place of this one's, or false for lack of memory or threads. */
bool janitor_lifeline(uint64_t *offset);
bool janitor_lifeline_is_cut(void *lifeline);

#endif
