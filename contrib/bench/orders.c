/* Times float32 sums in each order on one host, for sums.py. Two jobs can differ by more than the
 * orders do, so the orders take turns within one job.
 *
 *   orders BYTES...
 *
 * For each collective and size, rank 0 prints both, and then the serial order's and the tree's time
 * over the default's: the medians of the rounds' ratios. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <tutti.h>

enum { ALLREDUCE, REDUCE, REDUCE_SCATTER, COLLECTIVES };
enum { DEFAULT, SERIAL, TREE, ORDERS };
enum { ROUNDS = 75 };
#define SECONDS_PER_TURN 0.005

static const char *const names[COLLECTIVES] = {"allreduce", "reduce", "reduce_scatter"};
static const unsigned flags[ORDERS] = {0, TUTTI_REPRODUCIBLE, TUTTI_REPRODUCIBLE_TREE};

static int rank, size;
static tutti_team_t *world;

#include "timer_basics.h"

typedef struct {
    int collective;
    size_t block; /* elements for each rank */
    float *src, *dst;
} point_t;

static void must(tutti_status_t status)
{
    need(status == TUTTI_OK, tutti_last_error());
}

static tutti_status_t call(const point_t *point, int root, const tutti_call_t *how)
{
    size_t count = point->block * (size_t)size;
    if (point->collective == ALLREDUCE)
        return tutti_allreduce(world, point->src, point->dst, count, TUTTI_FLOAT32, TUTTI_SUM, how);
    if (point->collective == REDUCE)
        return tutti_reduce(world, point->src, point->dst, count, TUTTI_FLOAT32, TUTTI_SUM, root,
                            how);
    return tutti_reduce_scatter(world, point->src, point->dst, point->block, TUTTI_FLOAT32,
                                TUTTI_SUM, how);
}

/* The slowest rank's seconds for that many calls, with the root going round. */
static double take_turn(const point_t *point, int order, int calls)
{
    point->dst[0] = 0;
    must(tutti_barrier(world, NULL));
    double seconds = -now();
    for (int i = 0; i < calls; i++)
        must(call(point, i % size, TUTTI_CALL(.flags = flags[order])));
    seconds += now();
    need(rank > 0 || point->dst[0] == (float)size, "wrong result");
    must(tutti_allreduce(world, &seconds, &seconds, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    return seconds;
}

static void measure(const point_t *point, const char *bytes)
{
    double ratios[ORDERS][ROUNDS];
    take_turn(point, DEFAULT, size);
    int calls = 1 + (int)(SECONDS_PER_TURN / take_turn(point, DEFAULT, size) * size);
    for (int round = 0; round < ROUNDS; round++) {
        double seconds[ORDERS];
        for (int turn = 0; turn < ORDERS; turn++)
            seconds[(round + turn) % ORDERS] = take_turn(point, (round + turn) % ORDERS, calls);
        for (int order = SERIAL; order < ORDERS; order++)
            ratios[order][round] = seconds[order] / seconds[DEFAULT];
    }
    if (rank == 0)
        printf("%s %s %.4f %.4f\n", names[point->collective], bytes, median(ratios[SERIAL], ROUNDS),
               median(ratios[TREE], ROUNDS));
}

int main(int argc, char **argv)
{
    must(tutti_init(NULL, &world));
    rank = tutti_rank(world);
    size = tutti_size(world);
    for (int word = 1; word < argc; word++) {
        size_t block = strtoull(argv[word], NULL, 10) / sizeof(float) / (size_t)size;
        block += block == 0;
        size_t count = block * (size_t)size;
        point_t point = {ALLREDUCE, block, malloc(count * sizeof(float)),
                         calloc(count, sizeof(float))};
        need(point.src && point.dst, "no memory");
        for (size_t i = 0; i < count; i++)
            point.src[i] = 1;
        for (; point.collective < COLLECTIVES; point.collective++)
            measure(&point, argv[word]);
        free(point.src);
        free(point.dst);
    }
    return tutti_team_destroy(world);
}
