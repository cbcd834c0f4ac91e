/* How `share` and `slices` cut a call into steps, and who reads what at each. All of it follows
 * from the arguments and from figures that the team has agreed on, so it is the same on every rank,
 * wherever each puts its data.
 *
 * A *piece* is what one reader takes from one writer at a step. A *fragment* is the data that moves
 * together: with `share` in one step, and with `slices` in two, of input and of results.
 *
 * In an alltoall or scatter, a step with a piece for every rank of a large team would make them
 * tiny. So each fragment serves one *round* of pairs: those whose ranks add up, modulo the team's
 * size, to a number in that round's window. Both ranks of a pair are in the same round, which keeps
 * a call in place right. */
#ifndef TEAM_LIB_SHM_STEPS_H
#define TEAM_LIB_SHM_STEPS_H

#include "coll/fragments.h"
#include "coll/traits.h"
#include "team_lib/shm/shm.h"

typedef struct {
    const tutti_args_t *args;
    const collective_traits_t *traits;
    int rank, size;
    int window, rounds;    /* without rounds, the team's size and 1 */
    fragments_t fragments; /* its count is for all rounds */
    uint64_t first_step;
    bool in_slices;
} steps_t;

typedef struct {
    uint64_t number;
    size_t fragment;
    size_t index;    /* of its pieces within their blocks */
    ranks_t peers;   /* that this rank has to do with, perhaps with itself among them */
    bool of_results; /* the second step of slices */
    bool per_reader; /* each reader has a piece of its own */
    size_t stride;   /* between those pieces, in bytes, unless they are in the caller's buffer */
    size_t bytes;    /* of all that a writer stages */
} step_t;

typedef struct {
    size_t start, bytes;
} span_t;

/* Sets `window`, `rounds` and `fragments`. */
void steps_cut(steps_t *steps, const step_sizes_t *sizes);

/* Whether each rank only writes or only reads, so that a reader idles until a fragment is staged.
 */
static inline bool steps_go_one_way(const steps_t *steps)
{
    return steps->traits->rooted && !steps->in_slices;
}

/* Whether `reader` takes anything from `writer`, which may be itself. */
static inline bool steps_flow(const steps_t *steps, bool of_results, int writer, int reader)
{
    if (steps->traits->from_root)
        return writer == steps->args->root;
    if (steps->traits->to_root)
        return reader == steps->args->root || (steps->in_slices && !of_results);
    if (steps->traits->is_prefix)
        return writer < collective_contributors(steps->args->collective, reader, steps->size);
    return true;
}

/* The ranks that read this one's input or results, in any round. It may be among them itself. */
static inline ranks_t steps_readers(const steps_t *steps, bool of_results)
{
    const collective_traits_t *traits = steps->traits;
    int root = steps->args->root;
    if (steps->size == 1 || (traits->from_root && steps->rank != root))
        return (ranks_t){0, 0};
    if (traits->to_root && (of_results || !steps->in_slices))
        return (ranks_t){root, steps->rank != root};
    if (traits->is_prefix)
        return (ranks_t){steps->rank + 1, steps->size - steps->rank - 1};
    return (ranks_t){0, steps->size};
}

static inline bool steps_input_is_per_reader(const steps_t *steps)
{
    return steps->in_slices || steps->args->src.per_rank;
}

/* A writer stages no piece for itself, though with rounds it leaves the room. */
static inline size_t steps_piece_count(const steps_t *steps, bool per_reader)
{
    return per_reader ? (size_t)steps->window - (steps->rounds == 1) : 1;
}

static inline step_t step_of(const steps_t *steps, size_t fragment, bool of_results)
{
    step_t step = {.number = steps->first_step +
                             (steps->in_slices ? 2 * fragment + of_results : fragment),
                   .fragment = fragment,
                   .index = fragment,
                   .peers = {steps->rank, steps->size}, /* so that readers spread out */
                   .of_results = of_results,
                   .per_reader = steps_input_is_per_reader(steps) && !of_results,
                   .stride = steps->fragments.slice * steps->args->element_size};
    if (UNLIKELY(steps->rounds > 1)) {
        int first_sum = (int)(fragment % (size_t)steps->rounds) * steps->window;
        step.index = fragment / (size_t)steps->rounds;
        step.peers = (ranks_t){(first_sum + steps->size - steps->rank) % steps->size,
                               min_int(steps->window, steps->size - first_sum)};
    }
    size_t pieces = steps_piece_count(steps, step.per_reader);
    if (step.stride * pieces > CELL_PAYLOAD)
        step.stride = round_up(step.stride, CACHE_LINE);
    step.bytes = step.stride * pieces;
    return step;
}

static inline step_t step_numbered(const steps_t *steps, uint64_t number)
{
    size_t index = number - steps->first_step;
    return steps->in_slices ? step_of(steps, index / 2, index % 2) : step_of(steps, index, false);
}

static inline bool step_is_in_cell(const step_t *step)
{
    return step->bytes <= CELL_PAYLOAD;
}

static inline ranks_t step_readers(const steps_t *steps, const step_t *step)
{
    return steps->rounds > 1 ? step->peers : steps_readers(steps, step->of_results);
}

/* Where the piece for `reader` lies in what `writer` has staged. */
static inline size_t step_piece_offset(const steps_t *steps, const step_t *step, int writer,
                                       int reader)
{
    if (!step->per_reader)
        return 0;
    int place = steps->rounds > 1 ? (writer + reader) % steps->size % steps->window
                                  : reader - (reader > writer);
    return (size_t)place * step->stride;
}

/* The step's piece of block `block` of a buffer; with slices, of that slice of the vector. */
static inline span_t step_span(const steps_t *steps, const step_t *step,
                               const tutti_buffer_t *buffer, int block)
{
    size_t slice = steps->fragments.slice;
    size_t start;
    size_t count;
    if (steps->in_slices) {
        start = (step->index * (size_t)steps->size + (size_t)block) * slice;
        count = window_length(steps->args->src.count, start, slice);
    } else {
        start = tutti_block_offset(buffer, block) + step->index * slice;
        count = window_length(tutti_block_count(buffer, block), step->index * slice, slice);
    }
    return (span_t){start * steps->args->element_size, count * steps->args->element_size};
}

#endif
