/* Puts the calls of a group on their streams. */
#ifndef NCCL_LAUNCH_H
#define NCCL_LAUNCH_H

#include "call.h"

/* It may change the calls and their order. */
ncclResult_t launch_calls(call_t *calls, size_t count);

/* The communicator is ending, and its device is current. */
void launch_free_stream(ncclComm_t comm);

#endif
