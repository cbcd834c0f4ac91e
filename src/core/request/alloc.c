/* tutti_alloc and tutti_free. The memories keep track of their buffers, which outlive any job. */
#include "core/team/team.h"

tutti_status_t tutti_alloc(tutti_team_t *team, size_t bytes, tutti_memory_t kind, void **buffer)
{
    if (buffer)
        *buffer = NULL;
    if (!team || !buffer)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_alloc: the %s is NULL",
                         team ? "place for the buffer" : "team");
    if (team->context->fork_count != process_fork_count)
        return context_refuse_child();
    if ((unsigned)kind > TUTTI_MEMORY_CUDA)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "tutti_alloc: %d is not a kind of memory (tutti_memory_t)", (int)kind);
    const tutti_memory_ops_t *memory = modules_memory(kind);
    if (!memory)
        return error_set(TUTTI_ERR_UNSUPPORTED, "tutti_alloc: CUDA memory is not available: %s",
                         modules_why_no_cuda());
    const char *problem = memory->allocate(bytes, buffer);
    return problem ? error_set(TUTTI_ERR_NO_MEMORY, "tutti_alloc: cannot allocate %zu bytes: %s",
                               bytes, problem)
                   : TUTTI_OK;
}

tutti_status_t tutti_free(void *buffer)
{
    const tutti_memory_ops_t *cuda = modules_memory(TUTTI_MEMORY_CUDA);
    if (!buffer || modules_memory(TUTTI_MEMORY_HOST)->release(buffer, NULL) ||
        (cuda && cuda->release(buffer, NULL)))
        return TUTTI_OK;
    return error_set(TUTTI_ERR_ARGUMENT,
                     "tutti_free: %p did not come from tutti_alloc, or has been freed already",
                     buffer);
}
