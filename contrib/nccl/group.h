/* A thread's group. Outside one, a call or operation is a group by itself. */
#ifndef NCCL_GROUP_H
#define NCCL_GROUP_H

#include "call.h"

/* Makes, finalizes or destroys a communicator. It is the first member of a block from malloc, which
 * the group frees. A group's operations run after its calls. Those on one communicator run in
 * order, and those on different ones side by side. */
typedef struct operation {
    /* One of these two is called. Without `cancel`, it runs even if its group has an error. */
    ncclResult_t (*run)(struct operation *operation);
    void (*cancel)(struct operation *operation, ncclResult_t cause);
    ncclComm_t comm;       /* that it is on, or NULL */
    ncclComm_t child;      /* that it makes, or NULL */
    bool blocks;           /* as its communicator does */
    bool ends_handle;      /* it is a destroy */
    bool closes;           /* after it, the communicator can be no parent */
    bool is_in_background; /* the group sets this */
    struct operation *next;
} operation_t;

/* These return what the entry point is to return. */
ncclResult_t group_add_call(call_t *call);
ncclResult_t group_add_operation(operation_t *operation);
/* An entry point has refused its arguments, so nothing else of the group starts either. */
ncclResult_t group_refuse(ncclResult_t result);

/* Whether an operation in this thread's open group is going to close the communicator. */
bool group_closes(ncclComm_t comm);

void group_begin(void);
ncclResult_t group_end(void);

#endif
