#include "tools/perf/accuracy.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum { PERIOD = ACCURACY_PERIOD };

typedef struct {
    double exact[PERIOD], bounds[PERIOD];
} reference_t;

/* ---- Inputs ---- */

/* Between the trial's type and float32, which is its accumulator. */
static void convert(const trial_t *trial, const void *from, void *to, size_t count, bool widens)
{
    tutti_inspect_executor(TUTTI_MEMORY_HOST)
        ->reduce(&(tutti_local_reduce_t){trial->type, TUTTI_SUM, .from_accumulators = !widens,
                                         .to_accumulators = widens, .source_count = 1,
                                         .output_count = 1, .sources = &from, .outputs = &to,
                                         .count = count},
                 NULL);
}

/* The sum of twelve uniform numbers, which no host's mathematical library can change. */
static float draw(int rank, size_t index)
{
    uint64_t sum = 0;
    for (uint64_t i = 0; i < 12; i++)
        sum += hash_mix(hash_mix((uint64_t)rank, index), i) >> 32;
    return (float)((double)sum * 0x1p-32 - 6);
}

void accuracy_make_input(const trial_t *trial, int rank, void *elements)
{
    float values[PERIOD];
    for (size_t i = 0; i < PERIOD; i++)
        values[i] = draw(rank, i);
    convert(trial, values, elements, PERIOD, false);
}

/* ---- The exact result, and the bound ---- */

/* Where an algorithm's blocks begin is its own affair, so the largest magnitude of the whole period
 * stands for that of each block. */
static void add_quantisation(tutti_compression_t format, const double *values, double *bounds)
{
    double largest = 0;
    for (size_t i = 0; i < PERIOD; i++)
        largest = fmax(largest, fabs(values[i]));
    for (size_t i = 0; i < PERIOD; i++)
        if (format == TUTTI_COMPRESS_BFLOAT16)
            bounds[i] += fabs(values[i]) / 256;
        else if (format == TUTTI_COMPRESS_INT8)
            bounds[i] += largest / 252;
        else
            bounds[i] += fabs(values[i]) / 16 + largest / 229376;
}

static void add_host(const trial_t *trial, int host, reference_t *reference)
{
    int size = tutti_size(trial->team);
    double sums[PERIOD] = {0};
    for (int rank = 0; rank < size; rank++) {
        if (tutti_inspect_locality(trial->team, rank)->host != host)
            continue;
        float elements[PERIOD]; /* room for any of the types */
        float values[PERIOD];
        accuracy_make_input(trial, rank, elements);
        convert(trial, elements, values, PERIOD, true);
        for (size_t i = 0; i < PERIOD; i++) {
            sums[i] += values[i];
            reference->bounds[i] += size * (double)FLT_EPSILON * fabs((double)values[i]);
        }
    }
    for (size_t i = 0; i < PERIOD; i++)
        reference->exact[i] += sums[i];
    add_quantisation(trial->compression, sums, reference->bounds);
}

/* The most that rounding a value of that magnitude to the type changes it. */
static double rounding_of(tutti_type_t type, double magnitude)
{
    if (type == TUTTI_FLOAT16)
        return magnitude * 0x1p-11 + 0x1p-25;
    return magnitude * (type == TUTTI_BFLOAT16 ? 0x1p-8 : 0x1p-24);
}

/* Each host's sum is quantised, their total may be once more, and the result is rounded. */
static void work_out(const trial_t *trial, reference_t *reference)
{
    int size = tutti_size(trial->team);
    for (int rank = 0; rank < size; rank++) {
        const tutti_locality_t *locality = tutti_inspect_locality(trial->team, rank);
        if (locality->host_rank == 0)
            add_host(trial, locality->host, reference);
    }
    double totals[PERIOD];
    for (size_t i = 0; i < PERIOD; i++)
        totals[i] = fabs(reference->exact[i]) + reference->bounds[i];
    add_quantisation(trial->compression, totals, reference->bounds);

    double factor = trial->op == TUTTI_SCALED_SUM ? trial_scale(trial->type).real : 1;
    factor /= trial->op == TUTTI_AVG ? size : 1;
    for (size_t i = 0; i < PERIOD; i++) {
        reference->exact[i] *= factor;
        reference->bounds[i] *= factor;
        reference->bounds[i] +=
            rounding_of(trial->type, fabs(reference->exact[i]) + reference->bounds[i]);
    }
}

/* ---- The error ---- */

size_t accuracy_measure(const trial_t *trial, const void *results, size_t first, size_t count,
                        accuracy_t *accuracy)
{
    enum { OF_ERRORS, OF_EXACT, KINDS };
    reference_t *reference = must_allocate(1, sizeof(*reference));
    work_out(trial, reference);
    double squares[KINDS] = {0};
    double largest[KINDS] = {0};
    size_t wrong = 0;
    for (size_t done = 0; done < count; done += PERIOD) {
        float values[PERIOD];
        size_t length = window_length(count, done, PERIOD);
        convert(trial, (const char *)results + done * type_infos[trial->type].size, values, length,
                true);
        for (size_t i = 0; i < length; i++) {
            size_t at = (first + i) % PERIOD;
            double exact = reference->exact[at];
            double error = isnan(values[i]) ? INFINITY : fabs(values[i] - exact);
            wrong += error > reference->bounds[at];
            squares[OF_ERRORS] += error * error;
            squares[OF_EXACT] += exact * exact;
            largest[OF_ERRORS] = max_double(largest[OF_ERRORS], error);
            largest[OF_EXACT] = max_double(largest[OF_EXACT], fabs(exact));
        }
    }
    free(reference);
    /* No setting compresses float64. */
    must(tutti_allreduce(trial->team, squares, squares, KINDS, TUTTI_FLOAT64, TUTTI_SUM, NULL));
    must(tutti_allreduce(trial->team, largest, largest, KINDS, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    *accuracy = (accuracy_t){0};
    if (largest[OF_EXACT] > 0)
        *accuracy = (accuracy_t){.rms = sqrt(squares[OF_ERRORS] / squares[OF_EXACT]),
                                 .largest = largest[OF_ERRORS] / largest[OF_EXACT]};
    return wrong;
}
