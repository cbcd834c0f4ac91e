/* For the timers: the distance between the cores of ranks 0 and 1, which is the time that a cache
 * line takes from one to the other. It uses a mapping of its own and no call of the library under
 * test.
 *
 * The two ranks pass a counter to and fro, in several lines since the time depends on the address.
 * Ranks that may run on several cores take one each for that moment, and all other ranks sleep. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PROBE_LINES = 15, PROBE_ROUND_TRIPS = 16 };

typedef struct {
    struct {
        _Alignas(256) _Atomic uint64_t hops;
    } lines[PROBE_LINES];
    _Atomic int cores[2];
    pthread_barrier_t everyone;
} probe_t;

static probe_t *probe;

/* The ranks must meet between this and the first measurement. */
static void open_probe(const char *prefix)
{
    char path[4096];
    snprintf(path, sizeof(path), "%sprobe", prefix);
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    need(fd >= 0 && ftruncate(fd, sizeof(probe_t)) == 0, "cannot make the probe's file");
    probe = mmap(NULL, sizeof(probe_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    need(probe != MAP_FAILED, "cannot map the probe's file");
    close(fd);
    if (rank > 0)
        return;
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&probe->everyone, &shared, (unsigned)size);
    pthread_barrierattr_destroy(&shared);
}

/* Two ranks do without, since a virtual core that sleeps may wake up somewhere else. */
static void wait_for_everyone(void)
{
    if (size > 2)
        pthread_barrier_wait(&probe->everyone);
}

/* Rank 0 takes the first of its cores and rank 1 the second, if it has one. */
static int take_one_core(const cpu_set_t *allowed)
{
    int core = -1;
    for (int left = CPU_COUNT(allowed) > 1 ? rank + 1 : 1; left > 0;) {
        core++;
        left -= CPU_ISSET(core, allowed) != 0;
    }
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    need(sched_setaffinity(0, sizeof(one), &one) == 0, "cannot move to a core");
    return core;
}

/* Rank 0 makes the counter odd, and rank 1 makes it even. */
static void make_round_trips(_Atomic uint64_t *hops, uint64_t first, int count)
{
    for (uint64_t even = 2 * first; even < 2 * (first + (uint64_t)count); even += 2) {
        if (rank == 0)
            atomic_store_explicit(hops, even + 1, memory_order_release);
        while (atomic_load_explicit(hops, memory_order_acquire) < even + 2 - (uint64_t)rank)
            continue;
        if (rank == 1)
            atomic_store_explicit(hops, even + 2, memory_order_release);
    }
}

static double time_hop(void)
{
    static uint64_t trips;
    double seconds[PROBE_LINES];
    for (int line = 0; line < PROBE_LINES; line++) {
        make_round_trips(&probe->lines[line].hops, trips, 1);
        double begin = now();
        make_round_trips(&probe->lines[line].hops, trips + 1, PROBE_ROUND_TRIPS);
        seconds[line] = (now() - begin) / (2 * PROBE_ROUND_TRIPS);
    }
    trips += 1 + PROBE_ROUND_TRIPS;
    return median(seconds, PROBE_LINES);
}

/* Every rank calls it. Rank 0 gets the seconds, or 0 if ranks 0 and 1 have only one core. */
static double measure_distance(void)
{
    wait_for_everyone();
    double seconds = 0;
    if (rank < 2) {
        cpu_set_t allowed;
        need(sched_getaffinity(0, sizeof(allowed), &allowed) == 0, "cannot read the affinity");
        probe->cores[rank] = 1 + take_one_core(&allowed);
        while (!probe->cores[!rank])
            sched_yield();
        if (probe->cores[0] != probe->cores[1])
            seconds = time_hop();
        need(sched_setaffinity(0, sizeof(allowed), &allowed) == 0, "cannot restore the affinity");
    }
    wait_for_everyone();
    return seconds;
}
