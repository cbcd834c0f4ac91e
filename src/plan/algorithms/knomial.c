/* Trees of radix k: ceil(log_k n) rounds. Ranks are numbered from the root. At the level of stride
 * s, a node that is a multiple of s * k is the parent of the k - 1 nodes s apart that follow it,
 * and each of those heads the s nodes from itself on. */
#include "plan/algorithms.h"

typedef struct {
    int node;
    int stride;
    int parent;   /* its rank, if this node is a child at this level; else -1 */
    int children; /* how many it has at this level */
} level_t;

static level_t level_at(const plan_t *plan, int stride)
{
    level_t level = {plan_wrap(plan->rank - plan->root, plan->size), stride, -1, 0};
    int behind = level.node % (stride * plan->radix);
    if (behind == 0)
        level.children = min_int(plan->radix - 1, (plan->size - 1 - level.node) / stride);
    else if (behind % stride == 0)
        level.parent = plan_wrap(plan->rank - behind, plan->size);
    return level;
}

static int top_stride(const plan_t *plan)
{
    int stride = 1;
    while (stride * plan->radix < plan->size)
        stride *= plan->radix;
    return stride;
}

/* How many nodes the one `ahead` of this one heads. */
static int subtree(const plan_t *plan, level_t level, int ahead)
{
    return min_int(level.stride, plan->size - level.node - ahead);
}

static bool is_leaf(const plan_t *plan)
{
    return level_at(plan, 1).children == 0;
}

void knomial_broadcast(plan_t *plan)
{
    for (int stride = top_stride(plan); stride > 0; stride /= plan->radix) {
        level_t level = level_at(plan, stride);
        plan_next_round(plan);
        if (level.parent >= 0)
            plan_receive(plan, level.parent, output(0), 1);
        for (int child = 1; child <= level.children; child++)
            plan_send(plan, plan->rank + child * stride, output(0), 1);
    }
}

void knomial_reduce(plan_t *plan)
{
    place_t accumulator = input(0);
    for (int stride = 1; stride < plan->size; stride *= plan->radix) {
        level_t level = level_at(plan, stride);
        plan_next_round(plan);
        if (level.parent >= 0)
            plan_send(plan, level.parent, accumulator, 1);
        if (level.children == 0)
            continue;
        for (int child = 1; child <= level.children; child++)
            plan_receive(plan, plan->rank + child * stride, scratch(child, 0), 1);
        place_t result = stride == top_stride(plan) ? output(0) : scratch(0, 0);
        plan_copy(plan, result, accumulator, 1);
        for (int child = 1; child <= level.children; child++)
            plan_reduce_source(plan, scratch(child, 0));
        accumulator = result;
    }
}

/* Where a node keeps its subtree's blocks. `own` serves a leaf, `whole` the root. */
static place_t subtree_place(const plan_t *plan, place_t own, place_t whole)
{
    if (collective_traits[plan->collective].is_vector)
        return output(plan->rank);
    if (plan->rank == plan->root)
        return whole;
    return is_leaf(plan) ? own : scratch(0, plan->rank);
}

void knomial_scatter(plan_t *plan)
{
    place_t held = subtree_place(plan, output(plan->rank), input(plan->rank));
    for (int stride = top_stride(plan); stride > 0; stride /= plan->radix) {
        level_t level = level_at(plan, stride);
        plan_next_round(plan);
        if (level.parent >= 0)
            plan_receive(plan, level.parent, held, subtree(plan, level, 0));
        for (int ahead = stride; ahead <= level.children * stride; ahead += stride)
            plan_send(plan, plan->rank + ahead, place_after(held, ahead),
                      subtree(plan, level, ahead));
    }
    if (held.buffer != PLAN_OUTPUT)
        plan_copy(plan, output(plan->rank), held, 1);
}

void knomial_gather(plan_t *plan)
{
    place_t held = subtree_place(plan, input(plan->rank), output(plan->rank));
    for (int stride = 1; stride < plan->size; stride *= plan->radix) {
        level_t level = level_at(plan, stride);
        plan_next_round(plan);
        if (level.parent >= 0)
            plan_send(plan, level.parent, held, subtree(plan, level, 0));
        for (int ahead = stride; ahead <= level.children * stride; ahead += stride)
            plan_receive(plan, plan->rank + ahead, place_after(held, ahead),
                         subtree(plan, level, ahead));
        if (stride == 1 && held.buffer != own_block(plan).buffer)
            plan_copy(plan, held, own_block(plan), 1);
    }
}
