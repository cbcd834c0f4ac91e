/* Does ahead of time what would otherwise wait, within a call, for the device or for peers. Both
 * functions block, and expect the communicator's device to be current. */
#ifndef TEAM_LIB_NCCL_WARM_UP_H
#define TEAM_LIB_NCCL_WARM_UP_H

#include "team_lib/nccl/library.h"

/* A byte on the device, for calls whose data does not matter. It is never freed, so that a
 * graph may outlive its team. */
const char *warm_up_token(int device, cudaStream_t stream, void **token);

/* Connects every algorithm that NCCL may choose. It launches nothing. */
void warm_up_algorithms(ncclComm_t handle, int size, void *token, cudaStream_t stream);

#endif
