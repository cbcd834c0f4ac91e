/* What timer.c, orders.c, probe.c and timer_distance.h share. The includer defines `rank` first. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void need(int condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "timer: rank %d: %s\n", rank, what);
    exit(1);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times, int count)
{
    qsort(times, (size_t)count, sizeof(double), compare_times);
    return times[count / 2];
}
