/* The schedule of alltoall(v). Every pair of ranks has a cell, and the leaders carry all cells
 * between two domains in one message. For alltoall a cell is a slice of the pair's block. For
 * alltoallv it holds the block's size, and the block if it fits; larger blocks go straight to their
 * ranks. */
#include <stdlib.h>
#include <string.h>

#include "team_lib/hier/hier.h"
#include "utils/basics.h"

#define LARGEST_IN_CELL (ALLTOALLV_CELL - sizeof(size_t))

static bool varies(const hier_team_t *team)
{
    return team->call->collective == TUTTI_ALLTOALLV;
}

static size_t cell_bytes(const hier_team_t *team, const fragment_t *fragment)
{
    return varies(team) ? ALLTOALLV_CELL
                        : window_length(team->call->src.count, fragment->start, team->slice);
}

static size_t own_width(const hier_team_t *team)
{
    return (size_t)layout_width(&team->layout, team->layout.own);
}

static void cut(hier_team_t *team)
{
    size_t size = (size_t)team->group->size;
    pipeline_cut(team, varies(team) ? 0 : team->call->src.count,
                 size * (size_t)team->layout.widest);
    team->area_bytes = (varies(team) ? ALLTOALLV_CELL : team->slice) * size *
                       (team->layout.local == 0 ? own_width(team) : 1);
}

/* ---- Cells ---- */

static tutti_status_t gather_at_leader(hier_team_t *team, fragment_t *fragment)
{
    const tutti_buffer_t *src = &team->call->src;
    size_t cell = cell_bytes(team, fragment);
    for (int position = 0; position < team->group->size; position++) {
        int rank = team->layout.members[position];
        char *to = fragment->areas[0] + (size_t)position * cell;
        size_t bytes = cell;
        if (varies(team)) {
            to = mempcpy(memset(to, 0, cell), &src->counts[rank], sizeof(size_t));
            bytes = src->counts[rank] <= LARGEST_IN_CELL ? src->counts[rank] : 0;
        }
        if (bytes)
            memcpy(to, src->base + tutti_block_offset(src, rank) + fragment->start, bytes);
    }
    size_t row = cell * (size_t)team->group->size;
    return pipeline_post(team, fragment, WITHIN, TUTTI_GATHER, whole(fragment->areas[0], row),
                         each(fragment->areas[1], row), 0);
}

/* From [sender][receiver] to [domain][sender][receiver in it]. What comes back is then
 * [sender][receiver], for all senders and this domain's receivers. */
static tutti_status_t exchange_across(hier_team_t *team, fragment_t *fragment)
{
    const layout_t *layout = &team->layout;
    size_t cell = cell_bytes(team, fragment);
    char *to = fragment->areas[0];
    if (layout->local > 0)
        return TUTTI_OK;
    for (int domain = 0; domain < layout->domains; domain++) {
        size_t run = (size_t)layout_width(layout, domain) * cell;
        fragment->counts[domain] = run * own_width(team);
        for (size_t sender = 0; sender < own_width(team); sender++)
            to = mempcpy(to,
                         fragment->areas[1] +
                             (sender * (size_t)team->group->size + (size_t)layout->starts[domain]) *
                                 cell,
                         run);
    }
    if (layout->rails == layout->widest)
        return pipeline_post(team, fragment, ACROSS, TUTTI_ALLTOALL,
                             each(fragment->areas[0], fragment->counts[0]),
                             each(fragment->areas[1], fragment->counts[0]), 0);
    tutti_buffer_t src =
        varying(fragment->areas[0], fragment->counts, fragment->offsets, layout->domains);
    return pipeline_post(
        team, fragment, ACROSS, TUTTI_ALLTOALLV, src,
        varying(fragment->areas[1], fragment->counts, fragment->offsets, layout->domains), 0);
}

static tutti_status_t scatter_from_leader(hier_team_t *team, fragment_t *fragment)
{
    size_t size = (size_t)team->group->size;
    size_t cell = cell_bytes(team, fragment);
    char *to = fragment->areas[0];
    for (size_t receiver = 0; team->layout.local == 0 && receiver < own_width(team); receiver++)
        for (size_t sender = 0; sender < size; sender++)
            to = mempcpy(to, fragment->areas[1] + (sender * own_width(team) + receiver) * cell,
                         cell);
    return pipeline_post(team, fragment, WITHIN, TUTTI_SCATTER,
                         each(fragment->areas[0], size * cell),
                         whole(fragment->areas[1], size * cell), 0);
}

static tutti_status_t unpack(hier_team_t *team, fragment_t *fragment)
{
    const tutti_buffer_t *dst = &team->call->dst;
    size_t cell = cell_bytes(team, fragment);
    for (int position = 0; position < team->group->size; position++) {
        int rank = team->layout.members[position];
        const char *from = fragment->areas[1] + (size_t)position * cell;
        size_t bytes = cell;
        if (varies(team)) {
            memcpy(&bytes, from, sizeof(bytes));
            from += sizeof(bytes);
            if (bytes != dst->counts[rank])
                return hier_services->fail(team->group, TUTTI_ERR_MISMATCH,
                                           "the sizes differ in alltoallv: rank %d sent %zu bytes, "
                                           "but this rank expected %zu",
                                           team->group->world_ranks[rank], bytes,
                                           dst->counts[rank]);
            bytes = bytes <= LARGEST_IN_CELL ? bytes : 0;
        }
        if (bytes)
            memcpy(dst->base + tutti_block_offset(dst, rank) + fragment->start, from, bytes);
    }
    return TUTTI_OK;
}

const schedule_t alltoall_schedule = {
    cut, {gather_at_leader, exchange_across, scatter_from_leader, unpack}};

/* ---- Large blocks ---- */

static tutti_status_t post_message(hier_team_t *team, tutti_collective_t collective, int peer,
                                   char *base, size_t bytes)
{
    tutti_args_t call = {collective, TUTTI_MEMORY_HOST, TUTTI_UINT8, .root = peer,
                         .element_size = 1};
    *(collective == TUTTI_SEND ? &call.src : &call.dst) = whole(base, bytes);
    return hier_services->nested(team->subgroups.teams[FLAT], team->task, &call,
                                 &team->messages[team->message_count++]);
}

tutti_status_t alltoallv_post_large(hier_team_t *team)
{
    const tutti_args_t *call = team->call;
    int size = team->group->size;
    size_t saved = 0;
    for (int rank = 0; call->needs_input_copy && rank < size; rank++)
        saved += call->src.counts[rank];
    team->messages = calloc(2 * (size_t)size, sizeof(tutti_request_t *));
    char *copy = team->saved_input = saved ? malloc(saved) : NULL;
    if (!team->messages || (saved && !copy))
        return hier_services->fail(team->group, TUTTI_ERR_NO_MEMORY,
                                   "hier has no memory for an alltoallv");

    tutti_status_t status = TUTTI_OK;
    for (int distance = 0; distance < size && status == TUTTI_OK; distance++) {
        int peer = (team->group->rank + distance) % size;
        size_t bytes = call->src.counts[peer];
        if (bytes > LARGEST_IN_CELL) {
            char *from = call->src.base + call->src.offsets[peer];
            status = post_message(team, TUTTI_SEND, peer, copy ? memcpy(copy, from, bytes) : from,
                                  bytes);
            copy = copy ? copy + bytes : NULL;
        }
        if (status == TUTTI_OK && call->dst.counts[peer] > LARGEST_IN_CELL)
            status = post_message(team, TUTTI_RECV, peer, call->dst.base + call->dst.offsets[peer],
                                  call->dst.counts[peer]);
    }
    return status;
}
