/* The algorithm `leader`. The ranks tell each other where their buffers are, and rank 0 launches
 * one kernel that reads and writes those of all. A GPU runs one process's kernels at a time and
 * takes 100 us or more to switch, so for ranks that share one, that beats any division of the work.
 *
 * A buffer that the leader cannot reach is staged, one fragment at a time. An enqueued call's steps
 * are on the stream before a rank knows what its peers stage, so the call's size alone decides the
 * fragments. Each takes a round:
 *
 *   pack     a rank that stages its input copies the fragment there
 *   publish  an allgather of the buffer infos, which tells the leader that the inputs are ready
 *   launch   the leader's kernel makes the fragment of every result
 *   reply    a barrier, which tells the ranks that the leader is done
 *   confirm  in the last round, one more barrier
 *   unpack   a rank that stages its result copies the fragment from there
 *
 * If no rank stages anything, only the first round publishes and only the last replies.
 *
 * A rank that gives up gets its input back at once, and may change it under the leader's kernel.
 * Its part of a reply can be sent before that, but a rank that confirms was still in the call when
 * the leader's last kernel ended. It does so before it unpacks, which takes the GPU from the
 * leader: held up until then, the leader's next kernel would cost two more switches.
 *
 * A call in place never overwrites input that a later round needs: a fragment of a result lies on
 * the same fragment of an input block, or on an earlier one. */
#include <string.h>

#include "team_lib/cuda/cuda.h"

/* What a rank tells the others. */
typedef struct {
    tutti_handle_t src, dst;
    bool stages_src, stages_dst;
    tutti_scale_t scale;
    size_t offsets[]; /* of its result's blocks, for allgatherv */
} buffer_info_t;

static bool is_leader(const cuda_task_t *task)
{
    return task->group->rank == 0;
}

/* ---- The task's memory: each rank's buffer info, these arrays of a word for each rank, and then
 * each rank's two buffers as the round's kernel sees them ---- */

enum { SRC, DST, SCALES, SOURCES, OUTPUTS, COUNTS, OFFSETS, ARRAYS };

static size_t info_bytes(const cuda_task_t *task)
{
    size_t offsets = task->args->dst.counts ? (size_t)task->group->size : 0;
    return sizeof(buffer_info_t) + offsets * sizeof(size_t);
}

static size_t memory_bytes(const cuda_task_t *task)
{
    return (size_t)task->group->size *
           (info_bytes(task) + ARRAYS * sizeof(uint64_t) + 2 * sizeof(tutti_buffer_t));
}

static buffer_info_t *info_of(const cuda_task_t *task, int rank)
{
    return (buffer_info_t *)(task->memory + (size_t)rank * info_bytes(task));
}

static void *array_at(const cuda_task_t *task, int array)
{
    return (uint64_t *)info_of(task, task->group->size) + (size_t)array * (size_t)task->group->size;
}

static buffers_t buffers_of(const cuda_task_t *task)
{
    tutti_buffer_t *buffers = array_at(task, ARRAYS);
    return (buffers_t){.count = task->group->size,
                       .src = buffers,
                       .dst = buffers + task->group->size,
                       .scales = array_at(task, SCALES),
                       .sources = array_at(task, SOURCES),
                       .outputs = array_at(task, OUTPUTS)};
}

/* In SCRATCH_STAGING. A result that may overwrite its input shares its place. */
static size_t dst_offset(const cuda_task_t *task)
{
    if (!task->src.staged || traits_of(task->args)->in_place_is_free)
        return 0;
    return fragment_bytes_of(task, &task->args->src);
}

static fragment_t fragment_of(const cuda_task_t *task, size_t round)
{
    const block_t *staging = task->scratch[SCRATCH_STAGING];
    return (fragment_t){.start = round * task->fragments.slice,
                        .in = task->src.staged ? staging->base : NULL,
                        .out = task->dst.staged ? staging->base + dst_offset(task) : NULL,
                        .counts = array_at(task, COUNTS),
                        .offsets = array_at(task, OFFSETS)};
}

/* ---- Preparing ---- */

/* False if the leader cannot reach the buffer, which then has to be staged. */
static bool show_to_leader(const cuda_task_t *task, view_t *view)
{
    if (!is_leader(task))
        return view_share(task, view);
    view_keep(view);
    return true;
}

/* The input is also staged if results would overwrite it while the kernel still reads it. */
static const char *choose_views(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    task->src.staged =
        task->src.bytes && (args->needs_input_copy || !show_to_leader(task, &task->src));
    task->dst.staged = !show_to_leader(task, &task->dst);

    size_t src_end = task->src.staged ? fragment_bytes_of(task, &args->src) : 0;
    size_t dst_end = task->dst.staged ? dst_offset(task) + fragment_bytes_of(task, &args->dst) : 0;
    const char *problem = scratch_reserve(task, SCRATCH_STAGING, max_size(src_end, dst_end));
    if (!problem && task->src.staged)
        problem = view_stage(task, &task->src, 0, !is_leader(task));
    if (!problem && task->dst.staged)
        problem = view_stage(task, &task->dst, dst_offset(task), !is_leader(task));
    return problem;
}

/* The capacity of the table that makes the results. */
static size_t results_table_bytes(const cuda_task_t *task)
{
    const collective_traits_t *traits = traits_of(task->args);
    size_t size = (size_t)task->group->size;
    /* All results are the same: one item, with a source, scale and output for each rank. */
    if (traits->is_vector && !traits->is_prefix)
        return table_bytes(1, 3 * size);
    /* An item for each rank, or a copy for each pair of ranks. */
    bool all_pairs = task->args->collective == TUTTI_ALLTOALL;
    return table_bytes(all_pairs ? size * size : size, 2 * size * (size + 1));
}

static const char *prepare(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    size_t size = (size_t)task->group->size;
    fragment_cut(task, cuda_staging_limit);
    const char *problem = choose_views(task);
    if (!problem)
        problem = scratch_allocate_on_host(task, memory_bytes(task), 2 * size);
    if (problem)
        return problem;
    if (task->src.staged)
        stream_order_declare(task, task->fragments.count, fragment_table_bytes(task));
    if (is_leader(task))
        stream_order_declare(task, task->fragments.count, results_table_bytes(task));
    if (task->dst.staged)
        stream_order_declare(task, task->fragments.count, fragment_table_bytes(task));

    buffer_info_t *own = info_of(task, task->group->rank);
    own->src = task->src.handle;
    own->dst = task->dst.handle;
    own->stages_src = task->src.staged;
    own->stages_dst = task->dst.staged;
    if (args->dst.counts)
        memcpy(own->offsets, args->dst.offsets, size * sizeof(size_t));
    return NULL;
}

/* ---- The leader's kernel ---- */

static const char *map_buffers(cuda_task_t *task)
{
    char **src = array_at(task, SRC);
    char **dst = array_at(task, DST);
    const char *problem = NULL;
    for (int rank = 0; rank < task->group->size && !problem; rank++) {
        problem = scratch_map_peer(task, &info_of(task, rank)->src, &src[rank]);
        if (!problem)
            problem = scratch_map_peer(task, &info_of(task, rank)->dst, &dst[rank]);
    }
    return problem;
}

static tutti_buffer_t rebased(tutti_buffer_t layout, char *base, size_t skipped)
{
    layout.base = base ? base + skipped : NULL;
    return layout;
}

/* A staged fragment has the layout of the fragment's call, and any other that of the whole call. */
static void add_fragment(table_builder_t *table, const cuda_task_t *task, size_t round)
{
    const tutti_args_t *args = task->args;
    char *const *src = array_at(task, SRC);
    char *const *dst = array_at(task, DST);
    fragment_t fragment = fragment_of(task, round);
    tutti_args_t call = fragment_call(task, &fragment);
    size_t skipped = fragment.start * args->element_size;
    buffers_t all = buffers_of(task);
    for (int rank = 0; rank < all.count; rank++) {
        const buffer_info_t *info = info_of(task, rank);
        tutti_buffer_t their_dst = args->dst;
        their_dst.offsets = args->dst.counts ? info->offsets : NULL;
        all.src[rank] = info->stages_src ? rebased(call.src, src[rank], 0)
                                         : rebased(args->src, src[rank], skipped);
        all.dst[rank] = info->stages_dst ? rebased(call.dst, dst[rank], 0)
                                         : rebased(their_dst, dst[rank], skipped);
        all.scales[rank] = info->scale;
    }
    work_add_results(table, &call, &all);
}

/* ---- A round ---- */

static bool any_rank_stages(const cuda_task_t *task)
{
    for (int rank = 0; rank < task->group->size; rank++)
        if (info_of(task, rank)->stages_src || info_of(task, rank)->stages_dst)
            return true;
    return false;
}

static tutti_status_t enter_barrier(cuda_task_t *task)
{
    return task_call_on_host(
        task, &(tutti_args_t){.collective = TUTTI_BARRIER, .type = TUTTI_UINT8, .element_size = 1},
        &task->now.nested);
}

static tutti_status_t pack(cuda_task_t *task, size_t round)
{
    if (!task->src.staged)
        return TUTTI_OK;
    tutti_status_t status = round == 0 ? stream_order_follow(task) : stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    fragment_t fragment = fragment_of(task, round);
    fragment_pack(stream_order_begin_step(task), task, &fragment);
    return stream_order_take_step(task);
}

static tutti_status_t publish(cuda_task_t *task, size_t round)
{
    if (round > 0 && !any_rank_stages(task))
        return TUTTI_OK;
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    task->core->awaits_stream = false;
    buffer_info_t *own = info_of(task, task->group->rank);
    own->scale = task->args->scale; /* which may only just have been fetched */
    return task_call_on_host(task,
                             &(tutti_args_t){.collective = TUTTI_ALLGATHER,
                                             .type = TUTTI_UINT8,
                                             .in_place = true,
                                             .src = whole((char *)own, info_bytes(task)),
                                             .dst = each(task->memory, info_bytes(task)),
                                             .element_size = 1},
                             &task->now.nested);
}

static tutti_status_t launch(cuda_task_t *task, size_t round)
{
    if (!is_leader(task))
        return TUTTI_OK;
    tutti_status_t status = TUTTI_OK;
    if (round == 0)
        status = task_check(task, "reach a peer's buffer (the GPUs need peer access)",
                            map_buffers(task));
    else if (round % STEP_TABLES == 0)
        status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    add_fragment(stream_order_begin_step(task), task, round);
    return stream_order_take_step(task);
}

static tutti_status_t reply(cuda_task_t *task, size_t round)
{
    if (round + 1 < task->fragments.count && !any_rank_stages(task))
        return TUTTI_OK;
    tutti_status_t status = stream_order_await(task);
    return status == TUTTI_OK ? enter_barrier(task) : status;
}

static tutti_status_t confirm(cuda_task_t *task, size_t round)
{
    return round + 1 == task->fragments.count ? enter_barrier(task) : TUTTI_OK;
}

static tutti_status_t unpack(cuda_task_t *task, size_t round)
{
    if (!task->dst.staged)
        return TUTTI_OK;
    fragment_t fragment = fragment_of(task, round);
    fragment_unpack(stream_order_begin_step(task), task, &fragment);
    return stream_order_take_step(task);
}

static tutti_status_t take_rounds(cuda_task_t *task)
{
    static round_stage_t *const stages[] = {pack, publish, launch, reply, confirm, unpack};
    return rounds_advance(task, stages, COUNT_OF(stages));
}

const schedule_t leader_schedule = {prepare,
                                    {task_make_host_team, take_rounds, stream_order_finish}};
