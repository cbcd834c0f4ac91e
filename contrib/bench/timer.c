/* Times one collective on float32 for compare.py. The same code is built against Tutti and, with
 * -DWITH_MPI, against each peer. -DBARE gives the floor.
 *
 *   timer plain|shared LARGEST ORDERS
 *
 * Rank r sleeps until it can read a line "COLLECTIVE BYTES [WAY]" from the pipe named ORDERS and r,
 * where BYTES is the size of the larger buffer. Rank 0 answers "time" and the microseconds of a
 * call on the slowest rank: the median over some batches of their mean, which a stolen time slice
 * cannot spoil. Before each call the input is written, and after it the output is read and checked;
 * neither is timed. Without arguments each rank times its start and its end.
 *
 *   after-barrier   every call follows a barrier, and rank 0 is the root
 *   back-to-back    no barrier comes between the calls, and the root goes round the ranks
 *   no WAY          only calls with a root follow a barrier, and rank 0 is the root
 *
 * A WAY needs all ranks on one host, and adds two figures to the answer: the distance between the
 * cores before and after the batches, in nanoseconds.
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

typedef enum { BARRIER_IF_ROOTED, AFTER_BARRIER, BACK_TO_BACK, WAYS } way_t;

static const char *const way_names[] = {"", "after-barrier", "back-to-back"};

/* A turn on one host is short, so that the cores seldom move during it. */
#define SECONDS_PER_TURN 0.01
#define SECONDS_PER_SHORT_TURN 0.004
enum { BATCHES = 5 };

static int rank, size;
/* How far a sum may be from the exact one, as a fraction of it. */
static float tolerance;

#include "timer_basics.h"
#include "timer_distance.h"

#ifdef WITH_MPI
#include <mpi.h>

static void start(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
}

static void call(int collective, float *src, float *dst, size_t elements, int root)
{
    int count = (int)elements;
    switch (collective) {
    case ALLREDUCE:
        MPI_Allreduce(src, dst, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case BROADCAST:
        MPI_Bcast(dst, count, MPI_FLOAT, root, MPI_COMM_WORLD);
        break;
    case REDUCE:
        MPI_Reduce(src, dst, count, MPI_FLOAT, MPI_SUM, root, MPI_COMM_WORLD);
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
        MPI_Gather(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, root, MPI_COMM_WORLD);
        break;
    case SCATTER:
        MPI_Scatter(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, root, MPI_COMM_WORLD);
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
    tolerance = getenv("TUTTI_COMPRESSION") ? 0.13F : 0; /* twice 2^-4, for MXFP8 */
    rank = tutti_rank(world);
    size = tutti_size(world);
}

static void call(int collective, float *src, float *dst, size_t count, int root)
{
    switch (collective) {
    case ALLREDUCE:
        must(tutti_allreduce(world, src, dst, count, TUTTI_FLOAT32, TUTTI_SUM, NULL));
        break;
    case BROADCAST:
        must(tutti_broadcast(world, dst, count, TUTTI_FLOAT32, root, NULL));
        break;
    case REDUCE:
        must(tutti_reduce(world, src, dst, count, TUTTI_FLOAT32, TUTTI_SUM, root, NULL));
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
        must(tutti_gather(world, src, dst, count, TUTTI_FLOAT32, root, NULL));
        break;
    case SCATTER:
        must(tutti_scatter(world, src, dst, count, TUTTI_FLOAT32, root, NULL));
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

typedef struct {
    int collective;
    way_t way;
    float *src, *dst;
    size_t count, src_count, dst_count;
    unsigned calls_made;
} trial_t;

static int has_root(int collective)
{
    return collective == BROADCAST || collective == REDUCE || collective == GATHER ||
           collective == SCATTER;
}

/* Every rank writes the same value, which changes from call to call. */
static double time_call(trial_t *trial, int root)
{
    int collective = trial->collective;
    int has_input = rank == root || (collective != BROADCAST && collective != SCATTER);
    int has_output = rank == root || (collective != REDUCE && collective != GATHER);
    size_t src_count = has_input ? trial->src_count : 0;
    size_t dst_count = has_output ? trial->dst_count : 0;
    float value = (float)(++trial->calls_made % 1000);
    float *input = collective == BROADCAST ? trial->dst : trial->src;
    for (size_t i = 0; i < src_count; i++)
        input[i] = value;
    if (trial->way == AFTER_BARRIER || (trial->way == BARRIER_IF_ROOTED && has_root(collective)))
        call(BARRIER, NULL, NULL, 0, 0);
    double begin = now();
    call(collective, trial->src, trial->dst, trial->count, root);
    double seconds = now() - begin;
    float expected = collective == ALLREDUCE || collective == REDUCE || collective == REDUCE_SCATTER
                         ? value * (float)size
                         : value;
    float least = expected * (1 - tolerance);
    float most = expected * (1 + tolerance);
    int right = 1;
    for (size_t i = 0; i < dst_count; i++)
        right &= (trial->dst[i] >= least) & (trial->dst[i] <= most);
    need(right, "wrong result");
    return seconds;
}

static int count_roots(const trial_t *trial)
{
    return trial->way == BACK_TO_BACK && has_root(trial->collective) ? size : 1;
}

/* Returns this rank's mean time of a call. A lap is one call for each root. */
static double time_laps(trial_t *trial, int laps)
{
    int roots = count_roots(trial);
    double total = 0;
    for (int lap = 0; lap < laps; lap++)
        for (int root = 0; root < roots; root++)
            total += time_call(trial, root);
    return total / (laps * roots);
}

static void set_counts(trial_t *trial, size_t bytes)
{
    int collective = trial->collective;
    int src_blocks =
        collective == REDUCE_SCATTER || collective == ALLTOALL || collective == SCATTER ? size : 1;
    int dst_blocks =
        collective == ALLGATHER || collective == ALLTOALL || collective == GATHER ? size : 1;
    size_t count =
        bytes / sizeof(float) / (size_t)(src_blocks > dst_blocks ? src_blocks : dst_blocks);
    trial->count = collective == BARRIER ? 0 : count + (count == 0);
    trial->src_count = trial->count * (size_t)src_blocks;
    trial->dst_count = trial->count * (size_t)dst_blocks;
}

/* Returns the seconds of a lap on the slowest rank, with all that goes on between the calls. */
static double warm_up(trial_t *trial, size_t bytes)
{
    int calls = bytes < 1 << 18 ? 20 : bytes < 1 << 23 ? 3 : 1;
    int laps = 1 + (calls - 1) / count_roots(trial);
    if (trial->way == BARRIER_IF_ROOTED || calls > 1)
        time_call(trial, 0);
    double begin = now();
    time_laps(trial, laps);
    return largest((now() - begin) / laps);
}

static double time_batches(trial_t *trial, int batches, int laps)
{
    double means[BATCHES];
    for (int batch = 0; batch < batches; batch++)
        means[batch] = largest(time_laps(trial, laps));
    return median(means, batches);
}

static void take_turn(trial_t *trial, size_t bytes)
{
    int laps = 1 + (int)(SECONDS_PER_TURN / BATCHES / warm_up(trial, bytes));
    double seconds = time_batches(trial, BATCHES, laps);
    if (rank == 0)
        printf("time %.4f\n", seconds * 1e6);
}

/* Long laps get fewer batches, since an interrupt is a small part of one. */
static int count_batches(double lap_seconds)
{
    if (lap_seconds <= SECONDS_PER_SHORT_TURN)
        return BATCHES;
    return lap_seconds <= 3 * SECONDS_PER_SHORT_TURN ? 3 : 1;
}

static void take_short_turn(trial_t *trial, size_t bytes)
{
    double before = measure_distance();
    double lap_seconds = warm_up(trial, bytes);
    int laps = 1 + (int)(SECONDS_PER_SHORT_TURN / BATCHES / lap_seconds);
    double seconds = time_batches(trial, count_batches(lap_seconds), laps);
    double after = measure_distance();
    if (rank == 0)
        printf("time %.4f %.1f %.1f\n", seconds * 1e6, before * 1e9, after * 1e9);
}

static int find_name(const char *const *known, int count, const char *name)
{
    int index = 0;
    while (index < count && strcmp(known[index], name) != 0)
        index++;
    need(index < count, "unknown collective or way");
    return index;
}

static void start_probing(const char *pipes)
{
    open_probe(pipes);
    call(BARRIER, NULL, NULL, 0, 0);
}

static void obey(trial_t *trial, char *order, size_t room, const char *pipes)
{
    const char *collective = strtok(order, " \n");
    const char *number = strtok(NULL, " \n");
    const char *way = strtok(NULL, " \n");
    need(collective && number, "an order is a collective, a size and perhaps a way");
    size_t bytes = strtoull(number, NULL, 10);
    need(bytes <= room, "too large a size");
    trial->collective = find_name(names, COLLECTIVES, collective);
    trial->way = (way_t)find_name(way_names, WAYS, way ? way : "");
    set_counts(trial, bytes);
    if (trial->way == BARRIER_IF_ROOTED) {
        take_turn(trial, bytes);
    } else {
        if (!probe)
            start_probing(pipes);
        take_short_turn(trial, bytes);
    }
    fflush(stdout);
}

/* Callgrind counts within it. */
void counted_call(float *src, float *dst);
__attribute__((noinline)) void counted_call(float *src, float *dst)
{
    call(ALLREDUCE, src, dst, 2, 0);
}

static void make_counted_calls(long calls)
{
    enum { WARM_UPS = 100 };
    float src[2] = {1, 1};
    float dst[2];
    for (long i = -WARM_UPS; i < calls; i++) {
        if (i < 0)
            call(ALLREDUCE, src, dst, 2, 0);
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
        call(BARRIER, NULL, NULL, 0, 0);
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
        obey(&trial, line, room, argv[3]);
    fclose(orders);
    finish();
    return 0;
}
