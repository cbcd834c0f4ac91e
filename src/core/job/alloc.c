/* tutti_alloc, which may come before any job has loaded the library that brings CUDA memory. */
#include "core/request/alloc.h"

#include "core/component/modules.h"
#include "core/context/memories.h"
#include "core/team/team.h"

static tutti_status_t allocate(const tutti_team_t *team, size_t bytes, tutti_memory_t kind,
                               void **buffer)
{
    tutti_status_t status = team ? team_check_handle(team) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    if (!buffer)
        return error_set(TUTTI_ERR_ARGUMENT, "the place for the buffer is NULL");
    if ((unsigned)kind > TUTTI_MEMORY_CUDA)
        return error_set(TUTTI_ERR_ARGUMENT, "%d is not a kind of memory (tutti_memory_t)",
                         (int)kind);
    if (!team && !memory_table(kind) && !modules_load("cuda", ""))
        return error_no_memory();
    if (!memory_table(kind))
        return error_set(TUTTI_ERR_UNSUPPORTED, "CUDA memory is not available: %s",
                         memories_why_no_cuda);
    const char *problem = buffers_allocate(memory_table(kind), bytes, buffer);
    if (problem)
        return error_set(TUTTI_ERR_NO_MEMORY, "cannot allocate %zu bytes: %s", bytes, problem);
    return TUTTI_OK;
}

tutti_status_t tutti_alloc(tutti_team_t *team, size_t bytes, tutti_memory_t kind, void **buffer)
{
    SET_CALLER_ASIDE();
    if (buffer)
        *buffer = NULL;
    tutti_status_t status = allocate(team, bytes, kind, buffer);
    return status == TUTTI_OK ? status : error_within("tutti_alloc", status);
}
