#include "team_lib/shm/steps.h"

/* A copy of less than this spends over a third of its time on getting started. */
#define USEFUL_PIECE_BYTES (16 * KIB)
/* A reduction needs a piece of every rank at once, so in a large team it settles for a page. */
#define MIN_REDUCED_PIECE_BYTES (4 * KIB)

/* Staging the first piece is time that nothing hides, and each further step costs about as much as
 * staging this many bytes. The sum is least for pieces near the geometric mean of this and the
 * block. Half or four times the figure made no difference beyond the noise. */
#define MIN_PIPELINED_BYTES (8 * KIB)

static size_t pipelined_piece(size_t block_bytes)
{
    size_t piece = MIN_PIPELINED_BYTES;
    while (2 * piece * piece <= block_bytes * MIN_PIPELINED_BYTES)
        piece *= 2;
    return piece;
}

static void choose_rounds(steps_t *steps, size_t area_bytes, size_t block_bytes)
{
    size_t piece = round_up(min_size(block_bytes, USEFUL_PIECE_BYTES), CACHE_LINE);
    if (steps->traits->reduces || piece * steps_piece_count(steps, true) <= area_bytes)
        return;
    steps->rounds = (int)divide_up((size_t)steps->size, area_bytes / piece);
    steps->window = (int)divide_up((size_t)steps->size, (size_t)steps->rounds);
}

static size_t longest_piece(const steps_t *steps, size_t area_bytes)
{
    size_t pieces = steps_piece_count(steps, steps_input_is_per_reader(steps));
    if (pieces <= 1)
        return area_bytes;
    if (steps->traits->reduces)
        area_bytes =
            min_size(max_size(area_bytes, pieces * MIN_REDUCED_PIECE_BYTES), MAX_AREA_BYTES);
    return area_bytes / pieces / CACHE_LINE * CACHE_LINE;
}

void steps_cut(steps_t *steps, const step_sizes_t *sizes)
{
    const tutti_args_t *args = steps->args;
    size_t longest_block = steps->in_slices ? divide_up(args->src.count, (size_t)steps->size)
                                            : max_size(args->src.count, args->dst.count);
    size_t block_bytes = longest_block * args->element_size;
    steps->window = steps->size;
    steps->rounds = 1;
    /* On a shared core, the root of a scatter waits for a turn of all ranks whenever its ring is
     * full. With four times the room, 8 ranks on 2 cores gain a third at 4 MiB. */
    bool scatters = steps->traits->from_root && steps_input_is_per_reader(steps);
    size_t area_bytes = scatters && sizes->oversubscribed
                            ? min_size(4 * sizes->area_bytes, MAX_AREA_BYTES)
                            : sizes->area_bytes;
    if (steps_input_is_per_reader(steps))
        choose_rounds(steps, area_bytes, block_bytes);
    size_t piece = longest_piece(steps, area_bytes);
    if (steps_go_one_way(steps) && !sizes->oversubscribed)
        piece = min_size(piece, pipelined_piece(block_bytes));
    steps->fragments = (fragments_t){.count = 1, .slice = longest_block};
    if (block_bytes > piece) {
        /* A reduction is made in one pass from all ranks' input, so no accumulator ever travels. */
        reduction_spec_t spec = reduction_resolve(args, false);
        spec.wire = spec.input;
        steps->fragments = fragments_cut(&spec, longest_block, piece, CACHE_LINE);
    }
    steps->fragments.count *= (size_t)steps->rounds;
}
