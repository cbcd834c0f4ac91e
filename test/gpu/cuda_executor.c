/* The CUDA executor, against the host's. */
#include "awkward_blocks.h"
#include "gpu.h"
#include "reference.h"
#include "tutti_inspect.h"
#include "utils/compression.h"

enum { TILE_AND_A_BIT = 17000 };

static void reduce_on_host(const tutti_local_reduce_t *work)
{
    CHECK(!tutti_inspect_executor(TUTTI_MEMORY_HOST)->reduce(work, NULL));
}

static unsigned char *made_up(size_t bytes, uint64_t seed)
{
    unsigned char *data = must_malloc(bytes);
    /* No byte has both of its top exponent bits set, so there are no NaNs, whose bits may differ.
     */
    for (size_t i = 0; i < bytes; i++)
        data[i] = (unsigned char)(hash_mix(seed, i) & 0xbf);
    return data;
}

/* Reduces the same input with the same description on the host and on the GPU. The sources are
 * windows into one buffer. */
static void compare_with_host(tutti_local_reduce_t work, size_t skew, char *room)
{
    enum { MAX_SOURCES = 300, STRIDE = 16 };
    const void *sources[2][MAX_SOURCES];
    tutti_scale_t scales[MAX_SOURCES];
    size_t size = type_infos[work.type].size;
    size_t wide = type_accumulator_size(work.type, work.op);
    size_t count = work.count + (size_t)work.source_count * STRIDE;
    unsigned char *input = made_up(count * wide, work.type);
    for (size_t i = 0; work.type == TUTTI_BOOL && i < count; i++)
        input[i] &= 1;
    if (work.from_accumulators) {
        unsigned char *widened = must_malloc(count * wide);
        reduce_on_host(&(tutti_local_reduce_t){work.type, work.op, false, true, 1, 1, 1,
                                               &(const void *){input}, &(void *){widened},
                                               &(tutti_scale_t){0.3}, .count = count});
        free(input);
        input = widened;
    }
    size_t step = STRIDE * (work.from_accumulators ? wide : size);
    for (int i = 0; i < work.source_count; i++) {
        sources[0][i] = input + (size_t)i * step;
        sources[1][i] = room + skew + (size_t)i * step;
        scales[i].real = 1.0 / (i + 3);
    }
    size_t bytes = work.count * (work.to_accumulators ? wide : size);
    void *outputs[] = {must_malloc(bytes), room + round_up(count * wide, 256) + 256 + skew};
    void *result = must_malloc(bytes);
    work.scales = scales;
    work.sources = sources[0];
    work.outputs = &outputs[0];
    reduce_on_host(&work);
    work.sources = sources[1];
    work.outputs = &outputs[1];
    CUDA(cudaMemcpyAsync(room + skew, input, count * wide, cudaMemcpyDefault, model_gpu.stream));
    CHECK(!tutti_inspect_executor(TUTTI_MEMORY_CUDA)->reduce(&work, model_gpu.stream));
    CUDA(cudaMemcpyAsync(result, outputs[1], bytes, cudaMemcpyDefault, model_gpu.stream));
    synchronise();
    if (memcmp(result, outputs[0], bytes) != 0)
        FAIL("%s of %d x %s differs (from accumulators: %d, to accumulators: %d, "
             "as a tree: %d, skew: %zu)",
             op_name(work.op), work.source_count, type_infos[work.type].name,
             work.from_accumulators, work.to_accumulators, work.as_tree, skew);
    free(result);
    free(outputs[0]);
    free(input);
}

TEST(the_executor_gives_the_bits_of_the_host, .ranks = {1}, .skip = needs_gpu)
{
    use_gpu();
    char *room = allocate_on_gpu(MIB, true);
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (tutti_op_t op = TUTTI_SUM; op < TUTTI_SUM + OP_COUNT; op++)
            for (int way = 0; way < 8 && is_builtin_for(type, op); way++) {
                size_t count = TILE_AND_A_BIT / type_infos[type].size + 1;
                int sources = way % 3 + 1;
                compare_with_host((tutti_local_reduce_t){type, op, way & 1, way & 2, 3 + way / 4,
                                                         sources, 1, .count = count},
                                  way == 5 || way == 6 ? (size_t)way - 3 : 0, room);
            }
    /* More than the arguments of a launch can list. */
    compare_with_host((tutti_local_reduce_t){TUTTI_BFLOAT16, TUTTI_SCALED_SUM, .source_count = 300,
                                             .output_count = 1, .count = 1001},
                      0, room);
}

TEST(the_executor_gives_the_tree_of_the_host, .ranks = {1}, .skip = needs_gpu)
{
    static const tutti_op_t ops[] = {TUTTI_SUM, TUTTI_AVG, TUTTI_SCALED_SUM, TUTTI_PROD};
    use_gpu();
    char *room = allocate_on_gpu(MIB, true);
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (size_t i = 0; i < COUNT_OF(ops) && reference_is_float(type); i++)
            for (int sources = 1; sources <= 21 && is_builtin_for(type, ops[i]); sources++) {
                tutti_local_reduce_t work = {type,
                                             ops[i],
                                             .divisor = sources,
                                             .source_count = sources,
                                             .output_count = 1,
                                             .count = TILE_AND_A_BIT / type_infos[type].size + 1,
                                             .as_tree = true};
                compare_with_host(work, 0, room);
                work.from_accumulators = sources & 1;
                work.to_accumulators = sources & 2;
                work.count = 101;
                compare_with_host(work, (size_t)sources % 3, room);
            }
    compare_with_host((tutti_local_reduce_t){TUTTI_FLOAT32, TUTTI_SUM, .source_count = 300,
                                             .output_count = 1, .count = TILE_AND_A_BIT / 4,
                                             .as_tree = true},
                      0, room);
}

/* ---- Compression ---- */

enum { SOURCES = 3, LONGEST = TIE_FLOATS, AREA_BYTES = 4 * LONGEST + 256, GUARD_BYTE = 0x5a };
enum { INPUT = SOURCES, TOTAL, RESULT, AREAS }; /* after one for each compressed source */

/* The same areas on the host and on the GPU, which each works on by itself. */
typedef struct {
    char *host, *gpu, *fetched;
    size_t skew;
} areas_t;

static areas_t make_areas(void)
{
    use_gpu();
    return (areas_t){must_malloc((size_t)AREAS * AREA_BYTES),
                     allocate_on_gpu((size_t)AREAS * AREA_BYTES, true), must_malloc(AREA_BYTES), 0};
}

static char *area_of(const areas_t *areas, char *side, int area)
{
    return side + (size_t)area * AREA_BYTES + areas->skew;
}

static void reduce_on_both(const areas_t *areas, tutti_local_reduce_t work, int first, int to,
                           size_t bytes)
{
    const void *sources[SOURCES];
    work.sources = sources;
    work.output_count = 1;
    CUDA(cudaMemsetAsync(area_of(areas, areas->gpu, to), GUARD_BYTE, bytes + 1, model_gpu.stream));
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        char *side = on_gpu ? areas->gpu : areas->host;
        for (int i = 0; i < work.source_count; i++)
            sources[i] = area_of(areas, side, first + i);
        work.outputs = &(void *){area_of(areas, side, to)};
        CHECK(!tutti_inspect_executor(on_gpu ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST)
                   ->reduce(&work, model_gpu.stream));
    }
    CUDA(cudaMemcpyAsync(areas->fetched, area_of(areas, areas->gpu, to), bytes + 1,
                         cudaMemcpyDefault, model_gpu.stream));
    synchronise();
    CHECK(areas->fetched[bytes] == GUARD_BYTE);
}

/* A block with a NaN may have any codes, so the host decodes both runs, padding and all. */
static size_t first_difference(const tutti_local_reduce_t *work, const void *a, const void *b)
{
    if (!work->to_accumulators)
        return reference_compare(work->type, a, b, work->count, true);
    static float values[2][LONGEST];
    size_t padded = round_up(work->count, COMPRESSION_BLOCK);
    for (int i = 0; i < 2; i++)
        reduce_on_host(&(tutti_local_reduce_t){
            TUTTI_FLOAT32, TUTTI_SUM, .from_accumulators = true, .source_count = 1,
            .output_count = 1, .sources = i ? &b : &a, .outputs = &(void *){values[i]},
            .count = padded, .compression = work->compression});
    size_t index = reference_compare(TUTTI_FLOAT32, values[0], values[1], padded, true);
    return index == padded ? work->count : min_size(index, work->count - 1);
}

/* Reduces `count` areas from `first` on into another. */
static void compare_step(const areas_t *areas, tutti_local_reduce_t work, int first, int count,
                         int to)
{
    size_t own_bytes = work.count * type_infos[work.type].size;
    work.from_accumulators = first != INPUT;
    work.to_accumulators = to != RESULT;
    work.source_count = count;
    if (first == INPUT)
        CUDA(cudaMemcpyAsync(area_of(areas, areas->gpu, INPUT), area_of(areas, areas->host, INPUT),
                             own_bytes, cudaMemcpyDefault, model_gpu.stream));
    reduce_on_both(areas, work, first, to,
                   to == RESULT ? own_bytes : compressed_bytes(work.compression, work.count));
    size_t wrong = first_difference(&work, areas->fetched, area_of(areas, areas->host, to));
    if (wrong < work.count)
        FAIL("%s of %zu x %s as %s, from area %d to %d, differs at %zu", op_name(work.op),
             work.count, type_infos[work.type].name, compression_name(work.compression), first, to,
             wrong);
}

static void compare_every_step(const areas_t *areas, tutti_local_reduce_t work)
{
    static const tutti_scale_t scales[SOURCES] = {{0.3}, {-1.7}, {2}};
    for (int source = 0; source < SOURCES; source++) {
        fill_blocks(area_of(areas, areas->host, INPUT), work.type, work.count, (uint64_t)source);
        work.scales = &scales[source];
        compare_step(areas, work, INPUT, 1, source);
    }
    compare_step(areas, work, 0, SOURCES, RESULT);
    compare_step(areas, work, 0, SOURCES, TOTAL);
    compare_step(areas, work, TOTAL, 1, RESULT);
}

TEST(the_executor_compresses_as_the_host_at_any_length_and_alignment, .ranks = {1},
     .skip = needs_gpu)
{
    static const tutti_type_t types[] = {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_FLOAT16};
    static const tutti_op_t ops[] = {TUTTI_SUM, TUTTI_AVG, TUTTI_SCALED_SUM};
    static const size_t counts[] = {1, 5, 31, 32, 33, 257, 1050, 8192, TILE_AND_A_BIT + 1};
    areas_t areas = make_areas();
    for (size_t i = 0; i < COUNT_OF(types) * COUNT_OF(counts); i++)
        for (tutti_compression_t format = TUTTI_COMPRESS_BFLOAT16; format <= TUTTI_COMPRESS_MXFP8;
             format++)
            for (size_t op = 0; op < COUNT_OF(ops); op++) {
                areas.skew = (i + op + format) % 3 ? 0 : i % 4 + 1;
                compare_every_step(&areas,
                                   (tutti_local_reduce_t){types[i % COUNT_OF(types)], ops[op],
                                                          .divisor = SOURCES + (int)(i % 2),
                                                          .count = counts[i / COUNT_OF(types)],
                                                          .compression = format});
            }
    free(areas.host);
    free(areas.fetched);
}

TEST(the_executor_compresses_ties_and_scales_as_the_host, .ranks = {1}, .skip = needs_gpu)
{
    areas_t areas = make_areas();
    for (uint32_t round = 0; round < TIE_ROUNDS; round++) {
        fill_ties(area_of(&areas, areas.host, INPUT), round);
        tutti_local_reduce_t work = {TUTTI_FLOAT32, TUTTI_SUM, .count = TIE_FLOATS};
        for (work.compression = TUTTI_COMPRESS_BFLOAT16; work.compression <= TUTTI_COMPRESS_MXFP8;
             work.compression++) {
            compare_step(&areas, work, INPUT, 1, TOTAL);
            compare_step(&areas, work, TOTAL, 1, RESULT);
        }
    }
    free(areas.host);
    free(areas.fetched);
}
