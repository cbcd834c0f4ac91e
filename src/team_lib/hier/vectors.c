/* The schedules of the collectives whose data is one vector. */
#include "team_lib/hier/hier.h"
#include "utils/basics.h"

static void cut(hier_team_t *team)
{
    const tutti_args_t *call = team->call;
    pipeline_cut(team, call->src.count, 1);
    if (!team->widens && (call->collective != TUTTI_REDUCE || team->layout.local > 0))
        team->area_bytes = 0;
}

static size_t length_of(const hier_team_t *team, const fragment_t *fragment)
{
    return window_length(team->call->src.count, fragment->start, team->slice);
}

static char *part_of(const hier_team_t *team, const tutti_buffer_t *buffer,
                     const fragment_t *fragment)
{
    return buffer->base ? buffer->base + fragment->start * team->call->element_size : NULL;
}

/* This rank's contribution as accumulators, once the first stage has widened it. */
static tutti_buffer_t contribution(const hier_team_t *team, const fragment_t *fragment)
{
    return whole(team->widens ? fragment->areas[0] : part_of(team, &team->call->src, fragment),
                 length_of(team, fragment));
}

static void widen(const hier_team_t *team, const fragment_t *fragment)
{
    if (team->widens)
        accumulators_widen(team, fragment->areas[0], part_of(team, &team->call->src, fragment),
                           length_of(team, fragment));
}

/* ---- Allreduce: each rail takes a slice of the fragment across ---- */

static int rails_of(const hier_team_t *team)
{
    return team->task->algorithm == HIERARCHY_SPLIT ? team->layout.rails : 1;
}

static size_t rail_start(const hier_team_t *team, const fragment_t *fragment, int rail)
{
    size_t length = length_of(team, fragment);
    return min_size((size_t)rail * divide_up(length, (size_t)rails_of(team)), length);
}

static tutti_buffer_t own_result(const hier_team_t *team, const fragment_t *fragment, size_t unit)
{
    size_t start = rail_start(team, fragment, team->layout.local);
    size_t count = rail_start(team, fragment, team->layout.local + 1) - start;
    return whole(
        count ? part_of(team, &team->call->dst, fragment) + start * team->call->element_size : NULL,
        count * unit);
}

static tutti_buffer_t own_accumulators(const hier_team_t *team, const fragment_t *fragment)
{
    tutti_buffer_t result = own_result(team, fragment, 1);
    return team->widens ? whole(fragment->areas[1], result.count) : result;
}

static tutti_buffer_t rail_slices(const hier_team_t *team, fragment_t *fragment, char *base,
                                  size_t unit)
{
    int width = layout_width(&team->layout, team->layout.own);
    for (int rail = 0; rail < width; rail++)
        fragment->counts[rail] =
            (rail_start(team, fragment, rail + 1) - rail_start(team, fragment, rail)) * unit;
    return varying(base, fragment->counts, fragment->offsets, width);
}

static tutti_status_t reduce_to_rails(hier_team_t *team, fragment_t *fragment)
{
    widen(team, fragment);
    tutti_buffer_t input = contribution(team, fragment);
    tutti_buffer_t output = own_accumulators(team, fragment);
    if (rails_of(team) == 1)
        return pipeline_post(team, fragment, WITHIN, TUTTI_REDUCE, input,
                             whole(output.base, input.count), 0);
    return pipeline_post(team, fragment, WITHIN, TUTTI_REDUCE_SCATTERV,
                         rail_slices(team, fragment, input.base, 1), output, 0);
}

static tutti_status_t reduce_along_rail(hier_team_t *team, fragment_t *fragment)
{
    tutti_buffer_t slice = own_accumulators(team, fragment);
    return team->layout.local < rails_of(team)
               ? pipeline_post(team, fragment, ACROSS, TUTTI_ALLREDUCE, slice, slice, 0)
               : TUTTI_OK;
}

static tutti_status_t spread_results(hier_team_t *team, fragment_t *fragment)
{
    size_t element_size = team->call->element_size;
    tutti_buffer_t accumulators = own_accumulators(team, fragment);
    tutti_buffer_t own = own_result(team, fragment, element_size);
    tutti_buffer_t all =
        whole(part_of(team, &team->call->dst, fragment), length_of(team, fragment) * element_size);
    accumulators_finish(team, own.base, accumulators.base, accumulators.count);
    if (rails_of(team) == 1)
        return pipeline_post(team, fragment, WITHIN, TUTTI_BROADCAST, all, all, 0);
    return pipeline_post(team, fragment, WITHIN, TUTTI_ALLGATHERV, own,
                         rail_slices(team, fragment, all.base, element_size), 0);
}

const schedule_t allreduce_schedule = {cut, {reduce_to_rails, reduce_along_rail, spread_results}};

/* ---- Rooted calls. A root that is no leader reaches its leader with its domain's own phase,
 * which therefore comes first in a broadcast and last in a reduce. ---- */

typedef struct {
    int domain, local;
    bool detours; /* this rank's domain has the root, and the root is not its leader */
} root_t;

static root_t root_of(const hier_team_t *team)
{
    root_t root;
    layout_find(&team->layout, team->call->root, &root.domain, &root.local);
    root.detours = root.domain == team->layout.own && root.local > 0;
    return root;
}

static tutti_status_t broadcast_if(hier_team_t *team, fragment_t *fragment, bool takes_part,
                                   level_t level, int root)
{
    tutti_buffer_t part =
        whole(part_of(team, &team->call->dst, fragment), length_of(team, fragment));
    return takes_part ? pipeline_post(team, fragment, level, TUTTI_BROADCAST, part, part, root)
                      : TUTTI_OK;
}

static tutti_status_t broadcast_from_root(hier_team_t *team, fragment_t *fragment)
{
    root_t root = root_of(team);
    return broadcast_if(team, fragment, root.detours, WITHIN, root.local);
}

static tutti_status_t broadcast_across(hier_team_t *team, fragment_t *fragment)
{
    return broadcast_if(team, fragment, team->layout.local == 0, ACROSS, root_of(team).domain);
}

static tutti_status_t broadcast_from_leader(hier_team_t *team, fragment_t *fragment)
{
    return broadcast_if(team, fragment, !root_of(team).detours, WITHIN, 0);
}

const schedule_t broadcast_schedule = {
    cut, {broadcast_from_root, broadcast_across, broadcast_from_leader}};

static tutti_buffer_t running_total(const hier_team_t *team, const fragment_t *fragment)
{
    bool in_result = team->group->rank == team->call->root && !team->widens;
    return whole(in_result ? part_of(team, &team->call->dst, fragment) : fragment->areas[1],
                 length_of(team, fragment));
}

static tutti_status_t reduce_to_leader(hier_team_t *team, fragment_t *fragment)
{
    widen(team, fragment);
    return root_of(team).detours
               ? TUTTI_OK
               : pipeline_post(team, fragment, WITHIN, TUTTI_REDUCE, contribution(team, fragment),
                               running_total(team, fragment), 0);
}

static tutti_status_t reduce_across(hier_team_t *team, fragment_t *fragment)
{
    root_t root = root_of(team);
    tutti_buffer_t total = running_total(team, fragment);
    return team->layout.local > 0
               ? TUTTI_OK
               : pipeline_post(team, fragment, ACROSS, TUTTI_REDUCE,
                               root.detours ? contribution(team, fragment) : total, total,
                               root.domain);
}

static tutti_status_t reduce_to_root(hier_team_t *team, fragment_t *fragment)
{
    root_t root = root_of(team);
    tutti_buffer_t total = running_total(team, fragment);
    return !root.detours
               ? TUTTI_OK
               : pipeline_post(team, fragment, WITHIN, TUTTI_REDUCE,
                               team->layout.local == 0 ? total : contribution(team, fragment),
                               total, root.local);
}

static tutti_status_t finish_on_root(hier_team_t *team, fragment_t *fragment)
{
    if (team->group->rank == team->call->root)
        accumulators_finish(team, part_of(team, &team->call->dst, fragment),
                            running_total(team, fragment).base, length_of(team, fragment));
    return TUTTI_OK;
}

const schedule_t reduce_schedule = {
    cut, {reduce_to_leader, reduce_across, reduce_to_root, finish_on_root}};

/* ---- Barrier: an empty reduce and broadcast still tell who has come ---- */

static tutti_status_t gather_at_leader(hier_team_t *team, fragment_t *fragment)
{
    return pipeline_post(team, fragment, WITHIN, TUTTI_REDUCE, whole(NULL, 0), whole(NULL, 0), 0);
}

static tutti_status_t meet_across(hier_team_t *team, fragment_t *fragment)
{
    return team->layout.local > 0 ? TUTTI_OK
                                  : pipeline_post(team, fragment, ACROSS, TUTTI_BARRIER,
                                                  whole(NULL, 0), whole(NULL, 0), 0);
}

const schedule_t barrier_schedule = {cut, {gather_at_leader, meet_across, broadcast_from_leader}};
