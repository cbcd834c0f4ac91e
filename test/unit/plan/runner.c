/* Plans as tasks, on host memory and on the stand-in device. */
#include "plan/runner.h"
#include "fake_team.h"
#include "unit.h"

static const tutti_memory_t memories[] = {TUTTI_MEMORY_HOST, TUTTI_MEMORY_CUDA};

/* ---- Calls on vectors of int32, in place ---- */

static int32_t value_of(int rank, size_t index, uint64_t sequence)
{
    return (int32_t)(hash_mix(sequence * FAKE_RANKS + (uint64_t)rank, index) % 1000);
}

/* `shape` has the collective, the memory, and the op or root. */
static void init_vectors(fake_call_t *calls, tutti_args_t shape, const char *algorithm,
                         size_t length, uint64_t sequence)
{
    size_t bytes = length * sizeof(int32_t);
    int32_t *values = test_malloc(bytes);
    for (int rank = 0; rank < FAKE_RANKS; rank++) {
        for (size_t i = 0; i < length; i++)
            values[i] = value_of(rank, i, sequence);
        tutti_args_t *args = &calls[rank].args;
        *args = shape;
        args->type = TUTTI_INT32;
        args->element_size = shape.op ? sizeof(int32_t) : 1;
        args->in_place = true;
        args->src = args->dst =
            (tutti_buffer_t){.base = fake_team_buffer(shape.memory, values, bytes),
                             .count = bytes / args->element_size};
        fake_team_init(&calls[rank], rank, algorithm, sequence);
    }
    test_free(values);
}

static void init_allreduce(fake_call_t *calls, tutti_memory_t memory, tutti_op_t op, size_t length,
                           uint64_t sequence)
{
    init_vectors(calls, (tutti_args_t){.collective = TUTTI_ALLREDUCE, .memory = memory, .op = op},
                 "ring", length, sequence);
}

static int32_t result_of(const fake_call_t *call, size_t index)
{
    if (call->args.collective == TUTTI_BROADCAST)
        return value_of(call->args.root, index, call->task.sequence);
    int32_t sum = 0;
    for (int rank = 0; rank < FAKE_RANKS; rank++)
        sum += value_of(rank, index, call->task.sequence);
    return call->args.op == TUTTI_AVG ? sum / FAKE_RANKS : sum;
}

static void finish_and_check(fake_call_t *calls, size_t count)
{
    fake_team_finish(calls, count);
    for (const fake_call_t *call = calls; call < calls + count; call++) {
        assert_int_equal(call->status, TUTTI_OK);
        size_t bytes = call->args.dst.count * call->args.element_size;
        int32_t *values = test_malloc(bytes);
        fake_team_free_buffer(call->args.memory, call->args.dst.base, values, bytes);
        for (size_t i = 0; i < bytes / sizeof(int32_t); i++)
            assert_int_equal(values[i], result_of(call, i));
        test_free(values);
    }
}

static void free_vectors(const fake_call_t *calls)
{
    for (int rank = 0; rank < FAKE_RANKS; rank++)
        fake_team_free_buffer(calls[rank].args.memory, calls[rank].args.dst.base, NULL, 0);
}

static void allreduce(tutti_memory_t memory, tutti_op_t op, size_t length)
{
    fake_call_t calls[FAKE_RANKS];
    init_allreduce(calls, memory, op, length, 0);
    fake_team_run(calls, FAKE_RANKS);
    finish_and_check(calls, FAKE_RANKS);
}

UNIT(a_plan_gives_the_right_result_in_any_number_of_fragments_on_either_memory)
{
    fake_team_open();
    for (size_t i = 0; i < COUNT_OF(memories); i++)
        for (size_t length = 1; length < 30000; length = 3 * length + 1) {
            allreduce(memories[i], TUTTI_SUM, length);
            allreduce(memories[i], TUTTI_AVG, length);
        }
    assert_in_range(fake_team.largest_message, FAKE_MESSAGE_BYTES / 2, FAKE_MESSAGE_BYTES);
    fake_team_close();
}

UNIT(a_plan_works_on_one_fragment_in_each_call)
{
    fake_team_open();
    allreduce(TUTTI_MEMORY_HOST, TUTTI_SUM, 30000);
    /* Between two deliveries, a fragment gets through one round of the ring: one slice. */
    assert_in_range(fake_team.most_work_in_a_call, 1, FAKE_MESSAGE_BYTES);
    fake_team_close();
}

UNIT(a_plan_sleeps_on_transfers_but_not_on_its_executor_or_with_work_left)
{
    fake_call_t calls[FAKE_RANKS];
    fake_team_open();
    init_allreduce(calls, TUTTI_MEMORY_HOST, TUTTI_SUM, 30000, 0);
    int steps = 0;
    while (steps < 100 && fake_team_step(&calls[0]))
        steps++;
    assert_int_equal(steps, USUAL_PIPELINE_SLOTS); /* one for each fragment in flight */
    fake_team_run(calls, FAKE_RANKS);
    finish_and_check(calls, FAKE_RANKS);

    init_allreduce(calls, TUTTI_MEMORY_CUDA, TUTTI_SUM, 30, 1);
    fake_team.device_is_stalled = true;
    for (int i = 0; i < 10; i++)
        assert_true(fake_team_step(&calls[0]));
    assert_false(calls[0].task.progressed);
    assert_int_equal(fake_team.transfer_count, 0);
    fake_team.device_is_stalled = false;
    fake_team_run(calls, FAKE_RANKS);
    finish_and_check(calls, FAKE_RANKS);
    fake_team_close();
}

/* Nine different plans, which is more than a team caches. */
static void init_many(fake_call_t *calls, tutti_memory_t memory)
{
    static const char *const algorithms[] = {"knomial", "chain", "scatter_allgather"};
    for (size_t slot = 0; slot < TUTTI_MAX_SLOTS; slot++)
        init_vectors(&calls[slot * FAKE_RANKS],
                     (tutti_args_t){.collective = TUTTI_BROADCAST,
                                    .memory = memory,
                                    .root = (int)(slot % FAKE_RANKS)},
                     algorithms[slot / FAKE_RANKS % 3], 10 + 100 * slot, slot);
}

UNIT(a_teams_plans_are_in_flight_together_and_end_in_any_order)
{
    static fake_call_t calls[TUTTI_MAX_SLOTS * FAKE_RANKS];
    fake_team_open();
    for (size_t i = 0; i < COUNT_OF(memories); i++) {
        init_many(calls, memories[i]);
        /* The first call is held up by a rank that has not begun it. */
        fake_team_run(calls + 1, COUNT_OF(calls) - 1);
        assert_int_equal(calls[1].status, TUTTI_IN_PROGRESS);
        finish_and_check(calls + FAKE_RANKS, COUNT_OF(calls) - FAKE_RANKS);
        fake_team_run(calls, FAKE_RANKS);
        finish_and_check(calls, FAKE_RANKS);
    }
    fake_team_close();
}

UNIT(repeated_calls_take_all_that_they_need_from_the_pools)
{
    static fake_call_t calls[TUTTI_MAX_SLOTS * FAKE_RANKS];
    fake_team_open();
    const plan_job_t *job = &fake_team.ranks[0].job;
    size_t idle_bytes = 0;
    for (int round = 0; round < 6; round++) {
        init_many(calls, TUTTI_MEMORY_HOST);
        assert_int_equal(job->workspaces.small.bytes, 0);
        fake_team_run(calls, COUNT_OF(calls));
        finish_and_check(calls, COUNT_OF(calls));
        assert_in_range(job->spare_plan_count, 1, TUTTI_MAX_SLOTS - CACHED_PLANS);
        assert_true(round < 3 || job->workspaces.small.bytes == idle_bytes);
        idle_bytes = job->workspaces.small.bytes;
    }
    assert_true(idle_bytes > 0);
    for (size_t length = 5000; length > 0; length /= 2)
        allreduce(TUTTI_MEMORY_CUDA, TUTTI_SUM, length == 5000 ? 3 * 256 * 8 : length);
    assert_int_equal(fake_team.device_allocations, FAKE_RANKS);
    fake_team_close();
}

UNIT(a_burst_of_calls_leaves_a_bounded_pool)
{
    enum { CALLS = 10000 };
    static char vector[4 * MIB];
    fake_call_t *calls = test_calloc(CALLS, sizeof(*calls));
    fake_team_open();
    fake_team.ranks[0].transport.link.message_bytes = MIB;
    for (int i = 0; i < CALLS; i++) {
        tutti_buffer_t buffer = {.base = vector, .count = i % 100 ? 1000 : sizeof(vector)};
        calls[i].args = (tutti_args_t){.collective = TUTTI_REDUCE,
                                       .memory = TUTTI_MEMORY_HOST,
                                       .type = TUTTI_INT8,
                                       .op = TUTTI_SUM,
                                       .root = i % FAKE_RANKS,
                                       .src = buffer,
                                       .dst = buffer,
                                       .element_size = 1};
        fake_team_init(&calls[i], 0, i % 2 ? "chain" : "direct", (uint64_t)i);
    }
    fake_team_finish(calls, CALLS);
    const plan_job_t *job = &fake_team.ranks[0].job;
    assert_in_range(job->workspaces.small.bytes, 1, 5 * MIB);
    assert_in_range(job->workspaces.large.bytes, 1, 33 * MIB);
    assert_in_range(job->spare_plan_count, 1, TUTTI_MAX_SLOTS);
    fake_team_close();
    test_free(calls);
}

/* ---- Alltoallv, in place ---- */

typedef struct {
    size_t counts[FAKE_RANKS][FAKE_RANKS], offsets[FAKE_RANKS][FAKE_RANKS];
    fake_call_t calls[FAKE_RANKS];
} exchange_t;

static char byte_of(int from, int to, size_t index)
{
    return (char)(index % 251 + (size_t)(7 * from + 31 * to));
}

static size_t extent_of(const exchange_t *exchange, int rank)
{
    return exchange->offsets[rank][FAKE_RANKS - 1] + exchange->counts[rank][FAKE_RANKS - 1];
}

static void init_exchange(exchange_t *exchange, tutti_memory_t memory)
{
    for (int rank = 0; rank < FAKE_RANKS; rank++) {
        const size_t *counts = exchange->counts[rank];
        size_t *offsets = exchange->offsets[rank];
        tutti_buffer_t buffer = {.counts = counts, .offsets = offsets, .per_rank = true};
        for (int peer = 0; peer < FAKE_RANKS; peer++) {
            offsets[peer] = peer ? offsets[peer - 1] + counts[peer - 1] : 0;
            buffer.count = max_size(buffer.count, counts[peer]);
        }
        char *bytes = test_malloc(extent_of(exchange, rank));
        for (int peer = 0; peer < FAKE_RANKS; peer++)
            for (size_t i = 0; i < counts[peer]; i++)
                bytes[offsets[peer] + i] = byte_of(rank, peer, i);
        buffer.base = fake_team_buffer(memory, bytes, extent_of(exchange, rank));
        test_free(bytes);
        exchange->calls[rank].args = (tutti_args_t){.collective = TUTTI_ALLTOALLV,
                                                    .memory = memory,
                                                    .in_place = true,
                                                    .needs_input_copy = true,
                                                    .src = buffer,
                                                    .dst = buffer,
                                                    .element_size = 1};
        fake_team_init(&exchange->calls[rank], rank, "pairwise", 0);
    }
}

static void run_and_check_exchange(exchange_t *exchange, tutti_memory_t memory)
{
    init_exchange(exchange, memory);
    fake_team_run(exchange->calls, FAKE_RANKS);
    fake_team_finish(exchange->calls, FAKE_RANKS);
    for (int rank = 0; rank < FAKE_RANKS; rank++) {
        const fake_call_t *call = &exchange->calls[rank];
        assert_int_equal(call->status, TUTTI_OK);
        char *bytes = test_malloc(extent_of(exchange, rank));
        fake_team_free_buffer(memory, call->args.dst.base, bytes, extent_of(exchange, rank));
        size_t wrong = 0;
        for (int peer = 0; peer < FAKE_RANKS; peer++)
            for (size_t i = 0; i < exchange->counts[rank][peer]; i++)
                wrong += bytes[exchange->offsets[rank][peer] + i] != byte_of(peer, rank, i);
        assert_int_equal(wrong, 0);
        test_free(bytes);
    }
}

UNIT(whole_blocks_travel_as_one_message_but_are_copied_in_pieces)
{
    exchange_t exchange = {.counts = {{5 * MIB + 3, 3 * MIB, 0}, {3 * MIB, 0, 7}, {0, 7, MIB}}};
    fake_team_open();
    run_and_check_exchange(&exchange, TUTTI_MEMORY_HOST);
    assert_int_equal(fake_team.largest_message, 3 * MIB);
    assert_in_range(fake_team.most_work_in_a_call, 1, 2 * MIB);
    fake_team_close();
}

UNIT(blocks_of_a_device_pass_through_bounded_bounce_buffers_whatever_their_lengths)
{
    enum { FULL = FAKE_MESSAGE_BYTES };
    static const size_t lengths[] = {0, 1, FULL - 1, FULL, FULL + 1, 2 * FULL, 9 * FULL + 5};
    fake_team_open();
    for (size_t i = 0; i < COUNT_OF(lengths); i++)
        for (size_t j = 0; j < COUNT_OF(lengths); j++) {
            size_t a = lengths[i];
            size_t b = lengths[j];
            exchange_t exchange = {.counts = {{3, a, b}, {a, 5 * FULL, 0}, {b, 0, 1}}};
            run_and_check_exchange(&exchange, TUTTI_MEMORY_CUDA);
        }
    assert_int_equal(fake_team.largest_message, FULL);
    fake_team_close();
}

/* ---- Failures ---- */

UNIT(blocks_of_a_device_that_differ_by_whole_fragments_are_a_mismatch)
{
    enum { SHORT = 2 * FAKE_MESSAGE_BYTES, LONG = 5 * FAKE_MESSAGE_BYTES };
    exchange_t exchange = {.counts = {{1, SHORT, 1}, {LONG, 1, 1}, {1, 1, 1}}};
    fake_team_open();
    init_exchange(&exchange, TUTTI_MEMORY_CUDA);
    fake_team_run(exchange.calls, FAKE_RANKS);
    assert_true(exchange.calls[0].status != TUTTI_OK && exchange.calls[1].status != TUTTI_OK);
    assert_int_equal(fake_team.failed_transfer.status, TUTTI_ERR_MISMATCH);
    assert_int_equal(fake_team.failed_transfer.bytes,
                     fake_team.failed_transfer.peer == 0 ? LONG : SHORT);
    assert_in_range(fake_team.failed_transfer.peer_bytes, SHORT, LONG);
    fake_team_finish(exchange.calls, FAKE_RANKS);
    free_vectors(exchange.calls);
    fake_team_close();
}

UNIT(a_plan_with_a_failed_transfer_drops_the_others_and_never_succeeds)
{
    fake_call_t calls[FAKE_RANKS];
    fake_team_open();
    fake_team.awaits_word_of_failures = true;
    init_allreduce(calls, TUTTI_MEMORY_HOST, TUTTI_SUM, 30000, 0);
    fake_team_run(calls, 1);
    fake_team.transfers[fake_team.transfer_count - 1].transfer->status = TUTTI_ERR_PEER_LOST;
    for (int i = 0; i < 3; i++) {
        calls[0].woken = true;
        fake_team_run(calls, 1);
        assert_int_equal(calls[0].status, TUTTI_IN_PROGRESS);
    }
    assert_int_equal(fake_team.failures, 1);
    assert_int_equal(fake_team.failed_transfer.status, TUTTI_ERR_PEER_LOST);
    assert_int_equal(fake_team.transfer_count, 0);
    fake_team_finish(calls, FAKE_RANKS);
    free_vectors(calls);
    fake_team_close();
}

/* The stand-in aborts if memory is freed while it has work on it. */
UNIT(an_error_of_the_executor_fails_the_call_and_leaves_no_work_behind)
{
    for (int work = 1; work < 40; work++) {
        fake_call_t calls[FAKE_RANKS];
        fake_team_open();
        init_allreduce(calls, TUTTI_MEMORY_CUDA, TUTTI_AVG, 1000, 0);
        fake_team.device_work_until_error = work;
        fake_team_run(calls, FAKE_RANKS);
        assert_int_equal(fake_team.failures, 1);
        assert_string_equal(fake_team.error, "could not run allreduce with ring: the device broke");
        fake_team_finish(calls, FAKE_RANKS);
        free_vectors(calls);
        fake_team_close();
    }
}

UNIT(the_scratch_of_a_cancelled_call_is_kept_until_its_stream_has_drained)
{
    fake_call_t stuck[FAKE_RANKS];
    fake_call_t later[FAKE_RANKS];
    fake_team_open();
    init_allreduce(stuck, TUTTI_MEMORY_CUDA, TUTTI_AVG, 1000, 0);
    fake_team.device_is_stalled = true;
    fake_team_step(&stuck[0]);
    fake_team_finish(stuck, FAKE_RANKS);
    init_allreduce(later, TUTTI_MEMORY_CUDA, TUTTI_AVG, 1000, 1);
    assert_int_equal(fake_team.device_allocations, FAKE_RANKS + 1);
    assert_int_equal(fake_team.device_releases, 0);
    fake_team.device_is_stalled = false;
    fake_team_run(later, FAKE_RANKS);
    finish_and_check(later, FAKE_RANKS);
    /* Each call queries the event once. */
    for (int i = 0; i < 3; i++)
        allreduce(TUTTI_MEMORY_CUDA, TUTTI_AVG, 1000);
    assert_null(fake_team.ranks[0].job.workspaces.cancelled);
    free_vectors(stuck);
    fake_team_close();
}
