#include "tools/gpu.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "coll/placement.h"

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

/* Collective. */
static bool is_true_of_a_pair(tutti_team_t *team,
                              bool (*test)(const tutti_gpu_t *a, const tutti_gpu_t *b))
{
    const tutti_memory_ops_t *memory = tutti_inspect_memory(TUTTI_MEMORY_CUDA);
    tutti_gpu_t own = {0};
    if (memory->probe)
        memory->probe(&own);
    tutti_gpu_t *gpus = must_allocate((size_t)tutti_size(team), sizeof(*gpus));
    must(tutti_allgather(team, &own, gpus, sizeof(own), TUTTI_UINT8, NULL));
    bool is_true = false;
    for (int rank = 0; rank < tutti_rank(team); rank++)
        is_true |= test(&gpus[rank], &own);
    free(gpus);
    must(tutti_allreduce(team, &is_true, &is_true, 1, TUTTI_BOOL, TUTTI_LOR, NULL));
    return is_true;
}

static bool are_the_same(const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    return a->identity == b->identity;
}

bool gpu_is_shared(tutti_team_t *team)
{
    return is_true_of_a_pair(team, are_the_same);
}

static bool are_untrusted(const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    return !placement_trusts(a, b);
}

bool gpu_has_peer_copies(tutti_team_t *team)
{
    return count_hosts(team) == 1 && !is_true_of_a_pair(team, are_untrusted);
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
    if (strcmp(algorithm, "cuda/staged") == 0 || strcmp(algorithm, "cuda/compressed") == 0)
        return GPU_PATH_STAGED;
    return is_from(algorithm, "cuda") || is_from(algorithm, "nccl") ? GPU_PATH_DIRECT
                                                                    : GPU_PATH_PLANNED;
}
