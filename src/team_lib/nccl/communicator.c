#include "team_lib/nccl/communicator.h"

#include <stdlib.h>
#include <unistd.h>

#include "team_lib/nccl/warm_up.h"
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

struct closings {
    _Atomic int references;
    _Atomic int ending;   /* communicators */
    _Atomic int flushing; /* those of them that may have something to deliver */
    double latest;        /* when one was last told to end */
};

struct communicator {
    communicator_config_t config;
    closings_t *closings;
    _Atomic int references; /* the team's and the keeper's */
    replays_t replays;

    /* What the keeper is asked for, with `orders`. */
    lock_t orders;
    pthread_cond_t ordered;
    stage_t goal;
    _Atomic bool is_ending;
    bool is_flushing; /* the keeper's own once it is ending */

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

/* ---- Closings ---- */

closings_t *closings_new(void)
{
    closings_t *closings = calloc(1, sizeof(*closings));
    if (closings)
        closings->references = 1;
    return closings;
}

bool closings_are_done(const closings_t *closings)
{
    return closings->flushing == 0 &&
           (closings->ending == 0 || clock_seconds() > closings->latest + ABORT_SECONDS);
}

void closings_release(closings_t *closings)
{
    if (--closings->references == 0)
        free(closings);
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
    const transfers_t *all = work;
    ncclResult_t result = nccl.GroupStart();
    for (int i = 0; result == ncclSuccess && i < all->count; i++) {
        const tutti_device_transfer_t *one = &all->transfers[i];
        if (one->sends)
            result = nccl.Send(one->address, one->bytes, ncclUint8, one->peer, handle, all->stream);
        else
            result = nccl.Recv(one->address, one->bytes, ncclUint8, one->peer, handle, all->stream);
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
    if (!problem && !communicator->config.is_one_way)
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
    const char *problem = prepare_device(communicator);
    if (!problem)
        problem = initialise(communicator);
    if (problem || communicator->config.is_one_way)
        return problem;
    problem = nccl_problem(warm_up_algorithms(communicator->handle, communicator->config.size,
                                              communicator->token, communicator->stream));
    if (problem)
        return problem;
    nccl_memory()->note_busy(1);
    problem = communicator_barrier(communicator, communicator->stream);
    if (!problem)
        problem = await_kernels(communicator);
    nccl_memory()->note_busy(-1);
    return problem;
}

/* NCCL connects each direction of a pair at its first message. */
static const char *connect_pairs(communicator_t *communicator)
{
    const communicator_config_t *config = &communicator->config;
    tutti_device_transfer_t *transfers = calloc(2 * (size_t)config->size, sizeof(*transfers));
    if (!transfers)
        return "out of memory";
    int count = 0;
    for (int peer = 0; peer < config->size; peer++)
        for (int sends = 0; peer != config->rank && sends <= 1; sends++)
            if (!config->is_one_way || sends == (config->rank == 0))
                transfers[count++] = (tutti_device_transfer_t){peer, sends, communicator->token, 1};
    nccl_memory()->note_busy(1);
    const char *problem =
        communicator_transfer(communicator, transfers, count, communicator->stream);
    if (!problem)
        problem = await_kernels(communicator);
    nccl_memory()->note_busy(-1);
    free(transfers);
    return problem;
}

static const char *(*const leave_stage[STAGE_PAIRED])(communicator_t *communicator) = {
    [STAGE_NEW] = make_id,
    [STAGE_NAMED] = join,
    [STAGE_JOINED] = connect_pairs,
};

/* False once the communicator is to end. */
static bool await_work(communicator_t *communicator)
{
    lock_take(&communicator->orders);
    while (!communicator->is_ending &&
           (communicator->has_failed || communicator->stage >= communicator->goal))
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

static void stop_flushing(communicator_t *communicator)
{
    if (communicator->is_flushing)
        communicator->closings->flushing--;
    communicator->is_flushing = false;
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
            stop_flushing(communicator);
        usleep(NAP_MICROSECONDS);
    }
    return true;
}

static void close_handle(communicator_t *communicator)
{
    await_last_launch(communicator);
    if (communicator->is_flushing && !background_problem(communicator) &&
        await_quiet(communicator) && nccl.CommFinalize(communicator->handle) == ncclSuccess) {
        nccl.CommDestroy(communicator->handle);
        return;
    }
    stop_flushing(communicator);
    nccl.CommAbort(communicator->handle);
}

static void *keep(void *arg)
{
    communicator_t *communicator = arg;
    /* Else this thread's CUDA calls would end another's capture. */
    cudaThreadExchangeStreamCaptureMode(
        &(enum cudaStreamCaptureMode){cudaStreamCaptureModeRelaxed});
    note_problem(communicator, nccl_cuda_problem(cudaSetDevice(communicator->config.device)));
    while (await_work(communicator)) {
        note_problem(communicator, leave_stage[communicator->stage](communicator));
        if (!communicator->has_failed)
            communicator->stage++;
    }
    if (communicator->handle)
        close_handle(communicator);
    if (communicator->stream)
        cudaStreamDestroy(communicator->stream);
    stop_flushing(communicator);
    communicator->closings->ending--;
    while (!replays_close(&communicator->replays))
        usleep(NAP_MICROSECONDS);
    communicator_release(communicator);
    return NULL;
}

/* ---- Orders ---- */

const char *communicator_new(const communicator_config_t *config, closings_t *closings,
                             communicator_t **result)
{
    communicator_t *communicator = malloc(sizeof(*communicator));
    if (!communicator)
        return "out of memory";
    *communicator = (communicator_t){.config = *config,
                                     .closings = closings,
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
    closings->references++;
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

const ncclUniqueId *communicator_id(const communicator_t *communicator)
{
    ASSERT(communicator->stage >= STAGE_NAMED);
    return &communicator->id;
}

const char *communicator_problem(const communicator_t *communicator)
{
    ASSERT(!communicator->is_ending);
    if (communicator->has_failed)
        return communicator->problem;
    return communicator->stage >= STAGE_JOINED ? background_problem(communicator) : NULL;
}

void communicator_end(communicator_t *communicator, bool is_orderly)
{
    closings_t *closings = communicator->closings;
    lock_take(&communicator->orders);
    ASSERT(!communicator->is_ending);
    stage_t stage = communicator->stage;
    communicator->is_flushing = is_orderly && stage >= STAGE_JOINED && stage >= communicator->goal;
    closings->flushing += communicator->is_flushing;
    closings->ending++;
    closings->latest = clock_seconds();
    communicator->is_ending = true;
    pthread_cond_signal(&communicator->ordered);
    lock_release(&communicator->orders);
}

void communicator_release(communicator_t *communicator)
{
    ASSERT(communicator->is_ending);
    if (--communicator->references > 0)
        return;
    closings_release(communicator->closings);
    free(communicator);
}
