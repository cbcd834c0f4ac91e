#include "team_lib/nccl/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "team_lib/nccl/search.h"
#include "utils/loaded.h"
#include "utils/text.h"

nccl_functions_t nccl;
const tutti_services_t *nccl_services;

static _Thread_local char problem[160];

/* NCCL calls some of its own functions by their public names, which the drop-in has too. Opening
 * it with RTLD_DEEPBIND would also take its `free` from a program that has replaced malloc. */
static const char *find_functions(void *library)
{
#define FIND(name)                                              \
    if (!(*(void **)&nccl.name = dlsym(library, "nccl" #name))) \
        return "it is not NCCL 2.14 or later";
    NCCL_FUNCTIONS(FIND)
    *(void **)&nccl.GroupSimulateEnd = dlsym(library, "ncclGroupSimulateEnd");
    if (!loaded_bind_to_itself(*(void **)&nccl.GetUniqueId, "nccl"))
        return "its calls of its own functions cannot be kept within it";
    return NULL;
}

static const char *open_named(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dlerror();
    return nccl_is_drop_in(library) ? "it is Tutti's drop-in, and not NVIDIA's NCCL"
                                    : find_functions(library);
}

/* It leaves the reason empty if there is an NCCL. */
static void load(const tutti_job_t *job, tutti_reason_t *reason)
{
    const char *path = job->nccl_library;
    if (!*path) {
        void *library = nccl_search();
        const char *failure = library ? find_functions(library) : "there is none";
        if (failure)
            text_format(reason->text, sizeof(reason->text), "it needs " NCCL_SONAME ", but %s",
                        failure);
        return;
    }
    const char *failure = open_named(path);
    if (!failure)
        return;
    text_format(reason->text, sizeof(reason->text), "TUTTI_NCCL_LIBRARY is of no use: %s", failure);
    nccl_services->log(job, TUTTI_LOG_WARN,
                       "going on without NCCL, since TUTTI_NCCL_LIBRARY=%s is of no use: %s", path,
                       failure);
}

const char *nccl_open(const tutti_job_t *job)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool has_tried;
    static tutti_reason_t reason;
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strcmp(blocking, "0") == 0)
        return "with NCCL_COMM_BLOCKING=0, NCCL launches from other threads and out of order";
    pthread_mutex_lock(&lock);
    if (!has_tried)
        load(job, &reason);
    has_tried = true;
    pthread_mutex_unlock(&lock);
    return *reason.text ? reason.text : NULL;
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
