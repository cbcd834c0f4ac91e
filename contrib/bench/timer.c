/* Times one collective on float32 for compare.py. The same code is built against Tutti and, with
 * -DWITH_MPI, against each peer. -DBARE gives the floor.
 *
 *   timer plain|shared LARGEST ORDERS
 *
 * Rank r sleeps until it can read a line "COLLECTIVE BYTES" from the pipe named ORDERS and r, where
 * BYTES is the size of the larger buffer. Rank 0 answers with the microseconds of a call on the
 * slowest rank: the median over some batches of their mean, which a stolen time slice cannot spoil.
 * Before each call the input is written, and after it the output is read and checked; neither is
 * timed. Without arguments each rank times its start and its end.
 *
 *   timer count CALLS
 *
 * This is for counts.py: so many allreduces of 8 bytes. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    ALLREDUCE,
    BROADCAST,
    REDUCE,
    ALLGATHER,
    REDUCE_SCATTER,
    ALLTOALL,
    GATHER,
    SCATTER,
    BARRIER,
    COLLECTIVES
};

static const char *const names[] = {"allreduce", "broadcast",      "reduce",
                                    "allgather", "reduce_scatter", "alltoall",
                                    "gather",    "scatter",        "barrier"};

#define SECONDS_PER_SIZE 0.01
enum { BATCHES = 5 };

static int rank, size;

static void need(int condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "timer: rank %d: %s\n", rank, what);
    exit(1);
}

#ifdef WITH_MPI
#include <mpi.h>

static void start(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
}

static void call(int collective, float *src, float *dst, size_t elements)
{
    int count = (int)elements;
    switch (collective) {
    case ALLREDUCE:
        MPI_Allreduce(src, dst, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case BROADCAST:
        MPI_Bcast(dst, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
        break;
    case REDUCE:
        MPI_Reduce(src, dst, count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD);
        break;
    case ALLGATHER:
        MPI_Allgather(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(src, dst, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case ALLTOALL:
        MPI_Alltoall(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    case GATHER:
        MPI_Gather(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
        break;
    case SCATTER:
        MPI_Scatter(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
        break;
    default:
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

static double largest(double value)
{
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
}

static void *allocate_shared(size_t bytes)
{
    (void)bytes;
    return NULL;
}

static void finish(void)
{
    MPI_Finalize();
}
#elif defined(BARE)
#include "timer_bare.h"
#else
#include <tutti.h>

static tutti_team_t *world;

static void must(tutti_status_t status)
{
    if (status != TUTTI_OK)
        need(0, tutti_last_error());
}

static void start(void)
{
    must(tutti_init(NULL, &world));
    rank = tutti_rank(world);
    size = tutti_size(world);
}

static void call(int collective, float *src, float *dst, size_t count)
{
    switch (collective) {
    case ALLREDUCE:
        must(tutti_allreduce(world, src, dst, count, TUTTI_FLOAT32, TUTTI_SUM, NULL));
        break;
    case BROADCAST:
        must(tutti_broadcast(world, dst, count, TUTTI_FLOAT32, 0, NULL));
        break;
    case REDUCE:
        must(tutti_reduce(world, src, dst, count, TUTTI_FLOAT32, TUTTI_SUM, 0, NULL));
        break;
    case ALLGATHER:
        must(tutti_allgather(world, src, dst, count, TUTTI_FLOAT32, NULL));
        break;
    case REDUCE_SCATTER:
        must(tutti_reduce_scatter(world, src, dst, count, TUTTI_FLOAT32, TUTTI_SUM, NULL));
        break;
    case ALLTOALL:
        must(tutti_alltoall(world, src, dst, count, TUTTI_FLOAT32, NULL));
        break;
    case GATHER:
        must(tutti_gather(world, src, dst, count, TUTTI_FLOAT32, 0, NULL));
        break;
    case SCATTER:
        must(tutti_scatter(world, src, dst, count, TUTTI_FLOAT32, 0, NULL));
        break;
    default:
        must(tutti_barrier(world, NULL));
    }
}

static double largest(double value)
{
    must(tutti_allreduce(world, &value, &value, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    return value;
}

static void *allocate_shared(size_t bytes)
{
    void *buffer;
    must(tutti_alloc(world, bytes, TUTTI_MEMORY_HOST, &buffer));
    return buffer;
}

static void finish(void)
{
    must(tutti_team_destroy(world));
}
#endif

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

typedef struct {
    int collective;
    float *src, *dst;
    size_t count, src_count, dst_count;
} trial_t;

/* Every rank writes the same value, which changes from call to call. */
static double time_call(const trial_t *trial, float value)
{
    int collective = trial->collective;
    float *input = collective == BROADCAST ? trial->dst : trial->src;
    for (size_t i = 0; i < trial->src_count; i++)
        input[i] = value;
    /* Where a rank may finish without hearing from the others, it must not run ahead. */
    if (collective == BROADCAST || collective == REDUCE || collective == GATHER ||
        collective == SCATTER)
        call(BARRIER, NULL, NULL, 0);
    double begin = now();
    call(collective, trial->src, trial->dst, trial->count);
    double seconds = now() - begin;
    float expected = collective == ALLREDUCE || collective == REDUCE || collective == REDUCE_SCATTER
                         ? value * (float)size
                         : value;
    int wrong = 0;
    for (size_t i = 0; i < trial->dst_count; i++)
        wrong |= trial->dst[i] != expected;
    need(!wrong, "wrong result");
    return seconds;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double measure(trial_t *trial, size_t bytes)
{
    int collective = trial->collective;
    int src_blocks =
        collective == REDUCE_SCATTER || collective == ALLTOALL || collective == SCATTER ? size : 1;
    int dst_blocks =
        collective == ALLGATHER || collective == ALLTOALL || collective == GATHER ? size : 1;
    size_t count =
        bytes / sizeof(float) / (size_t)(src_blocks > dst_blocks ? src_blocks : dst_blocks);
    trial->count = collective == BARRIER ? 0 : count + (count == 0);
    trial->src_count = rank > 0 && (collective == BROADCAST || collective == SCATTER)
                           ? 0
                           : trial->count * (size_t)src_blocks;
    trial->dst_count = rank > 0 && (collective == REDUCE || collective == GATHER)
                           ? 0
                           : trial->count * (size_t)dst_blocks;

    time_call(trial, 1);
    int warm_ups = bytes < 1 << 18 ? 20 : bytes < 1 << 23 ? 3 : 1;
    double begin = now();
    for (int i = 0; i < warm_ups; i++)
        time_call(trial, (float)i);
    int calls = 1 + (int)(SECONDS_PER_SIZE / BATCHES / largest((now() - begin) / warm_ups));
    double means[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        double total = 0;
        for (int i = 0; i < calls; i++)
            total += time_call(trial, (float)((i + batch) % 1000));
        means[batch] = largest(total / calls);
    }
    qsort(means, BATCHES, sizeof(double), compare_times);
    return means[BATCHES / 2];
}

static void obey(trial_t *trial, char *order, size_t room)
{
    char *number = strchr(order, ' ');
    need(number != NULL, "an order is a collective and a size");
    *number++ = '\0';
    size_t bytes = strtoull(number, NULL, 10);
    for (trial->collective = 0;
         trial->collective < COLLECTIVES && strcmp(names[trial->collective], order) != 0;)
        trial->collective++;
    need(trial->collective < COLLECTIVES && bytes <= room,
         "unknown collective, or too large a size");
    double seconds = measure(trial, bytes);
    if (rank == 0)
        printf("time %.4f\n", seconds * 1e6);
    fflush(stdout);
}

/* Callgrind counts within it. */
void counted_call(float *src, float *dst);
__attribute__((noinline)) void counted_call(float *src, float *dst)
{
    call(ALLREDUCE, src, dst, 2);
}

static void make_counted_calls(long calls)
{
    enum { WARM_UPS = 100 };
    float src[2] = {1, 1};
    float dst[2];
    for (long i = -WARM_UPS; i < calls; i++) {
        if (i < 0)
            call(ALLREDUCE, src, dst, 2);
        else
            counted_call(src, dst);
        need(dst[1] == (float)size, "wrong result");
    }
}

int main(int argc, char **argv)
{
    need(argc <= 4 && argc != 2, "usage: timer [plain|shared LARGEST ORDERS | count CALLS]");
    double begin = now();
    start();
    if (argc == 3) {
        make_counted_calls(strtol(argv[2], NULL, 10));
        finish();
        return 0;
    }
    if (argc == 1) {
        call(BARRIER, NULL, NULL, 0);
        finish();
        return printf("time %.1f\n", (now() - begin) * 1e6) < 0;
    }
    size_t room = (strtoull(argv[2], NULL, 10) + (size_t)size * sizeof(float)) / 4096 * 4096 + 4096;
    int shared = strcmp(argv[1], "shared") == 0;
    static trial_t trial;
    trial.src = shared ? allocate_shared(room) : aligned_alloc(4096, room);
    trial.dst = shared ? allocate_shared(room) : aligned_alloc(4096, room);
    need(trial.src && trial.dst, "no memory");

    char line[4096];
    snprintf(line, sizeof(line), "%s%d", argv[3], rank);
    FILE *orders = fopen(line, "r");
    need(orders != NULL, "cannot open the pipe");
    while (fgets(line, sizeof(line), orders))
        obey(&trial, line, room);
    fclose(orders);
    finish();
    return 0;
}
