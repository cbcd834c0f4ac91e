/* A whole team library: a barrier for the ranks of one host, in which each rank counts its arrivals
 * in shared memory and waits for the others' counts to catch up.
 *
 *   cc -shared -fPIC team_lib.c $(pkg-config --cflags tutti) -o tutti_example.so
 *   TUTTI_PLUGIN_PATH=. tutti perf barrier -n 2 */
#include <stdio.h>
#include <stdlib.h>
#include <tutti_team_lib.h>

typedef struct {
    uint64_t arrivals;
    uint32_t users; /* ranks that may still read this */
} counter_t;

typedef struct {
    const tutti_group_t *group;
    counter_t *counters[]; /* by rank */
} team_t;

static const tutti_services_t *core;
static const tutti_memory_ops_t *memory;

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    core = services;
    memory = services->memory(TUTTI_MEMORY_HOST);
    return true;
}

/* The team info tells the other ranks where this one's counter is. */
static bool team_open(void *job, const tutti_group_t *group, void **state, tutti_team_info_t *info,
                      tutti_reason_t *reason)
{
    (void)job;
    team_t *team = *state = calloc(1, sizeof(team_t) + (size_t)group->size * sizeof(counter_t *));
    void *counter;
    if (!team || memory->allocate(sizeof(counter_t), &counter) != NULL) {
        snprintf(reason->text, sizeof(reason->text), "out of memory");
        free(team);
        return false;
    }
    team->group = group;
    team->counters[group->rank] = counter;
    team->counters[group->rank]->users = (uint32_t)group->size;
    tutti_handle_t handle;
    memory->share(counter, sizeof(counter_t), &handle);
    *info = (tutti_team_info_t){{handle.owner, handle.offset}};
    return true;
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    team_t *team = state;
    for (int rank = 0; rank < team->group->size; rank++) {
        void *counter;
        const char *problem = memory->map(
            &(tutti_handle_t){.owner = infos[rank].words[0], .offset = infos[rank].words[1]},
            &counter);
        if (problem)
            return core->fail(team->group, TUTTI_ERR_SYSTEM, "%s", problem);
        team->counters[rank] = counter;
    }
    /* The built-in libraries score below 100. */
    core->add_candidate(team->group, &(tutti_candidate_t){TUTTI_BARRIER, TUTTI_MEMORY_HOST,
                                                          .last_byte = SIZE_MAX, .score = 100});
    return TUTTI_OK;
}

static void team_close(void *state, bool declined)
{
    team_t *team = state;
    counter_t *own = team->counters[team->group->rank];
    for (int rank = 0; rank < team->group->size; rank++)
        if (team->counters[rank])
            __atomic_fetch_sub(&team->counters[rank]->users, 1, __ATOMIC_RELEASE);
    memory->release(own, declined ? NULL : &own->users);
    free(team);
}

/* The core does the waiting, and sees to timeouts, mismatches and lost ranks. */
static tutti_status_t progress(tutti_task_t *task)
{
    const team_t *team = task->team;
    uint64_t wanted = team->counters[team->group->rank]->arrivals;
    for (int rank = 0; rank < team->group->size; rank++)
        if (__atomic_load_n(&team->counters[rank]->arrivals, __ATOMIC_ACQUIRE) < wanted)
            return TUTTI_IN_PROGRESS;
    return TUTTI_OK;
}

static tutti_status_t post(tutti_task_t *task)
{
    const team_t *team = task->team;
    const tutti_group_t *group = team->group;
    __atomic_fetch_add(&team->counters[group->rank]->arrivals, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(group->job->sleepers, __ATOMIC_SEQ_CST))
        core->wake_team(group);
    return progress(task);
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "example",
    .summary = "a barrier, to show how a team library is written",
    .algorithms = (const tutti_algorithm_t[]){{"counters", TUTTI_BIT(TUTTI_BARRIER)}, {0}},
    .one_host = true,
    .load = load,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .tasks = {.post = post, .progress = progress},
};
