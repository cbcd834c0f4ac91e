/* timer.c for allreduce on a GPU: timer WAY LARGEST ORDERS.
 *
 * It times calls back to back, up to the end of the last on the device. WAY holds any of the words
 * "shared" (buffers from tutti_alloc), "staged" (from cudaMallocAsync), "enqueued", and "kernel"
 * for a small kernel of each rank before each call. With WITH_NCCL the calls are NCCL's, and Tutti
 * only lets the ranks meet; "sockets" then tells NCCL that each rank is a host. */
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifdef WITH_MPI
#include <mpi.h>
#else
#include <tutti.h>
#endif
#ifdef WITH_NCCL
#include <nccl.h>
#include <string>
#endif

namespace
{

constexpr double SECONDS_PER_SIZE = 0.03;

int rank, size;
const char *way;
cudaStream_t stream;
float *src, *dst;

void need(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "timer: rank %d: %s\n", rank, what);
    exit(1);
}

void must(cudaError_t error)
{
    need(error == cudaSuccess, cudaGetErrorString(error));
}

bool has(const char *word)
{
    return strstr(way, word) != nullptr;
}

#ifdef WITH_MPI

void start()
{
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
}

void call(size_t count)
{
    if (has("kernel")) /* MPI knows nothing of streams */
        must(cudaStreamSynchronize(stream));
    MPI_Allreduce(src, dst, static_cast<int>(count), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

double largest(double value)
{
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
}

void allocate_shared(size_t, void **)
{
    need(false, "MPI has no shared buffers");
}

void finish()
{
    MPI_Finalize();
}

#else

tutti_team_t *world;

void must(tutti_status_t status)
{
    if (status != TUTTI_OK)
        need(false, tutti_last_error());
}

void join()
{
    must(tutti_init(nullptr, &world));
    rank = tutti_rank(world);
    size = tutti_size(world);
}

#ifdef WITH_NCCL

ncclComm_t communicator;

void must(ncclResult_t result)
{
    need(result == ncclSuccess, ncclGetErrorString(result));
}

void start()
{
    join();
    setenv("NCCL_SOCKET_IFNAME", "lo", false);
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", false);
    if (has("sockets"))
        setenv("NCCL_HOSTID", std::to_string(rank).c_str(), true);
    ncclUniqueId id;
    if (rank == 0)
        must(ncclGetUniqueId(&id));
    must(tutti_broadcast(world, &id, sizeof(id), TUTTI_UINT8, 0, nullptr));
    must(ncclCommInitRank(&communicator, size, id, rank));
}

void call(size_t count)
{
    must(ncclAllReduce(src, dst, count, ncclFloat32, ncclSum, communicator, stream));
}

#else

void start()
{
    join();
}

void call(size_t count)
{
    static const unsigned flags = has("enqueued") ? TUTTI_ENQUEUE : 0;
    must(tutti_allreduce(world, src, dst, count, TUTTI_FLOAT32, TUTTI_SUM,
                         TUTTI_CALL(.flags = flags, .stream = stream)));
}

#endif

double largest(double value)
{
    must(tutti_allreduce(world, &value, &value, 1, TUTTI_FLOAT64, TUTTI_MAX, nullptr));
    return value;
}

void allocate_shared(size_t bytes, void **buffer)
{
    must(tutti_alloc(world, bytes, TUTTI_MEMORY_CUDA, buffer));
}

void finish()
{
#ifdef WITH_NCCL
    must(ncclCommDestroy(communicator));
#endif
    must(tutti_team_destroy(world));
}

#endif

float *allocate(size_t bytes)
{
    void *buffer = nullptr;
    if (has("shared"))
        allocate_shared(bytes, &buffer);
    else
        must(has("staged") ? cudaMallocAsync(&buffer, bytes, stream) : cudaMalloc(&buffer, bytes));
    return static_cast<float *>(buffer);
}

__global__ void fill(float *values, size_t count, float value)
{
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        values[i] = value;
}

double time_calls(size_t count, int calls, float value)
{
    bool between = has("kernel");
    largest(0);
    auto begin = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; i++) {
        if (between)
            fill<<<1, 1, 0, stream>>>(src, 1, value);
        call(count);
    }
    must(cudaStreamSynchronize(stream));
    return largest(std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count() /
                   calls);
}

double measure(size_t count)
{
    static float value;
    fill<<<256, 256, 0, stream>>>(src, count, ++value);
    must(cudaStreamSynchronize(stream));
    time_calls(count, 1, value);
    double seconds = time_calls(
        count, 2 + static_cast<int>(SECONDS_PER_SIZE / time_calls(count, 1, value)), value);
    float ends[2];
    must(cudaMemcpy(&ends[0], dst, sizeof(float), cudaMemcpyDeviceToHost));
    must(cudaMemcpy(&ends[1], dst + count - 1, sizeof(float), cudaMemcpyDeviceToHost));
    need(ends[0] == value * size && ends[1] == ends[0], "wrong result");
    return seconds;
}

} // namespace

int main(int argc, char **argv)
{
    need(argc == 4, "usage: timer WAY LARGEST ORDERS");
    way = argv[1];
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    start();
    size_t room = strtoull(argv[2], nullptr, 10);
    src = allocate(room);
    dst = allocate(room);

    char line[4096];
    snprintf(line, sizeof(line), "%s%d", argv[3], rank);
    FILE *orders = fopen(line, "r");
    need(orders != nullptr, "cannot open the pipe");
    for (size_t bytes; fscanf(orders, "%*s %zu", &bytes) == 1;) {
        need(bytes <= room, "too large a size");
        double seconds = measure(bytes / sizeof(float));
        if (rank == 0)
            printf("time %.4f\n", seconds * 1e6);
        fflush(stdout);
    }
    finish();
    return 0;
}
