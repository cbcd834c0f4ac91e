/* tutti perf fold: the executor's work alone, in turns with a copy of the same size. */
#include <stdlib.h>

#include "tools/perf/numerics.h"
#include "utils/compression.h"
#include "utils/types.h"

enum { MAX_SOURCES = 8, ROUNDS = 9 };

typedef struct {
    const trial_t *trial;
    const tutti_executor_ops_t *executor;
    size_t bytes;
    bool json;
    void *output, *sources[MAX_SOURCES];
    tutti_scale_t scales[MAX_SOURCES];
} bench_t;

/* Medians over the rounds, in buffers a second. */
typedef struct {
    double work, copy, ratio;
} rates_t;

/* NULL for `reduce` times the copy. */
static double time_work(const bench_t *bench, const tutti_local_reduce_t *reduce)
{
    const tutti_executor_ops_t *executor = bench->executor;
    int repeats = executor->record ? 10 : 1; /* to hide the cost of a launch */
    double start = clock_seconds();
    const char *problem = NULL;
    for (int i = 0; i < repeats && !problem; i++)
        problem = reduce ? executor->reduce(reduce, NULL)
                         : executor->copy(bench->output, bench->sources[0], bench->bytes, NULL);
    trial_synchronise(executor, problem);
    return (clock_seconds() - start) / repeats;
}

static rates_t race_with_copy(const bench_t *bench, const tutti_local_reduce_t *reduce)
{
    double rates[3][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        rates[0][round] = 1 / time_work(bench, reduce);
        rates[1][round] = 1 / time_work(bench, NULL);
        rates[2][round] = rates[0][round] / rates[1][round];
    }
    for (int i = 0; i < 3; i++)
        sort_doubles(rates[i], ROUNDS);
    return (rates_t){rates[0][ROUNDS / 2], rates[1][ROUNDS / 2], rates[2][ROUNDS / 2]};
}

static tutti_local_reduce_t reduction_of(const bench_t *bench, int sources)
{
    const trial_t *trial = bench->trial;
    return (tutti_local_reduce_t){trial->type,
                                  trial->op,
                                  .divisor = sources,
                                  .source_count = sources,
                                  .output_count = 1,
                                  .sources = (const void *const *)bench->sources,
                                  .outputs = &bench->output,
                                  .scales = bench->scales,
                                  .count = bench->bytes / type_infos[trial->type].size,
                                  .as_tree = trial->flags & TUTTI_REPRODUCIBLE_TREE};
}

/* The reduction and the copy both count the bytes that they read and write. */
static void time_reductions(const bench_t *bench)
{
    bool as_tree = bench->trial->flags & TUTTI_REPRODUCIBLE_TREE;
    double gigabytes = (double)bench->bytes / 1e9;
    if (bench->json)
        printf(", \"order\": \"%s\", \"results\": [", as_tree ? "tree" : "serial");
    else
        printf("%s\n#  sources    fold (GB/s)    copy (GB/s)   ratio\n",
               as_tree ? ", in the tree order" : "");
    for (int sources = 2; sources <= MAX_SOURCES; sources *= 2) {
        tutti_local_reduce_t reduce = reduction_of(bench, sources);
        rates_t rates = race_with_copy(bench, &reduce);
        printf(bench->json ? "%s\n  {\"sources\": %d, \"fold_gbps\": %.1f, \"copy_gbps\": %.1f, "
                             "\"ratio\": %.3f}"
                           : "%s%10d %14.1f %14.1f %7.3f\n",
               bench->json && sources > 2 ? "," : "", sources,
               rates.work * (sources + 1) * gigabytes, rates.copy * 2 * gigabytes,
               rates.ratio * (sources + 1) / 2);
    }
}

/* Each step and the copy count the uncompressed bytes, once. */
static void time_compression(const bench_t *bench)
{
    tutti_compression_t format = bench->trial->compression;
    double gigabytes = (double)bench->bytes / 1e9;
    printf(bench->json ? ", \"compression\": \"%s\", \"results\": ["
                       : ", compressed to %s\n#     step    rate (GB/s)    copy (GB/s)   ratio\n",
           compression_name(format));
    void *packed;
    tutti_local_reduce_t encode = reduction_of(bench, 1);
    must(tutti_alloc(bench->trial->team, compressed_bytes(format, encode.count),
                     bench->trial->memory, &packed));
    encode.compression = format;
    tutti_local_reduce_t decode = encode;
    encode.to_accumulators = true;
    encode.outputs = &packed;
    decode.from_accumulators = true;
    decode.sources = (const void *const *)&packed;
    for (int decodes = 0; decodes < 2; decodes++) {
        rates_t rates = race_with_copy(bench, decodes ? &decode : &encode);
        printf(bench->json ? "%s\n  {\"step\": \"%s\", \"gbps\": %.1f, \"copy_gbps\": %.1f, "
                             "\"ratio\": %.3f}"
                           : "%s%10s %14.1f %14.1f %7.3f\n",
               bench->json && decodes ? "," : "", decodes ? "decode" : "encode",
               rates.work * gigabytes, rates.copy * gigabytes, rates.ratio);
    }
    must(tutti_free(packed));
}

static void *allocate_copy(const bench_t *bench, const void *contents)
{
    void *buffer;
    must(tutti_alloc(bench->trial->team, bench->bytes, bench->trial->memory, &buffer));
    trial_synchronise(bench->executor, bench->executor->copy(buffer, contents, bench->bytes, NULL));
    return buffer;
}

int reduce_bench(const trial_t *trial, size_t bytes, bool json)
{
    bench_t bench = {trial, tutti_inspect_executor(trial->memory), bytes, .json = json};
    int sources = trial_compresses(trial) ? 1 : MAX_SOURCES;
    unsigned char *noise = must_allocate(bytes, 1); /* ordinary numbers in any type */
    for (size_t i = 0; i < bytes; i++)
        noise[i] = (unsigned char)(0x30 | (hash_mix(0, i) & 0x0f));
    for (int i = 0; i < sources; i++) {
        bench.sources[i] = allocate_copy(&bench, noise);
        bench.scales[i] = trial_scale(trial->type);
    }
    bench.output = allocate_copy(&bench, noise);
    free(noise);

    printf(json ? "{\"bytes\": %zu, \"type\": \"%s\", \"op\": \"%s\"" : "# %zu bytes of %s, %s",
           bytes, type_infos[trial->type].name, op_name(trial->op));
    if (trial_compresses(trial))
        time_compression(&bench);
    else
        time_reductions(&bench);
    printf("%s", json ? "\n]}\n" : "");

    for (int i = 0; i < sources; i++)
        must(tutti_free(bench.sources[i]));
    must(tutti_free(bench.output));
    return EXIT_SUCCESS;
}
