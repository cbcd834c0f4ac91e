/* The way between hosts, and between GPUs that cannot reach each other. A fragment, a slice of
 * every block, goes down to pinned memory, through a call on the host, and up again. One kernel
 * moves fragment t down and fragment t - 2 up while the host's call takes fragment t - 1.
 *
 * With `staged` each rank does this for itself. With `leaders` one rank does it for its host, and
 * reduces the host's inputs on the way down. */
#include "coll/traits.h"
#include "team_lib/cuda/cuda.h"

/* An enqueued call's steps must all fit the stream's queue, so a very large one has larger steps.
 */
#define FRAGMENT_BYTES (4 * MIB)
#define LARGEST_FRAGMENT (64 * MIB)
enum { USUAL_MAX_FRAGMENTS = 64 };

static bool by_leaders(const run_t *run)
{
    return run->call->algorithm == CUDA_LEADERS;
}

static bool is_direct(const run_t *run)
{
    return by_leaders(run) && run->group->job->has_direct;
}

static size_t blocks_of(const run_t *run)
{
    return collective_traits[run->call->collective].is_vector ? 1 : (size_t)run->group->size;
}

size_t pipeline_area_bytes(const run_t *run)
{
    return round_up(run->slice * blocks_of(run) * run->call->element_size, 256);
}

size_t pipeline_array_bytes(const run_t *run)
{
    return PIPELINE_SLOTS * 2 * blocks_of(run) * sizeof(size_t);
}

static size_t lag_of(const run_t *run)
{
    return run->fragments > 1 ? 2 : 1;
}

const char *pipeline_prepare(run_t *run, size_t *table_size, size_t *array_bytes)
{
    const tutti_args_t *call = run->call;
    size_t blocks = blocks_of(run);
    size_t longest = max_size(call->src.count, call->dst.count);
    size_t fragment_bytes =
        is_direct(run) ? LARGEST_FRAGMENT
                       : min_size(max_size(FRAGMENT_BYTES, call->bytes / USUAL_MAX_FRAGMENTS),
                                  LARGEST_FRAGMENT);
    size_t most = round_up(max_size(fragment_bytes / blocks, 1), 256) / call->element_size;
    run->slice = min_size(longest, most);
    run->fragments = divide_up(longest, most);
    run->lane.steps = (unsigned)(run->fragments + lag_of(run));
    if (!is_direct(run)) /* the bus is the limit */
        run->lane.launch.blocks = table_blocks(pipeline_area_bytes(run), CUDA_MAX_FLAG_BLOCKS);
    size_t width = by_leaders(run) ? (size_t)run->team->layout.widest : 1;
    *table_size = table_bytes(2 * blocks, 2 * blocks * (2 * width + 1));
    *array_bytes = pipeline_array_bytes(run);
    if (is_direct(run))
        return direct_prepare(run, table_size, array_bytes);
    return run_reserve(run, SPACE_PINNED,
                       min_size(run->fragments, PIPELINE_SLOTS) * 2 * pipeline_area_bytes(run));
}

fragment_t pipeline_fragment(const run_t *run, size_t number, size_t *arrays)
{
    size_t slot = is_direct(run) ? 0 : number % PIPELINE_SLOTS;
    char *in = run->spaces[is_direct(run) ? SPACE_NETWORK : SPACE_PINNED]->base +
               slot * 2 * pipeline_area_bytes(run);
    size_t *counts = arrays + slot * 2 * blocks_of(run);
    return (fragment_t){number * run->slice, in,
                        run->call->collective == TUTTI_BROADCAST ? in
                                                                 : in + pipeline_area_bytes(run),
                        counts, counts + blocks_of(run)};
}

static size_t length_of(const run_t *run, const fragment_t *fragment, const tutti_buffer_t *buffer,
                        int block)
{
    return window_length(tutti_block_count(buffer, block), fragment->start, run->slice);
}

/* Leaders pack the blocks host by host. */
static int block_at(const run_t *run, size_t position)
{
    return by_leaders(run) ? run->team->layout.members[position] : (int)position;
}

void pipeline_add_way_down(cuda_table_t *table, const run_t *run, const fragment_t *fragment,
                           const buffers_t *all)
{
    const tutti_args_t *call = run->call;
    char *to = fragment->in;
    for (size_t position = 0; position < (call->src.per_rank ? blocks_of(run) : 1); position++) {
        int block = block_at(run, position);
        size_t at = (tutti_block_offset(&call->src, block) + fragment->start) * call->element_size;
        size_t bytes = length_of(run, fragment, &call->src, block) * call->element_size;
        all->outputs[0] = to;
        if (by_leaders(run) && call->op)
            tasks_reduce(table, call, all, all->count, at, bytes, 1, 1);
        for (int local = 0; !(by_leaders(run) && call->op) && bytes && local < all->count; local++)
            if (all->src[local])
                table_copy(table, to, all->src[local] + at, bytes);
        to += bytes;
    }
}

void pipeline_add_way_up(cuda_table_t *table, const run_t *run, const fragment_t *fragment,
                         const buffers_t *all)
{
    const tutti_args_t *call = run->call;
    const layout_t *layout = &run->team->layout;
    bool scatters = by_leaders(run) && call->src.per_rank;
    int divisor = by_leaders(run) && call->op == TUTTI_AVG ? run->group->size : 0;
    const char *from = fragment->out;
    for (int part = 0; part < (scatters             ? all->count
                               : call->dst.per_rank ? run->group->size
                                                    : 1);
         part++) {
        size_t length = scatters ? length_of(run, fragment, &call->src,
                                             layout->members[layout->starts[layout->own] + part])
                                 : length_of(run, fragment, &call->dst, part);
        size_t at = (tutti_block_offset(&call->dst, part) + fragment->start) * call->element_size;
        int count = 0;
        for (int local = 0; length && local < all->count; local++)
            if (all->dst[local] && (!scatters || local == part))
                all->outputs[count++] = all->dst[local] + at;
        table_reduce(table, length * call->element_size, divisor, (const void *[]){from}, NULL, 1,
                     all->outputs, count);
        from += length * call->element_size;
    }
}

static tutti_buffer_t packed(const run_t *run, const fragment_t *fragment,
                             const tutti_buffer_t *buffer, char *base)
{
    for (int block = 0; buffer->counts && block < run->group->size; block++)
        fragment->counts[block] = length_of(run, fragment, buffer, block);
    if (buffer->counts)
        return varying(base, fragment->counts, fragment->offsets, run->group->size);
    return (buffer->per_rank ? each : whole)(base, length_of(run, fragment, buffer, 0));
}

static void adapt_for_leaders(const run_t *run, const fragment_t *fragment, tutti_args_t *host)
{
    const layout_t *layout = &run->team->layout;
    int local;
    layout_find(layout, host->root, &host->root, &local);
    host->op = host->op == TUTTI_AVG || host->op == TUTTI_SCALED_SUM ? TUTTI_SUM : host->op;
    if (!run->call->src.per_rank)
        return;
    for (int domain = 0; domain < layout->domains; domain++) {
        fragment->counts[domain] = 0;
        for (int position = layout->starts[domain]; position < layout->starts[domain + 1];
             position++)
            fragment->counts[domain] +=
                length_of(run, fragment, &run->call->src, layout->members[position]);
    }
    host->collective = TUTTI_REDUCE_SCATTERV;
    host->src = varying(fragment->in, fragment->counts, fragment->offsets, layout->domains);
    host->dst = whole(fragment->out, fragment->counts[layout->own]);
}

tutti_args_t pipeline_describe(const run_t *run, const fragment_t *fragment)
{
    const tutti_args_t *call = run->call;
    tutti_args_t host = {call->collective,
                         TUTTI_MEMORY_HOST,
                         call->type,
                         call->op,
                         call->order,
                         call->root,
                         .in_place = call->collective == TUTTI_BROADCAST,
                         .src = packed(run, fragment, &call->src, fragment->in),
                         .dst = packed(run, fragment, &call->dst, fragment->out),
                         .element_size = call->element_size,
                         .scale = call->scale};
    if (by_leaders(run))
        adapt_for_leaders(run, fragment, &host);
    return host;
}

static tutti_status_t post_on_host(run_t *run, const fragment_t *fragment,
                                   tutti_request_t **request)
{
    const tutti_args_t *call = run->call;
    const collective_traits_t *info = &collective_traits[call->collective];
    tutti_args_t host = pipeline_describe(run, fragment);
    int rank = by_leaders(run) ? run->team->layout.own : run->group->rank;
    host.src.base = collective_uses(info->src_users, rank, host.root) ? host.src.base : NULL;
    host.dst.base = collective_uses(info->dst_users, rank, host.root) ? host.dst.base : NULL;
    return cuda_services->nested(run->team->subgroups.teams[by_leaders(run) ? ACROSS : FLAT], call,
                                 &host, request);
}

/* Step t has two turns: the first hands fragment t - 1 to the host, and the second launches. */
tutti_status_t pipeline_advance(run_t *run, const buffers_t *all, size_t *arrays)
{
    if (is_direct(run))
        return direct_advance(run, all, arrays);
    size_t lag = lag_of(run);
    for (size_t step; (step = run->now.turn / 2) < run->fragments + lag; run->now.turn++) {
        tutti_status_t status = lane_idle(run);
        run->call->awaits_stream &= status != TUTTI_OK;
        if (status == TUTTI_OK && run->now.turn % 2 == 0 && step - 1 < run->fragments) {
            fragment_t fragment = pipeline_fragment(run, step - 1, arrays);
            status = post_on_host(run, &fragment, &run->now.requests[(step - 1) % PIPELINE_SLOTS]);
        } else if (status == TUTTI_OK && run->now.turn % 2 == 1 && step >= lag) {
            status =
                subgroups_settle(cuda_services, &run->now.requests[(step - lag) % PIPELINE_SLOTS]);
        }
        if (status == TUTTI_OK && run->now.turn % 2 == 1) {
            cuda_table_t *table = lane_table(run);
            fragment_t down = pipeline_fragment(run, step, arrays);
            fragment_t up = pipeline_fragment(run, step - lag, arrays);
            if (step < run->fragments)
                pipeline_add_way_down(table, run, &down, all);
            if (step >= lag)
                pipeline_add_way_up(table, run, &up, all);
            status = lane_step(run);
        }
        if (status != TUTTI_OK)
            return status;
        run->call->progressed = true;
    }
    return TUTTI_OK;
}

/* ---- Each rank for itself ---- */

static const char *prepare(run_t *run)
{
    size_t table_size;
    size_t array_bytes;
    const char *problem = pipeline_prepare(run, &table_size, &array_bytes);
    run->lane.chains = true;
    run->lane.launch.table_bytes = (uint32_t)table_size;
    return problem ? problem : run_allocate(run, array_bytes, 0);
}

static tutti_status_t make_sub_team(run_t *run)
{
    return subgroups_make(&run->team->subgroups, &run->team->layout,
                          (bool[SUBGROUPS]){[FLAT] = true});
}

static tutti_status_t advance(run_t *run)
{
    const tutti_args_t *call = run->call;
    bool broadcasts = call->collective == TUTTI_BROADCAST;
    bool is_root = run->group->rank == call->root;
    buffers_t own = {1, (char *[]){broadcasts && !is_root ? NULL : call->src.base},
                     (char *[]){broadcasts && is_root ? NULL : call->dst.base},
                     .outputs = (void *[1]){NULL}};
    return pipeline_advance(run, &own, (size_t *)run->memory);
}

static tutti_status_t finish(run_t *run)
{
    return lane_finish(run, false);
}

const schedule_t staged_schedule = {prepare, {make_sub_team, advance, finish}};
