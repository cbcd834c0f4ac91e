/* The two ways in which a call becomes work for NCCL. */
#ifndef TEAM_LIB_NCCL_ALGORITHMS_H
#define TEAM_LIB_NCCL_ALGORITHMS_H

#include "team_lib/nccl/communicator.h"

/* nccl/auto: NCCL's own collectives, and its sends and receives. */
bool auto_keeps_arithmetic(const tutti_args_t *args);
/* Of the collectives whose sizes all ranks know: whether it is made of sends and receives. */
bool auto_needs_all_pairs(const tutti_args_t *args);
const char *auto_launch(communicator_t *communicator, const tutti_task_t *task,
                        const tutti_launch_t *launch);

/* nccl/exchange: any reduction that is not empty, in rank order. It needs all pairs. */
const char *exchange_launch(communicator_t *communicator, const tutti_task_t *task,
                            const tutti_launch_t *launch);

#endif
