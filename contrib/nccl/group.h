/* A thread's group. Outside one, a call or chore is a group by itself. */
#ifndef NCCL_GROUP_H
#define NCCL_GROUP_H

#include "call.h"

/* The first member of a block from malloc, which the group frees. A group's chores run after its
 * calls, and all at once, but for those on one communicator, which run in order. */
typedef struct chore {
    /* One of these two is called. Without `cancel`, it runs even if its group has an error. */
    ncclResult_t (*run)(struct chore *chore);
    void (*cancel)(struct chore *chore, ncclResult_t cause);
    ncclComm_t comm;  /* that it is on, or NULL */
    ncclComm_t child; /* that it makes, or NULL */
    bool blocks;      /* as its communicator does */
    bool ends_handle;
    bool is_in_background; /* the group sets this */
    struct chore *next;
} chore_t;

/* These return what the entry point is to return. */
ncclResult_t group_add_call(call_t *call);
ncclResult_t group_add_chore(chore_t *chore);
/* An entry point has refused its arguments, so nothing else of the group starts either. */
ncclResult_t group_refuse(ncclResult_t result);

void group_begin(void);
ncclResult_t group_end(void);

#endif
