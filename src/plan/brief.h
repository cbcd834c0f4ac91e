/* Runs a plan for a brief call: one on host memory that is a single fragment of equal blocks, and
 * works on the caller's buffers as they are. Such a call takes as long as its software, so this
 * leaves out all that runner.h has for the others. It sends the same messages, so each rank chooses
 * between the two by itself.
 *
 * A job has one of these runners, for whichever call finds it free. That task is polled and not
 * woken. */
#ifndef PLAN_BRIEF_H
#define PLAN_BRIEF_H

#include "plan/plan.h"

typedef struct brief_runner brief_runner_t;

/* NULL for lack of memory. free() ends it. */
brief_runner_t *brief_new(const tutti_services_t *services);

/* Takes the runner for the task. False if it is in use, or the call is not brief. */
bool brief_begin(brief_runner_t *runner, tutti_task_t *task, const plan_t *plan);
/* After an error, `failed` is the transfer that has it, and the others are cancelled. From then on
 * the run stays in progress, and sleeps. */
tutti_status_t brief_post(brief_runner_t *runner, const tutti_transfer_t **failed);
tutti_status_t brief_progress(brief_runner_t *runner, const tutti_transfer_t **failed);
void brief_cancel(brief_runner_t *runner);
void brief_end(brief_runner_t *runner);

#endif
