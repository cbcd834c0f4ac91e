#include "core/context/memories.h"

#include "memory/host/memory.h"

const tutti_team_lib_t *_Atomic memories_cuda_lib;
const char *_Atomic memories_why_no_cuda = "no job has been started";

const tutti_memory_ops_t *memory_table(tutti_memory_t kind)
{
    if (kind != TUTTI_MEMORY_CUDA)
        return &host_memory;
    return memories_have_cuda() ? memories_cuda_lib->cuda_memory : NULL;
}

const tutti_executor_ops_t *executor_table(tutti_memory_t kind)
{
    if (kind != TUTTI_MEMORY_CUDA)
        return &host_executor;
    return memories_have_cuda() ? memories_cuda_lib->cuda_executor : NULL;
}

const tutti_stream_ops_t *stream_table(void)
{
    return memories_have_cuda() ? memories_cuda_lib->streams : NULL;
}

const tutti_queue_ops_t *queue_table(void)
{
    return memories_have_cuda() ? memories_cuda_lib->queues : NULL;
}
