#include "team_lib/nccl/communicator.h"

#include <stdlib.h>
#include <unistd.h>

#include "team_lib/nccl/warm_up.h"
#include "utils/caller.h"
#include "utils/text.h"
#include "utils/thread.h"

/* NCCL takes about 10 MiB and a block for each, and a pipeline has several such communicators. */
enum { ONE_WAY_CHANNELS = 8 };

/* The keeper counts its naps and not the time, which also passes while the process is stopped. */
enum {
    KERNEL_NAP_MICROSECONDS = 200,
    NAP_MICROSECONDS = 10000,
    NAPS_FOR_A_LAUNCH = 50,
    NAPS_FOR_A_REPLAY = 10,
    NAPS_FOR_QUIET = 100 /* after which its rank may leave the job */
};

/* How long a rank that leaves waits for aborts, which take about half of it on an idle device. A
 * process that exits meanwhile takes CUDA away from under them. */
#define ABORT_SECONDS 1.0

/* How long a process that exits without destroying its teams waits for NCCL to deliver. */
#define EXIT_SECONDS 10.0

struct communicator {
    communicator_config_t config;
    list_t link;            /* in `all` */
    _Atomic int references; /* the team's and the keeper's */
    replays_t replays;

    /* What the keeper is asked for, with `orders`. */
    lock_t orders;
    pthread_cond_t ordered;
    stage_t goal;
    tutti_device_transfer_t *_Atomic unconnected; /* NULL once they are connected */
    int unconnected_count;
    _Atomic bool is_ending;
    _Atomic bool is_flushing;    /* it is ending, and may have something to deliver */
    _Atomic double ending_since; /* 0 before, and once NCCL has returned */

    /* The keeper writes each of these before the stage or the failure that announces it. */
    _Atomic stage_t stage;
    _Atomic bool has_failed;
    char problem[200];
    ncclUniqueId id;
    ncclComm_t handle;
    void *token;
    cudaStream_t stream; /* the keeper's */

    lock_t calling; /* held across NCCL's calls on the handle, which are not thread-safe */
};

static struct {
    pthread_mutex_t lock; /* taken before `orders` */
    list_t communicators;
    _Atomic bool has_exited; /* NCCL and CUDA are being unloaded */
} all = {PTHREAD_MUTEX_INITIALIZER, {&all.communicators, &all.communicators}, false};

/* ---- The process ---- */

/* NULL stands for every job. */
bool communicators_are_done(const tutti_job_t *job)
{
    bool are_done = true;
    pthread_mutex_lock(&all.lock);
    LIST_FOR_EACH (one, &all.communicators, communicator_t, link)
        if (!all.has_exited && (!job || one->config.job == job)) {
            double since = one->ending_since;
            are_done &=
                !one->is_flushing && (since == 0 || clock_seconds() > since + ABORT_SECONDS);
        }
    pthread_mutex_unlock(&all.lock);
    return are_done;
}

/* The core's exit handler would be too late: those of NCCL and CUDA are younger, and run first. */
static void end_all(void)
{
    SET_CALLER_ASIDE();
    pthread_mutex_lock(&all.lock);
    LIST_FOR_EACH (one, &all.communicators, communicator_t, link)
        communicator_end(one, true);
    pthread_mutex_unlock(&all.lock);
    double deadline = clock_seconds() + EXIT_SECONDS;
    while (!communicators_are_done(NULL) && clock_seconds() < deadline)
        usleep(NAP_MICROSECONDS);
    all.has_exited = true;
}

/* The child has no keepers. */
static void forget_all(void)
{
    pthread_mutex_init(&all.lock, NULL);
    list_init(&all.communicators);
}

static void watch_process(void)
{
    pthread_atfork(NULL, NULL, forget_all);
    atexit(end_all);
}

/* ---- Calls ---- */

const char *communicator_call(communicator_t *communicator,
                              ncclResult_t (*call)(ncclComm_t handle, const void *work),
                              const void *work)
{
    lock_take(&communicator->calling);
    const char *problem = communicator->is_ending ? "the team has ended"
                                                  : nccl_problem(call(communicator->handle, work));
    lock_release(&communicator->calling);
    return problem;
}

typedef struct {
    const tutti_device_transfer_t *transfers;
    int count;
    cudaStream_t stream;
} transfers_t;

static ncclResult_t call_transfers(ncclComm_t handle, const void *work)
{
    const transfers_t *group = work;
    ncclResult_t result = nccl.GroupStart();
    for (int i = 0; result == ncclSuccess && i < group->count; i++) {
        const tutti_device_transfer_t *one = &group->transfers[i];
        if (one->sends)
            result =
                nccl.Send(one->address, one->bytes, ncclUint8, one->peer, handle, group->stream);
        else
            result =
                nccl.Recv(one->address, one->bytes, ncclUint8, one->peer, handle, group->stream);
    }
    return nccl_end_group(result);
}

const char *communicator_transfer(communicator_t *communicator,
                                  const tutti_device_transfer_t *transfers, int count,
                                  cudaStream_t stream)
{
    if (count == 0)
        return NULL;
    return communicator_call(communicator, call_transfers,
                             &(transfers_t){transfers, count, stream});
}

typedef struct {
    void *token;
    cudaStream_t stream;
} barrier_t;

static ncclResult_t call_barrier(ncclComm_t handle, const void *work)
{
    const barrier_t *barrier = work;
    return nccl.AllReduce(barrier->token, barrier->token, 1, ncclUint8, ncclSum, handle,
                          barrier->stream);
}

const char *communicator_barrier(communicator_t *communicator, cudaStream_t stream)
{
    return communicator_call(communicator, call_barrier, &(barrier_t){communicator->token, stream});
}

replays_t *communicator_replays(communicator_t *communicator)
{
    return &communicator->replays;
}

/* ---- The keeper: the stages ---- */

static const char *background_problem(const communicator_t *communicator)
{
    ncclResult_t error = ncclSuccess;
    ncclResult_t result = nccl.CommGetAsyncError(communicator->handle, &error);
    return nccl_problem(result == ncclSuccess ? error : result);
}

static const char *await_kernels(const communicator_t *communicator)
{
    cudaError_t error;
    while ((error = cudaStreamQuery(communicator->stream)) == cudaErrorNotReady) {
        const char *problem =
            communicator->is_ending ? "the team has ended" : background_problem(communicator);
        if (problem)
            return problem;
        usleep(KERNEL_NAP_MICROSECONDS);
    }
    return nccl_cuda_problem(error);
}

static const char *make_id(communicator_t *communicator)
{
    return nccl_problem(nccl.GetUniqueId(&communicator->id));
}

static const char *prepare_device(communicator_t *communicator)
{
    int device = communicator->config.device;
    const char *problem =
        nccl_cuda_problem(cudaStreamCreateWithFlags(&communicator->stream, cudaStreamNonBlocking));
    if (!problem)
        problem = warm_up_token(device, communicator->stream, &communicator->token);
    if (!problem)
        problem = nccl_services->executor(TUTTI_MEMORY_CUDA)->load();
    return problem;
}

static const char *initialise(communicator_t *communicator)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 17, 0)
    if (communicator->config.is_one_way)
        config.maxCTAs = ONE_WAY_CHANNELS;
#endif
    return nccl_problem(nccl.CommInitRankConfig(&communicator->handle, communicator->config.size,
                                                communicator->id, communicator->config.rank,
                                                &config));
}

/* The barrier keeps a rank's launches from holding up the allocations of another on its GPU. */
static const char *join(communicator_t *communicator)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *problem = prepare_device(communicator);
    if (!problem)
        problem = initialise(communicator);
    pthread_once(&once, watch_process);
    if (problem || communicator->config.is_one_way)
        return problem;
    warm_up_algorithms(communicator->handle, communicator->config.size, communicator->token,
                       communicator->stream);
    nccl_memory()->note_busy(1);
    problem = communicator_barrier(communicator, communicator->stream);
    if (!problem)
        problem = await_kernels(communicator);
    nccl_memory()->note_busy(-1);
    return problem;
}

/* NCCL connects each direction of a pair at its first message. */
static const char *pass_tokens(communicator_t *communicator, tutti_device_transfer_t *transfers,
                               int count)
{
    for (int i = 0; i < count; i++) {
        transfers[i].address = communicator->token;
        transfers[i].bytes = 1;
    }
    nccl_memory()->note_busy(1);
    const char *problem =
        communicator_transfer(communicator, transfers, count, communicator->stream);
    if (!problem)
        problem = await_kernels(communicator);
    nccl_memory()->note_busy(-1);
    return problem;
}

static const char *connect_all_pairs(communicator_t *communicator)
{
    const communicator_config_t *config = &communicator->config;
    tutti_device_transfer_t *transfers = calloc(2 * (size_t)config->size, sizeof(*transfers));
    if (!transfers)
        return "out of memory";
    int count = 0;
    for (int peer = 0; peer < config->size; peer++)
        for (int sends = 0; peer != config->rank && sends <= 1; sends++)
            if (!config->is_one_way || sends == (config->rank == 0))
                transfers[count++] = (tutti_device_transfer_t){.peer = peer, .sends = sends};
    const char *problem = pass_tokens(communicator, transfers, count);
    free(transfers);
    return problem;
}

static const char *(*const leave_stage[STAGE_PAIRED])(communicator_t *communicator) = {
    [STAGE_NEW] = make_id,
    [STAGE_NAMED] = join,
    [STAGE_JOINED] = connect_all_pairs,
};

static bool is_idle(const communicator_t *communicator)
{
    return communicator->stage >= communicator->goal && !communicator->unconnected;
}

/* False once the communicator is to end. */
static bool await_work(communicator_t *communicator)
{
    lock_take(&communicator->orders);
    while (!communicator->is_ending && (communicator->has_failed || is_idle(communicator)))
        lock_wait(&communicator->orders, &communicator->ordered, NULL);
    bool has_work = !communicator->is_ending;
    lock_release(&communicator->orders);
    return has_work;
}

static void note_problem(communicator_t *communicator, const char *problem)
{
    if (!problem)
        return;
    text_format(communicator->problem, sizeof(communicator->problem), "%s", problem);
    communicator->has_failed = true;
}

static void do_work(communicator_t *communicator)
{
    tutti_device_transfer_t *transfers = communicator->unconnected;
    note_problem(communicator,
                 transfers ? pass_tokens(communicator, transfers, communicator->unconnected_count)
                           : leave_stage[communicator->stage](communicator));
    if (communicator->has_failed)
        return;
    if (transfers)
        free(atomic_exchange(&communicator->unconnected, NULL));
    else
        communicator->stage++;
}

/* ---- The keeper: the end ---- */

/* A launch that is still inside NCCL after these naps is waiting for room on its stream, which only
 * the abort can make. NCCL frees nothing before that stream's kernels have all ended. */
static void await_last_launch(communicator_t *communicator)
{
    for (int naps = 0; naps < NAPS_FOR_A_LAUNCH; naps++) {
        if (lock_try(&communicator->calling)) {
            lock_release(&communicator->calling);
            return;
        }
        usleep(NAP_MICROSECONDS);
    }
}

/* Waits until the graphs are destroyed, as ncclCommFinalize would with no way out, and until other
 * teams have nothing on the device, since freeing would hold up the launches that they wait for.
 * NCCL goes on delivering meanwhile. False if a replay waits, as one now may for ever. */
static bool await_quiet(communicator_t *communicator)
{
    uint64_t wait_id = 0;
    int naps_in_wait = 0;
    for (long naps = 0; !replays_close(&communicator->replays) || nccl_memory()->is_busy();
         naps++) {
        tutti_device_wait_t wait = {0};
        replays_find_longest_wait(&communicator->replays, &wait);
        naps_in_wait = wait.id && wait.id == wait_id ? naps_in_wait + 1 : 0;
        wait_id = wait.id;
        if (naps_in_wait == NAPS_FOR_A_REPLAY)
            return false;
        if (naps == NAPS_FOR_QUIET)
            communicator->is_flushing = false;
        usleep(NAP_MICROSECONDS);
    }
    return true;
}

static void close_handle(communicator_t *communicator)
{
    await_last_launch(communicator);
    bool is_orderly =
        communicator->is_flushing && !background_problem(communicator) && await_quiet(communicator);
    if (all.has_exited)
        return;
    if (is_orderly && nccl.CommFinalize(communicator->handle) == ncclSuccess) {
        nccl.CommDestroy(communicator->handle);
        return;
    }
    communicator->is_flushing = false;
    nccl.CommAbort(communicator->handle);
}

static void *keep(void *arg)
{
    communicator_t *communicator = arg;
    note_problem(communicator, nccl_cuda_problem(cudaSetDevice(communicator->config.device)));
    /* Else this thread's CUDA calls would end another's capture. */
    cudaThreadExchangeStreamCaptureMode(
        &(enum cudaStreamCaptureMode){cudaStreamCaptureModeRelaxed});
    while (await_work(communicator))
        do_work(communicator);
    if (communicator->handle)
        close_handle(communicator);
    if (communicator->stream && !all.has_exited)
        cudaStreamDestroy(communicator->stream);
    communicator->is_flushing = false;
    communicator->ending_since = 0;
    while (!replays_close(&communicator->replays))
        usleep(NAP_MICROSECONDS);
    communicator_release(communicator);
    return NULL;
}

/* ---- Orders ---- */

const char *communicator_new(const communicator_config_t *config, communicator_t **result)
{
    communicator_t *communicator = malloc(sizeof(*communicator));
    if (!communicator)
        return "out of memory";
    *communicator = (communicator_t){.config = *config,
                                     .references = 2,
                                     .orders.mutex = PTHREAD_MUTEX_INITIALIZER,
                                     .ordered = PTHREAD_COND_INITIALIZER,
                                     .stage = config->id ? STAGE_NAMED : STAGE_NEW,
                                     .calling.mutex = PTHREAD_MUTEX_INITIALIZER};
    if (config->id)
        communicator->id = *config->id;
    communicator->config.id = &communicator->id;
    replays_init(&communicator->replays);
    pthread_t keeper;
    if (start_thread(&keeper, "tutti-nccl", keep, communicator) != 0) {
        free(communicator);
        return "no thread can be started for NCCL";
    }
    pthread_detach(keeper);
    pthread_mutex_lock(&all.lock);
    list_append(&all.communicators, &communicator->link);
    pthread_mutex_unlock(&all.lock);
    *result = communicator;
    return NULL;
}

bool communicator_reach(communicator_t *communicator, stage_t stage)
{
    if (communicator->goal < stage) {
        lock_take(&communicator->orders);
        communicator->goal = stage;
        pthread_cond_signal(&communicator->ordered);
        lock_release(&communicator->orders);
    }
    return communicator->stage >= stage;
}

void communicator_connect(communicator_t *communicator, tutti_device_transfer_t *transfers,
                          int count)
{
    lock_take(&communicator->orders);
    ASSERT(communicator->stage == STAGE_JOINED && is_idle(communicator));
    communicator->unconnected_count = count;
    communicator->unconnected = transfers;
    pthread_cond_signal(&communicator->ordered);
    lock_release(&communicator->orders);
}

bool communicator_is_connecting(const communicator_t *communicator)
{
    return !is_idle(communicator);
}

const ncclUniqueId *communicator_id(const communicator_t *communicator)
{
    ASSERT(communicator->stage >= STAGE_NAMED);
    return &communicator->id;
}

const char *communicator_problem(communicator_t *communicator)
{
    const char *problem = NULL;
    lock_take(&communicator->orders);
    if (!communicator->is_ending && communicator->has_failed)
        problem = communicator->problem;
    else if (!communicator->is_ending && communicator->stage >= STAGE_JOINED)
        problem = background_problem(communicator);
    lock_release(&communicator->orders);
    return problem;
}

void communicator_end(communicator_t *communicator, bool is_orderly)
{
    lock_take(&communicator->orders);
    if (!communicator->is_ending) {
        communicator->is_flushing =
            is_orderly && communicator->stage >= STAGE_JOINED && is_idle(communicator);
        communicator->ending_since = clock_seconds();
        communicator->is_ending = true;
        pthread_cond_signal(&communicator->ordered);
    }
    lock_release(&communicator->orders);
}

void communicator_release(communicator_t *communicator)
{
    ASSERT(communicator->is_ending);
    if (--communicator->references > 0)
        return;
    pthread_mutex_lock(&all.lock);
    list_remove(&communicator->link);
    pthread_mutex_unlock(&all.lock);
    free(communicator->unconnected);
    free(communicator);
}
