#include "plan/task.h"

#include <stdlib.h>

#include "plan/runner.h"
#include "utils/assertion.h"

/* What a task keeps in its `room`. */
typedef struct __attribute__((may_alias)) {
    brief_runner_t *brief; /* the job's, if the task has it; else it has `runner` */
    plan_runner_t runner;
    plan_t *plan;
    cached_plan_t *cached; /* that has the plan; NULL if the plan is a spare one of the job's */
} plan_task_t;

_Static_assert(sizeof(plan_task_t) <= TUTTI_TASK_ROOM, "a plan's state fits in its task");

static plan_task_t *state_of(tutti_task_t *task)
{
    return (plan_task_t *)task->room;
}

static plan_job_t *job_of(const tutti_task_t *task)
{
    return ((const plan_team_t *)task->team)->job;
}

static tutti_status_t fail(const tutti_task_t *task, tutti_status_t status, const char *problem)
{
    return job_of(task)->services->fail(task->group, status, "could not run %s with %s: %s",
                                        traits_of(task->args)->name,
                                        plan_algorithms[task->algorithm].name, problem);
}

/* ---- Finding the plan ---- */

static bool build(plan_t *plan, const tutti_task_t *task)
{
    plan->collective = task->args->collective;
    plan->rank = task->group->rank;
    plan->size = task->group->size;
    plan->root = task->args->root;
    plan->radix = task->radix;
    return plan_build(plan, &plan_algorithms[task->algorithm]);
}

static cached_plan_t *find_cached(plan_team_t *team, const tutti_task_t *task)
{
    for (cached_plan_t *cached = team->plans; cached < team->plans + CACHED_PLANS; cached++)
        if (cached->algorithm == &plan_algorithms[task->algorithm] &&
            cached->plan.collective == task->args->collective &&
            cached->plan.root == task->args->root && cached->plan.radix == task->radix)
            return cached;
    return NULL;
}

static cached_plan_t *find_victim(plan_team_t *team)
{
    for (int i = 0; i < CACHED_PLANS; i++) {
        cached_plan_t *cached = &team->plans[team->next_victim++ % CACHED_PLANS];
        if (cached->users == 0)
            return cached;
    }
    return NULL;
}

static void free_spare(plan_t *plan)
{
    plan_free(plan);
    free(plan);
}

static void give_spare(plan_job_t *job, plan_t *plan)
{
    if (job->spare_plan_count < (int)COUNT_OF(job->spare_plans))
        job->spare_plans[job->spare_plan_count++] = plan;
    else
        free_spare(plan);
}

static plan_t *build_spare(const tutti_task_t *task)
{
    plan_job_t *job = job_of(task);
    plan_t *plan = job->spare_plan_count > 0 ? job->spare_plans[--job->spare_plan_count]
                                             : calloc(1, sizeof(plan_t));
    if (!plan || build(plan, task))
        return plan;
    give_spare(job, plan);
    return NULL;
}

/* False for lack of memory. */
static bool take_plan(tutti_task_t *task)
{
    plan_task_t *state = state_of(task);
    cached_plan_t *cached = find_cached(task->team, task);
    if (!cached && (cached = find_victim(task->team))) {
        cached->algorithm = NULL;
        if (!build(&cached->plan, task))
            return false;
        cached->algorithm = &plan_algorithms[task->algorithm];
    }
    state->cached = cached;
    if (!cached)
        return (state->plan = build_spare(task)) != NULL;
    cached->users++;
    state->plan = &cached->plan;
    return true;
}

static void give_plan(tutti_task_t *task)
{
    plan_task_t *state = state_of(task);
    if (!state->cached) {
        give_spare(job_of(task), state->plan);
        return;
    }
    ASSERT(state->cached->users > 0);
    state->cached->users--;
}

/* ---- The task ---- */

static tutti_status_t init(tutti_task_t *task)
{
    plan_job_t *job = job_of(task);
    plan_task_t *state = state_of(task);
    ASSERT(plan_algorithms[task->algorithm].collectives & TUTTI_BIT(task->args->collective));
    if (!take_plan(task))
        return fail(task, TUTTI_ERR_NO_MEMORY, "there is no memory for its plan");
    if (UNLIKELY(!job->brief))
        job->brief = brief_new(job->services);
    state->brief = job->brief && brief_begin(job->brief, task, state->plan) ? job->brief : NULL;
    if (state->brief)
        return TUTTI_OK;
    const char *problem;
    tutti_status_t status =
        runner_init(&state->runner, task, state->plan, job->services, &job->workspaces, &problem);
    if (status == TUTTI_OK)
        return TUTTI_OK;
    give_plan(task);
    return fail(task, status, problem);
}

static tutti_status_t progress_pipeline(tutti_task_t *task)
{
    runner_failure_t failure;
    tutti_status_t status = runner_progress(&state_of(task)->runner, &failure);
    if (status >= 0)
        return status;
    if (failure.problem)
        return fail(task, status, failure.problem);
    return job_of(task)->services->transfer_failed(task, &failure.transfer);
}

ALWAYS_INLINE tutti_status_t step(tutti_task_t *task,
                                  tutti_status_t (*brief_step)(brief_runner_t *,
                                                               const tutti_transfer_t **))
{
    if (!state_of(task)->brief)
        return progress_pipeline(task);
    const tutti_transfer_t *failed;
    tutti_status_t status = brief_step(state_of(task)->brief, &failed);
    return status >= 0 ? status : job_of(task)->services->transfer_failed(task, failed);
}

static tutti_status_t post(tutti_task_t *task)
{
    return step(task, brief_post);
}

static tutti_status_t progress(tutti_task_t *task)
{
    return step(task, brief_progress);
}

static void cancel(tutti_task_t *task)
{
    if (state_of(task)->brief)
        brief_cancel(state_of(task)->brief);
    else
        runner_cancel(&state_of(task)->runner);
}

static void finalize(tutti_task_t *task)
{
    if (state_of(task)->brief)
        brief_end(state_of(task)->brief);
    else
        runner_finalize(&state_of(task)->runner, &job_of(task)->workspaces);
    give_plan(task);
}

const tutti_task_ops_t plan_task_ops = {
    .init = init, .post = post, .progress = progress, .cancel = cancel, .finalize = finalize};

void plan_team_free(plan_team_t *team)
{
    for (int i = 0; i < CACHED_PLANS; i++) {
        ASSERT(team->plans[i].users == 0);
        plan_free(&team->plans[i].plan);
        team->plans[i].algorithm = NULL;
    }
}

void plan_job_free(plan_job_t *job)
{
    while (job->spare_plan_count > 0)
        free_spare(job->spare_plans[--job->spare_plan_count]);
    workspace_pool_free(&job->workspaces);
    free(job->brief);
    job->brief = NULL;
}
