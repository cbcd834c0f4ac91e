/* Runs a plan over a transport and a memory.
 *
 * The call is cut into fragments, each a slice of every block, and a few of them go through the
 * plan at once in pipeline slots. Transfers then overlap reductions, and scratch does not grow with
 * the call. */
#ifndef PLAN_RUNNER_H
#define PLAN_RUNNER_H

#include "plan/plan.h"

enum { PIPELINE_SLOTS = 4 };

typedef struct {
    char *base;
    size_t bytes;
} workspace_t;

typedef struct {
    size_t fragment;
    int first_step, end_step; /* the round in flight */
    int transfer_count, transfers_done;
    bool busy;
    tutti_transfer_t *transfers;
    struct iovec *pieces;
    char *scratch, *own_input, *own_output;
} pipeline_slot_t;

typedef struct {
    /* Set by the caller before runner_start. */
    const plan_t *plan;
    const tutti_transport_t *transport;
    const tutti_executor_ops_t *executor;
    const tutti_group_t *group;
    workspace_t *spare; /* where a large workspace waits between calls; shared by many executors */

    /* After a failure: the transfer that failed, or else what went wrong. */
    tutti_transfer_t failed;
    const char *problem;

    tutti_task_t *task;
    const tutti_args_t *call;
    size_t slice; /* elements of a block in one fragment */
    size_t fragment_count, next_fragment;
    size_t accumulator_size;
    bool accumulators, copies_input, lends_output;
    int slot_count;
    pipeline_slot_t pipeline[PIPELINE_SLOTS];
    const void **sources;
    workspace_t workspace;
} plan_runner_t;

/* The bytes of one block in one fragment. It depends only on what all ranks know alike. */
size_t runner_slice_bytes(const tutti_link_t *link, int blocks, int radix);

/* Once either returns anything but TUTTI_IN_PROGRESS, the runner has let go of the call. */
tutti_status_t runner_start(plan_runner_t *runner, tutti_task_t *task);
tutti_status_t runner_test(plan_runner_t *runner);
void runner_cancel(plan_runner_t *runner);
void runner_free(plan_runner_t *runner);

#endif
