/* Runs a plan over a transport and a memory.
 *
 * The call is cut into fragments, each a slice of every block, and a few of them go through the
 * plan at once in lanes. Transfers then overlap folds, and scratch does not grow with the call. */
#ifndef PLAN_RUNNER_H
#define PLAN_RUNNER_H

#include "plan/plan.h"

enum { EXECUTOR_LANES = 4 };

typedef struct {
    char *base;
    size_t bytes;
} workspace_t;

typedef struct {
    size_t fragment;
    int first_step, end_step; /* the round in flight */
    int transfer_count, transfers_done;
    bool busy;
    tutti_transfer_t *transfers;
    struct iovec *pieces;
    char *scratch, *own_input, *own_output;
} lane_t;

typedef struct {
    /* Set by the caller before executor_start. */
    const plan_t *plan;
    const tutti_transport_t *transport;
    const tutti_memory_ops_t *memory;
    const tutti_group_t *group;
    workspace_t *spare; /* where a large workspace waits between calls; shared by many executors */

    /* After a failure: the transfer that failed, or else what went wrong. */
    tutti_transfer_t failed;
    const char *problem;

    tutti_descriptor_t *call;
    size_t slice; /* elements of a block in one fragment */
    size_t fragment_count, next_fragment;
    size_t partial_size;
    bool partials, copies_input, lends_output;
    int lane_count;
    lane_t lanes[EXECUTOR_LANES];
    const void **sources;
    workspace_t workspace;
} executor_t;

/* The bytes of one block in one fragment. It depends only on what all ranks know alike. */
size_t executor_slice_bytes(const tutti_link_t *link, int blocks, int radix);

static inline uint64_t executor_tag(const tutti_descriptor_t *call, size_t fragment)
{
    return (uint32_t)call->sequence | (fragment & 0x7fffffff) << 32;
}

/* Once either returns anything but TUTTI_IN_PROGRESS, the executor has let go of the call. */
tutti_status_t executor_start(executor_t *executor, tutti_descriptor_t *call);
tutti_status_t executor_test(executor_t *executor);
void executor_cancel(executor_t *executor);
void executor_free(executor_t *executor);

#endif
