/* A rank as a writer in `share` and `slices`: which way its data goes, and staging it. */
#include <string.h>

#include "team_lib/shm/exchange.h"

/* ---- Choosing the way ---- */

/* With slices, a slice of the input changes only after its one reader has sent the result. */
static bool overwrites_input(const steps_t *steps)
{
    const tutti_args_t *args = steps->args;
    return args->needs_input_copy ||
           (args->in_place && !steps->in_slices && args->collective == TUTTI_ALLREDUCE);
}

/* Readers keep the lines of an exposed buffer in their caches, and the next stores there must take
 * them back. From a far reader that takes longer than staging. It outweighs the saved copy where
 * the readers' work hides that copy, and where the call's own results are exposed too. */
static bool exposing_can_lose(const exchange_t *x)
{
    bool stays_cached = x->steps.args->bytes < x->team->job->uncached_bytes;
    return stays_cached && (x->steps.traits->rooted || x->steps.in_slices);
}

/* The root of a broadcast stages in the shadow of its readers, and if all fits its ring at once it
 * is gone long before they are. */
static bool gains_by_leaving(const exchange_t *x)
{
    return x->steps.args->collective == TUTTI_BROADCAST &&
           x->steps.args->bytes <= 2 * x->team->sizes.area_bytes;
}

void publish_prepare(exchange_t *x)
{
    const steps_t *steps = &x->steps;
    const tutti_args_t *args = steps->args;
    const shm_job_t *job = x->team->job;
    step_t first = step_of(steps, 0, false);
    size_t fragment_bytes = first.bytes + (steps->in_slices ? first.stride : 0);
    bool is_small = steps->fragments.count * fragment_bytes <= SMALL_STAGING_BYTES;
    staging_begin(&x->staging, &x->team->staging, x->task, first.bytes, !is_small);
    bool has_readers = steps_readers(steps, false).count > 0;
    if (!has_readers)
        x->published = steps->fragments.count;
    /* Staging a small call is cheaper than waiting for its readers. */
    if (!has_readers || is_small)
        return;
    x->exposes_src =
        !overwrites_input(steps) && !gains_by_leaving(x) && staging_can_expose(args->src.base);
    x->exposes_dst = steps->in_slices && staging_can_expose(args->dst.base);
    bool is_tuned = job->job->host_copy == TUTTI_COPY_AUTO;
    /* On a shared core, waiting for the readers costs more than any copy that it could save. */
    bool should_leave = is_tuned && steps_go_one_way(steps) && x->team->sizes.oversubscribed;
    x->may_offer = !steps->traits->reduces && !overwrites_input(steps) && !should_leave;
    if (is_tuned && (!x->exposes_src || exposing_can_lose(x)))
        x->tuner = ways_tuner(&x->team->ways, args);
}

static bool can_go(const exchange_t *x, way_t way)
{
    if (way == WAY_SINGLE_COPY)
        return x->may_offer && !x->exposes_src && !staging_is_needed(&x->team->staging);
    return way == WAY_CACHED || COPY_STREAMS;
}

static way_t choose_way(exchange_t *x)
{
    static const way_t as_set[] = {[TUTTI_COPY_AUTO] = WAY_CACHED,
                                   [TUTTI_COPY_CACHED] = WAY_CACHED,
                                   [TUTTI_COPY_STREAMING] = WAY_STREAMING,
                                   [TUTTI_COPY_SINGLE] = WAY_SINGLE_COPY};
    ways_t *ways = &x->team->ways;
    if (x->tuner)
        ways_collect(ways, &x->team->segment);
    way_t way = x->tuner ? x->tuner->current : as_set[x->team->job->job->host_copy];
    if (can_go(x, way))
        return way;
    if (x->tuner)
        tuner_learn(x->tuner, IMPOSSIBLE_COST);
    return WAY_CACHED;
}

static bool readers_are_far(const exchange_t *x)
{
    return x->tuner && ways_find_readers_far(&x->team->ways);
}

/* Exposing stands in for the cached way, and its samples go on showing the readers' distance. */
static bool exposes_input(const exchange_t *x, way_t way)
{
    return x->exposes_src && (!x->tuner || (way == WAY_CACHED && !readers_are_far(x)));
}

/* ---- Cells and their room ---- */

/* `exposed` is the buffer that the readers are to read in place, or NULL. */
static tutti_status_t claim_step(exchange_t *x, const step_t *step, const char *exposed,
                                 claim_t *claim)
{
    claim->cell = segment_claim(&x->team->segment, x->staging.fifo, step->number);
    if (!claim->cell)
        return TUTTI_IN_PROGRESS;
    if (step_is_in_cell(step))
        claim->room.place = claim->cell->payload;
    else if (exposed)
        claim->room = staging_expose(&x->staging, exposed);
    else
        return staging_claim(&x->staging, step->number, step_readers(&x->steps, step), step->bytes,
                             &claim->room);
    return TUTTI_OK;
}

void publish_claimed(exchange_t *x, const step_t *step, const claim_t *claim)
{
    if (!step_is_in_cell(step))
        staging_describe(claim->cell, &claim->room);
    segment_publish(x->staging.fifo, claim->cell, step->number, step_readers(&x->steps, step),
                    x->task);
    x->owes_notice = x->task->progressed = true;
}

static void stage(exchange_t *x, way_t way, char *to, const char *from, size_t bytes)
{
    if (way == WAY_STREAMING)
        copy_past_caches(to, from, bytes);
    else
        memcpy(to, from, bytes);
    x->team->traffic.bytes += bytes;
    x->team->traffic.streamed += way == WAY_STREAMING ? bytes : 0;
}

/* ---- Input ---- */

static void stage_input(exchange_t *x, const step_t *step, way_t way, char *place)
{
    const steps_t *steps = &x->steps;
    for (int i = 0; i < (step->per_reader ? step->peers.count : 1); i++) {
        int reader = ranks_at(step->peers, i, steps->size);
        span_t span = step_span(steps, step, &steps->args->src, reader);
        if (span.bytes > 0 && !(step->per_reader && reader == steps->rank))
            stage(x, way, place + step_piece_offset(steps, step, steps->rank, reader),
                  steps->args->src.base + span.start, span.bytes);
    }
}

/* A reader of the step, if it is to be a sample. */
static int choose_reporter(exchange_t *x, const step_t *step, way_t way)
{
    if (!x->tuner || !tuner_count(x->tuner, step->bytes, staging_ring_bytes(&x->staging)) ||
        way != x->tuner->current || x->team->ways.sample.tuner)
        return NO_REPORTER;
    const steps_t *steps = &x->steps;
    ranks_t readers = step_readers(steps, step);
    int reader = readers.count == steps->size ? (steps->rank + 1) % steps->size : readers.first;
    return reader == steps->rank ? NO_REPORTER : reader;
}

/* With a core each, the writer and the reader of a one-way call work side by side. Where ranks
 * share cores, all their work adds up, and the root has several at the other end. */
static void begin_sample(exchange_t *x, const step_t *step, double seconds)
{
    const steps_t *steps = &x->steps;
    bool shares_cores = x->team->sizes.oversubscribed;
    double cost = seconds / (double)step->stride;
    if (steps_go_one_way(steps) && shares_cores) {
        double others = max_int(step->peers.count - 1, 1);
        cost *= steps->traits->from_root ? 1 / others : others;
    }
    ways_begin_sample(&x->team->ways, x->tuner, cost, steps_go_one_way(steps) && !shares_cores);
}

static void fill_room(exchange_t *x, const step_t *step, way_t way, room_t *room)
{
    int reporter = room->descriptor.reporter = choose_reporter(x, step, way);
    double begin = reporter == NO_REPORTER ? 0 : clock_seconds();
    if (room->place && way == WAY_SINGLE_COPY) {
        staging_offer(&x->staging, room, x->steps.args->src.base);
        x->has_empty_rooms = true;
    } else if (room->place) {
        stage_input(x, step, way, room->place);
    }
    if (reporter != NO_REPORTER)
        begin_sample(x, step, clock_seconds() - begin);
}

static tutti_status_t publish_next_input(exchange_t *x)
{
    step_t step = step_of(&x->steps, x->published, false);
    way_t way = x->staging.is_large && !step_is_in_cell(&step) ? choose_way(x) : WAY_CACHED;
    claim_t claim;
    tutti_status_t status =
        claim_step(x, &step, exposes_input(x, way) ? x->steps.args->src.base : NULL, &claim);
    if (status != TUTTI_OK)
        return status;
    if (step_is_in_cell(&step))
        stage_input(x, &step, way, claim.room.place);
    else
        fill_room(x, &step, way, &claim.room);
    publish_claimed(x, &step, &claim);
    x->published++;
    return TUTTI_OK;
}

/* With slices, the next fragment follows this one's result, and goes out while the others still
 * reduce. The root of a scatter serves its readers before it copies its own block. A rank that
 * shares its core fills its ring in each turn, which gains 8 ranks on 2 cores a tenth. */
static size_t fragments_ahead(const exchange_t *x, const step_t *step)
{
    if (x->steps.in_slices)
        return step->of_results;
    if (x->steps.traits->from_root && step->per_reader)
        return FIFO_CELLS - 1;
    return x->team->sizes.oversubscribed ? RING_AREAS - 1 : 1;
}

tutti_status_t publish_input(exchange_t *x, const step_t *step)
{
    size_t wanted =
        min_size(step->fragment + 1 + fragments_ahead(x, step), x->steps.fragments.count);
    while (x->published < wanted) {
        tutti_status_t status = publish_next_input(x);
        if (status == TUTTI_IN_PROGRESS && x->published > step->fragment)
            break;
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* Only the last FIFO_CELLS steps can be unreleased, and no more are offered from now on. */
void publish_offers_again(exchange_t *x)
{
    for (size_t fragment = x->published - min_size(x->published, FIFO_CELLS);
         fragment < x->published; fragment++) {
        step_t step = step_of(&x->steps, fragment, false);
        char *place = staging_empty_room(&x->staging, step.number, step_readers(&x->steps, &step));
        if (!place)
            continue;
        stage_input(x, &step, WAY_CACHED, place);
        staging_redirect(&x->staging, step.number);
        x->owes_notice = x->task->progressed = true;
    }
    x->has_empty_rooms = false;
}

/* ---- Results ---- */

tutti_status_t publish_claim_result(exchange_t *x, const step_t *step, claim_t *claim)
{
    bool exposes = x->exposes_dst && !(x->exposes_src && readers_are_far(x));
    return claim_step(x, step, exposes ? x->steps.args->dst.base : NULL, claim);
}

void publish_stage_result(exchange_t *x, const claim_t *claim, const char *result, size_t bytes)
{
    stage(x, x->staging.is_large ? choose_way(x) : WAY_CACHED, claim->room.place, result, bytes);
}
