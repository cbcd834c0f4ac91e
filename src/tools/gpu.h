/* How the subcommands use a GPU, which they reach only through the library's tables. */
#ifndef TOOLS_GPU_H
#define TOOLS_GPU_H

#include "tools/tool.h"

/* Makes the GPU current whose index is the rank's number on its host, modulo the GPUs that it sees,
 * or ends the command. Only teams made afterwards know of it. */
void gpu_choose(tutti_team_t *team);

/* Collective. Whether any two ranks have the same GPU current. */
bool gpu_is_shared(tutti_team_t *team);

/* Collective. Whether a message between any two ranks can be a copy from GPU to GPU. */
bool gpu_has_peer_copies(tutti_team_t *team);

/* Waits for the executor's work on the default stream. Returns NULL, or what went wrong. */
const char *gpu_wait(const tutti_executor_ops_t *executor);

/* What an algorithm does with CUDA memory, by its name in tutti_last_algorithm. */
typedef enum {
    GPU_PATH_DIRECT, /* from GPU to GPU */
    GPU_PATH_STAGED, /* through host memory, while the GPU is free for others */
    GPU_PATH_PLANNED /* through host memory, by a plan for which a kernel may spin */
} gpu_path_t;

gpu_path_t gpu_path_of(const char *algorithm);

#endif
