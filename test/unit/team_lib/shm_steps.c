/* How the shm library cuts its calls, counted for teams as large as real hosts. */
#include "team_lib/shm/steps.h"
#include "unit.h"

enum { MAX_SIZE = 192 };

static const int sizes[] = {2, 3, 8, 17, 18, 64, 97, MAX_SIZE};
static const step_sizes_t machines[] = {
    {64 * KIB, false}, {256 * KIB, false}, {256 * KIB, true}, {MAX_AREA_BYTES, false}};

static tutti_args_t args_of(tutti_collective_t collective, size_t count, int root)
{
    const collective_traits_t *traits = &collective_traits[collective];
    return (tutti_args_t){collective,
                          .type = TUTTI_UINT8,
                          .op = traits->reduces ? TUTTI_SUM : 0,
                          .root = root,
                          .src = {.count = count, .per_rank = traits->src == SHAPE_BLOCKS},
                          .dst = {.count = count, .per_rank = traits->dst == SHAPE_BLOCKS},
                          .element_size = 1};
}

static steps_t cut(const tutti_args_t *args, int rank, int size, bool in_slices,
                   const step_sizes_t *machine)
{
    steps_t steps = {args, traits_of(args), rank, size, .in_slices = in_slices};
    steps_cut(&steps, machine);
    return steps;
}

static void check_pieces(tutti_collective_t collective, int size, bool in_slices,
                         const step_sizes_t *machine)
{
    const collective_traits_t *traits = &collective_traits[collective];
    bool needs_all_ranks = traits->reduces && (in_slices || traits->src == SHAPE_BLOCKS);
    for (size_t block = 1; block <= 64 * MIB; block = block * 3 + 1) {
        tutti_args_t args = args_of(collective, in_slices ? block * (size_t)size : block, 0);
        steps_t steps = cut(&args, 0, size, in_slices, machine);
        step_t step = step_of(&steps, 0, false);
        /* Pieces are equal, so one byte too many for a piece makes two of half the size. */
        size_t useful = needs_all_ranks                 ? 2 * KIB
                        : traits->rooted && block < MIB ? 4 * KIB
                                                        : 8 * KIB;
        assert_true(steps.fragments.slice >= min_size(block, useful));
        assert_true(steps.fragments.slice >= 16 * KIB || block < MIB || needs_all_ranks ||
                    step.per_reader);
        assert_true(step.bytes <= MAX_AREA_BYTES);
        if (!needs_all_ranks && !machine->oversubscribed)
            assert_true(step.bytes <= machine->area_bytes);
    }
}

UNIT(shm_steps_keep_pieces_useful_and_staging_bounded_up_to_192_ranks)
{
    for (size_t machine = 0; machine < COUNT_OF(machines); machine++)
        for (int size = 2; size <= MAX_SIZE; size++)
            for (tutti_collective_t collective = TUTTI_BROADCAST; collective <= TUTTI_SCATTER;
                 collective++) {
                check_pieces(collective, size, false, &machines[machine]);
                if (collective == TUTTI_ALLREDUCE || collective == TUTTI_REDUCE)
                    check_pieces(collective, size, true, &machines[machine]);
            }
}

static bool is_among(ranks_t ranks, int rank, int size)
{
    return (rank - ranks.first + size) % size < ranks.count;
}

/* Follows one writer through an alltoall. */
static void check_rounds(const tutti_args_t *args, int writer, int size,
                         const step_sizes_t *machine)
{
    steps_t steps = cut(args, writer, size, false, machine);
    size_t served[MAX_SIZE] = {0};
    for (size_t fragment = 0; fragment < steps.fragments.count; fragment++) {
        step_t step = step_of(&steps, fragment, false);
        bool is_taken[MAX_SIZE] = {false};
        for (int i = 0; i < step.peers.count; i++) {
            int reader = ranks_at(step.peers, i, size);
            steps_t theirs = steps;
            theirs.rank = reader;
            assert_true(is_among(step_of(&theirs, fragment, false).peers, writer, size));
            assert_true(is_among(step_readers(&steps, &step), reader, size));
            span_t span = step_span(&steps, &step, &args->src, reader);
            assert_int_equal(span.start, (size_t)reader * args->src.count + served[reader]);
            served[reader] += span.bytes;
            if (reader == writer)
                continue;
            size_t offset = step_piece_offset(&steps, &step, writer, reader);
            assert_true(offset + span.bytes <= step.bytes && !is_taken[offset / step.stride]);
            is_taken[offset / step.stride] = true;
        }
    }
    for (int reader = 0; reader < size; reader++)
        assert_int_equal(served[reader], args->src.count);
}

UNIT(shm_steps_serve_each_pair_of_an_alltoall_once_and_both_ways_together)
{
    const size_t blocks[] = {1, 1000, 16 * KIB, 50001};
    for (size_t machine = 0; machine < COUNT_OF(machines); machine++)
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            for (size_t block = 0; block < COUNT_OF(blocks); block++) {
                tutti_args_t args = args_of(TUTTI_ALLTOALL, blocks[block], 0);
                for (int writer = 0; writer < sizes[i]; writer++)
                    check_rounds(&args, writer, sizes[i], &machines[machine]);
            }
}

/* A writer reuses its staging once its readers have released it, so none may be left out. */
UNIT(shm_steps_name_exactly_the_ranks_that_read_a_writer)
{
    enum { SIZE = 5 };
    for (tutti_collective_t collective = TUTTI_BROADCAST; collective <= TUTTI_SCATTER; collective++)
        for (int phase = 0;
             phase < (collective == TUTTI_ALLREDUCE || collective == TUTTI_REDUCE ? 3 : 1); phase++)
            for (int pair = 0; pair < SIZE * SIZE; pair++) {
                int writer = pair / SIZE;
                int reader = pair % SIZE;
                tutti_args_t args = args_of(collective, KIB, 3);
                steps_t steps = cut(&args, writer, SIZE, phase > 0, &machines[0]);
                if (reader != writer)
                    assert_int_equal(is_among(steps_readers(&steps, phase == 2), reader, SIZE),
                                     steps_flow(&steps, phase == 2, writer, reader));
            }
}
