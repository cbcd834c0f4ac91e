/* The fragments of a call whose buffers are staged. A fragment is a slice of every block. A
 * kernel packs its input into the area `in`, a call between the ranks makes `out` of that, and a
 * kernel unpacks `out` into the results. */
#include "team_lib/cuda/cuda.h"
#include "utils/compression.h"

_Static_assert(CUDA_ALIGNMENT % (COMPRESSION_BLOCK * sizeof(float)) == 0,
               "no cut goes through a block that the host's call compresses");

static size_t blocks_of(const cuda_task_t *task)
{
    return traits_of(task->args)->is_vector ? 1 : (size_t)task->group->size;
}

void fragment_cut(cuda_task_t *task, size_t max_bytes)
{
    const tutti_args_t *args = task->args;
    size_t longest = max_size(args->src.count, args->dst.count);
    if (args->bytes <= max_bytes) {
        task->fragments = (fragments_t){1, longest};
        return;
    }
    /* The areas hold elements of the input's type. A call on the host widens them by itself. */
    reduction_spec_t spec = reduction_resolve(args, true);
    spec.wire = spec.input;
    size_t per_block = round_up(max_size(max_bytes / blocks_of(task), 1), CUDA_ALIGNMENT);
    task->fragments = fragments_cut(&spec, longest, per_block, CUDA_ALIGNMENT);
}

size_t fragment_bytes_of(const cuda_task_t *task, const tutti_buffer_t *buffer)
{
    size_t count = 0;
    for (int block = 0; block < (buffer->per_rank ? task->group->size : 1); block++)
        count += min_size(tutti_block_count(buffer, block), task->fragments.slice);
    return round_up(count * task->args->element_size, CUDA_ALIGNMENT);
}

size_t fragment_area_bytes(const cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    size_t bytes =
        max_size(fragment_bytes_of(task, &args->src), fragment_bytes_of(task, &args->dst));
    return max_size(bytes, CUDA_ALIGNMENT);
}

size_t fragment_array_words(const cuda_task_t *task)
{
    return 2 * blocks_of(task);
}

/* For each block, one copy packs and one unpacks. */
size_t fragment_table_bytes(const cuda_task_t *task)
{
    size_t copies = 2 * blocks_of(task);
    return table_bytes(copies, 2 * copies);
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

/* Copies between the slices of that buffer's blocks and an area, where they lie end to end. */
static void copy_slices(table_builder_t *table, const cuda_task_t *task, const fragment_t *fragment,
                        const tutti_buffer_t *buffer, char *area, bool packs)
{
    size_t unit = task->args->element_size;
    int blocks = buffer->per_rank ? task->group->size : 1;
    for (int block = 0; block < blocks; block++) {
        size_t bytes = length_of(task, fragment, buffer, block) * unit;
        if (bytes == 0)
            continue;
        char *slice = buffer->base + (tutti_block_offset(buffer, block) + fragment->start) * unit;
        table_copy(table, packs ? area : slice, packs ? slice : area, bytes);
        area += bytes;
    }
}

void fragment_pack(table_builder_t *table, const cuda_task_t *task, const fragment_t *fragment)
{
    if (task->src.base)
        copy_slices(table, task, fragment, &task->args->src, fragment->in, true);
}

void fragment_unpack(table_builder_t *table, const cuda_task_t *task, const fragment_t *fragment)
{
    if (task->dst.base)
        copy_slices(table, task, fragment, &task->args->dst, fragment->out, false);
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

tutti_args_t fragment_call(const cuda_task_t *task, const fragment_t *fragment)
{
    const tutti_args_t *args = task->args;
    return (tutti_args_t){.collective = args->collective,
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
}
