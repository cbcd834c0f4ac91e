/* What a stream does besides kernels: copies, fills, host functions, and writing and waiting for
 * words. */
#include "internal.h"

/* ---- Copies and fills ---- */

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
    int value;
    char staged[];
} transfer_t;

static void run_copy(void *data)
{
    const transfer_t *copy = data;
    memmove(copy->to, copy->from, copy->bytes);
}

static void run_fill(void *data)
{
    const transfer_t *fill = data;
    memset(fill->to, fill->value, fill->bytes);
}

/* CUDA reads pageable memory, and writes it, before the call returns. */
static cudaError_t copy(void *to, const void *from, size_t bytes, cudaStream_t handle, bool blocks)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    residence_t target = residence_of(to, bytes);
    residence_t source = residence_of(from, bytes);
    if (bytes == 0)
        return cudaSuccess;
    if (!to || !from || target == PAST_THE_END || source == PAST_THE_END)
        return fail(cudaErrorInvalidValue);
    bool stages = !stream->capture && source == PAGEABLE && target == ON_DEVICE;
    bool waits = blocks ? target != ON_DEVICE || source == PINNED
                        : target == PAGEABLE || (target == PINNED && source != ON_DEVICE);
    operation_t *operation = operation_new(run_copy, NULL, sizeof(transfer_t) + stages * bytes);
    transfer_t *transfer = (transfer_t *)operation->data;
    *transfer = (transfer_t){.to = to, .from = from, .bytes = bytes};
    if (stages)
        transfer->from = memcpy(transfer->staged, from, bytes);
    TRY(stream_submit(stream, operation));
    if (waits && !stream->capture)
        await_mark(stream_end(stream));
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    (void)kind;
    return copy(to, from, bytes, stream, false);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind)
{
    (void)kind;
    return copy(to, from, bytes, cudaStreamLegacy, true);
}

/* NOLINTBEGIN(performance-no-int-to-ptr) */
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    return (CUresult)cudaMemcpy((void *)to, (const void *)from, bytes, cudaMemcpyDefault);
}
/* NOLINTEND(performance-no-int-to-ptr) */

static bool is_reachable(const void *address, size_t bytes)
{
    residence_t residence = residence_of(address, bytes);
    return residence == ON_DEVICE || residence == PINNED;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t handle)
{
    HOLD_LOCK();
    stream_t *stream = stream_of(handle);
    transfer_t fill = {.to = to, .bytes = bytes, .value = value};
    if (bytes == 0)
        return cudaSuccess;
    if (!is_reachable(to, bytes))
        return fail(cudaErrorInvalidValue);
    return stream_submit(stream, operation_new(run_fill, &fill, sizeof(fill)));
}

/* Despite its name, it does not wait. */
cudaError_t cudaMemset(void *to, int value, size_t bytes)
{
    return cudaMemsetAsync(to, value, bytes, cudaStreamLegacy);
}

/* ---- Host functions, of which a process runs one at a time ---- */

typedef struct {
    cudaHostFn_t function;
    void *arg;
} host_call_t;

static void run_host_call(void *data)
{
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    const host_call_t *call = data;
    pthread_mutex_lock(&turn);
    call_back(call->function, call->arg);
    pthread_mutex_unlock(&turn);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *arg)
{
    return stand_in_enqueue(stream, run_host_call, &(host_call_t){function, arg},
                            sizeof(host_call_t));
}

/* ---- Words ---- */

enum { MAX_BATCH = 255, CONDITION_BITS = 3 };

typedef struct {
    void *address;
    uint64_t value;
    bool waits, is_wide;
    unsigned condition;
} word_t;

typedef struct {
    unsigned count;
    word_t words[];
} batch_t;

static bool is_satisfied(const word_t *word)
{
    uint64_t found = word->is_wide ? __atomic_load_n((uint64_t *)word->address, __ATOMIC_ACQUIRE)
                                   : __atomic_load_n((uint32_t *)word->address, __ATOMIC_ACQUIRE);
    switch (word->condition) {
    case CU_STREAM_WAIT_VALUE_GEQ:
        return word->is_wide ? (int64_t)(found - word->value) >= 0
                             : (int32_t)(found - word->value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ:
        return found == word->value;
    case CU_STREAM_WAIT_VALUE_AND:
        return found & word->value;
    default:
        return ~(found | word->value) & (word->is_wide ? UINT64_MAX : UINT32_MAX);
    }
}

static void run_batch(void *data)
{
    const batch_t *batch = data;
    for (const word_t *word = batch->words; word < batch->words + batch->count; word++) {
        if (word->waits)
            for (unsigned rounds = 0; !is_satisfied(word);)
                stand_in_idle(&rounds);
        else if (word->is_wide)
            __atomic_store_n((uint64_t *)word->address, word->value, __ATOMIC_SEQ_CST);
        else
            __atomic_store_n((uint32_t *)word->address, (uint32_t)word->value, __ATOMIC_SEQ_CST);
    }
}

/* The parameters of a write are laid out like those of a wait. */
static word_t word_of(const CUstreamBatchMemOpParams *given)
{
    CUstreamBatchMemOpType type = given->operation;
    bool waits = type == CU_STREAM_MEM_OP_WAIT_VALUE_32 || type == CU_STREAM_MEM_OP_WAIT_VALUE_64;
    bool is_wide =
        type == CU_STREAM_MEM_OP_WAIT_VALUE_64 || type == CU_STREAM_MEM_OP_WRITE_VALUE_64;
    if (!waits && !is_wide && type != CU_STREAM_MEM_OP_WRITE_VALUE_32)
        fatal("the memory operation %d is not modelled", type);
    return (word_t){(void *)given->waitValue.address, /* NOLINT(performance-no-int-to-ptr) */
                    is_wide ? given->waitValue.value64 : given->waitValue.value, waits, is_wide,
                    given->waitValue.flags & CONDITION_BITS};
}

CUresult cuStreamBatchMemOp_v2(CUstream stream, unsigned count, CUstreamBatchMemOpParams *given,
                               unsigned flags)
{
    if (!has_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    if (count == 0 || count > MAX_BATCH || flags)
        return CUDA_ERROR_INVALID_VALUE;
    HOLD_LOCK();
    operation_t *operation =
        operation_new(run_batch, NULL, sizeof(batch_t) + count * sizeof(word_t));
    batch_t *batch = (batch_t *)operation->data;
    for (; batch->count < count; batch->count++) {
        word_t word = batch->words[batch->count] = word_of(&given[batch->count]);
        size_t bytes = word.is_wide ? sizeof(uint64_t) : sizeof(uint32_t);
        if ((uintptr_t)word.address % bytes || !is_reachable(word.address, bytes)) {
            free(operation);
            return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return (CUresult)stream_submit(stream_of(stream), operation);
}
