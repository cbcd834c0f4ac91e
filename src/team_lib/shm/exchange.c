/* The `share` and `slices` algorithms, for calls of any size. A call is cut into fragments. For
 * each, the writers publish a cell that holds their data or describes where it lies (staging.h).
 * The readers copy or reduce it from there into their own buffers.
 *
 * With `share` a fragment takes one step. With `slices` it takes two: rank r reduces slice r of
 * everyone's input, and publishes the result for the others to copy.
 *
 * States of a call
 *   negotiating  only if team staging would need more than two fragments. In a step of its own,
 *                each rank publishes how much it can stage at once, and all take the least.
 *   running      a rank publishes its input, reads the step's writers, and releases the step. Input
 *                goes out one fragment ahead, so that a rank has work to do while it waits.
 *   finishing    all steps are released here. A rank whose ring or buffers are being read waits
 *                until its peers have released them too.
 *
 * Invariants
 *   - The steps and fragments follow from the arguments and the negotiation alone, so they are the
 *     same on all ranks, wherever each puts its data.
 *   - No rank writes another's buffers.
 *   - A rank publishes a fragment's input before it writes that fragment's result, and exposes no
 *     input that its own result overwrites while a peer may read it.
 *   - A reduction combines the ranks in order, in one pass: the serial order.
 *
 * All memory ordering is that of segment.h. */
#include <stdlib.h>
#include <string.h>

#include "coll/fragments.h"
#include "coll/traits.h"
#include "team_lib/shm/shm.h"
#include "utils/reduce/reduce.h"

/* From here on, a large ring repays the wait for its readers at the end of the call. */
#define LARGE_RING_FROM (32 * KIB)
/* Fragments of buffers that are read in place only need to stay in the cache between two steps. */
#define EXPOSED_AREA_BYTES (256 * KIB)

typedef enum { EXCHANGE_NEGOTIATING, EXCHANGE_RUNNING, EXCHANGE_FINISHING } exchange_state_t;

typedef struct {
    tutti_task_t *task;
    const tutti_args_t *args;
    const collective_traits_t *traits;
    shm_team_t *team;
    staging_call_t staging;
    exchange_state_t state;
    int rank, size;

    bool in_slices;
    bool has_input_readers, has_result_readers; /* other than this rank */
    bool exposes_src, exposes_dst;              /* peers read the caller's buffers in place */
    bool streams;                               /* results go past the caches */
    bool has_proposed;                          /* in the negotiation */
    bool owes_notice;                           /* segment_notify is due */

    int writers_done; /* in the current step */
    fragments_t fragments;
    uint64_t first_step; /* of the first fragment */
    size_t published;    /* fragments of input */
} exchange_t;

_Static_assert(sizeof(exchange_t) <= TUTTI_TASK_ROOM, "a call's state must fit its task");

/* One step of a fragment, as all ranks see it alike. */
typedef struct {
    uint64_t number;
    size_t fragment;
    bool of_results; /* the second step of slices */
    bool per_reader; /* each reader has a part of its own */
    size_t stride;   /* between those parts, in bytes, unless they are in the caller's buffer */
    bool in_cell;
} step_t;

typedef struct {
    size_t start, bytes;
} span_t;

/* ---- Who sends what to whom ---- */

/* Whether `reader` takes anything from `writer`, which may be itself. */
static bool flows(const exchange_t *x, bool of_results, int writer, int reader)
{
    if (x->traits->from_root)
        return writer == x->args->root;
    if (x->traits->to_root)
        return reader == x->args->root || (x->in_slices && !of_results);
    if (x->traits->is_prefix)
        return writer < collective_contributors(x->args->collective, reader, x->size);
    return true;
}

/* If any peer reads from this rank, then the root does or the highest other rank. */
static bool has_readers(const exchange_t *x, bool of_results)
{
    if (x->size == 1)
        return false;
    int highest = x->rank == x->size - 1 ? x->size - 2 : x->size - 1;
    int reader = x->traits->to_root && x->args->root != x->rank ? x->args->root : highest;
    return flows(x, of_results, x->rank, reader);
}

static bool input_is_per_reader(const exchange_t *x)
{
    return x->in_slices || x->args->src.per_rank;
}

/* The part of a fragment in block `block` of a buffer; with slices, in that slice of the vector. */
static span_t span_of(const exchange_t *x, const tutti_buffer_t *buffer, size_t fragment, int block)
{
    size_t slice = x->fragments.slice;
    size_t start;
    size_t count;
    if (x->in_slices) {
        start = (fragment * (size_t)x->size + (size_t)block) * slice;
        count = window_length(x->args->src.count, start, slice);
    } else {
        start = tutti_block_offset(buffer, block) + fragment * slice;
        count = window_length(tutti_block_count(buffer, block), fragment * slice, slice);
    }
    return (span_t){start * x->args->element_size, count * x->args->element_size};
}

/* A writer publishes no part for itself. */
static size_t part_count(const exchange_t *x, bool per_reader)
{
    return per_reader ? (size_t)x->size - 1 : 1;
}

static size_t part_offset(const step_t *step, int writer, int reader)
{
    return step->per_reader ? (size_t)(reader - (reader > writer)) * step->stride : 0;
}

static step_t step_of(const exchange_t *x, size_t fragment, bool of_results)
{
    bool per_reader = input_is_per_reader(x) && !of_results;
    size_t bytes = x->fragments.slice * x->args->element_size;
    bool in_cell = bytes * part_count(x, per_reader) <= CELL_PAYLOAD;
    return (step_t){.number = x->first_step + (x->in_slices ? 2 * fragment + of_results : fragment),
                    .fragment = fragment,
                    .of_results = of_results,
                    .per_reader = per_reader,
                    .stride = in_cell ? bytes : round_up(bytes, CACHE_LINE),
                    .in_cell = in_cell};
}

static step_t current_step(const exchange_t *x)
{
    size_t index = x->staging.fifo->step - x->first_step;
    return x->in_slices ? step_of(x, index / 2, index % 2) : step_of(x, index, false);
}

/* ---- Publishing ---- */

static void publish(exchange_t *x, cell_t *cell, uint64_t step)
{
    segment_publish(cell, step, x->task);
    x->owes_notice = x->task->progressed = true;
}

static void release(exchange_t *x)
{
    segment_release(&x->team->segment, x->staging.fifo);
    x->owes_notice = x->task->progressed = true;
}

static void notify(exchange_t *x)
{
    if (x->owes_notice)
        segment_notify(&x->team->segment);
    x->owes_notice = false;
}

/* Claims a step's cell, and the place for its data. That is NULL if the readers are to take the
 * data from the caller's buffer. */
static tutti_status_t claim(exchange_t *x, const step_t *step, cell_t **cell, char **place)
{
    *cell = segment_claim(&x->team->segment, x->staging.fifo, step->number);
    if (!*cell)
        return TUTTI_IN_PROGRESS;
    if (step->in_cell) {
        *place = (*cell)->payload;
        return TUTTI_OK;
    }
    if (step->of_results ? x->exposes_dst : x->exposes_src) {
        staging_expose(&x->staging, step->of_results ? x->args->dst.base : x->args->src.base);
        *place = NULL;
        return TUTTI_OK;
    }
    size_t bytes = step->stride * part_count(x, step->per_reader);
    return staging_claim(&x->staging, step->number, bytes, place);
}

static void publish_claimed(exchange_t *x, const step_t *step, cell_t *cell)
{
    if (!step->in_cell)
        staging_describe(&x->staging, cell);
    publish(x, cell, step->number);
}

static void stage_input(exchange_t *x, const step_t *step, char *place)
{
    for (int reader = 0; reader < (step->per_reader ? x->size : 1); reader++) {
        span_t span = span_of(x, &x->args->src, step->fragment, reader);
        if (span.bytes == 0 || (step->per_reader && reader == x->rank))
            continue;
        copy_to_staging(&x->team->job->tuner, place + part_offset(step, x->rank, reader),
                        x->args->src.base + span.start, span.bytes);
        x->team->traffic.bytes += span.bytes;
    }
}

static tutti_status_t publish_next_input(exchange_t *x)
{
    step_t step = step_of(x, x->published, false);
    cell_t *cell;
    char *place;
    tutti_status_t status = claim(x, &step, &cell, &place);
    if (status != TUTTI_OK)
        return status;
    if (place)
        stage_input(x, &step, place);
    publish_claimed(x, &step, cell);
    x->published++;
    return TUTTI_OK;
}

/* Publishes the input that `step` needs, and the next fragment's if there is room for it. With
 * slices that follows this fragment's result, and goes out while the others still reduce. */
static tutti_status_t publish_input(exchange_t *x, const step_t *step)
{
    size_t ahead = !x->in_slices || step->of_results;
    size_t wanted = min_size(step->fragment + 1 + ahead, x->fragments.count);
    while (x->published < wanted) {
        tutti_status_t status = publish_next_input(x);
        if (status == TUTTI_IN_PROGRESS && x->published > step->fragment)
            break;
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* ---- Reading ---- */

static shm_operands_t operands_of(const exchange_t *x)
{
    return x->team->operands[x->task->slot];
}

/* Sets the operands of one writer, which may be this rank. `span` is where the data that this rank
 * wants lies in the writer's buffer. */
static tutti_status_t find_data(exchange_t *x, const step_t *step, int writer, span_t span)
{
    shm_operands_t operands = operands_of(x);
    if (writer == x->rank) {
        operands.sources[writer] = span.bytes ? x->args->src.base + span.start : NULL;
        operands.scales[writer] = x->args->scale;
        return TUTTI_OK;
    }
    const cell_t *cell;
    tutti_status_t status =
        segment_read(&x->team->segment, x->staging.fifo, x->task, writer, &cell);
    if (status != TUTTI_OK)
        return status;
    const char *data = cell->payload;
    size_t skip = part_offset(step, writer, x->rank);
    if (!step->in_cell) {
        status = staging_find(&x->staging, writer, cell, &data);
        if (status != TUTTI_OK)
            return status;
        if (staging_descriptor(cell)->location == IN_CALLERS_BUFFER)
            skip = span.start;
    }
    operands.sources[writer] = data + skip;
    operands.scales[writer] = cell->scale;
    x->team->traffic.cells++;
    return TUTTI_OK;
}

static void copy_result(exchange_t *x, span_t to, const char *from)
{
    if (to.bytes == 0)
        return;
    if (x->streams)
        copy_past_caches(x->args->dst.base + to.start, from, to.bytes);
    else
        memcpy(x->args->dst.base + to.start, from, to.bytes);
    x->team->traffic.bytes += to.bytes;
    x->task->progressed = true;
}

/* Copies from each writer as it comes, starting with this rank so that readers spread out. */
static tutti_status_t copy_step(exchange_t *x, const step_t *step)
{
    const tutti_args_t *args = x->args;
    for (; x->writers_done < x->size; x->writers_done++) {
        int writer = x->rank + x->writers_done;
        if (writer >= x->size)
            writer -= x->size;
        bool is_there_already = writer == x->rank && (step->of_results || args->in_place);
        if (is_there_already || !flows(x, step->of_results, writer, x->rank))
            continue;
        span_t from = span_of(x, &args->src, step->fragment, step->of_results ? writer : x->rank);
        tutti_status_t status = find_data(x, step, writer, from);
        if (status != TUTTI_OK)
            return status;
        copy_result(x, span_of(x, &args->dst, step->fragment, writer),
                    operands_of(x).sources[writer]);
    }
    return TUTTI_OK;
}

/* Reduces the step's operands into the caller's buffer and into staging, either of which may be
 * NULL. One that is to take streaming stores gets a copy afterwards. */
static void reduce_operands(exchange_t *x, size_t bytes, char *result, char *staged)
{
    shm_job_t *job = x->team->job;
    bool streams_result = result && x->streams;
    bool streams_staged = staged && result && copy_prefers_streaming(&job->tuner);
    void *outputs[2] = {job->bounce};
    int output_count = 0;
    if (result && !streams_result)
        outputs[output_count++] = result;
    if (staged && !streams_staged)
        outputs[output_count++] = staged;
    ASSERT(output_count > 0 || (job->bounce && bytes <= MAX_AREA_BYTES));
    reduce_on_host(&(tutti_local_reduce_t){.type = x->args->type,
                                           .op = x->args->op,
                                           .divisor = x->writers_done,
                                           .source_count = x->writers_done,
                                           .output_count = output_count ? output_count : 1,
                                           .sources = operands_of(x).sources,
                                           .outputs = outputs,
                                           .scales = operands_of(x).scales,
                                           .count = bytes / x->args->element_size});
    if (streams_staged)
        copy_to_staging(&job->tuner, staged, outputs[0], bytes);
    if (streams_result)
        copy_past_caches(result, outputs[0], bytes);
    x->team->traffic.bytes += bytes * (size_t)(x->writers_done + (staged != NULL));
}

/* The writers of a reduction are ranks 0 and up. With slices, this publishes the next step too. */
static tutti_status_t reduce_step(exchange_t *x, const step_t *step)
{
    const tutti_args_t *args = x->args;
    span_t from = span_of(x, &args->src, step->fragment, x->rank);
    for (; x->writers_done < x->size && flows(x, false, x->writers_done, x->rank);
         x->writers_done++) {
        tutti_status_t status = find_data(x, step, x->writers_done, from);
        if (status != TUTTI_OK)
            return status;
    }
    cell_t *cell = NULL;
    char *staged = NULL;
    step_t next = step_of(x, step->fragment, true);
    if (x->has_result_readers) {
        tutti_status_t status = claim(x, &next, &cell, &staged);
        if (status != TUTTI_OK)
            return status;
    }
    if (from.bytes && x->writers_done > 0) {
        span_t to = span_of(x, &args->dst, step->fragment, x->rank);
        reduce_operands(x, from.bytes, args->dst.base ? args->dst.base + to.start : NULL, staged);
    }
    /* A result made from memory that its owner has taken back must not spread. */
    if (cell && !staging_is_revoked(&x->staging))
        publish_claimed(x, &next, cell);
    return TUTTI_OK;
}

static tutti_status_t run_step(exchange_t *x, const step_t *step)
{
    tutti_status_t status = x->has_input_readers ? publish_input(x, step) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    /* The only step of a call is short, and one notice at its end saves a fence. */
    if (x->in_slices || x->fragments.count > 1)
        notify(x);
    status = x->traits->reduces && !step->of_results ? reduce_step(x, step) : copy_step(x, step);
    if (status != TUTTI_OK)
        return status;
    bool has_read_all =
        flows(x, step->of_results, 0, x->rank) && flows(x, step->of_results, x->size - 1, x->rank);
    if (has_read_all)
        fifo_assume_released(x->staging.fifo, x->first_step);
    if (!step->in_cell)
        staging_end_step(&x->staging);
    x->writers_done = 0;
    release(x);
    return TUTTI_OK;
}

/* Stops at the end of a fragment, so that other tasks, failures and deadlines get their turn. */
static tutti_status_t run_fragment(exchange_t *x)
{
    step_t step;
    do {
        step = current_step(x);
        ASSERT(step.fragment < x->fragments.count);
        tutti_status_t status = run_step(x, &step);
        if (status != TUTTI_OK)
            return status;
    } while (x->in_slices && !step.of_results);
    if (step.fragment + 1 < x->fragments.count)
        return TUTTI_IN_PROGRESS;
    x->state = EXCHANGE_FINISHING;
    return TUTTI_OK;
}

/* ---- The size of fragments ---- */

/* Cuts the call so that what one rank publishes at a step takes at most `area_bytes`. */
static fragments_t cut(const exchange_t *x, size_t area_bytes)
{
    const tutti_args_t *args = x->args;
    size_t longest_block = x->in_slices ? divide_up(args->src.count, (size_t)x->size)
                                        : max_size(args->src.count, args->dst.count);
    if (input_is_per_reader(x) && x->size > 2)
        area_bytes = area_bytes / part_count(x, true) / CACHE_LINE * CACHE_LINE;
    if (longest_block * args->element_size <= area_bytes)
        return (fragments_t){.count = 1, .slice = longest_block};
    /* A reduction is made in one pass from all ranks' input, so no accumulator ever travels. */
    reduction_spec_t spec = reduction_resolve(args, false);
    spec.wire = spec.input;
    return fragments_cut(&spec, longest_block, area_bytes, CACHE_LINE);
}

static bool stages(const exchange_t *x)
{
    return (x->has_input_readers && !x->exposes_src) || (x->has_result_readers && !x->exposes_dst);
}

/* A reader that has nothing to publish idles until the first fragment is staged. Four fragments
 * make a broadcast or reduce of 128 KiB a fifth faster. */
static size_t proposed_area(const exchange_t *x)
{
    const shm_job_t *job = x->team->job;
    if (!stages(x))
        return max_size(EXPOSED_AREA_BYTES, job->pool.large_area);
    size_t area = x->staging.ring ? job->pool.large_area : TEAM_AREA_BYTES;
    bool readers_idle = x->traits->rooted && x->traits->is_vector && !x->in_slices;
    if (readers_idle && !job->job->oversubscribed)
        return min_size(area, round_up(x->args->bytes / STAGING_AREAS, CACHE_LINE));
    return area;
}

static tutti_status_t negotiate(exchange_t *x)
{
    segment_t *segment = &x->team->segment;
    fifo_t *fifo = x->staging.fifo;
    if (!x->has_proposed) {
        cell_t *cell = segment_claim(segment, fifo, fifo->step);
        if (!cell)
            return TUTTI_IN_PROGRESS;
        *(uint64_t *)cell->payload = proposed_area(x);
        publish(x, cell, fifo->step);
        x->has_proposed = true;
    }
    size_t least = SIZE_MAX;
    for (int rank = 0; rank < x->size; rank++) {
        const cell_t *cell;
        tutti_status_t status = segment_read(segment, fifo, x->task, rank, &cell);
        if (status != TUTTI_OK)
            return status;
        least = min_size(least, *(const uint64_t *)cell->payload);
    }
    x->fragments = cut(x, least);
    fifo_assume_released(fifo, fifo->step);
    release(x);
    x->first_step = fifo->step;
    x->state = EXCHANGE_RUNNING;
    return TUTTI_OK;
}

/* ---- A call ---- */

static void choose_exposure(exchange_t *x)
{
    const tutti_args_t *args = x->args;
    if (args->bytes < SHM_EXPOSE_BYTES)
        return;
    /* With slices, a slice of the input changes only after its one reader has sent the result. */
    bool overwrites_input = args->needs_input_copy || (args->in_place && !x->in_slices &&
                                                       args->collective == TUTTI_ALLREDUCE);
    x->exposes_src =
        x->has_input_readers && !overwrites_input && staging_can_expose(args->src.base);
    x->exposes_dst = x->has_result_readers && staging_can_expose(args->dst.base);
}

static void choose_streaming(exchange_t *x)
{
    shm_job_t *job = x->team->job;
    /* In place, the lines have just been read; and peers are about to read an exposed result. */
    bool stays_cached = (x->args->in_place && x->traits->reduces) || x->exposes_dst;
    if (x->args->bytes < job->uncached_bytes || stays_cached)
        return;
    if (!job->bounce)
        job->bounce = aligned_alloc(CACHE_LINE, MAX_AREA_BYTES);
    x->streams = job->bounce != NULL;
}

static tutti_status_t advance(exchange_t *x)
{
    tutti_status_t status = TUTTI_OK;
    if (x->state == EXCHANGE_NEGOTIATING)
        status = negotiate(x);
    if (x->state == EXCHANGE_RUNNING)
        status = run_fragment(x);
    if (x->state == EXCHANGE_FINISHING)
        status = staging_finish(&x->staging);
    notify(x);
    return status;
}

tutti_status_t exchange_post(tutti_task_t *task)
{
    exchange_t *x = (exchange_t *)task->room;
    shm_team_t *team = task->team;
    *x = (exchange_t){.task = task,
                      .args = task->args,
                      .traits = traits_of(task->args),
                      .team = team,
                      .rank = team->segment.rank,
                      .size = team->segment.size,
                      .in_slices = task->algorithm == SHM_SLICES};
    staging_begin(&x->staging, &team->staging, task);
    x->first_step = x->staging.fifo->step;
    x->has_input_readers = has_readers(x, false);
    x->has_result_readers = x->in_slices && has_readers(x, true);
    choose_exposure(x);
    choose_streaming(x);
    x->fragments = cut(x, TEAM_AREA_BYTES);
    bool negotiates = x->fragments.count > 2 && x->size > 1;
    x->state = negotiates ? EXCHANGE_NEGOTIATING : EXCHANGE_RUNNING;
    bool ring_pays = x->args->bytes >= LARGE_RING_FROM && !team->job->job->oversubscribed;
    if (stages(x) && (negotiates || ring_pays))
        staging_take_large_ring(&x->staging);
    return advance(x);
}

tutti_status_t exchange_progress(tutti_task_t *task)
{
    return advance((exchange_t *)task->room);
}

void exchange_cancel(tutti_task_t *task)
{
    staging_return_ring(&((exchange_t *)task->room)->staging);
}
