#include "tools/tune_link.h"

#include <stdlib.h>

#include "plan/link.h"
#include "tools/perf/trial.h"

enum { MEASUREMENTS = 4, MIN_REPEATS = 3, MAX_REPEATS = 300, BURST_MESSAGES = 33 };

/* A stream grows until it lasts this long, and so hides the start and the round trip. */
#define STREAM_SECONDS 0.02
#define FIRST_STREAM (64 * KIB)
#define LARGEST_STREAM (32 * MIB)

/* The i-th ranks of the two hosts are a pair. */
typedef struct {
    tutti_team_t *world;
    int pairs;
    int pair, peer; /* -1 on a rank that is in none */
    bool sends;
    double seconds; /* for each measurement */
    char *buffer;
} probe_t;

typedef struct {
    int pairs; /* that take part */
    int messages;
    size_t bytes; /* of each */
} load_t;

static void find_pairs(probe_t *probe)
{
    int size = tutti_size(probe->world);
    const tutti_locality_t *own = tutti_inspect_locality(probe->world, tutti_rank(probe->world));
    int hosts[2] = {tutti_inspect_locality(probe->world, 0)->host, -1};
    int widths[2] = {0};
    probe->peer = -1;
    for (int rank = 0; rank < size; rank++) {
        const tutti_locality_t *other = tutti_inspect_locality(probe->world, rank);
        if (hosts[1] < 0 && other->host != hosts[0])
            hosts[1] = other->host;
        for (int side = 0; side < 2; side++) {
            widths[side] += other->host == hosts[side];
            if (other->host == hosts[side] && other->host != own->host &&
                other->host_rank == own->host_rank && probe->peer < 0)
                probe->peer = rank;
        }
    }
    probe->pairs = min_int(widths[0], widths[1]);
    probe->sends = own->host == hosts[0];
    probe->pair = (probe->sends || own->host == hosts[1]) && probe->peer >= 0 ? own->host_rank : -1;
}

static void pass(const probe_t *probe, bool sends, size_t bytes)
{
    must(sends ? tutti_send(probe->world, probe->buffer, bytes, TUTTI_UINT8, probe->peer, 0, NULL)
               : tutti_recv(probe->world, probe->buffer, bytes, TUTTI_UINT8, probe->peer, 0, NULL));
}

/* The median time for the load one way and a byte back, in the slowest pair. */
static double time_repeats(const probe_t *probe, load_t load, int repeats)
{
    double times[MAX_REPEATS] = {0};
    must(tutti_barrier(probe->world, NULL));
    for (int i = 0; probe->pair >= 0 && probe->pair < load.pairs && i < repeats; i++) {
        double start = clock_seconds();
        for (int message = 0; message < load.messages; message++)
            pass(probe, probe->sends, load.bytes);
        pass(probe, !probe->sends, 1);
        times[i] = probe->sends ? clock_seconds() - start : 0;
    }
    sort_doubles(times, (size_t)repeats);
    double median = times[repeats / 2];
    must(tutti_allreduce(probe->world, &median, &median, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    return median;
}

/* The first runs also connect the pairs, and touch their buffers. */
static double time_load(const probe_t *probe, load_t load)
{
    double repeats = probe->seconds / time_repeats(probe, load, MIN_REPEATS);
    return time_repeats(probe, load,
                        (int)min_double(max_double(repeats, MIN_REPEATS), MAX_REPEATS));
}

/* Each figure is a difference of times, which noise must not bring down to zero. */
static tutti_link_t measure(const probe_t *probe)
{
    const double min_share = 0.05;
    tutti_link_t link = {.capacity = 1};
    double trip = time_load(probe, (load_t){1, 1, 1});
    double burst = time_load(probe, (load_t){1, BURST_MESSAGES, 1});
    link.per_message = max_double(burst - trip, min_share * burst) / (BURST_MESSAGES - 1);
    link.latency = max_double(trip / 2 - link.per_message, min_share * trip);

    load_t stream = {1, 1, FIRST_STREAM};
    while (stream.bytes < LARGEST_STREAM && time_repeats(probe, stream, 1) < STREAM_SECONDS + trip)
        stream.bytes *= 2;
    double alone = time_load(probe, stream);
    link.per_byte = max_double(alone - trip, min_share * alone) / (double)stream.bytes;
    if (probe->pairs > 1) {
        stream.pairs = probe->pairs;
        double capacity = probe->pairs * alone / time_load(probe, stream) + 0.5;
        link.capacity = max_int((int)min_double(capacity, probe->pairs), 1);
    }
    return link;
}

void tune_link(tutti_team_t *world, double seconds, unsigned kept, tutti_link_t *link)
{
    if (kept == LINK_ALL_FIGURES)
        return;
    probe_t probe = {world, .seconds = seconds / MEASUREMENTS};
    find_pairs(&probe);
    probe.buffer = must_allocate(probe.pair >= 0 ? LARGEST_STREAM : 0, 1);
    tutti_link_t measured = measure(&probe);
    free(probe.buffer);
    if (!(kept >> LINK_LATENCY & 1))
        link->latency = measured.latency;
    if (!(kept >> LINK_BANDWIDTH & 1))
        link->per_byte = measured.per_byte;
    if (!(kept >> LINK_PER_MESSAGE & 1))
        link->per_message = measured.per_message;
    if (!(kept >> LINK_CAPACITY & 1))
        link->capacity = measured.capacity;
}
