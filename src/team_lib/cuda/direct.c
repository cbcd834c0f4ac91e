/* What the hosts' leaders do with a fragment when the network reaches CUDA memory. Each owns a part
 * of it: the part's inputs come to that leader, whose kernel reduces them, and the result goes to
 * those that need it. Kernels are so much faster than a network that nothing is overlapped. */
#include "team_lib/cuda/cuda.h"

typedef enum { DOWN, SCATTER, AWAIT_PARTS, REDUCE, GATHER, AWAIT_RESULTS, UP, TURNS } turn_t;

typedef struct {
    size_t at, bytes;
} part_t;

static part_t part_of(const run_t *run, const tutti_args_t *across, int domain)
{
    size_t unit = across->element_size;
    if (across->src.per_rank)
        return (part_t){across->src.offsets[domain] * unit, across->src.counts[domain] * unit};
    size_t bytes = across->src.count * unit;
    size_t each = round_up(divide_up(bytes, (size_t)run->team->layout.domains), 256);
    return (part_t){(size_t)domain * each, window_length(bytes, (size_t)domain * each, each)};
}

/* Where that leader's input to this one's part arrives. */
static char *inbox_of(const run_t *run, const tutti_args_t *across, int domain)
{
    return run->spaces[SPACE_NETWORK]->base + 2 * pipeline_area_bytes(run) +
           (size_t)domain * round_up(part_of(run, across, run->team->layout.own).bytes, 256);
}

static tutti_status_t post(run_t *run, bool sends, int domain, char *address, size_t bytes)
{
    const layout_t *layout = &run->team->layout;
    parcel_t parcel = {sends, layout->members[layout->starts[domain]], bytes, address,
                       .bounce = address};
    return bytes ? exchange_post(run, parcel) : TUTTI_OK;
}

static tutti_status_t scatter(run_t *run, const tutti_args_t *across, int domain)
{
    int own = run->team->layout.own;
    part_t mine = part_of(run, across, own);
    part_t theirs = part_of(run, across, domain);
    tutti_status_t status = TUTTI_OK;
    if (across->op || domain == across->root)
        status = post(run, false, domain,
                      across->op ? inbox_of(run, across, domain) : across->dst.base + mine.at,
                      mine.bytes);
    if (status == TUTTI_OK && (across->op || own == across->root))
        status = post(run, true, domain, across->src.base + theirs.at, theirs.bytes);
    return status;
}

static bool needs_result(const tutti_args_t *across, int domain)
{
    return across->collective == TUTTI_ALLREDUCE ||
           (across->collective == TUTTI_REDUCE && domain == across->root) ||
           (across->collective == TUTTI_BROADCAST && domain != across->root);
}

static tutti_status_t gather(run_t *run, const tutti_args_t *across, int domain)
{
    int own = run->team->layout.own;
    part_t mine = part_of(run, across, own);
    part_t theirs = part_of(run, across, domain);
    tutti_status_t status = TUTTI_OK;
    if (needs_result(across, own))
        status = post(run, false, domain, across->dst.base + theirs.at, theirs.bytes);
    if (status == TUTTI_OK && needs_result(across, domain))
        status = post(run, true, domain, across->dst.base + mine.at, mine.bytes);
    return status;
}

static tutti_status_t reduce(run_t *run, const tutti_args_t *across)
{
    const layout_t *layout = &run->team->layout;
    part_t mine = part_of(run, across, layout->own);
    const void **sources =
        (const void **)((char *)run->messages + exchange_bytes(2 * (size_t)layout->domains));
    cuda_table_t *table = lane_table(run);
    if (across->op && mine.bytes) {
        for (int domain = 0; domain < layout->domains; domain++)
            sources[domain] =
                domain == layout->own ? across->src.base + mine.at : inbox_of(run, across, domain);
        void *result = across->dst.base + (across->src.per_rank ? 0 : mine.at);
        table_reduce(table, mine.bytes, 1, sources, NULL, layout->domains, &result, 1);
    }
    return lane_step(run);
}

const char *direct_prepare(run_t *run, size_t *table_size, size_t *array_bytes)
{
    const layout_t *layout = &run->team->layout;
    size_t domains = (size_t)layout->domains;
    size_t area = pipeline_area_bytes(run);
    size_t part = run->call->src.per_rank
                      ? run->slice * (size_t)layout->widest * run->call->element_size
                      : divide_up(area, domains);
    run->lane.steps = 3 * (unsigned)run->fragments;
    *table_size = max_size(*table_size, table_bytes(1, domains + 1));
    *array_bytes += exchange_bytes(2 * domains) + domains * sizeof(void *);
    return run_reserve(run, SPACE_NETWORK, 2 * area + domains * round_up(part, 256));
}

static tutti_status_t take_turn(run_t *run, turn_t turn, const fragment_t *fragment,
                                const buffers_t *all)
{
    const layout_t *layout = &run->team->layout;
    tutti_args_t across = pipeline_describe(run, fragment);
    tutti_status_t status = TUTTI_OK;
    if (turn == DOWN || turn == UP) {
        (turn == DOWN ? pipeline_add_way_down : pipeline_add_way_up)(lane_table(run), run, fragment,
                                                                     all);
        return lane_step(run);
    }
    if (turn == REDUCE)
        return reduce(run, &across);
    if (turn == AWAIT_PARTS || turn == AWAIT_RESULTS) {
        status = exchange_await(run);
        return status == TUTTI_OK ? exchange_confirm(run) : status;
    }
    for (int domain = 0; domain < layout->domains && status == TUTTI_OK; domain++)
        if (domain != layout->own)
            status = (turn == SCATTER ? scatter : gather)(run, &across, domain);
    return status;
}

tutti_status_t direct_advance(run_t *run, const buffers_t *all, size_t *arrays)
{
    run->messages = (message_t *)((char *)arrays + pipeline_array_bytes(run));
    for (; run->now.turn < run->fragments * TURNS; run->now.turn++) {
        fragment_t fragment = pipeline_fragment(run, run->now.turn / TURNS, arrays);
        tutti_status_t status = lane_idle(run);
        if (status == TUTTI_OK)
            status = take_turn(run, (turn_t)(run->now.turn % TURNS), &fragment, all);
        if (status != TUTTI_OK)
            return status;
        run->call->progressed = true;
    }
    return TUTTI_OK;
}
