#include "tools/gpu.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

void gpu_choose(tutti_team_t *team)
{
    const tutti_memory_ops_t *memory = tutti_inspect_memory(TUTTI_MEMORY_CUDA);
    if (!memory) {
        must(tutti_alloc(team, 1, TUTTI_MEMORY_CUDA, &(void *){NULL})); /* for the reason */
        fatal("cannot use a GPU: no CUDA module");
    }
    int index = tutti_inspect_locality(team, tutti_rank(team))->host_rank;
    const char *problem = memory->use_device ? memory->use_device(index) : NULL;
    if (problem)
        fatal("cannot use a GPU: %s", problem);
}

bool gpu_is_shared(tutti_team_t *team)
{
    const tutti_memory_ops_t *memory = tutti_inspect_memory(TUTTI_MEMORY_CUDA);
    tutti_gpu_t own = {0};
    if (memory->probe)
        memory->probe(&own);
    uint64_t *identities = must_allocate((size_t)tutti_size(team), sizeof(*identities));
    must(tutti_allgather(team, &own.identity, identities, 1, TUTTI_UINT64, NULL));
    bool is_shared = false;
    for (int rank = 0; rank < tutti_rank(team); rank++)
        is_shared |= identities[rank] == own.identity;
    free(identities);
    must(tutti_allreduce(team, &is_shared, &is_shared, 1, TUTTI_BOOL, TUTTI_LOR, NULL));
    return is_shared;
}

const char *gpu_wait(const tutti_executor_ops_t *executor)
{
    if (!executor->record)
        return NULL;
    void *event = NULL;
    bool reached = false;
    const char *problem = executor->record(NULL, &event);
    /* The thread that advances enqueued calls may be bound to the same core. */
    while (!problem && !(problem = executor->query(event, &reached)) && !reached)
        sched_yield();
    if (event)
        executor->destroy_event(event);
    return problem;
}

static bool is_from(const char *algorithm, const char *library)
{
    size_t length = strlen(library);
    return strncmp(algorithm, library, length) == 0 && algorithm[length] == '/';
}

gpu_path_t gpu_path_of(const char *algorithm)
{
    if (strcmp(algorithm, "cuda/staged") == 0)
        return GPU_PATH_STAGED;
    return is_from(algorithm, "cuda") || is_from(algorithm, "nccl") ? GPU_PATH_DIRECT
                                                                    : GPU_PATH_PLANNED;
}
