/* Runs a plan for one task, over any transport and any pair of memory and executor tables.
 *
 * A few of the call's fragments (layout.h) go through the plan at once, each in a pipeline slot.
 * Transfers then overlap reductions, and scratch does not grow with the call.
 *
 * States of a pipeline slot:
 *
 *   IDLE -> COPYING_INPUT -> AWAITING_EXECUTOR -> TRANSFERRING -> REDUCING
 *    ^                          |        ^                           |
 *    +---- no round is left ----+        +------- next round --------+
 *
 * COPYING_INPUT is skipped unless the layout copies the input, and AWAITING_EXECUTOR unless an
 * asynchronous executor was given work. A plan that compresses does so as it copies the input, and
 * decompresses the results that have travelled once no round is left.
 *
 * Messages (messages.h): one for each send step and fragment, tagged with the call's sequence
 * number and the fragment's index.
 *
 * Invariants:
 * - Fragments start in order, so the oldest unfinished one is in flight on every rank.
 * - The transport and the executor never have the same slot's memory at once: a round's transfers
 *   are posted after the executor has passed an event, and reduced after they have all ended.
 * - The runner dereferences the call's memory only to apply a custom reducer.
 * - One call of runner_progress works on one fragment, or on one piece of a copy that is longer.
 *
 * Ordering: all executor work goes on the task's stream, and is done in that order. */
#ifndef PLAN_RUNNER_H
#define PLAN_RUNNER_H

#include "plan/layout.h"
#include "plan/workspace.h"

/* A deep plan may have more. */
enum { USUAL_PIPELINE_SLOTS = 4 };

/* The fields are runner.c's own. They are here so that a task can hold a runner. */
typedef struct {
    tutti_task_t *task;
    layout_t layout;
    workspace_t *workspace; /* has the pipeline slots, and all that they point to */
    const tutti_executor_ops_t *executor;
    const void **sources; /* of one local reduction */
    size_t fragments_started, fragments_finished;
    int slot_count, next_slot;
    bool unrecorded; /* an asynchronous executor has work that no event follows yet */
    bool cancelled;
    const char *problem;
    int failed_slot; /* that has a failed message */
} plan_runner_t;

/* Why a run has failed: `problem`, or if that is NULL, `transfer`. */
typedef struct {
    const char *problem;
    tutti_transfer_t transfer;
} runner_failure_t;

/* After an error, there is nothing to finalize. */
tutti_status_t runner_init(plan_runner_t *runner, tutti_task_t *task, const plan_t *plan,
                           const tutti_services_t *services, workspace_pool_t *pool,
                           const char **problem);
/* Sets the task's `progressed` and `sleeps`. On an error it fills in `failure` and cancels the run.
 * A cancelled run stays in progress, and sleeps. */
tutti_status_t runner_progress(plan_runner_t *runner, runner_failure_t *failure);
/* Harmless if the run has ended or was cancelled before. */
void runner_cancel(plan_runner_t *runner);
void runner_finalize(plan_runner_t *runner, workspace_pool_t *pool);

#endif
