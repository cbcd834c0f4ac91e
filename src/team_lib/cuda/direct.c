/* What the hosts' leaders do with a fragment when the network reaches CUDA memory. Each owns a part
 * of it: the part's inputs come to that leader, whose kernel reduces them, and the result goes to
 * those that need it. Kernels are so much faster than a network that nothing is overlapped.
 *
 * SCRATCH_NETWORK holds the fragment's two areas, and then an inbox for each leader. */
#include "team_lib/cuda/cuda.h"

typedef enum { PACK, SCATTER, AWAIT_PARTS, REDUCE, GATHER, AWAIT_RESULTS, UNPACK, TURNS } turn_t;

enum { STEPS_PER_FRAGMENT = 3 }; /* PACK, REDUCE and UNPACK */

typedef struct {
    size_t at, bytes;
} part_t;

/* A send and a receive for each leader. */
static size_t message_bytes(const cuda_task_t *task)
{
    return exchange_bytes(2 * (size_t)task->team->layout.domains);
}

/* The fragment's arrays, the messages, and the sources of the reduction. */
size_t direct_array_bytes(const cuda_task_t *task)
{
    return fragment_array_words(task) * sizeof(size_t) + message_bytes(task) +
           (size_t)task->team->layout.domains * sizeof(void *);
}

const char *direct_prepare(cuda_task_t *task)
{
    const layout_t *layout = &task->team->layout;
    size_t hosts = (size_t)layout->domains;
    fragment_cut(task, MAX_FRAGMENT_BYTES);
    stream_order_declare(task, STEPS_PER_FRAGMENT * task->fragments.count,
                         max_size(fragment_table_bytes(task), table_bytes(1, hosts + 1)));
    size_t area = fragment_area_bytes(task);
    size_t largest_part =
        task->args->src.per_rank
            ? task->fragments.slice * (size_t)layout->widest * task->args->element_size
            : divide_up(area, hosts);
    return scratch_reserve(task, SCRATCH_NETWORK,
                           2 * area + hosts * round_up(largest_part, CUDA_ALIGNMENT));
}

/* In what follows, `call` is the fragment's call between the leaders. */
static part_t part_of(const cuda_task_t *task, const tutti_args_t *call, int host)
{
    size_t unit = call->element_size;
    if (call->src.per_rank)
        return (part_t){call->src.offsets[host] * unit, call->src.counts[host] * unit};
    size_t bytes = call->src.count * unit;
    size_t share = round_up(divide_up(bytes, (size_t)task->team->layout.domains), CUDA_ALIGNMENT);
    return (part_t){(size_t)host * share, window_length(bytes, (size_t)host * share, share)};
}

/* Where that host's input to this leader's part arrives. */
static char *inbox_of(const cuda_task_t *task, const tutti_args_t *call, int host)
{
    size_t bytes = round_up(part_of(task, call, task->team->layout.own).bytes, CUDA_ALIGNMENT);
    return task->scratch[SCRATCH_NETWORK]->base + 2 * fragment_area_bytes(task) +
           (size_t)host * bytes;
}

static tutti_status_t post(cuda_task_t *task, bool sends, int host, char *address, size_t bytes)
{
    const layout_t *layout = &task->team->layout;
    if (bytes == 0)
        return TUTTI_OK;
    return exchange_post(task, (cuda_transfer_t){.sends = sends,
                                                 .peer = layout->members[layout->starts[host]],
                                                 .bytes = bytes,
                                                 .address = address,
                                                 .bounce = address});
}

static bool has_input(const tutti_args_t *call, int host)
{
    return !traits_of(call)->from_root || host == call->root;
}

static tutti_status_t scatter(cuda_task_t *task, const tutti_args_t *call, int host)
{
    int own = task->team->layout.own;
    part_t mine = part_of(task, call, own);
    part_t theirs = part_of(task, call, host);
    if (has_input(call, host)) {
        char *to = traits_of(call)->reduces ? inbox_of(task, call, host) : call->dst.base + mine.at;
        tutti_status_t status = post(task, false, host, to, mine.bytes);
        if (status != TUTTI_OK)
            return status;
    }
    if (!has_input(call, own))
        return TUTTI_OK;
    return post(task, true, host, call->src.base + theirs.at, theirs.bytes);
}

static bool needs_all_parts(const tutti_args_t *call, int host)
{
    const collective_traits_t *traits = traits_of(call);
    if (traits->to_root)
        return host == call->root;
    if (traits->from_root)
        return host != call->root;
    return traits->is_vector;
}

static tutti_status_t gather(cuda_task_t *task, const tutti_args_t *call, int host)
{
    int own = task->team->layout.own;
    part_t mine = part_of(task, call, own);
    part_t theirs = part_of(task, call, host);
    if (needs_all_parts(call, own)) {
        tutti_status_t status = post(task, false, host, call->dst.base + theirs.at, theirs.bytes);
        if (status != TUTTI_OK)
            return status;
    }
    if (!needs_all_parts(call, host))
        return TUTTI_OK;
    return post(task, true, host, call->dst.base + mine.at, mine.bytes);
}

static tutti_status_t with_each_leader(cuda_task_t *task, const tutti_args_t *call,
                                       tutti_status_t (*post_for)(cuda_task_t *,
                                                                  const tutti_args_t *, int))
{
    const layout_t *layout = &task->team->layout;
    for (int host = 0; host < layout->domains; host++) {
        if (host == layout->own)
            continue;
        tutti_status_t status = post_for(task, call, host);
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* The bytes are fetched straight to where they are needed, so there is nothing to copy. */
static tutti_status_t await_messages(cuda_task_t *task)
{
    tutti_status_t status = exchange_await(task);
    if (status != TUTTI_OK)
        return status;
    return exchange_confirm(task);
}

static void add_reduction(table_builder_t *table, const cuda_task_t *task, const tutti_args_t *call)
{
    const layout_t *layout = &task->team->layout;
    part_t mine = part_of(task, call, layout->own);
    if (!traits_of(call)->reduces || mine.bytes == 0)
        return;
    const void **sources = (const void **)((char *)task->messages + message_bytes(task));
    for (int host = 0; host < layout->domains; host++)
        sources[host] = host == layout->own ? call->src.base + mine.at : inbox_of(task, call, host);
    void *result = call->dst.base + (call->src.per_rank ? 0 : mine.at);
    table_reduce(table, mine.bytes, 1, sources, NULL, layout->domains, &result, 1);
}

static tutti_status_t take_turn(cuda_task_t *task, turn_t turn, const fragment_t *fragment,
                                const buffers_t *all)
{
    tutti_args_t call = fragment_call(task, fragment);
    switch (turn) {
    case PACK:
        fragment_pack(stream_order_begin_step(task), task, fragment, all);
        return stream_order_take_step(task);
    case SCATTER:
        return with_each_leader(task, &call, scatter);
    case REDUCE:
        add_reduction(stream_order_begin_step(task), task, &call);
        return stream_order_take_step(task);
    case GATHER:
        return with_each_leader(task, &call, gather);
    case UNPACK:
        fragment_unpack(stream_order_begin_step(task), task, fragment, all);
        return stream_order_take_step(task);
    default:
        ASSERT(turn == AWAIT_PARTS || turn == AWAIT_RESULTS);
        return await_messages(task);
    }
}

tutti_status_t direct_advance(cuda_task_t *task, const buffers_t *all, size_t *arrays)
{
    task->messages = (message_t *)(arrays + fragment_array_words(task));
    for (; task->now.turn < task->fragments.count * TURNS; task->now.turn++) {
        fragment_t fragment =
            fragment_at(task, task->now.turn / TURNS, task->scratch[SCRATCH_NETWORK]->base, arrays);
        tutti_status_t status = stream_order_await(task);
        if (status == TUTTI_OK)
            status = take_turn(task, (turn_t)(task->now.turn % TURNS), &fragment, all);
        if (status != TUTTI_OK)
            return status;
        task->core->progressed = true;
    }
    return TUTTI_OK;
}
