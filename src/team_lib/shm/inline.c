/* The `inline` algorithm: a small call in one step. Every rank that has input publishes all of it,
 * in its cell if it fits and else in staging, and takes what it needs from the others'. Up to 32
 * bytes, the only traffic is one cache line from each of them.
 *
 * The code is written once, and compiled for each collective with its traits as constants. */
#include <string.h>

#include "coll/traits.h"
#include "team_lib/shm/shm.h"
#include "utils/reduce/reduce.h"

typedef enum {
    INLINE_PUBLISHING, /* waits for its cell or for staging */
    INLINE_COLLECTING, /* waits for the writers' cells */
    INLINE_FINISHING   /* has released the step; only a staged call stays here */
} inline_phase_t;

typedef struct {
    inline_phase_t phase;
    int collected;          /* writers whose data has been found */
    staging_call_t staging; /* set only if the call is staged */
} inline_t;

_Static_assert(sizeof(inline_t) <= TUTTI_TASK_ROOM, "a call's state must fit its task");

/* A call, as the functions below see it. It lives in registers, and most of it is constant. */
typedef struct {
    tutti_task_t *task;
    const tutti_args_t *args;
    const collective_traits_t *traits;
    inline_t *state;
    shm_team_t *team;
    fifo_t *fifo;
    size_t block; /* in bytes */
    bool is_staged;
} view_t;

static inline_t *state_of(tutti_task_t *task)
{
    return (inline_t *)task->room;
}

ALWAYS_INLINE size_t block_bytes(const tutti_args_t *args, const collective_traits_t *traits)
{
    return traits->src == SHAPE_NONE ? 0 : args->src.count * args->element_size;
}

/* A writer leaves out the block that is for itself. */
ALWAYS_INLINE size_t published_bytes(const tutti_task_t *task, const collective_traits_t *traits)
{
    const shm_team_t *team = task->team;
    size_t blocks = traits->src == SHAPE_BLOCKS ? (size_t)team->segment.size - 1 : 1;
    return blocks * block_bytes(task->args, traits);
}

ALWAYS_INLINE bool has_readers(view_t call)
{
    bool is_root = call.team->segment.rank == call.args->root;
    return !call.traits->rooted || is_root == call.traits->from_root;
}

ALWAYS_INLINE ranks_t readers_of(view_t call)
{
    return call.traits->to_root ? (ranks_t){call.args->root, 1}
                                : (ranks_t){0, call.team->segment.size};
}

ALWAYS_INLINE tutti_status_t publish(view_t call)
{
    segment_t *segment = &call.team->segment;
    uint64_t step = call.fifo->step;
    size_t bytes = published_bytes(call.task, call.traits);
    cell_t *cell = segment_claim(segment, call.fifo, step);
    if (!cell)
        return TUTTI_IN_PROGRESS;
    char *to = cell->payload;
    room_t room;
    if (call.is_staged) {
        tutti_status_t status =
            staging_claim(&call.state->staging, step, readers_of(call), bytes, &room);
        if (status != TUTTI_OK)
            return status;
        to = room.place;
    }
    const char *from = call.args->src.base;
    size_t before = call.traits->src == SHAPE_BLOCKS ? call.block * (size_t)segment->rank : bytes;
    if (before)
        memcpy(to, from, before);
    if (before < bytes)
        memcpy(to + before, from + before + call.block, bytes - before);
    if (call.is_staged)
        staging_describe(cell, &room);
    segment_publish(call.fifo, cell, step, readers_of(call), call.task);
    call.team->traffic.bytes += bytes;
    return TUTTI_OK;
}

/* Sets the operands of one writer, which may be this rank. */
ALWAYS_INLINE tutti_status_t find_data(view_t call, shm_operands_t operands, int writer)
{
    const segment_t *segment = &call.team->segment;
    int own = segment->rank;
    size_t stride = call.traits->src == SHAPE_BLOCKS ? call.block : 0;
    const char *data = call.args->src.base;
    size_t skip = stride * (size_t)own;
    tutti_scale_t scale = call.args->scale;
    if (writer != own) {
        const cell_t *cell;
        tutti_status_t status = segment_read(segment, call.fifo, call.task, writer, &cell);
        skip = stride * (size_t)(own - (own > writer));
        if (status != TUTTI_OK) {
            if (!call.is_staged)
                cell_prefetch(cell, skip, call.block);
            return status;
        }
        data = cell->payload;
        if (call.is_staged)
            status = staging_find(&call.state->staging, writer, cell, &data);
        if (status != TUTTI_OK)
            return status;
        scale = cell->scale;
        call.team->traffic.cells++;
    }
    if (call.traits->src != SHAPE_NONE)
        operands.sources[writer] = skip ? data + skip : data;
    if (call.traits->reduces)
        operands.scales[writer] = scale;
    return TUTTI_OK;
}

/* The result may lie on this rank's own input, which a third operand would still need. */
__attribute__((noinline)) static void reduce_with_reducer(const tutti_args_t *args,
                                                          const void *const *sources, int count)
{
    _Alignas(CACHE_LINE) char accumulator[INLINE_BYTES];
    const tutti_reducer_t *reducer = args->reducer;
    size_t bytes = args->src.count * args->element_size;
    const void *left = sources[0];
    ASSERT(bytes <= sizeof(accumulator));
    for (int source = 1; source < count; source++, left = accumulator)
        reducer->apply(accumulator, left, sources[source], args->src.count, reducer->arg);
    memmove(args->dst.base, left, bytes);
}

/* Makes this rank's result from the data of the writers `first` to `end` - 1. */
ALWAYS_INLINE void deliver(view_t call, shm_operands_t operands, int first, int end)
{
    const tutti_args_t *args = call.args;
    call.team->traffic.bytes += call.block * (size_t)(end - first);
    if (call.traits->reduces && UNLIKELY(args->op == TUTTI_CUSTOM)) {
        reduce_with_reducer(args, operands.sources, end);
        return;
    }
    if (call.traits->reduces) {
        void *output = args->dst.base;
        reduce_on_host(&(tutti_local_reduce_t){.type = args->type,
                                               .op = args->op,
                                               .divisor = end,
                                               .source_count = end,
                                               .output_count = 1,
                                               .sources = operands.sources,
                                               .outputs = &output,
                                               .scales = operands.scales,
                                               .count = args->src.count,
                                               .as_tree = args->order == TUTTI_ORDER_TREE});
        return;
    }
    size_t stride = call.traits->dst == SHAPE_BLOCKS ? call.block : 0;
    for (int writer = first; writer < end; writer++) {
        char *to = args->dst.base + stride * (size_t)writer;
        if (to != operands.sources[writer])
            memcpy(to, operands.sources[writer], call.block);
    }
}

ALWAYS_INLINE tutti_status_t collect(view_t call)
{
    segment_t *segment = &call.team->segment;
    shm_operands_t operands = call.team->operands[call.fifo->slot];
    int first = call.traits->from_root ? call.args->root : 0;
    int end = call.traits->from_root ? first + 1 : segment->size;
    bool reads_all = !call.traits->from_root;
    if (call.traits->to_root && segment->rank != call.args->root) {
        end = 0;
        reads_all = false;
    }
    for (int writer = first + call.state->collected; writer < end; writer++) {
        tutti_status_t status = find_data(call, operands, writer);
        if (status != TUTTI_OK) {
            call.state->collected = writer - first;
            return status;
        }
    }
    if (call.block && end)
        deliver(call, operands, first, end);
    if (reads_all)
        fifo_assume_released(call.fifo, call.fifo->step);
    segment_release(segment, call.fifo);
    return TUTTI_OK;
}

/* Takes the call through its step, as far as it can go now. */
ALWAYS_INLINE tutti_status_t advance(tutti_task_t *task, const collective_traits_t *traits,
                                     bool is_staged)
{
    shm_team_t *team = task->team;
    view_t call = {.task = task,
                   .args = task->args,
                   .traits = traits,
                   .state = state_of(task),
                   .team = team,
                   .fifo = segment_fifo(&team->segment, task),
                   .block = block_bytes(task->args, traits),
                   .is_staged = is_staged};
    bool publishes = call.state->phase == INLINE_PUBLISHING && has_readers(call);
    tutti_status_t status = publishes ? publish(call) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    status = collect(call);
    if (status != TUTTI_OK)
        call.state->phase = INLINE_COLLECTING;
    if (publishes || status == TUTTI_OK)
        segment_notify(&team->segment);
    return status;
}

static bool is_staged(const tutti_task_t *task)
{
    return published_bytes(task, traits_of(task->args)) > CELL_PAYLOAD;
}

/* A staged call may have taken a pooled ring, and ends once it has given that back. */
ALWAYS_INLINE tutti_status_t advance_staged(tutti_task_t *task, const collective_traits_t *traits,
                                            bool is_new)
{
    inline_t *state = state_of(task);
    shm_team_t *team = task->team;
    if (is_new)
        staging_begin(&state->staging, &team->staging, task, published_bytes(task, traits), false);
    if (state->phase != INLINE_FINISHING) {
        tutti_status_t status = advance(task, traits, true);
        if (status != TUTTI_OK)
            return status;
        state->phase = INLINE_FINISHING;
    }
    return staging_finish(&state->staging, (ranks_t){0});
}

ALWAYS_INLINE tutti_status_t run_as(tutti_task_t *task, tutti_collective_t collective, bool is_new)
{
    const collective_traits_t *traits = &collective_traits[collective];
    if (is_new) {
        state_of(task)->phase = INLINE_PUBLISHING;
        state_of(task)->collected = 0;
    }
    if (published_bytes(task, traits) > CELL_PAYLOAD)
        return advance_staged(task, traits, is_new);
    return advance(task, traits, false);
}

#define RUN_AS(collective)   \
    case TUTTI_##collective: \
        return run_as(task, TUTTI_##collective, is_new);

ALWAYS_INLINE tutti_status_t run(tutti_task_t *task, bool is_new)
{
    switch (task->args->collective) {
        INLINE_COLLECTIVES(RUN_AS)
    default:
        __builtin_unreachable();
    }
}

tutti_status_t inline_post(tutti_task_t *task)
{
    return run(task, true);
}

tutti_status_t inline_progress(tutti_task_t *task)
{
    return run(task, false);
}

void inline_cancel(tutti_task_t *task)
{
    if (is_staged(task))
        staging_cancel(&state_of(task)->staging);
}
