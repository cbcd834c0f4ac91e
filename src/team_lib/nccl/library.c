#include "team_lib/nccl/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

#define LIBRARY "libnccl.so.2"

nccl_functions_t nccl;
const tutti_services_t *nccl_services;

static const char *why_no_nccl;
static _Thread_local char problem[160];

/* A program that has loaded an NCCL of its own, as PyTorch does, shares it. */
static void find_functions(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    library = library ? library : dlopen(NCCL_FOLDER "/" LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        why_no_nccl = "there is no " LIBRARY;
        return;
    }
#define FIND(name)                                              \
    if (!(*(void **)&nccl.name = dlsym(library, "nccl" #name))) \
        why_no_nccl = LIBRARY " is older than 2.14";
    NCCL_FUNCTIONS(FIND)
    *(void **)&nccl.GroupSimulateEnd = dlsym(library, "ncclGroupSimulateEnd");
}

const char *nccl_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strcmp(blocking, "0") == 0)
        return "with NCCL_COMM_BLOCKING=0, NCCL launches from other threads and out of order";
    pthread_once(&once, find_functions);
    return why_no_nccl;
}

const char *nccl_problem(ncclResult_t result)
{
    if (result == ncclSuccess)
        return NULL;
    text_format(problem, sizeof(problem), "NCCL failed: %s; NCCL_DEBUG=WARN tells more",
                nccl.GetErrorString(result));
    return problem;
}

const char *nccl_cuda_problem(cudaError_t error)
{
    return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}
