/* The distance between two ranks' cores, as a library for timer_numpy.py. */
#include <stdint.h>

static int rank, size;

#include "timer_basics.h"
#include "timer_distance.h"

void probe_open(const char *prefix, int own_rank, int ranks);
double probe_seconds(void);

void probe_open(const char *prefix, int own_rank, int ranks)
{
    rank = own_rank;
    size = ranks;
    open_probe(prefix);
}

double probe_seconds(void)
{
    return measure_distance();
}
