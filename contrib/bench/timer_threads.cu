/* Times Tutti and NCCL with threads as ranks on one GPU, for kernels.py:
 * timer RANKS LARGEST SETTINGS.
 *
 * Each line of input is an order, "graph|eager COLLECTIVE BYTES CALLS ROUNDS CONTENDER...". A
 * contender holds any of the words "nccl", "registered" (buffers from tutti_alloc, or NCCL's
 * symmetric windows), "bfloat16", "avg", and for Tutti "serial" or "tree". The contenders take
 * turns in each round, and every turn's result is checked. The answer is a line "time ALGORITHM
 * MICROSECONDS..." for each.
 *
 * Allocating, loading a kernel and instantiating a graph can wait for the whole GPU, and so for a
 * kernel that waits for this thread. They all stand between two meetings with the GPU idle. */
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include <nccl.h>
#include <tutti.h>

namespace
{

constexpr int MAX_RANKS = 16;
constexpr int MAX_CALLS = 1000;
/* NCCL connects in its first call, and Tutti maps a buffer over the first few that use it. */
constexpr int WARM_UP_CALLS = 8;
constexpr int CHECK_BLOCKS = 128, CHECK_THREADS = 512;

enum Collective { ALLREDUCE, ALLGATHER, REDUCE_SCATTER, ALLTOALL };
const std::vector<std::string> COLLECTIVES = {"allreduce", "allgather", "reduce_scatter",
                                              "alltoall"};

/* ---- The data ---- */

struct Call {
    Collective collective;
    bool bfloat16, average;
    int rank, ranks;
    size_t count; /* as the libraries take it */
    void *src, *dst;
    unsigned order; /* Tutti's flag */

    __host__ __device__ size_t inputs() const
    {
        return collective == REDUCE_SCATTER || collective == ALLTOALL ? count * ranks : count;
    }

    __host__ __device__ size_t outputs() const
    {
        return collective == ALLGATHER || collective == ALLTOALL ? count * ranks : count;
    }
};

/* From 1 to 16, so that every sum is exact in bfloat16. */
__device__ float input(int rank, size_t index, unsigned seed)
{
    unsigned bits = static_cast<unsigned>(index) * 0x9e3779b1U + rank * 0x85ebca6bU + seed;
    return 1 + ((bits ^ bits >> 15) * 0x2c1b3c6dU >> 28);
}

__device__ float expected(const Call &call, size_t index, unsigned seed)
{
    size_t own_block = call.rank * call.count;
    if (call.collective == ALLGATHER)
        return input(index / call.count, index % call.count, seed);
    if (call.collective == ALLTOALL)
        return input(index / call.count, own_block + index % call.count, seed);
    float sum = 0;
    for (int rank = 0; rank < call.ranks; rank++)
        sum += input(rank, call.collective == ALLREDUCE ? index : own_block + index, seed);
    return call.average ? sum / call.ranks : sum;
}

__device__ void store(const Call &call, void *buffer, size_t index, float value)
{
    if (call.bfloat16)
        static_cast<uint16_t *>(buffer)[index] = __float_as_uint(value) >> 16;
    else
        static_cast<float *>(buffer)[index] = value;
}

__global__ void fill(Call call, unsigned seed)
{
    size_t first = blockIdx.x * blockDim.x + threadIdx.x;
    for (size_t i = first; i < call.inputs(); i += gridDim.x * blockDim.x)
        store(call, call.src, i, input(call.rank, i, seed));
    for (size_t i = first; i < call.outputs(); i += gridDim.x * blockDim.x)
        store(call, call.dst, i, 0);
}

/* Stores 1 more than the index of some wrong element. An average may be off by its rounding. */
__global__ void check(Call call, unsigned seed, size_t *wrong)
{
    size_t first = blockIdx.x * blockDim.x + threadIdx.x;
    for (size_t i = first; i < call.outputs(); i += gridDim.x * blockDim.x) {
        float value = call.bfloat16
                          ? __uint_as_float(unsigned{static_cast<uint16_t *>(call.dst)[i]} << 16)
                          : static_cast<float *>(call.dst)[i];
        float right = expected(call, i, seed);
        if (!(fabsf(value - right) <= (call.average ? right / 256 : 0)))
            *wrong = i + 1;
    }
}

/* The kernel before each call, which keeps a library from overlapping two of its own. */
__global__ void stamp(uint64_t *nanoseconds)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    *nanoseconds = now;
}

/* ---- What the threads share ---- */

int ranks;
size_t room;
std::string settings;
std::string order;
ncclUniqueId nccl_id;

thread_local int rank;

/* The other threads may be stuck, so no exit handler runs. */
void need(bool condition, const std::string &what)
{
    if (condition)
        return;
    fprintf(stderr, "timer: rank %d, in \"%s\": %s\n", rank, order.c_str(), what.c_str());
    _Exit(1);
}

void must(cudaError_t error)
{
    if (error != cudaSuccess)
        need(false, cudaGetErrorString(error));
}

void must(ncclResult_t result)
{
    if (result != ncclSuccess)
        need(false, std::string(ncclGetErrorString(result)) + ": " + ncclGetLastError(nullptr));
}

void must(tutti_status_t status)
{
    if (status != TUTTI_OK)
        need(false, tutti_last_error());
}

/* A barrier that spins, since threads would wake from a sleep further apart than a call takes. */
void meet()
{
    static std::atomic<long> arrivals;
    long all = (arrivals++ / ranks + 1) * ranks;
    while (arrivals < all)
        std::this_thread::yield();
}

int allgather(const void *mine, void *all, size_t bytes, void *)
{
    static const char *blocks[MAX_RANKS];
    blocks[rank] = static_cast<const char *>(mine);
    meet();
    for (int other = 0; other < ranks; other++)
        std::copy_n(blocks[other], bytes, static_cast<char *>(all) + other * bytes);
    meet();
    return 0;
}

double largest(double value)
{
    double values[MAX_RANKS];
    allgather(&value, values, sizeof(value), nullptr);
    return *std::max_element(values, values + ranks);
}

/* ---- A rank ---- */

enum Allocator { CUDA_MALLOC, TUTTI_ALLOC, NCCL_WINDOW, ALLOCATORS };

thread_local cudaStream_t stream;
thread_local tutti_team_t *team;
thread_local ncclComm_t communicator;
thread_local void *buffers[ALLOCATORS][2];
thread_local uint64_t *stamps; /* on the device */

struct Pinned {
    uint64_t stamps[MAX_CALLS + 1];
    size_t wrong;
};
thread_local Pinned *pinned;

struct Contender {
    bool is_nccl;
    Call call;
    cudaGraphExec_t graph;
    char algorithm[64];
    std::vector<double> microseconds;
};

/* Returns when the GPU is idle. */
void settle()
{
    must(cudaGetLastError());
    must(cudaStreamSynchronize(stream));
    if (team && tutti_team_status(team) != TUTTI_OK)
        need(false, tutti_team_error(team));
    meet();
}

void join(bool is_nccl)
{
    if (is_nccl && !communicator) {
        if (rank == 0)
            must(ncclGetUniqueId(&nccl_id));
        meet();
        must(ncclCommInitRank(&communicator, ranks, nccl_id, rank));
    } else if (!is_nccl && !team) {
        std::string own = "GPU_ID=" + std::to_string(rank) + "\n" + settings;
        must(tutti_init(TUTTI_OPTIONS(.rank = rank, .size = ranks, .allgather = allgather,
                                      .settings = own.c_str()),
                        &team));
    }
    settle();
}

void allocate(Allocator allocator, void **buffer)
{
    if (allocator == CUDA_MALLOC) {
        must(cudaMalloc(buffer, room));
    } else if (allocator == TUTTI_ALLOC) {
        must(tutti_alloc(team, room, TUTTI_MEMORY_CUDA, buffer));
    } else {
        ncclWindow_t window = nullptr;
        must(ncclMemAlloc(buffer, room));
        meet();
        must(ncclCommWindowRegister(communicator, *buffer, room, &window, NCCL_WIN_COLL_SYMMETRIC));
        need(window != nullptr, "NCCL has no symmetric windows here");
    }
    settle();
}

void call_nccl(const Call &call)
{
    ncclDataType_t type = call.bfloat16 ? ncclBfloat16 : ncclFloat32;
    ncclRedOp_t op = call.average ? ncclAvg : ncclSum;
    switch (call.collective) {
    case ALLREDUCE:
        return must(ncclAllReduce(call.src, call.dst, call.count, type, op, communicator, stream));
    case ALLGATHER:
        return must(ncclAllGather(call.src, call.dst, call.count, type, communicator, stream));
    case REDUCE_SCATTER:
        return must(
            ncclReduceScatter(call.src, call.dst, call.count, type, op, communicator, stream));
    case ALLTOALL:
        return must(ncclAlltoAll(call.src, call.dst, call.count, type, communicator, stream));
    }
}

void call_tutti(const Call &call)
{
    tutti_type_t type = call.bfloat16 ? TUTTI_BFLOAT16 : TUTTI_FLOAT32;
    tutti_op_t op = call.average ? TUTTI_AVG : TUTTI_SUM;
    const tutti_call_t how = *TUTTI_CALL(.flags = TUTTI_ENQUEUE | call.order, .stream = stream);
    switch (call.collective) {
    case ALLREDUCE:
        return must(tutti_allreduce(team, call.src, call.dst, call.count, type, op, &how));
    case ALLGATHER:
        return must(tutti_allgather(team, call.src, call.dst, call.count, type, &how));
    case REDUCE_SCATTER:
        return must(tutti_reduce_scatter(team, call.src, call.dst, call.count, type, op, &how));
    case ALLTOALL:
        return must(tutti_alltoall(team, call.src, call.dst, call.count, type, &how));
    }
}

void enqueue(const Contender &contender, int calls)
{
    for (int i = 0; i < calls; i++) {
        stamp<<<1, 1, 0, stream>>>(&stamps[i]);
        (contender.is_nccl ? call_nccl : call_tutti)(contender.call);
    }
}

/* Graphs are never destroyed, since NCCL would free their memory in the middle of a later call. */
void capture(Contender &contender, int calls)
{
    cudaGraph_t graph;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    enqueue(contender, calls);
    stamp<<<1, 1, 0, stream>>>(&stamps[calls]);
    must(cudaStreamEndCapture(stream, &graph));
    meet();
    must(cudaGraphInstantiateWithFlags(&contender.graph, graph, 0));
    must(cudaGraphUpload(contender.graph, stream));
    settle();
}

Contender prepare(const std::string &words, Collective collective, size_t bytes)
{
    auto has = [&](const char *word) { return words.find(word) != std::string::npos; };
    Contender contender = {.is_nccl = has("nccl"), .algorithm = "NCCL"};
    join(contender.is_nccl);
    Allocator own = contender.is_nccl ? NCCL_WINDOW : TUTTI_ALLOC;
    Allocator allocator = has("registered") ? own : CUDA_MALLOC;
    for (void *&buffer : buffers[allocator])
        if (!buffer)
            allocate(allocator, &buffer);
    size_t elements = bytes / (has("bfloat16") ? sizeof(uint16_t) : sizeof(float));
    contender.call = {.collective = collective,
                      .bfloat16 = has("bfloat16"),
                      .average = has("avg"),
                      .rank = rank,
                      .ranks = ranks,
                      .count = collective == ALLREDUCE ? elements : elements / ranks,
                      .src = buffers[allocator][0],
                      .dst = buffers[allocator][1]};
    if (has("serial") || has("tree"))
        contender.call.order = has("tree") ? TUTTI_REPRODUCIBLE_TREE : TUTTI_REPRODUCIBLE;
    need(contender.call.count > 0 && bytes <= room, "the size is out of range");
    for (int i = 0; i < WARM_UP_CALLS; i++) {
        enqueue(contender, 1);
        settle();
    }
    return contender;
}

/* From the first call on the host to the end of the last on the device. */
double time_eagerly(const Contender &contender, int calls)
{
    auto begin = std::chrono::steady_clock::now();
    enqueue(contender, calls);
    must(cudaStreamSynchronize(stream));
    std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - begin;
    settle();
    return taken.count() / calls;
}

/* By the GPU's clock. The first call is left out, since it waits for the last thread to launch. */
double time_replay(const Contender &contender, int calls)
{
    must(cudaGraphLaunch(contender.graph, stream));
    settle();
    must(cudaMemcpyAsync(pinned->stamps, stamps, (calls + 1) * sizeof(*stamps),
                         cudaMemcpyDeviceToHost, stream));
    settle();
    return (pinned->stamps[calls] - pinned->stamps[1]) / 1e3 / (calls - 1);
}

double take_turn(const Contender &contender, int calls)
{
    static thread_local unsigned seed;
    fill<<<CHECK_BLOCKS, CHECK_THREADS, 0, stream>>>(contender.call, ++seed);
    settle();
    double microseconds = (contender.graph ? time_replay : time_eagerly)(contender, calls);
    check<<<CHECK_BLOCKS, CHECK_THREADS, 0, stream>>>(contender.call, seed, &pinned->wrong);
    settle();
    need(!pinned->wrong, std::string(contender.algorithm) + " gave a wrong result at element " +
                             std::to_string(pinned->wrong - 1));
    return largest(microseconds);
}

void report(const Contender &contender)
{
    printf("time %s", contender.algorithm);
    for (double microseconds : contender.microseconds)
        printf(" %.4f", microseconds);
    printf("\n");
    fflush(stdout);
}

void obey()
{
    std::istringstream words(order);
    std::string way, name;
    size_t bytes = 0;
    int calls = 0, rounds = 0;
    words >> way >> name >> bytes >> calls >> rounds;
    auto found = std::find(COLLECTIVES.begin(), COLLECTIVES.end(), name);
    need(found != COLLECTIVES.end() && calls > 1 && calls <= MAX_CALLS, "that is no order");
    std::vector<Contender> contenders;
    while (words >> name) {
        Contender contender = prepare(name, Collective(found - COLLECTIVES.begin()), bytes);
        if (way == "graph")
            capture(contender, calls);
        if (!contender.is_nccl)
            must(tutti_last_algorithm(team, contender.algorithm, sizeof(contender.algorithm)));
        take_turn(contender, calls);
        contenders.push_back(contender);
    }
    for (int round = 0; round < rounds; round++)
        for (size_t turn = 0; turn < contenders.size(); turn++) {
            Contender &contender = contenders[(round + turn) % contenders.size()];
            contender.microseconds.push_back(take_turn(contender, calls));
        }
    if (rank == 0)
        std::for_each(contenders.begin(), contenders.end(), report);
}

void serve(int own_rank, cudaStream_t own_stream)
{
    rank = own_rank;
    stream = own_stream;
    must(cudaSetDevice(0));
    must(cudaMalloc(&stamps, sizeof(Pinned::stamps)));
    must(cudaMallocHost(&pinned, sizeof(Pinned)));
    pinned->wrong = 0;
    stamp<<<1, 1, 0, stream>>>(stamps); /* loads it */
    for (;;) {
        settle();
        /* The teams and graphs end with the process. */
        if (rank == 0 && !std::getline(std::cin, order))
            _Exit(0);
        meet();
        obey();
    }
}

} // namespace

int main(int argc, char **argv)
{
    need(argc == 4, "usage: timer RANKS LARGEST SETTINGS");
    ranks = atoi(argv[1]);
    room = strtoull(argv[2], nullptr, 10);
    settings = argv[3];
    need(ranks > 1 && ranks <= MAX_RANKS, "it takes 2 to " + std::to_string(MAX_RANKS) + " ranks");
    int version = 0;
    cudaDeviceProp gpu;
    must(ncclGetVersion(&version));
    must(cudaGetDeviceProperties(&gpu, 0));
    printf("ready %s, NCCL %d.%d.%d\n", gpu.name, version / 10000, version / 100 % 100,
           version % 100);
    fflush(stdout);

    /* Made before any of the libraries', so that each has a hardware queue of its own. */
    std::vector<cudaStream_t> streams(ranks);
    for (cudaStream_t &one : streams)
        must(cudaStreamCreateWithFlags(&one, cudaStreamNonBlocking));
    for (int other = 1; other < ranks; other++)
        std::thread(serve, other, streams[other]).detach();
    serve(0, streams[0]);
}
