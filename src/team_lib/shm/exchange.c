/* The general fast path. A call is a run of fragments. For each, the writers publish where their
 * data lies: in the slot, in staging, or in the caller's own buffer if that is shared. The readers
 * copy or reduce it from there into their own buffers, so no rank ever writes another's.
 *
 * With slices a fragment takes two steps: rank r reduces slice r of everyone's input, then
 * publishes the result for the others to copy. Publishing runs ahead of reading, so that a rank has
 * work to do while it waits. */
#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"
#include "memory/host/heap.h"
#include "team_lib/shm/shm.h"
#include "utils/reduce/reduce.h"

/* From here on, a borrowed ring repays the wait for its readers at the end of the call. */
#define BORROW_BYTES (32 * KIB)
/* Fragments of buffers that are read in place only need to stay in the cache between two steps. */
#define EXPOSED_AREA (256 * KIB)

typedef enum { IN_TEAM_STAGING, IN_POOLED_STAGING, IN_CALLERS_BUFFER } location_t;

/* The payload of a slot whose data is too long for it, and of a hello. */
typedef struct {
    uint64_t location;
    uint64_t heap, offset;
    uint64_t area_bytes;
} pointer_t;

/* One step of a fragment, as all ranks see it alike. */
typedef struct {
    uint64_t step;
    size_t fragment;
    bool results;    /* the second step of slices */
    bool per_reader; /* each reader has a part of its own */
    size_t stride;   /* between those parts in staging, in bytes */
    bool in_slot;
} phase_t;

typedef struct {
    size_t start, count; /* in elements */
} span_t;

static bool in_slices(const tutti_args_t *call)
{
    return CONTAINER_OF(call, exchange_t, args)->algorithm == SHM_SLICES;
}

static bool is_per_reader(const tutti_args_t *call)
{
    return in_slices(call) || call->src.per_rank;
}

/* Whether `reader` takes anything from `writer`, which may be itself. */
static bool flows(const tutti_args_t *call, bool results, int writer, int reader)
{
    switch (call->collective) {
    case TUTTI_BROADCAST:
    case TUTTI_SCATTER:
        return writer == call->root;
    case TUTTI_GATHER:
        return reader == call->root;
    case TUTTI_REDUCE:
        return reader == call->root || (in_slices(call) && !results);
    case TUTTI_SCAN:
        return writer <= reader;
    case TUTTI_EXSCAN:
        return writer < reader;
    default:
        return true;
    }
}

static bool has_readers(const segment_t *segment, const tutti_args_t *call, bool results)
{
    int other = segment->rank == segment->size - 1 ? 0 : segment->size - 1;
    return segment->size > 1 &&
           (flows(call, results, segment->rank, other) ||
            (call->root != segment->rank && flows(call, results, segment->rank, call->root)));
}

/* The part of a fragment in block `block` of a buffer; with slices, in that slice of the vector. */
static span_t span_of(const shm_team_t *team, const tutti_args_t *call,
                      const tutti_buffer_t *buffer, size_t fragment, int block)
{
    size_t piece = team->exchange.piece;
    if (in_slices(call)) {
        size_t start = (fragment * (size_t)team->segment.size + (size_t)block) * piece;
        return (span_t){start, window_length(call->src.count, start, piece)};
    }
    return (span_t){tutti_block_offset(buffer, block) + fragment * piece,
                    window_length(tutti_block_count(buffer, block), fragment * piece, piece)};
}

static phase_t phase_of(const shm_team_t *team, const tutti_args_t *call, size_t index)
{
    const exchange_t *x = &team->exchange;
    bool results = in_slices(call) && index % 2;
    bool per_reader = is_per_reader(call) && !results;
    size_t bytes = x->piece * call->element_size;
    bool in_slot = bytes * (per_reader ? (size_t)team->segment.size - 1 : 1) <= SLOT_PAYLOAD;
    return (phase_t){x->first_step + index,
                     in_slices(call) ? index / 2 : index,
                     results,
                     per_reader,
                     in_slot ? bytes : (bytes + CACHE_LINE - 1) & -(size_t)CACHE_LINE,
                     in_slot};
}

/* A writer stages nothing for itself. */
static size_t staged_at(const phase_t *phase, int writer, int reader)
{
    return phase->per_reader ? (size_t)(reader - (reader > writer)) * phase->stride : 0;
}

/* ---- Publishing ---- */

/* Writing a line that a reader still has in its cache takes twice as long or more, so the steps
 * move on through a ring that is larger than that cache. It has room for SHM_AREAS of them and the
 * gap at its end. */
static char *next_in_pooled(shm_team_t *team, const phase_t *phase)
{
    __typeof__(team->job->pool[0]) *pooled = &team->job->pool[team->exchange.pooled];
    size_t bytes = phase->stride * (phase->per_reader ? (size_t)team->segment.size - 1 : 1);
    size_t start = pooled->next + bytes <= team->exchange.ring_bytes ? pooled->next : 0;
    pooled->next = start + bytes;
    return pooled->base + start;
}

/* The slot for a step, or NULL while it or its area may still be read. `*staging` gets the place
 * for the data, or NULL if readers are to take it from `buffer`. */
static segment_slot_t *claim(shm_team_t *team, const phase_t *phase, const char *buffer,
                             bool exposed, char **staging)
{
    const exchange_t *x = &team->exchange;
    bool uses_area = !phase->in_slot && !exposed;
    segment_slot_t *slot =
        !uses_area || segment_released(&team->segment, phase->step - SHM_AREAS + 1)
            ? segment_claim(&team->segment, phase->step)
            : NULL;
    if (!slot)
        return NULL;
    *staging = phase->in_slot ? slot->payload
               : !uses_area   ? NULL
               : x->pooled >= 0
                   ? next_in_pooled(team, phase)
                   : shm_team_staging_of(&team->segment, team->segment.rank, phase->step);
    if (!phase->in_slot) {
        pointer_t *pointer = (pointer_t *)slot->payload;
        pointer->location = !uses_area       ? IN_CALLERS_BUFFER
                            : x->pooled >= 0 ? IN_POOLED_STAGING
                                             : IN_TEAM_STAGING;
        if (pointer->location != IN_TEAM_STAGING)
            heap_locate(uses_area ? *staging : buffer, 1, &pointer->heap, &pointer->offset);
    }
    return slot;
}

static bool publish_input(shm_team_t *team, const tutti_args_t *call)
{
    exchange_t *x = &team->exchange;
    segment_t *segment = &team->segment;
    phase_t phase = phase_of(team, call, x->published << in_slices(call));
    char *staging;
    segment_slot_t *slot = claim(team, &phase, call->src.base, x->exposes_src, &staging);
    if (!slot)
        return false;
    for (int reader = 0; staging && reader < (phase.per_reader ? segment->size : 1); reader++) {
        span_t span = span_of(team, call, &call->src, phase.fragment, reader);
        if (span.count && !(phase.per_reader && reader == segment->rank))
            staging_copy(&team->job->staging, staging + staged_at(&phase, segment->rank, reader),
                         call->src.base + span.start * call->element_size,
                         span.count * call->element_size);
    }
    team->job->traffic.bytes += staging ? call->bytes / x->fragments : 0;
    slot->scale = call->scale;
    segment_publish(segment, slot, phase.step, team->task->signature);
    return true;
}

/* ---- Reading ---- */

/* Finds this rank's part of what `writer` has published; `span` is where in its buffer that is. */
static tutti_status_t find_data(shm_team_t *team, const tutti_args_t *call, const phase_t *phase,
                                int writer, span_t span)
{
    const segment_t *segment = &team->segment;
    const segment_slot_t *slot;
    tutti_status_t status = segment_read_for(&team->segment, team->task, writer, phase->step, &slot);
    if (status != TUTTI_OK)
        return status;
    const pointer_t *pointer = (const pointer_t *)slot->payload;
    size_t skip = staged_at(phase, writer, segment->rank);
    const char *base = slot->payload;
    if (!phase->in_slot && pointer->location == IN_TEAM_STAGING) {
        base = shm_team_staging_of(segment, writer, phase->step);
    } else if (!phase->in_slot) {
        if (!(base = heap_map(pointer->heap, pointer->offset)))
            return shm_services->fail(segment->group, TUTTI_ERR_NO_MEMORY,
                                      "a peer's buffer could not be mapped; check `ulimit -v`");
        skip = pointer->location == IN_POOLED_STAGING ? skip : span.start * call->element_size;
        team->exchange.reads_lent = true;
    }
    team->sources[writer] = base + skip;
    team->scales[writer] = slot->scale;
    team->job->traffic.slots++;
    return TUTTI_OK;
}

/* Copies from each writer as it comes, starting with this rank so that readers spread out. */
static tutti_status_t copy_step(shm_team_t *team, const tutti_args_t *call, const phase_t *phase)
{
    exchange_t *x = &team->exchange;
    int rank = team->segment.rank;
    int size = team->segment.size;
    for (; x->next_writer < size; x->next_writer++) {
        int writer = rank + x->next_writer - (rank + x->next_writer >= size ? size : 0);
        if (!flows(call, phase->results, writer, rank) ||
            (writer == rank && (phase->results || call->in_place)))
            continue;
        span_t to = span_of(team, call, &call->dst, phase->fragment, writer);
        span_t from =
            span_of(team, call, &call->src, phase->fragment, phase->results ? writer : rank);
        tutti_status_t status =
            writer == rank ? TUTTI_OK : find_data(team, call, phase, writer, from);
        if (status != TUTTI_OK)
            return status;
        if (to.count) {
            char *place = call->dst.base + to.start * call->element_size;
            const char *data = writer == rank ? call->src.base + from.start * call->element_size
                                              : team->sources[writer];
            if (x->streams)
                copy_past_caches(place, data, to.count * call->element_size);
            else
                memcpy(place, data, to.count * call->element_size);
        }
        team->job->traffic.bytes += to.count * call->element_size;
        team->task->progressed = true;
    }
    return TUTTI_OK;
}

/* Either place may be NULL. One that takes streaming stores gets a copy afterwards. */
static void reduce_to(shm_team_t *team, const tutti_args_t *call, size_t count, char *own,
                      char *staging)
{
    const exchange_t *x = &team->exchange;
    shm_job_t *job = team->job;
    bool own_later = own && x->streams;
    bool staging_later = staging && own && staging_streams(&job->staging);
    void *outputs[2] = {job->bounce};
    int output_count = 0;
    if (own && !own_later)
        outputs[output_count++] = own;
    if (staging && !staging_later)
        outputs[output_count++] = staging;
    reduce_on_host(&(tutti_local_reduce_t){
        call->type, call->op, .divisor = x->next_writer, .source_count = x->next_writer,
        .output_count = output_count ? output_count : 1, .sources = team->sources,
        .outputs = outputs, .scales = team->scales, .count = count});
    size_t bytes = count * call->element_size;
    if (staging_later)
        staging_copy(&job->staging, staging, outputs[0], bytes);
    if (own_later)
        copy_past_caches(own, outputs[0], bytes);
    job->traffic.bytes += bytes * (size_t)(x->next_writer + (staging != NULL));
}

static tutti_status_t reduce_step(shm_team_t *team, const tutti_args_t *call, const phase_t *phase)
{
    exchange_t *x = &team->exchange;
    segment_t *segment = &team->segment;
    span_t from = span_of(team, call, &call->src, phase->fragment, segment->rank);
    for (; x->next_writer < segment->size && flows(call, false, x->next_writer, segment->rank);
         x->next_writer++) {
        tutti_status_t status = x->next_writer == segment->rank
                                    ? TUTTI_OK
                                    : find_data(team, call, phase, x->next_writer, from);
        if (status != TUTTI_OK)
            return status;
    }
    segment_slot_t *result = NULL;
    char *staging = NULL;
    if (in_slices(call) && has_readers(segment, call, true)) {
        phase_t next = phase_of(team, call, x->consumed + 1);
        if (!(result = claim(team, &next, call->dst.base, x->exposes_dst, &staging)))
            return TUTTI_IN_PROGRESS;
    }
    if (from.count && x->next_writer > 0) {
        span_t to = span_of(team, call, &call->dst, phase->fragment, segment->rank);
        team->sources[segment->rank] = call->src.base + from.start * call->element_size;
        team->scales[segment->rank] = call->scale;
        reduce_to(team, call, from.count,
                  call->dst.base ? call->dst.base + to.start * call->element_size : NULL, staging);
    }
    /* A result made from a buffer that its owner has taken back must not spread. */
    if (result && !(x->reads_lent && segment_failed(segment)))
        segment_publish(segment, result, phase->step + 1, team->task->signature);
    return TUTTI_OK;
}

/* ---- The size of fragments ---- */

static size_t longest_block(const segment_t *segment, const tutti_args_t *call)
{
    return in_slices(call) ? divide_up(call->src.count, (size_t)segment->size)
                           : max_size(call->src.count, call->dst.count);
}

static size_t piece_bytes(const segment_t *segment, const tutti_args_t *call, size_t area_bytes)
{
    return is_per_reader(call) && segment->size > 2
               ? area_bytes / ((size_t)segment->size - 1) & -(size_t)CACHE_LINE
               : area_bytes;
}

/* Equal fragments of whole cache lines: a short last one would cost as many steps as a full one. */
static void cut(shm_team_t *team, const tutti_args_t *call, size_t area_bytes)
{
    exchange_t *x = &team->exchange;
    size_t longest = longest_block(&team->segment, call);
    size_t most = piece_bytes(&team->segment, call, area_bytes);
    x->piece = longest;
    x->fragments = 1;
    if (longest * call->element_size > most) {
        size_t bytes =
            divide_up(longest * call->element_size, divide_up(longest * call->element_size, most));
        x->piece = round_up(bytes, CACHE_LINE) / call->element_size;
        x->fragments = divide_up(longest, x->piece);
    }
}

static void borrow(shm_team_t *team, const tutti_args_t *call)
{
    shm_job_t *job = team->job;
    size_t bytes = job->pooled_bytes;
    for (int i = 0; i < SHM_POOL; i++) {
        void *base = job->pool[i].base;
        if (job->pool[i].lent || (!base && heap_allocate(bytes, bytes, &base) != 0))
            continue;
        job->pool[i].base = base;
        job->pool[i].lent = true;
        team->exchange.pooled = i;
        /* A call that streams through the shared cache needs the room there more. */
        team->exchange.ring_bytes =
            call->bytes <= bytes / 4 ? bytes : (SHM_AREAS + 1) * job->pooled_area;

        return;
    }
}

void exchange_return_pooled(shm_team_t *team)
{
    if (team->exchange.pooled >= 0)
        team->job->pool[team->exchange.pooled].lent = false;
    team->exchange.pooled = -1;
}

/* A reader that has nothing to publish idles until the first fragment is staged. Four fragments
 * make a broadcast or reduce of 128 KiB a fifth faster. */
static size_t wanted_area(const shm_team_t *team, const tutti_args_t *call)
{
    const exchange_t *x = &team->exchange;
    if (!x->stages)
        return max_size(EXPOSED_AREA, team->job->pooled_area);
    size_t area = x->pooled >= 0 ? team->job->pooled_area : SHM_TEAM_AREA;
    bool readers_idle = call->collective == TUTTI_BROADCAST ||
                        (call->collective == TUTTI_REDUCE && !in_slices(call));
    return readers_idle && !team->job->job->oversubscribed
               ? min_size(area, round_up(call->bytes / SHM_AREAS, CACHE_LINE))
               : area;
}

/* Every rank says how large a fragment it can stage, and all take the least. */
static tutti_status_t negotiate(shm_team_t *team, const tutti_args_t *call)
{
    exchange_t *x = &team->exchange;
    segment_t *segment = &team->segment;
    if (!x->sent_hello) {
        segment_slot_t *hello = segment_claim(segment, segment->step);
        if (!hello)
            return TUTTI_IN_PROGRESS;
        ((pointer_t *)hello->payload)->area_bytes = wanted_area(team, call);
        segment_publish(segment, hello, segment->step, team->task->signature);
        x->sent_hello = true;
    }
    size_t least = SIZE_MAX;
    for (int rank = 0; rank < segment->size; rank++) {
        const segment_slot_t *hello;
        tutti_status_t status = segment_read_for(&team->segment, team->task, rank, segment->step, &hello);
        if (status != TUTTI_OK)
            return status;
        least = min_size(least, ((const pointer_t *)hello->payload)->area_bytes);
    }
    cut(team, call, least);
    segment_release(segment);
    x->first_step = segment->step;
    x->negotiates = false;
    team->task->progressed = true;
    return TUTTI_OK;
}

/* ---- A call ---- */

static bool is_shared(const tutti_args_t *call, const tutti_buffer_t *buffer)
{
    uint64_t heap;
    uint64_t offset;
    return call->bytes >= SHM_EXPOSE_BYTES && buffer->base &&
           heap_locate(buffer->base, 1, &heap, &offset);
}

tutti_status_t exchange_start(shm_team_t *team, const tutti_args_t *call)
{
    exchange_t *x = &team->exchange;
    segment_t *segment = &team->segment;
    *x = (exchange_t){segment->step, .pooled = -1, .args = *call, .algorithm = team->task->algorithm};
    call = &x->args;
    /* Input that peers read in place must not be overwritten under them. With slices it is not: a
     * slice changes only after its one reader has answered with the result. */
    bool overwritten = call->needs_input_copy ||
                       (call->in_place && call->collective == TUTTI_ALLREDUCE && !in_slices(call));
    x->exposes_src =
        !overwritten && has_readers(segment, call, false) && is_shared(call, &call->src);
    x->exposes_dst =
        in_slices(call) && has_readers(segment, call, true) && is_shared(call, &call->dst);
    cut(team, call, SHM_TEAM_AREA);
    x->negotiates = x->fragments > 2 && segment->size > 1;
    x->stages = (has_readers(segment, call, false) && !x->exposes_src) ||
                (in_slices(call) && has_readers(segment, call, true) && !x->exposes_dst);
    if (x->stages &&
        (x->negotiates || (call->bytes >= BORROW_BYTES && !team->job->job->oversubscribed)))
        borrow(team, call);
    /* In place, the lines have just been read; and peers are about to read an exposed result. */
    x->streams =
        call->bytes >= team->job->uncached_bytes && !(call->in_place && call->op) &&
        !x->exposes_dst &&
        (team->job->bounce || (team->job->bounce = aligned_alloc(CACHE_LINE, SHM_LARGEST_AREA)));
    return exchange_test(team, call);
}

/* Some of the work, so that the core gets to look at failures and deadlines in a long call. */
static tutti_status_t advance(shm_team_t *team, const tutti_args_t *call)
{
    enum { MAX_STEPS = 16 };
    exchange_t *x = &team->exchange;
    segment_t *segment = &team->segment;
    size_t steps = x->fragments << in_slices(call);
    bool writes = has_readers(segment, call, false);
    for (size_t limit = x->consumed + MAX_STEPS; x->consumed < steps && x->consumed < limit;) {
        phase_t phase = phase_of(team, call, x->consumed);
        /* With slices, the next input goes out while the others still reduce this one. */
        size_t wanted =
            min_size(phase.fragment + 1 + (in_slices(call) ? phase.results : 1), x->fragments);
        while (writes && x->published < wanted && publish_input(team, call)) {
            x->published++;
            team->task->progressed = true;
        }
        if (writes && x->published <= phase.fragment)
            return TUTTI_IN_PROGRESS;
        if (steps > 1)
            segment_announce(segment);
        tutti_status_t status = call->op && !phase.results ? reduce_step(team, call, &phase)
                                                           : copy_step(team, call, &phase);
        if (status != TUTTI_OK)
            return status;
        if (flows(call, phase.results, 0, segment->rank) &&
            flows(call, phase.results, segment->size - 1, segment->rank))
            segment_assume_released(segment, x->first_step);
        segment_release(segment);
        x->consumed++;
        x->next_writer = 0;
        team->task->progressed = true;
    }
    return x->consumed == steps ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

tutti_status_t exchange_test(shm_team_t *team, const tutti_args_t *call)
{
    exchange_t *x = &team->exchange;
    segment_t *segment = &team->segment;
    call = &x->args;
    tutti_status_t status = x->negotiates ? negotiate(team, call) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = advance(team, call);
    /* If a peer has failed, the monitor brings the news and the core ends this call. */
    if (status == TUTTI_OK && x->reads_lent && segment_failed(segment))
        status = TUTTI_IN_PROGRESS;
    x->reads_lent &= status != TUTTI_OK;
    if (status == TUTTI_OK && (x->exposes_src || x->exposes_dst || x->pooled >= 0) &&
        !segment_released(segment, segment->step))
        status = TUTTI_IN_PROGRESS;
    if (status == TUTTI_OK)
        exchange_return_pooled(team);
    segment_announce(segment);
    return status;
}
