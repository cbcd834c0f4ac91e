/* Every instruction set's reductions against the scalar reference. */
#include "utils/reduce/reduce.h"
#include "reference.h"
#include "unit.h"

enum { PATTERNS = 65536, MAX_SOURCES = 61, USUAL_SOURCES = 5, GUARD = 64 };

/* Integers take the same bits, of which the lowest are not all 0. */
static tutti_scale_t scales[MAX_SOURCES] = {{0.3}, {-1.7}, {1e-3}, {2}, {1}};

static char sources[MAX_SOURCES][2 * PATTERNS + GUARD];
static char expected[2 * PATTERNS + GUARD], results[2][2 * PATTERNS + GUARD];

static bool as_tree;

static void compare_sets(tutti_type_t type, tutti_op_t op, int source_count, size_t count,
                         size_t shift)
{
    size_t bytes = count * type_infos[type].size;
    const void *from[MAX_SOURCES];
    void *to[] = {results[0] + shift, results[1]};
    for (int i = 0; i < source_count; i++)
        from[i] = sources[i] + shift * (size_t)(i % 2);
    reference_reduce_as(as_tree, type, op, from, scales, source_count, count, expected);
    for (int index = 0; reduce_kernel_set(index); index++) {
        for (int i = 0; i < 2; i++)
            memset(to[i], 0x5a, bytes + 1);
        reduce_kernel_set(index)->kernels[type][op - TUTTI_SUM](&(tutti_local_reduce_t){
            type, op, .divisor = source_count, .source_count = source_count, .output_count = 2,
            .sources = from, .outputs = to, .scales = scales, .count = count, .as_tree = as_tree});
        for (int i = 0; i < 2; i++) {
            size_t wrong = reference_compare(type, to[i], expected, count, true);
            if (wrong < count || ((char *)to[i])[bytes] != 0x5a)
                fail_msg("%s: %s of %d x %s is wrong at %zu of %zu", reduce_kernel_set(index)->name,
                         op_name(op), source_count, type_infos[type].name, wrong, count);
        }
    }
}

static void compare_ops(tutti_type_t type, int source_count, size_t count, size_t shift)
{
    for (tutti_op_t op = TUTTI_SUM; op < TUTTI_SUM + OP_COUNT; op++)
        if (is_builtin_for(type, op))
            compare_sets(type, op, source_count, count, shift);
}

UNIT(reduce_every_pair_of_8_bit_patterns)
{
    for (size_t i = 0; i < PATTERNS; i++) {
        sources[0][i] = (char)i;
        sources[1][i] = (char)(i >> 8);
        sources[2][i] = (char)hash_mix(0, i);
    }
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (int source_count = 1; source_count <= 3 && type_infos[type].size == 1; source_count++)
            compare_ops(type, source_count, PATTERNS, 0);
}

/* Each pattern meets itself, its negative, its neighbour, and random partners. */
UNIT(reduce_every_16_bit_pattern)
{
    for (uint64_t round = 0; round < 8; round++) {
        for (size_t i = 0; i < PATTERNS; i++) {
            const size_t partners[] = {i, i ^ 0x8000, i + 1, hash_mix(round, i)};
            memcpy(sources[0] + 2 * i, &(uint16_t){(uint16_t)i}, 2);
            memcpy(sources[1] + 2 * i, &(uint16_t){(uint16_t)partners[min_size(round, 3)]}, 2);
        }
        for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
            for (int source_count = round ? 2 : 1; source_count <= 2 && type_infos[type].size == 2;
                 source_count++)
                compare_ops(type, source_count, PATTERNS, 0);
    }
}

/* Whole bytes of zeros and ones make extreme integers, infinities, NaNs and denormals common. */
static void fill_with_extremes(void)
{
    static const unsigned char extremes[] = {0, 0, 0xff, 0x7f, 0x80, 0xf0, 0x3f};
    for (size_t source = 0; source < MAX_SOURCES; source++)
        for (size_t i = 0; i < sizeof(sources[0]); i++) {
            uint64_t random = hash_mix(source, i);
            sources[source][i] =
                (char)(hash_mix(source, i / 16) % 2 ? extremes[random % sizeof(extremes)] : random);
        }
}

UNIT(reduce_every_type_at_any_length_and_alignment)
{
    fill_with_extremes();
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++) {
        for (size_t count = 0; count <= 330; count += count < 70 ? 1 : 13)
            compare_ops(type, 1 + (int)(count % USUAL_SOURCES), count, count % 7);
        compare_ops(type, 3, 8000, 0);
    }
}

/* Values of like magnitude, so that another bracketing rounds differently. */
static void fill_with_fractions(tutti_type_t type, size_t count)
{
    size_t size = type_infos[type_of_real_part(type)].size;
    for (size_t source = 0; source < MAX_SOURCES; source++)
        for (size_t at = 0; at < count * type_infos[type].size; at += size) {
            double value = (double)(int64_t)hash_mix(source, at) * 0x1p-62;
            reference_encode(type_of_real_part(type),
                             at / size % 2 ? value : value * (1 << source % 3 * 4),
                             sources[source] + at);
        }
}

UNIT(reduce_any_number_of_sources_as_a_balanced_tree)
{
    enum { COUNT = 211 };
    as_tree = true;
    for (int source = USUAL_SOURCES; source < MAX_SOURCES; source++)
        scales[source].real = 1.1 - source % 7;
    fill_with_extremes();
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++) {
        if (reference_is_float(type))
            fill_with_fractions(type, COUNT);
        for (int source_count = 1; source_count <= MAX_SOURCES;
             source_count += source_count < 18 ? 1 : 3)
            compare_ops(type, source_count, COUNT, 0);
    }
    as_tree = false;
}

UNIT(reduce_accumulator_results_lose_nothing)
{
    enum { COUNT = 777 };
    static char accumulators[3][16 * COUNT];
    fill_with_extremes();
    for (tutti_type_t type = 0; (int)type < TYPE_COUNT; type++)
        for (tutti_op_t op = TUTTI_SUM; op < TUTTI_SUM + OP_COUNT; op++) {
            if (!is_builtin_for(type, op))
                continue;
            for (int i = 0; i < 3; i++)
                reduce_on_host(&(tutti_local_reduce_t){
                    type, op, false, true, 3, 1, 1, (const void *[]){sources[i]},
                    (void *[]){accumulators[i]}, &scales[i], .count = COUNT});
            reduce_on_host(&(tutti_local_reduce_t){
                type, op, true, true, 3, 2, 1, (const void *[]){accumulators[0], accumulators[1]},
                (void *[]){accumulators[0]}, NULL, .count = COUNT});
            reduce_on_host(&(tutti_local_reduce_t){
                type, op, true, false, 3, 2, 1, (const void *[]){accumulators[0], accumulators[2]},
                (void *[]){results[0]}, NULL, .count = COUNT});
            reference_reduce(type, op, (const void *[]){sources[0], sources[1], sources[2]}, scales,
                             3, COUNT, expected);
            if (reference_compare(type, results[0], expected, COUNT, true) < COUNT)
                fail_msg("%s of %s", op_name(op), type_infos[type].name);
        }
}

/* The reference itself, on values from the formats' definitions. */
UNIT(reduce_reference_knows_the_small_floats)
{
    const struct {
        tutti_type_t type;
        unsigned bits;
        double value, rounds_to_it;
    } cases[] = {
        {TUTTI_FLOAT16, 0x7bff, 65504, 65519},   {TUTTI_FLOAT16, 0x0001, 0x1p-24, 0x1.1p-25},
        {TUTTI_FLOAT16, 0x3c00, 1, 1 + 0x1p-11}, {TUTTI_BFLOAT16, 0xc040, -3, -3.007},
        {TUTTI_FLOAT8_E4M3, 0x7e, 448, 1e9},     {TUTTI_FLOAT8_E4M3, 0x01, 0x1p-9, 0x1.2p-9},
        {TUTTI_FLOAT8_E5M2, 0xfb, -57344, -1e9}, {TUTTI_FLOAT8_E5M2, 0x3e, 1.5, 1.375}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        unsigned bits = 0;
        reference_encode(cases[i].type, cases[i].rounds_to_it, &bits);
        assert_int_equal(bits, cases[i].bits);
        assert_true(reference_decode(cases[i].type, &bits) == cases[i].value);
    }
}
