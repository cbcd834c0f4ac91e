/* A plan as a task: what the core runs for a library that only brings a transport. */
#ifndef PLAN_TASK_H
#define PLAN_TASK_H

#include "plan/runner.h"

/* What the plans of all of a job's teams share. All zeros but `services` to begin with. */
typedef struct {
    const tutti_services_t *services;
    struct plan_run *idle_runs;
    workspace_t spare_workspace;
} plan_job_t;

enum { CACHED_PLANS = 4 };

typedef struct {
    plan_t plan;
    const plan_algorithm_t *algorithm; /* NULL if the plan is not valid */
    int users;                         /* tasks that are running it */
} cached_plan_t;

/* The `team` of a plan's task. All zeros but `job` to begin with. */
typedef struct {
    plan_job_t *job;
    cached_plan_t plans[CACHED_PLANS];
    unsigned next_victim;
} plan_team_t;

/* They run plan_algorithms[task->algorithm] over task->transport. */
extern const tutti_task_ops_t plan_task_ops;

void plan_team_free(plan_team_t *team);
void plan_job_free(plan_job_t *job);

#endif
