/* Each rank's input is made up from its number, so every rank can work out the result. */
#include "ranks.h"
#include "reference.h"

static const tutti_type_t types[ncclNumTypes] = {
    [ncclInt8] = TUTTI_INT8,
    [ncclUint8] = TUTTI_UINT8,
    [ncclInt32] = TUTTI_INT32,
    [ncclUint32] = TUTTI_UINT32,
    [ncclInt64] = TUTTI_INT64,
    [ncclUint64] = TUTTI_UINT64,
    [ncclFloat16] = TUTTI_FLOAT16,
    [ncclFloat32] = TUTTI_FLOAT32,
    [ncclFloat64] = TUTTI_FLOAT64,
    [ncclBfloat16] = TUTTI_BFLOAT16,
    [ncclFloat8e4m3] = TUTTI_FLOAT8_E4M3,
    [ncclFloat8e5m2] = TUTTI_FLOAT8_E5M2,
};

static const tutti_op_t ops[OPS] = {[ncclSum] = TUTTI_SUM,
                                    [ncclProd] = TUTTI_PROD,
                                    [ncclMax] = TUTTI_MAX,
                                    [ncclMin] = TUTTI_MIN,
                                    [ncclAvg] = TUTTI_AVG,
                                    [HOST_PREMUL] = TUTTI_SCALED_SUM,
                                    [DEVICE_PREMUL] = TUTTI_SCALED_SUM};

static const struct {
    bool reduces, src_has_blocks, dst_has_blocks, is_to_root;
} shapes[KINDS] = {[ALLREDUCE] = {.reduces = true},
                   [REDUCE] = {.reduces = true, .is_to_root = true},
                   [REDUCE_SCATTER] = {.reduces = true, .src_has_blocks = true},
                   [ALLGATHER] = {.dst_has_blocks = true},
                   [ALLTOALL] = {.src_has_blocks = true, .dst_has_blocks = true},
                   [EXCHANGE] = {.src_has_blocks = true, .dst_has_blocks = true},
                   [GATHER] = {.dst_has_blocks = true, .is_to_root = true},
                   [SCATTER] = {.src_has_blocks = true}};

static size_t block_bytes(const trial_t *trial)
{
    return trial->count * type_infos[types[trial->type]].size;
}

/* Floats are such that every order gives the same result. */
static void make_element(const trial_t *trial, uint64_t random, void *to)
{
    tutti_type_t type = types[trial->type];
    if (reference_is_float(type))
        reference_encode(type, (double)(random % 5) - 2, to);
    else
        memcpy(to, &random, type_infos[type].size);
}

static char *make_block(const trial_t *trial, int rank, int block)
{
    size_t size = type_infos[types[trial->type]].size;
    char *data = must_malloc(block_bytes(trial) + 1);
    uint64_t seed = hash_mix(hash_mix(trial->seed, (uint64_t)rank), (uint64_t)block);
    for (size_t i = 0; i < trial->count; i++)
        make_element(trial, hash_mix(seed, i), data + i * size);
    return data;
}

static uint64_t scalar_of(const trial_t *trial, int rank)
{
    uint64_t element = 0;
    make_element(trial, hash_mix(~trial->seed, (uint64_t)rank), &element);
    return element;
}

typedef struct {
    char *src, *dst;
    char *scalar;
} places_t;

static places_t places_of(const local_rank_t *local, const trial_t *trial)
{
    places_t places = {local->src, local->dst, local->src + ROOM_BYTES - sizeof(uint64_t)};
    bool src_has_blocks = shapes[trial->kind].src_has_blocks;
    bool dst_has_blocks = shapes[trial->kind].dst_has_blocks;
    size_t own = (size_t)local->rank * block_bytes(trial);
    if (trial->kind == BCAST || (trial->in_place && !(src_has_blocks && dst_has_blocks))) {
        places.src = local->dst + (dst_has_blocks ? own : 0);
        places.dst = local->dst + (src_has_blocks ? own : 0);
    }
    return places;
}

static void copy(const local_rank_t *local, void *to, const void *from, size_t bytes)
{
    CUDA(cudaSetDevice(local->device));
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, local->stream));
    synchronise_rank(local);
}

void trial_fill(const local_rank_t *local, const trial_t *trial)
{
    places_t places = places_of(local, trial);
    size_t bytes = block_bytes(trial);
    CUDA(cudaSetDevice(local->device));
    CUDA(cudaMemsetAsync(local->dst, 0x5a,
                         bytes * (size_t)(shapes[trial->kind].dst_has_blocks ? local->size : 1),
                         local->stream));
    for (int block = 0; block < (shapes[trial->kind].src_has_blocks ? local->size : 1); block++) {
        char *data = make_block(trial, local->rank, block);
        copy(local, places.src + (size_t)block * bytes, data, bytes);
        free(data);
    }
    copy(local, places.scalar, &(uint64_t){scalar_of(trial, local->rank)}, sizeof(uint64_t));
}

/* Every rank receives first, which would deadlock if the messages did not advance together. */
static ncclResult_t exchange(const local_rank_t *local, const trial_t *trial)
{
    size_t bytes = block_bytes(trial);
    NCCL(ncclGroupStart());
    for (int peer = 0; peer < local->size; peer++)
        NCCL(ncclRecv(local->dst + (size_t)peer * bytes, trial->count, trial->type, peer,
                      local->comm, local->stream));
    for (int peer = 0; peer < local->size; peer++)
        NCCL(ncclSend(local->src + (size_t)peer * bytes, trial->count, trial->type, peer,
                      local->comm, local->stream));
    return ncclGroupEnd();
}

static ncclResult_t call(const local_rank_t *local, const trial_t *trial, ncclRedOp_t op)
{
    places_t at = places_of(local, trial);
    size_t count = trial->count;
    ncclDataType_t type = trial->type;
    int root = trial->root;
    ncclComm_t comm = local->comm;
    cudaStream_t stream = local->stream;
    bool is_root = local->rank == root;
    switch (trial->kind) {
    case ALLREDUCE:
        return ncclAllReduce(at.src, at.dst, count, type, op, comm, stream);
    case REDUCE:
        return ncclReduce(at.src, is_root ? at.dst : NULL, count, type, op, root, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(at.src, at.dst, count, type, op, comm, stream);
    case BROADCAST:
        return ncclBroadcast(is_root ? at.src : NULL, at.dst, count, type, root, comm, stream);
    case BCAST:
        return ncclBcast(at.dst, count, type, root, comm, stream);
    case ALLGATHER:
        return ncclAllGather(at.src, at.dst, count, type, comm, stream);
    case ALLTOALL:
        return ncclAlltoAll(at.src, at.dst, count, type, comm, stream);
    case GATHER:
        return ncclGather(at.src, is_root ? at.dst : NULL, count, type, root, comm, stream);
    case SCATTER:
        return ncclScatter(is_root ? at.src : NULL, at.dst, count, type, root, comm, stream);
    default:
        return exchange(local, trial);
    }
}

/* The op and a scalar on the host are gone before a group ends. */
ncclResult_t trial_call(const local_rank_t *local, const trial_t *trial)
{
    if (trial->op < HOST_PREMUL)
        return call(local, trial, (ncclRedOp_t)trial->op);
    ncclRedOp_t op;
    uint64_t scalar = scalar_of(trial, local->rank);
    bool is_on_host = trial->op == HOST_PREMUL;
    NCCL(ncclRedOpCreatePreMulSum(
        &op, is_on_host ? (char *)&scalar : places_of(local, trial).scalar, trial->type,
        is_on_host ? ncclScalarHostImmediate : ncclScalarDevice, local->comm));
    *(volatile uint64_t *)&scalar = 0;
    ncclResult_t result = call(local, trial, op);
    NCCL(ncclRedOpDestroy(op, local->comm));
    return result;
}

static char *reduce_blocks(const trial_t *trial, int size, int block)
{
    tutti_type_t type = types[trial->type];
    const void *sources[MAX_TEST_RANKS];
    tutti_scale_t scales[MAX_TEST_RANKS];
    for (int rank = 0; rank < size; rank++) {
        sources[rank] = make_block(trial, rank, block);
        scales[rank].whole = scalar_of(trial, rank);
        if (reference_is_float(type))
            scales[rank].real = reference_decode(type, &scales[rank]);
    }
    char *result = must_malloc(block_bytes(trial) + 1);
    bool wraps = trial->op == ncclAvg && !reference_is_float(type);
    reference_reduce(type, wraps ? TUTTI_WRAPPED_AVG : ops[trial->op], sources, scales, size,
                     trial->count, result);
    for (int rank = 0; rank < size; rank++)
        free((void *)sources[rank]);
    return result;
}

void trial_check(const local_rank_t *local, const trial_t *trial)
{
    synchronise_rank(local);
    if (shapes[trial->kind].is_to_root && local->rank != trial->root)
        return;
    size_t bytes = block_bytes(trial);
    bool has_blocks = shapes[trial->kind].dst_has_blocks;
    int own_block = shapes[trial->kind].src_has_blocks ? local->rank : 0;
    char *got = must_malloc(bytes + 1);
    for (int block = 0; block < (has_blocks ? local->size : 1); block++) {
        char *expected = shapes[trial->kind].reduces
                             ? reduce_blocks(trial, local->size, own_block)
                             : make_block(trial, has_blocks ? block : trial->root, own_block);
        copy(local, got, places_of(local, trial).dst + (size_t)block * bytes, bytes);
        size_t wrong = reference_compare(types[trial->type], got, expected, trial->count, false);
        if (wrong < trial->count)
            FAIL("on rank %d of %d, element %zu of block %d is wrong in kind %d, type %d, op %d, "
                 "in place %d",
                 local->rank, local->size, wrong, block, trial->kind, trial->type, trial->op,
                 trial->in_place);
        free(expected);
    }
    free(got);
}

void trial_run(const local_rank_t *locals, int count, const trial_t *trial)
{
    for (int i = 0; i < count; i++)
        trial_fill(&locals[i], trial);
    if (count > 1)
        NCCL(ncclGroupStart());
    for (int i = 0; i < count; i++)
        NCCL(trial_call(&locals[i], trial));
    if (count > 1)
        NCCL(ncclGroupEnd());
    for (int i = 0; i < count; i++)
        trial_check(&locals[i], trial);
}
