/* A plan as a task: what the core runs for a library that only brings a transport. */
#ifndef PLAN_TASK_H
#define PLAN_TASK_H

#include "plan/brief.h"
#include "plan/workspace.h"

enum { CACHED_PLANS = 4 };

typedef struct {
    plan_t plan;
    const plan_algorithm_t *algorithm; /* NULL if the plan is not valid */
    int users;                         /* tasks that are running it */
} cached_plan_t;

/* What the plans of all of a job's teams share. All zeros but `services` to begin with. */
typedef struct {
    const tutti_services_t *services;
    workspace_pool_t workspaces;
    brief_runner_t *brief; /* made on first use */
    /* For tasks that find all of their team's cached plans in use by others. */
    plan_t *spare_plans[TUTTI_MAX_SLOTS];
    int spare_plan_count;
} plan_job_t;

/* The `team` of a plan's task. All zeros but `job` to begin with. */
typedef struct {
    plan_job_t *job;
    cached_plan_t plans[CACHED_PLANS];
    unsigned next_victim;
} plan_team_t;

/* They run plan_algorithms[task->algorithm] with task->radix over task->transport. */
extern const tutti_task_ops_t plan_task_ops;

/* Once all their tasks have been finalized. */
void plan_team_free(plan_team_t *team);
void plan_job_free(plan_job_t *job);

#endif
