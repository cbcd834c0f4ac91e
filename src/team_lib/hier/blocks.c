/* The schedules of allgather(v) and reduce_scatter(v). A fragment is a slice of every rank's block,
 * packed domain by domain so that a leader sends its domain's share in one piece. */
#include <string.h>

#include "team_lib/hier/hier.h"
#include "utils/basics.h"

static const tutti_buffer_t *blocks_of(const hier_team_t *team)
{
    return team->call->op ? &team->call->src : &team->call->dst;
}

static void cut(hier_team_t *team)
{
    pipeline_cut(team, blocks_of(team)->count, (size_t)team->group->size);
}

/* These take a position in the layout's members. */
static size_t length_at(const hier_team_t *team, const fragment_t *fragment, int position)
{
    return window_length(tutti_block_count(blocks_of(team), team->layout.members[position]),
                         fragment->start, team->slice);
}

static size_t offset_at(const hier_team_t *team, const fragment_t *fragment, int position)
{
    return tutti_block_offset(blocks_of(team), team->layout.members[position]) + fragment->start;
}

static size_t length_between(const hier_team_t *team, const fragment_t *fragment, int first,
                             int end)
{
    size_t length = 0;
    for (int position = first; position < end; position++)
        length += length_at(team, fragment, position);
    return length;
}

static size_t whole_length(const hier_team_t *team, const fragment_t *fragment)
{
    return length_between(team, fragment, 0, team->group->size);
}

/* Then the caller's buffer can stand in for the packed fragment. */
static bool is_packed_already(const hier_team_t *team, const fragment_t *fragment)
{
    size_t at = 0;
    for (int position = 0; position < team->group->size;
         at += length_at(team, fragment, position++))
        if (length_at(team, fragment, position) && offset_at(team, fragment, position) != at)
            return false;
    return !team->widens && at > 0;
}

static char *own_domain_in(const hier_team_t *team, const fragment_t *fragment, char *packed)
{
    return packed + length_between(team, fragment, 0, team->layout.starts[team->layout.own]) *
                        team->accumulator.element_size;
}

/* The slices of this domain's ranks, in bytes. */
static tutti_buffer_t by_rank(const hier_team_t *team, fragment_t *fragment, char *packed)
{
    int width = layout_width(&team->layout, team->layout.own);
    for (int i = 0; i < width; i++)
        fragment->counts[i] = length_at(team, fragment, team->layout.starts[team->layout.own] + i) *
                              team->accumulator.element_size;
    packed = own_domain_in(team, fragment, packed);
    return blocks_of(team)->counts ? varying(packed, fragment->counts, fragment->offsets, width)
                                   : each(packed, fragment->counts[0]);
}

/* The leaders' call, in place on the packed fragment. */
static tutti_status_t post_across(hier_team_t *team, fragment_t *fragment, char *packed)
{
    const layout_t *layout = &team->layout;
    if (layout->local > 0)
        return TUTTI_OK;
    for (int domain = 0; domain < layout->domains; domain++)
        fragment->counts[domain] =
            length_between(team, fragment, layout->starts[domain], layout->starts[domain + 1]);
    tutti_buffer_t all = varying(packed, fragment->counts, fragment->offsets, layout->domains);
    tutti_buffer_t own =
        whole(own_domain_in(team, fragment, packed), fragment->counts[layout->own]);
    return team->call->op
               ? pipeline_post(team, fragment, ACROSS, TUTTI_REDUCE_SCATTERV, all, own, 0)
               : pipeline_post(team, fragment, ACROSS, TUTTI_ALLGATHERV, own, all, 0);
}

/* This rank's slice of the buffer that holds only its own block. */
static tutti_buffer_t own_slice(const hier_team_t *team, const fragment_t *fragment,
                                const tutti_buffer_t *buffer)
{
    size_t length = window_length(buffer->count, fragment->start, team->slice);
    return whole(length ? buffer->base + fragment->start * team->call->element_size : NULL, length);
}

/* ---- Allgather ---- */

static char *gathered(const hier_team_t *team, const fragment_t *fragment)
{
    return is_packed_already(team, fragment) ? team->call->dst.base : fragment->areas[0];
}

static tutti_status_t gather_at_leader(hier_team_t *team, fragment_t *fragment)
{
    return pipeline_post(team, fragment, WITHIN,
                         team->call->dst.counts ? TUTTI_GATHERV : TUTTI_GATHER,
                         own_slice(team, fragment, &team->call->src),
                         by_rank(team, fragment, gathered(team, fragment)), 0);
}

static tutti_status_t gather_across(hier_team_t *team, fragment_t *fragment)
{
    return post_across(team, fragment, gathered(team, fragment));
}

static tutti_status_t broadcast_from_leader(hier_team_t *team, fragment_t *fragment)
{
    tutti_buffer_t all = whole(gathered(team, fragment), whole_length(team, fragment));
    return pipeline_post(team, fragment, WITHIN, TUTTI_BROADCAST, all, all, 0);
}

static tutti_status_t unpack(hier_team_t *team, fragment_t *fragment)
{
    const char *from = fragment->areas[0];
    bool unpacks = !is_packed_already(team, fragment);
    for (int position = 0; unpacks && position < team->group->size; position++) {
        size_t length = length_at(team, fragment, position);
        if (length)
            memcpy(team->call->dst.base + offset_at(team, fragment, position), from, length);
        from += length;
    }
    return TUTTI_OK;
}

const schedule_t allgather_schedule = {
    cut, {gather_at_leader, gather_across, broadcast_from_leader, unpack}};

/* ---- Reduce-scatter. In place at the front is safe: a result lands only on input of its own
 * fragment or an earlier one, which the first stage has read. ---- */

static tutti_status_t reduce_to_leader(hier_team_t *team, fragment_t *fragment)
{
    const tutti_args_t *call = team->call;
    bool packs = !is_packed_already(team, fragment);
    char *to = fragment->areas[0];
    for (int position = 0; packs && position < team->group->size; position++) {
        size_t length = length_at(team, fragment, position);
        if (length)
            accumulators_widen(
                team, to, call->src.base + offset_at(team, fragment, position) * call->element_size,
                length);
        to += length * team->accumulator.element_size;
    }
    size_t length = whole_length(team, fragment);
    return pipeline_post(team, fragment, WITHIN, TUTTI_REDUCE,
                         whole(packs ? fragment->areas[0] : call->src.base, length),
                         whole(fragment->areas[0], length), 0);
}

static tutti_status_t reduce_across(hier_team_t *team, fragment_t *fragment)
{
    return post_across(team, fragment, fragment->areas[0]);
}

static char *own_accumulators(const hier_team_t *team, const fragment_t *fragment)
{
    return team->widens ? fragment->areas[1] : own_slice(team, fragment, &team->call->dst).base;
}

static tutti_status_t scatter_from_leader(hier_team_t *team, fragment_t *fragment)
{
    size_t bytes =
        own_slice(team, fragment, &team->call->dst).count * team->accumulator.element_size;
    return pipeline_post(team, fragment, WITHIN,
                         team->call->src.counts ? TUTTI_SCATTERV : TUTTI_SCATTER,
                         by_rank(team, fragment, fragment->areas[0]),
                         whole(own_accumulators(team, fragment), bytes), 0);
}

static tutti_status_t finish(hier_team_t *team, fragment_t *fragment)
{
    tutti_buffer_t result = own_slice(team, fragment, &team->call->dst);
    accumulators_finish(team, result.base, own_accumulators(team, fragment), result.count);
    return TUTTI_OK;
}

const schedule_t reduce_scatter_schedule = {
    cut, {reduce_to_leader, reduce_across, scatter_from_leader, finish}};
