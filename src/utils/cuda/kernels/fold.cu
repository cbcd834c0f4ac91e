/* One kernel for every type and op. A thread folds 16 bytes of all sources in one pass, and stores
 * the result to every output. It loads before it stores, so an output may be a source. */
#include "utils/cuda/kernels/fold.h"

#include "utils/cuda/kernels/formats.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int VECTOR_BYTES = 16;
/* Sources whose loads are in flight together. */
constexpr int BATCH = 4;

struct Work {
    const void *sources[CUDA_FOLD_MOST_BUFFERS];
    void *outputs[CUDA_FOLD_MOST_BUFFERS];
    double scales[CUDA_FOLD_MOST_BUFFERS];
    size_t bytes;
    tutti_op_t op;
    int source_count, output_count, divisor;
    bool complex;
};

template <typename Stored> union Vector {
    uint4 bits;
    Stored lanes[VECTOR_BYTES / sizeof(Stored)];
};

/* For the end of a buffer, and for buffers at odd addresses. */
__device__ __noinline__ uint4 load_slowly(const unsigned char *from, size_t bytes)
{
    Vector<unsigned char> vector = {};
    for (size_t i = 0; i < bytes; i++)
        vector.lanes[i] = from[i];
    return vector.bits;
}

__device__ __noinline__ void store_slowly(unsigned char *to, uint4 bits, size_t bytes)
{
    Vector<unsigned char> vector = {bits};
    for (size_t i = 0; i < bytes; i++)
        to[i] = vector.lanes[i];
}

__device__ bool is_whole(const void *address, size_t bytes)
{
    return bytes == VECTOR_BYTES && reinterpret_cast<uintptr_t>(address) % VECTOR_BYTES == 0;
}

__device__ uint4 load(const void *buffer, size_t at, size_t bytes)
{
    const unsigned char *from = static_cast<const unsigned char *>(buffer) + at;
    return is_whole(from, bytes) ? *reinterpret_cast<const uint4 *>(from)
                                 : load_slowly(from, bytes);
}

__device__ void store(void *buffer, size_t at, uint4 bits, size_t bytes)
{
    unsigned char *to = static_cast<unsigned char *>(buffer) + at;
    if (is_whole(to, bytes))
        *reinterpret_cast<uint4 *>(to) = bits;
    else
        store_slowly(to, bits, bytes);
}

template <typename Format>
__global__ void __launch_bounds__(THREADS) fold(const __grid_constant__ Work work)
{
    using Value = typename Format::Value;
    using Packed = Vector<typename Format::Stored>;
    constexpr int LANES = VECTOR_BYTES / sizeof(typename Format::Stored);
    size_t at = (static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x) * VECTOR_BYTES;
    if (at >= work.bytes)
        return;
    size_t bytes = work.bytes - at < VECTOR_BYTES ? work.bytes - at : VECTOR_BYTES;

    Value sums[LANES];
    for (int first = 0; first < work.source_count; first += BATCH) {
        uint4 batch[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i < work.source_count)
                batch[i] = load(work.sources[first + i], at, bytes);
#pragma unroll 1
        for (int source = first; source < min(first + BATCH, work.source_count); source++) {
            Packed packed = {batch[0]};
#pragma unroll
            for (int i = 1; i < BATCH; i++)
                batch[i - 1] = batch[i];
            Value next[LANES];
#pragma unroll
            for (int lane = 0; lane < LANES; lane++) {
                next[lane] = Format::prepare(work.op, Format::decode(packed.lanes[lane]),
                                             work.scales[source]);
                sums[lane] = source == 0 ? next[lane] : sums[lane];
            }
            if (source > 0)
                Format::template combine<LANES>(work.op, sums, next, work.complex);
        }
    }
    if (work.op == TUTTI_AVG) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] = Format::divide(sums[lane], work.divisor);
    }
    Packed result;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++)
        result.lanes[lane] = Format::encode(sums[lane]);
    for (int output = 0; output < work.output_count; output++)
        store(work.outputs[output], at, result.bits, bytes);
}

template <typename Format> cudaError_t launch(Work &work, size_t count, cudaStream_t stream)
{
    work.bytes = count * sizeof(typename Format::Stored) * (work.complex ? 2 : 1);
    size_t blocks = (work.bytes + THREADS * VECTOR_BYTES - 1) / (THREADS * VECTOR_BYTES);
    void *arguments[] = {&work};
    if (blocks > INT32_MAX)
        return cudaErrorInvalidValue;
    return blocks == 0 ? cudaSuccess
                       : cudaLaunchKernel(reinterpret_cast<const void *>(fold<Format>),
                                          dim3(static_cast<unsigned>(blocks)), dim3(THREADS),
                                          arguments, 0, stream);
}

template <typename Whole, typename Unsigned, typename Wide>
cudaError_t launch_integer(Work &work, size_t count, cudaStream_t stream)
{
    return work.op == TUTTI_AVG ? launch<Mean<Whole, Wide>>(work, count, stream)
                                : launch<Integer<Whole, Unsigned>>(work, count, stream);
}

tutti_op_t logical_op(tutti_op_t op)
{
    if (op == TUTTI_LXOR || op == TUTTI_BXOR)
        return TUTTI_LXOR;
    return op == TUTTI_SUM || op == TUTTI_MAX || op == TUTTI_LOR || op == TUTTI_BOR ? TUTTI_LOR
                                                                                    : TUTTI_LAND;
}

} // namespace

cudaError_t cuda_fold_launch(const tutti_fold_t *fold, cudaStream_t stream)
{
    if (fold->source_count > CUDA_FOLD_MOST_BUFFERS ||
        fold->output_count > CUDA_FOLD_MOST_BUFFERS || fold->from_partials || fold->to_partials)
        return cudaErrorInvalidValue;
    Work work = {};
    for (int i = 0; i < fold->source_count; i++) {
        work.sources[i] = fold->sources[i];
        work.scales[i] = fold->op == TUTTI_SCALED_SUM ? fold->scales[i] : 1;
    }
    for (int i = 0; i < fold->output_count; i++)
        work.outputs[i] = fold->outputs[i];
    work.op = fold->type == TUTTI_BOOL ? logical_op(fold->op) : fold->op;
    work.source_count = fold->source_count;
    work.output_count = fold->output_count;
    work.divisor = fold->divisor;
    work.complex = fold->type == TUTTI_COMPLEX64 || fold->type == TUTTI_COMPLEX128;

    /* In the order of tutti_type_t. */
    static cudaError_t (*const launchers[])(Work &, size_t, cudaStream_t) = {
        launch_integer<int8_t, uint32_t, int32_t>,
        launch_integer<uint8_t, uint32_t, int32_t>,
        launch_integer<int16_t, uint32_t, int32_t>,
        launch_integer<uint16_t, uint32_t, int32_t>,
        launch_integer<int32_t, uint32_t, int64_t>,
        launch_integer<uint32_t, uint32_t, int64_t>,
        launch_integer<int64_t, uint64_t, __int128>,
        launch_integer<uint64_t, uint64_t, __int128>,
        launch<Float8E4M3>,
        launch<Float8E5M2>,
        launch<Float16>,
        launch<Bfloat16>,
        launch<Float<float>>,
        launch<Float<double>>,
        launch<Float<float>>,
        launch<Float<double>>,
        launch<Integer<uint8_t, uint32_t>>};
    return launchers[fold->type](work, fold->count, stream);
}
