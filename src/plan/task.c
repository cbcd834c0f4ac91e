#include "plan/task.h"

#include <stdlib.h>

/* A task's state, from the job's pool. */
typedef struct plan_run {
    struct plan_run *next_idle;
    plan_runner_t runner;
    cached_plan_t *cached;
    cached_plan_t own; /* for when all the team's cached plans are in use */
} plan_run_t;

static tutti_status_t fail(const tutti_task_t *task, tutti_status_t status, const char *problem)
{
    const plan_team_t *team = task->team;
    return team->job->services->fail(task->group, status, "%s could not be run: %s",
                                     traits_of(task->args)->name, problem);
}

static bool serves(const cached_plan_t *cached, const tutti_task_t *task)
{
    return cached->algorithm == &plan_algorithms[task->algorithm] &&
           cached->plan.collective == task->args->collective &&
           cached->plan.root == task->args->root && cached->plan.radix == task->radix;
}

/* NULL for lack of memory. */
static cached_plan_t *find_plan(const tutti_task_t *task, plan_run_t *run)
{
    plan_team_t *team = task->team;
    for (int i = 0; i < CACHED_PLANS; i++)
        if (serves(&team->plans[i], task))
            return &team->plans[i];
    cached_plan_t *cached = &team->plans[team->next_victim];
    team->next_victim = (team->next_victim + 1) % CACHED_PLANS;
    if (cached->users > 0)
        cached = &run->own;
    cached->plan.collective = task->args->collective;
    cached->plan.rank = task->group->rank;
    cached->plan.size = task->group->size;
    cached->plan.root = task->args->root;
    cached->plan.radix = task->radix;
    bool built = plan_build(&cached->plan, &plan_algorithms[task->algorithm]);
    cached->algorithm = built ? &plan_algorithms[task->algorithm] : NULL;
    return built ? cached : NULL;
}

static tutti_status_t init(tutti_task_t *task)
{
    plan_job_t *job = ((plan_team_t *)task->team)->job;
    if (!job->idle_runs)
        job->idle_runs = calloc(1, sizeof(plan_run_t));
    plan_run_t *run = job->idle_runs;
    if (!run || !(run->cached = find_plan(task, run)))
        return fail(task, TUTTI_ERR_NO_MEMORY, "there is no memory for its plan");
    job->idle_runs = run->next_idle;
    run->cached->users++;
    run->runner.plan = &run->cached->plan;
    run->runner.transport = task->transport;
    run->runner.executor = job->services->executor(task->args->memory);
    run->runner.group = task->group;
    run->runner.spare = &job->spare_workspace;
    task->state = run;
    return TUTTI_OK;
}

static tutti_status_t explain(tutti_task_t *task, tutti_status_t status)
{
    const plan_runner_t *runner = &((plan_run_t *)task->state)->runner;
    if (status >= 0)
        return status;
    if (runner->problem)
        return fail(task, status, runner->problem);
    return ((plan_team_t *)task->team)->job->services->transfer_failed(task, &runner->failed);
}

static tutti_status_t post(tutti_task_t *task)
{
    return explain(task, runner_start(&((plan_run_t *)task->state)->runner, task));
}

static tutti_status_t progress(tutti_task_t *task)
{
    return explain(task, runner_test(&((plan_run_t *)task->state)->runner));
}

static void cancel(tutti_task_t *task)
{
    runner_cancel(&((plan_run_t *)task->state)->runner);
}

static void finalize(tutti_task_t *task)
{
    plan_job_t *job = ((plan_team_t *)task->team)->job;
    plan_run_t *run = task->state;
    run->cached->users--;
    run->next_idle = job->idle_runs;
    job->idle_runs = run;
}

const tutti_task_ops_t plan_task_ops = {init, post, progress, cancel, finalize};

void plan_team_free(plan_team_t *team)
{
    for (int i = 0; i < CACHED_PLANS; i++)
        plan_free(&team->plans[i].plan);
}

void plan_job_free(plan_job_t *job)
{
    for (plan_run_t *run; (run = job->idle_runs) != NULL; free(run)) {
        job->idle_runs = run->next_idle;
        runner_free(&run->runner);
        plan_free(&run->own.plan);
    }
    free(job->spare_workspace.base);
    job->spare_workspace = (workspace_t){0};
}
