/* The verifier proves every plan, and rejects damaged ones. */
#include "plan/cost.h"
#include "plan/hierarchy.h"
#include "plan/layout.h"
#include "plan/link.h"
#include "plan/verify.h"
#include "unit.h"
#include "utils/text.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments declare variables */
#define FOR_EACH_PLAN(algorithm, collective)                                                       \
    for (const plan_algorithm_t *algorithm = plan_algorithms; algorithm->name; algorithm++)        \
        for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) \
            if (algorithm->collectives & TUTTI_BIT(collective) &&                                  \
                !collective_traits[collective].point_to_point)
/* NOLINTEND(bugprone-macro-parentheses) */

static void prove(const plan_algorithm_t *algorithm, tutti_collective_t collective, int size,
                  uint64_t seed)
{
    static const int radices[] = {2, 3, 4, 5, 8, 64};
    tutti_reason_t reason;
    plan_t shape = {collective, 0, size,
                    collective_traits[collective].rooted ? (int)(hash_mix(seed, 1) % (uint64_t)size)
                                                         : 0,
                    .radix = radices[seed % COUNT_OF(radices)]};
    if (!verify_algorithm(algorithm, &shape, &reason))
        fail_msg("%s by %s on %d ranks, root %d, radix %d: %s", collective_traits[collective].name,
                 algorithm->name, size, shape.root, shape.radix, reason.text);
}

UNIT(plans_are_right_for_1_to_64_ranks)
{
    FOR_EACH_PLAN (algorithm, collective)
        for (int size = 1; size <= 64; size++)
            for (int variant = 0;
                 variant < (algorithm->has_radix || collective_traits[collective].rooted ? 6 : 1);
                 variant++)
                prove(algorithm, collective, size, 6 * (uint64_t)size + (uint64_t)variant);
}

UNIT(plans_are_right_for_a_sample_up_to_1025_ranks)
{
    uint64_t seed = 0;
    FOR_EACH_PLAN (algorithm, collective) {
        /* The largest size takes seconds, so one collective stands for the others that it serves.
         */
        if (algorithm->collectives % TUTTI_BIT(collective) == 0)
            prove(algorithm, collective, 1025, ++seed);
        for (int sample = 0; sample < 2; sample++, seed++)
            prove(algorithm, collective, 65 + (int)(hash_mix(seed, 2) % (sample ? 500 : 100)),
                  seed);
    }
}

typedef enum { DROP, DOUBLE, MOVE_LATER } damage_t;

/* False if that would change nothing that matters. */
static bool damage(plan_t *plan, int index, damage_t kind)
{
    step_t *step = &plan->steps[index];
    size_t from_here = (size_t)(plan->step_count - index) * sizeof(*step);
    if (kind == DROP) {
        memmove(step, step + 1, from_here - sizeof(*step));
        plan->step_count--;
    } else if (kind == DOUBLE) {
        /* Doing a reduction again is harmless unless its target is among its sources. */
        bool accumulates = false;
        for (int i = 0; i < step->source_count; i++)
            accumulates |= step->source_count > 1 && memcmp(&plan->sources[step->first_source + i],
                                                            &step->place, sizeof(place_t)) == 0;
        if (step->kind == STEP_REDUCE && !accumulates)
            return false;
        plan->steps = realloc(plan->steps,
                              (size_t)(plan->step_capacity = ++plan->step_count) * sizeof(*step));
        assert_non_null(plan->steps);
        memmove(&plan->steps[index + 1], &plan->steps[index], from_here);
    } else {
        step_t moved = *step;
        if (step->kind == STEP_REDUCE || step->round == plan->steps[plan->step_count - 1].round)
            return false;
        moved.round = plan->steps[plan->step_count - 1].round;
        for (; step + 1 < plan->steps + plan->step_count && (step[1].round < moved.round); step++)
            step[0] = step[1];
        *step = moved;
    }
    return true;
}

enum { RANKS = 6 };

static void build_all(plan_t *plans, const plan_algorithm_t *algorithm,
                      tutti_collective_t collective)
{
    for (int rank = 0; rank < RANKS; rank++) {
        plans[rank] = (plan_t){collective, rank, RANKS,
                               collective_traits[collective].rooted ? 2 : 0, .radix = 2};
        assert_true(plan_build(&plans[rank], algorithm));
    }
}

UNIT(the_verifier_rejects_any_dropped_doubled_or_reordered_step)
{
    int rejected[3] = {0};
    FOR_EACH_PLAN (algorithm, collective) {
        plan_t plans[RANKS];
        tutti_reason_t reason;
        build_all(plans, algorithm, collective);
        for (plan_t *plan = plans; plan < plans + RANKS; plan++)
            for (int index = 0; index < plan->step_count; index++)
                for (damage_t kind = DROP; kind <= MOVE_LATER; kind++) {
                    bool damaged = damage(plan, index, kind);
                    if (damaged && verify_plans(plans, algorithm->order, &reason))
                        fail_msg("%s by %s passes with damage %d to step %d of rank %d",
                                 collective_traits[collective].name, algorithm->name, kind, index,
                                 plan->rank);
                    rejected[kind] += damaged;
                    assert_true(plan_build(plan, algorithm));
                }
        assert_true(verify_plans(plans, algorithm->order, &reason));
        for (int rank = 0; rank < RANKS; rank++)
            plan_free(&plans[rank]);
    }
    assert_true(rejected[DROP] > 500 && rejected[DOUBLE] > 500 && rejected[MOVE_LATER] > 100);
}

UNIT(the_verifier_rejects_swapped_operands_and_a_looser_order)
{
    plan_t plans[RANKS];
    tutti_reason_t reason;
    build_all(plans,
              &plan_algorithms[plan_algorithm_by_name("recursive_doubling", TUTTI_ALLREDUCE)],
              TUTTI_ALLREDUCE);
    assert_true(verify_plans(plans, TUTTI_ORDER_RANKS, &reason));
    assert_false(verify_plans(plans, TUTTI_ORDER_SERIAL, &reason));
    plan_t *plan = &plans[RANKS - 1];
    const step_t *reduce = plan->steps;
    while (reduce->source_count != 2)
        reduce++;
    place_t *operands = &plan->sources[reduce->first_source];
    place_t left = operands[0];
    operands[0] = operands[1];
    operands[1] = left;
    assert_false(verify_plans(plans, TUTTI_ORDER_RANKS, &reason));
    for (int rank = 0; rank < RANKS; rank++)
        plan_free(&plans[rank]);
}

static bool is_proven(const char *name, tutti_order_t order, bool compresses, const char *fault)
{
    plan_t plans[RANKS];
    tutti_reason_t reason;
    build_all(plans, &plan_algorithms[plan_algorithm_by_name(name, TUTTI_ALLREDUCE)],
              TUTTI_ALLREDUCE);
    plans[0].compresses = compresses;
    bool proven = verify_plans(plans, order, &reason);
    assert_true(proven || strstr(reason.text, fault));
    for (int rank = 0; rank < RANKS; rank++)
        plan_free(&plans[rank]);
    return proven;
}

UNIT(the_verifier_tells_the_balanced_tree_from_other_brackets)
{
    assert_true(is_proven("halving", TUTTI_ORDER_TREE, false, ""));
    assert_false(is_proven("halving", TUTTI_ORDER_SERIAL, false, "serially"));
    assert_false(is_proven("serial_chain", TUTTI_ORDER_TREE, false, "balanced tree"));
    assert_false(is_proven("direct", TUTTI_ORDER_TREE, false, "balanced tree"));
}

UNIT(the_verifier_rejects_a_third_quantisation)
{
    assert_true(is_proven("direct", TUTTI_ORDER_SERIAL, true, ""));
    assert_false(is_proven("ring", TUTTI_ORDER_ANY, true, "quantises a partial sum"));
}

static cost_t cost_of(const char *name, tutti_collective_t collective, int size)
{
    cost_t cost;
    assert_true(cost_measure(&plan_algorithms[plan_algorithm_by_name(name, collective)], collective,
                             size, 2, &cost));
    return cost;
}

UNIT(the_circulant_plans_take_log_n_rounds_and_the_least_volume)
{
    for (int size = 2, rounds = 1; size <= 300; size++) {
        rounds += size > 1 << rounds;
        for (int i = 0; i < 2; i++) {
            cost_t cost = cost_of("circulant", i ? TUTTI_ALLGATHER : TUTTI_REDUCE_SCATTER, size);
            assert_int_equal(cost.rounds, rounds);
            assert_int_equal((int)cost.peak_blocks, size - 1);
        }
    }
}

UNIT(the_model_trades_rounds_for_volume_as_calls_grow)
{
    cost_t doubling = cost_of("recursive_doubling", TUTTI_ALLREDUCE, 64);
    cost_t circulant = cost_of("circulant", TUTTI_ALLREDUCE, 64);
    assert_true(cost_seconds(&doubling, &cost_network, 8) <
                cost_seconds(&circulant, &cost_network, 8));
    assert_true(cost_seconds(&doubling, &cost_network, MIB) >
                cost_seconds(&circulant, &cost_network, MIB));
}

UNIT(alltoall_sends_slices_of_16_kib_to_192_ranks_at_any_radix)
{
    for (int radix = 2; radix <= 64; radix *= 2)
        assert_true(layout_slice_bytes(&cost_shared_memory, TUTTI_ALLTOALL, 192, radix) >=
                    16 * KIB);
}

UNIT(the_estimates_for_a_large_team_are_close_to_its_real_plans)
{
    enum { SIZE = 5000 };
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        if (collective_traits[collective].point_to_point)
            continue;
        cost_menu_t menu;
        assert_true(cost_menu_fill(&menu, collective, SIZE));
        for (const cost_entry_t *entry = menu.entries; entry < menu.entries + menu.count; entry++) {
            /* A reduce-scatter has no other plan for the tree order, so no choice rests on it. */
            if (entry->algorithm->order == TUTTI_ORDER_TREE &&
                !collective_traits[collective].is_vector)
                continue;
            cost_t real;
            assert_true(cost_measure(entry->algorithm, collective, SIZE, entry->cost.radix, &real));
            for (size_t bytes = 8; bytes <= 1024 * MIB; bytes *= 512) {
                double ratio = cost_seconds(&entry->cost, &cost_network, bytes) /
                               cost_seconds(&real, &cost_network, bytes);
                if (ratio < 0.9 || ratio > 1.1)
                    fail_msg("%s of collective %d is off by a factor of %g", entry->algorithm->name,
                             collective, ratio);
            }
        }
    }
}

/* ---- Links, and what follows from them ---- */

static void assert_link(const char *text, const char *expected)
{
    tutti_link_t link = cost_network;
    tutti_reason_t reason = {""};
    char figures[LINK_TEXT_BYTES];
    if (!link_parse(&link, text, &(unsigned){0}, &reason))
        fail_msg("\"%s\": %s", text, reason.text);
    link_format(&link, figures);
    if (!strstr(figures, expected))
        fail_msg("\"%s\" gives %s", text, figures);
}

UNIT(a_link_is_read_as_people_type_it)
{
    static const char plain[] = "latency=2us bandwidth=50GB/s per-message=0.5us capacity=4";
    static const char *const lines[] = {
        plain, "latency=2us bandwidth=50G per-message=0.5us capacity=4",
        "Capacity=4,LATENCY=2US,Per_Message=500ns,bandwidth=50g",
        "  latency = 2 us , bandwidth = 50 GB/s;\tper-message =.5 \xc2\xb5s capacity= 4,\r\n",
        "latency=0.002 ms bandwidth=400 Gbit/s per-message=500 nsec capacity=4"};
    for (size_t i = 0; i < COUNT_OF(lines); i++)
        assert_link(lines[i], plain);
    static const char *const rates[] = {"100Gb/s",  "100Gbps",     "100gbit",     "12.5GBps",
                                        "12500 MB", "12500000000", "0.1 Tbits/s", "12.5 gbytes/s"};
    for (size_t i = 0; i < COUNT_OF(rates); i++) {
        char line[64];
        text_format(line, sizeof(line), "bandwidth=%s", rates[i]);
        assert_link(line, "latency=5us bandwidth=12.5GB/s per-message=5us");
    }
    assert_link("bandwidth=1GiB/s latency=0", "latency=0us bandwidth=1.07GB/s");
    assert_link("bandwidth=10k", "bandwidth=0.00001GB/s");
}

UNIT(a_link_that_could_be_misread_is_refused_with_the_cause)
{
    static const char *const cases[][2] = {
        {"latency=2", "with its unit"},        {"latency=-1us", "\"-1us\""},
        {"latency=0,5us", "\"0,5us\""},        {"latency= capacity=2", "latency takes"},
        {"latency=1h", "up to 10s"},           {"latency 2us", "expected latency="},
        {"bandwith=1G", "\"bandwith=1G\""},    {"bandwidth=100gb/s", "100Gbit/s"},
        {"bandwidth=50", "10 kB/s or more"},   {"bandwidth=1e9", "\"1e9\""},
        {"capacity=0", "from 1 up"},           {"capacity=2.5", "whole number"},
        {"capacity=2 capacity=3", "one value"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tutti_reason_t reason = {""};
        if (link_parse(&(tutti_link_t){0}, cases[i][0], &(unsigned){0}, &reason) ||
            !strstr(reason.text, cases[i][1]))
            fail_msg("\"%s\" gives \"%s\"", cases[i][0], reason.text);
    }
}

static hierarchy_algorithm_t choice_of(tutti_collective_t collective, int rails, int capacity,
                                       size_t bytes)
{
    hierarchy_shape_t shape = {.ranks = 64, .domains = 8, .rails = rails, .link = cost_network};
    hierarchy_menu_t menu;
    shape.link.per_byte = 1 / 125e6;
    shape.link.capacity = capacity;
    assert_true(hierarchy_menu_fill(&menu, &shape, collective));
    return hierarchy_choose(&menu, bytes);
}

UNIT(large_calls_are_split_where_several_ranks_of_every_host_can_use_the_network)
{
    for (tutti_collective_t collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        if (!hierarchy_serves(HIERARCHY_SPLIT, collective))
            continue;
        assert_int_equal(choice_of(collective, 8, 4, 64 * MIB), HIERARCHY_SPLIT);
        assert_int_equal(choice_of(collective, 8, 4, 64), HIERARCHY_LEADERS);
        assert_int_equal(choice_of(collective, 8, 1, 64 * MIB), HIERARCHY_LEADERS);
        assert_int_not_equal(choice_of(collective, 1, 4, 64 * MIB), HIERARCHY_SPLIT);
    }
}
