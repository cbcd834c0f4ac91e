/* Every instruction set's compression against the scalar reference. */
#include <math.h>

#include "awkward_blocks.h"
#include "reference.h"
#include "unit.h"
#include "utils/compression.h"
#include "utils/reduce/reduce.h"

enum { LONGEST = TIE_FLOATS, SOURCES = 3, GUARD_BYTE = 0x5a };

static const tutti_scale_t scales[SOURCES] = {{0.3}, {-1.7}, {2}};
static char inputs[SOURCES][4 * LONGEST + 1];

static void run(int set, tutti_local_reduce_t work, const void *const *sources, char *output,
                size_t bytes)
{
    memset(output, GUARD_BYTE, bytes + 1);
    work.sources = sources;
    work.outputs = &(void *){output};
    reduce_kernel_set(set)->compressed(&work);
    assert_int_equal(output[bytes], GUARD_BYTE);
}

/* Each source is a host. With one, that is a plain round trip. */
static void compare_sets(tutti_local_reduce_t work, const char *hosts, bool quantises_total,
                         size_t shift)
{
    static char packed[SOURCES + 1][2 * LONGEST + 1];
    static char expected[4 * LONGEST];
    static char result[4 * LONGEST + 2];
    const void *from[] = {inputs[0] + shift, inputs[1], inputs[2]};
    size_t packed_bytes = compressed_bytes(work.compression, work.count);
    reference_compressed_sum(&(reference_compression_t){work.compression, hosts, quantises_total},
                             work.type, work.op, from, scales, work.count, expected);
    work.output_count = 1;
    work.divisor = (int)strlen(hosts);
    for (int set = 0; reduce_kernel_set(set); set++) {
        tutti_local_reduce_t step = work;
        step.source_count = 1;
        step.to_accumulators = true;
        for (int i = 0; hosts[i]; i++) {
            step.scales = &scales[i];
            run(set, step, &from[i], packed[i], packed_bytes);
        }
        const void *sources[] = {packed[0], packed[1], packed[2]};
        step.from_accumulators = true;
        step.source_count = work.divisor;
        if (quantises_total) {
            run(set, step, sources, packed[SOURCES], packed_bytes);
            sources[0] = packed[SOURCES];
            step.source_count = 1;
        }
        step.to_accumulators = false;
        run(set, step, sources, result + shift, work.count * type_infos[work.type].size);
        size_t wrong = reference_compare(work.type, result + shift, expected, work.count, true);
        if (wrong < work.count)
            fail_msg("%s: %s of %s x %s as %s is wrong at %zu of %zu", reduce_kernel_set(set)->name,
                     op_name(work.op), hosts, type_infos[work.type].name,
                     compression_name(work.compression), wrong, work.count);
    }
}

UNIT(reduce_compresses_every_type_and_op_at_any_length_and_alignment)
{
    static const tutti_type_t types[] = {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_FLOAT16};
    static const tutti_op_t ops[] = {TUTTI_SUM, TUTTI_AVG, TUTTI_SCALED_SUM};
    static const size_t counts[] = {1, 31, 32, 33, 127, 129, 256, 511, 512, 513, 1050, 20001};
    for (size_t i = 0; i < COUNT_OF(types) * COUNT_OF(counts); i++) {
        tutti_local_reduce_t work = {types[i % COUNT_OF(types)],
                                     .count = counts[i / COUNT_OF(types)]};
        size_t shift = i % 2;
        for (size_t source = 0; source < SOURCES; source++)
            fill_blocks(inputs[source] + (source ? 0 : shift), work.type, work.count, source);
        for (work.compression = TUTTI_COMPRESS_BFLOAT16; work.compression <= TUTTI_COMPRESS_MXFP8;
             work.compression++)
            for (size_t op = 0; op < COUNT_OF(ops); op++) {
                work.op = ops[op];
                compare_sets(work, "0", false, shift);
                compare_sets(work, "012", op % 2 == 0, shift);
            }
    }
}

UNIT(reduce_compresses_ties_and_scales_as_the_reference_does)
{
    for (uint32_t round = 0; round < TIE_ROUNDS; round++) {
        fill_ties(inputs[0], round);
        for (tutti_compression_t format = TUTTI_COMPRESS_BFLOAT16; format <= TUTTI_COMPRESS_MXFP8;
             format++)
            compare_sets((tutti_local_reduce_t){TUTTI_FLOAT32, TUTTI_SUM, .count = TIE_FLOATS,
                                                .compression = format},
                         "0", false, 0);
    }
}

/* The reference itself, on values from the formats' definitions. */
UNIT(reduce_reference_knows_the_compressed_formats)
{
    float as_int8[] = {254, 3, 5, -0.9F};
    float as_mxfp8[] = {449, 34, 0x1p-8F, 0x1p-9F};
    float as_bfloat16[] = {257, 259, INFINITY, 1};
    reference_quantise(TUTTI_COMPRESS_INT8, as_int8, 4);
    reference_quantise(TUTTI_COMPRESS_MXFP8, as_mxfp8, 4);
    reference_quantise(TUTTI_COMPRESS_BFLOAT16, as_bfloat16, 4);
    assert_memory_equal(as_int8, ((float[]){254, 4, 4, 0}), sizeof(as_int8));
    assert_memory_equal(as_mxfp8, ((float[]){448, 32, 0x1p-8F, 0}), sizeof(as_mxfp8));
    assert_memory_equal(as_bfloat16, ((float[]){256, 260, INFINITY, 1}), sizeof(as_bfloat16));
}
