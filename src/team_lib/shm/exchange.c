/* A call of `share` or `slices` on its way through its steps, and a rank as a reader in it. */
#include "team_lib/shm/exchange.h"

#include <stdlib.h>
#include <string.h>

#include "utils/reduce/reduce.h"

/* A kernel's stores fetch each line of staging from its last reader, where those of memcpy only
 * take it away. Between dies that is twice as fast, so a result of this size is made elsewhere
 * first. */
#define COPIED_RESULT_FROM (2 * KIB)

static shm_operands_t operands_of(const exchange_t *x)
{
    return x->team->operands[x->task->slot];
}

/* ---- Finding a writer's piece ---- */

static tutti_status_t read_cell(exchange_t *x, int writer, const cell_t **cell)
{
    return segment_read(&x->team->segment, x->staging.fifo, x->task, writer, cell);
}

/* `span` is where the piece that this rank wants lies in the writer's buffer. */
static tutti_status_t find_piece(exchange_t *x, const step_t *step, int writer, const cell_t *cell,
                                 span_t span, const char **piece)
{
    const char *data = cell->payload;
    size_t skip = step_piece_offset(&x->steps, step, writer, x->steps.rank);
    if (!step_is_in_cell(step)) {
        tutti_status_t status = staging_find(&x->staging, writer, cell, &data);
        if (status != TUTTI_OK)
            return status;
        if (staging_location(cell) == IN_CALLERS_BUFFER)
            skip = span.start;
    }
    *piece = data + skip;
    return TUTTI_OK;
}

static bool asks_for_report(const exchange_t *x, const step_t *step, const cell_t *cell)
{
    return !step_is_in_cell(step) && staging_descriptor(cell)->reporter == x->steps.rank;
}

/* ---- Copying ---- */

static void copy_result(exchange_t *x, span_t to, const char *from)
{
    if (x->streams)
        copy_past_caches(x->steps.args->dst.base + to.start, from, to.bytes);
    else
        memcpy(x->steps.args->dst.base + to.start, from, to.bytes);
}

static tutti_status_t copy_piece(exchange_t *x, const step_t *step, int writer, const cell_t *cell,
                                 span_t from, span_t to)
{
    if (step_is_in_cell(step) || staging_location(cell) != IN_CALLERS_MEMORY) {
        const char *piece;
        tutti_status_t status = find_piece(x, step, writer, cell, from, &piece);
        if (status == TUTTI_OK)
            copy_result(x, to, piece);
        return status;
    }
    if (!staging_fetch(&x->staging, writer, cell, from.start, x->steps.args->dst.base + to.start,
                       to.bytes)) {
        x->owes_notice = true;
        return TUTTI_IN_PROGRESS;
    }
    x->team->traffic.fetched += to.bytes;
    return TUTTI_OK;
}

static tutti_status_t copy_from_peer(exchange_t *x, const step_t *step, int writer, span_t from,
                                     span_t to)
{
    const cell_t *cell;
    tutti_status_t status = read_cell(x, writer, &cell);
    if (status != TUTTI_OK)
        return status;
    bool reports = asks_for_report(x, step, cell);
    double begin = reports ? clock_seconds() : 0;
    if (to.bytes > 0 && (status = copy_piece(x, step, writer, cell, from, to)) != TUTTI_OK)
        return status;
    if (reports) {
        int writers = x->steps.traits->from_root ? 1 : max_int(step->peers.count - 1, 1);
        ways_report(&x->team->segment, writer, (clock_seconds() - begin) * writers, to.bytes);
    }
    x->team->traffic.cells++;
    x->team->traffic.bytes += to.bytes;
    x->task->progressed = true;
    return TUTTI_OK;
}

static bool has_own_piece_left(const exchange_t *x)
{
    const steps_t *steps = &x->steps;
    return !steps->traits->reduces && !steps->args->in_place &&
           steps_flow(steps, false, steps->rank, steps->rank) &&
           x->own_pieces * (size_t)steps->rounds < steps->fragments.count;
}

static void copy_own_piece(exchange_t *x)
{
    const steps_t *steps = &x->steps;
    const tutti_args_t *args = steps->args;
    step_t step = {.index = x->own_pieces++};
    span_t to = step_span(steps, &step, &args->dst, steps->rank);
    if (to.bytes > 0)
        copy_result(x, to, args->src.base + step_span(steps, &step, &args->src, steps->rank).start);
    x->team->traffic.bytes += to.bytes;
    x->task->progressed = true;
}

/* Copies from each writer as it comes. */
static tutti_status_t copy_step(exchange_t *x, const step_t *step)
{
    const steps_t *steps = &x->steps;
    const tutti_args_t *args = steps->args;
    if (x->own_pieces <= step->index && has_own_piece_left(x))
        copy_own_piece(x);
    for (; x->writers_done < step->peers.count; x->writers_done++) {
        int writer = ranks_at(step->peers, x->writers_done, steps->size);
        if (writer == steps->rank || !steps_flow(steps, step->of_results, writer, steps->rank))
            continue;
        span_t from = step_span(steps, step, &args->src, step->of_results ? writer : steps->rank);
        tutti_status_t status =
            copy_from_peer(x, step, writer, from, step_span(steps, step, &args->dst, writer));
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* ---- Reducing ---- */

/* Sets the operands of one writer, which may be this rank. */
static tutti_status_t find_operand(exchange_t *x, const step_t *step, int writer, span_t span)
{
    shm_operands_t operands = operands_of(x);
    if (writer == x->steps.rank) {
        operands.sources[writer] = span.bytes ? x->steps.args->src.base + span.start : NULL;
        operands.scales[writer] = x->steps.args->scale;
        return TUTTI_OK;
    }
    const cell_t *cell;
    const char *piece;
    tutti_status_t status = read_cell(x, writer, &cell);
    if (status != TUTTI_OK ||
        (status = find_piece(x, step, writer, cell, span, &piece)) != TUTTI_OK)
        return status;
    operands.sources[writer] = piece;
    operands.scales[writer] = cell->scale;
    x->has_reports_due |= asks_for_report(x, step, cell);
    x->team->traffic.cells++;
    return TUTTI_OK;
}

/* One pass has read all the writers, so each that asks gets the same figure. */
static void report_reduction(exchange_t *x, const step_t *step, double seconds, size_t bytes)
{
    const segment_t *segment = &x->team->segment;
    for (int writer = 0; writer < x->writers_done; writer++)
        if (writer != x->steps.rank &&
            asks_for_report(x, step,
                            region_cell(segment->regions[writer], x->staging.fifo, step->number)))
            ways_report(segment, writer, seconds, bytes);
    x->has_reports_due = false;
}

static void reduce_into(exchange_t *x, void *const *outputs, int output_count, size_t bytes)
{
    const tutti_args_t *args = x->steps.args;
    reduce_on_host(&(tutti_local_reduce_t){.type = args->type,
                                           .op = args->op,
                                           .divisor = x->writers_done,
                                           .source_count = x->writers_done,
                                           .output_count = output_count,
                                           .sources = operands_of(x).sources,
                                           .outputs = outputs,
                                           .scales = operands_of(x).scales,
                                           .count = bytes / args->element_size,
                                           .as_tree = args->order == TUTTI_ORDER_TREE});
    x->team->traffic.bytes += bytes * (size_t)x->writers_done;
}

/* Reduces the step's operands into the caller's buffer and into the claimed room, unless they are
 * NULL. One that the kernel should not write gets a copy afterwards. */
static void reduce_operands(exchange_t *x, size_t bytes, char *result, const claim_t *claim)
{
    char *bounce = x->team->job->bounce;
    char *staged = claim->room.place;
    bool copies_result = result && x->streams;
    bool copies_staged = staged && bytes >= COPIED_RESULT_FROM && (result || bounce);
    void *outputs[2] = {bounce};
    int output_count = 0;
    if (result && !copies_result)
        outputs[output_count++] = result;
    if (staged && !copies_staged)
        outputs[output_count++] = staged;
    ASSERT(output_count > 0 || (bounce && bytes <= MAX_AREA_BYTES));
    reduce_into(x, outputs, max_int(output_count, 1), bytes);
    if (copies_staged)
        publish_stage_result(x, claim, outputs[0], bytes);
    if (copies_result)
        copy_past_caches(result, outputs[0], bytes);
}

/* The writers of a reduction are ranks 0 and up. With slices, this publishes the next step too. */
static tutti_status_t reduce_step(exchange_t *x, const step_t *step)
{
    const steps_t *steps = &x->steps;
    const tutti_args_t *args = steps->args;
    span_t from = step_span(steps, step, &args->src, steps->rank);
    for (; x->writers_done < steps->size && steps_flow(steps, false, x->writers_done, steps->rank);
         x->writers_done++) {
        tutti_status_t status = find_operand(x, step, x->writers_done, from);
        if (status != TUTTI_OK)
            return status;
    }
    claim_t claim = {0};
    step_t next = step_of(steps, step->fragment, true);
    if (steps->in_slices && steps_readers(steps, true).count > 0) {
        tutti_status_t status = publish_claim_result(x, &next, &claim);
        if (status != TUTTI_OK)
            return status;
    }
    double begin = x->has_reports_due ? clock_seconds() : 0;
    if (from.bytes && x->writers_done > 0) {
        span_t to = step_span(steps, step, &args->dst, steps->rank);
        reduce_operands(x, from.bytes, args->dst.base ? args->dst.base + to.start : NULL, &claim);
    }
    if (x->has_reports_due)
        report_reduction(x, step, clock_seconds() - begin, from.bytes);
    if (claim.cell)
        publish_claimed(x, &next, &claim);
    return TUTTI_OK;
}

/* ---- A call ---- */

static bool reads_every_rank(const steps_t *steps, const step_t *step)
{
    return steps->rounds == 1 && steps_flow(steps, step->of_results, 0, steps->rank) &&
           steps_flow(steps, step->of_results, steps->size - 1, steps->rank);
}

static tutti_status_t run_step(exchange_t *x, const step_t *step)
{
    tutti_status_t status = publish_input(x, step);
    if (status != TUTTI_OK)
        return status;
    bool reduces = x->steps.traits->reduces && !step->of_results;
    status = reduces ? reduce_step(x, step) : copy_step(x, step);
    if (status != TUTTI_OK)
        return status;
    if (reads_every_rank(&x->steps, step))
        fifo_assume_released(x->staging.fifo, x->steps.first_step);
    x->writers_done = 0;
    segment_release(&x->team->segment, x->staging.fifo);
    x->owes_notice = x->task->progressed = true;
    return TUTTI_OK;
}

/* Stops after a large fragment or a few small ones, so that other tasks, failures and deadlines get
 * their turn. */
static tutti_status_t run_steps(exchange_t *x)
{
    const steps_t *steps = &x->steps;
    for (size_t bytes = 0; bytes < x->team->sizes.area_bytes;) {
        step_t step = step_numbered(steps, x->staging.fifo->step);
        ASSERT(step.fragment < steps->fragments.count);
        tutti_status_t status = run_step(x, &step);
        /* A rank that has to wait gets on with its own block. */
        if (status == TUTTI_IN_PROGRESS && has_own_piece_left(x)) {
            copy_own_piece(x);
            bytes += step.stride;
            continue;
        }
        if (status != TUTTI_OK)
            return status;
        bool ends_fragment = step.of_results || !steps->in_slices;
        if (ends_fragment && step.fragment + 1 == steps->fragments.count) {
            x->is_finishing = true;
            return TUTTI_OK;
        }
        bytes += step.stride * (size_t)(step.peers.count - 1) + step.stride * (steps->size == 1);
    }
    return TUTTI_IN_PROGRESS;
}

static tutti_status_t advance(exchange_t *x)
{
    if (UNLIKELY(x->has_empty_rooms) && staging_is_needed(&x->team->staging))
        publish_offers_again(x);
    tutti_status_t status = x->is_finishing ? TUTTI_OK : run_steps(x);
    if (status == TUTTI_OK)
        status = staging_finish(&x->staging, steps_readers(&x->steps, false));
    if (x->owes_notice)
        segment_notify(&x->team->segment);
    x->owes_notice = false;
    return status;
}

static void choose_streaming(exchange_t *x)
{
    shm_job_t *job = x->team->job;
    const tutti_args_t *args = x->steps.args;
    /* In place, the lines have just been read; and peers are about to read an exposed result. */
    bool stays_cached = (args->in_place && x->steps.traits->reduces) || x->exposes_dst;
    bool streams = args->bytes >= job->uncached_bytes && !stays_cached;
    if (!job->bounce && (streams || (x->steps.in_slices && !args->dst.base)))
        job->bounce = aligned_alloc(CACHE_LINE, MAX_AREA_BYTES);
    x->streams = streams && job->bounce;
}

tutti_status_t exchange_post(tutti_task_t *task)
{
    exchange_t *x = (exchange_t *)task->room;
    shm_team_t *team = task->team;
    *x = (exchange_t){.task = task,
                      .team = team,
                      .steps = {.args = task->args,
                                .traits = traits_of(task->args),
                                .rank = team->segment.rank,
                                .size = team->segment.size,
                                .in_slices = task->algorithm == SHM_SLICES}};
    x->steps.first_step = segment_fifo(&team->segment, task)->step;
    steps_cut(&x->steps, &team->sizes);
    publish_prepare(x);
    choose_streaming(x);
    return advance(x);
}

tutti_status_t exchange_progress(tutti_task_t *task)
{
    return advance((exchange_t *)task->room);
}

void exchange_cancel(tutti_task_t *task)
{
    staging_cancel(&((exchange_t *)task->room)->staging);
}
