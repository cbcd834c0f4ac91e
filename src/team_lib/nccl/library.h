/* What this team library calls: NCCL, which is opened at run time, and the core's tables. Functions
 * of the team library that return text return NULL on success, and else what went wrong. */
#ifndef TEAM_LIB_NCCL_LIBRARY_H
#define TEAM_LIB_NCCL_LIBRARY_H

#include <nccl.h>

#include "tutti_team_lib.h"

/* clang-format off */
#define NCCL_FUNCTIONS(X) \
    X(GetErrorString) X(GetUniqueId) X(CommInitRankConfig) X(CommGetAsyncError) X(CommAbort) \
    X(CommFinalize) X(CommDestroy) X(GroupStart) X(GroupEnd) X(Send) X(Recv) X(Broadcast) \
    X(AllReduce) X(Reduce) X(ReduceScatter) X(AllGather)
/* clang-format on */

#define NCCL_DECLARE(name) __typeof__(nccl##name) *name; /* NOLINT(bugprone-macro-parentheses) */

typedef struct {
    NCCL_FUNCTIONS(NCCL_DECLARE)
    ncclResult_t (*GroupSimulateEnd)(void *estimate); /* NULL before 2.22 */
} nccl_functions_t;

extern nccl_functions_t nccl;
extern const tutti_services_t *nccl_services;

static inline const tutti_memory_ops_t *nccl_memory(void)
{
    return nccl_services->memory(TUTTI_MEMORY_CUDA);
}

/* Fills in `nccl`, the first time. */
const char *nccl_open(const tutti_job_t *job);

/* Both give NULL for success, and else text that is good until the thread's next problem. */
const char *nccl_problem(ncclResult_t result);
const char *nccl_cuda_problem(cudaError_t error);

/* Ends a group, whose calls gave `result`. */
static inline ncclResult_t nccl_end_group(ncclResult_t result)
{
    ncclResult_t ended = nccl.GroupEnd();
    return result == ncclSuccess ? ended : result;
}

#endif
