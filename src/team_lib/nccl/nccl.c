/* Hands calls over to NCCL. The ranks first pass a nested barrier, which compares their signatures,
 * so NCCL never sees a mismatch. A failure of the team aborts the communicator.
 *
 * A task goes through the phases of phase_t in order. Only one task of a team is short of LAUNCHED
 * at a time, so every rank makes its NCCL calls in the same order. */
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "coll/placement.h"
#include "coll/subgroups.h"
#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/text.h"
#include "utils/types.h"

#define BIT(collective) TUTTI_BIT(TUTTI_##collective)
#define LIBRARY "libnccl.so.2"
/* clang-format off */
#define FUNCTIONS(X) \
    X(GetErrorString) X(GetUniqueId) X(CommInitRankConfig) X(CommGetAsyncError) X(CommAbort) \
    X(GroupStart) X(GroupEnd) X(Send) X(Recv) X(Broadcast) X(AllReduce) X(Reduce) \
    X(ReduceScatter) X(AllGather)
/* clang-format on */

static const tutti_algorithm_t algorithms[] = {
    {"auto", BIT(BROADCAST) | BIT(ALLREDUCE) | BIT(REDUCE) | BIT(REDUCE_SCATTER) | BIT(ALLGATHER) |
                 BIT(ALLTOALL) | BIT(GATHER) | BIT(SCATTER)},
    {0}};

#define DECLARE(name) __typeof__(nccl##name) *name; /* NOLINT(bugprone-macro-parentheses) */
static struct {
    FUNCTIONS(DECLARE)
} nccl;

/* How long an error of NCCL's is held back. If a peer has gone, the failure detector then gets to
 * say which and why. */
#define ERROR_DELAY_SECONDS 1.0

static const tutti_services_t *services;
static const tutti_executor_ops_t *executor;
static const char *why_no_nccl;

typedef struct {
    const tutti_group_t *group;
    subgroups_t subgroups;
    int device; /* of the first call; a later one's buffers may be freed before it is seen to end */
    ncclUniqueId id;
    ncclComm_t communicator;
    cudaStream_t streams[2]; /* by priority */
    double failed_at;        /* when NCCL first reported an error, or 0 */
} team_t;

/* Each is named for what the task waits for in it. */
typedef enum {
    AWAITING_INPUT, /* the sub-team, and the caller's earlier work unless the call is enqueued */
    IN_BARRIER,
    CONNECTING, /* the communicator, which the team's first task makes */
    LAUNCHING,  /* NCCL, to put its kernel on the stream */
    LAUNCHED    /* that kernel */
} phase_t;

typedef struct {
    phase_t phase;
    tutti_request_t *barrier;
    void *input_copy;
    void *event; /* first after the caller's earlier work, and then after the task's own */
} nccl_task_t;

_Static_assert(sizeof(nccl_task_t) <= TUTTI_TASK_ROOM, "it lies in the task's room");

/* ---- What NCCL does as Tutti would ---- */

/* NCCL's integer average can overflow. Its minimum and maximum of floats drop NaNs. It rounds
 * 16-bit accumulators, which only a sum allows. */
#define INTEGER_OPS (OP_BIT(TUTTI_SUM) | OP_BIT(TUTTI_PROD) | OP_BIT(TUTTI_MIN) | OP_BIT(TUTTI_MAX))
#define FLOAT_OPS (OP_BIT(TUTTI_SUM) | OP_BIT(TUTTI_PROD) | OP_BIT(TUTTI_AVG))

static const struct {
    ncclDataType_t type;
    unsigned ops;
} types[TYPE_COUNT] = {
    [TUTTI_INT8] = {ncclInt8, INTEGER_OPS},
    [TUTTI_UINT8] = {ncclUint8, INTEGER_OPS},
    [TUTTI_INT32] = {ncclInt32, INTEGER_OPS},
    [TUTTI_UINT32] = {ncclUint32, INTEGER_OPS},
    [TUTTI_INT64] = {ncclInt64, INTEGER_OPS},
    [TUTTI_UINT64] = {ncclUint64, INTEGER_OPS},
    [TUTTI_FLOAT16] = {ncclFloat16, OP_BIT(TUTTI_SUM)},
    [TUTTI_BFLOAT16] = {ncclBfloat16, OP_BIT(TUTTI_SUM)},
    [TUTTI_FLOAT32] = {ncclFloat32, FLOAT_OPS},
    [TUTTI_FLOAT64] = {ncclFloat64, FLOAT_OPS},
};

/* From TUTTI_SUM on. */
static const ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};

static bool keeps_arithmetic(const tutti_args_t *args)
{
    return !args->op || types[args->type].ops & OP_BIT(args->op);
}

/* Alltoall, gather and scatter. */
static ncclResult_t exchange_blocks(const team_t *team, const tutti_args_t *args, const char *src,
                                    cudaStream_t stream)
{
    size_t count = args->src.count;
    ncclResult_t result = nccl.GroupStart();
    for (int peer = 0; peer < team->group->size && result == ncclSuccess; peer++) {
        if (src && (args->src.per_rank || peer == args->root))
            result = nccl.Send(src + tutti_block_offset(&args->src, peer), count, ncclUint8, peer,
                               team->communicator, stream);
        if (result == ncclSuccess && args->dst.base && (args->dst.per_rank || peer == args->root))
            result = nccl.Recv(args->dst.base + tutti_block_offset(&args->dst, peer), count,
                               ncclUint8, peer, team->communicator, stream);
    }
    ncclResult_t ended = nccl.GroupEnd();
    return result == ncclSuccess ? ended : result;
}

static ncclResult_t call_nccl(const team_t *team, const tutti_args_t *args, const char *src,
                              cudaStream_t stream)
{
    ncclComm_t communicator = team->communicator;
    ncclDataType_t type = args->op ? types[args->type].type : ncclUint8;
    ncclRedOp_t op = ops[args->op ? args->op - TUTTI_SUM : 0];
    size_t count = args->src.count;
    switch (args->collective) {
    case TUTTI_BROADCAST:
        return nccl.Broadcast(src, args->dst.base, count, type, args->root, communicator, stream);
    case TUTTI_ALLREDUCE:
        return nccl.AllReduce(src, args->dst.base, count, type, op, communicator, stream);
    case TUTTI_REDUCE:
        return nccl.Reduce(src, args->dst.base, count, type, op, args->root, communicator, stream);
    case TUTTI_REDUCE_SCATTER:
        return nccl.ReduceScatter(src, args->dst.base, count, type, op, communicator, stream);
    case TUTTI_ALLGATHER:
        return nccl.AllGather(src, args->dst.base, count, type, communicator, stream);
    default:
        return exchange_blocks(team, args, src, stream);
    }
}

/* ---- A task ---- */

static tutti_status_t check(const team_t *team, const char *problem)
{
    return problem ? services->fail(team->group, TUTTI_ERR_SYSTEM,
                                    "NCCL failed: %s; NCCL_DEBUG=WARN tells more", problem)
                   : TUTTI_OK;
}

static tutti_status_t check_nccl(const team_t *team, ncclResult_t result)
{
    return check(team, result == ncclSuccess || result == ncclInProgress
                           ? NULL
                           : nccl.GetErrorString(result));
}

static tutti_status_t await_nccl(team_t *team)
{
    ncclResult_t result = ncclSuccess;
    nccl.CommGetAsyncError(team->communicator, &result);
    if (result == ncclInProgress)
        return TUTTI_IN_PROGRESS;
    if (result != ncclSuccess && team->failed_at == 0)
        team->failed_at = clock_seconds();
    if (team->failed_at > 0 && clock_seconds() < team->failed_at + ERROR_DELAY_SECONDS)
        return TUTTI_IN_PROGRESS;
    return check_nccl(team, result);
}

static tutti_status_t await_event(const team_t *team, const nccl_task_t *state)
{
    if (!state->event)
        return TUTTI_OK;
    bool reached = false;
    const char *problem = executor->query(state->event, &reached);
    if (problem)
        return check(team, problem);
    return reached ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

static cudaStream_t stream_of(const tutti_task_t *task)
{
    if (task->enqueued)
        return task->stream;
    team_t *team = task->team;
    cudaStream_t *own = &team->streams[task->high_priority];
    int priorities[2] = {0};
    if (!*own && cudaDeviceGetStreamPriorityRange(&priorities[0], &priorities[1]) == cudaSuccess)
        cudaStreamCreateWithPriority(own, cudaStreamNonBlocking, priorities[task->high_priority]);
    return *own;
}

/* A team's first barrier is an allreduce, which spreads the communicator's id from rank 0. */
static tutti_status_t enter_barrier(tutti_task_t *task)
{
    team_t *team = task->team;
    nccl_task_t *state = task->state;
    tutti_status_t status =
        subgroups_make(&team->subgroups, NULL, (bool[SUBGROUPS]){[FLAT] = true});
    if (status == TUTTI_OK)
        status = await_event(team, state);
    if (status != TUTTI_OK)
        return status;
    tutti_args_t barrier = {.collective = TUTTI_BARRIER, .type = TUTTI_UINT8, .element_size = 1};
    if (!team->communicator) {
        if (team->group->rank == 0)
            status = check_nccl(team, nccl.GetUniqueId(&team->id));
        if (status != TUTTI_OK)
            return status;
        barrier.collective = TUTTI_ALLREDUCE;
        barrier.op = TUTTI_BOR;
        barrier.in_place = true;
        barrier.src = barrier.dst = whole(team->id.internal, sizeof(team->id));
    }
    return services->nested(team->subgroups.teams[FLAT], task, &barrier, &state->barrier);
}

static tutti_status_t connect_once(tutti_task_t *task)
{
    team_t *team = task->team;
    nccl_task_t *state = task->state;
    tutti_status_t status = subgroups_settle(services, &state->barrier);
    if (status != TUTTI_OK || team->communicator)
        return status;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return check_nccl(team, nccl.CommInitRankConfig(&team->communicator, team->group->size,
                                                    team->id, team->group->rank, &config));
}

static tutti_status_t copy_input(const tutti_task_t *task, cudaStream_t stream)
{
    const tutti_args_t *args = task->args;
    nccl_task_t *state = task->state;
    cudaError_t error = cudaMallocAsync(&state->input_copy, args->bytes, stream);
    if (error != cudaSuccess)
        return check(task->team, cudaGetErrorString(error));
    return check(task->team,
                 executor->copy(state->input_copy, args->src.base, args->bytes, stream));
}

static void free_input_copy(const tutti_task_t *task)
{
    nccl_task_t *state = task->state;
    if (state->input_copy)
        cudaFreeAsync(state->input_copy, stream_of(task));
    state->input_copy = NULL;
}

static tutti_status_t launch(tutti_task_t *task)
{
    team_t *team = task->team;
    const nccl_task_t *state = task->state;
    tutti_status_t status = await_nccl(team);
    if (status != TUTTI_OK)
        return status;
    cudaStream_t stream = stream_of(task);
    const char *src = task->args->src.base;
    if (task->args->needs_input_copy) {
        status = copy_input(task, stream);
        if (status != TUTTI_OK)
            return status;
        src = state->input_copy;
    }
    return check_nccl(team, call_nccl(team, task->args, src, stream));
}

static tutti_status_t record_end(tutti_task_t *task)
{
    nccl_task_t *state = task->state;
    tutti_status_t status = await_nccl(task->team);
    if (status != TUTTI_OK)
        return status;
    free_input_copy(task);
    return check(task->team, executor->record(stream_of(task), &state->event));
}

/* Each waits for its phase to end, and then begins the next. */
static tutti_status_t (*const leave_phase[LAUNCHED])(tutti_task_t *task) = {
    [AWAITING_INPUT] = enter_barrier,
    [IN_BARRIER] = connect_once,
    [CONNECTING] = launch,
    [LAUNCHING] = record_end,
};

static tutti_status_t advance(tutti_task_t *task)
{
    team_t *team = task->team;
    nccl_task_t *state = task->state;
    for (; state->phase != LAUNCHED; state->phase++) {
        tutti_status_t status = leave_phase[state->phase](task);
        if (status != TUTTI_OK)
            return status;
        task->progressed = true;
    }
    ASSERT(state->event);
    /* A kernel also ends on an error, so NCCL's state is read after the event. */
    tutti_status_t status = await_event(team, state);
    tutti_status_t health = await_nccl(team);
    return team->failed_at > 0 ? health : status;
}

static const char *enter_device(const tutti_task_t *task)
{
    const tutti_args_t *args = task->args;
    team_t *team = task->team;
    return executor->enter(args->dst.base ? args->dst.base : args->src.base, &team->device);
}

static tutti_status_t task_init(tutti_task_t *task)
{
    task->state = memset(task->room, 0, sizeof(nccl_task_t));
    return TUTTI_OK;
}

static tutti_status_t task_progress(tutti_task_t *task)
{
    tutti_status_t status = check(task->team, enter_device(task));
    if (status != TUTTI_OK)
        return status;
    status = advance(task);
    executor->leave();
    return status;
}

static const char *record_input(const tutti_task_t *task)
{
    nccl_task_t *state = task->state;
    const char *problem = enter_device(task);
    if (problem)
        return problem;
    problem = executor->record(task->stream, &state->event);
    executor->leave();
    return problem;
}

static tutti_status_t task_post(tutti_task_t *task)
{
    const char *problem = task->enqueued ? NULL : record_input(task);
    if (problem)
        return check(task->team, problem);
    return task_progress(task);
}

static void abort_communicator(team_t *team)
{
    if (team->communicator)
        nccl.CommAbort(team->communicator);
    team->communicator = NULL;
}

static void task_cancel(tutti_task_t *task)
{
    team_t *team = task->team;
    nccl_task_t *state = task->state;
    subgroups_cancel(&team->subgroups);
    subgroups_settle(services, &state->barrier);
    abort_communicator(team);
}

static void task_finalize(tutti_task_t *task)
{
    nccl_task_t *state = task->state;
    ASSERT(!state->barrier);
    if ((!state->event && !state->input_copy) || enter_device(task) != NULL)
        return;
    free_input_copy(task);
    executor->destroy_event(state->event);
    executor->leave();
}

/* ---- The library ---- */

static bool accept_unless(const char *problem, tutti_reason_t *reason)
{
    text_format(reason->text, sizeof(reason->text), "%s", problem ? problem : "");
    return !problem;
}

/* A program that has loaded an NCCL of its own, as PyTorch does, shares it. */
static void open_nccl(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    library = library ? library : dlopen(NCCL_FOLDER "/" LIBRARY, RTLD_NOW | RTLD_LOCAL);
    why_no_nccl = library ? NULL : "there is no " LIBRARY;
#define FIND(name)                                                         \
    if (library && !(*(void **)&nccl.name = dlsym(library, "nccl" #name))) \
        why_no_nccl = LIBRARY " is older than 2.14";
    FUNCTIONS(FIND)
}

static bool load(const tutti_services_t *core, tutti_reason_t *reason)
{
    services = core;
    executor = services->executor(TUTTI_MEMORY_CUDA);
    return accept_unless(executor ? NULL : "it needs the cuda team library", reason);
}

/* NCCL is large, and so is opened only for a rank that has chosen its GPU. */
static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    placement_team_info_t own = placement_own(group->job, 0);
    (void)state;
    memcpy(info, &own, sizeof(own));
    if (!own.gpu.known)
        return accept_unless("this thread has no current GPU", reason);
    if (group->size == 1)
        return accept_unless("the team has one rank", reason);
    pthread_once(&once, open_nccl);
    if (why_no_nccl)
        return accept_unless(why_no_nccl, reason);
    team_t *team = *result = malloc(sizeof(*team));
    if (!team)
        return accept_unless("out of memory", reason);
    *team = (team_t){
        .group = group, .subgroups = {services, group, .barred[FLAT] = "nccl"}, .device = -1};
    return true;
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    const tutti_group_t *group = ((team_t *)state)->group;
    placement_info_t placement;
    if (!placement_judge(group, infos, &placement))
        return TUTTI_ERR_NO_MEMORY;
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (algorithms[0].collectives & TUTTI_BIT(collective))
            services->add_candidate(
                group, &(tutti_candidate_t){collective, TUTTI_MEMORY_CUDA, 0, SIZE_MAX, 0,
                                            placement_scores(&placement, group).nccl,
                                            TUTTI_ORDER_ANY, .accepts = keeps_arithmetic});
    return TUTTI_OK;
}

/* The team's tasks have all ended by now, and ncclCommDestroy would wait for the peers. */
static void team_close(void *state, bool declined)
{
    team_t *team = state;
    (void)declined;
    abort_communicator(team);
    for (int priority = 0; priority < 2; priority++)
        if (team->streams[priority])
            cudaStreamDestroy(team->streams[priority]);
    free(team);
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "nccl",
    .summary = "CUDA memory, for ranks with a GPU each, over NCCL",
    .algorithms = algorithms,
    .makes_sub_teams = true,
    .load = load,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .tasks = {.init = task_init,
              .post = task_post,
              .progress = task_progress,
              .cancel = task_cancel,
              .finalize = task_finalize},
};
