/* tutti perf --links: round trips and a stream between each pair of hosts. The hosts' first ranks
 * play a tournament, so n hosts take n rounds. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/perf/trial.h"

enum { MAX_TRIPS = 2000, STREAMS = 3, MIN_LOSSES = 3 };
#define TRIP_SECONDS 2.0
#define STREAM_SECONDS 0.05
#define LARGEST_STREAM (32 * MIB)
/* No retransmission comes sooner. */
#define STALL_SECONDS 1e-3
/* A link is slow if it has this much less than the median bandwidth, or this much more latency. */
#define SLOW_BANDWIDTH 3.0
#define SLOW_LATENCY 10.0

typedef struct {
    double median, slow; /* of a round trip */
    double bandwidth;    /* in the slower direction */
    double stalls, retransmits;
} link_result_t;

typedef struct {
    tutti_team_t *team;
    int peer;
    bool leads;
    char *buffer;
} pair_t;

/* The retransmissions of all this host's TCP connections, so other traffic counts too. */
static double count_retransmits(void)
{
    buffer_t table = {0};
    char *names =
        buffer_read_file(&table, "/proc/net/snmp", MIB) == 0 ? strstr(table.data, "\nTcp:") : NULL;
    char *value = names ? strstr(names + 1, "\nTcp:") : NULL;
    const char *wanted = value ? strstr(names, " RetransSegs") : NULL;
    for (; wanted && value && names <= wanted; names++)
        value = *names == ' ' ? strchr(value + 1, ' ') : value;
    double count = wanted && value ? strtod(value, NULL) : 0;
    buffer_free(&table);
    return count;
}

/* `bytes` one way, and a byte back. */
static double time_trip(const pair_t *pair, bool sends, size_t bytes)
{
    double start = clock_seconds();
    for (int leg = 0; leg < 2; leg++, sends = !sends, bytes = 1)
        must(sends ? tutti_send(pair->team, pair->buffer, bytes, TUTTI_UINT8, pair->peer, 0, NULL)
                   : tutti_recv(pair->team, pair->buffer, bytes, TUTTI_UINT8, pair->peer, 0, NULL));
    return clock_seconds() - start;
}

/* Both ranks call it, and get the same. */
static double larger_of_both(const pair_t *pair, double value)
{
    double theirs;
    tutti_request_t *receive;
    must(tutti_recv(pair->team, &theirs, 1, TUTTI_FLOAT64, pair->peer, 1,
                    TUTTI_CALL(.request = &receive)));
    must(tutti_send(pair->team, &value, 1, TUTTI_FLOAT64, pair->peer, 1, NULL));
    must(tutti_wait(receive));
    must(tutti_request_free(receive));
    return max_double(value, theirs);
}

static void measure_trips(const pair_t *pair, link_result_t *result)
{
    double times[MAX_TRIPS];
    size_t count = 0;
    larger_of_both(pair, 0);
    double before = count_retransmits();
    double start = clock_seconds();
    /* The byte that travels says whether another follows. */
    for (*pair->buffer = true; *pair->buffer; count++) {
        *pair->buffer = (char)(count + 1 < MAX_TRIPS && clock_seconds() < start + TRIP_SECONDS);
        times[count] = time_trip(pair, pair->leads, 1);
    }
    result->retransmits = larger_of_both(pair, count_retransmits() - before);
    sort_doubles(times, count);
    result->median = times[count / 2];
    result->slow = times[count * 99 / 100];
    for (size_t i = 0; i < count; i++)
        result->stalls += times[i] > result->median + STALL_SECONDS;
}

static double measure_stream(const pair_t *pair, bool sends)
{
    size_t bytes = 64 * KIB;
    double seconds;
    while ((seconds = larger_of_both(pair, sends * time_trip(pair, sends, bytes))) <
               STREAM_SECONDS &&
           bytes < LARGEST_STREAM)
        bytes *= 2;
    for (int i = 1; i < STREAMS; i++)
        seconds = min_double(seconds, larger_of_both(pair, sends * time_trip(pair, sends, bytes)));
    return (double)bytes / seconds;
}

/* Hosts a < b meet in round (a + b) mod n. The result is entry a * n + b, on a's rank. */
static void play(tutti_team_t *team, const int *leaders, int hosts, link_result_t *results)
{
    pair_t pair = {team, .buffer = must_allocate(LARGEST_STREAM, 1)};
    for (int round = 0; round < hosts; round++) {
        for (int own = 0; own < hosts; own++) {
            int other = (round - own + hosts) % hosts;
            if (leaders[own] != tutti_rank(team) || other == own)
                continue;
            link_result_t result = {0};
            pair.peer = leaders[other];
            pair.leads = own < other;
            measure_trips(&pair, &result);
            result.bandwidth = measure_stream(&pair, pair.leads);
            result.bandwidth = min_double(result.bandwidth, measure_stream(&pair, !pair.leads));
            if (pair.leads)
                results[(size_t)own * (size_t)hosts + (size_t)other] = result;
        }
        must(tutti_barrier(team, NULL));
    }
    free(pair.buffer);
}

/* The median link. Of two middle links it takes the better, so that a fault shows even if half the
 * links have it. */
static link_result_t typical_of(const link_result_t *results, size_t entries)
{
    double *trips = must_allocate(2 * entries, sizeof(double));
    double *rates = trips + entries;
    size_t count = 0;
    for (size_t i = 0; i < entries; i++)
        if (results[i].bandwidth > 0) {
            trips[count] = results[i].median;
            rates[count++] = results[i].bandwidth;
        }
    sort_doubles(trips, count);
    sort_doubles(rates, count);
    /* One bad host of three spoils two links of three. */
    link_result_t typical = {trips[count <= 3 ? 0 : (count - 1) / 2],
                             .bandwidth = rates[count <= 3 ? count - 1 : count / 2]};
    free(trips);
    return typical;
}

static const char *verdict_of(const link_result_t *link, const link_result_t *typical)
{
    if (min_double(link->stalls, link->retransmits) >= MIN_LOSSES)
        return "lossy";
    return link->bandwidth * SLOW_BANDWIDTH < typical->bandwidth ||
                   link->median > SLOW_LATENCY * typical->median
               ? "slow"
               : "ok";
}

static bool report(tutti_team_t *team, const int *leaders, size_t hosts,
                   const link_result_t *results, bool json)
{
    link_result_t typical = typical_of(results, hosts * hosts);
    buffer_t out = {0};
    bool fault = false;
    buffer_print(&out, "%s",
                 json ? "{\"links\": ["
                      : "# rank host                 rank host               trip (us)    p99 (us) "
                        "    GB/s  verdict\n");
    for (size_t i = 1; i < hosts * hosts; i++) {
        const link_result_t *link = &results[i];
        if (link->bandwidth == 0)
            continue;
        int ranks[] = {leaders[i / hosts], leaders[i % hosts]};
        const char *names[] = {tutti_inspect_locality(team, ranks[0])->host_name,
                               tutti_inspect_locality(team, ranks[1])->host_name};
        const char *verdict = verdict_of(link, &typical);
        fault |= strcmp(verdict, "ok") != 0;
        if (!json) {
            buffer_print(&out, "%6d %-18s %6d %-18s %9.1f %11.1f %8.3f  %s\n", ranks[0], names[0],
                         ranks[1], names[1], link->median * 1e6, link->slow * 1e6,
                         link->bandwidth / 1e9, verdict);
            continue;
        }
        buffer_print(&out, "%s\n  {\"ranks\": [%d, %d]", i > 1 ? "," : "", ranks[0], ranks[1]);
        buffer_json(&out, ", \"hosts\": [", names[0]);
        buffer_json(&out, ", ", names[1]);
        buffer_print(&out,
                     "], \"trip_us\": %.2f, \"p99_us\": %.2f, \"gbps\": %.4f, \"retransmits\": "
                     "%.0f, \"verdict\": \"%s\"}",
                     link->median * 1e6, link->slow * 1e6, link->bandwidth / 1e9, link->retransmits,
                     verdict);
    }
    buffer_print(&out, "%s", json ? "\n]}\n" : "");
    print_buffer(&out);
    return fault;
}

int links_bench(tutti_team_t *team, bool json)
{
    int hosts = count_hosts(team);
    if (hosts == 1)
        usage_error("--links needs ranks on two or more hosts");
    int *leaders = must_allocate((size_t)hosts, sizeof(int));
    for (int rank = 0, host = 0; rank < tutti_size(team); rank++)
        if (tutti_inspect_locality(team, rank)->host_rank == 0)
            leaders[host++] = rank;
    size_t entries = (size_t)hosts * (size_t)hosts;
    link_result_t *results = must_allocate(entries, sizeof(*results));
    play(team, leaders, hosts, results);
    must(tutti_reduce(team, results, results, entries * sizeof(*results) / sizeof(double),
                      TUTTI_FLOAT64, TUTTI_SUM, 0, NULL));
    bool fault = tutti_rank(team) == 0 && report(team, leaders, (size_t)hosts, results, json);
    free(results);
    free(leaders);
    return fault ? EXIT_FAULT : EXIT_SUCCESS;
}
