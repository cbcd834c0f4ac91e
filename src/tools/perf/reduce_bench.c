/* The reduction kernel alone, beside a copy of the same size. Both count bytes read and written. */
#include <stdlib.h>
#include <string.h>

#include "tools/perf/trial.h"
#include "utils/types.h"

enum { MAX_SOURCES = 8, ROUNDS = 9 };

static double time_work(const tutti_executor_ops_t *executor, const tutti_local_reduce_t *reduce,
                        size_t bytes, bool copy)
{
    int repeats = executor->record ? 10 : 1; /* to hide the cost of a launch */
    double start = clock_seconds();
    const char *problem = NULL;
    for (int i = 0; i < repeats && !problem; i++)
        problem = copy ? executor->copy(reduce->outputs[0], reduce->sources[0], bytes, NULL)
                       : executor->reduce(reduce, NULL);
    trial_synchronise(executor, problem);
    return (clock_seconds() - start) / repeats;
}

int reduce_bench(const trial_t *trial, size_t bytes, bool json)
{
    const tutti_executor_ops_t *executor = tutti_inspect_executor(trial->memory);
    void *buffers[MAX_SOURCES + 1];
    unsigned char *noise = must_allocate(bytes, 1);
    for (size_t i = 0; i < bytes; i++)
        noise[i] =
            (unsigned char)(0x30 | (hash_mix(0, i) & 0x0f)); /* ordinary numbers in any type */
    for (int i = 0; i <= MAX_SOURCES; i++) {
        must(tutti_alloc(trial->team, bytes, trial->memory, &buffers[i]));
        trial_synchronise(executor, executor->copy(buffers[i], noise, bytes, NULL));
    }
    free(noise);
    tutti_scale_t scales[MAX_SOURCES];
    for (int i = 0; i < MAX_SOURCES; i++)
        scales[i] = trial_scale(trial->type);
    const char *type = type_infos[trial->type].name;
    printf(json ? "{\"bytes\": %zu, \"type\": \"%s\", \"op\": \"%s\", \"results\": ["
                : "# %zu bytes of %s, %s\n#  sources    fold (GB/s)    copy (GB/s)   ratio\n",
           bytes, type, op_name(trial->op));
    for (int sources = 2; sources <= MAX_SOURCES; sources *= 2) {
        tutti_local_reduce_t reduce = {trial->type,
                                       trial->op,
                                       .divisor = sources,
                                       .source_count = sources,
                                       .output_count = 1,
                                       .sources = (const void **)buffers,
                                       .outputs = &buffers[MAX_SOURCES],
                                       .scales = scales,
                                       .count = bytes / type_infos[trial->type].size};
        double rates[3][ROUNDS];
        for (int round = 0; round < ROUNDS; round++) {
            rates[0][round] =
                (sources + 1) * (double)bytes / time_work(executor, &reduce, bytes, false) / 1e9;
            rates[1][round] = 2 * (double)bytes / time_work(executor, &reduce, bytes, true) / 1e9;
            rates[2][round] = rates[0][round] / rates[1][round];
        }
        for (int i = 0; i < 3; i++)
            sort_doubles(rates[i], ROUNDS);
        printf(json ? "%s\n  {\"sources\": %d, \"fold_gbps\": %.1f, \"copy_gbps\": %.1f, "
                      "\"ratio\": %.3f}"
                    : "%s%10d %14.1f %14.1f %7.3f\n",
               json && sources > 2 ? "," : "", sources, rates[0][ROUNDS / 2], rates[1][ROUNDS / 2],
               rates[2][ROUNDS / 2]);
    }
    printf("%s", json ? "\n]}\n" : "");
    for (int i = 0; i <= MAX_SOURCES; i++)
        must(tutti_free(buffers[i]));
    return EXIT_SUCCESS;
}
