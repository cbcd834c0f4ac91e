/* The schedules of alltoall and alltoallv. Every pair of ranks has a cell, and the leaders carry
 * all cells between two domains in one message.
 *
 * For alltoall a cell is a slice of the pair's block. For alltoallv, which runs on host memory
 * only, a cell holds the block's size, and the block if it fits. Larger blocks go straight to their
 * ranks as messages. Their tag is the task's slot, so that they match in the order of the slot's
 * calls. */
#include <string.h>

#include "team_lib/hier/hier.h"

#define MAX_BYTES_IN_CELL (ALLTOALLV_CELL - sizeof(size_t))

static size_t own_width(const hier_task_t *task)
{
    return (size_t)layout_width(task->layout, task->layout->own);
}

/* An area holds a cell for each rank; a leader's does so for each rank of its domain. */
static size_t cells_per_area(const hier_task_t *task)
{
    return (size_t)task->group->size * (task->layout->local == 0 ? own_width(task) : 1);
}

static size_t cell_bytes(const hier_task_t *task, const fragment_t *fragment)
{
    if (traits_of(task->args)->has_counts)
        return ALLTOALLV_CELL;
    return window_length(task->args->src.count, fragment->start, task->fragments.slice);
}

/* ---- The way of the cells, from area 0 of the senders to area 1 of the receivers ---- */

static tutti_status_t gather_at_leader(hier_task_t *task, fragment_t *fragment)
{
    size_t row = cell_bytes(task, fragment) * (size_t)task->group->size;
    return schedule_nest(task, WITHIN, TUTTI_GATHER, whole(fragment->areas[0], row),
                         each(fragment->areas[1], row), 0);
}

/* Copies cells from area 1 to area 0. */
static void move_cells(hier_task_t *task, const fragment_t *fragment, size_t to, size_t from,
                       size_t count)
{
    size_t cell = cell_bytes(task, fragment);
    if (cell)
        local_copy(task, fragment->areas[0] + to * cell, fragment->areas[1] + from * cell,
                   count * cell);
}

/* Reorders the cells from [sender][receiver] to [domain][sender][receiver in that domain]. What
 * comes back is then [sender][receiver], for all senders and this domain's receivers. */
static tutti_status_t exchange_across(hier_task_t *task, fragment_t *fragment)
{
    const layout_t *layout = task->layout;
    if (layout->local > 0)
        return TUTTI_OK;
    size_t size = (size_t)task->group->size;
    size_t senders = own_width(task);
    for (int domain = 0; domain < layout->domains; domain++) {
        size_t first = (size_t)layout->starts[domain];
        size_t receivers = (size_t)layout_width(layout, domain);
        fragment->counts[domain] = senders * receivers * cell_bytes(task, fragment);
        for (size_t sender = 0; sender < senders; sender++)
            move_cells(task, fragment, first * senders + sender * receivers, sender * size + first,
                       receivers);
    }
    if (layout->rails == layout->widest)
        return schedule_nest(task, ACROSS, TUTTI_ALLTOALL,
                             each(fragment->areas[0], fragment->counts[0]),
                             each(fragment->areas[1], fragment->counts[0]), 0);
    tutti_buffer_t src =
        varying(fragment->areas[0], fragment->counts, fragment->offsets, layout->domains);
    tutti_buffer_t dst =
        varying(fragment->areas[1], fragment->counts, fragment->offsets, layout->domains);
    return schedule_nest(task, ACROSS, TUTTI_ALLTOALLV, src, dst, 0);
}

/* The leader first reorders the cells to [receiver][sender]. */
static tutti_status_t scatter_from_leader(hier_task_t *task, fragment_t *fragment)
{
    size_t size = (size_t)task->group->size;
    size_t receivers = task->layout->local == 0 ? own_width(task) : 0;
    for (size_t receiver = 0; receiver < receivers; receiver++)
        for (size_t sender = 0; sender < size; sender++)
            move_cells(task, fragment, receiver * size + sender, sender * receivers + receiver, 1);
    size_t row = cell_bytes(task, fragment) * size;
    return schedule_nest(task, WITHIN, TUTTI_SCATTER, each(fragment->areas[0], row),
                         whole(fragment->areas[1], row), 0);
}

/* ---- Alltoall ---- */

static void cut_slices(hier_task_t *task)
{
    schedule_cut(task, task->args->src.count,
                 (size_t)task->group->size * (size_t)task->layout->widest);
    task->area_bytes = task->fragments.slice * cells_per_area(task);
}

static char *slice_at(const hier_task_t *task, const fragment_t *fragment,
                      const tutti_buffer_t *buffer, int position)
{
    return buffer->base + tutti_block_offset(buffer, task->layout->members[position]) +
           fragment->start;
}

static tutti_status_t pack_slices(hier_task_t *task, fragment_t *fragment)
{
    size_t cell = cell_bytes(task, fragment);
    for (int position = 0; cell && position < task->group->size; position++)
        local_copy(task, fragment->areas[0] + (size_t)position * cell,
                   slice_at(task, fragment, &task->args->src, position), cell);
    return gather_at_leader(task, fragment);
}

static tutti_status_t unpack_slices(hier_task_t *task, fragment_t *fragment)
{
    size_t cell = cell_bytes(task, fragment);
    for (int position = 0; cell && position < task->group->size; position++)
        local_copy(task, slice_at(task, fragment, &task->args->dst, position),
                   fragment->areas[1] + (size_t)position * cell, cell);
    return TUTTI_OK;
}

const schedule_t alltoall_schedule = {
    .cut = cut_slices,
    .stages = {pack_slices, exchange_across, scatter_from_leader, unpack_slices}};

/* ---- Alltoallv ----
 *
 * The task's extra memory has room for a send and a receive for each rank. Behind those, a call
 * that needs a copy of its input has the blocks that go as messages, in the order of the ranks. */

/* 0 if the block goes in its cell. */
static size_t message_bytes(const tutti_buffer_t *buffer, int rank)
{
    return buffer->counts[rank] > MAX_BYTES_IN_CELL ? buffer->counts[rank] : 0;
}

static size_t saved_bytes_before(const hier_task_t *task, int rank)
{
    size_t bytes = 0;
    for (int block = 0; task->args->needs_input_copy && block < rank; block++)
        bytes += message_bytes(&task->args->src, block);
    return bytes;
}

static size_t request_bytes(const hier_task_t *task)
{
    return 2 * (size_t)task->group->size * sizeof(tutti_request_t *);
}

static char *saved_input(const hier_task_t *task)
{
    return (char *)task->extra + request_bytes(task);
}

static void cut_cells(hier_task_t *task)
{
    ASSERT(task->args->memory == TUTTI_MEMORY_HOST);
    task->fragments = (fragments_t){.count = 1};
    task->area_bytes = ALLTOALLV_CELL * cells_per_area(task);
    task->extra_bytes = request_bytes(task) + saved_bytes_before(task, task->group->size);
    task->saved_bytes = 0;
}

/* Copies the next fragment's worth of the input. */
static tutti_status_t save_input(hier_task_t *task)
{
    const tutti_buffer_t *src = &task->args->src;
    size_t total = task->extra_bytes - request_bytes(task);
    size_t end = min_size(task->saved_bytes + HIERARCHY_FRAGMENT_BYTES, total);
    size_t block_start = 0;
    for (int rank = 0; task->saved_bytes < end; block_start += message_bytes(src, rank++)) {
        size_t done = task->saved_bytes - block_start;
        size_t bytes = window_length(message_bytes(src, rank), done, end - task->saved_bytes);
        if (bytes)
            memcpy(saved_input(task) + task->saved_bytes, src->base + src->offsets[rank] + done,
                   bytes);
        task->saved_bytes += bytes;
    }
    task->base->progressed = true;
    return end == total ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

static tutti_status_t post_message(hier_task_t *task, tutti_collective_t collective, int peer,
                                   tutti_buffer_t block)
{
    const hier_team_t *team = task->base->team;
    tutti_args_t message = {.collective = collective,
                            .memory = TUTTI_MEMORY_HOST,
                            .type = TUTTI_UINT8,
                            .root = peer,
                            .tag = task->base->slot,
                            .element_size = 1};
    *(collective == TUTTI_SEND ? &message.src : &message.dst) = block;
    ASSERT(task->message_count < 2 * task->group->size);
    tutti_request_t **request = &task->messages[task->message_count++];
    *request = NULL;
    return hier_services->nested(team->subgroups.teams[FLAT], task->base, &message, request);
}

/* Each rank starts with itself, so that no rank is sent to by all at once. */
static tutti_status_t post_messages(hier_task_t *task)
{
    const tutti_args_t *args = task->args;
    size_t saved_at = saved_bytes_before(task, task->group->rank);
    task->messages = task->extra;
    for (int distance = 0; distance < task->group->size; distance++) {
        int peer = (task->group->rank + distance) % task->group->size;
        size_t outgoing = message_bytes(&args->src, peer);
        size_t incoming = message_bytes(&args->dst, peer);
        tutti_status_t status = TUTTI_OK;
        if (peer == 0)
            saved_at = 0;
        if (outgoing) {
            char *from = args->needs_input_copy ? saved_input(task) + saved_at
                                                : args->src.base + args->src.offsets[peer];
            status = post_message(task, TUTTI_SEND, peer, whole(from, outgoing));
            saved_at += outgoing;
        }
        if (status != TUTTI_OK)
            return status;
        if (incoming)
            status = post_message(task, TUTTI_RECV, peer,
                                  whole(args->dst.base + args->dst.offsets[peer], incoming));
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* The cells are packed before any receive is posted, which in place could overwrite their input. */
static tutti_status_t pack_cells(hier_task_t *task, fragment_t *fragment)
{
    const tutti_buffer_t *src = &task->args->src;
    for (int position = 0; position < task->group->size; position++) {
        int rank = task->layout->members[position];
        size_t bytes = src->counts[rank];
        char *cell = fragment->areas[0] + (size_t)position * ALLTOALLV_CELL;
        memset(cell, 0, ALLTOALLV_CELL);
        memcpy(cell, &bytes, sizeof(bytes));
        if (bytes && bytes <= MAX_BYTES_IN_CELL)
            memcpy(cell + sizeof(bytes), src->base + src->offsets[rank], bytes);
    }
    tutti_status_t status = post_messages(task);
    if (status != TUTTI_OK)
        return status;
    return gather_at_leader(task, fragment);
}

static tutti_status_t unpack_cells(hier_task_t *task, fragment_t *fragment)
{
    const tutti_buffer_t *dst = &task->args->dst;
    for (int position = 0; position < task->group->size; position++) {
        int rank = task->layout->members[position];
        const char *cell = fragment->areas[1] + (size_t)position * ALLTOALLV_CELL;
        size_t bytes;
        memcpy(&bytes, cell, sizeof(bytes));
        if (bytes != dst->counts[rank])
            return hier_services->fail(task->group, TUTTI_ERR_MISMATCH,
                                       "the sizes differ in alltoallv: rank %d sent %zu bytes, "
                                       "but this rank expected %zu",
                                       task->group->world_ranks[rank], bytes, dst->counts[rank]);
        if (bytes && bytes <= MAX_BYTES_IN_CELL)
            memcpy(dst->base + dst->offsets[rank], cell + sizeof(bytes), bytes);
    }
    return TUTTI_OK;
}

const schedule_t alltoallv_schedule = {
    .cut = cut_cells,
    .prepare = save_input,
    .stages = {pack_cells, exchange_across, scatter_from_leader, unpack_cells},
    .sends_messages = true};
