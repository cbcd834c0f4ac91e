/* NCCL's types and ops in Tutti's terms, and the PreMulSum ops that a program makes. */
#ifndef NCCL_ELEMENTS_H
#define NCCL_ELEMENTS_H

#include "call.h"

/* Sets the call's `type` and `bytes`. */
ncclResult_t elements_read_type(call_t *call, ncclDataType_t type);
/* After that: sets its `op` and `scalar`. */
ncclResult_t elements_read_op(call_t *call, ncclRedOp_t op);

/* The communicator is ending. */
void elements_free_ops(ncclComm_t comm);

#endif
