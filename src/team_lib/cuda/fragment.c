/* The fragments of a call that goes through a pipeline. A fragment is a slice of every block. A
 * kernel packs its input into the area `in`, a call between the ranks makes `out` of that, and a
 * kernel unpacks `out` into the results.
 *
 * With `staged` each rank does this for itself. With `leaders` one rank does it for its host, and
 * reduces the host's inputs as it packs them. */
#include "team_lib/cuda/cuda.h"

static bool by_leaders(const cuda_task_t *task)
{
    return task->core->algorithm == CUDA_LEADERS;
}

static size_t blocks_of(const cuda_task_t *task)
{
    return traits_of(task->args)->is_vector ? 1 : (size_t)task->group->size;
}

void fragment_cut(cuda_task_t *task, size_t max_bytes)
{
    const tutti_args_t *args = task->args;
    /* The areas hold elements of the input's type. A call on the host widens them by itself. */
    reduction_spec_t spec = reduction_resolve(args, true);
    spec.wire = spec.input;
    size_t per_block = round_up(max_size(max_bytes / blocks_of(task), 1), CUDA_ALIGNMENT);
    task->fragments =
        fragments_cut(&spec, max_size(args->src.count, args->dst.count), per_block, CUDA_ALIGNMENT);
}

size_t fragment_area_bytes(const cuda_task_t *task)
{
    size_t bytes = task->fragments.slice * blocks_of(task) * task->args->element_size;
    return round_up(max_size(bytes, 1), CUDA_ALIGNMENT);
}

size_t fragment_array_words(const cuda_task_t *task)
{
    return 2 * blocks_of(task);
}

/* For each block, one work item packs and one unpacks. Each has at most a source and a scale for
 * every rank of the host, and an output. */
size_t fragment_table_bytes(const cuda_task_t *task)
{
    size_t items = 2 * blocks_of(task);
    size_t width = by_leaders(task) ? (size_t)task->team->layout.widest : 1;
    return table_bytes(items, items * (2 * width + 1));
}

fragment_t fragment_at(const cuda_task_t *task, size_t number, char *areas, size_t *arrays)
{
    ASSERT(number < task->fragments.count);
    bool in_place = task->args->collective == TUTTI_BROADCAST;
    return (fragment_t){.start = number * task->fragments.slice,
                        .in = areas,
                        .out = in_place ? areas : areas + fragment_area_bytes(task),
                        .counts = arrays,
                        .offsets = arrays + blocks_of(task)};
}

/* In elements. */
static size_t length_of(const cuda_task_t *task, const fragment_t *fragment,
                        const tutti_buffer_t *buffer, int block)
{
    return window_length(tutti_block_count(buffer, block), fragment->start, task->fragments.slice);
}

/* ---- Packing and unpacking ---- */

static void pack_block(table_builder_t *table, const cuda_task_t *task, const buffers_t *all,
                       char *to, size_t at, size_t bytes)
{
    if (by_leaders(task) && traits_of(task->args)->reduces) {
        all->outputs[0] = to;
        work_add_reduction(table, task->args, all, all->count, at, bytes, 1, 1);
        return;
    }
    /* At most one has input: this rank, or the root of the leaders' broadcast. */
    for (int local = 0; local < all->count; local++)
        if (all->src[local])
            table_copy(table, to, all->src[local] + at, bytes);
}

void fragment_pack(table_builder_t *table, const cuda_task_t *task, const fragment_t *fragment,
                   const buffers_t *all)
{
    const tutti_args_t *args = task->args;
    int blocks = args->src.per_rank ? task->group->size : 1;
    char *to = fragment->in;
    for (int position = 0; position < blocks; position++) {
        /* Leaders pack the blocks host by host. */
        int block = by_leaders(task) ? task->team->layout.members[position] : position;
        size_t at = (tutti_block_offset(&args->src, block) + fragment->start) * args->element_size;
        size_t bytes = length_of(task, fragment, &args->src, block) * args->element_size;
        if (bytes > 0)
            pack_block(table, task, all, to, at, bytes);
        to += bytes;
    }
}

/* Copies `bytes` to that place in the results of ranks `first` to below `end`. The leaders' average
 * is divided on the way. */
static void unpack_block(table_builder_t *table, const cuda_task_t *task, const buffers_t *all,
                         const void *from, size_t at, size_t bytes, int first, int end)
{
    if (bytes == 0)
        return;
    int divisor = by_leaders(task) && task->args->op == TUTTI_AVG ? task->group->size : 0;
    int count = 0;
    for (int local = first; local < end; local++)
        if (all->dst[local])
            all->outputs[count++] = all->dst[local] + at;
    table_reduce(table, bytes, divisor, &from, NULL, 1, all->outputs, count);
}

void fragment_unpack(table_builder_t *table, const cuda_task_t *task, const fragment_t *fragment,
                     const buffers_t *all)
{
    const tutti_args_t *args = task->args;
    const layout_t *layout = &task->team->layout;
    size_t unit = args->element_size;
    const char *from = fragment->out;
    /* After the leaders' reduce-scatter, `out` has a block for each rank of this host. */
    if (by_leaders(task) && args->src.per_rank) {
        for (int local = 0; local < all->count; local++) {
            int rank = layout->members[layout->starts[layout->own] + local];
            size_t bytes = length_of(task, fragment, &args->src, rank) * unit;
            unpack_block(table, task, all, from, fragment->start * unit, bytes, local, local + 1);
            from += bytes;
        }
        return;
    }
    int blocks = args->dst.per_rank ? task->group->size : 1;
    for (int block = 0; block < blocks; block++) {
        size_t at = (tutti_block_offset(&args->dst, block) + fragment->start) * unit;
        size_t bytes = length_of(task, fragment, &args->dst, block) * unit;
        unpack_block(table, task, all, from, at, bytes, 0, all->count);
        from += bytes;
    }
}

/* ---- The call between the areas ---- */

static tutti_buffer_t packed(const cuda_task_t *task, const fragment_t *fragment,
                             const tutti_buffer_t *buffer, char *base)
{
    if (!buffer->counts) {
        size_t length = length_of(task, fragment, buffer, 0);
        return buffer->per_rank ? each(base, length) : whole(base, length);
    }
    for (int block = 0; block < task->group->size; block++)
        fragment->counts[block] = length_of(task, fragment, buffer, block);
    return varying(base, fragment->counts, fragment->offsets, task->group->size);
}

/* The leaders' ranks are their hosts' numbers. Packing has scaled, and unpacking will divide. */
static void adapt_for_leaders(const cuda_task_t *task, const fragment_t *fragment,
                              tutti_args_t *call)
{
    const layout_t *layout = &task->team->layout;
    int local;
    layout_find(layout, call->root, &call->root, &local);
    if (call->op == TUTTI_AVG || call->op == TUTTI_SCALED_SUM)
        call->op = TUTTI_SUM;
    if (!task->args->src.per_rank)
        return;
    for (int host = 0; host < layout->domains; host++) {
        fragment->counts[host] = 0;
        for (int position = layout->starts[host]; position < layout->starts[host + 1]; position++)
            fragment->counts[host] +=
                length_of(task, fragment, &task->args->src, layout->members[position]);
    }
    call->collective = TUTTI_REDUCE_SCATTERV;
    call->src = varying(fragment->in, fragment->counts, fragment->offsets, layout->domains);
    call->dst = whole(fragment->out, fragment->counts[layout->own]);
}

tutti_args_t fragment_call(const cuda_task_t *task, const fragment_t *fragment)
{
    const tutti_args_t *args = task->args;
    tutti_args_t call = {.collective = args->collective,
                         .memory = TUTTI_MEMORY_HOST,
                         .type = args->type,
                         .op = args->op,
                         .order = args->order,
                         .root = args->root,
                         .in_place = fragment->in == fragment->out,
                         .src = packed(task, fragment, &args->src, fragment->in),
                         .dst = packed(task, fragment, &args->dst, fragment->out),
                         .element_size = args->element_size,
                         .scale = args->scale};
    if (by_leaders(task))
        adapt_for_leaders(task, fragment, &call);
    return call;
}
