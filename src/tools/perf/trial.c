#include "tools/perf/trial.h"

#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"
#include "tools/gpu.h"
#include "tools/perf/accuracy.h"
#include "tools/perf/numerics.h"
#include "utils/types.h"

/* Inputs repeat with this period, a prime, so that data in the wrong place shows. Their values are
 * so small that any order of reducing gives the same result. */
enum { PERIOD = 251, LARGEST_ELEMENT = 16, MAX_ITERATIONS = 20000 };

/* This many enqueued calls hide the wait for the last one, and still fit on a stream. */
enum { MAX_ENQUEUED = 100 };

typedef struct {
    char bytes[PERIOD * LARGEST_ELEMENT];
} pattern_t;

typedef struct {
    const trial_t *trial;
    tutti_team_t *team; /* of the timed calls; the trial's own serves all others */
    const tutti_executor_ops_t *executor;
    int rank, size;
    size_t element, count;
    size_t src_count, dst_count;
    size_t *counts;
    char *blocks[2]; /* the allocations */
    char *src, *dst;
    char *host_copy; /* only for CUDA buffers */
} run_t;

static void encode(tutti_type_t type, int value, char *to)
{
    static const uint16_t small_floats[][3] = {
        {0, 0x38, 0x40}, {0, 0x3c, 0x40}, {0, 0x3c00, 0x4000}, {0, 0x3f80, 0x4000}};
    size_t size = type_infos[type].size;
    memset(to, 0, size);
    if (type == TUTTI_FLOAT32 || type == TUTTI_COMPLEX64)
        memcpy(to, &(float){(float)value}, sizeof(float));
    else if (type == TUTTI_FLOAT64 || type == TUTTI_COMPLEX128)
        memcpy(to, &(double){value}, sizeof(double));
    else if (type >= TUTTI_FLOAT8_E4M3 && type <= TUTTI_BFLOAT16)
        memcpy(to, &small_floats[type - TUTTI_FLOAT8_E4M3][value], size);
    else
        *to = (char)(type == TUTTI_BOOL ? value & 1 : value);
}

static void make_pattern(const run_t *run, int rank, pattern_t *pattern)
{
    const trial_t *trial = run->trial;
    for (size_t i = 0; i < PERIOD; i++) {
        uint64_t random = hash_mix((uint64_t)rank, i);
        /* In a large team most values are neutral, which keeps 16-bit sums exact. */
        bool neutral = collective_traits[trial->collective].reduces &&
                       (int)(random >> 32 & 0xffff) % run->size >= 32;
        encode(trial->type, neutral ? trial->op == TUTTI_PROD : (int)(random % 3),
               pattern->bytes + i * run->element);
    }
}

/* The reduction of the patterns of the first `count` ranks. */
static void reduce_patterns(const run_t *run, int count, pattern_t *result)
{
    pattern_t *patterns = must_allocate((size_t)count, sizeof(*patterns));
    const void **sources = must_allocate((size_t)count, sizeof(void *));
    tutti_scale_t *scales = must_allocate((size_t)count, sizeof(*scales));
    for (int rank = 0; rank < count; rank++) {
        make_pattern(run, rank, &patterns[rank]);
        sources[rank] = patterns[rank].bytes;
        scales[rank] = trial_scale(run->trial->type);
    }
    void *output = result->bytes;
    tutti_inspect_executor(TUTTI_MEMORY_HOST)
        ->reduce(&(tutti_local_reduce_t){run->trial->type, run->trial->op, .divisor = count,
                                         .source_count = count, .output_count = 1,
                                         .sources = sources, .outputs = &output, .scales = scales,
                                         .count = PERIOD},
                 NULL);
    free(patterns);
    free(sources);
    free(scales);
}

/* ---- Buffers ---- */

void trial_synchronise(const tutti_executor_ops_t *executor, const char *problem)
{
    if (problem || (problem = gpu_wait(executor)))
        fatal("%s", problem);
}

static char *allocate(const run_t *run, size_t count)
{
    void *buffer = NULL;
    size_t bytes = max_size(count * run->element, 1);
    if (run->trial->shared)
        must(tutti_alloc(run->trial->team, bytes, run->trial->memory, &buffer));
    else if (run->trial->memory == TUTTI_MEMORY_CUDA)
        trial_synchronise(run->executor,
                          tutti_inspect_memory(TUTTI_MEMORY_CUDA)->allocate_plain(bytes, &buffer));
    else if (posix_memalign(&buffer, 4096, bytes) != 0)
        fatal("cannot allocate %zu bytes", bytes);
    return buffer;
}

static bool per_rank(shape_t shape)
{
    return shape == SHAPE_BLOCKS || shape == SHAPE_VARYING;
}

static void set_up(run_t *run, size_t bytes)
{
    const trial_t *trial = run->trial;
    const collective_traits_t *traits = &collective_traits[trial->collective];
    size_t size = (size_t)run->size;
    run->count =
        trial->collective == TUTTI_BARRIER
            ? 0
            : bytes / run->element / (per_rank(traits->src) || per_rank(traits->dst) ? size : 1);
    run->src_count = run->count * (per_rank(traits->src) ? size : 1);
    run->dst_count = run->count * (per_rank(traits->dst) ? size : 1);
    run->counts = must_allocate(size, sizeof(size_t));
    for (size_t rank = 0; rank < size; rank++)
        run->counts[rank] = run->count;
    size_t larger = max_size(run->src_count, run->dst_count);
    bool single = trial->in_place || trial->collective == TUTTI_BROADCAST;
    size_t own = (size_t)run->rank * run->count * run->element;
    run->blocks[0] = allocate(run, single ? larger : run->src_count);
    run->blocks[1] = single ? NULL : allocate(run, run->dst_count);
    run->src = run->blocks[0] + (single && run->src_count < larger ? own : 0);
    run->dst = single ? run->blocks[0] + (run->dst_count < larger ? own : 0) : run->blocks[1];
    run->host_copy =
        trial->memory == TUTTI_MEMORY_CUDA ? must_allocate(larger, run->element) : NULL;
}

static void tear_down(run_t *run)
{
    for (int i = 0; i < 2; i++)
        if (run->trial->shared)
            must(tutti_free(run->blocks[i]));
        else if (run->trial->memory == TUTTI_MEMORY_CUDA)
            tutti_inspect_memory(TUTTI_MEMORY_CUDA)->release_plain(run->blocks[i]);
        else
            free(run->blocks[i]);
    free(run->counts);
    free(run->host_copy);
}

static void repeat(char *to, size_t bytes, const char *unit, size_t unit_bytes)
{
    for (size_t done = 0; done < bytes; done += unit_bytes)
        memcpy(to + done, unit, min_size(unit_bytes, bytes - done));
}

static void write_periods(const run_t *run, char *buffer, size_t count, const char *elements,
                          size_t period)
{
    repeat(run->host_copy ? run->host_copy : buffer, count * run->element, elements,
           period * run->element);
    if (run->host_copy)
        trial_synchronise(run->executor,
                          run->executor->copy(buffer, run->host_copy, count * run->element, NULL));
}

static void write_buffer(const run_t *run, char *buffer, size_t count, const pattern_t *pattern)
{
    write_periods(run, buffer, count, pattern->bytes, PERIOD);
}

/* In host memory; NULL on a rank that gets none. */
static const char *read_output(const run_t *run)
{
    const trial_t *trial = run->trial;
    if (!collective_uses(collective_traits[trial->collective].dst_users, run->rank, trial->root))
        return NULL;
    if (run->host_copy)
        trial_synchronise(run->executor, run->executor->copy(run->host_copy, run->dst,
                                                             run->dst_count * run->element, NULL));
    return run->host_copy ? run->host_copy : run->dst;
}

/* The index in the inputs of the first element that this rank gets. */
static size_t first_output(const run_t *run)
{
    return per_rank(collective_traits[run->trial->collective].src) ? (size_t)run->rank * run->count
                                                                   : 0;
}

static size_t count_wrong(const run_t *run)
{
    const trial_t *trial = run->trial;
    const collective_traits_t *traits = &collective_traits[trial->collective];
    const char *got = read_output(run);
    if (!got)
        return 0;
    size_t wrong = 0;
    for (int block = 0; block < (per_rank(traits->dst) ? run->size : 1); block++) {
        pattern_t expected;
        int source = per_rank(traits->dst)    ? block
                     : traits->point_to_point ? (run->rank + run->size - 1) % run->size
                                              : trial->root;
        if (traits->reduces)
            reduce_patterns(run, collective_contributors(trial->collective, run->rank, run->size),
                            &expected);
        else
            make_pattern(run, source, &expected);
        size_t at = first_output(run) % PERIOD;
        for (size_t i = 0; i < run->count;
             i++, got += run->element, at = at + 1 == PERIOD ? 0 : at + 1)
            wrong += memcmp(got, expected.bytes + at * run->element, run->element) != 0;
    }
    return wrong;
}

/* ---- Calls ---- */

static tutti_status_t pass_round_ring(const run_t *run)
{
    const trial_t *trial = run->trial;
    tutti_request_t *receive;
    must(tutti_recv(trial->team, run->dst, run->count, trial->type,
                    (run->rank + run->size - 1) % run->size, 0, TUTTI_CALL(.request = &receive)));
    must(tutti_send(trial->team, run->src, run->count, trial->type, (run->rank + 1) % run->size, 0,
                    NULL));
    must(tutti_wait(receive));
    return tutti_request_free(receive);
}

static tutti_status_t call(const run_t *run)
{
    tutti_team_t *team = run->team;
    tutti_type_t type = run->trial->type;
    tutti_op_t op = run->trial->op;
    int root = run->trial->root;
    tutti_scale_t scale = trial_scale(type);
    const tutti_call_t *given = TUTTI_CALL(.flags = run->trial->flags, .scale = scale.real,
                                           .scale_at = type_is_integer(type) ? &scale : NULL,
                                           .compression = run->trial->compression);
    const tutti_call_t *how =
        given->flags || given->compression || op == TUTTI_SCALED_SUM ? given : NULL;
    switch (run->trial->collective) {
    case TUTTI_BARRIER:
        return tutti_barrier(team, how);
    case TUTTI_BROADCAST:
        return tutti_broadcast(team, run->dst, run->count, type, root, how);
    case TUTTI_ALLREDUCE:
        return tutti_allreduce(team, run->src, run->dst, run->count, type, op, how);
    case TUTTI_REDUCE:
        return tutti_reduce(team, run->src, run->dst, run->count, type, op, root, how);
    case TUTTI_SCAN:
        return tutti_scan(team, run->src, run->dst, run->count, type, op, how);
    case TUTTI_EXSCAN:
        return tutti_exscan(team, run->src, run->dst, run->count, type, op, how);
    case TUTTI_REDUCE_SCATTER:
        return tutti_reduce_scatter(team, run->src, run->dst, run->count, type, op, how);
    case TUTTI_ALLGATHER:
        return tutti_allgather(team, run->src, run->dst, run->count, type, how);
    case TUTTI_ALLTOALL:
        return tutti_alltoall(team, run->src, run->dst, run->count, type, how);
    case TUTTI_GATHER:
        return tutti_gather(team, run->src, run->dst, run->count, type, root, how);
    case TUTTI_SCATTER:
        return tutti_scatter(team, run->src, run->dst, run->count, type, root, how);
    case TUTTI_REDUCE_SCATTERV:
        return tutti_reduce_scatterv(team, run->src, run->dst, run->counts, type, op, how);
    case TUTTI_ALLGATHERV:
        return tutti_allgatherv(team, run->src, run->dst, run->counts, NULL, type, how);
    case TUTTI_ALLTOALLV:
        return tutti_alltoallv(team, run->src, run->counts, NULL, run->dst, run->counts, NULL, type,
                               how);
    case TUTTI_GATHERV:
        return tutti_gatherv(team, run->src, run->count, run->dst, run->counts, NULL, type, root,
                             how);
    case TUTTI_SCATTERV:
        return tutti_scatterv(team, run->src, run->counts, NULL, run->dst, run->count, type, root,
                              how);
    default:
        return pass_round_ring(run);
    }
}

/* As in a real job, host input has just been written and the output is read next. Untouched buffers
 * would stay in every reader's cache, and flatter shared memory. */
static double time_call(const run_t *run, const pattern_t *input)
{
    const trial_t *trial = run->trial;
    if (!run->host_copy && (trial->collective != TUTTI_BROADCAST || run->rank == trial->root))
        write_buffer(run, run->src, run->src_count, input);
    /* Without this, ranks that only send would run ahead and the others would time their wait. */
    if (collective_traits[trial->collective].rooted || run->src_count * run->element >= 64 * KIB)
        must(tutti_barrier(trial->team, NULL));
    double start = clock_seconds();
    must(call(run));
    double seconds = clock_seconds() - start;
    for (size_t at = 0; !run->host_copy && at < run->dst_count * run->element; at += CACHE_LINE)
        (void)((volatile char *)run->dst)[at];
    return seconds;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

void sort_doubles(double *values, size_t count)
{
    qsort(values, count, sizeof(*values), compare_doubles);
}

static void measure(const run_t *run, const pattern_t *input, outcome_t *outcome)
{
    const trial_t *trial = run->trial;
    double start = clock_seconds();
    int warm_ups = max_size(run->src_count, run->dst_count) * run->element < 64 * KIB ? 8 : 1;
    for (int i = 0; i < warm_ups; i++)
        time_call(run, input);
    double each = (clock_seconds() - start) / warm_ups;
    must(tutti_allreduce(trial->team, &each, &each, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    size_t iterations = trial->iterations ? (size_t)trial->iterations
                                          : (size_t)min_double(max_double(trial->seconds / each, 3),
                                                               MAX_ITERATIONS);
    double *times = must_allocate(iterations, sizeof(double));
    for (size_t i = 0; i < iterations; i++)
        times[i] = time_call(run, input);
    sort_doubles(times, iterations);
    double slowest[] = {times[iterations / 2], times[iterations * 99 / 100]};
    free(times);
    must(tutti_allreduce(trial->team, slowest, slowest, 2, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    outcome->median = slowest[0];
    outcome->slow = slowest[1];
}

/* The mean of calls back to back, up to the end of the last on the slowest rank's GPU. */
static double time_enqueued(const run_t *run, int calls)
{
    must(tutti_barrier(run->trial->team, NULL));
    double start = clock_seconds();
    for (int i = 0; i < calls; i++)
        must(call(run));
    trial_synchronise(run->executor, NULL);
    double each = (clock_seconds() - start) / calls;
    if (tutti_team_status(run->team) != TUTTI_OK)
        fatal("%s", tutti_team_error(run->team));
    must(tutti_allreduce(run->trial->team, &each, &each, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    return each;
}

static double time_turn(const run_t *run, const pattern_t *input)
{
    if (run->trial->flags & TUTTI_ENQUEUE) {
        double calls = run->trial->seconds / time_enqueued(run, 1);
        return time_enqueued(run, (int)min_double(max_double(calls, 2), MAX_ENQUEUED));
    }
    outcome_t outcome;
    measure(run, input, &outcome);
    return outcome.median;
}

static run_t open_run(const trial_t *trial, size_t bytes)
{
    run_t run = {trial,
                 trial->team,
                 tutti_inspect_executor(trial->memory),
                 tutti_rank(trial->team),
                 tutti_size(trial->team),
                 .element = type_infos[trial->type].size};
    set_up(&run, bytes);
    return run;
}

double trial_race(const trial_t *trial, size_t bytes, tutti_team_t *const *teams, int count,
                  int rounds, double *seconds)
{
    run_t run = open_run(trial, bytes);
    pattern_t pattern;
    make_pattern(&run, run.rank, &pattern);
    write_buffer(&run, run.src, run.src_count, &pattern);
    double setting_up = 0;
    for (int i = 0; i < count && trial->flags & TUTTI_ENQUEUE; i++) {
        run.team = teams[i];
        setting_up += time_enqueued(&run, 1);
    }
    for (int i = 0; i < rounds * count; i++) {
        run.team = teams[i % count];
        seconds[i] = time_turn(&run, &pattern);
    }
    tear_down(&run);
    return setting_up;
}

/* The barriers keep the data of other calls from arriving between the two readings. */
static tutti_traffic_t count_traffic(const run_t *run, const pattern_t *input)
{
    tutti_team_t *team = run->team;
    tutti_network_report_t readings[2];
    if (!tutti_inspect_network(team, &readings[0]))
        return (tutti_traffic_t){0};
    for (int i = 0; i < 2; i++) {
        if (i == 1)
            time_call(run, input);
        must(tutti_barrier(team, NULL));
        tutti_inspect_network(team, &readings[i]);
        must(tutti_barrier(team, NULL));
    }
    uint64_t most[] = {readings[1].traffic.copied - readings[0].traffic.copied,
                       readings[1].traffic.read - readings[0].traffic.read};
    must(tutti_allreduce(team, most, most, COUNT_OF(most), TUTTI_UINT64, TUTTI_MAX, NULL));
    return (tutti_traffic_t){.copied = most[0], .read = most[1]};
}

/* One call on realistic inputs. Returns how many of this rank's results are beyond the bound. */
static size_t measure_accuracy(const run_t *run, accuracy_t *accuracy)
{
    char *input = must_allocate(ACCURACY_PERIOD, run->element);
    accuracy_make_input(run->trial, run->rank, input);
    write_periods(run, run->src, run->src_count, input, ACCURACY_PERIOD);
    free(input);
    must(call(run));
    const char *got = read_output(run);
    return accuracy_measure(run->trial, got, first_output(run), got ? run->count : 0, accuracy);
}

outcome_t trial_run(const trial_t *trial, size_t bytes)
{
    run_t run = open_run(trial, bytes);
    outcome_t outcome = {max_size(run.src_count, run.dst_count) * run.element, .count = run.count};
    pattern_t pattern;
    memset(&pattern, 0x55, sizeof(pattern));
    write_buffer(&run, run.dst, run.dst_count, &pattern);
    make_pattern(&run, run.rank, &pattern);
    write_buffer(&run, run.src, run.src_count, &pattern);
    must(call(&run));
    must(tutti_last_algorithm(trial->team, outcome.algorithm, sizeof(outcome.algorithm)));
    /* A call that has gone uncompressed must be exact, whatever it asked for. */
    outcome.was_compressed = trial_compresses(trial) && strstr(outcome.algorithm, "/compressed");
    uint64_t wrong = outcome.was_compressed ? 0 : count_wrong(&run);
    if (trial_compresses(trial)) {
        size_t beyond_bound = measure_accuracy(&run, &outcome.accuracy);
        wrong += outcome.was_compressed ? beyond_bound : 0;
    }
    must(tutti_allreduce(trial->team, &wrong, &wrong, 1, TUTTI_UINT64, TUTTI_SUM, NULL));
    outcome.wrong = wrong;
    measure(&run, &pattern, &outcome);
    outcome.traffic = count_traffic(&run, &pattern);
    tear_down(&run);
    return outcome;
}

double trial_bus_factor(const trial_t *trial)
{
    double size = tutti_size(trial->team);
    if (trial->collective == TUTTI_ALLREDUCE)
        return 2 * (size - 1) / size;
    return collective_traits[trial->collective].is_vector || trial->collective == TUTTI_SEND
               ? 1
               : (size - 1) / size;
}
