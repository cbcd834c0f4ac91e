/* mpirun and srun, through PMIx. libpmix is opened only under such a launcher, and a program that
 * has loaded one for MPI shares it. */
#include "core/bootstrap/launcher.h"

#ifndef PMIX_FOLDER

/* launchers_find has refused the job already. */
tutti_status_t pmix_attach(launcher_t *launcher, bool *is_one_host)
{
    (void)launcher;
    *is_one_host = false;
    return error_set(TUTTI_ERR_CONFIG, "this build lacks PMIx");
}

#else

#include <dlfcn.h>
#include <errno.h>
#include <pmix.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "utils/caller.h"
#include "utils/text.h"

#define LIBRARY "libpmix.so.2"

static struct {
    __typeof__(PMIx_Init) *init;
    __typeof__(PMIx_Initialized) *initialized;
    __typeof__(PMIx_Finalize) *finalize;
    __typeof__(PMIx_Put) *put;
    __typeof__(PMIx_Commit) *commit;
    __typeof__(PMIx_Get) *get;
    __typeof__(PMIx_Error_string) *explain;
} pmix;

static pmix_proc_t self;
static pid_t loaded_in;
static pid_t owner; /* the process that has PMIx's thread */
static bool is_attached;
static char problem[300];

static tutti_status_t check(pmix_status_t status, const char *doing)
{
    return status == PMIX_SUCCESS
               ? TUTTI_OK
               : error_set(TUTTI_ERR_SYSTEM, "PMIx failed to %s: %s", doing, pmix.explain(status));
}

__attribute__((constructor)) static void note_process(void)
{
    loaded_in = getpid();
}

/* mpirun counts a rank that exits without this as crashed. Exit handlers may still start a job. */
__attribute__((destructor(101))) static void detach(void)
{
    SET_CALLER_ASIDE();
    if (is_attached && getpid() == owner)
        pmix.finalize(NULL, 0);
}

static void attach_once(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    library = library || !*PMIX_FOLDER ? library
                                       : dlopen(PMIX_FOLDER "/" LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    library = library ? library : dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    if (!library || !(*(void **)&pmix.init = dlsym(library, "PMIx_Init")) ||
        !(*(void **)&pmix.initialized = dlsym(library, "PMIx_Initialized")) ||
        !(*(void **)&pmix.finalize = dlsym(library, "PMIx_Finalize")) ||
        !(*(void **)&pmix.put = dlsym(library, "PMIx_Put")) ||
        !(*(void **)&pmix.commit = dlsym(library, "PMIx_Commit")) ||
        !(*(void **)&pmix.get = dlsym(library, "PMIx_Get")) ||
        !(*(void **)&pmix.explain = dlsym(library, "PMIx_Error_string"))) {
        text_format(problem, sizeof(problem), "%s", dlerror());
        return;
    }
    /* The program's MPI may have started it before a fork. */
    owner = pmix.initialized() ? loaded_in : getpid();
    if (owner != getpid())
        return;
    /* Its thread inherits this mask, and so never takes the program's signals. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    int error = pthread_sigmask(SIG_SETMASK, &all, &before);
    pmix_status_t status = error ? PMIX_ERROR : pmix.init(&self, NULL, 0);
    error = error ? error : pthread_sigmask(SIG_SETMASK, &before, NULL);
    is_attached = status == PMIX_SUCCESS;
    if (error || status != PMIX_SUCCESS)
        text_format(problem, sizeof(problem), "%s",
                    error ? text_errno(error) : pmix.explain(status));
}

static tutti_status_t get_count(const char *key, int *count)
{
    pmix_proc_t job = self;
    job.rank = PMIX_RANK_WILDCARD;
    pmix_value_t *value = NULL;
    tutti_status_t status = check(pmix.get(&job, key, NULL, 0, &value), "tell the job's size");
    *count = status == TUTTI_OK ? (int)value->data.uint32 : 0;
    free(value);
    return status;
}

static tutti_status_t post(const char *key, const char *notice, double deadline)
{
    (void)deadline;
    pmix_key_t name = "";
    text_format(name, sizeof(name), "%s", key);
    pmix_status_t status =
        pmix.put(PMIX_GLOBAL, name, &(pmix_value_t){PMIX_STRING, .data.string = (char *)notice});
    return check(status == PMIX_SUCCESS ? pmix.commit() : status, "post rank 0's address");
}

/* A fence would be simpler, but could not say who is missing when it times out. */
static tutti_status_t fetch(const char *key, char *notice, double deadline)
{
    pmix_proc_t root = self;
    root.rank = 0;
    pmix_info_t how[] = {{PMIX_TIMEOUT, .value = {PMIX_INT, .data.integer = 1}},
                         {"pmix.get.refresh", .value = {PMIX_BOOL, .data.flag = true}}};
    for (size_t tries = 0; clock_seconds() < deadline; tries++) {
        pmix_value_t *value = NULL;
        /* A rank on another host needs the refresh, and one on rank 0's may never succeed with it.
         */
        pmix_status_t status = pmix.get(&root, key, how, 1 + tries % 2, &value);
        /* From another host, "not yet" comes back as a plain error. */
        if (status == PMIX_ERR_TIMEOUT || status == PMIX_ERR_NOT_FOUND || status == PMIX_ERROR) {
            if (usleep((useconds_t)min_size(1000 * tries, 100000)) != 0 && errno != EINTR)
                return error_system(errno, "cannot wait for rank 0's address");
            continue;
        }
        *notice = '\0';
        if (status == PMIX_SUCCESS && value->type == PMIX_STRING) {
            text_format(notice, NOTICE_BYTES, "%s", value->data.string);
            free(value->data.string);
        }
        free(value);
        return check(status, "fetch rank 0's address");
    }
    return error_set(TUTTI_ERR_TIMEOUT,
                     "rank 0 never joined; it has not posted its address with PMIx");
}

tutti_status_t pmix_attach(launcher_t *launcher, bool *is_one_host)
{
    static const store_t store = {.confidential = true, .post = post, .fetch = fetch};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, attach_once);
    if (*problem)
        return error_set(TUTTI_ERR_CONFIG,
                         "this job was started through PMIx, which cannot be used: %s; install the "
                         "launcher's libpmix, or set TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT",
                         problem);
    if (getpid() != owner)
        return error_set(TUTTI_ERR_CONFIG,
                         "PMIx cannot work in the child of a fork whose parent has used it; set "
                         "TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT for the child's job");
    int local_size = 0;
    tutti_status_t status = get_count(PMIX_JOB_SIZE, &launcher->size);
    if (status != TUTTI_OK)
        return status;
    *is_one_host =
        get_count(PMIX_LOCAL_SIZE, &local_size) == TUTTI_OK && local_size == launcher->size;
    launcher->rank = (int)self.rank;
    launcher->store = &store;
    return TUTTI_OK;
}

#endif
