/* A team whose ranks all run their plans in this thread, over a transport that delivers only when
 * it is told to. It plays the core's part, and never calls a task that sleeps. Its CUDA memory is
 * the stand-in device. */
#ifndef TEST_UNIT_PLAN_FAKE_TEAM_H
#define TEST_UNIT_PLAN_FAKE_TEAM_H

#include "plan/task.h"

enum { FAKE_RANKS = 3, FAKE_MESSAGE_BYTES = 1024, FAKE_TRANSFERS = 1024 };

typedef struct {
    tutti_args_t args;
    tutti_task_t task;
    tutti_status_t status;
    bool posted, woken;
} fake_call_t;

typedef struct {
    plan_job_t job;
    plan_team_t team;
    tutti_group_t group;
    tutti_transport_t transport;
} fake_rank_t;

typedef struct {
    tutti_transfer_t *transfer;
    int rank;
    bool is_send;
} fake_transfer_t;

typedef struct {
    fake_rank_t ranks[FAKE_RANKS];
    fake_transfer_t transfers[FAKE_TRANSFERS]; /* that have not ended, oldest first */
    int transfer_count;

    /* For a test to set. */
    bool device_is_stalled;       /* no event is reached */
    int device_work_until_error;  /* 0 for never */
    bool awaits_word_of_failures; /* transfer_failed returns TUTTI_IN_PROGRESS */

    /* For a test to read. */
    size_t largest_message;
    size_t most_work_in_a_call; /* bytes that the host's executor wrote */
    int device_allocations, device_releases, failures;
    char error[256];
    tutti_transfer_t failed_transfer;
} fake_team_t;

extern fake_team_t fake_team;

void fake_team_open(void);
/* Checks that no transfer and no memory of the device is left. */
void fake_team_close(void);

/* Initialises the call's task, for call->args. */
void fake_team_init(fake_call_t *call, int rank, const char *algorithm, uint64_t sequence);
/* Posts or progresses the task, unless it sleeps or has ended. Returns whether it did. */
bool fake_team_step(fake_call_t *call);
/* Ends all transfers that have met their match. Returns whether there were any. */
bool fake_team_deliver(void);
/* Both of those, until nothing more happens. */
void fake_team_run(fake_call_t *calls, size_t count);
/* Finalizes the tasks, after cancelling those that have not succeeded. */
void fake_team_finish(fake_call_t *calls, size_t count);

/* A buffer of either memory with a copy of `contents`. */
char *fake_team_buffer(tutti_memory_t memory, const void *contents, size_t bytes);
/* Copies the buffer to `contents`, unless that is NULL, and frees it. */
void fake_team_free_buffer(tutti_memory_t memory, char *buffer, void *contents, size_t bytes);

#endif
