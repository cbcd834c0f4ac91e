/* Finalize, destroy, revoke and abort. */
#ifndef NCCL_ENDING_H
#define NCCL_ENDING_H

#include "communicator.h"

/* Ends the calls that the communicator has in flight, if any, which fails it on all ranks. */
ncclResult_t ending_stop_calls(const char *function, ncclComm_t comm);

#endif
