/* Measures what a team gains from having several collectives in flight. in_flight.sh runs it.
 *
 *   in_flight batch      32 small allreduces posted together, against 32 blocking ones
 *   in_flight overtake   when an 8-byte allreduce ends that is posted behind one of 512 MiB
 *
 * Rank 0 prints one line. A time is that of the slowest rank, and every result is checked. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tutti.h"

enum { BATCH = 32, BATCH_ROUNDS = 21, OVERTAKE_ROUNDS = 5 };
#define LARGE_COUNT (((size_t)512 << 20) / sizeof(double))

static tutti_team_t *world;

static void require(bool holds, const char *otherwise)
{
    if (!holds) {
        fprintf(stderr, "in_flight: %s\n", otherwise);
        exit(1);
    }
}

static void check(tutti_status_t status)
{
    if (status != TUTTI_OK)
        require(false, tutti_last_error());
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void sum(double *values, size_t count, const tutti_call_t *how)
{
    check(tutti_allreduce(world, values, values, count, TUTTI_FLOAT64, TUTTI_SUM, how));
}

static double highest(double value)
{
    check(tutti_allreduce(world, &value, &value, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    return value;
}

static int compare(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

/* It leaves the values sorted. */
static double median(double *values, size_t count)
{
    qsort(values, count, sizeof(double), compare);
    return values[count / 2];
}

/* ---- A batch of small calls ---- */

static double time_batch(bool blocking)
{
    double values[BATCH];
    tutti_request_t *requests[BATCH];
    check(tutti_barrier(world, NULL));
    double start = now();
    for (int i = 0; i < BATCH; i++) {
        values[i] = i;
        sum(&values[i], 1, TUTTI_CALL(.request = blocking ? NULL : &requests[i]));
    }
    for (int i = 0; !blocking && i < BATCH; i++) {
        check(tutti_wait(requests[i]));
        check(tutti_request_free(requests[i]));
    }
    double seconds = now() - start;
    for (int i = 0; i < BATCH; i++)
        require(values[i] == i * tutti_size(world), "a sum is wrong");
    return highest(seconds);
}

static void measure_batches(void)
{
    double blocking[BATCH_ROUNDS];
    double in_flight[BATCH_ROUNDS];
    double ratios[BATCH_ROUNDS];
    time_batch(false); /* makes the connections */
    for (int round = 0; round < BATCH_ROUNDS; round++) {
        blocking[round] = time_batch(true);
        in_flight[round] = time_batch(false);
        ratios[round] = in_flight[round] / blocking[round];
    }
    double ratio = median(ratios, BATCH_ROUNDS);
    if (tutti_rank(world) == 0)
        printf("blocking %.1f ms, non-blocking %.1f ms, ratio %.3f (%.3f to %.3f)\n",
               1e3 * median(blocking, BATCH_ROUNDS), 1e3 * median(in_flight, BATCH_ROUNDS), ratio,
               ratios[0], ratios[BATCH_ROUNDS - 1]);
}

/* ---- A small call behind a large one ---- */

typedef struct {
    double small, large; /* seconds from the posting of the large call to the end of each */
} ends_t;

static void note_time(tutti_status_t status, void *time)
{
    check(status);
    *(double *)time = now();
}

static ends_t race(double *large)
{
    double small = 1;
    ends_t ends = {0};
    tutti_request_t *requests[2];
    for (size_t i = 0; i < LARGE_COUNT; i++)
        large[i] = (double)i;
    check(tutti_barrier(world, NULL));
    double start = now();
    sum(large, LARGE_COUNT,
        TUTTI_CALL(.request = &requests[0], .on_done = note_time, .on_done_arg = &ends.large));
    sum(&small, 1,
        TUTTI_CALL(.request = &requests[1], .on_done = note_time, .on_done_arg = &ends.small));
    for (int i = 1; i >= 0; i--)
        check(tutti_wait(requests[i]));
    while (ends.small == 0 || ends.large == 0)
        tutti_progress(world);
    for (int i = 0; i < 2; i++)
        check(tutti_request_free(requests[i]));

    double size = tutti_size(world);
    require(small == size, "the small sum is wrong");
    for (size_t i = 0; i < LARGE_COUNT; i++)
        require(large[i] == (double)i * size, "the large sum is wrong");
    return (ends_t){ends.small - start, ends.large - start};
}

static void measure_overtaking(void)
{
    double small[OVERTAKE_ROUNDS];
    double large[OVERTAKE_ROUNDS];
    int overtaken = 0;
    double *buffer = malloc(LARGE_COUNT * sizeof(double));
    require(buffer != NULL, "there is no memory for the large buffer");
    race(buffer); /* makes the connections */
    for (int round = 0; round < OVERTAKE_ROUNDS; round++) {
        ends_t ends = race(buffer);
        overtaken += highest(ends.small - ends.large) < 0;
        small[round] = highest(ends.small);
        large[round] = highest(ends.large);
    }
    free(buffer);
    if (tutti_rank(world) == 0)
        printf("8 bytes at %.2f ms, 512 MiB at %.0f ms; 8 bytes first in %d of %d\n",
               1e3 * median(small, OVERTAKE_ROUNDS), 1e3 * median(large, OVERTAKE_ROUNDS),
               overtaken, OVERTAKE_ROUNDS);
}

int main(int argc, char **argv)
{
    bool batch = argc == 2 && strcmp(argv[1], "batch") == 0;
    require(batch || (argc == 2 && strcmp(argv[1], "overtake") == 0), "say batch or overtake");
    check(tutti_init(NULL, &world));
    if (batch)
        measure_batches();
    else
        measure_overtaking();
    check(tutti_team_destroy(world));
    return 0;
}
