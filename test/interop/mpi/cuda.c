/* Collectives on CUDA memory, under an MPI that need not know it. Each rank may have its buffers on
 * the device or on the host, whatever the others do. */
#include <cuda_runtime_api.h>

#include "check.h"

/* LARGE is enough for the ranks to vote on where a call runs. */
enum { SMALL = 6, LARGE = 100000, GAP = -7 };
enum { BLOCKING, NON_BLOCKING, STARTED, FORMS };
enum { ALL_ON_DEVICE, FIRST_RANK_ON_HOST, INPUT_ON_HOST, PLACEMENTS };

static int form, placement;
static MPI_Comm comm;

typedef struct {
    int *data, *copy; /* the second is on the host */
    size_t bytes;
    bool is_on_device;
} buffer_t;

/* Element i is `first + step * i`. */
static buffer_t make(int count, bool is_input, int first, int step)
{
    buffer_t buffer = {.bytes = (size_t)count * sizeof(int),
                       .is_on_device = !(placement == FIRST_RANK_ON_HOST && rank == 0) &&
                                       !(placement == INPUT_ON_HOST && is_input)};
    buffer.data = buffer.copy = malloc(buffer.bytes);
    for (int i = 0; i < count; i++)
        buffer.copy[i] = first + step * i;
    if (buffer.is_on_device)
        EXPECT(!cudaMalloc((void **)&buffer.data, buffer.bytes) &&
               !cudaMemcpy(buffer.data, buffer.copy, buffer.bytes, cudaMemcpyDefault) &&
               !cudaDeviceSynchronize());
    return buffer;
}

/* Brings the data to `copy`, and frees the rest. */
static const int *fetch(buffer_t buffer)
{
    if (buffer.is_on_device)
        EXPECT(!cudaMemcpy(buffer.copy, buffer.data, buffer.bytes, cudaMemcpyDefault) &&
               !cudaFree(buffer.data));
    return buffer.copy;
}

static void expect_series(const int *data, int count, int stride, int first, int step)
{
    int wrong = 0;
    for (int i = 0; i < count; i++)
        wrong += data[i * stride] != first + step * i;
    EXPECT(wrong == 0);
}

static void discard(buffer_t in, buffer_t out)
{
    fetch(in);
    free(in.copy);
    free(out.copy);
}

#define CALL(Name, name, ...)                                                    \
    do {                                                                         \
        MPI_Request request;                                                     \
        DESCRIBE(#Name " of %d, form %d, placement %d", count, form, placement); \
        served++;                                                                \
        if (form == BLOCKING) {                                                  \
            MPI_##Name(__VA_ARGS__, comm);                                       \
        } else if (form == NON_BLOCKING) {                                       \
            MPI_I##name(__VA_ARGS__, comm, &request);                            \
            MPI_Wait(&request, MPI_STATUS_IGNORE);                               \
        } else {                                                                 \
            PERSISTENT(Name)(__VA_ARGS__, comm, MPI_INFO_NULL, &request);        \
            MPI_Start(&request);                                                 \
            MPI_Wait(&request, MPI_STATUS_IGNORE);                               \
            MPI_Request_free(&request);                                          \
        }                                                                        \
    } while (0)

static void add(void *in, void *in_out, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count; i++)
        ((int *)in_out)[i] += ((int *)in)[i];
}

static void try_allreduce(int count, MPI_Op op, bool in_place)
{
    buffer_t in = make(count, true, rank, 1);
    buffer_t out = make(count, false, in_place ? rank : GAP, 1);
    CALL(Allreduce, allreduce, in_place ? MPI_IN_PLACE : in.data, out.data, count, MPI_INT, op);
    expect_series(fetch(out), count, 1, sum_of_ranks(0), size);
    discard(in, out);
}

static void try_gather(int count)
{
    buffer_t in = make(count, true, rank * count, 1);
    buffer_t out = make(count * size, false, GAP, 0);
    CALL(Gather, gather, in.data, count, MPI_INT, out.data, count, MPI_INT, 1);
    expect_series(fetch(out), count * size, 1, rank == 1 ? 0 : GAP, rank == 1);
    discard(in, out);
}

/* The blocks arrive in falling order. */
static void try_alltoallv(int count)
{
    int counts[MAX_RANKS];
    int rising[MAX_RANKS];
    int falling[MAX_RANKS];
    for (int r = 0; r < size; r++) {
        counts[r] = count;
        rising[r] = r * count;
        falling[r] = (size - 1 - r) * count;
    }
    buffer_t in = make(count * size, true, rank, 1);
    buffer_t out = make(count * size, false, GAP, 0);
    CALL(Alltoallv, alltoallv, in.data, counts, rising, MPI_INT, out.data, counts, falling,
         MPI_INT);
    const int *result = fetch(out);
    for (int r = 0; r < size; r++)
        expect_series(result + falling[r], count, 1, r + rank * count, 1);
    discard(in, out);
}

/* Every second int, whose neighbours must stay. */
static void try_strided(int count)
{
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    buffer_t in = make(2 * count, true, 2 * count * rank, 1);
    buffer_t out = make(2 * count * size, false, GAP, 0);
    CALL(Allgather, allgather, in.data, count, spaced, out.data, count, spaced);
    expect_series(fetch(out), count * size, 2, 0, 2);
    expect_series(out.copy + 1, count * size, 2, GAP, 0);
    discard(in, out);
    MPI_Type_free(&spaced);
}

int main(void)
{
    MPI_Op own_sum;
    int devices = 1;
    begin(MPI_THREAD_SINGLE);
    MPI_Op_create(add, true, &own_sum);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    SERVED(expect_sum(comm, 0)); /* before it has chosen a GPU */
    EXPECT(!cudaGetDeviceCount(&devices) && !cudaSetDevice(rank % devices));
    for (int variant = 0; variant < FORMS * PLACEMENTS; variant++) {
        form = variant % FORMS;
        placement = variant / FORMS;
        for (int count = SMALL; count <= LARGE; count += LARGE - SMALL) {
            try_allreduce(count, MPI_SUM, false);
            try_allreduce(count, MPI_SUM, true);
            try_allreduce(count, own_sum, false);
            try_gather(count);
            try_alltoallv(count);
        }
        try_strided(SMALL);
    }
    MPI_Comm_free(&comm);
    MPI_Op_free(&own_sum);
    return end();
}
