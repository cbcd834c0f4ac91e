#include "plan/plan.h"

#include <stdlib.h>

static bool make_room(plan_t *plan, void **array, int *capacity, int used, size_t item_bytes)
{
    if (plan->out_of_memory || used < *capacity)
        return !plan->out_of_memory;
    int larger = *capacity ? 2 * *capacity : 8;
    void *grown = realloc(*array, (size_t)larger * item_bytes);
    if (!grown) {
        plan->out_of_memory = true;
        return false;
    }
    *array = grown;
    *capacity = larger;
    return true;
}

static place_t normalise(plan_t *plan, place_t place, int count)
{
    place.block = plan_wrap(place.block, plan->blocks);
    if (place.buffer != PLAN_SCRATCH)
        place.slot = 0;
    else if (place.slot + count > plan->slots)
        plan->slots = place.slot + count;
    return place;
}

static void add_step(plan_t *plan, step_kind_t kind, int peer, place_t place, int count)
{
    if (count > 0 && make_room(plan, (void **)&plan->steps, &plan->step_capacity, plan->step_count,
                               sizeof(step_t)))
        plan->steps[plan->step_count++] = (step_t){.kind = kind,
                                                   .round = plan->rounds - 1,
                                                   .peer = plan_wrap(peer, plan->size),
                                                   .count = count,
                                                   .place = normalise(plan, place, count),
                                                   .first_source = plan->source_count};
}

void plan_send(plan_t *plan, int peer, place_t from, int count)
{
    add_step(plan, STEP_SEND, peer, from, count);
}

void plan_receive(plan_t *plan, int peer, place_t to, int count)
{
    add_step(plan, STEP_RECEIVE, peer, to, count);
}

void plan_reduce_into(plan_t *plan, place_t to, int count)
{
    add_step(plan, STEP_REDUCE, plan->rank, to, count);
}

void plan_reduce_source(plan_t *plan, place_t source)
{
    if (!make_room(plan, (void **)&plan->sources, &plan->source_capacity, plan->source_count,
                   sizeof(place_t)))
        return;
    step_t *step = &plan->steps[plan->step_count - 1];
    plan->sources[plan->source_count++] = normalise(plan, source, step->count);
    step->source_count++;
}

void plan_copy(plan_t *plan, place_t to, place_t from, int count)
{
    if (count == 0)
        return;
    plan_reduce_into(plan, to, count);
    plan_reduce_source(plan, from);
}

void plan_reduce(plan_t *plan, place_t to, place_t left, place_t right, int count)
{
    if (count == 0)
        return;
    plan_copy(plan, to, left, count);
    plan_reduce_source(plan, right);
}

static void measure_rounds(plan_t *plan)
{
    int transfers = 0;
    int blocks = 0;
    plan->max_round_transfers = plan->max_round_blocks = 0;
    plan->forwards_results = false;
    for (int i = 0; i < plan->step_count; i++) {
        const step_t *step = &plan->steps[i];
        if (i > 0 && step->round != step[-1].round)
            transfers = blocks = 0;
        if (step->kind == STEP_REDUCE)
            continue;
        plan->forwards_results |= step->place.buffer == PLAN_OUTPUT;
        transfers++;
        blocks += step->count;
        if (transfers > plan->max_round_transfers)
            plan->max_round_transfers = transfers;
        if (blocks > plan->max_round_blocks)
            plan->max_round_blocks = blocks;
    }
}

/* Whether the only rank of a team has an output apart from its input. A broadcast has one buffer.
 */
static bool copies_when_alone(const collective_traits_t *traits)
{
    return traits->dst != SHAPE_NONE && !traits->point_to_point &&
           collective_uses(traits->dst_users, 0, 0) && !(traits->is_vector && traits->from_root);
}

bool plan_build(plan_t *plan, const plan_algorithm_t *algorithm)
{
    const collective_traits_t *traits = &collective_traits[plan->collective];
    plan->blocks = traits->is_vector ? 1 : plan->size;
    plan->slots = plan->rounds = plan->depth = plan->step_count = plan->source_count = 0;
    plan->out_of_memory = false;
    plan->compresses = algorithm->purpose == PLAN_FOR_COMPRESSION;
    if (plan->size > 1) {
        algorithm->build(plan);
    } else if (copies_when_alone(traits)) {
        plan_next_round(plan);
        plan_copy(plan, output(0), input(0), 1);
    }
    measure_rounds(plan);
    return !plan->out_of_memory;
}

void plan_free(plan_t *plan)
{
    free(plan->steps);
    free(plan->sources);
    *plan = (plan_t){0};
}
