/* The kernels of the collectives, by reducer, and the kernel that sets an arena up and tests it. */
#include <array>

#include "team_lib/cuda/arena/packets.cuh"
#include "team_lib/cuda/arena/rounds.cuh"

namespace
{

/* ---- Setting up and testing ---- */

__device__ uint32_t test_word(const arena_test_t &test, int writer, int owner, unsigned index)
{
    return (test.seed + (writer * ARENA_MAX_RANKS + owner) * ARENA_TEST_WORDS + index) *
           0x9e3779b1U;
}

__device__ void set_up_lane(arena_lane_t &lane, uint4 *packets)
{
    const uint4 empty = packet_of(0, 0, FIRST_COUNT);
    if (threadIdx.x == 0)
        lane.counters.value = lane_counters(FIRST_COUNT, FIRST_COUNT, 0);
    if (threadIdx.x < ARENA_MAX_RANKS)
        lane.flags[threadIdx.x].value = FIRST_COUNT;
    for (unsigned i = threadIdx.x; i < sizeof(lane.headers) / sizeof(uint4); i += blockDim.x)
        reinterpret_cast<uint4 *>(lane.headers)[i] = empty;
    for (unsigned i = threadIdx.x; packets && i < 2 * 2 * ARENA_PACKET_BYTES / sizeof(uint4);
         i += blockDim.x)
        packets[i] = empty;
}

/* The control part has been cleared. A team of one has no lanes for data. */
__device__ void set_up(const arena_test_t &test)
{
    for (int captured = 0; captured < 2; captured++)
        for (int lane = 0; lane < ARENA_MAX_LANES; lane++) {
            char *data =
                reinterpret_cast<char *>(test.own) + arena_lanes_at(captured * test.lanes + lane);
            set_up_lane(test.own->lanes[captured][lane],
                        lane < test.lanes ? reinterpret_cast<uint4 *>(data) : nullptr);
        }
    arena_fifo_t *fifos = reinterpret_cast<arena_fifo_t *>(test.own->fifos);
    for (unsigned i = threadIdx.x; i < sizeof(test.own->fifos) / sizeof(*fifos); i += blockDim.x) {
        fifos[i].sent.value = fifos[i].received.value = fifos[i].credit.value = FIRST_COUNT;
        for (arena_word_t &flag : fifos[i].flags)
            flag.value = static_cast<uint16_t>(FIRST_COUNT);
    }
}

/* Writes a pattern into the peer's arena, and looks for the peer's in both arenas. */
__global__ void tutti_test_arena(const __grid_constant__ arena_test_t test)
{
    if (test.peer == test.rank)
        set_up(test);
    bool has_read = true;
    bool has_received = true;
    for (unsigned i = threadIdx.x; i < ARENA_TEST_WORDS; i += blockDim.x) {
        poke(test.theirs->tests[test.rank][i], test_word(test, test.rank, test.peer, i));
        has_read &=
            peek(test.theirs->tests[test.peer][i]) == test_word(test, test.peer, test.peer, i);
        has_received &=
            peek(test.own->tests[test.peer][i]) == test_word(test, test.peer, test.rank, i);
    }
    __threadfence_system();
    uint32_t result = ARENA_TEST_RAN;
    result |= __syncthreads_and(has_read) ? ARENA_TEST_READ : 0;
    result |= __syncthreads_and(has_received) ? ARENA_TEST_RECEIVED : 0;
    if (threadIdx.x == 0)
        poke(test.host->tests[test.peer], result);
}

/* ---- Choosing a kernel ---- */

struct Kernels {
    void (*in_packets)(arena_collective_t);
    void (*in_rounds)(arena_collective_t);
};

template <typename Reducer> constexpr Kernels kernels_of()
{
    return {tutti_in_packets<Reducer>, tutti_in_rounds<Reducer>};
}

enum { MOVES, FLOAT32_SUMS, BFLOAT16_SUMS, FLOAT16_SUMS, OTHER_REDUCTIONS };

/* A tree of sixteen 16-bit sums spills registers, so smaller ones have kernels of their own. */
enum { SERIAL, SMALL_TREE, LARGE_TREE, ORDERS };
constexpr int SMALL_TREE_LEAVES = 8;

template <typename Serial, typename SmallTree = Serial, typename LargeTree = SmallTree>
constexpr std::array<Kernels, ORDERS> by_order()
{
    return {kernels_of<Serial>(), kernels_of<SmallTree>(), kernels_of<LargeTree>()};
}

template <typename Word> constexpr std::array<Kernels, ORDERS> sums_by_order()
{
    return by_order<FloatSum<Word>, FloatTree<Word, SMALL_TREE_LEAVES>,
                    FloatTree<Word, ARENA_MAX_RANKS>>();
}

const std::array<Kernels, ORDERS> all_kernels[] = {
    by_order<NoReduction>(), sums_by_order<OneFloat32>(), sums_by_order<TwoBfloat16>(),
    sums_by_order<TwoFloat16>(), by_order<AnyReduction, AnyTree>()};

int order_of(const arena_collective_t &call)
{
    if (!call.as_tree)
        return SERIAL;
    return call.contributors <= SMALL_TREE_LEAVES ? SMALL_TREE : LARGE_TREE;
}

int kind_of(const arena_collective_t &call)
{
    if (call.shape == ARENA_MOVE)
        return MOVES;
    if (call.op != TUTTI_SUM && call.op != TUTTI_AVG)
        return OTHER_REDUCTIONS;
    switch (call.type) {
    case TUTTI_FLOAT32:
    case TUTTI_COMPLEX64:
        return FLOAT32_SUMS;
    case TUTTI_BFLOAT16:
        return BFLOAT16_SUMS;
    case TUTTI_FLOAT16:
        return FLOAT16_SUMS;
    default:
        return OTHER_REDUCTIONS;
    }
}

} // namespace

cudaError_t arena_load_collectives(void)
{
    cudaFuncAttributes attributes = {};
    cudaError_t error = cudaFuncGetAttributes(&attributes, (const void *)tutti_test_arena);
    for (const auto &kind : all_kernels)
        for (const Kernels &kernels : kind)
            for (auto kernel : {kernels.in_packets, kernels.in_rounds})
                if (error == cudaSuccess)
                    error = cudaFuncGetAttributes(&attributes, (const void *)kernel);
    return error;
}

cudaError_t arena_launch_collective(const arena_collective_t *call, unsigned lanes, void *stream)
{
    const Kernels &kernels = all_kernels[kind_of(*call)][order_of(*call)];
    return launch(call->in_packets ? kernels.in_packets : kernels.in_rounds, lanes, BLOCK_THREADS,
                  *call, static_cast<cudaStream_t>(stream));
}

cudaError_t arena_launch_test(const arena_test_t *test, void *stream)
{
    return launch(tutti_test_arena, 1, WORKERS, *test, static_cast<cudaStream_t>(stream));
}
