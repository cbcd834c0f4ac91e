/* The reduction spec, and the cuts that obey it. */
#include "coll/fragments.h"
#include "unit.h"
#include "utils/types.h"

static reduction_spec_t resolve(tutti_type_t type, tutti_op_t op, tutti_order_t order,
                                bool may_round)
{
    tutti_args_t args = {.collective = TUTTI_ALLREDUCE,
                         .type = type,
                         .op = op,
                         .order = order,
                         .element_size = type_infos[type].size};
    return reduction_resolve(&args, may_round);
}

UNIT(a_reduction_travels_in_an_accumulator_that_loses_nothing)
{
    static const struct {
        tutti_type_t type;
        tutti_op_t op;
        element_t wire;
        tutti_op_t wire_op;
        bool converts_input;
    } cases[] = {
        {TUTTI_FLOAT32, TUTTI_SUM, {TUTTI_FLOAT32, 4}, TUTTI_SUM, false},
        {TUTTI_FLOAT32, TUTTI_AVG, {TUTTI_FLOAT32, 4}, TUTTI_SUM, false},
        {TUTTI_FLOAT64, TUTTI_SCALED_SUM, {TUTTI_FLOAT64, 8}, TUTTI_SUM, true},
        {TUTTI_COMPLEX64, TUTTI_AVG, {TUTTI_COMPLEX64, 8}, TUTTI_SUM, false},
        {TUTTI_BFLOAT16, TUTTI_SUM, {TUTTI_FLOAT32, 4}, TUTTI_SUM, true},
        {TUTTI_FLOAT8_E4M3, TUTTI_PROD, {TUTTI_FLOAT32, 4}, TUTTI_PROD, true},
        {TUTTI_FLOAT16, TUTTI_MAX, {TUTTI_FLOAT16, 2}, TUTTI_MAX, false},
        {TUTTI_INT8, TUTTI_SUM, {TUTTI_INT8, 1}, TUTTI_SUM, false},
        {TUTTI_INT8, TUTTI_AVG, {TUTTI_FLOAT64, 8}, TUTTI_SUM, true},
        {TUTTI_UINT64, TUTTI_AVG, {TUTTI_UINT8, 16}, TUTTI_CUSTOM, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        reduction_spec_t spec = resolve(cases[i].type, cases[i].op, TUTTI_ORDER_RANKS, false);
        assert_int_equal(spec.input.type, cases[i].type);
        assert_int_equal(spec.output.size, type_infos[cases[i].type].size);
        assert_int_equal(spec.wire.type, cases[i].wire.type);
        assert_int_equal(spec.wire.size, cases[i].wire.size);
        assert_int_equal(spec.accumulator.size, cases[i].wire.size);
        assert_int_equal(spec.wire_op, cases[i].wire_op);
        assert_int_equal(spec.converts_input, cases[i].converts_input);
        assert_int_equal(spec.order, TUTTI_ORDER_RANKS);
        assert_true(spec.wire_is_accumulator);
    }
}

UNIT(only_16_bit_sums_in_a_free_order_may_round_on_the_way)
{
    reduction_spec_t spec = resolve(TUTTI_BFLOAT16, TUTTI_SUM, TUTTI_ORDER_ANY, true);
    assert_int_equal(spec.wire.type, TUTTI_BFLOAT16);
    assert_int_equal(spec.accumulator.type, TUTTI_FLOAT32);
    assert_false(spec.wire_is_accumulator || spec.converts_input);
    assert_int_equal(resolve(TUTTI_BFLOAT16, TUTTI_SUM, TUTTI_ORDER_SERIAL, true).wire.size, 4);
    assert_int_equal(resolve(TUTTI_FLOAT16, TUTTI_AVG, TUTTI_ORDER_ANY, true).wire.size, 4);
    assert_int_equal(resolve(TUTTI_FLOAT8_E5M2, TUTTI_SUM, TUTTI_ORDER_ANY, true).wire.size, 4);
}

UNIT(custom_elements_and_plain_bytes_travel_as_they_are)
{
    tutti_args_t custom = {.type = TUTTI_UINT8, .op = TUTTI_CUSTOM, .element_size = 12};
    reduction_spec_t spec = reduction_resolve(&custom, true);
    assert_int_equal(spec.wire.size, 12);
    assert_int_equal(spec.wire_op, TUTTI_CUSTOM);
    assert_false(spec.wire_is_accumulator || spec.converts_input);
    spec = reduction_resolve(&(tutti_args_t){.type = TUTTI_FLOAT16, .element_size = 1}, true);
    assert_int_equal(spec.wire.type, TUTTI_UINT8);
    assert_int_equal(spec.wire.size, 1);
}

static void check_cut(const reduction_spec_t *spec, size_t length, size_t max_bytes,
                      size_t alignment)
{
    fragments_t cut = fragments_cut(spec, length, max_bytes, alignment);
    assert_true(cut.count * cut.slice >= length);
    if (length * spec->wire.size <= max_bytes || cut.count == 1) {
        assert_int_equal(cut.count, 1);
        assert_int_equal(cut.slice, length);
        return;
    }
    size_t unit = round_up(max_size(alignment / spec->wire.size, 1), spec->granule);
    size_t longest = max_size(max_bytes / spec->wire.size / unit, 1) * unit;
    assert_int_equal(cut.slice % spec->granule, 0);
    assert_int_equal(cut.slice * spec->wire.size % alignment, 0);
    assert_in_range(cut.slice, 1, longest);
    /* One fragment fewer would not do, nor would shorter slices. */
    assert_true((cut.count - 1) * longest < length);
    assert_true(cut.count * (cut.slice - unit) < length);
}

UNIT(a_cut_has_the_fewest_and_most_equal_slices_that_obey_its_limits)
{
    for (size_t size = 1; size <= 16; size *= 4)
        for (size_t granule = 1; granule <= 32; granule *= 32) {
            reduction_spec_t spec = {.wire = {TUTTI_UINT8, size}, .granule = granule};
            for (size_t length = 0; length < 700; length++)
                for (size_t max_bytes = 10; max_bytes < 3000; max_bytes *= 4) {
                    check_cut(&spec, length, max_bytes, 1);
                    check_cut(&spec, length, max_bytes, 64);
                }
        }
}

/* Its length in that fragment, or -1 if it takes no part. */
static long slice_of(size_t length, size_t longest, size_t index)
{
    fragments_t cut = fragments_cut_pairwise(longest, 8);
    if (index >= cut.count || !fragments_reach(&cut, index, length))
        return -1;
    return (long)window_length(length, index * cut.slice, cut.slice);
}

UNIT(both_ends_cut_a_pairwise_block_alike_and_end_it_with_a_short_slice)
{
    for (size_t length = 0; length < 40; length++)
        for (size_t longest = length; longest < 50; longest++) {
            for (size_t index = 0; index < length / 8; index++)
                assert_int_equal(slice_of(length, longest, index), 8);
            assert_int_equal(slice_of(length, longest, length / 8), length % 8);
            assert_int_equal(slice_of(length, longest, length / 8 + 1), -1);
        }
}
