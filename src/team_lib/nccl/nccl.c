/* Hands calls over to NCCL. The ranks first meet in a nested barrier, which makes sure that all
 * have made the same call, so NCCL never sees a mismatch; a failure of the team aborts it. */
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "coll/placement.h"
#include "coll/subgroups.h"
#include "utils/basics.h"
#include "utils/text.h"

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

static const tutti_services_t *services;
static const char *absence;

typedef enum { MAKING_SUB_TEAM, MEETING, CONNECTING, LAUNCHING } phase_t;

typedef struct {
    const tutti_group_t *group;
    subgroups_t subgroups;
    int device; /* of the first call; a later one's buffers may be freed before it is seen to end */
    ncclUniqueId id;
    ncclComm_t communicator;
    cudaStream_t streams[2]; /* by priority */

    double failed_at;

    /* The call that has not been launched yet. */
    phase_t phase;
    tutti_request_t *meeting;
    void *saved_input;
} team_t;

/* ---- What NCCL does as Tutti would ---- */

static const int types[] = {[TUTTI_INT8] = ncclInt8 + 1,
                            [TUTTI_UINT8] = ncclUint8 + 1,
                            [TUTTI_INT32] = ncclInt32 + 1,
                            [TUTTI_UINT32] = ncclUint32 + 1,
                            [TUTTI_INT64] = ncclInt64 + 1,
                            [TUTTI_UINT64] = ncclUint64 + 1,
                            [TUTTI_FLOAT16] = ncclFloat16 + 1,
                            [TUTTI_BFLOAT16] = ncclBfloat16 + 1,
                            [TUTTI_FLOAT32] = ncclFloat32 + 1,
                            [TUTTI_FLOAT64] = ncclFloat64 + 1,
                            [TUTTI_BOOL] = 0};

static const ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};

/* Its minimum and maximum drop NaNs, its integer average can overflow, and its 16-bit accumulators
 * are rounded, which only a sum may be. */
static bool keeps_arithmetic(const tutti_args_t *call)
{
    if (!call->op || !types[call->type])
        return !call->op;
    if (call->type <= TUTTI_UINT64)
        return call->op <= TUTTI_MAX;
    return call->op == TUTTI_SUM ||
           (call->element_size > 2 && (call->op == TUTTI_PROD || call->op == TUTTI_AVG));
}

/* Alltoall, gather and scatter. */
static ncclResult_t exchange_blocks(const team_t *team, const tutti_args_t *call, const char *src,
                                    cudaStream_t stream)
{
    size_t count = call->src.count;
    ncclResult_t result = nccl.GroupStart();
    for (int peer = 0; peer < team->group->size && result == ncclSuccess; peer++) {
        if (src && (call->src.per_rank || peer == call->root))
            result = nccl.Send(src + tutti_block_offset(&call->src, peer), count, ncclUint8, peer,
                               team->communicator, stream);
        if (result == ncclSuccess && call->dst.base && (call->dst.per_rank || peer == call->root))
            result = nccl.Recv(call->dst.base + tutti_block_offset(&call->dst, peer), count,
                               ncclUint8, peer, team->communicator, stream);
    }
    ncclResult_t ended = nccl.GroupEnd();
    return result == ncclSuccess ? ended : result;
}

static ncclResult_t hand_over(const team_t *team, const tutti_args_t *call, const char *src,
                              cudaStream_t stream)
{
    ncclComm_t communicator = team->communicator;
    ncclDataType_t type = call->op ? (ncclDataType_t)(types[call->type] - 1) : ncclUint8;
    ncclRedOp_t op = ops[call->op ? call->op - TUTTI_SUM : 0];
    size_t count = call->src.count;
    switch (call->collective) {
    case TUTTI_BROADCAST:
        return nccl.Broadcast(src, call->dst.base, count, type, call->root, communicator, stream);
    case TUTTI_ALLREDUCE:
        return nccl.AllReduce(src, call->dst.base, count, type, op, communicator, stream);
    case TUTTI_REDUCE:
        return nccl.Reduce(src, call->dst.base, count, type, op, call->root, communicator, stream);
    case TUTTI_REDUCE_SCATTER:
        return nccl.ReduceScatter(src, call->dst.base, count, type, op, communicator, stream);
    case TUTTI_ALLGATHER:
        return nccl.AllGather(src, call->dst.base, count, type, communicator, stream);
    default:
        return exchange_blocks(team, call, src, stream);
    }
}

/* ---- A call ---- */

static const tutti_memory_ops_t *memory(void)
{
    return services->memory(TUTTI_MEMORY_CUDA);
}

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

static tutti_status_t check_cuda(const team_t *team, cudaError_t error)
{
    return check(team, error == cudaSuccess ? NULL : cudaGetErrorString(error));
}

/* When a peer has gone, the monitor gets a moment to say which and why. */
static tutti_status_t await_nccl(team_t *team)
{
    ncclResult_t result = ncclSuccess;
    nccl.CommGetAsyncError(team->communicator, &result);
    if (result != ncclSuccess && result != ncclInProgress && team->failed_at == 0)
        team->failed_at = clock_seconds();
    return result == ncclInProgress ||
                   (team->failed_at > 0 && clock_seconds() < team->failed_at + 1)
               ? TUTTI_IN_PROGRESS
               : check_nccl(team, result);
}

/* The call's `state` is its event: first after the caller's work, and then after its own. */
static tutti_status_t await_mark(const team_t *team, const tutti_args_t *call)
{
    bool reached = true;
    tutti_status_t status =
        check(team, call->state ? memory()->reached(call->state, &reached) : NULL);
    return status == TUTTI_OK && !reached ? TUTTI_IN_PROGRESS : status;
}

/* The first meeting spreads the communicator's id. */
static tutti_status_t meet(team_t *team, const tutti_args_t *call)
{
    bool first = !team->communicator;
    tutti_status_t status =
        first && team->group->rank == 0 ? check_nccl(team, nccl.GetUniqueId(&team->id)) : TUTTI_OK;
    tutti_buffer_t id = whole(team->id.internal, first ? sizeof(team->id) : 0);
    tutti_args_t meeting = {first ? TUTTI_ALLREDUCE : TUTTI_BARRIER,
                            TUTTI_MEMORY_HOST,
                            TUTTI_UINT8,
                            first ? TUTTI_BOR : 0,
                            .in_place = first,
                            .src = id,
                            .dst = id,
                            .element_size = 1};
    return status == TUTTI_OK
               ? services->nested(team->subgroups.teams[FLAT], call, &meeting, &team->meeting)
               : status;
}

static tutti_status_t connect_once(team_t *team)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return team->communicator
               ? TUTTI_OK
               : check_nccl(team, nccl.CommInitRankConfig(&team->communicator, team->group->size,
                                                          team->id, team->group->rank, &config));
}

static cudaStream_t stream_of(team_t *team, const tutti_args_t *call)
{
    cudaStream_t *own = &team->streams[call->high_priority];
    int priorities[2] = {0};
    if (!call->enqueued && !*own &&
        cudaDeviceGetStreamPriorityRange(&priorities[0], &priorities[1]) == cudaSuccess)
        cudaStreamCreateWithPriority(own, cudaStreamNonBlocking, priorities[call->high_priority]);
    return call->enqueued ? call->stream : *own;
}

static tutti_status_t launch(team_t *team, const tutti_args_t *call)
{
    cudaStream_t stream = stream_of(team, call);
    tutti_status_t status =
        call->needs_input_copy
            ? check_cuda(team, cudaMallocAsync(&team->saved_input, call->bytes, stream))
            : TUTTI_OK;
    if (status == TUTTI_OK && call->needs_input_copy)
        status =
            check(team, memory()->copy(team->saved_input, call->src.base, call->bytes, stream));
    return status == TUTTI_OK
               ? check_nccl(team,
                            hand_over(team, call,
                                      call->needs_input_copy ? team->saved_input : call->src.base,
                                      stream))
               : status;
}

static tutti_status_t mark_end(team_t *team, tutti_args_t *call)
{
    if (team->saved_input)
        cudaFreeAsync(team->saved_input, stream_of(team, call));
    team->saved_input = NULL;
    call->launched = true;
    return check(team, memory()->mark(stream_of(team, call), &call->state));
}

/* Each phase waits for what the one before began. */
static tutti_status_t take_phase(team_t *team, tutti_args_t *call)
{
    tutti_status_t status;
    switch (team->phase) {
    case MAKING_SUB_TEAM:
        status = subgroups_make(&team->subgroups, NULL, (bool[SUBGROUPS]){[FLAT] = true});
        status = status == TUTTI_OK ? await_mark(team, call) : status;
        return status == TUTTI_OK ? meet(team, call) : status;
    case MEETING:
        status = subgroups_settle(services, &team->meeting);
        return status == TUTTI_OK ? connect_once(team) : status;
    case CONNECTING:
        status = await_nccl(team);
        return status == TUTTI_OK ? launch(team, call) : status;
    default:
        status = await_nccl(team);
        return status == TUTTI_OK ? mark_end(team, call) : status;
    }
}

static void let_go(tutti_args_t *call)
{
    memory()->discard(call->state);
    call->state = NULL;
}

static tutti_status_t test(void *state, tutti_args_t *call)
{
    team_t *team = state;
    tutti_status_t status = check(
        team, memory()->enter(call->dst.base ? call->dst.base : call->src.base, &team->device));
    if (status != TUTTI_OK)
        return status;
    for (; !call->launched && (status = take_phase(team, call)) == TUTTI_OK; team->phase++)
        call->progressed = true;
    /* A kernel that has ended over an error has not done its work. */
    if (status == TUTTI_OK) {
        status = await_mark(team, call);
        tutti_status_t health = await_nccl(team);
        status = team->failed_at > 0 ? health : status;
    }
    if (status == TUTTI_OK)
        let_go(call);
    memory()->leave();
    return status;
}

static tutti_status_t start(void *state, tutti_args_t *call)
{
    team_t *team = state;
    team->phase = MAKING_SUB_TEAM;
    const char *problem =
        memory()->enter(call->dst.base ? call->dst.base : call->src.base, &team->device);
    if (!problem) {
        problem = call->enqueued ? NULL : memory()->mark(call->stream, &call->state);
        memory()->leave();
    }
    return problem ? check(team, problem) : test(team, call);
}

static void abort_communicator(team_t *team)
{
    if (team->communicator)
        nccl.CommAbort(team->communicator);
    team->communicator = NULL;
}

static void cancel(void *state, tutti_args_t *call)
{
    team_t *team = state;
    subgroups_cancel(&team->subgroups);
    subgroups_settle(services, &team->meeting);
    abort_communicator(team);
    let_go(call);
}

/* ---- The library ---- */

static bool decline_if(const char *problem, tutti_reason_t *reason)
{
    text_format(reason->text, sizeof(reason->text), "%s", problem ? problem : "");
    return !problem;
}

/* A program that has loaded an NCCL of its own, as PyTorch does, shares it. */
static void open_nccl(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    library = library ? library : dlopen(NCCL_FOLDER "/" LIBRARY, RTLD_NOW | RTLD_LOCAL);
    absence = library ? NULL : "there is no " LIBRARY;
#define FIND(name)                                                         \
    if (library && !(*(void **)&nccl.name = dlsym(library, "nccl" #name))) \
        absence = LIBRARY " is older than 2.14";
    FUNCTIONS(FIND)
}

static bool load(const tutti_services_t *core, tutti_reason_t *reason)
{
    services = core;
    return decline_if(memory() ? NULL : "it needs the cuda team library", reason);
}

/* NCCL is large, and so is opened only for a rank that has chosen its GPU. */
static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    placement_team_info_t own = {0};
    (void)state;
    memory()->probe(&own.gpu);
    memcpy(info, &own, sizeof(own));
    if (!own.gpu.known || group->size == 1)
        return decline_if(
            own.gpu.known ? "the team has one rank" : "this thread has no current GPU", reason);
    pthread_once(&once, open_nccl);
    team_t *team = *result = absence ? NULL : calloc(1, sizeof(*team));
    if (team)
        *team =
            (team_t){group, .subgroups = {services, group, .barred[FLAT] = "nccl"}, .device = -1};
    return decline_if(team ? NULL : absence ? absence : "out of memory", reason);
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
                                            placement_scores(&placement, group->one_host).nccl,
                                            TUTTI_ORDER_ANY, .accepts = keeps_arithmetic});
    return TUTTI_OK;
}

/* Its calls have all ended by now, and an orderly end would wait for the peers. */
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
    .start = start,
    .test = test,
    .cancel = cancel,
};
