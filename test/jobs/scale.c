/* A rank's connections and work grow with the logarithm of a large team. */
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "harness.h"
#include "model.h"

TEST(connections_grow_with_the_logarithm_of_the_job, .ranks = {256}, .on = TCP,
     .joins_itself = true, .seconds = 300)
{
    enum { HOST_SIZE = 16, DOUBLINGS = 8 };
    int before = open_descriptors();
    OK(join(text("HOST_ID=%d", me.rank / HOST_SIZE), &me.world));
    for (size_t count = 1; count <= 100000; count *= 100000)
        OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = count}));
    SAYS(last_algorithm(me.world), "hier/");
    /* UCX's own, and both directions of the control and data connections. */
    AT_MOST(open_descriptors() - before, 24 + 6 * DOUBLINGS);
}

typedef struct {
    double cells, bytes; /* for each call */
    long shared_kib;
} effort_t;

static effort_t effort_of(tutti_collective_t collective, size_t count)
{
    enum { CALLS = 10 };
    int *data = calloc(count + 1, sizeof(int));
    OK(join("LOG_LEVEL=debug", &me.world));
    for (int i = 0; i < CALLS; i++)
        OK(collective == TUTTI_BARRIER ? tutti_barrier(me.world, NULL)
           : collective == TUTTI_BROADCAST
               ? tutti_broadcast(me.world, data, count, TUTTI_INT32, 1, NULL)
               : tutti_allreduce(me.world, data, data, count, TUTTI_INT32, TUTTI_SUM, NULL));
    effort_t effort = {.shared_kib = shared_memory_in_use()};
    leave_job();
    free(data);
    effort.cells = logged_number("shm read ") / CALLS;
    effort.bytes = logged_number(" cells and moved ") / CALLS;
    CHECK(ftruncate(STDERR_FILENO, 0) == 0);
    return effort;
}

TEST(the_work_of_a_rank_grows_with_the_logarithm_of_a_large_team, .ranks = {32, 128},
     .joins_itself = true, .seconds = 200)
{
    const size_t count = 64 * KIB;
    double levels = log2(me.size);
    for (tutti_collective_t collective = TUTTI_BARRIER; collective <= TUTTI_ALLREDUCE;
         collective++) {
        effort_t small = effort_of(collective, 2);
        effort_t large = collective == TUTTI_BARRIER ? small : effort_of(collective, count);
        if (small.cells > 4 * levels || large.cells > 16 * levels ||
            large.bytes > 8.0 * sizeof(int) * (double)count || large.shared_kib > 24 * 1024)
            FAIL("%.0f and %.0f cells, %.0f bytes and %ld KiB for collective %d", small.cells,
                 large.cells, large.bytes, large.shared_kib, collective);
        CHECK(small.cells > 0 || (collective == TUTTI_BROADCAST && me.rank == 1));
    }
}

static const char *needs_two_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_ISSET(0, &cores) &&
                   CPU_ISSET(1, &cores)
               ? NULL
               : "it needs cores 0 and 1";
}

TEST(a_large_team_combines_along_its_caches, .ranks = {18}, .joins_itself = true,
     .skip = needs_two_cores)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(me.rank % 3 == 0, &one);
    CHECK(sched_setaffinity(0, sizeof(one), &one) == 0);
    setenv("HWLOC_SYNTHETIC", "l3:2 pu:1", true);
    OK(join("LOG_LEVEL=debug", &me.world));
    model_sum(me.world);
    SAYS(last_algorithm(me.world), "hier/");
    SAYS(own_stderr(), "hier cuts 18 ranks into 2 caches");
}
