/* A job of one rank whose calls go to a team library and a transport that do nothing until the test
 * says so, under a clock that the test can put forward. */
#ifndef TEST_UNIT_CORE_FAKE_LIB_H
#define TEST_UNIT_CORE_FAKE_LIB_H

#include "tutti_team_lib.h"
#include "unit.h"

enum { FAKE_MAX_RUNS = 256 };

/* A task of the library. */
typedef struct {
    tutti_task_t *task; /* NULL once it has been finalized */
    const void *dst;
    int slot;
    tutti_status_t outcome;
    int polls;
    bool cancelled;
} fake_run_t;

typedef struct {
    /* The test may set these in fake_lib_open. */
    int small_slots;
    bool declines;
    bool is_polled; /* its tasks never sleep */
    bool ends_at_once;
    void (*on_team_close)(void); /* with the job's lock */

    tutti_team_t *world, *team; /* only `team` has the library */
    fake_run_t runs[FAKE_MAX_RUNS];
    int run_count, finalized;
    tutti_transfer_t *transfers[FAKE_MAX_RUNS]; /* NULL once cancelled */
    int transfer_count;
} fake_lib_t;

extern fake_lib_t fake_lib;

void fake_lib_open(const fake_lib_t *wanted);
/* Also checks that every task has been finalized. */
void fake_lib_close(void);

/* The task that writes to `dst`, or NULL if none is running. */
fake_run_t *fake_lib_running(const void *dst);
/* Both wake the task, and make progress until all that follows has happened. */
void fake_lib_end(fake_run_t *run, tutti_status_t outcome);
void fake_lib_end_transfer(int index, tutti_status_t outcome);
void fake_lib_settle(void);

/* Until fake_lib_close. The process has run in time that is skipped, but not while suspended. */
void fake_clock_skip(long seconds);
void fake_clock_suspend(long seconds);

#endif
