/* The CUDA team library: allreduce for the ranks of one host. */
#ifndef TEAM_LIB_CUDA_CUDA_H
#define TEAM_LIB_CUDA_CUDA_H

#include "utils/cuda/kernels/fold.h"
#include "utils/cuda/memory.h"
#include "utils/host/board.h"

typedef struct {
    int device_waits; /* calls whose next move depends on the GPU, which cannot ring a bell */
    int timer;
} cuda_job_t;

typedef enum { AWAIT_INPUT, AWAIT_REQUESTS, AWAIT_KERNEL, AWAIT_REPLY, AWAIT_OUTPUT } cuda_stage_t;

typedef struct {
    cuda_job_t *job;
    board_t board;
    bool shares_process; /* with rank 0, so that it can use this rank's pointers as they are */

    /* Made for the device of a call when first needed. */
    int device;
    bool high_priority;
    cudaStream_t stream;
    void *marker;
    char *staging;
    size_t staging_bytes;

    /* The call in progress. */
    cuda_stage_t stage;
    bool on_device, staged;
    size_t done, chunk; /* bytes */
    int mapped;
    void *buffers[2 * CUDA_FOLD_MOST_BUFFERS]; /* each rank's source and destination, on rank 0 */
} cuda_team_t;

tutti_status_t leader_start(void *state, tutti_descriptor_t *call);
tutti_status_t leader_test(void *state, tutti_descriptor_t *call);
void leader_cancel(void *state, tutti_descriptor_t *call);
void leader_release_device(cuda_team_t *team);

#endif
